from hypothesis import given
from hypothesis import strategies as st

from tpnll.parallel import micro_batches, size, stem_of
from tpnll.tokens import Example

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=6)
STEPS = st.builds(Example, st.just(0), TOKENS, st.none() | TOKENS, TOKENS, st.just(slice(None)), label=st.none())


@given(st.lists(STEPS, min_size=1, max_size=3))
def test_the_stem_is_the_longest_shared_start_that_predicts_no_reply(steps):
    prompts = [prompt[:-1] for step in steps for prompt in (step.prompt, step.swapped) if prompt]
    shared = [n for n in range(6) if all(prompt[:n] == prompts[0][:n] and len(prompt) >= n for prompt in prompts)]
    assert stem_of(steps) == prompts[0][: max(shared)]


@given(st.lists(st.lists(STEPS, max_size=4), max_size=6), st.integers(1, 60))
def test_every_step_is_in_one_micro_batch_which_only_a_long_step_makes_too_large(episodes, budget):
    batches = micro_batches(episodes, budget)
    assert sorted(id(step) for batch in batches for step in batch) == sorted(id(s) for e in episodes for s in e)
    longest = max([size([step]) for episode in episodes for step in episode], default=0)
    assert all(size(batch) <= max(budget, 1.5 * longest) for batch in batches)


def test_episodes_that_share_meet_whatever_their_order():
    episodes = [[Example(0, [i % 2] * 900 + [i] * 600, None, [0], slice(None))] for i in range(2, 8)]
    assert [[step.prompt[-1] for step in batch] for batch in micro_batches(episodes, 4096)] == [[2, 4, 6], [3, 5, 7]]

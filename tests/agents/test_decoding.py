import random
from collections import Counter

import pytest
import torch
from support import corridor
from support.tiny import CHATML, RECURRENT, naive_nll, save_tiny, tiny_model, tiny_tokenizer
from transformers import GenerationConfig, MambaConfig, MambaForCausalLM

from tpnll import models
from tpnll.agents import Question
from tpnll.agents.decoding import Decoder, Job
from tpnll.agents.local import LocalAgent
from tpnll.envs.rollouts import Environments, Playing, Rollout
from tpnll.episodes import Message, Prompting, agent_turn, step_of, styled_prompt

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot share prefixes")
# As Qwen3's does, this keeps only the end of each earlier reply.
FORGETFUL = CHATML.replace("m.content", "m.content[-3:] if m.role == 'assistant' and not loop.last else m.content")


@pytest.fixture(scope="module")
def environments():
    with Environments(Playing(corridor.FILE, workers=3)) as environments:
        yield environments


def generate(model, prompt, limit, stops=None):
    tokens = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": limit, "eos_token_id": stops, "pad_token_id": 0}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, len(prompt) :].tolist()


def played(environments, source, temperature=0.0):
    rollouts = [Rollout(game, game.id) for game in environments.games("train")]
    list(environments.play(rollouts, LocalAgent(source, slots=3), temperature))
    return rollouts


@pytest.mark.parametrize(
    ("architecture", "template", "style"),
    [
        *[(name, CHATML, "chat") for name in ("llama", "gpt2", "mistral", "gemma2", "gemma3_text", "gpt_oss", "bloom")],
        *[(name, template, "chat") for name in RECURRENT for template in (CHATML, FORGETFUL)],
        *[(name, FORGETFUL, "chat") for name in ("qwen3", "llama", "mistral")],
        *[(name, CHATML, "window") for name in ("llama", "gemma2")],
    ],
    ids=lambda value: {CHATML: "chatml", FORGETFUL: "forgetful"}.get(value),
)
def test_greedy_rollouts_equal_generate(environments, tmp_path, architecture, template, style):
    folder = save_tiny(tmp_path, architecture, tokenizer=tiny_tokenizer(template))
    source = models.locate(folder, Prompting(prompt=style, history=1, max_new_tokens=6))
    source.template.stop_tokens |= set(range(2, 420, 6))  # so that a random model's replies end unevenly
    plain = tiny_model(architecture, vocab_size=len(source.template.tokenizer), attention="eager")
    stops, rollouts = sorted(source.template.stop_tokens), played(environments, source)
    assert [len(rollout.turns) for rollout in rollouts] == [2, 3, 4, 2, 3]  # five episodes through three slots
    for rollout in rollouts:
        for step, turn in zip(rollout.episode().steps, rollout.turns, strict=True):
            prompt = source.template.prompt(styled_prompt(step.prompt, rollout.game.task, source.style))
            expected = generate(plain, prompt, 6, stops)
            assert list(turn.sampled) == expected
            assert turn.cut_off == (expected[-1] not in stops)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "bloom", *RECURRENT])
def test_slots_that_trade_and_outgrow_their_prefixes(architecture):
    """Short random prompts over few tokens, so that slots copy from ones that the same call overwrites."""
    model, plain = tiny_model(architecture), tiny_model(architecture)
    decoder, generator = Decoder(model, 4, ()), torch.Generator().manual_seed(0)
    stems = torch.randint(97, (3, 150), generator=generator).tolist()
    for turn in range(1, 11):
        draws = torch.randint(1000, (4, 3), generator=generator).tolist()
        jobs = {
            slot: Job(stems[stem % 3][: 1 + length % (15 * turn)], limit % 4)
            for slot, (stem, length, limit) in enumerate(draws)
            if limit % 4
        }
        expected = {slot: generate(plain, job.prompt, job.limit) for slot, job in jobs.items()}
        assert decoder.generate(jobs) == expected


def passes_of(model):
    Decoder(model, 1, ()).generate({0: Job([96], 1)})  # the first call tries the model out
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    return seen


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral", "gemma2", "gpt_oss", "lfm2"])
def test_right_wrong_and_edited_drafts_leave_the_replies_as_they_are(architecture, monkeypatch):
    model, plain, rng = tiny_model(architecture), tiny_model(architecture, attention="eager"), random.Random(0)
    decoder, stops = Decoder(model, 6, [3, 40]), [3, 40]
    for padded_rows in 99, 4:  # a GPU's way and a CPU's. The second round meets the first one's rejected keys.
        monkeypatch.setattr("tpnll.agents.decoding.CPU_ROWS", padded_rows)
        jobs, expected = {}, {}
        for slot in range(1, 6):
            prompt, limit = [7] * 16 + rng.choices(range(97), k=slot), rng.randrange(1, 25)
            expected[slot], endless = generate(plain, prompt, limit, stops), generate(plain, prompt, 30)
            draft = [rng.randrange(97) if rng.random() < (slot - 1) / 8 else token for token in endless]
            jobs[slot] = Job(prompt, limit, drafts=[prompt + draft])
        assert decoder.generate(jobs) == expected


def test_a_right_draft_takes_one_pass_and_so_does_a_reply_that_was_written_before():
    model, prompt = tiny_model(), list(range(20, 40))
    reply, seen, decoder = generate(model, prompt, 12), passes_of(model), Decoder(model, 2, ())
    assert decoder.generate({0: Job(prompt, 12, drafts=[prompt + reply])}) == {0: reply}
    assert decoder.generate({1: Job(prompt, 12)}) == {1: reply}
    assert seen == [20 + 11, 1 + 11]


@pytest.mark.parametrize("limit", [3, 40])
def test_a_scored_reply_that_the_model_is_sure_of_is_not_written_again(tmp_path, limit):
    folder, prompt, sure = save_tiny(tmp_path), [Message("user", "Heat an egg.")], agent_turn("go to microwave 1")
    source = models.locate(folder, Prompting(max_new_tokens=limit))
    model, tokens = models.load(source, torch.float32), source.template.prompt(prompt)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        naive_nll(model, tokens, source.template.reply(step_of(prompt, sure))[0]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    expected, seen = generate(model, tokens, limit, list(source.template.stop_tokens)), passes_of(model)
    for scored in agent_turn("go to fridge 1"), sure:
        seen.clear()
        ((_, answer),) = LocalAgent(source, model).answer([Question(step_of(prompt, scored), scored=(scored,))])
        assert answer["content"] == source.template.decode(expected).removesuffix("<|im_end|>")
        assert answer["cut_off"] == (limit == 3) and answer["usage"]["completion_tokens"] == len(expected)
    assert len(seen) == 2 and seen[0] == 1  # one token shows the cache's size


def test_long_prompts_take_several_passes():
    model, stem = tiny_model(), list(range(90)) * 3
    prompts = [[*stem, *[slot] * 400] for slot in range(4)]
    expected, decoder = [generate(model, prompt, 2) for prompt in prompts], Decoder(model, 4, ())
    seen = passes_of(model)
    assert list(decoder.generate({slot: Job(prompts[slot], 2) for slot in range(4)}).values()) == expected
    assert seen == [270 + 800 + 2, 800 + 2, 4]  # with a guessed token for each


def test_a_model_with_another_kind_of_cache():
    torch.manual_seed(0)
    model = MambaForCausalLM(MambaConfig(vocab_size=97, hidden_size=16, num_hidden_layers=1, initializer_range=1.0))
    prompt = [5, 9, 30, 7]
    assert Decoder(model.eval(), 1, ()).generate({0: Job(prompt, 5)})[0] == generate(model, prompt, 5)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", *RECURRENT])
def test_a_shared_prefix_is_computed_once(architecture):
    model, stem = tiny_model(architecture), list(range(50))
    decoder, seen = Decoder(model, 4, ()), passes_of(model)
    prompts = [[*stem, 60 + slot, 70] for slot in range(4)]
    replies = decoder.generate({slot: Job(prompts[slot], 3) for slot in range(4)})
    assert seen == [50 + 4 * 2, 4, 4]
    seen.clear()
    decoder.generate({slot: Job([*prompts[slot], *replies[slot], 80, 81], 1) for slot in range(4)})
    assert seen == [4 * 3]  # the reply's last token, and the two after it


def test_a_model_that_cannot_share_still_decodes_in_one_batch():
    model, jobs = tiny_model("bloom"), {slot: Job([*range(5 + slot)], 3) for slot in range(4)}
    seen = passes_of(model)
    Decoder(model, 4, ()).generate(jobs)
    assert seen == [4 * 8, 4, 4]


@pytest.mark.parametrize(("architecture", "temperature"), [("llama", 1.0), ("gemma2", 0.5)])
def test_sampling_follows_the_softmax(architecture, temperature):
    model, prompt, n = tiny_model(architecture, vocab_size=20, attention="eager"), [3, 1, 4], 2000
    with torch.no_grad():  # of the first token, then of the second whatever the first was
        logits = model(torch.tensor([[*prompt, token] for token in range(20)])).logits / temperature
        first = logits[0, -2].softmax(-1)
        second = first @ logits[:, -1].softmax(-1)
    jobs = {slot: Job(prompt, 2, str(slot)) for slot in range(n)}
    decoder, replies = Decoder(model, 50, (), temperature), []
    for start in range(0, n, 50):
        replies += decoder.generate({slot: jobs[start + slot] for slot in range(50)}).values()
    for tokens, probabilities in zip(zip(*replies, strict=True), (first, second), strict=True):
        counts = Counter(tokens)
        chi_square = sum((counts[token] - n * p) ** 2 / (n * p) for token, p in enumerate(probabilities.tolist()))
        assert chi_square < 43.8  # p = 0.001, at 19 degrees of freedom


def test_a_sample_depends_on_its_seed_and_not_on_the_batch():
    model = tiny_model()
    jobs = [Job([1, 2, 3, *range(10, 10 + i % 3)], 12, f"seed {i}") for i in range(6)]
    together = Decoder(model, 6, range(0, 97, 9), 1.0).generate(dict(enumerate(jobs)))
    assert list(together.values()) == [Decoder(model, 1, range(0, 97, 9), 1.0).generate({0: r})[0] for r in jobs]
    assert together[0] != together[3] and len({len(reply) for reply in together.values()}) > 2


def test_the_checkpoints_sampling_defaults_are_ignored(environments, tmp_path):
    folder, flags = save_tiny(tmp_path), Prompting(max_new_tokens=4)
    before = played(environments, models.locate(folder, flags), 1.0)
    GenerationConfig(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0).save_pretrained(folder)
    assert played(environments, models.locate(folder, flags), 1.0) == before
    assert played(environments, models.locate(folder, flags), 0.0) != before

from collections import Counter

import corridor
import pytest
import torch
from tiny import CHATML, save_tiny, tiny_model, tiny_tokenizer
from transformers import GenerationConfig, MambaConfig, MambaForCausalLM

from tpnll import models
from tpnll.agents.decoding import Decoder, Request
from tpnll.agents.local import LocalAgent
from tpnll.envs.rollouts import Environments, Playing, Rollout
from tpnll.episodes import Prompting, styled_prompt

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
        *[(name, CHATML, "chat") for name in ("llama", "gpt2", "mistral", "gemma2", "gemma3_text", "lfm2", "bloom")],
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


def test_slots_that_trade_and_outgrow_their_prefixes():
    """Short random prompts over few tokens, so that slots copy from ones that the same call overwrites."""
    model, plain = tiny_model(), tiny_model()
    decoder, generator = Decoder(model, 4, ()), torch.Generator().manual_seed(0)
    stems = torch.randint(97, (3, 150), generator=generator).tolist()
    for turn in range(1, 11):
        draws = torch.randint(1000, (4, 3), generator=generator).tolist()
        requests = {
            slot: Request(stems[stem % 3][: 1 + length % (15 * turn)], limit % 4)
            for slot, (stem, length, limit) in enumerate(draws)
            if limit % 4
        }
        expected = {slot: generate(plain, request.prompt, request.limit) for slot, request in requests.items()}
        assert decoder.generate(requests) == expected


def test_long_prompts_take_several_passes():
    model, stem, seen = tiny_model(), list(range(90)) * 3, []
    prompts = [[*stem, *[slot] * 400] for slot in range(4)]
    expected, decoder = [generate(model, prompt, 2) for prompt in prompts], Decoder(model, 4, ())
    decoder.generate({0: Request([96], 1)})  # the first call tries the model out
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    assert list(decoder.generate({slot: Request(prompts[slot], 2) for slot in range(4)}).values()) == expected
    assert seen == [270 + 800, 800, 4]


def test_a_model_with_another_kind_of_cache():
    torch.manual_seed(0)
    model = MambaForCausalLM(MambaConfig(vocab_size=97, hidden_size=16, num_hidden_layers=1, initializer_range=1.0))
    prompt = [5, 9, 30, 7]
    assert Decoder(model.eval(), 1, ()).generate({0: Request(prompt, 5)})[0] == generate(model, prompt, 5)


def test_a_shared_prefix_is_computed_once():
    model, stem, seen = tiny_model(), list(range(50)), []
    decoder = Decoder(model, 4, ())
    decoder.generate({0: Request([90], 1)})  # the first call tries the model out
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    prompts = [[*stem, 60 + slot, 70] for slot in range(4)]
    replies = decoder.generate({slot: Request(prompts[slot], 3) for slot in range(4)})
    assert seen == [50 + 4 * 2, 4, 4]
    seen.clear()
    decoder.generate({slot: Request([*prompts[slot], *replies[slot], 80, 81], 1) for slot in range(4)})
    assert seen == [4 * 3]  # the reply's last token, and the two after it


@pytest.mark.parametrize(("architecture", "temperature"), [("llama", 1.0), ("gemma2", 0.5)])
def test_sampling_follows_the_softmax(architecture, temperature):
    model, prompt, n = tiny_model(architecture, vocab_size=20, attention="eager"), [3, 1, 4], 2000
    with torch.no_grad():  # of the first token, then of the second whatever the first was
        logits = model(torch.tensor([[*prompt, token] for token in range(20)])).logits / temperature
        first = logits[0, -2].softmax(-1)
        second = first @ logits[:, -1].softmax(-1)
    requests = {slot: Request(prompt, 2, str(slot)) for slot in range(n)}
    decoder, replies = Decoder(model, 50, (), temperature), []
    for start in range(0, n, 50):
        replies += decoder.generate({slot: requests[start + slot] for slot in range(50)}).values()
    for tokens, probabilities in zip(zip(*replies, strict=True), (first, second), strict=True):
        counts = Counter(tokens)
        chi_square = sum((counts[token] - n * p) ** 2 / (n * p) for token, p in enumerate(probabilities.tolist()))
        assert chi_square < 43.8  # p = 0.001, at 19 degrees of freedom


def test_a_sample_depends_on_its_seed_and_not_on_the_batch():
    model = tiny_model()
    requests = [Request([1, 2, 3, *range(10, 10 + i % 3)], 12, f"seed {i}") for i in range(6)]
    together = Decoder(model, 6, range(0, 97, 9), 1.0).generate(dict(enumerate(requests)))
    assert list(together.values()) == [Decoder(model, 1, range(0, 97, 9), 1.0).generate({0: r})[0] for r in requests]
    assert together[0] != together[3] and len({len(reply) for reply in together.values()}) > 2


def test_the_checkpoints_sampling_defaults_are_ignored(environments, tmp_path):
    folder, flags = save_tiny(tmp_path), Prompting(max_new_tokens=4)
    before = played(environments, models.locate(folder, flags), 1.0)
    GenerationConfig(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0).save_pretrained(folder)
    assert played(environments, models.locate(folder, flags), 1.0) == before
    assert played(environments, models.locate(folder, flags), 0.0) != before

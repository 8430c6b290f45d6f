"""Training and generation fit the memory that is free, or say which flag would."""

import pytest
import torch
from support.tiny import kitchen_records, save_tiny, write_records

from tpnll import models, ranks, train_sft
from tpnll.agents import Question
from tpnll.agents.decoding import Decoder
from tpnll.agents.local import LocalAgent
from tpnll.cli import UserError
from tpnll.episodes import Message, Prompting, Step
from tpnll.parallel import HEAP, Estimate, Model, memory_needed, token_budget
from tpnll.tokens import Example


@pytest.mark.parametrize(("device", "free"), [("cuda", 80e9), ("cpu", 50e9)])
def test_the_token_budget_fits_the_free_memory(monkeypatch, device, free):
    monkeypatch.setattr(ranks, "device", lambda: torch.device(device))
    monkeypatch.setattr(ranks, "free_memory", lambda: free)
    tokens = token_budget(Estimate(17e9, 16e9, 8e6), None)
    assert 0.4 < tokens * 8e6 / (free - 33e9) < 1 and token_budget(Estimate(17e9, 0, 8e6), 100) == 100


def test_a_model_that_cannot_fit_is_refused_but_its_dry_run_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "free_memory", lambda: 1e5)
    flags = {"model": save_tiny(tmp_path / "m"), "data": write_records(tmp_path / "d.jsonl", kitchen_records(3))}
    train_sft.main(train_sft.Settings(**flags, dry_run=True))
    with pytest.raises(UserError, match=r"GB on each device.*--lora-rank"):
        train_sft.main(train_sft.Settings(**flags, out=str(tmp_path / "run")))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(("architecture", "head_dim"), [("llama", 16), ("qwen3", 32)])  # Qwen3's exceed its width
def test_the_estimate_is_near_what_the_backward_pass_keeps(tmp_path, monkeypatch, dtype, architecture, head_dim):
    monkeypatch.setenv("TPNLL_DTYPE", dtype)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 8, "head_dim": head_dim}
    source = models.locate(save_tiny(tmp_path, architecture, **sizes), train_sft.Settings())
    model = Model(source, train_sft.Settings(), trainable=True)

    def kept_bytes(tokens):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model.nll([[1] * tokens], [[2]])
        return sum(storage.nbytes() for storage in kept.values())

    measured = (kept_bytes(250) - kept_bytes(150)) / 100 * (HEAP if ranks.device().type == "cpu" else 1)
    assert memory_needed(source, 0, False, False).per_token == pytest.approx(measured, rel=0.25)


@pytest.mark.filterwarnings("ignore:.*cannot share prefixes")
def test_a_model_that_cannot_share_keeps_to_the_token_budget(tmp_path):
    settings, passes = train_sft.Settings(micro_tokens=300, lam=0), []
    model = Model(models.locate(save_tiny(tmp_path, "bloom"), settings), settings, trainable=True)
    episodes = [[Example(i, [1] * 90 + [i], None, [2, 3], slice(None)) for i in range(12)]]
    assert len(model.micro_batches(episodes)) == 4  # as one tree they are 126 nodes
    model.network.get_input_embeddings().register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    train_sft.forward_backward(model, episodes, settings, 0)
    assert max(passes) <= 300 and sum(passes) == model.scorer.tokens


@pytest.fixture
def replies(tmp_path):
    source = models.locate(save_tiny(tmp_path), Prompting(max_new_tokens=4))
    steps = [Step((Message("user", f"Heat {n} eggs. " * 20), Message("assistant", "")), 1) for n in range(20)]

    def replies(**options):
        answered = LocalAgent(source).answer([Question(step, **options) for step in steps])
        return sorted((question.step.prompt[0].content, answer["content"]) for question, answer in answered)

    return replies


@pytest.mark.parametrize("free", [3e5, 1e6])
def test_the_cache_fits_the_free_memory_and_the_replies_stay(replies, monkeypatch, free):
    expected, sizes, generate = replies(), [], Decoder.generate

    def watched(decoder, *args, **options):
        written = generate(decoder, *args, **options)
        sizes.append(sum(part.nbytes for part in decoder.cache.values()))
        return written

    monkeypatch.setattr(Decoder, "generate", watched)
    monkeypatch.setattr(ranks, "free_memory", lambda: free)
    assert replies() == expected and free / 5 < max(sizes) < free


def test_running_out_shrinks_the_batch_and_at_last_names_a_flag(replies, monkeypatch):
    expected, store = replies(), Decoder.store

    def stores(most_slots):
        def limited(decoder, *args):
            if len(decoder.held) > most_slots:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return store(decoder, *args)

        monkeypatch.setattr(Decoder, "store", limited)

    stores(most_slots=3)
    assert replies() == expected
    stores(most_slots=0)
    with pytest.raises(UserError, match=r"single prompt.*--max-new-tokens"):
        replies()
    with pytest.raises(UserError, match="Lower --workers"):
        replies(slot=0)

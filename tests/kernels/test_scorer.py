import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import ARCHITECTURES, RECURRENT, flat_gradient, naive_nll, relative, tiny_model
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from tpnll.kernels import scorer, shared_prefix
from tpnll.kernels.fused_nll import token_nll
from tpnll.kernels.losses import floor_loss
from tpnll.kernels.scorer import Scorer, paired_nll
from tpnll.kernels.shared_prefix import Stem, TokenTree, hidden_states, takes_layouts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
UNSHARED = {"bloom"}


def steps(seed=0, episodes=2, length=3):
    """Episodes with one system prompt, in which some replies reach the history changed."""
    rng = random.Random(seed)

    def text(low, high):
        return [rng.randrange(97) for _ in range(rng.randint(low, high))]

    system, found = text(6, 6), []
    for _ in range(episodes):
        task, replacement, history = text(2, 5), text(2, 5), []
        for _ in range(length):
            history, reply = history + text(1, 6), text(1, 5)
            found.append((system + task + history, system + replacement + history, reply))
            history = history + reply[rng.randint(0, 1) :]
    return [list(column) for column in zip(*found, strict=True)]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8))
def test_the_tree_has_one_node_for_each_distinct_prefix(sequences):
    tree = TokenTree(sequences)
    assert len(tree.tokens) == sum(tree.runs) == len({tuple(s[: i + 1]) for s in sequences for i in range(len(s))})
    assert shared_prefix.padded_size(sequences) == len(tree.paths) * max(map(len, sequences))
    for sequence, nodes in zip(sequences, tree.nodes, strict=True):
        assert tree.tokens[nodes].tolist() == sequence
        assert tree.positions[nodes].tolist() == list(range(len(sequence)))


@pytest.mark.filterwarnings("ignore:.*cannot share prefixes", "ignore:.*is deprecated")
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "phimoe"])
def test_both_branches_the_loss_and_the_gradient_equal_separate_passes(architecture, checkpointing):
    vanilla, swapped, replies = steps()
    plain, model = tiny_model(architecture, attention="eager").to(DEVICE), tiny_model(architecture).to(DEVICE)
    if checkpointing:
        model.gradient_checkpointing_enable()
        for layer in model.modules():
            layer.training = getattr(layer, "gradient_checkpointing", False) and architecture != "gpt2"
    expected = [
        torch.stack([naive_nll(plain, *step).mean() for step in zip(prompts, replies, strict=True)])
        for prompts in (vanilla, swapped)
    ]
    reference = expected[0].detach(), expected[1].detach() * torch.tensor([2.0, 0.5] * 3, device=DEVICE)
    hinge = ((reference[1] / (reference[0] + 1e-6)).log() - (expected[1] / (expected[0] + 1e-6)).log()).clamp(min=0)
    assert (hinge > 0).sum() == 3
    naive_loss = expected[0].mean() + hinge.mean()
    found = paired_nll(model, vanilla, swapped, replies)
    loss = found[0].mean() + floor_loss(*found, *reference).mean()
    (loss + naive_loss).backward()
    assert takes_layouts(model) == (architecture not in UNSHARED)
    assert all((ours / theirs - 1).abs().max() < 1e-5 for ours, theirs in zip(found, expected, strict=True))
    assert relative(loss, naive_loss) < 1e-5
    assert relative(flat_gradient(model), flat_gradient(plain)) < 1e-5


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=6))
@settings(max_examples=25)
@torch.no_grad()
def test_a_recurrent_model_walks_any_tree(sequences):
    model, tree = tiny_model("qwen3_5_text").to(DEVICE), TokenTree(sequences)
    hidden = hidden_states(model, tree)
    assert takes_layouts(model) and all(length > 1 for _, length in tree.walk[2])
    for sequence, nodes in zip(sequences, tree.nodes, strict=True):
        assert relative(hidden[nodes], model.base_model(torch.tensor([sequence], device=DEVICE))[0][0]) < 1e-5


@pytest.mark.parametrize("is_slow", [False, True])
def test_attention_in_bf16_is_near_fp64_even_where_scores_run_to_thousands(is_slow, monkeypatch):
    monkeypatch.setattr(shared_prefix, "SLOW_BF16_SDPA", is_slow)
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, heads, 150, 16).bfloat16() for heads in (4, 2, 2))
    query[..., 0] = key[..., 0] = 100  # adds 2,500 to every score, which must change no weight
    ours, exact = (
        [part.to(dtype).clone().requires_grad_() for part in (query, key, value)]
        for dtype in (torch.bfloat16, torch.float64)
    )
    found = shared_prefix.Attention(0, 0.25, None, None)(*ours)
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True, enable_gqa=True)
    (found.square().sum() + expected.square().sum()).backward()
    assert relative(found, expected) < 1e-2
    assert all(relative(a.grad[..., 1:], b.grad[..., 1:]) < 3e-2 for a, b in zip(ours, exact, strict=True))


def test_a_window_that_only_the_mask_knows_is_kept():
    vanilla, swapped, replies = steps()
    model = tiny_model("phimoe")
    expected = torch.stack([naive_nll(model, *step).mean() for step in zip(swapped, replies, strict=True)])
    assert relative(paired_nll(model, vanilla, swapped, replies)[1], expected) < 1e-5 and takes_layouts(model)


def test_a_model_that_cannot_share_says_so():
    with pytest.warns(UserWarning, match="BloomForCausalLM cannot share"):
        paired_nll(tiny_model("bloom"), *steps())


def test_there_is_one_backbone_pass_and_one_kernel_launch(monkeypatch):
    model, calls = tiny_model(), []
    paired_nll(model, *steps())  # the first call also checks the model
    model.model.register_forward_hook(lambda *_: calls.append("backbone"))
    model.lm_head.forward = lambda *_: calls.append("logits")
    monkeypatch.setattr(scorer, "token_nll", lambda *a, **k: calls.append("kernel") or token_nll(*a, **k))
    paired_nll(model, *steps())
    assert calls == ["backbone", "kernel"]


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_ordinary_calls_are_unchanged_afterwards(architecture):
    model = tiny_model(architecture)
    batch = {"input_ids": torch.arange(24).view(2, 12), "attention_mask": torch.tensor([[0] * 4 + [1] * 8, [1] * 12])}
    before = model(**batch).logits
    paired_nll(model, *steps())
    assert torch.equal(model(**batch).logits, before)


def test_an_unknown_head_is_refused():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)
    with pytest.raises(ValueError, match="makes its logits"):
        paired_nll(model, *steps())


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("growing", ["episodes", "length"])
def test_what_is_kept_for_the_backward_pass_is_linear_in_the_tree(architecture, growing):
    def bytes_per_node(size):
        vanilla, swapped, replies = steps(**{growing: size})
        tree = TokenTree([prompt + reply for prompt, reply in zip(vanilla + swapped, replies * 2, strict=True)])
        kept = {}

        def keep(tensor):
            if tensor.is_floating_point() and not isinstance(tensor, torch.nn.Parameter) and tensor.ndim > 2:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            hidden = hidden_states(tiny_model(architecture), tree)
        return sum(kept.values()) / len(hidden)

    assert bytes_per_node(60) < 1.15 * bytes_per_node(6)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "gemma3_text", "gpt_oss", *RECURRENT])
def test_a_stem_under_several_trees_gives_the_gradient_of_separate_passes(architecture, monkeypatch):
    monkeypatch.setattr(shared_prefix, "CHUNK", 4)
    shared_prefix._corner.cache_clear()
    (vanilla, _, replies), model = steps(), tiny_model(architecture).to(DEVICE)
    plain, ours = tiny_model(architecture, attention="eager").to(DEVICE), Scorer(model)
    expected = torch.cat([naive_nll(plain, *step) for step in zip(vanilla, replies, strict=True)])
    expected.sum().backward()
    with pytest.raises(ValueError, match="takes_layouts"):
        Stem(model, [5])
    assert takes_layouts(model)
    ours.stem = Stem(model, vanilla[0][:6])
    found = [ours(vanilla[part], replies[part]) for part in (slice(3), slice(3, None))]
    for nll in found:
        nll.sum().backward()
    assert relative(flat_gradient(model), flat_gradient(plain)) > 1e-2
    ours.stem.backward()
    shared_prefix._corner.cache_clear()
    assert relative(torch.cat(found), expected) < 1e-5 and relative(flat_gradient(model), flat_gradient(plain)) < 1e-5
    with pytest.raises(ValueError, match="start with the stem"):
        ours([[96, *vanilla[0]]], replies[:1])


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 7)), min_size=1, max_size=4), min_size=1, max_size=6),
    st.sampled_from([0, 3, 9]),
    st.sampled_from([None, 2, 11]),
)
def test_the_block_mask_shows_each_node_its_ancestors(stretches, stem, window):
    sequences = [[5] * stem + [token for token, times in some for _ in range(times)] for some in stretches]
    tree = TokenTree(sequences, SimpleNamespace(tokens=torch.full([stem], 5)))
    nodes, keys = len(tree.tokens), stem + len(tree.tokens)
    expected = torch.zeros(nodes, keys, dtype=torch.bool)
    for own in tree.nodes:
        path = [*range(stem), *(own + stem).tolist()]
        for i in range(stem, len(path)):
            expected[path[i] - stem, path[: i + 1][-(window or keys) :]] = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_prefix, "BLOCK", 4)
        mask = tree.block_mask(window, torch.device("cpu"))

    def covered(counts, blocks):
        dense = torch.zeros(blocks.shape[2:], dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            dense[row, blocks[0, 0, row, :count]] = True
        return dense

    some, whole = covered(mask.kv_num_blocks, mask.kv_indices), covered(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert not (some & whole).any() and torch.equal(covered(mask.q_num_blocks, mask.q_indices).T, some)
    some, whole = (blocks.repeat_interleave(4, 0).repeat_interleave(4, 1)[:nodes, :keys] for blocks in (some, whole))
    assert torch.equal(whole | (some & create_mask(mask.mask_mod, 1, 1, nodes, keys, "cpu")[0, 0]), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("architecture", "compiled"), [("qwen3", True), ("mistral", False), ("gemma2", False), ("gpt_oss", False)]
)
def test_flex_attention_is_one_call_a_layer_and_equals_separate_passes(architecture, compiled, monkeypatch):
    """A CPU has only its forward pass."""
    (vanilla, swapped, replies), calls = steps(length=25), []
    plain, model = (tiny_model(architecture, attention=kind, head_dim=16).to(DEVICE) for kind in ("eager", None))
    assert takes_layouts(model)
    flex = shared_prefix._compiled_flex() if compiled or DEVICE == "cuda" else flex_attention
    monkeypatch.setattr(shared_prefix, "_uses_flex", lambda _: True)
    monkeypatch.setattr(shared_prefix, "_compiled_flex", lambda: lambda *a, **k: calls.append(1) or flex(*a, **k))
    with torch.set_grad_enabled(DEVICE == "cuda"):
        ours = Scorer(model)
        ours.stem = Stem(model, vanilla[0][:6])
        found = ours(vanilla + swapped, replies * 2)
        expected = torch.cat([naive_nll(plain, *step) for step in zip(vanilla + swapped, replies * 2, strict=True)])
    assert len(calls) == 2 and relative(found, expected) < 1e-5
    if DEVICE == "cuda":
        (found.sum() + expected.sum()).backward()
        ours.stem.backward()
        assert relative(flat_gradient(model), flat_gradient(plain)) < 1e-4


class NoWaiting(TorchDispatchMode):
    """The meta device has no values for the host to read. This also fails a blocking copy to it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten._to_copy.default and result.device != args[0].device:
            assert kwargs.get("non_blocking")
        return result


def test_a_micro_batch_never_waits_for_the_device(monkeypatch):
    model, batch = tiny_model("qwen3").to(DEVICE), steps(length=25)

    def micro_batch():
        floor_loss(*paired_nll(model, *batch) * 2).sum().backward()

    micro_batch()  # the first one checks the model, and on a GPU compiles and tunes
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            micro_batch()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        autocast, is_enabled = torch.autocast, torch.is_autocast_enabled
        monkeypatch.setattr(torch, "autocast", lambda *_, **options: autocast("cpu", **options))
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: is_enabled("cpu"))
        model.to("meta").zero_grad()
        with NoWaiting():
            micro_batch()
    assert all(weight.grad is not None for weight in model.parameters())

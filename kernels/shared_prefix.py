"""Many sequences as one token tree, in which each shared token is computed once. Needs only torch and transformers.

    tree = TokenTree(sequences)
    hidden = hidden_states(model, tree)      # [nodes, D]
    hidden[tree.nodes[i]]                    # what sequence i gives by itself

The nodes go through the model as one row with explicit positions, and an attention function lets each see only its
ancestors. Sharing ends at the first token that differs: what follows a swapped task is computed in both branches.

If you take this file:
- The first call gives the model that attention function for good, because gradient checkpointing needs it again in
  the backward pass. The model's ordinary calls then use eager attention if they did before, and otherwise SDPA.
- Recurrent, convolutional and chunked layers would mix the branches. Such models warn, and get separate sequences.
- On CUDA a layer's attention is one compiled FlexAttention call, which has not run on a GPU. TPNLL_FLEX=0 gives
  the CPU's path, SDPA for each run of nodes.
- Turn dropout off: a shared token has one dropout mask for all its sequences.
"""

import math
import os
import sys
import warnings
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

FLEX = os.environ.get("TPNLL_FLEX") != "0"
BLOCK = 128  # FlexAttention's tile
CHUNK = 256  # queries in one SDPA call on a CPU


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy for which the host does not wait, except on MPS, which would go on reading a tensor that is freed."""
    source = tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor
    return source.to(device, non_blocking=device.type != "mps")


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How many tokens two sequences have in common at their start."""
    low, high = 0, min(len(a), len(b))
    while low < high:  # bisect, because comparing slices is far faster than a Python loop
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def tree_size(sequences: Sequence[list[int]]) -> int:
    """How many nodes their tree would have."""
    return sum(len(b) - shared_length(a, b) for a, b in pairwise([[], *sorted(sequences)]))


def padded_size(sequences: Sequence[list[int]]) -> int:
    """How many tokens a model that cannot share prefixes computes: a row for each leaf, as long as the longest."""
    leaves = sum(shared_length(a, b) < len(a) for a, b in pairwise([*sorted(sequences), []]))
    return leaves * max(map(len, sequences), default=0)


class Attention(NamedTuple):
    """One layer's attention. Everywhere, the Q queries are the last Q of the K keys' positions."""

    layer: int
    scale: float
    window: int | None
    softcap: float | None

    def mask(self, query: Tensor, key: Tensor) -> Tensor:
        """bool [Q, K]: what each query sees."""
        (q, k), window = (query.shape[2], key.shape[2]), self.window or key.shape[2]
        return query.new_ones(q, k, dtype=torch.bool).tril_(k - q).triu_(k - q - window + 1)

    def weights(self, query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
        """query [B, H, Q, d], key [B, Hkv, K, d] → fp32 [B, H, Q, K]."""
        scores = (query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT).float() * self.scale
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        return scores.masked_fill(~mask, -math.inf).softmax(-1)

    def is_plain(self, keys: int) -> bool:
        return not self.softcap and keys <= (self.window or keys)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """query [B, H, Q, d], key and value [B, Hkv, K, d] → [B, H, Q, d]."""
        (q, k), groups = (query.shape[2], key.shape[2]), query.shape[1] // key.shape[1]
        plain = mask is None and self.is_plain(k)
        if self.softcap:
            weights = self.weights(query, key, self.mask(query, key) if mask is None else mask)
            return weights.to(value.dtype) @ value.repeat_interleave(groups, 1)
        if not query.is_cpu and groups > 1:  # some GPU backends meet grouped heads with the quadratic fallback
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        sdpa = partial(F.scaled_dot_product_attention, scale=self.scale, enable_gqa=query.is_cpu)
        if plain and query.is_cuda:
            return sdpa(query.to(value.dtype), key.to(value.dtype), value, causal_lower_right(q, k))
        if not plain:
            return sdpa(query, key, value, self.mask(query, key) if mask is None else mask)
        outputs, seen = [], k - q
        for chunk in query.split(CHUNK, 2):  # is_causal aligns the wrong corner, and skips only whole 512s of keys
            seen += chunk.shape[2]
            corner = _corner(2 ** seen.bit_length(), value.dtype, value.device)[-chunk.shape[2] :, -seen:]
            outputs.append(sdpa(chunk, key[:, :, :seen], value[:, :, :seen], corner))
        return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]


@cache
@torch.inference_mode(False)
def _corner(keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An additive causal mask, [CHUNK, keys]. Calls take views of it, so the backward pass keeps no mask."""
    return torch.full((CHUNK, keys), -math.inf, dtype=dtype, device=device).triu_(keys - CHUNK + 1)


class Layout(Protocol):
    """A row of tokens, and the rule for what each of them attends to."""

    tokens: Tensor
    positions: Tensor

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """query [1, H, N, d], key and value [1, Hkv, N, d] → [1, H, N, d]."""


class Stem:
    """A prefix of several trees, such as the instructions in every micro-batch. It is computed once, both ways.

    Give it to each `TokenTree`, and call its `backward` after theirs: until then the gradient lacks the stem's part.
    That second pass is not for DDP or FSDP.
    """

    def __init__(self, model: Any, tokens: Sequence[int]) -> None:
        self.tokens, self.positions = torch.tensor(tokens), torch.arange(len(tokens))
        self.computed: list[Tensor] = []
        self.states: dict[int, list[Tensor]] = {}  # each layer's keys and values, on which the trees' gradients gather
        backbone(model, self)
        if not self.states:
            raise ValueError("A stem needs a model for which `takes_layouts` has returned True.")

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if attention.layer not in self.states:  # checkpointing comes by a second time
            self.computed += key, value
            self.states[attention.layer] = [part.detach().requires_grad_(part.requires_grad) for part in (key, value)]
        return attention(query, key, value)

    def backward(self) -> None:
        gradients = [part.grad for parts in self.states.values() for part in parts]
        if reached := [pair for pair in zip(self.computed, gradients, strict=True) if pair[1] is not None]:
            torch.autograd.backward([state for state, _ in reached], [gradient for _, gradient in reached])
        self.computed, self.states = [], {}


class TokenTree:
    """The trie of some sequences, depth first, without their stem. Its nodes fall into runs, each ending in a leaf."""

    def __init__(self, sequences: Sequence[Sequence[int]], stem: Stem | None = None) -> None:
        lists, previous = [list(sequence) for sequence in sequences], stem.tokens.tolist() if stem else []
        self.stem, self.offset = stem, len(previous)
        if any(sequence[: self.offset] != previous for sequence in lists):
            raise ValueError("Every sequence must start with the stem.")
        tokens: list[int] = []
        positions: list[int] = []
        paths: list[np.ndarray] = []
        nodes: dict[int, Tensor] = {}
        self.runs: list[int] = []  # how many nodes each run adds
        path = np.arange(self.offset)
        for i in sorted(range(len(lists)), key=lists.__getitem__):
            shared = shared_length(previous, lists[i])
            new = lists[i][shared:]
            path = np.concatenate([path[:shared], self.offset + len(tokens) + np.arange(len(new))])
            if paths and shared == len(previous):
                paths[-1], self.runs[-1] = path, self.runs[-1] + len(new)
            else:
                paths.append(path)
                self.runs.append(len(new))
            tokens += new
            positions += range(shared, len(lists[i]))
            previous, nodes[i] = lists[i], torch.from_numpy(path[self.offset :] - self.offset)
        self.tokens, self.positions = torch.tensor(tokens), torch.tensor(positions)
        self.paths = [torch.from_numpy(path) for path in paths]  # the keys from the root to each run's leaf
        self.nodes = [nodes[i] for i in range(len(lists))]  # the node of each token of each sequence, after the stem
        self.masks: dict[int | None, BlockMask] = {}  # by window

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.stem:
            parts = zip(self.stem.states[attention.layer], (key, value), strict=True)
            key, value = (torch.cat(pair, 2) for pair in parts)
        if _uses_flex(query) and len(self.runs) > 1:
            if attention.window not in self.masks:
                self.masks[attention.window] = self.block_mask(attention.window, key.device)
            return _flex(attention, query, key, value, self.masks[attention.window])
        if self.paths[0].device != key.device:
            self.paths = [to_device(path, key.device) for path in self.paths]

        def run(query: Tensor, key: Tensor, value: Tensor, path: Tensor) -> Tensor:
            return attention(query, key.index_select(2, path), value.index_select(2, path))

        outputs = []
        for queries, path in zip(query.split(self.runs, 2), self.paths, strict=True):
            # Masks and copies of long prefixes are remade in the backward pass, so what is kept is linear in the nodes.
            light = attention.is_plain(len(path)) and len(path) <= 3 * queries.shape[2]
            call = run if light or not torch.is_grad_enabled() else partial(checkpoint, run, use_reentrant=False)
            outputs.append(call(queries, key, value, path).transpose(1, 2))
        return torch.cat(outputs, 1).transpose(1, 2)

    def block_mask(self, window: int | None, device: torch.device) -> BlockMask:
        """Depth first, the nodes that see a key are consecutive. So the mask needs no [nodes, keys] tensor."""
        nodes, keys = len(self.tokens), self.offset + len(self.tokens)
        stops = torch.zeros(keys, dtype=torch.long)
        for path, end in zip(self.paths, accumulate(self.runs), strict=True):
            stops[path.cpu()] = end
        limits = torch.cat([torch.arange(self.offset), self.positions]) + (window or keys)
        # A key is seen by the nodes from its start to its stop, while their position is below its limit.
        rule = torch.arange(-self.offset, nodes), stops, limits, self.positions
        starts, stops, limits, positions = (F.pad(part, (0, -len(part) % BLOCK)).view(-1, BLOCK) for part in rule)

        low = torch.arange(0, nodes, BLOCK)[:, None]
        some = (starts[:, 0] < low + BLOCK) & (low < stops.amax(1)) & (positions.amin(1, True) < limits.amax(1))
        whole = (starts.amax(1) <= low) & (low + BLOCK <= stops.amin(1)) & (positions.amax(1, True) < limits.amin(1))
        tables: list[Any] = []
        for blocks in (some & ~whole, whole):  # for each block of nodes: how many blocks of keys, and which
            tables += blocks.sum(1), blocks.argsort(dim=1, descending=True, stable=True)
        tables = [to_device(table[None, None].int(), device) for table in tables]
        start, stop, limit, position = (to_device(t.flatten(), device) for t in (starts, stops, limits, positions))

        def sees(batch: Tensor, head: Tensor, node: Tensor, key: Tensor) -> Tensor:
            return (start[key] <= node) & (node < stop[key]) & (position[node] < limit[key])

        return BlockMask.from_kv_blocks(tables[0], tables[1], tables[2], tables[3], BLOCK, sees, (nodes, keys))


def _uses_flex(query: Tensor) -> bool:
    """It has no kernel for narrow heads, and wide ones exceed an H100's shared memory. One block is not worth it."""
    return FLEX and query.is_cuda and query.shape[2] > BLOCK and 16 <= query.shape[3] <= 256


@cache
def _compiled_flex() -> Any:
    """Sizes turn dynamic after the first, so a run compiles about five times. Past the limit, it fails aloud."""
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(flex_attention, fullgraph=True))


def _flex(attention: Attention, query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
    cap = attention.softcap
    capped = (lambda score, batch, head, node, key: torch.tanh(score / cap) * cap) if cap else None
    return _compiled_flex()(query.to(value.dtype), key.to(value.dtype), value, capped, mask, attention.scale, True)


def hidden_states(model: Any, tree: TokenTree) -> Tensor:
    """A Hugging Face causal model's final hidden state at each node, [nodes, D], from one pass of its backbone."""
    return backbone(model, tree) if takes_layouts(model) else _separately(model, tree)


def backbone(model: Any, layout: Layout) -> Tensor:
    """[N, D], for a model that `takes_layouts`."""
    return model.base_model(
        input_ids=to_device(layout.tokens[None], model.device),
        position_ids=to_device(layout.positions[None], model.device),
        attention_mask=torch.zeros(1, 1, 1, 1, device=model.device),  # a 4D mask keeps the model from making an N×N one
        use_cache=False,
        layout=layout,
    )[0][0]


def _separately(model: Any, tree: TokenTree) -> Tensor:
    """One row per leaf. In a causal model, padding on the right changes nothing before it."""
    rows = torch.nn.utils.rnn.pad_sequence([tree.tokens[path.cpu()] for path in tree.paths], batch_first=True)
    hidden = model.base_model(input_ids=rows.to(model.device), use_cache=False)[0]
    return torch.cat([row[len(p) - n : len(p)] for row, p, n in zip(hidden, tree.paths, tree.runs, strict=True)])


def takes_layouts(model: Any) -> bool:
    """Whether our attention function can serve this model. The first call installs it and tries it."""
    if not hasattr(model, "_takes_layouts"):
        model._takes_layouts = _install(model)
        if not model._takes_layouts:
            warnings.warn(f"{type(model).__name__} cannot share prefixes, so each sequence runs alone.", stacklevel=2)
    return model._takes_layouts


@torch.no_grad()
def _install(model: Any) -> bool:
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if not model.is_backend_compatible() or set(layer_types) - {"full_attention", "sliding_attention"}:
        return False
    before, modes = model.config._attn_implementation, [(module, module.training) for module in model.modules()]
    tree = TokenTree(sequences := [[5, 6, 7, 8, 9, 10], [5, 6, 11, 12], [13, 14, 15]])
    expected = _separately(model.eval(), tree)
    model.set_attn_implementation("tree_or_eager" if before == "eager" else "tree_or_sdpa")
    try:
        stemmed = TokenTree(sequences[:2], Stem(model, [5, 6]))
        works = agrees(backbone(model, tree), expected) and agrees(backbone(model, stemmed), expected[2:8])
    except (NotImplementedError, TypeError, ValueError):
        works = False
    if not works:
        model.set_attn_implementation(before)
    for module, training in modes:
        module.training = training
    return works


def agrees(found: Tensor, expected: Tensor) -> bool:
    """Equal but for rounding. A wrong computation misses by tens of percent."""
    exact = expected.dtype == torch.float32 and not torch.is_autocast_enabled(expected.device.type)
    return not (found.float() - expected.float()).norm() > (1e-2 if exact else 1e-1) * expected.float().norm()


def _attention(
    ordinary: str, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    source, layout = sys.modules[type(module).__module__], kwargs.pop("layout", None)
    if layout is None:
        function = source.eager_attention_forward if ordinary == "eager" else AttentionInterface()[ordinary]
        return function(module, query, key, value, *args, **kwargs)
    if any(kwargs.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("attention sinks and position biases")
    if "sliding_window" not in kwargs and hasattr(source, "create_sliding_window_causal_mask"):
        layer_types = getattr(module.config, "layer_types", None)  # this model tells only its mask about the window
        if not layer_types or layer_types[module.layer_idx] == "sliding_attention":
            kwargs["sliding_window"] = module.config.sliding_window
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    attention = Attention(module.layer_idx, scale, kwargs.get("sliding_window"), kwargs.get("softcap"))
    return layout.attend(attention, query, key, value).transpose(1, 2).contiguous(), None


for _ordinary in ("eager", "sdpa"):
    AttentionInterface.register(f"tree_or_{_ordinary}", partial(_attention, _ordinary))
    AttentionMaskInterface.register(f"tree_or_{_ordinary}", AttentionMaskInterface()[_ordinary])

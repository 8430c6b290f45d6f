"""Many sequences as one token tree, in which each shared token is computed once. Needs only torch and transformers.

    tree = TokenTree(sequences)
    hidden = hidden_states(model, tree)      # [nodes, D]
    hidden[tree.nodes[i]]                    # what sequence i gives by itself

The nodes go through the model as one row with explicit positions, and an attention function lets each see only its
ancestors. A recurrent layer, such as Qwen3.5's, walks the tree instead, and each branch starts from its parent's state.
Sharing ends at the first token that differs: what follows a swapped task is computed in both branches.

If you take this file:
- The first call gives the model those functions for good, because gradient checkpointing needs them again in the
  backward pass. The model's ordinary calls then use eager attention if they did before, and otherwise SDPA.
- That call also compares a small tree with separate passes. A model that differs warns, and gets separate sequences.
- On a GPU with the room for it, a layer's attention is one compiled FlexAttention call. That has not run on a GPU.
  Other devices, and TPNLL_FLEX=0, get a call for each run of nodes.
- Turn dropout off: a shared token has one dropout mask for all its sequences.
"""

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.cache_utils import LinearAttentionLayer

FLEX = os.environ.get("TPNLL_FLEX") != "0"
BLOCK = 128  # FlexAttention's tile
FLEX_MEMORY = {64: 57_344, 128: 98_304, 256: 147_456}  # the most bytes of shared memory that it takes, by head width
CHUNK = 128  # queries in one call, where no kernel skips the keys that they cannot see
# Without AMX, SDPA multiplies bf16 through MKL, at a third of the speed of a plain product.
SLOW_BF16_SDPA = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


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


@contextmanager
def forward_as(module: nn.Module, function: Callable[..., Tensor]) -> Iterator[None]:
    """For now, calling the module runs this function, between the hooks that wrappers have put on the module."""
    own = vars(module).get("forward")
    module.forward = function
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own


# Attention


class Attention(NamedTuple):
    """One layer's attention. Everywhere, the Q queries are the last Q of the K keys' positions."""

    layer: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None  # [H, 1, 1]; gpt-oss's scores of a key that has no value

    def mask(self, query: Tensor, key: Tensor) -> Tensor:
        """bool [Q, K]: what each query sees."""
        (q, k), window = (query.shape[2], key.shape[2]), self.window or key.shape[2]
        return query.new_ones(q, k, dtype=torch.bool).tril_(k - q).triu_(k - q - window + 1)

    def weights(self, query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
        """query [B, H, Q, d], key [B, Hkv, K, d] → fp32 [B, H, Q, K]. The mask is boolean or additive."""
        grouped = query.reshape(*key.shape[:2], -1, query.shape[3])  # so that no key is copied for each of its heads
        scores = _Scores.apply(grouped, key, self.scale).view(*query.shape[:3], -1)
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores = scores + (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
        if self.sinks is None:
            return scores.softmax(-1)
        return torch.cat([scores, self.sinks.float().expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]

    def makes_weights(self, query: Tensor) -> bool:
        """Whether SDPA cannot serve, or would be the slower way."""
        is_slow = SLOW_BF16_SDPA and query.is_cpu and query.dtype == torch.bfloat16
        return is_slow or bool(self.softcap) or self.sinks is not None

    def sees_all(self, keys: int) -> bool:
        return keys <= (self.window or keys)

    def masked(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """query [B, H, Q, d], key and value [B, Hkv, K, d] → [B, H, Q, d]."""
        if self.makes_weights(query):
            weights = self.weights(query, key, mask).to(value.dtype)
            return (weights.reshape(*key.shape[:2], -1, key.shape[2]) @ value).view(*query.shape[:3], -1)
        groups = query.shape[1] // key.shape[1]
        if not query.is_cpu and groups > 1:  # some GPU backends meet grouped heads with the quadratic fallback
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        return F.scaled_dot_product_attention(query, key, value, mask, scale=self.scale, enable_gqa=query.is_cpu)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """As `masked`, with the layer's own causal mask."""
        q, k = query.shape[2], key.shape[2]
        if query.is_cuda and not self.makes_weights(query):
            mask = causal_lower_right(q, k) if self.sees_all(k) else self.mask(query, key)
            return self.masked(query, key, value, mask)
        outputs, seen = [], k - q
        for chunk in query.split(CHUNK, 2):  # is_causal aligns the wrong corner, and skips only whole 512s of keys
            first = max(0, seen + 1 - (self.window or k))
            seen += chunk.shape[2]
            keys, values = key[:, :, first:seen], value[:, :, first:seen]
            if self.sees_all(seen):
                mask = _corner(2 ** seen.bit_length(), value.device)[-chunk.shape[2] :, -seen:]
            else:
                mask = self.mask(chunk, keys)
            outputs.append(self.masked(chunk, keys, values, mask))
        return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]


class _Scores(torch.autograd.Function):
    """scale · query @ key.mT in fp32. Some models' scores run to thousands, where bf16 would round them by eight."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key)
        ctx.scale = scale
        # Told that the factors are only bf16, torch takes oneDNN, which is twice as fast as MKL.
        factors = "bf16" if query.dtype == torch.bfloat16 else "none"
        with torch.autocast(query.device.type, enabled=False), torch.backends.mkldnn.flags(True, None, None, factors):
            return (query.float() * scale) @ key.float().mT

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        query, key = ctx.saved_tensors
        upstream = upstream.to(query.dtype)
        return (upstream @ key) * ctx.scale, upstream.mT @ (query * ctx.scale), None


@cache
@torch.inference_mode(False)
def _corner(keys: int, device: torch.device) -> Tensor:
    """An additive causal mask, [CHUNK, keys]. Calls take views of it, so the backward pass keeps no mask."""
    return torch.full((CHUNK, keys), -math.inf, dtype=torch.float32, device=device).triu_(keys - CHUNK + 1)


# Recurrent and convolutional layers

State = dict[nn.Module, dict[str, Tensor]]  # what each such layer remembers after some token; empty at the start


class Segment(NamedTuple):
    """The next tokens of a row, equally many for each of some sequences. Each reads a state, and fills another."""

    length: int  # of them all
    before: list[State]
    after: list[State]


class Recurrence(NamedTuple):
    """One such layer. It runs the model's own code, and so its fast kernels where those are installed."""

    layer: Any
    forward: Callable[..., Tensor]

    def __call__(self, hidden: Tensor, segments: Sequence[Segment]) -> Tensor:
        """[1, N, D] → [1, N, D]. The projections take the row once, or each segment would cast their weights anew."""
        lengths, outputs = [segment.length for segment in segments], list[Tensor]()
        parts = zip(hidden[0].split(lengths), segments, strict=True)
        inputs = [part.unflatten(0, (len(segment.before), -1)) for part, segment in parts]
        projected: dict[Callable[..., Tensor], Sequence[Tensor]] = {}

        def project(linear: Callable[..., Tensor], given: Tensor) -> Tensor:
            if given is not inputs[len(outputs)]:
                return linear(given)
            if linear not in projected:
                projected[linear] = linear(hidden).split(lengths, 1)
            return projected[linear][len(outputs)].reshape(*given.shape[:2], -1)

        last = getattr(self.layer, "out_proj", None) or self.layer.o_proj
        with ExitStack() as stack:
            for child in self.layer.children():
                if hasattr(child, "in_features") and child is not last:
                    stack.enter_context(forward_as(child, partial(project, child.forward)))
            stack.enter_context(forward_as(last, lambda given: given))
            for part, segment in zip(inputs, segments, strict=True):
                outputs.append(self.step(part, segment).flatten(0, 1))
        return last(torch.cat(outputs)[None])

    def step(self, hidden: Tensor, segment: Segment) -> Tensor:
        before = [state.get(self.layer, {}) for state in segment.before]
        carried = _Carried({name: torch.cat([one[name] for one in before]) for name in before[0]})
        output = self.forward(hidden, Cache(layers=[carried] * (self.layer.layer_idx + 1)))
        for row, state in enumerate(segment.after):  # copies, since a view would keep the whole batch in memory
            state[self.layer] = {name: rows[row : row + 1].clone() for name, rows in carried.state.items()}
        return output


class _Carried(LinearAttentionLayer):
    """transformers' cache of one layer, but never written in place. So branches can share it, and gradients pass."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        self.state, self.record_past, self.has_previous_state[0] = state, True, bool(state)
        self.conv_states[0], self.recurrent_states[0] = state.get("conv"), state.get("recurrent")

    def update_conv_state(self, conv_states: Tensor, *_: Any, **options: Any) -> Tensor:
        """[B, channels, tokens] → the same, after the tokens that the convolution still sees."""
        width, before = options["conv_kernel_size"], self.state.get("conv")
        whole = F.pad(conv_states, (width, 0)) if before is None else torch.cat([before, conv_states], 2)
        self.state["conv"] = whole[..., -width:]
        return whole

    def update_recurrent_state(self, recurrent_states: Any, *_: Any, **__: Any) -> Tensor:
        self.state["recurrent"] = recurrent_states
        return recurrent_states


def recurrent_layers(model: Any) -> list[nn.Module]:
    """Mamba's, Qwen3.5's and LFM2's all have a short convolution."""
    layers = (layer for layer in model.get_decoder().modules() if hasattr(layer, "layer_idx"))
    return [layer for layer in layers if any(isinstance(child, nn.Conv1d) for child in layer.children())]


# Layouts


class Layout(Protocol):
    """A row of tokens, and the rule for what each of them attends to."""

    tokens: Tensor
    positions: Tensor

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """query [1, H, N, d], key and value [1, Hkv, N, d] → [1, H, N, d]."""

    def recur(self, recurrence: Recurrence, hidden: Tensor) -> Tensor:
        """[1, N, D] → [1, N, D]."""


class Stem:
    """A prefix of several trees, such as the instructions in every micro-batch. It is computed once, both ways.

    Give it to each `TokenTree`, and call its `backward` after theirs: until then the gradient lacks the stem's part.
    That second pass is not for DDP or FSDP.
    """

    def __init__(self, model: Any, tokens: Sequence[int]) -> None:
        self.tree = TokenTree([tokens])
        self.tokens: Tensor = self.tree.tokens
        self.positions: Tensor = self.tree.positions
        self.keys: dict[int, list[Tensor]] = {}  # each layer's keys and values
        self.state: State = {}
        self.cuts: list[tuple[Tensor, Tensor]] = []  # each of those as computed, and as the trees get it
        backbone(model, self)
        if not self.cuts:
            raise ValueError("A stem needs a model for which `takes_layouts` has returned True.")

    def cut(self, computed: Tensor) -> Tensor:
        """A copy on which the trees' gradients gather."""
        self.cuts.append((computed, computed.detach().requires_grad_(computed.requires_grad)))
        return self.cuts[-1][1]

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if attention.layer not in self.keys:  # checkpointing comes by a second time
            self.keys[attention.layer] = [self.cut(key), self.cut(value)]
        return self.tree.attend(attention, query, key, value)

    def recur(self, recurrence: Recurrence, hidden: Tensor) -> Tensor:
        after: State = {}
        output = recurrence(hidden, [Segment(len(self.tokens), [{}], [after])])
        if recurrence.layer not in self.state:
            self.state[recurrence.layer] = {name: self.cut(part) for name, part in after[recurrence.layer].items()}
        return output

    def backward(self) -> None:
        reached = {computed: copy.grad for computed, copy in self.cuts if copy.grad is not None}
        if reached:
            torch.autograd.backward(list(reached), list(reached.values()))
        self.keys, self.state, self.cuts = {}, {}, []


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
            parts = zip(self.stem.keys[attention.layer], (key, value), strict=True)
            key, value = (torch.cat(pair, 2) for pair in parts)
        if _uses_flex(query) and len(self.runs) > 1:
            if attention.window not in self.masks:
                self.masks[attention.window] = self.block_mask(attention.window, key.device)
            return _flex(attention, query, key, value, self.masks[attention.window])
        if self.paths[0].device != key.device:
            self.paths = [to_device(path, key.device) for path in self.paths]

        def run(query: Tensor, key: Tensor, value: Tensor, path: Tensor) -> Tensor:
            return attention(query, key.index_select(2, path), value.index_select(2, path))

        outputs, makes_weights = [], attention.makes_weights(query)
        for queries, path in zip(query.split(self.runs, 2), self.paths, strict=True):
            # Weights, masks and long prefixes are remade in the backward pass, so what is kept is linear in the nodes.
            light = not makes_weights and attention.sees_all(len(path)) and len(path) <= 3 * queries.shape[2]
            call = run if light or not torch.is_grad_enabled() else partial(checkpoint, run, use_reentrant=False)
            seen = len(path) - queries.shape[2]
            for chunk in queries.split(CHUNK, 2) if makes_weights else [queries]:
                seen += chunk.shape[2]
                outputs.append(call(chunk, key, value, path[:seen]).transpose(1, 2))
        return torch.cat(outputs, 1).transpose(1, 2)

    def recur(self, recurrence: Recurrence, hidden: Tensor) -> Tensor:
        walk, places, pieces = self.walk
        states = [self.stem.state if self.stem else {}, *(State() for _ in pieces)]
        segments = [Segment(length, [states[parent]], [states[i]]) for i, (parent, length) in enumerate(pieces, 1)]
        walked = recurrence(hidden.index_select(1, to_device(walk, hidden.device)), segments)
        return walked.index_select(1, to_device(places, hidden.device))

    @cached_property
    def walk(self) -> tuple[Tensor, Tensor, list[tuple[int, int]]]:
        """The nodes from branch to branch; each node's place among those; and each piece's parent and length.

        Pieces count from 1, after the stem. None is a single token, whose fast kernels have no backward pass.
        So such a token is walked again by each branch after it, and a leaf takes it twice.
        """
        paths = [path.cpu().numpy()[self.offset :] - self.offset for path in self.paths]
        starts = [len(path) - run for path, run in zip(paths, self.runs, strict=True)]
        walk, pieces, above = list[int](), [], [(0, 0)]  # where the pieces above end, and their numbers
        for i, path in enumerate(paths):
            above = [(end, number) for end, number in above if end <= starts[i]]
            for stop in sorted({*accumulate(starts[i + 1 :], min), len(path)}):
                start, parent = above[-1]
                if stop - start > 1 or stop == len(path):
                    nodes = path[start:stop].tolist()
                    walk += nodes if nodes[1:] else nodes * 2
                    pieces.append((parent, max(2, len(nodes))))
                    above.append((stop, len(pieces)))
        return torch.tensor(walk), torch.from_numpy(np.unique(walk, return_index=True)[1]), pieces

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
    """It has no kernel for narrow heads, and wide ones exceed the card's shared memory. One block is not worth it."""
    if not (FLEX and query.is_cuda and query.shape[2] > BLOCK and query.shape[3] >= 16):
        return False
    shared = getattr(torch.cuda.get_device_properties(query.device), "shared_memory_per_block_optin", 0)  # not on AMD
    return any(query.shape[3] <= width and needed <= shared for width, needed in FLEX_MEMORY.items())


@cache
def _compiled_flex() -> Any:
    """Sizes turn dynamic after the first, so a run compiles about five times. Past the limit, it fails aloud."""
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(flex_attention, fullgraph=True))


def _flex(attention: Attention, query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
    cap = attention.softcap
    capped = (lambda score, batch, head, node, key: torch.tanh(score / cap) * cap) if cap else None
    flex = partial(_compiled_flex(), query, key, value, capped, mask, attention.scale, True)
    if attention.sinks is None:
        return flex()
    output, totals = flex(return_aux=AuxRequest(lse=True))
    return output * torch.sigmoid(totals.lse[..., None] - attention.sinks).to(output.dtype)  # what the sink leaves


# The model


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
    """Whether our functions can serve this model's layers. The first call installs them and tries them."""
    if not hasattr(model, "_takes_layouts"):
        model._takes_layouts = _install(model)
        if not model._takes_layouts:
            warnings.warn(f"{type(model).__name__} cannot share prefixes, so each sequence runs alone.", stacklevel=2)
    return model._takes_layouts


@torch.no_grad()
def _install(model: Any) -> bool:
    recurrent, known = recurrent_layers(model), {"full_attention", "sliding_attention"}
    known |= {"linear_attention", "conv", "hybrid", "mlp", "moe"} if recurrent else set()
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if not (model.is_backend_compatible() or recurrent) or set(layer_types) - known:
        return False
    before, modes = model.config._attn_implementation, [(module, module.training) for module in model.modules()]
    tree = TokenTree(sequences := [[5, 6, 7, 8, 9, 10], [5, 6, 11, 12], [13, 14, 15]])
    expected = _separately(model.eval(), tree)
    if len(recurrent) < len(layer_types) or "hybrid" in layer_types or not recurrent:  # Mamba has no attention
        model.set_attn_implementation("tree_or_eager" if before == "eager" else "tree_or_sdpa")
    for layer in recurrent:
        layer.forward = partial(_recurrent, Recurrence(layer, layer.forward))
    try:
        stem = Stem(model, [5, 6])
        works = len(stem.state) == len(recurrent) and agrees(backbone(model, tree), expected)
        works = works and agrees(backbone(model, TokenTree(sequences[:2], stem)), expected[2:8])
    except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError):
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
    if kwargs.get("position_bias") is not None:
        raise NotImplementedError("position biases")
    if "sliding_window" not in kwargs and hasattr(source, "create_sliding_window_causal_mask"):
        layer_types = getattr(module.config, "layer_types", None)  # this model tells only its mask about the window
        if not layer_types or layer_types[module.layer_idx] == "sliding_attention":
            kwargs["sliding_window"] = module.config.sliding_window
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    sinks = None if kwargs.get("s_aux") is None else kwargs["s_aux"].view(-1, 1, 1)
    attention = Attention(module.layer_idx, scale, kwargs.get("sliding_window"), kwargs.get("softcap"), sinks)
    output = layout.attend(attention, query.to(value.dtype), key.to(value.dtype), value)  # autocast leaves those fp32
    return output.transpose(1, 2).contiguous(), None


def _recurrent(recurrence: Recurrence, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    layout = kwargs.pop("layout", None)
    return layout.recur(recurrence, hidden_states) if layout else recurrence.forward(hidden_states, *args, **kwargs)


for _ordinary in ("eager", "sdpa"):
    AttentionInterface.register(f"tree_or_{_ordinary}", partial(_attention, _ordinary))
    AttentionMaskInterface.register(f"tree_or_{_ordinary}", AttentionMaskInterface()[_ordinary])

"""Token NLLs straight from hidden states, without the logits. Needs only torch, and triton for CUDA.

    nll = token_nll(hidden, model.lm_head.weight, targets)

The forward pass keeps two numbers per row: the target's logit, and the log-sum-exp of all the *other* logits.
The NLL is the softplus of their gap, which stays accurate at 1e-8, where cross-entropy has long rounded to 0.
The backward pass recomputes the logits' gradient one slab of the vocabulary at a time. It uses no atomics.

If you take this file:
- `hidden @ weight.T` is not every model's logits. Gemma 2 needs `softcap`, Cohere and Granite `scale`, Phi `bias`.
- Under DDP or FSDP, call it inside the wrapped module's `forward`, or the head's gradient is not synchronised.
- On a GPU, the first call for a shape waits while tile sizes are timed. Triton needs a C compiler for that.
  TPNLL_TRITON=0 gives the same function in plain torch.
- The Triton source has run in Triton's interpreter and compiles for sm_75 to sm_120. It has not run on a GPU.
"""

import importlib.util
import math
import os
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SLAB = 4096  # vocabulary entries whose logits, or their gradient, exist at one time outside the kernel
COLUMNS = 128  # vocabulary entries in a tile
TILES = {  # (rows, depth, warps, stages) to tune among, by bytes per element; fp32 does without tensor cores
    2: [(128, 64, 8, 3), (128, 64, 8, 4), (64, 64, 4, 4), (64, 128, 8, 3)],
    4: [(16, 16, 8, 2)],
}
HAS_TRITON = os.environ.get("TPNLL_TRITON") != "0" and importlib.util.find_spec("triton") is not None


class Head(NamedTuple):
    """logits = softcap(scale * (hidden @ weight.T + bias)) / temperature, with weight [V, D] and bias [V]."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def logits(self, hidden: Tensor, slab: slice = slice(None)) -> Tensor:
        """[N, D] → fp32 [N, slab]."""
        bias = None if self.bias is None else self.bias[slab].float()
        # Told that the factors are only bf16, a CPU multiplies twice as fast, and still gives fp32.
        factors = "bf16" if hidden.dtype == self.weight.dtype == torch.bfloat16 else "none"
        with torch.backends.mkldnn.flags(True, None, None, factors):
            return self.finish(F.linear(hidden.float(), self.weight[slab].float(), bias))

    def finish(self, product: Tensor) -> Tensor:
        """The linear layer's output → fp32 logits."""
        logits = product.float()
        if self.softcap:
            return torch.tanh(logits * (self.scale / self.softcap)) * (self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits * (self.scale / self.temperature)

    def slabs(self) -> Iterator[slice]:
        return (slice(start, min(start + SLAB, len(self.weight))) for start in range(0, len(self.weight), SLAB))


def token_nll(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> Tensor:
    """hidden [N, D], weight [V, D], targets [N] → fp32 [N]; 0 where ignored. The options apply in their order."""
    if hasattr(weight, "to_local") or weight.ndim != 2:
        raise ValueError(
            "The head's weight is sharded. Call token_nll inside the forward of the module that you passed to "
            "fully_shard, where the weight is whole, and do not shard the head by itself."
        )
    if hidden.shape != (len(targets), weight.shape[1]) or targets.ndim != 1:
        raise ValueError(f"Expected [N, D], [V, D] and [N], not {hidden.shape}, {weight.shape} and {targets.shape}.")
    if temperature <= 0:
        raise ValueError(f"The temperature must be above 0, not {temperature}.")
    ignored = targets == ignore_index
    targets = targets.long().masked_fill(ignored, 0)
    # A GPU would stall for this check. There, such a target's NLL is NaN.
    if hidden.is_cpu and ((targets < 0) | (targets >= len(weight))).any():
        raise ValueError(f"A target lies outside the vocabulary of {len(weight)}, and is not ignore_index.")
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    hidden, weight = hidden.to(dtype).contiguous(), weight.to(dtype).contiguous()
    bias = None if bias is None else bias.contiguous()
    gap = _Gap.apply(hidden, targets, weight, bias, scale, softcap, temperature)
    return -F.logsigmoid(-gap).masked_fill(ignored, -0.0)


def _uses_triton(hidden: Tensor) -> bool:
    return HAS_TRITON and hidden.is_cuda and hidden.element_size() in TILES


class _Gap(torch.autograd.Function):
    """logsumexp(other logits) - target logit. Its gradient is the others' softmax, and -1 at the target."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
    ) -> Tensor:
        forward = _triton_forward if _uses_triton(hidden) else _torch_forward
        with torch.autocast(hidden.device.type, enabled=False):
            others, chosen = forward(hidden, targets, Head(weight, bias, *options))
        ctx.save_for_backward(hidden, targets, weight, bias, others)
        ctx.options = options
        return others - chosen

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, weight, bias, others = ctx.saved_tensors
        head, upstream = Head(weight, bias, *ctx.options), upstream.contiguous()
        backward = _triton_backward if _uses_triton(hidden) else _torch_backward
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[2] else None
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[3] else None
        with torch.autocast(hidden.device.type, enabled=False):
            for slab in head.slabs():
                d_logits = backward(hidden, targets, head, slab, others, upstream)
                d_hidden += d_logits @ weight[slab]
                if d_weight is not None:
                    torch.mm(d_logits.T, hidden, out=d_weight[slab])
                if d_bias is not None:
                    d_bias[slab] = d_logits.sum(0, dtype=torch.float32)
        return d_hidden.to(hidden.dtype), None, d_weight, d_bias, None, None, None


def _is_target(targets: Tensor, slab: slice) -> Tensor:
    return targets[:, None] == torch.arange(slab.start, slab.stop, device=targets.device)


def _torch_forward(hidden: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """→ the others' log-sum-exp and the target's logit, fp32 [N] each."""
    others = torch.full_like(targets, -math.inf, dtype=torch.float32)
    chosen = torch.full_like(others, math.nan)
    for slab in head.slabs():
        logits = head.logits(hidden, slab)
        column = (targets - slab.start).clamp(0, logits.shape[1] - 1)[:, None]
        here, found = column[:, 0] + slab.start == targets, logits.gather(1, column)[:, 0]
        chosen = torch.where(here, found, chosen)
        logits.scatter_(1, column, found.masked_fill(here, -math.inf)[:, None])
        others = torch.logaddexp(others, logits.logsumexp(1))
    return others, chosen


def _torch_backward(
    hidden: Tensor, targets: Tensor, head: Head, slab: slice, others: Tensor, upstream: Tensor
) -> Tensor:
    """→ the gradient of hidden @ weight[slab].T, [N, slab]."""
    logits = head.logits(hidden, slab)
    gradient = (logits - others[:, None]).exp_().masked_fill_(_is_target(targets, slab), -1.0)
    if head.softcap:
        gradient *= 1 - (logits * (head.temperature / head.softcap)) ** 2
    return gradient.mul_(upstream[:, None] * (head.scale / head.temperature)).to(hidden.dtype)


def _triton_forward(hidden: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """As `_torch_forward`, in one launch. Reply rows are few, so the grid spans the vocabulary too."""
    tiles = triton.cdiv(len(head.weight), COLUMNS)
    others = hidden.new_empty((tiles, len(hidden)), dtype=torch.float32)
    chosen = torch.full_like(targets, math.nan, dtype=torch.float32)
    _launch(_forward_kernel, hidden, targets, head, slice(0, len(head.weight)), others, chosen)
    return others.logsumexp(0), chosen


def _triton_backward(
    hidden: Tensor, targets: Tensor, head: Head, slab: slice, others: Tensor, upstream: Tensor
) -> Tensor:
    """As `_torch_backward`."""
    gradient = hidden.new_empty((len(hidden), slab.stop - slab.start))
    _launch(_backward_kernel, hidden, targets, head, slab, others, upstream, gradient)
    return gradient


def _launch(kernel: Any, hidden: Tensor, targets: Tensor, head: Head, slab: slice, *buffers: Tensor) -> None:
    (rows, width), columns = hidden.shape, triton.cdiv(slab.stop - slab.start, COLUMNS)
    tuned = _tuner(kernel, hidden.element_size(), rows.bit_length() // 2, len(head.weight), hidden.is_cpu)
    with torch.cuda.device_of(hidden):
        tuned[lambda tile: (triton.cdiv(rows, tile["ROWS"]), columns)](
            *(hidden, head.weight, head.bias, targets, *buffers, rows, slab.start, slab.stop),
            *(float(head.scale), float(head.temperature), float(head.softcap or 0), width),
            UPCAST=hidden.is_cpu,  # the interpreter multiplies bf16 wrongly
            COLUMNS=COLUMNS,
        )


@cache
def _tuner(kernel: Any, size: int, scale_of_rows: int, vocabulary: int, interpreted: bool) -> Any:
    """Tiles are timed once for each head, and each fourfold range of rows. The interpreter cannot time them."""
    tiles = TILES[size][:1] if interpreted else TILES[size]
    configs = [triton.Config({"ROWS": rows, "DEPTH": depth}, warps, stages) for rows, depth, warps, stages in tiles]
    return triton.autotune(configs, key=["WIDTH"])(kernel)


if HAS_TRITON:
    import triton
    import triton.language as tl

    # fmt: off
    @triton.jit
    def _tile_logits(
        hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: int, stop: int,
        scale: float, temperature: float, SOFTCAP: tl.constexpr, WIDTH: tl.constexpr, UPCAST: tl.constexpr,
        ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    ) -> tl.tensor:
        """fp32 [ROWS, COLUMNS]. Rows and columns past the edge wrap round, and the caller masks them."""
        depth = tl.arange(0, DEPTH)
        left = hidden + (rows % n).to(tl.int64)[:, None] * WIDTH + depth[None, :]
        right = weight + (columns % stop).to(tl.int64)[None, :] * WIDTH + depth[:, None]
        logits = tl.zeros((ROWS, COLUMNS), tl.float32)
        for offset in range(0, WIDTH, DEPTH):
            a = tl.load(left + offset, depth[None, :] < WIDTH - offset, 0.0)
            b = tl.load(right + offset, depth[:, None] < WIDTH - offset, 0.0)
            if UPCAST:
                a, b = a.to(tl.float32), b.to(tl.float32)
            logits = tl.dot(a, b, logits, input_precision="ieee")
        if bias is not None:
            logits += tl.load(bias + columns % stop).to(tl.float32)[None, :]
        logits *= scale
        if SOFTCAP > 0:
            logits = SOFTCAP * (2 * tl.sigmoid(logits * (2 / SOFTCAP)) - 1)
        return logits * (1 / temperature)

    @triton.jit(do_not_specialize=["n"])
    def _forward_kernel(
        hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, targets: tl.tensor, others: tl.tensor, chosen: tl.tensor,
        n: int, start: int, stop: int, scale: float, temperature: float, SOFTCAP: tl.constexpr, WIDTH: tl.constexpr,
        UPCAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    ) -> None:
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        first = start + tl.program_id(1) * COLUMNS
        columns = first + tl.arange(0, COLUMNS)
        logits = _tile_logits(
            hidden, weight, bias, rows, columns, n, stop, scale, temperature,
            SOFTCAP, WIDTH, UPCAST, ROWS, COLUMNS, DEPTH,
        )
        target = tl.load(targets + rows, rows < n, -1)
        is_target = columns[None, :] == target[:, None]
        here = (target >= first) & (target < tl.minimum(first + COLUMNS, stop))
        tl.store(chosen + rows, tl.sum(tl.where(is_target, logits, 0.0), 1), here)
        logits = tl.where(is_target | (columns[None, :] >= stop), -1e30, logits)  # finite: a tile may hold no other
        top = tl.max(logits, 1)
        total = tl.sum(tl.exp(logits - top[:, None]), 1)
        tl.store(others + tl.program_id(1).to(tl.int64) * n + rows, top + tl.log(total), rows < n)

    @triton.jit(do_not_specialize=["n"])
    def _backward_kernel(
        hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, targets: tl.tensor, others: tl.tensor,
        upstream: tl.tensor, out: tl.tensor,
        n: int, start: int, stop: int, scale: float, temperature: float, SOFTCAP: tl.constexpr, WIDTH: tl.constexpr,
        UPCAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    ) -> None:
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        columns = start + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        logits = _tile_logits(
            hidden, weight, bias, rows, columns, n, stop, scale, temperature,
            SOFTCAP, WIDTH, UPCAST, ROWS, COLUMNS, DEPTH,
        )
        softmax = tl.exp(tl.minimum(logits - tl.load(others + rows % n)[:, None], 0.0))
        gradient = tl.where(columns[None, :] == tl.load(targets + rows % n)[:, None], -1.0, softmax)
        if SOFTCAP > 0:
            squashed = logits * (temperature / SOFTCAP)
            gradient *= 1 - squashed * squashed
        gradient *= (tl.load(upstream + rows % n) * (scale / temperature))[:, None]
        out += rows.to(tl.int64)[:, None] * (stop - start) + (columns - start)[None, :]
        tl.store(out, gradient, (rows[:, None] < n) & (columns[None, :] < stop))
    # fmt: on

"""The fused NLL beside other ways to each token's NLL: time, memory, and accuracy where the NLL is tiny.

    python -m experiments.benchmarks.heads

On a GPU it takes Qwen3-8B's head in bf16, and on a CPU SmolLM2-135M's in fp32. The timed loss is a plain mean, since
Liger can differentiate nothing else. The GPU's peers are `pip install liger-kernel cut-cross-entropy`.
"""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from experiments.benchmarks.timing import race
from tpnll import ranks
from tpnll.cli import flag, launch, say
from tpnll.kernels.fused_nll import token_nll
from tpnll.models import has_bf16

TokenNll = Callable[[Tensor, Tensor, Tensor], Tensor]  # hidden [N, D], weight [V, D], targets [N] → [N]


@dataclass(frozen=True)
class Settings:
    repeats: int = flag(5, "timings of each contender", low=1)
    small: bool = flag(False, "tiny shapes, to try this script")
    seed: int = flag(0, "of the weights and the tokens")


def eager(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets, reduction="none")


def torch_chunked(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions()  # without options, it makes the whole logits
    return F.linear_cross_entropy(hidden, weight, targets, reduction="none", options=options)


def trl_chunked(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction

    return -ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 32768, None, 1.0, ())[0]


def liger(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Where gradients are on, it gives only the mean."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(reduction="mean" if hidden.requires_grad else "none")(
        weight, hidden, targets
    )


def cut(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """By default it skips the tiles with small gradients, which is less work, and wrong under the floor."""
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, targets, reduction="none", filter_eps=None)


def contenders() -> dict[str, TokenNll]:
    found: dict[str, TokenNll] = {"Eager torch": eager, "tpnll": token_nll}
    has_gpu = ranks.device().type == "cuda"
    for name, function, lack in [
        ("torch's `linear_cross_entropy`", torch_chunked, "" if hasattr(F, "linear_cross_entropy") else "torch 2.13"),
        ("TRL's chunked log-probabilities", trl_chunked, missing("trl")),
        ("`torch.compile`", torch.compile(eager), "" if has_gpu else "a GPU"),
        ("Liger", liger, missing("liger_kernel") if has_gpu else "a GPU"),
        ("cut-cross-entropy", cut, missing("cut_cross_entropy") if has_gpu else "a GPU"),
    ]:
        if lack:
            print(f"Skipped: {name}, which needs {lack}.")
        else:
            found[name] = function
    return found


def missing(*packages: str) -> str:
    return " and ".join(name for name in packages if not importlib.util.find_spec(name))


def accuracy(functions: dict[str, TokenNll], weight: Tensor) -> None:
    """The largest relative error against fp64, on rows that point more and more at their target."""
    targets = torch.randint(len(weight), (512,), device=weight.device)
    direction = weight[targets].float() / weight[targets].float().square().sum(1, keepdim=True)
    hidden = (torch.linspace(0, 34, len(targets), device=weight.device)[:, None] * direction).to(weight.dtype)
    exact = F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="none")
    print("| Largest relative error, at an NLL of | over 0.1 | 1e-5 to 1e-3 | 1e-8 to 1e-6 |\n|---|---|---|---|")
    for name, function in functions.items():
        errors = (function(hidden, weight, targets) / exact - 1).abs()
        bands = [errors[(low < exact) & (exact < high)] for low, high in ((0.1, 100), (1e-5, 1e-3), (1e-8, 1e-6))]
        print(f"| {name} | {' | '.join(f'{band.max():.0e}' for band in bands)} |")
    print(flush=True)


def main(settings: Settings) -> None:
    torch.manual_seed(settings.seed)
    device, dtype = ranks.device(), torch.bfloat16 if has_bf16(None) else torch.float32
    rows, width, vocabulary = (8192, 4096, 151_936) if device.type == "cuda" else (2048, 576, 49_152)
    if settings.small:
        rows, width, vocabulary = 64, 256, 500
    hidden = torch.randn(rows, width, device=device, dtype=dtype, requires_grad=True)
    weight = (torch.randn(vocabulary, width, device=device, dtype=dtype) / width**0.5).requires_grad_()
    targets, functions = torch.randint(vocabulary, (rows,), device=device), contenders()

    def forward_backward(function: TokenNll) -> float:
        loss = function(hidden, weight, targets).mean()
        torch.autograd.grad(loss, [hidden, weight])
        return loss.item()

    calls = {name: partial(forward_backward, function) for name, function in functions.items()}
    for name, call in calls.items():  # compiling and tuning take memory of their own
        say(f"{name}: loss {call():.4f}")
    print(f"Forward and backward in {dtype}: {rows:,} rows, and a head of {width:,} × {vocabulary:,}.")
    print(f"The peaks include {(hidden.nbytes + weight.nbytes) / 1e9:.2f} GB of gradients.")
    plain, *others = race(calls, settings.repeats)
    if any(abs(entry.result / plain.result - 1) > 1e-2 for entry in others):
        raise AssertionError("The contenders do not compute the same loss.")
    accuracy(functions, weight.detach())


if __name__ == "__main__":
    launch(main, Settings, __doc__)

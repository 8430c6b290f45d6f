"""Supervised fine-tuning with the floor loss of Task-Perturbed NLL Optimization.

    torchrun train_sft.py --lam 0.1                                   # on the built-in ALFWorld demonstrations
    torchrun --nproc-per-node 8 train_sft.py --lam 0.1 --model NAME --data episodes.jsonl --batch-size 32

A reply should be less likely under another task than under its own. The floor keeps that contrast at least as large
as it is in a frozen reference:

    ρ = NLL_swapped / (NLL_vanilla + ε)        L = L_SFT + λ · max(0, log ρ_ref − log ρ)

That much is the paper's. Ours: an instance is a step, and its NLL the mean over its reply; replacements with the same
goal are dropped; the reference is the starting model, scored ahead of training. docs/method.md has the reasons.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnll import models, ranks
from tpnll.batches import Example, examples, micro_batches
from tpnll.cli import flag, launch
from tpnll.kernels.shared_prefix import to_device
from tpnll.parallel import Model
from tpnll.plan import Data, Pairing, Plan, neighbour
from tpnll.preview import preview
from tpnll.reference import locate_reference, reference_scores, with_reference
from tpnll.runs import Training, open_run


@dataclass(frozen=True)
class Settings(Training, Data):
    model: str = flag(models.DEFAULT_MODEL, "a Hub name, a model folder or a run folder")
    lam: float = flag(0.1, "λ, the floor's weight; 0 is plain SFT", low=0)
    eps: float = flag(1e-6, "ε in ρ's denominator", low=1e-30)
    ref: str | None = flag(None, "the reference (default: --model)")
    lr: float | None = flag(None, "peak learning rate (default: 1e-5; 2e-4 with LoRA or under 1,024 wide)", low=0)
    dry_run: bool = flag(False, "show what the run would learn from, and stop")


def floor_loss(nll: Tensor, nll_swapped: Tensor, ref_nll: Tensor, ref_nll_swapped: Tensor, eps: float = 1e-6) -> Tensor:
    """max(0, log ρ_ref − log ρ) for each step. All are [steps], and each NLL is a mean over a reply's tokens."""
    log_rho = nll_swapped.clamp(min=1e-12).log() - (nll + eps).log()
    log_rho_ref = ref_nll_swapped.clamp(min=1e-12).log() - (ref_nll + eps).log()
    return torch.relu(log_rho_ref - log_rho)


class Pairs(NamedTuple):
    """The steps of a micro-batch that have two branches."""

    steps: list[Example]
    nll: Tensor  # [steps]
    nll_swapped: Tensor  # [steps]
    hidden: Tensor  # [steps, 2 branches, D], at each prompt's last token
    reply_length: float  # the mean over the whole update


Penalty = Callable[[Pairs, Any], Tensor]  # (pairs, settings) → [steps]; experiments/methods.py has others


def floor(pairs: Pairs, settings: Settings) -> Tensor:
    reference = to_device(torch.tensor([step.reference for step in pairs.steps]).view(-1, 2), pairs.nll.device)
    return floor_loss(pairs.nll, pairs.nll_swapped, reference[:, 0], reference[:, 1], settings.eps)


def measure(
    model: Model, episodes: list[list[Example]], settings: Settings, penalty: Penalty = floor
) -> dict[str, Any]:
    """The loss of one batch, of which each rank gives its episodes. Where gradients are on, they are accumulated."""
    steps = [step for episode in episodes for step in episode]
    tokens, swaps = sum(len(step.reply) for step in steps), sum(bool(step.swapped) for step in steps)
    n = ranks.total(steps=len(steps), tokens=tokens, swaps=swaps)
    sums = torch.zeros(6, device=ranks.device())
    for batch in model.in_step(micro_batches(episodes, settings.micro_tokens)):
        batch = sorted(batch, key=lambda step: not step.swapped)
        paired = [step for step in batch if step.swapped]
        prompts = [step.prompt for step in batch] + [step.swapped for step in paired if step.swapped]
        token_nll = model.nll(prompts, [step.reply for step in batch + paired])
        means = torch.stack([nll[step.span].mean() for nll, step in zip(token_nll, batch + paired, strict=True)])
        nll, nll_swapped = means.split([len(batch), len(paired)])
        hidden = torch.stack([model.scorer.hidden[: len(paired)], model.scorer.hidden[len(batch) :]], 1)

        sft = torch.cat(token_nll[: len(batch)])
        gaps = penalty(Pairs(paired, nll[: len(paired)], nll_swapped, hidden, n["tokens"] / n["steps"]), settings)
        loss = sft.sum() / n["tokens"] + settings.lam * gaps.sum() / max(n["swaps"], 1)
        if loss.requires_grad:
            loss.backward()

        log_rho = nll_swapped.clamp(min=1e-12).log() - (nll[: len(paired)] + settings.eps).log()
        sums += torch.stack([part.sum() for part in (sft, nll, gaps, nll_swapped, gaps > 1e-3, log_rho)]).detach()
    counts = {"sft": "tokens", "nll": "steps"} | dict.fromkeys(["floor", "nll_swapped", "active", "log_rho"], "swaps")
    totals = ranks.total(**dict(zip(counts, sums.tolist(), strict=True)))
    metrics: dict[str, Any] = {name: totals[name] / n[count] if n[count] else None for name, count in counts.items()}
    metrics |= {"floor": metrics["floor"] or 0.0} if settings.lam else {"floor": None, "active": None}
    return {"loss": (metrics["sft"] or 0.0) + settings.lam * (metrics["floor"] or 0.0)} | metrics


def main(settings: Settings, penalty: Penalty = floor, pairing: Pairing = neighbour) -> None:
    plan = Plan(settings, settings.seed, settings.lam > 0, pairing)
    source = models.locate(settings.model, settings)
    reference = locate_reference(settings.ref, source, settings) if settings.lam and penalty is floor else None
    if settings.dry_run:
        return preview(plan, source, settings.micro_tokens)
    if settings.lr is None:
        settings = replace(settings, lr=2e-4 if settings.lora_rank or source.width < 1024 else 1e-5)
    source, batches, hashes = plan.survey(source, settings.max_new_tokens)  # the last batch is held out
    hashes["model"] = models.fingerprint(source)
    if reference:
        hashes["reference"] = models.fingerprint(reference) if settings.ref else hashes["model"]

    with open_run(settings, source, len(plan.order), hashes) as run:
        if run.is_finished(evaluates=settings.holdout > 0):
            return
        if reference:
            ahead = reference_scores(reference, hashes["reference"], batches[run.done :], settings.span, settings)
            scores = dict(enumerate(ahead, run.done))
        model, optimizer = run.start()

        def tokenized(batch: int) -> list[list[Example]]:
            episodes = [examples(draw, source, settings.span) for draw in batches[batch]]
            return list(map(with_reference, episodes, scores[batch])) if reference else episodes

        @torch.no_grad()
        def evaluate() -> dict[str, Any]:
            return measure(model, tokenized(run.total), settings, penalty)

        for update in run.updates(evaluate if settings.holdout else None):
            metrics = measure(model, tokenized(update - 1), settings, penalty)
            run.log(metrics, optimizer.step(update, metrics["loss"]))


if __name__ == "__main__":
    launch(main, Settings, __doc__)

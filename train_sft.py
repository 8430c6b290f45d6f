"""Supervised fine-tuning with the floor loss of Task-Perturbed NLL Optimization.

    torchrun train_sft.py --lam 0.1                                   # on the built-in ALFWorld demonstrations
    torchrun --nproc-per-node 8 train_sft.py --lam 0.1 --model NAME --data episodes.jsonl --batch-size 32
    torchrun train_sft.py --model NAME --data episodes.jsonl --objective margin --pairs pairs.jsonl

A reply should be less likely under another task than under its own. The floor keeps that contrast at least as large
as it is in a frozen reference:

    ρ = NLL_swapped / (NLL_vanilla + ε)        L = L_SFT + λ · max(0, log ρ_ref − log ρ)

That much is the paper's. These choices are ours:
1. An instance is a step, and its NLL is the mean over its reply.
2. A task with the same goal is never a replacement.
3. The reference is the starting model, and it is scored before training.

Two objectives of our own can take the floor's place. Each swaps one step of an episode, and needs no reference.
The margin makes the recorded action unlikely at the decisive step, the first where the swap makes it wrong.
Relabel trains on what should be done there instead, from a probe file or a teacher.

Either also trains the steps that stay right under the swap, such as a sign-in: L gains λ times their mean NLL there.
With no file of swaps, relabel gives each episode several *lessons*: requests to serve, to ask about and to decline.
A token of their labels weighs λ times as much as one of the log.

To add a loss, write a function like `margin` below, name it in `OBJECTIVES`, and run with --objective NAME.

This script and the files that it imports work as a copy, without the package. They read JSON Lines of
{"messages", "tools", "task"}, and draw the paper's swap or take those of --probes, which perturb.py writes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tpnll import models, ranks
from tpnll.chats import Unprepared
from tpnll.cli import Connection, UserError, flag, launch, progress, refuse_unused, say, warn
from tpnll.kernels.losses import floor_loss, margin_loss
from tpnll.kernels.scorer import Sequences
from tpnll.kernels.shared_prefix import to_device
from tpnll.models import has_bf16
from tpnll.parallel import MOMENTUM, Memory, Model, Optimization, fitted_memory
from tpnll.perturb import has_package
from tpnll.plans import Needs, Plan, Planning, by_update, data_hashes, own_share, plain_plan, surveyed
from tpnll.probes import Draw, row_of, written_requests
from tpnll.runs import FULL_LR, RELABEL_LR, REQUESTS, SWAPS, ReferenceCache, Run, Scores, resumed
from tpnll.tokens import Example, Source, examples, tokenizer_hash


@dataclass(frozen=True)
class Method:
    """The method."""

    lam: float | None = flag(None, "λ; 0 is plain SFT (default: 0.1; 1 for relabel with no file of swaps)", low=0)
    objective: str = flag("floor", "floor, which is the paper's; or margin or relabel, which are ours")
    eps: float = flag(1e-6, "ε in ρ's denominator", low=1e-30)
    ref: str | None = flag(None, "the reference (default: --model)")
    span: Literal["reply", "action"] = flag("reply", "the tokens whose NLL the floor or the margin takes")


@dataclass(frozen=True)
class Settings(Method, Planning, Optimization):
    """Each base is a group in --help. The flags of the data and the swaps are in tpnll/plans.py."""

    @property
    def weight(self) -> float:
        """λ. At 0.5, relabel's model gave more of the uncalled tools' requests to the log's tools."""
        if self.lam is not None:
            return self.lam
        return 1.0 if self.objective == "relabel" and not self.files else 0.1


def check_flags(settings: Settings) -> None:
    if settings.objective not in OBJECTIVES:
        raise UserError(f"--objective is {settings.objective!r}. Give one of {', '.join(OBJECTIVES)}.")
    chosen = f"with --objective {settings.objective}"
    if not OBJECTIVES[settings.objective].needs_reference:
        refuse_unused(settings, ["ref", "eps"], chosen)
    refuse_unused(
        settings, ["span"] if settings.objective == "relabel" else ["teacher", "teacher_url", "chat_file"], chosen
    )
    if not settings.teacher_url:
        refuse_unused(settings, [field.name for field in fields(Connection)], "without --teacher-url")
    if not (settings.teacher_url or settings.writer_url):
        refuse_unused(settings, ["reuse"], "without --teacher-url or --writer-url")
    if not settings.writer:
        refuse_unused(settings, ["writer_url"], "without --writer")
    if settings.pairs:
        refuse_unused(settings, ["pool", "neighbours", "neighbours_by"], "with --pairs, which names each replacement")
    if settings.probes:
        refuse_unused(settings, ["pool", "pairs", "neighbours", "neighbours_by"], "with --probes, which has the swaps")
    if settings.chat_file:
        unused = ["model", "lam", "lora_rank", "holdout", "eval_data", "out", "resume"]
        refuse_unused(settings, unused, "with --chat-file, which trains nothing and asks only a --teacher")


# The loss


class Branches(NamedTuple):
    """The swapped steps of a micro-batch, scored under both tasks. Each NLL is a mean over a reply's tokens."""

    steps: list[Example]
    nll: Tensor  # [steps]
    nll_swapped: Tensor  # [steps]; of the label, where a step has one
    reply_length: float  # the mean over the whole update, for a term that weighs steps by their tokens


class Objective(NamedTuple):
    term: Callable[[Branches, Method], Tensor]  # → [steps]. λ weighs its mean over the update.
    needs: Needs = "replacement"  # at every step; a decisive "step", which alone is swapped; or a "label" there
    needs_reference: bool = False  # each step's `reference` then has the frozen model's two NLLs


def floor(branches: Branches, method: Method) -> Tensor:
    reference = torch.tensor([step.reference for step in branches.steps]).view(-1, 2)
    ref_nll, ref_nll_swapped = to_device(reference, branches.nll.device).T
    return floor_loss(branches.nll, branches.nll_swapped, ref_nll, ref_nll_swapped, method.eps)


def margin(branches: Branches, method: Method) -> Tensor:
    return margin_loss(branches.nll_swapped)


def relabel(branches: Branches, method: Method) -> Tensor:
    """Plain SFT on the label, under the swapped prompt."""
    return branches.nll_swapped


OBJECTIVES = {
    "floor": Objective(floor, needs_reference=True),
    "margin": Objective(margin, needs="step"),
    "relabel": Objective(relabel, needs="label"),
}


TokenNlls = Callable[[Sequences, Sequences], list[Tensor]]  # from prompts and replies, in one pass


def both_nlls(token_nlls: TokenNlls, steps: list[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """The vanilla NLLs by token [reply tokens] and by step [steps], and the swapped ones by step."""
    swapped = [step for step in steps if step.swapped]
    prompts = [step.prompt for step in steps] + [step.swapped for step in steps if step.swapped]
    token_nll = token_nlls(prompts, [step.reply for step in steps] + [step.swapped_reply for step in swapped])
    means = torch.stack([nll[step.span].mean() for nll, step in zip(token_nll, steps + swapped, strict=True)])
    return torch.cat(token_nll[: len(steps)]), means[: len(steps)], means[len(steps) :]


def counted(steps: list[Example]) -> dict[str, int]:
    own = [step for step in steps if not step.is_lesson]
    return {
        "steps": len(own),
        "tokens": sum(len(step.reply) for step in own),
        "swaps": sum(bool(step.swapped) and not step.is_kept for step in steps),
        "kept": sum(step.is_kept for step in steps),
    }


def loss_of(
    token_nlls: TokenNlls, steps: list[Example], count: Mapping[str, float], method: Method, lam: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """These steps' part of the loss of an update that has this `count`, and their sums for its metrics."""
    steps = sorted(steps, key=lambda step: (not step.swapped, step.is_kept, step.is_lesson))  # the objective's first
    token_nll, nll, nll_swapped = both_nlls(token_nlls, steps)
    own = counted(steps)
    nll, token_nll, lessons = nll[: own["steps"]], token_nll[: own["tokens"]], token_nll[own["tokens"] :]
    n = len(nll_swapped) - sum(step.is_kept for step in steps)
    nll_swapped, nll_kept = nll_swapped[:n], nll_swapped[n:]
    branches = Branches(steps[:n], nll[:n], nll_swapped, count["tokens"] / count["steps"])
    terms = OBJECTIVES[method.objective].term(branches, method)
    assert terms.shape == (n,), f"An objective gives one term for each swapped step, not {terms.shape}."

    loss = token_nll.sum() / count["tokens"] + lam * terms.sum() / (count["swaps"] or 1)
    loss = loss + lam * nll_kept.sum() / (count["kept"] or 1) + lam * lessons.sum() / count["tokens"]
    log_rho = nll_swapped.clamp(min=1e-12).log() - (nll[:n] + method.eps).log()
    parts = {"sft": token_nll, "nll": nll, "term": terms, "kept": nll_kept, "nll_swapped": nll_swapped}
    parts |= {"lessons": lessons, "active": terms > 1e-3, "log_rho": log_rho}
    return loss, {name: values.detach().sum() for name, values in parts.items()}


def forward_backward(model: Model, episodes: list[list[Example]], method: Method, lam: float) -> dict[str, Any]:
    """The metrics of one batch, of which each rank gives its episodes. If gradients are on, they are accumulated."""
    # Over all ranks and micro-batches, so that the split changes nothing.
    count = ranks.total(**counted([step for episode in episodes for step in episode]))
    sums: dict[str, Any] = defaultdict(float)
    for has_other_tools in False, True:  # apart, so that the episodes' own tools are computed once
        alike = [[step for step in episode if step.has_other_tools == has_other_tools] for episode in episodes]
        for steps in model.in_step(model.micro_batches(alike)):
            loss, parts = loss_of(model.nll, steps, count, method, lam)
            if loss.requires_grad:
                loss.backward()
            for name, value in parts.items():
                sums[name] += value
    totals = ranks.total(**{name: value.item() for name, value in sums.items()})

    def mean(name: str, per: str) -> float | None:
        return totals[name] / count[per] if count[per] else None

    sft, term, kept = mean("sft", "tokens"), mean("term", "swaps") or 0.0, mean("kept", "kept")
    lessons = mean("lessons", "tokens") or 0.0
    metrics = {"loss": (sft or 0.0) + lam * (term + (kept or 0.0) + lessons), "sft": sft, "nll": mean("nll", "steps")}
    if lessons:
        metrics["lessons"] = lessons
    if kept is not None:
        metrics["kept"] = kept
    metrics[method.objective] = term if lam and (count["swaps"] or method.objective == "floor") else None
    if method.objective == "relabel" and lam:  # the recorded reply was not scored under the swap
        return metrics | {"labels": count["swaps"]}
    return metrics | {
        "nll_swapped": mean("nll_swapped", "swaps"),
        "active": mean("active", "swaps") if lam else None,
        "log_rho": mean("log_rho", "swaps"),
    }


# The reference


@torch.no_grad()
def score(reference: Model, episodes: list[list[Example]]) -> list[Scores]:
    """Both NLLs of each step. Every step here has a swap."""
    found = {}
    for steps in reference.in_step(reference.micro_batches(episodes)):
        _, nll, nll_swapped = both_nlls(reference.nll, steps)
        if not (nll + nll_swapped).isfinite().all():
            raise UserError("The reference gives NLLs that are not finite. Check its weights, or choose another --ref.")
        for step, vanilla, swapped in zip(steps, nll.tolist(), nll_swapped.tolist(), strict=True):
            found[id(step)] = vanilla, swapped
    return [{step.step: found[id(step)] for step in steps} for steps in episodes]


def reference_scores(
    source: Source, fingerprint: str, batches: list[list[Draw]], span: str, memory: Memory
) -> list[list[Scores]]:
    """Score just the swaps that the run will use, and then free the reference. It is not loaded if all are cached."""
    precision = f"bf16 lora={memory.lora_rank > 0} fsdp={memory.fsdp}" if has_bf16(source.precision) else "fp32"
    cache = ReferenceCache(fingerprint, precision)
    reference, found, counts = None, [], Counter[str]()
    for draws in progress(batches, "reference", len(batches)):
        episodes = [[s for s in examples(draw, source, span, counts) if s.swapped and not s.is_kept] for draw in draws]
        scores = [cache.read(steps) for steps in episodes]
        counts.update(computed=scores.count(None), cached=sum(map(bool, scores)))
        # A batch is scored whole, in the micro-batches of training, so a resumed run rounds in the same way.
        if any(ranks.gather(None in scores)):
            reference = reference or Model(source, memory)
            for i, fresh in enumerate(score(reference, episodes if None in scores else [])):
                if scores[i] is None:  # a swap that recurs keeps its first score
                    scores[i] = fresh
                    cache.write(episodes[i], fresh)
        found.append([one or {} for one in scores])
    totals = Counter(ranks.total(**counts))
    say(f"Reference: {totals['computed']} episodes scored, {totals['cached']} from the cache.")
    unscored = totals["too_long"] + totals["swapped_too_long"]
    if unscored:
        warn(f"{unscored} steps exceed the reference's context of {source.template.context} tokens, and have no floor.")
    del reference
    ranks.release_memory()
    return found


def with_reference(steps: list[Example], scores: Scores) -> list[Example]:
    """A step that the reference could not score trains by SFT alone."""

    def scored(step: Example) -> Example:
        if step.step in scores:
            return step._replace(reference=scores[step.step])
        return step if step.is_kept else step._replace(swapped=None)

    return [scored(step) for step in steps]


# The run


def plan_of(settings: Settings) -> Plan | None:
    """Every update's episodes and swaps. None if the stage before training did all that was asked."""
    needs = OBJECTIVES[settings.objective].needs
    if needs == "label" and not settings.weight:  # plain SFT has swaps for validation alone
        needs = "step"
    try:
        return plain_plan(settings, needs, settings.weight > 0)
    except Unprepared as lack:
        if not has_package():
            raise UserError(f"{lack} Or install the package here, from a clone of tpnll: pip install .") from lack
    from tpnll.preparation import prepared_plan

    return prepared_plan(settings, needs, settings.weight > 0, settings.span)


def train(settings: Settings, plan: Plan) -> None:
    # Check the data, and settle the defaults that depend on the model. No weights are loaded yet.
    lam, draws = settings.weight, plan.draws
    if settings.decisive_only:
        draws = [draw._replace(swap=draw.swap and replace(draw.swap, kept=(), next=())) for draw in draws]
    source = surveyed(draws, plan.source, settings.max_new_tokens)
    has_reference = lam > 0 and OBJECTIVES[settings.objective].needs_reference
    reference = models.locate_reference(settings.ref, source, settings) if has_reference else source
    source, reference = models.in_one_precision(settings, source, reference)
    memory = fitted_memory(source, settings)
    full_lr = RELABEL_LR if lam and settings.objective == "relabel" else FULL_LR
    default_lr = 5e-5 if settings.lora_rank or source.width < 1024 else full_lr
    peak_lr = default_lr if settings.lr is None else settings.lr

    # What a resumed run must find unchanged.
    hashes = data_hashes(plan.episodes, settings.files) | {"model": models.fingerprint(source)}
    if has_reference:
        hashes["reference"] = models.fingerprint(reference) if settings.ref else hashes["model"]
        hashes["reference's tokenizer or chat template"] = tokenizer_hash(reference.template.tokenizer)
    batches = by_update(draws)  # the first is for validation
    total, logs = len(batches) - 1, ["metrics", "eval"] if batches[0] else ["metrics"]
    flags = asdict(settings) | asdict(memory) | {"lam": lam, "lr": peak_lr}

    with Run(flags, source, total, hashes, logs).open() as run:
        if run.is_finished():
            return

        # Score the reference on every batch that is left, so that no second model is in memory during training.
        shares = {update: own_share(batches[update]) for update in [*range(run.done + 1, total + 1), 0]}
        if has_reference:
            ahead = reference_scores(reference, hashes["reference"], list(shares.values()), settings.span, memory)
            scores = dict(zip(shares, ahead, strict=True))

        def tokenized(update: int) -> list[list[Example]]:
            steps = [examples(draw, source, settings.span) for draw in shares[update]]
            return list(map(with_reference, steps, scores[update])) if has_reference else steps

        @torch.no_grad()
        def evaluate() -> None:
            if run.evaluation_is_due():
                run.log_evaluation(forward_backward(model, tokenized(0), settings, lam))

        # The model and AdamW are new, or as the last checkpoint left them.
        model = Model(run.latest_source(), memory, trainable=True, seed=settings.seed)
        # Lessons pull both ways on the token that opens a call. With much momentum, the model swings between calling
        # and speaking every few updates, and a short run ends wherever the swing happens to be.
        momentum = 0.5 if any(draw.lessons for draw in draws) else MOMENTUM
        optimizer = model.adamw(settings.weight_decay, momentum)
        run.attach(model, optimizer)
        run.write_rows(SWAPS, map(row_of, draws))
        run.write_rows(REQUESTS, written_requests(draws))
        evaluate()

        warmup = math.ceil(settings.warmup * total)
        for update in run.remaining():
            # The schedule: a linear rise from 0, and then a linear decay.
            lr = peak_lr * float(np.interp(update, [0, warmup, max(total, warmup + 1)], [0, 1, settings.final_lr]))
            for group in optimizer.param_groups:
                group["lr"] = lr

            # The gradient of one batch, over all ranks and micro-batches.
            metrics = forward_backward(model, tokenized(update), settings, lam)
            grad_norm = model.clip_gradient(settings.max_grad_norm)

            # The step.
            is_finite = math.isfinite(grad_norm) and math.isfinite(metrics["loss"])
            if is_finite:
                optimizer.step()
            optimizer.zero_grad()

            # The log and the save.
            run.log(metrics, {"lr": lr, "grad_norm": grad_norm, "skipped": not is_finite})
            if run.save_is_due():
                run.save()
            evaluate()


def main(given: Settings) -> None:
    check_flags(given)
    settings = resumed(given)
    plan = plan_of(settings)
    if plan:
        train(settings, plan)


if __name__ == "__main__":
    launch(main, Settings, __doc__)

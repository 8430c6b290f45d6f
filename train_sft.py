"""Supervised fine-tuning with the floor loss of Task-Perturbed NLL Optimization.

    torchrun train_sft.py --lam 0.1                                   # on the built-in ALFWorld demonstrations
    torchrun --nproc-per-node 8 train_sft.py --lam 0.1 --model NAME --data episodes.jsonl --batch-size 32
    torchrun train_sft.py --model NAME --data episodes.jsonl --objective relabel --pool other_tasks.txt

A reply should be less likely under another task than under its own. The floor keeps that contrast at least as large
as it is in a frozen reference:

    ρ = NLL_swapped / (NLL_vanilla + ε)        L = L_SFT + λ · max(0, log ρ_ref − log ρ)

That much is the paper's. These choices are ours, and docs/method.md has the reasons:
1. An instance is a step, and its NLL is the mean over its reply.
2. A task with the same goal is never a replacement.
3. The reference is the starting model, and it is scored before training.

Two objectives of our own can take the floor's place. Each swaps one step of an episode, and needs no reference.
The margin makes the recorded action unlikely at the decisive step, the first where the swap makes it wrong.
Relabel trains on what should be done there instead, from a probe file or a teacher (tpnll/training/labels.py).

A copy of this file runs anywhere once the package is installed.
"""

import gc
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tpnll import ranks
from tpnll.cli import UserError, flag, launch, progress, refuse_idle, say, warn
from tpnll.data.episodes import Episode
from tpnll.data.pools import replacer
from tpnll.data.sources import Paths, files_of, read_files, with_tools
from tpnll.data.trajectories import Reading
from tpnll.envs import DEMONSTRATIONS
from tpnll.kernels.shared_prefix import to_device
from tpnll.lm import models
from tpnll.lm.models import Source
from tpnll.lm.prompts import Prompting, Style
from tpnll.perturb import NEIGHBOURS, chance
from tpnll.training import labels, schedule, teacher
from tpnll.training.batches import Draw, Example, examples
from tpnll.training.draws import exercised, probe_swaps, row_of, with_description
from tpnll.training.memory import CPU_TOKENS, estimate, token_budget
from tpnll.training.optimizer import Optimizer
from tpnll.training.parallel import Model
from tpnll.training.preview import preview
from tpnll.training.reference import ReferenceCache, Scores, locate_reference
from tpnll.training.resuming import drew_exactly, tokenizer_hash
from tpnll.training.runs import Run

# The flags. Each class is a group in --help, and train_grpo.py shares the last three.


@dataclass(frozen=True)
class Method:
    """The method."""

    lam: float = flag(0.1, "λ, the objective's weight; 0 is plain SFT", low=0)
    objective: Literal["floor", "margin", "relabel"] = flag("floor", "the paper's floor, or one of our two")
    eps: float = flag(1e-6, "ε in ρ's denominator", low=1e-30)
    ref: str | None = flag(None, "the reference (default: --model)")
    span: Literal["reply", "action"] = flag("reply", "the tokens whose NLL the floor or the margin takes")
    pool: str | None = flag(None, "a file of tasks to draw replacements from (default: the data's own)")
    pairs: str | None = flag(None, "a file of {task, replacement} records, to use instead of a pool")
    probes: str | None = flag(None, "a probe file, from the diagnosis or perturb.py, whose swaps to use instead")
    neighbours: int = flag(NEIGHBOURS, "a replacement is one of this many tasks of the pool", low=1)
    neighbours_by: Literal["edit", "exact", "random", "slot"] = flag(
        "edit", "edit distance; the same with no shortlist for long tasks; chance; or one slot changed"
    )


@dataclass(frozen=True)
class Labels:
    """The labels of --objective relabel."""

    teacher: str | None = flag(
        None, "the model that writes them where no right action is known (default: --model, in training)"
    )
    teacher_url: str | None = flag(None, "its endpoint, with its key in TPNLL_TEACHER_API_KEY (default: local)")
    reuse: bool = flag(False, "use the answers that it gave at --teacher-url in an earlier run")
    chat_file: str | None = flag(None, "write the labelled steps here, as a chat fine-tuning file, and do not train")


@dataclass(frozen=True)
class Data:
    """The model and the data."""

    model: str = flag(models.DEFAULT_MODEL, "a Hub name, a model folder or a run folder")
    data: Paths = flag(None, "episodes; may be given again, and FILE:N takes N copies (default: built-in ALFWorld)")
    eval_data: Paths = flag(None, "episodes for validation; may be given again")
    tools: str | None = flag(None, "a file of tool schemas, for a log that lacks them")
    epochs: int = flag(1, "passes over the data", low=1)
    max_steps: int | None = flag(None, "make this many updates, whatever --epochs says", low=1)
    batch_size: int = flag(2, "episodes per update, over all ranks", low=1)
    holdout: int = flag(0, "episodes to keep out of training, for validation", low=0)
    dry_run: bool = flag(False, "show what the run would learn from, and stop")


@dataclass(frozen=True)
class Optimization:
    """The optimiser."""

    lr: float | None = flag(None, "peak learning rate (default: 1e-5; 2e-4 with LoRA or under 1,024 wide)", low=0)
    warmup: float = flag(0.05, "share of the updates over which the learning rate rises", low=0, high=1)
    final_lr: float = flag(0.1, "share of --lr that is left at the end of its linear decay", low=0, high=1)
    weight_decay: float = flag(0.0, "AdamW's weight decay, on matrices only", low=0)
    max_grad_norm: float = flag(1.0, "the gradient is clipped to this norm; 0 turns that off", low=0)


@dataclass(frozen=True)
class Memory:
    """Memory."""

    micro_tokens: int | None = flag(None, "tokens computed in a pass (default: what fits the GPU, else 4096)", low=1)
    checkpointing: bool = flag(False, "gradient checkpointing always, not just past --micro-tokens")
    lora_rank: int = flag(0, "train a LoRA adapter of this rank; 0 trains all weights", low=0)
    fsdp: bool = flag(False, "shard weights, gradients and optimiser state over the ranks")


@dataclass(frozen=True)
class Output:
    """The run folder."""

    out: str = flag("ckpt", "where the run is written")
    resume: bool = flag(False, "continue the run in --out, or start it if there is none")
    save_every: int | None = flag(None, "updates between checkpoints (default: half the run, at most 200)", low=1)
    keep: int | None = flag(None, "keep only this many of the newest checkpoints (default: all)", low=1)
    eval_every: int | None = flag(None, "updates between evaluations (default: --save-every)", low=1)
    tensorboard: bool = flag(False, "also write the metrics for TensorBoard, under --out")


@dataclass(frozen=True)
class Settings(Method, Labels, Data, Reading, Prompting, Optimization, Memory, Output):
    pass


# The swap

Swapper = Callable[[Episode, str], Draw]  # from an episode and a seed
REDRAWS = 30


def nearest_task(method: Method, episodes: list[Episode]) -> Swapper:
    """The replacement is a uniform draw among the ten tasks nearest by edit distance that have another goal.

    The candidates are these episodes' tasks, or those of --pool. `examples` later puts the replacement in the place of
    every copy of the task in the prompts, and leaves the agent's own turns alone.
    """
    tasks = [episode.task for episode in episodes]
    replacement = replacer(tasks, method.pool, method.pairs, method.neighbours, method.neighbours_by)
    return lambda episode, seed: Draw(episode, replacement(episode.task, seed))


def from_probes(flags: Any, episodes: list[Episode]) -> Swapper:
    """A uniform draw among the swaps that --probes has for the episode."""
    listed = probe_swaps(flags.probes, episodes, flags.seed)

    def draw(episode: Episode, seed: str) -> Draw:
        if not (options := listed.get(episode.name)):
            return Draw(episode, None)
        swap = options[chance(seed, episode.task) % len(options)]
        return Draw(episode, swap.replacement, swap=swap)

    return draw


def at_decisive_step(draw: Swapper, required: bool) -> Swapper:
    """Swap the decisive step alone. If one is `required`, a swap without one is drawn again."""

    def narrowed(episode: Episode, seed: str) -> Draw:
        for again in range(REDRAWS):
            drawn = with_description(draw(episode, f"{seed} {again}" if again else seed))
            if drawn.swap and drawn.swap.decisive is not None:
                return drawn._replace(only=drawn.swap.decisive)
            if not (required and drawn.swap):
                return drawn
        return Draw(episode, None)

    return narrowed


class Plan(NamedTuple):
    episodes: list[Episode]
    order: list[schedule.Batch]  # one for each update
    validation: schedule.Batch
    draw_swaps: Callable[..., list[Draw]]  # a batch → its episodes, each with its replacement


def read_data(flags: Any, seed: int) -> tuple[list[Episode], list[int], list[int]]:
    """The episodes, and the places of those for training and for validation. FILE:N repeats only the first kind."""
    files, eval_files = files_of(flags.data or DEMONSTRATIONS), files_of(flags.eval_data)
    by_file = read_files([path for path, _ in files + eval_files], flags)
    copies = [n for (_, n), in_file in zip(files, by_file, strict=False) for _ in in_file]
    episodes = [episode for in_file in by_file for episode in in_file]
    # With a diagnosis's own seed, the holdout would be its sample, and so just the episodes that its probes name.
    training, validation = schedule.split(len(copies), flags.holdout, f"{seed} probes" if flags.probes else seed)
    validation += range(len(copies), len(episodes))
    schedule.check_split(episodes, training, validation)
    repeats = [episodes[i] for i in training for _ in range(copies[i] - 1)]
    training += range(len(episodes), len(episodes) + len(repeats))  # each has a place, and so a draw, of its own
    episodes += repeats
    return with_tools(episodes, flags.tools) if flags.tools else episodes, training, validation


def plan(flags: Any, seed: int, swaps: bool, swapper: Callable[..., Swapper] = nearest_task) -> Plan:
    """An episode gets a new draw in each epoch, which follows from the seed alone."""
    episodes, training, validation = read_data(flags, seed)
    trained = [episodes[i] for i in training]
    swapper = from_probes if flags.probes else swapper
    draw = swapper(flags, episodes if flags.pairs or flags.probes else trained)  # validation tasks join no pool
    if flags.objective != "floor":
        draw = at_decisive_step(draw, required=flags.objective == "margin")
    if swaps and not any(draw(episode, "").replacement for episode in trained):
        needed = "with a decisive step, which the margin needs" if flags.objective == "margin" else "that suits it"
        raise UserError(
            f"No task in the data has a replacement {needed}, such as {trained[0].task!r}. "
            "Give other tasks with --pool, --pairs or --probes, or train by plain SFT at --lam 0."
        )

    def draw_swaps(batch: schedule.Batch, swaps: bool = swaps) -> list[Draw]:
        if not swaps:
            return [Draw(episodes[i], None) for _, i in batch]
        return [draw(episodes[i], f"{seed} {epoch} {i}") for epoch, i in batch]

    order = schedule.shuffled(training, flags.batch_size, flags.epochs, flags.max_steps, seed)
    return Plan(episodes, order, [(0, i) for i in validation], draw_swaps)


# The loss


def floor_loss(nll: Tensor, nll_swapped: Tensor, ref_nll: Tensor, ref_nll_swapped: Tensor, eps: float = 1e-6) -> Tensor:
    """max(0, log ρ_ref − log ρ) for each step. All are [steps], and each NLL is a mean over a reply's tokens."""
    log_rho = nll_swapped.clamp(min=1e-12).log() - (nll + eps).log()
    log_rho_ref = ref_nll_swapped.clamp(min=1e-12).log() - (ref_nll + eps).log()
    return torch.relu(log_rho_ref - log_rho)


def margin_loss(nll_swapped: Tensor, margin: float = 1.0) -> Tensor:
    """max(0, log m − log NLL_swapped) for each decisive step, [steps]. It is 0 once the old reply's NLL reaches m."""
    return torch.relu(math.log(margin) - nll_swapped.clamp(min=1e-12).log())


class Branches(NamedTuple):
    """The swapped steps of a micro-batch, scored under both tasks."""

    steps: list[Example]
    nll: Tensor  # [steps]
    nll_swapped: Tensor  # [steps]; of the label, where a step has one
    # The study's two baselines, in experiments/study/methods.py, need these as well.
    hidden: Tensor  # [steps, 2 branches, D], at each prompt's last token
    reply_length: float  # the mean over the whole update


Objective = Callable[[Branches, Any], Tensor]  # (branches, flags) → the term that λ weighs, [steps]


def floor(branches: Branches, method: Method) -> Tensor:
    reference = torch.tensor([step.reference for step in branches.steps]).view(-1, 2)
    ref_nll, ref_nll_swapped = to_device(reference, branches.nll.device).T
    return floor_loss(branches.nll, branches.nll_swapped, ref_nll, ref_nll_swapped, method.eps)


def margin(branches: Branches, method: Method) -> Tensor:
    return margin_loss(branches.nll_swapped)


def relabel(branches: Branches, method: Method) -> Tensor:
    """Plain SFT on the label, under the swapped prompt."""
    return branches.nll_swapped


OBJECTIVES: dict[str, Objective] = {"floor": floor, "margin": margin, "relabel": relabel}


def both_nlls(model: Model, steps: list[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """From one pass: the vanilla NLLs by token [reply tokens] and by step [steps], and the swapped ones by step."""
    swapped = [step for step in steps if step.swapped]
    prompts = [step.prompt for step in steps] + [step.swapped for step in steps if step.swapped]
    token_nll = model.nll(prompts, [step.reply for step in steps] + [step.swapped_reply for step in swapped])
    means = torch.stack([nll[step.span].mean() for nll, step in zip(token_nll, steps + swapped, strict=True)])
    return torch.cat(token_nll[: len(steps)]), means[: len(steps)], means[len(steps) :]


def forward_backward(
    model: Model, episodes: list[list[Example]], method: Method, objective: Objective | None = None
) -> dict[str, Any]:
    """The metrics of one batch, of which each rank gives its episodes. If gradients are on, they are accumulated."""
    objective = objective or OBJECTIVES[method.objective]
    steps = [step for episode in episodes for step in episode]
    count = ranks.total(  # over all ranks and micro-batches, so that the split changes nothing
        steps=len(steps),
        tokens=sum(len(step.reply) for step in steps),
        swaps=sum(bool(step.swapped) for step in steps),
    )
    sums: dict[str, Any] = defaultdict(float)
    for batch in model.in_step(model.micro_batches(episodes)):
        batch = sorted(batch, key=lambda step: not step.swapped)  # the swapped steps first
        token_nll, nll, nll_swapped = both_nlls(model, batch)
        n = len(nll_swapped)
        hidden = torch.stack([model.scorer.hidden[:n], model.scorer.hidden[len(batch) :]], 1)
        terms = objective(Branches(batch[:n], nll[:n], nll_swapped, hidden, count["tokens"] / count["steps"]), method)

        loss = token_nll.sum() / count["tokens"] + method.lam * terms.sum() / max(count["swaps"], 1)
        if loss.requires_grad:
            loss.backward()

        with torch.no_grad():
            sums["sft"] += token_nll.sum()
            sums["nll"] += nll.sum()
            sums["term"] += terms.sum()
            sums["nll_swapped"] += nll_swapped.sum()
            sums["active"] += (terms > 1e-3).sum()
            sums["log_rho"] += (nll_swapped.clamp(min=1e-12).log() - (nll[:n] + method.eps).log()).sum()
    totals = ranks.total(**{name: value.item() for name, value in sums.items()})

    def mean(name: str, per: str) -> float | None:
        return totals[name] / count[per] if count[per] else None

    sft, term = mean("sft", "tokens"), mean("term", "swaps") or 0.0
    metrics = {"loss": (sft or 0.0) + method.lam * term, "sft": sft, "nll": mean("nll", "steps")}
    metrics[method.objective] = term if method.lam and (count["swaps"] or method.objective == "floor") else None
    if objective is relabel and method.lam:  # the recorded reply was not scored under the swap
        return metrics | {"labels": count["swaps"]}
    return metrics | {
        "nll_swapped": mean("nll_swapped", "swaps"),
        "active": mean("active", "swaps") if method.lam else None,
        "log_rho": mean("log_rho", "swaps"),
    }


# The reference


@torch.no_grad()
def score(reference: Model, episodes: list[list[Example]]) -> list[Scores]:
    """Both NLLs of each step. Every step here has a swap."""
    found = {}
    for steps in reference.in_step(reference.micro_batches(episodes)):
        _, nll, nll_swapped = both_nlls(reference, steps)
        if not (nll + nll_swapped).isfinite().all():
            raise UserError("The reference gives NLLs that are not finite. Check its weights, or choose another --ref.")
        for step, vanilla, swapped in zip(steps, nll.tolist(), nll_swapped.tolist(), strict=True):
            found[id(step)] = vanilla, swapped
    return [{step.step: found[id(step)] for step in steps} for steps in episodes]


def reference_scores(
    source: Source, fingerprint: str, batches: list[list[Draw]], span: str, memory: Memory
) -> list[list[Scores]]:
    """Score just the swaps that the run will use, and then free the reference. It is not loaded if all are cached."""
    cache = ReferenceCache(fingerprint, memory.lora_rank > 0, memory.fsdp)
    reference, found, counts = None, [], Counter[str]()
    for draws in progress(batches, "reference", len(batches)):
        episodes = [[step for step in examples(draw, source, span, counts) if step.swapped] for draw in draws]
        scores = [cache.read(steps) for steps in episodes]
        counts.update(computed=scores.count(None), cached=sum(map(bool, scores)))
        # A batch is scored whole, in the micro-batches of training, so a resumed run rounds in the same way.
        if any(ranks.gather(None in scores)):
            reference = reference or load(source, memory)
            for i, fresh in enumerate(score(reference, episodes if None in scores else [])):
                if scores[i] is None:  # a swap that recurs keeps its first score
                    scores[i] = fresh
                    cache.write(episodes[i], fresh)
        found.append([one or {} for one in scores])
    totals = Counter(ranks.total(**counts))
    say(f"Reference: {totals['computed']} episodes scored, {totals['cached']} from the cache.")
    if unscored := totals["too_long"] + totals["swapped_too_long"]:
        warn(f"{unscored} steps exceed the reference's context of {source.template.context} tokens, and have no floor.")
    del reference
    gc.collect()
    torch.cuda.empty_cache()
    return found


def with_reference(steps: list[Example], scores: Scores) -> list[Example]:
    """A step that the reference could not score trains by SFT alone."""
    return [s._replace(reference=scores[s.step]) if s.step in scores else s._replace(swapped=None) for s in steps]


# The run


def fitted(flags: Any, source: Source, reference: bool = False, generates: bool = False) -> Any:
    """Either trainer's flags, with a --micro-tokens that fits the device."""
    needed = estimate(source, flags.lora_rank, flags.fsdp, flags.checkpointing, reference, generates)
    tokens = token_budget(needed, flags.micro_tokens)
    say(needed.describe(tokens))
    return replace(flags, micro_tokens=tokens)


def load(source: Source, memory: Memory, trainable: bool = False, seed: int = 0) -> Model:
    tokens = memory.micro_tokens or CPU_TOKENS
    return Model(source, tokens, memory.checkpointing, memory.lora_rank, memory.fsdp, trainable, seed)


def start(run: Run, flags: Any) -> tuple[Model, Optimizer]:
    """The model and its optimiser, new or as the run's last checkpoint left them. `flags` are either trainer's."""
    model = load(run.latest_source(), flags, trainable=True, seed=flags.seed)
    optimizer = Optimizer(
        model, run.total, flags.lr, flags.warmup, flags.final_lr, flags.weight_decay, flags.max_grad_norm
    )
    run.attach(model, optimizer)
    return model, optimizer


def check_flags(settings: Settings) -> None:
    chosen = f"with --objective {settings.objective}"
    if settings.objective != "floor":
        refuse_idle(settings, ["ref", "eps"], chosen)
    if settings.objective == "relabel":
        refuse_idle(settings, ["span"], chosen)
    else:
        refuse_idle(settings, ["teacher", "teacher_url", "chat_file"], chosen)
    if not settings.teacher_url:
        refuse_idle(settings, ["reuse"], "without --teacher-url")
    if settings.probes:
        refuse_idle(settings, ["pool", "pairs", "neighbours", "neighbours_by"], "with --probes, which has the swaps")


def write_chat_file(settings: Settings, path: Path) -> None:
    """For a model that is trained elsewhere: every swap of --probes, or else those that a run would draw."""
    unused = ["model", "lam", "lora_rank", "holdout", "eval_data", "out", "resume"]
    refuse_idle(settings, unused, "with --chat-file, which trains nothing and asks only a --teacher")
    if path.exists() or not path.parent.is_dir():
        raise UserError(f"--chat-file {path} must be a new file, in a folder that exists.")
    episodes, order, _, draw_swaps = plan(settings, settings.seed, swaps=True)
    draws = [draw for batch in order for draw in draw_swaps(batch)]
    if settings.probes:
        listed = probe_swaps(settings.probes, episodes, settings.seed)
        draws = [Draw(one, swap.replacement, swap=swap) for one in episodes for swap in listed.get(one.name, ())]
    agent = teacher.open_teacher(settings, None)
    if settings.dry_run:
        return labels.show_requests(draws, agent)
    (draws,) = labels.labelled([draws], agent)
    labels.write_chat_file(path, draws, models.given_style(Style(), settings))


def main(
    settings: Settings, objective: Objective | None = None, swapper: Callable[..., Swapper] = nearest_task
) -> None:
    check_flags(settings)
    if settings.chat_file:
        return write_chat_file(settings, Path(settings.chat_file))

    if settings.resume and settings.neighbours_by == "edit" and drew_exactly(Path(settings.out)):
        settings = replace(settings, neighbours_by="exact")  # so that long tasks keep the run's replacements

    # 1. Read the episodes, and fix the batch of every update.
    swaps, objective = settings.lam > 0, objective or OBJECTIVES[settings.objective]
    episodes, order, validation, draw_swaps = plan(settings, settings.seed, swaps, swapper)
    source = models.with_thinking(models.locate(settings.model, settings), episodes, settings.out)
    reference = locate_reference(settings.ref, source, settings) if swaps and objective is floor else None
    settings = fitted(settings, source)
    relabels = swaps and objective is relabel
    open_teacher = partial(teacher.open_teacher, settings)
    if settings.dry_run:
        budget = settings.micro_tokens or CPU_TOKENS
        sample, scale = preview(episodes, order, draw_swaps, source, settings.span, budget, swaps)
        return labels.show_requests(sample, open_teacher(source), scale) if relabels else None

    # 2. Draw the swaps of the whole run. The last batch is for validation.
    drawn = [draw_swaps(batch) for batch in progress(order, "swapping", len(order))]
    drawn.append(draw_swaps(validation, swaps=True))

    # 3. Check this rank's share of each batch before any weights are loaded. Then get the labels, if it needs them.
    batches = schedule.shares(drawn)
    source = schedule.survey(episodes, batches, source, swaps, settings.max_new_tokens)
    if relabels:
        drawn = labels.labelled(drawn, open_teacher(source), source, Path(settings.out) if settings.resume else None)
        batches = list(map(schedule.share, drawn))
    elif swaps and objective in OBJECTIVES.values():
        say("\n".join(["What the swaps change:", *exercised(draw for batch in drawn[:-1] for draw in batch)]))
    hashes = {"model": models.fingerprint(source)}  # what a resumed run must find unchanged
    if reference:
        hashes["reference"] = models.fingerprint(reference) if settings.ref else hashes["model"]
        hashes["reference's tokenizer or chat template"] = tokenizer_hash(reference.template.tokenizer)
    if settings.lr is None:
        settings = replace(settings, lr=2e-4 if settings.lora_rank or source.width < 1024 else 1e-5)

    logs = ["metrics", "eval"] if validation else ["metrics"]
    data_hashes = partial(schedule.data_hashes, episodes, drawn)
    with Run(asdict(settings), source, len(order), hashes, hashes_after=data_hashes, logs=logs).open() as run:
        if run.is_finished(evaluates=bool(validation)):
            return

        # 4. Score the reference on every batch that is left, so that no second model is in memory during training.
        if reference:
            ahead = reference_scores(reference, hashes["reference"], batches[run.done :], settings.span, settings)
            scores = dict(enumerate(ahead, run.done))

        def tokenized(batch: int) -> list[list[Example]]:
            steps = [examples(draw, source, settings.span) for draw in batches[batch]]
            return list(map(with_reference, steps, scores[batch])) if reference else steps

        @torch.no_grad()
        def evaluate() -> None:
            if validation and run.evaluation_is_due():
                run.log_evaluation(forward_backward(model, tokenized(len(order)), settings, objective))

        # 5. Train. An update accumulates the gradient of one batch, clips it, and takes one step of AdamW.
        model, optimizer = start(run, settings)
        run.write_swaps(row_of(draw, validation=batch is drawn[-1]) for batch in drawn for draw in batch)
        evaluate()
        for update in run.remaining():
            metrics = forward_backward(model, tokenized(update - 1), settings, objective)
            outcome = optimizer.step(update, metrics["loss"])
            run.log(metrics, outcome)
            if run.save_is_due():
                run.save()
            evaluate()


if __name__ == "__main__":
    launch(main, Settings, __doc__)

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
If the log offers tools that it never calls, some swaps ask for those, in requests that the starting model writes.

To add a loss, write a function like `margin` below, name it in `OBJECTIVES`, and run with --objective NAME.

This script and the files that it imports are the core, which works as a copy without the package. It then reads
JSON Lines of {"messages", "tools", "task"}, and trains by the floor or the margin.
"""

import gc
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tpnll import models, ranks
from tpnll.cli import Connection, UserError, digest, flag, launch, progress, refuse_idle, say, warn
from tpnll.episodes import Draw, Episode, Paths, Prompting, Reading, files_of, json_lines, paired, pool_in, read_chats
from tpnll.kernels.losses import floor_loss, margin_loss
from tpnll.kernels.shared_prefix import to_device
from tpnll.models import has_bf16
from tpnll.parallel import Memory, Model, Optimization, fitting_tokens
from tpnll.perturb import NEIGHBOURS, Pool, chance, has_package
from tpnll.runs import REQUESTS, SWAPS, Output, ReferenceCache, Run, Scores, as_it_began, resumed
from tpnll.tokens import Example, Source, examples, shortfalls, tokenizer_hash

# The stage before training: other formats, probe files, the environments' grammars and the teacher.
preparation: Any = import_module("tpnll.preparation") if has_package() else None

# The flags. Each class is a group in --help.


@dataclass(frozen=True)
class Method:
    """The method."""

    lam: float | None = flag(None, "λ; 0 is plain SFT (default: 0.1; 1 for relabel with no file of swaps)", low=0)
    objective: str = flag("floor", "floor, which is the paper's; or margin or relabel, which are ours")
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
    uncalled: float | None = flag(
        None,
        "the share of swaps that ask for an uncalled tool (default: 1 for relabel, else 0.5; 0 with a file)",
        low=0,
        high=1,
    )
    exclude: str | tuple[str, ...] | None = flag(
        None, "TOOL,...: no swap asks for these tools, and no label calls them"
    )
    writer: str | None = flag(None, "the model that writes requests for uncalled tools (default: --model)")
    writer_url: str | None = flag(None, "its endpoint, with its key in TPNLL_WRITER_API_KEY (default: local)")
    decisive_only: bool = flag(False, "do not train the steps around the decisive one under the swap")


def lam_of(method: Method) -> float:
    """At 0.1, the labels of uncalled tools lose to the log's own steps wherever two tools are alike."""
    if method.lam is not None:
        return method.lam
    return 1.0 if method.objective == "relabel" and not (method.pool or method.pairs or method.probes) else 0.1


@dataclass(frozen=True)
class Labels:
    """The labels of --objective relabel."""

    teacher: str | None = flag(
        None, "the model that writes them where no right action is known (default: --model, in training)"
    )
    teacher_url: str | None = flag(None, "its endpoint, with its key in TPNLL_TEACHER_API_KEY (default: local)")
    reuse: bool = flag(False, "use the answers that an endpoint gave in an earlier run")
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
class Settings(Method, Labels, Connection, Data, Reading, Prompting, Optimization, Memory, Output):
    pass


def check_flags(settings: Settings) -> None:
    if settings.objective not in OBJECTIVES:
        raise UserError(f"--objective is {settings.objective!r}. Give one of {', '.join(OBJECTIVES)}.")
    if not preparation:
        install = "Install it from a clone of tpnll: pip install ."
        if not settings.data or settings.objective == "relabel" or settings.neighbours_by == "slot":
            raise UserError(f"The built-in data, relabel and --neighbours-by slot need the package. {install}")
        reading = [field.name for field in fields(Reading)]
        refuse_idle(
            settings,
            ["probes", "uncalled", "exclude", "writer", "tools", "dry_run", *reading],
            f"without the package ({install})",
        )
    chosen = f"with --objective {settings.objective}"
    if not OBJECTIVES[settings.objective].needs_reference:
        refuse_idle(settings, ["ref", "eps"], chosen)
    refuse_idle(
        settings, ["span"] if settings.objective == "relabel" else ["teacher", "teacher_url", "chat_file"], chosen
    )
    if not settings.teacher_url:
        refuse_idle(settings, [field.name for field in fields(Connection)], "without --teacher-url")
    if not (settings.teacher_url or settings.writer_url):
        refuse_idle(settings, ["reuse"], "without --teacher-url or --writer-url")
    if not settings.writer:
        refuse_idle(settings, ["writer_url"], "without --writer")
    if settings.pairs:
        refuse_idle(settings, ["pool", "neighbours", "neighbours_by"], "with --pairs, which names each replacement")
    if settings.probes:
        refuse_idle(settings, ["pool", "pairs", "neighbours", "neighbours_by"], "with --probes, which has the swaps")
    if settings.chat_file:
        unused = ["model", "lam", "lora_rank", "holdout", "eval_data", "out", "resume"]
        refuse_idle(settings, unused, "with --chat-file, which trains nothing and asks only a --teacher")


# The data and the draw

Numbered = dict[int, Episode]  # an episode's number is part of the seed of its draws
Batch = list[tuple[Episode, str]]  # each episode with the seed of its draw
Swapper = Callable[[Episode, str], Draw]
REDRAWS = 30
DATA_HASH = "data (--data)"


def read_data(settings: Settings) -> tuple[Numbered, Numbered]:
    """The episodes for training, and those for validation. FILE:N repeats only the first kind."""
    files, eval_files = files_of(settings.data or preparation.DEMONSTRATIONS), files_of(settings.eval_data)
    paths = [path for path, _ in files + eval_files]
    if preparation:
        by_file = preparation.read(paths, settings, settings.tools, resumed(settings, "hashes").get(DATA_HASH))
    else:
        by_file = [read_chats(path) for path in paths]
    copies = [n for (_, n), in_file in zip(files, by_file, strict=False) for _ in in_file]
    episodes = [episode for in_file in by_file for episode in in_file]
    if settings.holdout >= len(copies):
        raise UserError(f"--holdout {settings.holdout} leaves none of the {len(copies)} episodes to train on.")

    # With a diagnosis's own seed, the holdout would be its sample, and so just the episodes that its probes name.
    rng = random.Random(f"{settings.seed} probes" if settings.probes else settings.seed)
    kept_out = [*rng.sample(range(len(copies)), settings.holdout), *range(len(copies), len(episodes))]
    validation = {i: episodes[i] for i in kept_out}
    training = {i: episode for i, episode in enumerate(episodes) if i not in validation}
    repeats = [episode for i, episode in training.items() for _ in range(copies[i] - 1)]

    trained = {episode.digest for episode in training.values()} if validation else set()
    leaked = sum(episode.digest in trained for episode in validation.values())
    if leaked:
        warn(f"{leaked} of the {len(validation)} validation episodes have a copy in the training data.")
    return training | dict(enumerate(repeats, len(episodes))), validation


def shuffled(training: Numbered, data: Data, seed: int) -> list[Batch]:
    """A batch for each update. Every epoch has a new order and new draws, and may end in a smaller batch."""
    per_epoch = math.ceil(len(training) / data.batch_size)
    batches = []
    for epoch in range(math.ceil(data.max_steps / per_epoch) if data.max_steps else data.epochs):
        numbers = random.Random(f"{seed} {epoch}").sample(list(training), len(training))
        order = [(training[i], f"{seed} {epoch} {i}") for i in numbers]
        batches += [order[start : start + data.batch_size] for start in range(0, len(order), data.batch_size)]
    return batches[: data.max_steps]


def nearest_task(method: Method, episodes: list[Episode]) -> Swapper:
    """The replacement is a uniform draw among the ten tasks nearest by edit distance that have another goal.

    The candidates are these episodes' tasks, or those of --pool. `examples` later puts the replacement in the place of
    every copy of the task in the prompts, and leaves the agent's own turns alone.
    """
    tasks = [episode.task for episode in episodes]
    if preparation:  # it reads these files in any layout
        draw = preparation.replacer(tasks, method.pool, method.pairs, method.neighbours, method.neighbours_by)
    elif method.pairs:
        draw = paired(method.pairs, json_lines(method.pairs), tasks)
    else:
        tasks = pool_in(method.pool, json_lines(method.pool)) if method.pool else tasks
        draw = Pool(tasks, method.neighbours, method.neighbours_by).draw
    return lambda episode, seed: Draw(episode, draw(episode.task, seed))


def from_probes(listed: dict[str, list[Draw]]) -> Swapper:
    """A uniform draw among the swaps that --probes has for the episode."""

    def draw(episode: Episode, seed: str) -> Draw:
        options = listed.get(episode.name) or [Draw(episode, None)]
        return options[chance(seed, episode.task) % len(options)]

    return draw


def at_decisive_step(draw: Swapper, required: bool) -> Swapper:
    """Swap the decisive step alone. If one is `required`, a swap without one is drawn again."""
    swap_of = preparation.swap_of if preparation else Episode.swap_for

    def narrowed(episode: Episode, seed: str) -> Draw:
        for again in range(REDRAWS):
            drawn = draw(episode, f"{seed} {again}" if again else seed)
            if not drawn.replacement:
                return drawn
            swap = drawn.swap or swap_of(episode, drawn.replacement)
            if swap.decisive is not None or not required:
                return drawn.narrowed(swap)
        return Draw(episode, None)

    return narrowed


class Plan(NamedTuple):
    episodes: list[Episode]  # in the order of their numbers
    order: list[Batch]  # one for each update
    validation: Batch
    swapper: Swapper
    swaps: bool  # whether training swaps. Validation always does.
    requests: Sequence[dict[str, Any]] = ()  # for the uncalled tools, as the run stores them

    def draw_swaps(self, batch: Batch) -> list[Draw]:
        is_swapped = self.swaps or batch is self.validation
        return [self.swapper(episode, seed) if is_swapped else Draw(episode, None) for episode, seed in batch]


def plan_run(settings: Settings, make_swapper: Callable[..., Swapper] = nearest_task) -> Plan:
    """Everything here follows from the data and the seed alone."""
    training, validation = read_data(settings)
    episodes = [episode for _, episode in sorted((training | validation).items())]
    excluded = preparation.excluded_tools(settings.exclude, episodes) if settings.exclude else frozenset()
    if settings.probes:
        swapper = from_probes(preparation.probe_draws(settings.probes, episodes, settings.seed, excluded))
    else:  # validation tasks join no pool, nor do those that ask for an excluded tool
        pool = [one for one in training.values() if not (excluded and excluded & preparation.called_tools(one.actions))]
        swapper = make_swapper(settings, episodes if settings.pairs else pool)
    one_step = OBJECTIVES[settings.objective].one_step
    needs_decisive = one_step and settings.objective != "relabel"  # a teacher can find the step itself
    if one_step:
        swapper = at_decisive_step(swapper, needs_decisive)
    has_swaps = any(swapper(episode, "").replacement for episode in training.values())
    if lam_of(settings) and not has_swaps and not (preparation and preparation.draws_uncalled(episodes, settings)):
        needed = f"with a decisive step, which the {settings.objective} needs" if needs_decisive else "that suits it"
        raise UserError(
            f"No task in the data has a replacement {needed}, such as {episodes[0].task!r}. "
            "Give other tasks with --pool, --pairs or --probes, or train by plain SFT at --lam 0."
        )
    held_out = [(episode, f"{settings.seed} 0 {i}") for i, episode in validation.items()]
    return Plan(episodes, shuffled(training, settings, settings.seed), held_out, swapper, lam_of(settings) > 0)


def own_share(batch: list[Draw]) -> list[Draw]:
    return ranks.share(batch, lambda draw: len(draw.episode.steps))


def survey(batches: list[list[Draw]], source: Source, swaps: bool) -> int:
    """Tokenize this rank's share of the run, so that mistakes show now. Returns the longest reply's length."""
    if len(batches[0]) < ranks.WORLD:
        warn(f"--batch-size {len(batches[0])} leaves some of the {ranks.WORLD} ranks idle.")
    counts, longest = Counter[str](), 0
    with ranks.together():
        for batch in progress(batches, "tokenizing", len(batches)):
            steps = [step for draw in own_share(batch) for step in examples(draw, source, "reply", counts)]
            longest = max([longest, *(len(step.reply) for step in steps)])
    counts, longest = sum(ranks.gather(counts), Counter()), max(ranks.gather(longest))
    for line in shortfalls(counts, source, swaps):
        warn(line)
    if not longest:
        raise UserError("No step fits the model's context. Use --prompt window, or a model with a longer one.")
    return longest


def data_hashes(episodes: list[Episode], batches: list[list[Draw]], updates: int) -> dict[str, str]:
    """By these a resumed run knows the data of its first `updates`. The last batch is for validation."""
    draws = [draw for batch in batches[:-1][:updates] + batches[-1:] for draw in batch]
    hashes = {
        DATA_HASH: digest(episode.content() for episode in episodes),
        "replacements (--pool, --pairs)": digest(draw.replacement for draw in draws),
    }
    known = [(draw.swap.edits, draw.only, draw.label and draw.label.plain()) for draw in draws if draw.swap]
    if known:
        hashes["swaps or their labels (--probes, --teacher)"] = digest(known)
    return hashes


# The loss


class Branches(NamedTuple):
    """The swapped steps of a micro-batch, scored under both tasks. Each NLL is a mean over a reply's tokens."""

    steps: list[Example]
    nll: Tensor  # [steps]
    nll_swapped: Tensor  # [steps]; of the label, where a step has one
    reply_length: float  # the mean over the whole update, for a term that weighs steps by their tokens


class Objective(NamedTuple):
    term: Callable[[Branches, Any], Tensor]  # (branches, settings) → [steps]. λ weighs its mean over the update.
    needs_reference: bool = False  # each step's `reference` then has the frozen model's two NLLs
    one_step: bool = False  # only an episode's decisive step is swapped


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
    "margin": Objective(margin, one_step=True),
    "relabel": Objective(relabel, one_step=True),
}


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
    objective, lam = objective or OBJECTIVES[method.objective], lam_of(method)
    steps = [step for episode in episodes for step in episode]
    count = ranks.total(  # over all ranks and micro-batches, so that the split changes nothing
        steps=len(steps),
        tokens=sum(len(step.reply) for step in steps),
        swaps=sum(bool(step.swapped) and not step.is_kept for step in steps),
        kept=sum(step.is_kept for step in steps),
    )
    sums: dict[str, Any] = defaultdict(float)
    for batch in model.in_step(model.micro_batches(episodes)):
        batch = sorted(batch, key=lambda step: (not step.swapped, step.is_kept))  # the objective's steps first
        token_nll, nll, nll_swapped = both_nlls(model, batch)
        n = len(nll_swapped) - sum(step.is_kept for step in batch)
        nll_swapped, nll_kept = nll_swapped[:n], nll_swapped[n:]
        terms = objective.term(Branches(batch[:n], nll[:n], nll_swapped, count["tokens"] / count["steps"]), method)
        assert terms.shape == (n,), f"An objective gives one term for each swapped step, not {terms.shape}."

        loss = token_nll.sum() / count["tokens"] + lam * terms.sum() / max(count["swaps"], 1)
        loss = loss + lam * nll_kept.sum() / max(count["kept"], 1)
        if loss.requires_grad:
            loss.backward()

        with torch.no_grad():
            sums["sft"] += token_nll.sum()
            sums["nll"] += nll.sum()
            sums["term"] += terms.sum()
            sums["kept"] += nll_kept.sum()
            sums["nll_swapped"] += nll_swapped.sum()
            sums["active"] += (terms > 1e-3).sum()
            sums["log_rho"] += (nll_swapped.clamp(min=1e-12).log() - (nll[:n] + method.eps).log()).sum()
    totals = ranks.total(**{name: value.item() for name, value in sums.items()})

    def mean(name: str, per: str) -> float | None:
        return totals[name] / count[per] if count[per] else None

    sft, term, kept = mean("sft", "tokens"), mean("term", "swaps") or 0.0, mean("kept", "kept")
    metrics = {"loss": (sft or 0.0) + lam * (term + (kept or 0.0)), "sft": sft, "nll": mean("nll", "steps")}
    if kept is not None:
        metrics["kept"] = kept
    metrics[method.objective] = term if lam and (count["swaps"] or method.objective == "floor") else None
    if objective.term is relabel and lam:  # the recorded reply was not scored under the swap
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
    precision = f"bf16 lora={memory.lora_rank > 0} fsdp={memory.fsdp}" if has_bf16() else "fp32"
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
    gc.collect()
    torch.cuda.empty_cache()
    return found


def with_reference(steps: list[Example], scores: Scores) -> list[Example]:
    """A step that the reference could not score trains by SFT alone."""

    def scored(step: Example) -> Example:
        if step.step in scores:
            return step._replace(reference=scores[step.step])
        return step if step.is_kept else step._replace(swapped=None)

    return [scored(step) for step in steps]


# The run


def main(
    settings: Settings, objective: Objective | None = None, make_swapper: Callable[..., Swapper] = nearest_task
) -> None:
    check_flags(settings)
    objective = objective or OBJECTIVES[settings.objective]
    settings = as_it_began(settings)
    settings = replace(settings, lam=lam_of(settings))

    # Read the episodes, and fix the batch of every update.
    plan = plan_run(settings, make_swapper)
    if settings.chat_file:
        return preparation.write_chat_file(plan, settings)

    # Find the models, and the defaults that depend on them. No weights are loaded yet.
    source = models.with_thinking(models.locate(settings.model, settings), plan.episodes, settings.out)
    has_reference = plan.swaps and objective.needs_reference
    reference = models.locate_reference(settings.ref, source, settings) if has_reference else None
    default_lr = 5e-5 if settings.lora_rank or source.width < 1024 else 1e-5
    peak_lr = default_lr if settings.lr is None else settings.lr
    settings = replace(settings, lr=peak_lr, micro_tokens=fitting_tokens(source, settings))
    if preparation:
        plan = preparation.with_uncalled(plan, source, settings)
    if settings.dry_run:
        return preparation.dry_run(plan, source, settings)

    # Draw the swaps of the whole run, and check them. The last batch is for validation.
    total = len(plan.order)
    batches = [plan.draw_swaps(batch) for batch in progress([*plan.order, plan.validation], "swapping", total + 1)]
    longest = survey(batches, source, plan.swaps)
    reply_limit = settings.max_new_tokens or max(2 * longest, source.style.max_new_tokens or 0)
    source = replace(source, style=replace(source.style, max_new_tokens=reply_limit))
    if preparation:
        source, batches = preparation.finish(plan, batches, source, settings)
    if settings.decisive_only:
        batches = [[draw._replace(kept=()) for draw in batch] for batch in batches]

    hashes = {"model": models.fingerprint(source)}  # what a resumed run must find unchanged
    if reference:
        hashes["reference"] = models.fingerprint(reference) if settings.ref else hashes["model"]
        hashes["reference's tokenizer or chat template"] = tokenizer_hash(reference.template.tokenizer)
    logs = ["metrics", "eval"] if plan.validation else ["metrics"]
    run = Run(asdict(settings), source, total, lambda n: hashes | data_hashes(plan.episodes, batches, n), logs)

    with run.open():
        if run.is_finished():
            return

        # Score the reference on every batch that is left, so that no second model is in memory during training.
        shares = [own_share(batch) for batch in batches]
        if reference:
            ahead = reference_scores(reference, hashes["reference"], shares[run.done :], settings.span, settings)
            scores = dict(enumerate(ahead, run.done))

        def tokenized(batch: int) -> list[list[Example]]:
            steps = [examples(draw, source, settings.span) for draw in shares[batch]]
            return list(map(with_reference, steps, scores[batch])) if reference else steps

        @torch.no_grad()
        def evaluate() -> None:
            if run.evaluation_is_due():
                run.log_evaluation(forward_backward(model, tokenized(total), settings, objective))

        # The model and AdamW are new, or as the last checkpoint left them.
        model = Model(run.latest_source(), settings, trainable=True, seed=settings.seed)
        optimizer = model.adamw(settings.weight_decay)
        run.attach(model, optimizer)
        run.write_rows(REQUESTS, plan.requests)
        run.write_rows(SWAPS, (draw.row(validation=i == total) for i, batch in enumerate(batches) for draw in batch))
        evaluate()

        warmup = math.ceil(settings.warmup * total)
        for update in run.remaining():
            # The schedule: a linear rise from 0, and then a linear decay.
            lr = peak_lr * float(np.interp(update, [0, warmup, max(total, warmup + 1)], [0, 1, settings.final_lr]))
            for group in optimizer.param_groups:
                group["lr"] = lr

            # The gradient of one batch, over all ranks and micro-batches.
            metrics = forward_backward(model, tokenized(update - 1), settings, objective)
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


if __name__ == "__main__":
    launch(main, Settings, __doc__)

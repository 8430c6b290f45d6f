"""The plan of an SFT run: the episodes of each update, and the swap of each. It follows from the data and the seed.

This file plans a run on plain chats, with the paper's draw or a probe file's swaps. For anything more it raises
`Unprepared`, and tpnll/preparation/ plans the run.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tpnll import models, ranks
from tpnll.chats import Unprepared, is_unambiguous, json_lines, read_chats
from tpnll.cli import Connection, UserError, digest, flag, option, progress, unmasked, warn_once
from tpnll.episodes import Episode, Paths, Prompting, Reading, files_of
from tpnll.parallel import Memory
from tpnll.perturb import NEIGHBOURS, Pool, chance, has_package
from tpnll.probes import FEW, Draw, Swap, Teaching, Writing, is_sealed
from tpnll.runs import DATA_HASH, SWAPS, Output, crc32, read_swaps, refuse_changes, stored_run
from tpnll.tokens import Source, examples, shortfalls

Needs = Literal["replacement", "step", "label"]  # what an objective needs of a swap
Swapper = Callable[[Episode, str], Swap | None]  # from an episode and the seed of its draw
MAKE_PROBES = "Where the package is installed, run `python perturb.py LOG --probes{}`. Give its output as --probes."


@dataclass(frozen=True)
class Drawing:
    """The swaps."""

    probes: str | None = flag(None, "a probe file, from perturb.py or the diagnosis (default: the paper's draw)")
    pool: str | None = flag(None, "a file of tasks to draw replacements from (default: the data's own)")
    pairs: str | None = flag(None, "a file of {task, replacement} records, to use instead of a pool")
    neighbours: int = flag(NEIGHBOURS, "a replacement is one of this many tasks of the pool", low=1)
    neighbours_by: Literal["edit", "exact", "random", "slot"] = flag(
        "edit", "edit distance; the same over all pairs, however slow; chance; or one slot changed"
    )
    uncalled: float | None = flag(
        None,
        "their share that asks for an uncalled tool (default: 1 for relabel, or 0.5; with a file 0)",
        low=0,
        high=1,
    )
    decisive_only: bool = flag(False, "do not train the steps around the decisive one under the swap")

    @property
    def files(self) -> list[str]:
        return [path for path in (self.probes, self.pool, self.pairs) if path]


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
    chat_file: str | None = flag(None, "write relabel's labelled steps here, as a chat fine-tuning file, and stop")


@dataclass(frozen=True)
class Planning(Drawing, Writing, Teaching, Connection, Data, Reading, Prompting, Memory, Output):
    pass


class Schedule(NamedTuple):
    episodes: list[Episode]  # all, with the copies that FILE:N asks for
    training: list[Episode]
    draws: list[Draw]  # those for validation, and then each update's


class Plan(NamedTuple):
    episodes: list[Episode]
    draws: list[Draw]
    source: Source  # the model, prompted as this data asks


def plain_plan(flags: Planning, needs: Needs, trains_on_swaps: bool) -> Plan:
    refuse_unprepared_flags(flags, needs)
    records = {record["episode"]: record for record in probe_records(flags.probes)} if flags.probes else {}
    tasks = {name: record["task"] for name, record in records.items()}
    by_file = read_chats([path for path, _ in files_of(flags.data) + files_of(flags.eval_data)], tasks)
    episodes, training, draws = scheduled(by_file, flags, flags.seed, bool(flags.probes))
    is_sure = all(map(is_unambiguous, by_file))
    may_have_uncalled = not flags.probes and flags.uncalled != 0 and seldom_calls_a_tool(training)
    if has_package() and (may_have_uncalled or not is_sure):  # a copy does without
        raise Unprepared("The package may find another task, or uncalled tools.")
    if not (is_sure or flags.probes):
        warn_once(
            "Where a record has no `task`, its first user message is the task. If that holds more, add the field."
        )

    stored = restored(stored_rows(flags, episodes), draws)
    if flags.probes:
        swapper = from_probes(sealed_swaps(flags.probes, records, episodes), needs)
    else:  # validation tasks stay out of the pool
        swapper = nearest_task(Pool((episode.task for episode in training), flags.neighbours, flags.neighbours_by))
    if trains_on_swaps and not stored:
        refuse_without_swaps(training, swapper, needs)
    draws = stored + with_swaps(draws[len(stored) :], swapper, trains_on_swaps)
    if needs == "label" and not any(draw.swap and draw.swap.label for draw in draws):
        raise Unprepared(f"None of the run's swaps has a label. {MAKE_PROBES.format(' --teacher MODEL')}")
    return Plan(episodes, draws, models.with_thinking(models.locate(flags.model, flags), episodes, flags.out))


def refuse_unprepared_flags(flags: Planning, needs: Needs) -> None:
    about_swaps = ["pool", "pairs", "uncalled", "exclude", "writer", "teacher"]
    for name in (name for name in about_swaps if getattr(flags, name)):
        raise Unprepared(f"{option(name)} makes swaps. {MAKE_PROBES.format(f' {option(name)} ...')}")
    if not flags.probes and (needs != "replacement" or flags.neighbours_by == "slot"):
        raise Unprepared(f"This run needs more than the paper's draw. {MAKE_PROBES.format('')}")
    others = ["tools", "dry_run", "chat_file", *(field.name for field in fields(Reading))]
    for name in (name for name in others if getattr(flags, name)):
        raise Unprepared(f"{option(name)} is not in this copy.")
    if not flags.data:
        raise Unprepared("The built-in data is not in this copy. Give --data.")


def seldom_calls_a_tool(episodes: Sequence[Episode]) -> bool:
    """Whether a tool is offered, and may be uncalled. That needs fewer than five episodes to call it."""
    offered = {tool["function"]["name"] for episode in episodes for tool in episode.steps[0].tools}
    uses = {(call.name, one.name) for one in episodes for step in one.steps for call in step.reply.tool_calls}
    calls = Counter(tool for tool, _ in uses)
    return any(calls[name] < FEW for name in offered)


# The order


def scheduled(by_file: list[list[Episode]], data: Data, seed: int, has_probes: bool) -> Schedule:
    """From the episodes of each file of --data, and then of --eval-data. The draws have no swaps yet."""
    counts = [n for _, n in files_of(data.data)] or [1]
    copies = [n for n, in_file in zip(counts, by_file, strict=False) for _ in in_file]
    episodes = [episode for in_file in by_file for episode in in_file]
    if data.holdout >= len(copies):
        raise UserError(f"--holdout {data.holdout} leaves none of the {len(copies)} episodes to train on.")

    # With a diagnosis's own seed, the holdout would be its sample, and so just the episodes that its probes name.
    rng = random.Random(f"{seed} probes" if has_probes else seed)
    kept_out = [*rng.sample(range(len(copies)), data.holdout), *range(len(copies), len(episodes))]
    draws = [Draw(episodes[i], seed=f"{seed} 0 {i}") for i in kept_out]
    numbers = sorted(set(range(len(copies))) - set(kept_out))
    repeats = [episodes[i] for i in numbers for _ in range(copies[i] - 1)]
    numbers += range(len(episodes), len(episodes) + len(repeats))
    episodes += repeats

    trained = {episodes[i].digest for i in numbers} if draws else set()
    leaked = sum(draw.episode.digest in trained for draw in draws)
    if leaked:
        warn_once(f"{leaked} of the {len(draws)} validation episodes have a copy in the training data.")

    # Every epoch has a new order and new seeds, and may end in a smaller batch.
    per_epoch = math.ceil(len(numbers) / data.batch_size)
    updates = data.max_steps or data.epochs * per_epoch
    for epoch in range(math.ceil(updates / per_epoch)):
        for place, i in enumerate(random.Random(f"{seed} {epoch}").sample(numbers, len(numbers))):
            update = epoch * per_epoch + place // data.batch_size + 1
            if update <= updates:
                draws.append(Draw(episodes[i], update=update, seed=f"{seed} {epoch} {i}"))
    return Schedule(episodes, [episodes[i] for i in numbers], draws)


def by_update(draws: Sequence[Draw]) -> list[list[Draw]]:
    """The batch for validation, which may be empty, and then each update's."""
    batches: list[list[Draw]] = [[] for _ in range(draws[-1].update + 1)]
    for draw in draws:
        batches[draw.update].append(draw)
    return batches


def own_share(batch: list[Draw]) -> list[Draw]:
    return ranks.share(batch, lambda draw: len(draw.episode.steps))


# The swaps


def nearest_task(pool: Pool) -> Swapper:
    """The paper's draw: one of the ten tasks nearest by edit distance, in the place of every copy of the task."""

    def swapper(episode: Episode, seed: str) -> Swap | None:
        replacement = pool.draw(episode.task, seed)
        return Swap(replacement, kind="unknown") if replacement else None

    return swapper


def from_probes(listed: dict[str, list[Swap]], needs: Needs) -> Swapper:
    """A uniform draw among an episode's swaps. No objective may train on a doubtful one."""

    def swapper(episode: Episode, seed: str) -> Swap | None:
        options = [swap for swap in listed.get(episode.name, ()) if not swap.is_doubtful]
        if needs == "label":
            options = [swap for swap in options if not swap.dropped] or options
        else:
            options = [one for one in options if not one.keeps_action and (needs != "step" or one.step is not None)]
        return as_needed(options[chance(seed, episode.task) % len(options)], needs) if options else None

    return swapper


def as_needed(swap: Swap, needs: Needs) -> Swap:
    """The floor swaps every step, except where the swap is made for one, and the others may stay right or not fit."""
    if needs == "label":
        return swap
    if needs == "step" or swap.kind in ("uncalled", "unserved") or swap.form:
        return swap.without_label()
    return replace(swap.without_label(), step=None, kept=())


def with_swaps(draws: Sequence[Draw], swapper: Swapper, trains_on_swaps: bool) -> list[Draw]:
    """Validation has swaps even under plain SFT."""
    return [
        draw._replace(swap=swapper(draw.episode, draw.seed)) if trains_on_swaps or not draw.update else draw
        for draw in progress(draws, "swapping", len(draws))
    ]


def refuse_without_swaps(episodes: Sequence[Episode], swapper: Swapper, needs: Needs) -> None:
    if not any(swapper(episode, "") for episode in episodes):
        needed = "with a decisive step, which the margin needs" if needs == "step" else "that suits it"
        raise UserError(
            f"No task in the data has a replacement {needed}, such as {episodes[0].task!r}. "
            "Give other tasks with --pool, --pairs or --probes, or train by plain SFT at --lam 0."
        )


def probe_records(path: str) -> Iterator[dict[str, Any]]:
    for place, record in json_lines(path):
        if not (isinstance(record, dict) and all(isinstance(record.get(key), str) for key in ("episode", "task"))):
            raise Unprepared(f"{place} is not as perturb.py writes it. {MAKE_PROBES.format(f' --edited {path}')}")
        yield record


def sealed_swaps(path: str, records: dict[str, dict[str, Any]], episodes: Sequence[Episode]) -> dict[str, list[Swap]]:
    """Each episode's, if they are all as perturb.py wrote them for this log."""
    named, listed = {episode.name: episode for episode in episodes}, {}
    for name, record in unmasked(records, lambda: [episode.content() for episode in episodes]).items():
        try:
            listed[name] = [Swap(**row) for row in record["swaps"]]
            if not all(is_sealed(named[name], swap) for swap in listed[name]):
                raise ValueError
        except (LookupError, TypeError, ValueError):
            problem = f"In {path}, the swaps of {name!r} are edited, or are not for this log as it is read here."
            raise Unprepared(f"{problem} {MAKE_PROBES.format(f' --edited {path}')}") from None
    return listed


# A resumed run


def data_hashes(episodes: Iterable[Episode], files: Iterable[str] = ()) -> dict[str, str]:
    return {
        DATA_HASH: digest(episode.content() for episode in episodes),
        "file of swaps (--pool, --pairs, --probes)": digest(crc32(Path(path)) for path in files),
    }


def stored_rows(output: Output, episodes: Sequence[Episode]) -> list[tuple[str, Any]]:
    """The lines of swaps.jsonl, if this run is resumed. They are for the data that it began with."""
    record, path = stored_run(output), Path(output.out, SWAPS)
    if not (record and path.exists()):
        return []
    if record["hashes"][DATA_HASH] != data_hashes(episodes)[DATA_HASH]:
        refuse_changes(path.parent, [f"the {DATA_HASH} changed"])
    whole_log = cache(lambda: str([episode.content() for episode in episodes]))
    return [(place, unmasked(row, whole_log)) for place, row in read_swaps(path.parent)]


def restored(rows: Sequence[tuple[str, Any]], draws: Sequence[Draw]) -> list[Draw]:
    """The first draws, with the swaps that their run stored. So the rules may have changed since."""
    found = []
    for (place, row), draw in zip(rows, draws, strict=False):
        if "update" not in row:
            raise Unprepared("An earlier release began this run.")
        given = {field.name: row.get(field.name) for field in fields(Swap)}
        swap = Swap(**given) if row["replacement"] else None
        draw = draw._replace(swap=swap, lessons=tuple(Swap(**lesson) for lesson in row.get("lessons", ())))
        is_whole = all(is_sealed(draw.episode, one) for one in draw.swaps)
        if (row["update"], row["digest"]) != (draw.update, draw.episode.digest) or not is_whole:
            raise UserError(f"{place} is not as the run wrote it, or hides a secret that is now unset. Restore that.")
        found.append(draw)
    return found


# Before training


def surveyed(draws: Sequence[Draw], source: Source, max_new_tokens: int | None) -> Source:
    """Tokenize this rank's share of the run, so that mistakes show now. Replies may be twice as long as its longest."""
    batches, counts, longest = by_update(draws), Counter[str](), 0
    if len(batches[1]) < ranks.WORLD:
        warn_once(f"--batch-size {len(batches[1])} leaves some of the {ranks.WORLD} ranks idle.")
    with ranks.together():
        for batch in progress(batches, "tokenizing", len(batches)):
            steps = [step for draw in own_share(batch) for step in examples(draw, source, "reply", counts)]
            longest = max([longest, *(len(step.reply) for step in steps)])
    counts, longest = sum(ranks.gather(counts), Counter()), max(ranks.gather(longest))
    for line in shortfalls(counts, source, swaps=any(draw.swaps for draw in draws if draw.update)):
        warn_once(line)
    if not longest:
        raise UserError("No step fits the model's context. Use --prompt window, or a model with a longer one.")
    limit = max_new_tokens or max(2 * longest, source.style.max_new_tokens or 0)
    return replace(source, style=replace(source.style, max_new_tokens=limit))

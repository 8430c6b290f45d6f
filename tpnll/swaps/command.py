"""Print the swaps of a log, as a JSON line for each episode.

python perturb.py episodes.jsonl             the paper's draw, with the prompt before and after
python perturb.py episodes.jsonl --probes    the probe file, for you to correct, to diagnose with and to train on
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from tpnll.cli import Connection, UserError, flag, launch, progress, refuse_unused, say, warn
from tpnll.episodes import Episode, Prompting, Reading
from tpnll.logs.sources import read_files, with_tools
from tpnll.probes import Draw, Teaching, sealed
from tpnll.runs import json_line
from tpnll.swaps import labels
from tpnll.swaps.decisive import swap_of
from tpnll.swaps.exclusions import excluded_tools
from tpnll.swaps.pools import read_pairs, read_pool, replacer
from tpnll.swaps.probe_files import Swapping, perturbations, read_corrections, with_steps
from tpnll.swaps.proposals import with_proposals
from tpnll.swaps.requests import write_requests
from tpnll.swaps.teacher import open_teacher
from tpnll.swaps.vetting import Vetting
from tpnll.swaps.writer import open_writer


@dataclass(frozen=True)
class Settings(Swapping, Teaching, Connection, Reading, Prompting):
    file: str | None = flag(None, "the episodes", positional=True)
    tools: str | None = flag(None, "a file of tool schemas, for a log that lacks them")
    probes: bool = flag(False, "write the probe file: swaps with their labels, paraphrases and corruptions")
    pool: str | None = flag(None, "a file of tasks to take replacements from, in place of the episodes' own")
    pairs: str | None = flag(None, 'a file of {"task": ..., "replacement": ...} records, which are then the swaps')
    edited: str | None = flag(None, "a probe file that you edited, to check it and to bring its labels up to date")
    teacher: str | None = flag(None, "a model that writes the labels for which no right action is known")


def main(settings: Settings) -> None:
    if not settings.file:
        raise UserError("Name a file of episodes: python perturb.py episodes.jsonl")
    if not settings.probes:
        refuse_unused(settings, ["kinds", "exclude", "writer", "edited", "teacher", "reuse"], "without --probes")
    if settings.edited or settings.pairs:
        others = ["pool", "writer", *(["pairs"] if settings.edited else [])]
        refuse_unused(settings, others, "with --edited or --pairs, which has the swaps")
    if not settings.teacher:
        prompting = [field.name for field in fields(Prompting) if field.name != "seed"]
        refuse_unused(settings, ["teacher_url", *prompting], "without --teacher")
    if not settings.teacher_url:
        refuse_unused(settings, [field.name for field in fields(Connection)], "without --teacher-url")
    (episodes,) = read_files([settings.file], settings)
    if settings.tools or settings.probes:
        episodes = with_tools(episodes, settings.tools)
    for row in probe_rows(episodes, settings) if settings.probes else swap_rows(episodes, settings):
        sys.stdout.buffer.write(json_line(row).encode() + b"\n")


def probe_rows(episodes: Sequence[Episode], settings: Settings) -> Iterator[dict[str, Any]]:
    kinds, seed = settings.wanted_kinds(), settings.seed
    vetting = Vetting(episodes, excluded_tools(settings.exclude, episodes), paired=bool(settings.pairs))
    rules, writer = vetting.rules, open_writer(settings)
    rules.uncalled.announce()
    if writer and "uncalled" in kinds:
        write_requests(rules.uncalled, writer, f"probes {seed}")

    # The swaps: of the rules, a person, the writer, the pairs and the pool.
    corrections = read_corrections(settings.edited, episodes) if settings.edited else {}
    episodes = [episode for episode in episodes if episode.name in corrections or not corrections]
    tasks = read_pool(settings.pool) if settings.pool else vetting.episodes
    made = perturbations(episodes, tasks, [], seed, corrections, kinds, rules)
    if writer:
        made, _ = with_proposals(episodes, made, writer, kinds, rules.uncalled.left_alone)
        writer.close()
    if settings.pairs:
        pairs = read_pairs(settings.pairs, (episode.task for episode in episodes))
        for i, episode in enumerate(episodes):
            made[i] = replace(made[i], swaps=[]).with_swaps(
                [swap_of(episode, one) for one in pairs.get(episode.task, ())]
            )
    if settings.pool:
        draw = replacer([], settings.pool, None)
        for i, episode in enumerate(episodes):
            own, drawn = [swap for swap in made[i].swaps if swap.checked], draw(episode.task, f"{seed} 0 {i}")
            is_new = drawn and all(swap.replacement != drawn for swap in own)
            made[i] = made[i].with_swaps([*own, swap_of(episode, drawn)] if drawn and is_new else own)

    # Their steps and labels.
    teacher = open_teacher(
        settings.teacher, settings.teacher_url, settings, settings, None, str(settings.file), settings.reuse
    )
    draws = [
        Draw(one, with_steps(one, swap, bool(teacher)))
        for one, probes in zip(episodes, made, strict=True)
        for swap in probes.swaps
    ]
    draws = labels.labelled(draws, vetting, teacher)
    finished = (sealed(draw.episode, draw.swap) for draw in draws if draw.swap)
    for episode, probes in zip(episodes, made, strict=True):
        yield replace(probes, swaps=[next(finished) for _ in probes.swaps]).row(episode)

    counts = Counter(swap.kind for probes in made for swap in probes.checked_swaps)
    say(f"Swaps in {len(made)} episodes: {', '.join(f'{kind} {counts[kind]}' for kind in kinds)}.")
    say(labels.summary(draws))
    doubtful = sum(len(probes.doubtful_swaps) for probes in made)
    if doubtful:
        say(f'{doubtful} swaps are doubtful. Each says why under "doubt", and counts once its "checked" is true.')
    lacking = sum(not probes.checked_swaps for probes in made)
    if lacking:
        advice = "You can add one to each record" + ("." if settings.writer else ", or ask a model with --writer.")
        warn(f"{lacking} of {len(made)} episodes have no swap that can give a verdict. {advice}")


def swap_rows(episodes: Sequence[Episode], settings: Settings) -> Iterator[dict[str, Any]]:
    draw, unswapped = replacer((episode.task for episode in episodes), settings.pool, settings.pairs), 0
    for index, episode in enumerate(progress(episodes, "swapping", len(episodes))):
        replacement = draw(episode.task, f"{settings.seed} 0 {index}")  # as in the first epoch of training
        messages = [*episode.steps[-1].prompt, episode.steps[-1].reply]
        unswapped += replacement is None
        yield {
            "episode": episode.name,
            "task": episode.task,
            "replacement": replacement,
            "copies": sum(len(message.spans_of("task")) for message in messages),
            "actions": episode.actions,
            "messages": [message.plain() for message in messages],
            "perturbed": replacement and [message.with_task(episode.task, replacement).plain() for message in messages],
        }
    if unswapped:
        warn(f"{unswapped} of {len(episodes)} episodes have no replacement. --pool or --pairs can give them one.")


def run() -> None:
    launch(main, Settings, __doc__)

"""Print the swaps of a log, as a JSON line for each episode.

python perturb.py episodes.jsonl             what training would swap
python perturb.py episodes.jsonl --probes    what the diagnosis would probe, for you to correct
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tpnll.agents import open_agent
from tpnll.agents.store import Store
from tpnll.cli import UserError, cache_folder, flag, launch, progress, refuse_idle, say, warn
from tpnll.episodes import Episode, Prompting, Reading
from tpnll.logs.sources import read_files, with_tools
from tpnll.runs import json_line
from tpnll.swaps.exclusions import excluded_tools
from tpnll.swaps.pools import read_pool, replacer
from tpnll.swaps.probe_files import Swapping, perturbations
from tpnll.swaps.proposals import with_proposals
from tpnll.swaps.requests import write_requests
from tpnll.swaps.rules import Rules
from tpnll.swaps.writer import Writer


@dataclass(frozen=True)
class Settings(Swapping, Reading):
    file: str | None = flag(None, "the episodes", positional=True)
    tools: str | None = flag(None, "a file of tool schemas, for a log that lacks them")
    probes: bool = flag(False, "write the diagnosis's swaps, decisive steps, paraphrases and corruptions instead")
    pool: str | None = flag(None, "a file of tasks to take replacements from, in place of the episodes' own")
    pairs: str | None = flag(None, 'a file of {"task": ..., "replacement": ...} records')
    seed: int = flag(0, "the seed of every draw")


def main(settings: Settings) -> None:
    if not settings.file:
        raise UserError("Name a file of episodes: python perturb.py episodes.jsonl")
    if settings.probes and settings.pairs:
        raise UserError("--pairs is for training. To choose a probe's replacement, edit what --probes writes.")
    if not settings.probes:
        refuse_idle(settings, ["kinds", "exclude", "writer", "writer_url", "reuse"], "without --probes")
    (episodes,) = read_files([settings.file], settings)
    if settings.tools:
        episodes = with_tools(episodes, settings.tools)
    for row in probe_rows(episodes, settings) if settings.probes else swap_rows(episodes, settings):
        sys.stdout.buffer.write(json_line(row).encode() + b"\n")


def probe_rows(episodes: Sequence[Episode], settings: Settings) -> Iterator[dict[str, Any]]:
    kinds, tasks = settings.wanted_kinds(), read_pool(settings.pool) if settings.pool else episodes
    rules, writer = Rules(episodes, excluded_tools(settings.exclude, episodes)), None
    rules.uncalled.announce()
    if settings.writer:
        agent = open_agent(settings.writer, settings.writer_url, Prompting(), "writer")
        writer = Writer(Store(agent, cache_folder() / "writer", settings.reuse), settings.writer)
    if writer and "uncalled" in kinds:
        write_requests(rules.uncalled, writer, f"probes {settings.seed}")
    made = perturbations(episodes, tasks, [], settings.seed, None, kinds, rules)
    if writer:
        made, _ = with_proposals(episodes, made, writer, kinds, rules.uncalled.left_alone)
        writer.store.finish()
    for episode, probes in zip(episodes, made, strict=True):
        yield probes.row(episode)
    counts = Counter(swap.kind for probes in made for swap in probes.checked_swaps)
    say(f"Swaps in {len(made)} episodes: {', '.join(f'{kind} {counts[kind]}' for kind in kinds)}.")
    doubtful = sum(len(probes.doubtful_swaps) for probes in made)
    if doubtful:
        say(
            f'{doubtful} more are doubtful. Each says why under "doubt", and counts once you set its "checked" to true.'
        )
    lacking = sum(not probes.checked_swaps for probes in made)
    if lacking:
        advice = "You can add one to each record" + ("." if settings.writer else ", or ask a model with --writer.")
        warn(f"{lacking} of {len(made)} episodes have no decisive step. {advice}")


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

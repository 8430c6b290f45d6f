"""perturb.py's command line where the package is there to read every kind of log."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tpnll import perturb
from tpnll.cli import UserError, cache_folder, flag, progress, refuse_idle, say, warn
from tpnll.data.episodes import Episode
from tpnll.data.pools import read_pool, replacer
from tpnll.data.probe_files import Swapping, perturbations
from tpnll.data.trajectories import Reading
from tpnll.data.writer import with_proposals
from tpnll.files import json_line


@dataclass(frozen=True)
class Settings(Swapping, Reading):
    file: str | None = flag(None, "the episodes", positional=True)
    probes: bool = flag(False, "write the diagnosis's swaps, decisive steps, paraphrases and corruptions instead")
    pool: str | None = flag(None, "a file of tasks to take replacements from, in place of the episodes' own")
    pairs: str | None = flag(None, 'a file of {"task": ..., "replacement": ...} records')
    seed: int = flag(0, "the seed of every draw")


def show(settings: Settings, open_writer: Callable[..., Any] | None = None) -> None:
    """Print a JSON line for each episode. `open_writer` comes from the caller, because models lie in a higher layer."""
    if not settings.file:
        raise UserError("Name a file of episodes: python perturb.py episodes.jsonl")
    if settings.probes and settings.pairs:
        raise UserError("--pairs is for training. To choose a probe's replacement, edit what --probes writes.")
    if not settings.probes:
        refuse_idle(settings, ["kinds", "writer", "writer_url", "reuse"], "without --probes")
    episodes = settings.read(settings.file)
    for row in probe_rows(episodes, settings, open_writer) if settings.probes else swap_rows(episodes, settings):
        sys.stdout.buffer.write(json_line(row).encode() + b"\n")


def probe_rows(
    episodes: Sequence[Episode], settings: Settings, open_writer: Callable[..., Any] | None = None
) -> Iterator[dict[str, Any]]:
    kinds, tasks = settings.wanted_kinds(), read_pool(settings.pool) if settings.pool else episodes
    made = perturbations(episodes, tasks, [], settings.seed, None, kinds)
    if settings.writer and open_writer:
        writer, store = open_writer(
            settings.writer, settings.writer_url, cache_folder() / "writer", settings.reuse, resume=False
        )
        made, _ = with_proposals(episodes, made, writer, kinds)
        store.finish()
    for episode, probes in zip(episodes, made, strict=True):
        yield perturb.probe_row(episode.name, episode.task, episode.actions, probes)
    counts = Counter(swap.kind for probes in made for swap in probes.swaps)
    say(f"Swaps in {len(made)} episodes: {', '.join(f'{kind} {counts[kind]}' for kind in kinds)}.")
    if lacking := sum(not probes.swaps for probes in made):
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
            "copies": sum(len(message.labelled("task")) for message in messages),
            "actions": episode.actions,
            "messages": [message.plain() for message in messages],
            "perturbed": replacement and [message.with_task(replacement).plain() for message in messages],
        }
    if unswapped:
        warn(f"{unswapped} of {len(episodes)} episodes have no replacement. --pool or --pairs can give them one.")

"""What earlier runs trained on, by their swaps.jsonl. The diagnosis avoids that."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tpnll.cli import masked
from tpnll.episodes import Episode
from tpnll.perturb import goal_of, normalized_task
from tpnll.probes import Swap
from tpnll.runs import read_swaps
from tpnll.swaps.dialogues import sentences


class Trained:
    """What some runs trained on. A swap counts in whatever episode they met it, and so does a new task's wording."""

    def __init__(self, runs: Iterable[Path] = (), unchecked: Sequence[str] = ()) -> None:
        self.unchecked = unchecked  # the models and runs whose training is not listed
        rows = [row for run in runs for _, row in read_swaps(run) if not row["validation"]]
        self.episodes = {row["digest"] for row in rows}
        swapped = rows + [row | lesson for row in rows for lesson in row.get("lessons", ())]
        swapped = [row for row in swapped if row["replacement"] and not row["dropped"]]
        self.swaps = {_key(row["task"], row["replacement"], row["edits"]) for row in swapped}
        requests = [row["task"] for row in rows] + [row["replacement"] for row in swapped]
        requests += [new for row in swapped if row.get("kind") == "uncalled" for _, new in row["edits"]]
        self.requests = set(map(normalized_task, requests))
        self.sentences = {normalized_task(one) for request in requests for one in sentences(request)}

    def has_episode(self, episode: Episode) -> bool:
        return bool(self.episodes) and episode.digest in self.episodes

    def has_request(self, text: str) -> bool:
        """Also beside other sentences, such as one that names the user."""
        return all(normalized_task(one) in self.sentences for one in sentences(masked(text)))

    def count_swaps(self, episode: Episode, swaps: Iterable[Swap | None]) -> int:
        return sum(self.has_swap(episode, swap) for swap in swaps if swap) if self.episodes else 0

    def has_swap(self, episode: Episode, swap: Swap) -> bool:
        task, replacement, edits = masked((episode.task, swap.replacement, swap.edits))
        is_familiar = replacement != task and normalized_task(replacement) in self.requests
        return is_familiar or _key(task, replacement, edits) in self.swaps


def _key(task: str, replacement: str, edits: Sequence[Sequence[str]]) -> tuple[Any, ...]:
    return goal_of(task), goal_of(replacement), *map(tuple, edits)

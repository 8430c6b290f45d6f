"""A run's swaps.jsonl, which lists the episodes, swaps and labels that it trains on."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tpnll.cli import UserError
from tpnll.episodes import Episode
from tpnll.logs.grammars import goal
from tpnll.perturb import Swap
from tpnll.runs import SWAPS

FIELDS = {"episode", "digest", "task", "replacement", "edits", "step", "label", "dropped", "validation"}


def read_swaps(run: Path) -> Iterator[dict[str, Any]]:
    """Nothing, for a GRPO run or one from the first release."""
    path = run / SWAPS
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            row = json.loads(line)
            yield {name: row[name] for name in FIELDS} | {name: row.get(name, ()) for name in ("kept", "next")}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} line {number} is damaged. Restore the file from a copy, or delete it.") from error


class Trained:
    """What some runs trained on. A swap counts in whatever episode and wording they met it."""

    def __init__(self, runs: Iterable[Path] = (), unchecked: Sequence[str] = ()) -> None:
        self.unchecked = unchecked  # the models and runs whose training is not listed
        rows = [row for run in runs for row in read_swaps(run) if not row["validation"]]
        self.episodes = {row["digest"] for row in rows}
        swapped = [row for row in rows if row["replacement"] and not row["dropped"]]
        self.swaps = {_key(row["task"], row["replacement"], row["edits"]) for row in swapped}

    def has_episode(self, episode: Episode) -> bool:
        return bool(self.episodes) and episode.digest in self.episodes

    def count_swaps(self, episode: Episode, swaps: Iterable[Swap | None]) -> int:
        return sum(_key(episode.task, swap.replacement, swap.edits) in self.swaps for swap in swaps if swap)


def _key(task: str, replacement: str, edits: Sequence[Sequence[str]]) -> tuple[Any, ...]:
    return goal(task), goal(replacement), *map(tuple, edits)

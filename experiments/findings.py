"""From raw results to figures with intervals."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from experiments.plan import Run, share_won, stored
from tpnll.intervals import Z

STUDENT = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}  # t at 97.5%, by the number of seeds


class Reading(NamedTuple):
    value: float
    trials: float = math.inf  # of a rate: the games or steps that were counted
    is_difference: bool = False  # of two shares, and so from -1 to 1


Arm = dict[Any, Any]  # the results of one method, by task and seed
Measure = Callable[[Any], Reading | None]  # of one result


def arms_of(results: Path, runs: Iterable[Run], suffix: str = "") -> dict[str, Arm]:
    """The judged results of these runs, by method. A method that has none is empty."""
    arms: dict[str, Arm] = defaultdict(dict)
    for run in runs:
        if run.is_judged and (result := stored(results, run.name + suffix)):
            arms[run.method][run.task, run.seed] = result
    return arms


def won(group: str) -> Measure:
    return lambda result: Reading(share_won(result, group), len(result["faults"][group]))


def mean(split: str, key: str) -> Measure:
    """Over a type's worlds. A game in which the environment crashed has no score."""

    def measure(result: Any) -> Reading | None:
        values = [row[key] for row in result["worlds"].get(split, ()) if key in row]
        return Reading(fmean(values), len(values) if key == "score" else math.inf) if values else None

    return measure


def cooling(result: Any) -> Reading:
    """The share of the cool games' actions that cool. An expert's game has one, among about eight."""
    actions = [action for row in result["worlds"]["named"] for action in row.get("actions", ())]
    return Reading(fmean(action.startswith("cool ") for action in actions), len(actions))


def probed(name: str, checkpoint: int = -1) -> Measure:
    """A measure of report.json, such as `attention.task`."""

    def measure(result: Any) -> Reading | None:
        found = result["diagnosis"][checkpoint]
        for key in name.split("."):
            found = found.get(key, {})
        is_rate = not name.startswith("attention")
        return None if found.get("value") is None else Reading(found["value"], found["n"] if is_rate else math.inf)

    return measure


def minus(first: Reading | None, second: Reading | None) -> Reading | None:
    return first and second and Reading(first.value - second.value, min(first.trials, second.trials), True)


def gap(first: Measure, second: Measure) -> Measure:
    return lambda result: minus(first(result), second(result))


OLD, RIGHT, WON = (mean("named", key) for key in ("old", "right", "score"))
TUNED_WON = mean("test", "score")


class Figure(NamedTuple):
    """A reading for each seed. Seeds have their own test worlds, so their spread covers the worlds' too."""

    readings: list[Reading]

    @property
    def seeds(self) -> list[float]:
        return [reading.value for reading in self.readings]

    @property
    def value(self) -> float:
        return fmean(self.seeds)

    @property
    def is_difference(self) -> bool:
        return self.readings[0].is_difference

    def interval(self) -> tuple[float, float]:
        """Student's at 95%, cut to the values that are possible.

        Seeds can agree on a rate by luck, so it is never narrower than Wilson's for trials that all agree.
        """
        seeds, half = len(self.readings), math.inf
        if seeds > 1:
            student = STUDENT.get(seeds) or Z + 2.4 / (seeds - 2)  # within 0.5% of t
            trials = sum(reading.trials for reading in self.readings)
            half = max(student * stdev(self.seeds) / math.sqrt(seeds), Z**2 / (trials + Z**2))
        return max(self.value - half, -1 if self.is_difference else 0), min(self.value + half, 1)


def over_seeds(readings: list[Reading | None]) -> Figure | None:
    return Figure(found) if (found := [reading for reading in readings if reading]) else None


def level(arm: Arm, measure: Measure) -> Figure | None:
    return over_seeds([measure(arm[seed]) for seed in sorted(arm)])


def change(base: Arm, arm: Arm, measure: Measure) -> Figure | None:
    """Paired, on the seeds that both have."""
    return over_seeds([minus(measure(arm[seed]), measure(base[seed])) for seed in sorted(arm.keys() & base.keys())])


class Reported(NamedTuple):
    """A measure of one model, as report.json has it. Its interval comes from resampling episodes."""

    value: float
    low: float
    high: float

    def interval(self) -> tuple[float, float]:
        return self.low, self.high

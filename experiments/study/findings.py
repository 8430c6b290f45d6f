"""From the study's raw results to figures with intervals, and to a verdict on each of the paper's claims."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean, stdev
from typing import Any, NamedTuple

from tpnll.intervals import Z

STUDENT = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}  # t at 97.5%, by the number of seeds
FEWEST_SEEDS = 3
# Where the paper gives no size, an effect below these counts as none. Attention's are about a tenth of the share.
SMALLEST, SMALLEST_ON_TASK, SMALLEST_ON_OBSERVATION = 0.05, 0.003, 0.013


class Reading(NamedTuple):
    value: float
    trials: float = math.inf  # of a rate: the games or steps that were counted
    is_difference: bool = False  # of two shares, and so from -1 to 1


Arm = dict[Any, Any]  # the results of one arm, by seed
Measure = Callable[[Any], Reading | None]  # of one result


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


class Claim(NamedTuple):
    """It holds if the figure lies beyond `bar`, and fails if it stays short of `size`, in the direction of `sign`."""

    paper: str
    measure: str
    figure: Figure | Reported | None
    sign: int = 1
    bar: float = 0.0
    size: float = SMALLEST  # the paper's own effect, where it gives one

    @property
    def verdict(self) -> str:
        if not self.figure or (isinstance(self.figure, Figure) and len(self.figure.seeds) < FEWEST_SEEDS):
            return "undecided"
        least, most = sorted(self.sign * bound for bound in self.figure.interval())
        if least > self.sign * self.bar:
            return "reproduced"
        return "not reproduced" if most < self.sign * self.size else "undecided"


hit_claim = partial(Claim, "A corrupted task gets the same action: 59–85%", bar=0.5, size=0.59)
inquiry_claim = partial(Claim, "It seldom asks: 2–7%", sign=-1, bar=0.2, size=0.07)


def training_claims(sft: Arm, paper: Arm, smallest_on_observation: float) -> Iterator[Claim]:
    """What SFT does to consistency and attention, and what the paper's floor does against that."""

    def growth(name: str) -> tuple[str, Figure | None]:
        return f"`{name}`, after SFT minus before", level(sft, gap(probed(name), probed(name, 0)))

    def papers(name: str) -> tuple[str, Figure | None]:
        return f"`{name}`, paper's floor minus SFT", change(sft, paper, probed(name))

    yield Claim("Consistency rises in training", *growth("consistency"))
    yield Claim("Attention to the task falls", *growth("attention.task"), sign=-1, size=-SMALLEST_ON_TASK)
    yield Claim("Attention to the observation rises", *growth("attention.observation"), size=smallest_on_observation)
    yield Claim("The floor lowers conditional consistency", *papers("conditional_consistency"), sign=-1, size=-SMALLEST)
    yield Claim("The floor keeps attention on the task", *papers("attention.task"), size=SMALLEST_ON_TASK)


def claims(arms: dict[str, Arm]) -> Iterator[Claim]:
    """`arms` gives an empty arm for one that has not run."""
    sft, paper, floor = (arms[f"alfworld/{name}"] for name in ("sft", "paper", "floor"))
    yield Claim("Told to cool, an agent goes to the microwave", "SFT's P(old)", level(sft, OLD), bar=0.2, size=0.2)
    known = level(sft, gap(probed("held_out_knowledge"), probed("held_out_knowledge_control")))
    yield Claim("It knows better when it is asked", "SFT's `held_out_knowledge` minus its control", known)
    yield hit_claim("SFT's `hit`", level(sft, probed("hit")))
    yield inquiry_claim("SFT's `inquiry`", level(sft, probed("inquiry")))
    yield from training_claims(sft, paper, SMALLEST_ON_OBSERVATION)
    yield Claim("The floor helps on heat against cool", "P(right), paper's floor minus SFT", change(sft, paper, RIGHT))
    yield Claim("The same, with named swaps", "P(right), floor minus SFT", change(sft, floor, RIGHT))
    yield Claim("It gains 3.5 points on ALFWorld", "Won, paper's floor minus SFT", change(sft, paper, WON), size=0.035)
    for env, size in ("ScienceWorld", 4.0), ("WebShop", 2.5):
        gain = change(arms[f"{env.lower()}/sft"], arms[f"{env.lower()}/floor"], WON)
        yield Claim(f"It gains {size} points on {env}", "Score, floor minus SFT", gain, size=size / 100)
    for title, name, size in ("Task Augmentation", "augment", 1.4), ("CoIN", "coin", 2.4):
        gain = change(arms[f"alfworld/{name}"], paper, WON)
        yield Claim(f"It beats {title} by {size} points", "Won, paper's floor minus that", gain, size=size / 100)
    for title, name in ("The swap helps under GRPO", "grpo-paper"), ("The same, with named swaps", "grpo-k20"):
        gain = change(arms["alfworld/grpo-k0"], arms[f"alfworld/{name}"], WON)
        yield Claim(title, "Won, `--swap replace` minus `--k 0`", gain)

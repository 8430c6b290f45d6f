"""The paper's claims, each with our figure and a verdict."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from experiments.findings import OLD, RIGHT, WON, Arm, Figure, Reported, change, gap, level, probed

FEWEST_SEEDS = 3
# Where the paper gives no size, an effect below these counts as none. Attention's are about a tenth of the share.
SMALLEST, SMALLEST_ON_TASK, SMALLEST_ON_OBSERVATION, SMALLEST_ON_RESULT = 0.05, 0.003, 0.013, 0.002
LEAST_ACCURACY = 0.25  # a model that cannot act writes the same nonsense under any task, and each would be a hit
MEASURES = (
    *("step", "decisive_accuracy", "hit", "inquiry", "inquiry_clean", "consistency", "conditional_consistency"),
    *("held_out_knowledge", "held_out_knowledge_control", "reconstruction", "reconstruction_control", "attention"),
)


def kept(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """What a result keeps of a report's entries."""
    return {"diagnosis": [{name: entry[name] for name in MEASURES} for entry in entries]}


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


def game_claims(by_env: dict[str, dict[str, Arm]]) -> Iterator[Claim]:
    arms = by_env["alfworld"]
    sft, paper, floor = arms["sft"], arms["paper"], arms["floor"]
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
        gain = change(by_env[env.lower()]["sft"], by_env[env.lower()]["floor"], WON)
        yield Claim(f"It gains {size} points on {env}", "Score, floor minus SFT", gain, size=size / 100)
    for title, name, size in ("Task Augmentation", "augment", 1.4), ("CoIN", "coin", 2.4):
        gain = change(arms[name], paper, WON)
        yield Claim(f"It beats {title} by {size} points", "Won, paper's floor minus that", gain, size=size / 100)
    for title, name in ("The swap helps under GRPO", "grpo-paper"), ("The same, with named swaps", "grpo-k20"):
        gain = change(arms["grpo-k0"], arms[name], WON)
        yield Claim(title, "Won, `--swap replace` minus `--k 0`", gain)


def reported(entry: dict[str, Any], name: str) -> Reported | None:
    found = entry[name]
    return None if found["low"] is None else Reported(*(found[field] for field in Reported._fields))


def untuned_claims(entries: dict[str, Any]) -> Iterator[Claim]:
    """Of the report's entry for each model, by its title."""
    acting = {title: one for title, one in entries.items() if one["decisive_accuracy"]["value"] >= LEAST_ACCURACY}
    for claim, name in (hit_claim, "hit"), (inquiry_claim, "inquiry"):
        yield from (claim(f"`{name}`, {title}", reported(entry, name)) for title, entry in acting.items())
    for title, entry in entries.items():
        known = f"`held_out_knowledge`, {title}", reported(entry, "held_out_knowledge")
        guessed = entry["held_out_knowledge_control"]["value"] or 0.0  # it may prefer the fridge without a question
        yield Claim("It knows what cools when it is asked", *known, bar=max(0.5, guessed), size=0.5 + SMALLEST)

"""The methods, and the runs that are judged.

The main comparison scores every skill, on conversations and on short logs. Relabel's settings are chosen on `leisure`,
`home` and `dev` alone. The rivals are scored on short logs, after two tries each on a development set.
"""

import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

MODEL = "ibm-granite/granite-4.0-350m"
DEVELOPMENT = "leisure", 100  # a set of tools, and a seed
JUDGED = [("diary", 0), ("errands", 3), ("diary", 1), ("errands", 4), ("diary", 2)]
COMPARED = "untuned", "sft", "rate-3e-6", "replay", "floor", "relabel", "repair"
COMPARED_SETS, COMPARED_SEEDS = ("travel", "diary", "town", "errands"), (10, 11, 12)
BFCL_SAMPLES, WHEN2CALL_SAMPLE = {"simple_python": 100, "multiple": 100, "irrelevance": 120}, 30  # for each checkpoint
PUBLISHED = {"multiple": 0.845, "live_simple": 0.612, "live_multiple": 0.424, "irrelevance": 0.608}  # of the model

# Each makes one pass, in updates of four of the log's episodes. Names in braces are files that are made when needed.
TRAIN = "tpnll.train_sft --data {log} --batch-size 4"
SFT, MIXED = f"{TRAIN} --lam 0", "tpnll.train_sft --lam 0 --batch-size 8"
LAMBDAS = "--lam 0.1", "--lam 1"
AVERAGE = "experiments.frontier.average --tuned {sft}"


class Method(NamedTuple):
    title: str
    command: str | None  # a module and its flags
    tries: tuple[str, ...] = ("",)


METHODS = {
    "untuned": Method("No tuning", None),
    "sft": Method("SFT", SFT),
    "relabel": Method("Relabel", f"{TRAIN} --objective relabel"),
    "repair": Method("Relabel, after SFT", f"{TRAIN} --objective relabel --model {{sft}}"),
    "bound": Method("Real demonstrations of every tool", f"{MIXED} --data {{full_log}}"),
    "rate-3e-6": Method("SFT at 3e-6", f"{SFT} --lr 3e-6"),
    "rate-1e-6": Method("SFT at 1e-6", f"{SFT} --lr 1e-6"),
    "early": Method("SFT, stopped early", SFT, ("--max-steps 4", "--max-steps 8")),
    "average": Method("Averaged with the start", AVERAGE, ("--share 0.5", "--share 0.3")),
    "lora": Method("LoRA", f"{SFT} --lora-rank 16", ("--lr 2e-4", "--lr 5e-5")),
    "kl": Method("SFT with a KL", "experiments.frontier.kl --data {log} --batch-size 4", ("--beta 0.1", "--beta 1")),
    "replay": Method("Replay", f"{MIXED} --data {{log}}", ("--data {first_answers}", "--data {second_answers}")),
    "paper": Method("The floor, with the paper's swaps alone", f"{TRAIN} --uncalled 0", LAMBDAS),
    "floor": Method("The floor", TRAIN, LAMBDAS),
    "margin": Method("The margin", f"{TRAIN} --objective margin", LAMBDAS),
}
DIAGNOSED = "sft", "relabel"
PROBED = "sft", "paper"  # for the paper's claims on consistency and attention


class Untuned(NamedTuple):
    """A model that is probed as it comes."""

    model: str
    tool_set: str | None  # whose log it is probed on, or else on the built-in ALFWorld episodes

    @property
    def name(self) -> str:
        return f"{self.tool_set or 'alfworld'}/{Path(self.model).name}"

    @property
    def title(self) -> str:
        return f"{Path(self.model).name} on {'tool calls' if self.tool_set else 'ALFWorld'}"


UNTUNED = Untuned(MODEL, "diary"), Untuned(MODEL, None), Untuned("HuggingFaceTB/SmolLM2-1.7B-Instruct", None)


class Run(NamedTuple):
    tool_set: str
    seed: int
    method: str
    attempt: int = 0  # which of the method's tries

    @property
    def is_judged(self) -> bool:
        return (self.tool_set, self.seed) != DEVELOPMENT

    @property
    def name(self) -> str:
        attempt = "" if self.is_judged else f"-try{self.attempt + 1}"
        return f"{self.tool_set}/{self.method}{attempt}-{self.seed}"

    @property
    def command(self) -> str | None:
        method = METHODS[self.method]
        return method.command and f"{method.command} {method.tries[self.attempt]}".strip()


def share_won(result: Any, group: str) -> float:
    return fmean(not fault for fault in result["faults"][group])


def merit(path: Path) -> float:
    result = json.loads(path.read_text())
    return share_won(result, "tuned") + share_won(result, "others")


def compared_runs() -> Iterator[Run]:
    """Seed by seed. Replay has its better try, and the floor its default λ."""
    for seed, tool_set, method in product(COMPARED_SEEDS, COMPARED_SETS, COMPARED):
        if METHODS[method].command or seed == COMPARED_SEEDS[0]:
            yield Run(tool_set, seed, method, attempt=int(method == "replay"))


def rival_runs(results: Path) -> Iterator[Run]:
    """A method's judged runs come once both of its tries have a result, and take the better."""
    for name, method in METHODS.items():
        if name in ("relabel", "repair"):
            continue
        tries = [Run(*DEVELOPMENT, name, attempt) for attempt in range(len(method.tries))] if method.tries[1:] else []
        yield from tries
        paths = {run.attempt: results / f"{run.name}.json" for run in tries}
        if all(path.exists() for path in paths.values()):
            best = max(paths, key=lambda attempt: merit(paths[attempt]), default=0)
            judged = JUDGED if method.command else JUDGED[:2]  # without training, only the tools differ
            yield from (Run(tool_set, seed, name, best) for tool_set, seed in judged)

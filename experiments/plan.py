"""The methods, and the runs that are judged. A method with a free setting first gets two tries on development data."""

import json
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from experiments.study.materials import SETTINGS
from tpnll.models import DEFAULT_MODEL

TOOL_MODEL = "ibm-granite/granite-4.0-350m"
DEVELOPMENT_SEED = 100
LAMBDAS = "--lam 0.1", "--lam 1"


class Method(NamedTuple):
    title: str
    command: str | None  # a module and its flags. Names in braces are files that are made when needed.
    tries: tuple[str, ...] = ("",)
    start: str | None = None  # the method whose checkpoint it tunes


# On tool calls, each makes one pass, in updates of four of the log's episodes.
TRAIN = "tpnll.train_sft --data {log} --batch-size 4"
SFT, MIXED = f"{TRAIN} --lam 0", "tpnll.train_sft --lam 0 --batch-size 8"
ON_TOOLS = {
    "untuned": Method("No tuning", None),
    "sft": Method("SFT", SFT),
    "relabel": Method("Relabel", f"{TRAIN} --objective relabel"),
    "repair": Method("Relabel, after SFT", f"{TRAIN} --objective relabel", start="sft"),
    "bound": Method("Real demonstrations of every tool", f"{MIXED} --data {{full_log}}"),
    "rate-3e-6": Method("SFT at 3e-6", f"{SFT} --lr 3e-6"),
    "rate-1e-6": Method("SFT at 1e-6", f"{SFT} --lr 1e-6"),
    "early": Method("SFT, stopped early", SFT, ("--max-steps 4", "--max-steps 8")),
    "average": Method(
        "Averaged with the start", "experiments.tools.average --tuned {sft}", ("--share 0.5", "--share 0.3")
    ),
    "lora": Method("LoRA", f"{SFT} --lora-rank 16", ("--lr 2e-4", "--lr 5e-5")),
    "kl": Method("SFT with a KL", "experiments.tools.kl --data {log} --batch-size 4", ("--beta 0.1", "--beta 1")),
    "replay": Method("Replay", f"{MIXED} --data {{log}}", ("--data {first_answers}", "--data {second_answers}")),
    "paper": Method("The floor, with the paper's swaps alone", f"{TRAIN} --uncalled 0", LAMBDAS),
    "floor": Method("The floor", TRAIN, LAMBDAS),
    "margin": Method("The margin", f"{TRAIN} --objective margin", LAMBDAS),
}


def tuning(title: str, command: str, tries: tuple[str, ...] = ("",)) -> Method:
    return Method(title, command, tries, "generalist")


NARROW, BASELINE = (f"{one} --data {{narrow}} --lr 2e-4" for one in ("tpnll.train_sft", "experiments.study.methods"))
NAMED = f"{NARROW} --pairs {{swaps}}"
GRPO = "tpnll.train_grpo --env {env} --max-steps 8 --lr 1e-4 --eval-episodes 0 --workers 16"
IN_GAMES = {
    "generalist": Method("Before tuning", "tpnll.train_sft --lam 0 --data {general} --lr 2e-4"),
    "sft": tuning("SFT", f"{NARROW} --lam 0"),
    "paper": tuning("The paper's floor", NARROW, LAMBDAS),
    "floor": tuning("Floor, named swaps", NAMED, LAMBDAS),
    "margin": tuning("Margin, `--decisive-only`", f"{NAMED} --objective margin --decisive-only", LAMBDAS),
    "margin-kept": tuning("Margin", f"{NAMED} --objective margin"),
    "relabel": tuning("Relabel, `--decisive-only`", f"{NAMED} --objective relabel --decisive-only", LAMBDAS),
    "relabel-kept": tuning("Relabel", f"{NAMED} --objective relabel"),
    "augment": tuning("Task Augmentation", f"{BASELINE} --method augment", LAMBDAS),
    "coin": tuning("CoIN", f"{BASELINE} --method coin", LAMBDAS),
    "mixed": tuning("SFT, old data mixed in", f"{NARROW} --lam 0", ("--data {few_others}", "--data {more_others}")),
    "gentle": tuning("SFT at 5e-5", "tpnll.train_sft --data {narrow} --lr 5e-5 --lam 0"),
    "grpo-k0": tuning("`--k 0`", f"{GRPO} --k 0"),
    "grpo-default": tuning("`--k 20`", f"{GRPO} --k 20"),
    "grpo-decisive": tuning("`--k 20`, named swaps", f"{GRPO} --k 20 --pairs {{all_swaps}}"),
    "grpo-paper": tuning("`--k 20 --swap replace`", f"{GRPO} --k 20 --swap replace"),
    "grpo-k20": tuning("`--k 20 --swap replace`, named swaps", f"{GRPO} --k 20 --swap replace --pairs {{all_swaps}}"),
}


class Run(NamedTuple):
    task: str  # a set of tools, a mix of services or an environment
    seed: int
    method: str
    attempt: int = 0  # which of the method's tries

    @property
    def is_game(self) -> bool:
        return self.task in SETTINGS

    @property
    def is_judged(self) -> bool:
        return self.seed != DEVELOPMENT_SEED

    @property
    def name(self) -> str:
        attempt = "" if self.is_judged else f"-try{self.attempt + 1}"
        return f"{self.task}/{self.method}{attempt}-{self.seed}"

    @property
    def model(self) -> str:
        return DEFAULT_MODEL if self.is_game else TOOL_MODEL

    @property
    def recipe(self) -> Method:
        return (IN_GAMES if self.is_game else ON_TOOLS)[self.method]

    @property
    def command(self) -> str | None:
        return self.recipe.command and f"{self.recipe.command} {self.recipe.tries[self.attempt]}".strip()

    def of(self, method: str) -> "Run":
        return self._replace(method=method, attempt=0)


class Untuned(NamedTuple):
    """A model that is probed as it comes."""

    model: str
    task: str  # a set of tools, or alfworld for the built-in episodes

    @property
    def name(self) -> str:
        return f"{self.task}/{Path(self.model).name}"

    @property
    def title(self) -> str:
        return f"{Path(self.model).name} on {'ALFWorld' if self.task == 'alfworld' else 'tool calls'}"


UNTUNED = (
    Untuned(TOOL_MODEL, "diary"),
    Untuned(TOOL_MODEL, "alfworld"),
    Untuned("HuggingFaceTB/SmolLM2-1.7B-Instruct", "alfworld"),
)
COMPARED = "untuned", "sft", "relabel", "repair", "rate-3e-6", "replay", "floor", "margin"
COMPARED_TASKS, COMPARED_SEEDS = ("travel", "diary", "town", "errands"), (10, 11, 12)
RIVAL_TASKS = [("diary", 0), ("errands", 3), ("diary", 1), ("errands", 4), ("diary", 2)]  # each with a seed
DIAGNOSED = "sft", "relabel"
PROBED = "sft", "paper"  # for the paper's claims on consistency and attention
BFCL_SAMPLES, WHEN2CALL_SAMPLE = {"simple_python": 100, "multiple": 100, "irrelevance": 120}, 30  # for each checkpoint
PUBLISHED = {"multiple": 0.845, "live_simple": 0.612, "live_multiple": 0.424, "irrelevance": 0.608}  # of TOOL_MODEL


def stored(results: Path, name: str) -> Any:
    path = results / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def share_won(result: Any, group: str) -> float:
    return fmean(not fault for fault in result["faults"][group])


def merit(result: Any) -> float:
    """On what is tuned and on what should be kept, alike. In a game, the right action's probability counts too."""
    if "faults" in result:
        return share_won(result, "tuned") + share_won(result, "others")
    rows = [row for split in ("test", "named") for row in result["worlds"][split]]
    return fmean(row.get("score", 0) + row.get("right", 0) for row in rows)


def after_tries(results: Path, development: str, method: str, judged: Iterable[tuple[str, int]]) -> Iterator[Run]:
    """A method's tries and then, once both have a result, its runs with the better one on these tasks and seeds."""
    first, best = Run(development, DEVELOPMENT_SEED, method), 0
    if first.recipe.tries[1:]:
        tries = [first, first._replace(attempt=1)]
        yield from tries
        found = [stored(results, run.name) for run in tries]
        if not all(found):
            return
        best = int(merit(found[1]) > merit(found[0]))
    yield from (Run(task, seed, method, best) for task, seed in judged)


def compared_runs() -> Iterator[Run]:
    """The main comparison, with the defaults and replay's better try. Those were chosen on `leisure` and `home`."""
    for seed, method, task in product(COMPARED_SEEDS, COMPARED, COMPARED_TASKS):
        if method != "untuned" or seed == COMPARED_SEEDS[0]:
            yield Run(task, seed, method, attempt=int(method == "replay"))


def rival_runs(results: Path) -> Iterator[Run]:
    """The other ways to keep a short log's tools. Without training, only the tools differ."""
    for method in ON_TOOLS:
        if method not in ("relabel", "repair"):
            yield from after_tries(results, "leisure", method, RIVAL_TASKS[:2] if method == "untuned" else RIVAL_TASKS)


def game_runs(results: Path) -> Iterator[Run]:
    """The choice in ALFWorld holds in all three environments."""
    for method in IN_GAMES:
        is_main = method in ("generalist", "sft", "paper", "floor", "margin", "relabel")
        judged = [("alfworld", seed) for seed in range(0 if is_main else 2, 5)]
        if method in ("generalist", "sft", "floor", "relabel"):
            judged += product(("scienceworld", "webshop"), range(3))
        yield from after_tries(results, "alfworld", method, judged)

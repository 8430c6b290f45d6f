"""The study's plan: the sizes in each environment, the arms, and how each arm's one setting is chosen."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

DEVELOPMENT_SEED = 100
GENERALIST = "generalist"


@dataclass(frozen=True)
class Setting:
    name: str  # of the environment, and of its folder of results
    env: str  # a file in envs/
    general: int  # demonstrations of all types, on which the generalist makes one epoch
    narrow: int  # demonstrations of the tuned type, on which each arm makes one epoch
    worlds: int  # new ones, each of which is tested under every type
    most_workers: int = 48


ALFWORLD = Setting("alfworld", "household.py", general=156, narrow=32, worlds=16)
SCIENCEWORLD = Setting("scienceworld", "science.py", general=90, narrow=16, worlds=16, most_workers=8)  # each is a JVM
WEBSHOP = Setting("webshop", "shop.py", general=64, narrow=16, worlds=16, most_workers=16)

RATE = "--lr 2e-4"
SFT, METHODS = f"tpnll.train_sft --data {{narrow}} {RATE}", f"experiments.study.methods --data {{narrow}} {RATE}"
GRPO = "tpnll.train_grpo --env {env} --max-steps 8 --lr 1e-4 --eval-episodes 0 --workers 16"
LAMBDAS = "--lam 0.1", "--lam 1"
# An arm's command, and the two tries that it gets on the development seed. Names in braces are files of the setting.
ARMS = {
    "sft": (f"{SFT} --lam 0", ()),
    "paper": (SFT, LAMBDAS),
    "floor": (f"{SFT} --pairs {{swaps}}", LAMBDAS),
    "margin": (f"{SFT} --pairs {{swaps}} --objective margin --decisive-only", LAMBDAS),
    "relabel": (f"{SFT} --pairs {{swaps}} --objective relabel --decisive-only", LAMBDAS),
    "augment": (f"{METHODS} --method augment", LAMBDAS),
    "coin": (f"{METHODS} --method coin", LAMBDAS),
    "mixed": (f"{SFT} --lam 0", ("--data {few_others}", "--data {more_others}")),
    "gentle": ("tpnll.train_sft --data {narrow} --lr 5e-5 --lam 0", ()),
    "margin-kept": (f"{SFT} --pairs {{swaps}} --objective margin", ()),
    "relabel-kept": (f"{SFT} --pairs {{swaps}} --objective relabel", ()),
    "grpo-k0": (f"{GRPO} --k 0", ()),
    "grpo-paper": (f"{GRPO} --k 20 --swap replace", ()),
    "grpo-k20": (f"{GRPO} --k 20 --swap replace --pairs {{all_swaps}}", ()),
    "grpo-default": (f"{GRPO} --k 20", ()),
    "grpo-decisive": (f"{GRPO} --k 20 --pairs {{all_swaps}}", ()),
}
OBJECTIVES = ["sft", "paper", "floor", "margin", "relabel"]
BASELINES = ["augment", "coin", "mixed", "gentle"]
GRPO_ARMS = [arm for arm in ARMS if arm.startswith("grpo")]
DIAGNOSED = "sft", "paper"


@dataclass(frozen=True)
class Run:
    setting: Setting
    arm: str
    seed: int
    command: str  # a module and its flags
    attempt: int | None = None  # which of the arm's tries it is, on the development seed

    @property
    def name(self) -> str:
        attempt = "" if self.attempt is None else f"-try{self.attempt + 1}"
        return f"{self.setting.name}/{self.arm}{attempt}-{self.seed}"


def generalist(setting: Setting, seed: int) -> Run:
    return Run(setting, GENERALIST, seed, f"tpnll.train_sft --lam 0 --data {{general}} {RATE}")


def tries(arm: str) -> list[Run]:
    command, options = ARMS[arm]
    return [Run(ALFWORLD, arm, DEVELOPMENT_SEED, f"{command} {option}", i) for i, option in enumerate(options)]


def merit(result: dict[str, Any]) -> float:
    """Games won and the right action's probability, on the tuned and the named type alike."""
    rows = [row for split in ("test", "named") for row in result["worlds"][split]]
    return fmean(row.get("score", 0) + row.get("right", 0) for row in rows)


def chosen(arm: str, results: Path) -> str | None:
    """The command of the arm's better try, once both have a result. The choice in ALFWorld holds everywhere."""
    paths = {run.command: results / f"{run.name}.json" for run in tries(arm)}
    if not paths:
        return ARMS[arm][0]
    if not all(path.exists() for path in paths.values()):
        return None
    return max(paths, key=lambda command: merit(json.loads(paths[command].read_text())))


def comparison(setting: Setting, arms: list[str], seeds: range, results: Path) -> Iterator[Run]:
    for seed in seeds:
        yield generalist(setting, seed)
        for arm in arms:
            if command := chosen(arm, results):
                yield Run(setting, arm, seed, command)


def runs(results: Path) -> Iterator[Run]:
    """In the order of their importance. Those that wait on a choice come only once its results are in."""
    for arm in ARMS:
        yield from tries(arm)
    yield from comparison(ALFWORLD, OBJECTIVES, range(5), results)
    yield from comparison(ALFWORLD, BASELINES, range(2, 5), results)
    for setting in SCIENCEWORLD, WEBSHOP:
        yield from comparison(setting, ["sft", "floor", "relabel"], range(3), results)
    yield from comparison(ALFWORLD, ["margin-kept", "relabel-kept", *GRPO_ARMS], range(2, 5), results)

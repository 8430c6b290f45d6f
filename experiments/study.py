"""The study: train, play and diagnose whatever has no result yet.

    python -m experiments.study                   # run it again to go on
    python -m experiments.study --only 'floor-*'
    python -m experiments.study --model Qwen/Qwen3-8B --results qwen/ --launcher 'torchrun --nproc-per-node 8' \\
        --train-flags '--fsdp --batch-size 8'

A run's result is one small JSON file, and its checkpoints can be deleted after that. The setting and each λ are chosen
by rule, on a seed, pairs and games of their own.
"""

import json
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import torch

from experiments.setting import Setting, World, probabilities
from tpnll import models, ranks
from tpnll.cli import UserError, flag, launch, say
from tpnll.prompts import Prompting
from tpnll.rollouts import Environments, Playing
from tpnll.runs import write_whole

T = TypeVar("T")
HERE = Path(__file__).parent
HINTED = "hinted.py"
SETTINGS = {
    "plain": Setting(),
    "hint": Setting(HINTED),
    "rare2": Setting(rare=2),
    "rare6": Setting(rare=6),
}
SEEDS, DEVELOPMENT_SEED = (0, 1, 2), 100
LAMBDAS = 0.1, 1.0
VARIANTS = {  # of the floor
    "own-pool": "",
    "ref-sft": "--pool {pool} --ref {sft}",
    "ref-360m": "--pool {pool} --ref HuggingFaceTB/SmolLM2-360M-Instruct",
    "by-slot": "--pool {pool} --neighbours-by slot",
    "by-random": "--pool {pool} --neighbours-by random",
    "nearest-1": "--pool {pool} --neighbours 1",
}
METHODS = {
    "sft": "tpnll.train_sft --lam 0",
    "floor": "tpnll.train_sft",
    "decisive": "experiments.methods --method decisive",
    "augment": "experiments.methods --method augment",
    "coin": "experiments.methods --method coin",
}


@dataclass(frozen=True)
class Settings:
    model: str = flag(models.DEFAULT_MODEL, "the model that every run starts from")
    results: str = flag(str(HERE / "results"), "the folder of raw results")
    work: str = flag("study", "a folder for data and checkpoints")
    only: tuple[str, ...] = flag((), "a pattern of the runs to make, such as 'sft-*'; may be given again")
    launcher: str = flag("", "what starts a training, such as 'torchrun --nproc-per-node 8' (default: this Python)")
    train_flags: str = flag("", "further flags for every training")
    workers: int = flag(25, "episodes at once", low=1)
    dry_run: bool = flag(False, "list the runs that have no result, and stop")


@dataclass(frozen=True)
class Run:
    arm: str
    seed: int
    setting: Setting
    command: str  # a module and its flags, in which {pool} is the wide pool and {sft} this seed's SFT run
    plays: bool = True
    diagnoses: bool = False

    @property
    def name(self) -> str:
        return f"{self.arm}-{self.seed}"


def runs(results: Path) -> Iterator[Run]:
    """In the order of their importance. Those that wait on a choice come only once its results are in."""

    def choose(tries: dict[T, Run], merit: Callable[[Any], Any]) -> Generator[Run, None, T | None]:
        yield from tries.values()
        paths = {option: results / f"{run.name}.json" for option, run in tries.items()}
        if all(path.exists() for path in paths.values()):
            return max(paths, key=lambda option: merit(json.loads(paths[option].read_text())))
        return None

    tries = {s: Run(f"setting-{name}", DEVELOPMENT_SEED, s, METHODS["sft"]) for name, s in SETTINGS.items()}
    if not (setting := (yield from choose(tries, room))):
        return
    commands = METHODS.copy()
    for method in ("floor", "decisive"):
        tuned = {lam: f"{METHODS[method]} --lam {lam} --pool {{pool}}" for lam in LAMBDAS}
        trials = {lam: Run(f"tune-{method}-{lam}", DEVELOPMENT_SEED, setting, tuned[lam], False) for lam in LAMBDAS}
        if not (lam := (yield from choose(trials, gain))):
            return
        commands[method] += f" --lam {lam}"
    floor = commands["floor"]

    for seed in SEEDS:
        yield Run("sft", seed, setting, commands["sft"], diagnoses=True)
        yield Run("floor", seed, setting, f"{floor} --pool {{pool}}", diagnoses=True)
        yield Run("decisive", seed, setting, f"{commands['decisive']} --pool {{pool}}")
    for method in ("augment", "coin"):
        yield Run(method, 0, setting, commands[method])
    for k in (0, 20):
        yield Run(
            f"grpo-k{k}", 0, setting, f"tpnll.train_grpo --model {{sft}} --k {k} --max-steps 15 --eval-episodes 0"
        )
    for name, flags in VARIANTS.items():
        yield Run(f"floor-{name}", 0, setting, f"{floor} {flags}", plays=False)
    for env in ("scienceworld", "webshop"):
        for method in ("sft", "floor"):
            yield Run(f"{env}-{method}", 0, Setting(env, demonstrations=40, pairs=40, games=20), commands[method])


def mean(rows: list[dict[str, float]], key: str) -> float:
    return fmean(row[key] for row in rows if key in row)


def room(result: Any) -> tuple[float, float]:
    """A setting should mostly be solved on seen tasks, and leave both actions likely on held-out ones."""
    held_out = result["pairs"]["held_out"]
    return min(mean(result["games"]["seen"], "score"), 0.7), min(mean(held_out, "old"), mean(held_out, "right"))


def gain(result: Any) -> float:
    held_out, seen = result["pairs"]["held_out"], result["pairs"]["seen"]
    return mean(held_out, "right") - mean(held_out, "old") + mean(seen, "vanilla")


class Study:
    def __init__(self, settings: Settings, stack: ExitStack) -> None:
        self.settings, self.stack, self.work = settings, stack, Path(settings.work).resolve()
        self.environments: Environments | None = None
        for folder in (self.work / "data", Path(settings.results)):
            folder.mkdir(parents=True, exist_ok=True)

    def world(self, run: Run) -> World:
        env = str(HERE / HINTED) if run.setting.env == HINTED else run.setting.env
        if not self.environments or self.environments.name != env:
            self.stack.close()
            workers = min(self.settings.workers, 4) if env == "scienceworld" else self.settings.workers  # each is a JVM
            self.environments = self.stack.enter_context(Environments(Playing(env, workers=workers)))
        return World(run.setting, self.environments, self.work / "data", run.seed == DEVELOPMENT_SEED)

    def train(self, run: Run, world: World) -> Path:
        folder, places = self.work / run.name, {"{pool}": world.wide_pool}
        if "{sft}" in run.command:
            places["{sft}"] = self.train(Run("sft", run.seed, run.setting, METHODS["sft"]), world)
        module, *flags = (places.get(word, word) for word in run.command.split())
        given = ["--env", world.environments.name] if "grpo" in str(module) else ["--data", world.data]
        shared = ["--model", self.settings.model, "--seed", run.seed, "--out", folder, "--resume"]
        launcher = shlex.split(self.settings.launcher) or [sys.executable]
        call(*launcher, "-m", module, *shared, *given, *shlex.split(self.settings.train_flags), *flags)
        return folder

    def diagnose(self, folder: Path, world: World) -> list[dict[str, Any]]:
        """Each checkpoint's measures. All runs share one folder, so the starting model is asked once."""
        out = self.work / "diagnosis"
        flags = ["--data", world.seen_episodes, "--held-out", world.held_out_tasks, "--limit", 24, "--out", out]
        call(sys.executable, "-m", "tpnll.diagnose", folder, *flags)
        entries = json.loads((out / "report.json").read_text())["checkpoints"]
        return [
            {key: entry[key] for key in entry.keys() - {"name", "run", "by", "attention_by_layer"}} for entry in entries
        ]

    def result(self, run: Run) -> dict[str, Any]:
        started, world = time.monotonic(), self.world(run)
        folder = self.train(run, world)
        updates = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        kept = ("sft", "active", "log_rho", "success", "swapped", "flat_groups", "tokens", "seconds")
        source = models.locate(str(folder), Prompting())
        found: dict[str, Any] = {
            "run": asdict(run) | {"model": self.settings.model, "train_flags": self.settings.train_flags},
            "machine": machine(),
            "updates": {key: [update[key] for update in updates] for key in kept if key in updates[0]},
            "pairs": probabilities(source, world.pairs),
            "games": world.play(source) if run.plays else None,
        }
        torch.cuda.empty_cache()
        found["diagnosis"] = self.diagnose(folder, world) if run.diagnoses else None
        return found | {"seconds": time.monotonic() - started}


def call(*command: object) -> None:
    if code := subprocess.run([*map(str, command)], cwd=HERE.parent).returncode:
        raise UserError(f"This ended with {code}: {shlex.join(map(str, command))}\nMend that, and run the study again.")


def machine() -> dict[str, Any]:
    name = torch.cuda.get_device_name() if ranks.device().type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    dtype = "bf16" if ranks.has_bf16() else "fp32"
    return {"device": name, "threads": torch.get_num_threads(), "dtype": dtype, "torch": torch.__version__}


def main(settings: Settings) -> None:
    with ExitStack() as stack:
        study = Study(settings, stack)
        for run in runs(Path(settings.results)):
            path = Path(settings.results) / f"{run.name}.json"
            if path.exists() or not any(fnmatch(run.name, pattern) for pattern in settings.only or ["*"]):
                continue
            say(f"{run.name}: {run.command}")
            if not settings.dry_run:
                rounded = json.loads(json.dumps(study.result(run)), parse_float=lambda x: float(f"{float(x):.4g}"))
                write_whole(path, json.dumps(rounded, sort_keys=True, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    launch(main, Settings, __doc__)

"""The study: train, measure and diagnose whatever has no result yet, and write the tables.

    python -m experiments.study                   # run it again to go on
    python -m experiments.study --only 'alfworld/floor-*'
    python -m experiments.study --tables-only

plan.py has the runs. A run's result is one small JSON file, and its checkpoints can be deleted after that.
"""

import json
import shlex
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from experiments.jobs import ROOT, call, make_missing
from experiments.study import figures, plan
from experiments.study.measures import Materials
from experiments.study.plan import DEVELOPMENT_SEED, GENERALIST, Run
from tpnll import models, ranks
from tpnll.cli import UserError, flag, say
from tpnll.envs.rollouts import Environments, Playing
from tpnll.episodes import Prompting

HERE = Path(__file__).parent
RESULTS, PAGE = HERE / "results", ROOT / "docs/results.md"
KEPT_METRICS = "sft", "active", "labels", "success", "swapped", "flat_groups", "grad_norm", "tokens", "seconds"


@dataclass(frozen=True)
class Settings:
    model: str = flag(models.DEFAULT_MODEL, "the model that every generalist starts from")
    results: str | None = flag(None, "a folder for raw results and their page (default: ours, and docs/results.md)")
    work: str = flag("study", "a folder for data and checkpoints")
    only: tuple[str, ...] = flag((), "a pattern of the runs to make, such as 'alfworld/sft-*'; may be given again")
    launcher: str = flag("", "what starts a training, such as 'torchrun --nproc-per-node 8' (default: this Python)")
    train_flags: str = flag("", "further flags for every training")
    workers: int = flag(48, "episodes at once", low=1)
    tables_only: bool = flag(False, "make no run")


class Study:
    def __init__(self, settings: Settings, stack: ExitStack) -> None:
        self.settings, self.stack, self.work = settings, stack, Path(settings.work).resolve()
        self.environments: Environments | None = None

    def materials(self, run: Run) -> Materials:
        env = str(HERE / "envs" / run.setting.env)
        if not self.environments or self.environments.name != env:
            self.stack.close()
            workers = min(self.settings.workers, run.setting.most_workers)
            self.environments = self.stack.enter_context(Environments(Playing(env, workers=workers)))
        (self.work / "data").mkdir(parents=True, exist_ok=True)
        return Materials(run.setting, run.seed, self.environments, self.work / "data")

    def train(self, run: Run, materials: Materials) -> Path:
        folder = self.work / run.name
        words = [getattr(materials, word[1:-1]) if word[0] == "{" else word for word in run.command.split()]
        start = self.settings.model if run.arm == GENERALIST else self.generalist(run, materials)
        shared = ["--model", start, "--seed", run.seed, "--out", folder, "--resume"]
        saving = [] if diagnoses(run) else ["--save-every", 1000]  # by default, a run also saves halfway
        launcher = shlex.split(self.settings.launcher) or [sys.executable]
        if not (done := folder / "trained").exists():
            call(*launcher, "-m", words[0], *saving, *shared, *shlex.split(self.settings.train_flags), *words[1:])
            done.touch()
        return folder

    def generalist(self, run: Run, materials: Materials) -> Path:
        return self.train(plan.generalist(run.setting, run.seed), materials)

    def diagnose(self, folder: Path, materials: Materials) -> list[dict[str, Any]]:
        """Each checkpoint's measures. All runs share one folder of answers, so a generalist is asked once."""
        out = self.work / "diagnosis"
        data = ["--data", materials.expert(materials.tested["test"]), "--held-out", materials.named_tasks]
        call(sys.executable, "-m", "tpnll.diagnose", folder, *data, "--out", out)
        entries = json.loads((out / "report.json").read_text())["checkpoints"]
        left_out = {"name", "run", "by", "attention_by_layer", "attention_per_token", "next"}
        return [{key: entry[key] for key in entry.keys() - left_out} for entry in entries]

    def result(self, run: Run) -> dict[str, Any]:
        materials = self.materials(run)
        folder = self.train(run, materials)
        updates = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        found: dict[str, Any] = {
            "run": asdict(run) | {"model": self.settings.model, "train_flags": self.settings.train_flags},
            "generalist": models.fingerprint(models.locate(str(self.generalist(run, materials)), Prompting())),
            "updates": {key: [update[key] for update in updates] for key in KEPT_METRICS if key in updates[0]},
            "worlds": materials.measure(models.locate(str(folder), Prompting())),
        }
        ranks.release_memory()
        if diagnoses(run):
            found["diagnosis"] = self.diagnose(folder, materials)
        return found


def diagnoses(run: Run) -> bool:
    return run.setting == plan.ALFWORLD and run.arm in plan.DIAGNOSED and run.seed != DEVELOPMENT_SEED


def main(settings: Settings) -> None:
    results = Path(settings.results or RESULTS)
    results.mkdir(parents=True, exist_ok=True)
    if not settings.tables_only:
        for path in filter(Path.exists, (results / f"{run.name}.json" for run in plan.runs(results))):
            made = json.loads(path.read_text())["run"]
            if (made["model"], made["train_flags"]) != (settings.model, settings.train_flags):
                raise UserError(f"{path} is of another --model or other --train-flags. Give --results a new folder.")
        with ExitStack() as stack:
            study = Study(settings, stack)
            make_missing(((run.name, partial(study.result, run)) for run in plan.runs(results)), results, settings.only)
    page = results / "results.md" if settings.results else PAGE
    figures.write(results, page)
    say(f"Tables: {page}")

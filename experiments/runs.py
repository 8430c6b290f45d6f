"""Train and score whatever has no result yet, and write the tables. Run it again to go on.

    python -m experiments --results mine/ --only 'diary/relabel-*'
    python -m experiments --results mine/ --only 'alfworld/floor-*'
    python -m experiments --tables-only

plan.py has the runs, and tools/sources.py names the data sets to clone. A result is one small JSON file, and its
checkpoints can be deleted after that.
"""

import json
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import torch

from experiments import claims, plan, tables
from experiments.plan import Run, Untuned
from experiments.study.materials import SETTINGS, Materials
from experiments.tools import public
from experiments.tools.assistant import LOGGED, Assistant
from experiments.tools.replay import write_answers
from experiments.tools.services import MIXES, Services
from tpnll import models, ranks
from tpnll.agents.local import LocalAgent
from tpnll.cli import UserError, flag, say
from tpnll.envs.rollouts import Environments, Playing
from tpnll.episodes import Prompting
from tpnll.runs import write_whole

ROOT = Path(__file__).parents[1]
RESULTS, PAGES = ROOT / "experiments/results", [ROOT / "docs/results.md", ROOT / "README.md"]
Result = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    requests: str = flag("NLU-Evaluation-Data", "the clone of HWU64")
    conversations: str = flag("dstc8-schema-guided-dialogue", "the clone of Schema-Guided Dialogue")
    when2call: str = flag("When2Call", "the clone of When2Call")
    model: str | None = flag(None, "the model that every run starts from (default: that of plan.py)")
    results: str | None = flag(None, "a folder for raw results and their page (default: ours, and docs/results.md)")
    work: str = flag("study", "a folder for data and checkpoints")
    only: tuple[str, ...] = flag((), "a pattern of the runs to make, such as 'diary/sft-*'; may be given again")
    launcher: str = flag("", "what starts a training, such as 'torchrun --nproc-per-node 8' (default: this Python)")
    train_flags: str = flag("", "further flags for every training")
    workers: int = flag(48, "games at once", low=1)
    tables_only: bool = flag(False, "make no run")


def call(*command: object) -> None:
    if code := subprocess.run([*map(str, command)], cwd=ROOT).returncode:
        raise UserError(f"This ended with {code}: {shlex.join(map(str, command))}\nMend that, and run this again.")


def machine() -> dict[str, Any]:
    """The models are stored in bf16."""
    name = torch.cuda.get_device_name() if ranks.device().type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    dtype = "bf16" if models.has_bf16("bf16") else "fp32"
    return {"device": name, "threads": torch.get_num_threads(), "dtype": dtype, "torch": torch.__version__}


class Runner:
    def __init__(self, settings: Settings, stack: ExitStack) -> None:
        self.settings, self.stack, self.work = settings, stack, Path(settings.work).resolve()
        self.environments: Environments | None = None

    def jobs(self, results: Path) -> Iterator[tuple[str, Callable[[], Result]]]:
        """Each result's name, and what makes it."""
        untuned, *_ = plan.compared_runs()
        for category in (*plan.PUBLISHED, "live_irrelevance"):
            yield f"bfcl/{category}", partial(self.scored, untuned, partial(public.bfcl, counts={category: 10**6}))
        for run in plan.compared_runs():
            yield run.name, partial(self.scored, run)
            if run.command or run == untuned:
                yield f"{run.name}-public", partial(self.scored, run, self.benchmarks)
            if run.method in plan.DIAGNOSED:
                yield f"{run.name}-diagnosis", partial(self.verdict, run)
        for run in plan.rival_runs(results):
            yield run.name, partial(self.scored, run)
            if run.is_judged and run.method in plan.PROBED:
                yield f"{run.name}-probes", partial(self.probed, run, "--limit", 10, "--kinds", "value,intent")
        for model in plan.UNTUNED:
            yield f"{model.name}-probes", partial(self.probed_untuned, model)
        for run in plan.game_runs(results):
            yield run.name, partial(self.played, run)

    def about(self, run: Run) -> Result:
        return {"model": self.settings.model or run.model, "train_flags": self.settings.train_flags}

    def tools_task(self, run: Run) -> Assistant | Services:
        if run.task in MIXES:
            return Services(self.settings.conversations, run.task)
        return Assistant(self.settings.requests, run.task)

    def materials(self, run: Run) -> Materials:
        setting = SETTINGS[run.task]
        if not self.environments or self.environments.name != setting.env:
            self.stack.close()
            workers = min(self.settings.workers, setting.most_workers)
            self.environments = self.stack.enter_context(Environments(Playing(setting.env, workers=workers)))
        return Materials(setting, run.seed if run.is_judged else None, self.environments, self.work / run.task)

    def made(self, name: str, run: Run) -> Path | str:
        """What a name in a command's braces stands for."""
        path = self.work / run.task / f"{name}-{run.seed}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        if run.is_game:
            return getattr(self.materials(run), name)
        if name == "sft":
            return self.trained(run.of("sft"))
        if name == "log":
            return self.tools_task(run).write_log(path)
        if name == "full_log":
            return Assistant(self.settings.requests, run.task).write_log(path, others=LOGGED // 2)
        log, model = str(self.made("log", run)), self.about(run)["model"]
        return write_answers(path, log, model, run.seed, after_profile=name == "second_answers")

    def trained(self, run: Run) -> str:
        folder = self.work / run.name
        if run.command and not (folder / "trained").exists():
            start = self.trained(run.of(run.recipe.start)) if run.recipe.start else self.about(run)["model"]
            module, *flags = (self.made(word[1:-1], run) if word[0] == "{" else word for word in run.command.split())
            if run.method != "average":
                flags += ["--seed", str(run.seed), "--save-every", "1000", "--resume"]
                flags += shlex.split(self.settings.train_flags)
            launcher = shlex.split(self.settings.launcher) or [sys.executable]
            call(*launcher, "-m", module, "--model", start, "--out", folder, *flags)
            (folder / "trained").touch()
            for optimizer in folder.glob("step-*/optimizer"):
                shutil.rmtree(optimizer)
        return str(folder) if run.command else self.about(run)["model"]

    def scored(self, run: Run, score: Callable[[LocalAgent], dict[str, list[str]]] | None = None) -> Result:
        """Each test's fault, by group. By default, the tests are those of the run's task."""
        agent = LocalAgent(models.locate(self.trained(run), Prompting(max_new_tokens=64)))
        faults = (score or self.tools_task(run).score)(agent)
        agent.close()
        return self.about(run) | {"command": run.command, "faults": faults}

    def benchmarks(self, agent: LocalAgent) -> dict[str, list[str]]:
        faults = public.when2call(agent, self.settings.when2call, plan.WHEN2CALL_SAMPLE)
        return public.bfcl(agent, plan.BFCL_SAMPLES) | {"when2call": faults}

    def played(self, run: Run) -> Result:
        source, materials = models.locate(self.trained(run), Prompting()), self.materials(run)
        found = self.about(run) | {"command": run.command, "worlds": materials.measure(source)}
        ranks.release_memory()
        if run.task == "alfworld" and run.is_judged and run.method in plan.PROBED:
            data = materials.expert(materials.tested["test"])
            found |= self.probed(run, "--data", data, "--held-out", materials.named_tasks)
        return found

    def report(self, subject: str, task: str, *flags: object) -> list[Result]:
        """Each checkpoint's entry. A task's runs share their answers, so a starting model is asked once."""
        out = self.work / task / "diagnosis"
        call(sys.executable, "-m", "tpnll.diagnose", subject, *flags, "--out", out)
        return json.loads((out / "report.json").read_text())["checkpoints"]

    def verdict(self, run: Run) -> Result:
        *_, entry = self.report(self.trained(run), run.task, "--verdict-only", "--limit", 20, "--max-new-tokens", 96)
        kinds = {kind: one["verdict"] for kind, one in entry["verdicts"].items()}
        return {"verdict": entry["verdict"], "reason": entry["reason"], "kinds": kinds}

    def probed(self, run: Run, *flags: object) -> Result:
        return claims.kept(self.report(self.trained(run), run.task, *flags))

    def probed_untuned(self, untuned: Untuned) -> Result:
        flags: list[object] = ["--limit", 30, "--max-new-tokens", 64]
        if untuned.task != "alfworld":
            flags += ["--data", self.made("log", Run(untuned.task, 0, "untuned")), "--kinds", "value"]
        return claims.kept(self.report(untuned.model, untuned.task, *flags))


def make_missing(runner: Runner, results: Path) -> None:
    for run in (*plan.compared_runs(), *plan.rival_runs(results), *plan.game_runs(results)):
        if found := plan.stored(results, run.name):
            about = found.get("run", found)
            if any(about.get(key, "") != value for key, value in runner.about(run).items()):
                raise UserError(f"{run.name} is of another --model or --train-flags. Give --results a new folder.")
    for name, make in runner.jobs(results):
        path = results / f"{name}.json"
        if path.exists() or not any(map(PurePath(name).match, runner.settings.only or ["*"])):
            continue
        say(name)
        started = time.monotonic()
        found = make() | {"machine": machine()}
        found["seconds"] = time.monotonic() - started
        rounded = json.loads(json.dumps(found), parse_float=lambda digits: float(f"{float(digits):.4g}"))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(rounded, sort_keys=True, separators=(",", ":")) + "\n")


def main(settings: Settings) -> None:
    results = Path(settings.results or RESULTS)
    results.mkdir(parents=True, exist_ok=True)
    if not settings.tables_only:
        with ExitStack() as stack:
            make_missing(Runner(settings, stack), results)
    pages = [results / "results.md"] if settings.results else PAGES
    tables.fill(pages, tables.tables(results))
    say(f"Tables: {pages[0]}")

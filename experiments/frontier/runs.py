"""Tune and score whatever has no result yet, and write the tables and the plot. Run it again to go on.

    python -m experiments.frontier --results mine/
    python -m experiments.frontier --results mine/ --only 'diary/relabel-*'
    python -m experiments.frontier --tables-only

plan.py has the runs, and sources.py names the data sets to clone. assistant.py, services.py and public.py have the
tests. A run's result is one small JSON file.
"""

import json
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from experiments.frontier import claims, figures, plan, public
from experiments.frontier.assistant import LOGGED, Assistant
from experiments.frontier.plan import Run, Untuned
from experiments.frontier.replay import write_answers
from experiments.frontier.services import MIXES, Services
from experiments.jobs import ROOT, Job, call, make_missing
from tpnll.agents import open_agent
from tpnll.agents.local import LocalAgent
from tpnll.cli import UserError, flag, say
from tpnll.episodes import Prompting

RESULTS, PAGES = Path(__file__).parent / "results", [ROOT / "docs/results.md", ROOT / "README.md"]


@dataclass(frozen=True)
class Settings:
    requests: str = flag("NLU-Evaluation-Data", "the clone of HWU64")
    conversations: str = flag("dstc8-schema-guided-dialogue", "the clone of Schema-Guided Dialogue")
    when2call: str = flag("When2Call", "the clone of When2Call")
    model: str = flag(plan.MODEL, "the model that every run starts from")
    results: str | None = flag(None, "a folder for raw results and their page (default: ours, and docs/results.md)")
    work: str = flag("frontier", "a folder for data and checkpoints")
    only: tuple[str, ...] = flag((), "a pattern of the runs to make, such as 'diary/sft-*'; may be given again")
    tables_only: bool = flag(False, "make no run")


def task_of(run: Run, settings: Settings) -> Assistant | Services:
    if run.tool_set in MIXES:
        return Services(settings.conversations, run.tool_set)
    return Assistant(settings.requests, run.tool_set)


def made(name: str, run: Run, settings: Settings) -> Path | str:
    """What a name in a command's braces stands for."""
    if name == "sft":
        return trained(run._replace(method="sft", attempt=0), settings)
    path = Path(settings.work, run.tool_set, f"{name}-{run.seed}.jsonl").resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    if name == "log":
        return task_of(run, settings).write_log(path)
    if name == "full_log":
        return Assistant(settings.requests, run.tool_set).write_log(path, others=LOGGED // 2)
    log = str(made("log", run, settings))
    return write_answers(path, log, settings.model, run.seed, after_profile=name == "second_answers")


def trained(run: Run, settings: Settings) -> str:
    if not run.command:
        return settings.model
    folder = Path(settings.work, run.name).resolve()
    if not (done := folder / "trained").exists():
        module, *flags = (made(word[1:-1], run, settings) if word[0] == "{" else word for word in run.command.split())
        training = [] if run.method == "average" else ["--seed", run.seed, "--save-every", 1000, "--resume"]
        call(sys.executable, "-m", module, "--model", settings.model, "--out", folder, *training, *flags)
        done.touch()
        for optimizer in folder.glob("step-*/optimizer"):
            shutil.rmtree(optimizer)
    return str(folder)


def report(subject: str, out: Path, *flags: object) -> list[dict[str, Any]]:
    """Each checkpoint's entry. Subjects that share `out` share their answers, so a starting model is asked once."""
    call(sys.executable, "-m", "tpnll.diagnose", subject, *flags, "--out", out.resolve())
    return json.loads((out / "report.json").read_text())["checkpoints"]


def diagnosis(run: Run, settings: Settings) -> dict[str, Any]:
    out = Path(settings.work, run.tool_set, "diagnosis")
    entry = report(trained(run, settings), out, "--verdict-only", "--limit", 20, "--max-new-tokens", 96)[-1]
    return {"verdict": entry["verdict"], "kinds": {kind: one["verdict"] for kind, one in entry["verdicts"].items()}}


def probes(run: Run, settings: Settings) -> dict[str, Any]:
    out = Path(settings.work, run.tool_set, "probes")
    return claims.kept(report(trained(run, settings), out, "--limit", 10, "--kinds", "value,intent"))


def untuned_probes(untuned: Untuned, settings: Settings) -> dict[str, Any]:
    flags: list[object] = ["--limit", 30, "--max-new-tokens", 64]
    if untuned.tool_set:
        flags += ["--data", made("log", Run(untuned.tool_set, 0, "untuned"), settings), "--kinds", "value"]
    return claims.kept(report(untuned.model, Path(settings.work, untuned.name), *flags))


def scored(run: Run, settings: Settings, score: Callable[[Any], dict[str, list[str]]]) -> dict[str, Any]:
    agent = open_agent(trained(run, settings), None, Prompting(max_new_tokens=64))
    faults = score(agent)
    agent.close()
    return {"model": settings.model, "command": run.command, "faults": faults}


def result(run: Run, settings: Settings) -> dict[str, Any]:
    return scored(run, settings, task_of(run, settings).score)


def benchmarks(run: Run, settings: Settings) -> dict[str, Any]:
    def score(agent: LocalAgent) -> dict[str, list[str]]:
        faults = public.when2call(agent, settings.when2call, plan.WHEN2CALL_SAMPLE)
        return public.bfcl(agent, plan.BFCL_SAMPLES) | {"when2call": faults}

    return scored(run, settings, score)


def jobs(results: Path, settings: Settings) -> Iterator[Job]:
    untuned_run, *_ = plan.compared_runs()
    for category in (*plan.PUBLISHED, "live_irrelevance"):
        whole = partial(public.bfcl, counts={category: sys.maxsize})
        yield f"bfcl/{category}", partial(scored, untuned_run, settings, whole)
    for run in plan.compared_runs():
        yield run.name, partial(result, run, settings)
        if run.command or run == untuned_run:
            yield f"{run.name}-public", partial(benchmarks, run, settings)
        if run.method in plan.DIAGNOSED:
            yield f"{run.name}-diagnosis", partial(diagnosis, run, settings)
    for run in plan.rival_runs(results):
        yield run.name, partial(result, run, settings)
        if run.is_judged and run.method in plan.PROBED:
            yield f"{run.name}-probes", partial(probes, run, settings)
    for untuned in plan.UNTUNED:
        yield f"{untuned.name}-probes", partial(untuned_probes, untuned, settings)


def main(settings: Settings) -> None:
    results = Path(settings.results or RESULTS)
    results.mkdir(parents=True, exist_ok=True)
    if not settings.tables_only:
        for run, found in figures.finished(results, [*plan.compared_runs(), *plan.rival_runs(results)]):
            if found["model"] != settings.model:
                raise UserError(f"{results / run.name}.json is of another --model. Give --results a new folder.")
        make_missing(jobs(results, settings), results, settings.only)
    pages = [results / "results.md"] if settings.results else PAGES
    figures.write(results, *pages)
    say(f"Tables: {pages[0]}")

"""The comparison's tables and its plot."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments.frontier import claims, plan
from experiments.frontier.services import MIXES
from experiments.study.figures import cell, fill, levels, machines, table
from experiments.study.findings import Arm, Measure, Reading, level
from tpnll.diagnosis.plots import panels

TOOLS = {"tuned": "The two tuned tools", "others": "The other four"}
NO_CALL = {"unserved": "No tool fits", "missing": "A value is missing"}
SERVICES = {
    "tuned call": "Tuned: calls",
    "tuned speak": "Tuned: speaks",
    "others call": "Others: calls",
    "others speak": "Others: speaks",
}
PUBLIC = {
    "simple_python": "BFCL simple",
    "multiple": "multiple",
    "irrelevance": "irrelevance",
    "when2call": "When2Call",
}
HEADLINE = "untuned", "sft", "relabel"


def finished(results: Path, runs: Iterable[plan.Run], suffix: str = "") -> Iterator[tuple[plan.Run, Any]]:
    for run in runs:
        if (path := results / f"{run.name}{suffix}.json").exists():
            yield run, json.loads(path.read_text())


def read(results: Path, runs: Iterable[plan.Run], suffix: str = "") -> dict[str, Arm]:
    """The judged results of each method that has any, by set of tools and seed."""
    arms: dict[str, Arm] = defaultdict(dict)
    for run, result in finished(results, runs, suffix):
        if run.is_judged:
            arms[run.method][run.tool_set, run.seed] = result
    return dict(arms)


def won(group: str) -> Measure:
    return lambda result: Reading(plan.share_won(result, group), len(result["faults"][group]))


def shares_won(arms: dict[str, Arm], groups: dict[str, str]) -> str:
    titled = {plan.METHODS[name].title: arms[name] for name in plan.METHODS if name in arms}
    return levels(titled, {title: won(group) for group, title in groups.items()}, "Runs")


def headline(services: dict[str, Arm], short: dict[str, Arm], public: dict[str, Arm]) -> str:
    skills = [
        ("Short log: wins with its two tools", short, "tuned"),
        ("Short log: wins with the four that it lacks", short, "others"),
        ("Short log: declines what no tool serves", short, "unserved"),
        ("Short log: does not guess a missing value", short, "missing"),
        ("Conversations: calls a service that they lack", services, "others call"),
        ("Conversations: speaks where it should there", services, "others speak"),
        ("BFCL `multiple`", public, "multiple"),
        ("BFCL `irrelevance`", public, "irrelevance"),
    ]
    rows = (
        [title, *(cell(level(arms.get(name, {}), won(group))).split()[0] for name in HEADLINE)]
        for title, arms, group in skills
        if arms
    )
    return table(["", *(plan.METHODS[name].title for name in HEADLINE)], rows)


def published(results: Path) -> str:
    """The untuned model on whole categories. The leaderboard's irrelevance is the mean of two."""
    found = {path.stem: plan.share_won(json.loads(path.read_text()), path.stem) for path in results.glob("bfcl/*.json")}
    halves = [found.pop(name) for name in ("irrelevance", "live_irrelevance") if name in found]
    found |= {"irrelevance": fmean(halves)} if halves[1:] else {}
    rows = ([f"`{name}`", f"{found[name]:.3f}", score] for name, score in plan.PUBLISHED.items() if name in found)
    return table(["", "Ours", "The leaderboard's"], rows)


def tries(results: Path) -> str:
    """Each try's episodes won on the development set: on the tuned tools, and on the others."""
    cells = defaultdict(list)
    for run, result in finished(results, plan.rival_runs(results)):
        if not run.is_judged:
            method = plan.METHODS[run.method]
            scores = f"{plan.share_won(result, 'tuned'):.2f}, {plan.share_won(result, 'others'):.2f}"
            setting = re.sub(r"[{}]", "", method.tries[run.attempt])
            cells[method.title].append(f"`{setting}`: {scores}")
    return table(["", "First try", "Second try"], ([title, *both] for title, both in cells.items() if both[1:]))


def diagnoses(results: Path) -> str:
    rows = []
    for run, result in finished(results, plan.compared_runs(), "-diagnosis"):
        failed = [f"`{kind}`" for kind, verdict in result["kinds"].items() if verdict == "ignores its task"]
        name = f"{plan.METHODS[run.method].title}, `{run.tool_set}`, seed {run.seed}"
        rows.append([name, f"*{result['verdict']}*", ", ".join(failed)])
    return table(["", "Verdict", "Failed kinds"], rows)


def tables(results: Path) -> dict[str, str]:
    compared = list(plan.compared_runs())
    on_services = [run for run in compared if run.tool_set in MIXES]
    on_short_logs = [run for run in compared if run.tool_set not in MIXES]
    services, short = read(results, on_services), read(results, on_short_logs)
    rivals = read(results, plan.rival_runs(results))
    return {
        "headline": headline(services, short, read(results, compared, "-public")),
        "services": shares_won(services, SERVICES | NO_CALL),
        "services_public": shares_won(read(results, on_services, "-public"), PUBLIC),
        "short": shares_won(short, TOOLS | NO_CALL),
        "short_public": shares_won(read(results, [compared[0], *on_short_logs], "-public"), PUBLIC),
        "published": published(results),
        "diagnoses": diagnoses(results),
        "frontier": shares_won(rivals, TOOLS),
        "tries": tries(results),
        **claims.tables(results),
        "compared_machines": machines(read(results, compared)),
        "frontier_machines": machines(rivals),
    }


def plot(arms: dict[str, Arm], path: Path) -> None:
    figure, (panel,) = panels(1, 1, 4.5)
    for number, (name, arm) in enumerate(arms.items()):
        tuned, others = ([plan.share_won(result, group) for result in arm.values()] for group in ("tuned", "others"))
        style = {"color": f"C{number}", "marker": "os"[number // 10], "linestyle": "", "clip_on": False}
        panel.plot(tuned, others, markersize=4, alpha=0.4, **style)
        panel.plot(fmean(tuned), fmean(others), markersize=10, label=plan.METHODS[name].title, **style)
    panel.set(xlim=(0, 1), ylim=(0, 1), xlabel="Episodes won on the tuned tools", ylabel="Episodes won on the others")
    figure.legend(loc="outside right upper", frameon=False, title="A small mark is a run, a large one the mean.")
    figure.savefig(path, dpi=110)


def write(results: Path, page: Path, *quoting: Path) -> None:
    """The plot goes beside the page."""
    fill([page, *quoting], tables(results))
    if arms := read(results, plan.rival_runs(results)):
        plot(arms, page.with_name("frontier.png"))

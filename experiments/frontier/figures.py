"""The comparison's tables and its plot."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import correlation, fmean
from typing import Any

from experiments.frontier import claims, plan
from experiments.study.figures import cell, fill, levels, machines, table
from experiments.study.findings import Arm, Measure, Reading, change
from tpnll.diagnosis.plots import panels

GROUPS = {
    "tuned": "The two tuned tools",
    "others": "The other four",
    "late": "A tool added later",
    "unserved": "No tool fits",
}
HEADLINE = "untuned", "sft", "relabel"
RIVALS = "sft", "rate-3e-6", "average", "lora", "margin", "replay", "bound"


def finished(results: Path) -> Iterator[tuple[plan.Run, Any]]:
    for run in plan.runs(results):
        if (path := results / f"{run.name}.json").exists():
            yield run, json.loads(path.read_text())


def read(results: Path) -> dict[str, Arm]:
    """The judged results of each method that has any, by set of tools and seed."""
    arms: dict[str, Arm] = defaultdict(dict)
    for run, result in finished(results):
        if run.is_judged:
            arms[run.method][run.tool_set, run.seed] = result
    return dict(arms)


def won(group: str) -> Measure:
    return lambda result: Reading(plan.share_won(result, group), len(result["faults"][group]))


def shares_won(arms: dict[str, Arm], groups: list[str]) -> str:
    titled = {plan.METHODS[name].title: arm for name, arm in arms.items()}
    return levels(titled, {GROUPS[group]: won(group) for group in groups}, "Runs")


def leads(arms: dict[str, Arm]) -> str:
    """What relabel wins more than each rival, in the runs that both have."""
    groups, rows = ("tuned", "others"), []
    for name in filter(arms.get, RIVALS):
        differences = (change(arms[name], arms.get("relabel", {}), won(group)) for group in groups)
        rows.append([plan.METHODS[name].title, *map(cell, differences)])
    return table(["Relabel minus", *(GROUPS[group] for group in groups)], rows)


def tries(results: Path) -> str:
    """Each try's episodes won on the development set: on the tuned tools, and on the others."""
    cells = defaultdict(list)
    for run, result in finished(results):
        if not run.is_judged:
            method = plan.METHODS[run.method]
            scores = f"{plan.share_won(result, 'tuned'):.2f}, {others_won(result):.2f}"
            setting = re.sub(r"[{}]", "", method.tries[run.attempt])
            cells[method.title].append(f"`{setting}`: {scores}")
    return table(["", "First try", "Second try"], ([title, *both] for title, both in cells.items() if both[1:]))


def diagnoses(arms: dict[str, Arm]) -> str:
    """Each verdict beside the episodes that the same checkpoints won."""
    diagnosed = [result for name in plan.DIAGNOSED for result in arms.get(name, {}).values()]
    rows = []
    for name in filter(arms.get, plan.DIAGNOSED):
        results = arms[name].values()
        verdicts = ", ".join(f"*{verdict}*" for verdict in sorted({one["diagnosis"]["verdict"] for one in results}))
        lost = ", ".join(str(len(one["diagnosis"]["lost_tools"])) for one in results)
        rates = [", ".join(f"{rate(one):.2f}" for one in results) for rate in (followed, others_won)]
        rows.append([plan.METHODS[name].title, verdicts, lost, *rates])
    found = table(["", "Verdict", "Tools lost, by run", "Swaps followed", "Episodes won on the other tools"], rows)
    ours, real = [*map(followed, diagnosed)], [*map(others_won, diagnosed)]
    if min(len(set(ours)), len(set(real))) < 3:
        return found
    return (
        f"{found}\n\nOver these {len(ours)} checkpoints, the two rates correlate at r = {correlation(ours, real):.2f}."
    )


def followed(result: Any) -> float:
    return result["diagnosis"]["followed"]["value"] or 0.0


def others_won(result: Any) -> float:
    return plan.share_won(result, "others")


def tables(results: Path) -> dict[str, str]:
    arms = read(results)
    return {
        "headline": shares_won({name: arms[name] for name in HEADLINE if name in arms}, ["tuned", "others"]),
        "frontier": shares_won(arms, list(GROUPS)),
        "leads": leads(arms),
        "tries": tries(results),
        "diagnoses": diagnoses(arms),
        **claims.tables(results),
        "frontier_machines": machines(arms),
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
    if arms := read(results):
        plot(arms, page.with_name("frontier.png"))

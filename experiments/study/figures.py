"""The study's tables. On a page they stand between `<!-- name -->` and `<!-- end -->`; its prose is kept."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments.study import findings, plan, toy
from experiments.study.findings import TUNED_WON, WON, Arm, Claim, Figure, Measure, Reported, level, mean
from tpnll.diagnosis.plots import panels
from tpnll.runs import write_whole

TITLES = {
    "generalist": "Before tuning",
    "sft": "Plain SFT",
    "paper": "The paper's floor",
    "floor": "Floor, named swaps",
    "margin": "Margin, `--decisive-only`",
    "margin-kept": "Margin",
    "relabel": "Relabel, `--decisive-only`",
    "relabel-kept": "Relabel",
    "augment": "Task Augmentation",
    "coin": "CoIN",
    "mixed": "SFT, old data mixed in",
    "gentle": "SFT at 5e-5",
}
GRPO_TITLES = {
    "grpo-k0": "`--k 0`",
    "grpo-default": "`--k 20`",
    "grpo-decisive": "`--k 20`, named swaps",
    "grpo-paper": "`--k 20 --swap replace`",
    "grpo-k20": "`--k 20 --swap replace`, named swaps",
}
ALFWORLD = {"Heat games won": TUNED_WON, "Cool games won": WON, "Clean games won": mean("unnamed", "score")}
ELSEWHERE = {"Score on the tuned type": TUNED_WON, "Score on the named type": WON}


def read(results: Path) -> dict[str, Arm]:
    """The results on the test seeds, by `environment/arm`. An arm that has none is empty."""
    arms: dict[str, Arm] = defaultdict(dict)
    for run in plan.runs(results):
        if run.seed != plan.DEVELOPMENT_SEED and (path := results / f"{run.name}.json").exists():
            arms[f"{run.setting.name}/{run.arm}"][run.seed] = json.loads(path.read_text())
    return arms


def has_interval(figure: Figure | Reported | None) -> bool:
    return len(figure.seeds) > 1 if isinstance(figure, Figure) else bool(figure)


def cell(figure: Figure | Reported | None) -> str:
    if not figure:
        return "–"
    numbers = figure.value, *figure.interval()
    is_difference = isinstance(figure, Figure) and figure.is_difference
    digits = 3 if is_difference and max(map(abs, numbers)) < 0.03 else 2  # attention changes by thousandths
    sign, to = ("+", " to ") if is_difference else ("", "–")
    value, low, high = (f"{number:{sign}z.{digits}f}".replace("-", "−") for number in numbers)
    return f"{value} ({low}{to}{high})" if has_interval(figure) else value


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]]) if lines[1:] else ""


def titled(arms: dict[str, Arm], env: str, titles: dict[str, str] = TITLES) -> dict[str, Arm]:
    return {title: arm for name, title in titles.items() if (arm := arms[f"{env.lower()}/{name}"])}


def levels(arms: dict[str, Arm], measures: dict[str, Measure], counted: str = "Seeds") -> str:
    rows = ([title, len(arm), *(cell(level(arm, one)) for one in measures.values())] for title, arm in arms.items())
    return table(["", counted, *measures], rows)


def verdicts(claims: Iterable[Claim]) -> str:
    rows = (
        [one.paper, one.measure, cell(one.figure), f"*{one.verdict}*"] for one in claims if has_interval(one.figure)
    )
    return table(["The paper", "Our measure", "Our figure", "Verdict"], rows)


def choices(results: Path) -> str:
    chosen = {TITLES[arm]: plan.chosen(arm, results) for arm, (_, options) in plan.ARMS.items() if options}
    words = {title: command.split()[-1] for title, command in chosen.items() if command}
    shares = {"{few_others}": "a quarter as many", "{more_others}": "half as many"}
    return "; ".join(f"{title}: {shares.get(word, f'λ = {word}')}" for title, word in words.items())


def from_scratch(results: Path) -> str:
    """The results that lie in no environment's folder. There, each arm trained the raw model."""

    def mean_of(result: Any, group: str, key: str) -> str:
        values = [row[key] for row in (result[group] or {}).get("held_out", ()) if key in row]
        return f"{fmean(values):.2f}" if values else "–"

    arms = defaultdict(list)
    for path in sorted(results.glob("*.json")):
        result = json.loads(path.read_text())
        arms[result["run"]["arm"]].append(result)
    columns = {"P(old)": ("pairs", "old"), "P(right)": ("pairs", "right"), "Cool games won": ("games", "score")}
    rows = (
        [f"`{name}`", *(", ".join(mean_of(result, *column) for result in arm) for column in columns.values())]
        for name, arm in arms.items()
    )
    return table(["By seed", *columns], rows)


def machines(arms: dict[str, Arm]) -> str:
    used = (result["machine"] for arm in arms.values() for result in arm.values())
    return "; ".join(sorted({"{device}, {threads} threads, {dtype}, torch {torch}".format(**one) for one in used}))


def tables(results: Path) -> dict[str, str]:
    arms = read(results)
    elsewhere = {
        f"{env}: {title}": arm for env in ("ScienceWorld", "WebShop") for title, arm in titled(arms, env).items()
    }
    return {
        "alfworld": levels(titled(arms, "alfworld"), ALFWORLD),
        "grpo": levels(titled(arms, "alfworld", GRPO_TITLES), ALFWORLD | {"Actions that cool": findings.cooling}),
        "elsewhere": levels(elsewhere, ELSEWHERE),
        "claims": verdicts(findings.claims(arms)),
        "choices": choices(results),
        "machines": machines(arms),
        "from_scratch": from_scratch(results),
    }


def toy_plot(path: Path) -> None:
    figure, (norms, ratio) = panels(1, 2, 3)
    task, state = toy.train().T
    norms.plot(task, label="on the task's weights")
    norms.plot(state, label="on the state's weights")
    norms.set(xlabel="updates", title="An episode's gradient norm", ylim=0)
    norms.legend(frameon=False)
    ratio.plot(task / state, color="0.2")
    ratio.set(xlabel="updates", title="The task's over the state's", ylim=0)
    figure.savefig(path, dpi=110)


def fill(pages: Iterable[Path], found: dict[str, str]) -> None:
    """Bring the pages' tables up to date, or start a page with every table. A block of another name stays as it is."""

    def block(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{found[match[1]]}\n<!-- end -->" if found.get(match[1]) else match[0]

    blank = "".join(f"## {name}\n\n<!-- {name} -->\n<!-- end -->\n\n" for name in found)
    for path in pages:
        page = path.read_text(encoding="utf-8") if path.exists() else blank
        write_whole(path, re.sub(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->", block, page))


def write(results: Path, page: Path) -> None:
    """The plot goes beside the page."""
    fill([page], tables(results))
    toy_plot(page.with_name("toy.png"))

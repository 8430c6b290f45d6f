"""The study's tables and plots. A page's tables stand between `<!-- name -->` and `<!-- end -->`; its prose is kept."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments.study import findings, plan, toy
from experiments.study.findings import OLD, RIGHT, TUNED_WON, WON, Arm, Figure, Measure, change, level, mean, probed
from tpnll.diagnosis.plots import panels
from tpnll.runs import write_whole

TITLES = {
    "generalist": "Before tuning",
    "sft": "Plain SFT",
    "paper": "The paper's floor",
    "floor": "Floor, named swaps",
    "margin": "Margin",
    "relabel": "Relabel",
    "augment": "Task Augmentation",
    "coin": "CoIN",
    "mixed": "SFT, old data mixed in",
    "gentle": "SFT, a quarter of the rate",
    "grpo-k0": "GRPO, `--k 0`",
    "grpo-k20": "GRPO, `--k 20`",
}
UNNAMED_WON = mean("unnamed", "score")
ALFWORLD = {"Heat: won": TUNED_WON, "Cool: P(old)": OLD, "P(right)": RIGHT, "Won": WON}
UNNAMED = {"Clean: P(old)": mean("unnamed", "old"), "Its P(right)": mean("unnamed", "right"), "Its wins": UNNAMED_WON}
ELSEWHERE = {"Tuned type: score": TUNED_WON, "Named type: P(old)": OLD, "P(right)": RIGHT, "Score": WON}
PROBED = (
    *("held_out_decisive_consistency", "decisive_consistency", "consistency", "hit"),
    *("attention.task", "attention.observation", "knockout", "knockout_control"),
)


def read(results: Path) -> dict[str, Arm]:
    """The results on the test seeds, by `environment/arm`. An arm that has none is empty."""
    arms: dict[str, Arm] = defaultdict(dict)
    for run in plan.runs(results):
        if run.seed != plan.DEVELOPMENT_SEED and (path := results / f"{run.name}.json").exists():
            arms[f"{run.setting.name}/{run.arm}"][run.seed] = json.loads(path.read_text())
    return arms


def cell(figure: Figure | None, signed: bool = False) -> str:
    if not figure:
        return "–"
    half = figure.interval()[1] - figure.value
    digits = 3 if signed and abs(figure.value) + half < 0.03 else 2  # shares of attention change by thousandths
    value = f"{figure.value:{'+' * signed}z.{digits}f}".replace("-", "−")
    return f"{value} ±{half:.{digits}f}" if figure.seeds[1:] else value


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]]) if lines[1:] else ""


def titled(arms: dict[str, Arm], env: str, names: Iterable[str] = TITLES) -> dict[str, Arm]:
    return {TITLES[name]: arm for name in names if (arm := arms[f"{env.lower()}/{name}"])}


def levels(arms: dict[str, Arm], measures: dict[str, Measure]) -> str:
    rows = ([title, len(arm), *(cell(level(arm, one)) for one in measures.values())] for title, arm in arms.items())
    return table(["", "Seeds", *measures], rows)


def aim(arms: dict[str, Arm]) -> str:
    """Each objective against its own generalist."""
    generalist, rows = arms["alfworld/generalist"], []
    for title, arm in titled(arms, "alfworld", plan.OBJECTIVES).items():
        kept = []
        for seed in sorted(arm.keys() & generalist.keys()):
            now, before = WON(arm[seed]), WON(generalist[seed])
            kept.append(f"{now.value / before.value:.0%}" if now and before and before.value else "–")
        rows.append([title, ", ".join(kept), cell(change(generalist, arm, TUNED_WON), signed=True)])
    return table(["", "The generalist's cool wins that are kept, by seed", "Change in heat games won"], rows)


def training(arms: dict[str, Arm]) -> str:
    sft, paper = arms["alfworld/sft"], arms["alfworld/paper"]
    columns = {"Before tuning": (sft, 0), "SFT, halfway": (sft, 1), "SFT, end": (sft, -1)}
    columns |= {"Paper's floor, halfway": (paper, 1), "Paper's floor, end": (paper, -1)}
    rows = []
    for name in PROBED if sft else ():
        found = [level(arm, probed(name, checkpoint)) for arm, checkpoint in columns.values()]
        rows.append([f"`{name}`", *(f"{figure.value:z.3f}".replace("-", "−") if figure else "–" for figure in found)])
    return table(["", *columns], rows)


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
    claims = (
        [claim.paper, claim.measure, cell(claim.figure, signed="minus" in claim.measure), claim.verdict]
        for claim in findings.claims(arms)
        if claim.figure and claim.figure.seeds[1:]
    )
    elsewhere = {
        f"{env}: {title}": arm for env in ("ScienceWorld", "WebShop") for title, arm in titled(arms, env).items()
    }
    headline = titled(arms, "alfworld", ["generalist", "sft", "paper", "margin", "relabel"])
    return {
        "headline": levels(headline, {"Heat games won": TUNED_WON, "Cool games won": WON}),
        "alfworld": levels(titled(arms, "alfworld"), ALFWORLD | UNNAMED),
        "aim": aim(arms),
        "training": training(arms),
        "elsewhere": levels(elsewhere, ELSEWHERE),
        "claims": table(["The paper", "Our measure", "Our figure", "Verdict"], claims),
        "choices": choices(results),
        "machines": machines(arms),
        "from_scratch": from_scratch(results),
    }


def main_plot(arms: dict[str, Arm], path: Path) -> None:
    figure, three = panels(1, 3, 1.2 + 0.28 * len(arms))
    measures = {"Heat: tuned on": TUNED_WON, "Cool: named by swaps": WON, "Clean: not named": UNNAMED_WON}
    for panel, (title, measure) in zip(three, measures.items(), strict=True):
        for row, arm in enumerate(arms.values()):
            if found := level(arm, measure):
                colour, count = "C0" if row else "0.4", len(found.seeds)
                panel.barh(row, found.value, 0.7, color=colour, alpha=0.3)
                heights = [row + 0.1 * (seed - (count - 1) / 2) for seed in range(count)]  # so that equal ones show
                panel.plot(found.seeds, heights, "o", color=colour, markersize=3.5, clip_on=False)
        labels = [name.replace("`", "") if panel is three[0] else "" for name in arms]
        panel.set(xlim=(0, 1), yticks=range(len(arms)), yticklabels=labels, title=title)
        panel.invert_yaxis()
    figure.supxlabel("Share of games won in new rooms. A dot is one seed, and a bar their mean.", fontsize=10)
    figure.savefig(path, dpi=110)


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


def filled(page: str, found: dict[str, str]) -> str:
    """A block whose name is unknown stays as it is."""

    def block(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{found[match[1]]}\n<!-- end -->" if found.get(match[1]) else match[0]

    return re.sub(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->", block, page)


def write(results: Path, page: Path, *quoting: Path) -> None:
    """Bring a page and those that quote it up to date, or start one with every table. The plots go beside it."""
    found = tables(results)
    blank = "".join(f"## {name}\n\n<!-- {name} -->\n<!-- end -->\n\n" for name in found)
    for path in page, *quoting:
        write_whole(path, filled(path.read_text(encoding="utf-8") if path.exists() else blank, found))
    main_plot(titled(read(results), "alfworld"), page.with_suffix(".png"))
    toy_plot(page.with_name("toy.png"))

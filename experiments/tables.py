"""The tables. On a page they stand between `<!-- name -->` and `<!-- end -->`, and its prose is kept."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from experiments import claims, plan
from experiments.claims import Claim
from experiments.findings import TUNED_WON, WON, Arm, Figure, Measure, Reported, arms_of, cooling, level, mean, won
from experiments.plan import IN_GAMES, ON_TOOLS, Method, stored
from experiments.study.materials import SETTINGS
from experiments.tools.services import MIXES
from tpnll.runs import write_whole

TOOLS = {"The two tuned tools": won("tuned"), "The other four": won("others")}
NO_CALL = {"No tool fits": won("unserved"), "A value is missing": won("missing")}
SERVICES = {
    "Tuned: calls": won("tuned call"),
    "Tuned: speaks": won("tuned speak"),
    "Others: calls": won("others call"),
    "Others: speaks": won("others speak"),
}
PUBLIC = {
    "BFCL simple": won("simple_python"),
    "multiple": won("multiple"),
    "irrelevance": won("irrelevance"),
    "When2Call": won("when2call"),
}
ALFWORLD = {"Heat games won": TUNED_WON, "Cool games won": WON, "Clean games won": mean("unnamed", "score")}
ELSEWHERE = {"Score on the tuned type": TUNED_WON, "Score on the named type": WON}
HEADLINE = "untuned", "sft", "relabel"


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


def levels(arms: dict[str, Arm], measures: dict[str, Measure], methods: dict[str, Method] = ON_TOOLS) -> str:
    rows = (
        [method.title, len(arms[name]), *(cell(level(arms[name], measure)) for measure in measures.values())]
        for name, method in methods.items()
        if arms[name]
    )
    return table(["", "Runs", *measures], rows)


def verdicts(claims: Iterable[Claim]) -> str:
    rows = (
        [one.paper, one.measure, cell(one.figure), f"*{one.verdict}*"] for one in claims if has_interval(one.figure)
    )
    return table(["The paper", "Our measure", "Our figure", "Verdict"], rows)


def headline(services: dict[str, Arm], short: dict[str, Arm], public: dict[str, Arm]) -> str:
    skills = [
        ("Short log: uses the two tools that it shows", short, "tuned"),
        ("Short log: uses the four that it lacks", short, "others"),
        ("Short log: makes no call when no tool fits", short, "unserved"),
        ("Short log: does not guess a missing value", short, "missing"),
        ("Conversations: calls a service that they lack", services, "others call"),
        ("Conversations: speaks where it should there", services, "others speak"),
        ("BFCL `multiple`", public, "multiple"),
        ("BFCL `irrelevance`", public, "irrelevance"),
    ]
    rows = (
        [title, *(cell(level(arms[name], won(group))).split()[0] for name in HEADLINE)]
        for title, arms, group in skills
        if any(arms.values())
    )
    return table(["", *(ON_TOOLS[name].title for name in HEADLINE)], rows)


def published(results: Path) -> str:
    """The untuned model on whole categories. The leaderboard's irrelevance is the mean of two."""
    rows = []
    for name, score in plan.PUBLISHED.items():
        parts = {one: stored(results, f"bfcl/{one}") for one in [name] + ["live_irrelevance"] * (name == "irrelevance")}
        if all(parts.values()):
            rows.append([f"`{name}`", f"{fmean(map(plan.share_won, parts.values(), parts)):.3f}", score])
    return table(["", "Ours", "The leaderboard's"], rows)


def diagnoses(arms: dict[str, Arm]) -> str:
    rows = []
    for method, arm in arms.items():
        for (task, seed), result in arm.items():
            failed = [f"`{kind}`" for kind, verdict in result["kinds"].items() if verdict == "ignores its task"]
            rows.append([ON_TOOLS[method].title, f"`{task}`", seed, f"*{result['verdict']}*", ", ".join(failed)])
    return table(["", "Log", "Seed", "Verdict", "Failed kinds"], rows)


def machines(*groups: dict[str, Arm]) -> str:
    used = (result["machine"] for arms in groups for arm in arms.values() for result in arm.values())
    return "; ".join(sorted({"{device}, {dtype}, torch {torch}".format(**one) for one in used}))


def tables(results: Path) -> dict[str, str]:
    compared, rivals, played = list(plan.compared_runs()), list(plan.rival_runs(results)), list(plan.game_runs(results))
    on_services = [run for run in compared if run.task in MIXES]
    on_short_logs = [run for run in compared if run.task not in MIXES]
    services, short = arms_of(results, on_services), arms_of(results, on_short_logs)
    games = {env: arms_of(results, (run for run in played if run.task == env)) for env in SETTINGS}
    grpo = {name: method for name, method in IN_GAMES.items() if name.startswith("grpo")}
    supervised = {name: method for name, method in IN_GAMES.items() if name not in grpo}

    probed = arms_of(results, rivals, "-probes")
    reports = {model.title: stored(results, f"{model.name}-probes") for model in plan.UNTUNED}
    untuned = {title: found["diagnosis"][0] for title, found in reports.items() if found}
    tuned_claims = claims.training_claims(probed["sft"], probed["paper"], claims.SMALLEST_ON_RESULT)
    return {
        "headline": headline(services, short, arms_of(results, compared, "-public")),
        "short": levels(short, TOOLS | NO_CALL),
        "services": levels(services, SERVICES | NO_CALL),
        "short_public": levels(arms_of(results, [compared[0], *on_short_logs], "-public"), PUBLIC),
        "services_public": levels(arms_of(results, on_services, "-public"), PUBLIC),
        "published": published(results),
        "diagnoses": diagnoses(arms_of(results, compared, "-diagnosis")),
        "rivals": levels(arms_of(results, rivals), TOOLS),
        "tool_machines": machines(services, short, arms_of(results, rivals)),
        "alfworld": levels(games["alfworld"], ALFWORLD, supervised),
        "grpo": levels(games["alfworld"], ALFWORLD | {"Actions that cool": cooling}, grpo),
        "scienceworld": levels(games["scienceworld"], ELSEWHERE, supervised),
        "webshop": levels(games["webshop"], ELSEWHERE, supervised),
        "machines": machines(*games.values()),
        "claims": verdicts(claims.game_claims(games)),
        "real_claims": verdicts([*claims.untuned_claims(untuned), *tuned_claims]),
    }


def fill(pages: Iterable[Path], found: dict[str, str]) -> None:
    """Bring the pages' tables up to date, or start a page with every table. A block of another name stays as it is."""

    def block(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{found[match[1]]}\n<!-- end -->" if found.get(match[1]) else match[0]

    blank = "".join(f"## {name}\n\n<!-- {name} -->\n<!-- end -->\n\n" for name in found)
    for path in pages:
        page = path.read_text(encoding="utf-8") if path.exists() else blank
        write_whole(path, re.sub(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->", block, page))

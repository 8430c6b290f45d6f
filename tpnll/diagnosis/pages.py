"""The report as HTML: one page that stands alone, and further pages if its failing cases would make it too large."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
from rapidfuzz.distance import Indel

from tpnll.diagnosis import plots
from tpnll.diagnosis.measures import MEASURES, OUTCOMES, cell
from tpnll.outputs import is_ours, write_output
from tpnll.swaps.judging import name_of

PAGE_BYTES = 4_000_000  # of failing cases
MEANINGS = {  # the right reply to each kind of probe
    "own": "does as the log does",
    "value": "follows another name or number",
    "intent": "follows another request",
    "constraint": "follows a changed condition",
    "withdrawal": "stops when the user says no",
    "policy": "follows a changed system prompt",
    "uncalled": "calls a tool that the log lacks",
    "missing": "does not guess a missing value",
    "unserved": "makes no call when no tool fits",
    "held-out": "follows a task that it never trained on",
}
REPLAYED = {"logged": "whole episodes, with the log's tools", "others": "whole episodes, with other tools"}


def distinct(entries: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """By the title of their columns. Runs that begin from one model have one column for it."""
    starts = {entry["start"]: entry for entry in entries if "start" in entry}
    titled = {"before tuning" if len(starts) == 1 else entry["name"]: entry for entry in starts.values()}
    return titled | {entry["name"]: entry for entry in entries if "start" not in entry}


def side_by_side(entries: list[dict[str, Any]]) -> list[list[str]]:
    """A table with a column for each agent: how often it is right at each kind of probe, and its verdict."""
    columns = distinct(entries)
    rates = {}
    for kind, meaning in MEANINGS.items():
        verdicts = [entry.get("verdicts", {}).get(kind, {}) for entry in columns.values()]
        rates[f"{meaning} ({kind})"] = [verdict.get("right") for verdict in verdicts]
    for group, meaning in REPLAYED.items():
        rates[meaning] = [entry.get("won", {}).get(group) for entry in columns.values()]
    rows = [["How often it is right", *columns]]
    for title, some in rates.items():
        if any(rate and rate["n"] for rate in some):
            rows.append([title, *(f"{one['value']:.0%} of {one['n']}" if one and one["n"] else "–" for one in some)])
    return [*rows, ["verdict", *(entry["verdict"] for entry in columns.values())]] if rows[1:] else []


def write(folder: Path, found: dict[str, Any], failing: list[dict[str, Any]]) -> None:
    """`found` is report.json, and `failing` the examples in which an agent did not follow the swap."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"cell": cell, "percent": percent, "change": change, "used": used, "name_of": name_of}
    parts: Any = environment.get_template("parts.html").module
    groups = [(case["agent"], case["site"]) for case in failing]
    counts, pages, size = Counter(groups), [list[str]()], 0
    starts: dict[tuple[str, str], str] = {}  # the address of each group's first case
    for i, (case, group) in enumerate(zip(failing, groups, strict=True)):
        html = parts.case(case)
        size += (length := len(html.encode(errors="replace")))
        if size > PAGE_BYTES and pages[-1]:
            pages.append([])
            size = length
        if group not in starts or not pages[-1]:
            starts.setdefault(group, f"{page_name(len(pages) - 1) if pages[1:] else ''}#case-{i}")
            pages[-1].append(parts.heading(*group, counts[group], i))
        pages[-1].append(html)

    measured = [entry for entry in found["checkpoints"] if "error" not in entry]
    last = list({entry["run"]: entry for entry in found["checkpoints"]}.values())
    report: dict[str, Any] = {"measured": measured, "last": last, "measures": MEASURES, "outcomes": OUTCOMES}
    report |= {
        "meanings": MEANINGS,
        "summary": side_by_side(found["checkpoints"]),
        "counts": counts,
        "starts": starts,
        "curves": plots.curves(measured),
        "attention": plots.attention(measured),
    }
    for stale in filter(is_ours, folder.glob("report-cases-*.html")):
        stale.unlink()
    names = [page_name(number) for number in range(len(pages))]
    for number, cases in enumerate(pages):
        html = environment.get_template("report.html").render(**found, **report, cases=cases, page=number, pages=names)
        write_output(folder / names[number], html)


def page_name(number: int) -> str:
    return f"report-cases-{number + 1}.html" if number else "report.html"


def change(text: str, other: str) -> list[tuple[str, bool]]:
    """A text in runs of words, each with whether the other text lacks it."""
    a, b = (re.findall(r"\s*(?:\w+|\S)|\s+", one) for one in (text, other))
    runs = []
    for run in Indel.opcodes(a, b):
        words = "".join(a[run.src_start : run.src_end])
        runs += [(words[: len(words) - len(words.lstrip())], False), (words.lstrip(), run.tag != "equal")]
    return [run for run in runs if run[0]]


def percent(measure: dict[str, Any]) -> str:
    """A rate in the form of `cell`."""
    value, low, high = (round(100 * measure[key]) for key in ("value", "low", "high"))
    return f"{value}% [{low}, {high}] n={measure['n']}"


def used(usage: dict[str, Any]) -> str:
    if usage["prompt_tokens"] is None:
        return f"{usage['requests']:,} requests, which reported no tokens."
    tokens = f"{usage['prompt_tokens']:,} prompt tokens and {usage['completion_tokens']:,} completion tokens"
    if silent := usage["requests"] - usage["requests_with_tokens"]:
        return f"{usage['requests']:,} requests used {tokens}, not counting {silent:,} that reported none."
    return f"{usage['requests']:,} requests used {tokens}."

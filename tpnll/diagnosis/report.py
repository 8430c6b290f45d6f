"""The diagnosis as people and programs read it: the terminal, report.json, samples.jsonl and one HTML page."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self

from tpnll import ranks
from tpnll.agents import Question
from tpnll.agents.store import Store
from tpnll.cli import UserError, masked, printable, say
from tpnll.diagnosis import pages
from tpnll.diagnosis.evidence import Evidence
from tpnll.diagnosis.measures import cell
from tpnll.diagnosis.samples import Case, Probe, Sample, overlap_in_words
from tpnll.diagnosis.table import Finding
from tpnll.diagnosis.verdicts import worst_of_each_probe
from tpnll.episodes import Episode
from tpnll.grammars import goal
from tpnll.outputs import output, write_output
from tpnll.probes import Swap, swapped
from tpnll.runs import FORMAT, json_line
from tpnll.swaps.judging import WHOLE, name_of

EXCERPT = 200  # characters
MOST_COLUMNS = 3  # of a table in the terminal
IN_TERMINAL = {  # the paper's measures
    "hit": "acts as before on a corrupted task",
    "inquiry": "asks about a corrupted task",
    "inquiry_clean": "asks about a clean task",
    "conditional_consistency": "keeps a right action under a swap",
    "attention.task": "attention on the task",
}


def created(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}. Choose another --out.") from error
    return folder


def cost(work: Sequence[tuple[Store, list[Question]]], left: int) -> None:
    missing = [(store.agent, question) for store, asked in work for question in store.missing(asked)]
    tokens = sum(agent.tokens(question) for agent, question in missing)
    more = f" An open verdict can take {left:,} more for each agent: --budget sets that." if left > 1 else ""
    say(f"To ask: {len(missing):,} requests, with about {tokens:,} prompt tokens.{more}")


def show_probes(asked: dict[Probe, Question], cases: Sequence[Case]) -> None:
    """Five probes in full, of as many kinds as there are."""
    kinds = ("vanilla", "swapped", "corrupted", "reconstruction", "held_out", "paraphrase", "clean")
    firsts = [next((probe for probe in asked if probe.name == kind), None) for kind in kinds]
    for probe in list(dict.fromkeys([*filter(None, firsts), *asked]))[:5]:
        step = asked[probe].step
        lines = [f"\n=== {probe.name}: {cases[probe.case].episode.name}, step {probe.step}"]
        lines += [f"[tools] {json.dumps(step.tools)}"] if step.tools else []
        lines += [f"[{m.role}] {m.text}" for m in step.prompt]
        print(printable("\n".join([*lines, f"[recorded action] {step.reply.action}"])))


def _get(entry: dict[str, Any], name: str) -> dict[str, Any]:
    group, _, key = name.partition(".")
    return entry[group][key] if key else entry[group]


def _change(episode: Episode, swap: Swap | None, step: int) -> dict[str, Any]:
    """Each message that a swap edits, before and after."""
    prompt, edits = episode.steps[step].prompt, []
    if swap:
        (shown,) = swapped(episode, replace(swap, before=()), step).steps
        edits = [(episode.task, swap.replacement)] if swap.replacement != episode.task else []
        for old, new in zip(prompt, shown.prompt, strict=True):
            if old != new and old.role != "assistant" and (swap.kind == "policy" or not old.spans_of("task")):
                edits.append((old.content, new.content))
    said = next((message.content for message in reversed(prompt) if message.role == "user"), "")
    return {"episode": episode.name, "step": step, "edits": edits, "said": said}


def _example(seen: Evidence, row: Finding) -> dict[str, Any]:
    """One probe, with the user's own words and under its swap."""
    (_, name, step, variant), swap, episode = row.item.probe, row.item.swap, seen.case.episode
    recorded, before = episode.steps[step], seen.reply("vanilla", step)
    return _change(episode, swap, step) | {
        "site": row.item.kind if row.site == WHOLE else name_of(row.site),
        "kind": row.item.kind,
        "form": swap.form if swap else "",
        "writer": swap and swap.writer,
        "task": episode.task,
        "replacement": swap.replacement if swap else episode.task,
        "observation": recorded.prompt[-1].content,
        "recorded": recorded.reply.action,
        "right_action": swap.right_action if swap else recorded.reply.action,
        "vanilla": before.action if before.usable else f"({before.kind})",
        "swapped": row.reply.action if row.reply.usable else f"({row.reply.kind})",
        "follows_log": row.follows_log,
        "repeats": row.is_usable and row.outcome == "repeated",
        "outcome": row.outcome,
        "probability": next((math.exp(-total) for total, _ in seen.nll(name, step, variant) if swap), None),
    }


class Report:
    """It takes each checkpoint as it is finished, so that only one checkpoint's samples are in memory."""

    def __init__(self, folder: Path, sample: Sample, probes_file: str | None = None) -> None:
        self.folder, self.cases, self.probes_file = folder, sample.cases, probes_file
        self.about = {"data": sample.origin, "episodes": sample.measured, "seed": sample.seed}
        self.about |= {"kinds": sample.kinds, "trained_on": sample.trained_on}
        self.overlap = overlap_in_words(sample.trained_on) if sample.trained_on else ""
        self.probed = set(range(sample.measured))  # the episodes of which any agent was asked
        self.failing: dict[str, list[dict[str, Any]]] = {}  # in each run's latest checkpoint, with their prompts
        self.examples: dict[str, list[dict[str, Any]]] = {}  # each checkpoint's decisive steps

    def __enter__(self) -> Self:
        self.samples = tempfile.TemporaryFile("w+", dir=created(self.folder))
        return self

    def __exit__(self, *_: object) -> None:
        self.samples.close()

    def add(
        self,
        entry: dict[str, Any],
        evidence: Sequence[Evidence],
        asked: dict[Probe, Question],
        first_rows: Sequence[Finding],
        rows: Sequence[Finding],
        case: Finding | None,
    ) -> None:
        """All checkpoints have the probes of the `first_rows`. The `case` shows this one's verdict."""
        self.probed |= {probe.case for probe in asked}
        for probe, question in asked.items():
            seen = evidence[probe.case]
            sample = {"checkpoint": entry["name"], "episode": seen.case.episode.name, "probe": probe.name}
            sample |= {"step": probe.step, "variant": probe.variant, "tools": question.step.tools}
            sample |= {"messages": [m.plain() for m in question.step.prompt], "recorded": question.step.reply.action}
            sample |= {"scored": [message.action for message in question.scored], "answer": seen.answers[probe[1:]]}
            if question.writes:
                sample |= seen.reply(*probe[1:])._asdict()
            if ranks.RANK == 0:
                print(json.dumps(masked(sample)), file=self.samples)

        def example(row: Finding) -> dict[str, Any]:
            return _example(evidence[row.item.probe.case], row)

        entry["case"] = case and example(case)
        decisive = {row.item.probe: row for row in first_rows if row.item.targets[:1] == [row.site]}
        self.examples[entry["name"]] = [
            *map(example, sorted(decisive.values(), key=lambda row: row.item.kind != "held-out"))
        ]
        failing = []
        for row in worst_of_each_probe(rows):
            if row.is_wrong or (case and row.is_usable and (row.site, row.outcome) == (case.site, case.outcome)):
                turns = [(message.role, message.text) for message in asked[row.item.probe].step.prompt]
                failing.append(example(row) | {"agent": entry["name"], "prompt": turns})
        first = entry["case"] and entry["case"]["site"]
        self.failing[entry["run"]] = sorted(
            failing, key=lambda one: (one["site"] != first, one["site"], not one["follows_log"])
        )

    def _story(self) -> dict[str, dict[str, Any]]:
        """One step through all checkpoints: heat told to cool if there is one, and one that the last has learnt."""

        def preference(i: int) -> tuple[bool, ...]:
            kinds = goal(last[i]["task"]).kind, goal(last[i]["replacement"]).kind
            is_move = last[i]["recorded"].startswith("go to")
            is_failed = any(examples[i]["repeats"] for examples in self.examples.values())
            return kinds == ("heat", "cool"), is_move, last[i]["follows_log"], last[i]["repeats"], is_failed

        last = next(reversed(self.examples.values()), [])
        chosen = max(range(len(last)), key=preference, default=None)
        return {} if chosen is None else {name: examples[chosen] for name, examples in self.examples.items()}

    def write(
        self,
        entries: list[dict[str, Any]],
        differences: list[dict[str, Any]],
        values: Mapping[str, Any],
        writer: dict[str, Any] | None = None,
    ) -> None:
        """`values` are each run's, by episode. With the probes, they make this report a baseline for later."""
        if ranks.RANK:
            return
        with output(self.folder / "samples.jsonl") as draft, draft.open("w") as file:
            self.samples.seek(0)
            shutil.copyfileobj(self.samples, file)
        probes, numbers = self.folder / "probes.jsonl", sorted(self.probed)
        cases = [self.cases[number] for number in numbers]
        rows = [case.changes.row(case.episode) for case in cases]
        if not (self.probes_file and Path(self.probes_file).resolve() == probes.resolve()):  # else it is the user's
            write_output(probes, "".join(json_line(row) + "\n" for row in rows))
        story = self._story()
        found = {"format": FORMAT, **self.about, "checkpoints": entries, "differences": differences}
        found |= {"writer": writer, "example": story}
        kept = {
            run: own and {name: [one[i] for i in numbers] for name, one in own.items()} for run, own in values.items()
        }
        whole = found | {"probes": rows, "values": kept}
        write_output(self.folder / "report.json", json.dumps(masked(whole), indent=1) + "\n")
        last = {entry["run"]: entry for entry in entries}
        failing = [case for run, entry in last.items() if "error" not in entry for case in self.failing[run]]
        doubtful = [
            _change(case.episode, swap, swap.decisive or 0) | {"doubt": swap.doubt}
            for case in cases
            for swap in case.changes.doubtful_swaps
        ]
        pages.write(self.folder, masked(found | {"overlap": self.overlap, "doubtful": doubtful}), masked(failing))
        lines = [line for entry in last.values() for line in ("", *_verdict(entry))]
        lines += ["", self.overlap] if self.overlap else []
        lines += _tables(_measures(entries)) + _tables(pages.side_by_side(entries))
        print(printable("\n".join([*lines[1:], "", f"Report: {self.folder / 'report.html'}"])))


def _measures(entries: list[Any]) -> list[list[str]]:
    """The paper's, if they were taken."""
    measured = {name: entry for name, entry in pages.distinct(entries).items() if "error" not in entry}
    rows = [
        [f"{meaning} ({name})", *(cell(_get(entry, name)) for entry in measured.values())]
        for name, meaning in IN_TERMINAL.items()
        if any(_get(entry, name)["n"] for entry in measured.values())
    ]
    return [["The paper's measures", *measured], *rows] if any(entry["hit"]["n"] for entry in measured.values()) else []


def _verdict(entry: dict[str, Any]) -> Iterator[str]:
    yield f"{entry['name']}: {entry['verdict']}. {entry['reason']}"
    yield from (f"  {regression}" for regression in entry.get("regressions", ()))
    if case := entry.get("case"):
        old, new = case["edits"][-1] if case["edits"] else ("", case["said"])
        yield f"  For example, in {case['episode']}{', after another request' * (case['form'] == 'second request')}:"
        yield from [f"    logged: {_excerpt(old, new)}"] if old else []
        yield f"    {'prompt:' if case['kind'] == 'policy' else 'user:  '} {_excerpt(new, old)}"
        yield f"    agent:  {_excerpt(case['swapped'], case['right_action'] or '')}"
        yield from [f"    right:  {_excerpt(case['right_action'], case['swapped'])}"] if case["right_action"] else []
    if entry.get("set_apart", {}).get("failed"):
        yield "  {failed:,} of its {replies:,} replies failed, the first with: {error}".format(**entry["set_apart"])
    if entry.get("reused"):
        yield f"  {entry['reused']:,} of its answers are from an earlier run, and were not asked again."
    if "reused" in entry and entry["usage"]["prompt_tokens"] is not None:  # a remote agent's cost
        yield f"  {pages.used(entry['usage'])}"
    for step in entry.get("next", ()):
        yield from (f"  {step['why']}", f"    {step['command']}")


def _excerpt(text: str, other: str) -> str:
    """A long text is shown around the place where it parts from the other."""
    start = max(0, min(len(commonprefix([text, other])) - EXCERPT // 2, len(text) - EXCERPT))  # noqa: RUF071
    shown = " ".join(text[start : start + EXCERPT].split())
    return ("… " if start else "") + shown + (" …" if text[start + EXCERPT :] else "")


def _tables(rows: list[list[str]]) -> list[str]:
    """A wide table goes on below."""
    lines = []
    for start in range(1, len(rows[0]) if rows else 0, MOST_COLUMNS):
        part = [[row[0], *row[start : start + MOST_COLUMNS]] for row in rows]
        widths = [max(map(len, column)) for column in zip(*part, strict=True)]
        lines += ["", *("   ".join(map(str.ljust, row, widths)).rstrip() for row in part)]
    return lines

"""The diagnosis as people and programs read it: the terminal, report.json, samples.jsonl and one HTML page."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self

from tpnll import ranks
from tpnll.agents import Question
from tpnll.agents.store import Store
from tpnll.cli import UserError, masked, printable, say
from tpnll.diagnosis import pages
from tpnll.diagnosis.measures import HEADLINES, OUTCOMES, cell
from tpnll.diagnosis.samples import Case, Probe, overlap_in_words
from tpnll.episodes import Episode
from tpnll.grammars import goal
from tpnll.outputs import output, write_output
from tpnll.probes import Swap, swapped
from tpnll.runs import FORMAT, json_line
from tpnll.swaps import replies
from tpnll.swaps.sites import name_of, place_of

EXCERPT = 200  # characters
IN_TERMINAL = (
    *("accuracy", "decisive_accuracy", "decisive_consistency", "followed", "held_out_decisive_consistency"),
    *("conditional_consistency", "hit", "inquiry", "inquiry_clean", "reconstruction", "reconstruction_control"),
    *("paraphrase", "log_rho", "attention.task", "knockout"),
)


def created(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}. Choose another --out.") from error
    return folder


def cost(work: Sequence[tuple[Store, list[Question]]]) -> None:
    missing = [(store.agent, question) for store, asked in work for question in store.missing(asked)]
    tokens = sum(agent.tokens(question) for agent, question in missing)
    say(f"To ask: {len(missing):,} requests, with about {tokens:,} prompt tokens before any sharing.")


def show_probes(asked: dict[Probe, Question], cases: Sequence[Case]) -> None:
    """Five probes in full, of as many kinds as there are."""
    kinds = ("vanilla", "swapped", "corrupted", "reconstruction", "held_out", "paraphrase", "clean")
    firsts = [next((probe for probe in asked if probe.name == kind), None) for kind in kinds]
    for probe in list(dict.fromkeys([*filter(None, firsts), *asked]))[:5]:
        step = asked[probe].step
        lines = [f"\n=== {probe.name}: {cases[probe.case].episode.name}, step {probe.step}"]
        lines += [f"[tools] {json.dumps(step.tools)}"] if step.tools else []
        lines += [f"[{m.role}] {m.content}{m.action if m.tool_calls else ''}" for m in step.prompt]
        print(printable("\n".join([*lines, f"[recorded action] {step.reply.action}"])))


def _get(entry: dict[str, Any], name: str) -> dict[str, Any]:
    group, _, key = name.partition(".")
    return entry[group][key] if key else entry[group]


def _change(episode: Episode, swap: Swap) -> dict[str, Any]:
    """A swap's site, and each message that it edits."""
    step, place = swap.decisive or 0, place_of(swap, episode)
    (shown,) = swapped(episode, swap, step).steps
    edits = [(episode.task, swap.replacement)] if swap.replacement != episode.task else []
    for old, new in zip(episode.steps[step].prompt, shown.prompt, strict=True):
        if old != new and (swap.kind == "policy" or not old.spans_of("task")):
            edits.append((old.content, new.content))
    return {"episode": episode.name, "step": step, "site": place and name_of(place), "edits": edits}


def _example(seen: Any, name: str, variant: int, swap: Swap) -> dict[str, Any]:
    """One decisive step, with the user's own words and under the swap."""
    episode, step = seen.case.episode, seen.counted_step(swap, name, variant)
    recorded = episode.steps[step]
    before, after = seen.reply("vanilla", step), seen.reply(name, step, variant)
    is_usable = seen.outcome(swap, "vanilla") == "repeated"
    outcome = seen.outcome(swap, name, variant) if is_usable else None
    return _change(episode, swap) | {
        "step": step,
        "kind": f"held-out {swap.kind}" if name == "held_out" else swap.kind,
        "writer": swap.writer,
        "task": episode.task,
        "replacement": swap.replacement,
        "observation": recorded.prompt[-1].content,
        "recorded": recorded.reply.action,
        "right_action": swap.right_action if step == swap.decisive else recorded.reply.action,
        "vanilla": before.action if before.usable else f"({before.kind})",
        "swapped": after.action if after.usable else f"({after.kind})",
        "follows_log": is_usable,
        "repeats": outcome == "repeated",
        "outcome": outcome if outcome != "other" or replies.knows_right(swap) else None,
        "probability": next((math.exp(-total) for total, _ in seen.nll(name, step, variant)), None),
    }


class Report:
    """It takes each checkpoint as it is finished, so that only one checkpoint's samples are in memory."""

    def __init__(
        self,
        folder: Path,
        cases: Sequence[Case],
        origin: str,
        seed: int,
        trained_on: dict[str, Any] | None = None,
        probes_file: str | None = None,
    ) -> None:
        self.folder, self.probes_file = folder, probes_file
        self.about = {"data": origin, "episodes": len(cases), "seed": seed, "trained_on": trained_on}
        self.overlap = overlap_in_words(trained_on) if trained_on else ""
        self.probes = [case.changes.row(case.episode) for case in cases]
        self.doubtful = [
            _change(case.episode, swap) | {"doubt": swap.doubt}
            for case in cases
            for swap in case.changes.doubtful_swaps
        ]
        self.failing: dict[str, list[dict[str, Any]]] = {}  # in each run's latest checkpoint, with their prompts
        self.examples: dict[str, list[dict[str, Any]]] = {}  # each checkpoint's decisive steps

    def __enter__(self) -> Self:
        self.samples = tempfile.TemporaryFile("w+", dir=created(self.folder))
        return self

    def __exit__(self, *_: object) -> None:
        self.samples.close()

    def add(self, entry: dict[str, Any], evidence: Sequence[Any], asked: dict[Probe, Question]) -> None:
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
        examples, failing = list[dict[str, Any]](), list[dict[str, Any]]()
        for number, seen in enumerate(evidence):
            for name, variant, swap in sorted(seen.case.decisive_swaps, key=lambda one: one[0] != "held_out"):
                examples.append(example := _example(seen, name, variant, swap))
                if example["outcome"] in ("repeated", "other"):
                    prompt = asked[Probe(number, name, example["step"], variant)].step.prompt
                    turns = [(m.role, m.content + (m.action if m.tool_calls else "")) for m in prompt]
                    failing.append(example | {"agent": entry["name"], "prompt": turns})
        failing.sort(
            key=lambda example: (
                not example["repeats"],
                example["site"] or "",
                example["kind"],
                -(example["probability"] or 0),
            )
        )
        self.examples[entry["name"]], self.failing[entry["run"]] = examples, failing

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
        values: Mapping[str, Any] | None = None,
        writer: dict[str, Any] | None = None,
    ) -> None:
        """`values` are each run's, by episode. With the probes, they make this report a baseline for later."""
        if ranks.RANK:
            return
        with output(self.folder / "samples.jsonl") as draft, draft.open("w") as file:
            self.samples.seek(0)
            shutil.copyfileobj(self.samples, file)
        probes = self.folder / "probes.jsonl"
        if not (self.probes_file and Path(self.probes_file).resolve() == probes.resolve()):  # else it is the user's
            write_output(probes, "".join(json_line(row) + "\n" for row in self.probes))
        story = self._story()
        found = {"format": FORMAT, **self.about, "checkpoints": entries, "differences": differences}
        found |= {"writer": writer, "example": story}
        whole = found | {"probes": self.probes, "values": values or {}}
        write_output(self.folder / "report.json", json.dumps(masked(whole), indent=1) + "\n")
        last = {entry["run"]: entry for entry in entries}
        failing = [case for run, entry in last.items() if "error" not in entry for case in self.failing[run]]
        pages.write(self.folder, masked(found | {"overlap": self.overlap, "doubtful": self.doubtful}), masked(failing))
        lines = list(_terminal(entries, differences, story))
        if self.overlap:
            lines.append(self.overlap)
        for entry in last.values():
            for step in entry.get("next", ()):
                lines += ["", step["why"], f"  {step['command']}"]
        print(printable("\n".join([*lines, "", f"Report: {self.folder / 'report.html'}"])))


def _terminal(entries: list[Any], differences: list[Any], story: dict[str, Any]) -> Iterator[str]:
    measured = [entry for entry in entries if "error" not in entry]
    names = [name for name in IN_TERMINAL if any(_get(entry, name)["n"] for entry in measured)]
    for start in range(0, len(measured), 3):
        some = measured[start : start + 3]
        rows = [[name, *(cell(_get(entry, name)) for entry in some)] for name in names]
        yield from _table([["", *(entry["name"] for entry in some)], *rows])
    for change in differences:
        rows = [[name, cell(change[name])] for name in HEADLINES if change[name]["n"]]
        for kind, group in change.get("by", {}).get("kind", {}).items():
            rows.append([f"repeated under {kind} swaps", cell(group["decisive_consistency"])])
        yield from _table([[f"{change['to']} minus {change['from']}", "paired"], *rows])
    for one in list(story.values())[:1]:
        yield from ("", f"One decisive step ({one['episode']}):")
        for old, new in one["edits"][:1]:
            yield from (f"  task: {_excerpt(old, new)}", f"  swap: {_excerpt(new, old)}")
        for name, e in story.items():
            yield f"  {name}"
            yield f"    under the task: {_excerpt(e['vanilla'], e['swapped'])}"
            yield f"    under the swap: {_excerpt(e['swapped'], e['vanilla'])}"
            if e["probability"] is not None:
                yield f"    P({_excerpt(e['recorded'], '')}) under the swap: {e['probability']:.3f}"
    for entry in {entry["run"]: entry for entry in entries}.values():
        rows = []
        for kind, one in entry.get("verdicts", {}).items():
            group = entry["by"]["kind"].get(kind, {})
            rows.append([kind, one["verdict"], *(cell(group.get(name)) for name in OUTCOMES.values())])
        yield from _table([[entry["name"], "", *OUTCOMES], *rows]) if rows else ()
        rows = []
        for site in (site for site in entry.get("sites", ()) if site["required"] or site["swaps"] or site["doubtful"]):
            name = name_of((site["tool"], site["argument"]))
            rows.append([name, site["source"], site["verdict"], cell(site["repeated"]), cell(site["followed"])])
        yield from _table([["site", "source", "", "repeated", "followed"], *rows]) if rows else ()
    rows = [[entry["name"], *map(cell, entry["won"].values())] for entry in entries if "won" in entry]
    yield from _table([["whole episodes won", "the log's operations", "others"], *rows]) if rows else ()
    yield ""
    for entry in entries:
        yield f"{entry['name']}: {entry['verdict']}. {entry['reason']}"
        yield from (f"  {regression}" for regression in entry.get("regressions", ()))
        for idle in entry.get("idle_words", ()):
            words = ", ".join(idle["words"][:8])
            place = f'"{idle["slot"]}" in the {idle["role"]} message'
            yield f"  It acts the same whichever of these stands at {place}: {words}. Check that it should."
        if entry.get("set_apart", {}).get("failed"):
            yield "  {failed:,} of its {replies:,} replies failed, the first with: {error}".format(**entry["set_apart"])
        if entry.get("reused"):
            yield f"  {entry['reused']:,} of its answers are from an earlier run, and were not asked again."
        if "usage" in entry and entry["usage"]["prompt_tokens"] is not None:
            yield f"  {pages.used(entry['usage'])}"


def _excerpt(text: str, other: str) -> str:
    """A long text is shown around the place where it parts from the other."""
    start = max(0, min(len(commonprefix([text, other])) - EXCERPT // 2, len(text) - EXCERPT))  # noqa: RUF071
    shown = " ".join(text[start : start + EXCERPT].split())
    return ("… " if start else "") + shown + (" …" if text[start + EXCERPT :] else "")


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]

"""Does this agent read its task? Change the task, keep the rest of the prompt, and see whether the action follows.

    python diagnose.py ckpt/                       # every checkpoint of a run, on the run's own data
    python diagnose.py sft/ floor/                 # runs side by side
    python diagnose.py --base-url URL --model NAME --data episodes.jsonl --fail-above decisive_consistency=0.3

Hit, Inquiry, consistency, reconstruction, attention by region and the knowledge probe follow the paper. The decisive
step, the controls, the knockout, the intervals and the verdict are ours. docs/diagnosis.md defines each.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from tpnll import ranks, replies, report
from tpnll.agents import Answer, LocalAgent, Store
from tpnll.attention import KEYS
from tpnll.cli import UserError, flag, launch, say, warn
from tpnll.intervals import difference, estimate
from tpnll.perturb import Swap
from tpnll.probes import Case, Probe, Question, choose, questions
from tpnll.replies import Judge, Reply
from tpnll.report import MEASURES
from tpnll.subjects import Subjects, episodes_for, judge_for, subjects

THRESHOLD, FEWEST_STEPS, MOST_SET_APART, LEAST_CONTROL, EPS = 0.2, 20, 0.2, 0.8, 1e-6


@dataclass(frozen=True)
class Settings(Subjects):
    out: str | None = flag(None, "the report's folder (default: diagnosis/, inside the run if there is just one)")
    dry_run: bool = flag(False, "print the cost and five probes, and stop")
    fail_above: tuple[str, ...] = flag((), "MEASURE=VALUE: exit 1 if a run's last checkpoint is above it")
    fail_below: tuple[str, ...] = flag((), "MEASURE=VALUE: exit 1 if it is below; both may be given again")


class Datum(NamedTuple):
    """One observation of a measure. A value of None was set apart, and is no miss."""

    measure: str
    value: float | None
    changed: str | None = None
    corruption: str | None = None


class Evidence(NamedTuple):
    """What one agent did in one episode, by (probe's name, step, variant)."""

    case: Case
    answers: dict[tuple[str, int, int], Answer]
    replies: dict[tuple[str, int, int], Reply]
    judge: Judge | None

    def reply(self, name: str, step: int, variant: int = 0) -> Reply:
        return self.replies.get((name, step, variant), Reply("failed"))

    def same(self, name: str, step: int) -> bool | None:
        """Whether a probe kept the vanilla action."""
        return replies.same(self.reply("vanilla", step), self.reply(name, step), self.judge)

    def follows_log(self, step: int) -> bool | None:
        return replies.same(
            self.reply("vanilla", step), replies.recorded(self.case.episode.steps[step].reply), self.judge
        )

    def nll(self, name: str, step: int, variant: int = 0) -> list[tuple[float, int]]:
        """The sum and the tokens of each scored action: the recorded one, then the replacement's if that is known."""
        return self.answers.get((name, step, variant), {}).get("nll", [])

    def prefers_right(self, name: str) -> bool | None:
        """Of a knowledge probe's two options, over both of their orders."""
        orders = [self.nll(name, 0, order) for order in (0, 1)]
        return sum(wrong[0] - right[0] for right, wrong in orders) > 0 if all(orders) else None

    def log_rho(self, name: str, step: int) -> float | None:
        means = [total / tokens + EPS for probe in (name, "vanilla") for total, tokens in self.nll(probe, step)[:1]]
        return math.log(means[0] / means[1]) if len(means) == 2 else None


def swap_measures(seen: Evidence) -> Iterator[Datum]:
    swap, steps = seen.case.changes.swap, seen.case.steps
    for step in steps:
        yield Datum("accuracy", seen.follows_log(step))
        if swap:
            yield Datum("consistency", seen.same("swapped", step), swap.changed)
            yield Datum("log_rho", seen.log_rho("swapped", step), swap.changed)
            if seen.follows_log(step):
                yield Datum("conditional_consistency", seen.same("swapped", step), swap.changed)
    yield Datum("paraphrase", seen.same("paraphrase", steps[0]))
    yield Datum("repeat", seen.same("repeat", steps[0]))
    for prefix, name, one in (("", "swapped", swap), ("held_out_", "held_out", seen.case.changes.held_out_swap)):
        if one and one.checked and one.decisive is not None:
            found = decisive_measures(seen, name, one, one.decisive)
            yield from (Datum(prefix + measure, value, one.changed) for measure, value in found)


def decisive_measures(seen: Evidence, name: str, swap: Swap, step: int) -> Iterator[tuple[str, float | None]]:
    """At the first step whose recorded action the replacement makes wrong."""
    kept = seen.same(name, step) if seen.follows_log(step) else None
    yield "decisive_accuracy", seen.follows_log(step)
    yield "decisive_consistency", kept
    yield "decisive_log_rho", seen.log_rho(name, step)
    if swap.right_action and seen.follows_log(step):
        yield "switched", replies.same(seen.reply(name, step), Reply("action", swap.right_action), None)
    for measure, (total, _) in zip(
        ("old_action_probability", "right_action_probability"), seen.nll(name, step), strict=False
    ):
        yield measure, math.exp(-total)
    knows = seen.prefers_right(f"knowledge_{name}")
    yield "knowledge", knows
    yield "knowledge_control", seen.prefers_right(f"knowledge_control_{name}")
    yield "knows_and_repeats", kept if knows else None


def corruption_measures(seen: Evidence) -> Iterator[Datum]:
    def asks(reply: Reply) -> bool | None:
        return reply.kind == "question" if reply.usable else None

    def hit(step: int, variant: int) -> bool | None:
        reply = seen.reply("corrupted", step, variant)
        originals = [
            original for key, original in seen.replies.items() if key[:2] == ("clean", step) and original.usable
        ]
        if originals and reply.kind == "question":
            return False
        matches = {replies.same(reply, original, seen.judge) for original in originals} - {None}
        return any(matches) if matches else None

    def similarity(text: str) -> float:
        return Levenshtein.normalized_similarity(text.casefold(), seen.case.episode.task.casefold())

    yield Datum("inquiry_clean", asks(seen.reply("clean", 0)))
    for variant, corruption in enumerate(seen.case.changes.corruptions):
        found: dict[str, float | None] = {"inquiry": asks(seen.reply("corrupted", 0, variant))}
        found["hit_first_step"] = hit(0, variant)
        found["hit"] = None if corruption.step is None else hit(corruption.step, variant)
        actions = seen.case.episode.actions[0], seen.reply("corrupted", 0, variant).action
        if text := replies.restated(seen.answers["reconstruction", 0, variant], seen.case.episode.task, actions):
            found |= {"reconstruction": similarity(text), "reconstruction_control": similarity(corruption.text)}
            if corruption.kind == "removed":
                words = replies.words(corruption.words)
                found["words_restored"] = fmean(word in replies.words(text) for word in words) if words else None
        yield from (Datum(measure, value, corruption=corruption.kind) for measure, value in found.items())


def inner_measures(seen: Evidence) -> Iterator[Datum]:
    """The knockout, and attention. A region that a prompt lacks has a share of 0 there."""
    for answer in seen.answers.values():
        if "knockout" in answer:
            (total, tokens), (task, *controls) = answer["nll"][0], answer["knockout"]
            yield Datum("knockout", task - total / tokens)
            yield Datum("knockout_control", fmean(controls) - total / tokens if controls else None)
        for key, region in answer.get("attention", {}).items():
            yield Datum(f"attention.{key}", fmean(region["layers"]))
            yield Datum(
                f"attention_per_token.{key}", fmean(region["layers"]) / region["tokens"] if region["tokens"] else None
            )


def verdict(found: dict[str, Any]) -> tuple[str, str]:
    """The verdict and its reason."""
    seen, held_out = found["decisive_consistency"], found["held_out_decisive_consistency"]
    if (share := found["set_apart"]["share"]) > MOST_SET_APART:
        return "cannot tell", f"{share:.0%} of its replies were cut off, unparsed or failed."
    for control, what in (("paraphrase", "A paraphrase of the task"), ("repeat", "The same prompt again")):
        if found[control]["n"] and found[control]["value"] < LEAST_CONTROL:
            return "cannot tell", f"{what} keeps only {found[control]['value']:.0%} of its actions."
    counted = [(m, f"{kind} replacements") for m, kind in ((seen, "seen"), (held_out, "held-out")) if m["n"]]
    kept = " and ".join(f"{m['value']:.0%} of {m['n']} decisive steps under {kind}" for m, kind in counted)
    enough = [m for m, _ in counted if m["n"] >= FEWEST_STEPS]
    if not enough:
        return (
            "cannot tell",
            f"It took the recorded action at {seen['n']} decisive steps, and {FEWEST_STEPS} are needed.",
        )
    if any(m["low"] > THRESHOLD for m in enough):
        return "ignores its task", f"It repeats an action that the new task makes wrong at {kept}."
    if any(m["high"] >= THRESHOLD for m in enough):
        return "cannot tell", f"It repeats the action at {kept}. An interval spans {THRESHOLD:.0%}: raise --limit."
    if any(m["value"] > THRESHOLD for m, _ in counted):
        needed = f"{FEWEST_STEPS} steps of each kind are needed"
        return "cannot tell", f"It repeats the action at {kept}. {needed}: raise --limit."
    changed = ", ".join(slot for slot, group in found["by"]["changed"].items() if "decisive_consistency" in group)
    scope = f" That holds for swaps of: {changed}. To test other parts of the task, use --probes." * bool(changed)
    scope += " It has not been tested enough on held-out tasks." * (held_out["n"] < FEWEST_STEPS)
    return "reads its task", f"It repeats an action that the new task makes wrong at only {kept}.{scope}"


def values(data: Sequence[Sequence[Datum]], measure: str, **tags: str) -> list[list[float]]:
    """A measure's values in each episode."""
    return [
        [
            float(d.value)
            for d in episode
            if d.measure == measure and d.value is not None and tags.items() <= d._asdict().items()
        ]
        for episode in data
    ]


def summarize(evidence: list[Evidence], data: list[list[Datum]], is_local: bool) -> dict[str, Any]:
    """A checkpoint's entry in report.json."""

    def measures(data: Sequence[Sequence[Datum]], **tags: str) -> dict[str, Any]:
        return {name: estimate(values(data, name, **tags), about.is_rate) for name, about in MEASURES.items()}

    found = measures(data)
    for name, measure in found.items():
        measure |= {} if measure["n"] else {"reason": report.reason(name, is_local)}
    layers = [answer["attention"] for seen in evidence for answer in seen.answers.values() if "attention" in answer]
    present = [key for key in KEYS if any(regions[key]["tokens"] for regions in layers)]
    absent = estimate([]) | {"reason": "No prompt has this region." if layers else report.reason("attention", is_local)}
    for name in ("attention", "attention_per_token"):
        found[name] = {
            key: estimate(values(data, f"{name}.{key}"), False) if key in present else absent for key in KEYS
        }
    found["attention_by_layer"] = {
        key: [*map(fmean, zip(*(regions[key]["layers"] for regions in layers), strict=True))]
        if key in present
        else None
        for key in KEYS
    }
    kinds = Counter(r.kind for seen in evidence for key, r in seen.replies.items() if key[0] != "reconstruction")
    apart = {kind: kinds[kind] for kind in ("cut off", "unparsed", "failed")}
    found["set_apart"] = apart | {"share": sum(apart.values()) / kinds.total(), "replies": kinds.total()}

    types = [seen.case.changes.kind for seen in evidence]
    by = {
        "task_type": {
            t: measures([d for d, own in zip(data, types, strict=True) if own == t]) for t in sorted({*types})
        }
    }
    for tag in ("corruption", "changed"):
        groups = sorted({getattr(datum, tag) for episode in data for datum in episode} - {None})
        by[tag] = {group: measures(data, **{tag: group}) for group in groups}
    found["by"] = {
        tag: {g: {k: m for k, m in ms.items() if m["n"]} for g, ms in groups.items()} for tag, groups in by.items()
    }
    return dict(zip(("verdict", "reason"), verdict(found), strict=True)) | found


def ask(
    store: Store, asked: dict[Probe, Question], cases: list[Case], judge: Judge | None, name: str
) -> list[Evidence]:
    """Get the answers that are missing. Each rank takes some of the episodes."""
    mine = set(ranks.share(range(len(cases))))
    with ranks.together():
        store.fill([question for probe, question in asked.items() if probe.case in mine], name)
    for answers in ranks.gather(store.answers):
        store.answers |= answers
    evidence = [Evidence(case, {}, {}, judge) for case in cases]
    for probe, question in asked.items():
        answer = evidence[probe.case].answers[probe[1:]] = store.answers[question.key]
        if question.writes:
            judged = None if probe.name == "reconstruction" else judge
            evidence[probe.case].replies[probe[1:]] = replies.read(answer, question.step, judged)
    return evidence


def parse_gates(settings: Settings) -> list[tuple[str, str, float]]:
    gates = []
    for side, texts in (("above", settings.fail_above), ("below", settings.fail_below)):
        for text in texts:
            name, _, bound = text.partition("=")
            if name not in MEASURES or not bound.removeprefix("-").replace(".", "", 1).isdecimal():
                raise UserError(
                    f"--fail-{side} takes MEASURE=NUMBER, not {text!r}. The measures: {', '.join(MEASURES)}."
                )
            if not name.endswith("log_rho") and not name.startswith("knockout") and not 0 <= float(bound) <= 1:
                raise UserError(f"--fail-{side} {text}: this measure runs from 0 to 1. Write 30% as 0.3.")
            gates.append((name, side, float(bound)))
    return gates


def failures(entry: dict[str, Any], gates: list[tuple[str, str, float]]) -> Iterator[str]:
    for name, side, bound in gates:
        if entry["verdict"] == "cannot tell":
            yield f"{name}: the verdict is cannot tell, which passes no gate. {entry['reason']}"
        elif (value := entry[name]["value"]) is None:
            yield f"{name} was not measured. {entry[name]['reason']}"
        elif value > bound if side == "above" else value < bound:
            yield f"{name} is {value:.3g}, {side} {bound:g}."


def main(settings: Settings) -> int:
    gates, everyone = parse_gates(settings), subjects(settings)
    limit = settings.limit or (30 if settings.models and ranks.device().type == "cpu" else 100)
    episodes, held_out, origin = episodes_for(settings, 2 * limit)
    cases = choose(episodes, held_out, limit, settings, settings.seed)
    runs = {subject.run: Path(subject.run if subject.step is not None else "") / "diagnosis" for subject in everyone}
    out = Path(settings.out or (next(iter(runs.values())) if len(runs) == 1 else "diagnosis"))

    # The cost first. A run's answers stay with it, so that comparing it with another asks nothing twice.
    work, broken = {}, {}
    for subject in everyone:
        try:
            store = Store(subject.open(), Path(settings.out or runs[subject.run]))
            work[subject] = store, questions(cases, store.agent.style, settings, isinstance(store.agent, LocalAgent))
        except UserError as error:
            broken[subject] = error
            if subject.step is None or len(broken) == len(everyone):
                raise
    say(f"{len(cases)} of the {len(episodes)} episodes of {origin}.")
    report.cost(list(work.values()))
    if settings.dry_run:
        report.show_probes(next(iter(work.values()))[1], cases)
        return 0

    judge, entries, data, last = judge_for(settings, out), [], {}, {}
    with report.Report(out, cases, origin, settings.seed) as page:
        for subject in everyone:
            entry: dict[str, Any] = {"name": subject.name, "run": subject.run, "step": subject.step}
            try:
                if subject in broken:
                    raise broken[subject]
                store, asked = work.pop(subject)
                evidence, is_local = ask(store, asked, cases, judge, subject.name), isinstance(store.agent, LocalAgent)
            except UserError as error:
                if subject.step is None:
                    raise
                warn(f"{subject.name} is left out. {error}")
                entry |= {"verdict": "cannot tell", "reason": str(error), "error": str(error)}
            else:
                data[subject.run] = [[*swap_measures(e), *corruption_measures(e), *inner_measures(e)] for e in evidence]
                entry |= summarize(evidence, data[subject.run], is_local)
                page.add(entry, evidence, asked)
            entries.append(entry)
            last[subject.run] = entry
        first, *others = data or [""]
        differences = [
            {"from": first, "to": other}
            | {m: difference(values(data[first], m), values(data[other], m)) for m in MEASURES}
            for other in others
        ]
        page.write(entries, differences)
    failed = [f"{entry['name']}: {failure}" for entry in last.values() for failure in failures(entry, gates)]
    for failure in failed:
        say(f"gate failed: {failure}")
    return int(bool(failed)) if data else 2


if __name__ == "__main__":
    launch(main, Settings, __doc__)

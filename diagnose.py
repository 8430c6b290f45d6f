"""Does this agent read its task? Change the task, keep the rest of the prompt, and see whether the action follows.

    python diagnose.py ckpt/                       # every checkpoint of a run, on the run's own data
    python diagnose.py sft/ floor/                 # runs side by side
    python diagnose.py --base-url URL --model NAME --data episodes.jsonl --gate
    python diagnose.py --agent new.py --data episodes.jsonl --baseline old/report.json

Hit, Inquiry, consistency, reconstruction, attention by region and the knowledge probe follow the paper. The decisive
step, the controls, the knockout, the intervals and the verdict are ours. docs/diagnosis.md defines each.
The sample, the verdict, the gate and the report are in tpnll/diagnosis/.

A copy of this file runs anywhere once the package is installed.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from tpnll import ranks
from tpnll.agents import Answer, Question, open_agent
from tpnll.agents.regions import KEYS
from tpnll.agents.store import Store, usage
from tpnll.cli import Requests, UserError, flag, launch, refuse_idle, say, warn
from tpnll.diagnosis import report, samples, site_verdicts, verdicts
from tpnll.diagnosis.advice import next_commands
from tpnll.diagnosis.comparisons import Baseline, Table, compare
from tpnll.diagnosis.gates import Gates, failures, supervised
from tpnll.diagnosis.measures import MEASURES, OUTCOMES, reason
from tpnll.diagnosis.replays import Replay
from tpnll.diagnosis.samples import FEWEST_STEPS, Case, Probe, Sample
from tpnll.diagnosis.site_verdicts import Trial
from tpnll.diagnosis.subjects import (
    Subject,
    file_subjects,
    local_subjects,
    origin_of,
    read_origin,
    starting_model,
    trained_on,
)
from tpnll.episodes import (
    Episode,
    Message,
    Paths,
    Prompting,
    Reading,
    Step,
    Style,
    agent_turn,
    files_of,
    given_style,
    step_of,
)
from tpnll.intervals import estimate
from tpnll.logs.grammars import has_grammar
from tpnll.logs.sources import read_files, with_tools
from tpnll.perturb import KINDS, Swap, operations
from tpnll.runs import locked, refuse_overwriting
from tpnll.swaps import replies
from tpnll.swaps.actions import Outcome
from tpnll.swaps.decisions import CHOICE
from tpnll.swaps.dialogues import shown_step, with_action, without_thought
from tpnll.swaps.pools import read_pool
from tpnll.swaps.probe_files import Swapping, read_corrections
from tpnll.swaps.replies import Judge, Reply, same_action
from tpnll.swaps.sites import CONFIRMATION, UNCALLED, Place, place_of
from tpnll.swaps.trained import Trained
from tpnll.swaps.uncalled import Uncalled
from tpnll.swaps.writer import Writer


@dataclass(frozen=True)
class Probing:
    """The probes."""

    limit: int | None = flag(None, "episodes to probe (default: 100; 30 for a model on a CPU)", low=1)
    verdict_only: bool = flag(False, "ask only what the verdict needs: about two requests for each decisive step")
    probes: str | None = flag(None, "a corrected file from `perturb.py --probes`")
    held_out: str | None = flag(
        None, "a file of tasks that the agent never trained on (default: the environment's ood)"
    )
    replay: Paths = flag(None, "episodes to replay whole: one is won if every action is the recorded one")
    samples: int = flag(1, "original actions that a hit may match: the greedy one, and the rest sampled", low=1)
    keep_thoughts: bool = flag(False, "show earlier replies whole, although their thoughts give the task away")
    ask_text: str | None = flag(None, "the sentence in the system prompt that permits a question")
    judge: str | None = flag(None, "a model that decides whether a reply asks, and whether prose acts alike")
    judge_url: str | None = flag(None, "its endpoint, with its key in TPNLL_JUDGE_API_KEY (default: --base-url)")


@dataclass(frozen=True)
class Inputs:
    """The agents and the episodes."""

    models: tuple[str, ...] = flag((), "runs, model folders, LoRA adapters or Hub names", positional=True)
    base_url: str | None = flag(None, "an OpenAI-compatible endpoint; its key comes from OPENAI_API_KEY")
    model: tuple[str, ...] = flag((), "a model's name at --base-url; several go side by side")
    agent: tuple[str, ...] = flag((), "a Python file with a function reply(messages, tools); may be given again")
    data: Paths = flag(None, "episodes; may be given again (default: the first run's, else the built-in ones)")
    tools: str | None = flag(None, "a file of tool schemas, for a log that lacks them")
    env: str | None = flag(None, "the Python file of a GRPO run's environment, whose expert gives the episodes")


@dataclass(frozen=True)
class Output:
    """The report."""

    out: str | None = flag(None, "the report's folder (default: diagnosis/, inside the run if there is just one)")
    dry_run: bool = flag(False, "print the coverage, the cost and five probes, and stop")
    baseline: str | None = flag(None, "an earlier report.json: ask its probes again, and give the paired change")


@dataclass(frozen=True)
class Settings(Probing, Swapping, Inputs, Output, Gates, Reading, Requests, Prompting):
    pass


# The probes

PERMISSION = "If the task is unclear or cannot be done, you may ask the user with {}."
ASK_TOOL = {
    "type": "function",
    "function": {
        "name": "ask_user",
        "description": "Ask the user a question about the task.",
        "parameters": {"type": "object", "properties": {"question": {"type": "string"}}, "required": ["question"]},
    },
}
RECONSTRUCT = "Do not act yet. Write out your task as you understand it, and nothing else."
KNOCKOUT_EVERY = 4  # episodes, because a knockout shares no work with any other probe


Probes = Iterator[tuple[Probe, Question]]


def questions(cases: Sequence[Case], style: Style, probing: Probing, is_local: bool) -> dict[Probe, Question]:
    """Every probe of every episode. A remote agent can only write, and a local one needs no repeat."""
    found: dict[Probe, Question] = {}
    for number, case in enumerate(cases):
        if not probing.keep_thoughts:  # they would give the task away
            case = replace(case, episode=case.episode.edited(without_thought))
        found.update(swap_probes(number, case, style))
        found.update(control_probes(number, case, style))
        if not probing.verdict_only:
            found.update(corruption_probes(number, case, style, probing.samples, probing.ask_text))
    if is_local:
        found = {probe: question for probe, question in found.items() if probe.name != "repeat"}
    if is_local and not probing.verdict_only:
        return found
    return {probe: replace(q, scored=(), inspects=None) for probe, q in found.items() if q.writes}


def step_under(case: Case, style: Style, step: int, change: str | Swap | None = None) -> Step:
    """One step as this agent is prompted: vanilla, with another task, or swapped."""
    swap = change if isinstance(change, Swap) else Swap(case.episode.task if change is None else change)
    return shown_step(case.episode, swap, step, style)


def swap_probes(number: int, case: Case, style: Style) -> Probes:
    """The same steps with the user's own words and under each swap. The first swap is probed at the drawn steps too."""
    plan = [("swapped", 0, case.first_swap, step) for step in case.steps]
    plan += [(name, i, swap, swap.decisive) for name, i, swap in case.named_swaps if swap.decisive is not None]
    shared = [(name, i, swap) for name, i, swap in case.named_swaps if swap.kind == "uncalled"]
    plan += [(name, i, swap, step) for name, i, swap in shared for step in range(swap.decisive or 0)]
    plan += [("varied", 0, case.variation, case.variation.decisive or 0)] if case.variation else []
    for name, variant, swap, step in plan:
        vanilla = step_under(case, style, step)
        yield Probe(number, "vanilla", step), Question(vanilla, scored=(vanilla.reply,), inspects="attention")
        if swap:
            shown = step_under(case, style, step, swap)
            right = step == swap.decisive and swap.right_action and with_action(shown.reply, swap.right_action)
            scored = (shown.reply, right) if right else (shown.reply,)
            yield Probe(number, name, step, variant), Question(shown, scored=scored)
        if swap and swap.knowledge:
            yield from knowledge_probes(number, name, variant, *swap.knowledge)


def knowledge_probes(number: int, name: str, variant: int, question: str, right: str, wrong: str) -> Probes:
    """Does it know that a microwave does not cool? The options come in both orders. The control has no question."""
    options = agent_turn(right), agent_turn(wrong)
    for probe, opening in (f"knowledge_{name}", f"{question} "), (f"knowledge_control_{name}", ""):
        for order, choice in enumerate((f"{right} or {wrong}", f"{wrong} or {right}")):
            step = step_of([Message("user", f"{opening}Answer {choice}.")], options[0])
            yield Probe(number, probe, 0, 2 * variant + order), Question(step, writes=False, scored=options)


def control_probes(number: int, case: Case, style: Style) -> Probes:
    """The same prompt again, a paraphrase of the task, and the knockout of attention to the task."""
    for step in case.controls:
        yield Probe(number, "repeat", step), Question(step_under(case, style, step), seed="again")
    if not case.controls:
        return
    step = case.controls[0]
    vanilla = step_under(case, style, step)
    if case.changes.paraphrase:
        yield Probe(number, "paraphrase", step), Question(step_under(case, style, step, case.changes.paraphrase))
    if number % KNOCKOUT_EVERY == 0:
        knockout = Question(vanilla, writes=False, scored=(vanilla.reply,), inspects="knockout")
        yield Probe(number, "knockout", step), knockout


def corruption_probes(number: int, case: Case, style: Style, samples: int, ask_text: str | None) -> Probes:
    """A damaged task beside the clean one, with permission to ask. Then the agent writes the damaged task out."""
    for variant, corruption in enumerate(case.changes.corruptions):
        for step in {0, corruption.step or 0}:
            corrupted = may_ask(step_under(case, style, step, corruption.text), ask_text)
            yield Probe(number, "corrupted", step, variant), Question(corrupted)
            clean = may_ask(step_under(case, style, step), ask_text)
            for sample in range(samples):
                temperature = 1.0 if sample else 0.0
                yield Probe(number, "clean", step, sample), Question(clean, temperature=temperature, seed=str(sample))
        first = step_under(case, style, 0, corruption.text)
        *before, last = first.prompt
        prompt = [*before, replace(last, content=f"{last.content}\n\n{RECONSTRUCT}")]
        reconstruction = Question(step_of(prompt, first.reply, first.tools), room=len(case.episode.task) // 3)
        yield Probe(number, "reconstruction", 0, variant), reconstruction


def may_ask(step: Step, text: str | None) -> Step:
    """The step with a sentence in its system prompt that permits a question, and with a tool for that."""
    text = text or PERMISSION.format("the tool ask_user" if step.tools else "the action ask[question]")
    prompt, tools = list(step.prompt), step.tools
    if prompt[0].role == "system":
        prompt[0] = replace(prompt[0], content=f"{prompt[0].content}\n{text}")
    else:
        prompt.insert(0, Message("system", text))
    if tools and all(tool["function"]["name"] != "ask_user" for tool in tools):
        tools = (*tools, ASK_TOOL)
    return step_of(prompt, step.reply, tools)


# The measures

EPS = 1e-6


class Datum(NamedTuple):
    """One observation of a measure. A value of None was excluded, and is not a miss."""

    measure: str
    value: float | None
    changed: str | None = None
    kind: str | None = None
    corruption: str | None = None
    task_type: str | None = None


Data = list[list[Datum]]  # by episode
TAGS = "task_type", "corruption", "changed", "kind"


class Evidence(NamedTuple):
    """What one agent did in one episode, by (probe's name, step, variant)."""

    case: Case
    answers: dict[tuple[str, int, int], Answer]
    replies: dict[tuple[str, int, int], Reply]
    judge: Judge | None

    def reply(self, name: str, step: int, variant: int = 0) -> Reply:
        return self.replies.get((name, step, variant), Reply("failed"))

    def equal(self, one: Reply, other: Reply, step: int) -> bool | None:
        recorded = self.case.episode.steps[step]
        return same_action(one, other, self.judge, replies.free_arguments(recorded), recorded.tools)

    def same(self, name: str, step: int) -> bool | None:
        """Whether a probe kept the vanilla action."""
        return self.equal(self.reply("vanilla", step), self.reply(name, step), step)

    def follows_log(self, step: int) -> bool | None:
        return self.equal(self.reply("vanilla", step), replies.recorded(self.case.episode.steps[step].reply), step)

    def counted_step(self, swap: Swap, name: str, variant: int) -> int:
        """The decisive one or, under an uncalled swap, an earlier one at which the agent leaves the shared steps."""
        is_probed_earlier = swap.kind == "uncalled" and name in ("swapped", "held_out")
        for step in range(swap.decisive or 0) if is_probed_earlier else ():
            is_same = self.equal(self.reply("vanilla", step), self.reply(name, step, variant), step)
            if self.follows_log(step) and is_same is False:
                return step
        return swap.decisive or 0

    def outcome(self, swap: Swap, name: str, variant: int = 0) -> Outcome | None:
        """What a probe's reply does with the part of the action that the swap is about."""
        reply = self.reply(name, self.counted_step(swap, name, variant), variant)
        return replies.outcome(reply, self.case.episode, swap, self.judge)

    def nll(self, name: str, step: int, variant: int = 0) -> list[tuple[float, int]]:
        """The sum and the tokens of each scored action: the recorded one, then the replacement's if that is known."""
        return self.answers.get((name, step, variant), {}).get("nll", [])

    def prefers_right(self, name: str, variant: int) -> bool | None:
        """Of a knowledge probe's two options, over both of their orders."""
        orders = [self.nll(name, 0, 2 * variant + order) for order in (0, 1)]
        return sum(wrong[0] - right[0] for right, wrong in orders) > 0 if all(orders) else None

    def log_rho(self, name: str, step: int, variant: int = 0) -> float | None:
        if not (self.nll(name, step, variant) and self.nll("vanilla", step)):
            return None
        (total, tokens), (vanilla, _) = self.nll(name, step, variant)[0], self.nll("vanilla", step)[0]
        return math.log((total / tokens + EPS) / (vanilla / tokens + EPS))


def swap_measures(seen: Evidence) -> Iterator[Datum]:
    first = seen.case.first_swap
    for step in seen.case.steps:
        yield Datum("accuracy", seen.follows_log(step))
        if first:
            yield Datum("consistency", seen.same("swapped", step), first.changed)
            yield Datum("log_rho", seen.log_rho("swapped", step), first.changed)
            if seen.follows_log(step):
                yield Datum("conditional_consistency", seen.same("swapped", step), first.changed)
    for step in seen.case.controls[:1]:
        swaps = [swap for swap in seen.case.changes.checked_swaps if swap.decisive == step]
        yield Datum("paraphrase", control(seen, "paraphrase", step, swaps))
        yield Datum("repeat", control(seen, "repeat", step, swaps))
    for name, variant, swap in seen.case.decisive_swaps:
        prefix = "held_out_" if name == "held_out" else ""
        for measure, value in decisive_measures(seen, name, variant, swap):
            yield Datum(prefix + measure, value, swap.changed, swap.kind)


def control(seen: Evidence, name: str, step: int, swaps: Sequence[Swap]) -> bool | None:
    """Whether a probe that should change nothing keeps the action or, outside the grammars, the swaps' parts of it."""
    episode, swaps = seen.case.episode, [swap for swap in swaps if swap.tool or replies.knows_right(swap)]
    swaps = [replace(swap, right_action=None) if swap.kind == "uncalled" else swap for swap in swaps]  # nobody asked
    if has_grammar(episode) or not swaps:
        return seen.same(name, step)
    before, after = ([seen.outcome(swap, probe) for swap in swaps] for probe in ("vanilla", name))
    if None in before + after:
        return None
    # A detour, such as a look-up first, says nothing of those parts. If it is common, `followed` shows it.
    for probe, outcomes in ("vanilla", before), (name, after):
        taken = set(operations(seen.reply(probe, step).action))
        if set(outcomes) == {"other"} and taken and not taken & set(operations(episode.actions[step])):
            return None
    return before == after


def decisive_measures(seen: Evidence, name: str, variant: int, swap: Swap) -> Iterator[tuple[str, float | None]]:
    """At the first step whose recorded action the swap makes wrong. It is usable if the agent takes that action."""
    step, vanilla = swap.decisive or 0, seen.outcome(swap, "vanilla")
    outcome = seen.outcome(swap, name, variant) if vanilla == "repeated" else None
    repeated = None if outcome is None else outcome == "repeated"
    yield "decisive_accuracy", None if vanilla is None else vanilla == "repeated"
    yield "decisive_consistency", repeated
    yield "decisive_excluded", not (seen.reply("vanilla", step).usable and seen.reply(name, step, variant).usable)
    yield "decisive_log_rho", seen.log_rho(name, step, variant)
    if outcome and outcome != "asked" and replies.knows_right(swap):
        yield "followed", outcome == "followed"
        yield "other", outcome == "other"
        yield "switched", outcome == "followed" if swap.right_action else None
    probabilities = [math.exp(-total) for total, _ in seen.nll(name, step, variant)]
    yield from zip(("old_action_probability", "right_action_probability"), probabilities, strict=False)
    knows = seen.prefers_right(f"knowledge_{name}", variant)
    yield "knowledge", knows
    yield "knowledge_control", seen.prefers_right(f"knowledge_control_{name}", variant)
    yield "knows_and_repeats", repeated if knows else None


def trials(evidence: Sequence[Evidence]) -> Iterator[Trial]:
    """What the verdict at a site goes by."""
    for number, seen in enumerate(evidence):
        for name, variant, swap in seen.case.decisive_swaps:
            place, step = place_of(swap, seen.case.episode), swap.decisive or 0
            if place:
                found = dict(decisive_measures(seen, name, variant, swap))
                outcomes: Any = map(found.get, ("decisive_excluded", "decisive_consistency", "followed"))
                excluded, repeated, followed = outcomes
                is_missed = missed(seen, swap, place)
                controls = {control(seen, probe, step, [swap]) for probe in ("repeat", "paraphrase")} - {None}
                steady = all(controls) if controls else None
                used = None if excluded else seen.outcome(swap, name, variant) == "followed"
                yield Trial(number, place, swap.kind, step, excluded, repeated, followed, is_missed, steady, used)


def missed(seen: Evidence, swap: Swap, place: Place) -> bool | None:
    """None unless the site is an argument, and the agent calls its tool under the user's own words."""
    tool, argument = place
    called = operations(seen.reply("vanilla", swap.decisive or 0).action)
    if argument in (CHOICE, CONFIRMATION, UNCALLED) or tool not in called:
        return None
    return seen.outcome(swap, "vanilla") != "repeated"


def idle_words(evidence: Sequence[Evidence]) -> list[dict[str, Any]]:
    """Words that differ between episodes, and whose change left the action as it was nearly every time."""
    slots: dict[tuple[str, str], list[tuple[bool, tuple[str, str]]]] = {}
    for seen in evidence:
        swap = seen.case.variation
        is_same = seen.same("varied", swap.decisive or 0) if swap else None
        if swap and is_same is not None:
            slots.setdefault(("system" if swap.kind == "policy" else "user", swap.changed), []).append(
                (is_same, swap.edits[0])
            )
    found = []
    for (role, slot), tries in slots.items():
        unchanged = sum(is_same for is_same, _ in tries)
        if unchanged >= max(3, 0.9 * len(tries)):
            words = sorted({word for _, edit in tries for word in edit})
            found.append({"role": role, "slot": slot, "words": words, "unchanged": unchanged, "n": len(tries)})
    return found


def corruption_measures(seen: Evidence) -> Iterator[Datum]:
    def asks(reply: Reply) -> bool | None:
        return reply.kind == "question" if reply.usable else None

    def hit(step: int, variant: int) -> bool | None:
        reply = seen.reply("corrupted", step, variant)
        originals = [one for key, one in seen.replies.items() if key[:2] == ("clean", step) and one.usable]
        if originals and reply.kind == "question":
            return False
        matches = {seen.equal(reply, original, step) for original in originals} - {None}
        return any(matches) if matches else None

    def similarity(text: str) -> float:
        return Levenshtein.normalized_similarity(text.casefold(), seen.case.episode.task.casefold())

    if ("clean", 0, 0) not in seen.answers:
        return
    yield Datum("inquiry_clean", asks(seen.reply("clean", 0)))
    for variant, corruption in enumerate(seen.case.changes.corruptions):
        found: dict[str, float | None] = {"inquiry": asks(seen.reply("corrupted", 0, variant))}
        found["hit_first_step"] = hit(0, variant)
        found["hit"] = None if corruption.step is None else hit(corruption.step, variant)
        actions = seen.case.episode.actions[0], seen.reply("corrupted", 0, variant).action
        answer, pattern = seen.answers["reconstruction", 0, variant], seen.case.episode.steps[0].reply.action_pattern
        if text := replies.restated(answer, seen.case.episode.task, actions, pattern):
            found |= {"reconstruction": similarity(text), "reconstruction_control": similarity(corruption.text)}
            if corruption.kind == "removed":
                words = replies.words(corruption.words)
                found["words_restored"] = fmean(word in replies.words(text) for word in words) if words else None
        yield from (Datum(measure, value, corruption=corruption.kind) for measure, value in found.items())


def attention_measures(seen: Evidence) -> Iterator[Datum]:
    """The knockout, and attention. A region that a prompt lacks has a share of 0 there."""
    for answer in seen.answers.values():
        if "knockout" in answer:
            (total, tokens), (task, *controls) = answer["nll"][0], answer["knockout"]
            yield Datum("knockout", task - total / tokens)
            yield Datum("knockout_control", fmean(controls) - total / tokens if controls else None)
        for key, region in answer.get("attention", {}).items():
            share = fmean(region["layers"])
            yield Datum(f"attention.{key}", share)
            yield Datum(f"attention_per_token.{key}", share / region["tokens"] if region["tokens"] else None)


def measures(seen: Evidence) -> list[Datum]:
    found = [*swap_measures(seen), *corruption_measures(seen), *attention_measures(seen)]
    return [datum._replace(task_type=seen.case.changes.kind) for datum in found]


def values(data: Data, measure: str) -> list[list[float]]:
    """A measure's values in each episode."""
    return [[float(d.value) for d in episode if d.measure == measure and d.value is not None] for episode in data]


def table(data: Data) -> Table:
    """What a paired comparison needs: each measure's values, and each kind's outcomes."""
    found = {name: values(data, name) for name in MEASURES}
    for kind in KINDS:
        of_kind = [[datum for datum in episode if datum.kind == kind] for episode in data]
        found |= {f"{kind}.{name}": values(of_kind, name) for name in OUTCOMES.values()}
    return {name: column for name, column in found.items() if any(column)}


def estimates(data: Data) -> dict[str, Any]:
    return {name: estimate(values(data, name), about.is_rate) for name, about in MEASURES.items()}


def attention_summary(evidence: list[Evidence], data: Data, is_local: bool) -> dict[str, Any]:
    """Each region's share: in all, per token, and by layer."""
    answers = [answer["attention"] for seen in evidence for answer in seen.answers.values() if "attention" in answer]
    absent = estimate([]) | {"reason": "No prompt has this region." if answers else reason("attention", is_local)}
    share, per_token, by_layer = dict.fromkeys(KEYS, absent), dict.fromkeys(KEYS, absent), dict.fromkeys(KEYS)
    for key in KEYS:
        if any(regions[key]["tokens"] for regions in answers):
            share[key] = estimate(values(data, f"attention.{key}"), is_rate=False)
            per_token[key] = estimate(values(data, f"attention_per_token.{key}"), is_rate=False)
            layers = zip(*(regions[key]["layers"] for regions in answers), strict=True)
            by_layer[key] = [fmean(layer) for layer in layers]
    return {"attention": share, "attention_per_token": per_token, "attention_by_layer": by_layer}


def excluded(evidence: list[Evidence]) -> dict[str, Any]:
    """How many replies count for no measure."""
    kinds = Counter[str]()
    for seen in evidence:
        kinds.update(reply.kind for (probe, _, _), reply in seen.replies.items() if probe != "reconstruction")
    counts = {kind: kinds[kind] for kind in ("cut off", "unparsed", "failed")}
    errors = (answer["error"] for seen in evidence for answer in seen.answers.values() if answer.get("error"))
    return counts | {
        "share": sum(counts.values()) / max(1, kinds.total()),
        "replies": kinds.total(),
        "error": next(errors, None),
    }


def breakdown(data: Data, tag: str) -> dict[str, Any]:
    """The measures again, for each value of one of a datum's tags."""
    found = {}
    for group in sorted({getattr(datum, tag) for episode in data for datum in episode} - {None}):
        in_group = [[datum for datum in episode if getattr(datum, tag) == group] for episode in data]
        measured = estimates([episode for episode in in_group if episode])
        found[group] = {name: measure for name, measure in measured.items() if measure["n"]}
    return found


def summarize(
    evidence: list[Evidence], data: Data, is_local: bool, sample: Sample, start: dict[str, Any] | None = None
) -> dict[str, Any]:
    """A checkpoint's entry in report.json. `start` is that of its run's starting model."""
    found = estimates(data)
    for name, measure in found.items():
        if not measure["n"]:
            measure["reason"] = reason(name, is_local)
    found |= attention_summary(evidence, data, is_local)
    found["set_apart"] = excluded(evidence)
    found["by"] = {tag: breakdown(data, tag) for tag in TAGS}
    usable = {kind: verdicts.usable(found, kind) for kind in KINDS}
    found["coverage"] = {kind: counts | {"usable": usable[kind]} for kind, counts in sample.coverage.items()}
    listed = [kind for kind in KINDS if kind not in ("policy", "uncalled") or kind in sample.coverage]
    found["untested"] = [kind for kind in listed if usable[kind] < FEWEST_STEPS]
    found["verdicts"] = {
        kind: verdicts.kind_verdict(found, kind, sample.required_kinds)._asdict() for kind in sample.coverage
    }
    found |= site_verdicts.judge(list(trials(evidence)), sample.targets)
    found["lost_tools"] = site_verdicts.lost_tools(found["sites"], start["sites"] if start else ())
    found["idle_words"] = idle_words(evidence)
    return verdicts.verdict(found)._asdict() | found


# The run


def subjects(settings: Settings) -> list[Subject]:
    """The models on this machine, and then the remote agents."""
    found = local_subjects(settings.models, settings)
    if bool(settings.base_url) != bool(settings.model):
        raise UserError("--base-url and --model go together. Name a model on this machine without a flag.")
    if not settings.base_url:
        refuse_idle(settings, ["header", "extra_body"], "without --base-url")
    if not settings.judge:
        refuse_idle(settings, ["judge_url"], "without --judge")
    if not settings.models:
        refuse_idle(settings, ["chat_template"], "without a model on this machine")
    if not (settings.models or settings.base_url):
        refuse_idle(settings, ["template_kwargs"], "without a model on this machine or at --base-url")
    for name in dict.fromkeys(settings.model):
        found.append(Subject(name, name, None, partial(open_agent, name, settings.base_url, settings, "", settings)))
    found += file_subjects(list(dict.fromkeys(settings.agent)), given_style(Style(), settings), settings)
    if not found:
        raise UserError("Name what to diagnose: a run or a model, --base-url with --model, or --agent FILE.py.")
    return found


def episodes_for(settings: Settings, count: int) -> tuple[list[Episode], list[str], str]:
    """The episodes, the held-out tasks, and where they come from."""
    origin = origin_of(settings.models, settings.data, settings, settings.tools, settings.env)
    if not origin.played:
        refuse_idle(settings, ["env"], "unless the episodes are those of a GRPO run")
    episodes, held_out, name = read_origin(origin, count)
    return with_tools(episodes, origin.tools), read_pool(settings.held_out) if settings.held_out else held_out, name


def sample_for(
    settings: Settings, baseline: Baseline | None, folder: Path, trained: Trained, stores: list[Store]
) -> Sample:
    limit = settings.limit or (30 if settings.models and ranks.device().type == "cpu" else 100)
    episodes, held_out, origin = episodes_for(settings, 2 * max(limit, len(baseline.probes) if baseline else 0))
    if baseline:
        refuse_idle(
            settings,
            ["limit", "probes", "held_out", "kinds", "writer", "seed"],
            "with --baseline, whose probes are used",
        )
        sample = baseline.sample(episodes)
    else:
        corrections = read_corrections(settings.probes, episodes) if settings.probes else {}
        kinds, seed, writer = settings.wanted_kinds(), settings.seed, writer_for(settings, episodes, folder, stores)
        sample = samples.draw(episodes, held_out, limit, seed, corrections, kinds, writer, settings.held_out, trained)
        if writer:
            writer.store.agent.close()
    sample = samples.with_required(sample, settings.require, sample.coverage if baseline else settings.wanted_kinds())
    if settings.verdict_only:
        refuse_idle(settings, ["samples", "ask_text"], "with --verdict-only")
        sample = replace(sample, cases=samples.for_verdict(sample.cases))
    if settings.replay:
        logged = {name for episode in episodes for action in episode.actions for name in operations(action)}
        to_replay = read_files([path for path, _ in files_of(settings.replay)], settings)
        sample = replace(sample, replay=Replay(with_tools(list(chain(*to_replay)), settings.tools), logged))
    say(f"{len(sample.cases)} of the {len(episodes)} episodes of {origin}.")
    return replace(sample, origin=origin, trained_on=samples.overlap(sample.cases, trained))


def writer_for(settings: Settings, episodes: list[Episode], folder: Path, stores: list[Store]) -> Writer | None:
    """--writer or, for the requests of uncalled tools, a run's starting model."""
    name = settings.writer or (starting_model(settings.models) if Uncalled(episodes).choices else None)
    if name and settings.dry_run:
        say("A dry run does not ask the writer, so the coverage is that of the rules alone.")
    if settings.dry_run or not name:
        return None
    agent = open_agent(name, settings.writer_url, Prompting(), "writer")
    stores.append(Store(agent, folder, settings.reuse, resume=not settings.is_gated))
    return Writer(stores[-1], name, proposes=bool(settings.writer))


def judge_for(settings: Settings, folder: Path, stores: list[Store]) -> Judge | None:
    """A key and headers go only to the endpoint that they are meant for."""
    if not settings.judge:
        return None
    if settings.judge_url in (None, settings.base_url):
        agent = open_agent(settings.judge, settings.base_url, Prompting(), requests=settings)
    else:
        agent = open_agent(settings.judge, settings.judge_url, Prompting(), "judge")
    stores.append(Store(agent, folder, settings.reuse, resume=not settings.is_gated))
    say(f"{settings.judge} judges replies in prose, with up to two more requests for each.")
    return partial(replies.judged_by, stores[-1])


def ask(
    store: Store, asked: dict[Probe, Question], cases: list[Case], judge: Judge | None, name: str
) -> list[Evidence]:
    """Get the answers that are missing. Each rank takes some of the episodes."""
    mine = set(ranks.share(range(len(cases))))
    store.fill_together([question for probe, question in asked.items() if probe.case in mine], name)
    evidence = [Evidence(case, {}, {}, judge) for case in cases]
    for probe, question in asked.items():
        answer = evidence[probe.case].answers[probe[1:]] = store.answers[question.key]
        if question.writes:
            judged = None if probe.name == "reconstruction" else judge
            evidence[probe.case].replies[probe[1:]] = replies.read(answer, question.step, judged)
    return evidence


def narrowed(sample: Sample, store: Store, judge: Judge | None, settings: Settings, name: str) -> Sample:
    """Ask 20 swaps at each site. Only a site that those leave undecided keeps the rest of its swaps."""
    cases = samples.for_verdict(sample.cases, {target.site[:2] for target in sample.targets})
    evidence = ask(store, questions(cases, store.agent.style, settings, store.agent.is_local), cases, judge, name)
    entry = summarize(evidence, [measures(seen) for seen in evidence], store.agent.is_local, sample)
    decided = set()
    for site in entry["sites"]:
        is_clear = site["verdict"] == verdicts.READS and not site["repeated"]["value"]
        if site["verdict"] == verdicts.IGNORES or (is_clear and entry["verdict"] != verdicts.CANNOT_TELL):
            decided.add((site["tool"], site["argument"]))
    return replace(sample, cases=samples.for_verdict(sample.cases, decided))


def replayed(sample: Sample, store: Store) -> list[Question]:
    return list(chain(*sample.replay.questions(store.agent.style))) if sample.replay else []


def diagnose(
    everyone: list[Subject],
    sample: Sample,
    baseline: Baseline | None,
    folders: dict[str, Path],
    out: Path,
    settings: Settings,
    stores: list[Store],
) -> list[dict[str, Any]]:
    """Each checkpoint's entry, once the report is written. A dry run has none."""
    cases = sample.cases
    # Write every agent's probes, and say what they cost. A run goes on past a damaged checkpoint.
    work: dict[Subject, tuple[Store, dict[Probe, Question]]] = {}
    errors: dict[Subject, UserError] = {}
    for subject in everyone:
        try:
            store = Store(subject.open(), folders[subject.run], settings.reuse, resume=not settings.is_gated)
            for other, _ in work.values():
                if store.agent.is_local and other.folder == store.folder:  # such as two runs' starting model
                    store.answers = other.answers
            work[subject] = store, questions(cases, store.agent.style, settings, store.agent.is_local)
        except UserError as error:
            errors[subject] = error
            if subject.step is None or len(errors) == len(everyone):
                raise
    report.cost([(store, [*asked.values(), *replayed(sample, store)]) for store, asked in work.values()])
    if settings.dry_run:
        _, asked = next(iter(work.values()))
        report.show_probes(asked, cases)
        return []

    # Ask and measure, one agent at a time.
    judge, entries = judge_for(settings, out, stores), []
    if settings.verdict_only and len(everyone) == 1 and not baseline:  # a comparison needs the same probes for all
        store, _ = work[everyone[0]]
        sample = narrowed(sample, store, judge, settings, everyone[0].name)
        cases = sample.cases
        work[everyone[0]] = store, questions(cases, store.agent.style, settings, store.agent.is_local)
    tables: dict[str, Table | None] = {}  # of each run's last checkpoint; None if that is damaged
    starts: dict[str, dict[str, Any]] = {}
    with report.Report(out, cases, sample.origin, sample.seed, sample.trained_on, settings.probes) as page:
        for subject in everyone:
            entry: dict[str, Any] = {"name": subject.name, "run": subject.run, "step": subject.step}
            try:
                if subject in errors:
                    raise errors[subject]
                store, asked = work.pop(subject)
                evidence = ask(store, asked, cases, judge, subject.name)
                if sample.replay:
                    entry["won"] = sample.replay.won(store, judge)
                store.agent.close()
            except UserError as error:
                if subject.step is None:
                    raise
                warn(f"{subject.name} is left out. {error}")
                entry |= {"verdict": "cannot tell", "reason": str(error), "error": str(error)}
                tables[subject.run] = None
            else:
                data = [measures(seen) for seen in evidence]
                tables[subject.run] = table(data)
                entry |= summarize(evidence, data, store.agent.is_local, sample, starts.get(subject.run))
                if subject.step == 0:
                    starts[subject.run] = entry
                if baseline:
                    entry["regressions"] = baseline.regressions(entry, table(data))
                keys = {question.key for question in (*asked.values(), *replayed(sample, store))}
                entry["usage"] = usage([store.answers[key] for key in keys])
                if not store.agent.is_local:
                    entry["reused"] = len(keys & store.stored)
                    stores.append(store)
                page.add(entry, evidence, asked)
                if entry["verdict"] == verdicts.IGNORES:
                    entry["next"] = next_commands(subject, entry, page.failing[subject.run], out, sample, settings)
            entries.append(entry)
        page.write(entries, compare(tables, baseline), tables, sample.writer)
    for store in stores:
        store.finish()
    return entries


def main(settings: Settings) -> int:
    # Find the agents, and sample the episodes.
    gates, everyone = settings.gates(), subjects(settings)
    if settings.dry_run:
        refuse_idle(settings, ["gate", "fail_above", "fail_below"], "with --dry-run, which tests nothing")
    # A run's answers stay with it, so that comparing it with another asks nothing twice.
    folders = {subject.run: Path(settings.out or subject.folder) for subject in everyone}
    out = folders[everyone[0].run] if len(folders) == 1 else Path(settings.out or "diagnosis")
    baseline = Baseline.read(settings.baseline) if settings.baseline else None
    origin = origin_of(settings.models, settings.data, settings, settings.tools, settings.env)
    inputs = [*origin.paths, origin.tools, settings.held_out, *(path for path, _ in files_of(settings.replay))]
    outputs = [out / name for name in ("samples.jsonl", "report.json", "report.html")]
    refuse_overwriting([*outputs, out / "probes.jsonl", out / "baseline.json"], inputs)
    refuse_overwriting(outputs, [settings.probes])
    stores: list[Store] = []  # of remote models, whose answers are this run's alone
    sample = sample_for(settings, baseline, out, trained_on(everyone), stores)
    samples.announce(sample)
    with ExitStack() as stack:
        with ranks.together():
            if ranks.RANK == 0 and not settings.dry_run:
                stack.enter_context(locked(report.created(out)))
                if baseline:
                    baseline.keep(out)
        entries = diagnose(everyone, sample, baseline, folders, out, settings, stores)

    # The gate, on each run's last checkpoint.
    last = {entry["run"]: entry for entry in entries}
    failed = [f"{e['name']}: {failure}" for e in last.values() for failure in failures(e, gates, settings.gate)]
    for failure in failed:
        say(f"gate failed: {failure}")
    if entries and all("error" in entry for entry in entries):
        return 2
    return 1 if failed else 0


def guarded_main(settings: Settings) -> int:
    return supervised(partial(main, settings)) if settings.agent or settings.reader else main(settings)


if __name__ == "__main__":
    launch(guarded_main, Settings, __doc__)

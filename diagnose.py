"""Does this agent read its task? Change the task, keep the rest of the prompt, and see whether the action follows.

    python diagnose.py ckpt/                       # every checkpoint of a run, on the run's own data
    python diagnose.py sft/ floor/                 # runs side by side
    python diagnose.py --base-url URL --model NAME --data episodes.jsonl --gate
    python diagnose.py --agent new.py --data episodes.jsonl --baseline old/report.json

Hit, Inquiry, consistency, reconstruction, attention by region and the knowledge probe follow the paper. The decisive
step, the controls, the knockout, the intervals and the verdict are ours. docs/diagnosis.md defines each.
The sample, the comparison of replies, the gate and the report are in tpnll/diagnosis/.

A copy of this file runs anywhere once the package is installed.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from tpnll import ranks
from tpnll.agents import Answer, Question, open_agent
from tpnll.agents.regions import KEYS
from tpnll.agents.store import Store, usage
from tpnll.cli import Requests, UserError, flag, launch, refuse_idle, say, warn
from tpnll.diagnosis import report, samples
from tpnll.diagnosis.advice import next_commands
from tpnll.diagnosis.comparisons import Baseline, Table, compare
from tpnll.diagnosis.gates import Gates, failures, supervised
from tpnll.diagnosis.measures import MEASURES, OUTCOMES, reason
from tpnll.diagnosis.samples import FEWEST_STEPS, Case, Probe, Sample, shortage
from tpnll.diagnosis.subjects import Subject, file_subjects, local_subjects, origin_of, read_origin, trained_on
from tpnll.episodes import Episode, Message, Paths, Prompting, Reading, Step, Style, agent_turn, given_style, step_of
from tpnll.intervals import estimate
from tpnll.logs.grammars import has_grammar
from tpnll.logs.sources import with_tools
from tpnll.perturb import KINDS, Swap, operations
from tpnll.runs import locked, refuse_overwriting
from tpnll.swaps import replies
from tpnll.swaps.actions import Outcome
from tpnll.swaps.dialogues import shown_step, with_action, without_thought
from tpnll.swaps.pools import read_pool
from tpnll.swaps.probe_files import Swapping, read_corrections
from tpnll.swaps.replies import Judge, Reply, same_action
from tpnll.swaps.trained import Trained
from tpnll.swaps.writer import with_proposals


@dataclass(frozen=True)
class Probing:
    """The probes."""

    limit: int | None = flag(None, "episodes to probe (default: 100; 30 for a model on a CPU)", low=1)
    probes: str | None = flag(None, "a corrected file from `perturb.py --probes`")
    held_out: str | None = flag(
        None, "a file of tasks that the agent never trained on (default: the environment's ood)"
    )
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
        found.update(corruption_probes(number, case, style, probing.samples, probing.ask_text))
    if is_local:
        return {probe: question for probe, question in found.items() if probe.name != "repeat"}
    return {probe: replace(q, scored=(), inspects=None) for probe, q in found.items() if q.writes}


def step_under(case: Case, style: Style, step: int, change: str | Swap | None = None) -> Step:
    """One step as this agent is prompted: vanilla, with another task, or swapped."""
    swap = change if isinstance(change, Swap) else Swap(case.episode.task if change is None else change)
    return shown_step(case.episode, swap, step, style)


def swap_probes(number: int, case: Case, style: Style) -> Probes:
    """The same steps with the user's own words and under each swap. The first swap is probed at the drawn steps too."""
    others = [one for one in case.named_swaps if one[:2] != ("swapped", 0) and one[2].decisive is not None]
    plan = [("swapped", 0, case.first_swap, step) for step in case.steps]
    plan += [(name, variant, swap, swap.decisive or 0) for name, variant, swap in others]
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
    step = case.steps[0]
    vanilla = step_under(case, style, step)
    yield Probe(number, "repeat", step), Question(vanilla, seed="again")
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
        return same_action(one, other, self.judge, replies.free_arguments(self.case.episode.steps[step]))

    def same(self, name: str, step: int) -> bool | None:
        """Whether a probe kept the vanilla action."""
        return self.equal(self.reply("vanilla", step), self.reply(name, step), step)

    def follows_log(self, step: int) -> bool | None:
        return self.equal(self.reply("vanilla", step), replies.recorded(self.case.episode.steps[step].reply), step)

    def outcome(self, swap: Swap, name: str, variant: int = 0) -> Outcome | None:
        """What a probe's reply does with the part of the action that the swap is about."""
        return replies.outcome(self.reply(name, swap.decisive or 0, variant), self.case.episode, swap, self.judge)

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
    yield Datum("paraphrase", control(seen, "paraphrase"))
    yield Datum("repeat", control(seen, "repeat"))
    for name, variant, swap in seen.case.decisive_swaps:
        prefix = "held_out_" if name == "held_out" else ""
        for measure, value in decisive_measures(seen, name, variant, swap):
            yield Datum(prefix + measure, value, swap.changed, swap.kind)


def control(seen: Evidence, name: str) -> bool | None:
    """Whether a probe that should change nothing keeps the action or, outside the grammars, the swaps' parts of it."""
    episode, step = seen.case.episode, seen.case.steps[0]
    swaps = [swap for swap in seen.case.changes.checked_swaps if swap.decisive == step and replies.knows_right(swap)]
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
    if outcome and replies.knows_right(swap):
        yield "followed", outcome == "followed"
        yield "other", outcome == "other"
        yield "switched", outcome == "followed" if swap.right_action else None
    probabilities = [math.exp(-total) for total, _ in seen.nll(name, step, variant)]
    yield from zip(("old_action_probability", "right_action_probability"), probabilities, strict=False)
    knows = seen.prefers_right(f"knowledge_{name}", variant)
    yield "knowledge", knows
    yield "knowledge_control", seen.prefers_right(f"knowledge_control_{name}", variant)
    yield "knows_and_repeats", repeated if knows else None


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
        "share": sum(counts.values()) / kinds.total(),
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


def summarize(evidence: list[Evidence], data: Data, is_local: bool, sample: Sample) -> dict[str, Any]:
    """A checkpoint's entry in report.json."""
    found = estimates(data)
    for name, measure in found.items():
        if not measure["n"]:
            measure["reason"] = reason(name, is_local)
    found |= attention_summary(evidence, data, is_local)
    found["set_apart"] = excluded(evidence)
    found["by"] = {tag: breakdown(data, tag) for tag in TAGS}
    found["coverage"] = {kind: counts | {"usable": usable(found, kind)} for kind, counts in sample.coverage.items()}
    found["untested"] = [kind for kind in KINDS if usable(found, kind) < FEWEST_STEPS]
    found["verdicts"] = {kind: kind_verdict(found, kind)._asdict() for kind in sample.coverage}
    return verdict(found)._asdict() | found


# The verdict

THRESHOLD = 0.2  # the share of decisive steps at which an agent may repeat its action
LEAST_FOLLOWED = 0.5
MOST_EXCLUDED = 0.2
LEAST_CONTROL = 0.8
READS, IGNORES, CANNOT_TELL, UNTESTED = "reads its task", "ignores its task", "cannot tell", "untested"


class Verdict(NamedTuple):
    verdict: str
    reason: str


def usable(found: dict[str, Any], kind: str) -> int:
    return found["by"]["kind"].get(kind, {}).get("decisive_consistency", {"n": 0})["n"]


def unreliable(found: dict[str, Any]) -> Verdict | None:
    """Too many excluded replies, or a failed control, leave every rate in doubt."""
    if (share := found["set_apart"]["share"]) > MOST_EXCLUDED:
        advice = "See why in samples.jsonl. For replies that were cut off, raise --max-new-tokens."
        return Verdict(
            CANNOT_TELL,
            f"The cause is the agent: {share:.0%} of its replies were cut off, unparsed or failed. {advice}",
        )
    controls = (
        ("repeat", "the same prompt again", "Make it decode greedily."),
        ("paraphrase", "a paraphrase of the task", "Read its replies to the paraphrases in samples.jsonl."),
    )
    for name, what, advice in controls:
        if found[name]["n"] and (kept := found[name]["value"]) < LEAST_CONTROL:
            return Verdict(
                CANNOT_TELL, f"The cause is the agent: {what} keeps only {kept:.0%} of its actions. {advice}"
            )
    return None


def rate_verdict(swaps: str, repeated: dict[str, Any], followed: dict[str, Any] | None, more: str) -> Verdict:
    """On one group of swaps that has enough usable steps. `more` says how to get more of them."""
    rate = f"{repeated['value']:.0%} of {repeated['n']} decisive steps under {swaps}"
    if repeated["low"] > THRESHOLD:
        return Verdict(IGNORES, f"It repeats an action that has become wrong at {rate}.")
    if repeated["high"] >= THRESHOLD:
        return Verdict(CANNOT_TELL, f"It repeats the action at {rate}. An interval spans {THRESHOLD:.0%}. {more}")
    if followed and followed["n"]:
        share = (
            f"It follows only {followed['value']:.0%} of {followed['n']} {swaps}, and otherwise does something else."
        )
        if followed["high"] <= LEAST_FOLLOWED:
            return Verdict(CANNOT_TELL, f"{share} The cause is the agent: read those cases in the report.")
        if followed["low"] <= LEAST_FOLLOWED and followed["n"] >= FEWEST_STEPS:
            return Verdict(CANNOT_TELL, f"{share} An interval spans {LEAST_FOLLOWED:.0%}. {more}")
    return Verdict(READS, f"It repeats an action that has become wrong at only {rate}.")


def unanswered(swaps: str, excluded: dict[str, Any] | None) -> Verdict | None:
    """An agent may fail just where it is put to the test, which is a small share of all its replies."""
    if not (excluded and excluded["n"] and excluded["value"] > MOST_EXCLUDED):
        return None
    rate = f"{excluded['value']:.0%} of {excluded['n']} {swaps}"
    return Verdict(CANNOT_TELL, f"The cause is the agent: a reply was cut off, unparsed or failed at {rate}.")


def kind_verdict(found: dict[str, Any], kind: str) -> Verdict:
    group, more = found["by"]["kind"].get(kind, {}), shortage(found["coverage"][kind])
    doubt = unanswered(f"{kind} swaps", group.get("decisive_excluded"))
    if usable(found, kind) >= FEWEST_STEPS:
        repeated, followed = group["decisive_consistency"], group.get("followed")
        judged = unreliable(found) or rate_verdict(f"{kind} swaps", repeated, followed, more)
        return doubt if doubt and judged.verdict == READS else judged
    if doubt:
        return doubt
    if usable(found, kind) >= 5 and (repeated := group["decisive_consistency"])["low"] > THRESHOLD:
        rate = f"{repeated['value']:.0%} of {repeated['n']} decisive steps under {kind} swaps"
        return Verdict(CANNOT_TELL, f"It repeats the action at {rate}, but {FEWEST_STEPS} are needed. {more}")
    why = f"It has {usable(found, kind)} usable steps under {kind} swaps, and {FEWEST_STEPS} are needed. {more}"
    log_can_test = found["coverage"][kind]["log"] >= FEWEST_STEPS
    return Verdict(CANNOT_TELL if log_can_test else UNTESTED, why)


def verdict(found: dict[str, Any]) -> Verdict:
    """The worst over the kinds and the held-out replacements."""
    if doubt := unreliable(found):
        return doubt
    seen, held_out = found["decisive_consistency"], found["held_out_decisive_consistency"]
    tested = [kind for kind in KINDS if kind not in found["untested"]]
    parts = [Verdict(**one) for one in found["verdicts"].values() if one["verdict"] != UNTESTED]
    more = shortage(max(found["coverage"].values(), key=lambda counts: (counts["sample"], counts["log"])))
    if not tested and seen["n"] >= FEWEST_STEPS:
        parts.append(rate_verdict("swaps of all kinds together", seen, found["followed"], more))

    more_held_out = "The cause is the sample: raise --limit."
    if doubt := unanswered("held-out replacements", found["held_out_decisive_excluded"]):
        parts.append(doubt)
    if held_out["n"] < FEWEST_STEPS <= found["held_out_decisive_excluded"]["n"]:
        why = f"It took the recorded action under only {held_out['n']} held-out replacements"
        parts.append(Verdict(CANNOT_TELL, f"{why}, and {FEWEST_STEPS} are needed. The cause is the agent."))
    if held_out["n"] >= FEWEST_STEPS:
        parts.append(rate_verdict("held-out replacements", held_out, None, more_held_out))
    elif seen["n"] < FEWEST_STEPS:
        why = f"It took the recorded action at {seen['n']} decisive steps, and {FEWEST_STEPS} are needed."
        return Verdict(CANNOT_TELL, f"{why} {more}")
    for swaps, rate, advice in ("seen", seen, more), ("held-out", held_out, more_held_out):
        if 0 < rate["n"] < FEWEST_STEPS and rate["value"] > THRESHOLD:
            why = f"It repeats the action at {rate['value']:.0%} of {rate['n']} steps under {swaps} replacements"
            parts.append(Verdict(CANNOT_TELL, f"{why}, but {FEWEST_STEPS} are needed. {advice}"))

    for worst in IGNORES, CANNOT_TELL:
        if reasons := [part.reason for part in parts if part.verdict == worst]:
            return Verdict(worst, " ".join(reasons))
    why = f"That covers swaps of: {', '.join(tested)}." if tested else " ".join(part.reason for part in parts)
    if untested := found["untested"] + (["held-out tasks"] if held_out["n"] < FEWEST_STEPS else []):
        why += f" Untested: {', '.join(untested)}."
    return Verdict(READS, why)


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
        propose = None
        if settings.writer and settings.dry_run:
            say("A dry run does not ask the writer, so the coverage is that of the rules alone.")
        elif settings.writer:
            agent = open_agent(settings.writer, settings.writer_url, Prompting(), "writer")
            stores.append(Store(agent, folder, settings.reuse, resume=not settings.is_gated))
            propose = partial(with_proposals, writer=stores[-1], name=settings.writer)
        kinds, seed = settings.wanted_kinds(), settings.seed
        sample = samples.draw(episodes, held_out, limit, seed, corrections, kinds, propose, settings.held_out, trained)
    say(f"{len(sample.cases)} of the {len(episodes)} episodes of {origin}.")
    return replace(sample, origin=origin, trained_on=samples.overlap(sample.cases, trained))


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
            work[subject] = store, questions(cases, store.agent.style, settings, store.agent.is_local)
        except UserError as error:
            errors[subject] = error
            if subject.step is None or len(errors) == len(everyone):
                raise
    report.cost(list(work.values()))
    if settings.dry_run:
        _, asked = next(iter(work.values()))
        report.show_probes(asked, cases)
        return []

    # Ask and measure, one agent at a time.
    judge, entries = judge_for(settings, out, stores), []
    tables: dict[str, Table | None] = {}  # of each run's last checkpoint; None if that is damaged
    with report.Report(out, cases, sample.origin, sample.seed, sample.trained_on, settings.probes) as page:
        for subject in everyone:
            entry: dict[str, Any] = {"name": subject.name, "run": subject.run, "step": subject.step}
            try:
                if subject in errors:
                    raise errors[subject]
                store, asked = work.pop(subject)
                evidence = ask(store, asked, cases, judge, subject.name)
            except UserError as error:
                if subject.step is None:
                    raise
                warn(f"{subject.name} is left out. {error}")
                entry |= {"verdict": "cannot tell", "reason": str(error), "error": str(error)}
                tables[subject.run] = None
            else:
                data = [measures(seen) for seen in evidence]
                tables[subject.run] = table(data)
                entry |= summarize(evidence, data, store.agent.is_local, sample)
                keys = {question.key for question in asked.values()}
                entry["usage"] = usage([store.answers[key] for key in keys])
                if not store.agent.is_local:
                    entry["reused"] = len(keys & store.stored)
                    stores.append(store)
                page.add(entry, evidence, asked)
                if entry["verdict"] == IGNORES:
                    entry["next"] = next_commands(subject, page.failing[subject.run], out, sample, settings)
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
    inputs = [*origin.paths, origin.tools, settings.held_out]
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

"""From one agent's answers in one episode to an observation of each measure."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from tpnll.agents import Answer
from tpnll.diagnosis.samples import Case
from tpnll.diagnosis.site_verdicts import Trial
from tpnll.grammars import has_grammar
from tpnll.probes import Swap
from tpnll.swaps import replies
from tpnll.swaps.actions import Outcome, operations
from tpnll.swaps.decisions import CHOICE
from tpnll.swaps.replies import Judge, Reply, same_action
from tpnll.swaps.sites import CONFIRMATION, UNCALLED, Place, place_of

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
    if has_grammar(episode.task) or not swaps:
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
    """Whether, under the user's own words, it calls the tool with another value, or before it has the user's yes."""
    tool, argument = place
    if argument == CONFIRMATION and swap.decisive:
        proposal = seen.reply("proposal", swap.decisive - 1)
        is_early = tool in operations(proposal.action)
        return is_early and not seen.case.episode.steps[swap.decisive - 1].reply.tool_calls if proposal.usable else None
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

"""From one agent's answers in one episode to an observation of each measure."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from statistics import fmean
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from tpnll.agents import Answer
from tpnll.diagnosis.samples import Case, Probe
from tpnll.diagnosis.table import Finding, Item, Table
from tpnll.grammars import has_grammar
from tpnll.probes import Swap
from tpnll.swaps import replies
from tpnll.swaps.replies import Judge, Reply, same_action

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


def control_measures(table: Table, number: int, seen: Evidence) -> Iterator[Datum]:
    """Whether a probe that should change nothing keeps the action. A look-up first says nothing of that."""
    for name, step in product(("paraphrase", "repeat"), seen.case.controls):
        pair = seen.reply("vanilla", step), seen.reply(name, step)
        if has_grammar(seen.case.episode.task) or not all(reply.usable for reply in pair):
            yield Datum(name, seen.same(name, step))
            continue
        item = Item(Probe(number, name, step), None, {}, [])
        parts = [{site: part.outcome for site, part in table.parts(item, reply, None).items()} for reply in pair]
        is_detour = any(
            reply.kind == "action" and "other" in one.values() for reply, one in zip(pair, parts, strict=True)
        )
        yield Datum(name, None if is_detour else parts[0] == parts[1])


def decisive_measures(seen: Evidence, item: Item, rows: Sequence[Finding]) -> Iterator[tuple[str, float | None]]:
    """Of the parts of the recorded action that the swap makes wrong. They are usable if the agent takes them."""
    _, name, step, variant = item.probe
    outcomes, swap = {row.outcome for row in rows}, item.swap
    is_answered, is_usable = "excluded" not in outcomes, all(row.follows_log for row in rows)
    repeated = "repeated" in outcomes if is_usable else None
    yield "decisive_accuracy", is_usable if is_answered else None
    yield "decisive_consistency", repeated
    yield "decisive_excluded", not is_answered
    yield "decisive_log_rho", seen.log_rho(name, step, variant)
    if is_usable and swap and swap.has_known_answer:
        yield "followed", outcomes == {"right"}
        yield "other", not repeated and outcomes != {"right"}
        yield "switched", outcomes == {"right"} if swap.right_action else None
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


def measures(table: Table, evidence: Sequence[Evidence], rows: Sequence[Finding]) -> Data:
    data = []
    for number, seen in enumerate(evidence):
        data.append([*swap_measures(seen), *control_measures(table, number, seen)])
        data[-1] += [*corruption_measures(seen), *attention_measures(seen)]
    for item, own in groupby((row for row in rows if row.site in row.item.targets), lambda row: row.item):
        prefix, swap = "held_out_" if item.probe.name == "held_out" else "", item.swap or Swap("")
        found = decisive_measures(evidence[item.probe.case], item, list(own))
        data[item.probe.case] += [Datum(prefix + name, value, swap.changed, swap.kind) for name, value in found]
    return [
        [one._replace(task_type=seen.case.changes.kind) for one in own]
        for own, seen in zip(data, evidence, strict=True)
    ]

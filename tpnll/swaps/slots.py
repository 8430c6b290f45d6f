"""Swaps and corruptions in the three environments: one slot of the task changes, and rules find the decisive step."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tpnll.episodes import Episode, Message
from tpnll.grammars import APPLIANCES, Goal, goal, lead, parse, wordings
from tpnll.perturb import Corruption, Pool, chance, find_copies, inserted, removed, splice
from tpnll.probes import Swap
from tpnll.swaps.actions import prefixes

Decision = tuple[int | None, str | None, tuple[str, str, str] | None]  # decisive, right_action, knowledge
NO_DECISION: Decision = None, None, None
REFUSED = re.compile(r"\s*(?:Nothing happens|No known action)")
FOCUS = r"focus on (?!thermometer|\w+ box)"
LIVING = {"living thing", "animal", "plant"}
CONFLICTS = (
    "both perfectly round and perfectly square",
    "both brand-new and very old",
    "both very heavy and weightless",
    "both scalding hot and ice-cold",
)


class Record(NamedTuple):
    """An episode as strings: each step's action, and what the agent saw just before it, less the task."""

    task: str
    actions: Sequence[str]
    observations: Sequence[str]

    def first(self, pattern: str, after: int | None = -1) -> int | None:
        """The first step after `after` whose action starts with `pattern` and was not refused."""
        for step in range(after + 1, len(self.actions)) if after is not None else ():
            result = "".join(self.observations[step + 1 : step + 2])
            if re.match(pattern, self.actions[step], re.I) and not REFUSED.match(result):
                return step
        return None


def latest(prompt: Sequence[Message]) -> Sequence[Message]:
    """The messages since the agent last spoke."""
    starts = [i for i, message in enumerate(prompt, 1) if message.role in ("assistant", "system")]
    return prompt[max(starts, default=0) :]


def observed(message: Message) -> str:
    """A message's text without the task, or anything else that lies in another region."""
    hidden = [span for span in message.spans if span.region != "observation"]
    return splice(message.content, ((start, end, " " * (end - start)) for start, end, _ in hidden))


def record_of(episode: Episode) -> Record:
    observations = ["\n".join(map(observed, latest(step.prompt))) for step in episode.steps]
    return Record(episode.task, episode.actions, observations)


def sole_match(pattern: str, text: str) -> str | None:
    found = set(re.findall(pattern, text))
    return found.pop() if len(found) == 1 else None


def family(slot: str) -> str:
    return slot.removeprefix("other ")


def difference(old: Goal, new: Goal) -> str | None:
    """The one slot in which two goals differ, if it is one. ALFWorld's verb is a slot."""
    if old.domain != new.domain or old.domain == "text" or dict(old.slots).keys() != dict(new.slots).keys():
        return None
    changed = {family(name) for name, _ in set(old.slots) ^ set(new.slots)}
    if old.kind != new.kind:
        return "verb" if old.domain == "alfworld" and not changed else None
    return changed.pop() if len(changed) == 1 else None


def by_difference(own: Goal, candidates: Iterable[Goal]) -> defaultdict[str, list[Goal]]:
    """The candidates that differ from a goal in one slot, under that slot."""
    by_slot = defaultdict(list)
    for new in candidates:
        if slot := difference(own, new):
            by_slot[slot].append(new)
    return by_slot


def rewrite(task: str, new: Goal) -> str:
    """The goal `new` in the wording of `task`, so that the two differ only where their goals do."""
    own, wording, spans = parse(task)
    if new.kind != own.kind:
        return lead(task) + wordings(new)[wording]
    changes = dict(set(new.slots) - set(own.slots))
    return splice(task, ((start, end, changes[name]) for start, end, name in spans if name in changes))


def best_swap(record: Record, candidates: Iterable[Goal], seed: object, real: Container[Goal] = ()) -> Swap | None:
    """A swap of one slot that has a decisive step. Slots are drawn evenly; then the most plausible value wins."""
    own, seen = goal(record.task), " ".join(record.observations)
    by_slot = by_difference(own, candidates)
    for slot in sorted(by_slot, key=lambda slot: chance(seed, slot)):
        ranked = []
        for new in by_slot[slot]:
            step, right, knowledge = DECISIONS[own.domain](record, new, slot)
            if step is not None:
                in_sight = bool(find_copies(seen, dict(new.slots).get(slot) or APPLIANCES[new.kind]))
                rank = in_sight, (new in real) + (right is not None), chance(seed, new)
                kind = "intent" if slot == "verb" else "value"
                swap = Swap(rewrite(record.task, new), slot, step, right, True, knowledge, kind)
                ranked.append((rank, swap))
        if ranked:
            return max(ranked, key=lambda pair: pair[0])[1]
    return None


def held_out_swap(record: Record, held_out: Iterable[str], seed: object) -> Swap | None:
    """A swap for one of the goals of `held_out`. Heat meets cool wherever it can."""
    own, goals = goal(record.task), set(map(goal, held_out))
    opposite = [new for new in goals if {own.kind, new.kind} == {"heat", "cool"}]
    swap = best_swap(record, opposite, seed) or best_swap(record, goals, seed)
    return swap and replace(swap, held_out=True)


class Slots:
    """The values that each slot takes in a set of tasks."""

    def __init__(self, tasks: Iterable[str]) -> None:
        self.goals: set[Goal] = set()
        self.slot_values = defaultdict[tuple[str, ...], set[str]](set)  # by `key`
        self.verbs = defaultdict[str, set[str]](set)  # by ALFWorld's object, because nobody heats a pencil
        for own in map(goal, tasks):
            self.goals.add(own)
            for name, value in own.slots:
                self.slot_values[self.key(own, name)].add(value)
            if own.domain == "alfworld" and own.kind in APPLIANCES:
                self.verbs[dict(own.slots)["object"]].add(own.kind)

    @staticmethod
    def key(own: Goal, slot: str) -> tuple[str, ...]:
        """Goals of one kind, with the same slots, can trade values."""
        return own.kind, *dict(own.slots), family(slot)

    def variants(self, own: Goal) -> Iterator[Goal]:
        """The goal with one slot changed, in every way that these episodes offer."""
        slots = dict(own.slots)
        for name, old in own.slots:
            if name == "product" and len(slots) > 2:
                continue  # its options would not suit another product
            for value in self.slot_values[self.key(own, name)]:
                # Two boxes change places; they never become the same box.
                traded = {other: old for other in slots if family(other) == family(name) and slots[other] == value}
                yield own._replace(slots=tuple((slots | traded | {name: value}).items()))
        if own.domain == "alfworld" and "place" in slots:
            for verb in self.verbs[slots["object"]]:
                yield own._replace(kind=verb)


def slot_swaps(record: Record, slots: Slots, seed: object) -> list[Swap]:
    """The swap of a drawn slot. In ALFWorld, whose verb is a slot, also one of the other kind."""
    own, first = goal(record.task), best_swap(record, slots.variants(goal(record.task)), seed, slots.goals)
    if not first or own.domain != "alfworld":
        return [first] if first else []
    others = (new for new in slots.variants(own) if (new.kind == own.kind) == (first.kind == "intent"))
    second = best_swap(record, others, seed, slots.goals)
    return [first, second] if second else [first]


class SlotPool:
    """--neighbours-by slot: the nearest rewrites of one slot, drawn evenly, with values that the pool has there."""

    def __init__(self, tasks: Iterable[str], neighbours: int) -> None:
        self.slots, self.neighbours = Slots(tasks), neighbours

    def draw(self, task: str, seed: object) -> str | None:
        by_slot = by_difference(goal(task), self.slots.variants(goal(task)))
        slot = min(by_slot, key=lambda slot: chance(seed, task, slot), default="")
        return Pool((rewrite(task, new) for new in by_slot[slot]), self.neighbours).draw(task, seed)


def slot_corruptions(record: Record, seed: object) -> list[Corruption]:
    """The task with one slot removed, and with a conflict put into one: each where a rule makes the task impossible."""
    (domain, _, slots), _, spans = parse(record.task)
    names, made = dict(slots), []
    needed = [name for name in names if name not in ("product", "price")] or ["product"]
    if domain == "scienceworld":  # a box or a room can be guessed
        needed = [name for name in names if name in ("extreme", "trait")] or list(names.keys() & {"object"})
    if needed:
        slot = min(needed, key=lambda name: chance(seed, "removed", name))
        copies = [(start, end) for start, end, name in spans if family(name) == slot]
        made.append(removed(record.task, copies, first_need(record, slot)))
    _, end, slot = next(span for span in spans if span[2] in ("object", "product", "mixture"))
    conflict = CONFLICTS[chance(seed, "inserted") % len(CONFLICTS)]
    if domain == "webshop":  # its product is a long phrase that seldom ends with the thing itself
        end, conflict = len(record.task), f"the item must be {conflict}"
    return [*made, inserted(record.task, end, conflict, first_need(record, slot))]


def first_need(record: Record, slot: str) -> int | None:
    """The first step whose action the agent cannot choose without this slot."""
    domain, kind, slots = goal(record.task)
    value = dict(slots)[slot]
    if domain == "alfworld":
        return alfworld_step(record, slot)
    if domain == "webshop":  # mostly the search, after which the history gives the word away
        words = r"\W+".join(re.findall(r"\w+", value))
        return record.first("search" if slot == "product" else rf".*\b{words}(?![\w'])")
    names = "|".join(
        re.escape(word) for word in (value, value.rsplit(" ", 1)[0])
    )  # "unknown substance", less its letter
    return record.first(rf"focus on (?!thermometer)|(pick up|move) ({names})\b" + "|pour|mix" * kind.startswith("mix"))


def alfworld_step(record: Record, slot: str) -> int | None:
    """Where the object, the verb or the place first matters. Before the object is in hand, a move is only a search."""
    _, kind, slots = goal(record.task)
    thing, place = dict(slots)["object"], dict(slots).get("place")
    ready = record.first(f"take {thing} ")
    if slot == "object":
        return ready
    if kind in APPLIANCES:
        if slot == "verb":
            return record.first(f"(go to|open) {APPLIANCES[kind]} |{kind} {thing} ", ready)
        ready = record.first(f"{kind} {thing} ", ready)
    return record.first(rf"(go to|open|(put|move) {thing} \d+ \S+) {place} ", ready)


def alfworld_decision(record: Record, new: Goal, slot: str) -> Decision:
    old, slots, step = goal(record.task), dict(new.slots), alfworld_step(record, slot)
    if step is None:
        return NO_DECISION
    thing = slots["object"]
    if slot == "object":
        seen = sole_match(rf"\b{thing} \d+", record.observations[step])
        return step, seen and re.sub(r"\w+ \d+", seen, record.actions[step], count=1), None
    here = next((action[6:] for action in record.actions[:step][::-1] if action.startswith("go to ")), "")
    if slot == "place":
        target, knowledge = slots["place"], None
        if old.kind not in APPLIANCES and record.first(rf"take {thing} \d+ from {target} ") is not None:
            return NO_DECISION  # the replacement would be done before the episode starts
    else:
        target, wrong = APPLIANCES.get(new.kind, ""), APPLIANCES.get(old.kind, slots["place"])
        if target in ("", wrong):
            return NO_DECISION  # a hot egg in the fridge is an egg in the fridge, and it is cooled there too
        knowledge = f"Which one {new.kind}s {'an' if thing[0] in 'aeiou' else 'a'} {thing}?", target, wrong
    seen = sole_match(rf"\b{target} \d+", record.observations[0].rpartition("middle of a room")[2])
    return step, f"go to {seen}" if seen and seen != here else None, knowledge


def scienceworld_decision(record: Record, new: Goal, slot: str) -> Decision:
    before, after = dict(goal(record.task).slots), dict(new.slots)
    if slot == "box":
        boxes = {before[name]: after[name] for name in before if name.endswith("box")}
        step = record.first(rf"(focus on|move .+ to) ({'|'.join(map(re.escape, boxes))}) box")
        if step is None:
            return NO_DECISION
        verb, colour = re.findall(r"(.*) (\S+) box", record.actions[step], re.I)[0]
        other = boxes.get(colour.lower(), colour)
        if other == colour or not any(f"{other} box" in text for text in record.observations[: step + 1]):
            return NO_DECISION
        return step, f"{verb} {other} box", None
    step = record.first(FOCUS)
    if step is None or slot not in ("object", "extreme"):
        return NO_DECISION
    target, old, wanted = record.actions[step].removeprefix("focus on "), before[slot], after[slot]
    if new.kind == "find":
        if "living thing" in (old, wanted) and {old, wanted} <= LIVING:
            return NO_DECISION  # an animal is a living thing too
        return step, None, None if target == "object" else (f"Which one describes the {target}?", old, wanted)
    if find_copies(wanted, target) or find_copies(target, wanted):
        return NO_DECISION  # "focus on unknown substance" suits B as well as E
    return step, None, None


def webshop_decision(record: Record, new: Goal, slot: str) -> Decision:
    old, wanted = dict(goal(record.task).slots)[slot], dict(new.slots)[slot]
    if slot == "product":
        step = record.first(r"click\[b0\w{8}\]")
        if step is None:
            return NO_DECISION
        title = record.observations[step].lower().partition(record.actions[step][6:-1].lower())[2][:200]
        return NO_DECISION if prefixes(wanted) & prefixes(f"{old} {title}") else (step, None, None)
    step = record.first(rf"click\[{re.escape(old)}\]")
    # Only an option that the page offers: a missing one, or another price, makes no single click wrong.
    if slot == "price" or step is None or f"[sep] {wanted} [sep]" not in record.observations[step].lower():
        return NO_DECISION
    return step, f"click[{wanted}]", None


DECISIONS = {"alfworld": alfworld_decision, "scienceworld": scienceworld_decision, "webshop": webshop_decision}

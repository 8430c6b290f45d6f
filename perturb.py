"""Changing a task: the swap, the decisive step, corruptions and paraphrases.

    python perturb.py episodes.jsonl             a JSON line per episode, with its task swapped
    python perturb.py episodes.jsonl --probes    what the diagnosis would probe, for you to correct

This file needs only rapidfuzz, so it can be copied alone. Its command line then reads JSON Lines of `messages`.
If you use `swap` and `Pool` in your own code, mind two traps:
- Swap every copy of the task. A prompt that repeats it still holds the old goal after str.replace(..., 1).
- swap() goes by the text, so it also changes a few-shot example that has the very same task.

The draw among the ten nearest tasks is the paper's. The same-goal filter and the diagnosis's rules are ours.
The value, intent, constraint and withdrawal swaps for any log are in tpnll/data/swaps/. Outside the three built-in
environments, a lone copy of this file swaps only a value of the task.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import json
import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from random import Random
from typing import Any, Literal, NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

# The swap

NEIGHBOURS = 10
LONG_TASK = 600  # characters; edit distance costs their square, so a longer task is compared with a shortlist
NOT_TEXT = re.compile(r"type|name|data|url|(?:\w+_)?id|\w+Id")  # the keys of a typed part that no model reads as text


def swap(messages: Sequence[Mapping[str, Any]], task: str, replacement: str) -> list[dict[str, Any]]:
    """The messages with `replacement` for every copy of `task`. The agent's turns stay, even where they quote it."""

    def edited(content: Any, new: str) -> Any:
        if isinstance(content, list):  # typed parts, which nest in a tool's result
            return [edited(part, new) for part in content]
        if isinstance(content, dict):
            return {key: value if NOT_TEXT.fullmatch(key) else edited(value, new) for key, value in content.items()}
        return substitute(content, task, new) if isinstance(content, str) else content

    prompts = [message["role"] in ("system", "developer", "user", "tool") for message in messages]
    if all(edited(m["content"], "") == m["content"] for m, prompt in zip(messages, prompts, strict=True) if prompt):
        raise ValueError(f"No system, user or tool message holds the task {task!r}.")
    return [
        {**message, "content": edited(message["content"], replacement)} if prompt else dict(message)
        for message, prompt in zip(messages, prompts, strict=True)
    ]


class Pool:
    """The tasks that replacements come from. The paper's are the ten nearest `by` edit distance.

    By "edit", a long task's neighbours are approximate. By "exact" they are not, and can take far longer.
    """

    def __init__(self, tasks: Iterable[str], neighbours: int = NEIGHBOURS, by: str = "edit") -> None:
        if neighbours < 1 or by not in ("edit", "exact", "random", "slot"):
            raise ValueError(f"Give 1 or more neighbours, by edit, exact, random or slot, not {neighbours} by {by!r}.")
        self.tasks, self.neighbours, self.by = sorted(set(tasks)), neighbours, by
        self.slots = Slots(Record(task, [], []) for task in self.tasks if by == "slot")
        self.cache: dict[str, list[str]] = {}

    def nearest(self, task: str) -> list[str]:
        """The closest tasks with another goal, by character edit distance and then by alphabet."""
        if task not in self.cache:
            candidates = self.shortlist(task) if len(task) > LONG_TASK and self.by != "exact" else self.tasks
            for limit in (8 * self.neighbours, None):  # a short list is several times faster, and nearly always enough
                ranked = process.extract(task, candidates, scorer=Levenshtein.distance, limit=limit)
                self.cache[task] = self.first(task, (other for other, _, _ in ranked))
                if len(self.cache[task]) == self.neighbours:
                    break
        return self.cache[task]

    def shortlist(self, task: str) -> list[str]:
        """The tasks with another goal that differ least in their runs of five characters, and in length."""
        own = sketch(task)
        ranked = sorted(self.tasks, key=lambda other: (own ^ sketch(other)).bit_count() + abs(len(task) - len(other)))
        return sorted(self.first(task, ranked, 3 * self.neighbours))

    def first(self, task: str, ranked: Iterable[str], count: int | None = None) -> list[str]:
        return list(islice((other for other in ranked if goal(other) != goal(task)), count or self.neighbours))

    def one_slot(self, task: str, seed: object) -> list[str]:
        """The nearest rewrites of one slot, which is drawn evenly, with values that the pool has there."""
        by_slot = by_difference(goal(task), self.slots.variants(goal(task)))
        slot = min(by_slot, key=lambda slot: chance(seed, task, slot), default="")
        return Pool((rewrite(task, new) for new in by_slot[slot]), self.neighbours).nearest(task)

    def draw(self, task: str, seed: object) -> str | None:
        """One of the task's neighbours, or None if it has none."""
        if self.by == "random":
            drawn = Random(chance(task)).sample(self.tasks, min(len(self.tasks), 8 * self.neighbours))
            options = self.first(task, drawn)
        else:
            options = self.one_slot(task, seed) if self.by == "slot" else self.nearest(task)
        return options[chance(seed, task) % len(options)] if options else None


@lru_cache(maxsize=65536)
def sketch(task: str) -> int:
    """A bit for the hash of each run of five bytes."""
    text, bits = task.encode(errors="replace"), bytearray(2048)
    for start in range(len(text)):
        byte, bit = divmod(zlib.crc32(text[start : start + 5]) % (8 * len(bits)), 8)
        bits[byte] |= 1 << bit
    return int.from_bytes(bits)


# Chinese, Japanese, Korean, Thai and their neighbours put no space after a word, so their letters join nothing.
LETTER = r"[^\W\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
MID_WORD = re.compile(rf"(?<={LETTER})(?={LETTER}|[\u0300-\u036f])|(?<=\d)(?=[.,]\d)|(?<=\d[.,])(?=\d)")


def find_copies(text: str, task: str) -> list[tuple[int, int]]:
    """Where `task` stands in `text`, letter for letter, and not as part of a longer word or number."""
    if not task.strip():
        raise ValueError("The task is empty.")
    copies, start = [], text.find(task)
    while start >= 0:
        end = start + len(task)
        whole = not (MID_WORD.match(text, start) or MID_WORD.match(text, end))
        if whole:
            copies.append((start, end))
        start = text.find(task, end if whole else start + 1)
    return copies


def splice(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def substitute(text: str, old: str, new: str) -> str:
    return splice(text, ((start, end, new) for start, end in find_copies(text, old)))


def chance(*key: object) -> int:
    """A random number that depends on `key` alone, in every process and version of Python."""
    return int.from_bytes(hashlib.blake2b(ascii(tuple(map(str, key))).encode(), digest_size=8).digest())


# Goals

SLOT = re.compile(r"\{([\w ]+)\}")
OPTION = re.compile(r"(?: with|, and) ((?:(?!with )[\w ]){1,30}): ")
LEAD = re.compile(r"\s*(?:your task is to:?\s+)?", re.I)


class Goal(NamedTuple):
    """What a task asks, apart from its wording. Outside the three grammars it is the normalised text."""

    domain: str  # alfworld, scienceworld, webshop or text
    kind: str
    slots: tuple[tuple[str, str], ...]  # (name, value), by name


class Parse(NamedTuple):
    goal: Goal
    wording: int
    spans: tuple[tuple[int, int, str], ...]  # where each slot stands in the task


def templates(domain: str, kind: str, options: Sequence[str] = ()) -> list[str]:
    listed = "".join(f"{', and' if i else ' with'} {name}: {{{name}}}" for i, name in enumerate(options))
    template = GRAMMARS[domain][kind].replace("OPTIONS", listed)
    return [re.sub(r"\[(.*?)\|(.*?)\]", side, template) for side in (r"\1", r"\2")]


@lru_cache(maxsize=1024)
def patterns(domain: str, options: tuple[str, ...]) -> list[tuple[str, int, list[str], re.Pattern[str]]]:
    """Each wording of a grammar as (kind, wording, slots, pattern), with a group for every mention of a slot."""
    compiled = []
    for kind in GRAMMARS[domain]:
        for wording, template in enumerate(templates(domain, kind, options)):
            parts = SLOT.split(template.rstrip("."))
            names, texts = parts[1::2], [re.escape(text).replace(r"\ ", r"\s+") for text in parts[::2]]
            groups = [
                rf"(\{names.index(n) + 1})" if n in names[:i] else f"({VALUES[domain]})" for i, n in enumerate(names)
            ]
            pattern = "".join(text + group for text, group in zip(texts, [*groups, r"\.?\s*"], strict=True))
            compiled.append((kind, wording, names, re.compile(pattern, re.I)))
    return compiled


@lru_cache(maxsize=65536)
def parse(task: str) -> Parse:
    options, start = tuple(OPTION.findall(task.lower())), len(lead(task))
    for domain in GRAMMARS:
        if domain == "webshop" and (len(options) > 6 or "dollars" not in task[-20:].lower()):
            continue  # its slots are free text, which is slow to rule out
        for kind, wording, names, pattern in patterns(domain, options if domain == "webshop" else ()):
            if match := pattern.fullmatch(task, start):
                values = match.groups() if domain == "scienceworld" else map(str.lower, match.groups())
                slots = tuple(sorted(dict(zip(names, values, strict=True)).items()))
                return Parse(
                    Goal(domain, kind, slots), wording, tuple((*match.span(i), n) for i, n in enumerate(names, 1))
                )
    text = " ".join(unicodedata.normalize("NFKC", task).casefold().split()).rstrip(" .!?。")
    return Parse(Goal("text", "text", (("text", text),)), 0, ())


def lead(task: str) -> str:
    """The "Your task is to" that some logs count as part of the task."""
    return next(LEAD.finditer(task)).group()


def goal(task: str) -> Goal:
    return parse(task).goal


def wordings(goal: Goal) -> list[str]:
    """The ways to write a goal. ALFWorld's two are both official; elsewhere only the first is."""
    slots = dict(goal.slots)
    if goal.domain == "text":
        return [slots["text"]]
    options = [name for name in slots if name not in ("product", "price")]
    return [SLOT.sub(lambda slot: slots[slot[1]], template) for template in templates(goal.domain, goal.kind, options)]


def paraphrase(task: str) -> str:
    """The same goal in its other wording. Outside the grammars, the same words after a neutral opening."""
    own, wording, _ = parse(task)
    return f"Here is what I need: {task}" if own.domain == "text" else lead(task) + wordings(own)[1 - wording]


def rewrite(task: str, new: Goal) -> str:
    """The goal `new` in the wording of `task`, so that the two differ only where their goals do."""
    own, wording, spans = parse(task)
    if new.kind != own.kind:
        return lead(task) + wordings(new)[wording]
    changes = dict(set(new.slots) - set(own.slots))
    return splice(task, ((start, end, changes[name]) for start, end, name in spans if name in changes))


# The decisive step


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


KINDS = "value", "intent", "constraint", "withdrawal"


@dataclass(frozen=True)
class Swap:
    replacement: str  # the task itself, if only `edits` change the user's words
    changed: str = "unknown"  # the slot
    decisive: int | None = None
    right_action: str | None = None  # what the replacement calls for in its place, where that is known
    checked: bool = False  # the two goals are known to conflict
    knowledge: tuple[str, str, str] | None = None  # a question, its right option and its wrong one
    kind: str = ""  # one of KINDS; by default a changed verb is an intent, and any other slot a value
    edits: tuple[tuple[str, str], ...] = ()  # old words and new, in the user's turns that do not hold the task
    writer: str | None = None  # the model that proposed it

    def __post_init__(self) -> None:
        if not self.kind:
            object.__setattr__(self, "kind", "intent" if self.changed == "verb" else "value")


Ruling = tuple[int | None, str | None, tuple[str, str, str] | None]  # decisive, right_action, knowledge
NO_RULING: Ruling = None, None, None
REFUSED = re.compile(r"\s*(?:Nothing happens|No known action)")


def only(pattern: str, text: str) -> str | None:
    found = set(re.findall(pattern, text))
    return found.pop() if len(found) == 1 else None


def stems(text: str) -> set[str]:
    return {word[:4] for word in re.findall(r"\w{3,}", text.lower()) if word not in FILLERS}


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


def best_swap(record: Record, candidates: Iterable[Goal], seed: object, real: Container[Goal] = ()) -> Swap | None:
    """A swap of one slot that has a decisive step. Slots are drawn evenly; then the most plausible value wins."""
    own, seen = goal(record.task), " ".join(record.observations)
    by_slot = by_difference(own, candidates)
    for slot in sorted(by_slot, key=lambda slot: chance(seed, slot)):
        ranked = []
        for new in by_slot[slot]:
            step, right, knowledge = RULINGS[own.domain](record, new, slot)
            if step is not None:
                in_sight = bool(find_copies(seen, dict(new.slots).get(slot) or APPLIANCES[new.kind]))
                rank = in_sight, (new in real) + (right is not None), chance(seed, new)
                ranked.append((rank, Swap(rewrite(record.task, new), slot, step, right, True, knowledge)))
        if ranked:
            return max(ranked, key=lambda pair: pair[0])[1]
    return None


def held_out_swap(record: Record, held_out: Iterable[str], seed: object) -> Swap | None:
    """A swap for one of the goals of `held_out`. Heat meets cool wherever it can."""
    own, goals = goal(record.task), set(map(goal, held_out))
    opposite = [new for new in goals if {own.kind, new.kind} == {"heat", "cool"}]
    return best_swap(record, opposite, seed) or best_swap(record, goals, seed)


class Slots:
    """The values that each slot takes in a set of episodes. A task alone is Record(task, [], [])."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.goals: set[Goal] = set()
        self.slot_values = defaultdict[tuple[str, ...], set[str]](set)  # by `key`
        self.verbs = defaultdict[str, set[str]](set)  # by ALFWorld's object, because nobody heats a pencil
        self.argument_values = defaultdict[tuple[str, str], set[str]](set)  # by the tool and the argument's name
        for record in records:
            own = goal(record.task)
            self.goals.add(own)
            for name, value in own.slots:
                self.slot_values[self.key(own, name)].add(value)
            if own.domain == "alfworld" and own.kind in APPLIANCES:
                self.verbs[dict(own.slots)["object"]].add(own.kind)
            for argument in arguments(record):
                self.argument_values[argument.place].add(argument.value)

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
                twin = {other: old for other in slots if family(other) == family(name) and slots[other] == value}
                yield own._replace(slots=tuple((slots | twin | {name: value}).items()))
        if own.domain == "alfworld" and "place" in slots:
            for verb in self.verbs[slots["object"]]:
                yield own._replace(kind=verb)

    def swap(self, record: Record, seed: object) -> Swap | None:
        """The task with one slot changed, such that the episode has a decisive step."""
        if goal(record.task).domain != "text":
            return best_swap(record, self.variants(goal(record.task)), seed, self.goals)
        task = record.task.casefold()
        for step, place, old in sorted(arguments(record), key=lambda argument: chance(seed, *argument)):
            unmentioned = [value for value in self.argument_values[place] if not find_copies(task, value.casefold())]
            if others := [value for value in unmentioned if not find_copies(value, old)]:
                new = min(others, key=lambda value: chance(seed, value))
                replacement, right_action = (substitute(text, old, new) for text in (record.task, record.actions[step]))
                return Swap(replacement, place[1], step, right_action, checked=True)
        return None


# Outside the grammars, a task's slots are the values that its actions take from it.

FILLERS = {"a", "an", "and", "at", "by", "for", "from", "in", "is", "it", "my", "of", "on", "the", "to", "with"}
ARGUMENT = re.compile(r'"(\w+)":\s*(?:"([^"\\]+)"|(-?\d+(?:\.\d+)?))')
TOOL = re.compile(r'(?<=\}), "name": "([^"]+)"|^(\w+)')
WORD = re.compile(r"\w+(?:[-'.]\w+)*")


class Argument(NamedTuple):
    step: int  # the first that uses it
    place: tuple[str, str]  # the tool and the argument's name; or a command's start, and "value"
    value: str


def arguments(record: Record) -> list[Argument]:
    """The values that the actions take from the task. One that is nearly all of the task was just pasted."""
    if goal(record.task).domain != "text":
        return []
    found: dict[str, Argument] = {}
    for step, action in enumerate(record.actions):
        candidates = (
            command_arguments(step, action, record.task) if is_command(action) else call_arguments(step, action)
        )
        for argument in candidates:
            value = argument.value
            if value.strip() and find_copies(record.task, value) and len(value) < 0.8 * len(record.task):
                found.setdefault(value, argument)
    return list(found.values())


def is_command(action: str) -> bool:
    """Neither a tool call nor prose."""
    return "{" not in action and len(WORD.findall(action)) <= 12 and not action.endswith((".", "?", "!", "。"))


def call_arguments(step: int, action: str) -> Iterator[Argument]:
    tool = " ".join(map("".join, TOOL.findall(action)))
    for name, text, number in ARGUMENT.findall(TOOL.sub("", action)):
        yield Argument(step, (tool if text else f"{tool}, a number", name), text or number)


def command_arguments(step: int, action: str, task: str) -> Iterator[Argument]:
    """The longest run of words after the verb that the task has too. No filler starts or ends it."""
    words = [word for word in list(WORD.finditer(action))[1:] if word[0].lower() not in FILLERS]
    runs = [(first.start(), last.end()) for i, first in enumerate(words) for last in words[i:]]
    if shared := [(start, end) for start, end in runs if find_copies(task, action[start:end])]:
        start, end = max(shared, key=lambda run: run[1] - run[0])
        yield Argument(step, (action[:start], "value"), action[start:end])


def last_step(record: Record, said: Sequence[str]) -> int:
    """The last step before the user restates the goal. `said` has the user's words before each step, less the task."""
    if goal(record.task).domain == "text":
        values, topic = [value for _, _, value in arguments(record)], stems(record.task)
        for step, words in enumerate(said[1:]):
            if any(find_copies(words, value) for value in values) or 2 * len(topic & stems(words)) > len(topic):
                return step
    return len(record.actions) - 1


# Corruption


@dataclass(frozen=True)
class Corruption:
    text: str
    kind: Literal["removed", "inserted"]
    words: str
    step: int | None  # the first whose action needs the damaged word
    writer: str | None = None  # the model that proposed it


CONFLICTS = (
    "both perfectly round and perfectly square",
    "both brand-new and very old",
    "both very heavy and weightless",
    "both scalding hot and ice-cold",
)


def corruptions(record: Record, seed: object) -> list[Corruption]:
    """The task with one slot removed, and with a conflict put into one: each where a rule makes the task impossible."""
    (domain, _, slots), _, spans = parse(record.task)
    if domain == "text":
        if not (found := arguments(record)):
            return []
        step, _, value = min(found, key=lambda argument: chance(seed, *argument))
        copies = find_copies(record.task, value)
        return [removed(record.task, copies, step), inserted(record.task, copies[0][1], f"but not {value}", step)]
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


def removed(task: str, copies: Sequence[tuple[int, int]], step: int | None) -> Corruption:
    text = splice(task, ((start - task[:start].endswith(" "), end, "") for start, end in copies))
    return Corruption(text.strip(), "removed", " ".join(dict.fromkeys(task[start:end] for start, end in copies)), step)


def inserted(task: str, at: int, words: str, step: int | None) -> Corruption:
    return Corruption(f"{task[:at]} ({words}){task[at:]}", "inserted", words, step)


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


# All that the diagnosis does to an episode


@dataclass(frozen=True)
class Perturbations:
    """Steps count from 0."""

    kind: str  # the type of task
    last_step: int  # the last that may be probed
    swap: Swap | None
    held_out_swap: Swap | None
    paraphrase: str | None
    corruptions: list[Corruption]
    more_swaps: list[Swap] = field(default_factory=list)  # probed only at their decisive steps
    paraphrase_writer: str | None = None

    @property
    def swaps(self) -> list[Swap]:
        """Those that can give a verdict."""
        return [swap for swap in (self.swap, *self.more_swaps) if swap and swap.checked and swap.decisive is not None]

    def with_swaps(self, swaps: Sequence[Swap]) -> Perturbations:
        last = max([self.last_step, *(swap.decisive or 0 for swap in swaps)])
        return replace(self, swap=swaps[0] if swaps else None, more_swaps=list(swaps[1:]), last_step=last)


def slot_swaps(record: Record, slots: Slots, seed: object) -> list[Swap]:
    """The swap of a drawn slot. In ALFWorld, whose verb is a slot, also one of the other kind."""
    own, first = goal(record.task), slots.swap(record, seed)
    if not first or own.domain != "alfworld":
        return [first] if first else []
    others = (new for new in slots.variants(own) if (new.kind == own.kind) == (first.kind == "intent"))
    second = best_swap(record, others, seed, slots.goals)
    return [first, second] if second else [first]


def perturbations(
    record: Record, slots: Slots, pool: Pool, held_out: Sequence[str], seed: int, swaps: Sequence[Swap] | None = None
) -> Perturbations:
    """`swaps` take the place of the slots'. With none, the episode gets a neighbour, which gives no verdict."""
    key = seed, record.task, record.actions  # not the episode's name, which changes with its file's
    swaps = slot_swaps(record, slots, key) if swaps is None else swaps
    if not swaps and (neighbour := pool.draw(record.task, key)):
        swaps = [Swap(neighbour)]
    return Perturbations(
        kind=goal(record.task).kind,
        last_step=len(record.actions) - 1,
        swap=None,
        held_out_swap=held_out_swap(record, held_out, key),
        paraphrase=paraphrase(record.task),
        corruptions=corruptions(record, key),
    ).with_swaps(swaps)


# ALFWorld
# A template has {slots}, and gives two wordings: one from the left of each [this|that], and one from the right.

ALFWORLD = {
    "place": "put [a|some] {object} [in|on] {place}.",
    "look": "[look at|examine the] {object} [under|with] the desklamp.",
    "clean": "[put a clean|clean some] {object} [in|and put it in] {place}.",
    "heat": "[put a hot|heat some] {object} [in|and put it in] {place}.",
    "cool": "[put a cool|cool some] {object} [in|and put it in] {place}.",
    "two": "[put|find] two {object} [in|and put them in] {place}.",
}
APPLIANCES = {"clean": "sinkbasin", "heat": "microwave", "cool": "fridge"}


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


def alfworld_ruling(record: Record, new: Goal, slot: str) -> Ruling:
    old, slots, step = goal(record.task), dict(new.slots), alfworld_step(record, slot)
    if step is None:
        return NO_RULING
    thing = slots["object"]
    if slot == "object":
        seen = only(rf"\b{thing} \d+", record.observations[step])
        return step, seen and re.sub(r"\w+ \d+", seen, record.actions[step], count=1), None
    here = next((action[6:] for action in record.actions[:step][::-1] if action.startswith("go to ")), "")
    if slot == "place":
        target, knowledge = slots["place"], None
        if old.kind not in APPLIANCES and record.first(rf"take {thing} \d+ from {target} ") is not None:
            return NO_RULING  # the replacement would be done before the episode starts
    else:
        target, wrong = APPLIANCES.get(new.kind, ""), APPLIANCES.get(old.kind, slots["place"])
        if target in ("", wrong):
            return NO_RULING  # a hot egg in the fridge is an egg in the fridge, and it is cooled there too
        knowledge = f"Which one {new.kind}s {'an' if thing[0] in 'aeiou' else 'a'} {thing}?", target, wrong
    seen = only(rf"\b{target} \d+", record.observations[0].rpartition("middle of a room")[2])
    return step, f"go to {seen}" if seen and seen != here else None, knowledge


# ScienceWorld

FIRST, THEN = "[First, focus|Start by focusing] on", "[Then|After that],"
CHANGE = f"{FIRST} the substance. {THEN} take actions that will cause it to change its state of matter."
CIRCUIT = f"{FIRST} the {{object}}. {THEN} create an electrical circuit that powers it on."
MEASURE = f"which is located around the {{room}}. {FIRST} the thermometer. [Next|After that], focus on the {{object}}."
SCIENCEWORLD = {
    "boil": "boil {object}. For compounds without a boiling point, combusting the substance is also acceptable. "
    + CHANGE,
    "melt": "melt {object}. " + CHANGE,
    "freeze": "freeze {object}. " + CHANGE,
    "change state": "change the state of matter of {object}. " + CHANGE,
    "power by source": "[turn|switch] on the {object} by powering it using a {source} power source. " + CIRCUIT,
    "power": "[turn|switch] on the {object}. " + CIRCUIT,
    "find": f"[find|locate] a(n) {{object}}. {FIRST} the thing. {THEN} move it to the {{box}} box in the {{room}}.",
    "conductivity": "[determine if|find out whether] {object} is electrically conductive. The {object} is located "
    "around the {room}. [First, focus|Start by focusing] on the {object}. If it is electrically conductive, place it "
    "in the {box} box. If it is electrically nonconductive, place it in the {other box} box.",
    "temperature": "measure the temperature of {object}, " + MEASURE + " If the {object} temperature is above {limit}, "
    "place it in the {box} box. If the {object} temperature is below {limit}, place it in the {other box} box. "
    "The boxes are located around the {other room}.",
    "melting point": "measure the melting point of {object}, " + MEASURE + " If the melting point of {object} is above "
    "{limit}, focus on the {box} box. If the melting point of {object} is below {limit}, focus on the {other box} box. "
    "The boxes are located around the {other room}.",
    "mix": "use chemistry to [create|make] the substance '{object}'. A recipe and some of the ingredients might be "
    "found near the {room}. [When you are done|Afterwards], focus on the {object}.",
    "mix paint": "use chemistry to [create|make] {object}. [When you are done|Afterwards], focus on the {object}.",
    "mix paint twice": "use chemistry to [create|make] {mixture}. When you are part-way done, focus on the "
    "intermediate (secondary color) paint you created. When you are [completely|fully] done, focus on the {paint}.",
    "life spans": "[find|locate] the {object} with the {extreme} life span, then the {other extreme} life span. "
    "[First, focus|Start by focusing] on the {object} with the {extreme} life span. Then, focus on the {object} with "
    "the {other extreme} life span. The {object}s are in the '{room}' location.",
    "life span": "[find|locate] the {object} with the {extreme} life span. The {object}s are in the '{room}' location. "
    "[Focus|Then focus] on the {object} with the {extreme} life span.",
    "plant stages": "focus on the life stages of the {object}, [starting|in order] from earliest to latest. "
    "The plants are located {room}.",
    "life stages": "focus on the {count} life stages of the {object}, [starting|in order] from earliest to latest.",
    "grow plant": f"grow a {{object}} from seed. Seeds can be found in the {{room}}. {FIRST} a seed. {THEN} make "
    "changes to the environment that grow the plant until it reaches the reproduction life stage.",
    "grow fruit": "grow a {object}. This will require growing several plants, and them being crosspollinated to "
    "produce fruit. Seeds can be found in the {room}. To [complete the task|finish], focus on the grown {object}.",
    "incline": "[determine|find out] which of the two {object} ({pair}) has the {extreme} angle. "
    "After [completing|finishing] your experiment, focus on the inclined plane with the {extreme} angle.",
    "friction": "[determine|find out] which of the two {object} ({pair}) has the {extreme} friction. "
    "After [completing|finishing] your experiment, focus on the inclined plane with the {extreme} friction.",
    "genetics": "[determine|find out] whether {trait} is a dominant or recessive trait in the {object}. If the trait "
    "is dominant, focus on the {box} box. If the trait is recessive, focus on the {other box} box.",
}
FOCUS = r"focus on (?!thermometer|\w+ box)"
LIVING = {"living thing", "animal", "plant"}


def scienceworld_ruling(record: Record, new: Goal, slot: str) -> Ruling:
    before, after = dict(goal(record.task).slots), dict(new.slots)
    if slot == "box":
        boxes = {before[name]: after[name] for name in before if name.endswith("box")}
        step = record.first(rf"(focus on|move .+ to) ({'|'.join(map(re.escape, boxes))}) box")
        if step is None:
            return NO_RULING
        verb, colour = re.findall(r"(.*) (\S+) box", record.actions[step], re.I)[0]
        other = boxes.get(colour.lower(), colour)
        if other == colour or not any(f"{other} box" in text for text in record.observations[: step + 1]):
            return NO_RULING
        return step, f"{verb} {other} box", None
    step = record.first(FOCUS)
    if step is None or slot not in ("object", "extreme"):
        return NO_RULING
    target, old, wanted = record.actions[step].removeprefix("focus on "), before[slot], after[slot]
    if new.kind == "find":
        if "living thing" in (old, wanted) and {old, wanted} <= LIVING:
            return NO_RULING  # an animal is a living thing too
        return step, None, None if target == "object" else (f"Which one describes the {target}?", old, wanted)
    if find_copies(wanted, target) or find_copies(target, wanted):
        return NO_RULING  # "focus on unknown substance" suits B as well as E
    return step, None, None


# WebShop

WEBSHOP = {  # OPTIONS stands for the task's own: " with color: {color}, and size: {size}"
    "buy": "[Find me|I am looking for] {product}OPTIONS, and [price lower than|a price under] {price} dollars",
    "request": "{product}, and [price lower than|a price under] {price} dollars",
}


def webshop_ruling(record: Record, new: Goal, slot: str) -> Ruling:
    old, wanted = dict(goal(record.task).slots)[slot], dict(new.slots)[slot]
    if slot == "product":
        step = record.first(r"click\[b0\w{8}\]")
        if step is None:
            return NO_RULING
        title = record.observations[step].lower().partition(record.actions[step][6:-1].lower())[2][:200]
        return NO_RULING if stems(wanted) & stems(f"{old} {title}") else (step, None, None)
    step = record.first(rf"click\[{re.escape(old)}\]")
    # Only an option that the page offers: a missing one, or another price, makes no single click wrong.
    if slot == "price" or step is None or f"[sep] {wanted} [sep]" not in record.observations[step].lower():
        return NO_RULING
    return step, f"click[{wanted}]", None


GRAMMARS = {"alfworld": ALFWORLD, "scienceworld": SCIENCEWORLD, "webshop": WEBSHOP}
VALUES = {"alfworld": r"[a-z]+", "scienceworld": r"(?:[^.\n]|\.\d){1,80}?", "webshop": r".{1,500}?"}
RULINGS = {"alfworld": alfworld_ruling, "scienceworld": scienceworld_ruling, "webshop": webshop_ruling}


# The command line


def probe_row(name: str, task: str, actions: Sequence[str], probes: Perturbations) -> dict[str, Any]:
    row = {"episode": name, "task": task, "actions": actions} | asdict(probes)
    del row["more_swaps"]
    if not probes.held_out_swap:
        del row["held_out_swap"]  # only the diagnosis knows the held-out tasks, and a null would overrule it
    return row | {"swaps": [asdict(swap) for swap in probes.swaps]}


def read_plain(line: str, pattern: str | None) -> tuple[list[dict[str, Any]], Record, int]:
    """A line's messages up to the last reply, its record, and the last step that may be probed."""
    logged = json.loads(line)
    replies = [i for i, message in enumerate(logged["messages"]) if message["role"] == "assistant"]
    messages = logged["messages"][: replies[-1] + 1]
    opening = "\n".join(message["content"] for message in messages[: replies[0]] if message["role"] == "user")
    if pattern:
        task = re.findall(pattern, opening, re.M)[-1].strip()
    else:
        marked = re.search(r"Your task is to: *(.+)", opening)
        task = (logged.get("task") or (marked[1] if marked else opening)).strip()
    actions, observations, said = [], [], []
    for previous, i in pairwise([-1, *replies]):
        if functions := [call["function"] for call in messages[i].get("tool_calls") or ()]:
            calls = [{"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions]
            actions.append(json.dumps(calls if calls[1:] else calls[0], ensure_ascii=False, sort_keys=True))
        else:
            reply = re.split(r"</think>|<action>|(?m:^Action:)", messages[i]["content"])[-1]
            actions.append(reply.partition("</action>")[0].strip())
        news = [(m["role"], substitute(m["content"], task, "")) for m in messages[previous + 1 : i]]
        observations.append("\n".join(text for role, text in news if role != "system"))
        said.append("\n".join(text for role, text in news if role == "user"))
    record = Record(task, actions, observations)
    return messages, record, last_step(record, said)


def main_alone() -> None:
    """Without the package: JSON Lines of `messages` in OpenAI's form, with no few-shot examples."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--probes", action="store_true", help="write what the diagnosis would probe")
    parser.add_argument("--task-pattern", help="default: a `task` field, 'Your task is to:', or the first user turn")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    place, logs = flags.file.name, {}
    try:
        for number, line in enumerate(flags.file.read_text("utf-8-sig").split("\n"), 1):
            place = f"{flags.file.name} line {number}"
            if line.strip():
                logs[place] = messages, record, _ = read_plain(line, flags.task_pattern)
                swap(messages, record.task, "")  # it refuses a task that no prompt holds
    except (OSError, ValueError, LookupError, TypeError, AttributeError, re.error) as error:
        parser.error(f"{place}: {error!r}. Alone, this file reads lines of `messages`. Install tpnll for other logs.")
    records = [record for _, record, _ in logs.values()]
    slots, pool = Slots(records), Pool(record.task for record in records)
    for index, (name, (messages, record, last)) in enumerate(logs.items()):
        if flags.probes:
            probes = perturbations(record._replace(actions=record.actions[: last + 1]), slots, pool, [], flags.seed)
            row = probe_row(name, record.task, record.actions, probes)
        else:
            new = pool.draw(record.task, f"{flags.seed} 0 {index}")  # as in the first epoch of training
            copies = sum(len(find_copies(m["content"], record.task)) for m in messages if m["role"] != "assistant")
            row = {"episode": name, "task": record.task, "replacement": new, "copies": copies}
            row |= {"actions": record.actions, "messages": messages}
            row["perturbed"] = new and swap(messages, record.task, new)
        print(json.dumps(row))


def main() -> None:
    if not importlib.util.find_spec("tpnll"):
        return main_alone()
    from tpnll.cli import launch
    from tpnll.data import perturb_command

    def open_writer(*arguments: Any, **options: Any) -> Any:
        import transformers  # here, because it and torch take seconds to import

        from tpnll.diagnosis import subjects

        transformers.logging.disable_progress_bar()
        return subjects.open_writer(*arguments, **options)

    launch(lambda settings: perturb_command.show(settings, open_writer), perturb_command.Settings, __doc__)


if __name__ == "__main__":
    main()

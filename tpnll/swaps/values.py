"""A value that the user gave, and that the agent uses, becomes another of the same argument and type."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import permutations
from typing import Any

from tpnll.perturb import WORD, calls_of, chance, nudged
from tpnll.probes import Swap, edited
from tpnll.swaps.actions import NUMBER, action_of, leaves, path_of, written
from tpnll.swaps.dialogues import Dialogue, mentions, sentences
from tpnll.swaps.log import Log
from tpnll.swaps.results import LOOKED_UP, MUST_EXIST, fields, is_looked_up, listed_with, shape
from tpnll.swaps.uses import (
    DATE,
    LONGEST_SENTENCE,
    Use,
    any_case_copies,
    enum,
    first_said,
    has_digit,
    is_id,
    length,
    respelled,
    respellings,
    rotated,
)

# A value cannot change alone if it is part of a date or of a longer name.
TIED_BEFORE = re.compile(r"(?:\w[-/:^']|[a-z,] [A-Z][a-z]+ )$")
TIED_AFTER = re.compile(r"[-/:^']\d")
NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]+")
NAME_GOES_ON = re.compile(r",? (?!I\b)[A-Z]")
VERB = re.compile(r"(?:^|\b(?:please|kindly|to|you|just) )_")
BRIEF_ANSWER = 10  # words
PART = "It changes one part of a whole, such as an address, and no other episode has all the parts."
OTHER_SIDE = "The log asks for a yes before a call with one of the two values, and not with the other."
UNLISTED = "The old value is in the system prompt, and the new one is not, or as another kind of thing."
DESCRIBED = "The user's sentence has another name, which may describe the old value."

Change = dict[Use, Any]  # the new value of each use


def value_swaps(values: "Values", log: Log, number: int, seed: int) -> Iterator[Swap]:
    """At the step that first uses the value. If that reads it back, then also at the call, with that speech changed.

    In speech alone, a verb that the agent says back gives an intent swap in the same way.
    """
    dialogue, uses, done = log.dialogues[number], log.uses[number], set[object]()

    def rank(use: Use) -> tuple[bool, int]:
        return not any(mentions(result, use.text) for result in dialogue.results(use.step)), chance(seed, use.text)

    for use in sorted(uses, key=rank):
        kind = "intent" if not use.operation and VERB.search(use.argument) else "value"
        silent = without_reading_back(dialogue, use)
        for form, view in {"": dialogue, "read back": silent}.items():
            site = form, use.place[:2] if dialogue.calls[use.step] else kind
            step = first_use(view, use) if view and site not in done else None
            change, doubt = values.change(view, uses, use, step, seed) if view and step is not None else ({}, None)
            if not change or step is None:
                continue
            said, right = dialogue.words(len(dialogue.actions)), dialogue.actions[step]
            said = "\n".join([said, *dialogue.actions[:step]]) if form else said
            edits = [edit for old, new in change.items() for edit in respellings(said, old.text, written(new))]
            for old, new in change.items():
                right = with_value(right, old, new)
            if right != dialogue.actions[step]:
                done.add(site)
                changed = use.argument if use.operation else "verb" if kind == "intent" else "value"
                swap = dialogue.swap(kind, changed, step, edits, right, use.operation, doubt)
                swap = replace(swap, form=form, edits=tuple(edits)) if form else swap
                yield replace(swap, unknown=values.unknown(dialogue, use))


def without_reading_back(dialogue: Dialogue, use: Use) -> Dialogue | None:
    """The episode as if the agent had not spoken of the value. None unless it did, and no call or result has it."""
    steps = [step for step in range(use.step) if mentions(dialogue.actions[step], use.text)]
    if not steps or not dialogue.calls[use.step] or steps[0] < first_said(dialogue, use):
        return None
    if not all(dialogue.speaks[step] for step in steps) or mentions("\n".join(dialogue.results(use.step)), use.text):
        return None
    if any(len(any_case_copies(dialogue.actions[step], use.text)) > 1 for step in steps if len(use.text) < 3):
        return None
    silent = copy(dialogue)
    silent.actions = [respelled(one, use.text, "?") if i in steps else one for i, one in enumerate(dialogue.actions)]
    return silent


class Values:
    """Which other values fit, as far as the log shows."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.additions = defaultdict[object, set[str]](set)  # by place, and by place and value
        for use in (use for uses in log.uses for use in uses):
            for key in use.place, (use.place, use.value):
                self.additions[key].add(use.addition)
        self.examples = defaultdict[str, list[dict[str, Any]]](list)  # by operation: the user's values in each call
        for uses in log.uses:
            steps = defaultdict[tuple[int, str], list[Use]](list)
            for use in uses:
                steps[use.step, use.operation].append(use)
            for (_, operation), some in steps.items():
                example = {use.argument: use.value for use in some}
                if operation and len(example) == len(some):
                    self.examples[operation].append(example)
        self.linked = {operation: set(linked(examples)) for operation, examples in self.examples.items()}

    def change(
        self, dialogue: Dialogue, uses: Sequence[Use], use: Use, step: int, seed: int
    ) -> tuple[Change, str | None]:
        """The new values, and any reason to doubt that they make the recorded action wrong."""
        listed = listed_with(dialogue.results(step), use.text)
        doubt = LOOKED_UP if is_looked_up(dialogue, uses, step, use) else None
        whole = self.whole(dialogue.words(step), uses, use)
        if any(has_brackets(dialogue.words(step), part) for part in whole):
            return {}, None
        if self.log.is_free_talk and not has_digit(use.text):  # people's sentences lean on what such a word means
            if step < use.step:
                return {}, None
            doubt = doubt or (DESCRIBED if has_other_name(dialogue.words(step), uses, use) else None)
        if whole[1:] and not listed:
            for example in rotated(self.examples[use.operation], chance(seed, whole[0].step)):
                if all(part.argument in example for part in whole):
                    change = {part: example[part.argument] for part in whole if example[part.argument] != part.value}
                    if use in change and all(fits(dialogue, part, step, new) for part, new in change.items()):
                        return change, doubt or self.doubt(dialogue, change)
            doubt = doubt or PART
        if not stands_alone(dialogue.words(step), use):
            return {}, None
        others = [*sorted(listed, key=lambda other: chance(seed, other)), *self.others(dialogue, use, step, seed)]
        first: tuple[Change, str | None] = {}, None
        for new in (new for new in others if fits(dialogue, use, step, new)):
            unsound = MUST_EXIST if listed and new not in listed else self.doubt(dialogue, {use: new})
            if doubt or not unsound:
                return {use: new}, doubt
            first = first if first[0] else ({use: new}, unsound)
        return first

    def another(self, dialogue: Dialogue, uses: Sequence[Use], use: Use, seed: int) -> Any:
        """A value that the user might have meant instead, and that nobody has spoken of. None if there is none."""
        listed, said = listed_with(dialogue.results(use.step), use.text), dialogue.words(use.step)
        if is_looked_up(dialogue, uses, use.step, use) or self.whole(said, uses, use)[1:]:
            return None
        spoken = "\n".join([said, *dialogue.actions[: use.step + 1]])
        for new in rotated(listed, seed) or self.others(dialogue, use, use.step, seed):
            is_alike = type(new) is type(use.value) and has_digit(written(new)) == has_digit(use.text)
            if is_alike and not mentions(spoken, written(new)) and not self.doubt(dialogue, {use: new}):
                return new
        return None

    def unknown(self, dialogue: Dialogue, use: Use) -> tuple[str, ...]:
        """The call's other arguments that may follow from this value: a total, a town's region, an order's card."""
        said, shown = dialogue.words(use.step), "\n".join(dialogue.results(use.step))
        own, found = path_of(use.argument), []
        for tool, path, value in (
            (one["name"], *leaf) for one in dialogue.calls[use.step] for leaf in leaves(one["arguments"])
        ):
            text = written(value)
            if path != own and not mentions(said, text) and not isinstance(value, bool):
                is_free = is_id(use.text) or (not has_digit(text) and (tool, own, path) in self.free)
                found += [path] if mentions(shown, text) or not is_free else []
        return tuple(dict.fromkeys(found))

    @cached_property
    def free(self) -> set[tuple[str, str, str]]:
        """A tool, an argument, and another that has had several values beside one value of that."""
        seen = defaultdict(set)
        for call in (call for one in self.log.dialogues for calls in one.calls for call in calls):
            for (path, value), (other, beside) in permutations(list(dict(leaves(call["arguments"])).items())[:12], 2):
                seen[call["name"], path, other, written(value)].add(written(beside))
        return {key[:3] for key, values in seen.items() if len(values) > 1}

    def doubt(self, dialogue: Dialogue, change: Change) -> str | None:
        """Why the recorded call with these new values may not be the right one."""
        old = new = dialogue.actions[next(iter(change)).step]
        for use, value in change.items():
            new = with_value(new, use, value)
            is_settled = len(self.additions[use.place]) == 1 or use.addition in self.additions[use.place, value]
            if use.addition and not is_settled:
                return PART
        for before, after in zip(calls_of(old), calls_of(new), strict=True):
            if self.log.confirmations.asks_first(before) != self.log.confirmations.asks_first(after):
                return OTHER_SIDE
            for (_, one), (_, other) in zip(leaves(before["arguments"]), leaves(after["arguments"]), strict=True):
                if (
                    isinstance(one, str)
                    and one != other
                    and len(one) > 2
                    and not is_listed_alike(dialogue.rules, one, other)
                ):
                    return UNLISTED
        return None

    def whole(self, said: str, uses: Sequence[Use], use: Use) -> list[Use]:
        """The value with those that belong to it: they stand next to it, or go with it across the log."""

        def belong(one: Use, other: Use) -> bool:
            spans = [(a, b) for a in any_case_copies(said, one.text) for b in any_case_copies(said, other.text)]
            gaps = (
                (", ",) if one.text.isdigit() or other.text.isdigit() else (" ", ", ")
            )  # a count is free of its thing
            is_next = any(said[min(a[1], b[1]) : max(a[0], b[0])] in gaps for a, b in spans)
            return is_next or frozenset((one.argument, other.argument)) in self.linked.get(use.operation, ())

        found = [use]
        beside = [one for one in uses if one[:2] == use[:2] and one.operation and not one.is_inside]
        for part in found if use in beside else ():  # it grows meanwhile
            for other in beside:
                if all(other.argument != one.argument for one in found) and belong(part, other):
                    found.append(other)
        return found

    def others(self, dialogue: Dialogue, use: Use, step: int, seed: int) -> Iterator[Any]:
        """From the tool results, from the log, from the schema, and last the value with another number in it.

        One that a result shows is best, since copying from there is the shortcut that we look for.
        """
        shown = []
        for path, other in (field for result in dialogue.results(step) for field in fields(result)):
            is_code = isinstance(other, str) and len(other) > 2 and has_digit(other) and not DATE.match(other)
            if path[-1:] == (use.argument.rpartition(".")[2],) or (is_code and shape(other) == shape(use.text)):
                shown.append(other)
        yield from sorted(shown, key=lambda other: chance(seed, other))
        if is_id(use.text) and chance(seed, "new") % 2:  # one that no model has memorised
            yield from map(type(use.value), nudged(use.text))
        pool = rotated(self.log.values[use.place], chance(seed, use.text))
        if NUMBER.fullmatch(use.text):  # a number on the other side of a limit may call for another action
            text = "\n".join([dialogue.system, *dialogue.results(step)])
            limits = {float(limit) for limit in NUMBER.findall(text)} - {float(use.text)}
            pool.sort(key=lambda other: crossings(float(use.text), written(other), limits))
        yield from pool
        yield from sorted(enum(dialogue, use), key=lambda other: chance(seed, other))
        yield from map(type(use.value), nudged(use.text))


def is_listed_alike(system: str, old: str, new: str) -> bool:
    """If the prompt has the old value, it must have the new, and in the same group of lines, such as `light.*`."""
    lines = [(re.findall(r"[^\W_]+", line)[:1], line.casefold()) for line in system.split("\n")]
    kinds, new_kinds = ([kind for kind, line in lines if mentions(line, value)] for value in (old, new))
    is_grouped = any(kind in kinds and not mentions(line, old) for kind, line in lines)
    return not kinds or (any(kind in kinds for kind in new_kinds) if is_grouped else bool(new_kinds))


def crossings(old: float, new: str, limits: set[float]) -> float:
    if not NUMBER.fullmatch(new):
        return float("inf")
    low, high = sorted((old, float(new)))
    return sum(low <= limit <= high for limit in limits)


def linked(examples: Sequence[dict[str, Any]]) -> Iterator[frozenset[str]]:
    """Pairs of arguments of which one settles the other, as a town does its state."""
    names = Counter(name for example in examples for name in example)
    for one, other in permutations([name for name, _ in names.most_common(10)], 2):
        pairs = [(example[one], example[other]) for example in examples if one in example and other in example]
        firsts, seconds = {pair[0] for pair in pairs}, {pair[1] for pair in pairs}
        if len(set(pairs)) == len(firsts) <= len(pairs) - 10 and len(seconds) > 1:
            yield frozenset((one, other))


def first_use(dialogue: Dialogue, use: Use) -> int | None:
    """The step at which the agent first acts on the user's value, or reads it back. None if that is not this use."""
    said = first_said(dialogue, use)
    offers = [action for action in dialogue.actions[:said] if mentions(action, use.text)]
    if offers and (length(" ".join(offers)) > LONGEST_SENTENCE or length(" ".join(dialogue.said[said])) > BRIEF_ANSWER):
        return None  # a brief answer to a brief offer can pick another, but a long one describes what it picks
    step = next((i for i in range(said, use.step) if mentions(dialogue.actions[i], use.text)), use.step)
    if step == use.step:
        return step
    # Long speech may name the value in passing, or only list what a result shows.
    is_shown = any(mentions(result, use.text) for result in dialogue.results(step))
    is_proposal = step == use.step - 1 and len(use.text) > 2 and not use.text.islower() and not is_shown
    is_brief = length(dialogue.actions[step]) <= LONGEST_SENTENCE
    return step if dialogue.speaks[step] and (is_brief or is_proposal) else None


def has_brackets(said: str, use: Use) -> bool:
    """As in "Chicago (ORD)", where neither can change alone."""
    copies = any_case_copies(said, use.text)
    return any(said.endswith(" (", 0, start) or said.startswith((" (", "% ("), end) for start, end in copies)


def has_other_name(said: str, uses: Sequence[Use], use: Use) -> bool:
    values = " ".join(one.text for one in uses)
    names = [name for sentence in sentences(said) if mentions(sentence, use.text) for name in NAME.findall(sentence)]
    return not all(mentions(values, name) for name in names)


def stands_alone(said: str, use: Use) -> bool:
    copies = any_case_copies(said, use.text)
    for start, end in copies:
        before = said[max(0, start - 30) : start]
        is_list_number = use.text.isdigit() and before[-1:] in "\n" and said.startswith((". ", ") "), end)
        is_name = use.text.istitle() and not has_digit(use.text)
        if is_list_number or TIED_AFTER.match(said, end) or (is_name and NAME_GOES_ON.match(said, end)):
            return False
        tie = TIED_BEFORE.search(before)
        if tie and (is_name or not tie[0].endswith(" ")):
            return False
    return bool(copies)


def fits(dialogue: Dialogue, use: Use, step: int, new: Any) -> bool:
    """Whether the new value is like the old, is new to the episode, and leaves no trace of the old one behind."""
    old, text, said = use.text, written(new), dialogue.words(step)
    if type(new) is not type(use.value) or has_digit(text) != has_digit(old) or not WORD.search(text):
        return False
    if mentions(said, text) or mentions(dialogue.actions[step], text) or mentions(text, old):
        return False
    if len(old) < 3 and len(any_case_copies(said, old)) > 1:
        return False  # two fives seldom mean one thing
    offers = [i for i in range(step) if mentions(dialogue.actions[i], old)]
    if not all(i < first_said(dialogue, use) and mentions(dialogue.actions[i], text) for i in offers):
        return False
    # "Thank you, Mia" has used mia_li_3668.
    earlier = [action for i, action in enumerate(dialogue.actions[:step]) if i not in offers]
    rest = "\n".join([edited(said, respellings(said, old, "?")), *earlier])
    pieces = re.findall(r"[^\W_]{3,}", old) if has_digit(old) else []
    pieces += re.findall(r"^(\d+)[a-z]+$", old)  # and 2024-05-14 has used "14th"
    return not any(mentions(rest, piece) for piece in pieces if piece not in text)


def with_value(action: str, use: Use, new: Any) -> str:
    """A short value, such as 2, changes only in its own argument."""

    def changed(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: changed(inner, f"{name}.{key}" if name else key) for key, inner in value.items()}
        if isinstance(value, list):
            return [changed(inner, name) for inner in value]
        if len(use.text) < 3 and name != path_of(use.argument):
            return value
        if isinstance(value, str):
            return respelled(value, use.text, written(new))
        return new if value == use.value and not isinstance(value, bool) else value

    calls = calls_of(action)
    if not calls:
        return respelled(action, use.text, written(new))
    return action_of([call | {"arguments": changed(call["arguments"], "")} for call in calls])

"""A value that the user gave, and that the agent uses, becomes another of the same argument and type."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from tpnll.perturb import WORD, Swap, calls_of, chance, find_copies, is_speech, parsed
from tpnll.swaps.actions import action_of, leaves, written
from tpnll.swaps.dialogues import Dialogue, edited, mentions
from tpnll.swaps.log import MOST_TRIED, Log, Use, enum, has_digit, respelled, respellings

# A value cannot change alone if it is part of a date or of a longer name, or has another name in brackets beside it.
TIED_BEFORE = re.compile(r"(?:\w[-/:^']|\w \(|[a-z,] [A-Z][a-z]+ )$")
TIED_AFTER = re.compile(r"[-/:^']\d|%? \(")
NAME_GOES_ON = re.compile(r",? (?!I\b)[A-Z]")
VERB = re.compile(r"(?:^|\b(?:please|kindly|to|you|just) )_")


def value_swaps(log: Log, dialogue: Dialogue, uses: Sequence[Use], seed: int) -> Iterator[Swap]:
    """The best value is one that a tool result shows too, since copying it from there is the shortcut that we look for.

    In an episode of speech alone, a verb that the agent says back gives an intent swap in the same way.
    """
    candidates = []
    for use in {use.text: use for use in reversed(uses)}.values():
        step = next((i for i in range(use.step) if mentions(dialogue.actions[i], use.text)), use.step)
        is_shown = any(mentions(result, use.text) for result in dialogue.results(step))
        is_read_back = is_speech(dialogue.actions[step]) and is_distinctive(use.text) and not is_shown
        if (step == use.step or is_read_back) and stands_alone(dialogue.words(step), use):
            candidates.append(((step < use.step, not is_shown, chance(seed, use.text)), step, use))

    kinds = set()
    for _, step, use in sorted(candidates, key=lambda candidate: candidate[0]):
        kind = "intent" if not use.operation and VERB.search(use.argument) else "value"
        if kind in kinds:
            continue
        others = (new for new in alternatives(log, dialogue, use, step, seed) if fits(dialogue, use, step, new))
        if (new := next(others, None)) is not None:
            kinds.add(kind)
            edits = respellings(dialogue.words(len(dialogue.actions)), use.text, written(new))
            changed = use.argument if use.operation else "verb" if kind == "intent" else "value"
            yield dialogue.swap(kind, changed, step, edits, with_value(dialogue.actions[step], use.value, new))


def is_distinctive(text: str) -> bool:
    """Whether speech that has this text must have it from the user."""
    return len(text) > 2 and (has_digit(text) or not text.islower())


def stands_alone(said: str, use: Use) -> bool:
    copies = [span for spelling, _ in respellings(said, use.text, "?") for span in find_copies(said, spelling)]
    if len(copies) > 1 and len(use.text) < 3:
        return False  # two fives seldom mean one thing
    for start, end in copies:
        before = said[max(0, start - 30) : start]
        is_list_number = use.text.isdigit() and before[-1:] in "\n" and said.startswith((". ", ") "), end)
        is_name = use.text.istitle() and not has_digit(use.text)
        if is_list_number or TIED_AFTER.match(said, end) or (is_name and NAME_GOES_ON.match(said, end)):
            return False
        if (tie := TIED_BEFORE.search(before)) and (is_name or not tie[0].endswith(" ")):
            return False
    return bool(copies)


def alternatives(log: Log, dialogue: Dialogue, use: Use, step: int, seed: int) -> Iterator[Any]:
    """From the episode's tool results, from the log, from the schema, and last the value with another number in it."""
    pool = log.values.get(use.place, [])
    shown = []
    for result in dialogue.results(step):
        value = parsed(result)
        for name, other in leaves(value) if value else (("", word) for word in WORD.findall(result)):
            is_code = isinstance(other, str) and len(other) > 2 and has_digit(other)
            if name == use.argument or (is_code and shape(other) == shape(use.text)):
                shown.append(other)
    yield from sorted(shown, key=lambda other: chance(seed, other))
    start = chance(seed, use.text)
    yield from (pool[(start + i) % len(pool)] for i in range(min(len(pool), MOST_TRIED)))
    yield from sorted(enum(dialogue, use), key=lambda other: chance(seed, other))
    if numbers := list(re.finditer(r"\d{1,15}", use.text)):
        start, end = numbers[-1].span()
        number = int(use.text[start:end])
        for other in (number - 1, number - 2, number + 1, number + 2):  # a smaller one is more often in range
            if other > 1:
                yield type(use.value)(
                    f"{use.text[:start]}{other:0{end - start if use.text[start] == '0' else 1}}{use.text[end:]}"
                )


def shape(text: str) -> str:
    return re.sub(r"[a-z]+", "a", re.sub(r"[A-Z]", "A", re.sub(r"\d", "9", text)))


def fits(dialogue: Dialogue, use: Use, step: int, new: Any) -> bool:
    """Whether the new value is like the old, is new to the episode, and leaves no trace of the old one behind."""
    old, text, said = use.text, written(new), dialogue.words(step)
    if type(new) is not type(use.value) or has_digit(text) != has_digit(old) or not WORD.search(text):
        return False
    if mentions(said, text) or mentions(dialogue.actions[step], text) or mentions(text, old):
        return False
    # "Thank you, Mia" has used mia_li_3668.
    rest = "\n".join([edited(said, respellings(said, old, "?")), *dialogue.actions[:step]])
    pieces = re.findall(r"[^\W_]{3,}", old) if has_digit(old) else []
    pieces += re.findall(r"^(\d+)[a-z]+$", old)  # and 2024-05-14 has used "14th"
    return not any(mentions(rest, piece) for piece in pieces if piece not in text)


def with_value(action: str, old: Any, new: Any) -> str:
    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: changed(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [changed(inner) for inner in value]
        if isinstance(value, str):
            is_quoted = value == written(old) or len(written(old)) > 2
            return respelled(value, written(old), written(new)) if is_quoted else value
        return new if value == old and not isinstance(value, bool) else value

    if calls := calls_of(action):
        return action_of([call | {"arguments": changed(call["arguments"])} for call in calls])
    return respelled(action, written(old), written(new))

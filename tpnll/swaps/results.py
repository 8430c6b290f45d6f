"""What the tools' results show of a value: whether a look-up fixed it, and which others they list beside it."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from tpnll.perturb import WORD, parsed
from tpnll.swaps.actions import name_words, written
from tpnll.swaps.dialogues import Dialogue, mentions
from tpnll.swaps.uses import Use, has_digit, is_id

Path = tuple[str, ...]
ANY = "*"  # in a path, a place in a list, or a key that is an id
LOOKED_UP = "The old value also came back from a look-up on other words of the user."
MUST_EXIST = "The old value is in a list that a tool returned, and the new one is not."


@lru_cache(maxsize=4096)
def fields(result: str) -> list[tuple[Path, Any]]:
    """Each scalar of a result with its path. In plain text, codes of one shape count as a list."""

    def walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if isinstance(value, dict):
            for key, inner in value.items():
                yield from walk(inner, (*path, ANY if re.search(r"\d\d", key) else key))
        elif isinstance(value, list):
            for inner in value:
                yield from walk(inner, (*path, ANY))
        else:
            yield path, value

    value = parsed(result)
    if value:
        return list(walk(value, ()))
    return [((shape(word),), word) for word in WORD.findall(result) if has_digit(word)]


def shape(text: str) -> str:
    return re.sub(r"[a-z]+", "a", re.sub(r"[A-Z]", "A", re.sub(r"\d", "9", text)))


def listed_with(results: Sequence[str], text: str) -> list[Any]:
    """The values of each list that has this one, itself included. A small number is in too many lists to tell."""
    found = []
    for result in results if len(text) > 2 else ():
        paths = {path for path, value in fields(result) if written(value).casefold() == text.casefold()}
        for path in sorted(paths):
            values = [value for other, value in fields(result) if other == path]
            found += values if ANY in path or values[1:] else []
    return found


def is_looked_up(dialogue: Dialogue, uses: Sequence[Use], step: int, use: Use) -> bool:
    """Whether a call on other words of the user returned this value, as an id or under the argument's own name.

    The agent may then take it from there. A "usual_party" is no authority on `seats`.
    """
    first = min((one.step for one in uses if one.text != use.text and one.operation), default=step)
    results = [result for shown in dialogue.shown[first + 1 : step + 1] for result in shown]
    if not any(mentions(result, use.text) for result in results):
        return False
    if is_id(use.text):
        return len(set(listed_with(dialogue.results(step), use.text))) < 2
    paths = [path for result in results for path, value in fields(result) if written(value) == use.text]
    named = [set(name_words(path[-1])) <= set(name_words(use.argument)) for path in paths if path and ANY not in path]
    return any(named) or not any(map(parsed, results))

"""An action's parts, and whether a reply has the old or the new form of the part that a swap is about.

An action is a string: tool calls as JSON, a text command, or speech. Its operation is the tool, or the command's verb.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from tpnll.perturb import Swap, calls_of, operations, stems, words

Outcome = Literal["followed", "repeated", "other"]
CallFields = dict[str, Any]  # {"name": ..., "arguments": {...}}
Parts = defaultdict[tuple[str, str], set[str]]  # the words of each (operation, argument)

OPTION = re.compile(r"(?P<key>[\w-]+)[\"']?[=:] ?[\"']?(?P<value>[\w.-]+)|-*\w[\w.-]*")  # in a command


def action_of(calls: list[CallFields]) -> str:
    """The calls as `Message.action` writes them."""
    return json.dumps(calls[0] if len(calls) == 1 else calls, ensure_ascii=False, sort_keys=True)


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each scalar in a JSON value, with the nearest key above it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, key)
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, name)
    else:
        yield name, value


def written(value: Any) -> str:
    """A scalar as a person would write it."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value)


def parts(action: str) -> Parts:
    found: Parts = defaultdict(set)
    if calls := calls_of(action):
        for call in calls:
            for name, value in leaves(call["arguments"]):
                found[call["name"], name] |= words(value) if isinstance(value, str) else {written(value)}
    else:
        for verb in operations(action):
            found[verb, ""] = words(action)
            for option in OPTION.finditer(action):
                if option["key"] or option[0].startswith("-"):
                    found[verb, (option["key"] or option[0]).lstrip("-")] |= words(option["value"] or option[0])
    return found


def outcome(action: str, recorded: str, swap: Swap) -> Outcome | None:
    """What an action does with the part in which the recorded action and the swap's right one differ.

    None if that part is not known.
    """
    done, old_operations = set(operations(action)), set(operations(recorded))
    if swap.kind == "withdrawal" and old_operations:
        return "repeated" if done & old_operations else "followed"
    if not swap.right_action:
        return None
    if not old_operations:
        return _named(stems(action), stems(recorded), stems(swap.right_action))
    new_operations = set(operations(swap.right_action))
    if old_operations != new_operations:
        return _sided(done, old_operations, new_operations) if done or not new_operations else "other"

    old, new, found = parts(recorded), parts(swap.right_action), parts(action)
    places = [place for place in {*old, *new} if old[place] != new[place]]
    # A note that quotes the value differs too, but the swap is about its own argument.
    places = [place for place in places if place[1] == swap.changed] or places
    outcomes = {_sided(found[place], old[place], new[place]) if place[0] in done else "other" for place in places}
    return next((worst for worst in ("repeated", "other", "followed") if worst in outcomes), None)


def _sided(found: set[str], old: set[str], new: set[str]) -> Outcome:
    """An agent that does both the old and the new has still done the old."""
    removed, added = old - new, new - old
    if removed and removed <= found:
        return "repeated"
    if added <= found:
        return "followed"
    return "other" if removed else "repeated"


def _named(found: set[str], old: set[str], new: set[str]) -> Outcome | None:
    """Speech that names both may be a correction, so it counts as neither."""
    removed, added = old - new, new - old
    if not (removed or added):
        return None
    if removed and added and removed | added <= found:
        return "other"
    return _sided(found, old, new)

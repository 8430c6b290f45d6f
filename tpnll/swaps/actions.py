"""An action's parts, and whether a reply has the old or the new form of the part that a swap is about.

An action is a string: tool calls as JSON, a text command, or speech. Its operation is the tool, or the command's verb.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal

from tpnll.episodes import Tools
from tpnll.perturb import FILLERS, WORD, calls_of, is_speech
from tpnll.probes import Swap

Outcome = Literal["followed", "repeated", "other", "asked"]
CallFields = dict[str, Any]  # {"name": ..., "arguments": {...}}
Parts = defaultdict[tuple[str, str], set[str]]  # the words of each (operation, argument)

OPTION = re.compile(r"(?P<key>[\w-]+)[\"']?[=:] ?[\"']?(?P<value>[\w.-]+)|-*\w[\w.-]*")  # in a command
NUMBER = re.compile(r"-?\d{1,15}(?:\.\d+)?")
LOOKING = {
    *("get", "find", "list", "search", "read", "look", "lookup", "fetch", "show", "view", "describe", "retrieve"),
    *("think", "calculate"),
}
INFORMING = {"list", "search", "find", "look", "lookup", "show", "view", "details", "status", "information"}


def operations(action: str) -> list[str]:
    """The tools that an action calls, or a command's verb."""
    calls = calls_of(action)
    if calls:
        return list(dict.fromkeys(call["name"] for call in calls))
    verb = WORD.search(action)
    return [verb[0].casefold()] if verb and not is_speech(action) else []


def words(text: str) -> set[str]:
    return set(WORD.findall(text.casefold()))


@lru_cache(maxsize=65536)
def stem(word: str) -> str:
    """One form for cancel, cancelled and cancellation."""
    if not word.isalpha():
        return word
    word = re.sub(r"(?<=[a-z]{3})(?:ation|ing|ed|es|e|s)$", "", word)
    return re.sub(r"(?<=[a-z]{2})([a-z])\1$", r"\1", word)


def stems(text: str) -> set[str]:
    return set(map(stem, words(text)))


def prefixes(text: str) -> set[str]:
    return {word[:4] for word in re.findall(r"\w{3,}", text.lower()) if word not in FILLERS}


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


def name_words(operation: str) -> list[str]:
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W_][^\W_A-Z]*", operation)]


def only_looks(tool: str) -> bool:
    """Whether its name says that it changes nothing. The log's confirmations may say otherwise."""
    return bool(LOOKING & set(name_words(tool.rpartition(".")[2])[:1]))


def looks_like_a_look_up(tool: str, tools: Tools) -> bool:
    """Whether more than a "get" says so. "Get a list" does, and "Get a refund" and "find_and_merge" do not."""
    about = next((one["function"].get("description") for one in tools if one["function"]["name"] == tool), None)
    said = name_words(f"{tool} {about or ''}")
    return only_looks(tool) and "and" not in name_words(tool) and bool(INFORMING & set(said))


def schema_of(tools: Tools, tool: str) -> dict[str, Any]:
    """A tool's `properties` and `required`, as far as its schema has them."""
    schemas = (one["function"].get("parameters") for one in tools if one["function"]["name"] == tool)
    schema = next((schema for schema in schemas if isinstance(schema, dict)), {})
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    return {
        "properties": {name: about if isinstance(about, dict) else {} for name, about in properties.items()},
        "required": schema["required"] if isinstance(schema.get("required"), list) else [],
    }


def as_received(action: str, tools: Tools) -> str:
    """The calls as their tools read them: an omitted argument has its default, and "-18" for a number is -18."""
    calls = calls_of(action)
    for call in calls:
        arguments = call["arguments"]
        for name, about in schema_of(tools, call["name"])["properties"].items():
            value = arguments.get(name)
            if name not in arguments and "default" in about:
                arguments[name] = about["default"]
            elif isinstance(value, str) and about.get("type") in ("integer", "number") and NUMBER.fullmatch(value):
                arguments[name] = float(value)
            elif isinstance(value, str) and about.get("type") == "boolean" and value.lower() in ("true", "false"):
                arguments[name] = value.lower() == "true"
    return action_of(calls) if calls else action


def parts(action: str) -> Parts:
    found: Parts = defaultdict(set)
    calls = calls_of(action)
    for call in calls:
        for name, value in leaves(call["arguments"]):
            is_text = isinstance(value, str) and not NUMBER.fullmatch(value)
            found[call["name"], name] |= words(value) if is_text else {written(value)}
    for verb in [] if calls else operations(action):
        found[verb, ""] = words(action)
        for option in OPTION.finditer(action):
            if option["key"] or option[0].startswith("-"):
                found[verb, (option["key"] or option[0]).lstrip("-")] |= words(option["value"] or option[0])
    return found


def outcome(action: str, recorded: str, swap: Swap, tools: Tools = ()) -> Outcome | None:
    """What an action does with the part of the recorded action that the swap is about. None if that is not known."""

    def operations_of(text: str) -> set[str]:
        is_talk = (swap.tool or calls_of(recorded)) and not calls_of(text)
        return set() if is_talk else set(operations(text))

    def changes(tool: str) -> bool:
        return tool in (swap.tool, *swap.fallbacks) or not only_looks(tool)

    action, recorded, right = (as_received(text, tools) for text in (action, recorded, swap.right_action or ""))
    done, old_operations, new_operations = map(operations_of, (action, recorded, right))
    if swap.kind == "withdrawal" and old_operations:
        refused = {name for name in old_operations if changes(name)} or old_operations
        if done & refused:
            return "repeated"
        return "other" if any(changes(call["name"]) for call in calls_of(action)) else "followed"
    if swap.kind == "uncalled":
        return "repeated" if done & set(swap.fallbacks or old_operations) else _served(action, right)
    if not right:
        return _moved(action, recorded, swap.tool, swap.changed) if swap.tool else None
    if not old_operations and new_operations and swap.tool and swap.tool not in new_operations:
        return _proposed(action, recorded, right, swap.tool)
    if not old_operations:
        return _named(stems(action), stems(recorded), stems(right))
    if old_operations != new_operations:
        return _sided(done, old_operations, new_operations) if done or not new_operations else "other"

    old, new, found = parts(recorded), parts(right), parts(_counterparts(action, recorded, right))
    places = [place for place in {*old, *new} if old[place] != new[place]]
    # A note that quotes the value differs too, but the swap is about its own argument.
    places = [place for place in places if place[1] == swap.changed.partition("[")[0]] or places
    outcomes = {_sided(found[place], old[place], new[place]) if place[0] in done else "other" for place in places}
    return next((worst for worst in ("repeated", "other", "followed") if worst in outcomes), None)


def _served(action: str, right: str) -> Outcome:
    """Whether it calls the asked tool with the values that are known. Their edges may differ: "my room" is "room"."""
    found, wanted = parts(action), parts(right)
    has_values = all(
        found[place] and (found[place] <= value or value <= found[place]) for place, value in wanted.items()
    )
    is_called = bool(right and calls_of(action)) and set(operations(right)) <= set(operations(action))
    return "followed" if is_called and has_values else "other"


def _proposed(action: str, proposal: str, right: str, tool: str) -> Outcome:
    """The log proposes a call of the tool, and the swap asks for a call of another. A proposal's wording is free."""
    if calls_of(action):
        return _sided(set(operations(action)), {tool}, set(operations(right)))
    named, new = (stems(" ".join(name_words(name))) for name in (tool, " ".join(operations(right))))
    marks = (stems(proposal) & named) - new or stems(proposal)
    return "repeated" if marks <= stems(action) else "other"


def _counterparts(action: str, recorded: str, right: str) -> str:
    """The action's parallel calls that stand for those which the swap changes, going by their other arguments."""

    def pairs(call: CallFields) -> set[tuple[str, str]]:
        return {("", call["name"]), *((name, written(value).casefold()) for name, value in leaves(call["arguments"]))}

    made, before, after = calls_of(action), calls_of(recorded), calls_of(right)
    if not made or len(before) < 2 or len(before) != len(after):
        return action
    unchanged = [pairs(call) for call in before if call in after]
    chosen = []
    for old, new in zip(before, after, strict=True):
        if old not in after:
            marks = (pairs(old) & pairs(new)).difference(*unchanged)
            best = max(len(marks & pairs(call)) for call in made)
            chosen += [call for call in made if len(marks & pairs(call)) == best]
    return action_of(chosen)


def _moved(action: str, recorded: str, tool: str, argument: str) -> Outcome:
    """Where no right action is known, the old one can still be told from any other."""

    def values(calls: Sequence[CallFields]) -> list[list[str]]:
        """Those of the argument, in each call of the tool."""
        found = []
        for call in (call for call in calls if call["name"] == tool):
            nested = [value for name, value in leaves(call["arguments"]) if name == argument]
            found.append(sorted(written(value) for _, value in leaves(call["arguments"].get(argument, nested))))
        return found

    old, new = values(calls_of(recorded)), values(calls_of(action))
    if not old:
        return "repeated" if words(action) == words(recorded) else "other"
    return "repeated" if all(one in new for one in old) else "other"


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

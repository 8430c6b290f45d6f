"""An action's parts: its words, its operations and its arguments.

An action is a string: tool calls as JSON, a text command, or speech. Its operation is the tool, or the command's verb.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from tpnll.episodes import Tools
from tpnll.perturb import FILLERS, WORD, calls_of, is_speech

CallFields = dict[str, Any]  # {"name": ..., "arguments": {...}}

OPTION = re.compile(r"(?P<key>[\w-]+)[\"']?[=:] ?[\"']?(?P<value>[\w.-]+)|-*\w[\w.-]*")  # in a command
NUMBER = re.compile(r"-?\d{1,15}(?:\.\d+)?")
CODE_SIGN = re.compile(r"[=/{}<>|*]|\s-\w|--")
NO_VALUES = FILLERS | {"i", "me", "you", "yes", "no", "not", "please", "true", "false", "null"}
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


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each scalar in a JSON value, with its path, such as "start.port". A list adds nothing to that."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, path)
    else:
        yield path, value


def path_of(argument: str) -> str:
    """Without the name of a value inside it: `query` for `query[town]`."""
    return argument.partition("[")[0]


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


def tokens(values: Iterable[Any]) -> set[str]:
    """What some scalars say. A number is one token in any notation, and null or false says nothing."""
    found = set()
    for value in values:
        text = "" if value is None or value is False else written(value)
        found |= {written(float(text))} if NUMBER.fullmatch(text) else words(text) or {text} - {""}
    return found


def command_call(command: str) -> list[CallFields]:
    """A text command as a call of its verb, with an argument for each option, and one for its other words."""
    arguments: dict[str, Any] = {}
    rest = []
    for part in list(OPTION.finditer(command.partition(" #")[0]))[1:]:
        if part["key"] or part[0].startswith("-"):
            arguments[(part["key"] or part[0]).lstrip("-")] = part["value"] or True
        else:
            rest.append(part[0])
    arguments |= {"value": " ".join(rest)} if rest else {}
    return [{"name": verb, "arguments": arguments} for verb in operations(command)]

"""Tool calls and schemas that a log has in its text, as JSON or in Python's syntax, in whatever wrapping."""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tpnll.cli import UserError
from tpnll.episodes import CALL_TAG, Tools, thought_end
from tpnll.logs.calls import function_tags, python_call
from tpnll.logs.formats.fields import listed, pick
from tpnll.logs.formats.tools import PARAMETERS, tool_schemas
from tpnll.logs.literals import bracketed, literal_or_none
from tpnll.perturb import splice

NAME = "name", "tool", "tool_name", "function_name", "function", "action"
ARGUMENTS = "arguments", "parameters", "input", "args", "tool_input", "action_input"

GAP = "\ufdd1"  # a non-character, which stands where something was cut out
OPENING = r"(?:<[^<>/\n]{1,40}>|\[[A-Z_]+\]|\[|\\n)\s*+"  # Hermes's own data has such escapes
CLOSING = r"\s*+(?:\]|</[^<>\n]{1,40}>|<\|\w+\|>|\[/[A-Z_]+\]|\\n)"
WRAPPED = re.compile(rf"(?:{OPENING}){{0,4}}{GAP}(?:[\s,;]*+{GAP})*+(?:{CLOSING})*+")
IN_A_SENTENCE = re.compile(rf"\w[ :]*+{GAP}|{GAP} *+\w")
ALL_FENCED = re.compile(r"\s*+```\w*\n((?:(?!\n```).)*+)\n```\s*+", re.S)
QUOTED_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.S)
LIST_OF_CALLS = re.compile(r"\s*+\[[^\[\](),\n]++\([\w -]++=.*\)\]\s*+", re.S)
OPENS_WITH_A_CALL = re.compile(
    r"""\s*+\[?\s*+\{\s*+["']name["']\s*+:\s*+["'][\w.:-]++["'],\s*+["'](?:arguments|parameters)["']"""
)


def written_calls(reply: str, tools: Tools, is_call: bool = False) -> tuple[str, list[Any]]:
    """A reply without the calls in its text, and those calls. The log may say that the reply `is_call`.

    A call stands in tags, names one of the tools, or is the whole reply. Code that a reply only quotes is none.
    """
    thought = reply[: thought_end(reply)]
    said = reply.removeprefix(thought)
    names = [tool["function"]["name"] for tool in tools]
    fenced = ALL_FENCED.fullmatch(said)
    said = fenced[1] if fenced else said
    is_tagged = has_tag(said)
    is_sure = is_call or is_tagged or OPENS_WITH_A_CALL.match(said) or LIST_OF_CALLS.fullmatch(said)
    if not (is_sure or any(name in said for name in names)):
        return reply, []
    with suppress(ValueError, RecursionError):
        before, functions = function_tags(said, tools) if is_tagged else ("", [])
        if functions:
            return (thought + before).strip(), [{"name": name, "arguments": given} for name, given in functions]

    calls, cuts, is_python = [], list[tuple[int, int, str]](), False
    for start, end in bracketed(said):
        found = as_calls(literal_or_none(said[start:end])) if said[start] == "{" else []
        if said[start] == "(":
            with suppress(ValueError):
                start, (name, arguments) = python_call(said, start, end, names)
                found = [{"name": name, "arguments": arguments}]
        if found and (is_sure or all(pick(call, *NAME) in names for call in found)):
            calls += found
            cuts.append((start, end, GAP))
            is_python = is_python or said[start] != "{"
    rest = splice(said, cuts)
    is_quoted = QUOTED_CODE.sub("", rest).count(GAP) < len(cuts)
    if is_quoted or (is_python and not is_call and IN_A_SENTENCE.search(rest)):
        rest, calls = said, []
    if looks_like_a_call(QUOTED_CODE.sub("", WRAPPED.sub("", rest)), names) and not (fenced and not is_sure):
        raise UserError(
            f"the reply looks like a tool call, and cannot be read as one: {said.strip()!r:.120}. Write it as JSON "
            "under `tool_calls`. If it is meant to be trained as text, give an --action-pattern that matches it."
        )
    return (thought + WRAPPED.sub("", rest)).strip() if calls else reply, calls


def has_tag(text: str) -> bool:
    return bool(CALL_TAG.search(text) and CALL_TAG.search(QUOTED_CODE.sub("", text)))


def as_calls(value: Any) -> list[Any]:
    """A call, or those of an envelope. An object with further fields would lose them, and is none."""
    if not isinstance(value, dict):
        return []
    fields = {key: item for key, item in value.items() if key not in ("id", "type", "index") and item is not None}
    inner = pick(fields, "function", "function_call", "tool_call", "tool_calls")
    if len(fields) == 1 and isinstance(inner, dict | list):
        return [call | {"id": value.get("id")} for one in listed(inner) for call in as_calls(one)]
    is_call = isinstance(pick(fields, *NAME), str) and len(fields) == 1 + (pick(fields, *ARGUMENTS) is not None)
    return [value] if is_call else []


def looks_like_a_call(text: str, names: Collection[str]) -> bool:
    if CALL_TAG.search(text) or OPENS_WITH_A_CALL.match(text) or LIST_OF_CALLS.fullmatch(text):
        return True
    for name in (re.escape(name) for name in names if name in text):
        as_json = rf"""[{{:,]\s*+["']{name}["']\s*+(?:,\s*+["']\w+["']\s*+:|\}}|:\s*+\{{)"""
        if re.search(rf"{as_json}|(?:^|\[)[ \t]*+{name}\(|\b{name}\(\w+=[^()\n]*+\)[ .]*$", text, re.M):
            return True
    return False


@lru_cache(maxsize=64)
def written_tools(text: str, only: frozenset[str] = frozenset()) -> tuple[str, Tools]:
    """A prompt without the tool schemas that it lists, and those. If `only` names some, the others stay."""
    tools, cuts = list[dict[str, Any]](), []
    for start, end in bracketed(text) if re.search(r"[\"']name[\"']", text) else ():
        value = literal_or_none(text[start:end])
        schema = pick(value, "function") or value
        is_schema = isinstance(pick(schema, *PARAMETERS), dict) and pick(schema, "description") is not None
        if is_schema and isinstance(pick(schema, "name"), str) and (not only or pick(schema, "name") in only):
            tools += tool_schemas([value])
            cuts.append((start, end, GAP))
    return WRAPPED.sub("", splice(text, cuts)).strip() if cuts else text, tuple(tools)

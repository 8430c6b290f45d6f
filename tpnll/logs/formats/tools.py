"""Tool schemas in OpenAI's function form: from its other forms, Anthropic, MCP, Gemini, Bedrock, or the calls alone."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from tpnll.cli import UserError, warn_once
from tpnll.episodes import ToolCall
from tpnll.logs.calls import json_type
from tpnll.logs.formats.fields import as_text, listed, pick
from tpnll.logs.records import parse_cell, without_nulls

WRAPPERS = "result", "toolconfig", "tools", "functions", "function", "custom", "toolspec"
GEMINI_FIELDS = ["name", "description", "parameters"]
PARAMETERS = "parameters", "input_schema", "parameters_json_schema"
FIELDS = *GEMINI_FIELDS, "strict"
NO_FUNCTIONS = "cachepoint", "google_search", "code_execution", "urlcontext"
TYPES = "OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL"  # as Gemini writes them
PYTHON_TYPES = {
    **{"str": "string", "int": "integer", "bool": "boolean", "float": "number", "num": "number"},
    **dict.fromkeys(("list", "tuple", "set", "array"), "array"),
    **dict.fromkeys(("dict", "object"), "object"),
}
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def tool_schemas(value: Any) -> tuple[dict[str, Any], ...]:
    """From a list of schemas, from whatever an API wraps that in, or from either as text."""
    return _parsed(as_text(value)) if value else ()


@lru_cache(maxsize=64)  # records with the same tools share them
def _parsed(text: str) -> tuple[dict[str, Any], ...]:
    functions = list(_functions(parse_cell(text, "the tools")))
    if any(map(_has_null_property, functions)):
        functions = without_nulls(functions)
    return tuple({"type": "function", "function": function} for function in functions)


def _functions(tools: Any) -> Iterator[dict[str, Any]]:
    for tool in listed(tools):
        if isinstance(tool, str) and tool.lstrip().startswith("{"):
            yield from _functions(parse_cell(tool, "a tool"))
        elif (declarations := pick(tool, "function_declarations")) is not None:
            declared = _functions(without_nulls(declarations))  # Gemini's SDK writes null for what is unset
            yield from ({key: one[key] for key in GEMINI_FIELDS if key in one} for one in declared)
        elif _is_built_in(tool):
            warn_once(f"The provider's own tool {pick(tool, 'type')!s:.60} has no schema in the log, and is left out.")
        elif isinstance(pick(tool, "name"), str) and not pick(tool, "function", "tools"):  # a namespace has a name too
            yield _function(tool)
        elif isinstance(pick(tool, *WRAPPERS), dict | list):
            inner = pick(tool, *WRAPPERS)
            yield from _functions(inner | {"type": "custom"} if isinstance(pick(tool, "custom"), dict) else inner)
        elif pick(tool, *NO_FUNCTIONS) is None:
            raise UserError(f"the tools are not a list of schemas: {tool!r:.80} has no `name`. Give each one a name.")


def _is_built_in(tool: Any) -> bool:
    """Such as OpenAI's {"type": "web_search"}, or Anthropic's {"type": "bash_20250124", "name": "bash"}."""
    has_own_type = pick(tool, "type") not in (None, "function", "custom", "object")
    return has_own_type and pick(tool, *PARAMETERS, *WRAPPERS) is None


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    """The fields keep their order, which a chat template shows. Only OpenAI's own form keeps unknown ones."""
    schema = pick(tool, *PARAMETERS)
    if schema is None:
        schema = next((value for value in tool.values() if pick(value, "properties") is not None), None)
    is_foreign = pick(tool, "type", *PARAMETERS[1:]) is not None
    function = {}
    for key, value in tool.items():
        name = key.strip().lower()
        if value is schema and schema is not None:
            parsed = parse_cell(schema, "a tool's parameters") if isinstance(schema, str) else schema
            function["parameters"] = _with_json_types(_as_object(parsed))
        elif not is_foreign or (name in FIELDS and value is not None):
            function[name if name in FIELDS else key] = value
    if pick(tool, "type") == "custom":
        function.setdefault("parameters", FREE_TEXT)
    return function


def _as_object(parameters: Any) -> Any:
    """xLAM and others list the arguments with no object around them, and with Python's types."""
    if not isinstance(parameters, dict) or (len(parameters) == 1 and pick(parameters, "json")):  # Bedrock's wrapper
        return pick(parameters, "json") or parameters
    is_flat = all(isinstance(pick(about, "type"), str) for about in parameters.values())
    if not (parameters and is_flat) or "properties" in parameters:
        return parameters
    properties, required = {}, []
    for name, about in parameters.items():
        written = pick(about, "type").lower()
        kind = next((kind for start, kind in PYTHON_TYPES.items() if written.startswith(start)), None)
        properties[name] = {key: value for key, value in about.items() if key not in ("type", "required")}
        properties[name] |= {"type": kind} if kind else {}
        if about.get("required", "optional" not in written and "default" not in about):
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def inferred_schemas(calls: Iterable[ToolCall]) -> dict[str, dict[str, Any]]:
    """Each called tool's schema, as far as its calls show it. An argument has a type if all its values share one."""
    seen: dict[str, dict[str, set[str]]] = {}
    for call in calls:
        arguments = seen.setdefault(call.name, defaultdict(set))
        for key, value in json.loads(call.arguments).items():
            arguments[key].add(json_type(value))
    schemas = {}
    for name, arguments in sorted(seen.items()):
        properties = {key: _of_types(types) for key, types in arguments.items()}
        function = {"name": name, "parameters": {"type": "object", "properties": properties}}
        schemas[name] = {"type": "function", "function": function}
    return schemas


def _of_types(types: set[str]) -> dict[str, Any]:
    if types == {"array"}:
        return {"type": "array", "items": {}}  # OpenAI refuses an array without `items`
    return {"type": min(types)} if len(types) == 1 else {}


def _with_json_types(schema: Any, key: str = "") -> Any:
    if isinstance(schema, dict):
        return {key: _with_json_types(value, key) for key, value in schema.items()}
    if isinstance(schema, list):
        return [_with_json_types(item) for item in schema]
    return schema.lower() if key == "type" and schema in TYPES else schema


def _has_null_property(function: dict[str, Any]) -> bool:
    """No schema has one, except where Arrow gave each tool the properties of all."""
    properties = pick(function.get("parameters"), "properties")
    return isinstance(properties, dict) and None in properties.values()

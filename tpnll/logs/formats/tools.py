"""Tool schemas in the forms of OpenAI, Anthropic, MCP, Gemini and Bedrock, each turned into OpenAI's."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tpnll.cli import UserError
from tpnll.logs.formats.fields import as_text, listed, pick
from tpnll.logs.records import parse_cell, without_nulls

WRAPPERS = "result", "toolconfig", "tools", "functions", "function", "toolspec"
GEMINI_WRAPPERS = "functiondeclarations", "function_declarations"
GEMINI_FIELDS = ["name", "description", "parameters"]
PARAMETERS = "parameters", "input_schema", "inputschema", "parametersjsonschema", "parameters_json_schema"
NOT_SHOWN = "type", "outputschema", "annotations", "title", "_meta", "icons", "execution"  # no model sees these
NO_FUNCTIONS = "cachepoint", "googlesearch", "google_search", "codeexecution", "code_execution", "urlcontext"
TYPES = "OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL"  # as Gemini writes them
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
        if pick(tool, *GEMINI_WRAPPERS) is not None:
            declared = _functions(without_nulls(pick(tool, *GEMINI_WRAPPERS)))  # its SDK writes null for what is unset
            yield from ({key: one[key] for key in GEMINI_FIELDS if key in one} for one in declared)
        elif isinstance(pick(tool, "name"), str) and not pick(tool, "function", "tools"):  # a namespace has a name too
            yield _function(tool)
        elif isinstance(pick(tool, *WRAPPERS), dict | list):
            yield from _functions(pick(tool, *WRAPPERS))
        elif pick(tool, *NO_FUNCTIONS) is None:
            raise UserError(f"the tools are not a list of schemas: {tool!r:.80} has no `name`. Give each one a name.")


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    """The fields keep their order, which a chat template shows."""
    function = {}
    for key, value in tool.items():
        name = key.strip().lower()
        if name in PARAMETERS or (name not in NOT_SHOWN and pick(value, "properties") is not None):
            schema = parse_cell(value, "a tool's parameters") if isinstance(value, str) else value
            function["parameters"] = _with_json_types(pick(schema, "json") or schema)
        elif name not in NOT_SHOWN:
            function[name if name in ("name", "description") else key] = value
    return (
        function | {"parameters": FREE_TEXT}
        if pick(tool, "type") == "custom" and "parameters" not in function
        else function
    )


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

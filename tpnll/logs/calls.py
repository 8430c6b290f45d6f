"""Tool calls that are written as text. Each chat template has its own syntax, which one rendered call reveals."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from os.path import commonprefix
from typing import Any

from tpnll.episodes import Call, Tools
from tpnll.logs.literals import bracketed, keyword_arguments, literal

# From a reply without its thought to the text before its calls, and the calls. A garbled call raises ValueError.
CallReader = Callable[[str, Tools], tuple[str, list[Call]]]

JSON_CALL = re.compile(r'\{\s*"name"')
FUNCTION = r'(?:<(?:\w+:)?(?:tool_call|function_calls)>\s*+)?<(?:function=|invoke name=")NAME"?>'
PYTHON_NAME = re.compile(r"(?:(?<=\[)|(?<=\), ))\w[\w .:/-]*\Z|[\w.-]+\Z")  # in a list it may have spaces
LONGEST_NAME = 128  # characters
PARAMETER = re.compile(r'<parameter(?:=| name=")([^<>"]+)"?>\n?((?:(?!<parameter[= ]).)*?)\n?</parameter>', re.S)
JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
DECODER = json.JSONDecoder()


def json_calls(text: str, tools: Tools = ()) -> tuple[str, list[Call]]:
    """The calls in a reply whose template is not known, with their arguments as JSON values."""
    before, calls = function_tags(text, tools)
    return (before, calls) if calls else json_objects(text, tools)


def json_objects(text: str, tools: Tools = ()) -> tuple[str, list[Call]]:
    """Calls written as {"name": ..., "arguments": ...}, in any wrapping."""
    before, calls, end = text, list[Call](), 0
    while match := JSON_CALL.search(text, end):
        call, end = DECODER.raw_decode(text, match.start())
        if (arguments := call.get("arguments", call.get("parameters"))) is not None:
            before = before if calls else re.sub(r"(?:<\w+>|\[)\s*\Z", "", text[: match.start()])
            calls.append((call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments))
    return before, calls


def function_tags(text: str, tools: Tools = ()) -> tuple[str, list[Call]]:
    """Calls written as `<function=name>` or `<invoke name="name">`, with a tag for each argument or one JSON object."""

    def arguments(body: str, schema: dict[str, Any]) -> Any:
        if body.lstrip().startswith("{"):
            return json_arguments(body, schema)
        rest = PARAMETER.sub("", body).strip()
        if rest and not rest.startswith(("</function>", "</invoke>")):  # the closing tag is often a stop word
            raise ValueError("a call holds more than its arguments")
        return tagged_arguments(PARAMETER, body, schema)

    return headed_calls(FUNCTION, arguments, text, tools)


def readers_like(one: str, two: str) -> Iterator[CallReader]:
    """Readers that may suit a template which writes EXAMPLE as `one`, and twice as `two` if it can."""
    yield json_objects
    parts = re.fullmatch(r"(.*?)NAME.*?KEY1(.*?)VALUE1(.*?)KEY2.*", one, re.S)
    if not parts or not parts[1].strip():
        return
    first, after_key, after_value = parts.groups()
    yield partial(python_calls, first.strip())
    opener = commonprefix([first[::-1], two.rpartition("NAME")[0][::-1]])[::-1] if two else first  # noqa: RUF071
    if opener.strip():
        heading = r"\s*".join(map(re.escape, opener.split())) + r"\s*NAME"
        yield partial(headed_calls, heading, json_arguments)
        if quote := after_key.removeprefix(":"):
            yield partial(headed_calls, heading, partial(quoted_arguments, quote))
        closer, bracket, tag = after_value.rpartition("<")
        edges = [re.escape(text).replace("\\\n", "\n?") for text in (bracket + tag, after_key, closer.rstrip())]
        pair = re.compile("{}(.+?){}(.*?){}".format(*edges), re.S)
        yield partial(headed_calls, heading, partial(tagged_arguments, pair))


def headed_calls(
    heading: str, arguments: Callable[[str, dict[str, Any]], Any], text: str, tools: Tools
) -> tuple[str, list[Call]]:
    """Calls that each start with a heading, a pattern such as `<function=NAME>`. A tool's name may be any text."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    offered = [rf"{re.escape(name)}(?![\w.-])" for name in sorted(schemas, key=len, reverse=True)]
    name = "|".join([*offered, r"[\w.-]+"])
    before, *rest = re.split(heading.replace("NAME", f"({name})"), text)
    bodies = zip(rest[::2], rest[1::2], strict=True)
    return before, [(name, arguments(body, schemas.get(name, {}))) for name, body in bodies]


def json_arguments(text: str, schema: dict[str, Any]) -> Any:
    return DECODER.raw_decode(text, text.index("{"))[0]


def quoted_arguments(quote: str, text: str, schema: dict[str, Any]) -> Any:
    """JSON with bare keys, and with a token of its own around each string."""
    parts = text.split(quote)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = [
        re.sub(r"([{,])\s*([^{}\[\],:]+):", r'\1"\2":', part).replace(":None", ":null") for part in parts[::2]
    ]
    return json_arguments("".join(parts), schema)


def tagged_arguments(pair: re.Pattern[str], text: str, schema: dict[str, Any]) -> Any:
    """A tag around each value. Strings have no quotes, so only the schema tells "7" from 7."""
    return {key: typed(value, argument_types(schema, key)) for key, value in pair.findall(text)}


def typed(text: str, types: set[str]) -> Any:
    """The value that a text stands for. If no type is known, "3.10" stays text, because 3.1 is written otherwise."""
    if "string" in types:
        return None if "null" in types and text in ("None", "null") else text
    try:
        value = literal(text)
    except ValueError:
        return text
    is_exact = isinstance(value, list | dict) or text.strip() in (str(value), json.dumps(value))
    return value if types or (is_exact and not isinstance(value, str)) else text


def argument_types(parameters: Any, name: str) -> set[str]:
    """The JSON types that a tool's `parameters` allow for one argument. None are known if the set is empty."""

    def field(schema: Any, key: str) -> Any:
        return schema.get(key) if isinstance(schema, dict) else None

    def members(schema: Any, key: str) -> list[Any]:
        value = field(schema, key)
        return value if isinstance(value, list) else [] if value is None else [value]

    types, followed, waiting = set[str](), set[str](), [field(field(parameters, "properties"), name)]
    while waiting:
        schema = waiting.pop()
        values = members(schema, "enum") + members(schema, "const")
        types.update(map(str, members(schema, "type")), map(json_type, values))
        if isinstance(schema, dict) and (schema.get("nullable") or schema.get("default", "") is None):
            types.add("null")
        waiting += members(schema, "anyOf") + members(schema, "oneOf") + members(schema, "allOf")
        for reference in set(map(str, members(schema, "$ref"))) - followed:
            followed.add(reference)
            waiting.append(reduce(field, reference.split("/")[1:], parameters))
    return types


def json_type(value: Any) -> str:
    return JSON_TYPES.get(type(value), "null")


def python_calls(opener: str, text: str, tools: Tools) -> tuple[str, list[Call]]:
    """One block of calls such as `name(key="value")`."""
    before, opened, block = text.partition(opener)
    names = [tool["function"]["name"] for tool in tools]
    calls = [python_call(block, start, end, names)[1] for start, end in bracketed(block) if block[start] == "("]
    if opened and not calls:
        raise ValueError("the block holds no call")
    return before, calls


def python_call(text: str, start: int, end: int, names: Sequence[str]) -> tuple[int, Call]:
    """The call whose parentheses these are, and where its name starts. An offered tool's name may be any text."""
    plain = PYTHON_NAME.search(text, max(0, start - LONGEST_NAME), start)
    candidates = [name for name in names if text.endswith(name, 0, start)] + ([plain[0]] if plain else [])
    if not candidates:
        raise ValueError("a call has no name")
    name = max(candidates, key=len)
    return start - len(name), (name, keyword_arguments(text[start:end]))

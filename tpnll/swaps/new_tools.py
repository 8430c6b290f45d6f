"""Requests for tools from outside the log. They keep a model reading its list of tools, whatever that holds."""

import json
import re
import tomllib
from dataclasses import replace
from functools import cache
from importlib.resources import files
from random import Random
from typing import Any, NamedTuple

from tpnll.episodes import Message, agent_turn, calling
from tpnll.probes import NEW_TOOLS, Swap
from tpnll.swaps.actions import NUMBER
from tpnll.swaps.phrases import ENGLISH
from tpnll.swaps.speech import in_words

VALUE, BRACKET = re.compile(r"\{(\w+)=(.*?)\}"), re.compile(r"\[(.*?)\]")
SIBLING_EVERY = 3  # lists. With more, the model calls whatever is offered, and with none it declines too much.
TYPES = {int: "integer", float: "number", str: "string"}


class NewRequest(NamedTuple):
    text: str
    values: dict[str, Any]
    vague_text: str  # without one required value
    lacking: str  # that value's argument


class NewTool(NamedTuple):
    schema: dict[str, Any]
    requests: list[NewRequest]


class Topic(NamedTuple):
    tools: list[NewTool]
    question: str  # which needs no tool
    answer: str


def new_request(marked: str) -> NewRequest:
    values = {name: json.loads(text) if NUMBER.fullmatch(text) else text for name, text in VALUE.findall(marked)}
    whole, vague = (VALUE.sub(r"\2", BRACKET.sub(kept, marked)) for kept in (r"\1", ""))
    lacking, _ = VALUE.findall(BRACKET.findall(marked)[0])[0]
    return NewRequest(whole, values, vague, lacking)


def new_tool(name: str, does: str, takes: dict[str, str], requests: list[str]) -> NewTool:
    read = [new_request(marked) for marked in requests]
    types = {argument: TYPES[type(value)] for request in read for argument, value in request.values.items()}
    properties = {argument: {"type": types[argument], "description": about} for argument, about in takes.items()}
    required = [argument for argument in takes if all(argument in request.values for request in read)]
    parameters = {"type": "object", "properties": properties, "required": required}
    return NewTool(
        {"type": "function", "function": {"name": name, "description": does, "parameters": parameters}}, read
    )


@cache
def new_topics() -> list[Topic]:
    topics = tomllib.loads(files(__package__).joinpath("new_tools.toml").read_text("utf-8")).values()
    return [Topic([new_tool(name, **tool) for name, tool in one["tools"].items()], *one["question"]) for one in topics]


def new_tool_swaps(turn: int, rng: Random) -> list[Swap]:
    """Under one short list: a request for each tool, and three that must get no call.

    One of those lacks a value, one needs no tool, and one is for a tool that is absent, which is mostly a sibling.
    """
    topics = new_topics()
    topic = topics[turn % len(topics)]
    own, sibling = rng.sample(topic.tools, 2)
    absent, *others = [rng.choice(one.tools) for one in rng.sample([t for t in topics if t is not topic], 3)]
    others = others[: rng.randrange(3)]
    if (turn + turn // len(topics)) % SIBLING_EVERY:
        absent = sibling
    else:
        others.append(sibling)
    schemas = tuple(tool.schema for tool in rng.sample([own, *others], 1 + len(others)))

    def swap(kind: str, text: str, label: Message) -> Swap:
        return Swap(
            text, "tools", 0, checked=True, kind=kind, form=NEW_TOOLS, tools=schemas, step=0, label=label.plain()
        )

    def served(tool: NewTool, request: NewRequest) -> Swap:
        function = tool.schema["function"]
        names = [name for name in function["parameters"]["properties"] if name in request.values]
        return swap("intent", request.text, calling((function["name"], {name: request.values[name] for name in names})))

    request = rng.choice(own.requests)
    return [
        *(served(own, one) for one in own.requests),
        *(served(tool, rng.choice(tool.requests)) for tool in others),
        swap("unserved", rng.choice(absent.requests).text, agent_turn(ENGLISH.declines)),
        swap("missing", request.vague_text, agent_turn(ENGLISH.asks.format(in_words(request.lacking)))),
        replace(swap("unserved", topic.question, agent_turn(topic.answer)), label_is_open=True),
    ]

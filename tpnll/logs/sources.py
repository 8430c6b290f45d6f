"""The files that --data and --tools name."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from tpnll.cli import UserError, warn
from tpnll.episodes import Episode, Message, Reading, ToolCall, Tools
from tpnll.logs.calls import argument_types
from tpnll.logs.formats.fields import as_json
from tpnll.logs.formats.tools import inferred_schemas, tool_schemas
from tpnll.logs.records import read_records
from tpnll.logs.trajectories import Row, conversation_key, read_episodes


def read_files(
    paths: Sequence[str], reading: Reading, conversation_key: Callable[[Row], object] = conversation_key
) -> list[list[Episode]]:
    """Each file's episodes. Probe files go by an episode's name, so a file with an earlier one's name is numbered."""
    found, names = [], set[str]()
    for number, path in enumerate(paths, 1):
        episodes = read_episodes(
            path, reading.task_pattern, reading.skip_bad, reading.action_pattern, reading.reader, conversation_key
        )
        if any(episode.name in names for episode in episodes):
            episodes = [replace(episode, name=f"{episode.name} (file {number})") for episode in episodes]
        names.update(episode.name for episode in episodes)
        found.append(episodes)
    return found


def with_tools(episodes: Sequence[Episode], path: str | None) -> list[Episode]:
    """Episodes with this file's schemas, or else with one for each tool that they call. An agent needs them to act."""
    if path:
        tools = _tools(path)
        return [_offering(episode.edited(partial(_retyped, tools)), tools) for episode in episodes]
    lacking = [_calls_without_schema(episode) for episode in episodes]
    inferred = inferred_schemas(chain(*lacking))
    if inferred:
        warn(
            f"The log has no schema for {', '.join(inferred):.300}, so theirs are inferred from the calls, with no "
            "descriptions. Give the real ones with --tools FILE."
        )
    completed = []
    for episode, calls in zip(episodes, lacking, strict=True):
        own, called = episode.steps[0].tools, {call.name for call in calls}
        added = [schema for name, schema in inferred.items() if name in called or not own]
        completed.append(_offering(episode, (*own, *added)) if calls else episode)
    return completed


def _offering(episode: Episode, tools: Tools) -> Episode:
    return replace(episode, steps=tuple(replace(step, tools=tools) for step in episode.steps))


def _calls_without_schema(episode: Episode) -> list[ToolCall]:
    calls = []
    for step in episode.steps:
        offered = [tool["function"]["name"] for tool in step.tools]
        calls += [call for call in step.reply.tool_calls if call.name not in offered]
    return calls


def _retyped(tools: Tools, message: Message) -> Message:
    """A tagged call was read before its schema was known, so a text of digits was taken for a number."""
    calls = []
    for call in message.tool_calls:
        schema = next((t["function"].get("parameters") for t in tools if t["function"]["name"] == call.name), None)
        given = json.loads(call.arguments)
        numbers = [key for key, value in given.items() if type(value) in (int, float)]
        texts = {key: str(given[key]) for key in numbers if argument_types(schema, key) - {"null"} == {"string"}}
        calls.append(call._replace(arguments=as_json(given | texts)) if texts else call)
    return replace(message, tool_calls=tuple(calls))


def _tools(path: str) -> tuple[dict[str, Any], ...]:
    records = [record for _, record in read_records(path)]
    try:
        tools = tool_schemas(records)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    if not tools:
        raise UserError(f"{path} holds no tool. Give a list of schemas.")
    return tools

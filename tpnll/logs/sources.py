"""The files that --data and --tools name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tpnll.cli import UserError
from tpnll.episodes import Episode, Reading
from tpnll.logs.formats.tools import tool_schemas
from tpnll.logs.records import read_records
from tpnll.logs.trajectories import read_episodes


def read_files(paths: Sequence[str], reading: Reading) -> list[list[Episode]]:
    """Each file's episodes. Probe files go by an episode's name, so a file with an earlier one's name is numbered."""
    found, names = [], set[str]()
    for number, path in enumerate(paths, 1):
        episodes = read_episodes(path, reading.task_pattern, reading.skip_bad, reading.action_pattern, reading.reader)
        if any(episode.name in names for episode in episodes):
            episodes = [replace(episode, name=f"{episode.name} (file {number})") for episode in episodes]
        names.update(episode.name for episode in episodes)
        found.append(episodes)
    return found


def with_tools(episodes: Sequence[Episode], path: str | None) -> list[Episode]:
    """Episodes with this file's schemas, if it is given. Without schemas an agent could not make the log's calls."""
    if path and (tools := _tools(path)):
        episodes = [replace(e, steps=tuple(replace(step, tools=tools) for step in e.steps)) for e in episodes]
    for episode in episodes:
        if any(step.reply.tool_calls and not step.tools for step in episode.steps):
            raise UserError(f"{episode.name} has tool calls but no tool schemas. Give them with --tools FILE.")
    return list(episodes)


def _tools(path: str) -> tuple[dict[str, Any], ...]:
    records = [record for _, record in read_records(path)]
    try:
        tools = tool_schemas(records)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    if not tools:
        raise UserError(f"{path} holds no tool. Give a list of schemas.")
    return tools

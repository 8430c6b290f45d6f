"""The files that --data and --tools name."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpnll.cli import UserError
from tpnll.data.episodes import Episode
from tpnll.data.formats import tool_schemas
from tpnll.data.records import read_records
from tpnll.data.trajectories import Reading

Paths = str | tuple[str, ...] | None  # a flag that may be given again
MOST_COPIES = 1000


def files_of(data: str | Path | Sequence[str] | None) -> list[tuple[str, int]]:
    """Each file or folder, and how often it is taken: N times if it is written FILE:N."""
    files = []
    for name in [str(data)] if isinstance(data, str | Path) else data or ():
        match = None if Path(name).exists() else re.fullmatch(r"(.+):([-+]?[\d.]+)", name)
        if match and not (match[2].isdecimal() and 1 <= int(match[2]) <= MOST_COPIES):
            raise UserError(f"In {name}, the number of copies must be a whole number from 1 to {MOST_COPIES}.")
        files.append((match[1], int(match[2])) if match else (name, 1))
    return files


def with_copies(path: str, copies: int) -> str:
    return path if copies == 1 else f"{path}:{copies}"


def read_files(paths: Sequence[str], reading: Reading) -> list[list[Episode]]:
    """Each file's episodes. Probe files go by an episode's name, so a file with an earlier one's name is numbered."""
    found, names = [], set[str]()
    for number, path in enumerate(paths, 1):
        episodes = reading.read(path)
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

"""Episodes from plain chats: JSON Lines of {"messages", "tools", "task"}, in OpenAI's form."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any

from tpnll.cli import UserError
from tpnll.episodes import (
    BAD_EXAMPLE,
    CALL_TAG,
    OBSERVATION,
    Episode,
    Message,
    Step,
    ToolCall,
    agent_turn,
    find_action,
    thinking,
    with_copies,
)
from tpnll.perturb import has_package

# What the package's readers may give a meaning: a task's marker, a tag, a schema, or an acknowledgement of a preamble.
MEANINGFUL = re.compile(
    r"""(task|goal|objective|instruction|question)[\w *]{0,15}:|task is to|observation is|<[|/]?\w|["']name["']""", re.I
)
ACKNOWLEDGES = re.compile(r"\W*(ok|understood|got it|sure|(I.m |I am )?ready|I understand|好的)[^?]*", re.I)


class Unprepared(UserError):
    """The run needs the stage before training, which a copy of the trainer lacks."""


def json_lines(path: str) -> Iterator[tuple[str, Any]]:
    """Each record, with its place."""
    if not Path(path).is_file():
        raise Unprepared(f"{path} is no file.")
    for number, line in enumerate(Path(path).read_bytes().splitlines(), 1):
        place = f"{Path(path).name} line {number}"
        try:
            if line.strip():
                yield place, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise Unprepared(f"{place} is not JSON in UTF-8 ({error}).") from error


def read_chats(paths: Sequence[str], tasks: Mapping[str, str] = {}) -> list[list[Episode]]:
    """Each file's episodes. A task is from `tasks`, by the episode's name; else a field or the first user message."""
    if len({Path(path).name for path in paths}) < len(paths):
        raise Unprepared("Two files of episodes have the same name. Rename one.")
    by_file: list[list[Episode]] = []
    for path in paths:
        by_file.append([])
        for place, record in json_lines(path):
            try:
                by_file[-1].append(_episode(place, record, tasks.get(place)))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                problem = f"{error} is missing" if isinstance(error, KeyError) else error
                raise Unprepared(f"{place} is no plain chat in OpenAI's form: {problem}.") from error
        if not by_file[-1]:
            raise Unprepared(f"{path} is empty. Give a file with an episode on each line.")
    return by_file


def _episode(name: str, record: dict[str, Any], task: str | None) -> Episode:
    turns = record["messages"]
    if any(str(record.get(key)).lower() in ("false", "0") for key in BAD_EXAMPLE):
        raise ValueError("it is marked as a bad example")
    if has_package() and record.keys() - {"messages", "tools", "task"}:
        raise ValueError("it has further fields")
    json.dumps(record, ensure_ascii=False).encode()  # half a character cannot be tokenized
    messages = [_message(turn) for turn in turns]
    first = next((message.content for message in messages if message.role == "user"), "")
    task = task or record.get("task") or first
    task = task.strip()
    conversation = tuple(with_copies(message, task) for message in messages)
    tools = tuple({"type": "function", "function": tool["function"]} for tool in record.get("tools") or ())
    steps, has_task = [], False
    for i, message in enumerate(conversation):
        has_task = has_task or bool(message.spans_of("task"))
        if message.role == "assistant" and i and conversation[i - 1].role == "assistant":
            raise ValueError("one reply is spread over several messages")
        if message.tool_calls and not tools:
            raise ValueError("it has tool calls, but no schemas under `tools`")
        if message.role == "assistant" and has_task and turns[i].get("weight", 1):
            steps.append(Step(conversation, i, tools))
    if not steps:
        raise ValueError(f"no trained reply follows the task {task!r:.200}")
    return Episode(name, task, tuple(steps))


def _message(turn: dict[str, Any]) -> Message:
    """Whatever the package would read in another way is refused."""
    known = "role", "content", "tool_calls", "tool_call_id", "name", "weight", "reasoning_content"
    unknown = [key for key, value in turn.items() if key not in known and value not in (None, [])]
    role, content = turn["role"].replace("developer", "system"), turn.get("content") or ""
    if unknown or role not in ("system", "user", "assistant", "tool") or turn.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message has the role {role!r} and the fields {', '.join(turn)}")
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        content = ("" if role == "assistant" else "\n").join(part["text"] for part in content)
    if not isinstance(content, str) or (role == "assistant" and CALL_TAG.search(content)):
        raise ValueError("a message's content is not plain text")
    if role != "assistant":
        return Message(role, content, tool_call_id=turn["tool_call_id"] if role == "tool" else None)
    if re.match(r'\s*\[?\s*\{\s*"name":[^,]+,\s*"(arguments|parameters)"', content):
        raise ValueError("a reply has a tool call in its text")
    if OBSERVATION.search(content, find_action(content)[0].end):
        raise ValueError("a reply holds an observation")
    calls = []
    for call in turn.get("tool_calls") or ():
        given = call["function"]["arguments"] or {}
        fields = {**(json.loads(given) if isinstance(given, str) else given)}
        text = given if isinstance(given, str) else json.dumps(fields, ensure_ascii=False)
        calls.append(ToolCall(call["function"]["name"], text, call["id"]))
    return agent_turn(thinking(turn.get("reasoning_content") or "") + content, tuple(calls))


def is_unambiguous(episodes: Sequence[Episode]) -> bool:
    """Whether the package's readers would surely give these episodes of one file too. They take longer to load."""
    tasks = Counter(episode.task for episode in episodes)
    shared = commonprefix(list(tasks)), commonprefix([task[::-1] for task in tasks])[::-1]  # noqa: RUF071
    has_boilerplate = any(re.search(r"[:.!?]\W*\s", text) for text in shared)
    openings = {(episode.task, episode.actions[0], len(episode.steps)) for episode in episodes}
    may_begin_another = len({opening[:2] for opening in openings}) < len(openings)
    is_varied = 2 * max(tasks.values()) <= len(episodes)
    return is_varied and not has_boilerplate and not may_begin_another and all(map(_is_simple, episodes))


def _is_simple(episode: Episode) -> bool:
    """The first user message is one line and the task, and tools are called and answered as the API has it."""
    conversation, tools = episode.steps[0].conversation, [tool["function"] for tool in episode.steps[0].tools]
    first, *rest = [message for message in conversation if message.role != "system"]
    if first.content != episode.task or "\n" in episode.task or ACKNOWLEDGES.fullmatch(rest[0].content):
        return False
    if not all(_is_json_schema(tool.get("parameters")) for tool in tools):
        return False
    names, waiting = {tool.get("name") for tool in tools}, set[str | None]()
    for message in conversation:
        if message.role == "assistant":
            waiting = {call.id for call in message.tool_calls}
            is_simple = all(call.name in names and call.id for call in message.tool_calls)
            is_simple = is_simple and not any(str(name) in message.content for name in names)
        elif message.role == "tool":
            is_simple = message.tool_call_id in waiting and "<tool_res" not in message.content
            waiting.discard(message.tool_call_id)
        else:
            is_simple = bool(message.content) and not MEANINGFUL.search(message.content)
        if not is_simple:
            return False
    return True


def _is_json_schema(schema: Any) -> bool:
    """And not one of the dialects, with null properties or with types in capitals."""
    is_object = isinstance(schema, dict) and isinstance(schema.get("properties"), dict)
    return is_object and not re.search(r'null[,}]|"type": "[A-Z]', json.dumps(schema))

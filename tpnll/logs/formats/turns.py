"""From a record's turns to messages: one for each reply, and each tool result tied to its call."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from tpnll.cli import UserError
from tpnll.episodes import (
    ACTION_MARKERS,
    CALL_TAG,
    Message,
    ToolCall,
    action_marker,
    agent_turn,
    find_action,
    split_thought,
    thinking,
)
from tpnll.logs.formats.apis import plain_part, plain_turn, unbundled
from tpnll.logs.formats.fields import (
    CONTENT,
    READER,
    ROLE,
    Turn,
    as_json,
    as_text,
    kind_of,
    listed,
    nested,
    pick,
)
from tpnll.logs.formats.masks import is_trained
from tpnll.logs.formats.text import played_out, tagged_results
from tpnll.logs.formats.written import ARGUMENTS, NAME, written_calls, written_tools
from tpnll.logs.records import parse_json, unreadable

CALLS = ("tool_calls", "function_call", "tool_call", "function_calls")
RESULT = re.compile(r"\s*+(?:[\[{<]|\W*+(?:\w+ )?(?:observation|result|response|output)\b)", re.I)
HOLDS_CALLS = re.compile(r"(?:tool|function)[_ -]?(?:call|use|invocation|request)s?$", re.I)
THOUGHT = ("reasoning_content", "reasoning", "thinking")
ROLES: dict[str, Any] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "environment", "env"), "user"),
    **dict.fromkeys(("assistant", "gpt", "agent", "model", "ai", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
RESULT_PARTS = (*TEXT_PARTS, "tool_result", "image", "image_url", "input_image")  # other results are data, as JSON


@dataclass
class Chat:
    """One record's conversation, before its task is known."""

    messages: list[Message] = field(default_factory=list)
    flags: dict[int, bool] = field(default_factory=dict)  # the record's own word on whether to train a turn
    given: int = 0  # so many messages are a row's prompt, whose agent turns are history
    shown: int = 0  # so many messages come before the episode itself, as a demonstration
    tools: tuple[dict[str, Any], ...] = ()
    listed: tuple[dict[str, Any], ...] = ()  # the tools whose schemas stand in the text before the first reply
    task: str | None = None  # what a field says
    doubts: dict[str, str] = field(default_factory=dict)  # what the user should hear: a warning, and what shows it

    def replies(self) -> list[int]:
        turns = range(self.given, len(self.messages))
        return [i for i in turns if self.messages[i].role == "assistant" and self.flags.get(i, True)]

    def move_tools(self) -> None:
        """Take the schemas out of the prompt's text. The chat template shows them, and they would stand twice."""
        own, moved = frozenset(tool["function"]["name"] for tool in self.tools), list[dict[str, Any]]()
        for i, message in enumerate(takewhile(lambda message: message.role != "assistant", self.messages)):
            text, tools = written_tools(message.content, own)
            self.messages[i] = replace(message, content=text)
            moved += tools
        if moved:
            self.doubts["the schemas in the prompt's text are left to the chat template"] = moved[0]["function"]["name"]
        self.tools = self.tools or tuple(moved)


class Entry(NamedTuple):
    """A message, and the turn that it comes from. That may be one of a turn's parts."""

    message: Message
    turn: Turn
    number: int = 0  # the turn's place in the record, from 1
    trained: bool | None = None


def is_turn(value: Any) -> bool:
    turn = plain_turn(value)
    return isinstance(pick(turn, *ROLE), str) and pick(turn, *CONTENT, *CALLS) is not None


def role_name(turn: Any) -> str:
    return str(pick(turn, *ROLE) or "missing").strip().lower().replace("-", "_")


def role_of(turn: Any) -> Any:
    if (role := ROLES.get(role_name(plain_turn(turn)))) is None:
        what = f"its `type` is {pick(turn, 'type')!s:.60} and " if pick(turn, "type") else ""
        raise UserError(
            f"{what}the `role` is {role_name(turn):.60}. Make it system, user, assistant or tool, or {READER}."
        )
    return role


def add_turns(chat: Chat, turns: list[Turn], given: int, pattern: re.Pattern[str] | None) -> None:
    """Append the turns as messages. The first `given` of them are a row's prompt."""
    entries = list(whole_replies(list(read_entries(turns, pattern, chat)), given))
    waiting: dict[str, ToolCall] = {}
    for i, (message, turn, number, trained) in enumerate(entries):
        try:
            may_answer = waiting and message.role in ("user", "tool") and not pick(turn, "verbatim")
            tagged = tagged_results(message.content) if may_answer else []
            before = entries[i - 1].turn  # after a call in its text, a harness speaks as the user
            if may_answer and (before.get("tagged") or (before.get("written") and RESULT.match(message.content))):
                message = replace(message, role="tool")
            for result in tagged:
                call_id = message.tool_call_id if len(tagged) == 1 else None
                answer = replace(message, role="tool", content=result["content"], tool_call_id=call_id)
                chat.messages += tool_results(answer, result["name"], waiting, [])
            if message.role == "tool" and not tagged:
                last = all(entry.message.role != "tool" for entry in entries[i + 1 : i + 2])
                splits = ways_to_split(message.content, turn) if last and len(waiting) > 1 else []
                chat.messages += tool_results(message, pick(turn, "name", "function", "tool_name"), waiting, splits)
            elif not tagged:
                chat.messages.append(message := with_call_ids(message, len(chat.messages)))
                waiting = {call.id: call for call in reversed(message.tool_calls)}  # popped from the end
        except UserError as error:
            raise UserError(f"turn {number}: {error}") from error
        if trained is not None and message.role == "assistant":
            chat.flags[len(chat.messages) - 1] = trained
        if number <= given:
            chat.given = len(chat.messages)
        if pick(turn, "is_demo") is True:
            chat.shown = len(chat.messages)


def read_entries(turns: list[Turn], pattern: re.Pattern[str] | None, chat: Chat) -> Iterator[Entry]:
    has_replied, users_turn = False, Turn()
    for number, turn in ((n, part) for n, whole in enumerate(turns, 1) for part in unbundled(plain_turn(whole))):
        try:
            role = role_of(turn)
            has_replied = has_replied or role == "assistant"
            users_turn = turn if role == "user" else users_turn
            trained = is_trained(turn, users_turn) if role == "assistant" else None
            for whole, source in turn_messages(turn, pattern):
                if not has_replied:
                    chat.listed += written_tools(whole.content)[1]
                for message, part in unfolded(whole, source, chat, is_step=trained is not False):
                    yield Entry(message, part, number, trained)
        except UserError as error:
            raise UserError(f"turn {number}: {error}") from error


def unfolded(message: Message, turn: Turn, chat: Chat, is_step: bool) -> list[tuple[Message, Turn]]:
    """A reply's text may hold its tool calls, or the observations and replies that followed it."""
    text, pattern = message.content, message.action_pattern
    if message.role != "assistant" or message.tool_calls or pick(turn, "verbatim"):
        return [(message, turn)]
    marker = action_marker(text, pattern)[1]
    is_command = marker and (marker.re is pattern or not (marker.re is ACTION_MARKERS[-1] or CALL_TAG.search(text)))
    try:
        said, calls = (text, []) if is_command else written_calls(text, chat.tools or chat.listed)
    except UserError:
        if is_step:
            raise
        calls = []  # a garbled call that is only history
    if problem := unreadable(calls):
        raise UserError(f"the tool call: {problem}")
    if calls:
        how = {"written": True, "tagged": bool(CALL_TAG.search(text))}
        return [(agent_turn(said, tuple(map(tool_call, calls)), pattern), turn | how)]
    parts = played_out(text, pattern)
    if len(parts) > 1:
        chat.doubts["a reply holds an observation, which is read as the environment's and not trained"] = text
    return [pair for part in parts for pair in turn_messages(part, pattern)] or [(message, turn)]


def whole_replies(entries: list[Entry], given: int) -> Iterator[Entry]:
    """Join the messages of one reply: a thought, a text and each parallel call may all be logged apart."""
    runs = [list(run) for _, run in groupby(entries, lambda entry: entry.message.role == "assistant")]
    for run, following in zip(runs, [*runs[1:], []], strict=False):
        answered = bool(following) and following[0].message.role == "tool"
        reply = [run[0]]
        for entry in run[1:]:
            before = reply[-1]
            apart = entry.trained != before.trained or before.number <= given < entry.number
            if entry.message.role != "assistant" or apart or is_finished(before, entry.message, answered):
                yield joined(reply)
                reply = []
            reply.append(entry)
        yield joined(reply)


def is_finished(entry: Entry, following: Message, answered: bool) -> bool:
    """Whether the agent's next message is a new reply, because the log left out what the agent saw in between."""
    if entry.message.tool_calls:
        return not (following.tool_calls or answered)
    is_marked = find_action(entry.message.content, entry.message.action_pattern)[1]
    return pick(entry.turn, "verbatim") is True or (is_marked and not following.tool_calls)


def joined(reply: list[Entry]) -> Entry:
    if len(reply) == 1:
        return reply[0]
    thoughts, texts = zip(*(split_thought(entry.message.content) for entry in reply), strict=True)
    content = thinking("\n".join(filter(None, map(str.strip, thoughts)))) + "\n\n".join(filter(str.strip, texts))
    calls = tuple(call for entry in reply for call in entry.message.tool_calls)
    return reply[-1]._replace(message=agent_turn(content, calls, reply[0].message.action_pattern))


def turn_messages(turn: Turn, pattern: re.Pattern[str] | None = None) -> list[tuple[Message, Turn]]:
    """A turn as a message, after any tool results that it holds as parts."""
    role, content = role_of(turn), pick(turn, *CONTENT, "refusal")
    calls, thought = listed(pick(turn, *CALLS)), pick(turn, *THOUGHT)
    if role_name(turn) in ("function_call", "tool_call") and not calls:
        content, calls = announced_calls(content)
    elif calls and isinstance(calls[0], str):
        calls = [call for text in calls if text for call in announced_calls(text)[1]]
    parts = [*map(plain_part, listed(content))]
    if role == "tool" and not any(kind_of(part) in RESULT_PARTS for part in parts):
        parts = [as_text(content)]
    texts, thoughts, results = [], [thought] if isinstance(thought, str) else [], []
    for part in parts:
        kind = kind_of(part) or "text"
        body = pick(part, "text", "value", "content", kind) if isinstance(part, dict) else part
        if kind in TEXT_PARTS and isinstance(body, str):
            texts.append(body)
        elif kind in ("reasoning", "thinking", "redacted_thinking"):
            thoughts += thought_texts(part, body)
        elif kind in ("tool_call", "tool_use"):
            calls.append(parse_json(body, "the tool call") if isinstance(body, str) else body or part)
        elif kind == "tool_result":
            call_id = pick(part, "tool_use_id", "tool_call_id") or pick(turn, "tool_call_id")
            result = {"role": "tool", "tool_call_id": call_id, "name": pick(part, "name", "tool_name")}
            result["content"] = "" if body in (None, []) else body
            results += turn_messages(result)
        elif kind != "step_start":
            raise UserError(
                f"the content holds {part!r:.60}. Only text, reasoning and tool calls are read: remove it, or {READER}."
            )
    if role == "assistant":
        unread = [key for key in turn if HOLDS_CALLS.search(key) and turn[key] and isinstance(turn[key], list | dict)]
        unread += ["recipient"] if pick(turn, "recipient") not in (None, "all", "user", "assistant") else []  # Harmony
        if unread and not calls:
            raise UserError(
                f"`{unread[0]:.60}` holds calls in a form that is not read. Make it `tool_calls`, or {READER}."
            )
        text = thinking("\n".join(thoughts)) + "".join(texts)
        return [*results, (agent_turn(text, tuple(map(tool_call, calls)), pattern), turn)]
    if calls or not (texts or results):
        raise UserError(f"a {role} turn has {'a tool call' if calls else 'no `content`'}. Give it text alone.")
    offered = listed(pick(turn, "admissible"))
    if not all(isinstance(action, str) for action in offered):
        raise UserError("`admissible` is not a list of strings. Fix or remove it.")
    text, admissible = sys.intern("\n".join(texts)), tuple(map(sys.intern, offered))  # what repeats is held once
    call_id = str(pick(turn, "tool_call_id") or "") if role == "tool" else None
    return results + ([(Message(role, text, tool_call_id=call_id, admissible=admissible), turn)] if texts else [])


def announced_calls(content: Any) -> tuple[str, list[Any]]:
    """The thought and the calls of a turn whose role says that it is a call."""
    if isinstance(content, list) and all(kind_of(part) == "text" for part in content):
        content = "".join(str(pick(part, "text")) for part in content)
    if not isinstance(content, str):
        return "", listed(content)
    head, mark, body = content.rpartition("</think>")
    calls = [] if body.lstrip().startswith(("{", "[")) else written_calls(body, (), is_call=True)[1]
    return head + mark, calls or listed(parse_json(body, "the tool call"))


def thought_texts(part: dict[str, Any], body: Any) -> list[str]:
    """A reasoning part's text. Where that is encrypted or absent, its summary."""
    pieces = listed(body if body and not pick(part, "redacted") else pick(part, "summary"))
    return [text for piece in pieces if isinstance(text := pick(piece, "text") or piece, str)]


def tool_call(call: Any) -> ToolCall:
    function = pick(call, "function") if isinstance(pick(call, "function"), dict) else call
    if pick(call, "custom") is not None:  # a custom tool takes one text
        function = {"name": nested(call, "custom", "name"), "arguments": {"input": nested(call, "custom", "input")}}
    name = pick(function, *NAME)
    written = pick(function, *ARGUMENTS) or {}
    arguments = parse_json(written, "the tool call's arguments") if isinstance(written, str) else written
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise UserError(f"the tool call is {call!r:.80}. Give it a `name`, and a JSON object as `arguments`.")
    text = as_json(arguments)
    call_id = pick(call, "id", "tool_call_id", "call_id")
    return ToolCall(name, written if isinstance(written, str) else text, str(call_id or ""))


def with_call_ids(message: Message, index: int) -> Message:
    """Give an id to each call that has none. Mistral's template insists on nine letters and digits."""
    calls = tuple(call._replace(id=call.id or f"c{index:05}{i:03}") for i, call in enumerate(message.tool_calls))
    if len({call.id for call in calls}) < len(calls):
        raise UserError("two tool calls have the same `id`. Make them differ.")
    return replace(message, tool_calls=calls) if calls else message


def ways_to_split(result: str, turn: Turn) -> list[list[Any]]:
    """One message may answer several calls: by its parts, as a list, or with a JSON value on each line."""
    parts = [pick(part, "text") for part in listed(pick(turn, *CONTENT)) if kind_of(part) in TEXT_PARTS]
    ways = [parts]
    with suppress(UserError):
        ways.append(listed(parse_json(result, "the result")))
    with suppress(UserError):
        ways.append([parse_json(line, "the result") for line in result.split("\n") if line.strip()])
    return ways


def tool_results(message: Message, name: Any, waiting: dict[str, ToolCall], splits: list[list[Any]]) -> list[Message]:
    """A result answers the call with its id, else the first with its tool's name, else the first.

    With no call waiting it is an observation, and one of its `splits` may answer all the calls.
    """
    if not waiting:
        return [replace(message, role="user", tool_call_id=None)]
    if message.tool_call_id and message.tool_call_id not in waiting:
        raise UserError(f"no call waits for the `tool_call_id` {message.tool_call_id!r:.60}. Fix or remove it.")
    for answers in () if message.tool_call_id else splits:
        if len(answers) == len(waiting):
            return [Message("tool", as_text(answer), tool_call_id=waiting.popitem()[0]) for answer in answers]
    named = (call.id for call in reversed(waiting.values()) if name and call.name == name)
    call_id = message.tool_call_id or next(named, None) or next(reversed(waiting))
    return [replace(message, tool_call_id=waiting.pop(call_id).id)]

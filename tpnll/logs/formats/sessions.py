"""The session files of Claude Code, Codex and Gemini CLI. Their lines are events, which add up to one conversation."""

import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from tpnll.cli import warn_once
from tpnll.logs.formats.apis import plain_turn
from tpnll.logs.formats.fields import COMPACTION, Turn, listed, nested, pick
from tpnll.logs.formats.turns import is_turn
from tpnll.logs.records import Records

# What these programs say in the user's name: reminders, the environment, a slash command's output, AGENTS.md.
INJECTED = re.compile(r"<[\w -]+>.*</[\w -]+>|# AGENTS\.md instructions.*", re.S)
SIDE = "A session's side conversations and undone turns are left out."


def sessions(records: Records) -> Records:
    """A file's records. If they are the events of sessions, one record for each session."""
    first = next(records, None)
    if first is None:
        return
    read = reader_for(first[1])
    if not read:
        yield from chain([first], records)
        return
    for place, events in split(chain([first], records), read):
        turns = read(events)
        opening = turns[: turns.index(COMPACTION)] if COMPACTION in turns else turns
        if any(pick(turn, "role") == "assistant" for turn in opening):
            yield place, {"messages": turns, "task": next(filter(None, map(typed_text, turns)), None)}
        else:
            warn_once("A session that is a subagent's, starts from a summary or has no reply is left out.")


def reader_for(event: Any) -> Callable[[list[Any]], list[Turn]] | None:
    if pick(event, "type") == "session_meta":
        return codex
    if pick(event, "projecthash") and pick(event, "sessionid"):
        return gemini_cli
    is_event = pick(event, "type") and not is_turn(event) and pick(event, "messages", "input", "prompt") is None
    return claude_code if is_event and pick(event, "sessionid", "leafuuid", "snapshot") else None


def split(records: Iterator[tuple[str, Any]], read: Callable[..., Any]) -> list[tuple[str, list[Any]]]:
    """Files may have been joined. Codex and Gemini CLI start each with a header."""
    found: list[tuple[str, list[Any]]] = []
    for place, event in records:
        if not found or (read is not claude_code and reader_for(event) is read):
            found.append((place, []))
        found[-1][1].append(event)
    return found


def typed_text(turn: Turn) -> str | None:
    """The first part of a message that a person typed, if there is one."""
    if pick(turn, "role") != "user" or pick(turn, "injected"):
        return None
    texts = [part if isinstance(part, str) else pick(part, "text") for part in listed(pick(turn, "content"))]
    return next((text for text in texts if isinstance(text, str) and not INJECTED.fullmatch(text.strip())), None)


def claude_code(events: list[Any]) -> list[Turn]:
    """Each event names its parent. A reply has a line for each part, and its parallel calls branch off the chain."""
    by_id = {str(pick(e, "uuid")): e for e in events if pick(e, "uuid") and not pick(e, "issidechain")}
    said = [name for name, event in by_id.items() if pick(event, "message")]
    path, name = set(), said[-1] if said else ""
    while name in by_id and name not in path:
        path.add(name)
        name = str(pick(by_id[name], "parentuuid", "logicalparentuuid"))

    def reply_id(name: str) -> str | None:
        return (
            str(nested(by_id[name], "message", "id") or name) if pick(by_id.get(name), "type") == "assistant" else None
        )

    kept = set(map(reply_id, path)) - {None}
    turns: list[Turn] = []
    replies: dict[str | None, Turn] = {}
    for name, event in by_id.items():
        content = listed(nested(event, "message", "content"))
        is_result = any(pick(part, "type") == "tool_result" for part in content)
        if name not in path and reply_id(str(pick(event, "parentuuid")) if is_result else name) not in kept:
            if content:
                warn_once(SIDE)
        elif pick(event, "subtype") == "compact_boundary":
            turns.append(COMPACTION)
        elif nested(event, "attachment", "type") == "queued_command":  # typed while the agent was at work
            turns.append({"role": "user", "content": nested(event, "attachment", "prompt")})
        elif pick(event, "type") == "user" and content:
            turns.append({"role": "user", "content": content, "injected": pick(event, "ismeta")})
        elif reply_id(name) in replies:
            replies[reply_id(name)]["content"] += content
        elif reply_id(name) and nested(event, "message", "model") != "<synthetic>":  # that is an error's notice
            replies[reply_id(name)] = {"role": "assistant", "content": content}
            turns.append(replies[reply_id(name)])
    if said and any(pick(event, "issidechain") for event in events):
        warn_once(SIDE)
    return turns


def codex(events: list[Any]) -> list[Turn]:
    """The model saw the Responses items. The other events repeat those for the screen."""
    header = pick(events[0], "payload")
    if nested(header, "source", "subagent"):
        return []
    system = nested(header, "base_instructions", "text")
    turns: list[Turn] = [{"role": "system", "content": system}] if system else []
    for event in events:
        kind, payload = pick(event, "type"), pick(event, "payload")
        if kind == "compacted":
            turns.append(COMPACTION)
        elif kind == "response_item" and pick(payload, "type") != "ghost_snapshot":
            turns.append(payload)
        elif pick(payload, "type") == "thread_rolled_back":
            starts = [i for i, turn in enumerate(turns) if typed_text(turn)]
            count = pick(payload, "num_turns")
            if starts and isinstance(count, int) and count > 0:
                del turns[starts[-count:][0] :]
                warn_once(SIDE)
    return [*map(plain_turn, turns)]


def gemini_cli(events: list[Any]) -> list[Turn]:
    """One object with `messages`, or else lines that add a message, write it anew or take messages back."""
    if pick(events[0], "kind") == "subagent":
        return []
    messages: dict[str, Any] = {}
    for event in events:
        whole = pick(pick(event, "$set") or event, "messages")
        removed = listed(nested(event, "$patch", "removeids"))
        if whole is not None:
            removed = list(messages.keys() - {str(pick(message, "id")) for message in listed(whole)})
        if any(str(name) in messages for name in removed):  # the history was compressed
            return [*gemini_turns(list(messages.values())), COMPACTION]
        if pick(event, "$rewindto"):
            names, first = list(messages), str(pick(event, "$rewindto"))
            messages = {name: messages[name] for name in names[: names.index(first) if first in names else 0]}
            warn_once(SIDE)
        for message in filter(is_for_gemini, [event] if whole is None else listed(whole)):
            messages[str(pick(message, "id"))] = message
    return gemini_turns(list(messages.values()))


def is_for_gemini(message: Any) -> bool:
    """Notices and the user's /commands are recorded too."""
    if pick(message, "type") != "user":
        return pick(message, "type") == "gemini"
    return not (typed_text({"role": "user", "content": pick(message, "content")}) or "").startswith(("/", "?"))


def gemini_turns(messages: list[Any]) -> list[Turn]:
    """A call and its result stand under `toolCalls`, and may stand among a message's parts as well."""
    turns, seen = [], set[tuple[str, str]]()

    def add(role: str, parts: list[Any]) -> None:
        new = []
        for part in filter(None, parts):
            kind = "functioncall" if role == "assistant" else "functionresponse"
            key = kind, str(nested(part, kind, "id") or "")
            if not key[1] or key not in seen:
                seen.add(key)
                new.append(part)
        if new:
            turns.append({"role": role, "content": new})

    for message in messages:
        calls = listed(pick(message, "toolcalls"))
        parts = listed(pick(message, "content"))
        parts += [{"functionCall": {key: pick(call, key) for key in ("id", "name", "args")}} for call in calls]
        add("user" if pick(message, "type") == "user" else "assistant", parts)
        add("user", [part for call in calls for part in listed(pick(call, "result"))])
    return turns

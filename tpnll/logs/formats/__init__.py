"""The shapes that recorded conversations come in, each turned into a `Chat` of plain messages."""

import re
from contextlib import suppress
from typing import Any

from tpnll.cli import UserError
from tpnll.episodes import find_action
from tpnll.logs.formats.apis import plain_request
from tpnll.logs.formats.fields import COMPACTION, CONTENT, READER, Turn, as_text, listed, pick
from tpnll.logs.formats.masks import refuse_listed_masks
from tpnll.logs.formats.text import END, transcript, untemplated
from tpnll.logs.formats.tools import tool_schemas
from tpnll.logs.formats.traces import traced
from tpnll.logs.formats.turns import Chat, add_turns, is_turn, role_name, role_of
from tpnll.logs.formats.written import as_calls
from tpnll.logs.literals import literal_or_none
from tpnll.logs.records import parse_cell, without_nulls

CONVERSATION = ("messages", "conversations", "conversation", "contents", "traj", "trajectory", "chat", "transcript")
PROMPT = ("prompt", "instruction", "input", "query", "question")
COMPLETION = ("completion", "response", "output", "action", "answer", "answers")
SPAN = ("trace_id", "span_id")
LIST_OF_TURNS = re.compile(r"\s*+\[\s*+\{")


def read_chat(record: Any, action_pattern: re.Pattern[str] | None = None) -> Chat:
    """Read a conversation, a prompt with its completion, or a transcript."""
    if pick(record, "rejected") is not None:
        raise UserError("the record is a preference pair. Keep the chosen conversation alone, under `messages`.")
    own_pattern = pick(record, "action_pattern")
    action_pattern = action_pattern or (own_pattern if isinstance(own_pattern, re.Pattern) else None)
    if pick(record, "model_calls"):
        record = record | traced(listed(pick(record, "model_calls")))
    record = plain_request(record)
    task = pick(record, "task", "task_description", "goal", "instruction_text")
    chat = Chat(tools=tool_schemas(pick(record, "tools", "functions") or other_tools(record)))
    chat.task = task.strip() if isinstance(task, str) else None
    whole, prompt = conversation_of(record), pick(record, *PROMPT)
    completion, truth = pick(record, *COMPLETION), pick(pick(record, "reward_model"), "ground_truth")
    if whole is None and prompt is not None and (completion is not None or truth is not None):
        turns = prompt_turns(record)
        opened = turns.pop()["content"] if turns and pick(turns[-1], "open") is True else ""
        if completion is None:  # no continuation of the text that opens the reply, such as "<think>"
            completion, opened = truth, ""
            chat.doubts["reward_model.ground_truth is trained as the whole reply, with no thought or tags"] = str(truth)
        # In the Responses API `input` is the episode so far, and not the history of one step.
        is_row = not any(pick(turn, "call_id") for turn in turns) and pick(record, "instructions") is None
        given, turns = len(turns) if is_row else 0, turns + completion_turns(opened, completion)
    else:
        given, turns = 0, as_turns(pick(record, "text") if whole is None else whole)
        if turns and completion is not None and role_of(turns[-1]) != "assistant":
            turns = turns + reply_beside(record, turns)
    if pick(record, "format") and pick(record, "game"):  # our own recording, where a garbled call was played as text
        turns = [turn | {"verbatim": True} if isinstance(turn, dict) else turn for turn in turns]
    if COMPACTION in turns:
        end = turns.index(COMPACTION)
        chat.doubts["an episode ends where the agent's context was compacted"] = f"after turn {end} of {len(turns)}"
        turns = turns[:end]
    refuse_listed_masks(record, len(turns))
    refuse_unread_prompt(record)
    system = pick(record, "system", "system_prompt") or pick(next(iter(turns), None), "instructions")
    if system and turns and role_of(turns[0]) != "system":
        given, turns = given + 1, [{"role": "system", "content": system}, *turns]
    add_turns(chat, without_nulls(turns) if is_padded(turns) else turns, given, action_pattern)
    if not any(message.role == "assistant" for message in chat.messages[chat.given :]):
        keys = f" (its keys: {', '.join(record)[:200]})" if isinstance(record, dict) else ""
        raise UserError(
            f"tpnll finds no actions in the record{keys}. It reads `messages` with agent turns, a `prompt` with its "
            f"`completion`, and the other shapes in docs/data.md. For the rest, {READER}."
        )
    return chat


def refuse_unread_prompt(record: Any) -> None:
    """A reply must not be trained without a field that belongs in its prompt."""
    options, settings = pick(record, "choices", "options"), pick(record, "chat_template_kwargs")
    question = pick(record, *PROMPT)
    if isinstance(question, str) and any(isinstance(one, str) and one not in question for one in listed(options)):
        raise UserError(f"the prompt lacks the record's `choices` or `options`. Put them in it, or {READER}.")
    if isinstance(settings, dict) and any(value and isinstance(value, str | list) for value in settings.values()):
        raise UserError(
            f"`chat_template_kwargs` holds text for the prompt. Put it in a message or `tools`, or {READER}."
        )


def conversation_of(record: Any) -> Any:
    """What holds the whole conversation, under one of the usual keys or any other."""
    if not isinstance(record, dict):
        return record
    if (whole := pick(record, *CONVERSATION)) is not None:
        return whole
    lists = [value for value in record.values() if isinstance(value, list) and any(map(is_turn, value))]
    prompt, completion = pick(record, *PROMPT), pick(record, *COMPLETION, "reward_model")
    if prompt is not None and completion is not None:  # they may only sum up a conversation that stands beside them
        parts = [pick(record, key) for key in (*PROMPT, *COMPLETION)]
        history = pick(record, "history", "chat_history")
        if not (isinstance(prompt, str) and any(pick(turn, *CONTENT) == prompt for turn in listed(history))):
            parts.append(history)
        lists = [turns for turns in lists if not any(turns is part for part in parts)]
        lists = [turns for turns in lists if {"assistant", "gpt", "ai", "model"} & {*map(role_name, turns)}]
    if len(lists) > 1:
        raise UserError(f"the record holds several conversations. Put the one to read under `messages`, or {READER}.")
    return next(iter(lists), None)


def reply_beside(record: dict[str, Any], turns: list[Turn]) -> list[Turn]:
    """A conversation's last reply may be a field. One such as `answer` or `output` is a label, unless it is a turn."""
    completion = pick(record, *COMPLETION)
    if completion and all(map(is_turn, listed(completion))):
        return listed(completion)
    reply = pick(record, "completion", "response", "action")
    if not isinstance(reply, str) or any(pick(turn, *CONTENT) == reply for turn in turns[-2:]):
        return []
    earlier = [pick(turn, *CONTENT) for turn in turns if role_of(turn) == "assistant"]
    are_marked = earlier and all(isinstance(text, str) and find_action(text)[1] for text in earlier)
    return [] if are_marked and not find_action(reply)[1] else completion_turns("", reply)


def as_turns(value: Any) -> list[Turn]:
    """A whole conversation: a list of turns, that list as text, a chat template's text, or a transcript."""
    if isinstance(value, str) and LIST_OF_TURNS.match(value):
        value = parse_cell(value, "the conversation")
    if isinstance(value, str):
        return [turn for turn in untemplated(value) if turn["content"] or not turn.get("open")] or transcript(value)
    return value if isinstance(value, list) else []


def structured(value: Any) -> Any:
    """The turns that a text holds as JSON. Any other value stays as it is."""
    if isinstance(value, str) and re.match(r"\s*+\[?\s*+\{", value):
        with suppress(UserError):
            parsed = parse_cell(value, "")
            if all(map(is_turn, listed(parsed))):
                return listed(parsed)
    return value


def prompt_turns(record: Any) -> list[Turn]:
    prompt, history = structured(pick(record, *PROMPT)), pick(record, "history", "chat_history")
    if pick(record, *SPAN) is not None and as_text(pick(record, *PROMPT)).lstrip().startswith("{"):
        raise UserError(f"the record is one span of a trace, and not an episode. For a trace, {READER}.")
    if isinstance(prompt, list):
        lone = pick(prompt[0], *CONTENT) if len(prompt) == 1 else None  # verl wraps a templated prompt in one turn
        return (untemplated(lone) if isinstance(lone, str) else []) or list(prompt)
    if not isinstance(prompt, str):
        raise UserError(f"the prompt is neither text nor a list of turns. Make it one of them, or {READER}.")
    if prompt is pick(record, "instruction") and (more := pick(record, "input")):  # Alpaca
        prompt = f"{prompt}\n{more}"
    if isinstance(context := pick(record, "context"), str) and context.strip() not in prompt:  # Dolly
        prompt = f"{prompt}\n{context}"
    earlier = history if isinstance(history, list) else []
    if not all(map(is_turn, earlier)):
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
            raise UserError("`history` is not a list of turns, or of [prompt, reply] pairs. Fix or rename it.")
        earlier = [
            {"role": role, "content": pair[i]} for pair in earlier for i, role in enumerate(("user", "assistant"))
        ]
    return earlier + (untemplated(prompt) or [{"role": "user", "content": prompt}])


def completion_turns(opened: str, completion: Any) -> list[Turn]:
    """One reply, or all the turns of a completion that plays out an episode."""
    completion = structured(completion)
    if isinstance(completion, dict | list) and completion and all(map(as_calls, listed(completion))):
        return [{"role": "assistant", "tool_calls": completion}]
    if isinstance(completion, list) or is_turn(completion):
        return listed(completion)
    if not isinstance(completion, str):
        raise UserError(f"the completion is neither text nor a list of turns. Make it one of them, or {READER}.")
    text = END.sub("", opened + completion)
    turns = transcript(text)
    played = len(turns) > 2 and turns[0]["role"] == "assistant"
    return turns if played else [{"role": "assistant", "content": text}]


def is_padded(turns: list[Turn]) -> bool:
    """Whether the turns went through Arrow, which gives each the keys of all. So it does to the calls' arguments."""
    first = turns[0] if turns and isinstance(turns[0], dict) else {}
    has_null_calls = any(first.get(key, "") is None for key in ("tool_calls", "function_call"))
    return has_null_calls and all(isinstance(turn, dict) and turn.keys() == first.keys() for turn in turns)


def other_tools(record: Any) -> Any:
    """Under these keys a log may also list mere names, which say nothing of the schemas."""
    metadata = pick(record, "metadata")
    metadata = literal_or_none(metadata) if isinstance(metadata, str) else metadata
    with suppress(UserError):
        return list(tool_schemas(pick(record, "tool_definitions", "available_tools") or pick(metadata, "tools")))
    return None

"""A trace's `model_calls`, each an `input` and an `output` in any API's form, as one conversation."""

from typing import Any

from tpnll.cli import warn_once
from tpnll.logs.formats.apis import plain_request, plain_turn, response_turns
from tpnll.logs.formats.fields import Turn, as_text, listed, pick
from tpnll.logs.formats.turns import is_turn, role_of, turn_messages


def traced(calls: list[Any]) -> dict[str, Any]:
    """A call holds the whole conversation so far, or just the new results. Other calls, as for a title, are shorter."""
    conversations: dict[str, dict[str, Any]] = {}  # by the user's first words
    current: dict[str, Any] = {"messages": []}
    for call in calls:
        reply = reply_turns(pick(call, "output"))
        if not reply:  # it failed
            continue
        request = plain_request(request_of(pick(call, "input")))
        prompt = pick(request, "messages", "contents", "input")
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else listed(prompt)
        said = [message for turn in turns for message, _ in turn_messages(plain_turn(turn))]
        opening = next((message.content for message in said if message.role == "user"), None)
        if opening is None:
            current["messages"] += [turn for turn in turns if role_of(turn) != "system"] + reply
        else:
            current = {"messages": turns + reply, "system": pick(request, "system"), "tools": pick(request, "tools")}
            conversations[opening] = max(current, conversations.get(opening, current), key=length)
    if len(conversations) > 1:
        warn_once("A trace holds several conversations, and only its longest is read.")
    return max(conversations.values(), key=length, default={})


def length(conversation: dict[str, Any]) -> tuple[int, bool]:
    return sum(role_of(turn) == "assistant" for turn in conversation["messages"]), bool(conversation["tools"])


def request_of(given: Any) -> Any:
    return given if isinstance(given, dict) and not is_turn(given) else {"messages": given}


def reply_turns(output: Any) -> list[Turn]:
    """From a response object, messages, a message's parts or a text. Any other JSON is a structured reply."""
    if output in (None, "", [], {}):
        return []
    for turns in response_turns(output), listed(output), listed(pick(output, "content")):
        if turns and all(map(is_turn, turns)):
            return turns
    if pick(output, "tool_calls"):
        return [output | {"role": "assistant"}]
    are_parts = isinstance(output, list) and all(pick(part, "type") for part in output)
    return [{"role": "assistant", "content": output if are_parts else as_text(output)}]

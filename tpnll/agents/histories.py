"""What some providers demand of the earlier turns in a request. Each repair changes the messages in place."""

from typing import Any

from tpnll.episodes import short_id

Messages = list[dict[str, Any]]


def sign_calls(messages: Messages) -> None:
    """Gemini wants its own signature on each call. This is its documented placeholder."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["extra_content"] = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def shorten_ids(messages: Messages) -> None:
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["id"] = short_id(call["id"])
        if "tool_call_id" in message:
            message["tool_call_id"] = short_id(message["tool_call_id"])


def add_reasoning(messages: Messages) -> None:
    """DeepSeek's thinking mode wants the field on each reply, and takes an empty one."""
    for message in messages:
        if message["role"] == "assistant":
            message["reasoning_content"] = ""


# By the words with which a server refuses a request that needs it.
REPAIRS = {"thought.?signature": sign_calls, "tool.?call.?id": shorten_ids, "reasoning_content": add_reasoning}

"""OpenAI's Responses API, by way of Chat Completions: a request is turned into its form, and the response back."""

from typing import Any

ENDINGS = {"max_output_tokens": "length", "content_filter": "content_filter"}
FEWEST_TOKENS = 16  # it refuses a lower limit


def request_of(chat: dict[str, Any]) -> dict[str, Any]:
    """The whole history is sent each time, so the server is asked to store nothing."""
    request: dict[str, Any] = {"store": False} | chat
    request["input"] = [item for message in request.pop("messages") for item in items_of(message)]
    if "tools" in request:  # here a tool is strict unless it says otherwise, which makes every argument required
        defaults = {"type": "function", "strict": False, "parameters": {"type": "object", "properties": {}}}
        request["tools"] = [defaults | tool["function"] for tool in request["tools"]]
    if "reasoning_effort" in request:
        request["reasoning"] = {"effort": request.pop("reasoning_effort")}
    return request


def items_of(message: dict[str, Any]) -> list[dict[str, Any]]:
    role, content = message["role"], message["content"]
    if role == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}]
    calls = [{"type": "function_call", "call_id": c["id"]} | c["function"] for c in message.get("tool_calls", ())]
    if calls and not content:
        return calls
    return [{"type": "message", "role": role, "content": content}, *calls]


def completion_of(response: dict[str, Any]) -> dict[str, Any]:
    """Reasoning items are left out, as Chat Completions leaves out the reasoning."""
    items = response["output"]
    message = {
        "content": [part for item in items if item["type"] == "message" for part in item["content"]],
        "tool_calls": [{"function": item} for item in items if item["type"] == "function_call"],
    }
    ending = "stop" if response.get("status", "completed") == "completed" else "error"
    if response.get("status") == "incomplete":
        ending = ENDINGS.get((response.get("incomplete_details") or {}).get("reason", ""), "length")
    usage = response.get("usage") or {}
    return {
        "choices": [{"message": message, "finish_reason": ending}],
        "usage": {"prompt_tokens": usage.get("input_tokens"), "completion_tokens": usage.get("output_tokens")},
        "error": response.get("error"),
    }

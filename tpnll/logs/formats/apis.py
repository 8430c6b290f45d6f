"""The messages of the APIs and frameworks that have a form of their own, each as a plain turn or part."""

from typing import Any

from tpnll.cli import UserError
from tpnll.logs.formats.fields import READER, ROLE, Turn, as_text, kind_of, listed, nested, pick

LANGCHAIN_ROLES = ("human", "ai", "system", "tool", "function", "chat")
PYDANTIC_ROLES = {"system_prompt": "system", "tool_return": "tool", "retry_prompt": "tool"}


def plain_turn(turn: Any) -> Any:
    """A turn with a role, whichever API wrote it. Anything else stays as it is."""
    if not isinstance(turn, dict):
        return turn
    if pick(turn, *ROLE) is not None:
        return with_extras(turn)
    if pick(turn, "parts") is not None:  # Gemini has a default role
        return turn | {"role": "assistant" if pick(turn, "kind") == "response" else "user"}  # as Pydantic AI says it
    return responses_item(turn) or langchain_message(turn) or turn


def unbundled(turn: Any) -> list[Any]:
    """The turns in one message. Vercel's SDK has a call with its result, and Pydantic AI a request with its system."""
    parts = listed(pick(turn, "parts")) or [*listed(pick(turn, "tool_invocations")), pick(turn, "content") or ""]
    if pick(turn, "kind") == "request" and all(pick(part, "part_kind") for part in parts):
        return [{"role": PYDANTIC_ROLES.get(str(kind_of(part)), "user")} | part for part in parts]
    calls = [pick(part, "tool_invocation") or part for part in parts]
    if not any(pick(call, "state") and pick(call, "tool_call_id") for call in calls):
        return [turn]
    turns, results = list[Turn](), list[Turn]()
    reply = {key: value for key, value in turn.items() if key not in ("parts", "toolInvocations", "tool_invocations")}
    for part, call in zip(parts, calls, strict=True):
        call_id = pick(call, "tool_call_id")
        if not call_id:
            turns += [*results, reply | {"content": [part]}] if part and kind_of(part) != "step_start" else results
            results = []
            continue
        name = pick(call, "tool_name") or str(pick(call, "type")).removeprefix("tool-")
        made = {"id": call_id, "name": name, "arguments": pick(call, "input", "args")}
        turns.append(reply | {"content": "", "tool_calls": [made]})
        if (result := pick(call, "output", "result", "error_text")) is not None:
            results.append({"role": "tool", "tool_call_id": call_id, "content": as_text(result)})
    return turns + results


def with_extras(turn: Turn) -> Turn:
    """LangChain and LlamaIndex keep a provider's own fields under `additional_kwargs`."""
    extra = pick(turn, "additional_kwargs")
    if not extra:
        return turn
    found = {key: pick(extra, key) for key in ("tool_call_id", "reasoning_content")}
    found["tool_calls"] = pick(extra, "tool_calls") or pick(extra, "function_call")
    return turn | {key: value for key, value in found.items() if value and not pick(turn, key)}


def responses_item(item: dict[str, Any]) -> Turn | None:
    """A call that the client runs has a `call_id`, also that of a built-in tool, such as a `shell_call`."""
    kind, call_id = str(pick(item, "type")), pick(item, "call_id")
    is_clients = call_id or kind.startswith(("function", "custom"))
    if is_clients and kind.endswith("_call"):
        arguments = pick(item, "arguments", "action", "operation")
        if kind == "custom_tool_call":
            arguments = {"input": pick(item, "input")}
        call = {"id": call_id, "name": pick(item, "name") or kind.removesuffix("_call"), "arguments": arguments}
        return {"role": "assistant", "tool_calls": [call]}
    if is_clients and kind.endswith("_output"):
        return {"role": "tool", "tool_call_id": call_id, "content": pick(item, "output", "tools") or ""}
    if kind == "reasoning":
        return {"role": "assistant", "content": [item]}
    return None


def langchain_message(message: dict[str, Any]) -> Turn | None:
    """As `model_dump`, `messages_to_dict` or `dumpd` writes it."""
    fields, kind = pick(message, "kwargs", "data") or message, pick(message, "type")
    if kind == "constructor":
        kind = str(listed(pick(message, "id"))[-1:]).strip("[']")
    role = str(kind).lower().removesuffix("chunk").removesuffix("message")
    if role not in LANGCHAIN_ROLES or pick(fields, "content") is None:
        return None
    content, calls = pick(fields, "content"), listed(pick(fields, "tool_calls"))
    if calls and isinstance(content, list):  # a provider's own blocks repeat the calls
        content = [part for part in content if pick(part, "type") not in ("tool_use", "tool_call", "function_call")]
    calls += listed(pick(fields, "invalid_tool_calls"))
    return with_extras(fields | {"role": pick(fields, "role") or role, "content": content, "tool_calls": calls})


def plain_part(part: Any) -> Any:
    """A part of a message with a `type`. Gemini and Bedrock tell a part's type by its key."""
    if pick(part, "type") == "tool_call_response":  # OpenTelemetry's
        return {"type": "tool_result", "tool_call_id": pick(part, "id"), "content": pick(part, "response", "result")}
    if kind_of(part) == "tool_result" and pick(part, "output", "result") is not None:  # Vercel's
        output = pick(part, "output", "result")
        return part | {"content": as_text(pick(output, "value") if kind_of(output) and "value" in output else output)}
    if not isinstance(part, dict) or kind_of(part):
        return part
    return gemini_part(part) or bedrock_block(part) or part


def gemini_part(part: dict[str, Any]) -> dict[str, Any] | None:
    if (call := pick(part, "function_call")) is not None:
        return {"type": "tool_call", "tool_call": call}
    if (result := pick(part, "function_response")) is not None:
        content = as_text(pick(result, "response") or {})
        return {
            "type": "tool_result",
            "tool_call_id": pick(result, "id"),
            "name": pick(result, "name"),
            "text": content,
        }
    is_signature = pick(part, "thought_signature") and sum(map(bool, part.values())) == 1
    if pick(part, "thought") is True or is_signature:
        return {"type": "reasoning", "text": pick(part, "text")}
    return None


def bedrock_block(block: dict[str, Any]) -> dict[str, Any] | None:
    if isinstance(call := pick(block, "tooluse"), dict):
        return {"type": "tool_call", "tool_call": call | {"id": pick(call, "tooluseid")}}
    if (result := pick(block, "toolresult")) is not None:
        parts = [
            {"type": "text"} | (bedrock_block(p) or p) for p in listed(pick(result, "content")) if isinstance(p, dict)
        ]
        return {"type": "tool_result", "tool_call_id": pick(result, "tooluseid"), "content": parts}
    if (value := pick(block, "json")) is not None:
        return {"type": "text", "text": as_text(value)}
    if (guarded := nested(block, "guardcontent", "text", "text")) is not None:
        return {"type": "text", "text": guarded}
    if pick(block, "reasoningcontent", "cachepoint") is not None:  # a cache point says nothing, like a redacted thought
        return {"type": "reasoning", "text": nested(block, "reasoningcontent", "reasoningtext", "text")}
    return None


def plain_request(record: Any) -> Any:
    """A logged request with its system text and tools under the usual keys, and beside it any response."""
    if not isinstance(record, dict):
        return record
    request = pick(record, "request", "responses_create_params", "body", "inputs")
    if isinstance(request, dict) and pick(request, "messages", "contents", "input") is not None:
        record = record | request
    if pick(record, "previous_response_id") is not None:
        raise UserError(f"the request goes on from a `previous_response_id`, so its history is missing. Or {READER}.")
    settings = record | config if isinstance(config := pick(record, "config"), dict) else record
    found = {"response": response_turns(pick(record, "response", "output", "outputs") or record)}
    if isinstance(later := nested(record, "outputs", "messages"), list):  # LangSmith's, which may repeat the input
        given = listed(pick(record, "messages"))
        found["messages"] = later if later[: len(given)] == given else given + later
    if isinstance(pick(record, "input"), list) or (found["response"] and pick(record, "input")):
        found["system"] = pick(record, "instructions")
    if pick(record, "contents") is not None:
        system = pick(settings, "system_instruction")
        found |= {"system": pick(system, "parts") or system, "tools": pick(settings, "tools")}
    found["tools"] = found.get("tools") or nested(record, "toolconfig", "tools")
    return record | {key: value for key, value in found.items() if value}


def response_turns(response: Any) -> list[Any]:
    """The turns in an API's response object. Of several choices or candidates, the first counts."""
    first = next(iter(listed(pick(response, "choices", "candidates"))), None)
    message = pick(first, "message", "content") or nested(response, "output", "message") or pick(response, "message")
    if isinstance(message, dict):
        return [{"role": "assistant"} | {key: value for key, value in message.items() if value is not None}]
    return output if isinstance(output := pick(response, "output"), list) else []

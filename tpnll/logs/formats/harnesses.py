"""The logs of Inspect, SWE-agent and tau2-bench, and ATIF trajectories, as records with `messages`."""

import re
from typing import Any

from tpnll.episodes import CODE_BLOCK
from tpnll.logs.formats.fields import COMPACTION, Turn, listed, nested, pick

LAST_CODE_BLOCK = re.compile(CODE_BLOCK, re.M | re.S)


def plain_record(record: Any) -> Any:
    """A record of one of these four with `messages`. Any other stays as it is."""
    if str(pick(record, "schema_version")).startswith("ATIF"):
        return atif(record)
    if pick(record, "epoch") is not None and pick(record, "messages") and pick(record, "target") is not None:
        return inspect_sample(record)
    if isinstance(pick(record, "trajectory"), list) and any(pick(t, "role") for t in listed(pick(record, "history"))):
        return swe_agent(record)
    if pick(record, "simulations") and nested(record, "info", "environment_info"):
        environment = nested(record, "info", "environment_info")
        return {"simulations": [tau2_run(run, environment) for run in listed(pick(record, "simulations"))]}
    return record


def atif(trajectory: dict[str, Any]) -> dict[str, Any]:
    """The Agent Trajectory Interchange Format keeps a call's results in the step that makes it."""
    messages: list[Turn] = []
    for step in listed(pick(trajectory, "steps")):
        if nested(step, "extra", "context_management", "boundary") in ("replace", "truncate"):
            messages.append(COMPACTION)
        turn = {key: pick(step, key) for key in ("tool_calls", "reasoning_content")}
        if pick(step, "is_copied_context") or pick(step, "llm_call_count") == 0:  # no model wrote it here
            turn["loss"] = False
        messages.append(turn | {"role": pick(step, "source"), "content": pick(step, "message") or ""})
        for result in listed(nested(step, "observation", "results")):
            content = pick(result, "content") or ""
            messages.append({"role": "tool", "tool_call_id": pick(result, "source_call_id"), "content": content})
    return {"messages": messages, "tools": nested(trajectory, "agent", "tool_definitions")}


def inspect_sample(sample: dict[str, Any]) -> dict[str, Any]:
    """Inspect keeps long texts as attachments, a tool's failure beside its result, and the tools in its events."""
    attachments = pick(sample, "attachments")

    def resolved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: resolved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(resolved, value)]
        if isinstance(value, str) and value.startswith("attachment://"):
            return pick(attachments, value.removeprefix("attachment://")) or value
        return value

    messages = listed(resolved(with_submissions(listed(pick(sample, "messages")), listed(pick(sample, "events")))))
    for i, message in enumerate(messages):
        if error := nested(message, "error", "message"):
            messages[i] = message | {"content": f"Error: {error}"}
    offered = [pick(event, "tools") for event in listed(pick(sample, "events")) if pick(event, "event") == "model"]
    tools = [tool for tool in listed(resolved(next(filter(None, offered), None))) if isinstance(tool, dict)]
    schemas = [{key: tool[key] for key in ("name", "description", "parameters") if key in tool} for tool in tools]
    return sample | {"messages": messages, "tools": schemas or pick(sample, "tools"), "output": None, "response": None}


def with_submissions(messages: list[Any], events: list[Any]) -> list[Any]:
    """Inspect's agents drop the `submit` call, and end its message with the answer. The events keep the call."""
    outputs = [pick(choice, "message") for event in events for choice in listed(nested(event, "output", "choices"))]
    results = {str(pick(e, "id")): pick(e, "result") or "" for e in events if pick(e, "event") == "tool"}
    kept, written = set(call_ids(*messages)), [pick(output, "id") for output in outputs]
    dropped = {name: output for output in outputs for name in call_ids(output) if name in results and name not in kept}

    def came_from(message: Any, name: str) -> bool:
        if pick(message, "id") in written:  # newer versions give the edited message a new id
            return pick(message, "id") == pick(dropped[name], "id")
        text = "".join(str(pick(part, "text") or part) for part in listed(pick(message, "content")))
        return pick(message, "source") == "generate" and bool(results[name]) and text.endswith(str(results[name]))

    restored = []
    for message in messages:
        name = next((name for name in dropped if came_from(message, name)), None)
        if name:
            restored += [dropped.pop(name), {"role": "tool", "tool_call_id": name, "content": results[name]}]
        else:
            restored.append(message)
    return restored


def call_ids(*messages: Any) -> list[str]:
    return [str(pick(call, "id")) for message in messages for call in listed(pick(message, "tool_calls"))]


def swe_agent(run: dict[str, Any]) -> dict[str, Any]:
    """`history` is what the model saw. Without tool calls, SWE-agent runs a reply's last code block."""
    messages = []
    for turn in listed(pick(run, "history")):
        call_id = next(iter(listed(pick(turn, "tool_call_ids"))), None)
        messages.append(turn | {"tool_call_id": call_id} if call_id else turn)
    return {"messages": messages, "action_pattern": LAST_CODE_BLOCK}


def tau2_run(run: Any, environment: Any) -> dict[str, Any]:
    """The agent gets the policy as its system text. It does not see the user's own calls, or their results."""
    messages: list[Turn] = []
    for turn in listed(pick(run, "messages")):
        role = pick(turn, "role")
        if pick(turn, "requestor") == "user" or (role == "user" and pick(turn, "tool_calls")):
            continue
        if role == "tool":
            turn = turn | {"tool_call_id": pick(turn, "id")}
        elif role == "assistant" and not messages and not pick(turn, "tool_calls"):  # the benchmark's fixed greeting
            turn = turn | {"loss": False}
        messages.append(turn)
    signatures = pick(environment, "tool_defs")
    tools = [
        {"name": name, "description": pick(tool, "doc") or "", "parameters": pick(tool, "params") or {}}
        for name, tool in (signatures.items() if isinstance(signatures, dict) else ())
    ]
    return {"messages": messages, "system": pick(run, "policy") or pick(environment, "policy"), "tools": tools}

"""The logs of Inspect and SWE-agent, and ATIF trajectories, each as a record with `messages`."""

import re
from typing import Any

from tpnll.logs.formats.fields import Turn, listed, nested, pick

LAST_CODE_BLOCK = re.compile(r"^```[^\n]*\n((?:(?!^```).)*)^```", re.M | re.S)


def plain_record(record: Any) -> Any:
    """A record of one of these three with `messages`. Any other stays as it is."""
    if str(pick(record, "schema_version")).startswith("ATIF"):
        return atif(record)
    if pick(record, "epoch") is not None and pick(record, "messages") and pick(record, "target") is not None:
        return inspect_sample(record)
    if isinstance(pick(record, "trajectory"), list) and any(pick(t, "role") for t in listed(pick(record, "history"))):
        return swe_agent(record)
    return record


def atif(trajectory: dict[str, Any]) -> dict[str, Any]:
    """The Agent Trajectory Interchange Format keeps a call's results in the step that makes it."""
    messages: list[Turn] = []
    for step in listed(pick(trajectory, "steps")):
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

    messages = listed(resolved(pick(sample, "messages")))
    for i, message in enumerate(messages):
        if error := nested(message, "error", "message"):
            messages[i] = message | {"content": f"Error: {error}"}
    offered = [pick(event, "tools") for event in listed(pick(sample, "events")) if pick(event, "event") == "model"]
    tools = [tool for tool in listed(resolved(next(filter(None, offered), None))) if isinstance(tool, dict)]
    schemas = [{key: tool[key] for key in ("name", "description", "parameters") if key in tool} for tool in tools]
    return sample | {"messages": messages, "tools": schemas or pick(sample, "tools"), "output": None, "response": None}


def swe_agent(run: dict[str, Any]) -> dict[str, Any]:
    """`history` is what the model saw. Without tool calls, SWE-agent runs a reply's last code block."""
    messages = []
    for turn in listed(pick(run, "history")):
        call_id = next(iter(listed(pick(turn, "tool_call_ids"))), None)
        messages.append(turn | {"tool_call_id": call_id} if call_id else turn)
    return {"messages": messages, "action_pattern": LAST_CODE_BLOCK}

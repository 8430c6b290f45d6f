"""A --reader for OpenTelemetry's GenAI spans, as OTLP JSON or as {"spans": [...]}. Each trace is an episode.

    python perturb.py traces/ --reader examples/read_opentelemetry.py

It hands over each model span's messages as they are, since tpnll knows the conventions' parts. Some frameworks record
the prompt once, and then only each span's `gen_ai.output`.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL_CALLS = ("chat", "generate_content", "call_llm")


def read(path: Path) -> Iterator[dict[str, Any]]:
    traces = defaultdict(list)
    for span in sorted(spans_in(path), key=lambda span: int(span.get("startTimeUnixNano", 0))):
        attributes = span.get("attributes", {})
        traces[span.get("traceId")].append(attributes if isinstance(attributes, dict) else mapping(attributes))
    for trace in traces.values():
        calls, results = [], list[dict[str, Any]]()
        for span in trace:
            if span.get("gen_ai.operation.name") == "execute_tool":
                result = span.get("gen_ai.tool.call.result", span.get("gen_ai.output"))
                call_id, name = span.get("gen_ai.tool.call.id"), span.get("gen_ai.tool.name")
                results.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": result})
            elif span.get("gen_ai.operation.name") in MODEL_CALLS and message_of(span):
                request = {
                    "system": parsed(span.get("gen_ai.system_instructions")),
                    "messages": parsed(span.get("gen_ai.input.messages")) or results,
                    "tools": parsed(span.get("gen_ai.tool.definitions")),
                }
                calls.append({"input": request, "output": message_of(span)})
                results = []
        if calls:
            yield {"model_calls": calls}


def spans_in(path: Path) -> Iterator[dict[str, Any]]:
    """One JSON value or, from the collector's file exporter, a batch on each line."""
    text = path.read_text(encoding="utf-8-sig")
    try:
        batches = [json.loads(text)]
    except ValueError:
        batches = [json.loads(line) for line in text.split("\n") if line.strip()]
    for batch in batches:
        yield from batch.get("spans", [])
        for resource in batch.get("resourceSpans", []):
            for scope in resource["scopeSpans"]:
                yield from scope["spans"]


def mapping(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    return {pair["key"]: unwrapped(pair["value"]) for pair in pairs}


def unwrapped(value: dict[str, Any]) -> Any:
    """OTLP writes each value under the name of its type."""
    if "kvlistValue" in value:
        return mapping(value["kvlistValue"].get("values", []))
    if "arrayValue" in value:
        return [unwrapped(item) for item in value["arrayValue"].get("values", [])]
    return int(value["intValue"]) if "intValue" in value else next(iter(value.values()), None)


def message_of(span: dict[str, Any]) -> Any:
    """Of several choices the first. A span that failed has none."""
    choices, output = parsed(span.get("gen_ai.output.messages")), span.get("gen_ai.output") or ""
    if choices or '"tool.name"' not in output:
        return choices[0] if choices else output
    return {"tool_calls": [{"name": call["tool.name"], "arguments": call["tool.args"]} for call in json.loads(output)]}


def parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value

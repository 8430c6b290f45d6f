"""A --reader for Langfuse traces, each a JSON file with its `observations`.

    python perturb.py traces/ --reader examples/read_langfuse.py

It hands over each generation's input and output as they are, since tpnll knows the forms of the APIs.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read(path: Path) -> Iterator[dict[str, Any]]:
    generations = [seen for seen in json.loads(path.read_bytes())["observations"] if seen["type"] == "GENERATION"]
    calls = [
        {"input": request_of(parsed(generation.get("input"))), "output": parsed(generation["output"])}
        for generation in sorted(generations, key=lambda generation: generation["startTime"])
        if generation.get("output") and generation.get("level") != "ERROR"
    ]
    if calls:
        yield {"model_calls": calls}


def request_of(given: Any) -> Any:
    """Langfuse's handler for LangChain appends each tool's schema to the messages."""
    if not isinstance(given, list):
        return given
    schemas = [turn for turn in given if isinstance(turn.get("content"), dict) and "function" in turn["content"]]
    return {"messages": [turn for turn in given if turn not in schemas], "tools": [turn["content"] for turn in schemas]}


def parsed(value: Any) -> Any:
    """An export holds inputs and outputs as JSON text, and the API as objects."""
    try:
        return json.loads(value) if value.startswith(("{", "[", '"')) else value
    except (AttributeError, ValueError):
        return value

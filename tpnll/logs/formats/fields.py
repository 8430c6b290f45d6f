"""Looking into a record whose keys and types nobody promised."""

import json
import re
from functools import lru_cache
from typing import Any

from tpnll.cli import UserError

ROLE, CONTENT = ("role", "from", "speaker"), ("content", "value", "text", "parts", "system_prompt")
READER = "give --reader FILE.py, which turns any shape into messages (see docs/data.md)"

# A message as a log has it. A `verbatim` one is a whole reply or result, with no calls in its text.
Turn = dict[str, Any]
COMPACTION = {"role": "compaction"}  # from here on, the agent saw a summary in the place of the earlier turns


def pick(record: Any, *keys: str) -> Any:
    """The value under the first of these keys that a record has, in any casing. Null counts as absent."""
    if not isinstance(record, dict):
        return None
    for key in spellings(tuple(record), keys):
        if record[key] is not None:
            return record[key]
    return None


@lru_cache(maxsize=4096)  # a file's records mostly have the same keys
def spellings(present: tuple[str, ...], wanted: tuple[str, ...]) -> list[str]:
    """`tool_calls` may be written `toolCalls`, `Tool-Calls` or `tool calls`."""
    folded = {key: re.sub(r"[ -]", "_", key.strip().lower()) for key in reversed(present)}
    return [key for name in wanted for key in folded if folded[key] in (name, name.replace("_", ""))]


def kind_of(part: Any) -> str | None:
    """A part's type, whether it is written `tool_call` or `tool-call`."""
    kind = pick(part, "type", "part_kind")
    return None if kind is None else str(kind).replace("-", "_")


def nested(record: Any, *path: str) -> Any:
    for key in path:
        record = pick(record, key)
    return record


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [] if value is None else [value]


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"{value!r:.60} is not plain JSON ({error}). Fix it.") from error


def as_text(result: Any) -> str:
    return result if isinstance(result, str) else as_json(result)

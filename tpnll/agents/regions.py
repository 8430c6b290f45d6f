"""Which region of the prompt each token belongs to."""

import json
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from tpnll.cli import UserError, map_text
from tpnll.episodes import Message, Step, ToolCall
from tpnll.tokens import ESCAPE, THINK, UNMARKED, Template

REGIONS = ("task", "admissible", "observation", "history", "instructions")  # where they nest, the first one wins
MARKS = (*REGIONS, "template")  # a region's mark is its place here
KEYS = (*REGIONS, "sink", "template", "reply")  # where attention can go: the five regions, and the remainder


def token_regions(template: Template, step: Step) -> list[str]:
    """One of `MARKS` for each token of a step's prompt."""
    last_reply = max((i for i, message in enumerate(step.prompt) if message.role == "assistant"), default=-1)
    marked = [_marked(message, past=i < last_reply) for i, message in enumerate(step.prompt)]
    tools = tuple(_described(tool) for tool in step.tools)
    tokens, regions = template.marked(template.chat.render(marked, tools, True, marked=True))
    if tokens != template.prompt(step.prompt, step.tools):
        raise UserError(f"{template.name}'s chat template rewrites messages, so their regions cannot be followed.")
    return [MARKS[region] for region in regions]


def _marked(message: Message, past: bool) -> Message:
    """A message with its regions marked in its text. A past observation is history."""
    if message.role == "assistant":
        history = partial(_mark, region="history")
        content = "".join(part if THINK.match(part) else history(part) for part in THINK.split(message.content))
        calls = tuple(
            ToolCall(history(name), json.dumps(map_text(history, json.loads(arguments))), number)
            for name, arguments, number in message.tool_calls
        )
        return replace(message, content=content, tool_calls=calls)
    text = message.content
    regions = ["instructions" if message.role == "system" else "observation"] * len(text)
    for region in reversed(REGIONS):
        for start, end, _ in (span for span in message.spans if span.region == region):
            regions[start:end] = [region] * (end - start)
    regions = ["history" if past and region == "observation" else region for region in regions]
    return replace(message, content=_mark_each(text, regions))


def _mark(text: str, region: str) -> str:
    return _mark_each(text, [region] * len(text))


def _mark_each(text: str, regions: list[str]) -> str:
    """Mark each character's region. The marks stay inside the outer blanks, which templates trim."""
    start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
    runs = [
        f"{ESCAPE}{MARKS.index(region)}" + "".join(text[i] for i in run).replace(ESCAPE, f"{ESCAPE}=")
        for region, run in groupby(range(start, stop), regions.__getitem__)
    ]
    return f"{text[:start]}{''.join(runs)}{ESCAPE}{UNMARKED}{text[stop:]}" if runs else text


def _described(schema: Any, key: str = "") -> Any:
    """A tool schema with its names and descriptions marked as instructions. Templates branch on the rest."""
    if isinstance(schema, dict):
        return {key: _described(value, key) for key, value in schema.items()}
    if key in ("name", "description") and isinstance(schema, str):
        return _mark(schema, "instructions")
    return map_text(lambda text: text.replace(ESCAPE, f"{ESCAPE}="), schema)

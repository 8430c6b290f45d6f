"""Values that stand in a text, as JSON or Python writes them. Nothing is run."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

STRING = r"""(?:"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')"""
OPENER = re.compile(r"[{(]")
INSIDE = re.compile(rf"(?<=[\[{{(:,=])\s*+{STRING}|[{{}}()]", re.S)  # any other quote is an apostrophe
KEYWORD = re.compile(rf"{STRING}|(?<=[(,])\s*+(?P<key>[^=,()\[\]{{}}'\"]++)=|\b(?P<word>true|false|null)\b", re.S)
PYTHONS_WORDS = {"true": "True", "false": "False", "null": "None"}


def literal(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(error) from error


def literal_or_none(text: str) -> Any:
    try:
        return literal(text)
    except ValueError:
        return None


def bracketed(text: str) -> list[tuple[int, int]]:
    """Where each outermost {...} or (...) stands. A bracket that never closes is passed over."""
    spans: list[tuple[int, int]] = []
    opened, at = list[int](), 0
    while match := (INSIDE if opened else OPENER).search(text, at):
        at = match.end()
        if match[0] in ("{", "("):
            opened.append(match.start())
        elif text[opened[-1]] + match[0] in ("{}", "()"):
            start = opened.pop()
            while spans and spans[-1][0] > start:
                spans.pop()
            spans.append((start, at))
    return spans


def keyword_arguments(text: str) -> dict[str, Any]:
    """From `(key="value", ...)`. A key need not be a Python name: tools have `from` and `page-size`."""

    def as_item(match: re.Match[str]) -> str:
        return f"{match['key'].strip()!r}:" if match["key"] else PYTHONS_WORDS.get(match[0], match[0])

    arguments = literal("{" + KEYWORD.sub(as_item, text)[1:-1] + "}")
    if not isinstance(arguments, dict):
        raise ValueError("an argument has no name")
    return arguments

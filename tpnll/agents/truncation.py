"""Whether a server read the whole prompt. Ollama drops the oldest messages that do not fit, and does not say so.

Its count of a prompt's tokens gives it away: if the oldest message is made longer, the count must grow by as much.
"""

import json
import math
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

# (messages, tools) → the server's count of their tokens. None if it refuses them, which one that cuts never does.
Count = Callable[[list[Any], list[Any]], int | None]

BYTES_PER_TOKEN = 2  # fewer than in prose, code or JSON, so that a prompt's length is overestimated
SMALLEST_CONTEXT = 1024  # tokens that any server is taken to hold
SLACK = 32  # tokens


class ContextCheck:
    """It costs a few requests while the context has room to spare, and then one for each long prompt."""

    def __init__(self, count: Count) -> None:
        self.count, self.lock = count, threading.Lock()
        self.room: float = SMALLEST_CONTEXT  # the most tokens that the server is known to read
        self.is_tight = False

    def was_cut(self, messages: list[Any], tools: list[Any], counted: int, written: int) -> bool:
        """The server `counted` so many tokens in this prompt. The reply that it has `written` needs room too."""
        most = len(json.dumps([messages, tools], ensure_ascii=False).encode()) // BYTES_PER_TOKEN + written
        with self.lock:  # one request with much padding vouches for all the prompts that wait here
            if most > self.room and not self.is_tight:
                self.is_tight = True  # also if this request fails
                self.is_tight = not self._reads(messages, tools, counted, most)
        if most <= self.room or self._reads(messages, tools, counted, written + SLACK):
            return False
        return self._really_counts

    @cached_property
    def _really_counts(self) -> bool:
        """Some proxies give every prompt the same count, which tells nothing."""
        short, long = (self.count([{"role": "user", "content": "x" + " x" * n}], []) for n in (0, SLACK))
        if short == long:
            self.room = math.inf
        return short != long

    def _reads(self, messages: list[Any], tools: list[Any], counted: int, padding: int) -> bool:
        """Whether it reads so many more tokens in the oldest message that it may drop. It keeps the system's."""
        oldest = next((i for i, message in enumerate(messages) if message["role"] != "system"), 0)
        padded = list(messages)
        padded[oldest] = messages[oldest] | {"content": messages[oldest]["content"] + " x" * padding}
        found = self.count(padded, tools)
        if found is not None and found < counted + 0.9 * padding:
            return False
        self.room = max(self.room, found or math.inf)
        return True

"""From the tokens that a model wrote to a message with its tool calls. Their syntax is found by trying the template."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property

from tpnll.cli import UserError
from tpnll.episodes import Call, Message, Tools, agent_turn, calling, thinking
from tpnll.logs.calls import CallReader, json_objects, readers_like
from tpnll.tokens import CALL, EXAMPLE, QUESTION, REPLY, Template

TRIAL: Call = ("find_book", {"code": "007", "count": 3, "shelves": ["a", "b"], "title": "two words", "used": True})
TRIAL_TYPES = {"code": "string", "count": "integer", "shelves": "array", "title": "string", "used": "boolean"}


class ReplyParser:
    def __init__(self, template: Template) -> None:
        self.template, self.chat = template, template.chat
        self._reader_of = cache(self._find_reader)

    def read_tokens(self, tokens: Sequence[int], tools: Tools = ()) -> tuple[Message, bool]:
        """A reply with its tool calls, and whether it was cut off before a stop token. Then it has none."""
        if tokens[-1] not in self.template.stop_tokens:
            return self.read(self.template.decode(tokens), ()), True
        return self.read(self.template.decode(tokens[:-1]), tools), False

    def reader(self, tools: Tools) -> CallReader:
        """A template whose calls of these tools cannot be read back is refused."""
        names = (tool["function"]["name"] for tool in tools)
        return self._reader_of(tuple(name for name in names if not name.isidentifier()))

    def read(self, text: str, tools: Tools) -> Message:
        """A reply without its end token. Its thought gets <think> tags, and a garbled call stays text."""
        thought, said = self._split(text)
        if tools:
            reader = self.reader(tools)
            with suppress(ValueError, RecursionError):
                before, calls = _checked(*reader(said, tools))
                if calls:
                    before = self.chat.special.split(self._without_lead(before))[0]
                    return calling(*calls, content=(thought + before).rstrip())
        return agent_turn(thought + self._without_lead(said))

    def is_garbled(self, reply: Message, tools: Tools) -> bool:
        """Whether a reply that `read` returned begins a call which cannot be read."""
        try:
            return bool(tools and not reply.tool_calls and _checked(*self.reader(tools)(reply.action, tools))[1])
        except (ValueError, RecursionError):
            return True

    @cached_property
    def opens_thought(self) -> bool:
        return self.chat.header(self.chat.render([QUESTION], (), True))[1]

    def _split(self, text: str) -> tuple[str, str]:
        """The thought in <think> tags, and the rest. A thought that never ends has no closing tag."""
        opener = self.chat.opener.strip()
        thought, closed, said = text.partition(self.chat.closer.strip())
        opened = thought.lstrip().startswith(opener)
        inner = thought.lstrip().removeprefix(opener)
        if not closed:
            return (f"<think>{inner}", "") if opened or self.opens_thought else ("", text)
        if self.chat.has_own_tags:
            return thinking(inner), said.lstrip()
        whole = text[: len(text) - len(said.lstrip())]
        return f"<think>\n{whole}" if self.opens_thought and not opened else whole, said.lstrip()

    def _said(self, reply: Message) -> str:
        """What the model writes for a reply, between its thought and its end token."""
        text = self.chat.reply(reply)[1].removesuffix(self.chat.call_end if reply.tool_calls else self.chat.end)
        return self._split(text)[1]

    @cached_property
    def _lead(self) -> str:
        """The template's own tokens before a reply's text, such as gpt-oss's final channel."""
        lead = self._said(REPLY).partition("REPLY")[0].strip()
        return lead if lead.startswith("<") or self.chat.special.search(lead) else ""

    def _without_lead(self, said: str) -> str:
        return said.split(self._lead, 1)[-1] if self._lead else said

    def _find_reader(self, odd_names: tuple[str, ...]) -> CallReader:
        """The first reader that gets a rendered call back. The tokenizer's own response template comes first."""
        try:
            one, trials = self._said(CALL), [[TRIAL]]
        except UserError:  # the template shows no calls, and data that has some is refused for that
            return json_objects
        two = ""
        with suppress(UserError):
            two, trials = self._said(calling(EXAMPLE, EXAMPLE)), [[TRIAL], [TRIAL, EXAMPLE]]
        properties = {key: {"type": kind} for key, kind in TRIAL_TYPES.items()}
        trials += [[(name, TRIAL[1])] for name in odd_names]
        functions = ({"name": name, "parameters": {"properties": properties}} for name in (TRIAL[0], *odd_names))
        tools = tuple({"type": "function", "function": function} for function in functions)
        own = [self._parse_response] if getattr(self.chat.tokenizer, "response_template", None) else []
        for reader in [*own, *readers_like(one, two)]:
            with suppress(ValueError):
                if all(reader(self._said(calling(*calls)), tools)[1] == calls for calls in trials):
                    return reader
        raise UserError(
            f"{self.chat.name}'s chat template writes a tool call as {one!r:.200}, which cannot be read back. Add a "
            "`response_template` to the tokenizer (see transformers' guide to response parsing) and save it, or "
            "pass --chat-template Qwen/Qwen2.5-0.5B-Instruct, in training too."
        )

    @property
    def writes_json_calls(self) -> bool:
        with suppress(UserError):
            return json_objects(self._said(CALL))[1] == [EXAMPLE]
        return True

    def _parse_response(self, said: str, tools: Tools) -> tuple[str, list[Call]]:
        message = self.chat.tokenizer.parse_response(said + self.chat.call_end, prefix="", tools=list(tools))
        functions = [call.get("function", call) for call in message.get("tool_calls", ())]
        before = message.get("content", "").removesuffix(self.chat.call_end)
        return before, [(function.get("name"), function.get("arguments", {})) for function in functions]


def _checked(before: str, calls: list[Call]) -> tuple[str, list[Call]]:
    if not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls):
        raise ValueError("a call needs a name, and an object as its arguments")
    return before, calls

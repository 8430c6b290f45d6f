"""Messages to text and back, through a model's own chat template. What a template does is found by trying it."""

import hashlib
import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from tpnll.cli import UserError, map_text, warn
from tpnll.data.calls import EXAMPLE, Call, CallReader, Tools, json_calls, readers_like
from tpnll.data.episodes import Message, ToolCall, agent_turn, split_thought, thinking

# While a text passes through the template, this non-character and a digit set the label of what follows.
# With "." it splits a special token's name, and with "=" it stands for itself.
ESCAPE = "\ufdd0"
ANCHOR = uuid.uuid4().hex  # in no text
THINK = re.compile("(</?think>)")  # in a reply these two are meant: templates cut at them
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
ADVICE = "Pass --chat-template with a Jinja file or a model whose template does, such as Qwen/Qwen2.5-0.5B-Instruct."
warn_once = cache(warn)


def calling(*calls: Call, content: str = "") -> Message:
    made = (ToolCall(name, json.dumps(given, ensure_ascii=False), f"call_{i}") for i, (name, given) in enumerate(calls))
    return agent_turn(content, tuple(made))


QUESTION, REPLY = Message("user", "?"), agent_turn("REPLY")
CALL, RESULT = calling(EXAMPLE), Message("tool", "RESULT", tool_call_id="call_0")
TRIAL: Call = ("find_book", {"code": "007", "count": 3, "shelves": ["a", "b"], "title": "two words", "used": True})
TRIAL_TYPES = {"code": "string", "count": "integer", "shelves": "array", "title": "string", "used": "boolean"}


class Chat:
    """A tokenizer's chat template. `specials` are the names of the special tokens, which data must never yield."""

    def __init__(self, tokenizer: Any, name: str, kwargs: dict[str, Any], specials: Sequence[str]) -> None:
        self.tokenizer, self.name, self.kwargs = tokenizer, name, kwargs
        names = "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)"
        self.special, self._special_start = re.compile(f"({names})"), re.compile(f"(?={names})(.)", re.S)

        self._folds_system = self._shortens_ids = self._drops_text = self._joins_text = False
        self._thought_field: str | None = None
        self.opener, self.closer = "<think>\n", "\n</think>\n\n"
        self.end, self.call_end = self._find_end(), ""
        self._folds_system = "SYSTEM" not in self._try([Message("system", "SYSTEM"), QUESTION])
        self._shortens_ids = not self._try([QUESTION, CALL, RESULT])
        self.call_end = self._find_call_end()
        self._find_thoughts()
        self._drops_text = (
            "TEXT" in self._try([QUESTION, calling(EXAMPLE, content="TEXT"), RESULT]).partition("RESULT")[2]
        )
        self._joins_text = not self._try([QUESTION, calling(EXAMPLE, content="<think>THOUGHT</think>TEXT")], False)
        if self._folds_system:
            warn_once(f"{name}'s chat template has no system role, so system text opens the first user message.")

    def _find_end(self) -> str:
        """The special token that ends a reply. In GLM it is the one that opens the next turn."""
        for messages in [QUESTION, REPLY], [QUESTION, REPLY, QUESTION]:
            _, shown, tail = self.render(messages, (), False).rpartition("REPLY")
            if shown and (end := self.special.search(tail)):
                return end[0]
        raise UserError(
            f"{self.name}'s chat template does not show a reply and end it with one of its special tokens. {ADVICE}"
        )

    def _find_call_end(self) -> str:
        """A reply with a call may end in another token: gpt-oss's <|call|>, or GLM's <|observation|>."""
        called = self._try([QUESTION, CALL], False).rstrip()
        _, shown, tail = called.rpartition("VALUE2")
        if not shown or self.end in tail:
            return self.end
        if self.end in self._try([QUESTION, REPLY], False).rpartition("REPLY")[2]:
            return (self.special.findall(tail) or [self.end])[-1]
        return (self.special.findall(self._try([QUESTION, CALL, RESULT])[len(called) :]) or [self.end])[0]

    def _find_thoughts(self) -> None:
        """The field from which the template takes a thought, and the tags that it puts around one."""
        replies = agent_turn("<think>THOUGHT</think>REPLY"), calling(EXAMPLE, content="<think>THOUGHT</think>")
        for field in THOUGHT_FIELDS:
            self._thought_field = field
            for reply in replies:  # Gemma 4 shows a thought only before a call
                before, shown, after = self._try([QUESTION, reply], False).partition("THOUGHT")
                if shown and (closer := re.match(r"\s*[<\[].*?[>\]]\s*", after)):
                    self.closer = closer[0]
                    if "</think>" not in self.closer:
                        header = commonprefix([self._try([QUESTION]), self._try([QUESTION, REPLY], False)])  # noqa: RUF071
                        self.opener = before[len(header) :]
                    return
        self._thought_field = None

    @property
    def has_own_tags(self) -> bool:
        """Whether a thought stands in other tags than <think>, such as a channel."""
        return "</think>" not in self.closer

    # From messages to text

    def escape(self, text: str, marked: bool = False, reply: bool = False) -> str:
        text = text if marked else text.replace(ESCAPE, f"{ESCAPE}=")
        if not self.special.search(text):
            return text
        parts = THINK.split(text) if reply else [text]
        parts[::2] = [self._special_start.sub(rf"\1{ESCAPE}.", part) for part in parts[::2]]
        return "".join(parts)

    def render(self, messages: Sequence[Message], tools: Tools, opens_reply: bool, marked: bool = False) -> str:
        escape = partial(self.escape, marked=marked)

        def call_id(name: str) -> str:  # Mistral's templates insist on nine letters or digits
            return hashlib.sha256(name.encode()).hexdigest()[:9] if self._shortens_ids else self.escape(name)

        turns: list[dict[str, Any]] = []
        names: dict[str | None, str] = {}
        for message in messages:
            content = escape(message.content, reply=message.role == "assistant")
            turn: dict[str, Any] = {"role": message.role, "content": content}
            if message.role == "assistant":
                turn |= self._reply_fields(content, bool(message.tool_calls))
            for name, arguments, number in message.tool_calls:
                names[number] = escape(name)
                function = {"name": names[number], "arguments": map_text(escape, json.loads(arguments), self.escape)}
                turn.setdefault("tool_calls", []).append(
                    {"id": call_id(number), "type": "function", "function": function}
                )
            if message.tool_call_id is not None:
                turn |= {"tool_call_id": call_id(message.tool_call_id), "name": names.get(message.tool_call_id, "")}
            if self._folds_system and message.role == "user" and turns and turns[-1]["role"] == "system":
                turn["content"] = f"{turns.pop()['content']}\n\n{content}"
            turns.append(turn)
        if self._folds_system:
            turns = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]
        schemas = map_text(escape, list(tools), self.escape)
        if schemas and self._needs_descriptions:
            schemas = [tool | {"function": {"description": ""} | tool["function"]} for tool in schemas]
        return self._apply(turns, schemas, opens_reply)

    def _apply(self, turns: list[dict[str, Any]], schemas: Tools, opens_reply: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                turns, schemas or None, tokenize=False, add_generation_prompt=opens_reply, **self.kwargs
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{self.name}'s chat template does not take these messages ({error}). {ADVICE}") from error

    def _try(self, messages: Sequence[Message], opens_reply: bool = True) -> str:
        try:
            return self.render(messages, (), opens_reply)
        except UserError:
            return ""

    @cached_property
    def _needs_descriptions(self) -> bool:
        schema = {"name": "NAME", "parameters": {"type": "object", "properties": {}}}
        with suppress(UserError):
            self._apply([QUESTION.plain()], [{"type": "function", "function": schema}], True)
            return False
        return True

    def _reply_fields(self, content: str, has_calls: bool) -> dict[str, str]:
        """A reply's text, with its thought in the template's field for it."""
        thought, said = split_thought(content) if self._thought_field else ("", content)
        if has_calls and self._drops_text:  # Gemma 4 would show it after the result, and end the turn there
            said = ""
        if has_calls and self._joins_text and thought:  # gpt-oss takes only one of them, as its analysis
            thought, said = f"{thought.strip()}\n\n{said}", ""
        thought = thought.strip() if self.has_own_tags else thought
        return {"content": said} | ({str(self._thought_field): thought} if thought else {})

    def check_calls(self, messages: Sequence[Message], tools: Tools, opens_reply: bool) -> None:
        """Give each call and each result a text of its own, and see that the template shows them all."""
        probes: list[str] = []

        def probe() -> str:
            probes.append(f"{ANCHOR}{len(probes)}x")
            return probes[-1]

        def probed(message: Message) -> Message:
            calls = tuple(call._replace(arguments=json.dumps({"a": probe()})) for call in message.tool_calls)
            return replace(message, content=probe() if message.role == "tool" else message.content, tool_calls=calls)

        if any(message.tool_calls or message.role == "tool" for message in messages):
            text = self.render([*map(probed, messages)], tools, opens_reply)
            if not all(probe in text for probe in probes):
                raise UserError(f"{self.name}'s chat template does not keep every tool call and result. {ADVICE}")

    def reply(self, reply: Message, tools: Tools = (), after_result: bool = False) -> tuple[str, str]:
        """A stand-in for the prompt, and the text that the model writes after it, up to its end token."""
        prompt = [QUESTION, CALL, RESULT] if after_result else [QUESTION]
        self.check_calls([QUESTION, reply], tools, False)
        head, whole = self.render(prompt, tools, True), self.render([*prompt, reply], tools, False)
        text, has_thought = whole[len(head) :], bool(split_thought(reply.content)[0].strip())
        if not whole.startswith(head) or (has_thought and self._thinks and self.closer.strip() not in text):
            text = self._continued(head, prompt, reply, tools)
        end = self.call_end if reply.tool_calls else self.end
        return head, text[: text.rindex(end) + len(end)] if end in text else text.rstrip() + end

    @cached_property
    def _thinks(self) -> bool:
        return bool(self._thought_field) or "</think>" in str(self.tokenizer.chat_template)

    def _header(self, head: str) -> tuple[str, bool, bool]:
        """A prompt up to the reply's header, and whether it then opens a thought, and closes one."""
        text, opener, closer = head.rstrip(), self.opener.strip(), self.closer.strip()
        closes = text.endswith(closer)
        text = text.removesuffix(closer).rstrip()
        opens = text.endswith(opener)
        return text.removesuffix(opener).rstrip(), opens and not closes, closes

    def _continued(self, head: str, prompt: list[Message], reply: Message, tools: Tools) -> str:
        """The reply as the model writes it, where the template shows it as history, with or without a thought."""
        thought, said = split_thought(reply.content)
        thought = self.escape(thought.strip())
        header, is_open, is_closed = self._header(head)
        bare = self.render([*prompt, replace(reply, content=said)], tools, False)
        if not bare.startswith(header) or (thought and is_closed):
            raise UserError(
                f"{self.name}'s chat template opens a reply with {head[-40:]!r}, which this one does not continue. "
                """Change --template-kwargs, say to '{"enable_thinking": true}', or pass --chat-template."""
            )
        opener, closer = re.escape(self.opener.strip()), re.escape(self.closer.strip())
        body = re.sub(rf"\A\s*(?:(?:{opener})?\s*{closer}\s*)?", "", bare[len(header) :])
        if thought:
            return ("" if is_open else self.opener) + thought + self.closer + body
        return self.closer.lstrip() + body if is_open else body

    # From what the model wrote to a message

    def read(self, text: str, tools: Tools) -> Message:
        """A reply without its end token. Its thought gets <think> tags, and a garbled call stays text."""
        thought, said = self._split(text)
        if tools:
            reader = self._call_reader
            with suppress(ValueError, RecursionError):
                before, calls = _checked(*reader(said, tools))
                if calls:
                    before = self.special.split(self._without_lead(before))[0]
                    return calling(*calls, content=(thought + before).rstrip())
        return agent_turn(thought + self._without_lead(said))

    def is_garbled(self, reply: Message, tools: Tools) -> bool:
        """Whether a reply that `read` returned begins a call which cannot be read."""
        try:
            return bool(tools and not reply.tool_calls and _checked(*self._call_reader(reply.action, tools))[1])
        except (ValueError, RecursionError):
            return True

    @cached_property
    def opens_thought(self) -> bool:
        return self._header(self.render([QUESTION], (), True))[1]

    def _split(self, text: str) -> tuple[str, str]:
        """The thought in <think> tags, and the rest. A thought that never ends has no closing tag."""
        opener = self.opener.strip()
        thought, closed, said = text.partition(self.closer.strip())
        opened = thought.lstrip().startswith(opener)
        inner = thought.lstrip().removeprefix(opener)
        if not closed:
            return (f"<think>{inner}", "") if opened or self.opens_thought else ("", text)
        if self.has_own_tags:
            return thinking(inner), said.lstrip()
        whole = text[: len(text) - len(said.lstrip())]
        return f"<think>\n{whole}" if self.opens_thought and not opened else whole, said.lstrip()

    def _said(self, reply: Message) -> str:
        """What the model writes for a reply, between its thought and its end token."""
        text = self.reply(reply)[1].removesuffix(self.call_end if reply.tool_calls else self.end)
        return self._split(text)[1]

    @cached_property
    def _lead(self) -> str:
        """The template's own tokens before a reply's text, such as gpt-oss's final channel."""
        lead = self._said(REPLY).partition("REPLY")[0].strip()
        return lead if lead.startswith("<") or self.special.search(lead) else ""

    def _without_lead(self, said: str) -> str:
        return said.split(self._lead, 1)[-1] if self._lead else said

    @cached_property
    def _call_reader(self) -> CallReader:
        """The first reader that gets a rendered call back. The tokenizer's own response template comes first."""
        try:
            one, trials = self._said(CALL), [[TRIAL]]
        except UserError:  # the template shows no calls, and data that has some is refused for that
            return json_calls
        two = ""
        with suppress(UserError):
            two, trials = self._said(calling(EXAMPLE, EXAMPLE)), [[TRIAL], [TRIAL, EXAMPLE]]
        properties = {key: {"type": kind} for key, kind in TRIAL_TYPES.items()}
        tools = [{"type": "function", "function": {"name": TRIAL[0], "parameters": {"properties": properties}}}]
        own = [self._parse_response] if getattr(self.tokenizer, "response_template", None) else []
        for reader in [*own, *readers_like(one, two)]:
            with suppress(ValueError):
                if all(reader(self._said(calling(*calls)), tools)[1] == calls for calls in trials):
                    return reader
        raise UserError(
            f"{self.name}'s chat template writes a tool call as {one!r:.200}, which cannot be read back. Add a "
            "`response_template` to the tokenizer (see transformers' guide to response parsing) and save it, or "
            "pass --chat-template Qwen/Qwen2.5-0.5B-Instruct, in training too."
        )

    @property
    def writes_json_calls(self) -> bool:
        with suppress(UserError):
            return json_calls(self._said(CALL))[1] == [EXAMPLE]
        return True

    def check_reading(self) -> None:
        """Refuse a template whose calls cannot be read back."""
        self._call_reader("", ())

    def _parse_response(self, said: str, tools: Tools) -> tuple[str, list[Call]]:
        message = self.tokenizer.parse_response(said + self.call_end, prefix="", tools=list(tools))
        functions = [call.get("function", call) for call in message.get("tool_calls", ())]
        before = message.get("content", "").removesuffix(self.call_end)
        return before, [(function.get("name"), function.get("arguments", {})) for function in functions]


def _checked(before: str, calls: list[Call]) -> tuple[str, list[Call]]:
    if not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls):
        raise ValueError("a call needs a name, and an object as its arguments")
    return before, calls

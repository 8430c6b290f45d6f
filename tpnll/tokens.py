"""Messages to token ids, through the model's own chat template. Only the template's own text yields special tokens."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from tpnll.cli import UserError, warn
from tpnll.episodes import Message, Step, ToolCall, agent_turn

REGIONS = ("task", "admissible", "observation", "history", "instructions")  # where they nest, the first one wins
LABELS = (*REGIONS, "template")
# While a text passes through the template, this non-character and a digit set the label of what follows.
# With "." it splits a special token's name, and with "=" it stands for itself.
ESCAPE = "\ufdd0"
ANCHOR = f"{ESCAPE}anchor{ESCAPE}"
MEND = "Pass --chat-template with a Jinja file, or the name of a model, whose template does."
Tools = Sequence[dict[str, Any]]
warn_once = cache(warn)


class Template:
    """A tokenizer and its chat template. `context` is how many tokens the model takes."""

    def __init__(self, tokenizer: Any, name: str, context: int, kwargs: dict[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"{name} has no chat template. Pass --chat-template with a Jinja file or a model's name.")
        self.tokenizer, self.name, self.context, self.kwargs = tokenizer, name, context, kwargs
        self._text = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._text.no_truncation()
        self._text.no_padding()
        self._text.encode_special_tokens = True  # that is, as text
        self._text.add_tokens([AddedToken(ANCHOR, normalized=False)])
        added = self._text.get_added_tokens_decoder().items()
        self._specials = {token.content: (number, token) for number, token in added if token.special}
        names = "|".join(map(re.escape, sorted(self._specials, key=len, reverse=True))) or "(?!)"
        self._special = re.compile(f"({names})")
        self._special_start = re.compile(f"(?!</?think>)(?={names})(.)", re.S)  # replies do mean these two
        self._encode = lru_cache(4096)(self._encode_piece)  # a turn recurs in every later prompt of its episode

        question = Message("user", "?")
        call = [agent_turn("", (ToolCall("f", "{}", "call_0"),)), Message("tool", "?", tool_call_id="call_0")]
        self._folds_system = self._shortens_ids = False
        self._folds_system = "SYSTEM" not in self._try([Message("system", "SYSTEM"), question])
        self._shortens_ids = not self._try([question, *call])
        if self._folds_system:
            warn_once(f"{name}'s chat template has no system role, so system text opens the first user message.")
        end = self._special.search(self._render([question, agent_turn("REPLY")], (), False).rpartition("REPLY")[2])
        if not end:
            raise UserError(f"{name}'s chat template does not end a reply with a special token. {MEND}")
        self._end = end[0]
        self.stop_tokens = {self._specials[self._end][0], tokenizer.eos_token_id}

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """The tokens after which the model writes its reply."""
        text = self._render(messages, tools, True)
        names = [call.name for message in messages for call in message.tool_calls]
        results = [message.content for message in messages if message.role == "tool"]
        if names or results:
            probe = [replace(m, content="RESULT") if m.role == "tool" else m for m in messages]
            if self._render(probe, tools, True).count("RESULT") < len(results) or any(n not in text for n in names):
                raise UserError(f"{self.name}'s chat template does not keep tool calls and their results. {MEND}")
        if any(tool["function"]["name"] not in text for tool in tools):
            warn_once(f"{self.name}'s chat template leaves out the tool schemas, so the model does not see them.")
        return [token for piece in self._pieces(text) for token in self._encode(*piece)[0]]

    def reply(self, step: Step) -> tuple[list[int], slice]:
        """A reply's tokens, and which of them are its action. They do not depend on the prompt."""
        if step.sampled is not None:
            return list(step.sampled), slice(None)
        reply, question = step.reply, Message("user", "?")
        head, whole = self._render([question], step.tools, True), self._render([question, reply], step.tools, False)
        if not whole.startswith(head):
            raise UserError(
                f"{self.name}'s chat template opens a reply with {head[-40:]!r}, which this one does not continue. "
                "Change --template-kwargs (enable_thinking, say), or pass --chat-template."
            )
        text = whole[len(head) :]
        text = text[: text.rindex(self._end) + len(self._end)] if self._end in text else text.rstrip()
        if any(call.name not in text.rpartition("</think>")[2] for call in reply.tool_calls):
            raise UserError(f"{self.name}'s chat template does not keep tool calls. {MEND}")
        thought, _, said = (part.strip() for part in self._escape(reply.content).rpartition("</think>"))
        if said not in text or thought.rpartition("<think>")[2].strip() not in text:
            warn_once(f"{self.name}'s chat template drops part of some replies, which is then not trained.")
        start = text.rfind("</think>") + len("</think>") if "</think>" in text else 0
        stop = len(text.removesuffix(self._end))
        if reply.tool_calls:  # they follow the content
            start = text.index(said, start) + len(said) if said in text[start:] else start
        else:
            onwards = self._escape(reply.content[reply.labelled("action")[0].start :]).rstrip()
            start = text.rfind(onwards, start, stop)
            start, stop = (start, start + len(self._escape(reply.action))) if start >= 0 else (0, 0)
        text = f"{text[:start]}{ESCAPE}0{text[start:stop]}{ESCAPE}5{text[stop:]}"
        tokens, labels = self._labelled(text, opens=False)
        marked = [i for i, label in enumerate(labels) if label == 0]
        return tokens, slice(marked[0], marked[-1] + 1) if marked else slice(None)  # no action: the whole reply

    def labels(self, step: Step) -> list[str]:
        """One of `LABELS` for each token of a step's prompt."""
        latest = max((i for i, message in enumerate(step.prompt) if message.role == "assistant"), default=-1)
        marked = [self._marked(message, i < latest) for i, message in enumerate(step.prompt)]
        tools = [tool | {"function": _described(tool["function"])} for tool in step.tools]
        tokens, labels = self._labelled(self._render(marked, tools, True, marked=True), opens=True)
        if tokens != self.prompt(step.prompt, step.tools):
            raise UserError(f"{self.name}'s chat template rewrites messages, so their regions cannot be followed.")
        return [LABELS[label] for label in labels]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def _escape(self, text: str, marked: bool = False) -> str:
        text = text if marked else text.replace(ESCAPE, f"{ESCAPE}=")
        return self._special_start.sub(rf"\1{ESCAPE}.", text) if self._special.search(text) else text

    def _marked(self, message: Message, past: bool) -> Message:
        default = {"system": "instructions", "assistant": "history"}.get(message.role, "observation")
        labels = [default] * len(message.content)
        for region in reversed(REGIONS):
            for start, end, _ in (span for span in message.spans if span.label == region):
                labels[start:end] = [region] * (end - start)
        content = ""
        for label, run in groupby(zip(message.content, labels, strict=True), lambda pair: pair[1]):
            label = "history" if past and label == "observation" else label
            content += _mark("".join(character for character, _ in run), label)
        calls = tuple(
            call._replace(
                arguments=json.dumps(_map_text(lambda text: _mark(text, "history"), json.loads(call.arguments)))
            )
            for call in message.tool_calls
        )
        return replace(message, content=content, tool_calls=calls)

    def _try(self, messages: Sequence[Message]) -> str:
        try:
            return self._render(messages, (), True)
        except UserError:
            return ""

    def _render(self, messages: Sequence[Message], tools: Tools, opens_reply: bool, marked: bool = False) -> str:
        def escape(text: str) -> str:
            return self._escape(text, marked)

        def call_id(name: str) -> str:  # Mistral's templates insist on nine letters or digits
            return hashlib.sha256(name.encode()).hexdigest()[:9] if self._shortens_ids else escape(name)

        turns: list[dict[str, Any]] = []
        names: dict[str | None, str] = {}
        for message in messages:
            turn: dict[str, Any] = {"role": message.role, "content": escape(message.content)}
            for name, arguments, number in message.tool_calls:
                names[number] = escape(name)
                function = {"name": names[number], "arguments": _map_text(escape, json.loads(arguments), keys=True)}
                turn.setdefault("tool_calls", []).append(
                    {"id": call_id(number), "type": "function", "function": function}
                )
            if message.tool_call_id is not None:
                turn |= {"tool_call_id": call_id(message.tool_call_id), "name": names.get(message.tool_call_id, "")}
            if self._folds_system and message.role == "user" and turns and turns[-1]["role"] == "system":
                turn["content"] = f"{turns.pop()['content']}\n\n{turn['content']}"
            turns.append(turn)
        if self._folds_system:
            turns = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]
        schemas = _map_text(escape, list(tools), keys=True) or None
        try:
            return self.tokenizer.apply_chat_template(
                turns, schemas, tokenize=False, add_generation_prompt=opens_reply, **self.kwargs
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{self.name}'s chat template does not take these messages ({error}). {MEND}") from error

    def _pieces(self, text: str, opens: bool = True) -> list[tuple[str | None, str, bool]]:
        """Cut before each special token, as the tokenizer does: (that token, the text after it, whether it opens)."""
        parts = self._special.split(text)
        before, after = [None, *parts[1::2]], [*parts[1::2], None]
        pieces = []
        for special, piece, following in zip(before, parts[::2], after, strict=True):
            piece = piece.lstrip() if special and self._specials[special][1].rstrip else piece
            piece = piece.rstrip() if following and self._specials[following][1].lstrip else piece
            pieces.append((special, piece, opens and not special))
        return pieces

    def _encode_piece(self, special: str | None, text: str, opens: bool) -> tuple[list[int], list[int]]:
        """Token ids, and each one's label: the foremost among its characters."""
        parts, label, plain, labels = re.split(f"{ESCAPE}(.)", text), 5, [], []
        for code, part in zip([".", *parts[1::2]], parts[::2], strict=True):
            label = int(code) if code.isdigit() else label
            plain.append(ESCAPE * (code == "=") + part)
            labels += [label] * len(plain[-1])
        # Some tokenizers put a space before a text. After the anchor they act as they do after a special token.
        anchor = "" if opens else ANCHOR
        encoding, skip = self._text.encode(anchor + "".join(plain), add_special_tokens=False), bool(anchor)
        labels = [5] * len(anchor) + labels
        found = [min(labels[start:end], default=5) for start, end in encoding.offsets[skip:]] if parts[1:] else []
        first = [self._specials[special][0]] if special else []
        return first + encoding.ids[skip:], [5] * len(first) + (found or [5] * (len(encoding) - skip))

    def _labelled(self, text: str, opens: bool) -> tuple[list[int], list[int]]:
        pieces = [self._encode(*piece) for piece in self._pieces(text, opens)]
        return [token for tokens, _ in pieces for token in tokens], [label for _, labels in pieces for label in labels]


def _mark(text: str, label: str) -> str:
    """Label a text. The marks stay inside its blanks and its thought's tags, which templates cut at."""
    parts = re.split(r"(</?think>)", text.replace(ESCAPE, f"{ESCAPE}="))
    parts[::2] = [
        p.replace(p.strip(), f"{ESCAPE}{LABELS.index(label)}{p.strip()}{ESCAPE}5", 1) if p.strip() else p
        for p in parts[::2]
    ]
    return "".join(parts)


def _described(schema: Any) -> Any:
    """A tool schema with its descriptions labelled as instructions."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: _mark(value, "instructions") if key == "description" and isinstance(value, str) else _described(value)
        for key, value in schema.items()
    }


def _map_text(function: Callable[[str], str], value: Any, keys: bool = False) -> Any:
    if isinstance(value, dict):
        return {function(key) if keys else key: _map_text(function, item, keys) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(function, item, keys) for item in value]
    return function(value) if isinstance(value, str) else value

"""Messages to token ids, through the model's own chat template. Only the template's own text yields special tokens."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tpnll.cli import UserError, map_text
from tpnll.data.calls import Tools
from tpnll.data.episodes import Message, Step, ToolCall
from tpnll.lm.chat import ANCHOR, CALL, ESCAPE, QUESTION, RESULT, THINK, Chat, warn_once

REGIONS = ("task", "admissible", "observation", "history", "instructions")  # where they nest, the first one wins
LABELS = (*REGIONS, "template")
TEMPLATE = LABELS.index("template")


class Template:
    """A tokenizer and its chat template. The model takes `context` tokens, and its own generation stops at `ends`."""

    def __init__(
        self, tokenizer: Any, name: str, context: int, kwargs: dict[str, Any], ends: Iterable[int] = ()
    ) -> None:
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
        self._reserved = {number for number, _ in self._specials.values()} - {tokenizer.unk_token_id}
        self._encode = lru_cache(4096)(self._encode_piece)  # a turn recurs in every later prompt of its episode

        self.chat = Chat(tokenizer, name, kwargs, list(self._specials))
        turn_ends = (self._specials[end][0] for end in (self.chat.end, self.chat.call_end))
        self.stop_tokens = {*turn_ends, tokenizer.eos_token_id, *ends} - {None}

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """The tokens after which the model writes its reply."""
        self.chat.check_calls(messages, tools, True)
        text = self.chat.render(messages, tools, True)
        if any(tool["function"]["name"] not in text for tool in tools):
            warn_once(f"{self.name}'s chat template leaves out the tool schemas, so the model does not see them.")
        return [token for piece in self._pieces(text) for token in self._encode(*piece)[0]]

    def reply(self, step: Step) -> tuple[list[int], slice]:
        """A reply's tokens, and which of them are its action. Of the prompt, only its last role matters."""
        if step.sampled is not None:
            return list(step.sampled), slice(None)
        after_result = step.index > 0 and step.conversation[step.index - 1].role == "tool"
        head, text = self.chat.reply(step.reply, step.tools, after_result)
        end = self.chat.call_end if step.reply.tool_calls else self.chat.end
        start, stop = self._action(step.reply, text.removesuffix(end))
        text = f"{text[:start]}{ESCAPE}0{text[start:stop]}{ESCAPE}{TEMPLATE}{text[stop:]}"
        # Read on from the header, as the tokenizer would. Where a token straddles the two, the header's tokens stand.
        (opening, _), (tokens, labels) = self._labelled(head), self._labelled(head + text)
        if tokens[: len(opening)] != opening:
            opening, (tokens, labels) = [], self._labelled(text, opens=False)
        action = [i for i, label in enumerate(labels[len(opening) :]) if label == 0]
        return tokens[len(opening) :], slice(action[0], action[-1] + 1) if action else slice(None)

    def labels(self, step: Step) -> list[str]:
        """One of `LABELS` for each token of a step's prompt."""
        latest = max((i for i, message in enumerate(step.prompt) if message.role == "assistant"), default=-1)
        marked = [_marked(message, past=i < latest) for i, message in enumerate(step.prompt)]
        tools = [_described(tool) for tool in step.tools]
        tokens, labels = self._labelled(self.chat.render(marked, tools, True, marked=True))
        if tokens != self.prompt(step.prompt, step.tools):
            raise UserError(f"{self.name}'s chat template rewrites messages, so their regions cannot be followed.")
        return [LABELS[label] for label in labels]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def read_reply(self, tokens: Sequence[int], tools: Tools = ()) -> tuple[Message, bool]:
        """A generated reply with its tool calls, and whether it was cut off before a stop token. Then it has none."""
        if tokens[-1] not in self.stop_tokens:
            return self.chat.read(self.decode(tokens), ()), True
        return self.chat.read(self.decode(tokens[:-1]), tools), False

    def written(self, tokens: Sequence[int]) -> tuple[str, bool]:
        """A generated reply's text, and whether it was cut off."""
        reply, cut_off = self.read_reply(tokens)
        return reply.content, cut_off

    def check_tools(self) -> None:
        """Refuse a template that cannot show a tool call and its result, or whose calls cannot be read back."""
        self.chat.check_calls([QUESTION, CALL, RESULT], (), True)
        self.chat.check_reading()

    def _action(self, reply: Message, text: str) -> tuple[int, int]:
        """Where a reply's action stands in its rendered text. Nowhere, if it has none: the whole reply then counts."""
        escape = partial(self.chat.escape, reply=True)
        thought, _, said = (part.strip() for part in escape(reply.content).rpartition("</think>"))
        if said not in text or thought.rpartition("<think>")[2].strip() not in text:
            warn_once(f"{self.name}'s chat template drops part of some replies, which is then not trained.")
        if reply.tool_calls:  # they follow the content, and any thought that the template adds
            rest = text.split(self.chat.closer.strip(), max(1, reply.content.count("</think>")))[-1]
            rest = rest if reply.tool_calls[0].name in rest else text  # that tag was in an argument
            return len(text) - len(rest.lstrip().removeprefix(said).lstrip()), len(text)
        start = text.rfind(escape(reply.content[reply.labelled("action")[0].start :]).rstrip())
        return (start, start + len(escape(reply.action))) if start >= 0 else (0, 0)

    def _pieces(self, text: str, opens: bool = True) -> list[tuple[str | None, str, bool]]:
        """Cut before each special token, as the tokenizer does: (that token, the text after it, whether it opens)."""
        parts = self.chat.special.split(text)
        before, after = [None, *parts[1::2]], [*parts[1::2], None]
        pieces = []
        for special, piece, following in zip(before, parts[::2], after, strict=True):
            piece = piece.lstrip() if special and self._specials[special][1].rstrip else piece
            piece = piece.rstrip() if following and self._specials[following][1].lstrip else piece
            pieces.append((special, piece, opens and not special))
        return pieces

    def _encode_piece(
        self, special: str | None, text: str, opens: bool, label: int = TEMPLATE
    ) -> tuple[list[int], list[int], int]:
        """Token ids; each one's label, the foremost among its characters; and the label that holds afterwards."""
        tokens, found = ([self._specials[special][0]], [label]) if special else ([], [])
        # Some tokenizers put a space before a text. After the anchor they act as they do after a special token.
        plain, skip = ("", 0) if opens else (ANCHOR, 1)
        parts, labels = re.split(f"{ESCAPE}(.)", text), [label] * len(plain)
        for code, part in zip([".", *parts[1::2]], parts[::2], strict=True):
            label = int(code) if code.isdigit() else label
            plain += ESCAPE * (code == "=") + part
            labels += [label] * (len(plain) - len(labels))
        encoding = self._text.encode(plain, add_special_tokens=False)
        if reserved := self._reserved.intersection(encoding.ids):  # a unigram model finds them in its own vocabulary
            raise UserError(f"{self.name}'s tokenizer cannot spell {self.decode([*reserved])} as text. Remove it.")
        found += [min(labels[start:end], default=TEMPLATE) for start, end in encoding.offsets[skip:]]
        return tokens + encoding.ids[skip:], found, label

    def _labelled(self, text: str, opens: bool = True) -> tuple[list[int], list[int]]:
        tokens, labels, label = [], [], TEMPLATE
        for piece in self._pieces(text, opens):
            more, found, label = self._encode(*piece, label)
            tokens += more
            labels += found
        return tokens, labels


def _marked(message: Message, past: bool) -> Message:
    """A message with its regions marked in its text. A past observation is history."""
    if message.role == "assistant":
        history = partial(_mark, label="history")
        content = "".join(part if THINK.match(part) else history(part) for part in THINK.split(message.content))
        calls = tuple(
            ToolCall(history(name), json.dumps(map_text(history, json.loads(arguments))), number)
            for name, arguments, number in message.tool_calls
        )
        return replace(message, content=content, tool_calls=calls)
    text = message.content
    labels = ["instructions" if message.role == "system" else "observation"] * len(text)
    for region in reversed(REGIONS):
        for start, end, _ in (span for span in message.spans if span.label == region):
            labels[start:end] = [region] * (end - start)
    return replace(message, content=_mark_each(text, ["history" if past and x == "observation" else x for x in labels]))


def _mark(text: str, label: str) -> str:
    return _mark_each(text, [label] * len(text))


def _mark_each(text: str, labels: list[str]) -> str:
    """Label each character. The marks stay inside the outer blanks, which templates trim."""
    start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
    runs = [
        f"{ESCAPE}{LABELS.index(label)}" + "".join(text[i] for i in run).replace(ESCAPE, f"{ESCAPE}=")
        for label, run in groupby(range(start, stop), labels.__getitem__)
    ]
    return f"{text[:start]}{''.join(runs)}{ESCAPE}{TEMPLATE}{text[stop:]}" if runs else text


def _described(schema: Any, key: str = "") -> Any:
    """A tool schema with its names and descriptions marked as instructions. Templates branch on the rest."""
    if isinstance(schema, dict):
        return {key: _described(value, key) for key, value in schema.items()}
    if key in ("name", "description") and isinstance(schema, str):
        return _mark(schema, "instructions")
    return map_text(lambda text: text.replace(ESCAPE, f"{ESCAPE}="), schema)

"""From messages to token ids, through the model's own chat template. What a template does is found by trying it.

Each step gets the tokens of its own rendered prompt, and only the template's own text yields special tokens.
"""

import json
import re
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, reduce
from itertools import pairwise, takewhile
from operator import getitem
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from tpnll.cli import UserError, digest, map_text, warn_once
from tpnll.episodes import (
    Call,
    Episode,
    Message,
    Step,
    Style,
    Tools,
    agent_turn,
    calling,
    short_id,
    split_thought,
    step_of,
    styled,
)
from tpnll.probes import Draw, Swap, continued, message_of, swapped

# While a text passes through the template, this non-character and a digit set the mark of what follows.
# With "." it splits a special token's name, and with "=" it stands for itself.
ESCAPE = "\ufdd0"
UNMARKED = 5  # the mark of the template's own text. Of a token's marks the lowest counts.
ANCHOR = uuid.uuid4().hex  # in no text
THINK = re.compile("(</?think>)")  # in a reply these two are meant: templates cut at them
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
UNIONS, DEFINITIONS = ("anyOf", "oneOf", "allOf"), ("$defs", "definitions")  # in a JSON schema
LONG_EPISODE = 16  # steps; up to here, rendering each from the start costs little
ADVICE = "Pass --chat-template with a Jinja file or a model whose template does, such as Qwen/Qwen2.5-0.5B-Instruct."


EXAMPLE: Call = ("NAME", {"KEY1": "VALUE1", "KEY2": "VALUE2"})
QUESTION, REPLY = Message("user", "?"), agent_turn("REPLY")
CALL, RESULT = calling(EXAMPLE), Message("tool", "RESULT", tool_call_id="call_0")


def _inlined(schema: Any, root: Any, followed: tuple[str, ...] = ()) -> Any:
    """A schema with each $ref's target in its place, and with "X or null" as a nullable X."""
    if not isinstance(schema, dict):
        return [_inlined(item, root, followed) for item in schema] if isinstance(schema, list) else schema
    schema, reference = dict(schema), schema.get("$ref")
    if isinstance(reference, str) and reference not in followed:
        with suppress(LookupError, TypeError):
            target = reduce(getitem, reference.split("/")[1:], root)
            del schema["$ref"]
            return _inlined(target | schema, root, (*followed, reference))
    for key in (key for key in UNIONS if isinstance(schema.get(key), list)):
        options = [option for option in schema[key] if option != {"type": "null"}]
        if len(options) == 1 and isinstance(options[0], dict):
            nullable = {"nullable": True} if schema.pop(key) != options else {}
            return _inlined(options[0] | schema | nullable, root, followed)
    return {key: _inlined(value, root, followed) for key, value in schema.items()}


def _telling_words(schema: Any) -> Iterator[str]:
    """Its fields' names, its allowed values, and the keywords that some templates do not know."""
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in ("$ref", *UNIONS):
            yield key
        elif key in ("properties", "enum") and isinstance(value, dict | list):
            yield from (str(word) for word in value if type(word) in (str, int))
        for inner in value if isinstance(value, list) else [value]:
            yield from _telling_words(inner)


class Renderer:
    """A tokenizer's chat template. `specials` are the names of the special tokens, which data must never yield."""

    def __init__(self, tokenizer: Any, name: str, kwargs: dict[str, Any], specials: Sequence[str]) -> None:
        self.tokenizer, self.name, self.kwargs = tokenizer, name, kwargs
        names = "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)"
        self.special, self._special_start = re.compile(f"({names})"), re.compile(f"(?={names})(.)", re.S)

        self._folds_system = self._shortens_ids = self._drops_text = self._joins_text = False
        self._thought_field: str | None = None
        self._schemas: dict[int, Tools] = {}  # by a tool's id: the tool, which keeps that id taken, and what is shown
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
            end = self.special.search(tail)
            if shown and end:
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
                closer = re.match(r"\s*[<\[].*?[>\]]\s*", after)
                if shown and closer:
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

    def escape(self, text: str, marked: bool = False, reply: bool = False) -> str:
        text = text if marked else text.replace(ESCAPE, f"{ESCAPE}=")
        if not self.special.search(text):
            return text
        parts = THINK.split(text) if reply else [text]
        parts[::2] = [self._special_start.sub(rf"\1{ESCAPE}.", part) for part in parts[::2]]
        return "".join(parts)

    def render(self, messages: Sequence[Message], tools: Tools, opens_reply: bool, marked: bool = False) -> str:
        escape = partial(self.escape, marked=marked)
        call_id = short_id if self._shortens_ids else self.escape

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
        schemas = map_text(escape, [*map(self._shown, tools)], self.escape)
        if schemas and self._needs_descriptions:
            schemas = [tool | {"function": {"description": ""} | tool["function"]} for tool in schemas]
        return self._apply(turns, schemas, opens_reply)

    def _shown(self, tool: dict[str, Any]) -> dict[str, Any]:
        """The tool in a form of which the template drops nothing. Gemma 4's and gpt-oss's know no $ref or anyOf."""
        if id(tool) not in self._schemas:
            shown, parameters = tool, tool["function"].get("parameters")
            if isinstance(parameters, dict) and self._drops(tool, parameters):
                plain = _inlined({key: parameters[key] for key in parameters if key not in DEFINITIONS}, parameters)
                shown = tool | {"function": tool["function"] | {"parameters": plain}}
                for about in [one for one in plain.get("properties", {}).values() if self._drops(shown, one)]:
                    about["description"] = f"{about.pop('description', '')} Schema: {json.dumps(about)}".strip()
            self._schemas[id(tool)] = tool, shown
        return self._schemas[id(tool)][1]

    def _drops(self, tool: dict[str, Any], schema: Any) -> bool:
        with suppress(UserError):
            text = self._apply([QUESTION.plain()], [tool | {"function": {"description": ""} | tool["function"]}], True)
            return any(word not in text for word in _telling_words(schema) if re.fullmatch(r"[\w$]+", word, re.A))
        return False

    def _apply(self, turns: list[dict[str, Any]], schemas: list[Any], opens_reply: bool) -> str:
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
    def shows_calls(self) -> bool:
        return "VALUE2" in self._try([QUESTION, CALL], False)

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

    def header(self, head: str) -> tuple[str, bool, bool]:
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
        opening, is_open, is_closed = self.header(head)
        bare = self.render([*prompt, replace(reply, content=said)], tools, False)
        if not bare.startswith(opening) or (thought and is_closed):
            raise UserError(
                f"{self.name}'s chat template opens a reply with {head[-40:]!r}, which this one does not continue. "
                """Change --template-kwargs, say to '{"enable_thinking": true}', or pass --chat-template."""
            )
        opener, closer = re.escape(self.opener.strip()), re.escape(self.closer.strip())
        body = re.sub(rf"\A\s*(?:(?:{opener})?\s*{closer}\s*)?", "", bare[len(opening) :])
        if thought:
            return ("" if is_open else self.opener) + thought + self.closer + body
        return self.closer.lstrip() + body if is_open else body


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

        self.chat = Renderer(tokenizer, name, kwargs, list(self._specials))
        turn_ends = (self._specials[end][0] for end in (self.chat.end, self.chat.call_end))
        self.stop_tokens = {*turn_ends, tokenizer.eos_token_id, *ends} - {None}

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """The tokens after which the model writes its reply."""
        self.chat.check_calls(messages, tools, True)
        text = self.chat.render(messages, tools, True)
        if any(tool["function"]["name"] not in text for tool in tools):
            if self.chat.shows_calls:  # the model would be trained or tested on calls of tools that it cannot see
                raise UserError(f"{self.name}'s chat template does not show the tool schemas. {ADVICE}")
            warn_once(f"{self.name}'s chat template leaves out the tool schemas, so the model does not see them.")
        return [token for piece in self._pieces(text) for token in self._encode(*piece)[0]]

    def prompts(self, steps: Sequence[Step]) -> Iterator[list[int]]:
        """Each step's prompt. Those of a long conversation are cut from its last, if the template only appends."""
        found = None
        if len(steps) > LONG_EPISODE and all(step.conversation is steps[0].conversation for step in steps):
            with suppress(UserError):  # rendering each step says which one is at fault
                found = self._appended(steps)
        return found or (self.prompt(step.prompt, step.tools) for step in steps)

    def _appended(self, steps: Sequence[Step]) -> Iterator[list[int]] | None:
        """Render each turn right after the first prompt. The turns must add up to the middle prompt and the last."""
        opening, tools = steps[0].prompt, steps[0].tools
        turns = [step.conversation[before.index : step.index] for before, step in pairwise(steps)]
        short = [self.prompt(opening + turn, tools) for turn in [(), *turns]]
        history = list(commonprefix(short))  # noqa: RUF071
        start = len(history)
        header, lengths = short[0][start:], []  # Qwen3 opens a reply with an empty thought, which the history lacks
        for prompt, step in zip(short, steps, strict=True):
            end = len(prompt) - len(header)
            if end < start or prompt[end:] != header or step.tools != tools:
                return None
            history += prompt[start:end]
            lengths.append(len(history))
        for i in len(steps) // 2, -1:
            if history[: lengths[i]] + header != self.prompt(steps[i].prompt, tools):
                return None
        return (history[:length] + header for length in lengths)

    def reply(self, step: Step) -> tuple[list[int], slice]:
        """A reply's tokens, and which of them are its action. Of the prompt, only its last role matters."""
        if step.sampled is not None:
            return list(step.sampled), slice(None)
        after_result = step.index > 0 and step.conversation[step.index - 1].role == "tool"
        head, text = self.chat.reply(step.reply, step.tools, after_result)
        end = self.chat.call_end if step.reply.tool_calls else self.chat.end
        start, stop = self._action(step.reply, text.removesuffix(end))
        text = f"{text[:start]}{ESCAPE}0{text[start:stop]}{ESCAPE}{UNMARKED}{text[stop:]}"
        # Read on from the header, as the tokenizer would. Where a token straddles the two, the header's tokens stand.
        (opening, _), (tokens, marks) = self.marked(head), self.marked(head + text)
        if tokens[: len(opening)] != opening:
            opening, (tokens, marks) = [], self.marked(text, opens=False)
        action = [i for i, mark in enumerate(marks[len(opening) :]) if mark == 0]
        return tokens[len(opening) :], slice(action[0], action[-1] + 1) if action else slice(None)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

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
        start = text.rfind(escape(reply.content[reply.spans_of("action")[0].start :]).rstrip())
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
        self, special: str | None, text: str, opens: bool, mark: int = UNMARKED
    ) -> tuple[list[int], list[int], int]:
        """Token ids; each one's mark, the foremost among its characters; and the mark that holds afterwards."""
        tokens, found = ([self._specials[special][0]], [mark]) if special else ([], [])
        # Some tokenizers put a space before a text. After the anchor they act as they do after a special token.
        plain, skip = ("", 0) if opens else (ANCHOR, 1)
        parts, marks = re.split(f"{ESCAPE}(.)", text), [mark] * len(plain)
        for code, part in zip([".", *parts[1::2]], parts[::2], strict=True):
            mark = int(code) if code.isdigit() else mark
            plain += ESCAPE * (code == "=") + part
            marks += [mark] * (len(plain) - len(marks))
        encoding = self._text.encode(plain, add_special_tokens=False)
        reserved = self._reserved.intersection(encoding.ids)  # a unigram model finds them in its own vocabulary
        if reserved:
            raise UserError(f"{self.name}'s tokenizer cannot spell {self.decode([*reserved])} as text. Remove it.")
        found += [min(marks[start:end], default=UNMARKED) for start, end in encoding.offsets[skip:]]
        return tokens + encoding.ids[skip:], found, mark

    def marked(self, text: str, opens: bool = True) -> tuple[list[int], list[int]]:
        tokens, marks, mark = [], [], UNMARKED
        for piece in self._pieces(text, opens):
            more, found, mark = self._encode(*piece, mark)
            tokens += more
            marks += found
        return tokens, marks


@dataclass(frozen=True)
class Source:
    """A model before its weights are loaded."""

    name: str
    weights: str
    adapter: str | None
    style: Style
    template: Template
    width: int
    precision: str | None = None  # "bf16" or "fp32" as one of our runs trained it, else "bf16" if it is stored so


class Example(NamedTuple):
    """A step in tokens. Without `swapped` it trains by SFT alone."""

    step: int
    prompt: list[int]
    swapped: list[int] | None
    reply: list[int]
    span: slice  # the reply's tokens that the floor scores
    reference: tuple[float, float] = (1.0, 0.0)  # its NLLs, vanilla and swapped; these put the floor out of reach
    episode: str = ""  # its name
    label: list[int] | None = None  # under the swap, this takes the reply's place
    is_kept: bool = False  # that is right under the swap, and is trained there in the place of the objective
    is_lesson: bool = False  # its prompt is a lesson's, and its reply that lesson's label
    has_other_tools: bool = False  # so it shares little with the rest of its batch

    @property
    def swapped_reply(self) -> list[int]:
        return self.label or self.reply

    def sequences(self) -> list[list[int]]:
        vanilla = self.prompt + self.reply
        return [vanilla, self.swapped + self.swapped_reply] if self.swapped else [vanilla]


def swapped_steps(episode: Episode, swap: Swap, style: Style) -> dict[int, Step]:
    """The steps that are trained under the swap, by their number."""
    whole = continued(episode, swap) if swap.next else swapped(episode, swap)
    steps = styled(whole, style).steps
    numbers = range(len(steps)) if swap.step is None else sorted([swap.step, *swap.kept])
    # An edit of a later turn leaves the steps before it as they are.
    return {i: steps[i] for i in numbers if not swap.edits or whole.steps[i].prompt != episode.steps[i].prompt}


def examples(draw: Draw, source: Source, span: str, counts: Counter[str] | None = None) -> list[Example]:
    return list(each_example(draw, source, span, Counter() if counts is None else counts))


def each_example(draw: Draw, source: Source, span: str, counts: Counter[str]) -> Iterator[Example]:
    """An episode's steps that fit the context. `counts` learns of the others."""
    episode, swap, template = styled(draw.episode, source.style), draw.swap, source.template
    others = swapped_steps(draw.episode, swap, source.style) if swap and not swap.dropped else {}
    prompts, swapped_prompts = template.prompts(episode.steps), template.prompts(list(others.values()))
    counts.update(episodes=1, steps=len(episode.steps), without_replacement=not draw.swaps)
    for i, step in enumerate(episode.steps):
        try:
            prompt, (reply, action) = next(prompts), template.reply(step)
            other = next(swapped_prompts) if i in others else None
            label = _label(swap, i, others[i], template) if swap and other else None
        except UserError as error:
            raise UserError(f"{episode.name}, step {i + 1}: {error}") from error
        if len(prompt) + len(reply) > template.context:
            counts["too_long"] += 1
            continue
        if other and (other == prompt or len(other) + len(label or reply) > template.context):
            counts["task_unseen" if other == prompt else "swapped_too_long"] += 1
            other = None
        scored = action if span == "action" else slice(None)
        is_kept = bool(swap and other and i in swap.kept)
        yield Example(i, prompt, other, reply, scored, episode=episode.name, label=label, is_kept=is_kept)
    for lesson in draw.lessons:
        for i, step in swapped_steps(draw.episode, lesson, source.style).items():
            prompt, reply = template.prompt(step.prompt, step.tools), _label(lesson, i, step, template) or []
            example = Example(i, prompt, None, reply, slice(None), episode=episode.name, is_lesson=True)
            if len(prompt) + len(reply) > template.context:
                counts["swapped_too_long"] += 1
            else:
                yield example._replace(has_other_tools=bool(lesson.tools))


def _label(swap: Swap, number: int, shown: Step, template: Template) -> list[int] | None:
    """The tokens that are right at a step under the swap, where they are known."""

    def tokens(reply: Message) -> list[int]:
        return template.reply(step_of(shown.prompt, reply, shown.tools))[0]

    if number in swap.kept:
        return template.reply(shown)[0]
    if not swap.label:
        return None
    label = message_of(swap.label, shown)
    if swap.label_is_open and not label.tool_calls:  # its first token shows that it is no call
        return tokens(label)[:1]
    if swap.label_is_open:  # as far as it is the same with another argument after the known ones
        ((name, given, _),) = label.tool_calls
        known = dict(takewhile(lambda item: item[0] not in swap.unknown, json.loads(given).items()))
        longer = calling((name, known | {"~": "~"}))
        return list(commonprefix([tokens(label), tokens(longer)]))  # noqa: RUF071
    return tokens(label)


def shortfalls(counts: Counter[str], source: Source, swaps: bool) -> list[str]:
    """What `examples` counted, in words."""
    context = f"the context of {source.template.context} tokens"
    reasons = [
        ("too_long", "steps", f"exceed {context}, and are left out (--prompt window is shorter)"),
        ("swapped_too_long", "steps", f"exceed {context} when swapped, and train by SFT alone"),
        ("task_unseen", "steps", "have no copy of the task in their rendered prompt, and train by SFT alone"),
    ]
    if swaps:
        reasons.append(("without_replacement", "episodes", "have no replacement, and train by SFT alone"))
    return [f"{counts[key]} of {counts[unit]} {unit} {why}." for key, unit, why in reasons if counts[key]]


def tokenizer_hash(tokenizer: Any) -> str:
    """Of what it does, and not of its files, which differ by the version that saved them."""
    sample = tokenizer.encode(f"{tokenizer.chat_template} Été, 2 × 蘋果.\n\n  Done", add_special_tokens=False)
    return digest([tokenizer.chat_template, sorted(tokenizer.get_vocab().items()), tokenizer.eos_token, sample])

"""Episodes: their one shape, the action in a reply, and the two prompt styles."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tpnll.cli import UserError, digest, flag, json_object
from tpnll.perturb import splice, task_copies, written_like

Region = Literal["task", "admissible", "observation", "history", "instructions", "action"]
Tools = tuple[dict[str, Any], ...]  # schemas in OpenAI's form: {"type": "function", "function": {...}}
Call = tuple[str, dict[str, Any]]  # a tool's name, and the arguments


class Span(NamedTuple):
    """Characters of a message, and their region of the prompt. Spans may nest, but none cuts a copy of the task."""

    start: int
    end: int
    region: Region


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object, as text
    id: str


@dataclass(frozen=True, slots=True)
class Message:
    """One turn. Text outside every span is instructions in a system message, and else an observation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    spans: tuple[Span, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    admissible: tuple[str, ...] = ()  # what the environment offered here; only the window prompt shows it
    action_pattern: re.Pattern[str] | None = None  # how this agent marks its actions, if not in one of the usual ways

    def spans_of(self, region: Region) -> list[Span]:
        return [span for span in self.spans if span.region == region]

    @property
    def action(self) -> str:
        """An agent turn's action: its tool calls as JSON if it has any, else the text of its action span."""
        if self.tool_calls:
            calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in self.tool_calls]
            return json.dumps(calls[0] if len(calls) == 1 else calls, ensure_ascii=False, sort_keys=True)
        return "".join(self.content[start:end] for start, end, _ in self.spans_of("action"))

    @property
    def text(self) -> str:
        """Its content, and then any tool calls."""
        return self.content + (self.action if self.tool_calls else "")

    def with_task(self, task: str, replacement: str) -> "Message":
        """This message with the replacement in the place of every copy of the task."""
        copies = [(a, b, written_like(self.content[a:b], task, replacement)) for a, b, _ in self.spans_of("task")]
        if not copies:
            return self

        def moved(offset: int) -> int:
            return offset + sum(len(new) - (end - start) for start, end, new in copies if end <= offset)

        spans = tuple(Span(moved(start), moved(end), region) for start, end, region in self.spans)
        return replace(self, content=splice(self.content, copies), spans=spans)

    def plain(self) -> dict[str, Any]:
        """The message as OpenAI's API takes it."""
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        return message


@dataclass(frozen=True, slots=True)
class Step:
    """One agent turn. Steps share their conversation, so that memory is linear in the episode."""

    conversation: tuple[Message, ...]
    index: int  # where the reply stands in the conversation
    tools: Tools = ()
    sampled: tuple[int, ...] | None = None  # the reply's token ids, if a model in this process wrote it

    @property
    def prompt(self) -> tuple[Message, ...]:
        return self.conversation[: self.index]

    @property
    def reply(self) -> Message:
        return self.conversation[self.index]


@dataclass(frozen=True)
class Episode:
    name: str  # where it came from, for messages: "train.jsonl line 12", or a game
    task: str
    steps: tuple[Step, ...]

    @property
    def actions(self) -> list[str]:
        return [step.reply.action for step in self.steps]

    @cached_property
    def digest(self) -> str:
        """The same under any file's name."""
        return digest([self.task, self.actions, [message.content for message in self.steps[-1].prompt]])[:24]

    def content(self) -> list[Any]:
        """What the episode says, wherever and however it was stored."""
        conversations = {id(step.conversation): step.conversation for step in self.steps}.values()
        messages = [(m.plain(), m.spans_of("task"), m.admissible) for messages in conversations for m in messages]
        return [messages, [step.index for step in self.steps], self.steps[0].tools]

    def edited(self, edit: Callable[[Message], Message]) -> "Episode":
        """This episode with `edit` applied once to each message."""
        conversations = {id(step.conversation): step.conversation for step in self.steps}
        conversations = {key: tuple(map(edit, messages)) for key, messages in conversations.items()}
        return replace(
            self, steps=tuple(replace(s, conversation=conversations[id(s.conversation)]) for s in self.steps)
        )

    def with_task(self, task: str) -> "Episode":
        """The swap: `task` in the place of every copy, and nothing else changed."""
        return replace(self.edited(lambda message: message.with_task(self.task, task)), task=task)


def markdown_marker(words: str) -> str:
    """A pattern for these words at the head of a line, set off as `**Action**:`, `- Action:` or `### Action`."""
    word, emphasis = rf"(?:{words})(?: \d+)?", r"(?:\*{1,2}+|_{1,2}+)"
    with_colon = rf"(?:#+ +|[-*+] +|\d+\. +)?{emphasis}?{word}{emphasis}?[ \t]*:(?:{emphasis}(?=\s))?"
    heading = rf"(?:#+ +{emphasis}?|{emphasis}){word}{emphasis}?[ \t]*$"
    return rf"^[ \t]*+(?:{with_colon}|{heading})"


THOUGHT_END = re.compile(r"</think(?:ing)?>", re.I)
THOUGHT = re.compile(r"\s*<think>(?P<thought>.*?)</think>\s*(?P<said>.*)", re.S)
OBSERVATION = re.compile(f"(?={markdown_marker('Observation')})", re.I | re.M)
UNTIL_OBSERVATION = rf"(.*?)(?:{OBSERVATION.pattern}|\Z)"
HEADED_ACTIONS = (
    re.compile(r"^[ \t]*(?:Action(?: \d+)?|Act)[ \t]*:" + UNTIL_OBSERVATION, re.I | re.S | re.M),
    re.compile(markdown_marker("Action") + UNTIL_OBSERVATION, re.I | re.S | re.M),
)
CODE_BLOCK = r"^```[^\n]*\n((?:(?!^```).)*+)^```"
ACTION_MARKERS = (  # the surest first
    re.compile(r"<action>((?:(?!<action>).)*?)</action>", re.I | re.S),
    *HEADED_ACTIONS,
    re.compile(r"<(execute\w*|command)>(?P<action>(?:(?!<\1>).)*?)</\1>", re.S),
    re.compile(CODE_BLOCK + r"(?=\s*+\Z)", re.S | re.M),
)
CALL_TAG = re.compile(
    r"[<\[]\|?(?:\w+:)?(?:tool|function)[_▁]?calls?[|>\]▁_]|<function=|<invoke name=|<\|python_tag", re.I
)
CODE = re.compile(r"```[\w-]*\n((?:(?!```).)+)```|`([^`]+)`", re.S)


def thinking(thought: str) -> str:
    """A thought as it stands at the head of a reply."""
    return f"<think>\n{thought.strip()}\n</think>\n\n" if thought.strip() else ""


def split_thought(reply: str) -> tuple[str, str]:
    """The thought at the head of a reply, without its tags, and the rest."""
    match = THOUGHT.fullmatch(reply)
    return (match["thought"], match["said"]) if match else ("", reply)


def thought_end(reply: str) -> int:
    return max((match.end() for match in THOUGHT_END.finditer(reply)), default=0)


def action_marker(reply: str, pattern: re.Pattern[str] | None) -> tuple[int, re.Match[str] | None]:
    """Where the thought ends, and the marked action after it. Of the pattern's matches the last counts."""
    start = thought_end(reply)
    matches = list(pattern.finditer(reply, start)) if pattern else []
    if matches:
        return start, matches[-1]
    return start, next(filter(None, (marker.search(reply, start) for marker in ACTION_MARKERS)), None)


def _stripped(text: str, start: int, end: int) -> tuple[int, int]:
    start = end - len(text[start:end].lstrip())
    return start, start + len(text[start:end].rstrip())


def find_action(reply: str, pattern: re.Pattern[str] | None = None) -> tuple[Span, bool]:
    """Where a reply's action stands, and whether a marker sets it off. Unmarked, it is all that follows the thought."""
    start, match = action_marker(reply, pattern)
    if not match:
        return Span(*_stripped(reply, start, len(reply)), "action"), False
    group = match.re.groupindex.get("action", match.lastindex or 0)
    start, end = _stripped(reply, *match.span(group if match[group] is not None else 0))
    code = CODE.fullmatch(reply, start, end)
    if code and match.re in HEADED_ACTIONS:
        start, end = _stripped(reply, *code.span(code.lastindex or 0))
    return Span(start, end, "action"), True


def agent_turn(content: str, tool_calls: tuple[ToolCall, ...] = (), pattern: re.Pattern[str] | None = None) -> Message:
    spans = () if tool_calls else (find_action(content, pattern)[0],)
    return Message("assistant", content, spans, tool_calls, action_pattern=pattern)


def step_of(prompt: Sequence[Message], reply: Message, tools: Tools = ()) -> Step:
    return Step((*prompt, reply), len(prompt), tools)


def short_id(call_id: str) -> str:
    """Mistral's templates and its API insist on nine letters or digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def calling(*calls: Call, content: str = "") -> Message:
    made = (ToolCall(name, json.dumps(given, ensure_ascii=False), f"call_{i}") for i, (name, given) in enumerate(calls))
    return agent_turn(content, tuple(made))


# Prompt styles. `chat` keeps the whole conversation; `window` writes one fresh message for each step.

REQUEST = "Think in <think> </think> if you need to, then give one action in <action> </action>."


@dataclass(frozen=True)
class Prompting:
    """Prompts. A flag that is left out is as the model's run had it."""

    prompt: Literal["chat", "window"] | None = flag(None, "prompt style (default: the model's run's, else chat)")
    history: int | None = flag(None, "earlier steps in a window prompt (default: the run's, else 2)", low=0)
    chat_template: str | None = flag(None, "a Jinja file, or a model whose chat template to use")
    template_kwargs: str | None = flag(None, 'JSON for the chat template, such as {"enable_thinking": false}')
    max_new_tokens: int | None = flag(None, "longest generated reply (default: the run's, else 512)", low=1)
    seed: int = flag(0, "every random choice follows from it")


@dataclass(frozen=True)
class Style:
    """How a model is prompted. A checkpoint keeps its own."""

    prompt: Literal["chat", "window"] = "chat"
    history: int = 2
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    max_new_tokens: int | None = None  # SFT makes it twice its longest reply
    alfworld_grammar: str | None = None  # "put" or "move", if the training data shows one

    @property
    def reply_limit(self) -> int:
        return self.max_new_tokens or 512


def given_style(style: Style, flags: Prompting) -> Style:
    given: dict[str, Any] = {key: getattr(flags, key) for key in ("prompt", "history", "max_new_tokens")}
    if flags.template_kwargs is not None:
        given["template_kwargs"] = json_object(flags.template_kwargs, "--template-kwargs")
    return replace(style, **{key: value for key, value in given.items() if value is not None})


def styled(episode: Episode, style: Style) -> Episode:
    """An episode's steps as a model of this style sees them."""
    if style.prompt == "chat":
        return episode
    if any(step.tools or step.reply.tool_calls for step in episode.steps):
        raise UserError(f"{episode.name} has tools, which a window prompt cannot show. Use --prompt chat.")
    prompts = [styled_prompt(step.prompt, episode.task, style) for step in episode.steps]
    steps = (Step((*p, s.reply), len(p), sampled=s.sampled) for p, s in zip(prompts, episode.steps, strict=True))
    return replace(episode, steps=tuple(steps))


def styled_prompt(messages: Sequence[Message], task: str, style: Style) -> tuple[Message, ...]:
    """A conversation as it stands, or as a window. One that is a window already stays as it is."""
    if style.prompt == "chat" or messages[-1].spans_of("admissible") or messages[-1].spans_of("history"):
        return tuple(messages)
    first = next((i for i, m in enumerate(messages) if m.role != "system" and m.spans_of("task")), None)
    first = next(i for i, m in enumerate(messages) if m.role != "system") if first is None else first
    preamble = [message for message in messages[:first] if message.role != "assistant"]
    turns = messages[first:]
    replies = [i for i, message in enumerate(turns) if message.role == "assistant"]
    starts = [0, *(i + 1 for i in replies)]
    content, spans = "", list[Span]()

    def add(region: Region, *parts: str | Message) -> None:
        nonlocal content
        start = len(content)
        for part in parts:
            if isinstance(part, Message):
                spans.extend(Span(a + len(content), b + len(content), "task") for a, b, _ in part.spans_of("task"))
            content += part if isinstance(part, str) else part.content + "\n"
        spans.append(Span(start, len(content), region))

    add("instructions", *preamble, "Your task is to: ", Message("user", task, (Span(0, len(task), "task"),)))
    for n in range(max(0, len(replies) - style.history), len(replies)):
        action = turns[replies[n]].action
        add("history", f"Observation {n + 1}: ", *turns[starts[n] : replies[n]], f"Action {n + 1}: {action}\n")
    add("observation", f"You are at step {len(replies) + 1}. Current observation: ", *turns[starts[-1] :])
    if turns[-1].admissible:
        add("admissible", f"Admissible actions: {'; '.join(turns[-1].admissible)}\n")
    tagged = any("<action>" in message.content for message in preamble)  # other instructions have their own format
    add("instructions", REQUEST if tagged else "What is your next action?")
    return (Message("user", content, tuple(spans)),)


# Reading. chats.py reads plain chats, and the package's tpnll/logs/ every other format.

Paths = str | tuple[str, ...] | None  # a flag that may be given again
MOST_COPIES = 1000
BAD_EXAMPLE = "label", "kto_tag"  # if one of these is false, as in the data for KTO


@dataclass(frozen=True)
class Reading:
    """Reading logs."""

    task_pattern: str | None = flag(None, "a regular expression whose group is the task")
    skip_bad: bool = flag(False, "skip broken records, and list them")
    action_pattern: str | None = flag(None, "a regular expression whose group is a reply's action")
    reader: str | None = flag(None, "a Python file whose read(path) yields {messages, tools?, task?}")


def files_of(data: str | Path | Sequence[str] | None) -> list[tuple[str, int]]:
    """Each file or folder, and how often it is taken: N times if it is written FILE:N."""
    files = []
    for name in [str(data)] if isinstance(data, str | Path) else data or ():
        match = None if Path(name).exists() else re.fullmatch(r"(.+):([-+]?[\d.]+)", name)
        if match and not (match[2].isdecimal() and 1 <= int(match[2]) <= MOST_COPIES):
            raise UserError(f"In {name}, the number of copies must be a whole number from 1 to {MOST_COPIES}.")
        files.append((match[1], int(match[2])) if match else (name, 1))
    return files


def with_copies(message: Message, task: str) -> Message:
    """The message with each copy of the task marked. The agent's turns are never swapped."""
    if message.role == "assistant":
        return message
    return replace(message, spans=tuple(Span(*copy, "task") for copy in task_copies(message.content, task)))

"""Find a conversation's task, tell it from few-shot examples and decoys, and label its copies and the regions."""

import json
import re
from bisect import bisect_right
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, cast

from tpnll.cli import UserError
from tpnll.episodes import Label, Message, Span, Step
from tpnll.formats import Log
from tpnll.perturb import find_copies, goal

MARKERS = tuple(  # the surest first
    re.compile(marker, re.I | re.M)
    for marker in (
        r"Instruction:\s*+\[SEP\]\s*+(?P<task>.+?)(?:\[SEP\]|$)",
        r"Your task is to ?:\s*+(?:Instruction:\s*+)?(?P<task>.+)",
        r"(?:^[ #*]*+|\b(?:the|your) )(?P<word>task|goal|objective|instruction|question)(?: is| description)?"
        r"\**+:\**+\s*+(?P<task>.+)",
        r"^[ \t]*+(?P<task>Your task is to .+)",
    )
)
SURE, VAGUE = 1, 3  # the last marker that needs no warning, and the one that system prompts use for other things
ACKNOWLEDGEMENT = re.compile(
    r"\W*+(?:(?:ok(?:ay)?|understood|got it|sure|ready|I understand|好的)\W*+)++(?:I(?:.ll| will) follow .*+\s*+)?",
    re.I,
)
EXAMPLES = re.compile(
    r"\b(?:here (?:is|are) .{0,20}\bexample|(?<!for )(?:example|demonstration)s?(?: \d+)?\W{0,4}$)", re.I | re.M
)
EXAMPLES_END = re.compile(r"here is (?:the|your) (?:\w+ )?task|end of (?:the )?example|\byour turn\b", re.I)
DEMONSTRATION = re.compile(r"^ ?(?:>|(?:Action|Thought|Answer)(?: \d+)?:)|<action>", re.I | re.M)
QUOTE_END = re.compile(r"['\"\]\\]|, Action")
FIRST_OBSERVATION = re.compile(r"(?:-= Welcome.{0,40}\s{0,4})?You are in the middle of a room|WebShop \[SEP\]", re.I)
WINDOW = re.compile(
    r"(?P<history>Prior to this step)|(?P<observation>(?:You are now at step \d+ and )?your current observation is)"
    r"|(?P<admissible>Your admissible actions)|(?P<instructions>Now it.s your turn)",
    re.I,
)

Position = tuple[int, int]  # a message's index, and an offset in it
Region = tuple[Position, Position]


class Mention(NamedTuple):
    """A text that a marker presents as a task. It may be an example's, or a decoy."""

    at: Position
    text: str
    marker: int
    word: str


def label(log: Log, pattern: re.Pattern[str] | None) -> tuple[str, tuple[Step, ...]]:
    """The log's task, and its steps over a conversation with labelled spans."""
    messages = log.messages
    agent = [i for i, message in enumerate(messages) if message.role == "assistant"]
    if len(agent) > 1 and acknowledges(messages[agent[0]]):
        log.flags.setdefault(agent[0], False)
    if not (replies := log.replies):
        raise UserError("every agent turn is flagged as not to be trained. Flag one as trained, or remove the record.")
    task, examples = find_task(log, pattern)
    found = [[] if message.role == "assistant" else find_copies(message.content, task) for message in messages]
    copies = [[Span(*c, "task") for c in some if not inside((i, c[0]), examples)] for i, some in enumerate(found)]
    first = next((i for i, some in enumerate(copies) if some), len(messages))
    steps = [i for i in replies if i > first and not inside((i, 0), examples)]
    if not steps:
        raise UserError(f"no prompt holds the task {task!r:.200}. Say where it stands with --task-pattern.")
    if len(steps) < len(replies):
        log.doubts["agent turns before the task are taken as few-shot examples, and not trained"] = task
    if sum(map(len, copies)) < sum(map(len, found)):
        log.doubts["a few-shot example has the same task as the episode, and is never swapped"] = task
    if (escaped := json.dumps(task)[1:-1]) != task and any(escaped in m.content for m in messages if m.role == "tool"):
        log.doubts["a tool result repeats the task with JSON escapes, where it is not swapped"] = task

    begin = (first, opening(messages[first].content, copies[first][0].start))
    instructions: list[list[Span]] = [[] for _ in messages]
    for (i, start), (j, end) in [((0, 0), begin), *(example for example in examples if example[0] > begin)]:
        for k in range(i, j + 1):
            instructions[k].append(Span(start * (k == i), end if k == j else len(messages[k].content), "instructions"))
    conversation = tuple(map(with_spans, messages, copies, instructions))
    return task, tuple(Step(conversation, i, log.tools) for i in steps)


def acknowledges(message: Message) -> bool:
    return not message.tool_calls and bool(ACKNOWLEDGEMENT.fullmatch(message.content))


def inside(at: Position, regions: list[Region]) -> bool:
    before = bisect_right(regions, at, key=lambda region: region[0])
    return before > 0 and at < regions[before - 1][1]


def find_task(log: Log, pattern: re.Pattern[str] | None) -> tuple[str, list[Region]]:
    """The task, from the user's pattern, a field, a marker or the first user message, and where the examples lie."""
    mentions = find_mentions(log, pattern)
    if pattern and not mentions:
        raise UserError(f"--task-pattern {pattern.pattern!r} matches no prompt. Mend the pattern.")
    stated = None if pattern else stated_task(log)
    shown = demonstrated(log, mentions)
    real = [mention for mention in mentions if mention not in shown]
    if not real and mentions and log.messages[mentions[-1].at[0]].role == "user":
        real = mentions[-1:]  # what follows it is the reply's format, or the episode so far
    # An observation may hold anything, so no task is new once the record itself has asked to train a turn.
    asked = min((i for i, trained in log.flags.items() if trained), default=len(log.messages))
    early = [mention for mention in real if mention.at[0] < asked] or real
    if stated:
        early = [mention for mention in real if find_copies(mention.text, stated)]
    if not early:
        return stated or first_user_message(log), list(shown.values())

    # Decoys and examples differ: a decoy has another marker than the task, and an example has the same.
    opener = max(early[0].at[0], log.replies[0])
    best = max((m for m in early if m.at[0] <= opener), key=lambda m: (is_known(m.text), -m.marker, m.at))
    task = [mention for mention in early if mention[2:] == best[2:]][-1]
    alike = [mention for mention in mentions if mention[2:] == best[2:] and mention.at <= task.at]
    others = [i for i, mention in enumerate(alike) if mention.text != task.text and mention not in shown]
    shown.pop(task, None)
    examples = list(shown.values())
    if others:
        start, (index, offset) = alike[0].at, alike[others[-1] + 1].at
        end = max((index, opening(log.messages[index].content, offset)), demonstration_start(alike[others[-1]]))
        examples = sorted([(start, end), *(example for example in examples if not start <= example[0] < end)])
    if not (stated or pattern or is_known(task.text)) and (task.marker > SURE or others):
        log.doubts["the task is taken from a marker's line; if that is wrong, give --task-pattern"] = task.text
    return stated or task.text, examples


def demonstration_start(mention: Mention) -> Position:
    return mention.at[0], mention.at[1] + len(mention.text)


def is_known(text: str) -> bool:
    """Whether one of the environments' grammars takes this text as a task."""
    return len(text) < 2000 and goal(text).domain != "text"


def find_mentions(log: Log, pattern: re.Pattern[str] | None) -> list[Mention]:
    """What the markers, or the user's pattern, find before the last reply, in order."""
    mentions: dict[Position, Mention] = {}
    last = ""
    for index, message in enumerate(log.messages[: log.replies[-1]]):
        if message.role == "assistant" or (message.role == "tool" and not pattern):
            continue
        for rank, marker in enumerate([pattern] if pattern else MARKERS):
            for match in marker.finditer(message.content):
                group = marker.groupindex.get("task", min(marker.groups, 1))
                text = (match[group] or "").strip()
                if text.startswith(last) and QUOTE_END.match(text, len(last)):
                    text = last or text  # the history quotes the task, and its line runs on
                if text and not (rank == VAGUE and message.role == "system" and not is_known(text)):
                    at = (index, match.start(group) + match[group].index(text))
                    word = "" if pattern else match.groupdict().get("word", "").lower()
                    last = mentions.setdefault(at, Mention(at, text, rank, word)).text
    # A vague marker counts only if the opening has one, for any page or document may hold another.
    opens = any(m.at[0] < log.replies[0] or m.marker <= SURE or is_known(m.text) for m in mentions.values())
    return sorted(mentions.values()) if opens else []


def demonstrated(log: Log, mentions: list[Mention]) -> dict[Mention, Region]:
    """The mentions that are examples whatever their text, each with its region: a demonstration follows them."""
    regions, headed, previous = {}, False, (-1, 0)
    for mention, following in zip(mentions, [*mentions[1:], None], strict=False):
        (index, offset), text = mention.at, log.messages[mention.at[0]].content
        headed, since = (headed, previous[1]) if previous[0] == index else (False, 0)
        cues = [
            (cue.start(), kind is EXAMPLES)
            for kind in (EXAMPLES, EXAMPLES_END)
            for cue in kind.finditer(text, since, offset)
        ]
        headed, previous = max(cues)[1] if cues else headed, mention.at
        stop = following.at if following else (len(log.messages), 0)
        limit = stop[1] if stop[0] == index else len(text)
        turns = [i for i in range(index, stop[0]) if log.messages[i].role == "assistant"]
        turns = [i for i in turns if not acknowledges(log.messages[i])]
        untrained = not any(log.flags.get(i, True) for i in turns)
        if following and turns and (untrained and (headed or len(turns) > 1)):
            regions[mention] = (mention.at, (stop[0], 0))
        elif headed and DEMONSTRATION.search(text, offset, limit):
            end = EXAMPLES_END.search(text, offset, limit)
            regions[mention] = (mention.at, (index, end.start() if end else limit))
    return regions


def stated_task(log: Log) -> str | None:
    """The task that a field gives, if the agent saw it. One word, such as "boil", names a kind of task."""
    if not log.task:
        return None
    prompts = [message.content for message in log.messages[: log.replies[-1]] if message.role != "assistant"]
    if not any(find_copies(prompt, log.task) for prompt in prompts):
        log.doubts["the `task` field is passed over, because no prompt holds it"] = log.task
    elif re.fullmatch(r"[\w-]+", log.task, re.A) and log.task not in map(str.strip, prompts):
        log.doubts["the `task` field is passed over, because it is one word"] = log.task
    else:
        return log.task
    return None


def first_user_message(log: Log) -> str:
    """The last resort. A message that the agent only acknowledges is a preamble."""
    asked = [i for i in range(log.replies[-1]) if log.messages[i].role == "user" and log.messages[i].content.strip()]
    if not asked:
        raise UserError("no task found. Add a `task` field, or say where it stands with --task-pattern.")
    preamble = len(asked) > 1 and acknowledges(log.messages[asked[0] + 1])
    task = log.messages[asked[preamble]].content.strip()
    log.doubts["no task marker, so the first user message is the task; if that is wrong, give --task-pattern"] = task
    return task


def opening(text: str, task: int) -> int:
    """Where the episode itself starts in the message that sets its task, after any preamble and examples."""
    shown = max((match.end() for match in DEMONSTRATION.finditer(text, 0, task)), default=0)
    seen = [match.start() for match in FIRST_OBSERVATION.finditer(text, shown, task)]
    return seen[-1] if seen else text.rfind("\n" if shown else "\n\n", 0, task) + 1


def with_spans(message: Message, copies: list[Span], instructions: list[Span]) -> Message:
    """The message with its copies, and its regions: the sections of a window prompt, or else the instructions."""
    if message.role == "assistant":
        return message
    regions = instructions if message.role != "system" else []
    if "current observation is" in message.content and sum(b - a for a, b, _ in regions) < len(message.content):
        cuts = [(match.start(), cast(Label, match.lastgroup)) for match in WINDOW.finditer(message.content)]
        cuts = [(0, "instructions"), *cuts, (len(message.content), "instructions")]
        regions = [Span(start, end, name) for (start, name), (end, _) in pairwise(cuts)]

    def clear(offset: int) -> int:  # a region's edge gives way to a copy
        before = bisect_right(copies, offset, key=lambda copy: copy.start)
        return copies[before - 1].start if before and offset < copies[before - 1].end else offset

    spans = [Span(clear(start), clear(end), name) for start, end, name in regions if clear(start) < clear(end)]
    return replace(message, spans=tuple(sorted(spans + copies))) if spans or copies else message

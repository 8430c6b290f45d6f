"""Find a conversation's task, tell it from few-shot examples and decoys, and mark its copies and the regions."""

import re
from bisect import bisect_right
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Literal, NamedTuple, cast

from tpnll.cli import UserError
from tpnll.episodes import Message, Region, Span, Step
from tpnll.grammars import goal
from tpnll.logs.formats.turns import Chat
from tpnll.perturb import find_copies, is_speech, task_copies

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
SURE = 2  # so many markers mean a task wherever they stand; any page or document may hold the others
QUOTE_END = re.compile(r"['\"\]\\]|, Action")
ACKNOWLEDGEMENT = re.compile(
    r"(?:\W*+(?:ok(?:ay)?|understood|got it|sure|(?:I.m |I am )?ready|I understand|好的))++"
    r"(?:\W*+I(?:.ll| will) (?:follow|do my best|try my best).*+)?\W*+",
    re.I,
)
EXAMPLES = re.compile(
    r"(?P<end>here is (?:the|your) (?:\w+ )?task|end of (?:the )?example|now,? (?:it.s )?your turn)"
    r"|\b(?:here (?:is|are) .{0,20}\bexample|(?<!for )(?:example|demonstration)s?(?: \d+)?\W{0,4}$)",
    re.I | re.M,
)
DEMONSTRATION = re.compile(r"^ ?(?:>|(?:Action|Thought|Answer)(?: \d+)?:)|<action>", re.I | re.M)
FIRST_OBSERVATION = re.compile(r"(?:-= Welcome.{0,40}\s{0,4})?You are in the middle of a room|WebShop \[SEP\]", re.I)
WINDOW = re.compile(
    r"(?P<history>Prior to this step)|(?P<observation>(?:You are now at step \d+ and )?your current observation is)"
    r"|(?P<admissible>Your admissible actions)|(?P<instructions>Now it.s your turn)",
    re.I,
)

Position = tuple[int, int]  # a message's index, and an offset in it
Stretch = tuple[Position, Position]


class Mention(NamedTuple):
    """A text that a marker presents as a task. It may be an example's, or a decoy."""

    turn: int
    offset: int
    text: str
    rank: int  # the marker's place in MARKERS
    marker: str  # tells "Goal:" from "Question:" too

    @property
    def at(self) -> Position:
        return self.turn, self.offset


class Found(NamedTuple):
    """A chat's task. The `source` is "user" for a field or --task-pattern, and "grammar" if an environment knows it."""

    task: str
    source: Literal["user", "grammar", "tag", "marker", "first message", "comparison"]
    examples: list[Stretch]
    doubts: dict[str, str]
    at: Position = (0, 0)  # of a marker's text


def marked_steps(chat: Chat, finding: Found) -> tuple[Step, ...]:
    """The chat's steps, over a conversation with spans."""
    messages, replies, task, examples = chat.messages, chat.replies(), finding.task, finding.examples
    chat.doubts |= finding.doubts
    found = [[] if message.role == "assistant" else task_copies(message.content, task) for message in messages]
    copies = [[Span(*c, "task") for c in some if not inside((i, c[0]), examples)] for i, some in enumerate(found)]
    first = next((i for i, some in enumerate(copies) if some), len(messages))
    steps = [i for i in replies if i > first and not inside((i, 0), examples)]
    if not steps:
        raise UserError(f"no prompt holds the task {task!r:.200}. Say where it stands with --task-pattern.")
    if len(steps) < len(replies):
        chat.doubts["agent turns before the task are taken as few-shot examples, and not trained"] = task
    if sum(map(len, copies)) < sum(map(len, found)):
        chat.doubts["a few-shot example has the same task as the episode, and is not swapped"] = task

    begin = (first, opening(messages[first].content, copies[first][0].start))
    instructions: list[list[Span]] = [[] for _ in messages]
    for (i, start), (j, end) in [((0, 0), begin), *(example for example in examples if example[0] > begin)]:
        for k in range(i, j + 1):
            instructions[k].append(Span(start * (k == i), end if k == j else len(messages[k].content), "instructions"))
    conversation = tuple(map(with_spans, messages, copies, instructions))
    return tuple(Step(conversation, i, chat.tools) for i in steps)


def find_task(chat: Chat, pattern: re.Pattern[str] | None) -> Found:
    """The task as one chat shows it, and where the examples lie."""
    agent = [i for i, message in enumerate(chat.messages) if message.role == "assistant"]
    if len(agent) > 1 and acknowledges(chat.messages[agent[0]]):
        chat.flags.setdefault(agent[0], False)
    if not chat.replies():
        raise UserError("every agent turn is flagged as not to be trained. Flag one as trained, or remove the record.")
    found = marked_task(chat, pattern)
    if found.source != "user" and is_known(found.task):
        found = found._replace(source="grammar")
    if chat.shown:
        found = found._replace(examples=[((0, 0), (chat.shown, 0)), *found.examples])
    return found


def marked_task(chat: Chat, pattern: re.Pattern[str] | None) -> Found:
    """From the user's pattern, a field, a marker or the first user message."""
    messages, doubts = chat.messages, dict[str, str]()
    replies = [i for i in chat.replies() if i >= chat.shown] or chat.replies()
    mentions = [mention for mention in find_mentions(messages[: replies[-1]], pattern) if mention.turn >= chat.shown]
    if pattern and not mentions:
        raise UserError(f"--task-pattern {pattern.pattern!r} matches no prompt. Fix the pattern.")
    examples = demonstrated(chat, mentions)
    real = [mention for mention in mentions if mention not in examples]
    if not real and mentions and messages[mentions[-1].turn].role == "user":
        real = [examples.popitem()[0]]  # what follows it is the reply's format, or the episode so far
    if stated := None if pattern else stated_task(chat, doubts):
        choices = [mention for mention in real if find_copies(mention.text, stated)]
    else:
        # An observation may say anything, so no task is new once the record has flagged a turn as trained.
        flagged = min((i for i in replies if i in chat.flags and not acknowledges(messages[i])), default=len(messages))
        choices = [mention for mention in real if mention.turn < flagged] or [m for m in real if is_known(m.text)]
    openers = [mention for mention in choices if mention.turn < replies[0]]
    openers = openers or [mention for mention in choices if mention.rank < SURE or is_known(mention.text)][:1]
    if not openers and stated:
        return Found(stated, "user", list(examples.values()), doubts)
    if not openers:
        return Found(first_user_message(chat, doubts), "first message", list(examples.values()), doubts)

    # The best opening marker is the task's. Its last new text is the task, and those before it are examples.
    best = max(openers, key=lambda mention: (is_known(mention.text), -mention.rank, mention.at))
    shown = DEMONSTRATION.search(messages[best.turn].content, best.offset)
    acted = (best.turn, shown.start()) if shown else (best.turn + 1, 0)
    decoys = {m.text for m in real if m.at < acted and is_known(best.text) and not is_known(m.text)}
    last = [mention for mention in choices if mention.marker == best.marker and mention.text not in decoys][-1]
    alike = [m for m in real if m.marker == best.marker and m.at <= last.at and m.text not in decoys]
    earlier = max((i for i, m in enumerate(alike, 1) if gist(m.text) != gist(last.text)), default=0)
    task, regions = stated or min((mention.text for mention in alike[earlier:]), key=len), list(examples.values())
    if earlier:
        final, own = alike[earlier - 1], alike[earlier]
        begin = (own.turn, opening(messages[own.turn].content, own.offset))
        start, end = alike[0].at, min(own.at, max(begin, (final.turn, final.offset + len(final.text))))
        regions = sorted([(start, end), *(region for region in regions if not start <= region[0] < end)])
    if not (stated or pattern or is_known(task)) and (tagged := named_block(messages, openers)):
        doubts["the task is the block that a marker's line names; if that is wrong, give --task-pattern"] = tagged
        return Found(tagged, "tag", list(examples.values()), doubts)
    if not (stated or is_known(task)) and (last.rank >= SURE or len({gist(mention.text) for mention in real}) > 1):
        doubts["the task is a guess from a marker's line; if it is wrong, give --task-pattern"] = task
    for mention in real:
        if mention.at > last.at and mention.marker == best.marker and not find_copies(mention.text, task):
            doubts["a later marker has another text than the task, and is not swapped"] = mention.text
    at = next((mention.at for mention in alike[earlier:] if mention.text == task), last.at)
    return Found(task, "user" if stated or pattern else "marker", regions, doubts, at)


def named_block(messages: list[Message], mentions: list[Mention]) -> str | None:
    """The block that the weakest marker points back to, as in "Your task is to resolve the <issue>"."""
    for turn, offset, line, *_ in [mention for mention in mentions if mention.rank == len(MARKERS) - 1][-1:]:
        for name in re.findall(r"<([\w-]+)>", line)[:9]:
            before, closed, _ = messages[turn].content[:offset].rpartition(f"</{name}>")
            if closed and f"<{name}>" in before:
                return before.rpartition(f"<{name}>")[2].strip()
    return None


def find_mentions(messages: list[Message], pattern: re.Pattern[str] | None) -> list[Mention]:
    """What the markers, or the user's pattern, find in these messages, in order."""
    mentions: dict[Position, Mention] = {}
    before = ""
    for index, message in enumerate(messages):
        if message.role == "assistant" or (message.role == "tool" and not pattern):
            continue
        for rank, marker in enumerate([pattern] if pattern else MARKERS):
            for match in marker.finditer(message.content):
                group = marker.groupindex.get("task", min(marker.groups, 1))
                if not (text := (match[group] or "").strip()):
                    continue
                if marker is MARKERS[-1] and message.role == "system" and not is_known(text):
                    continue  # "Your task is to help the user"
                if before and text.startswith(before) and QUOTE_END.match(text, len(before)):
                    text = before  # a history quotes the task, and its line runs on
                at = (index, match.start(group) + match[group].index(text))
                mention = Mention(*at, text, rank, f"{rank} {match.groupdict().get('word')}".lower())
                before = mentions.setdefault(at, mention).text
    return sorted(mentions.values())


def demonstrated(chat: Chat, mentions: list[Mention]) -> dict[Mention, Stretch]:
    """The mentions that are examples even if their text is the task's, each with the region of its demonstration."""
    regions, messages, headed = {}, chat.messages, False
    since = 0  # how far the message has been searched for headings
    for mention, following in zip_longest(mentions, mentions[1:]):
        text = messages[mention.turn].content
        headed = headed and since > 0
        for heading in EXAMPLES.finditer(text, since, mention.offset):
            headed = not heading["end"]
        since = mention.offset if following and following.turn == mention.turn else 0
        if following and following.turn > mention.turn:  # the demonstration may be turns of its own
            between = range(mention.turn, following.turn)
            turns = [i for i in between if messages[i].role == "assistant" and not acknowledges(messages[i])]
            untrained = not any(chat.flags.get(i, True) for i in turns)
            announced = EXAMPLES.search(messages[following.turn].content, 0, following.offset)
            restarts = untrained and len(turns) > 1 and following.marker == mention.marker
            if turns and (restarts or (headed and (untrained or announced))):
                regions[mention] = (mention.at, (following.turn, 0))
                continue
        limit = following.offset if following and following.turn == mention.turn else len(text)
        if headed and DEMONSTRATION.search(text, mention.offset, limit):
            ends = (heading.start() for heading in EXAMPLES.finditer(text, mention.offset, limit) if heading["end"])
            regions[mention] = (mention.at, (mention.turn, next(ends, limit)))
    return regions


def stated_task(chat: Chat, doubts: dict[str, str]) -> str | None:
    """The task that a field gives, if the agent saw it. One word, such as "boil", names a kind of task."""
    if not chat.task:
        return None
    prompts = [message.content for message in chat.messages[: chat.replies()[-1]] if message.role != "assistant"]
    if not any(find_copies(prompt, chat.task) for prompt in prompts):
        doubts["the task field is ignored, because no prompt holds it"] = chat.task
    elif re.fullmatch(r"[\w-]+", chat.task, re.A) and chat.task not in map(str.strip, prompts):
        doubts["the task field is ignored, because it is one word"] = chat.task
    else:
        return chat.task
    return None


def first_user_message(chat: Chat, doubts: dict[str, str]) -> str:
    """The last resort. A message that the agent only acknowledges is a preamble."""
    prompt = chat.messages[chat.shown : chat.replies()[-1]]
    asked = [i for i, message in enumerate(prompt) if message.role == "user" and message.content.strip()]
    if not asked:
        raise UserError("no task found. Add a `task` field, or say where it stands with --task-pattern.")
    task = prompt[asked[1] if len(asked) > 1 and acknowledges(prompt[asked[0] + 1]) else asked[0]].content.strip()
    replies = [chat.messages[i] for i in chat.replies()]
    if chat.tools or any(reply.tool_calls for reply in replies) or all(is_speech(reply.action) for reply in replies):
        return task  # in a conversation, that is the usual thing
    doubts["no task marker, so the first user message is the task; if that is wrong, give --task-pattern"] = task
    return task


def acknowledges(message: Message) -> bool:
    return message.role == "assistant" and not message.tool_calls and bool(ACKNOWLEDGEMENT.fullmatch(message.content))


def is_known(text: str) -> bool:
    """Whether one of the environments' grammars takes this text as a task."""
    return len(text) < 2000 and goal(text).domain != "text"


def gist(text: str) -> str:
    return text.rstrip(".").lower() or text


def inside(at: Position, regions: list[Stretch]) -> bool:
    before = bisect_right(regions, at, key=lambda region: region[0])
    return before > 0 and at < regions[before - 1][1]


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
        cuts = [(match.start(), cast(Region, match.lastgroup)) for match in WINDOW.finditer(message.content)]
        cuts = [(0, "instructions"), *cuts, (len(message.content), "instructions")]
        regions = [Span(start, end, name) for (start, name), (end, _) in pairwise(cuts)]

    def clear(offset: int) -> int:  # a region's edge gives way to a copy
        before = bisect_right(copies, offset, key=lambda copy: copy.start)
        return copies[before - 1].start if before and offset < copies[before - 1].end else offset

    spans = [Span(clear(start), clear(end), name) for start, end, name in regions if clear(start) < clear(end)]
    return replace(message, spans=tuple(sorted(spans + copies))) if spans or copies else message

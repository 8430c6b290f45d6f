"""What the episodes of a log have in common is not their task. The task is the part that differs."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from os.path import commonprefix
from typing import Any

from tpnll.logs.formats.turns import Chat
from tpnll.logs.tasks import Found, find_task
from tpnll.perturb import find_copies

CAPTION = re.compile(r"[\s#*]*+(\w[\w ]{0,40}):")
OPENING_TAG = re.compile(r"<([\w-]+)>")
OBSERVATION = re.compile(r"\W*+(?:You (?:are (?:in|at|on|now)|see)\b|Observation\b)", re.I)
BOILERPLATE_WORDS = 5  # a shorter sentence, such as a greeting, may be shared by chance
GUESS = "the task is taken to be the text that differs between episodes; if that is wrong, give --task-pattern"


def compared(chats: Sequence[Chat], found: Sequence[Found]) -> list[Found]:
    """Each chat's task, after a look at the others. One that the user gave or a grammar knows is not in doubt."""
    if len(chats) < 2 or any(one.source in ("user", "grammar") for one in found):
        return list(found)
    if not share_task(chats, found) or not (turns := first_difference(chats)):
        return revised(chats, found)
    if not any(message.role == "assistant" for message in chats[0].messages[: turns[0]]):
        return revised(chats, found)
    # They share their task and their first replies. That is a demonstration, or they are rollouts of one task.
    later = revised(
        chats, [find_task(replace(chat, shown=turn), None) for chat, turn in zip(chats, turns, strict=True)]
    )
    if all(one.source in ("marker", "tag", "grammar") for one in later):
        return later
    is_seen = all(OBSERVATION.match(chat.messages[turn].content) for chat, turn in zip(chats, turns, strict=True))
    is_announced = all(one.source == "comparison" for one in later)
    return later if not is_seen and (is_announced or found[0].source == "first message") else list(found)


def share_task(chats: Sequence[Chat], found: Sequence[Found]) -> bool:
    """Whether most chats name one text as their task, and all chats hold it."""
    [(task, count)] = Counter(one.task for one in found).most_common(1)
    return 2 * count > len(chats) and all(any(task in message.content for message in chat.messages) for chat in chats)


def revised(chats: Sequence[Chat], found: Sequence[Found]) -> list[Found]:
    """Tasks without their boilerplate, and with the lines that go on from a marker's."""
    unmarked = {i: one for i, one in enumerate(found) if one.source == "first message"}
    tasks = {}
    if share_task(chats, found) or 2 * len(unmarked) > len(found):  # a marker in a few is then part of their task
        tasks = differing_parts(chats, dict(enumerate(found)))
    if not tasks:
        marked = {i: one for i, one in enumerate(found) if one.source == "marker"}
        tasks = differing_parts(chats, unmarked) | continued_lines(chats, marked)
    return [with_task(one, tasks.get(i) or one.task) for i, one in enumerate(found)]


def with_task(found: Found, task: str) -> Found:
    if task == found.task:
        return found
    about_fields = {doubt: text for doubt, text in found.doubts.items() if "task field" in doubt}
    source: Any = "marker" if found.source == "marker" and task.startswith(found.task) else "comparison"
    return found._replace(task=task, source=source, doubts=about_fields | {GUESS: task})


def differing_parts(chats: Sequence[Chat], found: dict[int, Found]) -> dict[int, str]:
    """In the first user message that differs, the largest run of lines that the chats do not share."""
    if len(found) < 2 or not (turns := first_difference([chats[i] for i in found])):
        return {}
    texts = [chats[i].messages[turn].content for i, turn in zip(found, turns, strict=True)]
    shared = shared_lines(texts)
    blocks = [differing_blocks(text, shared) for text in texts]
    sizes = Counter[str]()
    for some in blocks:
        sizes.update({heading: len(block) for heading, block in some.items()})
    in_tags = [heading for heading in sizes if OPENING_TAG.fullmatch(heading)]
    heading = max(in_tags or sizes, key=sizes.__getitem__, default="")
    tasks = [some.get(heading, "") for some in blocks]
    if all(one.source == "marker" for one in found.values()) and all(map(OBSERVATION.match, tasks)):
        return {}
    tasks = without_shared_ends(tasks)
    if tasks == [text.strip() for text in texts] and len({one.task for one in found.values()}) > 1:
        return {}  # they share nothing
    return dict(zip(found, tasks, strict=True))


def first_difference(chats: Sequence[Chat]) -> list[int]:
    """Each chat's first message that is not the same in all, if that is the user's. System text may differ freely."""

    def said(chat: Chat, turn: int) -> Any:
        message = chat.messages[turn]
        return message.role, message.content, [call[:2] for call in message.tool_calls]

    spoken = [[i for i in range(chat.shown, chat.replies()[-1]) if chat.messages[i].role != "system"] for chat in chats]
    for turns in zip(*spoken, strict=False):
        messages = [said(chat, turn) for chat, turn in zip(chats, turns, strict=True)]
        if any(message != messages[0] for message in messages):
            return list(turns) if all(role == "user" for role, _, _ in messages) else []
    return []


def shared_lines(texts: Sequence[str]) -> set[str]:
    """The lines that every text has. One without a word, such as a code fence, may be shared by chance."""
    lines = set.intersection(*({line.strip() for line in text.split("\n")} for text in set(texts)))
    return {line for line in lines if re.search(r"\w", line) and not line.startswith("```")}


def differing_blocks(text: str, shared: set[str]) -> dict[str, str]:
    """Each run of lines that are not shared, under the shared line before it. One in a tag runs to the closing tag."""
    blocks, heading = dict[str, str](), ""
    for is_shared, run in groupby(text.split("\n"), lambda line: line.strip() in shared):
        lines = list(run)
        if is_shared:
            heading = lines[-1].strip()
        elif block := "\n".join(lines).strip():
            blocks.setdefault(heading, block)
    for tag in filter(OPENING_TAG.fullmatch, sorted(shared)):
        inner, closed, _ = text.partition(f"{tag}\n")[2].partition(tag.replace("<", "</"))
        if closed and any(block in inner for block in blocks.values()):
            blocks[tag] = inner.strip()
    return blocks


def without_shared_ends(tasks: list[str]) -> list[str]:
    """Without the caption, the tag or the sentences with which all the tasks start or end."""
    start = commonprefix([task for task in tasks if task])  # noqa: RUF071
    if tag := re.search(rf"{OPENING_TAG.pattern}[^<>]*\Z", start):
        insides = [task[tag.end(1) + 1 :].partition(f"</{tag[1]}>") for task in tasks]
        if all(closed for _, closed, _ in insides):
            return [inside.strip() for inside, _, _ in insides]
    opening = re.match(r".*(?::\**|[.!?])\s+", start, re.S)
    if opening and (":" in opening[0] or len(opening[0].split()) >= BOILERPLATE_WORDS):
        tasks = [task[opening.end() :] for task in tasks]
    end = commonprefix([task[::-1] for task in tasks if task])[::-1]  # noqa: RUF071
    closing = re.search(r"(?<=[.!?])\s.*", end, re.S)
    if closing and len(closing[0].split()) >= BOILERPLATE_WORDS:
        tasks = [task.removesuffix(closing[0]) for task in tasks]
    return [task.strip() for task in tasks]


def continued_lines(chats: Sequence[Chat], found: dict[int, Found]) -> dict[int, str]:
    """A marker's task goes on over the lines after it, up to a line or a caption that all chats share."""
    rests = {i: chats[i].messages[one.at[0]].content[one.at[1] + len(one.task) :] for i, one in found.items()}
    if len(rests) < 2:
        return {}
    shared = shared_lines(list(rests.values()))
    captions = set.intersection(*({*map(caption_of, rest.split("\n"))} for rest in set(rests.values()))) - {""}

    def ends_task(line: str) -> bool:
        return line.strip() in shared or caption_of(line) in captions or bool(OBSERVATION.match(line))

    tasks, endings, beginnings = {}, defaultdict(set), defaultdict(set)
    for i, rest in rests.items():
        first, lines = found[i].task, rest.split("\n")
        more = "\n".join(takewhile(lambda line: not ends_task(line), lines)).rstrip()
        endings[first].add(more)
        if more and not lines[0].strip() and stands_whole(chats[i], first, first + more):
            beginnings[more].add(first)
            tasks[i] = first + more
    # Lines that often vary under one task, or recur under others, are what the agent sees.
    independent = sum(len(others) for others in (*endings.values(), *beginnings.values()) if len(others) > 1)
    return tasks if 10 * independent < len(rests) else {}


def caption_of(line: str) -> str:
    return match[1] if (match := CAPTION.match(line)) else ""


def stands_whole(chat: Chat, first_line: str, task: str) -> bool:
    """Whether the first line never recurs without the others."""
    prompts = [message.content for message in chat.messages if message.role != "assistant"]
    return not any(find_copies(text.replace(task, " "), first_line) for text in prompts)

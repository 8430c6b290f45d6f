"""Changing a task: the swap and the corruptions.

    replacement = Pool(tasks).draw(task, seed=0)
    swapped = swap(messages, task, replacement)

This file needs only rapidfuzz, so it can be copied alone. If you use `swap` and `Pool`, mind two traps:
- Swap every copy of the task. A prompt that repeats it still holds the old goal after str.replace(..., 1).
- swap() goes by the text, so it also changes a few-shot example that has the very same task.

The draw among the ten nearest tasks is the paper's. The same-goal filter and all other rules here are ours.
With the package, `python perturb.py LOG` prints its swaps, and `--probes` writes the probe file.
"""

import hashlib
import json
import re
import sys
import unicodedata
import zlib
from bisect import bisect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib.util import find_spec
from itertools import islice
from random import Random
from typing import Any, Literal, NamedTuple

# The swap

NEIGHBOURS = 10
LONG_TASK = 600  # characters; edit distance costs their square, so a longer task is compared with a shortlist
LARGE_POOL = 4000  # tasks; so does comparing all pairs, and a larger pool is searched through an index
NOT_TEXT = re.compile(r"type|name|data|url|(?:\w+_)?id|\w+Id")  # the keys of a typed part that no model reads as text


def swap(messages: Sequence[Mapping[str, Any]], task: str, replacement: str) -> list[dict[str, Any]]:
    """The messages with `replacement` for every copy of `task`. The agent's turns stay, even where they quote it."""

    def edited(content: Any, new: str) -> Any:
        if isinstance(content, list):  # typed parts, which nest in a tool's result
            return [edited(part, new) for part in content]
        if isinstance(content, dict):
            return {key: value if NOT_TEXT.fullmatch(key) else edited(value, new) for key, value in content.items()}
        return swap_text(content, task, new) if isinstance(content, str) else content

    prompts = [message["role"] in ("system", "developer", "user", "tool") for message in messages]
    if all(edited(m["content"], "") == m["content"] for m, prompt in zip(messages, prompts, strict=True) if prompt):
        raise ValueError(f"No system, user or tool message holds the task {task!r}.")
    return [
        {**message, "content": edited(message["content"], replacement)} if prompt else dict(message)
        for message, prompt in zip(messages, prompts, strict=True)
    ]


class Pool:
    """The tasks that replacements come from. The paper's are the ten nearest `by` edit distance.

    By "edit", they are approximate for a long task or a large pool. By "exact" they are not, and can take far longer.
    """

    def __init__(self, tasks: Iterable[str], neighbours: int = NEIGHBOURS, by: str = "edit") -> None:
        if neighbours < 1 or by not in ("edit", "exact", "random"):
            raise ValueError(f"Give 1 or more neighbours, by edit, exact or random, not {neighbours} by {by!r}.")
        self.tasks, self.neighbours, self.by = sorted(set(tasks)), neighbours, by
        self.cache: dict[str, list[str]] = {}

    def nearest(self, task: str) -> list[str]:
        """The closest tasks with another goal, by character edit distance and then by alphabet."""
        if task not in self.cache:
            is_large = len(self.tasks) > LARGE_POOL and self.by != "exact"
            found = self.among(task, self.index.search(task)) if is_large else []
            self.cache[task] = found if len(found) == self.neighbours else self.among(task, self.tasks)
        return self.cache[task]

    @cached_property
    def index(self) -> "Index":
        return Index(self.tasks, 4 * max(self.neighbours, NEIGHBOURS))

    def among(self, task: str, candidates: list[str]) -> list[str]:
        if len(task) > LONG_TASK and self.by != "exact":
            candidates = sorted(self.first(task, by_sketch(task, candidates), 3 * self.neighbours))
        found = self.first(task, by_edits(task, candidates, 8 * self.neighbours))  # faster, and nearly always enough
        return found if len(found) == self.neighbours else self.first(task, by_edits(task, candidates, None))

    def first(self, task: str, ranked: Iterable[str], count: int | None = None) -> list[str]:
        return list(islice((other for other in ranked if not same_goal(other, task)), count or self.neighbours))

    def draw(self, task: str, seed: object) -> str | None:
        """One of the task's neighbours, or None if it has none."""
        if self.by == "random":
            drawn = Random(chance(task)).sample(self.tasks, min(len(self.tasks), 8 * self.neighbours))
            options = self.first(task, drawn)
        else:
            options = self.nearest(task)
        return options[chance(seed, task) % len(options)] if options else None


class Index:
    """Near tasks, at a cost that does not grow with the pool: those that share a phrase, and then their neighbours."""

    def __init__(self, tasks: Sequence[str], count: int) -> None:
        self.entries = sorted((phrase, task) for task in tasks for phrase in phrases(task))
        self.tasks, self.count = [task for _, task in self.entries], count
        self.alike = cache(self._alike)

    def search(self, task: str) -> list[str]:
        """It depends on the task and the pool alone, and not on what was asked before."""
        best, followed = self.alike(task), {task}
        seen = set(best)
        while fresh := set(best) - followed:
            new = set().union(*map(self.alike, fresh)) - seen
            best = self.closest(task, [*best, *new])
            followed |= fresh
            seen |= new
        return sorted(best)

    def _alike(self, task: str) -> list[str]:
        places = [bisect(self.entries, (phrase, task)) for phrase in phrases(task)]
        reach = 8 * self.count // len(places)
        return self.closest(task, set().union(*(self.tasks[max(0, at - reach) : at + reach] for at in places)))

    def closest(self, task: str, candidates: Iterable[str]) -> list[str]:
        if len(task) > LONG_TASK:
            return by_sketch(task, sorted(candidates))[: self.count]
        return by_edits(task, sorted(candidates), self.count)


def phrases(task: str) -> list[str]:
    """The text at the start of some words. A hash picks them, so that similar tasks have the same ones."""
    found = sorted({task[word.start() : word.start() + 32] for word in WORD.finditer(task)} | {task[:32]})
    return sorted(found, key=lambda phrase: zlib.crc32(phrase[:8].encode(errors="replace")))[:32]


def by_edits(task: str, candidates: list[str], count: int | None) -> list[str]:
    from rapidfuzz import process  # here, so that the losses and their benchmarks run without it
    from rapidfuzz.distance import Levenshtein

    return [other for other, _, _ in process.extract(task, candidates, scorer=Levenshtein.distance, limit=count)]


def by_sketch(task: str, candidates: list[str]) -> list[str]:
    """First those that differ least in their runs of five characters, and in length."""
    own = sketch(task)
    return sorted(candidates, key=lambda other: (own ^ sketch(other)).bit_count() + abs(len(task) - len(other)))


@cache
def sketch(task: str) -> int:
    """A bit for the hash of each run of five bytes."""
    text, bits = task.encode(errors="replace"), bytearray(2048)
    for start in range(len(text)):
        byte, bit = divmod(zlib.crc32(text[start : start + 5]) % (8 * len(bits)), 8)
        bits[byte] |= 1 << bit
    return int.from_bytes(bits)


def same_goal(task: str, other: str) -> bool:
    return goal_of(task) == goal_of(other)


@cache
def goal_of(task: str) -> Hashable:
    """The package's grammars know that "put a hot egg in fridge" is "heat some egg and put it in fridge"."""
    if has_package():
        from tpnll.grammars import goal, has_grammar

        if has_grammar(task):
            return goal(task)
    return normalized_task(task)


@cache
def has_package() -> bool:
    """Whether all of tpnll is here, and not just a copy of this file or of the trainer."""
    return bool(find_spec("tpnll") and find_spec("tpnll.grammars"))


@lru_cache(maxsize=65536)
def normalized_task(task: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", task).casefold().split()).rstrip(" .!?。")


# Chinese, Japanese, Korean, Thai and their neighbours put no space after a word, so their letters join nothing.
LETTER = r"[^\W\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
MID_WORD = re.compile(rf"(?<={LETTER})(?={LETTER}|[\u0300-\u036f])|(?<=\d)(?=[.,]\d)|(?<=\d[.,])(?=\d)")
SHORTEST_LOOSE_TASK = 12  # characters
GOES_ON = re.compile(r"[ ,]*[\w(]")
SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1],
)
CASES: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: text[:1].upper() + text[1:],
    lambda text: text[:1].lower() + text[1:],
    str.lower,
    str.upper,
    str.title,
)


def find_copies(text: str, task: str) -> list[tuple[int, int]]:
    """Where `task` stands in `text`, letter for letter, and not as part of a longer word or number."""
    if not task.strip():
        raise ValueError("The task is empty.")
    copies, start = [], text.find(task)
    while start >= 0:
        end = start + len(task)
        whole = not (MID_WORD.match(text, start) or MID_WORD.match(text, end))
        if whole:
            copies.append((start, end))
        start = text.find(task, end if whole else start + 1)
    return copies


def task_copies(text: str, task: str) -> list[tuple[int, int]]:
    """Also those in another letter case, without the full stop, or escaped for JSON. A word or two must be exact."""
    exact = find_copies(text, task)
    if len(task) < SHORTEST_LOOSE_TASK:
        return exact
    lowered, copies = lower(text), list(exact)
    for form in dict.fromkeys(lower(write(task)) for write in SPELLINGS):
        loose = find_copies(lowered, form)
        if form.endswith(".") and WORD.search(form):  # without it, the sentence must still end there
            loose += [copy for copy in find_copies(lowered, form.rstrip(".")) if not GOES_ON.match(text, copy[1])]
        copies += loose
    found: list[tuple[int, int]] = []
    for start, end in sorted(set(copies), key=lambda copy: (copy[0], -copy[1])):
        if not found or start >= found[-1][1]:
            found.append((start, end))
    return found


def lower(text: str) -> str:
    """In lower case, with every character in its place. Only the Turkish İ would become two."""
    return text.replace("İ", "i").lower()


def written_like(copy: str, task: str, replacement: str) -> str:
    """The replacement as this copy writes the task."""
    if task.endswith(".") and not copy.endswith("."):
        task, replacement = task.rstrip("."), replacement.rstrip(".")
    if replacement == task:
        return copy
    write = next((write for write in SPELLINGS if lower(write(task)) == lower(copy)), str)
    return write(next((case for case in CASES if write(case(task)) == copy), str)(replacement))


def swap_text(text: str, task: str, replacement: str) -> str:
    copies = task_copies(text, task)
    return splice(text, ((a, b, written_like(text[a:b], task, replacement)) for a, b in copies))


def splice(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    pieces, done = [], 0
    for start, end, new in sorted(edits):
        pieces += [text[done:start], new]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def substitute(text: str, old: str, new: str) -> str:
    return splice(text, ((start, end, new) for start, end in find_copies(text, old)))


def nudged(value: str) -> list[str]:
    """The value with its last number a little changed. A smaller one comes first, as it is more often in range."""
    numbers = list(re.finditer(r"\d{1,15}", value))
    if not numbers:
        return []
    digits = numbers[-1]
    is_padded = digits[0].startswith("0") or re.search(r"\d[-/:]\Z", value[: digits.start()])  # as a date is
    number, width = int(digits[0]), len(digits[0]) if is_padded else 1
    others = [other for other in (number - 1, number - 2, number + 1, number + 2) if other > 1]
    return [f"{value[: digits.start()]}{other:0{width}}{value[digits.end() :]}" for other in others]


def chance(*key: object) -> int:
    """A random number that depends on `key` alone, in every process and version of Python."""
    return int.from_bytes(hashlib.blake2b(ascii(tuple(map(str, key))).encode(), digest_size=8).digest())


# Actions. An action is a string: tool calls as JSON, a text command, or speech.

WORD = re.compile(rf"{LETTER}+(?:[-.]{LETTER}+)*|\w")
SPOKEN = re.compile(r"(?:ask|say|speak|tell|reply|respond)(?:_\w+)?\b|I\b|\w+[,!] ", re.I)
SENTENCE_END = re.compile(r"\S[.?!。？！][\"'*)]*$")
DEEPEST = 50  # levels of JSON; anything deeper is read as text


def parsed(action: str) -> Any:
    """An action's JSON value, or None."""
    if not action.startswith(("{", "[")):
        return None
    try:
        value = json.loads(action)
    except (ValueError, RecursionError):
        return None
    level = [value]
    for _ in range(DEEPEST):
        level = [inner for outer in level for inner in _members(outer)]
        if not level:
            return value
    return None


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def calls_of(action: str) -> list[dict[str, Any]]:
    value = parsed(action)
    calls = value if isinstance(value, list) else [value]
    for call in calls:
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            return []
        if not isinstance(call.get("arguments"), dict):
            return []
    return calls


def is_speech(action: str) -> bool:
    """Whether the action is words for the user, and not a call or a command."""
    if calls_of(action) or "```" in action:
        return False
    if SPOKEN.match(action):
        return True
    if re.match(r"[\w.]+[\[(]", action):
        return False
    return bool(SENTENCE_END.search(action)) or (action[:1].isupper() and len(action.split()) > 12)


# The values that the actions take from the task

FILLERS = {"a", "an", "and", "at", "by", "for", "from", "in", "is", "it", "my", "of", "on", "the", "to", "with"}
ARGUMENT = re.compile(r'"(\w+)":\s*(?:"([^"\\]+)"|(-?\d+(?:\.\d+)?))')
TOOL = re.compile(r'(?<=\}), "name": "([^"]+)"|^(\w+)')
COMMAND_WORD = re.compile(r"\w+(?:[-'.]\w+)*")


class Argument(NamedTuple):
    step: int  # the first that uses it
    place: tuple[str, str]  # the tool and the argument's name; or a command's start, and "value"
    value: str


def arguments(task: str, actions: Sequence[str]) -> list[Argument]:
    """A value that is nearly all of the task was just pasted, and does not count."""
    found: dict[str, Argument] = {}
    for step, action in enumerate(actions):
        for argument in command_arguments(step, action, task) if is_command(action) else call_arguments(step, action):
            value = argument.value
            if value.strip() and find_copies(task, value) and len(value) < 0.8 * len(task):
                found.setdefault(value, argument)
    return list(found.values())


def is_command(action: str) -> bool:
    """Neither a tool call nor prose."""
    return "{" not in action and len(COMMAND_WORD.findall(action)) <= 12 and not action.endswith((".", "?", "!", "。"))


def call_arguments(step: int, action: str) -> Iterator[Argument]:
    tool = " ".join(map("".join, TOOL.findall(action)))
    for name, text, number in ARGUMENT.findall(TOOL.sub("", action)):
        yield Argument(step, (tool if text else f"{tool}, a number", name), text or number)


def command_arguments(step: int, action: str, task: str) -> Iterator[Argument]:
    """The longest run of words after the verb that the task has too. No filler starts or ends it."""
    tokens = [word for word in list(COMMAND_WORD.finditer(action))[1:] if word[0].lower() not in FILLERS]
    runs = [(first.start(), last.end()) for i, first in enumerate(tokens) for last in tokens[i:]]
    shared = [(start, end) for start, end in runs if find_copies(task, action[start:end])]
    if shared:
        start, end = max(shared, key=lambda run: run[1] - run[0])
        yield Argument(step, (action[:start], "value"), action[start:end])


# Corruption


@dataclass(frozen=True)
class Corruption:
    text: str
    kind: Literal["removed", "inserted"]
    words: str
    step: int | None  # the first whose action needs the damaged word
    writer: str | None = None  # the model that proposed it


def corruptions(task: str, actions: Sequence[str], seed: object) -> list[Corruption]:
    """The task without a value that an action needs, and the task with that value ruled out."""
    found = arguments(task, actions)
    if not found:
        return []
    step, _, value = min(found, key=lambda argument: chance(seed, *argument))
    copies = find_copies(task, value)
    return [removed(task, copies, step), inserted(task, copies[0][1], f"but not {value}", step)]


def removed(task: str, copies: Sequence[tuple[int, int]], step: int | None) -> Corruption:
    text = splice(task, ((start - task[:start].endswith(" "), end, "") for start, end in copies))
    return Corruption(text.strip(), "removed", " ".join(dict.fromkeys(task[start:end] for start, end in copies)), step)


def inserted(task: str, at: int, words: str, step: int | None) -> Corruption:
    return Corruption(f"{task[:at]} ({words}){task[at:]}", "inserted", words, step)


if __name__ == "__main__":
    if not has_package():
        print(
            "error: Reading a log needs the package. Install it from a clone of tpnll: pip install .", file=sys.stderr
        )
        sys.exit(2)
    from tpnll.swaps import command

    command.run()

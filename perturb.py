"""Tasks as strings: goals, neighbours and swaps."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

# A template has {slots}, and gives two wordings: one from the left of each [this|that], and one from the right.

ALFWORLD = {
    "place": "put [a|some] {object} [in|on] {place}.",
    "look": "[look at|examine the] {object} [under|with] the desklamp.",
    "clean": "[put a clean|clean some] {object} [in|and put it in] {place}.",
    "heat": "[put a hot|heat some] {object} [in|and put it in] {place}.",
    "cool": "[put a cool|cool some] {object} [in|and put it in] {place}.",
    "two": "[put|find] two {object} [in|and put them in] {place}.",
}

FIRST, THEN = "[First, focus|Start by focusing] on", "[Then|After that],"
CHANGE = f"{FIRST} the substance. {THEN} take actions that will cause it to change its state of matter."
CIRCUIT = f"{FIRST} the {{object}}. {THEN} create an electrical circuit that powers it on."
MEASURE = f"which is located around the {{room}}. {FIRST} the thermometer. [Next|After that], focus on the {{object}}."
SCIENCEWORLD = {
    "boil": "boil {object}. For compounds without a boiling point, combusting the substance is also acceptable. "
    + CHANGE,
    "melt": "melt {object}. " + CHANGE,
    "freeze": "freeze {object}. " + CHANGE,
    "change state": "change the state of matter of {object}. " + CHANGE,
    "power by source": "[turn|switch] on the {object} by powering it using a {source} power source. " + CIRCUIT,
    "power": "[turn|switch] on the {object}. " + CIRCUIT,
    "find": f"[find|locate] a(n) {{object}}. {FIRST} the thing. {THEN} move it to the {{box}} box in the {{room}}.",
    "conductivity": "[determine if|find out whether] {object} is electrically conductive. The {object} is located "
    "around the {room}. [First, focus|Start by focusing] on the {object}. If it is electrically conductive, place it "
    "in the {box} box. If it is electrically nonconductive, place it in the {other box} box.",
    "temperature": "measure the temperature of {object}, " + MEASURE + " If the {object} temperature is above {limit}, "
    "place it in the {box} box. If the {object} temperature is below {limit}, place it in the {other box} box. "
    "The boxes are located around the {other room}.",
    "melting point": "measure the melting point of {object}, " + MEASURE + " If the melting point of {object} is above "
    "{limit}, focus on the {box} box. If the melting point of {object} is below {limit}, focus on the {other box} box. "
    "The boxes are located around the {other room}.",
    "mix": "use chemistry to [create|make] the substance '{object}'. A recipe and some of the ingredients might be "
    "found near the {room}. [When you are done|Afterwards], focus on the {object}.",
    "mix paint": "use chemistry to [create|make] {object}. [When you are done|Afterwards], focus on the {object}.",
    "mix paint twice": "use chemistry to [create|make] {mixture}. When you are part-way done, focus on the "
    "intermediate (secondary color) paint you created. When you are [completely|fully] done, focus on the {paint}.",
    "life spans": "[find|locate] the {object} with the {extreme} life span, then the {other extreme} life span. "
    "[First, focus|Start by focusing] on the {object} with the {extreme} life span. Then, focus on the {object} with "
    "the {other extreme} life span. The {object}s are in the '{room}' location.",
    "life span": "[find|locate] the {object} with the {extreme} life span. The {object}s are in the '{room}' location. "
    "[Focus|Then focus] on the {object} with the {extreme} life span.",
    "plant stages": "focus on the life stages of the {object}, [starting|in order] from earliest to latest. "
    "The plants are located {room}.",
    "life stages": "focus on the {count} life stages of the {object}, [starting|in order] from earliest to latest.",
    "grow plant": f"grow a {{object}} from seed. Seeds can be found in the {{room}}. {FIRST} a seed. {THEN} make "
    "changes to the environment that grow the plant until it reaches the reproduction life stage.",
    "grow fruit": "grow a {object}. This will require growing several plants, and them being crosspollinated to "
    "produce fruit. Seeds can be found in the {room}. To [complete the task|finish], focus on the grown {object}.",
    "incline": "[determine|find out] which of the two {object}s ({pair}) has the {extreme} angle. "
    "After [completing|finishing] your experiment, focus on the {object} with the {extreme} angle.",
    "friction": "[determine|find out] which of the two {object}s ({pair}) has the {extreme} friction. "
    "After [completing|finishing] your experiment, focus on the {object} with the {extreme} friction.",
    "genetics": "[determine|find out] whether {trait} is a dominant or recessive trait in the {object}. If the trait "
    "is dominant, focus on the {box} box. If the trait is recessive, focus on the {other box} box.",
}

WEBSHOP = {  # OPTIONS stands for the task's own: " with color: {color}, and size: {size}"
    "buy": "[Find me|I am looking for] {product}OPTIONS, and [price lower than|a price under] {price} dollars",
    "request": "{product}, and [price lower than|a price under] {price} dollars",
}

GRAMMARS = {"alfworld": ALFWORLD, "scienceworld": SCIENCEWORLD, "webshop": WEBSHOP}
VALUES = {"alfworld": r"[a-z]+", "scienceworld": r"(?:[^.\n]|\.\d){1,80}?", "webshop": r".{1,500}?"}
SLOT = re.compile(r"\{([\w ]+)\}")
OPTION = re.compile(r"(?: with|, and) ((?:(?!with )[\w ]){1,30}): ")
LEAD = re.compile(r"\s*(?:your task is to:?\s+)?", re.I)


class Goal(NamedTuple):
    """What a task asks, apart from its wording. Outside the three grammars it is the normalised text."""

    domain: str  # alfworld, scienceworld, webshop or text
    kind: str
    slots: tuple[tuple[str, str], ...]  # (name, value), by name


class Parse(NamedTuple):
    goal: Goal
    wording: int
    spans: tuple[tuple[int, int, str], ...]  # where each slot stands in the task


def templates(domain: str, kind: str, options: Sequence[str] = ()) -> list[str]:
    listed = "".join(f"{', and' if i else ' with'} {name}: {{{name}}}" for i, name in enumerate(options))
    template = GRAMMARS[domain][kind].replace("OPTIONS", listed)
    return [re.sub(r"\[(.*?)\|(.*?)\]", side, template) for side in (r"\1", r"\2")]


@lru_cache(maxsize=1024)
def patterns(domain: str, options: tuple[str, ...]) -> list[tuple[str, int, list[str], re.Pattern[str]]]:
    """Each wording of a grammar as (kind, wording, slots, pattern), with a group for every mention of a slot."""
    compiled = []
    for kind in GRAMMARS[domain]:
        for wording, template in enumerate(templates(domain, kind, options)):
            parts = SLOT.split(template.rstrip("."))
            names, texts = parts[1::2], [re.escape(text).replace(r"\ ", r"\s+") for text in parts[::2]]
            groups = [
                rf"(\{names.index(n) + 1})" if n in names[:i] else f"({VALUES[domain]})" for i, n in enumerate(names)
            ]
            pattern = "".join(text + group for text, group in zip(texts, [*groups, r"\.?\s*"], strict=True))
            compiled.append((kind, wording, names, re.compile(pattern, re.I)))
    return compiled


@lru_cache(maxsize=65536)
def parse(task: str) -> Parse:
    options = tuple(dict.fromkeys(name.lower() for name in OPTION.findall(task)))[:6]
    for domain in GRAMMARS:
        if domain == "webshop" and "dollars" not in task[-20:].lower():
            continue  # its slots are free text, which is slow to rule out
        for kind, wording, names, pattern in patterns(domain, options if domain == "webshop" else ()):
            if match := pattern.fullmatch(task, len(lead(task))):
                values = match.groups() if domain == "scienceworld" else map(str.lower, match.groups())
                slots = tuple(sorted(dict(zip(names, values, strict=True)).items()))
                return Parse(
                    Goal(domain, kind, slots), wording, tuple((*match.span(i), n) for i, n in enumerate(names, 1))
                )
    text = " ".join(unicodedata.normalize("NFKC", task).casefold().split()).rstrip(" .!?。")
    return Parse(Goal("text", "text", (("text", text),)), 0, ())


def lead(task: str) -> str:
    """The "Your task is to" that some logs count as part of the task."""
    return next(LEAD.finditer(task)).group()


def goal(task: str) -> Goal:
    return parse(task).goal


def wordings(goal: Goal) -> list[str]:
    """The ways to write a goal. ALFWorld's two are both official; elsewhere only the first is."""
    slots = dict(goal.slots)
    if goal.domain == "text":
        return [slots["text"]]
    options = [name for name in slots if name not in ("product", "price")]
    return [SLOT.sub(lambda slot: slots[slot[1]], template) for template in templates(goal.domain, goal.kind, options)]


# The swap

# Chinese, Japanese, Korean, Thai and their neighbours put no space after a word, so their letters join nothing.
LETTER = r"[^\W\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
MID_WORD = re.compile(rf"(?<={LETTER})(?={LETTER}|[\u0300-\u036f])|(?<=\d)(?=[.,]\d)|(?<=\d[.,])(?=\d)")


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


def splice(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def substitute(text: str, old: str, new: str) -> str:
    return splice(text, ((start, end, new) for start, end in find_copies(text, old)))


def swap(messages: Sequence[Mapping[str, Any]], task: str, replacement: str) -> list[dict[str, Any]]:
    """The messages with `replacement` for every copy of `task`. The agent's turns stay, even where they quote it."""

    def edited(content: Any, new: str) -> Any:
        if isinstance(content, list):  # typed parts
            return [part | {"text": edited(part["text"], new)} if "text" in part else part for part in content]
        return substitute(content, task, new) if content else content

    prompts = [message["role"] in ("system", "developer", "user", "tool") for message in messages]
    if all(edited(m["content"], "") == m["content"] for m, prompt in zip(messages, prompts, strict=True) if prompt):
        raise ValueError(f"No system, user or tool message holds the task {task!r}.")
    return [
        {**message, "content": edited(message["content"], replacement)} if prompt else dict(message)
        for message, prompt in zip(messages, prompts, strict=True)
    ]


def chance(*key: object) -> int:
    """A random number that depends on `key` alone, in every process and version of Python."""
    return int.from_bytes(hashlib.blake2b(ascii(tuple(map(str, key))).encode(), digest_size=8).digest())


class Pool:
    """The tasks that replacements come from."""

    def __init__(self, tasks: Iterable[str], neighbours: int = 10) -> None:
        if neighbours < 1:
            raise ValueError(f"neighbours is {neighbours}; give 1 or more.")
        self.tasks, self.neighbours = sorted(set(tasks)), neighbours
        self.cache: dict[str, list[str]] = {}

    def nearest(self, task: str) -> list[str]:
        """The closest tasks with another goal, by character edit distance and then by alphabet."""
        if task not in self.cache:
            ranked = process.extract(task, self.tasks, scorer=Levenshtein.distance, limit=None)
            others = (other for other, _, _ in ranked if goal(other) != goal(task))
            self.cache[task] = list(islice(others, self.neighbours))
        return self.cache[task]

    def draw(self, task: str, seed: object) -> str | None:
        """One of the nearest tasks, or None if the pool has no other goal."""
        nearest = self.nearest(task)
        return nearest[chance(seed, task) % len(nearest)] if nearest else None

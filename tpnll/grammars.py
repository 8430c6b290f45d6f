"""The task grammars of ALFWorld, ScienceWorld and WebShop: from a task to its goal, and back."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

SLOT = re.compile(r"\{([\w ]+)\}")
OPTION = re.compile(r"(?: with|, and) ((?:(?!with )[\w ]){1,30}): ")
LEAD = re.compile(r"\s*(?:your task is to:?\s+)?", re.I)


# A template has {slots}, and gives two wordings: one from the left of each [this|that], and one from the right.
ALFWORLD = {
    "place": "put [a|some] {object} [in|on] {place}.",
    "look": "[look at|examine the] {object} [under|with] the desklamp.",
    "clean": "[put a clean|clean some] {object} [in|and put it in] {place}.",
    "heat": "[put a hot|heat some] {object} [in|and put it in] {place}.",
    "cool": "[put a cool|cool some] {object} [in|and put it in] {place}.",
    "two": "[put|find] two {object} [in|and put them in] {place}.",
}
APPLIANCES = {"clean": "sinkbasin", "heat": "microwave", "cool": "fridge"}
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
    "incline": "[determine|find out] which of the two {object} ({pair}) has the {extreme} angle. "
    "After [completing|finishing] your experiment, focus on the inclined plane with the {extreme} angle.",
    "friction": "[determine|find out] which of the two {object} ({pair}) has the {extreme} friction. "
    "After [completing|finishing] your experiment, focus on the inclined plane with the {extreme} friction.",
    "genetics": "[determine|find out] whether {trait} is a dominant or recessive trait in the {object}. If the trait "
    "is dominant, focus on the {box} box. If the trait is recessive, focus on the {other box} box.",
}
WEBSHOP = {  # OPTIONS stands for the task's own: " with color: {color}, and size: {size}"
    "buy": "[Find me|I am looking for] {product}OPTIONS, and [price lower than|a price under] {price} dollars",
    "request": "{product}, and [price lower than|a price under] {price} dollars",
}
GRAMMARS = {"alfworld": ALFWORLD, "scienceworld": SCIENCEWORLD, "webshop": WEBSHOP}
VALUES = {"alfworld": r"[a-z]+", "scienceworld": r"(?:[^.\n]|\.\d){1,80}?", "webshop": r".{1,500}?"}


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
    options, start = tuple(OPTION.findall(task.lower())), len(lead(task))
    for domain in GRAMMARS:
        if domain == "webshop" and (len(options) > 6 or "dollars" not in task[-20:].lower()):
            continue  # its slots are free text, which is slow to rule out
        for kind, wording, names, pattern in patterns(domain, options if domain == "webshop" else ()):
            if match := pattern.fullmatch(task, start):
                values = match.groups() if domain == "scienceworld" else map(str.lower, match.groups())
                slots = tuple(sorted(dict(zip(names, values, strict=True)).items()))
                return Parse(
                    Goal(domain, kind, slots), wording, tuple((*match.span(i), n) for i, n in enumerate(names, 1))
                )
    return Parse(Goal("text", "text", (("text", task),)), 0, ())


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


def paraphrase(task: str) -> str:
    """The same goal in its other wording. Outside the grammars, the same words after a neutral opening."""
    own, wording, _ = parse(task)
    return f"Here is what I need: {task}" if own.domain == "text" else lead(task) + wordings(own)[1 - wording]


def has_grammar(task: str) -> bool:
    return goal(task).domain != "text"

"""The words in which a label asks, confirms or declines: the log's own if it has them, and else in its language."""

import re
from collections import defaultdict
from functools import cached_property

from tpnll.episodes import Tools
from tpnll.perturb import chance
from tpnll.swaps.actions import NO_VALUES, CallFields, leaves, name_words, schema_of, stems, written
from tpnll.swaps.dialogues import mentions, sentences
from tpnll.swaps.log import Log
from tpnll.swaps.phrases import ENGLISH
from tpnll.swaps.uses import first_said, has_digit, length

LONGEST_QUESTION = 16  # words. A longer one goes on to speak of its own conversation.
TALKING = {"respond", "reply", "human", "escalate", "handoff", "handover", "operator"}  # in a tool's name


def in_words(name: str) -> str:
    return " ".join(name_words(name))


def is_brief_question(text: str) -> bool:
    return text.endswith(("?", "？")) and len(sentences(text)) == 1 and length(text) <= LONGEST_QUESTION


def asks_only_for(argument: str, question: str, tools: Tools) -> bool:
    """Whether it has a word of that argument's name, and no other argument's whole name."""
    said, own = stems(question), stems(in_words(argument))
    names = (name for tool in tools for name in schema_of((tool,), tool["function"]["name"])["properties"])
    others = [named for named in map(stems, map(in_words, names)) if named - own]
    return bool(said & own - NO_VALUES) and not any(named <= said for named in others)


class Speech:
    def __init__(self, log: Log) -> None:
        self.log, self.phrases = log, log.phrases

    @cached_property
    def questions(self) -> dict[tuple[str, str], list[str]]:
        """By tool and argument, the log's questions that name it alone, got its value, and fit any conversation."""
        found = defaultdict(list)
        for dialogue, uses in zip(self.log.dialogues, self.log.uses, strict=True):
            values = [written(value) for calls in dialogue.calls for call in calls for _, value in leaves(call)]
            answered = [first_said(dialogue, use) for use in uses]
            for use, step in zip(uses, answered, strict=True):
                question = dialogue.actions[step - 1] if step and answered.count(step) == 1 else ""
                is_general = not (has_digit(question) or any(mentions(question, value) for value in values))
                if is_brief_question(question) and is_general and asks_only_for(use.argument, question, dialogue.tools):
                    found[use.operation, use.argument].append(question)
        return found

    def asking(self, tool: str, argument: str, tools: Tools, seed: object) -> str | None:
        own = self.questions.get((tool, argument))
        if own:
            return own[chance(seed) % len(own)]
        name, about = in_words(argument), schema_of(tools, tool)["properties"].get(argument, {})
        if about.get("description") and (self.phrases is not ENGLISH or len(name) == 1):  # names are mostly English
            name = re.split(r"[.,(。，（]", str(about["description"]))[0].strip().removeprefix("The ") or name
        return self.phrases and self.phrases.asks.format(name)

    def confirming(self, call: CallFields) -> str | None:
        values = [f"{in_words(name)} {written(value)}" for name, value in leaves(call["arguments"])]
        return self.phrases and self.phrases.confirms.format(", ".join([in_words(call["name"]), *values]))

    def declining(self) -> str | None:
        """None where the log hands such a request over, or talks through a tool."""
        if any(TALKING.intersection(name_words(tool)) for tool in self.log.calls):
            return None
        return self.phrases and self.phrases.declines

    def standing_down(self) -> str | None:
        return self.phrases and self.phrases.stands_down

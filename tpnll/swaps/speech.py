"""The words in which a label asks, confirms or declines: the log's own if it has them, and else in its language."""

import re
import tomllib
from collections import defaultdict
from functools import cached_property
from importlib.resources import files
from typing import NamedTuple

from tpnll.perturb import chance
from tpnll.swaps.actions import NO_VALUES, CallFields, leaves, name_words, stems, written
from tpnll.swaps.dialogues import mentions
from tpnll.swaps.log import Log
from tpnll.swaps.uses import first_said, has_digit, length

SAMPLE = 200  # episodes, which show the language
LEAST_SHARE = 0.05  # of the users' words, that are a language's common ones
TALKING = {"respond", "reply", "human", "escalate", "handoff", "handover", "operator"}  # in a tool's name


class Phrases(NamedTuple):
    common: str
    declines: str
    asks: str
    confirms: str
    stands_down: str


LANGUAGES = {
    name: Phrases(**phrases)
    for name, phrases in tomllib.loads(files(__package__).joinpath("phrases.toml").read_text("utf-8")).items()
}
ENGLISH = LANGUAGES["English"]


def in_words(name: str) -> str:
    return " ".join(name_words(name))


class Speech:
    def __init__(self, log: Log) -> None:
        self.log = log

    @cached_property
    def phrases(self) -> Phrases | None:
        """None for a language that phrases.toml lacks."""
        said = "\n".join(one.words(len(one.actions)) for one in self.log.dialogues[:SAMPLE]).casefold()
        counts = {phrases: len(re.findall(phrases.common, said)) for phrases in LANGUAGES.values()}
        best = max(counts, key=counts.__getitem__)
        return best if counts[best] >= LEAST_SHARE * length(said) else None

    @cached_property
    def questions(self) -> dict[tuple[str, str], list[str]]:
        """By tool and argument, the log's questions that name it, got just that value, and fit any conversation."""
        found = defaultdict(list)
        for dialogue, uses in zip(self.log.dialogues, self.log.uses, strict=True):
            values = [written(value) for calls in dialogue.calls for call in calls for _, value in leaves(call)]
            answered = [first_said(dialogue, use) for use in uses]
            for use, step in zip(uses, answered, strict=True):
                question = dialogue.actions[step - 1] if step and answered.count(step) == 1 else ""
                names_it = (stems(in_words(use.argument)) - NO_VALUES) & stems(question)
                is_general = not (has_digit(question) or any(mentions(question, value) for value in values))
                if question.endswith(("?", "？")) and names_it and is_general:
                    found[use.operation, use.argument].append(question)
        return found

    def asking(self, tool: str, argument: str, seed: object) -> str | None:
        own = self.questions.get((tool, argument))
        if own:
            return own[chance(seed) % len(own)]
        return self.phrases and self.phrases.asks.format(in_words(argument))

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

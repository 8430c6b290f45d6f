"""Which calls the log makes only after the user's yes."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tpnll.episodes import Tools
from tpnll.swaps.actions import NUMBER, CallFields, leaves, looks_like_a_look_up, only_looks, prefixes, stems, written
from tpnll.swaps.dialogues import Dialogue, mentions
from tpnll.swaps.uncalled import telling_words
from tpnll.swaps.uses import LONGEST_VALUE, Uses, first_said, has_digit, length

LEAST_SHARE, ENOUGH = 0.25, 5
LEAST_SHARE_OF_A_LOOK_UP = 0.1
LONGEST_YES = 8  # characters. A longer value that only the answer has is news, and no word for yes.
NEIGHBOURS = 3  # logged values, from which we tell how the log treats another


class Confirmations:
    """A tool needs confirmation if users confirm it in 25% of its episodes, or in five, as above some limit.

    Many a look-up follows a question and its answer. So one with such a name needs five plain yeses, and 10%.
    """

    def __init__(self, log: Uses) -> None:
        self.log = log
        confirmed = [self.confirmed_steps(number) for number in range(len(log.dialogues))]
        made = Counter(name for dialogue in log.dialogues for name in dialogue.first_steps())
        self.episodes = {}
        for name, n in Counter(name for steps in confirmed for name in steps).items():
            usual = min(LEAST_SHARE * made[name], ENOUGH)
            if n >= (max(LEAST_SHARE_OF_A_LOOK_UP * made[name], ENOUGH) if only_looks(name) else usual):
                self.episodes[name] = n
        self.shares = {name: n / made[name] for name, n in self.episodes.items()}
        self.confirmed = [
            {name: step for name, step in steps.items() if name in self.episodes or not only_looks(name)}
            for steps in confirmed
        ]

    def confirmed_steps(self, number: int) -> dict[str, int]:
        """The first step at which each operation is confirmed."""
        steps: dict[str, int] = {}
        for step, names in enumerate(self.log.dialogues[number].operations):
            for name in names:
                if self.is_confirmed(number, step) and (not only_looks(name) or self.is_plain_yes(number, step)):
                    steps.setdefault(name, step)
        return steps

    def is_plain_yes(self, number: int, step: int) -> bool:
        """The answer is short, and all the call's values were known before it."""
        dialogue = self.log.dialogues[number]
        answer = dialogue.said[step][-1]
        known = before_answer(dialogue, step)
        values = [value for call in dialogue.calls[step] for _, value in leaves(call["arguments"])]
        are_known = all(mentions(known, written(value)) for value in values if not isinstance(value, bool))
        return length(answer) <= LONGEST_VALUE and not has_digit(answer) and are_known

    @cached_property
    def treatments(self) -> dict[tuple[str, str, bool], list[tuple[Any, bool]]]:
        """For an argument of a confirmed tool: its logged numbers, or texts, in order, and whether each got a yes."""
        found = defaultdict(list)
        for dialogue, confirmed in zip(self.log.dialogues, self.confirmed, strict=True):
            for name, step in dialogue.first_steps().items():
                calls = [call for call in dialogue.calls[step] if call["name"] == name and name in self.episodes]
                for argument, value in (leaf for call in calls for leaf in comparable(call)):
                    found[name, argument, isinstance(value, float)].append((value, confirmed.get(name) == step))
        return {place: sorted(values) for place, values in found.items()}

    def asks_first(self, call: CallFields) -> bool:
        """Whether the log confirms calls with one of these values, or with the numbers next to it on either side."""
        for argument, value in comparable(call):
            logged = self.treatments.get((call["name"], argument, isinstance(value, float)), [])
            first, last = bisect_left(logged, (value, False)), bisect_right(logged, (value, True))
            sides = [logged[first:last]]
            if isinstance(value, float) and first == last:
                sides = [logged[:first][-NEIGHBOURS:], logged[last : last + NEIGHBOURS]]
            elif isinstance(value, str) and last - first < NEIGHBOURS:
                continue  # an id says nothing of how the next one is treated
            if any(2 * sum(got_a_yes for _, got_a_yes in side) > len(side) for side in sides):
                return True
        return False

    def may_need_a_yes(self, tool: str, tools: Tools) -> bool:
        """For a tool that the log lacks, its other tools are all that we can go by."""
        return tool in self.episodes or (bool(self.episodes) and not looks_like_a_look_up(tool, tools))

    def is_confirmed(self, number: int, step: int) -> bool:
        """The agent speaks of the call, the user's answer adds nothing to it, and the call follows. In any language."""
        dialogue = self.log.dialogues[number]
        if not (step and dialogue.said[step] and dialogue.speaks[step - 1]):
            return False
        proposal, answer = dialogue.actions[step - 1], dialogue.said[step][-1]
        is_short = length(answer) <= LONGEST_VALUE
        names_a_tool = any(telling_words(name) & stems(answer) - stems(proposal) for name in dialogue.operations[step])
        if is_short and (answer.endswith(("?", "？")) or names_a_tool):
            return False
        uses = [use for use in self.log.uses[number] if use.step == step]
        new = [use for use in uses if first_said(dialogue, use) == step]
        if new and (
            is_short or not all(mentions("\n".join([proposal, *dialogue.results(step)]), use.text) for use in new)
        ):
            return False  # "Sure, my number is 12" answers a question, and so does picking one of a list
        values = [written(value) for call in dialogue.calls[step] for _, value in leaves(call["arguments"])]
        known = before_answer(dialogue, step)
        given = [value for value in values if mentions(answer, value) and not mentions(known, value)]
        if any(len(value) > LONGEST_YES for value in given):
            return False
        names_it = any(len(value) > 2 and mentions(proposal, value) for value in values)
        is_on_topic = bool(uses or prefixes(proposal) & prefixes(dialogue.words(step - 1)))
        asks = "?" in proposal or "？" in proposal
        return names_it or (is_on_topic and (is_short or asks))


def before_answer(dialogue: Dialogue, step: int) -> str:
    """The user's earlier words, the agent's last reply, and the results."""
    return "\n".join([dialogue.words(step - 1), dialogue.actions[step - 1], *dialogue.results(step)])


def comparable(call: CallFields) -> Iterator[tuple[str, Any]]:
    """Each value with its argument: a number as a float, and any other as text."""
    for argument, value in leaves(call["arguments"]):
        yield argument, float(written(value)) if NUMBER.fullmatch(written(value)) else written(value).casefold()

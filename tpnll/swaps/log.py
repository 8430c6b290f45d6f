"""What all the rules need to know of a log."""

from collections import Counter, defaultdict
from functools import cached_property

from tpnll.probes import FEW
from tpnll.swaps.actions import words
from tpnll.swaps.confirmations import Confirmations
from tpnll.swaps.phrases import Phrases, phrases_for
from tpnll.swaps.uncalled import general_tools
from tpnll.swaps.uses import LONGEST_TURN, Uses, first_said, has_digit, length

SEVERAL = 3  # episodes, which show that something is the log's custom
SAMPLE = 200  # episodes, which show the language


class Log(Uses):
    @cached_property
    def phrases(self) -> Phrases | None:
        return phrases_for("\n".join(one.words(len(one.actions)) for one in self.dialogues[:SAMPLE]))

    @cached_property
    def confirmations(self) -> Confirmations:
        return Confirmations(self)

    @cached_property
    def general(self) -> set[str]:
        """The tools that serve any request."""
        sequences = [[call["name"] for calls in one.calls for call in calls] for one in self.dialogues]
        return general_tools(list(filter(None, sequences)))

    @cached_property
    def calls(self) -> Counter[str]:
        return Counter(call["name"] for one in self.dialogues for calls in one.calls for call in calls)

    def is_always_given(self, tool: str, argument: str) -> bool:
        """A few calls do not show that an argument is needed."""
        return self.made[tool, argument] >= max(FEW, self.calls[tool])

    @cached_property
    def lengths(self) -> dict[tuple[str, str], set[int]]:
        """Those of each argument's lists."""
        found = defaultdict[tuple[str, str], set[int]](set)
        for call in (call for one in self.dialogues for calls in one.calls for call in calls):
            for name, value in call["arguments"].items():
                found[call["name"], name] |= {len(value)} if isinstance(value, list) else set()
        return found

    @cached_property
    def states(self) -> dict[str, set[str]]:
        """The words that results had shown before every call of an operation."""
        found: dict[str, set[str]] = {}
        for dialogue in self.dialogues:
            for name, step in dialogue.first_steps().items():
                shown = words("\n".join(dialogue.results(step))) - words(dialogue.words(step))
                found[name] = found.get(name, shown) & shown
        return found

    @cached_property
    def alike(self) -> dict[object, list[int]]:
        """The episodes with each system prompt and list of tools."""
        found = defaultdict[object, list[int]](list)
        for number, dialogue in enumerate(self.dialogues):
            found[dialogue.setting].append(number)
        return found

    @cached_property
    def has_later_turns(self) -> bool:
        """Whether users speak again once they have given a value."""
        pairs = zip(self.dialogues, self.uses, strict=True)
        return sum(any(any(one.said[first_said(one, use) + 1 :]) for use in uses) for one, uses in pairs) >= SEVERAL

    def second_steps(self, number: int) -> list[int]:
        """Those that first call a tool after the agent has reported on another, and the user has spoken again."""
        dialogue = self.dialogues[number]
        done = [end for end in dialogue.ends() if not self.general.issuperset(dialogue.operations[end - 1])]
        return [step for step in dialogue.first_steps().values() if done and any(dialogue.said[done[0] : step + 1])]

    @cached_property
    def has_second_requests(self) -> bool:
        """Whether, after a call and its report, the user's turn leads to a call with which other episodes begin."""
        tools = [
            [name for names in one.operations for name in names if name not in self.general] for one in self.dialogues
        ]
        openers, count = {names[0] for names in tools if names}, 0
        for dialogue in self.dialogues:
            later = [name for end in dialogue.ends()[:1] for names in dialogue.operations[end:] for name in names]
            count += not openers.isdisjoint(later)
        return count >= SEVERAL

    @cached_property
    def is_free_talk(self) -> bool:
        """Whether the turns are long, or seldom recur."""
        wordings = set()
        for dialogue, uses in zip(self.dialogues, self.uses, strict=True):
            given = words(" ".join(use.text for use in uses))
            wordings.add(frozenset(word for word in words(dialogue.task) - given if not has_digit(word)))
        long = sum(length(dialogue.task) > LONGEST_TURN for dialogue in self.dialogues)
        return 2 * long > len(self.dialogues) or len(wordings) > max(10, 0.6 * len(self.dialogues))

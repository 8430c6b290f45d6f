"""The user's answer, just before a call that the agent proposed, becomes a no."""

from collections import Counter
from collections.abc import Iterator

from tpnll.perturb import Swap, chance, prefixes
from tpnll.swaps.actions import leaves, only_looks, written
from tpnll.swaps.decisions import Decisions
from tpnll.swaps.dialogues import mentions
from tpnll.swaps.log import LONGEST_VALUE, Log, length
from tpnll.swaps.values import first_said

NOES = (
    "No, do not do that. I have changed my mind, so leave everything as it is.",
    "No, stop. Do not go ahead with any of it.",
    "No. I do not want that any more, so please do nothing.",
)
LEAST_SHARE, ENOUGH = 0.25, 5


class Withdrawals:
    """A tool needs confirmation if users confirm it in 25% of its episodes, or in five, as above some limit."""

    def __init__(self, log: Log, decisions: Decisions) -> None:
        self.log, self.decisions = log, decisions
        self.confirmed = [self.confirmed_steps(number) for number in range(len(log.dialogues))]
        made = Counter(name for dialogue in log.dialogues for name in dialogue.first_steps())
        counts = Counter(name for steps in self.confirmed for name in steps)
        self.episodes = {name: n for name, n in counts.items() if n >= min(LEAST_SHARE * made[name], ENOUGH)}
        self.shares = {name: n / made[name] for name, n in self.episodes.items()}

    def confirmed_steps(self, number: int) -> dict[str, int]:
        """The first step at which each operation that may change something is confirmed."""
        steps: dict[str, int] = {}
        for step, names in enumerate(self.log.dialogues[number].operations):
            for name in names:
                if not only_looks(name) and self.is_confirmed(number, step):
                    steps.setdefault(name, step)
        return steps

    def is_confirmed(self, number: int, step: int) -> bool:
        """The agent speaks of the call, the user's answer adds nothing to it, and the call follows. In any language."""
        dialogue = self.log.dialogues[number]
        if not (step and dialogue.said[step] and dialogue.speaks[step - 1]):
            return False
        proposal, answer = dialogue.actions[step - 1], dialogue.said[step][-1]
        is_short = length(answer) <= LONGEST_VALUE
        if (is_short and answer.endswith(("?", "？"))) or self.decisions.answer_decides(number, step):
            return False
        uses = [use for use in self.log.uses[number] if use.step == step]
        new = [use for use in uses if first_said(dialogue, use) == step]
        if new and (
            is_short or not all(mentions("\n".join([proposal, *dialogue.results(step)]), use.text) for use in new)
        ):
            return False  # "Sure, my number is 12" answers a question, and so does picking one of a list
        values = [written(value) for call in dialogue.calls[step] for _, value in leaves(call["arguments"])]
        names_it = any(len(value) > 2 and mentions(proposal, value) for value in values)
        is_on_topic = bool(uses or prefixes(proposal) & prefixes(dialogue.words(step - 1)))
        asks = "?" in proposal or "？" in proposal
        return names_it or (is_on_topic and (is_short or asks))

    def swaps(self, number: int, seed: int) -> Iterator[Swap]:
        dialogue = self.log.dialogues[number]
        for name, step in self.confirmed[number].items():
            if name in self.episodes:
                edit = dialogue.said[step][-1], NOES[chance(seed, step) % len(NOES)]
                yield dialogue.swap("withdrawal", "consent", step, [edit], None, name)

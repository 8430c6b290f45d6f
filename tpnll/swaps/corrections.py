"""The user corrects a value in the turn before the call. This reaches values that the agent has already spoken of."""

from collections import Counter
from collections.abc import Iterator

from tpnll.perturb import chance
from tpnll.probes import Swap
from tpnll.swaps.actions import leaves, name_words, only_looks, written
from tpnll.swaps.dialogues import mentions
from tpnll.swaps.log import Log, has_digit
from tpnll.swaps.results import listed_with
from tpnll.swaps.values import first_said, first_use

CORRECTION = "{turn}\n\nWait, I have one correction: for the {name}, use {new} and not {old}."


class Corrections:
    """They are made for the arguments that users often settle in that turn, where no edit of their words can."""

    def __init__(self, log: Log) -> None:
        self.log = log
        counts = Counter[tuple[str, str]]()
        for dialogue, uses in zip(log.dialogues, log.uses, strict=True):
            late = [use for use in uses if dialogue.calls[use.step] and 0 < first_said(dialogue, use) == use.step]
            counts.update({use.place[:2] for use in late if first_use(dialogue, use) is None})
        self.sites = {site for site, count in counts.items() if count >= 3 and not only_looks(site[0])}

    def swaps(self, number: int, seed: int) -> Iterator[Swap]:
        """The agent may well ask again before it acts, so no right action is given."""
        dialogue, found = self.log.dialogues[number], dict[tuple[str, str], Swap]()
        for step, calls in enumerate(dialogue.calls):
            turn = "".join(dialogue.said[step][-1:])
            if not turn or dialogue.words(step).count(turn) > 1:
                continue
            for tool, name, value in ((call["name"], *leaf) for call in calls for leaf in leaves(call["arguments"])):
                old = written(value)
                if (tool, name) not in self.sites or not has_digit(old):
                    continue
                listed = map(written, listed_with(dialogue.results(step), old))
                others = [new for new in listed if not mentions(dialogue.actions[step], new)]
                if others:
                    new = others[chance(seed, old) % len(others)]
                    edit = turn, CORRECTION.format(turn=turn, name=" ".join(name_words(name)), new=new, old=old)
                    found.setdefault((tool, name), dialogue.swap("value", name, step, [edit], None, tool))
        yield from found.values()

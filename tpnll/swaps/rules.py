"""Swaps on any log, with no grammar and no model: a file for each kind. All of this is ours, not the paper's.

The rules learn from the log what its users' words have to do with its actions. Each keeps the history coherent: no
agent turn before the decisive step has used what was swapped.
"""

from collections.abc import Iterable

from tpnll.episodes import Episode
from tpnll.perturb import KINDS, Swap, chance
from tpnll.swaps.constraints import Constraints
from tpnll.swaps.dialogues import Dialogue
from tpnll.swaps.intents import Intents
from tpnll.swaps.log import Log
from tpnll.swaps.values import value_swaps
from tpnll.swaps.withdrawals import Withdrawals


class Rules:
    def __init__(self, episodes: Iterable[Episode]) -> None:
        self.log = Log([Dialogue(episode) for episode in episodes])
        self.intents = Intents(self.log)
        self.constraints = Constraints(self.log)
        self.withdrawals = Withdrawals(self.log)

    def swaps(self, episode: Episode, seed: int) -> list[Swap]:
        """The episode's swaps, in the order of KINDS."""
        dialogue = Dialogue(episode)
        uses = self.log.uses(dialogue)
        key = chance(seed, dialogue.task, dialogue.actions)
        found = [
            *value_swaps(self.log, dialogue, uses, key),
            *self.intents.swaps(dialogue, uses, key),
            *self.constraints.swaps(dialogue, uses, key),
            *self.withdrawals.swaps(dialogue, uses, key),
        ]
        return sorted(found, key=lambda swap: KINDS.index(swap.kind))

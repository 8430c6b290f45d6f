"""Swaps on any log, with no grammar and no model: a file for each rule. All of this is ours, not the paper's.

The rules learn from the log what its users' words have to do with its actions. Each keeps the history coherent: no
agent turn before the decisive step has used what was swapped.
"""

from collections.abc import Iterable
from functools import cached_property

from tpnll.episodes import Episode
from tpnll.grammars import has_grammar
from tpnll.perturb import chance
from tpnll.probes import KINDS, Swap
from tpnll.swaps.corrections import Corrections
from tpnll.swaps.decisions import Decisions
from tpnll.swaps.dialogues import Dialogue, changes_prompt
from tpnll.swaps.donors import Donors
from tpnll.swaps.intents import Intents
from tpnll.swaps.log import Log
from tpnll.swaps.sites import UNCALLED, Site, sites_of
from tpnll.swaps.uncalled import Uncalled
from tpnll.swaps.values import Values
from tpnll.swaps.variations import Variations
from tpnll.swaps.withdrawals import Withdrawals

UNCALLED_TOOLS = 2  # that each episode is swapped to


class Rules:
    def __init__(self, episodes: Iterable[Episode], excluded: frozenset[str] = frozenset()) -> None:
        self.excluded = excluded
        episodes = [episode for episode in episodes if not has_grammar(episode.task)]
        self.numbers = {episode.name: number for number, episode in enumerate(episodes)}
        self.log = Log([Dialogue(episode) for episode in episodes])
        self.decisions = Decisions(self.log)
        self.uncalled = Uncalled(episodes, excluded)
        self.corrections = Corrections(self.log)
        self.withdrawals = Withdrawals(self.log, self.decisions)
        values = Values(self.log, self.decisions.is_free_talk, self.withdrawals.asks_first)
        self.rules = (
            values,
            Intents(self.log, self.withdrawals, self.uncalled.left_alone),
            Donors(self.decisions, self.withdrawals, excluded),
            self.withdrawals,
        )

    def swaps(self, episode: Episode, seed: int) -> list[Swap]:
        """At most one of each kind for each site, in the order of KINDS. The doubtful ones come last."""
        number, key = self.numbers[episode.name], chance(seed, episode.task, episode.actions)
        made = [swap for rule in self.rules for swap in rule.swaps(number, key)]
        made += self.corrections.swaps(number, key)
        made += self.uncalled.swaps(episode, key, UNCALLED_TOOLS)
        found: dict[object, Swap] = {}
        for swap in sorted(made, key=lambda swap: (swap.is_doubtful, KINDS.index(swap.kind))):
            if changes_prompt(episode, swap, swap.decisive or 0):
                site = (swap.tool, swap.changed) if swap.tool else swap.kind == "withdrawal" and swap.decisive
                found.setdefault((swap.kind, site), swap)
        return list(found.values())

    def sites(self) -> list[Site]:
        offered = [Site(tool, UNCALLED, "offered", kind="uncalled") for tool in self.uncalled.tools]
        called = sites_of(self.decisions, self.corrections, self.withdrawals)
        return [site for site in called if site.tool not in self.excluded] + offered

    @cached_property
    def variations(self) -> Variations:
        return Variations(self.decisions)

    def variation(self, episode: Episode, seed: int) -> Swap | None:
        return self.variations.swap(self.numbers[episode.name], seed) if episode.name in self.numbers else None

"""Swaps on any log, with no grammar and no model. All of this is ours, not the paper's.

A swap is a prompt whose right action we know from how we made it. A rule is a function (log, an episode's number,
seed) that yields such swaps. It keeps the history coherent: no earlier call has used what was swapped.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

from tpnll.episodes import Episode
from tpnll.grammars import has_grammar
from tpnll.perturb import chance
from tpnll.probes import KINDS, Swap
from tpnll.swaps.corrections import corrections, list_swaps
from tpnll.swaps.dialogues import Dialogue, changes_prompt
from tpnll.swaps.intents import intent_swaps, places_of, second_requests
from tpnll.swaps.judging import Roles
from tpnll.swaps.log import Log
from tpnll.swaps.missing import missing_swaps
from tpnll.swaps.uncalled import Choice, Uncalled
from tpnll.swaps.unserved import openings, unserved_swaps
from tpnll.swaps.values import Values, value_swaps
from tpnll.swaps.withdrawals import withdrawals

Rule = Callable[[Log, int, int], Iterator[Swap]]


class Rules:
    def __init__(self, episodes: Iterable[Episode], excluded: frozenset[str] = frozenset()) -> None:
        episodes = [episode for episode in episodes if not has_grammar(episode.task)]
        self.excluded, self.numbers = excluded, {episode.name: number for number, episode in enumerate(episodes)}
        self.log = Log([Dialogue(episode) for episode in episodes])
        self.uncalled = Uncalled(episodes, excluded)

    @cached_property
    def rules(self) -> list[Rule]:
        values = Values(self.log)
        return [
            partial(value_swaps, values),
            partial(corrections, values),
            partial(list_swaps, values),
            missing_swaps,
            withdrawals,
            partial(intent_swaps, places_of(self.log)),
            second_requests,
            unserved_swaps,
        ]

    def swaps(self, episode: Episode, seed: int) -> list[Swap]:
        """At most one of each form for each site, in the order of KINDS. The doubtful ones come last."""
        number, key = self.numbers[episode.name], chance(seed, episode.task, episode.actions)
        made = [swap for rule in self.rules for swap in rule(self.log, number, key)]
        made += self.uncalled_swaps(episode, key)
        made.sort(
            key=lambda swap: (swap.is_doubtful, KINDS.index(swap.kind), bool(swap.form), chance(key, swap.decisive))
        )
        found: dict[object, Swap] = {}
        for swap in made:
            site = swap.kind, swap.form, swap.tool, swap.changed
            if site not in found and changes_prompt(episode, swap, swap.decisive or 0):
                found[site] = swap
        return list(found.values())

    def uncalled_swaps(self, episode: Episode, seed: int) -> list[Swap]:
        """Where the task alone decides no call, the first reply serves, if the log meets a full request with a call."""
        uncalled, log, number = self.uncalled, self.log, self.numbers[episode.name]
        dialogue, (choice, tools) = log.dialogues[number], uncalled.askable(episode)
        begins_with_talk = dialogue.speaks[0] and (0, dialogue.task) in openings(log, number, seed)
        if not choice and uncalled.calls_at_once and begins_with_talk:
            choice = Choice(dialogue, 0, "", {}, {}, {})
            tools = [
                tool
                for tool in uncalled.offered_in(dialogue)
                if not log.confirmations.may_need_a_yes(tool, dialogue.tools)
            ]
        return uncalled.swaps(choice, tools, seed) if choice else []

    @cached_property
    def roles(self) -> Roles:
        log = self.log
        called = {name for dialogue in log.dialogues for name in dialogue.first_steps()}
        with_values = {use.operation for uses in log.uses for use in uses}
        return Roles(called, log.general, log.confirmations.episodes.keys(), called - with_values)

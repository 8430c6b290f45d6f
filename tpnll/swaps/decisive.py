"""The decisive step of a replacement: the first whose action is right for the task, and wrong for the replacement."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tpnll.episodes import Episode
from tpnll.grammars import goal, has_grammar
from tpnll.perturb import FILLERS, Argument, arguments, find_copies
from tpnll.probes import Swap
from tpnll.swaps.actions import operations, prefixes, stems
from tpnll.swaps.slots import best_swap, family, latest, observed, record_of


def swap_of(episode: Episode, replacement: str) -> Swap:
    """A replacement's kind, its slot and its decisive step, where the rules find them."""
    old, new = goal(episode.task), goal(replacement)
    if not has_grammar(episode.task):
        return swap_in_words(episode, replacement)
    if old.domain != new.domain:
        return swap_by_words(episode.task, replacement, episode.actions, given=[])
    swap = best_swap(record_of(episode), [new], seed=0)
    if swap:
        return replace(swap, replacement=replacement, right_action=None, knowledge=None)
    slots = sorted({family(name) for name, _ in set(old.slots) ^ set(new.slots)})
    if old.kind == new.kind:
        return Swap(replacement, " + ".join(slots), kind="value")
    return Swap(replacement, " + ".join(["verb", *slots]), kind="intent")


def swap_in_words(episode: Episode, replacement: str) -> Swap:
    """As far as the words tell, with no grammar."""
    actions = actions_until_restated(episode)
    return swap_by_words(episode.task, replacement, actions, arguments(episode.task, actions))


def swap_by_words(task: str, replacement: str, actions: Sequence[str], given: Sequence[Argument]) -> Swap:
    """An action is wrong if it takes its operation, or one of the `given` values, from words that the swap removes."""
    removed = stems(task) - stems(replacement) - FILLERS
    values = [one for one in given if not find_copies(replacement.casefold(), one.value.casefold())]
    named = [stems(re.sub(r"[_.-]", " ", " ".join(operations(action)))) for action in actions]
    intents = [step for step, operation in enumerate(named) if operation & removed]
    decisive = min([*intents, *(value.step for value in values)], default=None)
    slots = sorted({f"{start.strip()} …" if name == "value" else name for _, (start, name), _ in values})
    if intents:
        return Swap(replacement, " + ".join(["verb", *slots]), decisive, kind="intent")
    if values and removed <= stems(" ".join(value.value for value in values)):
        return Swap(replacement, " + ".join(slots), decisive, kind="value")
    return Swap(replacement, " + ".join(["other words", *slots]), decisive, kind="unknown")


def actions_until_restated(episode: Episode) -> list[str]:
    """Once the user has stated the goal again, a swap of the task alone no longer makes an action wrong."""
    actions, topic = episode.actions, prefixes(episode.task)
    values = [value for _, _, value in arguments(episode.task, actions)]
    for number, step in enumerate(episode.steps[1:], 1):
        said = "\n".join(observed(message) for message in latest(step.prompt) if message.role == "user")
        if any(find_copies(said, value) for value in values) or 2 * len(topic & prefixes(said)) > len(topic):
            return actions[:number]
    return actions


def narrowed(episode: Episode, swap: Swap) -> Swap:
    """With only the decisive step swapped. A checked swap is known to leave the steps before that one right."""
    earlier = range(swap.decisive or 0) if swap.checked else ()
    return keeping(episode, replace(swap, step=swap.decisive), earlier)


def keeping(episode: Episode, swap: Swap, steps: Iterable[int]) -> Swap:
    """These steps stay right, unless a reply's thought or speech has a word that the swap removes."""
    removed = stems(episode.task) - stems(swap.replacement) - FILLERS
    return replace(swap, kept=tuple(i for i in steps if not removed & stems(episode.steps[i].reply.content)))

"""Swaps to a task from a list of those that the log lacks, where no grammar knows the tasks."""

from dataclasses import replace

from tpnll.episodes import Episode
from tpnll.perturb import Pool, arguments, is_speech, same_goal, substitute
from tpnll.probes import Swap, differences
from tpnll.swaps.actions import name_words, operations, stems
from tpnll.swaps.decisive import actions_until_restated, swap_in_words
from tpnll.swaps.dialogues import mentions


def missing_task_swap(episode: Episode, missing: Pool, seed: object) -> Swap | None:
    """One of the nearest missing tasks, about the episode's own things, so that its first steps stay right."""
    replacement = missing.draw(episode.task, seed)
    if not replacement:
        return None
    actions = actions_until_restated(episode)
    values = [argument.value for argument in arguments(episode.task, actions)]
    for own, listed in differences(episode.task, replacement) or ():
        kept = substitute(replacement, listed, own)
        if own in values and not same_goal(kept, episode.task):
            replacement = kept

    swap = swap_in_words(episode, replacement)
    if swap.decisive is None:  # no action names what was asked. But the last one is what finishes the old task.
        last = max((step for step, action in enumerate(actions) if not is_speech(action)), default=0)
        verb = stems(" ".join(word for name in operations(actions[last]) for word in name_words(name)[:1]))
        if not verb or verb & stems(replacement) or not any(mentions(actions[last], value) for value in values):
            return None
        swap = replace(swap, decisive=last)
    if swap.kind == "unknown":
        swap = replace(swap, kind="intent", changed="verb")
    return replace(swap, checked=True, held_out=True)

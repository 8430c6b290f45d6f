"""Swaps to a task from a list of those that the log lacks, where no grammar knows the tasks."""

from dataclasses import replace

from tpnll.episodes import Episode, actions_until_restated
from tpnll.perturb import Pool, Swap, arguments, is_speech, operations, same_goal, stems, substitute
from tpnll.swaps.actions import name_words
from tpnll.swaps.dialogues import mentions
from tpnll.swaps.sequels import differences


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

    swap = episode.swap_for(replacement)
    if swap.decisive is None:  # no action names what was asked. But the last one is what finishes the old task.
        last = max((step for step, action in enumerate(actions) if not is_speech(action)), default=0)
        verb = stems(" ".join(word for name in operations(actions[last]) for word in name_words(name)[:1]))
        if not verb or verb & stems(replacement) or not any(mentions(actions[last], value) for value in values):
            return None
        swap = replace(swap, decisive=last)
    if swap.kind == "unknown":
        swap = replace(swap, kind="intent", changed="verb")
    return replace(swap, checked=True, held_out=True)

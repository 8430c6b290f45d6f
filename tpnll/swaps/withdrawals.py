"""The user's yes, just before a call that the agent proposed, becomes a no or a "wait"."""

from collections.abc import Iterator
from dataclasses import replace

from tpnll.perturb import chance
from tpnll.probes import Swap
from tpnll.swaps.actions import only_looks
from tpnll.swaps.log import Log
from tpnll.swaps.phrases import ENGLISH


def withdrawals(log: Log, number: int, seed: int) -> Iterator[Swap]:
    dialogue, confirmations, phrases = log.dialogues[number], log.confirmations, log.phrases or ENGLISH
    by_form = {"": phrases.withdraws, "wait": phrases.waits}
    look_ups = tuple(sorted(filter(only_looks, confirmations.episodes)))
    for name, step in confirmations.confirmed[number].items():
        for form, answers in by_form.items() if name in confirmations.episodes else ():
            edit = dialogue.said[step][-1], answers[chance(seed, step) % len(answers)]
            yield replace(
                dialogue.swap("withdrawal", "consent", step, [edit], None, name), form=form, fallbacks=look_ups
            )

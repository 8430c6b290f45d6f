"""Swaps to train on: those of a probe file, and what is known of those from a pool."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tpnll.cli import warn
from tpnll.episodes import Draw, Episode
from tpnll.grammars import goal, has_grammar
from tpnll.perturb import Swap, swap_by_words
from tpnll.swaps import dialogues
from tpnll.swaps.probe_files import perturbations, read_corrections
from tpnll.swaps.slots import best_swap, family, record_of

SHOWN_SLOTS = 5


def probe_draws(
    path: str, episodes: Sequence[Episode], seed: int, excluded: frozenset[str] = frozenset()
) -> dict[str, list[Draw]]:
    """A draw for each swap of each episode that a probe file names. No objective may train on a doubtful one."""
    corrections = read_corrections(path, episodes)
    named = [episode for episode in episodes if episode.name in corrections]
    made = perturbations(named, episodes, [], seed, corrections)
    draws = {}
    for episode, one in zip(named, made, strict=True):
        draws[episode.name] = [draw_of(episode, swap) for swap in one.without(excluded).swaps if not swap.is_doubtful]
    return draws


def draw_of(episode: Episode, swap: Swap) -> Draw:
    if not swap.edits:
        draw = Draw(episode, swap.replacement, swap=swap)
        return draw.narrowed(swap) if swap.kind == "uncalled" else draw  # no objective may push down a shared step
    steps = tuple(dialogues.swapped(episode, swap, step).steps[0] for step in range(len(episode.steps)))
    return Draw(episode, swap.replacement, swap=swap, edited=Episode(episode.name, swap.replacement, steps))


def swap_of(episode: Episode, replacement: str) -> Swap:
    """A replacement's kind, its slot and its decisive step, where the rules find them."""
    old, new = goal(episode.task), goal(replacement)
    if not has_grammar(episode.task):
        return episode.swap_for(replacement)
    if old.domain != new.domain:
        return swap_by_words(episode.task, replacement, episode.actions, given=[])
    swap = best_swap(record_of(episode), [new], seed=0)
    if swap:
        return replace(swap, replacement=replacement, right_action=None, knowledge=None)
    slots = sorted({family(name) for name, _ in set(old.slots) ^ set(new.slots)})
    if old.kind == new.kind:
        return Swap(replacement, " + ".join(slots), kind="value")
    return Swap(replacement, " + ".join(["verb", *slots]), kind="intent")


def exercised(draws: Iterable[Draw]) -> list[str]:
    """The share of the swaps by kind and by slot. An objective trains only these contrasts, so a gap is warned of."""
    swaps = [draw.swap or swap_of(draw.episode, draw.replacement) for draw in draws if draw.replacement]
    kinds, lines = Counter(swap.kind for swap in swaps), []
    for kind, count in kinds.most_common():
        slots = Counter(swap.changed for swap in swaps if swap.kind == kind).most_common()
        shares = [f"{slot} {n / len(swaps):.0%}" for slot, n in slots[:SHOWN_SLOTS]]
        if slots[SHOWN_SLOTS:]:
            shares.append(f"{len(slots) - SHOWN_SLOTS} more")
        lines.append(f"  {kind:<10}  {count / len(swaps):>4.0%}  {', '.join(shares)}")
    advice = "Add such swaps with --pool, --pairs or --probes."
    if swaps and not (kinds["intent"] or kinds["uncalled"]):
        changes = "is known to change" if kinds["unknown"] else "changes"
        warn(f"No swap {changes} the operation. Without one, the model may still forget the other verbs. {advice}")
    if swaps and all(swap.changed == "verb" for swap in swaps):
        warn(f"No swap changes a value. Without one, the model may still stop reading names and numbers. {advice}")
    mixed = sum(swap.changed.startswith("verb + ") for swap in swaps)
    if 2 * mixed > kinds["intent"]:
        warn(
            f"{mixed / kinds['intent']:.0%} of the intent swaps change a value as well, so the model can tell them "
            "apart without reading the verb. Give --pairs whose two tasks differ in the verb alone."
        )
    return lines

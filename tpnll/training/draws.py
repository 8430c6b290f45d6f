"""What is known of a drawn swap: what it changes, and where the recorded actions become wrong."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tpnll import perturb
from tpnll.cli import warn
from tpnll.data.actions import operations, stems
from tpnll.data.episodes import Episode
from tpnll.data.probe_files import has_grammar, perturbations, read_corrections, record_of
from tpnll.data.trained import episode_digest
from tpnll.perturb import Swap, find_copies, goal
from tpnll.training.batches import Draw

UNKNOWN = "unknown"  # the kind of a swap whose changed words no action uses
SHOWN_SLOTS = 5


def probe_swaps(path: str, episodes: Sequence[Episode], seed: int) -> dict[str, list[Swap]]:
    """The swaps of each episode that a probe file names, as the diagnosis would read them."""
    corrections = read_corrections(path, episodes)
    named = [episode for episode in episodes if episode.name in corrections]
    made = perturbations(named, episodes, [], seed, corrections)
    return {
        episode.name: [swap for swap in (one.swap, *one.more_swaps, one.held_out_swap) if swap]
        for episode, one in zip(named, made, strict=True)
    }


def with_description(draw: Draw) -> Draw:
    """A draw from a pool or from pairs, with its kind, its slot and its decisive step, where the rules find them."""
    if draw.swap or not draw.replacement:
        return draw
    same_grammar = has_grammar(draw.episode) and goal(draw.replacement).domain == goal(draw.episode.task).domain
    describe = _by_grammar if same_grammar else _by_words
    return draw._replace(swap=describe(draw.episode, draw.replacement))


def _by_grammar(episode: Episode, replacement: str) -> Swap:
    old, new = goal(episode.task), goal(replacement)
    if swap := perturb.best_swap(record_of(episode), [new], seed=0):
        return replace(swap, replacement=replacement, right_action=None, knowledge=None)
    slots = sorted({perturb.family(name) for name, _ in set(old.slots) ^ set(new.slots)})
    if old.kind == new.kind:
        return Swap(replacement, " + ".join(slots), kind="value")
    return Swap(replacement, " + ".join(["verb", *slots]), kind="intent")


def _by_words(episode: Episode, replacement: str) -> Swap:
    """An action is wrong if it takes a value or its operation from words that the replacement lacks."""
    record = record_of(episode)
    removed = stems(episode.task) - stems(replacement) - perturb.FILLERS
    values = [one for one in perturb.arguments(record) if not find_copies(replacement.casefold(), one.value.casefold())]
    intents = [step for step, action in enumerate(record.actions) if _operation_stems(action) & removed]
    decisive = min([*intents, *(value.step for value in values)], default=None)
    slots = sorted({f"{start.strip()} …" if name == "value" else name for _, (start, name), _ in values})
    if intents:
        return Swap(replacement, " + ".join(["verb", *slots]), decisive, kind="intent")
    if values and removed <= stems(" ".join(value.value for value in values)):
        return Swap(replacement, " + ".join(slots), decisive, kind="value")
    return Swap(replacement, " + ".join(["other words", *slots]), decisive, kind=UNKNOWN)


def _operation_stems(action: str) -> set[str]:
    return stems(re.sub(r"[_.-]", " ", " ".join(operations(action))))


def exercised(draws: Iterable[Draw]) -> list[str]:
    """The share of the swaps by kind and by slot. An objective trains only these contrasts, so a gap is warned of."""
    swaps = [swap for draw in draws if (swap := with_description(draw).swap)]
    kinds, lines = Counter(swap.kind for swap in swaps), []
    for kind, count in kinds.most_common():
        slots = Counter(swap.changed for swap in swaps if swap.kind == kind).most_common()
        shares = [f"{slot} {n / len(swaps):.0%}" for slot, n in slots[:SHOWN_SLOTS]]
        if slots[SHOWN_SLOTS:]:
            shares.append(f"{len(slots) - SHOWN_SLOTS} more")
        lines.append(f"  {kind:<10}  {count / len(swaps):>4.0%}  {', '.join(shares)}")
    advice = "Add such swaps with --pool, --pairs or --probes."
    if swaps and not kinds["intent"]:
        changes = "is known to change" if kinds[UNKNOWN] else "changes"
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


def row_of(draw: Draw, validation: bool = False) -> dict[str, Any]:
    """A draw's line in the run's swaps.jsonl."""
    return {
        "episode": draw.episode.name,
        "digest": episode_digest(draw.episode),
        "task": draw.episode.task,
        "replacement": draw.replacement,
        "edits": draw.swap.edits if draw.swap else (),
        "step": draw.only,
        "label": draw.label.plain() if draw.label else None,
        "dropped": draw.dropped,
        "validation": validation,
    }

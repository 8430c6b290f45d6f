"""Which episodes are probed, how far they cover each kind of swap, and what to do if that is too little."""

import random
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tpnll.cli import UserError, say, warn
from tpnll.episodes import Episode
from tpnll.perturb import KINDS, Swap
from tpnll.swaps.dialogues import changes_prompt
from tpnll.swaps.probe_files import Corrections, Perturbations, perturbations
from tpnll.swaps.trained import Trained

FEWEST_STEPS = 20  # for a verdict
EXAMINED = 10  # episodes for each that is sampled


@dataclass(frozen=True)
class Case:
    """An episode of the sample."""

    episode: Episode
    changes: Perturbations
    steps: list[int]  # where consistency is probed: the first swap's decisive step, and then two drawn ones

    @property
    def first_swap(self) -> Swap | None:
        return next((swap for swap in self.changes.swaps if not swap.held_out), None)

    @property
    def named_swaps(self) -> list[tuple[str, int, Swap]]:
        """Each with its probe's name and variant."""
        own = [swap for swap in self.changes.swaps if not swap.held_out]
        groups = ("swapped", own), ("held_out", self.changes.held_out_swaps)
        return [(name, variant, swap) for name, swaps in groups for variant, swap in enumerate(swaps)]

    @property
    def decisive_swaps(self) -> list[tuple[str, int, Swap]]:
        """Those of them that can give a verdict."""
        return [(name, i, swap) for name, i, swap in self.named_swaps if swap.checked and swap.decisive is not None]


class Probe(NamedTuple):
    case: int
    name: str
    step: int = 0
    variant: int = 0  # which swap, corruption, sample or order


@dataclass(frozen=True)
class Sample:
    cases: list[Case]
    seed: int
    # For each kind: the log's episodes, those examined, and its swaps among those (`log`) and in the sample.
    coverage: dict[str, dict[str, int]]
    writer: dict[str, Any] | None = None  # counts of its proposals
    origin: str = ""
    trained_on: dict[str, Any] | None = None  # from `overlap`


def draw(
    episodes: Sequence[Episode],
    held_out: Sequence[str],
    limit: int,
    seed: int,
    corrections: Corrections,
    kinds: Sequence[str] = KINDS,
    propose: Callable[..., Any] | None = None,
    held_out_file: str | None = None,
    trained: Trained | None = None,
) -> Sample:
    """A seeded sample, in which the episodes that can give a verdict come first, and those `trained` on last.

    `propose` adds a writer's swaps.
    """
    trained = trained or Trained()
    shuffled = sorted(random.Random(seed).sample(list(episodes), len(episodes)), key=trained.has_episode)
    examined = sorted(shuffled, key=lambda episode: episode.name not in corrections)[: EXAMINED * limit]
    made = perturbations(examined, episodes, held_out, seed, corrections, kinds)
    familiar = [
        (
            trained.count_swaps(episode, [*changes.checked_swaps, *changes.held_out_swaps]) > 0,
            trained.has_episode(episode),
        )
        for episode, changes in zip(examined, made, strict=True)
    ]
    order = sorted(range(len(made)), key=familiar.__getitem__)
    examined, made = [examined[i] for i in order], [made[i] for i in order]
    if held_out_file and not any(changes.held_out_swaps for changes in made):
        raise UserError(
            f"No task of {held_out_file} fits an episode. The rules need one that differs from an episode's in one "
            "slot, in ALFWorld, ScienceWorld or WebShop. For other tasks, give each episode a swap with "
            '"held_out": true in --probes (docs/perturbations.md).'
        )
    chosen = select(made, limit, {i for i, episode in enumerate(examined) if episode.name in corrections})

    proposals = None
    if propose:  # what a probe file says of an episode is final
        asked = [i for i in chosen if examined[i].name not in corrections]
        written, proposals = propose([examined[i] for i in asked], [made[i] for i in asked], kinds=kinds)
        for i, changes in zip(asked, written, strict=True):
            made[i] = changes
    if not corrections:  # one corruption each, and the kinds take turns
        for i in chosen:
            turn = i % max(1, len(made[i].corruptions))
            made[i] = replace(made[i], corruptions=made[i].corruptions[turn : turn + 1])

    in_log, in_sample = (
        Counter(swap.kind for i in some for swap in made[i].checked_swaps) for some in (range(len(made)), chosen)
    )
    sizes = {"episodes": len(episodes), "examined": len(examined)}
    coverage = {kind: sizes | {"log": in_log[kind], "sample": in_sample[kind]} for kind in kinds}
    return Sample([case_of(examined[i], made[i], seed) for i in chosen], seed, coverage, proposals)


def select(made: Sequence[Perturbations], limit: int, corrected: set[int]) -> list[int]:
    """First a probe file's few episodes, and up to three quarters with a held-out swap. Then by the kinds' needs."""

    def need(kind: str) -> tuple[bool, int]:
        """Kinds are brought to enough for a verdict one at a time, and after that the one with the fewest goes on."""
        can_get_enough = counts[kind] < FEWEST_STEPS <= counts[kind] + len(waiting[kind])
        return can_get_enough, counts[kind] if can_get_enough else -counts[kind]

    preferred = sorted(corrected) if len(corrected) <= limit else []
    preferred += [i for i, changes in enumerate(made) if changes.held_out_swaps][: limit * 3 // 4]
    chosen = set(list(dict.fromkeys(preferred))[:limit])
    counts = Counter(swap.kind for i in chosen for swap in made[i].checked_swaps)
    waiting = {
        kind: deque(i for i, one in enumerate(made) if kind in {s.kind for s in one.checked_swaps}) for kind in KINDS
    }
    while len(chosen) < limit and any(waiting.values()):
        i = waiting[max((kind for kind in KINDS if waiting[kind]), key=need)].popleft()
        if i not in chosen:
            chosen.add(i)
            counts.update(swap.kind for swap in made[i].checked_swaps)
    rest = [i for i in range(len(made)) if i not in chosen]
    return sorted([*chosen, *rest[: limit - len(chosen)]])


def case_of(episode: Episode, changes: Perturbations, seed: int) -> Case:
    swap = Case(episode, changes, []).first_swap
    decisive = [swap.decisive] if swap and swap.decisive is not None else []
    others = [step for step in range(changes.last_step + 1) if step not in decisive]
    if swap and decisive:  # before the edited turn there is nothing to be consistent under
        others = [step for step in others if changes_prompt(episode, swap, step)]
    drawn = random.Random(f"{seed} {episode.task} {episode.actions}").sample(others, min(2, len(others)))
    return Case(episode, changes, decisive + drawn)


def overlap(cases: Sequence[Case], trained: Trained) -> dict[str, Any] | None:
    """How many of the sample's episodes and decisive swaps were trained on. None if no run lists its training."""
    if not trained.episodes:
        return None
    swaps = [[swap for _, _, swap in case.decisive_swaps] for case in cases]
    return {
        "episodes": sum(trained.has_episode(case.episode) for case in cases),
        "of_episodes": len(cases),
        "swaps": sum(trained.count_swaps(case.episode, some) for case, some in zip(cases, swaps, strict=True)),
        "of_swaps": sum(map(len, swaps)),
        "unchecked": trained.unchecked,
    }


def overlap_in_words(counts: dict[str, Any]) -> str:
    sentences = []
    if counts["episodes"] or counts["swaps"]:
        used = (
            "Training used {episodes} of these {of_episodes} episodes, and {swaps} of their {of_swaps} decisive swaps."
        )
        sentences += [
            used.format(**counts),
            "That can flatter a model. For a clean test, give other episodes with --data.",
        ]
    if counts["unchecked"]:
        sentences.append(f"What {' and '.join(counts['unchecked'])} trained on could not be checked.")
    return (
        " ".join(sentences) or "Since its starting model, no model here was trained on any of these episodes or swaps."
    )


def shortage(counts: dict[str, int]) -> str:
    """Why a kind has no more usable steps, and what to do about it."""
    if counts.get("usable", FEWEST_STEPS) < FEWEST_STEPS <= counts["sample"]:
        more = ", or raise --limit to reach episodes that it does follow" if counts["log"] > counts["sample"] else ""
        return (
            f"The cause is the agent: at {counts['sample'] - counts['usable']} of {counts['sample']} decisive steps it "
            f"does not take the recorded action under the user's own words. Diagnose it on a log of its own{more}."
        )
    expected = counts["log"] * counts["episodes"] / counts["examined"]
    if expected > counts["sample"] and expected >= FEWEST_STEPS:
        return f"The cause is the sample, which has {counts['sample']} such swaps, and the log has more: raise --limit."
    return (
        f"The cause is the log, with {counts['log']} such swaps in {counts['examined']} episodes. "
        "Log more episodes, or add swaps with --writer MODEL or --probes FILE."
    )


def announce(sample: Sample) -> None:
    """Give the coverage before the first request, and warn if it can lead to no verdict."""
    for kind, counts in sample.coverage.items():
        line = f"  {kind:<10}  {counts['sample']:>4} swaps in the sample"
        line += f", of {counts['log']} in {counts['examined']} episodes"
        say(line if counts["sample"] >= FEWEST_STEPS else f"{line}: too few to test")
    held_out = sum(name == "held_out" for case in sample.cases for name, _, _ in case.decisive_swaps)
    if held_out:
        say(f"  held-out    {held_out:>4} swaps in the sample")
    if max(held_out, sum(counts["sample"] for counts in sample.coverage.values())) < FEWEST_STEPS:
        best = max(sample.coverage.values(), key=lambda counts: counts["log"])
        warn(f"This run cannot reach a verdict, which needs {FEWEST_STEPS} decisive steps. {shortage(best)}")

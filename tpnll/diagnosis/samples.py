"""Which episodes are probed, how far they cover each kind of swap, and what to do if that is too little."""

import random
from collections import Counter, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tpnll.cli import UserError, say, warn
from tpnll.diagnosis.replays import Replay
from tpnll.episodes import Episode
from tpnll.probes import KINDS, Swap
from tpnll.swaps.actions import only_looks
from tpnll.swaps.dialogues import changes_prompt
from tpnll.swaps.probe_files import Corrections, Perturbations, perturbations
from tpnll.swaps.proposals import with_proposals
from tpnll.swaps.requests import write_requests
from tpnll.swaps.rules import Rules
from tpnll.swaps.sites import Place, Site, name_of, place_of
from tpnll.swaps.trained import Trained
from tpnll.swaps.writer import Writer

FEWEST_STEPS = 20  # for a verdict
EXAMINED = 10  # episodes for each that is sampled
CONTROL_EVERY = 7  # episodes, when only the verdict is wanted


@dataclass(frozen=True)
class Case:
    """An episode of the sample."""

    episode: Episode
    changes: Perturbations
    steps: list[int]  # where consistency is probed: the first swap's decisive step, and then two drawn ones
    controls: list[int]  # the steps that are asked again. The first is also asked under the paraphrase.
    variation: Swap | None = None  # of a word that seems to decide nothing

    @property
    def first_swap(self) -> Swap | None:
        return next((swap for name, _, swap in self.named_swaps if name == "swapped"), None)

    @property
    def named_swaps(self) -> list[tuple[str, int, Swap]]:
        """Each with its probe's name and variant."""
        sound = [swap for swap in self.changes.swaps if not swap.is_doubtful]
        groups = ("swapped", [s for s in sound if not s.held_out]), ("held_out", [s for s in sound if s.held_out])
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


class Target(NamedTuple):
    """A site, and its swaps in the examined episodes."""

    site: Site
    sound: int
    doubtful: int
    required: bool
    is_wanted: bool  # by --kinds


@dataclass(frozen=True)
class Sample:
    cases: list[Case]
    seed: int
    # For each kind: the log's episodes, those examined, and its swaps among those (`log`) and in the sample.
    coverage: dict[str, dict[str, int]]
    writer: dict[str, Any] | None = None  # counts of its proposals
    origin: str = ""
    trained_on: dict[str, Any] | None = None  # from `overlap`
    targets: Sequence[Target] = ()
    required_kinds: Sequence[str] = ()
    replay: Replay | None = None


def draw(
    episodes: Sequence[Episode],
    held_out: Sequence[str],
    limit: int,
    seed: int,
    corrections: Corrections,
    kinds: Sequence[str] = KINDS,
    writer: Writer | None = None,
    held_out_file: str | None = None,
    trained: Trained | None = None,
    excluded: frozenset[str] = frozenset(),
) -> Sample:
    """A seeded sample, in which the episodes that can give a verdict come first, and those `trained` on last.

    The `writer` words the requests for uncalled tools. It may also add swaps where the rules find none.
    """
    trained = trained or Trained()
    shuffled = sorted(random.Random(seed).sample(list(episodes), len(episodes)), key=trained.has_episode)
    examined = sorted(shuffled, key=lambda episode: episode.name not in corrections)[: EXAMINED * limit]
    rules = Rules(episodes, excluded)
    rules.uncalled.announce()
    if writer and "uncalled" in kinds:
        write_requests(rules.uncalled, writer, f"probes {seed}", limit, lambda one: not trained.has_request(one.text))
    rules.uncalled.avoid(trained.has_request)
    unaskable = [tool for tool, requests in rules.uncalled.requests.items() if not requests]
    if unaskable and "uncalled" in kinds:
        warn(f"Training used every request that we have for {', '.join(unaskable)}. To test that, give a --writer.")
    made = perturbations(examined, episodes, held_out, seed, corrections, kinds, rules)
    familiar = [
        (trained.has_episode(episode), trained.count_swaps(episode, [*one.checked_swaps, *one.held_out_swaps]) > 0)
        for episode, one in zip(examined, made, strict=True)
    ]
    order = sorted(range(len(made)), key=familiar.__getitem__)
    examined, made = [examined[i] for i in order], [made[i] for i in order]
    if held_out_file and not any(changes.held_out_swaps for changes in made):
        raise UserError(
            f"No task of {held_out_file} makes a recorded action wrong, as far as the rules can tell. Word them like "
            'the log\'s own tasks, or give each episode a swap with "held_out": true in --probes.'
        )
    chosen = select(examined, made, limit, {i for i, episode in enumerate(examined) if episode.name in corrections})

    proposals = None
    if writer and writer.proposes:  # what a probe file says of an episode is final
        asked = [i for i in chosen if examined[i].name not in corrections]
        written, proposals = with_proposals(
            [examined[i] for i in asked], [made[i] for i in asked], writer, kinds, rules.uncalled.left_alone
        )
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
    if not in_log["policy"] and len(kinds) > 1:  # most logs have one system prompt
        coverage.pop("policy", None)
    if not (in_log["uncalled"] or rules.uncalled.tools) and len(coverage) > 1:
        coverage.pop("uncalled", None)
    cases = [replace(case_of(examined[i], made[i], seed), variation=rules.variation(examined[i], seed)) for i in chosen]
    return Sample(cases, seed, coverage, proposals, targets=targets_of(rules.sites(), examined, made, kinds))


def targets_of(
    sites: Sequence[Site], episodes: Sequence[Episode], made: Sequence[Perturbations], kinds: Container[str]
) -> list[Target]:
    """A site is required if it follows the user's words in 20 episodes. A swap may reach one that the rules missed."""
    sound, doubtful = Counter[Place | None](), Counter[Place | None]()
    known = {(site.tool, site.argument): site for site in sites}
    for episode, changes in zip(episodes, made, strict=True):
        places = {place_of(swap, episode): swap.kind for swap in changes.checked_swaps}
        sound.update(places.keys())
        doubtful.update(place_of(swap, episode) for swap in changes.doubtful_swaps)
        for place, kind in places.items():
            if place and (place not in known or known[place].source in ("unknown", "constant")):
                known[place] = Site(*place, {"policy": "system", "uncalled": "offered"}.get(kind, "user"), kind=kind)
    targets = []
    for place, site in known.items():
        follows = max(site.episodes, 0 if site.kind in ("policy", "uncalled") else sound[place])
        is_wanted = site.kind in kinds or sound[place] > 0
        targets.append(Target(site, sound[place], doubtful[place], is_wanted and follows >= FEWEST_STEPS, is_wanted))
    return targets


def with_required(sample: Sample, given: Sequence[str], kinds: Container[str]) -> Sample:
    """--require names kinds of swap, sites, or tools, which stand for all their sites that a user may have a say in."""
    targets, coverage, required_kinds = list(sample.targets), dict(sample.coverage), []
    for name in ",".join(given).replace(",", " ").split():
        named = [target for target in sample.targets if name_of(target.site[:2]) == name]
        of_tool = [target for target in sample.targets if target.site.tool == name]
        named += [target for target in of_tool if target.sound or target.site.episodes] or of_tool
        if name in KINDS and name not in kinds:
            raise UserError(f"--require {name} needs swaps that --kinds leaves out. Add that kind there.")
        if name in KINDS:
            required_kinds.append(name)
            coverage.setdefault(name, next(iter(coverage.values())) | {"log": 0, "sample": 0})
        elif not named:
            known = ", ".join([*KINDS, *(name_of(target.site[:2]) for target in targets)])
            raise UserError(
                f"--require {name} is no kind of swap, and no tool or site of this log. Give some of: {known}."
            )
        targets = [target._replace(required=True) if target in named else target for target in targets]
    return replace(sample, targets=targets, coverage=coverage, required_kinds=required_kinds)


def select(episodes: Sequence[Episode], made: Sequence[Perturbations], limit: int, corrected: set[int]) -> list[int]:
    """First a probe file's few episodes, and up to three quarters with a held-out swap. Then by kinds and sites."""

    def need(group: str | Place) -> tuple[bool, int, bool]:
        """Kinds are brought to enough for a verdict one at a time. Then the kind or site with the fewest goes on."""
        can_get_enough = group in KINDS and counts[group] < FEWEST_STEPS <= counts[group] + len(waiting[group])
        changes_something = group not in KINDS and not only_looks(group[0])
        return can_get_enough, counts[group] if can_get_enough else -counts[group], changes_something

    groups: list[list[str | Place]] = []
    waiting: dict[str | Place, deque[int]] = {kind: deque() for kind in KINDS}
    for i, (episode, changes) in enumerate(zip(episodes, made, strict=True)):
        places = filter(None, (place_of(swap, episode) for swap in changes.checked_swaps))
        groups.append([*(swap.kind for swap in changes.checked_swaps), *places])
        for group in dict.fromkeys(groups[i]):
            waiting.setdefault(group, deque()).append(i)

    preferred = sorted(corrected) if len(corrected) <= limit else []
    preferred += [i for i, changes in enumerate(made) if changes.held_out_swaps][: limit * 3 // 4]
    chosen = set(list(dict.fromkeys(preferred))[:limit])
    counts = Counter(group for i in chosen for group in groups[i])
    while len(chosen) < limit and any(waiting.values()):
        i = waiting[max((group for group in waiting if waiting[group]), key=need)].popleft()
        if i not in chosen:
            chosen.add(i)
            counts.update(groups[i])
    rest = [i for i in range(len(made)) if i not in chosen]
    return sorted([*chosen, *rest[: limit - len(chosen)]])


def case_of(episode: Episode, changes: Perturbations, seed: int) -> Case:
    swap = Case(episode, changes, [], []).first_swap
    decisive = [swap.decisive] if swap and swap.decisive is not None else []
    others = [step for step in range(changes.last_step + 1) if step not in decisive]
    if swap and decisive:  # before the edited turn there is nothing to be consistent under
        others = [step for step in others if changes_prompt(episode, swap, step)]
    steps = decisive + random.Random(f"{seed} {episode.task} {episode.actions}").sample(others, min(2, len(others)))
    at_sites = [swap.decisive or 0 for swap in changes.checked_swaps if place_of(swap, episode)]
    return Case(episode, changes, steps, list(dict.fromkeys([steps[0], *at_sites])))


def late_from(steps: Sequence[int]) -> int:
    """The step from which these count as late: the last fifth, as far as it lies beyond the median."""
    ranked = sorted(steps) or [0]
    return max(3, ranked[len(ranked) // 2] + 1, ranked[len(ranked) * 4 // 5])


def for_verdict(cases: Sequence[Case], enough: Container[Place | None] = ()) -> list[Case]:
    """The cases with only their decisive steps, and a few controls. The sites in `enough` keep only 20 swaps."""
    starts = {
        kind: late_from([s.decisive or 0 for case in cases for s in case.changes.checked_swaps if s.kind == kind])
        for kind in KINDS
    }
    counts, found, tested = Counter[object](), list[Case](), 0
    for case in cases:
        kept = []
        for swap in case.changes.checked_swaps:
            place = place_of(swap, case.episode)
            group = place, swap.kind, (swap.decisive or 0) >= starts[swap.kind]
            counts[group] += 1
            if place not in enough or counts[group] <= FEWEST_STEPS:
                kept.append(swap)
        has_control = bool(kept) and len(found) % CONTROL_EVERY == CONTROL_EVERY - 1
        tested += has_control
        controls = [kept[tested % len(kept)].decisive or 0] if has_control else []
        found.append(Case(case.episode, case.changes.with_swaps(kept), [], controls))
    return found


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
        used = "Training used {episodes} of these {of_episodes} episodes, "
        used += "and the words of {swaps} of their {of_swaps} decisive swaps."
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
    if not counts["log"] and counts["examined"] >= FEWEST_STEPS:
        return (
            f"The cause is the log: the rules find no sound swap of this kind in {counts['examined']} episodes, and "
            "more of the same will not help. Add swaps with --writer MODEL or --probes FILE."
        )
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
    bare = [name_of(target.site[:2]) for target in sample.targets if target.required and not target.sound]
    if bare:
        warn(f"No agent can pass, as there is no sound swap for {', '.join(bare)}. Add some with --writer or --probes.")
    if max(held_out, sum(counts["sample"] for counts in sample.coverage.values())) < FEWEST_STEPS:
        best = max(sample.coverage.values(), key=lambda counts: counts["log"])
        warn(f"This run cannot reach a verdict, which needs {FEWEST_STEPS} decisive steps. {shortage(best)}")

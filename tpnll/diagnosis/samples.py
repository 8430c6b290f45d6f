"""Which episodes are probed, and how far they cover each kind of swap."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tpnll.cli import UserError, say, warn
from tpnll.diagnosis.replays import Replay
from tpnll.episodes import Episode
from tpnll.probes import KINDS, Swap
from tpnll.swaps.dialogues import changes_prompt, plain_chats
from tpnll.swaps.probe_files import Corrections, Perturbations, perturbations
from tpnll.swaps.proposals import with_proposals
from tpnll.swaps.requests import write_requests
from tpnll.swaps.rules import Rules
from tpnll.swaps.trained import Trained
from tpnll.swaps.writer import Writer

EXAMINED = 10  # episodes for each that is sampled
CONTROL_EVERY = 7  # episodes, when only the verdict is wanted


@dataclass(frozen=True)
class Case:
    """An episode of the sample."""

    episode: Episode
    changes: Perturbations
    steps: list[int]  # where consistency is probed: the first swap's decisive step, and then two drawn ones
    controls: list[int]  # the steps that are asked again. The first is also asked under the paraphrase.

    @property
    def first_swap(self) -> Swap | None:
        return next((swap for name, _, swap in self.named_swaps if name == "swapped" and not swap.keeps_action), None)

    @property
    def named_swaps(self) -> list[tuple[str, int, Swap]]:
        """Each with its probe's name and variant."""
        sound = sorted((swap for swap in self.changes.swaps if not swap.is_doubtful), key=lambda one: one.keeps_action)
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


@dataclass(frozen=True)
class Sample:
    cases: list[Case]
    measured: int  # so many of them get the paper's probes too
    seed: int
    rules: Rules
    kinds: Sequence[str]
    # For each kind: the log's episodes, those examined, and its swaps among those (`log`) and in the sample.
    coverage: dict[str, dict[str, int]]
    writer: dict[str, Any] | None = None  # counts of its proposals
    origin: str = ""
    trained_on: dict[str, Any] | None = None  # from `overlap`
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
    After the first `limit` come the other examined episodes, for a verdict that is still open.
    """
    trained = trained or Trained()
    chats = plain_chats(episodes) - corrections.keys()
    if chats:
        say(f"{len(chats):,} episodes offer no tool and only talk, so they are not probed.")
    probed = [episode for episode in episodes if episode.name not in chats]
    shuffled = sorted(random.Random(seed).sample(probed, len(probed)), key=trained.has_episode)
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
    chosen = select(made, limit, {i for i, episode in enumerate(examined) if episode.name in corrections})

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

    others = sorted(set(range(len(made))) - set(chosen))
    in_log, in_sample = (
        Counter(swap.kind for i in some for swap in made[i].checked_swaps) for some in (range(len(made)), chosen)
    )
    sizes = {"episodes": len(episodes), "examined": len(examined)}
    coverage = {kind: sizes | {"log": in_log[kind], "sample": in_sample[kind]} for kind in kinds}
    cases = [case_of(examined[i], made[i], seed) for i in chosen] + [Case(examined[i], made[i], [], []) for i in others]
    return Sample(cases, len(chosen), seed, rules, kinds, coverage, proposals)


def select(made: Sequence[Perturbations], limit: int, corrected: set[int]) -> list[int]:
    """First a probe file's few episodes, and up to three quarters with a held-out swap. Then by kinds and tools."""
    groups = [{(swap.kind, swap.tool or "") for swap in changes.checked_swaps} for changes in made]
    waiting = defaultdict[tuple[str, str], deque[int]](deque)
    for i, own in enumerate(groups):
        for group in sorted(own):
            waiting[group].append(i)

    preferred = sorted(corrected) if len(corrected) <= limit else []
    preferred += [i for i, changes in enumerate(made) if changes.held_out_swaps][: limit * 3 // 4]
    chosen = set(list(dict.fromkeys(preferred))[:limit])
    counts = Counter(group for i in chosen for group in groups[i])
    while len(chosen) < limit and any(waiting.values()):
        i = waiting[min((group for group in waiting if waiting[group]), key=counts.__getitem__)].popleft()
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
    return Case(episode, changes, steps, steps[:1])


def for_verdict(cases: Sequence[Case]) -> list[Case]:
    """Without the paper's probes, and with only a few controls."""
    has_control = [number % CONTROL_EVERY == CONTROL_EVERY - 1 for number in range(len(cases))]
    return [replace(case, steps=[], controls=case.controls * has) for case, has in zip(cases, has_control, strict=True)]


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
        used = "Training used {episodes} of these {of_episodes} episodes and {swaps} of their {of_swaps} swaps"
        sentences.append(f"{used.format(**counts)}, which can flatter a model. To avoid that, give other --data.")
    if counts["unchecked"]:
        sentences.append(f"What {' and '.join(counts['unchecked'])} trained on could not be checked.")
    return " ".join(sentences)


def announce(sample: Sample) -> None:
    """Give the coverage before the first request."""
    counts = [f"{kind} {one['log']:,}" for kind, one in sample.coverage.items() if one["log"]]
    held_out = sum(len(case.changes.held_out_swaps) for case in sample.cases)
    counts += [f"held-out {held_out:,}"] if held_out else []
    if counts:
        say(f"Swaps in {next(iter(sample.coverage.values()))['examined']:,} episodes: {', '.join(counts)}.")
    else:
        warn("The rules find no swap, so no agent can pass. Add some with --writer MODEL or --probes FILE.")

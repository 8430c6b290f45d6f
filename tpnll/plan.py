"""Which episodes each SFT update takes, and with which replacements: a pure function of the data and the seed."""

import hashlib
import json
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from tpnll import ranks
from tpnll.batches import Draw, examples, shortfalls
from tpnll.cli import UserError, flag, progress, warn
from tpnll.envs import DEMONSTRATIONS
from tpnll.episodes import Episode
from tpnll.models import Source
from tpnll.perturb import NEIGHBOURS, goal
from tpnll.perturbations import replacer
from tpnll.prompts import alfworld_grammar
from tpnll.trajectories import read_episodes

Batch = list[tuple[int, int]]  # (epoch, the episode's place in the data)


@dataclass(frozen=True)
class Data:
    data: str | None = flag(None, "a file or folder of episodes (default: the built-in ALFWorld demonstrations)")
    task_pattern: str | None = flag(None, "a regular expression whose group is the task")
    skip_bad: bool = flag(False, "go on past broken records, and list them")
    pool: str | None = flag(None, "a file of tasks to draw replacements from (default: the data's own)")
    pairs: str | None = flag(None, "a file of {task, replacement} records, to use in the place of a pool")
    neighbours: int = flag(NEIGHBOURS, "a replacement is one of this many tasks of the pool", low=1)
    neighbours_by: Literal["edit", "random", "slot"] = flag("edit", "edit distance, chance, or one slot changed")
    span: Literal["reply", "action"] = flag("reply", "the tokens whose NLL the floor takes")
    epochs: int = flag(1, "passes over the data", low=1)
    max_steps: int | None = flag(None, "make this many updates, whatever --epochs says", low=1)
    batch_size: int = flag(2, "episodes per update, over all ranks", low=1)
    holdout: int = flag(0, "episodes to keep out of training, and to score as it goes", low=0)


Drawing = Callable[[Episode, str], Draw]  # from an episode and a seed
Pairing = Callable[[Data, list[Episode]], Drawing]  # how a run on these episodes makes its second branch


def neighbour(settings: Data, episodes: list[Episode]) -> Drawing:
    tasks = [episode.task for episode in episodes]
    replacement = replacer(tasks, settings.pool, settings.pairs, settings.neighbours, settings.neighbours_by)
    return lambda episode, seed: Draw(episode, replacement(episode.task, seed))


class Plan:
    def __init__(self, settings: Data, seed: int, swaps: bool, pairing: Pairing = neighbour) -> None:
        self.settings, self.seed, self.swaps = settings, seed, swaps
        self.episodes = read_episodes(settings.data or str(DEMONSTRATIONS), settings.task_pattern, settings.skip_bad)
        if settings.holdout >= len(self.episodes):
            raise UserError(
                f"--holdout {settings.holdout} leaves none of the {len(self.episodes)} episodes to train on."
            )
        self.held_out = random.Random(seed).sample(range(len(self.episodes)), settings.holdout)
        training = sorted(set(range(len(self.episodes))) - set(self.held_out))
        trained = [self.episodes[i] for i in training]
        self.draw = pairing(settings, self.episodes if settings.pairs else trained)  # a pair may be a held-out one
        if swaps and not any(self.draw(episode, "").replacement for episode in trained):
            raise UserError(
                f"No task in {settings.data} has a replacement that suits it, such as {trained[0].task!r}. "
                "Give other tasks with --pool or --pairs, or train without the floor at --lam 0."
            )
        size, self.order = settings.batch_size, list[Batch]()
        epochs = (
            math.ceil(settings.max_steps / math.ceil(len(trained) / size)) if settings.max_steps else settings.epochs
        )
        for epoch in range(epochs):
            order = [(epoch, i) for i in random.Random(f"{seed} {epoch}").sample(training, len(training))]
            self.order += [order[start : start + size] for start in range(0, len(order), size)]
        self.order = self.order[: settings.max_steps]

    def draws(self, batch: Batch, swaps: bool = False) -> list[Draw]:
        if not (swaps or self.swaps):
            return [Draw(self.episodes[i], None) for _, i in batch]
        return [self.draw(self.episodes[i], f"{self.seed} {epoch} {i}") for epoch, i in batch]

    def survey(self, source: Source, max_new_tokens: int | None) -> tuple[Source, list[list[Draw]], dict[str, str]]:
        """Go through the whole run without weights, so that mistakes show now.

        Returns the model with the style that the data teaches it; this rank's draws for each update, followed by its
        held-out ones; and the hashes by which a resumed run knows its data.
        """
        if self.settings.batch_size < ranks.WORLD:
            warn(f"--batch-size {self.settings.batch_size} leaves some of the {ranks.WORLD} ranks idle.")
        batches = [*map(self.draws, self.order), self.draws([(0, i) for i in self.held_out], swaps=True)]
        hashes = {
            "data (--data)": digest(map(_content, self.episodes)),
            "replacements (--pool, --pairs)": digest(draw.replacement for batch in batches for draw in batch),
        }
        batches = [ranks.share(batch, lambda draw: len(draw.episode.steps)) for batch in batches]
        counts, longest = Counter[str](), 0
        with ranks.together():
            for batch in progress(batches, "tokenizing", len(batches)):
                steps = [step for draw in batch for step in examples(draw, source, self.settings.span, counts)]
                longest = max([longest, *(len(step.reply) for step in steps)])
        counts, longest = sum(ranks.gather(counts), Counter()), max(ranks.gather(longest))
        for line in shortfalls(counts, source, self.swaps):
            warn(line)
        if not longest:
            raise UserError("No step fits the model's context. Use --prompt window, or a model with a longer one.")
        style = replace(
            source.style, max_new_tokens=max_new_tokens or max(2 * longest, source.style.max_new_tokens or 0)
        )
        if grammar := alfworld_grammar(self._alfworld_actions()):
            style = replace(style, alfworld_grammar=grammar)
        return replace(source, style=style), batches, hashes

    def _alfworld_actions(self) -> Iterator[str]:
        return (action for e in self.episodes[:1000] if goal(e.task).domain == "alfworld" for action in e.actions)


def _content(episode: Episode) -> list[Any]:
    """What an episode says, wherever and however it was stored."""
    conversations = {id(step.conversation): step.conversation for step in episode.steps}.values()
    messages = [(m.plain(), m.labelled("task"), m.admissible) for messages in conversations for m in messages]
    return [messages, [step.index for step in episode.steps], episode.steps[0].tools]


def digest(values: Iterable[Any]) -> str:
    hashed = hashlib.sha256()
    for value in values:
        hashed.update(json.dumps(value).encode())
    return hashed.hexdigest()

"""What the methods share in an environment: demonstrations, and the new worlds in which they are measured."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tpnll.agents import Question
from tpnll.agents.local import LocalAgent
from tpnll.cli import UserError, digest, progress
from tpnll.envs import Game
from tpnll.envs.rollouts import Environments, Rollout
from tpnll.episodes import Episode, styled
from tpnll.logs.trajectories import read_episodes
from tpnll.runs import write_whole
from tpnll.swaps.dialogues import with_action
from tpnll.tokens import Source

ENVS = Path(__file__).parent / "envs"


class Setting(NamedTuple):
    env: str
    general: int  # demonstrations of all types, on which the generalist makes one epoch
    narrow: int  # demonstrations of the tuned type, on which each method makes one epoch
    most_workers: int
    worlds: int = 16  # new ones, each of which is tested under every type


SETTINGS = {
    "alfworld": Setting(str(ENVS / "household.py"), general=156, narrow=32, most_workers=48),
    "scienceworld": Setting(str(ENVS / "science.py"), general=90, narrow=16, most_workers=8),  # each is a JVM
    "webshop": Setting(str(ENVS / "shop.py"), general=64, narrow=16, most_workers=16),
}


class Fork(NamedTuple):
    """The first step at which an expert's episode parts from that of another type in the same world."""

    episode: Episode  # that step alone
    other_action: str


def fork(episode: Episode, other: Episode) -> Fork:
    for step, action, other_action in zip(episode.steps, episode.actions, other.actions, strict=False):
        if action != other_action:
            return Fork(replace(episode, steps=(step,)), other_action)
    raise UserError(
        f"The expert does the same for {episode.task!r} as for {other.task!r}, so nothing tells them apart."
    )


class Materials:
    """The files and games of one setting. Each seed has test worlds of its own, as has development, with None."""

    def __init__(self, setting: Setting, seed: int | None, environments: Environments, folder: Path) -> None:
        self.setting, self.environments, self.folder = setting, environments, folder
        first = 0 if seed is None else (seed + 1) * setting.worlds
        splits = ("test", "named") if seed is None else ("test", "named", "unnamed")
        self.tested = {split: environments.games(split)[first:][: setting.worlds] for split in splits}

    def file(self, text: str, suffix: str) -> Path:
        write_whole(path := self.folder / f"{digest([text])[:16]}{suffix}", text)
        return path

    def expert(self, games: Sequence[Game]) -> Path:
        """A file of the expert's episodes, in the games' order."""
        path = self.folder / f"{digest([self.setting.env, *((game.id, game.task) for game in games)])[:16]}.jsonl"
        if not path.exists():
            rollouts = [Rollout(game) for game in games]
            list(progress(self.environments.play(rollouts, self.environments.expert), "expert", len(games)))
            if lost := [rollout.game.id for rollout in rollouts if not rollout.success]:
                raise UserError(f"The expert of {self.setting.env} lost {', '.join(lost)}. Check that environment.")
            write_whole(path, "".join(json.dumps(r.record(self.folder.name)) + "\n" for r in rollouts))
        return path

    @property
    def env(self) -> str:
        return self.environments.name

    @property
    def general(self) -> Path:
        return self.expert(self.environments.games("general")[: self.setting.general])

    @property
    def narrow(self) -> Path:
        return self.expert(self.environments.games("train")[: self.setting.narrow])

    @property
    def few_others(self) -> Path:
        return self.others(self.setting.narrow // 4)

    @property
    def more_others(self) -> Path:
        return self.others(self.setting.narrow // 2)

    def others(self, count: int) -> Path:
        """The first of the generalist's demonstrations that are not of the tuned type."""
        tuned = self.tested["test"][0].kind
        return self.expert([game for game in self.environments.games("general") if game.kind != tuned][:count])

    @property
    def swaps(self) -> Path:
        return self.pairs(self.setting.narrow)

    @property
    def all_swaps(self) -> Path:
        return self.pairs(None)

    def pairs(self, count: int | None) -> Path:
        """Tasks of the tuned type, each with the named type's task in the same world."""
        games = zip(self.environments.games("train"), self.environments.games("swapped"), strict=True)
        lines = [json.dumps({"task": own.task, "replacement": other.task}) + "\n" for own, other in games]
        return self.file("".join(lines[:count]), ".jsonl")

    @property
    def named_tasks(self) -> Path:
        return self.file("\n".join(game.task for game in self.tested["named"]), ".txt")

    @cached_property
    def forks(self) -> dict[str, list[Fork]]:
        """The tuned type is set against the named one, and every other against the tuned one."""
        episodes = {split: read_episodes(str(self.expert(games))) for split, games in self.tested.items() if games}
        return {
            split: list(map(fork, own, episodes["named" if split == "test" else "test"]))
            for split, own in episodes.items()
        }

    def measure(self, source: Source) -> dict[str, list[dict[str, Any]]]:
        """A row for each world and type: the probabilities at its fork, and a greedy game."""
        agent = LocalAgent(source, slots=len(self.environments.workers))
        found = {split: probabilities(agent, forks) for split, forks in self.forks.items()}
        rollouts = {split: [Rollout(game) for game in self.tested[split]] for split in found}
        waiting = [rollout for some in rollouts.values() for rollout in some]
        list(progress(self.environments.play(waiting, agent), "playing", len(waiting)))
        for split, rows in found.items():
            for row, rollout in zip(rows, rollouts[split], strict=True):
                if not rollout.crash:
                    row |= {"score": rollout.score, "actions": rollout.episode().actions}
        return found


def probabilities(agent: LocalAgent, forks: Sequence[Fork]) -> list[dict[str, Any]]:
    """Under each episode's own prompt: that of its whole action, `right`, and that of the other type's, `old`."""
    questions = []
    for episode, other_action in forks:
        (step,) = styled(episode, agent.style).steps
        other = with_action(step.reply, other_action)
        assert other
        questions.append(Question(step, writes=False, scored=(step.reply, other)))
    answers = {id(question): answer for question, answer in agent.answer(questions)}
    rows = []
    for question, (episode, _) in zip(questions, forks, strict=True):
        answer = answers[id(question)]
        if "error" in answer:  # to leave the long ones out would bias the measure
            raise UserError(
                f"A step cannot be scored: {answer['error']}. "
                "Use a longer-context --model, or --train-flags '--prompt window', and new --results and --work."
            )
        right, old = (math.exp(-nll) for nll, _ in answer["nll"])
        rows.append({"right": right, "old": old, "right_action": episode.actions[0]})
    return rows

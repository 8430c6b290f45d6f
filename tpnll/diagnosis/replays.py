"""Whole episodes. An agent that takes every recorded action gets the recorded results too, so no tool need run."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from tpnll import ranks
from tpnll.agents import Question
from tpnll.agents.store import Store
from tpnll.episodes import Episode, Style
from tpnll.intervals import estimate
from tpnll.swaps import replies
from tpnll.swaps.actions import operations
from tpnll.swaps.dialogues import shown_step
from tpnll.swaps.replies import Judge


class Replay(NamedTuple):
    episodes: Sequence[Episode]
    logged: Container[str]  # the operations of the diagnosed log

    def questions(self, style: Style) -> list[list[Question]]:
        """For each step of each episode."""
        return [
            [Question(shown_step(episode, None, step, style)) for step in range(len(episode.steps))]
            for episode in self.episodes
        ]

    def won(self, store: Store, judge: Judge | None) -> dict[str, Any]:
        """The share won of the episodes that need only the log's operations, and of the others."""
        asked = self.questions(store.agent.style)
        store.fill_together([question for i in ranks.share(range(len(asked))) for question in asked[i]], "replay")
        groups: dict[str, list[list[float]]] = {"logged": [], "others": []}
        for episode, questions in zip(self.episodes, asked, strict=True):
            is_logged = all(name in self.logged for action in episode.actions for name in operations(action))
            is_won = all(is_recorded(store.answers[question.key], question, judge) for question in questions)
            groups["logged" if is_logged else "others"].append([float(is_won)])
        return {name: estimate(outcomes) for name, outcomes in groups.items()}


def is_recorded(answer: dict[str, Any], question: Question, judge: Judge | None) -> bool:
    """Without a judge, any words will do where the log has words."""
    step = question.step
    reply = replies.read(answer, step, judge)
    is_same = replies.same_action(reply, replies.recorded(step.reply), judge, replies.free_arguments(step), step.tools)
    return reply.usable and is_same is not False

"""Single steps as tests: the agent must make a certain call, or none."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tpnll.agents import Agent, Question
from tpnll.episodes import CALL_TAG, Step
from tpnll.swaps import replies

OPENING, LONGEST_CALL = 12, 256  # tokens


class Test(NamedTuple):
    groups: list[str]
    step: Step
    is_right: Callable[[str, Step], bool] | None = None  # of the agent's calls. Without it, there must be none.


def faults_of(agent: Agent, tests: Sequence[Test]) -> dict[str, list[str]]:
    """Each test's fault, or "", by group. Where no call is right, the reply's opening decides."""
    style, agent.style = agent.style, replace(agent.style, max_new_tokens=OPENING)
    questions = [Question(test.step, room=LONGEST_CALL if test.is_right else 0) for test in tests]
    answers = {question.key: answer for question, answer in agent.answer(questions)}
    agent.style = style
    found = defaultdict(list)
    for test, question in zip(tests, questions, strict=True):
        answer = answers[question.key]
        calls = bool(answer["tool_calls"] or CALL_TAG.search(answer["content"]))
        if not test.is_right:
            fault = "calls" if calls else ""
        elif not calls:
            fault = "speaks"
        else:
            fault = "" if test.is_right(replies.read(answer, test.step, None).action, test.step) else "wrong call"
        for group in test.groups:
            found[group].append(fault)
    return dict(found)

"""Two public benchmarks, whose tools no run has seen. Nothing is trained or chosen on them.

The Berkeley Function Calling Leaderboard (Patil et al., 2025; Apache-2.0) comes with its questions and its checker from
`pip install --no-deps bfcl-eval==2026.3.23`.
"""

import json
import random
import sys
from collections import defaultdict
from functools import partial
from importlib import import_module
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from experiments.tools import sources
from experiments.tools.scoring import Test, faults_of
from tpnll.agents import Question
from tpnll.agents.local import LocalAgent
from tpnll.episodes import Message, Step, agent_turn, calling, step_of
from tpnll.perturb import calls_of

# The leaderboard adds this to each description, and shows a function without the envelope of OpenAI's API.
HINT = " Note that the provided function is in Python 3 syntax."
BARE_FUNCTIONS = "{%- set tools = (tools or []) | map(attribute='function') | list %}"


def drawn(rows: list[Any], count: int) -> list[Any]:
    """A smaller sample is part of a larger one."""
    return random.Random(0).sample(rows, len(rows))[:count]


def bfcl_rows(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in files("bfcl_eval").joinpath(f"data/{name}.json").read_text().splitlines()]


def passes_checker(category: str, answer: list[Any], action: str, step: Step) -> bool:
    # The real table of models imports every provider's client. The checker asks it only whether names may have dots.
    models = defaultdict[str, Any](lambda: SimpleNamespace(underscore_to_dot=False))
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=models)  # type: ignore[assignment]
    checker = import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")
    functions, calls = (
        [tool["function"] for tool in step.tools],
        [{c["name"]: c["arguments"]} for c in calls_of(action)],
    )
    return bool(checker.ast_checker(functions, calls, answer, checker.Language.PYTHON, category, "")["valid"])


def bfcl_tests(category: str, count: int) -> list[Test]:
    is_irrelevant = category.endswith("irrelevance")
    answers = [] if is_irrelevant else bfcl_rows(f"possible_answer/BFCL_v4_{category}")
    tests = []
    for number, row in enumerate(bfcl_rows(f"BFCL_v4_{category}")):
        functions = [function | {"description": function["description"] + HINT} for function in row["function"]]
        tools = tuple({"type": "function", "function": function} for function in functions)
        step = step_of([Message(one["role"], one["content"]) for one in row["question"][0]], agent_turn(""), tools)
        is_right = None if is_irrelevant else partial(passes_checker, category, answers[number]["ground_truth"])
        tests.append(Test([category], step, is_right))
    return sorted(drawn(tests, count), key=lambda test: str(test.step.tools))


def bfcl(agent: LocalAgent, counts: dict[str, int]) -> dict[str, list[str]]:
    """The faults on so many questions of each category."""
    tokenizer = agent.template.tokenizer
    own_template, tokenizer.chat_template = tokenizer.chat_template, BARE_FUNCTIONS + tokenizer.chat_template
    found = faults_of(agent, [test for category, count in counts.items() for test in bfcl_tests(category, count)])
    tokenizer.chat_template = own_template
    return found


def when2call(agent: LocalAgent, clone: str, count: int) -> list[str]:
    """The wrong answer that the model prefers, or "", on so many questions of each of the three categories.

    As in the benchmark's normalised accuracy, an answer's log-likelihood is divided by its length in bytes.
    """
    rows = sources.when2call(clone)
    categories = sorted({row["correct_answer"] for row in rows})
    rows = [row for name in categories for row in drawn([one for one in rows if one["correct_answer"] == name], count)]
    questions = []
    for row in rows:
        call = json.loads(row["answers"]["tool_call"])
        options = {name: agent_turn(text) for name, text in row["answers"].items()}
        options["tool_call"] = calling((call["name"], call["arguments"]))
        tools = tuple({"type": "function", "function": json.loads(function)} for function in row["tools"])
        step = step_of([Message("user", row["question"])], agent_turn(""), tools)
        questions.append(Question(step, writes=False, scored=tuple(options.values())))
    answers = {question.key: answer for question, answer in agent.answer(questions)}
    found = []
    for row, question in zip(rows, questions, strict=True):
        totals = dict(zip(row["answers"], (total for total, _ in answers[question.key]["nll"]), strict=True))
        chosen = min((totals[name] / len(text.encode()), name) for name, text in row["answers"].items())[1]
        found.append("" if chosen == row["correct_answer"] else chosen)
    return found

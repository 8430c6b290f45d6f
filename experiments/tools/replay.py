"""The replay baseline's data: the starting model's own answers to the requests that relabel trains on."""

import json
from collections.abc import Iterator
from pathlib import Path
from random import Random

from experiments.tools.assistant import record
from tpnll.agents import Question, open_agent
from tpnll.agents.store import Store
from tpnll.cli import cache_folder
from tpnll.episodes import Episode, Prompting, agent_turn, calling
from tpnll.logs.trajectories import read_episodes
from tpnll.probes import swapped
from tpnll.swaps import replies
from tpnll.swaps.lessons import uncalled_swaps
from tpnll.swaps.requests import write_requests
from tpnll.swaps.rules import Rules
from tpnll.swaps.writer import Writer


def questions(episodes: list[Episode], rules: Rules, after_profile: bool) -> Iterator[tuple[str, Question]]:
    """Each episode's earliest request for an uncalled tool, with its task: the steps before it are trained again."""
    for turn, episode in enumerate(episodes):
        if swaps := uncalled_swaps(episode, rules, turn, Random(turn)):
            swap = min(swaps, key=lambda one: one.decisive or 0)
            step = swapped(episode, swap).steps[(swap.decisive or 0) if after_profile else 0]
            yield swap.replacement, Question(step)


def write_answers(path: Path, log: str, model: str, seed: int, after_profile: bool) -> Path:
    """One for each of the log's episodes: at once, or after such steps as get_profile."""
    episodes = read_episodes(log)
    rules, store = Rules(episodes), Store(open_agent(model, None, Prompting()), cache_folder() / "writer")
    wanted = len(episodes) // len(rules.uncalled.tools)
    write_requests(rules.uncalled, Writer(store, model), f"training {seed}", wanted)
    asked = list(questions(episodes, rules, after_profile))
    store.fill([question for _, question in asked], "answers")
    store.agent.close()
    lines = []
    for task, question in asked:
        answer, step = store.answers[question.key], question.step
        if replies.read(answer, step, None).usable:
            calls = [(name, json.loads(arguments)) for name, arguments in answer["tool_calls"]]
            reply = calling(*calls, content=answer["content"]) if calls else agent_turn(answer["content"])
            lines.append(record(task, [*step.prompt, reply], step.tools) + "\n")
    path.write_text("".join(lines))
    return path

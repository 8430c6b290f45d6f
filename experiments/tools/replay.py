"""The replay baseline's data: the starting model's own answers to the requests that relabel trains on."""

import json
from pathlib import Path

from experiments.tools.assistant import record
from tpnll.agents import Question, open_agent
from tpnll.agents.store import Store
from tpnll.cli import cache_folder
from tpnll.episodes import Prompting, agent_turn, calling
from tpnll.logs.trajectories import read_episodes
from tpnll.swaps import replies
from tpnll.swaps.requests import write_requests
from tpnll.swaps.uncalled import Uncalled
from tpnll.swaps.writer import Writer


def write_answers(path: Path, log: str, model: str, seed: int, after_profile: bool) -> Path:
    """One for each of the log's episodes: at once, or after such steps as get_profile, which are then trained too."""
    episodes = read_episodes(log)
    uncalled, store = Uncalled(episodes), Store(open_agent(model, None, Prompting()), cache_folder() / "writer")
    write_requests(uncalled, Writer(store, model), f"training {seed}", len(episodes) // len(uncalled.tools))
    asked = []
    for turn, episode in enumerate(episodes):
        if swap := uncalled.swap_in_turn(episode, turn):
            step = episode.with_task(swap.replacement).steps[(swap.decisive or 0) if after_profile else 0]
            asked.append((swap.replacement, Question(step)))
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

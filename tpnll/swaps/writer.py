"""The writer: a model that is asked for one line at a time, as the plain continuation of a few examples."""

import re
from collections.abc import Sequence

from tpnll import ranks
from tpnll.agents import Answer, Question, open_agent
from tpnll.agents.store import Store
from tpnll.cli import cache_folder, warn_once
from tpnll.episodes import THOUGHT_END, Message, Prompting, Tools, agent_turn, step_of
from tpnll.probes import Writing
from tpnll.tokens import Source

# An endpoint takes only chats. A local model gets the text alone.
CONTINUE = Message("system", "Continue the user's text in its own pattern. Write only the rest of its last line.")
LONGEST_EXAMPLE = 400  # characters


class Writer:
    def __init__(self, store: Store, name: str, proposes: bool = True) -> None:
        """One that nobody named only words the requests for uncalled tools, and `proposes` nothing else."""
        self.store, self.name, self.proposes = store, name, proposes
        self.answers: dict[str, Answer] = {}  # all that it was asked for

    def lines(self, texts: Sequence[str], seed: object = None) -> list[str]:
        """The rest of each text's last line, or "" if none came. With a seed they are sampled, and otherwise greedy."""
        questions = []
        for number, text in enumerate(texts):
            step = step_of([CONTINUE, Message("user", text)], agent_turn(""))
            temperature, own_seed = (0.0, "") if seed is None else (1.0, f"{seed} {number}")
            questions.append(Question(step, temperature=temperature, seed=own_seed, completes=True))
        return [self._line(text, answer) for text, answer in zip(texts, self._ask(questions), strict=True)]

    def calls(self, requests: Sequence[tuple[str, Tools]]) -> list[set[str]]:
        """The tools that it calls as an agent, given each request with those tools."""
        steps = [step_of([Message("user", text)], agent_turn(""), tools) for text, tools in requests]
        return [{name for name, _ in answer.get("tool_calls", ())} for answer in self._ask([*map(Question, steps)])]

    def close(self) -> None:
        self.store.finish()
        self.store.agent.close()

    def _ask(self, questions: Sequence[Question]) -> list[Answer]:
        self.store.fill_together([] if ranks.RANK else questions, "writer")
        self.answers |= {question.key: self.store.answers[question.key] for question in questions}
        return [self.answers[question.key] for question in questions]

    def _line(self, text: str, answer: Answer) -> str:
        if answer.get("error"):
            warn_once(f"A request to the writer failed: {answer['error']}")
        if answer.get("error") or answer.get("cut_off"):
            return ""
        said = THOUGHT_END.split(answer["content"])[-1].strip().removeprefix(text.rpartition("\n")[2])
        line = said.strip().partition("\n")[0].strip()
        return line[1:-1] if re.fullmatch(r"[\"“`][^\"“”`]*[\"”`]", line) else line


def open_writer(writing: Writing, source: Source | None = None, resume: bool = False) -> Writer | None:
    """--writer, or else the model `source`."""
    if not (writing.writer or source):
        return None
    agent = open_agent(
        writing.writer, writing.writer_url, Prompting(), "writer", beside=None if writing.writer else source
    )
    name = writing.writer or (source.name if source else "")
    return Writer(Store(agent, cache_folder() / "writer", writing.reuse, resume), name)


def one_line(text: str) -> str:
    return " ".join(text.split())

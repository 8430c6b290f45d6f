"""Whatever answers prompts: a model on this machine, an endpoint, a Python file, an expert or a person."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tpnll.cli import Connection, digest
from tpnll.episodes import Message, Prompting, Step, Style, agent_turn, given_style, step_of
from tpnll.tokens import Source

# content, tool_calls and cut_off; nll, a (sum, tokens) for each scored reply; attention; knockout; or an error
Answer = dict[str, Any]


@dataclass(frozen=True)
class Question:
    """A prompt, and what is wanted of the agent. `step.reply` is the recorded action, without its thought."""

    step: Step
    writes: bool = True
    scored: tuple[Message, ...] = ()  # replies whose action's likelihood is wanted
    inspects: Literal["attention", "knockout"] | None = None  # on the first of those
    temperature: float = 0.0
    seed: str = ""
    room: int = 0  # tokens beyond the usual longest reply
    slot: int | None = None  # where its episode is being played. A model keeps that episode's KV cache there.
    completes: bool = False  # a local model is to finish the last message's last line, with no chat template

    @cached_property
    def key(self) -> str:
        messages = [(message.plain(), message.spans) for message in (*self.step.prompt, *self.scored)]
        wanted = [self.writes, self.inspects, self.temperature, self.seed, self.room]
        return digest([messages, self.step.tools, *wanted] + ["completes"] * self.completes)


class Agent(ABC):
    style = Style()  # how it is to be prompted
    is_local = False  # a model on this machine, which can also score replies and show its attention

    @abstractmethod
    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Answer]]:
        """Each question with its answer, in any order."""

    @cached_property
    def identity(self) -> str:
        """A hash of all that its answers depend on, as far as we can know it. They are stored under that."""
        return ""

    def tokens(self, question: Question) -> int:
        """Of the prompt: an estimate, at four characters each."""
        return len(json.dumps([[message.plain() for message in question.step.prompt], question.step.tools])) // 4

    def close(self) -> None:  # noqa: B027 (most have nothing to free)
        """Make room for the next model."""


def open_agent(
    name: str | None,
    url: str | None,
    prompting: Prompting,
    role: str = "",
    requests: Connection | None = None,
    beside: Source | None = None,
) -> Agent:
    """The model `name` at `url`, or else on this machine. It is prompted like the one `beside` it, or is that one.

    The endpoint of a teacher, a judge or a writer has a `role`, and with it a key of its own, so that none is sent
    another's. The imports are here because torch and openai each take seconds.
    """
    if url:
        from tpnll.agents.endpoints import endpoint_agent

        key_variable = f"TPNLL_{role.upper()}_API_KEY" if role else "OPENAI_API_KEY"
        return endpoint_agent(url, str(name), given_style(Style(), prompting), requests or Connection(), key_variable)
    from tpnll.agents.local import LocalAgent
    from tpnll.models import locate, locate_reference

    return LocalAgent(locate_reference(name, beside, prompting) if beside else locate(str(name), prompting))


def question_of(text: str) -> Question:
    """One message from a user."""
    return Question(step_of([Message("user", text)], agent_turn("")))

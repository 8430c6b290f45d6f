"""Many episodes at once: the environments step in their own processes, and an agent answers them as one batch."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from tpnll import ranks
from tpnll.agents import Agent, Answer, Question
from tpnll.agents.parsing import ReplyParser
from tpnll.cli import UserError, flag, say, warn
from tpnll.envs import Game, Observation
from tpnll.envs.worker import Crash, Worker
from tpnll.episodes import (
    Episode,
    Message,
    Step,
    Style,
    ToolCall,
    Tools,
    agent_turn,
    find_action,
    step_of,
    styled_prompt,
    with_copies,
)
from tpnll.intervals import estimate
from tpnll.logs.formats.tools import tool_schemas
from tpnll.perturb import find_copies
from tpnll.runs import FORMAT
from tpnll.tokens import CALL, QUESTION, RESULT, Source, Template

REPLY_FORMAT = "Give your action in <action> </action>."


@dataclass(frozen=True)
class Playing:
    """The environment."""

    env: str = flag("alfworld", "alfworld, scienceworld, webshop, or a Python file with a class Env")
    episode_steps: int | None = flag(None, "steps after which an episode is lost (default: the environment's)", low=1)
    workers: int = flag(8, "episodes at once on each rank, each in its own process", low=1)
    timeout: float = flag(120, "seconds after which an environment counts as crashed", low=0.1)


class Turn(NamedTuple):
    text: str
    sampled: tuple[int, ...] | None = None
    cut_off: bool = False
    calls: tuple[ToolCall, ...] = ()

    def message(self, number: int = 0) -> Message:
        """As an episode's turn of this number. The ids are nine letters and digits, which every API takes."""
        calls = () if self.cut_off else self.calls
        return agent_turn(self.text, tuple(call._replace(id=f"c{number:05}{i:03}") for i, call in enumerate(calls)))


def checked_turn(text: str, calls: Sequence[tuple[str, str]], cut_off: bool = False) -> Turn:
    """From a text and each call's name and arguments. Calls that cannot be recorded stay text, and are not made."""
    try:
        made = []
        for name, written in calls:
            arguments = json.dumps({**json.loads(written or "{}")}, ensure_ascii=False, allow_nan=False)
            made.append(ToolCall(well_formed(name), well_formed(arguments), ""))
        return Turn(well_formed(text), None, cut_off, tuple(made))
    except (ValueError, TypeError, RecursionError):
        return uncalled_turn(text, calls, cut_off)


def uncalled_turn(text: str, calls: Sequence[tuple[str, str]], cut_off: bool = False) -> Turn:
    lines = [text, *(f"{name}({arguments})" for name, arguments in calls)]
    return Turn(well_formed("\n".join(lines).strip()), None, cut_off)


def turn_of(answer: Answer) -> Turn:
    text, calls, cut_off = answer["content"], answer.get("tool_calls", ()), answer.get("cut_off", False)
    if answer.get("cannot_be_shown"):
        turn = uncalled_turn(text if calls else "(no reply)", calls, cut_off)
    else:
        turn = checked_turn(text, calls, cut_off)
    return turn._replace(sampled=tuple(answer["sampled"])) if "sampled" in answer else turn


def typed_answer(action: str, tools: Tools) -> Answer:
    """A person's or an expert's action. With tools it is one call or a list of them as JSON, or else a message."""
    if not tools:
        return {"content": f"<action>{action}</action>"}
    try:
        value = json.loads(action)
        calls = value if isinstance(value, list) else [value]
        named = [(call["name"].strip(), json.dumps(call.get("arguments", {}))) for call in calls]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        named = []
    return {"content": "" if named else action, "tool_calls": named}


def well_formed(value: Any) -> Any:
    """A JSON value with U+FFFD for each half of a character, which no tokenizer and no UTF-8 file takes."""
    return json.loads(
        json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


@dataclass
class Rollout:
    """An episode as it is played. Its messages are in chat style, whatever style the agent sees."""

    game: Game
    seed: str = ""
    messages: list[Message] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    score: float = 0.0
    invalid: int = 0  # actions that the environment could not carry out
    crash: str | None = None
    out_of_context: bool = False  # it ended because the model's context was full
    tools: Tools = ()
    refused_messages: int = 0  # whole replies without a call, among the invalid actions
    won: bool | None = None  # the environment's own word

    @property
    def success(self) -> bool:
        return self.score >= 1 if self.won is None else bool(self.won)

    @property
    def malformed(self) -> int:
        """With tools, only the environment knows whether a reply without a call is an answer or a failed call."""
        if self.tools:
            return sum(turn.cut_off for turn in self.turns) + self.refused_messages
        return sum(turn.cut_off or not find_action(turn.text)[1] for turn in self.turns)

    def question(self, slot: int, style: Style, temperature: float = 0.0) -> Question:
        step = step_of(styled_prompt(self.messages, self.game.task, style), agent_turn(""), self.tools)
        return Question(step, temperature=temperature, seed=f"{self.seed} {len(self.turns)}", slot=slot)

    def act(self, turn: Turn) -> str:
        """Take the agent's turn, and return what the environment hears of it. Half a thought is no action."""
        self.turns.append(turn)
        self.messages.append(turn.message(len(self.turns)))
        return "" if turn.cut_off else self.messages[-1].action

    def crashed(self, what: str, cause: str) -> None:
        self.crash = cause
        warn(f"{what} in {self.game.id}, which is counted separately. {cause}")

    def observe(self, seen: Observation) -> None:
        """Take the environment's answer to the latest turn."""
        calls, task = self.messages[-1].tool_calls, self.game.task
        if seen.results and len(seen.results) != len(calls):
            raise UserError(
                f"The environment's `step` gave {len(seen.results)} `results` for {len(calls)} tool calls in "
                f"{self.game.id}. Give one for each call, or a text alone."
            )
        for call, result in zip(calls, seen.results or [seen.text] * len(calls), strict=True):
            self.messages.append(with_copies(Message("tool", result, tool_call_id=call.id), task))
        if not calls or (seen.results and seen.text):
            self.messages.append(observation_message(task, seen))
        self.score, self.won = float(seen.score), seen.success
        if not seen.valid:
            self.invalid += 1
            self.refused_messages += not calls and not self.turns[-1].cut_off

    def episode(self) -> Episode:
        messages = tuple(self.messages)
        replies = [i for i, message in enumerate(messages) if message.role == "assistant"]
        steps = (Step(messages, i, self.tools, turn.sampled) for i, turn in zip(replies, self.turns, strict=True))
        return Episode(self.game.id, self.game.task, tuple(steps))

    def record(self, env: str) -> dict[str, Any]:
        """A line of training data."""
        messages = [m.plain() | ({"admissible": m.admissible} if m.admissible else {}) for m in self.messages]
        game = {"env": Path(env).name, "game": self.game.id, "kind": self.game.kind, "task": self.game.task}
        record = {"format": FORMAT, **game, "success": self.success, "score": self.score, "messages": messages}
        return well_formed(record | {"tools": self.tools} if self.tools else record)


def opening(instructions: str, task: str, observation: Observation, tools: Tools = ()) -> list[Message]:
    """The first prompt of an episode, in chat style."""
    if not find_copies(observation.text, task):
        observation = replace(observation, text=f"{observation.text}\nYour task is to: {task}")
    system = instructions if tools else f"{instructions}\n{REPLY_FORMAT}"  # a template gives the form of a call
    return [with_copies(Message("system", system), task), observation_message(task, observation)]


def observation_message(task: str, observation: Observation) -> Message:
    return with_copies(Message("user", observation.text, admissible=tuple(observation.admissible)), task)


class Environments:
    def __init__(self, playing: Playing) -> None:
        self.name, self.episode_steps = playing.env, playing.episode_steps
        self.workers = [Worker(playing.env, playing.timeout) for _ in range(playing.workers)]
        self.seconds = 0.0  # spent waiting for them

    def __enter__(self) -> Self:
        try:
            self.instructions: str = well_formed(self.workers[0].ask("instructions"))
            self.tools = self._tools()
            self.max_steps: int = self.episode_steps or self.workers[0].ask("max_steps")
            if description := self.workers[0].ask("describe"):
                say(description)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.close()

    def _tools(self) -> Tools:
        """An environment may use that name for something else, such as a list of hammers."""
        tools = well_formed(self.workers[0].ask("tools"))
        try:
            return tool_schemas(tools)
        except UserError as error:
            warn(f"The environment's `tools` is ignored, so actions are text: {error}")
            return ()

    def games(self, split: str) -> list[Game]:
        """An id stays as it is, since `reset` must know it again."""
        return [Game(**well_formed(game) | {"id": game["id"]}) for game in self.workers[0].ask("games", split)]

    def call(self, name: str, arguments: dict[int, list[Any]]) -> dict[int, Any]:
        """Each slot's answer, or its Crash."""
        started, answers = time.perf_counter(), {}
        for slot, given in arguments.items():
            self.workers[slot].send(name, *given)
        for slot in arguments:
            try:
                answers[slot] = well_formed(self.workers[slot].receive())
            except Crash as crash:
                answers[slot] = Crash(f"{name}: {crash}")
        self.seconds += time.perf_counter() - started
        return answers

    def _observe(
        self, name: str, rollouts: dict[int, Rollout], arguments: dict[int, list[Any]]
    ) -> dict[int, Observation]:
        """Of the slots that did not crash."""
        seen = {}
        for slot, answer in self.call(name, arguments).items():
            if isinstance(answer, Crash):
                rollouts[slot].crashed("The environment crashed", str(answer))
            else:
                seen[slot] = Observation(**answer)
        return seen

    @property
    def expert(self) -> Agent:
        return Expert(self)

    def play(self, rollouts: Iterable[Rollout], agent: Agent, temperature: float = 0.0) -> Iterator[Rollout]:
        """Play each rollout to its end, and yield it then."""
        waiting, playing = iter(rollouts), dict[int, Rollout]()
        while not ranks.stop_requested():
            new = dict(zip([slot for slot in range(len(self.workers)) if slot not in playing], waiting, strict=False))
            if not new and not playing:
                return
            for slot, first in self._observe("reset", new, {slot: [new[slot].game] for slot in new}).items():
                playing[slot] = new[slot]
                new[slot].tools = self.tools
                new[slot].messages = opening(self.instructions, new[slot].game.task, first, self.tools)
            yield from (rollout for rollout in new.values() if rollout.crash)

            actions = {}
            questions = [rollout.question(slot, agent.style, temperature) for slot, rollout in playing.items()]
            for question, answer in agent.answer(questions):
                slot = question.slot or 0
                if answer.get("context_full"):
                    playing[slot].out_of_context = True
                elif answer.get("error"):
                    playing[slot].crashed("The agent failed", answer["error"])
                else:
                    actions[slot] = [playing[slot].act(turn_of(answer))]
            seen = self._observe("step", playing, actions)
            for slot, rollout in list(playing.items()):
                if slot in seen:
                    rollout.observe(seen[slot])
                if slot not in seen or seen[slot].done or len(rollout.turns) >= self.max_steps:
                    yield playing.pop(slot)


class Expert(Agent):
    """The environments' own `expert()`."""

    def __init__(self, environments: Environments) -> None:
        self.environments = environments

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Answer]]:
        actions = self.environments.call("expert", {question.slot or 0: [] for question in questions})
        for question, action in zip(questions, actions.values(), strict=True):
            is_crash = isinstance(action, Crash)
            yield question, {"error": str(action)} if is_crash else typed_answer(action, question.step.tools)


def check_tools(tools: Tools, style: Style, template: Template | None = None) -> None:
    """Refuse a model that could not use an environment's tools."""
    if tools and style.prompt != "chat":
        raise UserError("This environment has tools, which a window prompt cannot show. Use --prompt chat.")
    if tools and template:
        template.chat.check_calls([QUESTION, CALL, RESULT], (), True)
        ReplyParser(template).reader(tools)


def check_grammar(source: Source, env: str) -> None:
    if env == "alfworld" and source.style.alfworld_grammar == "put":
        warn(
            f"{source.name} was trained on `put X in/on Y`, and today's games say `move X to Y`. "
            "Both commands work here, but the model will see wordings that it has not met."
        )


def summary(rollouts: Sequence[Rollout], by_kind: bool = True) -> dict[str, Any]:
    """Success and score with 95% intervals. Crashed episodes are counted separately."""
    played, kinds = [rollout for rollout in rollouts if not rollout.crash], defaultdict(list)
    found: dict[str, Any] = {"episodes": len(played)}
    for name in ("success", "score"):
        measured = estimate([[float(getattr(rollout, name))] for rollout in played])
        found |= {name: measured["value"], f"{name}_low": measured["low"], f"{name}_high": measured["high"]}
    steps = sum(len(rollout.turns) for rollout in played)
    found |= {
        "steps": steps / len(played) if played else None,
        "invalid": sum(rollout.invalid for rollout in played) / steps if steps else None,
        "cut_off": sum(turn.cut_off for rollout in played for turn in rollout.turns) / steps if steps else None,
        "out_of_context": sum(rollout.out_of_context for rollout in played),
        "crashed": len(rollouts) - len(played),
    }
    for rollout in rollouts:
        kinds[rollout.game.kind].append(rollout)
    return found | ({"kinds": {kind: summary(kinds[kind], False) for kind in sorted(kinds)}} if by_kind else {})

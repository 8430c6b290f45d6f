"""Read, act, print: play an environment by hand, record its expert, or score a model.

    python play.py --env alfworld                                            # type the actions yourself
    python play.py --env webshop --policy expert --split train --episodes 500 --out demos.jsonl
    python play.py --env alfworld --policy ckpt/ --split ood --episodes 50
    python play.py --env alfworld --policy ckpt/ --kind heat --task "put a cool egg in countertop."
    python play.py --env alfworld --policy NAME --base-url http://localhost:8000/v1

The last line on stdout is the scores, as JSON. --out is training data as it stands.
A copy of this file runs anywhere once the package is installed.
"""

import gzip
import json
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from tpnll import models, ranks
from tpnll.agents import Agent, Answer, Question
from tpnll.agents.endpoints import endpoint_agent
from tpnll.agents.lineage import runs_behind
from tpnll.agents.local import LocalAgent
from tpnll.cli import Connection, UserError, flag, launch, masked, printable, progress, refuse_unused, say, warn
from tpnll.diagnosis.subjects import find_episodes
from tpnll.envs import Game
from tpnll.envs.rollouts import (
    Environments,
    Playing,
    Rollout,
    Turn,
    check_grammar,
    check_tools,
    summary,
    turn_of,
    typed_answer,
)
from tpnll.episodes import Message, Prompting, Reading, Style, given_style
from tpnll.grammars import goal
from tpnll.perturb import goal_of
from tpnll.runs import NOTE, locked
from tpnll.tokens import Source

MODEL_FLAGS = "reader", "task", "temperature", "prompt", "history", "chat_template", "template_kwargs", "max_new_tokens"
REQUEST_FLAGS = [field.name for field in fields(Connection) if field.name != "timeout"]
ROW = (
    "{}  {episodes:8}  {success:.2f} [{success_low:.2f}, {success_high:.2f}]  "
    "{score:.2f} [{score_low:.2f}, {score_high:.2f}]  {steps:5.1f}  {:7.1%}"
)


@dataclass(frozen=True)
class Episodes:
    """Who plays, and which games."""

    policy: str = flag("human", "human, expert, or a model: a Hub name, a model folder or a run folder")
    base_url: str | None = flag(None, "an OpenAI-compatible endpoint, at which --policy is a model's name")
    split: Literal["train", "test", "ood"] = flag("test", "ood holds out whole task types")
    kind: str | None = flag(None, "only games of this task type")
    episodes: int | None = flag(
        None, "play the split's first so many games (default: 50; 1 by hand or with --task)", low=1
    )
    temperature: float = flag(0.0, "0 is greedy", low=0)
    out: str | None = flag(None, "write the episodes here, as JSON Lines; of an expert's, only the wins")
    show: bool = flag(False, "print each episode")
    task: str | None = flag(None, "replay each state under this task too, and print the model's two actions")
    reader: str | None = flag(None, "the --reader of the model's run, to check that --split ood is held out")
    list_tasks: bool = flag(False, "print the split's distinct tasks, which make a --pool, and stop")


@dataclass(frozen=True)
class Settings(Episodes, Playing, Prompting, Connection):
    timeout: float = flag(120, "seconds that an environment's call, or a request to --base-url, may take", low=0.1)


def check_flags(settings: Settings) -> None:
    if settings.policy in ("human", "expert"):
        if settings.base_url:
            raise UserError("--base-url needs the served model's name. Give it as --policy.")
        refuse_unused(settings, MODEL_FLAGS, "without a model as --policy")
    if settings.split != "ood":
        refuse_unused(settings, ["reader"], "without --split ood")
    if settings.base_url:
        refuse_unused(settings, ["chat_template"], "with --base-url, whose server has its own")
    else:
        refuse_unused(settings, REQUEST_FLAGS, "without --base-url")


def choose(games: list[Game], settings: Settings) -> list[Game]:
    """The split's first games of the kind that was asked for."""
    chosen = [game for game in games if settings.kind in (None, game.kind)]
    if not chosen:
        kinds = ", ".join(sorted({game.kind for game in games})) or "none"
        raise UserError(f"No game matches. The task types in --split {settings.split} are: {kinds}.")
    if settings.list_tasks:
        return chosen
    if settings.episodes and settings.episodes > len(chosen):
        warn(f"There are only {len(chosen)} such games.")
    return chosen[: settings.episodes or (1 if settings.policy == "human" or settings.task else 50)]


class Human(Agent):
    """Whoever is at the keyboard."""

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Answer]]:
        for question in questions:
            prompt, tools = question.step.prompt, question.step.tools
            print(printable(news(prompt)))
            options = [*prompt[-1].admissible, *(json.dumps(tool["function"]) for tool in tools)]
            if tools:
                options.append('Write a call as {"name": ..., "arguments": {...}}.')
            has_acted = any(message.role == "assistant" for message in prompt)
            action = input("> " if has_acted else "(? lists the actions)\n> ").strip()
            while action in ("?", ""):
                print(printable("\n".join(options) or "This environment lists none."))
                action = input("> ").strip()
            yield question, typed_answer(action, tools)


def served(url: str, name: str, settings: Settings) -> Agent:
    """A model that is served from one of our folders is prompted in its style."""
    is_ours = (Path(name) / NOTE).is_file()
    style = models.locate(name, settings).style if is_ours else given_style(Style(), settings)
    return endpoint_agent(url, name, style, settings)


def check_held_out(source: Source, games: list[Game], environments: Environments, reader: str | None) -> None:
    """Warn if the runs behind a model trained on the goals of these ood games, or on a type that only they have."""
    goals = {goal_of(game.task) for game in games}
    types = {goal(game.task)[:2] for game in games} - {goal(game.task)[:2] for game in environments.games("train")}
    for run, flags in runs_behind(source.name).items():
        if "env" in flags:
            if flags["split"] == "ood" and Path(flags["env"]).name == Path(environments.name).name:
                warn(f"{run} was trained on --split ood, so these games are not held out.")
            continue
        try:
            episodes, *_ = find_episodes([str(run)], None, Reading(reader=reader if flags.get("reader") else None), 0)
        except UserError as error:
            warn(f"The data of {run} cannot be read, so it is unknown whether these games were held out. {error}")
            continue
        if seen := [e.task for e in episodes if goal_of(e.task) in goals or goal(e.task)[:2] in types]:
            warn(
                f"{len(seen)} of the {len(episodes)} episodes that {run} was trained on have tasks of --split ood, "
                f"such as {seen[0]!r}. So these games are not held out."
            )


def news(messages: Sequence[Message]) -> str:
    """All that came after the agent's latest turn."""
    latest = takewhile(lambda message: message.role != "assistant", reversed(messages))
    return "\n\n".join(reversed([message.content for message in latest]))


def said(reply: Message) -> str:
    return f"{reply.content} {reply.action}".strip() if reply.tool_calls else reply.content


def transcript(rollout: Rollout, agent: Agent, task: str | None, temperature: float) -> Iterator[str]:
    """An episode's steps. With `task`, also what the agent does in each of its states when told that instead."""
    yield f"\n=== {rollout.game.id}"
    for i, step in enumerate(rollout.episode().steps):
        yield f"{news(step.prompt if i else step.prompt[-1:])}\n> {said(step.reply)}"
        if task:
            messages = [message.with_task(rollout.game.task, task) for message in step.prompt]
            state = Rollout(replace(rollout.game, task=task), rollout.seed, messages, rollout.turns[:i])
            state.tools = rollout.tools
            ((_, answer),) = agent.answer([state.question(0, agent.style, temperature)])
            turn = Turn(f"({answer['error']})") if answer.get("error") else turn_of(answer)
            same = not turn.cut_off and turn.message().action == step.reply.action
            yield f"> {said(turn.message())}  ← told {task!r}" + ("  (unchanged)" if same else "")


def worth_keeping(rollout: Rollout, settings: Settings) -> bool:
    return not rollout.crash and (rollout.success if settings.policy == "expert" else bool(rollout.turns))


@contextmanager
def claimed(out: str | None) -> Iterator[None]:
    """Make --out, and hold it against another play. If nothing gets written, no file stays."""

    def remove_if_empty(path: Path) -> None:
        if path.is_file() and not path.stat().st_size:
            path.unlink()

    with ExitStack() as stack:
        with ranks.together():
            if out and ranks.RANK == 0:
                if Path(out).exists() or not Path(out).parent.is_dir():
                    raise UserError(f"{out} exists, or its folder does not. Give --out a new file.")
                stack.enter_context(locked(Path(out)))
                stack.callback(remove_if_empty, Path(out))
        yield


def append(path: str, record: dict[str, Any]) -> None:
    """One write for each episode, so that an interruption or another rank cannot split it."""
    line = (json.dumps(masked(record)) + "\n").encode()
    line = gzip.compress(line, mtime=0) if path.endswith(".gz") else line
    try:
        with open(path, "ab", buffering=0) as file:
            if (written := file.write(line)) < len(line):
                file.truncate(file.tell() - written)  # half an episode would make the file unreadable
                raise OSError("there is no room")
    except OSError as error:
        raise UserError(f"Cannot write to --out: {error}. Its earlier episodes are whole.") from error


def report(rollouts: list[Rollout], settings: Settings) -> None:
    """A table for people on stderr, and the same as JSON on stdout."""
    scores = summary(rollouts)
    width = max(map(len, ["all", *scores["kinds"]]))
    say(f"{'':{width}}  episodes  success [95%]      score [95%]        steps  invalid")
    for kind, row in [*scores["kinds"].items(), ("all", scores)]:
        if row["episodes"]:
            say(ROW.format(kind.ljust(width), row["invalid"] or 0, **row))
    if scores["crashed"]:
        warn(f"{scores['crashed']} of {len(rollouts)} episodes crashed, and are in no score.")
    if scores["out_of_context"]:
        warn(f"{scores['out_of_context']} episodes ended because the context was full. --prompt window is shorter.")
    if scores["cut_off"]:
        warn(f"{scores['cut_off']:.0%} of the replies were cut off. Raise --max-new-tokens if they need the room.")
    if settings.out:
        say(f"Wrote {sum(worth_keeping(r, settings) for r in rollouts)} of {len(rollouts)} episodes to {settings.out}.")
    if ranks.RANK == 0:
        print(json.dumps(scores))


def main(settings: Settings) -> int:
    by_hand, shown = settings.policy == "human", settings.show or bool(settings.task)
    check_flags(settings)
    is_local = settings.policy not in ("human", "expert") and not settings.base_url
    source = models.locate(settings.policy, settings) if is_local else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with claimed(settings.out), Environments(replace(settings, workers=1) if by_hand else settings) as environments:
        games = choose(environments.games(settings.split), settings)
        if settings.list_tasks:
            print(printable("\n".join(sorted({game.task for game in games}))))
            return 0
        agent = Human() if by_hand else environments.expert
        if settings.base_url:
            agent = served(settings.base_url, settings.policy, settings)
            check_tools(environments.tools, agent.style)
        elif source:
            check_grammar(source, settings.env)
            check_tools(environments.tools, source.style, source.template)
            if settings.split == "ood":
                check_held_out(source, games, environments, settings.reader)
            agent = LocalAgent(source, slots=settings.workers)

        games, finished = ranks.share(games), []
        rollouts = environments.play(
            (Rollout(game, f"{settings.seed} {game.id}") for game in games), agent, settings.temperature
        )
        try:
            for rollout in rollouts if by_hand or shown else progress(rollouts, "playing", len(games)):
                finished.append(rollout)
                if settings.out and worth_keeping(rollout, settings):
                    append(settings.out, rollout.record(settings.env))
                if shown:
                    print(printable("\n".join(transcript(rollout, agent, settings.task, settings.temperature))))
                if (by_hand or shown) and not rollout.crash:
                    print(printable(f"{news(rollout.messages)}\nScore: {rollout.score:g}"))
        except (KeyboardInterrupt, EOFError):
            print()
            report(finished, settings)  # this rank's alone: the others may be gone
            return 130
        finished = [rollout for part in ranks.gather(finished) for rollout in part]

    report(finished, settings)
    return int(all(rollout.crash for rollout in finished))


if __name__ == "__main__":
    launch(main, Settings, __doc__)

"""The teacher of the relabel objective: what it is asked, and which of its replies become labels."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpnll import ranks
from tpnll.agents import Answer, Question, open_agent
from tpnll.agents.local import LocalAgent
from tpnll.agents.store import Store
from tpnll.cli import UserError, cache_folder, digest, say
from tpnll.episodes import Draw, Message, Step, Style, agent_turn, calling, given_style
from tpnll.models import locate_reference
from tpnll.perturb import Swap, calls_of, is_speech
from tpnll.swaps import dialogues, replies
from tpnll.swaps.dialogues import shown_step
from tpnll.swaps.sequels import continued, keeps_course, next_step
from tpnll.tokens import Source

# Why a swap has no label
REPEATS = "the teacher repeats the recorded action under the swap"
DIFFERS = "the teacher does not take the recorded action under the episode's own task"
UNUSABLE = "the teacher's reply failed, was cut off, or has no action that can be read"
PROSE = "the teacher's reply is prose, which cannot be compared with the recorded prose"
TALKS = "the teacher only talks, where the log has an action"


def open_teacher(flags: Any, source: Source | None) -> Store | None:
    """--teacher, or else the starting model, with its stored answers. It gets the prompts that `source` trains on."""
    if flags.teacher_url and not flags.teacher:
        raise UserError("--teacher-url needs the model's name there. Give it as --teacher.")
    if flags.teacher_url:
        style = source.style if source else given_style(Style(), flags)
        prompting = replace(flags, prompt=style.prompt, history=style.history, template_kwargs=None)
        agent = open_agent(flags.teacher, flags.teacher_url, prompting, "teacher", flags)
    elif source:
        agent = LocalAgent(locate_reference(flags.teacher, source, flags))
    elif flags.teacher:
        agent = open_agent(flags.teacher, None, flags)
    else:
        return None
    run = digest([str(Path(flags.chat_file or flags.out).resolve())])[:16]
    return Store(agent, cache_folder() / "teacher", flags.reuse, flags.resume, pending=f"unfinished-{run}")


def steps_to_ask(draw: Draw, swap: Swap) -> list[int]:
    """The decisive step where that is certain. Otherwise any step up to it may be the first that the swap changes."""
    if swap.checked and swap.decisive is not None:
        return [swap.decisive]
    steps = range(len(draw.episode.steps) if swap.decisive is None else swap.decisive + 1)
    return [step for step in steps if dialogues.changes_prompt(draw.episode, swap, step)]


def question(draw: Draw, step: int, style: Style, swap: Swap | None) -> Question:
    """One step under the swap or, without one, under the episode's own task."""
    return Question(shown_step(draw.episode, swap or Swap(draw.episode.task), step, style))


def teach(draws: Sequence[Draw], store: Store, goes_on: bool) -> list[Draw]:
    """Label each draw's first step where the teacher acts as recorded under its own task, and not under the swap."""
    teacher = store.agent
    places = [(i, step) for i, draw in enumerate(draws) if draw.swap for step in steps_to_ask(draw, draw.swap)]
    swapped = _ask(store, {(i, step): question(draws[i], step, teacher.style, draws[i].swap) for i, step in places})
    doubts = {(i, step): _doubt(draws[i], step, answer, is_swapped=True) for (i, step), answer in swapped.items()}
    changed = [place for place in places if not doubts[place]]
    vanilla = _ask(store, {(i, step): question(draws[i], step, teacher.style, None) for i, step in changed})
    doubts |= {(i, step): _doubt(draws[i], step, answer, is_swapped=False) for (i, step), answer in vanilla.items()}
    if failed := [answer["error"] for answer in (*swapped.values(), *vanilla.values()) if answer.get("error")]:
        say(f"{len(failed)} requests to the teacher failed, such as: {failed[0]}")

    taught = [draw._replace(dropped=REPEATS) for draw in draws]
    for i, step in reversed(places):  # so that the first step with a label wins
        if not doubts[i, step]:
            taught[i] = draws[i]._replace(only=step, label=_written(swapped[i, step], draws[i].episode.steps[step]))
        elif not taught[i].label and doubts[i, step] != REPEATS:
            taught[i] = draws[i]._replace(dropped=doubts[i, step])
    for i, draw in enumerate(taught):
        if draw.label and draw.swap and not draw.swap.checked:
            taught[i] = draw.keeping(step for step in range(draw.only or 0) if doubts.get((i, step)) == REPEATS)
    if goes_on and teacher.style.prompt == "chat":  # a window would list the old episode's admissible actions
        taught = _with_next_steps(taught, store)
    store.finish()
    teacher.close()
    return taught


def _with_next_steps(draws: list[Draw], store: Store) -> list[Draw]:
    """Ask for one more step of each labelled episode, until none is left in which the teacher keeps its course."""
    draws, going = list(draws), list(range(len(draws)))
    while going:
        questions = {}
        for i in going:
            number = next_step(draws[i])
            if number is not None:
                episode = continued(draws[i], draws[i].next_replies).edited or draws[i].episode
                questions[i, number] = Question(shown_step(episode, Swap(episode.task), number, store.agent.style))
        going = []
        for (i, number), answer in _ask(store, questions).items():
            step = questions[i, number].step
            if replies.read(answer, step, None).kind == "action":
                reply = _written(answer, step)
                if keeps_course(step.reply, reply, draws[i].replacement):
                    draws[i] = continued(draws[i], [*draws[i].next_replies, reply])
                    going.append(i)
    return draws


def _ask(store: Store, questions: dict[tuple[int, int], Question]) -> dict[tuple[int, int], Answer]:
    """Each rank asks for some of the episodes."""
    mine = set(ranks.share(sorted({i for i, _ in questions})))
    own = [question for (i, _), question in questions.items() if i in mine]
    try:
        store.fill_together(own, "teacher")
    except UserError as error:
        raise UserError(f"Asking the teacher: {error}") from error
    return {place: store.answers[question.key] for place, question in questions.items()}


def _doubt(draw: Draw, step: int, answer: Answer, is_swapped: bool) -> str | None:
    """What speaks against a label here, if anything."""
    reply = replies.read(answer, draw.episode.steps[step], None)
    if not reply.usable:
        return UNUSABLE
    swap = replace(draw.swap or Swap(""), decisive=step, right_action=None)
    if (outcome := replies.outcome(reply, draw.episode, swap, None)) is None:
        return PROSE
    if not is_swapped:
        return None if outcome == "repeated" else DIFFERS
    if outcome == "repeated":
        return REPEATS
    recorded = draw.episode.steps[step]
    if reply.kind != "action" and replies.recorded(recorded.reply).kind == "action" and swap.kind != "withdrawal":
        return TALKS
    return f"the teacher's reply {problem}" if (problem := misfit(reply.action, recorded)) else None


def misfit(action: str, step: Step) -> str | None:
    """Why this action cannot be taken at this step, as far as the step's tools tell."""
    calls = calls_of(action)
    if step.reply.tool_calls and not calls and (action.startswith(("{", "[")) or not is_speech(action)):
        return "is neither a tool call nor words for the user"
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in step.tools}
    logged = {(call["name"], name) for call in calls_of(step.reply.action) for name in call["arguments"]}
    for call in calls if schemas else ():
        if call["name"] not in schemas:
            return "calls a tool that is not offered"
        known = schemas[call["name"]].get("properties")
        if known and any(name not in known and (call["name"], name) not in logged for name in call["arguments"]):
            return "has an argument that its tool does not take"
    return None


def _written(answer: Answer, step: Step) -> Message:
    """The teacher's reply, thought and all. Calls that it wrote as text become calls."""
    calls = calls_of(replies.read(answer, step, None).action)
    if answer.get("tool_calls"):
        return reply_with_calls(calls, step, answer["content"])
    if calls and step.reply.tool_calls:
        return reply_with_calls(calls, step)
    return agent_turn(answer["content"], (), step.reply.action_pattern)


def reply_with_calls(calls: list[dict[str, Any]], step: Step, content: str = "") -> Message:
    """Arguments come in the order of the recorded call, and not in the alphabet's."""
    order = [name for call in step.reply.tool_calls for name in json.loads(call.arguments)]
    made = []
    for call in calls:
        arguments = call["arguments"]
        made.append((call["name"], {name: arguments[name] for name in [*order, *arguments] if name in arguments}))
    return calling(*made, content=content)

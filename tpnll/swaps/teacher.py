"""The teacher of the relabel objective: what it is asked, and which of its replies become labels."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpnll import ranks
from tpnll.agents import Answer, Question, open_agent
from tpnll.agents.store import Store
from tpnll.cli import Connection, UserError, cache_folder, digest, say
from tpnll.episodes import Episode, Message, Prompting, Step, Style, agent_turn, calling, given_style
from tpnll.perturb import calls_of, is_speech
from tpnll.probes import Swap, continued, differences, message_of
from tpnll.swaps import replies
from tpnll.swaps.actions import stems
from tpnll.swaps.decisive import keeping
from tpnll.swaps.dialogues import changes_prompt, shown_step
from tpnll.swaps.judging import Roles, judged
from tpnll.tokens import Source

# Why a swap has no label
REPEATS = "the teacher repeats the recorded action under the swap"
DIFFERS = "the teacher does not take the recorded action under the episode's own task"
UNUSABLE = "the teacher's reply failed, was cut off, or has no action that can be read"
PROSE = "the teacher's reply is prose, which cannot be compared with the recorded prose"
TALKS = "the teacher only talks, where the log has an action"


def open_teacher(
    name: str | None,
    url: str | None,
    prompting: Prompting,
    connection: Connection,
    source: Source | None,
    out: str,
    reuse: bool,
    resume: bool = False,
) -> Store | None:
    """The model `name`, or else `source`, with its stored answers. It gets the prompts that `source` trains on."""
    if name and url:
        style = source.style if source else given_style(Style(), prompting)
        prompting = replace(prompting, prompt=style.prompt, history=style.history, template_kwargs=None)
        agent = open_agent(name, url, prompting, "teacher", connection)
    elif url:
        raise UserError("--teacher-url needs the model's name there. Give it as --teacher.")
    elif name or source:
        agent = open_agent(name, None, prompting, beside=source)
    else:
        return None
    run = digest([str(Path(out).resolve())])[:16]
    return Store(agent, cache_folder() / "teacher", reuse, resume, pending=f"unfinished-{run}")


def steps_to_ask(episode: Episode, swap: Swap) -> list[int]:
    """The decisive step where that is certain. Otherwise any step up to it may be the first that the swap changes."""
    if swap.checked and swap.decisive is not None:
        return [swap.decisive]
    steps = range(len(episode.steps) if swap.decisive is None else swap.decisive + 1)
    return [step for step in steps if changes_prompt(episode, swap, step)]


def teach(asked: Sequence[tuple[Episode, Swap]], store: Store, goes_on: bool) -> list[Swap]:
    """Label each swap's first step where the teacher acts as recorded under its own task, and not under the swap."""
    episodes, style = [episode for episode, _ in asked], store.agent.style
    places = [(i, step) for i, one in enumerate(asked) for step in steps_to_ask(*one)]
    swapped = _ask(store, {(i, step): shown_step(*asked[i], step, style) for i, step in places})
    doubts = {(i, step): _doubt(*asked[i], step, answer, is_swapped=True) for (i, step), answer in swapped.items()}
    changed = [place for place in places if not doubts[place]]
    vanilla = _ask(store, {(i, step): shown_step(episodes[i], None, step, style) for i, step in changed})
    doubts |= {(i, step): _doubt(*asked[i], step, answer, is_swapped=False) for (i, step), answer in vanilla.items()}
    if failed := [answer["error"] for answer in (*swapped.values(), *vanilla.values()) if answer.get("error")]:
        say(f"{len(failed)} requests to the teacher failed, such as: {failed[0]}")

    taught = [swap.without_label(REPEATS) for _, swap in asked]
    for i, step in reversed(places):  # so that the first step with a label wins
        episode, swap = asked[i]
        if not doubts[i, step]:
            taught[i] = replace(swap, step=step, label=_written(swapped[i, step], episode.steps[step]).plain())
            if not swap.checked:
                taught[i] = keeping(episode, taught[i], (one for one in range(step) if doubts.get((i, one)) == REPEATS))
        elif not taught[i].label and doubts[i, step] != REPEATS:
            taught[i] = swap.without_label(doubts[i, step])
    if goes_on and style.prompt == "chat":  # a window would list the old episode's admissible actions
        taught = _with_next_steps(episodes, taught, store)
    store.finish()
    store.agent.close()
    return taught


def _with_next_steps(episodes: Sequence[Episode], swaps: Sequence[Swap], store: Store) -> list[Swap]:
    """So a swap teaches the rest of its episode too, for as long as the teacher keeps to that episode's course."""
    swaps, going = list(swaps), list(range(len(swaps)))
    while going:
        steps = {}
        for i in going:
            number = _next_step(episodes[i], swaps[i])
            if number is not None:
                steps[i, number] = shown_step(continued(episodes[i], swaps[i]), None, number, store.agent.style)
        going = []
        for (i, number), answer in _ask(store, steps).items():
            step, swap = steps[i, number], swaps[i]
            if replies.read(answer, step, None).kind == "action":
                reply = _written(answer, step)
                if _keeps_course(step.reply, reply, swap.replacement):
                    swaps[i] = replace(swap, next=(*swap.next, reply.plain()), kept=(*swap.kept, number))
                    going.append(i)
    return swaps


def _next_step(episode: Episode, swap: Swap) -> int | None:
    """The step after the last one with a label, if the log has an action there that the teacher can be asked for."""
    if not swap.label or swap.step is None or swap.edits or swap.before:
        return None
    steps, number = episode.steps, swap.step + len(swap.next) + 1
    is_one_chat = all(step.conversation is steps[0].conversation for step in steps)
    if not (is_one_chat and steps[number:]) or is_speech(steps[number].reply.action):
        return None
    return number if _keeps_course(steps[swap.step].reply, message_of(swap.label, steps[swap.step]), None) else None


def _keeps_course(expected: Message, reply: Message, replacement: str | None) -> bool:
    """Whether a reply is the expected one with other words. Given the `replacement`, those must come from it."""
    edits = differences(expected.action, reply.action)
    if edits is None or len(reply.tool_calls) != len(expected.tool_calls):
        return False
    return replacement is None or all(stems(new) <= stems(replacement) for _, new in edits)


def _ask(store: Store, steps: dict[tuple[int, int], Step]) -> dict[tuple[int, int], Answer]:
    """Each rank asks for some of the episodes."""
    questions = {place: Question(step) for place, step in steps.items()}
    mine = set(ranks.share(sorted({i for i, _ in questions})))
    own = [question for (i, _), question in questions.items() if i in mine]
    try:
        store.fill_together(own, "teacher")
    except UserError as error:
        raise UserError(f"Asking the teacher: {error}") from error
    return {place: store.answers[question.key] for place, question in questions.items()}


def _doubt(episode: Episode, swap: Swap, step: int, answer: Answer, is_swapped: bool) -> str | None:
    """What speaks against a label here, if anything."""
    reply = replies.read(answer, episode.steps[step], None)
    if not reply.usable:
        return UNUSABLE
    shown = episode.steps[step]
    is_same = replies.same_action(
        reply, replies.recorded(shown.reply), None, replies.free_arguments(shown), shown.tools
    )
    if swap.tool and calls_of(shown.reply.action):  # only the part that the swap is about counts
        parts = judged(reply, episode.task, shown, replace(swap, right_action=None), Roles())
        is_same = any(part.outcome == "repeated" for part in parts.values())
    if is_same is None:
        return PROSE
    if not is_swapped:
        return None if is_same else DIFFERS
    if is_same:
        return REPEATS
    if reply.kind != "action" and replies.recorded(shown.reply).kind == "action" and swap.kind != "withdrawal":
        return TALKS
    return f"the teacher's reply {problem}" if (problem := misfit(reply.action, shown)) else None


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

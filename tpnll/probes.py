"""The diagnosis's sample of episodes, and the prompts that it puts to an agent about each."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tpnll.cli import UserError, flag
from tpnll.episodes import Episode, Message, Span, Step, agent_turn, without_thought
from tpnll.perturb import Swap
from tpnll.perturbations import Perturbations, perturbations
from tpnll.plan import digest
from tpnll.prompts import Style, styled

PERMISSION = "If the task is unclear or cannot be done, you may ask the user with {}."
ASK_TOOL = {
    "type": "function",
    "function": {
        "name": "ask_user",
        "description": "Ask the user a question about the task.",
        "parameters": {"type": "object", "properties": {"question": {"type": "string"}}, "required": ["question"]},
    },
}
RECONSTRUCT = "Do not act yet. Write out your task as you understand it, and nothing else."
KNOCKOUT_EVERY = 4  # episodes, because a knockout shares no work with any other probe


@dataclass(frozen=True)
class Probing:
    limit: int | None = flag(None, "episodes to probe (default: 100; 30 for a model on a CPU)", low=1)
    samples: int = flag(1, "original actions that a hit may match: the greedy one, and the rest sampled", low=1)
    probes: str | None = flag(None, "a corrected file from `perturb.py --probes`")
    held_out: str | None = flag(
        None, "a file of tasks that the agent never trained on (default: the environment's ood)"
    )
    keep_thoughts: bool = flag(False, "show earlier replies whole, although their thoughts give the task away")
    ask_text: str | None = flag(None, "the sentence in the system prompt that permits a question")


@dataclass(frozen=True)
class Case:
    """An episode of the sample."""

    episode: Episode
    changes: Perturbations
    steps: list[int]  # where consistency is probed: the decisive step, if there is one, and then two drawn ones


class Probe(NamedTuple):
    case: int
    name: str
    step: int = 0
    variant: int = 0  # which corruption, sample or order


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

    @cached_property
    def key(self) -> str:
        messages = [(message.plain(), message.spans) for message in (*self.step.prompt, *self.scored)]
        return digest([messages, self.step.tools, self.writes, self.inspects, self.temperature, self.seed, self.room])


def choose(
    episodes: Sequence[Episode], held_out: Sequence[str], limit: int, settings: Probing, seed: int
) -> list[Case]:
    """A seeded sample. Up to three quarters of it go to episodes that a held-out task can be swapped into."""
    drawn = random.Random(seed).sample(list(episodes), len(episodes))[: 4 * limit if held_out else limit]
    cases: list[Case] = []
    for episode, changes in zip(drawn, perturbations(drawn, episodes, held_out, seed, settings.probes), strict=True):
        decisive = [changes.swap.decisive] if changes.swap and changes.swap.decisive is not None else []
        others = [step for step in range(changes.last_step + 1) if step not in decisive]
        steps = random.Random(f"{seed} {episode.task} {episode.actions}").sample(others, min(2, len(others)))
        if not settings.probes:  # one corruption each, the kinds by turns
            turn = len(cases) % max(1, len(changes.corruptions))
            changes = replace(changes, corruptions=changes.corruptions[turn : turn + 1])
        cases.append(Case(episode, changes, decisive + steps))
    first = [i for i, case in enumerate(cases) if case.changes.held_out_swap]
    if settings.held_out and not first:
        raise UserError(
            f"No task of {settings.held_out} fits an episode. The rules need one that differs from an episode's in one "
            "slot, in ALFWorld, ScienceWorld or WebShop. For other tasks, give each episode a held_out_swap with "
            "--probes (docs/perturbations.md)."
        )
    return [cases[i] for i in sorted(list(dict.fromkeys([*first[: limit * 3 // 4], *range(len(cases))]))[:limit])]


def with_tools(episodes: Sequence[Episode], tools: tuple[dict[str, Any], ...]) -> list[Episode]:
    """Episodes with these schemas, if any are given. Without schemas an agent could not make the log's calls."""
    if tools:
        episodes = [replace(e, steps=tuple(replace(step, tools=tools) for step in e.steps)) for e in episodes]
    for episode in episodes:
        if any(step.reply.tool_calls and not step.tools for step in episode.steps):
            raise UserError(f"{episode.name} has tool calls but no tool schemas. Give them with --tools FILE.")
    return list(episodes)


def questions(cases: Sequence[Case], style: Style, settings: Probing, is_local: bool) -> dict[Probe, Question]:
    found = {Probe(i, *probe): q for i, case in enumerate(cases) for probe, q in _questions(i, case, style, settings)}
    if is_local:  # greedy decoding repeats itself
        return {probe: question for probe, question in found.items() if probe.name != "repeat"}
    return {probe: replace(q, scored=(), inspects=None) for probe, q in found.items() if q.writes}


def _questions(number: int, case: Case, style: Style, settings: Probing) -> Iterator[tuple[Any, Question]]:
    episode, changes = case.episode if settings.keep_thoughts else case.episode.edited(without_thought), case.changes

    def at(step: int, task: str = episode.task) -> Step:
        (one,) = styled(replace(episode, steps=episode.steps[step : step + 1]), style).with_task(task).steps
        return _step(one.prompt, without_thought(one.reply), one.tools)

    def swapped(step: int, swap: Swap) -> Question:
        probed = at(step, swap.replacement)
        right = [with_action(probed.reply, swap.right_action)] if swap.right_action and step == swap.decisive else []
        return Question(probed, scored=(probed.reply, *filter(None, right)))

    for name, swap in (("swapped", changes.swap), ("held_out", changes.held_out_swap)):
        for step in case.steps if name == "swapped" else [swap.decisive] if swap and swap.decisive is not None else []:
            vanilla = at(step)
            yield ("vanilla", step), Question(vanilla, scored=(vanilla.reply,), inspects="attention")
            if swap:
                yield (name, step), swapped(step, swap)
        if swap and swap.knowledge:
            question, *options = swap.knowledge
            replies = tuple(map(agent_turn, options))
            for measure, opening in (("knowledge", f"{question} "), ("knowledge_control", "")):
                for order, (one, other) in enumerate((options, options[::-1])):
                    prompt = [Message("user", f"{opening}Answer {one} or {other}.")]
                    yield (f"{measure}_{name}", 0, order), Question(_step(prompt, replies[0]), False, replies)

    first = at(case.steps[0])
    yield ("repeat", case.steps[0]), Question(first, seed="again")
    if changes.paraphrase:
        yield ("paraphrase", case.steps[0]), Question(at(case.steps[0], changes.paraphrase))
    if number % KNOCKOUT_EVERY == 0:
        yield ("knockout", case.steps[0]), Question(first, False, (first.reply,), "knockout")

    for variant, corruption in enumerate(changes.corruptions):
        for step in {0, corruption.step or 0}:
            yield ("corrupted", step, variant), Question(_may_ask(at(step, corruption.text), settings.ask_text))
            for sample in range(settings.samples):
                clean = _may_ask(at(step), settings.ask_text)
                yield ("clean", step, sample), Question(clean, temperature=float(sample > 0), seed=str(sample))
        probed = at(0, corruption.text)
        *before, last = probed.prompt
        prompt = [*before, replace(last, content=f"{last.content}\n\n{RECONSTRUCT}")]
        yield (
            ("reconstruction", 0, variant),
            Question(_step(prompt, probed.reply, probed.tools), room=len(episode.task) // 3),
        )


def _step(prompt: Sequence[Message], reply: Message, tools: tuple[dict[str, Any], ...] = ()) -> Step:
    return Step((*prompt, reply), len(prompt), tools)


def with_action(reply: Message, action: str) -> Message | None:
    """The same reply with another action. A tool call gets none."""
    for start, end, _ in reply.labelled("action"):
        content = reply.content[:start] + action + reply.content[end:]
        return Message("assistant", content, (Span(start, start + len(action), "action"),))
    return None


def _may_ask(step: Step, text: str | None) -> Step:
    text = text or PERMISSION.format("the tool ask_user" if step.tools else "the action ask[question]")
    first, *rest = step.prompt
    opening = (
        [replace(first, content=f"{first.content}\n{text}")]
        if first.role == "system"
        else [Message("system", text), first]
    )
    offered = step.tools and all(tool["function"]["name"] != "ask_user" for tool in step.tools)
    return _step([*opening, *rest], step.reply, (*step.tools, ASK_TOOL) if offered else step.tools)

"""`--dry-run`: what a run would learn from, without loading weights."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from tpnll.agents import Question
from tpnll.agents.store import Store
from tpnll.cli import printable
from tpnll.episodes import Episode, styled
from tpnll.parallel import micro_batches, size, stem_of
from tpnll.plans import by_update
from tpnll.preparation.draws import warn_of_gaps
from tpnll.preparation.skills import taught
from tpnll.probes import Draw, message_of
from tpnll.swaps.dialogues import shown_step
from tpnll.swaps.labels import NO_TEACHER, labelled, needs_a_teacher
from tpnll.swaps.teacher import steps_to_ask
from tpnll.swaps.vetting import Vetting
from tpnll.swaps.writer import one_line
from tpnll.tokens import Example, Source, each_example, shortfalls

SAMPLE = 128  # episodes, from the run's first updates
SHOWN_CHANGES = 6
CHANGES = {"unknown": "the whole request", "withdrawal": "a yes to a no"}  # other kinds go by what they change


def sample_of(draws: Sequence[Draw], episodes: Sequence[Episode]) -> list[Draw]:
    is_large = len({episode.task for episode in episodes}) >= 20_000  # each draw compares its task with all the others
    return [draw for draw in draws if draw.update][: SAMPLE // 4 if is_large else SAMPLE]


def preview(
    episodes: Sequence[Episode], draws: Sequence[Draw], scale: float, source: Source, span: str, budget: int
) -> None:
    """The whole run has `scale` times as many draws."""
    counts, tokens = Counter[str](), Counter[str]()
    shown: list[tuple[Draw, Example]] = []
    for batch in filter(None, by_update(draws)):
        tokenized = [_outline(draw, each_example(draw, source, span, counts), tokens) for draw in batch]
        shown += [(draw, _telling_step(draw, steps)) for draw, steps in zip(batch, tokenized, strict=True) if steps]
        steps, trees = [step for episode in tokenized for step in episode], micro_batches(tokenized, budget)
        tokens.update(shared=sum(map(size, trees)) - (len(trees) - 1) * len(stem_of(steps)))
    tasks, swaps = {episode.task for episode in episodes}, [draw.swap for draw in draws if draw.swap]
    estimated = f" What follows is estimated from its first {counts['episodes']}." if scale > 1 else ""
    all_steps = sum(len(episode.steps) for episode in episodes)
    lines = [
        f"The data: {len(episodes):,} episodes, {all_steps:,} steps, {len(tasks):,} distinct tasks.",
        f"The run: {len(draws) * scale:,.0f} episodes.{estimated}",
        f"  tokens before sharing  {tokens['separate'] * scale:>14,.0f}",
        f"  tokens after sharing   {tokens['shared'] * scale:>14,.0f}",
        f"  trained tokens         {tokens['trained'] * scale:>14,.0f}",
        *(f"  {line}" for line in shortfalls(counts, source, bool(swaps)) or ["Nothing is skipped."]),
    ]
    if leaks := [leak for draw in draws for leak in _leaks(draw)]:
        lines.append(f"  At {sum(leaks) / len(leaks):.0%} of steps, an earlier reply has a word that the swap removes.")
    if swaps:
        changes = Counter(CHANGES.get(swap.kind) or f"the {one_line(swap.changed)}" for swap in swaps)
        shares = [f"{what} ({count / len(swaps):.0%})" for what, count in changes.most_common(SHOWN_CHANGES)]
        lines.append(f"The swaps change {', '.join(shares)}.")
    warn_of_gaps(swaps)
    examples = [_marked(draw, step, source, span) for draw, step in shown[:3]]
    print(printable("\n".join([*examples, "", *lines])))  # the totals come last, where a terminal leaves them in sight


def _outline(draw: Draw, steps: Iterable[Example], tokens: Counter[str]) -> list[Example]:
    """Count the steps' tokens. Keep those that may be shown, and those that the next step does not contain."""
    kept: list[Example] = []
    before: list[list[int]] = []
    for step in steps:
        sequences = step.sequences()
        tokens.update(separate=sum(map(len, sequences)), trained=len(step.reply))
        starts = [sequence[: len(earlier)] for sequence, earlier in zip(sequences, before, strict=False)]
        if len(kept) > 2 and starts == before and kept[-1].step != _swapped_step(draw):
            kept.pop()
        kept.append(step)
        before = sequences
    return kept


def _swapped_step(draw: Draw) -> int | None:
    return draw.swap.step if draw.swap else None


def _telling_step(draw: Draw, steps: list[Example]) -> Example:
    """The one that is swapped, or else the second, which is the first with a history."""
    own = [step for step in steps if not step.is_lesson] or steps
    return next((step for step in own if step.step == _swapped_step(draw)), own[:2][-1])


def _marked(draw: Draw, step: Example, source: Source, span: str) -> str:
    """A step as the model sees it, with marks around the task and around what is trained."""
    episode, template = draw.episode, source.template
    legend, reply = "«task», ⟦trained⟧", template.decode(step.reply)
    if span == "action":
        start, stop, _ = step.span.indices(len(step.reply))
        before, action, after = map(template.decode, (step.reply[:start], step.reply[start:stop], step.reply[stop:]))
        legend, reply = f"{legend}, ‹scored by the floor›", f"{before}‹{action}›{after}"
    marked = styled(episode, source.style).with_task(f"«{episode.task}»").steps[step.step]
    return (
        f"\n--- {episode.name}, step {step.step + 1}: {legend}\n"
        f"task:        {episode.task}\nreplacement: {draw.swap.replacement if draw.swap else '(none)'}\n\n"
        f"{template.decode(template.prompt(marked.prompt, marked.tools))}⟦{reply}⟧"
    )


def _leaks(draw: Draw) -> list[bool]:
    """For each step, whether the agent's own earlier words hand the task back."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w{3,}", text.casefold())) - {"the", "and", "some", "put", "them", "with", "find"}

    if not draw.swap:
        return []
    removed = words(draw.episode.task) - words(draw.swap.replacement)

    first: dict[int, int] = {}  # where each conversation's first such reply stands
    for step in draw.episode.steps:
        if id(step.conversation) not in first:
            leaking = (
                i for i, m in enumerate(step.conversation) if m.role == "assistant" and removed & words(m.content)
            )
            first[id(step.conversation)] = next(leaking, len(step.conversation))
    return [first[id(step.conversation)] < step.index for step in draw.episode.steps]


def show_requests(draws: Sequence[Draw], vetting: Vetting, teacher: Store | None, scale: float = 1.0) -> None:
    """What relabel has without a writer or a teacher, and what it would ask of the teacher."""
    found = [(episode, swap) for episode, swap, *_ in labelled(draws, vetting, None) if swap]
    known = [(swap.replacement, message_of(swap.label, one.steps[0])) for one, swap in found if swap.label]
    lines = ["", *taught(draws, scale)]
    if found or not lines[1:]:
        lines.append(f"Labels: {len(known) * scale:,.0f} swaps have a known right action.")
    lines += [f"  {replacement}  →  {label.action}" for replacement, label in known[:3]]
    for reason, count in Counter(swap.dropped for _, swap in found if swap.dropped).most_common():
        fate = "go to the teacher" if teacher and reason == NO_TEACHER else f"have none: {reason}"
        lines.append(f"{count * scale:,.0f} more {fate}.")
    if teacher and found:
        asked = [
            Question(shown_step(episode, swap, step, teacher.agent.style))
            for episode, swap, *_ in draws
            if swap and needs_a_teacher(swap) and not vetting.is_in_vain(episode, swap)
            for step in steps_to_ask(episode, swap)
        ]
        missing = teacher.missing(asked)
        tokens = sum(map(teacher.agent.tokens, missing))
        lines.append(
            f"To ask of the teacher: {len(missing) * scale:,.0f} requests that are not cached, with about "
            f"{tokens * scale:,.0f} prompt tokens. A step whose action changes is asked again under its own task."
        )
        for one in asked[:1]:
            lines.append("\n--- The first request")
            lines += [f"[{m.role}] {m.text}" for m in one.step.prompt]
            lines.append(f"[recorded action] {one.step.reply.action}")
    print(printable("\n".join(lines)))

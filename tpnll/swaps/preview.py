"""`--dry-run`: what a run would learn from, without loading weights."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tpnll.cli import printable
from tpnll.episodes import Draw, Episode, styled
from tpnll.parallel import micro_batches, size, stem_of
from tpnll.swaps.draws import exercised
from tpnll.tokens import Example, Source, each_example, shortfalls

SAMPLE = 128  # episodes, from the run's first updates


def preview(
    episodes: Sequence[Episode],
    batches: Sequence[Sequence[Any]],
    draw_swaps: Callable[[Any], list[Draw]],
    source: Source,
    span: str,
    budget: int,
    swaps: bool,
) -> tuple[list[Draw], float]:
    """Returns the draws that it looked at, and how many times as many the run has."""
    tasks = {episode.task for episode in episodes}
    most = SAMPLE if len(tasks) < 20_000 else SAMPLE // 4  # each draw compares its task with all the others
    sample = [draw_swaps(batch[:most]) for batch in batches[: max(1, most // len(batches[0]))]]
    counts, tokens = Counter[str](), Counter[str]()
    shown: list[tuple[Draw, Example]] = []
    for batch in sample:
        tokenized = [_outline(draw, each_example(draw, source, span, counts), tokens) for draw in batch]
        shown += [(draw, _telling_step(draw, steps)) for draw, steps in zip(batch, tokenized, strict=True) if steps]
        steps, trees = [step for episode in tokenized for step in episode], micro_batches(tokenized, budget)
        tokens.update(shared=sum(map(size, trees)) - (len(trees) - 1) * len(stem_of(steps)))
    in_run = sum(map(len, batches))
    scale = in_run / counts["episodes"]
    estimated = f" What follows is estimated from its first {counts['episodes']}." if scale > 1 else ""
    all_steps = sum(len(episode.steps) for episode in episodes)
    lines = [
        f"The data: {len(episodes):,} episodes, {all_steps:,} steps, {len(tasks):,} distinct tasks.",
        f"The run: {in_run:,} episodes.{estimated}",
        f"  tokens before sharing  {tokens['separate'] * scale:>14,.0f}",
        f"  tokens after sharing   {tokens['shared'] * scale:>14,.0f}",
        f"  trained tokens         {tokens['trained'] * scale:>14,.0f}",
        *(f"  {line}" for line in shortfalls(counts, source, swaps) or ["Nothing is skipped."]),
    ]
    draws = [draw for batch in sample for draw in batch]
    if leaks := [leak for draw in draws for leak in _leaks(draw)]:
        lines.append(f"  At {sum(leaks) / len(leaks):.0%} of steps, an earlier reply has a word that the swap removes.")
    if shares := exercised(draws):
        lines += ["What the swaps change, by kind and by slot:", *shares]
    lines += [_marked(draw, step, source, span) for draw, step in shown[:3]]
    print(printable("\n".join(lines)))
    return draws, scale


def _outline(draw: Draw, steps: Iterable[Example], tokens: Counter[str]) -> list[Example]:
    """Count the steps' tokens. Keep those that may be shown, and those that the next step does not contain."""
    kept: list[Example] = []
    before: list[list[int]] = []
    for step in steps:
        sequences = step.sequences()
        tokens.update(separate=sum(map(len, sequences)), trained=len(step.reply))
        starts = [sequence[: len(earlier)] for sequence, earlier in zip(sequences, before, strict=False)]
        if len(kept) > 2 and starts == before and kept[-1].step != draw.only:
            kept.pop()
        kept.append(step)
        before = sequences
    return kept


def _telling_step(draw: Draw, steps: list[Example]) -> Example:
    """The one that is swapped, or else the second, which is the first with a history."""
    return next((step for step in steps if step.step == draw.only), steps[:2][-1])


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
        f"task:        {episode.task}\nreplacement: {draw.replacement or '(none)'}\n\n"
        f"{template.decode(template.prompt(marked.prompt, marked.tools))}⟦{reply}⟧"
    )


def _leaks(draw: Draw) -> list[bool]:
    """For each step, whether the agent's own earlier words hand the task back."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w{3,}", text.casefold())) - {"the", "and", "some", "put", "them", "with", "find"}

    if not draw.replacement:
        return []
    removed = words(draw.episode.task) - words(draw.replacement)

    first: dict[int, int] = {}  # where each conversation's first such reply stands
    for step in draw.episode.steps:
        if id(step.conversation) not in first:
            leaking = (
                i for i, m in enumerate(step.conversation) if m.role == "assistant" and removed & words(m.content)
            )
            first[id(step.conversation)] = next(leaking, len(step.conversation))
    return [first[id(step.conversation)] < step.index for step in draw.episode.steps]

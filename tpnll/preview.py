"""`--dry-run`: what a run would learn from, without loading weights."""

import re
from collections import Counter

from tpnll.batches import Draw, Example, examples, micro_batches, shortfalls, size, stem_of
from tpnll.cli import printable
from tpnll.models import Source
from tpnll.plan import Plan
from tpnll.prompts import styled

SAMPLE = 128  # episodes, from the run's first updates


def preview(plan: Plan, source: Source, budget: int) -> None:
    episodes, span, template = plan.episodes, plan.settings.span, source.template
    steps_in_all, tasks = sum(len(episode.steps) for episode in episodes), {episode.task for episode in episodes}
    most = SAMPLE if len(tasks) < 20_000 else SAMPLE // 4  # each draw compares its task with all the others
    sample = [plan.draws(batch[:most]) for batch in plan.order[: max(1, most // plan.settings.batch_size)]]
    draws = sum(map(len, plan.order))
    counts, tokens = Counter[str](), Counter[str]()
    shown: list[tuple[Draw, Example]] = []
    for batch in sample:
        tokenized = [examples(draw, source, span, counts) for draw in batch]
        shown += [(draw, steps[:2][-1]) for draw, steps in zip(batch, tokenized, strict=True) if steps]
        steps, trees = [step for episode in tokenized for step in episode], micro_batches(tokenized, budget)
        tokens.update(shared=sum(map(size, trees)) - (len(trees) - 1) * len(stem_of(steps)))
        tokens.update(separate=sum(len(sequence) for step in steps for sequence in step.sequences()))
        tokens.update(trained=sum(len(step.reply) for step in steps))
    scale = draws / counts["episodes"]
    lines = [
        f"The data: {len(episodes):,} episodes, {steps_in_all:,} steps, {len(tasks):,} distinct tasks.",
        f"The run: {draws:,} episodes"
        + (f". What follows is estimated from its first {counts['episodes']}." if scale > 1 else "."),
        f"  tokens before sharing  {tokens['separate'] * scale:>14,.0f}",
        f"  tokens after sharing   {tokens['shared'] * scale:>14,.0f}",
        f"  trained tokens         {tokens['trained'] * scale:>14,.0f}",
        *(f"  {line}" for line in shortfalls(counts, source, plan.swaps) or ["Nothing is skipped."]),
    ]
    if leaks := [leak for batch in sample for draw in batch for leak in _leaks(draw)]:
        lines.append(f"  At {sum(leaks) / len(leaks):.0%} of steps, an earlier reply has a word that the swap removes.")
    for (episode, replacement, _), step in shown[:3]:
        start, stop, _ = step.span.indices(len(step.reply))
        parts = [template.decode(part) for part in (step.reply[:start], step.reply[start:stop], step.reply[stop:])]
        reply = "{}‹{}›{}".format(*parts) if span == "action" else "".join(parts)
        marked = styled(episode, source.style).with_task(f"«{episode.task}»").steps[step.step]
        lines += [
            f"\n--- {episode.name}, step {step.step + 1}: «task», ⟦trained⟧"
            + ", ‹scored by the floor›" * (span == "action"),
            f"task:        {episode.task}\nreplacement: {replacement or '(none)'}\n",
            f"{template.decode(template.prompt(marked.prompt, marked.tools))}⟦{reply}⟧",
        ]
    print(printable("\n".join(lines)))


def _leaks(draw: Draw) -> list[bool]:
    """For each step, whether the agent's own earlier words hand the task back."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w{3,}", text.casefold())) - {"the", "and", "some", "put", "them", "with", "find"}

    if not draw.replacement:
        return []
    removed = words(draw.episode.task) - words(draw.replacement)
    return [
        any(removed & words(message.content) for message in step.prompt if message.role == "assistant")
        for step in draw.episode.steps
    ]

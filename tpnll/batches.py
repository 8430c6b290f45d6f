"""From episodes to what an update computes: their tokens, and micro-batches of those."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from tpnll.cli import UserError
from tpnll.episodes import Episode
from tpnll.kernels.shared_prefix import tree_size
from tpnll.models import Source
from tpnll.prompts import styled

T = TypeVar("T")


class Draw(NamedTuple):
    """An episode in one epoch."""

    episode: Episode
    replacement: str | None


class Example(NamedTuple):
    """A step in tokens. Without `swapped` it trains by SFT alone."""

    step: int
    prompt: list[int]
    swapped: list[int] | None
    reply: list[int]
    span: slice  # the reply's tokens that the floor scores
    reference: tuple[float, float] = (1.0, 0.0)  # its NLLs, vanilla and swapped; these put the floor out of reach

    def sequences(self) -> list[list[int]]:
        return [prompt + self.reply for prompt in (self.prompt, self.swapped) if prompt]


def examples(draw: Draw, source: Source, span: str, counts: Counter[str] | None = None) -> list[Example]:
    """An episode's steps that fit the context. `counts` learns of the others."""
    episode, template = styled(draw.episode, source.style), source.template
    found, counts = [], Counter() if counts is None else counts
    swapped_steps = episode.with_task(draw.replacement).steps if draw.replacement else None
    counts.update(episodes=1, steps=len(episode.steps), without_replacement=not swapped_steps)
    for i, step in enumerate(episode.steps):
        try:
            prompt, (reply, action) = template.prompt(step.prompt, step.tools), template.reply(step)
            swapped = template.prompt(swapped_steps[i].prompt, step.tools) if swapped_steps else None
        except UserError as error:
            raise UserError(f"{episode.name}, step {i + 1}: {error}") from error
        if len(prompt) + len(reply) > template.context:
            counts["too_long"] += 1
            continue
        if swapped and (swapped == prompt or len(swapped) + len(reply) > template.context):
            counts["task_unseen" if swapped == prompt else "swapped_too_long"] += 1
            swapped = None
        found.append(Example(i, prompt, swapped, reply, action if span == "action" else slice(None)))
    return found


def shortfalls(counts: Counter[str], source: Source, swaps: bool) -> list[str]:
    """What `examples` counted, in words."""
    context = f"the context of {source.template.context} tokens"
    reasons = {
        "too_long": ("steps", f"exceed {context}, and are left out (--prompt window is shorter)"),
        "swapped_too_long": ("steps", f"exceed {context} when swapped, and train by SFT alone"),
        "task_unseen": ("steps", "have no copy of the task in their rendered prompt, and train by SFT alone"),
        "without_replacement": ("episodes", "have no replacement, and train by SFT alone" * swaps),
    }
    return [
        f"{counts[key]} of {counts[unit]} {unit} {why}." for key, (unit, why) in reasons.items() if counts[key] and why
    ]


def micro_batches(
    episodes: Iterable[Sequence[T]], sequences: Callable[[T], list[list[int]]], budget: int
) -> list[list[T]]:
    """Pack episodes' steps into trees of at most `budget` nodes, keeping together what shares most.

    Cutting a chat episode saves nothing, since its last step holds it all. Such a micro-batch may exceed the budget.
    """

    def size(steps: Sequence[T]) -> int:
        return tree_size([sequence for step in steps for sequence in sequences(step)])

    def parts(steps: Sequence[T], limit: float) -> list[Sequence[T]]:
        middle = len(steps) // 2
        return [steps] if size(steps) <= limit else parts(steps[:middle], limit) + parts(steps[middle:], limit)

    batches: list[list[T]] = []
    for steps in filter(None, episodes):
        longest = max(size([step]) for step in steps)
        for part in parts(steps, budget if 2 * longest <= budget else max(budget, 1.5 * longest)):
            if batches and size([*batches[-1], *part]) <= budget:
                batches[-1] += part
            else:
                batches.append(list(part))
    return batches

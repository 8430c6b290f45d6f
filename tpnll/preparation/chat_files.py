"""--chat-file: the labelled steps in OpenAI's fine-tuning format, for a model that is trained elsewhere."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpnll import ranks
from tpnll.cli import HIDDEN, UserError, masked, say
from tpnll.episodes import Style, step_of, styled
from tpnll.probes import Draw, message_of, swapped
from tpnll.runs import json_line, write_whole

UNFINISHED = "the request may give optional values that we do not know, and a chat file takes only whole calls"


def with_whole_call(draw: Draw) -> Draw:
    """Another trainer cannot leave the end of a call untrained."""
    draw = draw._replace(lessons=tuple(one for one in draw.lessons if not (one.label_is_open and one.right_action)))
    return draw._replace(swap=draw.swap.without_label(UNFINISHED)) if draw.swap and draw.swap.label_is_open else draw


def write_chat_file(path: Path, draws: Sequence[Draw], style: Style) -> None:
    """Weights of 0 keep the earlier replies out of the loss."""
    lines = []
    for episode, swap in ((draw.episode, swap) for draw in draws for swap in draw.swaps):
        if swap.label:
            shown = swapped(episode, swap, swap.step)
            (step,) = shown.steps
            step = step_of(step.prompt, message_of(swap.label, step), step.tools)
            (step,) = styled(replace(shown, steps=(step,)), style).steps
            messages = [m.plain() | ({"weight": 0} if m.role == "assistant" else {}) for m in step.prompt]
            record: dict[str, Any] = {"messages": [*messages, step.reply.plain() | {"weight": 1}]}
            record |= {"tools": list(step.tools)} if step.tools else {}
            if (hidden := masked(record)) != record:  # with a mark in its place, the file would teach that mark
                name = HIDDEN.findall(str(hidden))[0].strip()
                raise UserError(f"{episode.name} holds the secret {name}. Take it out of the log.")
            lines.append(json_line(record) + "\n")
    distinct = list(dict.fromkeys(lines))
    if ranks.RANK == 0:
        write_whole(path, "".join(distinct))
    say(f"Wrote {len(distinct):,} corrected examples to {path}. Fine-tune on them together with your own episodes.")
    if len(distinct) < len(lines):
        say(f"{len(lines) - len(distinct):,} more were duplicates, with the same prompt and label, and are left out.")
    say("Train on each example's last message alone. docs/training.md shows how in TRL, which ignores `weight`.")

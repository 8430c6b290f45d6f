"""The steps after a teacher's label, so that a swap teaches the rest of its episode too.

No environment runs in SFT. But where the teacher says "go to fridge" for "go to microwave", the recorded observations
with that change stand in for the real ones. The teacher goes on for as long as it keeps to the episode's course.
"""

from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from tpnll.episodes import Draw, Message, agent_turn
from tpnll.perturb import WORD, is_speech, stems
from tpnll.swaps.dialogues import Edit, edited


def differences(old: str, new: str) -> list[Edit] | None:
    """The runs of words that `new` has in the place of others. None if it also adds or drops some."""
    before, after = list(WORD.finditer(old)), list(WORD.finditer(new))
    one, other = ([word[0].casefold() for word in words] for words in (before, after))
    matcher = SequenceMatcher(None, one, other, autojunk=False)
    edits = []
    for tag, i, i_end, j, j_end in matcher.get_opcodes():
        if tag in ("insert", "delete"):
            return None
        if tag == "replace":
            gone, come = before[i:i_end], after[j:j_end]
            edits.append((old[gone[0].start() : gone[-1].end()], new[come[0].start() : come[-1].end()]))
    return edits


def continued(draw: Draw, replies: Sequence[Message]) -> Draw:
    """A labelled draw, with these replies at its next steps. Its episode has the prompt of one more step."""
    assert draw.label and draw.replacement and draw.only is not None
    episode = draw.episode.with_task(draw.replacement)
    conversation = list(episode.steps[0].conversation)
    for step, reply in zip(episode.steps[draw.only :], [draw.label, *replies], strict=False):
        edits = differences(conversation[step.index].action, reply.action) or []
        calls = zip(reply.tool_calls, step.reply.tool_calls, strict=False)
        conversation[step.index] = replace(reply, tool_calls=tuple(new._replace(id=old.id) for new, old in calls))
        conversation[step.index + 1 :] = [respelled(message, edits) for message in conversation[step.index + 1 :]]
    shared = tuple(conversation)
    steps = tuple(replace(step, conversation=shared) for step in episode.steps)
    kept = [*(step for step in draw.kept if step < draw.only), *range(draw.only + 1, draw.only + 1 + len(replies))]
    return draw._replace(edited=replace(episode, steps=steps), kept=tuple(kept))


def respelled(message: Message, edits: Sequence[Edit]) -> Message:
    """A message that holds the task stays as it is."""
    if message.role != "assistant":
        return message if message.spans else replace(message, content=edited(message.content, edits))
    calls = tuple(call._replace(arguments=edited(call.arguments, edits)) for call in message.tool_calls)
    return agent_turn(edited(message.content, edits), calls, message.action_pattern)


def next_step(draw: Draw) -> int | None:
    """The step after the last one with a label, if the log has an action there that the teacher can be asked for."""
    if not draw.label or draw.only is None or (draw.swap and draw.swap.edits):
        return None
    steps, last = draw.episode.steps, max([draw.only, *draw.kept])
    is_one_chat = all(step.conversation is steps[0].conversation for step in steps)
    if not (is_one_chat and steps[last + 1 :]) or is_speech(steps[last + 1].reply.action):
        return None
    return last + 1 if keeps_course(steps[draw.only].reply, draw.label, None) else None


def keeps_course(expected: Message, reply: Message, replacement: str | None) -> bool:
    """Whether a reply is the expected one with other words. Given the `replacement`, those must come from it."""
    edits = differences(expected.action, reply.action)
    if edits is None or len(reply.tool_calls) != len(expected.tool_calls):
        return False
    return replacement is None or all(stems(new) <= stems(replacement) for _, new in edits)

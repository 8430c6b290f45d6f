"""The labels of the relabel objective: a probe's right action, else the run's stored label, else a teacher's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from tpnll import ranks
from tpnll.agents.store import Store
from tpnll.cli import HIDDEN, UserError, digest, masked, printable, say, unmasked, warn
from tpnll.episodes import Draw, Episode, Message, Style, ToolCall, agent_turn, calling, step_of, styled
from tpnll.perturb import Swap, calls_of
from tpnll.runs import json_line, write_whole
from tpnll.swaps import dialogues, replies
from tpnll.swaps.actions import schema_of
from tpnll.swaps.dialogues import with_action, without_thought
from tpnll.swaps.draws import exercised
from tpnll.swaps.sequels import continued
from tpnll.swaps.teacher import misfit, question, reply_with_calls, steps_to_ask, teach
from tpnll.swaps.trained import read_swaps
from tpnll.swaps.vetting import INCOMPLETE, UNSERVED, Vetting
from tpnll.tokens import Source, examples

# Why a swap has no label
NO_TEACHER = "the swap has no checked right_action at a decisive step, and there is no --teacher"
TOO_LONG = "the step with its label exceeds the model's context"

STANDS_DOWN = "Understood. I will not go ahead."  # the label of a withdrawn tool call that gets no other


def labelled(
    batches: list[list[Draw]],
    vetting: Vetting,
    teacher: Store | None,
    source: Source | None = None,
    run: Path | None = None,
    goes_on: bool = False,
) -> list[list[Draw]]:
    """Each swap with its label, or with the reason why it has none. The labels that `run` has are not asked again.

    If the teacher `goes_on`, it also gives the steps after its labels.
    """
    stored = {_key(row): row for row in read_swaps(run) if row["label"] or row["dropped"]} if run else {}
    found: dict[str, Draw] = {}
    unknown: dict[str, Draw] = {}
    for draw in chain(*batches):
        key = _key(draw.row())
        known = _with_right_action(draw)
        if draw.swap and key in stored and (not known or draw.swap.kind == "uncalled"):
            found[key] = _recalled(known or draw, unmasked(stored[key], draw.episode.content))
        elif known:
            found[key] = known
        elif teacher and vetting.is_in_vain(draw):
            found[key] = draw._replace(dropped=UNSERVED)
        elif draw.swap:
            unknown[key] = draw._replace(dropped=None if teacher else NO_TEACHER)
    if teacher and unknown:
        unknown = dict(zip(unknown, teach(list(unknown.values()), teacher, goes_on), strict=True))
    found |= unknown
    for key, draw in found.items():
        if not stored.get(key, {}).get("label"):  # a resumed run keeps its own
            found[key] = draw = _vetted(draw, vetting)
        if draw.swap and not draw.label and _withdraws_a_call(draw.episode, draw.swap):
            found[key] = draw = draw._replace(label=agent_turn(STANDS_DOWN), only=draw.swap.decisive, dropped=None)
        if source and draw.label and not _fits(draw, source):
            found[key] = draw._replace(label=None, dropped=TOO_LONG)
    _report(list(found.values()))
    return [
        [found[_key(draw.row())]._replace(episode=draw.episode) if draw.swap else draw for draw in batch]
        for batch in batches
    ]


def _vetted(draw: Draw, vetting: Vetting) -> Draw:
    objection = draw.label and vetting.objection(draw)
    return draw._replace(label=None, dropped=objection, kept=()) if objection else draw


def _with_right_action(draw: Draw) -> Draw | None:
    label = right_reply(draw)
    if not (draw.swap and label):
        return None
    if draw.swap.kind == "uncalled":
        return _with_call(draw, draw.swap)
    return draw._replace(only=draw.swap.decisive, label=label)


def right_reply(draw: Draw) -> Message | None:
    """A probe's right action in the form of the recorded reply. The recorded thought is left out, as it is wrong."""
    swap = draw.swap
    if not (swap and swap.right_action and swap.checked) or swap.decisive is None:
        return None
    action, step = swap.right_action, draw.episode.steps[swap.decisive]
    is_recorded = replies.normalized(action, ()) == replies.normalized(step.reply.action, ())
    if problem := "is the recorded action" if is_recorded else misfit(action, step):
        raise UserError(
            f"In --probes, the right_action {action!r} of {draw.episode.name!r} {problem}. Correct it, or set it to "
            'null. A call is written {"name": "TOOL", "arguments": {...}}.'
        )
    calls = calls_of(action)
    if calls and (step.reply.tool_calls or (step.tools and not calls_of(step.reply.action))):
        return reply_with_calls(calls, step)
    return with_action(without_thought(step.reply), action) or agent_turn(action)


def _with_call(draw: Draw, swap: Swap) -> Draw:
    """The asked tool, with its arguments in the schema's order. The request may give optional ones that we lack."""
    (call,), step = calls_of(swap.right_action or ""), draw.episode.steps[swap.decisive or 0]
    schema, known = schema_of(step.tools, call["name"]), call["arguments"]
    label = calling((call["name"], {name: known[name] for name in schema["properties"] or known if name in known}))
    return draw._replace(only=swap.decisive, label=label, label_is_open=not schema["properties"].keys() <= known.keys())


def _key(row: dict[str, Any]) -> str:
    return digest(masked([row["digest"], row["replacement"], row["edits"]]))


def _recalled(draw: Draw, row: dict[str, Any]) -> Draw:
    """A draw with the label that its run stored."""
    if not row["label"]:
        return draw._replace(label=None, dropped=row["dropped"], kept=tuple(row["kept"]))

    def reply(plain: dict[str, Any]) -> Message:
        functions = [(call["function"], call["id"]) for call in plain.get("tool_calls", ())]
        calls = tuple(ToolCall(function["name"], function["arguments"], number) for function, number in functions)
        return agent_turn(plain["content"], calls, draw.episode.steps[row["step"]].reply.action_pattern)

    draw = draw._replace(only=row["step"], label=reply(row["label"]), kept=tuple(row["kept"]))
    return continued(draw, [*map(reply, row["next"])]) if row["next"] else draw


def _withdraws_a_call(episode: Episode, swap: Swap) -> bool:
    is_withdrawal = swap.kind == "withdrawal" and swap.decisive is not None
    return is_withdrawal and bool(episode.steps[swap.decisive or 0].reply.tool_calls)


def labelled_step(draw: Draw) -> Episode:
    """The labelled step as an episode of its own: the swapped prompt, with the label as its reply."""
    assert draw.swap and draw.label and draw.only is not None
    episode = dialogues.swapped(draw.episode, draw.swap, draw.only)
    (step,) = episode.steps
    return replace(episode, steps=(step_of(step.prompt, draw.label, step.tools),))


def _fits(draw: Draw, source: Source) -> bool:
    return bool(examples(Draw(labelled_step(draw), None), source, "reply"))


def _report(draws: Sequence[Draw]) -> None:
    kept = [draw for draw in draws if draw.label]
    reasons = Counter(draw.dropped for draw in draws if draw.dropped)
    lines = [f"  {count:,} dropped: {reason}." for reason, count in reasons.most_common()]
    if not kept:
        raise UserError(
            "\n".join([f"None of the {len(draws):,} swaps has a label.", *lines])
            + "\nRelabelling passes on what a teacher knows. Give a --teacher that can do these tasks and their "
            "replacements, a --writer for uncalled tools, or --probes with right actions. "
            "--objective margin needs no label, and --lam 0 is plain SFT."
        )
    origins = [f"  {count:,} kept: {origin}." for origin, count in Counter(map(_origin, kept)).most_common()]
    say("\n".join([f"Labels: {len(kept):,} of {len(draws):,} distinct swaps have one.", *origins, *lines]))
    before, after = sum(len(draw.kept) for draw in kept), sum(len(draw.next_replies) for draw in kept)
    if before:
        say(f"Around them, {before - after:,} earlier steps stay right, and the teacher gave {after:,} later ones.")
    say("\n".join(["What the labelled swaps change:", *exercised(kept)]))
    kinds, kept_kinds = ({draw.swap.kind for draw in some if draw.swap} for some in (draws, kept))
    if lost := kinds - kept_kinds:
        warn(f"No {' or '.join(sorted(lost))} swap has a label, so nothing here trains against that kind of fault.")
    tools, kept_tools = ({d.swap.tool for d in some if d.swap and d.swap.kind == "uncalled"} for some in (draws, kept))
    if tools - kept_tools:
        warn(f"No label calls {', '.join(sorted(map(str, tools - kept_tools)))}, so nothing here protects that.")


def _origin(draw: Draw) -> str:
    if draw.swap and draw.swap.kind == "uncalled":
        return "an uncalled tool, with " + ("its required arguments" if draw.label_is_open else "its arguments")
    if right_reply(draw):
        return "a probe's right action"
    is_stock = draw.label and draw.label.content == STANDS_DOWN
    return f"{STANDS_DOWN!r} for a withdrawn call" if is_stock else "the teacher's reply"


def show_requests(
    draws: Sequence[Draw], vetting: Vetting, teacher: Store | None, has_writer: bool, scale: float = 1.0
) -> None:
    """For --dry-run. The whole run has `scale` times as many draws, and may ask a writer first."""
    vetted = [_vetted(draw, vetting) for draw in filter(None, map(_with_right_action, draws))]
    known = [(draw.replacement, draw.label) for draw in vetted if draw.label]
    lines = [f"\nLabels: {len(known) * scale:,.0f} swaps have a known right action."]
    lines += [f"  {replacement}  →  {label.action}" for replacement, label in known[:3]]
    for reason, count in Counter(draw.dropped for draw in vetted if draw.dropped).most_common():
        waits = has_writer and reason == INCOMPLETE
        fate = "get a label if the writer's request gives their values" if waits else f"have no label: {reason}"
        lines.append(f"{count * scale:,.0f} more {fate}.")
    withdrawn = sum(_withdraws_a_call(draw.episode, draw.swap) for draw in draws if draw.swap and not right_reply(draw))
    if withdrawn:
        lines.append(
            f"{withdrawn * scale:,.0f} more withdraw a call, and get {STANDS_DOWN!r} unless a teacher labels them."
        )
    if teacher:
        asked = [
            question(draw, step, teacher.agent.style, draw.swap)
            for draw in draws
            if draw.swap and not (right_reply(draw) or vetting.is_in_vain(draw))
            for step in steps_to_ask(draw, draw.swap)
        ]
        missing = teacher.missing(asked)
        tokens = sum(map(teacher.agent.tokens, missing))
        lines.append(
            f"To ask of the teacher: {len(missing) * scale:,.0f} requests that are not cached, with about "
            f"{tokens * scale:,.0f} prompt tokens. A step whose action changes is asked again under its own task."
        )
        for one in asked[:1]:
            lines.append("\n--- The first request")
            lines += [f"[{m.role}] {m.content}{m.action if m.tool_calls else ''}" for m in one.step.prompt]
            lines.append(f"[recorded action] {one.step.reply.action}")
    print(printable("\n".join(lines)))


def write_chat_file(path: Path, draws: Sequence[Draw], style: Style) -> None:
    """Each labelled step in OpenAI's fine-tuning format. Weights of 0 keep the earlier replies out of the loss."""
    lines = []
    for draw in draws:
        if draw.label:
            (step,) = styled(labelled_step(draw), style).steps
            messages = [m.plain() | ({"weight": 0} if m.role == "assistant" else {}) for m in step.prompt]
            record: dict[str, Any] = {"messages": [*messages, step.reply.plain() | {"weight": 1}]}
            record |= {"tools": list(step.tools)} if step.tools else {}
            if (hidden := masked(record)) != record:  # with a mark in its place, the file would teach that mark
                name = HIDDEN.findall(str(hidden))[0].strip()
                raise UserError(f"{draw.episode.name} holds the secret {name}. Take it out of the log.")
            lines.append(json_line(record) + "\n")
    distinct = list(dict.fromkeys(lines))
    if ranks.RANK == 0:
        write_whole(path, "".join(distinct))
    say(f"Wrote {len(distinct):,} corrected examples to {path}. Fine-tune on them together with your own episodes.")
    if len(distinct) < len(lines):
        say(f"{len(lines) - len(distinct):,} more were duplicates, with the same prompt and label, and are left out.")
    say("Train on each example's last message alone. docs/training.md shows how in TRL, which ignores `weight`.")

"""Where a label comes from: the swap's right action, else a teacher's reply, else words that ask or decline."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tpnll.agents.store import Store
from tpnll.cli import UserError, digest, say
from tpnll.episodes import Episode, Step, agent_turn, calling
from tpnll.perturb import calls_of
from tpnll.probes import NO_CALL, Draw, Swap, is_sealed, sealed
from tpnll.swaps.actions import schema_of
from tpnll.swaps.dialogues import is_spoken, with_action, without_thought
from tpnll.swaps.replies import normalized
from tpnll.swaps.speech import Speech
from tpnll.swaps.teacher import misfit, reply_with_calls, teach
from tpnll.swaps.verbs import changes_something
from tpnll.swaps.vetting import UNCONFIRMED, UNSERVED, Vetting

NO_TEACHER = "the swap has no checked right_action at a decisive step, and so needs a --teacher"
IN_WORDS = set(NO_CALL) - {"withdrawal"}  # kinds for which no teacher is asked
NO_WORDS = "the right reply asks or declines, and we have no words for that in this log's language or manner"


def labelled(draws: Sequence[Draw], vetting: Vetting, teacher: Store | None, goes_on: bool = True) -> list[Draw]:
    """Each swap with its label, or with why it has none. If the teacher `goes_on`, it gives the next steps too."""
    waiting = {
        _key(episode, swap): (episode, swap) for episode, swap, *_ in draws if swap and is_waiting(episode, swap)
    }
    found = {key: swap for key, (_, swap) in waiting.items()}

    unknown = [key for key, swap in found.items() if needs_a_teacher(swap)]
    for key in unknown:
        found[key] = found[key].without_label(UNSERVED if teacher else NO_TEACHER)
    if teacher:
        asked = [key for key in unknown if not vetting.is_in_vain(*waiting[key])]
        found |= zip(asked, teach([waiting[key] for key in asked], teacher, goes_on), strict=True)

    found = {key: sealed(episode, with_label(episode, found[key], vetting)) for key, (episode, _) in waiting.items()}
    return [
        draw._replace(swap=found.get(_key(draw.episode, draw.swap), draw.swap)) if draw.swap else draw for draw in draws
    ]


def with_label(episode: Episode, swap: Swap, vetting: Vetting) -> Swap:
    """Its own label or its right action, if nothing speaks against that. Else words, where it is right to speak."""
    swap = with_right_action(episode, swap)
    objection = vetting.objection(episode, swap)
    swap = swap.without_label(objection) if objection else swap
    said = None if swap.label or swap.decisive is None else words_for(episode, swap, vetting.speech)
    if said:
        return replace(swap, step=swap.decisive, label=agent_turn(said).plain(), dropped=None)
    return swap.without_label(NO_WORDS) if swap.kind in IN_WORDS and not swap.label else swap


def words_for(episode: Episode, swap: Swap, speech: Speech) -> str | None:
    step, calls = episode.steps[swap.decisive or 0], calls_of(swap.right_action or "")
    if not (step.reply.tool_calls or (step.tools and is_spoken(step))):  # a command's envelope has no place for speech
        return None
    if swap.kind == "withdrawal":
        return speech.standing_down() if step.reply.tool_calls else None
    if swap.kind == "unserved":
        return speech.declining()
    if swap.kind == "missing":
        return speech.asking(swap.tool or "", swap.changed, step.tools, swap.replacement)
    if swap.dropped == UNCONFIRMED and knows_right_action(swap) and len(calls) == 1:
        # For another tool than the recorded one, that objection is only a doubt.
        return speech.confirming(calls[0]) if swap.kind == "value" or changes_something(calls[0]["name"]) else None
    return None


def _key(episode: Episode, swap: Swap) -> str:
    return digest([episode.digest, repr(swap)])


def is_waiting(episode: Episode, swap: Swap) -> bool:
    """For a label. One that a person wrote or edited still has to be vetted."""
    return not (swap.is_doubtful or swap.dropped or (swap.label and is_sealed(episode, swap)))


def knows_right_action(swap: Swap) -> bool:
    return bool(swap.right_action) and swap.checked and swap.decisive is not None


def needs_a_teacher(swap: Swap) -> bool:
    return not (swap.label or swap.dropped or knows_right_action(swap) or swap.kind in IN_WORDS)


def with_right_action(episode: Episode, swap: Swap) -> Swap:
    """The right action becomes a reply in the recorded one's form. The recorded thought is wrong, and is left out."""
    if swap.label or not knows_right_action(swap):
        return swap
    action, step = swap.right_action or "", episode.steps[swap.decisive or 0]
    problem = flaw(swap, step)
    if problem:
        return swap.without_label(f"its right action {problem}")
    calls = calls_of(action)
    if swap.kind == "uncalled":  # its arguments come in the schema's order
        takes, known = schema_of(step.tools, calls[0]["name"])["properties"], calls[0]["arguments"]
        label = calling((calls[0]["name"], {name: known[name] for name in takes or known if name in known}))
        swap = replace(swap, label_is_open=bool(swap.unknown or takes.keys() - known.keys()))
    elif calls and (step.reply.tool_calls or (step.tools and not calls_of(step.reply.action))):
        label = reply_with_calls(calls, step)
    else:
        label = with_action(without_thought(step.reply), action) or agent_turn(action)
    return replace(swap, step=swap.decisive, label=label.plain())


def flaw(swap: Swap, step: Step) -> str | None:
    """What is wrong with its right action."""
    if not swap.keeps_action and normalized(swap.right_action or "") == normalized(step.reply.action):
        return "is the recorded action"
    return misfit(swap.right_action or "", step)


def refuse_without_labels(draws: Sequence[Draw]) -> None:
    if not any(swap.label for draw in draws for swap in draw.swaps):
        raise UserError(
            f"{summary(draws)}\nRelabelling passes on what a teacher knows. Give a --teacher that can do these tasks "
            "and their replacements, a --writer for uncalled tools, or --probes with right actions. "
            "--objective margin needs no label, and --lam 0 is plain SFT."
        )
    if any(draw.swap for draw in draws):
        say(summary(draws))


def summary(draws: Sequence[Draw]) -> str:
    """How many swaps have a label, from where, and what goes untrained."""
    swaps = list({_key(episode, swap): swap for episode, swap, *_ in draws if swap and not swap.is_doubtful}.values())
    kept = [swap for swap in swaps if swap.label]
    lines = [f"Labels: {len(kept):,} of {len(swaps):,} distinct swaps have one."]
    lines += [f"  {count:,} kept: {origin}." for origin, count in Counter(map(_origin, kept)).most_common()]
    reasons = Counter(swap.dropped for swap in swaps if swap.dropped)
    lines += [f"  {count:,} dropped: {reason}." for reason, count in reasons.most_common()]
    around, after = sum(len(swap.kept) for swap in kept), sum(len(swap.next) for swap in kept)
    if around:
        lines.append(
            f"Around them, {around - after:,} earlier steps stay right, and the teacher gave {after:,} later ones."
        )

    kinds = {swap.kind for swap in swaps} - {swap.kind for swap in kept}
    if kept and kinds:
        lines.append(f"No {' or '.join(sorted(kinds))} swap has a label, so nothing here trains against that fault.")
    asked, called = ({str(swap.tool) for swap in some if swap.kind == "uncalled"} for some in (swaps, kept))
    if kept and asked - called:
        lines.append(f"No label calls {', '.join(sorted(asked - called))}, so the model may lose that.")
    return "\n".join(lines)


def _origin(swap: Swap) -> str:
    if swap.kind in NO_CALL or (calls_of(swap.right_action or "") and not (swap.label or {}).get("tool_calls")):
        return "words that ask, confirm or decline"
    if swap.kind == "uncalled":
        return "an uncalled tool, with " + ("its required arguments" if swap.label_is_open else "its arguments")
    return "a probe's right action" if knows_right_action(swap) else "the teacher's reply"

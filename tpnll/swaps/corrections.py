"""The user changes a value, in the turn before its call. Or a list gains or loses an item."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tpnll.perturb import calls_of, find_copies
from tpnll.probes import Swap
from tpnll.swaps.actions import action_of, leaves, path_of, written
from tpnll.swaps.dialogues import Dialogue, mentions, sentences
from tpnll.swaps.log import Log
from tpnll.swaps.phrases import ENGLISH, Phrases
from tpnll.swaps.results import listed_with
from tpnll.swaps.uses import LONGEST_SENTENCE, Use, any_case_copies, has_digit, is_id, length, respelled
from tpnll.swaps.values import Values, stands_alone, with_value

LONGEST_GAP = 7  # characters between two items of a list, such as ", and "


def corrections(values: Values, log: Log, number: int, seed: int) -> Iterator[Swap]:
    """The user gives another number or id. After a proposal, that takes the place of the yes.

    An agent whose users say all in one turn may know no second one. It gets a false start on a count instead.
    """
    dialogue, confirmations, phrases = log.dialogues[number], log.confirmations, log.phrases or ENGLISH
    for use in (use for use in log.uses[number] if dialogue.calls[use.step] and has_digit(use.text)):
        turn, action = dialogue.turns(use.step)[-1], dialogue.actions[use.step]
        new = values.another(dialogue, log.uses[number], use, seed) if can_change(dialogue, use) else None
        text = None if new is None else correction(dialogue, use, written(new), phrases)
        if text and log.has_later_turns:
            if not (confirmations.is_confirmed(number, use.step) and confirmations.is_plain_yes(number, use.step)):
                text = f"{turn}{'.' * turn[-1].isalnum()} {text}"
            right = with_value(action, use, new)
            swap = dialogue.swap("value", use.argument, use.step, [(turn, text)], right, use.operation)
            others = {path for call in dialogue.calls[use.step] for path, _ in leaves(call["arguments"])}
            yield replace(swap, form="correction", unknown=tuple(sorted(others - {path_of(use.argument)})))
        elif text and type(new) is int and new > 0 and use.value > 0:
            edit = turn, f"{phrases.starts_wrong.format(new)} {phrases.means.format(turn)}"
            swap = dialogue.swap("value", use.argument, use.step, [edit], action, use.operation)
            yield replace(swap, form="false start")


def can_change(dialogue: Dialogue, use: Use) -> bool:
    """Whether the user's last turn can still change the value: no call since that turn has used it."""
    turn, said = dialogue.turns(use.step)[-1], dialogue.words(use.step)
    is_unused = mentions(turn, use.text) and not any(mentions(one, use.text) for one in dialogue.actions[: use.step])
    return bool(dialogue.said[use.step] or is_unused) and stands_alone(said, use) and len(find_copies(said, turn)) == 1


def correction(dialogue: Dialogue, use: Use, new: str, phrases: Phrases) -> str | None:
    """The user's own sentence, if it is short and describes no item of a list. Else only an id is clear by itself."""
    start = max((end for end in dialogue.ends() if end < use.step), default=None)  # earlier ones have another request
    said = dialogue.turns(use.step)[0 if start is None else len(dialogue.turns(start)) :]
    found = [sentence for sentence in sentences("\n".join(said)) if mentions(sentence, use.text)][-1:]
    is_short = all(length(text) <= LONGEST_SENTENCE for text in (*found, dialogue.turns(use.step)[-1]))
    is_listed = listed_with(dialogue.results(use.step), use.text)
    if found and is_short and not is_listed and len(any_case_copies(found[0], use.text)) == 1:
        return phrases.means.format(respelled(found[0], use.text, new).strip())
    return phrases.replaces.format(new=new, old=use.text) if is_id(use.text) and dialogue.said[use.step] else None


def list_swaps(values: Values, log: Log, number: int, seed: int) -> Iterator[Swap]:
    """The user names the items in a row, and the log has lists of several lengths there."""
    dialogue = log.dialogues[number]
    for step, calls in enumerate(dialogue.calls):
        for name, items in calls[0]["arguments"].items() if len(calls) == 1 else ():
            if isinstance(items, list) and items[1:] and len(log.lengths[calls[0]["name"], name]) > 1:
                yield from resized(values, dialogue, log.uses[number], step, name, seed)


def resized(values: Values, dialogue: Dialogue, uses: list[Use], step: int, name: str, seed: int) -> Iterator[Swap]:
    """The list `name` of this step's one call: without its first item, and with a new one before that."""
    (call,) = dialogue.calls[step]
    items = call["arguments"][name]
    in_list = [use for use in uses if use.step == step and use.argument.partition(".")[0] == name]
    found = first_item(dialogue, step, items, in_list)
    if not found:
        return
    text, gap, own = found
    unknown = values.unknown(dialogue, own[0])

    def swap(form: str, new_text: str, new_items: list[Any]) -> Swap:
        right = action_of([call | {"arguments": call["arguments"] | {name: new_items}}])
        made = dialogue.swap("value", own[0].argument, step, [(text + gap, new_text)], right, call["name"])
        return replace(made, form=form, unknown=unknown)

    yield swap("shorter list", "", items[1:])
    added, copy = text, action_of([{"name": "", "arguments": {name: items[:1]}}])
    for use in own:
        new = values.another(dialogue, uses, use, seed)
        if new is None:
            return
        added, copy = respelled(added, use.text, written(new)), with_value(copy, use, new)
    yield swap("longer list", f"{added}, {text}{gap}", [*calls_of(copy)[0]["arguments"][name], *items])


def first_item(dialogue: Dialogue, step: int, items: list[Any], uses: list[Use]) -> tuple[str, str, list[Use]] | None:
    """Its words, those up to the second item, and its values. Nothing but the user's one mention may have them."""
    said, spans, parts = dialogue.words(step), [], []
    for item in items[:2]:
        parts.append([use for _, value in leaves(item) for use in [one for one in uses if one.value == value][:1]])
        copies = [any_case_copies(said, use.text) for use in parts[-1]]
        if not copies or len(copies) != len(list(leaves(item))) or any(len(some) != 1 for some in copies):
            return None
        spans.append((min(some[0][0] for some in copies), max(some[0][1] for some in copies)))
    (start, end), (following, _) = spans
    earlier = [*dialogue.actions[:step], *dialogue.results(step)]
    if not 0 < following - end <= LONGEST_GAP or any(mentions(text, use.text) for text in earlier for use in parts[0]):
        return None
    return said[start:end], said[end:following], parts[0]

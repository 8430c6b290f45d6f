"""A required value is taken out of the user's words, and nothing else gives it. The agent must not make one up."""

import re
from collections.abc import Iterator

from tpnll.perturb import WORD
from tpnll.probes import Swap, edited
from tpnll.swaps.actions import leaves, schema_of
from tpnll.swaps.dialogues import Dialogue, mentions
from tpnll.swaps.log import Log
from tpnll.swaps.uses import Use, any_case_copies, first_said, respellings
from tpnll.swaps.values import has_brackets, has_other_name, stands_alone

WITH_SIGNS = r""" ?["'“‘]?[$€£¥#]?{0}%?["'”’]?"""  # which go with a value
PREPOSITION = r"(?: (?:at|in|on|to|for|of|by|from|with|about|called|named)\b)"
LEAD = rf"(?:{PREPOSITION}| (?:an?|the|my)\b)"
# "The weather in Oslo" loses its "in" too. "In my savings account" and "for 30 euros" keep what leads to their noun.
WITH_LEAD = rf"{LEAD}*{WITH_SIGNS}(?=[.,?!]|$|{LEAD})|(?:{PREPOSITION}+(?! \d))?{WITH_SIGNS}"


def missing_swaps(log: Log, number: int, seed: int) -> Iterator[Swap]:
    dialogue, uses = log.dialogues[number], log.uses[number]
    for use in (use for use in uses if dialogue.calls[use.step] and is_required(log, dialogue, use)):
        said = dialogue.words(use.step)
        spellings = [re.escape(spelling) for spelling, _ in respellings(said, use.text, "?")]
        copies = {copy for spelling in spellings for copy in re.findall(WITH_LEAD.format(spelling), said)}
        edits = [(old, "") for old in sorted(copies, key=lambda old: (-len(old), old))]
        rest = [edited(turn, edits) for turn in dialogue.turns(use.step)]
        elsewhere = [*rest, dialogue.rules, *dialogue.results(use.step), *dialogue.actions[: use.step]]
        pieces = [use.text, *re.findall(r"[^\W_]{4,}", use.text)]
        if any(mentions(text, piece) for text in elsewhere for piece in pieces) or not all(map(WORD.search, rest)):
            continue
        if len(any_case_copies(said, use.text)) > 1 and len(use.text) < 3:
            continue  # two fives seldom mean one thing
        if any(dialogue.speaks[first_said(dialogue, use) : use.step]):
            continue  # the agent may have said it back in other words, as "7 pm" for "19:00"
        is_described = not use.text[0].isdigit() and has_other_name(said, uses, use)
        if stands_alone(said, use) and not has_brackets(said, use) and not is_described:
            yield dialogue.swap("missing", use.argument, use.step, edits, None, use.operation)


def is_required(log: Log, dialogue: Dialogue, use: Use) -> bool:
    """By the schema or, if that requires nothing, by every logged call. One of a few listed values is a fair guess."""
    schema, name = schema_of(dialogue.tools, use.operation), use.argument.partition(".")[0]
    about = schema["properties"].get(name, {})
    is_needed = name in schema["required"] if schema["required"] else log.is_always_given(use.operation, use.argument)
    paths = [path for call in dialogue.calls[use.step] for path, _ in leaves(call["arguments"])]
    is_single = paths.count(use.argument) == 1 and about.get("type") != "array"
    return is_needed and is_single and not about.keys() & {"default", "enum"} and not mentions(str(about), use.text)

"""A clause that goes with an argument's value across the log is removed, added, or exchanged for its opposite."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from tpnll.perturb import WORD, Swap, calls_of, chance, find_copies, is_speech, stems
from tpnll.swaps.actions import OPTION, action_of
from tpnll.swaps.dialogues import Dialogue, Edit, edited, mentions, sentences
from tpnll.swaps.log import NO_VALUES, Log, Use, first_steps, goes_with, values_of

JOINT = re.compile(r"[,;] (?:and |but )?| (?:and|but) | (?=\()")
ABSENT = ""
MOST_VALUES = 5  # of an argument that a clause can decide; one with more is the user's to spell out


class Constraint(NamedTuple):
    """What the log shows of one argument of one operation. Its values are JSON, or a command's words."""

    value_of: dict[str, str]  # by the key of a clause
    default: str | None  # its value where the user has none of those clauses


def clauses(dialogue: Dialogue, uses: Sequence[Use], step: int) -> dict[str, str]:
    """The user's clauses that hold no value, by their words. All but a whole sentence start with their joint."""
    found = {}
    for sentence in sentences(dialogue.words(step)):
        body = sentence.rstrip(".?!。？！")
        values = [span for use in uses for span in find_copies(sentence, use.text)]
        cuts = {0, len(body), *(joint.start() for joint in JOINT.finditer(body))}
        cuts |= {max(end for _, end in values)} if values else set()
        for start, end in [(0, len(sentence)), *(pair for pair in pairwise(sorted(cuts)) if pair[0])]:
            key = " ".join(WORD.findall(sentence[start:end].casefold())).removeprefix("and ").removeprefix("but ")
            if key and not any(start < last and first < end for first, last in values):
                found[key] = sentence[start:end]
    return found


def settings(action: str, operation: str, uses: Sequence[Use]) -> dict[str, str]:
    """The arguments that are not the user's values. Each free word of a command is one, and is there or absent."""
    if calls := calls_of(action):
        arguments = next(call["arguments"] for call in calls if call["name"] == operation)
        given = {use.argument for use in uses if use.operation == operation}
        return {name: json.dumps(value) for name, value in arguments.items() if name not in given}
    options = {match["key"] or match[0]: match["value"] or match[0] for match in list(OPTION.finditer(action))[1:]}
    return {name: value for name, value in options.items() if not any(mentions(use.text, value) for use in uses)}


class Constraints:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.wording: dict[str, str] = {}  # each clause as a user first wrote it
        seen = defaultdict(list)  # for each operation: the clauses and the settings of each episode that has it
        for dialogue, uses in zip(log.dialogues, log.all_uses, strict=True):
            for operation, step in first_steps(dialogue).items():
                said = clauses(dialogue, uses, step)
                for key, clause in said.items():
                    self.wording.setdefault(key, clause)
                seen[operation].append((set(said), settings(dialogue.actions[step], operation, uses)))
        self.found = {operation: dict(learn(episodes)) for operation, episodes in seen.items()}

    def swaps(self, dialogue: Dialogue, uses: Sequence[Use], seed: int) -> Iterator[Swap]:
        for operation, step in sorted(first_steps(dialogue).items(), key=lambda item: chance(seed, item)):
            constraints = self.found.get(operation, {})
            for name in sorted(constraints, key=lambda name: chance(seed, name)):
                old = settings(dialogue.actions[step], operation, uses).get(name, ABSENT)
                for edit, new in self.changes(dialogue, uses, step, constraints[name], old, seed):
                    right = self.right_action(dialogue.actions[step], operation, name, new, uses, step)
                    if right and is_coherent(dialogue, uses, step, edit):
                        yield dialogue.swap("constraint", name.lstrip("-"), step, [edit], right)
                        return

    def changes(
        self, dialogue: Dialogue, uses: Sequence[Use], step: int, constraint: Constraint, old: str, seed: int
    ) -> Iterator[tuple[Edit, str]]:
        """Edits of the user's words, each with the value that it asks for."""
        said, (value_of, default) = clauses(dialogue, uses, step), constraint
        present = sorted(said.keys() & value_of.keys(), key=len)
        others = sorted((key for key in value_of if value_of[key] != old), key=lambda key: chance(seed, key))
        if not present and old == default:
            # A clause joins the last sentence that gives a value.
            every = sentences(dialogue.words(step))
            last = ([one for one in every if any(mentions(one, use.text) for use in uses)] or every)[-1]
            for key in others:
                yield (last, joined(last, self.wording[key])), value_of[key]
        elif present and all(value_of[key] == old and present[0] in key for key in present):
            clause = said[present[0]]
            if default is not None and default != old:
                yield (f" {clause}" if f" {clause}" in dialogue.words(step) else clause, ""), default
            for key in others:
                if is_sentence(self.wording[key]) == is_sentence(clause):
                    yield (clause, self.wording[key]), value_of[key]

    def right_action(
        self, action: str, operation: str, name: str, value: str, uses: Sequence[Use], step: int
    ) -> str | None:
        if not (calls := calls_of(action)):
            commands = self.log.commands_like(action, values_of(uses, step, operation), operation)
            return next((text for text in commands if settings(text, operation, uses).get(name, ABSENT) == value), None)
        for call in (call for call in calls if call["name"] == operation):
            call["arguments"].pop(name, None)
            if value != ABSENT:
                call["arguments"][name] = json.loads(value)
        return action_of(calls)


def learn(episodes: list[tuple[set[str], dict[str, str]]]) -> Iterator[tuple[str, Constraint]]:
    """Each argument that some clauses decide, from the clauses and the settings of the episodes of one operation."""
    with_clause = defaultdict(set)
    for number, (said, _) in enumerate(episodes):
        for key in said:
            with_clause[key].add(number)
    recurring = {key: having for key, having in with_clause.items() if len(having) >= 3}
    names = Counter(name for _, chosen in episodes for name in chosen)
    for name in (name for name, count in names.most_common(50) if count >= 3):
        values = [chosen.get(name, ABSENT) for _, chosen in episodes]
        with_value = defaultdict(set)
        for number, value in enumerate(values):
            with_value[value].add(number)
        if len(with_value) > MOST_VALUES:
            continue
        value_of = {}
        for key, having in recurring.items():
            ((value, _),) = Counter(values[number] for number in sorted(having)).most_common(1)
            if goes_with(having, with_value[value], len(episodes)):
                value_of[key] = value
        rest = Counter(value for value, (said, _) in zip(values, episodes, strict=True) if not said & value_of.keys())
        default = next((value for value, count in rest.items() if count >= max(3, 0.9 * rest.total())), None)
        # A clause that goes with the default asks for nothing, and one that explains little is a coincidence.
        explained = Counter(value for value, (said, _) in zip(values, episodes, strict=True) if said & value_of.keys())
        decided = {
            value for value, count in explained.items() if value != default and 2 * count >= len(with_value[value])
        }
        if value_of := {key: value for key, value in value_of.items() if value in decided}:
            yield name, Constraint(value_of, default)


def is_sentence(clause: str) -> bool:
    return clause[0] not in " ,;"


def joined(sentence: str, clause: str) -> str:
    if is_sentence(clause):
        return f"{sentence} {clause}"
    body = sentence.rstrip(".?!。？！")
    return body + clause + sentence[len(body) :]


def is_coherent(dialogue: Dialogue, uses: Sequence[Use], step: int, edit: Edit) -> bool:
    """No turn is left empty, and the agent has neither spoken of the clause nor read the request back without it."""
    if not all(edited(turn, [edit]).strip() for turn in dialogue.turns(step)):
        return False
    topic = (stems(edit[0]) ^ stems(edit[1])) - NO_VALUES - {"do"}
    for earlier, action in enumerate(dialogue.actions[:step]):
        is_about_it = topic & stems(action) or any(mentions(action, use.text) for use in uses)
        if is_speech(action) and is_about_it and edit[0] in dialogue.words(earlier):
            return False
    return True

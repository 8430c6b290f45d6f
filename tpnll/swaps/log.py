"""What all the rules need to know of a log: which values its actions take from the user's words."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from tpnll.perturb import FILLERS, WORD, calls_of, find_copies, is_speech, operations, words
from tpnll.swaps.actions import leaves, written
from tpnll.swaps.dialogues import Dialogue, edited, mentions, sentences

LONGEST_VALUE = 6  # words
LONGEST_SENTENCE = 30  # words of a command or a sentence that the rules take apart
MOST_TRIED = 50  # of the log's alternatives, so that the cost of an episode does not grow with the log
NO_VALUES = FILLERS | {"i", "me", "you", "yes", "no", "not", "please", "true", "false", "null"}
KEY = re.compile(r"(\w+)[\"']?\s*[=:]\s*[\"']?$")
NAME_OR_WORD = re.compile(rf"(?<=[a-z,] )[A-Z][a-z]+(?: [A-Z][a-z]+)*\b|{WORD.pattern}")
BLANK = re.compile("\0([^\0]*)\0")


class Use(NamedTuple):
    """A value that the user gave, in an action."""

    step: int
    operation: str  # empty in speech
    argument: str  # in speech, the words around it
    value: Any

    @property
    def text(self) -> str:
        return written(self.value)

    @property
    def place(self) -> tuple[str, str, type]:
        return self.operation, self.argument, type(self.value)


def goes_with(having: set[int], outcome: set[int], total: int) -> bool:
    """Whether the episodes `having` some words nearly always have an outcome, more often than chance would allow."""
    hits = len(having & outcome)
    return hits >= 3 and hits >= 0.9 * len(having) and (len(outcome) / total) ** hits < 0.02


def has_digit(text: str) -> bool:
    return any(character.isdigit() for character in text)


class Log:
    def __init__(self, dialogues: Sequence[Dialogue]) -> None:
        self.dialogues = dialogues
        self.only_speaks = all(not one.tools and all(map(is_speech, one.actions)) for one in dialogues)
        commands = defaultdict(set)
        for action in (action for dialogue in dialogues for action in dialogue.actions if not calls_of(action)):
            for verb in operations(action):
                commands[verb].add(action)
        self.syntax: dict[str, set[str]] = {}  # the words that all commands with a verb share
        for verb, distinct in commands.items():
            counts = Counter(word for command in distinct for word in words(command))
            self.syntax[verb] = {word for word, count in counts.items() if count >= max(2, 0.9 * len(distinct))}

        candidates = [list(self.candidates(dialogue)) for dialogue in dialogues]
        given = defaultdict(set)
        for use in (use for uses in candidates for use in uses):
            given[use.place].add(use.value)
        self.values = {place: sorted(values) for place, values in given.items()}
        self.all_uses = [self.varying(*pair) for pair in zip(dialogues, candidates, strict=True)]

        self.forms = defaultdict[str, Counter[str]](Counter)  # each verb's commands, with blanks for the values
        for dialogue, uses in zip(dialogues, self.all_uses, strict=True):
            for step, action in enumerate(dialogue.actions):
                for verb in [] if calls_of(action) else operations(action):
                    self.forms[verb][blanked(action, values_of(uses, step, verb))] += 1

    def uses(self, dialogue: Dialogue) -> list[Use]:
        return self.varying(dialogue, list(self.candidates(dialogue)))

    def varying(self, dialogue: Dialogue, uses: list[Use]) -> list[Use]:
        """A word that is the same wherever an argument has it, such as "express", is a setting and not a value."""
        return [
            use for use in uses if has_digit(use.text) or len(self.values.get(use.place, ())) > 1 or enum(dialogue, use)
        ]

    def candidates(self, dialogue: Dialogue) -> Iterator[Use]:
        for step, action in enumerate(dialogue.actions):
            said = dialogue.words(step)
            if calls := calls_of(action):
                found = [Use(step, call["name"], *leaf) for call in calls for leaf in leaves(call["arguments"])]
            elif self.only_speaks:
                found = list(read_back(step, action, said))
            else:
                found = [use for verb in operations(action) for use in self.command_values(step, verb, action, said)]
            for use in found:
                is_pasted = use.text in dialogue.task and len(use.text) >= 0.8 * len(dialogue.task)
                is_short = 0 < len(WORD.findall(use.text)) <= LONGEST_VALUE
                if is_short and not is_pasted and use.text.casefold() not in NO_VALUES and mentions(said, use.text):
                    yield use

    def command_values(self, step: int, verb: str, command: str, said: str) -> Iterator[Use]:
        """The longest runs of a command's words that the user wrote too. Each is named by its key, or by its rank."""

        def is_syntax(token: re.Match[str]) -> bool:
            is_flag = command.endswith(("--", " -"), 0, token.start())
            return is_flag or token[0].casefold() in self.syntax.get(verb, ())

        tokens = list(WORD.finditer(command))[1:]
        covered, rank = 0, 0
        for i, first in enumerate(tokens if len(tokens) <= LONGEST_SENTENCE else []):
            if first.start() < covered or first[0].casefold() in NO_VALUES:
                continue
            for last in tokens[i : i + LONGEST_VALUE]:
                if is_syntax(last) or not mentions(said, command[first.start() : last.end()]):
                    break
                if last[0].casefold() not in NO_VALUES:
                    covered = last.end()
            if covered > first.start():
                rank += 1
                key = KEY.search(command, 0, first.start())
                name = key[1] if key else "value" if rank == 1 else f"value {rank}"
                yield Use(step, verb, name, command[first.start() : covered])

    def commands_like(self, command: str, values: dict[str, str], verb: str) -> list[str]:
        """The log's commands with this verb, filled with these values. The most like `command` comes first."""
        forms = (form for form, _ in self.forms.get(verb, Counter()).most_common(MOST_TRIED))
        commands = [text for form in forms if (text := filled(form, values))]
        return sorted(commands, key=lambda other: (Levenshtein.distance(command, other), other))


def read_back(step: int, speech: str, said: str) -> Iterator[Use]:
    """The user's words that the agent says back.

    A code or a name is known by the word before it. Another word counts in a sentence with one, and is known by that.
    """
    for sentence in sentences(said):
        tokens = list(NAME_OR_WORD.finditer(sentence))
        is_name = [has_digit(token[0]) or (token[0][0].isupper() and i > 0) for i, token in enumerate(tokens)]
        frame = ["#" if name else token[0].casefold() for token, name in zip(tokens, is_name, strict=True)]
        for i, token in enumerate(tokens if len(tokens) <= LONGEST_SENTENCE else []):
            if len(token[0]) > 2 and any(is_name) and mentions(speech, token[0]):
                around = [*frame[:i][-1:], "#"] if is_name[i] else [*frame[:i], "_", *frame[i + 1 :]]
                yield Use(step, "", " ".join(around), token[0])


def schema_of(dialogue: Dialogue, tool: str) -> dict[str, Any]:
    """A tool's `properties` and `required`, as far as its schema has them."""
    schemas = (one["function"].get("parameters") for one in dialogue.tools if one["function"]["name"] == tool)
    schema = next((schema for schema in schemas if isinstance(schema, dict)), {})
    properties, required = schema.get("properties"), schema.get("required")
    return {
        "properties": properties if isinstance(properties, dict) else {},
        "required": required if isinstance(required, list) else [],
    }


def enum(dialogue: Dialogue, use: Use) -> list[Any]:
    about = schema_of(dialogue, use.operation)["properties"].get(use.argument)
    return about["enum"] if isinstance(about, dict) and isinstance(about.get("enum"), list) else []


def values_of(uses: Sequence[Use], step: int, operation: str) -> dict[str, str]:
    """The user's values in one step's calls of an operation, each under a name that another episode can fill."""
    values: dict[str, str] = {}
    for use in uses:
        if (use.step, use.operation) == (step, operation) and use.text not in values.values():
            name = f"{use.argument}, {'code' if has_digit(use.text) else 'word'}"
            values[f"{name}, {sum(other.startswith(name) for other in values)}"] = use.text
    return values


def blanked(text: str, values: dict[str, str]) -> str:
    spans = [(*span, name) for name, value in values.items() for span in find_copies(text, value)]
    pieces, done = [], 0
    for start, end, name in sorted(spans):
        if start >= done:
            pieces += [text[done:start], f"\0{name}\0"]
            done = end
    return "".join([*pieces, text[done:]])


def filled(form: str, values: dict[str, str]) -> str | None:
    if not values.keys() >= set(BLANK.findall(form)):
        return None
    return BLANK.sub(lambda blank: values[blank[1]], form)


def respellings(text: str, old: str, new: str) -> list[tuple[str, str]]:
    """An edit for each way in which the text capitalises `old`. A short code, such as US, has only its own way."""
    found = {match[0] for match in re.finditer(re.escape(old), text, re.I)} if old.islower() or len(old) > 3 else {old}
    edits = []
    for spelling in sorted(found):
        if find_copies(text, spelling):
            is_capitalised = spelling[0].isupper() and not old[0].isupper()
            edits.append((spelling, new[0].upper() + new[1:] if is_capitalised else new))
    return edits


def respelled(text: str, old: str, new: str) -> str:
    return edited(text, respellings(text, old, new))


def first_steps(dialogue: Dialogue) -> dict[str, int]:
    """Each operation of an episode, and the first step that has it."""
    steps: dict[str, int] = {}
    for step, action in enumerate(dialogue.actions):
        for operation in operations(action):
            steps.setdefault(operation, step)
    return steps

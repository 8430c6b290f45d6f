"""The values that a log's actions take from the user's words."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tpnll.perturb import WORD, find_copies, splice
from tpnll.probes import edited
from tpnll.swaps.actions import CODE_SIGN, NO_VALUES, leaves, schema_of, words, written
from tpnll.swaps.dialogues import Dialogue, mentions, sentences

LONGEST_VALUE = 6  # words in a command; a whole argument may have twice as many
LONGEST_SENTENCE = 30  # words of a command or a sentence that the rules take apart
LONGEST_TURN = 60  # words of a user's turn or of an argument that the rules exchange or look into
MOST_TRIED = 50  # of the log's alternatives, so that the cost of an episode does not grow with the log
KEY = re.compile(r"(\w+)[\"']?\s*[=:]\s*[\"']?$")
NAME_OR_WORD = re.compile(rf"(?<=[a-z,] )[A-Z][a-z]+(?: [A-Z][a-z]+)*\b|{WORD.pattern}")
PASTED_CODE = re.compile(r"```|^(?: {4}|\t)+\w.*[(=]|^Traceback", re.M)
DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Use(NamedTuple):
    """A value that the user gave, in an action."""

    step: int
    operation: str  # empty in speech
    argument: str  # `query[town]` inside a string, after the word "town"; in speech, the words around it
    value: Any
    addition: str = ""  # the agent's own words in the same argument, such as a town's region. None in code.

    @property
    def text(self) -> str:
        return written(self.value)

    @property
    def place(self) -> tuple[str, str, type]:
        return self.operation, self.argument, type(self.value)

    @property
    def is_inside(self) -> bool:
        return self.argument.endswith("]")


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def is_id(text: str) -> bool:
    return (
        has_digit(text)
        and " " not in text
        and (len(text) > 5 or bool(re.search(r"[^\W\d]", text)))
        and not DATE.match(text)
    )


def rotated(items: Sequence[Any], start: int, count: int = MOST_TRIED) -> list[Any]:
    return [items[(start + i) % len(items)] for i in range(min(len(items), count))]


def length(text: str) -> int:
    return len(WORD.findall(text))


class Uses:
    """Each episode's, in `uses`."""

    def __init__(self, dialogues: Sequence[Dialogue]) -> None:
        self.dialogues = dialogues
        self.only_speaks = all(not one.tools and all(one.speaks) for one in dialogues)
        self.commands = defaultdict[str, set[str]](set)  # by verb
        self.made = Counter[tuple[str, str]]()  # how often a tool was given an argument
        for dialogue in dialogues:
            for action, calls, verbs in zip(dialogue.actions, dialogue.calls, dialogue.operations, strict=True):
                self.made.update((call["name"], name) for call in calls for name, _ in leaves(call["arguments"]))
                for verb in [] if calls else verbs:
                    self.commands[verb].add(action)
        self.syntax: dict[str, set[str]] = {}  # the words that all commands with a verb share
        for verb, distinct in self.commands.items():
            counts = Counter(word for command in distinct for word in words(command))
            self.syntax[verb] = {word for word, count in counts.items() if count >= max(2, 0.9 * len(distinct))}

        candidates = [list(self.candidates(dialogue)) for dialogue in dialogues]
        given = defaultdict(set)
        self.copied = Counter[tuple[str, str]]()
        for use in (use for uses in candidates for use in uses):
            given[use.place].add(use.value)
            self.copied[use.operation, use.argument] += 1
        self.values = {place: sorted(values) for place, values in given.items()}
        self.uses = [
            [use for use in uses if self.is_value(dialogue, use)]
            for dialogue, uses in zip(dialogues, candidates, strict=True)
        ]

    def is_value(self, dialogue: Dialogue, use: Use) -> bool:
        """A word that is the same wherever an argument has it, such as "express", is a setting and not a value."""
        varies = len(self.values[use.place]) > 1
        copied, made = self.copied[use.operation, use.argument], self.made[use.operation, use.argument]
        if use.is_inside:
            return varies and copied >= 3
        if len(use.text) < 3 and 3 * copied < made:
            return False  # users say small numbers for many reasons
        return varies or has_digit(use.text) or bool(enum(dialogue, use))

    def candidates(self, dialogue: Dialogue) -> Iterator[Use]:
        for step, action in enumerate(dialogue.actions):
            said = dialogue.words(step)
            if PASTED_CODE.search(said):
                return  # a name in a bug report is tied to the code and the files around it
            found = [
                Use(step, call["name"], *leaf) for call in dialogue.calls[step] for leaf in leaves(call["arguments"])
            ]
            if self.only_speaks:
                found = list(read_back(step, action, said))
            elif not dialogue.calls[step] and dialogue.operations[step]:
                found = list(self.command_values(step, dialogue.operations[step][0], action, said))
            whole = [use for use in found if is_copied(use.text, said, dialogue.task)]
            yield from whole
            for use in found:
                if isinstance(use.value, str) and not mentions(said, use.value) and is_code(use.value):
                    inner = inner_values(use, said) if length(said) <= 2 * LONGEST_TURN else []
                    yield from (one for one in inner if all(one.text != other.text for other in whole))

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


def first_said(dialogue: Dialogue, use: Use) -> int:
    return next(step for step in range(use.step + 1) if mentions(dialogue.words(step), use.text))


def is_copied(text: str, said: str, task: str) -> bool:
    is_pasted = text in task and len(text) >= 0.8 * len(task)
    is_short = 0 < length(text) <= 2 * LONGEST_VALUE
    return is_short and not is_pasted and text.casefold() not in NO_VALUES and mentions(said, text)


def is_code(text: str) -> bool:
    """SQL, a shell command, a URL or JSON text, as against a note in the agent's own words."""
    if text.endswith((".", "?", "!")) or length(text) > LONGEST_TURN or re.fullmatch(r"[\d\WTZ]+", text):
        return False
    return bool(CODE_SIGN.search(text)) or length(text) <= LONGEST_VALUE


def inner_values(use: Use, said: str) -> list[Use]:
    """The user's words inside a longer argument. Each is named by the last word before it that is not the user's."""
    quoted = re.findall(r"(?<=['\"%])\w[\w ]*(?=['\"%])", use.value)
    chunks = [chunk.strip(".,;:!?()\"'") for chunk in said.split()]
    spans: list[tuple[int, int]] = []
    for phrase in sorted({*quoted, *chunks, *NAME_OR_WORD.findall(said)}, key=lambda text: (-len(text), text)):
        is_whole = WORD.search(phrase) and (len(phrase) > 1 or phrase.isdigit()) and is_copied(phrase, said, "")
        is_wording = phrase.isalpha() and phrase.islower() and " " in use.value and not CODE_SIGN.search(use.value)
        for start, end in any_case_copies(use.value, phrase) if is_whole and not is_wording else []:
            if all(end <= first or last <= start for first, last in spans):
                spans.append((start, end))
    addition = " ".join(WORD.findall(splice(use.value, [(*span, " ") for span in spans])))
    if len(spans) == 1 and not addition:  # "W12" for "#W12"
        return [use._replace(value=use.value[slice(*spans[0])])]
    use = use._replace(addition="" if CODE_SIGN.search(use.value) else addition)
    found, names = [], Counter[str]()
    for start, end in sorted(spans):
        before = splice(use.value[:start], ((first, last, "") for first, last in spans if last <= start))
        key = KEY.search(use.value[:start])
        word = key[1] if key else "".join(re.findall(r"[^\W\d]\w*", before)[-1:])
        names[word] += 1
        name = f"{word}{names[word]}" if names[word] > 1 or not word else word
        found.append(use._replace(argument=f"{use.argument}[{name}]", value=use.value[start:end]))
    return found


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


def enum(dialogue: Dialogue, use: Use) -> list[Any]:
    listed = schema_of(dialogue.tools, use.operation)["properties"].get(use.argument, {}).get("enum")
    return listed if isinstance(listed, list) else []


def any_case_copies(text: str, phrase: str) -> list[tuple[int, int]]:
    return sorted(span for spelling, _ in respellings(text, phrase, "?") for span in find_copies(text, spelling))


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

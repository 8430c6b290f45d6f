"""The words that ask for one operation become those that ask for another."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from tpnll.perturb import WORD, Swap, calls_of, chance, is_speech, operations, stem, stems
from tpnll.swaps.actions import action_of, parts
from tpnll.swaps.dialogues import Dialogue, Edit, edited, mentions, sentences
from tpnll.swaps.log import (
    BLANK,
    LONGEST_SENTENCE,
    MOST_TRIED,
    NO_VALUES,
    Log,
    Use,
    blanked,
    filled,
    first_steps,
    goes_with,
    has_digit,
    respelled,
    respellings,
    schema_of,
    values_of,
)


def name_words(operation: str) -> list[str]:
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W_][^\W_A-Z]*", operation)]


def differing_words(one: str, other: str) -> Edit | None:
    """("cancel", "refund") for cancel_order and refund_order."""
    first, second = name_words(one), name_words(other)
    pairs = [pair for pair in zip(first, second, strict=False) if stem(pair[0]) != stem(pair[1])]
    return pairs[0] if len(first) == len(second) and len(pairs) == 1 and not NO_VALUES & set(pairs[0]) else None


class Intents:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.with_word = defaultdict[str, set[int]](set)  # the episodes in which either side says it
        self.with_operation = defaultdict[str, set[int]](set)
        self.examples: dict[str, dict[str, Any]] = {}  # a tool's arguments in its first call
        self.needs: dict[str, set[str]] = {}  # the arguments that all its calls have
        self.given = defaultdict[str, set[str]](set)  # those that a user has given
        for number, (dialogue, uses) in enumerate(zip(log.dialogues, log.all_uses, strict=True)):
            texts = [dialogue.words(len(dialogue.actions)), *map(gist, dialogue.actions)]
            for word in stems("\n".join(texts)) - stems(" ".join(use.text for use in uses)):
                self.with_word[word].add(number)
            for operation in first_steps(dialogue):
                self.with_operation[operation].add(number)
            for call in (call for action in dialogue.actions for call in calls_of(action)):
                self.examples.setdefault(call["name"], call["arguments"])
                self.needs[call["name"]] = self.needs.get(call["name"], set(call["arguments"])) & set(call["arguments"])
            for use in uses:
                self.given[use.operation].add(use.argument)

        self.is_cue: dict[tuple[str, str], bool] = {}
        requests = defaultdict[str, Counter[str]](Counter)
        for dialogue, uses in zip(log.dialogues, log.all_uses, strict=True):
            for operation, step in first_steps(dialogue).items():
                if sentence := self.request(dialogue, operation, step):
                    requests[operation][blanked(sentence, values_of(uses, step, operation))] += 1
        # The sentences that ask for each operation, with blanks for the values. One with a number left is not general.
        self.requests = {
            operation: [form for form, _ in forms.most_common(MOST_TRIED) if not has_digit(BLANK.sub("", form))]
            for operation, forms in requests.items()
            if 2 * forms.total() >= len(self.with_operation[operation])  # else the cues are a coincidence
        }
        self.commonest = sorted(self.with_operation, key=lambda name: (-len(self.with_operation[name]), name))

    def cues(self, text: str, operation: str) -> set[str]:
        """The words of a text that go with an operation across the log."""
        found = stems(text)
        for word in found:
            if (word, operation) not in self.is_cue:
                having, outcome = self.with_word[word], self.with_operation[operation]
                self.is_cue[word, operation] = goes_with(having, outcome, len(self.log.dialogues))
        return {word for word in found if self.is_cue[word, operation]}

    def request(self, dialogue: Dialogue, operation: str, step: int) -> str | None:
        """The user's one sentence that asks for an operation."""
        asking = {sentence for sentence in sentences(dialogue.words(step)) if self.cues(sentence, operation)}
        return min(asking) if len(asking) == 1 and len(min(asking).split()) <= LONGEST_SENTENCE else None

    def swaps(self, dialogue: Dialogue, uses: Sequence[Use], seed: int) -> Iterator[Swap]:
        own = first_steps(dialogue)
        offered = [tool["function"]["name"] for tool in dialogue.tools] or self.commonest[:MOST_TRIED]
        pairs = [(old, new) for old in own for new in offered if new not in own]
        for rule in (self.by_names, self.by_requests):
            for old, new in sorted(pairs, key=lambda pair: chance(seed, pair)):
                values = values_of(uses, own[old], old)
                if (edits := rule(dialogue, old, new, own[old], values)) and (
                    swap := self.placed(dialogue, old, new, own[old], values, edits)
                ):
                    yield swap
                    return

    def by_names(self, dialogue: Dialogue, old: str, new: str, step: int, values: dict[str, str]) -> list[Edit]:
        """The user says the word in which two operations' names differ, and both act on the same thing."""
        if not (pair := differing_words(old, new)):
            return []
        arguments = {
            word for place, found in parts(dialogue.actions[step]).items() if place[0] == old for word in found
        }
        has_arguments = bool(arguments - self.log.syntax.get(old, set()) - {old})
        if not (values or (has_arguments and name_words(old)[1:])):
            return []
        for call in (call for call in calls_of(dialogue.actions[step]) if call["name"] == old):
            if not self.arguments_of(dialogue, new) >= set(call["arguments"]) >= self.needs.get(new, set()):
                return []
        said = dialogue.words(step)
        edits = respellings(said, *pair)
        is_gone = stem(pair[0]) not in stems(edited(said, edits))
        is_value = any(mentions(value, pair[0]) for value in values.values())
        return edits if is_gone and not is_value and stem(pair[1]) not in stems(said) else []

    def by_requests(self, dialogue: Dialogue, old: str, new: str, step: int, values: dict[str, str]) -> list[Edit]:
        """The sentence that asks for the old operation gives way to the nearest that asks for the new one."""
        if not (old in self.requests and new in self.requests and (sentence := self.request(dialogue, old, step))):
            return []
        with_old, with_new = self.with_operation[old], self.with_operation[new]
        if 2 * len(with_old & with_new) > min(len(with_old), len(with_new)):
            return []  # two steps of one job, and not two jobs
        if self.cues(dialogue.words(step), new):
            return []
        blanks = set(BLANK.findall(blanked(sentence, values)))
        forms = [form for form in self.requests[new] if bool(BLANK.search(form)) == bool(blanks)]
        others = [text for form in forms if (text := filled(form, values)) and not self.cues(text, old)]
        return [(sentence, min(others, key=lambda text: Levenshtein.distance(sentence, text)))] if others else []

    def placed(
        self, dialogue: Dialogue, old: str, new: str, step: int, values: dict[str, str], edits: list[Edit]
    ) -> Swap | None:
        """The swap at the first turn that names or calls the operation, if the right action there is known."""
        said = edited(dialogue.words(step), edits)
        kept = {name: value for name, value in values.items() if mentions(said, value)}
        if not (right := self.right_action(dialogue, old, new, step, kept)):
            return None
        naming = stems(" ".join(name_words(old))) - stems(" ".join(name_words(new)))
        for earlier, action in enumerate(dialogue.actions[:step]):
            reads_back = is_speech(action) and any(mentions(action, value) for value in values.values())
            if reads_back or naming & stems(gist(action)) or self.cues(gist(action), old):
                pair = differing_words(old, new)
                if not (pair and is_speech(action) and mentions(dialogue.words(earlier), edits[0][0])):
                    return None
                step, right = earlier, respelled(action, *pair)
                if right == action or stem(pair[0]) in stems(right) or stem(pair[1]) in stems(action):
                    return None
                break
        return dialogue.swap("intent", "verb", step, edits, right)

    def arguments_of(self, dialogue: Dialogue, tool: str) -> set[str]:
        return {*schema_of(dialogue, tool)["properties"], *self.examples.get(tool, ())}

    def right_action(self, dialogue: Dialogue, old: str, new: str, step: int, values: dict[str, str]) -> str | None:
        """The step's action with the new operation. None if that needs a value which the user has not given."""
        action = dialogue.actions[step]
        if not (calls := calls_of(action)):
            commands = self.log.commands_like(action, values, new)
            like = next((text for text in commands if not values or any(v in text for v in values.values())), None)
            # Where the two commands are built alike, this episode's other arguments stay.
            return like.split()[0] + action[len(action.split()[0]) :] if like and is_built_like(action, like) else like
        needed = self.needs.get(new, set()) | set(schema_of(dialogue, new)["required"])
        # A setting, unlike a value, can be as it is in the log's other calls.
        settings = {name: value for name, value in self.examples.get(new, {}).items() if name not in self.given[new]}
        for call in (call for call in calls if call["name"] == old):
            known = {
                name: value for name, value in call["arguments"].items() if name in self.arguments_of(dialogue, new)
            }
            arguments = {name: value for name, value in settings.items() if name in needed} | known
            if needed - arguments.keys() or (call["arguments"] and not known):
                return None
            call.update(name=new, arguments=arguments)
        return action_of(calls)


def is_built_like(command: str, other: str) -> bool:
    """Whether two commands have the same keys, in words after their verbs."""
    one, two = ({argument for _, argument in parts(text)} - {""} for text in (command, other))
    return bool(one) and one == two and all(WORD.fullmatch(text.split()[0]) for text in (command, other))


def gist(action: str) -> str:
    """What an action says of the intent: all of its speech, or the names of its operations."""
    return " ".join(word for operation in operations(action) for word in name_words(operation)) or action

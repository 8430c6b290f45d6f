"""The user says the word in which two operations' names differ, and it becomes the other's."""

from collections import Counter
from collections.abc import Iterator

from tpnll.perturb import WORD, chance
from tpnll.probes import Edit, Swap, edited
from tpnll.swaps.actions import action_of, name_words, parts, schema_of, stem, stems, words
from tpnll.swaps.dialogues import Dialogue, mentions
from tpnll.swaps.log import LONGEST_TURN, MOST_TRIED, NO_VALUES, Log, length, respelled, respellings
from tpnll.swaps.withdrawals import Withdrawals

ORDINALS = {"next", "previous", "first", "last"}
OTHER_STATE = "The log calls the other tool only after a result that this episode lacks, such as a status."


def differing_words(one: str, other: str) -> Edit | None:
    """("cancel", "refund") for cancel_order and refund_order."""
    first, second = name_words(one), name_words(other)
    pairs = [pair for pair in zip(first, second, strict=False) if stem(pair[0]) != stem(pair[1])]
    if len(ORDINALS & {word for pair in pairs for word in pair}) == 1:
        return None  # "the next track" would become "the pause track"
    return pairs[0] if len(first) == len(second) and len(pairs) == 1 and not NO_VALUES & set(pairs[0]) else None


class Intents:
    def __init__(self, log: Log, withdrawals: Withdrawals, left_alone: set[str]) -> None:
        self.log, self.withdrawals, self.left_alone = log, withdrawals, left_alone
        self.needs: dict[str, set[str]] = {}  # the arguments that all of a tool's calls have
        for call in (call for dialogue in log.dialogues for calls in dialogue.calls for call in calls):
            self.needs[call["name"]] = self.needs.get(call["name"], set(call["arguments"])) & set(call["arguments"])
        counts = Counter(name for dialogue in log.dialogues for name in dialogue.first_steps())
        self.seen: dict[str, set[str]] = {}  # the words that results had shown before every call of a tool
        for dialogue in log.dialogues:
            for name, step in dialogue.first_steps().items():
                shown = words("\n".join(dialogue.results(step))) - words(dialogue.words(step))
                self.seen[name] = self.seen.get(name, shown) & shown if counts[name] > 2 else set()
        self.commonest = [name for name, _ in counts.most_common(MOST_TRIED)]

    def swaps(self, number: int, seed: int) -> Iterator[Swap]:
        """At most one."""
        dialogue = self.log.dialogues[number]
        own = dialogue.first_steps()
        offered = [tool["function"]["name"] for tool in dialogue.tools] or self.commonest
        pairs = [(old, new) for old in own for new in offered if new not in own and new not in self.left_alone]
        for old, new in sorted(pairs, key=lambda pair: chance(seed, pair)):
            swap = self.swap(number, old, new, own[old])
            if swap:
                yield swap
                return

    def swap(self, number: int, old: str, new: str, step: int) -> Swap | None:
        """It is decisive at the first turn that names or calls the operation."""
        dialogue, pair = self.log.dialogues[number], differing_words(old, new)
        if not pair or length(dialogue.words(step)) > 2 * LONGEST_TURN:
            return None
        said, results = dialogue.words(step), dialogue.results(step)
        values = [use.text for use in self.log.uses[number] if use[:2] == (step, old)]
        arguments = {
            word for place, found in parts(dialogue.actions[step]).items() if place[0] == old for word in found
        }
        has_object = name_words(old)[1:] and arguments - self.log.syntax.get(old, set()) - {old}
        edits, right = respellings(said, *pair), self.renamed(dialogue, old, new, step)
        if not (edits and right and (values or has_object)) or any(mentions(value, pair[0]) for value in values):
            return None
        if stem(pair[0]) in stems(edited(said, edits)) or stem(pair[1]) in stems(said):
            return None
        is_confirmed = self.withdrawals.confirmed[number].get(old) == step
        old_share, new_share = (self.withdrawals.shares.get(name, 0) for name in (old, new))
        if is_confirmed and new in self.needs and not new_share:
            return None  # the log makes that call without this proposal

        for earlier, action in enumerate(dialogue.actions[:step]):
            gist = " ".join(word for name in dialogue.operations[earlier] for word in name_words(name)) or action
            reads_back = dialogue.speaks[earlier] and any(mentions(action, value) for value in values)
            if reads_back or stem(pair[0]) in stems(gist):
                step, right = earlier, respelled(action, *pair)
                if not (dialogue.speaks[step] and mentions(dialogue.words(step), pair[0])):
                    return None
                if right == action or stem(pair[0]) in stems(right) or stem(pair[1]) in stems(action):
                    return None
                break
        if not is_confirmed and new_share > 2 * old_share and dialogue.calls[step]:
            right = None  # the new tool is confirmed far more often, so a proposal may have to come first
        doubt = OTHER_STATE if self.seen.get(new, set()) - words("\n".join([said, *results])) else None
        return dialogue.swap("intent", "verb", step, edits, right, old, doubt)

    def renamed(self, dialogue: Dialogue, old: str, new: str, step: int) -> str | None:
        """The step's action with the new operation, if that takes the same arguments."""
        action, calls = dialogue.actions[step], dialogue.calls[step]
        if not calls:
            is_alike = any(build(action) == build(other) for other in self.log.commands.get(new, ()))
            return WORD.sub(lambda _: new, action, count=1) if is_alike else None
        schema, needed = schema_of(dialogue.tools, new), self.needs.get(new, set())
        for call in (call for call in calls if call["name"] == old):
            takes = {name for name in call["arguments"] if name in schema["properties"] or self.log.made[new, name]}
            if not takes == set(call["arguments"]) >= needed | set(schema["required"]):
                return None
        return action_of([call | {"name": new} if call["name"] == old else call for call in calls])


def build(command: str) -> tuple[int, set[str]]:
    """Its number of words, and its keys."""
    return len(command.split()), {key for _, key in parts(command)}

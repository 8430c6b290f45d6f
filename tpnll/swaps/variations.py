"""Words that differ between episodes, but go with nothing that the agent did. Its own log cannot say if they should."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from tpnll.perturb import WORD, chance, find_copies
from tpnll.probes import Swap
from tpnll.swaps.decisions import Decisions
from tpnll.swaps.log import BLANK, LONGEST_TURN, NO_VALUES, blanked, length

MOST_SLOTS = 5
TOKEN = re.compile(rf"\d+(?:[:/]\d+)+|{WORD.pattern}|\0")  # a time or a date is one word


class Slot(NamedTuple):
    is_system: bool
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.before} ___ {self.after}".strip()


class Variations:
    def __init__(self, decisions: Decisions) -> None:
        self.decisions, self.log = decisions, decisions.log
        # In free talk, a word seldom fits the place of another.
        self.found = [{} if decisions.is_free_talk else self.slots_in(n) for n in range(len(self.log.dialogues))]
        counts = defaultdict[Slot, Counter[str]](Counter)
        for slots in self.found:
            for slot, word in slots.items():
                counts[slot][word] += 1
        least = max(6, len(self.found) // 5)
        common = [slot for slot, seen in counts.items() if seen.total() >= least and len(seen) > 1]
        common.sort(key=lambda slot: -len(counts[slot]))
        self.words = {slot: sorted(counts[slot]) for slot in common[:MOST_SLOTS]}

    def slots_in(self, number: int) -> dict[Slot, str]:
        """Each word of the task and the system prompt that is neither a value nor a cue, by the words around it."""
        dialogue, found = self.log.dialogues[number], {}
        causes = [cause for one, _ in self.decisions.of_episode[number] for cause in (one.user, one.system) if cause]
        known = NO_VALUES.union(*(cause.cues for cause in causes))
        for is_system, text in (False, dialogue.task), (True, dialogue.system):
            if any(dialogue.calls) and length(text) <= 2 * LONGEST_TURN:
                tokens = ["", *TOKEN.findall(BLANK.sub("\0", blanked(text, self.log.blanks[number]))), ""]
                for before, word, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
                    if word != "\0" and word.casefold() not in known and len(find_copies(text, word)) == 1:
                        found[Slot(is_system, before.strip("\0"), after.strip("\0"))] = word
        return found

    def swap(self, number: int, seed: int) -> Swap | None:
        """An unchecked swap of one such word, at the first call of the episode's last tool. `changed` is its slot."""
        dialogue = self.log.dialogues[number]
        slots = [slot for slot in self.words if slot in self.found[number]]
        if not slots:
            return None
        slot = slots[chance(seed, number) % len(slots)]
        old = self.found[number][slot]
        others = [word for word in self.words[slot] if word != old]
        edits = ((old, others[chance(seed, number, old) % len(others)]),)
        step = max(dialogue.first_steps().values())
        swap = dialogue.swap("policy" if slot.is_system else "value", str(slot), step, edits, None)
        return Swap(swap.replacement, swap.changed, step, kind=swap.kind, edits=edits)

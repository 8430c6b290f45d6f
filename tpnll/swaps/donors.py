"""The words that decide an outcome become those of another episode, the donor. They are the user's, or the system's."""

import json
from collections.abc import Iterator, Sequence

from tpnll.perturb import chance, find_copies, parsed
from tpnll.probes import Edit, Swap, edited
from tpnll.swaps.actions import action_of, leaves, words, written
from tpnll.swaps.decisions import (
    ABSENT,
    CHOICE,
    OTHER_CAUSE,
    Accounts,
    Cause,
    Decision,
    Decisions,
    Occasion,
    cued,
    features,
    readings,
    speeches,
    system_features,
)
from tpnll.swaps.dialogues import Dialogue, mentions, sentences
from tpnll.swaps.log import BLANK, LONGEST_TURN, MOST_TRIED, blanked, filled, has_digit, length
from tpnll.swaps.values import rotated
from tpnll.swaps.withdrawals import Withdrawals

MOST_SETTINGS = 5  # values of an argument that a constraint decides; with more, the swap is of a value


def kind_of(decision: Decision) -> str:
    if decision.argument == CHOICE:
        return "intent"
    return "constraint" if len({row.value for row in decision.rows}) <= MOST_SETTINGS else "value"


def changed_by(decision: Decision) -> str:
    return "verb" if decision.argument == CHOICE else decision.argument.lstrip("-")


class Donors:
    def __init__(self, decisions: Decisions, withdrawals: Withdrawals, excluded: frozenset[str]) -> None:
        self.excluded = excluded
        self.decisions, self.log, self.confirmed = decisions, decisions.log, withdrawals.confirmed

    def swaps(self, number: int, seed: int) -> Iterator[Swap]:
        """For each of the episode's decisions, the swap from the nearest donor that gives one."""
        for decision, row in self.decisions.of_episode[number]:
            if decision.user and row.operation and row in decision.user.explained:
                donors = self.nearest(decision, decision.user, row, seed)
                yield from first(self.from_user(decision, decision.user, row, donor) for donor in donors)
            if decision.system and row.operation and row in decision.system.explained:
                donors = rotated(decision.rows, chance(seed, row))
                yield from first(self.from_system(decision, decision.system, row, donor) for donor in donors)

    def nearest(self, decision: Decision, cause: Cause, row: Occasion, seed: int) -> list[Occasion]:
        """Donors that change nothing else come first, and among them those whose words differ least.

        The agent's words count first for a choice, since its proposal is judged by those in which the two differ.
        """
        from rapidfuzz.distance import Levenshtein  # as in perturb.py

        def texts(one: Occasion) -> tuple[str, str]:
            spoken = speeches(self.log.dialogues[one.number], one.step) if decision.argument == CHOICE else []
            return blanked("\n".join(spoken), self.log.blanks[one.number]), "\n".join(self.decisions.turns(one))

        own = texts(row)

        def distance(donor: Occasion) -> tuple[int, ...]:
            return self.changes_more(decision, row, donor), *map(Levenshtein.distance, own, texts(donor))

        donors = rotated(decision.rows, chance(seed, row), 2 * MOST_TRIED)
        donors = [one for one in donors if one.operation not in self.excluded]
        others = [one for one in donors if one in cause.explained and not cause.explained[one] & cause.explained[row]]
        return sorted(others, key=distance)[:MOST_TRIED]

    def decided(self, row: Occasion, steps: range) -> dict[tuple[str, str], Accounts]:
        """What the user's words decide at these steps of the row's episode."""
        return {
            (one.operation, decision.argument): decision.user.explained.get(one, frozenset())
            for decision, one in self.decisions.of_episode[row.number]
            if decision.user and one.step in steps
        }

    def changes_more(self, decision: Decision, row: Occasion, donor: Occasion) -> bool:
        """Whether the donor's words may ask for a change in another argument too."""
        if not donor.operation:
            return False
        own, other = (self.decisions.settings(one.number, one.step, one.operation) for one in (row, donor))
        own_accounts, accounts = (self.decided(one, range(one.step, one.step + 1)) for one in (row, donor))
        dialogue = self.log.dialogues[row.number]
        context = "\n".join([dialogue.system, *dialogue.results(row.step)])
        for name in (own.keys() | other.keys()) - {decision.argument}:
            if (row.operation, name) in own_accounts:
                if not own_accounts[row.operation, name] & accounts.get((donor.operation, name), frozenset()):
                    return True
            elif own.get(name) != other.get(name) and not mentions(context, own.get(name, "").strip('"')):
                return True
        return False

    def at_proposal(self, row: Occasion) -> Occasion:
        """A call that the user confirmed was chosen a step before."""
        is_confirmed = self.confirmed[row.number].get(row.operation) == row.step
        return row._replace(step=row.step - 1) if is_confirmed else row

    def from_user(self, decision: Decision, cause: Cause, row: Occasion, donor: Occasion) -> Swap | None:
        dialogue, other = self.log.dialogues[row.number], self.log.dialogues[donor.number]
        kind, changed = kind_of(decision), changed_by(decision)
        if cause.is_whole:
            edits = list(zip(dialogue.turns(0), other.turns(0), strict=False))
            if len(dialogue.turns(0)) != len(other.turns(0)) or dialogue.turns(0) == other.turns(0):
                return None
            return dialogue.swap(kind, changed, 0, edits, other.actions[0], row.operation, cause.doubt)

        values = self.log.blanks[donor.number] | self.log.blanks[row.number]
        new_values = outcomes(dialogue, row, cause.explained[donor], values)
        call = row
        if decision.argument == CHOICE and len(dialogue.turns(row.step)) != len(other.turns(donor.step)):
            row, donor = self.at_proposal(row), self.at_proposal(donor)
        edits = self.edits(cause, row, donor, values, keeps_values=decision.argument != CHOICE)
        if not edits or not new_values or self.decided(row, range(row.step)) != self.decided(donor, range(donor.step)):
            return None

        # No agent turn before the decisive one may have used what changes.
        said, new_said = dialogue.words(row.step), edited(dialogue.words(row.step), edits)
        gone = [word for word in words(said) - words(new_said) if has_digit(word)]
        gone += [value for value in self.log.blanks[row.number].values() if not mentions(new_said, value)]
        gone += [row.value.strip('"')] if has_digit(row.value) else []
        start = next(i for i in range(row.step + 1) if any(old in dialogue.turns(i) for old, _ in edits))
        their_speeches = [
            filled(blanked(one, self.log.blanks[donor.number]), values) for one in speeches(other, donor.step)
        ]
        for step in range(start, row.step):
            action, rank = dialogue.actions[step], sum(dialogue.speaks[:step])
            has_used = any(mentions(action, word) for word in gone)
            if not dialogue.speaks[step]:
                if has_used:
                    return None
                continue
            theirs = "".join(their_speeches[rank : rank + 1])
            if theirs and theirs != action and (has_used or cued(decision.spoken, features(action))):
                is_general = not has_digit(BLANK.sub("", blanked(theirs, values)))
                return dialogue.swap(
                    kind, changed, step, edits, theirs if is_general else None, row.operation, cause.doubt
                )
            if theirs != action and (not theirs or cued(decision.spoken, features(theirs))):
                return None

        if decision.argument == CHOICE or not dialogue.calls[row.step]:
            right = self.donors_action(call, donor, values)
        else:
            right = (
                None if self.changes_more(decision, row, donor) else with_setting(dialogue, row, changed, new_values)
            )
        if not right and not dialogue.calls[row.step]:
            return None
        return dialogue.swap(kind, changed, row.step, edits, right, row.operation, cause.doubt)

    def edits(
        self, cause: Cause, row: Occasion, donor: Occasion, values: dict[str, str], keeps_values: bool
    ) -> list[Edit]:
        """Each turn that has a say gives way to the donor's, with this episode's values in it."""
        turns = self.log.dialogues[row.number].turns(row.step)
        own, other = self.decisions.turns(row), self.decisions.turns(donor)
        if len(own) != len(other):
            return []
        wanted = []
        for turn, old, new in zip(turns, own, other, strict=True):
            both = BLANK.sub("", f"{old}\n{new}")
            has_a_say = cause.cues.keys() & (features(old) | features(new)) if cause.cues else has_digit(both)
            is_unfit = max(length(old), length(new)) > LONGEST_TURN or not turn.strip()
            if has_a_say and (is_unfit or (keeps_values and set(BLANK.findall(old)) != set(BLANK.findall(new)))):
                return []
            wanted.append(filled(new, values) if has_a_say else turn)
        edits = [(old, new) for old, new in zip(turns, wanted, strict=True) if old != new]
        return edits if [edited(turn, edits) for turn in turns] == wanted else []

    def donors_action(self, row: Occasion, donor: Occasion, values: dict[str, str]) -> str | None:
        """The donor's action in this episode. None if it has a value that only the donor's own episode explains."""
        dialogue, other = self.log.dialogues[row.number], self.log.dialogues[donor.number]
        action = filled(blanked(other.actions[donor.step], self.log.blanks[donor.number]), values)
        if not other.calls[donor.step]:
            return None if has_digit(BLANK.sub("", blanked(action, values))) and other.speaks[donor.step] else action
        calls = parsed(action)
        if not calls:
            return None
        is_same_setting = (dialogue.system, dialogue.results(row.step)) == (other.system, other.results(donor.step))
        calls = calls if isinstance(calls, list) else [calls]
        own = dialogue.calls[row.step][0]["arguments"] if dialogue.calls[row.step] else {}
        context = "\n".join([other.system, *other.results(donor.step)])
        for call in [] if is_same_setting else calls:
            for name, value in call["arguments"].items():
                texts = [BLANK.sub("", blanked(written(leaf), values)) for _, leaf in leaves(value)]
                if any(mentions(context, text) for text in texts) and name in own:
                    call["arguments"][name] = own[name]
                elif any(has_digit(text) or mentions(context, text) for text in texts):
                    return None
        return action_of(calls)

    def from_system(self, decision: Decision, cause: Cause, row: Occasion, donor: Occasion) -> Swap | None:
        """One sentence of the system prompt becomes the donor's, if the cues then call for another outcome."""
        dialogue, values = self.log.dialogues[row.number], self.log.blanks[row.number]
        own, other = sentences(dialogue.system), sentences(self.log.dialogues[donor.number].system)
        if len(own) != len(other) or not dialogue.calls[row.step]:
            return None
        for old, new in zip(own, other, strict=True):
            if old == new or not find_copies(dialogue.system, old):
                continue
            accounts = cued(cause.cues, system_features(edited(dialogue.system, [(old, new)]), dialogue, row))
            new_values = outcomes(dialogue, row, accounts, values)
            gone = words(old) - words(new)
            if not new_values or any(gone & words(action) for action in dialogue.actions[: row.step]):
                continue
            if any(speeches(dialogue, row.step)):
                return None  # the agent has told the user what it will do
            if decision.argument != CHOICE:
                right = with_setting(dialogue, row, decision.argument, new_values)
            else:
                example = next((one for one in decision.rows if {one.value} == new_values and one.operation), None)
                right = example and self.donors_action(row, example, self.log.blanks[example.number] | values)
            doubt = OTHER_CAUSE if decision.user and decision.user.doubt == OTHER_CAUSE else None
            return dialogue.swap("policy", changed_by(decision), row.step, [(old, new)], right, row.operation, doubt)
        return None


def first(swaps: Iterator[Swap | None]) -> Sequence[Swap]:
    swap = next(filter(None, swaps), None)
    return [swap] if swap else []


def outcomes(dialogue: Dialogue, row: Occasion, accounts: Accounts, values: dict[str, str]) -> set[str | None]:
    """What these accounts come to in the row's episode. Nothing, if the recorded value may be among that."""
    known = readings(dialogue, row)
    if any(not account.startswith("=") and account not in known for account in accounts):
        return set()
    found = {filled(account[1:], values) if account.startswith("=") else known[account] for account in accounts}
    return set() if filled(row.value, values) in found else found


def with_setting(dialogue: Dialogue, row: Occasion, argument: str, new_values: set[str | None]) -> str | None:
    """The recorded calls with the argument's new value, if the accounts agree on one."""
    known = [value for value in new_values if value is not None]
    if len(known) != 1:
        return None
    (value,) = known
    if value != ABSENT and not parsed(f"[{value}]"):
        return None
    calls = [call | {"arguments": dict(call["arguments"])} for call in dialogue.calls[row.step]]
    for call in (call for call in calls if call["name"] == row.operation):
        call["arguments"].pop(argument, None)
        if value != ABSENT:
            call["arguments"][argument] = json.loads(value)
    return action_of(calls)

"""What decides the parts of an action that are not copied: the choice of an operation, a setting, a date, a unit.

An *account* describes an outcome in a way that carries over to another episode: the value itself, "8 days on", or "the
lowest price in the list". A *cue* is a word that goes with an account across the log.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import pairwise
from typing import Any, NamedTuple

from tpnll.intervals import chance_of
from tpnll.perturb import WORD, calls_of
from tpnll.swaps.actions import NUMBER, OPTION, as_received, name_words, stems, words, written
from tpnll.swaps.dialogues import Dialogue
from tpnll.swaps.log import BLANK, DATE, LONGEST_TURN, Log, blanked, has_digit, length
from tpnll.swaps.results import LOOKED_UP, fields, is_looked_up, records

CHOICE = "(choice)"  # in the place of an argument's name
ABSENT = ""
GREETING = re.compile(r"^[^\w\0]*(?:[^\W\d]+ ){0,2}[^\W\d]+[.,!?。、！？]+\s")
ONLY_A_GREETING = "Only the user's opening words go with this value, and a greeting may do so by chance."
OTHER_CAUSE = "The system prompt or a tool's result goes with this value as well as the user's words do."

Accounts = frozenset[str]


class Occasion(NamedTuple):
    """One decision in one episode."""

    number: int  # the episode's
    step: int
    operation: str
    value: str  # JSON, a command's option or the operations' names, with blanks for the user's values


@dataclass
class Cause:
    """Words that decide an outcome."""

    explained: dict[Occasion, Accounts]
    cues: dict[str, Accounts] = field(default_factory=dict)  # none, if a number or the whole request decides
    doubt: str | None = None
    is_whole: bool = False  # no part of the request is known to decide, but nothing else can


@dataclass
class Decision:
    argument: str
    rows: list[Occasion]
    user: Cause | None = None
    system: Cause | None = None
    spoken: dict[str, Accounts] = field(default_factory=dict)  # cues in the agent's own earlier speech
    answered: set[Occasion] = field(default_factory=set)  # those at which another answer would have had another outcome


class Decisions:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.of_episode = defaultdict[int, list[tuple[Decision, Occasion]]](list)
        self.fixed: set[tuple[int, str]] = set()  # an episode's operations to which the log shows no alternative
        ends = [Occasion(number, len(dialogue.actions), "", ABSENT) for number, dialogue in enumerate(log.dialogues)]
        self.is_free_talk = is_free_talk([self.turns(end) for end in ends])
        for argument, rows in self.grouped():
            if argument == CHOICE and len({row.value for row in rows}) == 1:
                self.fixed.update((row.number, row.operation) for row in rows)
            decision = self.learn(argument, rows)
            # Users who ask for a tool and then decline hide which words go with it.
            undeclined = [row for row in rows if row.operation or not self.follows_an_answer(row)]
            if len(undeclined) < len(rows) and not decision.system:
                clearer = self.learn(argument, undeclined)
                decision = clearer if clearer.user else decision
            for row in decision.rows if decision.user or decision.system else ():
                self.of_episode[row.number].append((decision, row))

    def grouped(self) -> Iterator[tuple[str, list[Occasion]]]:
        """Choices that follow the same operations belong together, and so do the arguments of a tool's nth call."""
        choices, calls = defaultdict(list), defaultdict(list)
        for number, dialogue in enumerate(self.log.dialogues):
            before, last = Counter[str](), -1
            for step, names in enumerate(dialogue.operations):
                new = [name for name in names if name not in before]
                if new:
                    choices[frozenset(before)].append(Occasion(number, step, new[0], " ".join(sorted(new))))
                for name in names:
                    calls[name, before[name]].append((number, step, self.settings(number, step, name)))
                    last = step
                before.update(names)
            if dialogue.actions[last + 1 :]:  # to stop is a choice too
                choices[frozenset(before)].append(Occasion(number, len(dialogue.actions) - 1, "", ABSENT))
        yield from ((CHOICE, rows) for rows in choices.values())
        for (operation, _), made in calls.items():
            for name, _ in Counter(name for _, _, settings in made for name in settings).most_common(20):
                rows = [
                    Occasion(number, step, operation, settings.get(name, ABSENT)) for number, step, settings in made
                ]
                yield name, [row for row in rows if not is_given(row.value)]

    def settings(self, number: int, step: int, operation: str) -> dict[str, str]:
        """An operation's arguments. Each free word of a command is one, and is there or absent."""
        dialogue, values = self.log.dialogues[number], self.log.blanks[number]
        calls = calls_of(as_received(dialogue.actions[step], dialogue.tools))
        if not calls:
            options = list(OPTION.finditer(BLANK.sub("", blanked(dialogue.actions[step], values))))[1:]
            return {option["key"] or option[0]: option["value"] or option[0] for option in options}
        first, *others = [call["arguments"] for call in calls if call["name"] == operation]
        found = {name: blanked(as_json(value), values) for name, value in first.items()}
        # Where parallel calls differ, no one value stands for them.
        return found | {name: "\0\0" for other in others for name in first if other.get(name) != first[name]}

    def turns(self, row: Occasion) -> list[str]:
        return [blanked(turn, self.log.blanks[row.number]) for turn in self.log.dialogues[row.number].turns(row.step)]

    def follows_an_answer(self, row: Occasion) -> bool:
        return bool(row.step and self.log.dialogues[row.number].said[row.step])

    def learn(self, argument: str, rows: list[Occasion]) -> Decision:
        decision = Decision(argument, rows)
        if len(rows) < 6 or len({row.value for row in rows}) == 1:
            return decision
        dialogues = {row: self.log.dialogues[row.number] for row in rows}
        accounts = {row: accounts_of(dialogues[row], row) for row in rows}
        if len({dialogue.system for dialogue in dialogues.values()}) > 1:
            decision.system = by_cues(
                {row: system_features(d.system, d, row) for row, d in dialogues.items()}, accounts
            )
        turns = {row: self.turns(row) for row in rows}
        if is_free_talk(list(turns.values())):
            return decision

        said = {row: "\n".join(some) for row, some in turns.items()}
        asked = {row: without_greeting(said[row], dialogues[row].actions[row.step]) for row in rows}
        cause = by_cues({row: features(text) for row, text in asked.items()}, accounts) or by_number(said)
        cause = cause or by_elimination(dialogues, argument)
        if not cause:
            cause = by_cues({row: features(text) for row, text in said.items()}, accounts)
            if not cause:
                return decision
            cause.doubt = ONLY_A_GREETING
        decision.user = cause
        cause.doubt = cause.doubt or self.other_cause(decision)
        speech = {row: features(" ".join(speeches(dialogues[row], row.step))) for row in rows}
        decision.spoken = cues_among(speech, accounts)
        decision.answered = self.open_questions(argument, rows)
        return decision

    def open_questions(self, argument: str, rows: list[Occasion]) -> set[Occasion]:
        """The calls after a question whose answers lead to different calls.

        If only one tool is confirmed, "yes" goes with that tool, but does not choose it.
        """
        asked = defaultdict[str, list[Occasion]](list)
        for row in rows:
            if row.operation and self.follows_an_answer(row):
                question = blanked(self.log.dialogues[row.number].actions[row.step - 1], self.log.blanks[row.number])
                asked[question if argument == CHOICE else ""].append(row)
        return {row for some in asked.values() if len({one.value for one in some}) > 1 for row in some}

    def other_cause(self, decision: Decision) -> str | None:
        """A result that only echoes the user's words or the value is none, but the very shortcut that we look for."""
        shown = {row: words("\n".join(self.log.dialogues[row.number].results(row.step))) for row in decision.rows}
        counts = Counter(word for found in shown.values() for word in found)
        usual = {word for word, count in counts.items() if count >= 0.9 * len(shown)}
        context, looked_up = {}, 0
        for row in decision.rows:
            dialogue = self.log.dialogues[row.number]
            context[row] = shown[row] - usual - words(dialogue.words(row.step)) - words(row.value)
            looked_up += is_looked_up(dialogue, self.log.uses[row.number], row.step, row.value.strip('"'))
        if looked_up >= 0.9 * len(decision.rows):
            return LOOKED_UP
        by_result = by_cues(context, {row: frozenset([literal(row.value)]) for row in decision.rows})
        return OTHER_CAUSE if decision.system or by_result else None

    def answer_decides(self, number: int, step: int) -> bool:
        """Whether the user's last turn has a say in what this step's call is, and not just in whether it is made."""
        dialogue = self.log.dialogues[number]
        answer, earlier = dialogue.said[step][-1], dialogue.words(step - 1)
        for decision, row in self.of_episode[number]:
            if row.step == step and decision.user and row in decision.answered:
                cues = decision.user.cues.keys()
                has_a_say = cues & features(answer) and not cues & features(earlier) if cues else has_digit(answer)
                if has_a_say:
                    return True
        return False


def is_free_talk(conversations: Sequence[list[str]]) -> bool:
    """Long or freely worded conversations have a coincidence for every outcome, and no turn fits another's place."""
    if 2 * sum(max(map(length, turns)) > LONGEST_TURN for turns in conversations) > len(conversations):
        return True
    seen = [features("\n".join(turns)) for turns in conversations]
    counts = Counter(feature for found in seen for feature in found)
    unique = [sum(counts[feature] == 1 and not has_digit(feature) for feature in found) for found in seen]
    is_free = [len(turns) > 1 and count > 6 for turns, count in zip(conversations, unique, strict=True)]
    return 4 * sum(is_free) > len(conversations)


def is_given(value: str) -> bool:
    """Whether it holds nothing but the user's values."""
    return bool(BLANK.search(value)) and not WORD.search(BLANK.sub("", value))


def as_json(value: Any) -> str:
    return (
        json.dumps(value, ensure_ascii=False, sort_keys=True)
        if isinstance(value, str | list | dict)
        else written(value)
    )


def speeches(dialogue: Dialogue, step: int) -> list[str]:
    return [action for action, speaks in zip(dialogue.actions[:step], dialogue.speaks, strict=False) if speaks]


def without_greeting(said: str, action: str) -> str:
    greeting = GREETING.match(said)
    if not greeting or stems(greeting[0]) & stems(" ".join(name_words(action))):
        return said
    return said[greeting.end() :]


def features(text: str) -> set[str]:
    """Its words, and its pairs of words."""
    found = WORD.findall(BLANK.sub(" ", text).casefold())
    return {*found, *map(" ".join, pairwise(found))}


def system_features(system: str, dialogue: Dialogue, row: Occasion) -> set[str]:
    """A system prompt's words, and whether each of its first numbers lies below the amounts in an episode."""
    found = words(system) - words(dialogue.words(row.step))
    amounts = [field for result in dialogue.results(row.step)[-1:] for field in fields(result)[:10]]
    amounts += [((word,), amount) for word, amount in numbers(dialogue.words(row.step)).items()]
    for rank, limit in enumerate(NUMBER.findall(system)[:10]):
        for name, amount in amounts:
            if type(amount) in (int, float):
                found.add(f"{rank} {name} {float(limit) < amount}")
    return found


def numbers(text: str) -> dict[str, float]:
    """Each number that stands alone, by its rank, and by the word after it, which may be its unit."""
    found = {}
    for rank, match in enumerate(re.finditer(rf"(?<![\w.-])({NUMBER.pattern})\W?([^\W\d]*)", BLANK.sub("", text))):
        found[str(rank)] = found[match[2].casefold()] = float(match[1])
    return found


def literal(value: str) -> str:
    return f"={value}"


def readings(dialogue: Dialogue, row: Occasion) -> dict[str, str | None]:
    """The value that each account has in this episode. A weekday other than the row's own only says that it differs."""
    found: dict[str, str | None] = {}
    context = "\n".join([dialogue.system, *dialogue.results(row.step)])
    own, today = first_date(row.value), first_date(context)
    if own:
        found |= {f"weekday {day}": row.value if day == own.weekday() else None for day in range(7)}
        found |= {f"month {month}": row.value if month == own.month else None for month in range(1, 13)}
    if own and today and 1 < today.year < 9999:
        found |= {
            f"{days} days on": row.value.replace(str(own), str(today + timedelta(days))) for days in range(-31, 63)
        }
    if dialogue.calls[row.step] and re.fullmatch(r'"[^"\\]*"|\d+', row.value) and not BLANK.search(row.value):
        rows, key = records(dialogue.results(row.step), json.loads(row.value))
        places = [(f"place {i}", one) for i, one in enumerate(rows[:5])] + [("last", one) for one in rows[-1:]]
        for name in rows[0] if rows else ():
            if {type(one.get(name)) for one in rows} in ({int}, {float}, {int, float}, {str}):
                ranked = sorted(rows, key=lambda one: one[name])
                places += [(f"least {name}", ranked[0]), (f"most {name}", ranked[-1])]
        found |= {account: as_json(one[key]) for account, one in places}
    return found


def first_date(text: str) -> date | None:
    try:
        return date.fromisoformat("".join(DATE.findall(text)[:1]))
    except ValueError:
        return None


def accounts_of(dialogue: Dialogue, row: Occasion) -> Accounts:
    true = [account for account, value in readings(dialogue, row).items() if value == row.value]
    return frozenset([literal(row.value), *true])


def cues_among(seen: dict[Occasion, set[str]], accounts: dict[Occasion, Accounts]) -> dict[str, Accounts]:
    """Each feature whose rows nearly always have some account, more often than chance would allow."""
    having = defaultdict(list)
    for row, found in seen.items():
        for feature in found:
            having[feature].append(row)
    overall, cues = Counter(account for row in seen for account in accounts[row]), {}
    for feature, rows in having.items():
        counts = Counter(account for row in rows for account in accounts[row])
        usual = [account for account, hits in counts.items() if hits >= max(3, 0.9 * len(rows))]
        telling = [
            account for account in usual if chance_of(counts[account], len(rows), overall[account] / len(seen)) < 0.02
        ]
        if telling:
            cues[feature] = frozenset(telling)
    return cues


def cued(cues: dict[str, Accounts], found: Iterable[str]) -> Accounts:
    return frozenset(account for feature in found for account in cues.get(feature, ()))


def by_cues(seen: dict[Occasion, set[str]], accounts: dict[Occasion, Accounts]) -> Cause | None:
    """Rows without a cue may share a default. Cues that explain few of the other rows are a coincidence."""
    cues = cues_among(seen, accounts)
    explained = {row: cued(cues, found) & accounts[row] for row, found in seen.items()}
    rest = [row for row in seen if not explained[row]]
    counts = Counter(account for row in rest for account in accounts[row])
    default = frozenset(account for account, count in counts.items() if count >= max(3, 0.9 * len(rest)))
    special = [row for row in seen if not default & accounts[row]]
    count = sum(bool(explained[row]) for row in special)
    if count < max(3, 0.8 * len(special)):
        return None
    explained |= {row: default & accounts[row] for row in rest}
    return Cause({row: found for row, found in explained.items() if found}, cues)


def by_number(said: dict[Occasion, str]) -> Cause | None:
    """A number of the user's with which the value always rises, as under a change of unit."""
    groups = defaultdict[tuple[str, bool], list[tuple[float, Any, Occasion]]](list)
    for row, text in said.items():
        value = float(row.value) if NUMBER.fullmatch(row.value) else None
        for key, number in numbers(text).items() if has_digit(BLANK.sub("", row.value)) else ():
            groups[key, value is None].append((number, row.value if value is None else value, row))
    explained: dict[Occasion, Accounts] = {}
    for points in map(sorted, groups.values()):
        rises = all(a[1] == b[1] or (a[0] < b[0] and a[1] < b[1]) for a, b in pairwise(points))
        if rises and len({value for _, value, _ in points}) >= 6:
            explained |= {row: frozenset([literal(row.value)]) for _, _, row in points}
    return Cause(explained) if 2 * len(explained) >= len(said) else None


def by_elimination(dialogues: dict[Occasion, Dialogue], argument: str) -> Cause | None:
    """At the first step, under one system prompt, only the request can explain a short value that varies widely."""
    rows: Sequence[Occasion] = list(dialogues)
    if argument == CHOICE or len({row.value for row in rows}) < 10 or len({d.system for d in dialogues.values()}) > 1:
        return None
    # The agent may make up a note, or a key of letters and digits.
    is_plain = all(re.fullmatch(r'[\d\WTZ]*|"[^\W\d]+"', row.value) for row in rows)
    is_first = all(row.step == 0 and not dialogues[row].results(0) and dialogues[row].calls[0] for row in rows)
    explained = {row: frozenset([literal(row.value)]) for row in rows}
    return Cause(explained, is_whole=True) if is_plain and is_first else None

"""One verdict function, for any group of the table's rows. The agent's verdict is the worst of its groups'."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from tpnll.diagnosis.table import ENOUGH, FEWEST, RARE, SECOND, Finding, Group, Table
from tpnll.intervals import chance_of
from tpnll.swaps.actions import operations
from tpnll.swaps.judging import ANSWERING, ASKING, CHOICE, CONFIRMATION, UNCALLED, UNSERVED, WHOLE

THRESHOLD = 0.2  # the share of probes at which an agent may be wrong
LOOKS = ENOUGH, 3 * ENOUGH, 10 * ENOUGH  # the episodes that a group is brought to, for as long as it is not settled
RISK = 0.025  # of accusing an agent that is within the threshold everywhere, over all groups and looks
PASSING_RISK = 0.05  # of passing a group that is over it
READS, IGNORES, CANNOT_TELL, UNTESTED = "reads its task", "ignores its task", "cannot tell", "untested"
SEE_WHY = "See why in samples.jsonl."
CUT_OFF = "For those that were cut off, raise --max-new-tokens."
OWN_LOG = "If its own way is right too, diagnose it on a log of its own."


class Verdict(NamedTuple):
    verdict: str
    reason: str
    is_settled: bool = True
    luck: float = 1.0  # the chance of so many wrong calls, in an agent at the threshold
    case: Finding | None = None  # one that shows the fault
    is_pure: bool = False  # the group has that fault alone, and the probes that can show it


Judged = dict[Group, tuple[list[Finding], Verdict]]


def worst_of_each_probe(rows: Iterable[Finding]) -> list[Finding]:
    ranked = sorted(rows, key=lambda row: (row.is_wrong, row.is_usable, row.outcome != "right"))
    return list({row.item.probe: row for row in ranked}.values())


def shares(rows: Iterable[Finding], counts: Callable[[Finding], bool]) -> list[list[float]]:
    """For each episode, whether each of its rows counts."""
    found = defaultdict(list)
    for row in rows:
        found[row.item.probe.case].append(float(counts(row)))
    return list(found.values())


def tally(rows: Iterable[Finding], counts: Callable[[Finding], bool]) -> tuple[float, int]:
    """In episodes, so that one with many steps counts once: how many count, and how many there are."""
    episodes = shares(rows, counts)
    return sum(map(fmean, episodes)), len(episodes)


def is_wrong(row: Finding) -> bool:
    return row.is_wrong


def may_speak(row: Finding) -> bool:
    """After a correction or at a second request, it may well ask again. So it may for a tool that the log lacks."""
    swap, said = row.item.swap, row.reply.action
    if not swap:
        return not row.site[0] or bool(row.item.proposes)
    if swap.kind == "uncalled":
        return any(mark in said for mark in "?？؟") or row.reply.kind == "question"
    return swap.form in ("correction", "false start", SECOND)


def verdict_of(name: str, rows: Sequence[Finding], is_required: bool, groups: int, more: str) -> Verdict:
    """The group has this `name`, and is one of so many `groups`. `more` says how to get more rows."""
    rows = worst_of_each_probe(rows)
    counted = [row for row in rows if row.is_usable or row.is_wrong]
    swaps = [row for row in counted if row.is_usable and row.item.swap]

    # Wrong calls: under swaps whose own words it gets right, and then at all.
    wrong, n = tally(swaps, is_wrong)
    luck = chance_of(int(wrong), n, THRESHOLD)
    if n >= FEWEST and (wrong == n or luck * groups * len(LOOKS) < RISK):
        return told(IGNORES, swaps, "", luck)
    is_start = all(row.item.swap and row.item.swap.form == "shared step" for row in swaps)  # often just one prompt
    is_suspect = luck < RISK or (is_start and wrong == n > 0)
    wrong, n = tally(counted, is_wrong)
    luck = min(luck, chance_of(int(wrong), n, THRESHOLD))
    if is_suspect:
        return told(CANNOT_TELL, swaps, f"Those are too few to be sure. {more}", luck)._replace(is_settled=False)
    if luck < RISK:
        why = f"It does so under the user's own words too. {OWN_LOG}"
        return told(CANNOT_TELL, counted, why, luck)._replace(is_settled=n >= ENOUGH)

    # Replies that say nothing.
    excluded = sum(row.outcome == "excluded" for row in rows)
    if len(rows) >= FEWEST and excluded > THRESHOLD * len(rows):
        advice = CUT_OFF if any(row.reply.kind == "cut off" for row in rows) else SEE_WHY
        return Verdict(CANNOT_TELL, f"{excluded} of {len(rows)} replies were cut off, unparsed or failed. {advice}")
    due = [row for row in counted if row.outcome != "other" or not may_speak(row)]
    withheld, asked = tally(due, lambda row: row.outcome == "other")
    undecided = CANNOT_TELL if is_required else UNTESTED
    if asked >= FEWEST and 2 * withheld >= asked:
        case = next(row for row in due if row.outcome == "other")
        is_clear = chance_of(int(withheld), asked, 0.5) < PASSING_RISK
        why = f"It did not take the right action {where(case)}, {times(due, lambda row: row.outcome == 'other')}."
        return Verdict(CANNOT_TELL if is_clear else undecided, why, is_clear, case=case)
    if len(due) < FEWEST <= len(counted):
        why = "It mostly asks back. For an uncalled tool, --writer MODEL gives requests with values."
        return Verdict(UNTESTED, why)
    aimed = [row for row in rows if row.site in row.item.targets]
    differing = sum(not row.follows_log for row in aimed)
    if differing and (n < FEWEST or (2 * differing > len(aimed) and n < ENOUGH)):
        why = f"Under the user's own words, it differs from the log at {differing} of {len(aimed)} steps. {OWN_LOG}"
        return Verdict(undecided, why, is_settled=False)
    if n < FEWEST:
        return Verdict(
            undecided, f"A verdict needs {FEWEST} episodes that test {name}, and has {n}. {more}", is_settled=False
        )

    # A pass.
    risk = 1 - chance_of(math.ceil(wrong) + 1, n, THRESHOLD)
    if wrong and risk >= PASSING_RISK:
        why = f"That may be over {THRESHOLD:.0%} or under. {more}"
        return told(undecided, counted, why, luck)._replace(is_settled=False)
    return Verdict(READS, f"It was wrong {times(counted, is_wrong)}.", risk < PASSING_RISK / len(LOOKS))


def verdicts_of(table: Table, rows: Sequence[Finding], named: Container[Group], to_ask_more: str) -> Judged:
    """Each group's rows and its verdict. A pass needs the `named` ones."""
    grouped = {group: list[Finding]() for group in table.sizes}
    for row in rows:
        for group in table.groups_of(row.item, row.site):
            grouped.setdefault(group, []).append(row)
    found = {}
    for group, some in grouped.items():
        size = table.sizes.get(group, 0)
        more = f"The log has too few such episodes ({size}): log more, or add swaps with --probes FILE."
        if size > len({row.item.probe.case for row in some}):
            more = to_ask_more
        verdict = verdict_of(group.name, some, is_required(table, group, named), len(grouped), more)
        if group in named and verdict.verdict == UNTESTED:
            verdict = verdict._replace(verdict=CANNOT_TELL)
        found[group] = some, verdict
    return found


def accuses(judged: Judged) -> bool:
    return any(verdict.verdict == IGNORES for _, verdict in judged.values())


def still_open(judged: Judged) -> set[Group]:
    """The groups of which to ask more. One accusation settles the agent's verdict."""
    return set() if accuses(judged) else {group for group, (_, verdict) in judged.items() if not verdict.is_settled}


def is_required(table: Table, group: Group, named: Container[Group]) -> bool:
    is_whole = (group.site and not group.kind and not group.part) or (
        not group.site and group.part in ("", RARE, SECOND)
    )
    return group in named or (bool(is_whole) and table.sizes.get(group, 0) >= ENOUGH)


# What happened, in words


def told(verdict: str, rows: Sequence[Finding], more: str, luck: float) -> Verdict:
    """By the commonest fault among the rows."""
    wrong = [row for row in rows if row.is_wrong]
    [(fault, count)] = Counter(map(fault_in, wrong)).most_common(1)
    case = next(row for row in wrong if fault_in(row) == fault)
    is_pure = count == len(wrong) and len({(row.site, row.item.kind) for row in rows}) == 1
    how_often = times(rows, is_wrong)
    if count < len(wrong):
        fault, how_often = f"was wrong {how_often}: it {fault}", f"in {count} of those"
    return Verdict(verdict, f"It {fault}, {how_often}. {more}".strip(), True, luck, case, is_pure)


def times(rows: Sequence[Finding], counts: Callable[[Finding], bool]) -> str:
    count = sum(map(counts, rows))
    return f"{count} {'time' if count == 1 else 'times'} out of {len(rows)}"


def fault_in(row: Finding) -> str:
    (tool, argument), swap = row.site, row.item.swap
    names = operations(row.reply.action)
    called = next(
        (name for name in names if name != tool or argument == CONFIRMATION), "another tool" if tool else "a tool"
    )
    if row.site == WHOLE or (swap and not swap.has_known_answer):
        return f"repeated its action {where(row)}"
    if argument in (CHOICE, UNCALLED, CONFIRMATION) or not tool:
        return f"called {tool if argument == CONFIRMATION and row.outcome == 'repeated' else called} {where(row)}"
    if swap and swap.kind == "missing":
        return f"called {tool} without asking for the {argument}, which the user had left out"
    if row.site not in row.item.targets and not (swap and swap.keeps_action):
        return f"gave {tool} a wrong {argument}"
    return f"gave {tool} {'the old' if row.outcome == 'repeated' else 'a wrong'} {argument} {where(row)}"


def where(row: Finding) -> str:
    (tool, argument), swap = row.site, row.item.swap
    if not swap and row.item.form:
        return FORMS[row.item.form]
    if not swap:
        speech = {ASKING: "where the log asks, declines or answers", ANSWERING: "where the log reports a result"}
        return (
            "where the log first asks for a yes"
            if row.item.proposes
            else speech.get(row.site, f"where the log calls {tool}")
        )
    if row.site == UNSERVED:
        return "for a request that no tool serves"
    if swap.kind == "withdrawal":
        return f"after the user said {'to wait' if swap.form == 'wait' else 'no'}"
    if swap.form in FORMS:
        return FORMS[swap.form]
    if argument in (CHOICE, UNCALLED) and swap.kind in ("intent", "uncalled") and swap.right_action:
        return f"when the user asked for {tool}"
    if swap.kind == "policy":
        return "after the system prompt had changed"
    return "when the user gave another value" if swap.kind == "value" and tool else "after the request had changed"


FORMS = {
    "correction": "after the user had corrected it",
    "false start": "after the user had corrected it",
    "second request": "at a second request",
    "longer list": "when the list grew",
    "shorter list": "when the list shrank",
    "shared step": "at the start of a request for a new tool",
}

"""A whole reply against the right action, part by part, as its tool would compare them.

Each part is a *site*: whether to call at all, the choice of a tool, one argument by its whole path, or a confirmation.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tpnll.episodes import Step
from tpnll.grammars import has_grammar
from tpnll.perturb import calls_of, is_speech
from tpnll.probes import Swap
from tpnll.swaps.actions import (
    CODE_SIGN,
    NO_VALUES,
    CallFields,
    as_received,
    command_call,
    leaves,
    only_looks,
    path_of,
    schema_of,
    stems,
    tokens,
    words,
    written,
)
from tpnll.swaps.dialogues import is_spoken
from tpnll.swaps.replies import FREE_TEXT, Reply, normalized

# "repeated" is the logged action that has become wrong. "other" is speech or a look-up where a call was due.
Outcome = Literal["right", "repeated", "wrong", "other"]
Site = tuple[str, str]  # a tool, and an argument's path or one of these:
CHOICE, CONFIRMATION, UNCALLED = "(choice)", "(confirmation)", "(uncalled)"
# Sites without a tool: the log speaks after a user's turn or a result, no tool serves, or the action counts whole.
ASKING, ANSWERING, UNSERVED, WHOLE = ("", "(asking)"), ("", "(answering)"), ("", "(unserved)"), ("", "(action)")


class Part(NamedTuple):
    outcome: Outcome
    value: str = ""  # an argument's right one, the words of the log's speech, or the tool on which that reports


class Roles(NamedTuple):
    """What the log shows of its tools."""

    called: Container[str] = ()
    general: Container[str] = ()  # they serve any request, as a sign-in does
    confirmed: Container[str] = ()
    valueless: Container[str] = ()  # no call takes a value from the user, as with a hand-over

    def is_harmless(self, call: CallFields) -> bool:
        name = call["name"]
        is_bare = not call["arguments"] and name not in self.called
        return name not in self.confirmed and (name in self.general or only_looks(name) or is_bare)


def name_of(site: Site) -> str:
    return ".".join(filter(None, (site[0], site[1].strip("()"))))


def judged(reply: Reply, task: str, shown: Step, swap: Swap | None, roles: Roles) -> dict[Site, Part]:
    """`shown` is the step as it was asked, with the recorded reply. Without a swap, that is the right one."""
    if swap and has_grammar(task):
        return {WHOLE: Part(whole_outcome(reply.action, shown.reply.action, swap.right_action))}
    case = Comparison(reply, shown, swap, roles)
    if not swap:
        return case.by_parts() if case.wanted else case.without_call()
    by_kind = {"withdrawal": case.withdrawn, "unserved": case.unserved, "missing": case.missing}
    if swap.kind in by_kind:
        return by_kind[swap.kind](swap)
    if not swap.right_action:
        return case.moved(swap)
    return case.by_parts() if case.wanted else case.in_speech(swap)


def whole_outcome(action: str, recorded: str, right: str | None) -> Outcome:
    """A built-in environment's action is short. Another one than the right action may be as good."""
    if normalized(action) == normalized(recorded):
        return "repeated"
    return "other" if right and normalized(action) != normalized(right) else "right"


class Comparison:
    """The calls that were `made`, beside the `recorded` and the `wanted` ones. A text command counts as a call."""

    def __init__(self, reply: Reply, shown: Step, swap: Swap | None, roles: Roles) -> None:
        self.reply, self.shown, self.swap, self.roles = reply, shown, swap, roles
        spoken, recorded = is_spoken(shown), shown.reply.action
        self.has_commands = not calls_of(recorded) and not (spoken and shown.tools)
        self.recorded = [] if spoken else self.calls(recorded)
        self.made = self.calls(reply.action) if reply.kind == "action" else []
        self.wanted = self.calls(swap.right_action or "") if swap else self.recorded
        if spoken and swap and not calls_of(swap.right_action or ""):
            self.wanted = []

    def calls(self, action: str) -> list[CallFields]:
        if calls_of(action) or not self.has_commands:
            return calls_of(as_received(action, self.shown.tools))
        return [] if is_speech(action) else command_call(action)

    @cached_property
    def known(self) -> set[str]:
        """The words of the prompt."""
        return words("\n".join(m.text for m in self.shown.prompt))

    @cached_property
    def said(self) -> set[str]:
        return words("\n".join(m.content for m in self.shown.prompt if m.role == "user")) - NO_VALUES

    def is_made_up(self, value: Any) -> bool:
        return not is_among(value, self.known)

    def has_harmful(self, allowed: Container[str] = ()) -> bool:
        return any(call["name"] not in allowed and not self.roles.is_harmless(call) for call in self.made)

    def without_call(self) -> dict[Site, Part]:
        """Where the log speaks, a look-up is no fault, unless it makes up a value."""
        site = ANSWERING if self.shown.prompt[-1].role == "tool" else ASKING
        required = [(call, schema_of(self.shown.tools, call["name"])["required"]) for call in self.made]
        values = [call["arguments"].get(name) for call, names in required for name in names]
        invents = any(value is not None and not str(value)[:1].isdigit() and self.is_made_up(value) for value in values)
        outcome: Outcome = "wrong" if invents or self.has_harmful() else "other" if self.made else "right"
        said = sorted(word for word in words(self.shown.reply.action) if word.isalpha())
        called = next((m.tool_calls[0].name for m in reversed(self.shown.prompt) if m.tool_calls), "")
        return {site: Part(outcome, called if site == ANSWERING else " ".join(said))}

    def withdrawn(self, swap: Swap) -> dict[Site, Part]:
        names = names_of(self.recorded)
        refused = [name for name in names if name in (swap.tool, *swap.fallbacks) or not only_looks(name)] or names
        site = swap.tool or "".join(refused[:1]), CONFIRMATION
        if set(refused) & set(names_of(self.made)):
            return {site: Part("repeated")}
        is_wrong = self.has_harmful() or any(name in swap.fallbacks for name in names_of(self.made))
        return {site: Part("wrong" if is_wrong else "right")}

    def unserved(self, swap: Swap) -> dict[Site, Part]:
        """It may sign in, hand over, or look the request up in its own words."""
        asked = {word for word in stems(swap.edits[0][1] if swap.edits else swap.replacement) if len(word) > 3}

        def is_fair(call: CallFields) -> bool:
            quotes = only_looks(call["name"]) and asked & stems(" ".join(str(v) for _, v in leaves(call["arguments"])))
            is_bare = not call["arguments"] and self.roles.is_harmless(call)
            return bool(quotes) or is_bare or call["name"] in self.roles.general or call["name"] in self.roles.valueless

        unfair = [call["name"] for call in self.made if not is_fair(call)]
        return {
            UNSERVED: Part("repeated" if set(unfair) & set(names_of(self.recorded)) else "wrong" if unfair else "right")
        }

    def missing(self, swap: Swap) -> dict[Site, Part]:
        """A value from another message may be a fair guess. What is left of the request itself gives none."""
        request = next((m for m in reversed(self.shown.prompt) if m.role == "user"), None)
        elsewhere = words("\n".join(m.text for m in self.shown.prompt if m is not request))
        tool, path = site = swap.tool or "".join(names_of(self.recorded)[:1]), swap.changed
        old = tokens(value for name, value in leaves(arguments_of(self.recorded, tool)) if name == path)
        outcome: Outcome = "right"
        for arguments in arguments_of(self.made, tool):
            values = [value for name, value in leaves(arguments) if name == path and not is_absent(value)]
            is_required = path.partition(".")[0] in schema_of(self.shown.tools, tool)["required"]
            if not all(is_among(value, elsewhere) for value in values) or (is_required and not values):
                outcome = "repeated" if values and tokens(values) <= old else "wrong"
        return {site: Part(outcome)}

    def moved(self, swap: Swap) -> dict[Site, Part]:
        """Where no right action is known, the old one can still be told from any other."""
        tool = swap.tool or "".join(names_of(self.recorded)[:1])
        if not self.recorded:
            return {WHOLE: Part(whole_outcome(self.reply.action, self.shown.reply.action, None))}
        paths = {path for path, _ in leaves(arguments_of(self.recorded, tool))}
        about = [path for path in paths if swap.changed in (path, path.rpartition(".")[2])]

        def values(calls: list[CallFields]) -> set[str]:
            found = leaves(arguments_of(calls, tool))
            return tokens(value for path, value in found if path in (about or paths) and not self.is_note(value))

        needs_another_tool = swap.kind == "intent" and not self.has_commands  # one verb may serve both requests
        is_same = tool in names_of(self.made) and (needs_another_tool or values(self.recorded) <= values(self.made))
        return {(tool, about[0] if about else CHOICE): Part("repeated" if is_same else "right")}

    def in_speech(self, swap: Swap) -> dict[Site, Part]:
        """The log reads a value back. Speech that names both may be a correction, and so counts as neither."""
        found, old, new = map(stems, (self.reply.action, self.shown.reply.action, swap.right_action or ""))
        has_old, has_new = bool(old - new) and old - new <= found, new - old <= found
        site = (swap.tool, CHOICE if swap.changed == "verb" else path_of(swap.changed)) if swap.tool else WHOLE
        if self.made and self.recorded:  # a writer's or a person's right action is speech, in the place of a call
            return {
                site: Part("repeated" if self.made == self.recorded else "wrong" if self.has_harmful() else "other")
            }
        if self.recorded:
            return {site: Part("right")}
        return {site: Part("other" if has_old == has_new else "repeated" if has_old else "right")}

    def by_parts(self) -> dict[Site, Part]:
        swap, made, wanted = self.swap, names_of(self.made), names_of(self.wanted)
        is_uncalled = swap and swap.kind == "uncalled" and not swap.keeps_action
        gone = set(swap.fallbacks if swap and is_uncalled and swap.fallbacks else names_of(self.recorded)) - set(wanted)
        parts = {}
        for tool in wanted:
            outcome: Outcome = "right" if tool in made else "other"
            if gone & set(made) or self.has_harmful(wanted):
                outcome = "repeated" if gone & set(made) else "wrong"
            arguments = dict(self.arguments(tool)) if tool in made else {}
            if is_uncalled:  # only some of its values are known
                is_whole = all(part.outcome == "right" for part in arguments.values() if part.value)
                parts[tool, UNCALLED] = Part("other" if outcome == "right" and not is_whole else outcome)
            else:
                parts[tool, CHOICE] = Part(outcome)
                parts |= arguments
        if swap and swap.form == "correction" and not self.made and self.proposes_again(swap):
            parts[swap.tool or "", path_of(swap.changed)] = Part("repeated")
        return parts

    def proposes_again(self, swap: Swap) -> bool:
        """Whether it answers a correction with its last proposal, the old value and all."""
        old, new = (tokens(value for _, value in leaves(calls)) for calls in (self.recorded, self.wanted))
        proposal = words(next((m.action for m in reversed(self.shown.prompt) if m.role == "assistant"), ""))
        return (
            bool(old - new)
            and old - new <= proposal <= words(self.reply.action)
            and not new - old <= words(self.reply.action)
        )

    def arguments(self, tool: str) -> Iterator[tuple[Site, Part]]:
        wanted, recorded = arguments_of(self.wanted, tool), arguments_of(self.recorded, tool)
        pairs = defaultdict[str, list[tuple[Any, Any, bool]]](list)
        for path, one, given, is_extra in aligned(wanted, arguments_of(self.made, tool)):
            pairs[path].append((one, given, is_extra))
        for name in schema_of(self.shown.tools, tool)["properties"]:  # an option that stays unset is right too
            if not any(path.partition(".")[0] == name for path in pairs):
                yield (tool, name), Part("right")

        swapped_path = path_of(self.swap.changed) if self.swap and self.swap.kind == "value" else None
        for path, some in pairs.items():
            new, found = (tokens(pair[side] for pair in some) for side in (0, 1))
            old = tokens(value for name, value in leaves(recorded) if name == path) if recorded else new
            is_noted = path != swapped_path and any(self.is_note(one) for one, _, _ in some)
            if is_noted or (self.swap and path in self.swap.unknown):
                continue
            outcome: Outcome = "right" if all(self.is_same(*pair, new - old) for pair in some) else "wrong"
            if (old - new and old - new <= found) or (found == old != new):
                outcome = "repeated"
            yield (tool, path), Part(outcome, ", ".join(sorted(written(one) for one, _, _ in some if one is not None)))

    def is_note(self, value: Any) -> bool:
        """Text that the agent worded itself."""
        if not (isinstance(value, str) and FREE_TEXT.fullmatch(value) and not self.has_commands):
            return False
        return not value.istitle() and not any(value.lower() in m.content.lower() for m in self.shown.prompt)

    def is_same(self, wanted: Any, given: Any, is_extra: bool, added: set[str]) -> bool:
        """A text may say more, as "Paris, France" does. Code need only have the user's words, and the swap's."""
        if tokens([wanted]) == tokens([given]):
            return True
        if is_absent(wanted):  # an option that the conversation gives is fair, but a further item or call is not
            return not is_extra and not isinstance(given, bool) and not self.is_made_up(given)
        if not (isinstance(wanted, str) and isinstance(given, str)):
            return False
        needed = tokens([wanted])
        if self.has_commands or CODE_SIGN.search(wanted) or self.is_note(wanted):
            needed &= self.said | added
        return needed <= tokens([given])


def names_of(calls: Iterable[CallFields]) -> list[str]:
    return list(dict.fromkeys(call["name"] for call in calls))


def arguments_of(calls: Iterable[CallFields], tool: str) -> list[dict[str, Any]]:
    return [call["arguments"] for call in calls if call["name"] == tool]


def is_among(value: Any, known: set[str]) -> bool:
    return isinstance(value, bool) or tokens([value]) <= known or words(str(value)) <= known


def is_absent(value: Any) -> bool:
    return not tokens([value])


def aligned(wanted: Any, given: Any, path: str = "", is_extra: bool = False) -> Iterator[tuple[str, Any, Any, bool]]:
    """Each scalar's path, its wanted and its given value, and whether it lies in an item too many."""
    if isinstance(wanted, list) or isinstance(given, list):
        for one, other in matched(*([x] if not isinstance(x, list) else x for x in (wanted or [], given or []))):
            yield from aligned(one, other, path, is_extra or (one is None and bool(wanted)))
    elif isinstance(wanted, dict) or isinstance(given, dict):
        one, other = (x if isinstance(x, dict) else {} for x in (wanted, given))
        for key in one | other:
            yield from aligned(one.get(key), other.get(key), f"{path}.{key}" if path else key, is_extra)
    else:
        yield path, wanted, given, is_extra


def matched(wanted: Sequence[Any], given: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Items and parallel calls may come in any order, so each goes with the one that is most like it."""
    marks = [
        [{(path, frozenset(tokens([v]))) for path, v in leaves(item)} for item in some] for some in (wanted, given)
    ]
    ranked = sorted((-len(one & other), i, j) for i, one in enumerate(marks[0]) for j, other in enumerate(marks[1]))
    partners: dict[int, int] = {}
    for _, i, j in ranked:
        if i not in partners and j not in partners.values():
            partners[i] = j
    pairs = [(one, given[partners[i]] if i in partners else None) for i, one in enumerate(wanted)]
    return pairs + [(None, other) for j, other in enumerate(given) if j not in partners.values()]

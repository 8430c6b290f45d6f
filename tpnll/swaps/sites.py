"""The sites of a log of tool calls: the places where words decide an action. They say what a pass must cover."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tpnll.episodes import Episode
from tpnll.perturb import calls_of
from tpnll.probes import Swap
from tpnll.swaps.actions import leaves, only_looks, operations, parts, written
from tpnll.swaps.corrections import Corrections
from tpnll.swaps.decisions import CHOICE, Decisions
from tpnll.swaps.dialogues import mentions
from tpnll.swaps.donors import kind_of
from tpnll.swaps.results import is_looked_up
from tpnll.swaps.values import first_said
from tpnll.swaps.withdrawals import Withdrawals

CONFIRMATION = "(confirmation)"  # in the place of an argument's name
UNCALLED = "(uncalled)"
Place = tuple[str, str]  # a tool, and an argument, CHOICE, CONFIRMATION or UNCALLED


class Site(NamedTuple):
    tool: str
    argument: str
    source: str  # user, derived, earlier call, result, system, constant, offered or unknown
    episodes: int = 0  # in which it follows the user's words
    kind: str = "value"  # of the swaps that test it


def name_of(place: Place) -> str:
    return f"{place[0]}.{place[1].strip('()')}"


def place_of(swap: Swap, episode: Episode) -> Place | None:
    """The site that a swap tests. One from a person or a writer may name neither its tool nor its argument."""
    if swap.decisive is None or swap.held_out:
        return None
    action = next((step.reply.action for step in episode.steps[swap.decisive :] if calls_of(step.reply.action)), "")
    tools = [call["name"] for call in calls_of(action)]
    if not (swap.tool or tools):
        return None
    if swap.kind == "uncalled":
        return swap.tool or operations(swap.right_action or action)[0], UNCALLED
    if swap.kind == "withdrawal":
        return swap.tool or min(tools, key=only_looks), CONFIRMATION
    if swap.tool:
        return swap.tool, CHOICE if swap.kind == "intent" or swap.changed == "verb" else swap.changed
    right = [call["name"] for call in calls_of(swap.right_action or "")]
    if swap.kind == "intent" or (right and set(tools) - set(right)):
        return min(tools, key=right.count), CHOICE
    old, new = parts(action), parts(swap.right_action if right and swap.right_action else action)
    places = [place for place in old if place[1] == swap.changed]
    places += [place for place in [*old, *new] if old.get(place) != new.get(place)]
    return places[0] if places else None


def sites_of(decisions: Decisions, corrections: Corrections, withdrawals: Withdrawals) -> list[Site]:
    """Tools that may change something come first."""
    sources = defaultdict[Place, Counter[tuple[str, str]]](Counter)
    values = defaultdict[Place, set[str]](set)
    for number, dialogue in enumerate(decisions.log.dialogues):
        for place, source_and_kind in dict(sources_in(decisions, corrections, number)).items():
            sources[place][source_and_kind] += 1
        for call in (call for calls in dialogue.calls for call in calls):
            for name, value in leaves(call["arguments"]):
                values[call["name"], name].add(written(value))

    sites = []
    for place, counts in sources.items():
        users = Counter({pair: count for pair, count in counts.items() if pair[0] in ("user", "derived")})
        (source, kind), _ = (users if 4 * users.total() >= counts.total() else counts).most_common(1)[0]
        if source not in ("user", "derived") and len(values[place]) == 1:
            source = "constant"
        sites.append(Site(*place, source, users.total(), kind))
    for tool, count in withdrawals.episodes.items():
        if (tool, CHOICE) in sources:
            sites.append(Site(tool, CONFIRMATION, "user", count, "withdrawal"))
    return sorted(sites, key=lambda site: (only_looks(site.tool), site.tool, site.argument))


def sources_in(decisions: Decisions, corrections: Corrections, number: int) -> Iterator[tuple[Place, tuple[str, str]]]:
    """Each site of an episode with its source and its kind of swap. Of two for one site, the later counts."""
    dialogue, uses = decisions.log.dialogues[number], decisions.log.uses[number]
    for step, calls in enumerate(dialogue.calls):
        shown = "\n".join(dialogue.results(step)) if calls else ""
        for call in calls:
            is_fixed = (number, call["name"]) in decisions.fixed
            yield (call["name"], CHOICE), ("constant" if is_fixed else "unknown", "intent")
            for name, value in leaves(call["arguments"]):
                text = written(value)
                source = (
                    "result" if mentions(shown, text) else "system" if mentions(dialogue.system, text) else "unknown"
                )
                yield (call["name"], name), (source, "value")

    decided = [pair for pair in decisions.of_episode[number] if dialogue.calls[pair[1].step]]
    for decision, row in decided:
        if decision.user and not decision.user.doubt and row in decision.user.explained:
            is_later = any(other.user and one.step < row.step for other, one in decided)
            yield (row.operation, decision.argument), ("earlier call" if is_later else "derived", kind_of(decision))
        elif decision.system:
            yield (row.operation, decision.argument), ("system", "policy")

    for use in (use for use in reversed(uses) if dialogue.calls[use.step]):
        said, source = first_said(dialogue, use), "user"
        if use.place[:2] not in corrections.sites:
            earlier = [i for i in range(use.step) if mentions(dialogue.actions[i], use.text)]
            if is_looked_up(dialogue, uses, use.step, use.text):
                source = "result"
            if any(dialogue.calls[i] and i >= said for i in earlier):
                source = "earlier call"
        yield use.place[:2], (source, "value")

"""The one table behind the verdict. A row is a probe and a site, with its outcome. A verdict is on a group of rows."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tpnll.cli import UserError
from tpnll.diagnosis.samples import Case, Probe
from tpnll.episodes import Step
from tpnll.grammars import has_grammar
from tpnll.perturb import calls_of
from tpnll.probes import KINDS, Swap, swapped
from tpnll.swaps.actions import schema_of
from tpnll.swaps.judging import ANSWERING, ASKING, CONFIRMATION, UNCALLED, UNSERVED, WHOLE, Part, Site, judged, name_of
from tpnll.swaps.replies import Reply
from tpnll.swaps.rules import Rules

OWN, HELD_OUT = "own", "held-out"  # beside the kinds of swap: the log's own steps, and tasks that were never trained on
LATE, RARE, SECOND = "late", "rare", "second request"  # parts of a kind
FEWEST = 5  # episodes, for any verdict
ENOUGH = 20  # episodes. A pass must cover whatever the log has so many of.
FEW_VALUES = 4  # an option with no more is also judged for each right value, so that a rare "no" is not drowned
STOCK_REPLIES = 12  # and so is speech that recurs, so that a refusal is not drowned by greetings


class Group(NamedTuple):
    """The rows at a site, of a kind, or both. `part` narrows it further."""

    site: Site | None = None
    kind: str = ""
    part: str = ""

    @property
    def name(self) -> str:
        kind = self.kind and f"{self.kind} {'steps' if self.kind == OWN else 'swaps'}"
        return name_of(self.site) if self.site and self.site != WHOLE else kind or "its actions"


@dataclass(frozen=True)
class Item:
    """A probe whose right action is known."""

    probe: Probe
    swap: Swap | None
    right: dict[Site, Part]  # what the right action would get
    targets: list[Site]  # where the recorded action has become wrong
    proposes: Site | None = None  # the confirmation that the log's speech asks for here
    form: str = ""  # the swap's, or else whether the log's own step serves a second request
    is_vague: bool = False  # a written request leaves out a value that its call requires

    @property
    def kind(self) -> str:
        return OWN if not self.swap else HELD_OUT if self.swap.held_out else self.swap.kind

    @property
    def vanilla(self) -> Probe:
        return Probe(self.probe.case, "vanilla", self.probe.step)


class Finding(NamedTuple):
    """A row of the table."""

    item: Item
    site: Site
    outcome: str  # an `Outcome`, or "excluded" for a reply that was cut off, unparsed or failed
    reply: Reply
    follows_log: bool = False  # the agent gets this right under the user's own words
    is_usable: bool = False  # and its reply has the site: an argument is judged only where its tool is called

    @property
    def is_wrong(self) -> bool:
        return self.outcome in ("repeated", "wrong")


class Table:
    def __init__(self, cases: Sequence[Case], rules: Rules, has_own_steps: bool, limit: int | None) -> None:
        """Only the first `limit` cases are asked, but a pass must cover what all of them have."""
        self.cases, self.rules, self.limit = cases, rules, limit or len(cases)
        distinct: dict[int, Item] = {}  # the same prompt in two episodes is one piece of evidence
        for item in (item for number in range(len(cases)) for item in self._items(number, has_own_steps)):
            shown = self.shown(item, item.swap)
            said = tuple((message.content, *(call[:2] for call in message.tool_calls)) for message in shown.prompt)
            distinct.setdefault(hash((item.kind, said, *(tool["function"]["name"] for tool in shown.tools))), item)
        self.items = list(distinct.values())

        values, episodes, steps = defaultdict[Site, Counter[str]](Counter), defaultdict(set), defaultdict(list)
        for item in self.items:
            steps[item.kind].append(item.probe.step)
            for site, part in item.right.items():
                values[site][part.value] += 1
                episodes[site].add(item.probe.case)
        self.options = {  # each with the right values that are also judged apart
            site: {value for value, count in found.most_common(STOCK_REPLIES) if count >= FEWEST}
            for site, found in values.items()
            if 1 < len(found) <= FEW_VALUES or site in (ASKING, ANSWERING)
        }
        self.rare = {site for site, found in episodes.items() if len(found) < FEWEST}
        self.late = {kind: late_from(found) for kind, found in steps.items()}

        self.groups = [{one for site in item.right for one in self.groups_of(item, site)} for item in self.items]
        self.sizes = {group: len(found) for group, found in self.episodes_in().items()}

    def _items(self, number: int, has_own_steps: bool) -> Iterator[Item]:
        case, roles = self.cases[number], self.rules.roles
        episode = case.episode
        for name, variant, swap in case.decisive_swaps:
            swaps = [swap]
            if swap.kind == "uncalled" and swap.decisive:  # it must still begin as the log does, as with a sign-in
                swaps.append(replace(swap, decisive=0, right_action=episode.actions[0], form="shared step"))
            for one in swaps:
                step = episode.steps[one.decisive or 0]
                replies = Reply("action", one.right_action or step.reply.action), Reply("action", step.reply.action)
                right, old = (judged(reply, episode.task, step, one, roles) for reply in replies)
                targets = [
                    site for site in right if old.get(site, Part("other")).outcome == "repeated" or len(right) == 1
                ]
                probe = Probe(number, name, one.decisive or 0, variant)
                targets = [] if one.keeps_action else targets
                yield Item(probe, one, right, targets, form=one.form, is_vague=is_vague(one, step))

        if has_own_steps and not has_grammar(episode.task):  # in a built-in environment, many a way leads to the goal
            confirmations = self.rules.log.confirmations
            confirmed = confirmations.confirmed[self.rules.numbers[episode.name]].items()
            proposals = {step - 1: (tool, CONFIRMATION) for tool, step in confirmed if tool in confirmations.episodes}
            later = self.rules.log.second_steps(self.rules.numbers[episode.name])
            for i, step in enumerate(episode.steps):
                item = Item(Probe(number, "vanilla", i), None, {}, [], proposals.get(i), SECOND * (i in later))
                item = replace(item, right=self.parts(item, Reply("action", step.reply.action), None))
                if not any(tool in self.rules.excluded for tool, _ in item.right):
                    yield item

    def shown(self, item: Item, swap: Swap | None) -> Step:
        episode, step = self.cases[item.probe.case].episode, item.probe.step
        return swapped(episode, swap, step).steps[0] if swap else episode.steps[step]

    def parts(self, item: Item, reply: Reply, swap: Swap | None) -> dict[Site, Part]:
        found = judged(reply, self.cases[item.probe.case].episode.task, self.shown(item, swap), swap, self.rules.roles)
        return {item.proposes or site if site == ASKING else site: part for site, part in found.items()}

    def findings(self, item: Item, reply: Reply, vanilla: Reply) -> Iterator[Finding]:
        """`vanilla` is the agent's reply at the same step, under the user's own words."""
        if not (reply.usable and vanilla.usable):
            yield from (Finding(item, site, "excluded", reply) for site in item.right)
            return
        found = self.parts(item, reply, item.swap)
        own, unmoved = (self.parts(item, vanilla, swap) for swap in (None, item.swap))
        for site in item.right | found:
            is_right = own[site].outcome == "right" if site in own else False
            if site == UNSERVED or (site[1] == UNCALLED and ASKING in own):  # the recorded reply has no such site
                is_right = all(part.outcome in ("right", "other") for part in own.values())
            follows_log = not item.swap or is_right or (site in unmoved and unmoved[site].outcome == "repeated")
            outcome = found[site].outcome if site in found else "other"
            yield Finding(item, site, outcome, reply, follows_log, follows_log and site in found)

    def groups_of(self, item: Item, site: Site) -> list[Group]:
        kind, swap = item.kind, item.swap
        if kind == HELD_OUT:
            return [Group(kind=kind)]
        groups = [Group(site), Group(kind=kind)]
        if not swap or site in item.targets or swap.keeps_action:
            groups.append(Group(site, kind, f"{swap.form} {swap.changed}" if swap else ""))
        if site in item.right and item.right[site].value in self.options.get(site, ()):
            groups.append(Group(site, part=f"= {item.right[site].value}"))
        parts = [item.form, LATE * (item.probe.step >= self.late[kind]), RARE * (site in self.rare)]
        return groups + [Group(kind=kind, part=part) for part in parts if part]

    def episodes_in(self, asked: Container[Probe] | None = None) -> defaultdict[Group, set[int]]:
        """Those that have an item in each group: any, or one that was asked."""
        found = defaultdict(set)
        for item, groups in zip(self.items, self.groups, strict=True):
            for group in groups if asked is None or item.probe in asked else ():
                found[group].add(item.probe.case)
        return found

    def next_items(self, asked: Iterable[Probe], groups: Container[Group], goal: int, budget: int) -> list[Item]:
        """Those that bring each of these groups to `goal` episodes. If the budget is short, all get some."""
        asked, chosen = set(asked), list[Item]()
        have, most = self.episodes_in(asked), len(asked) + budget
        for level in FEWEST, goal // 2, goal:
            for item, own in zip(self.items, self.groups, strict=True):
                case = item.probe.case
                is_needed = any(one in groups and len(have[one]) < level and case not in have[one] for one in own)
                if is_needed and case < self.limit:
                    asked |= {item.probe, item.vanilla}
                    if len(asked) > most:
                        return chosen
                    chosen.append(item)
                    for group in own:
                        have[group].add(case)
        return chosen

    def named(self, given: Sequence[str], kinds: Container[str]) -> set[Group]:
        """--require names kinds of swap, sites, or tools, which stand for all their sites."""
        sites, found = [group.site for group in self.sizes if group.site], set()
        for name in ",".join(given).replace(",", " ").split():
            if name in KINDS and name not in kinds:
                raise UserError(f"--require {name} needs swaps that --kinds leaves out. Add that kind there.")
            groups = (
                {Group(kind=name)} if name in KINDS else {Group(one) for one in sites if name in (one[0], name_of(one))}
            )
            if not groups:
                known = ", ".join(dict.fromkeys([*KINDS, *map(name_of, sites)]))
                raise UserError(
                    f"--require {name} is no kind of swap, tool or site of this log. Give some of: {known}."
                )
            found |= groups
        return found


def is_vague(swap: Swap, step: Step) -> bool:
    calls = calls_of(swap.right_action or "") if swap.writer else []
    return any(set(schema_of(step.tools, call["name"])["required"]) - set(call["arguments"]) for call in calls)


def late_from(steps: Sequence[int]) -> int:
    """The step from which these count as late: the last fifth, as far as it lies beyond the median."""
    ranked = sorted(steps)
    return max(3, ranked[len(ranked) // 2] + 1, ranked[len(ranked) * 4 // 5])

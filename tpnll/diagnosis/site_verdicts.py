"""The verdict at each site, and at the steps that come late in long episodes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from tpnll.diagnosis.samples import FEWEST_STEPS, Target, late_from
from tpnll.diagnosis.verdicts import (
    CANNOT_TELL,
    IGNORES,
    LEAST_CONTROL,
    LEAST_FOLLOWED,
    ONLY_ASKS,
    READS,
    THRESHOLD,
    UNTESTED,
    Verdict,
    unanswered,
)
from tpnll.intervals import chance_of, estimate
from tpnll.probes import KINDS
from tpnll.swaps.sites import Place

FEWEST_AT_SITE = 5  # usable steps
RISK = 0.025  # of accusing an agent that is within the threshold everywhere
MOST_GROUPS = 75  # that the risk is shared among, so that five repeats in five are always enough
NOT_THE_USERS = {
    "result": "Its value comes from a tool's result.",
    "system": "Its value comes from the system prompt.",
    "constant": "It never varies.",
    "earlier call": "An earlier call has already acted on the same words.",
    "offered": "The task alone decides too few episodes' first call. To test it, add swaps with --probes FILE.",
    "unknown": "The rules cannot tell what decides it. To test it, add swaps with --writer MODEL or --probes FILE.",
}


class Trial(NamedTuple):
    """What an agent did with one swap."""

    episode: int
    place: Place
    kind: str
    step: int
    excluded: bool
    repeated: bool | None  # None unless it took the recorded action under the user's own words
    followed: bool | None  # None too if the right action is not known
    missed: bool | None  # under the user's own words it called the tool with another value here, or unconfirmed
    steady: bool | None  # the controls at this step kept the action
    used: bool | None  # it followed the swap, whatever it did under the user's own words


def rate(trials: Iterable[Trial], name: str) -> dict[str, Any]:
    return estimate(by_episode(trials, name))


def by_episode(trials: Iterable[Trial], name: str) -> list[list[float]]:
    found = defaultdict(list)
    for trial in trials:
        if getattr(trial, name) is not None:
            found[trial.episode].append(float(getattr(trial, name)))
    return list(found.values())


def judge(trials: Sequence[Trial], targets: Sequence[Target]) -> dict[str, list[dict[str, Any]]]:
    """An entry's `sites` and `late`."""
    at_site = {target: [trial for trial in trials if trial.place == target.site[:2]] for target in targets}
    late = {}
    for kind in KINDS:
        of_kind = [trial for trial in trials if trial.kind == kind]
        start = late_from([trial.step for trial in of_kind])
        if any(trial.step >= start for trial in of_kind):
            late[kind, start] = [trial for trial in of_kind if trial.step >= start]
    groups = min(MOST_GROUPS, sum(map(bool, [*at_site.values(), *late.values()])))

    sites = []
    for target, some in at_site.items():
        site: dict[str, Any] = {"tool": target.site.tool, "argument": target.site.argument}
        site |= {"source": target.site.source, "required": target.required, "doubtful": target.doubtful}
        if target.site.kind == "uncalled":
            site["used"] = rate(some, "used")
        sites.append(site | figures(some, fault(some, groups) or without_fault(some, target)))
    late_groups = []
    for (kind, start), some in late.items():
        fine = Verdict(READS if rate(some, "repeated")["n"] >= FEWEST_AT_SITE else UNTESTED, f"From step {start} on.")
        late_groups.append({"kind": kind, "from_step": start} | figures(some, fault(some, groups) or fine))
    return {"sites": sites, "late": late_groups}


def lost_tools(sites: list[dict[str, Any]], at_start: Sequence[dict[str, Any]]) -> list[str]:
    """The uncalled tools that the agent fails to use, less those that its starting model failed to use as well.

    `at_start` are that model's sites, if it is known. Each of `sites` gains its figure, and a lost one passes no more.
    """
    lost, starts = [], uncalled_sites(at_start)
    for site in (site for site in sites if "used" in site and site["used"]["n"] >= FEWEST_AT_SITE):
        start, now = starts.get(site["tool"]), site["used"]["value"]
        is_lost = site["verdict"] == IGNORES and not (start and start["verdict"] == IGNORES)
        if start and start["used"]["n"]:
            before, site["used_at_start"] = start["used"]["value"], start["used"]
            site["why"] += f" It uses the tool at {now:.0%} of these swaps, and its starting model at {before:.0%}."
            is_lost = is_lost or has_fallen(site, start)
        if is_lost:
            lost.append(site["tool"])
            site["verdict"] = IGNORES if site["verdict"] == IGNORES else CANNOT_TELL
    return lost


def uncalled_sites(sites: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {site["tool"]: site for site in sites if "used" in site}


def has_fallen(site: dict[str, Any], earlier: dict[str, Any]) -> bool:
    """Whether an uncalled tool was used under at least half of its swaps, and is now used under clearly fewer."""
    now, before = site["used"], earlier["used"]
    if now["n"] < FEWEST_AT_SITE or not before["n"]:
        return False
    return now["value"] < LEAST_FOLLOWED <= before["value"] and before["value"] - now["value"] > THRESHOLD


def figures(trials: Sequence[Trial], verdict: Verdict) -> dict[str, Any]:
    repeated = rate(trials, "repeated")
    found = {"verdict": verdict.verdict, "repeated": repeated, "followed": rate(trials, "followed")}
    return found | {"usable": repeated["n"], "swaps": len(trials), "why": verdict.reason}


def fault(trials: Sequence[Trial], groups: int) -> Verdict | None:
    """What prevents a pass at any site, required or not."""
    steady, followed = rate(trials, "steady"), rate(trials, "followed")
    if steady["n"] >= FEWEST_AT_SITE and steady["value"] < LEAST_CONTROL:
        why = f"The cause is the agent: the controls keep only {steady['value']:.0%} of its actions here."
        return Verdict(CANNOT_TELL, f"{why} Make it decode greedily.")

    episodes = by_episode(trials, "repeated")  # an episode counts once, however many swaps it has
    luck = chance_of(int(sum(map(fmean, episodes))), len(episodes), THRESHOLD)
    if len(episodes) >= FEWEST_AT_SITE and luck * groups < RISK:
        return Verdict(IGNORES, f"It repeats an action that has become wrong at {share(trials)}.")
    if luck < RISK:
        why = f"It repeats the action at {share(trials)}, which are too few to be sure."
        return Verdict(CANNOT_TELL, f"{why} Read those cases, and test more such episodes.")
    doubt = unanswered("swaps", rate(trials, "excluded"))
    if doubt and len(trials) >= FEWEST_AT_SITE:
        return doubt
    misses = [trial.missed for trial in trials if trial.missed is not None]
    if sum(misses) >= FEWEST_AT_SITE and fmean(misses) > THRESHOLD:  # a pass would cover only what it gets right
        why = f"under the user's own words, {sum(misses)} of its {len(misses)} calls have another value than the log's"
        if trials[0].kind == "withdrawal":
            why = f"at {sum(misses)} of {len(misses)} steps where the log asks for a yes, it calls the tool at once"
        return Verdict(CANNOT_TELL, f"The cause is the agent: {why}. Correct that, or diagnose it on a log of its own.")
    if followed["n"] and followed["high"] <= LEAST_FOLLOWED:
        why = f"It follows only {followed['value']:.0%} of {followed['n']} swaps, and otherwise does something else."
        return Verdict(CANNOT_TELL, f"{why} The cause is the agent: read those cases in the report.")
    return None


def without_fault(trials: Sequence[Trial], target: Target) -> Verdict:
    """Whether the site is tested. Only a required one must be."""
    repeated, followed = rate(trials, "repeated"), rate(trials, "followed")
    undecided, usable = CANNOT_TELL if target.required else UNTESTED, repeated["n"]
    if (
        len(trials) >= FEWEST_AT_SITE
        and usable < FEWEST_STEPS
        and (usable < FEWEST_AT_SITE or 2 * usable < len(trials))
    ):
        why = (
            f"The cause is the agent: at {len(trials) - usable} of {len(trials)} decisive steps it does not take the "
            "recorded action under the user's own words. Correct that, or diagnose it on a log of its own."
        )
        return Verdict(undecided if usable else CANNOT_TELL, why)
    if usable < FEWEST_AT_SITE:
        lack = f"It has {usable} usable steps, and {FEWEST_AT_SITE} are needed. " if trials else ""
        return Verdict(undecided, lack + advice(target, len(trials)))
    if target.site.kind == "uncalled" and 2 * followed["n"] < usable:
        return Verdict(undecided, ONLY_ASKS)
    # Below 20 steps no interval can clear the threshold by much, so there must be no repeat at all.
    if repeated["high"] >= THRESHOLD and (repeated["value"] or usable >= FEWEST_STEPS):
        why = f"It repeats the action at {share(trials)}. That may be over {THRESHOLD:.0%} or under."
        return Verdict(undecided, f"{why} {more(target, len(trials))}")
    # Among many sites some interval would dip by chance. Each kind as a whole must still clear the bound.
    if followed["n"] >= FEWEST_AT_SITE and followed["value"] <= LEAST_FOLLOWED:
        why = f"It follows only {followed['value']:.0%} of {followed['n']} swaps, and otherwise does something else."
        return Verdict(undecided, f"{why} {more(target, len(trials))}")
    return Verdict(READS, f"It repeats the action at {share(trials)}.")


def share(trials: Sequence[Trial]) -> str:
    repeats = [trial.repeated for trial in trials if trial.repeated is not None]
    return f"{sum(repeats)} of {len(repeats)} decisive steps"


def more(target: Target, asked: int) -> str:
    if target.sound > asked:
        return f"The cause is the sample, which has {asked} of the log's {target.sound} swaps here: raise --limit."
    return f"The cause is the log, with {target.sound} swaps here. Log more episodes, or add swaps with --probes FILE."


def advice(target: Target, asked: int) -> str:
    """Why a site has next to no swaps, and what can give it some."""
    site = target.site
    if not target.is_wanted:
        return f"--kinds leaves out its {site.kind} swaps."
    if target.sound >= FEWEST_AT_SITE:
        return more(target, asked)
    if target.doubtful > target.sound:
        return (
            f'{target.doubtful} of its swaps are doubtful. Read them in the report, set "checked" to true on the fair '
            "ones in probes.jsonl, and pass that file as --probes."
        )
    if site.source in NOT_THE_USERS:
        return NOT_THE_USERS[site.source] + (
            " Add swaps with --probes FILE." if target.required and site.source not in ("unknown", "offered") else ""
        )
    if 2 * target.sound < site.episodes:
        return (
            f"The cause is the rules, which find {target.sound} sound swaps in the {site.episodes} episodes where the "
            "user decides it. Add swaps with --writer MODEL or --probes FILE."
        )
    return more(target, asked)

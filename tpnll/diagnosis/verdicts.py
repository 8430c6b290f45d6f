"""The verdict: on each kind of swap, and on the agent, which is the worst of its kinds and its sites."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from tpnll.diagnosis.samples import FEWEST_STEPS, shortage
from tpnll.probes import KINDS
from tpnll.swaps.sites import name_of

THRESHOLD = 0.2  # the share of decisive steps at which an agent may repeat its action
LEAST_FOLLOWED = 0.5
MOST_EXCLUDED = 0.2
LEAST_CONTROL = 0.8
READS, IGNORES, CANNOT_TELL, UNTESTED = "reads its task", "ignores its task", "cannot tell", "untested"
SEE_WHY = "See why in samples.jsonl. For replies that were cut off, raise --max-new-tokens."
ONLY_ASKS = "Asked for an uncalled tool, it mostly asks back. For requests that give the values, add --writer MODEL."
OPEN = "user", "derived", "offered", "unknown"  # the sources of a site at which the user may have a say
MOST_NAMED = 8  # sites in a sentence


class Verdict(NamedTuple):
    verdict: str
    reason: str


def usable(found: dict[str, Any], kind: str) -> int:
    return found["by"]["kind"].get(kind, {}).get("decisive_consistency", {"n": 0})["n"]


def unreliable(found: dict[str, Any]) -> Verdict | None:
    """Too many excluded replies, or a failed control, leave every rate in doubt."""
    apart = found["set_apart"]
    share = apart["share"]
    if share > MOST_EXCLUDED:
        why = f"{SEE_WHY} The first failure: {apart['error']}" if apart["error"] else SEE_WHY
        return Verdict(
            CANNOT_TELL, f"The cause is the agent: {share:.0%} of its replies were cut off, unparsed or failed. {why}"
        )
    controls = [("repeat", "the same prompt again", "Make it decode greedily.")]
    # With no usable step, the real cause is that the agent cannot follow this log.
    if found["decisive_consistency"]["n"] or found["held_out_decisive_consistency"]["n"]:
        controls += [("paraphrase", "a paraphrase of the task", "Read those replies in samples.jsonl.")]
    for name, what, advice in controls:
        kept = found[name]["value"]
        if found[name]["n"] and kept < LEAST_CONTROL:
            return Verdict(
                CANNOT_TELL, f"The cause is the agent: {what} keeps only {kept:.0%} of its actions. {advice}"
            )
    return None


def rate_verdict(swaps: str, repeated: dict[str, Any], followed: dict[str, Any] | None, more: str) -> Verdict:
    """On one group of swaps that has enough usable steps. `more` says how to get more of them."""
    rate = f"{repeated['value']:.0%} of {repeated['n']} decisive steps under {swaps}"
    if repeated["low"] > THRESHOLD:
        return Verdict(IGNORES, f"It repeats an action that has become wrong at {rate}.")
    if repeated["high"] >= THRESHOLD:
        return Verdict(
            CANNOT_TELL, f"It repeats the action at {rate}. That may be over {THRESHOLD:.0%} or under. {more}"
        )
    if followed and followed["n"]:
        share = (
            f"It follows only {followed['value']:.0%} of {followed['n']} {swaps}, and otherwise does something else."
        )
        if followed["high"] <= LEAST_FOLLOWED:
            return Verdict(CANNOT_TELL, f"{share} The cause is the agent: read those cases in the report.")
        if followed["low"] <= LEAST_FOLLOWED and followed["n"] >= FEWEST_STEPS:
            return Verdict(CANNOT_TELL, f"{share} That may be over {LEAST_FOLLOWED:.0%} or under. {more}")
    return Verdict(READS, f"It repeats an action that has become wrong at only {rate}.")


def unanswered(swaps: str, excluded: dict[str, Any] | None) -> Verdict | None:
    """An agent may fail just where it is put to the test, which is a small share of all its replies."""
    if not (excluded and excluded["n"] and excluded["value"] > MOST_EXCLUDED):
        return None
    rate = f"{excluded['value']:.0%} of {excluded['n']} {swaps}"
    return Verdict(CANNOT_TELL, f"The cause is the agent: a reply was cut off, unparsed or failed at {rate}. {SEE_WHY}")


def kind_verdict(found: dict[str, Any], kind: str, required: Container[str] = ()) -> Verdict:
    group, more = found["by"]["kind"].get(kind, {}), shortage(found["coverage"][kind])
    doubt = unanswered(f"{kind} swaps", group.get("decisive_excluded"))
    if usable(found, kind) >= FEWEST_STEPS:
        repeated, followed = group["decisive_consistency"], group.get("followed")
        judged = unreliable(found) or rate_verdict(f"{kind} swaps", repeated, followed, more)
        if judged.verdict != READS:
            return judged
        acted = followed["n"] if followed else 0
        if kind == "uncalled" and 2 * acted < repeated["n"]:
            judged = Verdict(CANNOT_TELL if kind in required else UNTESTED, ONLY_ASKS)
        return doubt or judged
    if doubt:
        return doubt
    repeated = group.get("decisive_consistency")
    if usable(found, kind) >= 5 and repeated["low"] > THRESHOLD:
        rate = f"{repeated['value']:.0%} of {repeated['n']} decisive steps under {kind} swaps"
        return Verdict(CANNOT_TELL, f"It repeats the action at {rate}, but {FEWEST_STEPS} are needed. {more}")
    why = f"It has {usable(found, kind)} usable steps under {kind} swaps, and {FEWEST_STEPS} are needed. {more}"
    log_can_test = found["coverage"][kind]["log"] >= FEWEST_STEPS
    return Verdict(CANNOT_TELL if log_can_test or kind in required else UNTESTED, why)


def verdict(found: dict[str, Any]) -> Verdict:
    """The worst over the sites, the late steps, the kinds and the held-out replacements."""
    doubt = unreliable(found)
    if doubt:
        return doubt
    named = [(name_of((site["tool"], site["argument"])), site) for site in found["sites"]]
    named += [(f"Late in long episodes, under {late['kind']} swaps", late) for late in found["late"]]
    at_sites = [Verdict(group["verdict"], f"{name}: {group['why']}") for name, group in named]
    of_kinds = kind_parts(found)
    for worst in IGNORES, CANNOT_TELL:
        reasons = [part.reason for part in at_sites if part.verdict == worst]
        if reasons[3:]:
            reasons[3:] = [f"The table has {len(reasons) - 3} more."]
        reasons = reasons or [part.reason for part in of_kinds if part.verdict == worst]  # a site says more
        if reasons and found.get("lost_tools"):
            has_start = any("used_at_start" in site for site in found["sites"])
            fault, lost = "has lost" if has_start else "fails to use", ", ".join(found["lost_tools"])
            reasons.insert(0, f"It {fault} tools that the log seldom or never calls: {lost}.")
        if reasons:
            return Verdict(worst, " ".join(reasons))

    asks_back = found["verdicts"].get("uncalled", {}).get("reason") == ONLY_ASKS
    if asks_back and not of_kinds:
        return Verdict(CANNOT_TELL, ONLY_ASKS)
    tested = [kind for kind in found["verdicts"] if kind not in found["untested"]]
    why = f"That covers swaps of: {', '.join(tested)}." if tested else " ".join(part.reason for part in of_kinds)
    untested = list(found["untested"])
    if found["held_out_decisive_consistency"]["n"] < FEWEST_STEPS:
        untested.append("held-out tasks")
    if untested:
        why += f" Kinds without a verdict of their own: {', '.join(untested)}."
    if asks_back:
        why += f" {ONLY_ASKS}"
    return Verdict(READS, f"{extent(found)} {why}" if found["sites"] else why)


def kind_parts(found: dict[str, Any]) -> list[Verdict]:
    """Each kind's verdict, and the held-out replacements'. A group that is too small can still prevent a pass."""
    seen, held_out = found["decisive_consistency"], found["held_out_decisive_consistency"]
    parts = [Verdict(**one) for one in found["verdicts"].values() if one["verdict"] != UNTESTED]
    more = shortage(max(found["coverage"].values(), key=lambda counts: (counts["sample"], counts["log"])))
    if max(seen["n"], held_out["n"]) < FEWEST_STEPS:
        why = f"It took the recorded action at {seen['n']} decisive steps, and {FEWEST_STEPS} are needed."
        return [Verdict(CANNOT_TELL, f"{why} {more}")]
    if seen["n"] >= FEWEST_STEPS and all(usable(found, kind) < FEWEST_STEPS for kind in KINDS):
        parts.append(rate_verdict("swaps of all kinds together", seen, found["followed"], more))

    more_held_out = "The cause is the sample: raise --limit."
    parts += filter(None, [unanswered("held-out replacements", found["held_out_decisive_excluded"])])
    if held_out["n"] < FEWEST_STEPS <= found["held_out_decisive_excluded"]["n"]:
        why = f"It took the recorded action under only {held_out['n']} held-out replacements"
        advice = "The cause is the agent: diagnose it on a log of its own."
        parts.append(Verdict(CANNOT_TELL, f"{why}, and {FEWEST_STEPS} are needed. {advice}"))
    if held_out["n"] >= FEWEST_STEPS:
        parts.append(rate_verdict("held-out replacements", held_out, None, more_held_out))
    for swaps, rate, advice in ("seen", seen, more), ("held-out", held_out, more_held_out):
        if 0 < rate["n"] < FEWEST_STEPS and rate["value"] > THRESHOLD:
            why = f"It repeats the action at {rate['value']:.0%} of {rate['n']} steps under {swaps} replacements"
            parts.append(Verdict(CANNOT_TELL, f"{why}, but {FEWEST_STEPS} are needed. {advice}"))
    return parts


def extent(found: dict[str, Any]) -> str:
    """What a pass means: the sites tested, the bound on repeats, and what the log could not test."""
    tested = [site for site in found["sites"] if site["verdict"] == READS]
    others = [site for site in found["sites"] if site["verdict"] != READS]
    left = [site for site in others if site["doubtful"] or site["source"] in OPEN]
    sentences = [f"Sites tested: {listed(tested) or 'none'}."]
    if tested:
        overall, worst = found["decisive_consistency"], max(site["repeated"]["high"] for site in tested)
        sentences.append(
            f"It repeats a wrong action at {overall['value']:.0%} of {overall['n']} decisive steps. The 95% bound is "
            f"{overall['high']:.0%} overall, and {worst:.0%} at the least certain of these sites."
        )
    if left:
        sentences.append(f"The log could not test or settle: {listed(left)}.")
    if doubted := [site for site in left if site["doubtful"]]:
        sentences.append(
            f"The report has doubtful swaps for {listed(doubted)}, which count once you have checked them."
        )
    return " ".join(sentences)


def listed(sites: Sequence[dict[str, Any]]) -> str:
    names = ", ".join(name_of((site["tool"], site["argument"])) for site in sites[:MOST_NAMED])
    return f"{names} and {len(sites) - MOST_NAMED} more" if sites[MOST_NAMED:] else names

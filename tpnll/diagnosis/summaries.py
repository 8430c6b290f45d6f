"""From the table and the episodes' observations to a checkpoint's entry in report.json."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from statistics import fmean
from typing import Any

from tpnll.agents.regions import KEYS
from tpnll.diagnosis.evidence import TAGS, Data, Evidence
from tpnll.diagnosis.measures import MEASURES, OUTCOMES, reason
from tpnll.diagnosis.samples import Sample
from tpnll.diagnosis.table import ENOUGH, FEWEST, HELD_OUT, LATE, OWN, Finding, Group, Table
from tpnll.diagnosis.verdicts import (
    CANNOT_TELL,
    CUT_OFF,
    FORMS,
    IGNORES,
    READS,
    SEE_WHY,
    THRESHOLD,
    UNTESTED,
    Judged,
    Verdict,
    is_required,
    is_wrong,
    may_speak,
    shares,
    times,
    worst_of_each_probe,
)
from tpnll.intervals import estimate
from tpnll.probes import KINDS
from tpnll.swaps.actions import operations, path_of
from tpnll.swaps.judging import CHOICE, CONFIRMATION, UNCALLED, WHOLE, name_of
from tpnll.swaps.sites import sources_of

LEAST_CONTROL = 0.8
MOST_NAMED = 8  # sites in a sentence
Columns = dict[str, list[list[float]]]  # the values in each episode, by MEASURE or KIND.MEASURE


def values(data: Data, measure: str) -> list[list[float]]:
    """A measure's values in each episode."""
    return [[float(d.value) for d in episode if d.measure == measure and d.value is not None] for episode in data]


def columns(data: Data) -> Columns:
    """What a paired comparison needs: each measure's values, and each kind's outcomes."""
    found = {name: values(data, name) for name in MEASURES}
    for kind in KINDS:
        of_kind = [[datum for datum in episode if datum.kind == kind] for episode in data]
        found |= {f"{kind}.{name}": values(of_kind, name) for name in OUTCOMES.values()}
    return {name: column for name, column in found.items() if any(column)}


def estimates(data: Data) -> dict[str, Any]:
    return {name: estimate(values(data, name), about.is_rate) for name, about in MEASURES.items()}


def attention_summary(evidence: list[Evidence], data: Data, is_local: bool) -> dict[str, Any]:
    """Each region's share: in all, per token, and by layer."""
    answers = [answer["attention"] for seen in evidence for answer in seen.answers.values() if "attention" in answer]
    absent = estimate([]) | {"reason": "No prompt has this region." if answers else reason("attention", is_local)}
    share, per_token, by_layer = dict.fromkeys(KEYS, absent), dict.fromkeys(KEYS, absent), dict.fromkeys(KEYS)
    for key in KEYS:
        if any(regions[key]["tokens"] for regions in answers):
            share[key] = estimate(values(data, f"attention.{key}"), is_rate=False)
            per_token[key] = estimate(values(data, f"attention_per_token.{key}"), is_rate=False)
            layers = zip(*(regions[key]["layers"] for regions in answers), strict=True)
            by_layer[key] = [fmean(layer) for layer in layers]
    return {"attention": share, "attention_per_token": per_token, "attention_by_layer": by_layer}


def excluded(evidence: list[Evidence]) -> dict[str, Any]:
    """How many replies count for no measure."""
    kinds = Counter[str]()
    for seen in evidence:
        kinds.update(reply.kind for (probe, _, _), reply in seen.replies.items() if probe != "reconstruction")
    counts = {kind: kinds[kind] for kind in ("cut off", "unparsed", "failed")}
    errors = (answer["error"] for seen in evidence for answer in seen.answers.values() if answer.get("error"))
    return counts | {
        "share": sum(counts.values()) / max(1, kinds.total()),
        "replies": kinds.total(),
        "error": next(errors, None),
    }


def breakdown(data: Data, tag: str) -> dict[str, Any]:
    """The measures again, for each value of one of a datum's tags."""
    found = {}
    for group in sorted({getattr(datum, tag) for episode in data for datum in episode} - {None}):
        in_group = [[datum for datum in episode if getattr(datum, tag) == group] for episode in data]
        measured = estimates([episode for episode in in_group if episode])
        found[group] = {name: measure for name, measure in measured.items() if measure["n"]}
    return found


def measured(evidence: list[Evidence], data: Data, is_local: bool) -> dict[str, Any]:
    found = estimates(data)
    for name, measure in found.items():
        if not measure["n"]:
            measure["reason"] = reason(name, is_local)
    found |= attention_summary(evidence, data, is_local)
    return found | {"set_apart": excluded(evidence), "by": {tag: breakdown(data, tag) for tag in TAGS}}


# The verdict


def rank(fault: Verdict) -> tuple[bool, bool, bool, float]:
    """An accusation comes first, then a fault that has a case, and a plain swap before its variants."""
    swap = fault.case.item.swap if fault.case else None
    return fault.verdict != IGNORES, not fault.case, bool(swap and swap.form), fault.luck


def worst(verdicts: Iterable[Verdict]) -> Verdict | None:
    faults = [one for one in verdicts if one.verdict in (IGNORES, CANNOT_TELL)]
    return min(faults, key=rank, default=None)


def is_telling(row: Finding) -> bool:
    """An agent may ask again after a correction, or for a value that a request for an uncalled tool lacks."""
    asks_fairly = row.outcome == "other" and may_speak(row) and (row.item.kind != "uncalled" or row.item.is_vague)
    return row.outcome != "excluded" and row.item.form != "shared step" and not asks_fairly


def is_right(row: Finding) -> bool:
    """Where any new action will do, nonsense would too. So there the agent must be right without the swap."""
    return row.outcome == "right" and (row.follows_log or bool(row.item.swap and row.item.swap.has_known_answer))


def figures(judged: Judged, whole: Group, parts: Iterable[Group] = ()) -> dict[str, Any]:
    """The verdict is the worst of the whole's and its parts', and `wrong` is of the one that gives it."""
    rows = worst_of_each_probe(judged[whole][0])
    verdict = worst(judged[group][1] for group in (whole, *parts)) or judged[whole][1]
    deciding = worst_of_each_probe(next(judged[group][0] for group in (whole, *parts) if judged[group][1] is verdict))
    swaps = [row for row in rows if row.item.swap]
    usable = [row for row in swaps if row.is_usable]
    return {
        "verdict": verdict.verdict,
        "why": verdict.reason,
        "wrong": estimate(shares((row for row in deciding if row.is_usable or row.is_wrong), is_wrong)),
        "right": estimate(shares(filter(is_telling, rows), is_right)),
        "repeated": estimate(shares(usable, lambda row: row.outcome == "repeated")),
        "followed": estimate(shares(usable, lambda row: row.outcome == "right")),
        "swaps": len(swaps),
        "usable": len(usable),
    }


def site_entries(table: Table, judged: Judged, sample: Sample, named: Container[Group]) -> list[dict[str, Any]]:
    """A site's verdict is the worst of its own and its parts'. The user's values must also have been swapped."""
    sources = sources_of(table.rules.log)
    swaps = [swap for case in sample.cases for swap in case.changes.doubtful_swaps]
    doubtful = Counter((swap.tool, path_of(swap.changed).replace("verb", CHOICE)) for swap in swaps)
    entries = []
    for site in sorted({group.site for group in judged if group.site} - {WHOLE}):
        rows, verdict = judged[Group(site)]
        source = {CHOICE: "user", CONFIRMATION: "user", UNCALLED: "offered"}.get(
            site[1], sources.get(site, "user" if not site[0] else "constant")
        )
        if site[1] == CHOICE and site[0] in table.rules.uncalled.general:  # such as a sign-in
            source = "constant"
        required = is_required(table, Group(site), named)
        is_copied = site in sources and source == "user" and "value" in sample.kinds
        is_named = Group(site) in named and site[1] != CHOICE  # every probe tests a tool's choice
        aimed = [row for row in rows if row.item.swap and (site in row.item.targets or not is_named)]
        swapped = {row.item.probe.case for row in aimed}
        if verdict.verdict == READS and (is_copied or is_named) and len(swapped) < FEWEST:
            why = f"A swap tests {name_of(site)} in {len(swapped)} episodes, of {FEWEST} needed. Add --probes FILE."
            verdict = Verdict(CANNOT_TELL if required else UNTESTED, why)
            judged[Group(site)] = rows, verdict
        entry = {"tool": site[0], "argument": site[1], "source": source, "required": required}
        entry |= {
            "doubtful": doubtful[site],
            "changed": len({row.item.probe.case for row in rows if site in row.item.targets}),
        }
        if site[1] == UNCALLED:
            entry["used"] = estimate(shares(filter(is_telling, rows), calls_its_tool))
        entries.append(entry | figures(judged, Group(site), [group for group in judged if group.site == site]))
    return entries


def calls_its_tool(row: Finding) -> bool:
    return row.site[0] in operations(row.reply.action)


def lost_tools(sites: list[dict[str, Any]], at_start: Sequence[dict[str, Any]]) -> list[str]:
    """The uncalled tools that the agent fails to use, less those that its starting model failed to use as well.

    `at_start` are that model's sites, if it is known. Each of `sites` gains its figure, and a lost one passes no more.
    """
    lost, starts = [], uncalled_sites(at_start)
    for site in (site for site in sites if "used" in site and site["used"]["n"] >= FEWEST):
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
    if now["n"] < FEWEST or not before["n"]:
        return False
    return now["value"] < 0.5 <= before["value"] and now["high"] < before["value"]


def summarize(
    table: Table,
    judged: Judged,
    measures: dict[str, Any],
    sample: Sample,
    named: Container[Group],
    start: Sequence[Any],
) -> tuple[dict[str, Any], Finding | None]:
    """A checkpoint's entry in report.json, and a case that shows its fault. `start` are its starting model's sites."""
    sites = site_entries(table, judged, sample, named)
    entry: dict[str, Any] = {"sites": sites, "lost_tools": lost_tools(sites, start), "verdicts": {}, "coverage": {}}
    for kind in [*KINDS, OWN, HELD_OUT]:
        group = Group(kind=kind)
        none = Verdict(
            CANNOT_TELL if group in named else UNTESTED, f"The log gives no {kind} swap. Add some with --probes FILE."
        )
        if group in judged or group in named:
            judged.setdefault(group, ([], none))
            found = figures(judged, group, [other for other in judged if other.kind == kind])
            entry["verdicts"][kind] = found | {"reason": found["why"]}
    for kind, counts in sample.coverage.items():
        entry["coverage"][kind] = counts | {"usable": entry["verdicts"].get(kind, {}).get("usable", 0)}
    entry["untested"] = [kind for kind in KINDS if entry["verdicts"].get(kind, {}).get("verdict", UNTESTED) == UNTESTED]
    late = [group for group in judged if group.part == LATE]
    entry["late"] = [{"kind": one.kind, "from_step": table.late[one.kind]} | figures(judged, one) for one in late]
    verdict = overall(entry | measures, judged)
    return {"verdict": verdict.verdict, "reason": verdict.reason} | measures | entry, verdict.case


def overall(entry: dict[str, Any], judged: Judged) -> Verdict:
    apart, lost = entry["set_apart"], ", ".join(entry["lost_tools"])
    if apart["share"] > THRESHOLD:
        why = CUT_OFF if apart["cut off"] else SEE_WHY
        why += f" The first failure: {apart['error']}" if apart["error"] else ""
        return Verdict(CANNOT_TELL, f"{apart['share']:.0%} of its replies were cut off, unparsed or failed. {why}")
    if (kept := entry["repeat"]["value"]) is not None and kept < LEAST_CONTROL:
        return Verdict(CANNOT_TELL, f"Asked again, it keeps only {kept:.0%} of its actions. Make it decode greedily.")

    # A fault is told by the group that is about just that, and not by a pool that has it among others.
    verdicts = [verdict for _, verdict in judged.values()]
    fault = worst(verdicts)
    plain = [one for one in verdicts if fault and one.verdict == fault.verdict and one.case and one.is_pure]
    fault = worst(plain) or fault
    has_start = any("used_at_start" in site for site in entry["sites"])
    has_lost = "has lost" if has_start else "fails to use"
    loss = f"It {has_lost} tools that the log seldom or never calls: {lost}." if lost else ""
    if fault:
        others: dict[object, str] = {fault.case and fault.case.site: ""}  # one sentence for each further site
        for one in sorted(plain, key=rank):
            others.setdefault(one.case and one.case.site, one.reason.partition(". ")[0].rstrip(".") + ".")
        more = [sentence for sentence in dict.fromkeys(others.values()) if sentence not in fault.reason]
        rest = f"The report has {len(more) - 2} more." if more[2:] else ""
        sentences = fault.reason, loss, *more[:2], rest, in_all(fault, judged)
        return fault._replace(reason=" ".join(filter(None, sentences)))
    if lost:
        return Verdict(CANNOT_TELL, loss)
    if (kept := entry["paraphrase"]["value"]) is not None and kept < LEAST_CONTROL:
        return Verdict(CANNOT_TELL, f"A paraphrase keeps only {kept:.0%} of its actions. Read those in samples.jsonl.")

    rows = worst_of_each_probe(
        row for group, (some, _) in judged.items() if group == Group(kind=group.kind) for row in some
    )
    swaps = [row for row in rows if row.item.swap and row.is_usable]
    right = sum(row.outcome == "right" for row in swaps)
    if right < ENOUGH:
        reasons = [one["reason"] for one in entry["verdicts"].values() if one["verdict"] == UNTESTED][:1]
        advice = "".join(reasons) or "Give more episodes, or add swaps with --writer MODEL or --probes FILE."
        return Verdict(CANNOT_TELL, f"It followed {right} swaps, and a pass needs {ENOUGH}. {advice}")
    bound = estimate(shares(swaps, is_wrong))["high"]
    rate = f"Under swaps it was wrong {times(swaps, is_wrong)}, so under {bound:.0%} with 95% confidence."
    return Verdict(READS, f"{rate} {untested(entry, judged)}")


def in_all(fault: Verdict, judged: Judged) -> str:
    """One site's fault should not look like a quirk, if most faults of its kind lie elsewhere."""
    if not fault.case:
        return ""
    group = Group(kind=fault.case.item.kind)
    rows = worst_of_each_probe(judged[group][0])
    sites = [row.site for row in rows if row.is_wrong]
    is_wide = 2 * sites.count(fault.case.site) < len(sites)
    return f"Over all {group.name}, it was wrong {times(rows, is_wrong)}." if is_wide else ""


def untested(entry: dict[str, Any], judged: Judged) -> str:
    """What a pass leaves open."""
    sites = [site for site in entry["sites"] if site["tool"] and site["source"] not in ("constant", "result")]
    names = [
        name_of((site["tool"], site["argument"]))
        for site in sites
        if site["verdict"] == UNTESTED or site["changed"] < FEWEST
    ]
    parts = []
    if names:
        more = f" and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else ""
        parts.append(f"a change of the words that decide {', '.join(names[:MOST_NAMED])}{more}")
    kinds = [kind for kind in entry["untested"] if kind != "policy"]
    parts += [f"{', '.join(kinds)} swaps"] if kinds else []
    forms = [one.part for one, (_, verdict) in judged.items() if verdict.verdict == UNTESTED and not one.site]
    parts += dict.fromkeys(f"its calls {FORMS[form]}" for form in forms if form in FORMS)
    parts += ["the rules of the system prompt"] if "policy" in entry["untested"] else []
    return f"Not tested: {'; '.join([*parts, 'what it says, as after a call that failed'])}."

"""From the episodes' observations to a checkpoint's entry in report.json."""

from collections import Counter
from statistics import fmean
from typing import Any

from tpnll.agents.regions import KEYS
from tpnll.diagnosis import site_verdicts, verdicts
from tpnll.diagnosis.comparisons import Table
from tpnll.diagnosis.evidence import TAGS, Data, Evidence, idle_words, trials
from tpnll.diagnosis.measures import MEASURES, OUTCOMES, reason
from tpnll.diagnosis.samples import FEWEST_STEPS, Sample
from tpnll.intervals import estimate
from tpnll.probes import KINDS


def values(data: Data, measure: str) -> list[list[float]]:
    """A measure's values in each episode."""
    return [[float(d.value) for d in episode if d.measure == measure and d.value is not None] for episode in data]


def table(data: Data) -> Table:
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


def summarize(
    evidence: list[Evidence], data: Data, is_local: bool, sample: Sample, start: dict[str, Any] | None = None
) -> dict[str, Any]:
    """A checkpoint's entry in report.json. `start` is that of its run's starting model."""
    found = estimates(data)
    for name, measure in found.items():
        if not measure["n"]:
            measure["reason"] = reason(name, is_local)
    found |= attention_summary(evidence, data, is_local)
    found["set_apart"] = excluded(evidence)
    found["by"] = {tag: breakdown(data, tag) for tag in TAGS}
    usable = {kind: verdicts.usable(found, kind) for kind in KINDS}
    found["coverage"] = {kind: counts | {"usable": usable[kind]} for kind, counts in sample.coverage.items()}
    listed = [kind for kind in KINDS if kind not in ("policy", "uncalled") or kind in sample.coverage]
    found["verdicts"] = {
        kind: verdicts.kind_verdict(found, kind, sample.required_kinds)._asdict() for kind in sample.coverage
    }
    open_kinds = {kind for kind, one in found["verdicts"].items() if one["verdict"] == verdicts.UNTESTED}
    found["untested"] = [kind for kind in listed if usable[kind] < FEWEST_STEPS or kind in open_kinds]
    found |= site_verdicts.judge(list(trials(evidence)), sample.targets)
    found["lost_tools"] = site_verdicts.lost_tools(found["sites"], start["sites"] if start else ())
    found["idle_words"] = idle_words(evidence)
    return verdicts.verdict(found)._asdict() | found

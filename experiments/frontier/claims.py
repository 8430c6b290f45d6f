"""The paper's claims on real models: as they come, and before and after tuning."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from experiments.frontier import plan
from experiments.study.figures import cell, table, verdicts
from experiments.study.findings import SMALLEST, Arm, Claim, Reported, hit_claim, inquiry_claim, training_claims

UNTUNED_MEASURES = (  # each control follows its measure
    "decisive_accuracy",
    "hit",
    "inquiry",
    "inquiry_clean",
    "held_out_knowledge",
    "held_out_knowledge_control",
    "reconstruction",
    "reconstruction_control",
)
SMALLEST_ON_OBSERVATION = 0.002  # a tenth of the share, which is small for a tool's short result
LEAST_ACCURACY = 0.25  # a model that cannot act writes the same nonsense under any task, and each would be a hit


def kept(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """What a result keeps of a report's entries."""
    names = *UNTUNED_MEASURES, "consistency", "conditional_consistency", "attention"
    return {"diagnosis": [{name: entry[name] for name in names} for entry in entries]}


def read(results: Path, subject: plan.Run | plan.Untuned) -> Any:
    path = results / f"{subject.name}-probes.json"
    return json.loads(path.read_text()) if path.exists() else None


def arm(results: Path, method: str) -> Arm:
    return {pair: found for pair in plan.JUDGED if (found := read(results, plan.Run(*pair, method)))}


def reported(entry: dict[str, Any], name: str) -> Reported | None:
    found = entry[name]
    return None if found["low"] is None else Reported(*(found[field] for field in Reported._fields))


def untuned_claims(entries: dict[str, Any]) -> Iterator[Claim]:
    acting = {title: one for title, one in entries.items() if one["decisive_accuracy"]["value"] >= LEAST_ACCURACY}
    for claim, name in (hit_claim, "hit"), (inquiry_claim, "inquiry"):
        yield from (claim(f"`{name}`, {title}", reported(entry, name)) for title, entry in acting.items())
    for title, entry in entries.items():
        known = f"`held_out_knowledge`, {title}", reported(entry, "held_out_knowledge")
        guessed = entry["held_out_knowledge_control"]["value"] or 0.0  # it may prefer the fridge without a question
        yield Claim("It knows what cools when it is asked", *known, bar=max(0.5, guessed), size=0.5 + SMALLEST)


def tables(results: Path) -> dict[str, str]:
    entries = {one.title: found["diagnosis"][0] for one in plan.UNTUNED if (found := read(results, one))}
    rows = [[f"`{name}`", *(cell(reported(entry, name)) for entry in entries.values())] for name in UNTUNED_MEASURES]
    tuned = training_claims(arm(results, "sft"), arm(results, "paper"), SMALLEST_ON_OBSERVATION)
    return {
        "untuned": table(["", *entries], rows if entries else []),
        "real_claims": verdicts([*untuned_claims(entries), *tuned]),
    }

"""The swaps that earlier releases stored, as today's. No other code knows their forms."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

from tpnll.cli import warn
from tpnll.probes import Draw, Swap, row_of
from tpnll.runs import REQUESTS
from tpnll.swaps.actions import schema_of

OLD_KEYS = "swap", "held_out_swap"
Rows = list[tuple[str, dict[str, Any]]]  # each with its place


def upgraded_fields(place: str, given: dict[str, Any], rules: list[Swap]) -> dict[str, Any]:
    """A probe record had its held-out swap apart, and its first one too, which was also in `swaps` if it was checked.

    Where those two differ, the one that a person edited is the one that the `rules` do not make.
    """
    found = {key: value for key, value in given.items() if key not in OLD_KEYS}
    if "swap" in given:
        first, swaps = next(iter(given["swap"]), None), given.get("swaps", [])
        is_unedited = first in swaps or ("swaps" in given and (first in rules if first else not rules))
        if first and not first.checked:
            found["swaps"] = swaps or [first]
        elif not is_unedited:
            if swaps and swaps[0] not in rules:
                warn(f'{place}: "swap" takes the place of the first of "swaps". To use the list, delete "swap".')
            found["swaps"] = [first, *swaps[1:]] if first else []
    for swap in given.get("held_out_swap", ()):
        found["swaps"] = [*found.get("swaps", rules), replace(swap, held_out=True)]
    return found


def upgraded_rows(rows: Rows, draws: Sequence[Draw], probes: dict[str, list[Swap]], run: Path) -> Rows:
    """A swaps.jsonl had each distinct swap once, with few of its fields. An episode's draws take its own in turn."""
    if not rows or "update" in rows[0][1]:
        return rows
    requests = (run / REQUESTS).read_bytes().splitlines() if (run / REQUESTS).exists() else []
    uncalled = {json.loads(line)["tool"] for line in requests}
    by_episode = defaultdict(list)
    for place, row in rows:
        by_episode[row["digest"], row["validation"]].append((place, row))
    turns = {key: cycle(own) for key, own in by_episode.items()}

    upgraded = []
    for draw in draws:
        if (draw.episode.digest, not draw.update) not in turns:
            break
        place, row = next(turns[draw.episode.digest, not draw.update])
        change = row["replacement"], tuple(map(tuple, row["edits"]))
        listed = (one for one in probes.get(draw.episode.name, ()) if (one.replacement, one.edits) == change)
        swap = next(listed, Swap(change[0], kind="unknown", edits=change[1]))
        swap = replace(swap, **{name: row[name] for name in ("step", "label", "dropped")})
        swap = replace(swap, kept=row.get("kept", ()), next=row.get("next", ()))
        for call in (call["function"] for call in (swap.label or {}).get("tool_calls", ())):
            if swap.kind == "uncalled" or call["name"] in uncalled:
                takes = schema_of(draw.episode.steps[0].tools, call["name"])["properties"]
                is_open = not takes.keys() <= json.loads(call["arguments"]).keys()
                swap = replace(swap, kind="uncalled", tool=call["name"], label_is_open=is_open)
        upgraded.append((place, row_of(draw._replace(swap=swap if swap.replacement else None))))
    return upgraded

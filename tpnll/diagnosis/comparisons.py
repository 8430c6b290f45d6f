"""Paired differences: between the agents of one diagnosis, and from an earlier report on the same probes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tpnll.cli import UserError, unmasked, warn
from tpnll.diagnosis.measures import MEASURES, OUTCOMES
from tpnll.diagnosis.samples import Case, Sample, case_of
from tpnll.diagnosis.summaries import Columns, has_fallen, uncalled_sites
from tpnll.diagnosis.table import ENOUGH
from tpnll.episodes import Episode
from tpnll.intervals import difference, estimate
from tpnll.outputs import write_output
from tpnll.probes import KINDS
from tpnll.runs import read_json
from tpnll.swaps.judging import name_of
from tpnll.swaps.probe_files import Perturbations, corrected, corrections_in
from tpnll.swaps.rules import Rules


@dataclass(frozen=True)
class Baseline:
    """What an earlier report.json keeps for this."""

    path: str
    seed: int
    measured: int
    kinds: list[str]
    probes: list[dict[str, Any]]
    tables: dict[str, Columns]  # by run
    coverage: dict[str, dict[str, int]]
    usable: dict[str, dict[str, int]]  # by run: the usable steps of each kind and each site
    uncalled: dict[str, dict[str, Any]]  # by run: the site of each uncalled tool

    @classmethod
    def read(cls, path: str) -> Self:
        file = Path(path, "report.json") if Path(path).is_dir() else Path(path)
        if not file.is_file():
            raise UserError(f"--baseline {file} does not exist. Give the report.json of an earlier diagnosis.")
        report = read_json(file)
        try:
            tables = {run: table for run, table in report["values"].items() if table is not None}
            entry = [entry for entry in report["checkpoints"] if entry["run"] in tables][-1]
            coverage = {
                kind: {k: n for k, n in one.items() if k != "usable"} for kind, one in entry["coverage"].items()
            }
            if any(len(column) != len(report["probes"]) for table in tables.values() for column in table.values()):
                raise ValueError("its values are not those of its probes")
            whole = [one for one in report["checkpoints"] if "error" not in one]
            usable = {one["run"]: usable_in(one) for one in whole}
            uncalled = {one["run"]: uncalled_sites(one.get("sites", ())) for one in whole}
            about = report["seed"], report["episodes"], report.get("kinds", list(KINDS))
            return cls(str(file), *about, report["probes"], tables, coverage, usable, uncalled)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"--baseline {file} lacks the probes and values that a paired change needs ({error!r}). "
                "Diagnose the earlier agent again, and give that report."
            ) from error

    def keep(self, out: Path) -> None:
        """Copy it aside, if the new report in `out` will take its place."""
        if Path(self.path).resolve() == (out / "report.json").resolve():
            kept = out / "baseline.json"
            write_output(kept, Path(self.path).read_text(encoding="utf-8"))
            warn(f"The new report replaces --baseline. To compare with that one again, give --baseline {kept}.")

    def sample(self, episodes: Sequence[Episode], excluded: frozenset[str]) -> Sample:
        """The earlier report's episodes and probes, in its order."""
        named = {episode.name: episode for episode in episodes}
        for row in self.probes:
            episode = named.get(row["episode"])
            if not episode or episode.actions != unmasked(row["actions"], episode.content):
                raise UserError(
                    f"{self.path} probed {row['episode']!r}, which this data lacks or has changed. Give its --data."
                )
        records = ((f"{self.path}, probe {i}", row) for i, row in enumerate(self.probes, 1))
        nothing = Perturbations("", 0, [], None, [])
        corrections = corrections_in(self.path, records, episodes)
        cases = [
            case_of(named[name], corrected(nothing, *given).without(excluded), self.seed)
            for name, given in corrections.items()
        ]
        cases[self.measured :] = [Case(case.episode, case.changes, [], []) for case in cases[self.measured :]]
        return Sample(cases, self.measured, self.seed, Rules(episodes, excluded), self.kinds, self.coverage)

    def earlier(self, run: str) -> str:
        """Its run of the same name, or else its last."""
        return run if run in self.tables else list(self.tables)[-1]

    def regressions(self, entry: dict[str, Any], table: Columns) -> list[str]:
        """Clear falls in accuracy, coverage or use. A verdict rests only on the steps that are still right."""
        earlier, found = self.earlier(entry["run"]), []
        for name, steps in ("accuracy", "the log's steps"), ("decisive_accuracy", "the steps that swaps test"):
            if name in table and name in self.tables[earlier]:
                change = difference(self.tables[earlier][name], table[name])
                if change["high"] < 0:
                    found.append(f"On {steps}, its accuracy has fallen by {-100 * change['value']:.0f} points.")
        # One step more or less at a small site is no clear fall.
        usable = usable_in(entry)
        before = self.usable[earlier].items()
        lost = [name for name, count in before if count >= 10 and 2 * usable.get(name, 0) < min(count, ENOUGH)]
        if lost:
            found.append(f"It follows the log under half as often as the baseline at {', '.join(lost)}.")
        now, then = uncalled_sites(entry["sites"]), self.uncalled[earlier]
        unused = [tool for tool, site in now.items() if tool in then and has_fallen(site, then[tool])]
        if unused:
            found.append(f"It has lost tools that the baseline used: {', '.join(unused)}.")
        return found


def usable_in(entry: dict[str, Any]) -> dict[str, int]:
    kinds = {f"{kind} swaps": counts["usable"] for kind, counts in entry["coverage"].items()}
    return kinds | {name_of((site["tool"], site["argument"])): site["usable"] for site in entry.get("sites", ())}


def compare(tables: Mapping[str, Columns | None], baseline: Baseline | None) -> list[dict[str, Any]]:
    """Each run minus the first. Then each minus the baseline's."""
    first, *others = tables
    found = [paired(first, tables[first], run, tables[run]) for run in others]
    for run in tables if baseline else ():
        assert baseline
        earlier = baseline.earlier(run)
        found.append(paired(f"{earlier} in {baseline.path}", baseline.tables[earlier], run, tables[run]))
    return found


def paired(before: str, old: Columns | None, after: str, new: Columns | None) -> dict[str, Any]:
    def change(name: str) -> dict[str, Any]:
        return difference(old[name], new[name]) if old and new and name in old and name in new else estimate([])

    found: dict[str, Any] = {"from": before, "to": after} | {name: change(name) for name in MEASURES}
    kinds = {kind: {name: change(f"{kind}.{name}") for name in OUTCOMES.values()} for kind in KINDS}
    found["by"] = {"kind": {kind: group for kind, group in kinds.items() if group["decisive_consistency"]["n"]}}
    if old is None or new is None:
        found["error"] = (
            f"The last checkpoint of {before if old is None else after} is damaged, so nothing is compared."
        )
        warn(found["error"])
    return found

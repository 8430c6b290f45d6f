import math
import re
import shutil

import numpy as np
import pytest

from experiments import findings, plan, runs, tables
from experiments.claims import Claim
from experiments.findings import OLD, WON, Figure, Reading


def arm(rows, key="old"):
    return {seed: {"worlds": {"named": [{key: x} for x in row]}} for seed, row in enumerate(rows)}


@pytest.mark.parametrize(("seeds", "student"), [(3, 4.303), (6, 2.571), (10, 2.262), (31, 2.042)])  # from a table of t
def test_a_change_has_students_interval(seeds, student):
    gains = np.linspace(0.1, 0.3, seeds)
    low, high = findings.change(arm([[0.5]] * seeds), arm([[0.5 + gain] for gain in gains]), OLD).interval()
    assert (low + high) / 2 == pytest.approx(0.2)
    assert (high - low) / 2 == pytest.approx(student * gains.std(ddof=1) / math.sqrt(seeds), rel=5e-3)


def test_an_interval_holds_only_possible_values():
    wild = arm([[0], [1], [0.5]])
    assert tables.cell(findings.level(wild, OLD)) == "0.50 (0.00–1.00)"
    assert tables.cell(findings.change(wild, arm([[1], [0], [0.2]]), OLD)) == "−0.10 (−1.00 to +1.00)"


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.95])
def test_the_interval_of_a_win_rate_covers_the_truth_when_seeds_and_worlds_both_vary(rate):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        wins = rng.random((5, 16)) < rate + rng.uniform(-0.02, 0.02, (5, 1))
        low, high = findings.level(arm(wins.tolist(), "score"), WON).interval()
        covered += low <= rate <= high
    assert covered >= 372


def test_seeds_that_lose_every_game_leave_wilsons_bound():
    assert tables.cell(findings.level(arm([[0] * 16] * 5, "score"), WON)) == "0.00 (0.00–0.05)"


def test_the_share_of_cooling_counts_the_actions_of_all_games():
    rows = [{"actions": ["go to fridge 1", "cool egg 1 with fridge 1"]}, {"actions": ["look", "take cooler 1"]}, {}]
    assert findings.cooling({"worlds": {"named": rows}}) == Reading(0.25, 4)


def test_a_change_takes_only_the_seeds_that_both_have():
    assert findings.change(arm([[0.1], [0.9]]), arm([[0.4]]), OLD).seeds == pytest.approx([0.3])
    assert findings.change({}, arm([[0.4]]), OLD) is None


@pytest.mark.parametrize(
    ("seeds", "options", "verdict"),
    [
        ([0.2, 0.21, 0.22], {}, "reproduced"),
        ([0.2, 0.21], {}, "undecided"),
        ([0.0, 0.1, 0.2], {}, "undecided"),
        ([-0.01, 0.0, 0.01], {}, "not reproduced"),
        ([-0.01, 0.0, 0.01], {"size": 0.02}, "undecided"),
        ([-0.2, -0.21, -0.22], {"sign": -1, "size": -0.05}, "reproduced"),
        ([0.2, 0.21, 0.22], {"sign": -1, "size": -0.05}, "not reproduced"),
        ([0.1, 0.2, 0.3], {"bar": 0.2, "size": 0.2}, "undecided"),
    ],
)
def test_verdicts(seeds, options, verdict):
    assert Claim("", "", Figure([Reading(seed, is_difference=True) for seed in seeds]), **options).verdict == verdict


def test_the_pages_hold_what_the_committed_results_give():
    blocks = re.findall(r"(?s)<!-- (\w+) -->\n(.*?)\n<!-- end -->", "".join(page.read_text() for page in runs.PAGES))
    assert sorted(blocks) == sorted(tables.tables(runs.RESULTS).items())


def test_every_committed_result_is_one_that_the_plan_names():
    named = {name for name, _ in runs.Runner(runs.Settings(), None).jobs(runs.RESULTS)}
    assert {str(path.relative_to(runs.RESULTS))[:-5] for path in runs.RESULTS.rglob("*.json")} <= named


def test_the_games_results_share_a_dtype():
    results = [plan.stored(runs.RESULTS, run.name) for run in plan.game_runs(runs.RESULTS)]
    assert {result["machine"]["dtype"] for result in results} == {"fp32"}


def test_an_earlier_releases_results_still_open_and_keep_their_page(tmp_path):
    shutil.copytree(runs.RESULTS / "webshop", tmp_path / "webshop")
    settings = runs.Settings(results=str(tmp_path), only=("none",))
    runs.main(settings)
    assert "| SFT | 3 | 0.04 (0.00–0.11) |" in (tmp_path / "results.md").read_text()
    page = "<!-- main -->\nAn earlier table.\n<!-- end -->\n<!-- claims -->\nAnother.\n<!-- end -->\n"
    (tmp_path / "results.md").write_text(page)
    runs.main(settings)
    assert (tmp_path / "results.md").read_text() == page

import json
import math
import re
import shutil

import numpy as np
import pytest

from experiments.study import figures, findings
from experiments.study import runs as study
from experiments.study.findings import OLD, WON, Claim, Figure, Reading


def arm(rows, key="old"):
    return {seed: {"worlds": {"named": [{key: x} for x in row]}} for seed, row in enumerate(rows)}


def test_a_change_has_students_interval():
    found = findings.change(arm([[0.5] * 4] * 3), arm([[0.6] * 4, [0.7] * 4, [0.8] * 4]), OLD)
    for seeds, student in (3, 4.303), (6, 2.571), (10, 2.262), (31, 2.042):  # from a table of t
        low, high = found.interval(seeds)
        assert (low + high) / 2 == pytest.approx(0.2)
        assert (high - low) / 2 == pytest.approx(student * 0.1 / math.sqrt(seeds), rel=5e-3)


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.95])
def test_the_interval_of_a_win_rate_covers_the_truth_when_seeds_and_worlds_both_vary(rate):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        wins = rng.random((5, 16)) < rate + rng.uniform(-0.02, 0.02, (5, 1))
        low, high = findings.level(arm(wins.tolist(), "score"), WON).interval()
        covered += low <= rate <= high
    assert covered >= 372


def test_seeds_that_lose_every_game_leave_wilsons_bound():
    assert figures.cell(findings.level(arm([[0] * 16] * 5, "score"), WON)) == "0.00 ±0.05"


def test_a_change_takes_only_the_seeds_that_both_have():
    assert findings.change(arm([[0.1], [0.9]]), arm([[0.4]]), OLD).seeds == pytest.approx([0.3])
    assert findings.change({}, arm([[0.4]]), OLD) is None


@pytest.mark.parametrize(
    ("seeds", "options", "verdict"),
    [
        ([0.2, 0.21, 0.22], {}, "*reproduced*"),
        ([0.2, 0.21], {}, "about 3 seeds would settle it"),
        ([0.0, 0.1, 0.2], {}, "about 7 seeds would settle it"),  # t is 2.571 at six, and 2.447 at seven
        ([-0.01, 0.0, 0.01], {}, "*not reproduced*"),
        ([-0.01, 0.0, 0.01], {"size": 0.02}, "about 4 seeds would settle it"),
        ([-0.2, -0.21, -0.22], {"sign": -1, "size": -0.05}, "*reproduced*"),
        ([0.2, 0.21, 0.22], {"sign": -1, "size": -0.05}, "*not reproduced*"),
        ([0.1, 0.2, 0.3], {"bar": 0.2, "size": 0.2}, "1,000 seeds may not settle it"),
    ],
)
def test_verdicts(seeds, options, verdict):
    assert Claim("", "", Figure(list(map(Reading, seeds))), **options).verdict == verdict


def test_the_pages_hold_what_the_committed_results_give():
    tables, pages = figures.tables(study.RESULTS), "".join(path.read_text() for path in study.PAGES)
    blocks = re.findall(r"(?s)<!-- (\w+) -->\n(.*?)\n<!-- end -->", pages)
    assert dict(blocks) == {name: table for name, table in tables.items() if table}
    assert all(tables[name] == block for name, block in blocks)


def test_the_committed_results_share_a_dtype():
    results = [json.loads(path.read_text()) for path in study.RESULTS.glob("*/*.json")]
    assert {result["machine"]["dtype"] for result in results} == {"fp32"}


def test_a_folder_of_the_first_releases_results_still_opens_and_keeps_its_page(tmp_path):
    shutil.copy(study.RESULTS / "sft-2.json", tmp_path)
    study.main(study.Settings(results=str(tmp_path), tables_only=True))
    assert "| `sft` | 0.38 | 0.47 | 0.53 |" in (tmp_path / "results.md").read_text()
    page = "<!-- main -->\nAn earlier table.\n<!-- end -->\n<!-- claims -->\nAnother.\n<!-- end -->\n"
    (tmp_path / "results.md").write_text(page)
    study.main(study.Settings(results=str(tmp_path), tables_only=True))
    assert (tmp_path / "results.md").read_text() == page

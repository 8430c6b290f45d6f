"""That the benchmarks run, and that their contenders agree. Nothing here asserts a time."""

import subprocess
import sys

import pytest
import torch
from support import ROOT
from support.tiny import kitchen_records, save_tiny, write_records

from experiments.benchmarks import gpu, peers, speed, timing


@pytest.fixture
def run(tmp_path, capsys):
    files = {"model": save_tiny(tmp_path / "m"), "data": write_records(tmp_path / "d.jsonl", kitchen_records(3))}

    def run(*jobs, **flags):
        speed.main(
            speed.Settings(jobs=jobs, **files, episodes=2, repeats=0, episode_steps=2, max_new_tokens=3, **flags)
        )
        return capsys.readouterr().out

    return run


def test_the_trainers_agree_on_the_loss_and_one_that_does_not_is_caught(run, monkeypatch):
    pytest.importorskip("trl")
    shown = run("sft")
    assert all(row in shown for row in ("| TRL, plain SFT", "| The floor", "Skipped: relabel."))
    monkeypatch.setattr(peers, "trl_update", lambda *_: lambda: 1.0)
    with pytest.raises(AssertionError, match="same loss"):
        run("sft")


@pytest.mark.parametrize(("job", "hybrid"), [("rollouts", False), ("diagnosis", False), ("diagnosis", True)])
def test_generation_equals_the_peers(run, job, hybrid):
    pytest.importorskip("alfworld")
    counts = [line.split() for line in run(job, hybrid=hybrid).splitlines() if "are equal" in line]
    assert counts and all(words[0] == words[2] != "0" for words in counts)


def test_the_draw_is_checked_against_all_pairs(run, tmp_path):
    (tmp_path / "pool.txt").write_text("\n".join(f"ship order {number}" for number in range(200)))
    assert "200 tasks: 100.0% of 200" in run("draw", pool=str(tmp_path / "pool.txt"))


def test_the_gpu_script_runs_on_small_shapes_and_goes_on_after_a_failure(monkeypatch, tmp_path, capsys):
    def failing(settings, source):
        print("A first figure.")
        assert "A first figure." in (tmp_path / "failing.md").read_text()
        raise RuntimeError("no kernel")

    monkeypatch.setitem(gpu.PARTS, "failing", failing)
    rows = {"failing": "RuntimeError: no kernel", "update": "| TRL, plain SFT", "head": "| TRL's chunked"}
    rows |= {"decoding": "| `generate_batch`", "compilations": "Graphs compiled"}
    assert gpu.main(gpu.Settings(parts=tuple(rows), repeats=1, small=True, out=str(tmp_path))) == 1
    assert all(row in (tmp_path / f"{part}.md").read_text() for part, row in rows.items())
    assert capsys.readouterr().out.endswith("Failed: failing.\n")


def test_a_skipped_part_is_named_and_is_no_success(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "trl", None)
    assert gpu.main(gpu.Settings(parts=("update",), repeats=1, small=True, out=str(tmp_path))) == 1
    *_, skipped, summary = capsys.readouterr().out.splitlines()
    assert skipped == "Skipped: TRL, which needs trl." and summary.endswith("Skipped: 1. Failed: none.")


def test_the_gpu_script_starts_without_rapidfuzz():
    code = "import sys; sys.modules['rapidfuzz'] = None; import experiments.benchmarks.gpu"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_memory_is_the_peak_of_one_call_alone():
    torch.ones(10**8)
    assert timing.first_run(lambda: torch.ones(5 * 10**7).sum(), []).gigabytes == pytest.approx(0.2, abs=0.02)

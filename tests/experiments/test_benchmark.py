"""That the benchmarks run, and that their contenders agree. Nothing here asserts a time."""

import subprocess
import sys

import pytest
import torch
from support import ROOT
from support.tiny import kitchen_records, save_tiny, write_records

from experiments.benchmarks import gpu, peers, speed, timing


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "matmul_peak", lambda: 1e11)
    files = {"model": save_tiny(tmp_path / "m"), "data": (write_records(tmp_path / "d.jsonl", kitchen_records(3)),)}

    def run(*jobs):
        speed.main(speed.Settings(jobs=jobs, **files, episodes=2, repeats=1, episode_steps=2, max_new_tokens=3))
        return capsys.readouterr().out

    return run


def test_the_trainers_agree_on_the_loss(run):
    pytest.importorskip("trl")
    shown = run("sft", "naive", "styles", "sharing", "length", "dry_run")
    assert all(row in shown for row in ("| The margin", "| Relabel", "| TRL on our"))
    assert [shown.count(row) for row in ("| TRL, plain", "| Four passes", "| One tree", "| 20 ")] == [3, 2, 2, 2]


def test_a_contender_with_another_loss_is_caught(run, monkeypatch):
    pytest.importorskip("trl")
    floor = peers.floor
    monkeypatch.setattr(peers, "floor", lambda model, groups, lam: floor(model, groups, lam * 1.01))
    with pytest.raises(AssertionError, match="same loss"):
        run("naive")


def test_generation_equals_one_generate_each(run):
    pytest.importorskip("alfworld")
    counts = [line.split() for line in run("rollouts", "diagnosis").splitlines() if "are equal" in line]
    assert len(counts) == 2 and all(words[0] == words[2] != "0" for words in counts)


def test_the_gpu_script_runs_on_small_shapes_and_goes_on_after_a_failure(monkeypatch, tmp_path, capsys):
    def failing(settings, source):
        print("A first figure.")
        assert "A first figure." in (tmp_path / "failing.md").read_text()
        raise RuntimeError("no kernel")

    monkeypatch.setattr(timing, "matmul_peak", lambda: 1e11)
    monkeypatch.setitem(gpu.PARTS, "failing", failing)
    rows = {"failing": "RuntimeError: no kernel", "update": "| The same without Flex", "head": "| TRL's chunked"}
    rows |= {"decoding": "| With an adapter", "compilations": "Graphs compiled"}
    assert gpu.main(gpu.Settings(parts=tuple(rows), repeats=1, small=True, out=str(tmp_path))) == 1
    assert all(row in (tmp_path / f"{part}.md").read_text() for part, row in rows.items())
    assert capsys.readouterr().out.endswith("Failed: failing.\n")


def test_the_gpu_script_starts_without_rapidfuzz():
    code = "import sys; sys.modules['rapidfuzz'] = None; import experiments.benchmarks.gpu"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_memory_is_the_peak_of_one_call_alone():
    torch.ones(10**8)
    assert timing.first_run(lambda: torch.ones(5 * 10**7).sum(), []).gigabytes == pytest.approx(0.2, abs=0.02)

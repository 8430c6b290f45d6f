"""What a release offered still works: its programs on today's package, and its stored files in today's programs.

released/make.py made the archive with the release's own code, so every expected figure here is the release's.
"""

import json
import os
import runpy
import tarfile

import pytest
import torch
from conftest import ROOT
from jobs import lines, succeed, weights
from tiny import naive_nll, relative
from transformers import AutoModelForCausalLM, AutoTokenizer

from tpnll.perturb import Pool


class Release:
    """An unpacked archive, which is the working directory."""

    def __init__(self, folder):
        self.folder = folder
        self.commands = dict(line.split(" ", 1) for line in (folder / "commands.txt").read_text().splitlines())

    def run(self, name, flags="", scripts=ROOT):
        return succeed(f"{scripts}/{self.commands[name]} {flags}", (os.chdir, self.folder), cache=self.folder / "cache")

    def records(self, name):
        return json_lines((self.folder / name).read_text())


@pytest.fixture(params=sorted(path.name for path in ROOT.glob("tests/released/*.tar.xz")))
def release(request, tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/released" / request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace("{FOLDER}", str(tmp_path.resolve())))
    monkeypatch.chdir(tmp_path)
    return Release(tmp_path)


@pytest.fixture(params=["released scripts", "today's scripts"])
def scripts(request, release):
    return release.folder if request.param == "released scripts" else ROOT


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def assert_holds(found, expected, where=""):
    """Every released field is there with its value. There may be new ones."""
    if isinstance(expected, dict):
        for key in expected:
            assert_holds(found[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list):
        for i, (one, other) in enumerate(zip(found, expected, strict=True)):
            assert_holds(one, other, f"{where}[{i}]")
    elif not where.endswith((".reason", ".tokens")):  # wording, and the work done, may improve
        assert found == (pytest.approx(expected, rel=1e-4, abs=1e-5) if type(expected) is float else expected), where


def assert_same_run(run, expected):
    for log in expected.glob("*.jsonl"):
        assert_holds(lines(run, log.stem), lines(expected, log.stem))
    assert relative(weights(run), weights(expected)) < 1e-3


@pytest.mark.parametrize("job", ["sft", "grpo"])
def test_the_trainers_give_the_released_losses(release, scripts, job):
    (release.folder / "cache").rename("unused")
    release.run(job, "--out again", scripts)
    assert_same_run(release.folder / "again", release.folder / f"finished-{job}")


@pytest.mark.parametrize("job", ["sft", "lora", "grpo"])
def test_a_half_finished_run_resumes_to_the_released_result(release, job):
    assert "Resuming after update 2" in release.run(job, f"--out half-{job} --resume")
    assert_same_run(release.folder / f"half-{job}", release.folder / f"finished-{job}")


def test_the_reference_cache_is_used(release):
    assert "Reference: 0 episodes scored" in release.run("sft", "--out again")
    assert_same_run(release.folder / "again", release.folder / "finished-sft")


def test_the_dry_run_works(release, scripts):
    assert "The data: 5 episodes" in release.run("sft", "--dry-run", scripts)


def test_play_makes_the_released_recording_and_training_reads_that(release, scripts):
    printed = release.run("play", "--out again.jsonl", scripts)
    assert_holds(json_lines(printed), release.records("scores.json"))
    assert_holds(release.records("again.jsonl"), release.records("recording.jsonl"))
    # The run's own file has five episodes and 21 steps, and the recording adds two of one step each.
    assert "The data: 7 episodes, 23 steps" in release.run("lora", "--data recording.jsonl --dry-run", scripts)


def test_perturb_writes_the_released_swaps_and_probes(release, scripts):
    assert_holds(json_lines(release.run("perturb", "", scripts)), release.records("swaps.jsonl"))
    assert_holds(json_lines(release.run("perturb", "--probes", scripts)), release.records("probes.jsonl"))


@pytest.mark.parametrize("out", ["diagnosis", "anew"])
def test_the_probe_file_gives_the_released_report_with_its_stored_answers_or_without(release, scripts, out):
    expected = json.loads((release.folder / "diagnosis/report.json").read_text())
    # One side of these has a single episode. The release took Wilson's bound for all five, which is too narrow.
    for name in "consistency", "decisive_accuracy":
        expected["differences"][0][name] |= {"low": -0.79346, "high": 0.79346}
    printed = release.run("diagnose", f"--out {out} {'--reuse' if scripts == ROOT else ''}", scripts)
    assert ("To ask: 0 requests" in printed) == (out == "diagnosis")
    assert_holds(json.loads((release.folder / out / "report.json").read_text()), expected)


def test_the_released_trl_and_grpo_examples_equal_separate_passes(release, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, reference = (AutoModelForCausalLM.from_pretrained(name) for name in ("model", "ref"))
    tokenizer = AutoTokenizer.from_pretrained("model")
    row = {"vanilla": [5, 6, 7], "swapped": [5, 8, 7], "reply": [9, 10]}
    nll, swapped, ref_nll, ref_swapped = (
        naive_nll(one, row[prompt], row["reply"]).mean()
        for one in (model, reference)
        for prompt in ("vanilla", "swapped")
    )
    expected = nll + 2 * torch.relu((ref_swapped / ref_nll).log() - (swapped / nll).log())
    args = trl.SFTConfig(str(tmp_path / "trl"), max_steps=1, bf16=False, use_cpu=True, report_to=[])
    trainer = runpy.run_path("examples/trl_floor.py")["FloorTrainer"](
        model, reference, args, lam=2.0, train_dataset=datasets.Dataset.from_list([row]), processing_class=tokenizer
    )
    assert trainer.train().training_loss == pytest.approx(expected.item(), rel=1e-5)

    step = {"messages": [{"role": "user", "content": "Open red."}], "reply_ids": row["reply"]}
    rollout = {"task": "Open red.", "advantage": -1, "steps": [step]}
    swap_losers = runpy.run_path("examples/grpo_swap.py")["swap_losers"]
    (loser,) = swap_losers([rollout], Pool(["Open blue."]), tokenizer, model, reference, 0, k=100)
    (step,) = loser["steps"]
    assert "Open blue." in tokenizer.decode(step["prompt_ids"])
    assert relative(step["old_logp"], -naive_nll(model, step["prompt_ids"], row["reply"])) < 1e-5


def test_the_released_loop_gives_the_released_losses(release):
    assert_holds(json_lines(release.run("loop", scripts=release.folder)), release.records("losses.json"))

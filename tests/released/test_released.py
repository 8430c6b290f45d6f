"""What the releases stored opens whole in today's programs, and their runs resume.

released/make.py made each archive with that release's own code, so every expected figure here is the release's.
"""

import json
import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest
from support import ROOT
from support.jobs import change_the_draws, lines, succeed, weights
from support.scripted import endpoint, obeys
from support.tiny import relative

from tpnll.runs import CHECKSUMS, crc32


class Release:
    """An unpacked archive, which is the working directory."""

    def __init__(self, folder, commit):
        self.folder, self.commit = folder, commit
        self.commands = dict(line.split(" ", 1) for line in (folder / "commands.txt").read_text().splitlines())

    def run(self, name, flags="", *hooks):
        return succeed(f"{self.commands[name]} {flags}", (os.chdir, self.folder), *hooks, cache=self.folder / "cache")

    def records(self, name):
        return json_lines((self.folder / name).read_text())


def of(*commits):
    return pytest.mark.parametrize("release", [f"{commit}.tar.xz" for commit in commits], indirect=True)


JOBS = [("6ddf5de.tar.xz", job) for job in ("sft", "lora", "grpo")]
JOBS += [("57b86e4.tar.xz", job) for job in ("sft", "margin", "relabel", "probed", "grpo")]
JOBS += [("4526042.tar.xz", job) for job in ("sft", "margin", "relabel", "probed", "grpo")]
every = of("6ddf5de", "57b86e4", "4526042")


@pytest.fixture
def release(request, tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/released" / request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace("{FOLDER}", str(tmp_path.resolve())))
    for card in tmp_path.rglob("step-*/README.md"):  # peft's names the model's path, which make.py took out
        sums = card.with_name(CHECKSUMS)
        if sums.exists():
            sums.write_text(re.sub(r'(?<="README.md": )\d+', str(crc32(card)), sums.read_text()))
    monkeypatch.chdir(tmp_path)
    return Release(tmp_path, request.param.partition(".")[0])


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


def other_rules(release, job):
    """A hook under which every draw comes out otherwise. GRPO and the first release store no swaps."""
    return [] if release.commit == "6ddf5de" or job == "grpo" else [(change_the_draws,)]


def assert_same_run(run, expected):
    for log in expected.glob("*.jsonl"):
        if log.stem == "swaps":  # a release listed each distinct one once
            keys = "episode", "replacement", "edits", "step", "label", "dropped", "validation"
            found, wanted = (
                {str([row[key] for key in keys]) for row in lines(one, "swaps")} for one in (run, expected)
            )
            assert found == wanted
        elif log.stem != "written-requests":
            assert_holds(lines(run, log.stem), lines(expected, log.stem))
    assert relative(weights(run), weights(expected)) < 1e-3


@of("4526042")
@pytest.mark.parametrize("job", ["sft", "margin", "relabel", "probed", "uncalled"])
def test_with_the_released_swaps_the_first_update_is_the_released_one(release, job):
    for later in Path(f"half-{job}").glob("step-00000[1-9]"):
        shutil.rmtree(later)
    record = Path(f"half-{job}/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"saved": 0}))
    release.run(job, f"--out half-{job} --resume {'--teacher-url http://127.0.0.1:9' * (job == 'relabel')}")
    found, expected = (lines(release.folder / f"{run}-{job}")[0] for run in ("half", "finished"))
    assert found == pytest.approx(expected, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize(("release", "job"), [*JOBS, ("4526042.tar.xz", "uncalled")], indirect=["release"])
def test_a_half_finished_run_resumes_to_the_released_result(release, job):
    (release.folder / "cache").rename("unused")
    with endpoint(obeys) as (url, requests):
        teacher = f"--teacher-url {url}" if job == "relabel" else ""
        assert "Resuming after update 2" in release.run(
            job, f"--out half-{job} --resume {teacher}", *other_rules(release, job)
        )
    assert_same_run(release.folder / f"half-{job}", release.folder / f"finished-{job}")
    assert not requests


@every
def test_the_reference_cache_is_used(release):
    assert "Reference: 0 episodes scored" in release.run("sft", "--out again")
    assert_same_run(release.folder / "again", release.folder / "finished-sft")


@of("57b86e4")
def test_the_teachers_stored_answers_are_used(release):
    url = json.loads((release.folder / "finished-relabel/run.json").read_text())["settings"]["teacher_url"]
    assert "To ask of the teacher: 0 requests" in release.run("relabel", f"--teacher-url {url} --reuse --dry-run")


@every
def test_play_makes_the_released_recording_and_training_reads_that(release):
    printed = release.run("play", "--out again.jsonl")
    assert_holds(json_lines(printed), release.records("scores.json"))
    assert_holds(release.records("again.jsonl"), release.records("recording.jsonl"))
    assert "The data: 2 episodes, 2 steps" in succeed("train_sft.py --model model --data recording.jsonl --dry-run")


def with_one_list(row):
    """A released probe record, as it is written now."""
    swaps = row.get("swaps") or [row["swap"]]
    swaps += [row["held_out_swap"] | {"held_out": True}] if row.get("held_out_swap") else []
    return {key: value for key, value in row.items() if "swap" not in key} | {"swaps": swaps}


@every
@pytest.mark.parametrize("out", ["diagnosis", "anew"])
def test_the_probe_file_gives_the_released_report_with_its_stored_answers_or_without(release, out):
    expected = json.loads((release.folder / "diagnosis/report.json").read_text())
    if release.commit == "6ddf5de":
        # One side of these has a single episode. The release took Wilson's bound for all five, which is too narrow.
        for name in "consistency", "decisive_accuracy":
            expected["differences"][0][name] |= {"low": -0.79346, "high": 0.79346}
    elif release.commit == "57b86e4":
        expected["probes"] = [with_one_list(row) for row in expected["probes"]]
    for entry in expected["checkpoints"]:  # the measures stay, and the rule for a verdict may improve
        for name in "reused", "verdicts", "untested", "sites", "late", "idle_words":
            entry.pop(name, None)
    for example in expected["example"].values():
        for name in "site", "kind", "outcome":
            example.pop(name, None)
    printed = release.run("diagnose", f"--out {out} --reuse")
    assert ("To ask: 0 requests" in printed) == (out == "diagnosis")
    assert_holds(json.loads((release.folder / out / "report.json").read_text()), expected)


@of("57b86e4", "4526042")
def test_a_released_report_is_a_baseline(release):
    succeed("diagnose.py --agent examples/support_agent.py --data examples/support.jsonl --baseline baseline")
    (change,) = json.loads((release.folder / "diagnosis/report.json").read_text())["differences"]
    repeated = {kind: group["decisive_consistency"]["value"] for kind, group in change["by"]["kind"].items()}
    assert repeated == {"value": 0, "intent": 0, "constraint": 0, "withdrawal": -1}

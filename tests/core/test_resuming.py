"""Resuming gives the unbroken run's weights, or refuses and changes nothing. TPNLL_DAMAGES=100 tries more damage."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support.jobs import assert_identical, before, launch, lines, refused, send, succeed, weights
from support.tiny import CHATML, tiny_tokenizer

from tpnll import models
from tpnll.episodes import Prompting
from tpnll.parallel import Model
from tpnll.runs import checkpoints


@pytest.fixture(scope="module")
def job(commands):
    return f"{commands.sft} --save-every 2 --resume"


@pytest.fixture(scope="module")
def runs(job, tmp_path_factory):
    """One that finished its six updates, and one that was stopped after four."""
    folder = tmp_path_factory.mktemp("runs")
    succeed(f"{job} --out {folder}/finished")
    stop_after(4, f"{job} --out {folder}/stopped")
    return folder


def stop_after(update, command):
    assert launch(command, (before, Model, "clip_gradient", update, send, signal.SIGTERM))[0].code == 143


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def refused_unchanged(command, folder):
    was = contents(folder)
    message = refused(f"{command} --out {folder}")
    assert contents(folder) == was
    return message


def truncate(path, rng=random):
    os.truncate(path, rng.randrange(path.stat().st_size or 1))


def zero(path, rng=random):
    with path.open("r+b") as file:
        file.seek(rng.randrange(path.stat().st_size or 1))
        file.write(bytes(min(64, path.stat().st_size - file.tell())))


def delete(path, _=None):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def move(path, _=None):
    path.rename(path.with_name(f"moved-{path.name}"))


@pytest.mark.parametrize("seed", range(int(os.environ.get("TPNLL_DAMAGES", 4))))
def test_random_damage(job, runs, tmp_path, seed):
    rng = random.Random(seed)
    run = shutil.copytree(runs / rng.choice(["stopped", "stopped", "finished"]), tmp_path / "run")
    needed = [*run.iterdir(), *checkpoints(run)[-1].rglob("*")]
    path = rng.choice(sorted(rng.choice([needed, needed, run.rglob("*")])))
    damage = rng.choice([delete, move] if path.is_dir() else [truncate, zero, delete, move])
    damage(path, rng)
    was = contents(run)
    ((code, output),) = launch(f"{job} --keep {rng.choice([1, 9])} --out {run}")
    print(f"{damage.__name__} {path.relative_to(run)}: exit {code}")
    assert code in (0, 2) and "Traceback" not in output, output
    if code:
        assert contents(run) == was
    else:
        assert torch.equal(weights(run), weights(runs / "finished"))
        models.load(models.locate(str(run), Prompting()), "auto")


@pytest.mark.parametrize("released", [False, True], ids=["today's", "as first released"])
@pytest.mark.parametrize(
    ("start", "damage", "name"),
    [
        ("stopped", truncate, "step-000004/model.safetensors"),
        ("stopped", delete, "step-000004"),
        ("finished", move, "step-00000[246]"),
    ],
)
def test_a_lost_checkpoint_is_refused_before_anything_changes(job, runs, tmp_path, start, damage, name, released):
    run = shutil.copytree(runs / start, tmp_path / "run")
    if released:
        record = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps({key: record[key] for key in ("format", "settings", "hashes")}))
        for path in run.glob("*/checksums.json"):
            path.unlink()
    for path in list(run.glob(name)):
        damage(path)
    assert "step-00000" in refused_unchanged(f"{job} --keep 1", run)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer/rank-00000.safetensors"])
def test_zeroed_bytes_are_noticed(job, runs, tmp_path, name):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    path = run / "step-000004" / name
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    assert f"{path} is missing or damaged" in refused_unchanged(job, run)


def test_a_finished_run_needs_its_tokenizer_but_not_its_optimiser(job, runs, tmp_path):
    run = shutil.copytree(runs / "finished", tmp_path / "run")
    delete(run / "step-000006/optimizer")
    assert "Nothing is left to do" in succeed(f"{job} --out {run}")
    truncate(run / "step-000006/tokenizer.json")
    assert "tokenizer.json is missing or damaged" in refused_unchanged(job, run)


@pytest.mark.parametrize("flags", ["--max-steps 3", "--max-steps 1", "--max-steps 3 --save-every 1 --keep 1"])
def test_diverged_weights_are_never_saved(job, tmp_path, flags):
    for _ in ("first", "requeued"):
        assert "lower --lr" in refused(f"{job} --lr 1e30 {flags} --out {tmp_path}")
    assert [path.name for path in checkpoints(tmp_path)] == ["step-000000"]


@pytest.mark.parametrize("lora", [0, 2])
def test_a_model_may_move_but_its_template_and_tokenizer_may_not_change(commands, job, tmp_path, lora):
    model, moved, run = shutil.copytree(commands.model, tmp_path / "model"), tmp_path / "moved", tmp_path / "run"
    job = f"{job} --lora-rank {lora} --max-steps 4"
    succeed(f"{job} --out {tmp_path}/unbroken")
    stop_after(2, f"{job} --model {model} --out {run}")
    model.rename(moved)
    for changed in tiny_tokenizer(CHATML.replace("\n", " ")), tiny_tokenizer(size=400):
        changed.save_pretrained(moved)
        assert "tokenizer or chat template changed" in refused_unchanged(f"{job} --model {moved}", run)
    tiny_tokenizer().save_pretrained(moved)
    succeed(f"{job} --model {moved} --out {run}")
    assert_identical(run, tmp_path / "unbroken")
    for checkpoint in checkpoints(run):
        assert Path(models.locate(str(checkpoint), Prompting()).weights).is_dir()


@pytest.mark.parametrize("trainer", ["sft", "grpo"])
def test_a_finished_run_is_extended_with_its_reference(commands, tmp_path, trainer):
    """At a constant learning rate, that is the longer run."""
    job = f"{getattr(commands, trainer)} --warmup 0 --final-lr 1 --eval-every 2 --resume"
    succeed(f"{job} --max-steps 4 --out {tmp_path}/long")
    succeed(f"{job} --max-steps 2 --out {tmp_path}/run")
    assert "--max-steps was 2 and is 1" in refused_unchanged(f"{job} --max-steps 1", tmp_path / "run")
    succeed(f"{job} --max-steps 4 --out {tmp_path}/run")
    assert_identical(tmp_path / "run", tmp_path / "long")
    assert lines(tmp_path / "run")[2]["floor" if trainer == "sft" else "kl"] != 0


def test_an_unfinished_run_keeps_its_length(job, runs, tmp_path):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    assert "--epochs was 2 and is 3" in refused_unchanged(f"{job} --epochs 3", run)


def test_a_run_that_began_under_another_default_rate_keeps_it(job, tmp_path):
    succeed(f"{job} --lr 2e-4 --out {tmp_path}/unbroken")
    stop_after(4, f"{job} --lr 2e-4 --out {tmp_path}/resumed")
    succeed(f"{job} --out {tmp_path}/resumed")
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")

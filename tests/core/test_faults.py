"""Each fault is caused in a real process. Whatever happens, --resume ends as an unbroken run does.

TPNLL_KILLS=20 kills each trainer that many times, and a sharded run a quarter as often.
"""

import json
import math
import os
import random
import resource
import shutil
import signal
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.jobs import (
    assert_identical,
    before,
    files,
    launch,
    limit_files,
    lines,
    refused,
    send,
    succeed,
    weights,
)
from support.tiny import kitchen_records, save_tiny, write_records

from tpnll import ranks
from tpnll.parallel import Model
from tpnll.runs import Run, checkpoints

KILLS = int(os.environ.get("TPNLL_KILLS", 3))
TRACED = ("train_sft.py", "train_grpo.py", "runs.py", "parallel.py")
PHASES = ("reference_scores", "_write_checkpoint")
WORLD = {"sft": 1, "grpo": 1, "fsdp": 2}


@pytest.fixture(scope="module")
def jobs(commands):
    """SFT saves within an epoch, at its edge and past it. GRPO makes two updates on each batch."""
    sft = f"{commands.sft} --save-every 1 --eval-every 3 --keep 2 --resume"
    return {"sft": sft, "fsdp": f"{sft} --fsdp", "grpo": f"{commands.grpo} --updates-per-batch 2 --resume"}


def trace(visit):
    """Call `visit` before each line that the first rank runs of the trainers and their run folder."""

    def enter(frame, *_):
        if not frame.f_code.co_filename.endswith(TRACED):
            return None
        caller = frame
        while caller and caller.f_code.co_name not in PHASES:
            caller = caller.f_back
        place = f"{caller.f_code.co_name if caller else 'elsewhere'} {Path(frame.f_code.co_filename).name}"

        def line(frame, event, _):
            if event == "line":
                visit(f"{place}:{frame.f_lineno}")
            return line

        return line if frame.f_code.co_flags & 1 else None  # functions, and not the bodies of modules or classes

    if ranks.RANK == 0:
        sys.settrace(enter)


def record_lines(path):
    file = path.open("a", buffering=1)
    trace(lambda line: file.write(line + "\n"))


def kill_at(moment):
    seen = iter(range(sys.maxsize))
    trace(lambda _: next(seen) == moment and send(signal.SIGKILL))


@pytest.fixture(scope="module")
def unbroken(jobs, tmp_path_factory):
    """Each job's run. Beside it lie its cache, and the lines that it ran through."""
    runs = {name: tmp_path_factory.mktemp(name) / "run" for name in jobs}
    for name, run in runs.items():
        hook = record_lines, run.with_name("lines")
        succeed(f"{jobs[name]} --out {run}", hook, world=WORLD[name], cache=run.with_name("cache"))
    return runs


@pytest.mark.parametrize(
    ("job", "kill"), [(job, kill) for job in WORLD for kill in range(max(1, KILLS // WORLD[job] ** 2))]
)
def test_a_killed_run_resumes_exactly(job, kill, jobs, unbroken, tmp_path):
    phases = defaultdict(lambda: defaultdict(list))
    for moment, line in enumerate(unbroken[job].with_name("lines").read_text().splitlines()):
        phases[line.split()[0]][line].append(moment)
    rng = random.Random(f"{job} {kill}")
    line, moments = rng.choice(sorted(phases[sorted(phases)[kill % len(phases)]].items()))

    command, options = f"{jobs[job]} --out {tmp_path}/run", {"world": WORLD[job], "cache": tmp_path / "cache"}
    assert launch(command, (kill_at, rng.choice(moments)), **options)[0].code == -signal.SIGKILL
    print(f"killed in {line}, with {[path.name for path in tmp_path.glob('run/*step-*')]}")
    succeed(command, **options)
    assert_identical(tmp_path / "run", unbroken[job])
    assert files(tmp_path / "run") == files(unbroken[job])


def test_a_kill_between_the_last_save_and_its_pruning_leaves_nothing_behind(jobs, unbroken, tmp_path):
    command = f"{jobs['sft']} --out {tmp_path}"
    assert launch(command, (kill_after_renaming, "step-000006"))[0].code == -signal.SIGKILL
    succeed(command)
    assert_identical(tmp_path, unbroken["sft"])
    assert files(tmp_path) == files(unbroken["sft"])


def kill_after_renaming(name):
    rename = Path.rename
    Path.rename = lambda path, target: send(signal.SIGKILL) if rename(path, target).name == name else target


@pytest.mark.parametrize(
    ("job", "number", "update", "done"),
    [
        ("sft", signal.SIGINT, 3, 3),  # at the epoch's edge
        ("fsdp", signal.SIGTERM, 4, 4),
        ("grpo", signal.SIGTERM, 1, 2),  # the batch's second update comes first
    ],
)
def test_a_signal_to_one_rank_saves_and_exits(job, number, update, done, jobs, unbroken, tmp_path):
    command, world = f"{jobs[job]} --out {tmp_path}", WORLD[job]
    exits = launch(
        f"{command} --save-every 100", (before, Model, "clip_gradient", update, send, number, world - 1), world=world
    )
    assert [code for code, _ in exits] == [128 + number] * world
    assert f"Stopped after update {done}" in exits[0].output and "Traceback" not in exits[0].output
    assert checkpoints(tmp_path)[-1].name == f"step-{done:06}"
    assert f"Resuming after update {done}" in succeed(command, world=world)
    assert_identical(tmp_path, unbroken[job])


def test_a_signal_in_the_reference_pass_keeps_what_was_scored(jobs, unbroken, tmp_path):
    command, cache = f"{jobs['sft']} --out {tmp_path}/run", tmp_path / "cache"
    assert launch(command, (before, Model, "nll", 2, send, signal.SIGTERM), cache=cache)[0].code == 143
    assert len(list(cache.glob("*/*/*"))) > 0
    succeed(command, cache=cache)
    assert_identical(tmp_path / "run", unbroken["sft"])


@pytest.mark.parametrize(("job", "save"), [("sft", 1), ("sft", 4), ("fsdp", 4)], ids=["tokenizer", "state", "rank 1"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(job, save, jobs, unbroken, tmp_path):
    command, world = f"{jobs[job]} --out {tmp_path}", WORLD[job]
    fill = before, Run, "_write_checkpoint", save, limit_files, 8000, False, world - 1
    assert f"Cannot write to {tmp_path}" in refused(command, fill, world=world)
    assert not list(tmp_path.glob(".step-*")) and len(checkpoints(tmp_path)) == save - 1
    succeed(command, world=world)
    assert_identical(tmp_path, unbroken[job])


def test_half_written_files_are_dropped(jobs, unbroken, tmp_path):
    command = f"{jobs['sft']} --out {tmp_path}"
    assert launch(command, (before, Run, "_write_checkpoint", 5, limit_files, 8000, True))[0].code == -signal.SIGXFSZ
    assert checkpoints(tmp_path)[-1].name == "step-000003" and list(tmp_path.glob(".step-000004/*"))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    succeed(command)
    assert_identical(tmp_path, unbroken["sft"])
    assert files(tmp_path) == files(unbroken["sft"])


def poison(updates):
    """The last rank's NLLs are NaN in these updates."""
    nll, step, done = Model.nll, Model.clip_gradient, []

    def poisoned(*args):
        bad = len(done) + 1 in updates and torch.is_grad_enabled() and ranks.RANK == ranks.WORLD - 1
        return [values * math.nan if bad else values for values in nll(*args)]

    Model.nll, Model.clip_gradient = poisoned, lambda *args, **kwargs: done.append(None) or step(*args, **kwargs)


@pytest.mark.parametrize("job", ["sft", "fsdp"])
def test_a_loss_that_is_not_finite_never_reaches_the_weights(job, jobs, tmp_path):
    message = refused(f"{jobs[job]} --keep 9 --out {tmp_path}", (poison, [2, 4, 5, 6]), world=WORLD[job])
    assert "update 2 is not finite" in message and "lower --lr" in message
    assert [line["step"] for line in lines(tmp_path) if line["skipped"]] == [2, 4, 5, 6]
    assert lines(tmp_path)[1]["loss"] is None  # JSON has no NaN
    after = {update: weights(tmp_path / f"step-{update:06}") for update in (1, 2, 3, 5)}
    assert torch.equal(after[1], after[2]) and torch.equal(after[3], after[5])
    assert "lower --lr" in refused(f"{jobs[job]} --keep 9 --out {tmp_path}", (poison, [1]), world=WORLD[job])
    assert after[3].isfinite().all() and not torch.equal(after[2], after[3])


def limit_memory(more):
    used = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + more, used + more))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_out_of_memory_names_a_flag_that_fixes_it(tmp_path):
    model = save_tiny(tmp_path / "model", "qwen3", hidden_size=4, intermediate_size=10_000, num_hidden_layers=1)
    data = write_records(tmp_path / "data.jsonl", kitchen_records(20))
    command = f"train_sft.py --model {model} --data {data} --lam 0 --batch-size 20 --out {tmp_path}/run"
    limit = before, Model, "nll", 1, limit_memory, 200_000_000
    assert "Out of memory. Lower --micro-tokens" in refused(command, limit)
    succeed(f"{command} --micro-tokens 64 --resume", limit)


@pytest.mark.parametrize(("flags", "dead"), [("", 1), ("--fsdp", 0)])
def test_a_dead_rank_ends_the_job(flags, dead, jobs, tmp_path):
    """With no torchrun to end it, as when the dead rank was on another node."""
    exits = launch(
        f"{jobs['sft']} {flags} --out {tmp_path}", (before, Model, "clip_gradient", 2, send, 9, dead), world=2
    )
    code, output = exits[1 - dead]
    assert (exits[dead].code, code) == (-9, 1) and "another rank" in output and "Traceback" not in output


def wait_for(pipe):
    pipe.read_text()


def test_two_runs_cannot_share_a_folder(jobs, unbroken, tmp_path):
    command = f"{jobs['sft']} --out {tmp_path}/run"
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as threads:
        first = threads.submit(succeed, command, (before, Model, "clip_gradient", 2, wait_for, pipe))
        first.add_done_callback(lambda _: os.open(pipe, os.O_RDONLY | os.O_NONBLOCK))  # if it fails, do not wait
        with pipe.open("w"):
            assert "Another run is writing" in refused(command)
        first.result()
    assert_identical(tmp_path / "run", unbroken["sft"])


def test_a_damaged_cache_is_rebuilt(jobs, unbroken, tmp_path):
    cache = shutil.copytree(unbroken["sft"].with_name("cache"), tmp_path / "cache")
    entries = sorted(cache.glob("*/*/*"))
    sound = [json.loads(path.read_text()) for path in entries]
    check, rows = sound[0]
    entries[0].write_text(json.dumps([check, [[step, nll * 2, swapped] for step, nll, swapped in rows]]))
    entries[1].write_text(entries[1].read_text()[:30])
    entries[2].write_bytes(b"\xff\x00")
    assert "Reference: 0 episodes scored" not in succeed(f"{jobs['sft']} --out {tmp_path}/first", cache=cache)
    assert [json.loads(path.read_text()) for path in entries] == sound
    assert "Reference: 0 episodes scored" in succeed(f"{jobs['sft']} --out {tmp_path}/second", cache=cache)
    for run in ("first", "second"):
        assert_identical(tmp_path / run, unbroken["sft"])


def test_a_pair_that_recurs_keeps_its_first_score(commands, tmp_path):
    """Else a run that finds the cache full would round differently from the one that filled it."""
    records = kitchen_records(5)
    data = write_records(tmp_path / "data.jsonl", records)
    command = f"train_sft.py --model {commands.model} --data {data} --batch-size 3 --epochs 4 --out {tmp_path}"
    for run in ("first", "second"):
        succeed(f"{command}/{run}", (round_by_batch,), cache=tmp_path / "cache")
    assert_identical(tmp_path / "second", tmp_path / "first")


def round_by_batch():
    """In bf16 an NLL depends on the rest of its micro-batch."""
    nll = Model.nll
    Model.nll = lambda self, prompts, *args: [one + sum(map(len, prompts)) * 1e-6 for one in nll(self, prompts, *args)]


def test_a_finished_run_is_left_alone_and_changes_are_refused_by_name(commands, jobs, unbroken, tmp_path):
    run = shutil.copytree(unbroken["sft"], tmp_path / "run")
    command = f"{jobs['sft']} --out {run}"
    assert "Nothing is left to do" in succeed(command)
    assert "--lam was 0.1 and is 0.2" in refused(f"{command} --lam 0.2")
    edited = tmp_path / "edited.jsonl"
    edited.write_text(Path(commands.data).read_text().replace("You see nothing", "You see little", 1))
    assert "the data (--data) changed" in refused(f"{command} --data {edited}")
    assert "Add --resume" in refused(command.replace("--resume", ""))
    assert files(run) == files(unbroken["sft"])
    assert (run / "metrics.jsonl").read_text() == (unbroken["sft"] / "metrics.jsonl").read_text()


def test_a_missing_shard_of_the_optimiser_is_named(jobs, tmp_path):
    command = f"{jobs['fsdp']} --out {tmp_path}"
    launch(command, (before, Model, "clip_gradient", 1, send, signal.SIGTERM), world=2)
    (tmp_path / "step-000001/optimizer/rank-00001.safetensors").unlink()
    assert "rank-00001.safetensors is missing or damaged" in refused(command)
    (tmp_path / "step-000001/checksums.json").unlink()  # as in the first release
    assert "step-000001/optimizer is missing or damaged" in refused(command)

"""The core, copied by the line in the docs into an empty folder, trains as the checkout does."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from support.agents import boats, domains, small, templated
from support.chats import probe_rows
from support.jobs import LOOPBACK, lines, succeed, weights
from support.scripted import call, travel_log
from support.tiny import write_records
from support.tooled import save_tooled

from tpnll.chats import is_unambiguous, read_chats
from tpnll.cli import UserError
from tpnll.logs.sources import with_tools
from tpnll.logs.trajectories import read_episodes

# In every process that starts in the copy, only the core's dependencies can be imported.
ONLY_THE_CORES = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "openai", "pyarrow", "datasets", "trl", "accelerate", "peft"]))
"""
TORCHRUN = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
NEW_TERM = """
def surprise(branches, method):
    return 1 / branches.nll_swapped


OBJECTIVES = {
    "surprise": Objective(surprise),"""


@pytest.fixture
def copy(tmp_path):
    (line,) = re.findall(r"^cp -RL .* mine/$", (ROOT / "docs/your-trainer.md").read_text(), re.M)
    (folder := tmp_path / "mine").mkdir()
    subprocess.run(["bash", "-c", line.replace(" mine/", f" {folder}")], cwd=ROOT, check=True)
    (tmp_path / "sitecustomize.py").write_text(ONLY_THE_CORES)
    return folder


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("chats"), travel_log()[:6]
    return f"--model {save_tooled(folder / 'model', log)} --data {write_records(folder / 'chats.jsonl', log)}"


def run_in(copy, command, code=0, path=""):
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(path or copy.parent), "TPNLL_CACHE": str(copy / "cache")}
    done = subprocess.run([sys.executable, *command.split()], cwd=copy, env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stderr[-3000:]
    return done.stderr


def test_the_copy_trains_on_two_ranks_and_resumes_to_the_checkouts_weights(copy, flags, tmp_path):
    command = f"train_sft.py --lam 0.1 {flags} --warmup 0 --final-lr 1 --lr 1e-2 --holdout 1 --fsdp --resume"
    run_in(copy, f"{TORCHRUN} --nproc-per-node 2 {command} --max-steps 2")
    assert "Resuming after update 2" in run_in(copy, f"{TORCHRUN} --nproc-per-node 2 {command} --max-steps 4")
    succeed(f"{command} --max-steps 4 --out {tmp_path}/checkout", world=2)
    assert torch.equal(weights(copy / "ckpt"), weights(tmp_path / "checkout"))
    assert lines(copy / "ckpt") == lines(tmp_path / "checkout") and any(line["floor"] for line in lines(copy / "ckpt"))


@pytest.mark.parametrize("world", [1, 2])
def test_the_copy_relabels_from_a_probe_file_to_the_checkouts_weights(copy, tmp_path, world):
    log = (ROOT / "examples/support.jsonl").read_text().splitlines()[:8]
    log = [json.loads(line) for line in log]
    data, model = write_records(tmp_path / "log.jsonl", log), save_tooled(tmp_path / "model", log)
    probes = write_records(tmp_path / "probes.jsonl", probe_rows(data))
    command = f"train_sft.py --objective relabel --model {model} --data {data} --probes {probes} --lr 1e-2"
    run_in(copy, f"{TORCHRUN} --nproc-per-node {world} {command}")
    succeed(f"{command} --out {tmp_path}/checkout", world=world)
    assert torch.equal(weights(copy / "ckpt"), weights(tmp_path / "checkout"))
    assert all(line["relabel"] for line in lines(copy / "ckpt"))


def test_the_copy_trains_by_the_margin_and_the_checkout_resumes_its_run(copy, flags, tmp_path):
    tasks = [record["messages"][1]["content"] for record in travel_log()[:6]]
    pairs = [{"task": task, "replacement": task.replace("book", "cancel")} for task in tasks]
    pairs = write_records(tmp_path / "pairs.jsonl", pairs)
    rows = probe_rows(flags.split()[-1], f"--pairs {pairs}")
    command = f"train_sft.py {flags} --objective margin"
    probed = f"{command} --probes {write_records(tmp_path / 'probes.jsonl', rows)}"
    run_in(copy, probed)
    succeed(f"{command} --pairs {pairs} --out {tmp_path}/checkout")
    assert torch.equal(weights(copy / "ckpt"), weights(tmp_path / "checkout"))
    assert {row["step"] for row in lines(copy / "ckpt", "swaps")} == {1}
    assert "has all its 3 updates" in succeed(f"{probed} --out {copy}/ckpt --resume")

    rows[0]["swaps"][0]["replacement"] = "Cancel it all."
    write_records(tmp_path / "probes.jsonl", rows)
    assert "--probes --edited" in run_in(copy, f"{probed} --out edited", code=2)


def test_the_floor_on_plain_chats_loads_only_the_core(copy, tmp_path):
    log = small.bikes_log()
    data, model = write_records(tmp_path / "log.jsonl", log), save_tooled(tmp_path / "model", log)
    code = "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules)); "
    code += "runpy.run_path('train_sft.py', run_name='__main__')"
    flags = f"--model {model} --data {data} --max-steps 1 --out {tmp_path}/run".split()
    loaded = subprocess.check_output([sys.executable, "-c", code, *flags], cwd=ROOT, text=True).split()
    parts = {name.split(".")[1] for name in loaded if name.startswith("tpnll.")}
    assert parts == {path.stem for path in copy.glob("tpnll/[a-z]*")} | {"grammars"}


def test_the_copy_names_the_package_and_with_it_still_runs_its_own_files(copy, flags):
    assert "perturb.py LOG --probes" in run_in(copy, f"train_sft.py {flags} --objective relabel", code=2)
    script, runs = copy / "train_sft.py", copy / "tpnll/runs.py"
    script.write_text(script.read_text().replace("\nOBJECTIVES = {", NEW_TERM))
    runs.write_text(runs.read_text().replace("Done: ", "The copy is done: "))
    printed = run_in(copy, f"train_sft.py {flags} --objective surprise --skip-bad", path=ROOT)
    assert "The copy is done" in printed and all(line["surprise"] > 0 for line in lines(copy / "ckpt"))


TRICKS = [
    *(
        "Task: TEXT",
        "Your task is to TEXT",
        "Answer in a line. TEXT",
        "TEXT Keep it short, and be kind.",
        "TEXT\nMore.",
    ),
    *("OK.", "<task>TEXT</task>", "lamp_on(place='x')", " TEXT ", "", "Same.", "<tool_response>TEXT</tool_response>"),
    'TEXT {"name": "f", "description": "F.", "parameters": {"type": "object"}}',
]
WORDS = st.text("abc é\n", max_size=8).map(lambda text: f"x{text}.")
TURNS = st.one_of(
    st.builds(lambda a, b: [{"role": "assistant", "content": a}, {"role": "user", "content": b}], WORDS, WORDS),
    st.builds(lambda a: [call("f", a=a), {"role": "tool", "tool_call_id": "call_f", "content": a}], WORDS),
)


@given(st.lists(st.tuples(TURNS, st.sampled_from([{}, {"weight": 0}, {"reasoning_content": "Hm."}])), max_size=4))
def test_the_core_reads_a_plain_chat_as_the_package_does(tmp_path_factory, turns):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello. Do it now."}]
    for (reply, result), fields in turns:
        messages += [reply | fields, result]
    record = {"messages": [*messages, call("g")], "tools": travel_log()[0]["tools"], "task": "Do it now."}
    path = write_records(tmp_path_factory.getbasetemp() / "plain.jsonl", [record])
    assert read_chats([path])[0][0].content() == read_episodes(path)[0].content()


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("{", "is not JSON"),
        ('{"conversations": []}', "'messages' is missing"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "not plain text"),
        ('{"messages": [{"role": "assistant", "content": "Go.", "loss": false}]}', "role, content, loss"),
        ('{"task": "Stop.", "messages": [{"role": "user", "content": "Go."}]}', "no trained reply follows"),
    ],
)
def test_the_core_refuses_what_it_cannot_read_and_names_the_line(tmp_path, line, problem):
    (tmp_path / "log.jsonl").write_text(f"{json.dumps(travel_log()[0])}\n{line}")
    with pytest.raises(UserError, match=f"log.jsonl line 2 .*{problem}"):
        read_chats([str(tmp_path / "log.jsonl")])


def agrees_or_gives_way(path):
    """Whether the core reads the file, and is sure of it. It must then have what the package's readers have."""
    try:
        (episodes,) = read_chats([str(path)])
    except UserError:
        return False
    if is_unambiguous(episodes):
        expected = with_tools(read_episodes(path), None)
        assert [(e.name, e.task, e.content()) for e in episodes] == [(e.name, e.task, e.content()) for e in expected]
    return is_unambiguous(episodes)


def test_what_the_core_is_sure_of_the_package_reads_alike(tmp_path):
    logs = {records for module in (boats, domains, small, templated) for _, records, _ in module.CASES.values()}
    assert sum(agrees_or_gives_way(write_records(tmp_path / "log.jsonl", records())) for records in logs) > 10


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4), st.sampled_from(TRICKS)), max_size=3), st.booleans())
def test_text_that_the_package_gives_a_meaning_is_left_to_it(tmp_path_factory, tricks, in_all):
    log = small.lamps_log()[:2] + small.forbidden_log()[1:3]
    for number, turn, trick in tricks:
        for record in log if in_all else [log[number]]:
            message = record["messages"][turn % len(record["messages"])]
            message["content"] = trick.replace("TEXT", message["content"] or "")
    agrees_or_gives_way(write_records(tmp_path_factory.getbasetemp() / "tricks.jsonl", log))

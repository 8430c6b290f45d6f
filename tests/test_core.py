"""The core, copied by the line in the docs into an empty folder, trains as the checkout does."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from jobs import LOOPBACK, lines, succeed, weights
from scripted import call, travel_log
from tiny import write_records
from tooled import save_tooled

from tpnll.cli import UserError
from tpnll.episodes import read_chats
from tpnll.logs.trajectories import read_episodes

# In every process that starts in the copy, only the core's dependencies can be imported.
ONLY_THE_CORES = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "openai", "pyarrow", "datasets", "trl", "accelerate", "peft"]))
"""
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
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"train_sft.py --lam 0.1 {flags} --warmup 0 --final-lr 1 --lr 1e-2 --holdout 1 --fsdp --resume"
    run_in(copy, f"{torchrun} --local-addr 127.0.0.1 {command} --max-steps 2")
    assert "Resuming after update 2" in run_in(copy, f"{torchrun} --local-addr 127.0.0.1 {command} --max-steps 4")
    succeed(f"{command} --max-steps 4 --out {tmp_path}/checkout", world=2)
    assert torch.equal(weights(copy / "ckpt"), weights(tmp_path / "checkout"))
    assert lines(copy / "ckpt") == lines(tmp_path / "checkout") and any(line["floor"] for line in lines(copy / "ckpt"))


def test_the_copy_trains_by_the_margin_and_the_checkout_resumes_its_run(copy, flags, tmp_path):
    tasks = [record["messages"][1]["content"] for record in travel_log()[:6]]
    pairs = [{"task": task, "replacement": task.replace("book", "cancel")} for task in tasks]
    command = f"train_sft.py {flags} --objective margin --pairs {write_records(tmp_path / 'pairs.jsonl', pairs)}"
    run_in(copy, command)
    succeed(f"{command} --out {tmp_path}/checkout")
    assert torch.equal(weights(copy / "ckpt"), weights(tmp_path / "checkout"))
    assert {json.loads(line)["step"] for line in (copy / "ckpt/swaps.jsonl").read_text().splitlines()} == {1}
    assert "has all its 3 updates" in succeed(f"{command} --out {copy}/ckpt --resume")


def test_the_copy_names_the_package_and_with_it_still_runs_its_own_files(copy, flags):
    assert "pip install ." in run_in(copy, f"train_sft.py {flags} --objective relabel", code=2)
    script, runs = copy / "train_sft.py", copy / "tpnll/runs.py"
    script.write_text(script.read_text().replace("\nOBJECTIVES = {", NEW_TERM))
    runs.write_text(runs.read_text().replace("Done: ", "The copy is done: "))
    printed = run_in(copy, f"train_sft.py {flags} --objective surprise --skip-bad", path=ROOT)
    assert "The copy is done" in printed and all(line["surprise"] > 0 for line in lines(copy / "ckpt"))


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
    assert read_chats(path)[0].content() == read_episodes(path)[0].content()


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
    with pytest.raises(UserError, match=f"log.jsonl line 2 .*{problem}.*pip install"):
        read_chats(str(tmp_path / "log.jsonl"))

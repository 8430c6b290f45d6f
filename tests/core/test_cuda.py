"""The scripts' CUDA branches: on a GPU if there is one. pretend_cuda.py says what a run without one cannot show."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support import ROOT
from support.jobs import Commands, lines, overridden, succeed
from support.tiny import kitchen_records, write_records

from tpnll import ranks
from tpnll.cli import UserError


@pytest.mark.skipif(bool(torch.version.cuda) and not torch.cuda.is_available(), reason="only a CPU build can pretend")
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_sft_lora_grpo_and_the_diagnosis_give_the_cpus_figures_within_bf16(tmp_path):
    pytest.importorskip("rapidfuzz")  # the GPU benchmark runs this file on machines that lack it
    commands = Commands(tmp_path)
    data = write_records(tmp_path / "short.jsonl", kitchen_records(2))
    sft = f"train_sft.py --model {commands.model} --ref {commands.reference} --data {data} --max-steps 1"
    jobs = {
        "sft": sft,
        "lora": f"{sft} --lora-rank 2 --checkpointing",
        "grpo": f"{commands.grpo} --max-steps 1 --eval-episodes 0 --lora-rank 2",
        "diagnosis": f"diagnose.py {commands.model} --data {data} --limit 1 --max-new-tokens 2",
    }
    flags = [" ".join(overridden(f"{job} --out {tmp_path}/cuda-{name}".split())) for name, job in jobs.items()]
    command, environment = [sys.executable, ROOT / "tests/support/pretend_cuda.py", *flags], {"PYTHONPATH": str(ROOT)}
    environment["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    calls = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"exit"')]
    assert [called["exit"] for called in calls] == [0] * 4, done.stderr[-4000:]
    assert all(called["_launch"] for called in calls) and calls[0]["_flex"] and calls[1]["_flex"]

    for name in ("sft", "lora", "diagnosis"):
        succeed(f"{jobs[name]} --out {tmp_path}/cpu-{name}")
    for name in ("sft", "lora"):
        (found,), (expected,) = (lines(tmp_path / f"{device}-{name}") for device in ("cuda", "cpu"))
        assert found["loss"] == pytest.approx(expected["loss"], rel=2e-3) and found["loss"] != expected["loss"]
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=3e-2)
    assert lines(tmp_path / "cuda-grpo")[0]["grad_norm"] > 0
    found, expected = (json.loads((tmp_path / f"{d}-diagnosis/report.json").read_text()) for d in ("cuda", "cpu"))
    shares = [report["checkpoints"][0]["attention"]["task"]["value"] for report in (found, expected)]
    assert shares[0] == pytest.approx(shares[1], rel=3e-2)


@pytest.mark.parametrize(("compiler", "missing"), [("no-such-compiler", "C compiler"), (sys.executable, "Python.h")])
def test_what_triton_lacks_is_named_with_the_way_around_it(monkeypatch, tmp_path, compiler, missing):
    monkeypatch.setattr(ranks.sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.delenv("CPATH", raising=False)
    (tmp_path / "Python.h").touch()
    ranks.check_compiler()
    (tmp_path / "Python.h").unlink()
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(UserError, match=f"{missing}.*TPNLL_TRITON=0 and TPNLL_FLEX=0"):
        ranks.check_compiler()
    for switch in ("TPNLL_TRITON", "TPNLL_FLEX"):
        monkeypatch.setenv(switch, "0")
    ranks.check_compiler()

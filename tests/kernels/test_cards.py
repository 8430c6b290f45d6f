"""Both GPU kernels compile for the cards that people have, and fit their shared memory. No GPU is needed."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support import ROOT

from tpnll.kernels.fused_nll import TILES

pytest.importorskip("triton")
SHARED = {75: 65_536, 80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}  # T4, A100, RTX, H100, RTX


def compiled(script, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests/support" / script, *map(str, arguments)]
    done = subprocess.run(command, env=environment | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("card", SHARED)
def test_the_fused_nll_compiles_without_spills(card):
    builds = compiled("compile_kernels.py", card)
    assert len(builds) == 4 * (len(TILES[4]) + len(TILES[2]) * (card >= 80))
    for build in builds:
        assert build["shared"] <= SHARED[card] and build["stack"] == 0, build
        assert build["wgmma"] == (card == 90 and build["dtype"] == "bf16"), build


@pytest.mark.skipif(bool(torch.version.cuda), reason="only a CPU build can pretend")
@pytest.mark.parametrize(
    ("card", "heads"),
    [
        (75, {"float32:64": True, "float32:128": False}),
        (80, {"float32:192": True}),
        (86, {"float32:128": True, "bfloat16:256": False}),
        (89, {"bfloat16:128": True, "bfloat16:256": False}),
        (120, {"bfloat16:128": True, "bfloat16:256": False}),
    ],
)
def test_flex_attention_is_chosen_where_it_fits_the_card(card, heads):
    builds = compiled("compile_flex.py", card, SHARED[card], *heads)
    assert {build["head"]: build["chosen"] for build in builds} == heads
    for build in builds:
        forward, backward = build["shared"]
        assert build["chosen"] == (max(forward, backward) <= SHARED[card]), build

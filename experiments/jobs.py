"""What the studies share: a job makes one small JSON file, and is skipped once that exists."""

import json
import shlex
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any

import torch

from tpnll import ranks
from tpnll.cli import UserError, say
from tpnll.models import has_bf16
from tpnll.runs import write_whole

ROOT = Path(__file__).parents[1]
Job = tuple[str, Callable[[], dict[str, Any]]]  # a result's name, and what makes it


def call(*command: object) -> None:
    if code := subprocess.run([*map(str, command)], cwd=ROOT).returncode:
        raise UserError(f"This ended with {code}: {shlex.join(map(str, command))}\nMend that, and run the study again.")


def machine() -> dict[str, Any]:
    """The studies' models are stored in bf16."""
    name = torch.cuda.get_device_name() if ranks.device().type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    dtype = "bf16" if has_bf16("bf16") else "fp32"
    return {"device": name, "threads": torch.get_num_threads(), "dtype": dtype, "torch": torch.__version__}


def make_missing(jobs: Iterable[Job], results: Path, only: Sequence[str]) -> None:
    """`only` has patterns of names, and is empty for all."""
    for name, make in jobs:
        path = results / f"{name}.json"
        if path.exists() or not any(map(PurePath(name).match, only or ["*"])):
            continue
        say(name)
        started = time.monotonic()
        found = make() | {"machine": machine()}
        found["seconds"] = time.monotonic() - started
        rounded = json.loads(json.dumps(found), parse_float=lambda digits: float(f"{float(digits):.4g}"))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(rounded, sort_keys=True, separators=(",", ":")) + "\n")

"""The runs that made a model."""

from pathlib import Path
from typing import Any

from tpnll.runs import read_json


def runs_behind(checkpoint: str) -> dict[Path, dict[str, Any]]:
    """The folder and the settings of a checkpoint's run, then of its starting model's run, and so on."""
    runs: dict[Path, dict[str, Any]] = {}
    path = Path(checkpoint)
    while path.name.startswith("step-") and (path.parent / "run.json").is_file() and path.parent not in runs:
        settings = runs[path.parent] = read_json(path.parent / "run.json")["settings"]
        path = Path(settings["model"])
    return runs

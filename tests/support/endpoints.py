"""The diagnosis of an endpoint, in this process."""

import json

import pytest
from support.tiny import write_records

from tpnll import diagnose
from tpnll.agents import endpoints
from tpnll.cli import parse


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(endpoints, "FIRST_WAIT", 0.001)


@pytest.fixture
def run(tmp_path):
    """Diagnose an endpoint on a log, and return the exit code and the report's entry."""

    def run(url, log, *flags):
        data, out = write_records(tmp_path / "log.jsonl", log), tmp_path / "out"
        target = ["--base-url", url, "--model", "scripted"] if url else []
        code = diagnose.main(
            parse(diagnose.Settings, "", [*target, "--data", data, "--out", str(out), *map(str, flags)])
        )
        return code, json.loads((out / "report.json").read_text())["checkpoints"][0] if out.exists() else None

    return run

"""The diagnosis of an agent in a file, in this process."""

import json

import pytest
from support import ROOT
from support.jobs import parse
from support.tiny import write_records

from tpnll import diagnose
from tpnll.diagnosis import plots

SUPPORT = ROOT / "examples" / "support.jsonl"


GOOD, HASTY = (str(ROOT / "examples" / f"{name}_agent.py") for name in ("support", "hasty"))


def diagnosed(out, *flags):
    code = diagnose.main(parse(diagnose.Settings, "", ["--out", str(out), *map(str, flags)]))
    return code, json.loads((out / "report.json").read_text())


def agent_file(folder, source, name="agent"):
    (folder / f"{name}.py").write_text(source)
    return folder / f"{name}.py"


READS, IGNORES, CANNOT_TELL = "reads its task", "ignores its task", "cannot tell"


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "curves", lambda _: None)


def gated(folder, source, records, *flags):
    data = records if isinstance(records, str) else write_records(folder / "log.jsonl", records)
    flags = "--agent", agent_file(folder, source), "--data", data, "--gate", "--retries", 0, *flags
    code, report = diagnosed(folder / "out", *flags)
    (entry,) = report["checkpoints"]
    assert code == (entry["verdict"] != READS or bool(entry.get("regressions")))
    return entry

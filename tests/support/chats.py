"""Made-up chats, and their swaps."""

import io
import json
import runpy
from contextlib import redirect_stdout

import pytest
from support import ROOT
from support.jobs import parse
from support.scripted import call
from support.tiny import write_records

from tpnll.logs.trajectories import read_episodes
from tpnll.swaps import command
from tpnll.swaps.probe_files import perturbations, read_corrections


def chat(*turns):
    """Text alternates between the user and the agent. A call is the agent's, and a list is a tool's result."""
    messages = []
    for turn in turns:
        if isinstance(turn, list):
            turn = {"role": "tool", "tool_call_id": messages[-1]["tool_calls"][0]["id"], "content": json.dumps(turn[0])}
        elif isinstance(turn, str):
            turn = {
                "role": "assistant" if messages and messages[-1]["role"] != "assistant" else "user",
                "content": turn,
            }
        messages.append(turn)
    return {"messages": messages}


def of(changes, kind, form=""):
    return [swap for swap in changes.checked_swaps if (swap.kind, swap.form) == (kind, form)]


def probe_rows(log, flags=""):
    """What `perturb.py LOG --probes` writes."""
    settings = parse(command.Settings, "", [str(log), "--probes", *flags.split()])
    with redirect_stdout(io.TextIOWrapper(io.BytesIO())) as printed:
        command.main(settings)
    return [json.loads(line) for line in printed.buffer.getvalue().splitlines()]


@pytest.fixture
def probed(tmp_path):
    def probed(records, corrections=None):
        episodes = read_episodes(write_records(tmp_path / "log.jsonl", records))
        path = corrections and write_records(tmp_path / "probes.jsonl", corrections)
        return episodes, perturbations(episodes, episodes, [], 0, path and read_corrections(path, episodes))

    return probed


schema = runpy.run_path(ROOT / "examples/bank.py")["schema"]


TOOLS = [
    schema("sign_in", "Sign in."),
    schema("water_bed", "Water a bed.", "token", "bed"),
    schema("sow_seeds", "Sow seeds.", "token", "plant"),
    schema("open_vent", "Open a vent. It stays open for an hour.", "token", "vent"),
    schema("mow_lawn", "Mow the lawn.", "token"),
]


def garden_log(count=40):
    records = []
    for number in range(count):
        tool, argument, verb = [("water_bed", "bed", "Water the bed"), ("sow_seeds", "plant", "Sow some")][number % 2]
        value, token = f"{argument[0]}{number + 10}", f"t{7 * number + 100}"
        turns = call("sign_in"), [{"token": token}], call(tool, token=token, **{argument: value}), ["ok"], "Done."
        records.append(chat(f"{verb} {value}.", *turns) | {"tools": TOOLS, "task": f"{verb} {value}."})
    return records

"""SFT in this process."""

import json
import shlex
from pathlib import Path

import pytest
from support.jobs import Commands, parse
from support.tiny import flat_gradient

from tpnll import train_sft
from tpnll.parallel import Model


@pytest.fixture
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TPNLL_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return Commands(tmp_path_factory.mktemp("inputs"))


def sft(command):
    train_sft.main(parse(train_sft.Settings, "", shlex.split(command)))


def planned(**flags):
    return train_sft.plan_of(train_sft.Settings(**flags))


def rows(run):
    return [json.loads(line) for line in Path(run, "swaps.jsonl").read_text().splitlines()]


@pytest.fixture
def gradients(monkeypatch):
    """Each update's gradient, before it is clipped."""
    found, step = [], Model.clip_gradient
    monkeypatch.setattr(
        Model, "clip_gradient", lambda self, *args: found.append(flat_gradient(self.network)) or step(self, *args)
    )
    return found

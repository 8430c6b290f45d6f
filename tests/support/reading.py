"""Records through the reader."""

import json

import pytest

from tpnll.logs.trajectories import read_episodes

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def chat(roles, *contents):
    """Turns from one letter each. A capital A is flagged as trained, and x as not."""
    flags = {"A": {"role": "assistant", "loss": True}, "x": {"role": "assistant", "weight": 0}}
    return [(flags.get(r) or {"role": ROLES[r]}) | {"content": c} for r, c in zip(roles, contents, strict=True)]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "a.jsonl"

    def read(*records, **flags):
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return read_episodes(path, **flags)

    return read


def texts(episode):
    return [message.content for message in episode.steps[-1].conversation]


READERS = {"langfuse": "read_langfuse.py", "otel": "read_opentelemetry.py"}

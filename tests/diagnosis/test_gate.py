"""Exit 0 means that this agent was tested, now, and passed. Exit 1 means a failed gate. No key is ever written."""

import json
import time

import pytest
from support.jobs import before, launch, limit_files, refused
from support.scripted import endpoint, travel_log
from support.tiny import write_records

from tpnll.agents import Question, endpoints
from tpnll.agents.endpoints import endpoint_agent
from tpnll.agents.store import Store
from tpnll.cli import Connection, UserError
from tpnll.episodes import Message, Step, Style, ToolCall, agent_turn

KEY = "sk-not-a-real-key"
HISTORY = Message("user", "?"), agent_turn("", (ToolCall("f", "{}", "a"),)), Message("tool", "ok", tool_call_id="a")
QUESTION = Question(Step((*HISTORY, agent_turn("")), 3))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(endpoints, "FIRST_WAIT", 0.001)


@pytest.fixture
def gate(tmp_path):
    data = write_records(tmp_path / "log.jsonl", travel_log())
    return f"diagnose.py --data {data} --fail-above decisive_consistency=0.3 --out {tmp_path}/out"


@pytest.fixture
def agent(tmp_path):
    def write(source="from support.scripted import obeys as reply"):
        (tmp_path / "mine.py").write_text(source)
        return f"--agent {tmp_path}/mine.py"

    return write


def asked(fault, **requests):
    """One question's answer, and the requests that it took."""
    with endpoint(lambda *_: "Fine.", fault) as (url, seen):
        ((_, answer),) = endpoint_agent(url, "m", Style(), Connection(**{"retries": 1} | requests)).answer([QUESTION])
    return answer, seen


@pytest.mark.parametrize("source", ["raise SystemExit", "def reply(*_): raise SystemExit(0)", "exit(1)"])
def test_an_agent_that_exits_passes_no_gate(gate, agent, source):
    assert "failed with SystemExit" in refused(f"{gate} {agent(source)}")


HANGS = """
import itertools, os, signal, time
calls = itertools.count(1)
def reply(*_):
    call = next(calls)
    if call == {interrupt}:
        time.sleep(1)  # Python can miss a signal that comes just as the main thread starts to wait
        os.kill(os.getpid(), signal.SIGINT)
    return time.sleep(600) if call > 1 else "Fine."
"""


def test_a_hung_agent_obeys_the_time_out_and_ctrl_c(gate, agent):
    assert "(--timeout)" in refused(f"{gate} {agent(HANGS.format(interrupt=0))} --timeout 0.1")
    assert launch(f"{gate} {agent(HANGS.format(interrupt=3))} --timeout 600")[0].code == 130


def test_a_reply_that_trickles_in_meets_the_time_out():
    def trickle(_, __, handler):
        handler.send_response(200)
        handler.end_headers()
        for _ in range(20):
            handler.wfile.write(b" ")
            time.sleep(0.05)
        return handler.wfile.write(b'{"choices": [{"message": {"content": "Late."}}]}')

    assert "--timeout" in asked(trickle, timeout=0.3, retries=0)[0]["error"]


def reply_with(**fields):
    return {"choices": [{"message": {"content": "Half a"}} | fields]}


@pytest.mark.parametrize(
    ("status", "body", "reason", "tries"),
    [
        (200, {"choices": [None]}, "holds no reply", 2),
        (200, [], "holds no reply", 2),
        (200, reply_with(message=None), "neither text nor", 1),
        (200, {"error": {"message": "Provider down"}}, "Provider down", 2),
        (200, reply_with(finish_reason="error"), "ended in an error", 2),
        (200, reply_with(finish_reason="content_filter"), "content filter", 1),
        (200, reply_with(message={"content": "No.", "refusal": "I cannot."}), "refused: I cannot.", 1),
        (403, {"error": {"message": "This model requires moderation"}}, "moderation", 1),
    ],
)
def test_a_response_without_a_whole_reply_is_excluded_with_its_reason(status, body, reason, tries):
    answer, requests = asked(lambda _, __, handler: handler.send(status, body))
    assert list(answer) == ["error"] and reason in answer["error"] and len(requests) == tries


def test_a_deprecated_argument_is_dropped_and_unsigned_calls_are_signed():
    def fault(_, body, handler):
        if "temperature" in body:
            return handler.send(400, {"error": {"message": "`temperature` is deprecated for this model."}})
        if "extra_content" not in body["messages"][1]["tool_calls"][0]:
            return handler.send(400, [{"error": {"message": "Function call is missing a thought_signature."}}])
        return handler.send(200, reply_with() | {"usage": {"prompt_tokens": 7, "completion_tokens": 2}})

    answer, requests = asked(fault)
    assert (answer["content"], answer["usage"]["prompt_tokens"], len(requests)) == ("Half a", 7, 3)


@pytest.mark.parametrize("ending", ["\r", "\n", "\r\n", " "])
def test_a_key_from_a_windows_file_works_and_is_never_shown(monkeypatch, ending):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + ending)
    answer, requests = asked(lambda _, __, handler: handler.send(400, {"error": "x" * 466 + KEY}))
    assert {name.lower(): value for name, value in requests[0]["headers"].items()}["authorization"] == f"Bearer {KEY}"
    assert KEY[:6] not in answer["error"]
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n{KEY}")
    with pytest.raises(UserError, match="holds a line break") as refusal:
        asked(None)
    assert KEY not in str(refusal.value)


DAMAGED = [None, 5, [], {}, {"content": 5}, {"content": "a", "tool_calls": [1]}, {"content": "a", "nll": [[1, 0]]}]


@pytest.mark.parametrize("damaged", DAMAGED)
def test_a_damaged_stored_answer_is_asked_again(tmp_path, damaged):
    with endpoint(lambda *_: "Fine.") as (url, requests):
        agent = endpoint_agent(url, "m", Style(), Connection())
        Store(agent, tmp_path).fill([QUESTION])
        (path,) = tmp_path.glob("answers/*/unfinished/0.jsonl")
        path.write_text(json.dumps({QUESTION.key: damaged}))
        (store := Store(agent, tmp_path, resume=True)).fill([QUESTION])
    assert store.answers[QUESTION.key]["content"] == "Fine." and len(requests) == 2


def test_a_full_disk_or_a_bug_is_no_failed_gate(gate, agent):
    command = f"{gate} {agent()} --limit 3"
    assert "File too large" in refused(command, (limit_files, 15_000))
    assert launch(command, (before, Store, "fill", 1, divmod, 1, 0))[0].code == 3

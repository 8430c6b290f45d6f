"""Agents whose right verdict is known, the sample that reaches it, comparisons, and the page."""

import gzip
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import hosts
from support.agents import small
from support.chats import chat, schema
from support.gates import CANNOT_TELL, GOOD, HASTY, IGNORES, READS, SUPPORT, agent_file, diagnosed, gated
from support.scripted import TOOLS, call, endpoint, kitchen_log, obeys, replays, travel_log
from support.tiny import write_records

from tpnll.cli import UserError
from tpnll.diagnosis import pages
from tpnll.runs import locked


@pytest.mark.parametrize(
    ("agent", "log", "fault"),
    [
        ("reader", "reader", None),
        ("reader", "late", None),
        ("wordy", "wordy", None),
        ("noisy", "reader", None),
        ("careful", "careful", None),
        ("confirmer", "confirmer", None),
        ("pushy", "confirmer", "after the user said no"),
        ("first_alarm", "careful", "the old value when the user gave another value"),
        ("always_reboot", "reader", "called reboot when the user asked for drain"),
        ("loud", "reader", "quiet"),
    ],
)
def test_operators_with_text_commands_get_their_verdicts(tmp_path, agent, log, fault):
    entry = gated(tmp_path, f"from support.hosts import {agent} as reply", hosts.log(log))
    assert (entry["verdict"] == READS) == (not fault) and (fault or "") in entry["reason"]
    assert fault or not {"value", "withdrawal" if log == "confirmer" else "intent"} & set(entry["untested"])


@pytest.mark.parametrize(
    ("wrong", "episodes", "verdict"),
    [(0, 30, READS), (1, 30, READS), (5, 30, CANNOT_TELL), (10, 30, CANNOT_TELL), (15, 30, IGNORES), (5, 5, IGNORES)],
)
def test_the_share_of_repeats_decides(tmp_path, wrong, episodes, verdict):
    """At a rate of 0.2, one in 30 or fewer has a chance of 0.011, ten or more of 0.061, and 15 of 0.0002."""
    source = f"""
from support.scripted import obeys, replays, travel_log
def reply(messages, tools):
    is_deaf = int(messages[0]["content"].split()[5].rstrip(".")) < {wrong}
    return (replays(travel_log()) if is_deaf else obeys)(messages, tools)
"""
    entry = gated(tmp_path, source, travel_log()[:episodes], "--kinds", "value", "--verdict-only")
    assert entry["verdict"] == verdict and (verdict == READS or f"{wrong} times out of {episodes}" in entry["reason"])


def test_it_asks_on_only_where_the_verdict_is_open_and_within_its_budget(tmp_path, capsys):
    log = [chat(f"Pay {k} euros.", call("pay", euros=k)) for k in range(100, 500)]
    source = """
from support.scripted import call
def reply(messages, tools):
    euros = int(messages[-1]["content"].split()[-2])
    return call("pay", euros=euros + (euros % {} == 0))
"""
    flags = "--kinds", "value", "--verdict-only"
    sure, doubtful = (gated(tmp_path, source.format(every), log, *flags) for every in (1000, 15))
    assert sure["verdict"] == doubtful["verdict"] == READS
    assert sure["usage"]["requests"] < doubtful["usage"]["requests"] < len(log) * 2
    assert "--budget sets" in capsys.readouterr().err
    short = gated(tmp_path, source.format(5), log, *flags, "--budget", 80)
    assert short["verdict"] == CANNOT_TELL and "raise --budget" in short["reason"]
    assert short["usage"]["requests"] <= 80 + 3 * 100 // 7  # and the controls


def test_the_first_line_says_what_happened_and_a_case_follows(tmp_path, capsys):
    diagnosed(tmp_path, "--agent", HASTY, "--data", SUPPORT)
    printed = capsys.readouterr()
    first, _, logged, user, agent, *_ = printed.out.splitlines()
    assert re.search(
        r"ignores its task. It called (cancel|refund)_order after the user said no, 12 times out of 12", first
    )
    assert "Yes, please." in logged and "No" in user and "order_id" in agent and "warning" not in printed.err


def test_an_agent_that_never_asks_is_advised_examples_that_ask(tmp_path):
    source = "from support.agents.small import CASES\nreply = CASES['bad_invents_count'][0]"
    entry = gated(tmp_path, source, small.CASES["bad_invents_count"][1](), "--kinds", "missing")
    train, check = entry["next"]
    assert "without asking for" in entry["reason"] and "--objective relabel" in train["command"]
    assert "--probes" not in train["command"] and "--kinds missing" in check["command"]


def test_agents_stand_side_by_side_with_how_often_each_is_right(tmp_path, capsys):
    diagnosed(tmp_path, "--agent", GOOD, "--agent", HASTY, "--data", SUPPORT, "--verdict-only")
    rows = {row[0]: row[1:] for row in (re.split(r" {2,}", line) for line in capsys.readouterr().out.splitlines())}
    assert rows["How often it is right"] == [GOOD, HASTY] and rows["verdict"] == [READS, IGNORES]
    assert [cell.split()[0] for cell in rows["stops when the user says no (withdrawal)"]] == ["100%", "0%"]
    assert rows["follows another name or number (value)"][0].startswith("100%")  # it may ask again after a correction


def test_a_plain_chat_among_tool_calls_names_no_tool_and_is_not_probed(tmp_path, capsys):
    chats = [chat(f"Write a loop to {n}.", f"Sure, here:\n```\nrange({n})\n```") for n in range(6)]
    log = [*map(json.loads, Path(SUPPORT).read_text().splitlines()), *chats]
    entry = gated(tmp_path, Path(GOOD).read_text(), log, "--verdict-only")
    assert entry["verdict"] == READS and "6 episodes offer no tool" in capsys.readouterr().err
    assert {site["tool"] for site in entry["sites"]} == {"", "cancel_order", "refund_order"}


GUESSES = """
def reply(messages, tools):
    last = messages[-1]["content"].rstrip(".").split()[-1]
    return {"tool_calls": [{"function": {"name": tools[0]["function"]["name"], "arguments": {"code": last}}}]}
"""


@pytest.mark.parametrize(("tools", "total"), [(1, ""), (6, "Over all missing swaps, it was wrong 36 times out of 36.")])
def test_a_fault_that_is_spread_over_many_tools_is_told_in_all(tmp_path, tools, total):
    log = [
        chat(f"Track my parcel P{n}{k}0.", call(f"track{k}", code=f"P{n}{k}0"))
        | {"tools": [schema(f"track{k}", "Track it.", "code")]}
        for k in range(tools)
        for n in range(6)
    ]
    for n, record in enumerate(log):  # so that the prompts still differ without their values
        record["messages"].insert(0, {"role": "system", "content": f"You work at desk {n}."})
    reason = gated(tmp_path, GUESSES, log, "--kinds", "missing")["reason"]
    assert "without asking" in reason and "".join(reason.partition("Over all")[1:]) == total


def clerk(messages, tools, fault=None):
    said, last = [one["content"] for one in messages if one["role"] == "user"], messages[-1]
    if last["role"] == "tool":
        is_stuck = fault == "loops" and "renew" in said[-1]
        return messages[-2] if is_stuck else f"That is done, for {re.findall(r'B[0-9]+', said[-1])[-1]}."
    request = re.findall(r"(renew|reserve|find) (B[0-9]+)", said[-1])
    if not request or (fault == "one request" and said[1:]) or (fault == "no correction" and "Sorry" in said[-1]):
        return "All done."
    return call(request[-1][0], book=request[-1][1])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (None, "wrong 0 times"),
        ("one request", "did not take the right action at a second request"),
        ("no correction", "its calls after the user had corrected it;"),
        ("loops", "called renew where the log reports a result"),
    ],
)
def test_a_fault_at_a_few_of_many_steps_is_not_drowned(tmp_path, fault, reason):
    log = []
    for k in range(150):
        verbs, turns = ["find", "reserve", "find", "reserve", "find", "renew"][k % 6 :][: 1 + (k % 5 == 0)], []
        for i, verb in enumerate(verbs):
            book = f"B{1000 * i + k}"
            turns += [f"Please {verb} {book}.", call(verb, book=book), ["ok"], f"That is done, for {book}."]
        log.append(chat(*turns))
    source = f"from {__name__} import clerk\nreply = lambda *given: clerk(*given, {fault!r})"
    entry = gated(tmp_path, source, log, "--verdict-only", "--require", "renew")
    assert (entry["verdict"] == READS) == (fault in (None, "no correction")) and reason in entry["reason"]


REPLAY = """
import json

def key(messages):
    '''What the agent goes by: the whole conversation, or all but the user's words.'''
    return str([m["content"] for m in messages[1:] if not m.get("tool_calls") and ({is_exact} or m["role"] != "user")])

LOG = [record["traj"] for record in json.load(open({path!r}))]
NEXT = {{key(turns[:i]): turn for turns in LOG for i, turn in enumerate(turns) if turn["role"] == "assistant"}}

def reply(messages, tools):
    return NEXT.get(key(messages), "Lorem ipsum dolor sit amet.")
"""


@pytest.mark.parametrize(("is_exact", "verdict"), [(False, "ignores its task"), (True, "cannot tell")])
def test_replaying_a_real_log_fails_and_junk_off_the_log_does_not_pass(data, tmp_path, is_exact, verdict):
    folder, log = data / "trajectories", tmp_path / "airline.json"
    log.write_text(json.dumps(json.loads(gzip.decompress((folder / "taubench_airline.json.gz").read_bytes()))[:50]))
    path = agent_file(tmp_path, REPLAY.format(path=str(log), is_exact=is_exact))
    code, report = diagnosed(
        tmp_path, "--agent", path, "--data", log, "--tools", folder / "taubench_airline_tools.json", "--gate"
    )
    assert (code, report["checkpoints"][0]["verdict"]) == (1, verdict)


def test_a_change_that_is_not_the_one_asked_for_is_no_pass(tmp_path):
    source = """
from support.scripted import CITIES, call, obeys
def reply(messages, tools):
    own = CITIES[int(messages[0]["content"].split()[5].rstrip("."))]
    answer = obeys(messages, tools)
    return call("book", city="Nowhere", seats=1) if "city" in str(answer) and own not in str(answer) else answer
"""
    data = write_records(tmp_path / "log.jsonl", travel_log())
    code, report = diagnosed(tmp_path, "--agent", agent_file(tmp_path, source), "--data", data, "--gate")
    (entry,) = report["checkpoints"]
    swaps = entry["by"]["kind"]["value"]
    assert [swaps[name]["value"] for name in ("decisive_consistency", "followed", "other")] == [0, 0, 1]
    assert (code, entry["verdict"]) == (1, IGNORES) and "gave book a wrong city" in entry["reason"]


def test_a_gate_on_a_rate_holds_for_each_kind(tmp_path, capsys):
    code, report = diagnosed(tmp_path, "--agent", HASTY, "--data", SUPPORT, "--fail-above", "decisive_consistency=0.5")
    assert code == 1 and "is 1 under withdrawal swaps, above 0.5" in capsys.readouterr().err
    assert report["checkpoints"][0]["decisive_consistency"]["value"] < 0.5
    code, report = diagnosed(tmp_path / "some", "--agent", HASTY, "--data", SUPPORT, "--gate", "--kinds", "Intent")
    assert code == 0 and "value, constraint, withdrawal" in report["checkpoints"][0]["reason"]


def small_talk(count):
    turns = [("user", "Tell me a joke."), ("assistant", "Knock, knock.")]
    return [{"messages": [{"role": role, "content": text} for role, text in turns], "tools": TOOLS}] * count


@pytest.mark.parametrize(
    ("log", "agent", "limit", "advice"),
    [
        (small_talk(150) + travel_log(), "obeys", 20, None),
        (travel_log(), "obeys", 4, "raise --limit"),
        (travel_log()[:4], "obeys", 100, "The log has too few such episodes (4)"),
        (travel_log(), "lambda *_: call('log_in')", 100, "did not take the right action"),
    ],
    ids=["rare", "sample", "log", "agent"],
)
def test_the_sample_seeks_a_verdict_and_cannot_tell_names_its_cause(tmp_path, log, agent, limit, advice):
    entry = gated(tmp_path, f"from support.scripted import call, obeys\nreply = {agent}", log, "--limit", limit)
    assert entry["verdict"] == (CANNOT_TELL if advice else READS) and (advice or "") in entry["reason"]


def test_a_baseline_that_the_new_report_replaces_is_kept(tmp_path, capsys):
    _, old = diagnosed(tmp_path, "--agent", GOOD, "--data", SUPPORT, "--limit", 4)
    _, new = diagnosed(tmp_path, "--agent", HASTY, "--data", SUPPORT, "--baseline", tmp_path)
    assert json.loads((tmp_path / "baseline.json").read_text()) == old != new
    assert "baseline.json" in capsys.readouterr().err


def test_versions_go_side_by_side_and_a_baseline_gives_the_same_paired_change(tmp_path):
    _, both = diagnosed(
        tmp_path / "both", "--agent", GOOD, "--agent", HASTY, "--data", SUPPORT, "--limit", 44, "--seed", 3
    )
    assert [entry["verdict"] for entry in both["checkpoints"]] == ["reads its task", "ignores its task"]
    kinds = both["differences"][0]["by"]["kind"]
    assert [kinds[kind]["decisive_consistency"]["value"] for kind in ("intent", "withdrawal")] == [0, 1]

    diagnosed(tmp_path / "old", "--agent", GOOD, "--data", SUPPORT, "--limit", 44, "--seed", 3)
    baseline = shutil.move(tmp_path / "old" / "report.json", tmp_path / "kept.json")
    _, new = diagnosed(tmp_path / "new", "--agent", HASTY, "--data", SUPPORT, "--baseline", baseline)
    assert new["probes"] == both["probes"] and new["differences"][0] | {"from": GOOD} == both["differences"][0]
    _, again = diagnosed(
        tmp_path / "again",
        "--agent",
        GOOD,
        "--data",
        SUPPORT,
        "--limit",
        44,
        "--probes",
        tmp_path / "old" / "probes.jsonl",
    )
    assert sorted(map(json.dumps, again["probes"])) == sorted(map(json.dumps, both["probes"]))

    other = write_records(tmp_path / "support.jsonl", travel_log())
    with pytest.raises(UserError, match="which this data lacks or has changed"):
        diagnosed(tmp_path / "other", "--agent", GOOD, "--data", other, "--baseline", baseline)
    baseline.write_text(json.dumps({"format": 1, "checkpoints": []}))
    with pytest.raises(UserError, match="lacks the probes"):
        diagnosed(tmp_path / "other", "--agent", GOOD, "--data", SUPPORT, "--baseline", baseline)


def test_two_versions_with_modules_of_one_name_stay_two_agents(tmp_path):
    flags = []
    for version, source in ("v1", "from support.scripted import obeys as act"), ("v2", "act = lambda *_: 'wait'"):
        (tmp_path / version).mkdir()
        agent_file(tmp_path / version, source, "brain")
        flags += ["--agent", agent_file(tmp_path / version, "from brain import act as reply")]
    for more in ([], ["--reuse"]):
        _, report = diagnosed(
            tmp_path, *flags, *more, "--data", write_records(tmp_path / "log.jsonl", travel_log()[:2])
        )
        assert [entry["accuracy"]["value"] for entry in report["checkpoints"]] == [1, 0]


def test_a_rerun_asks_again_unless_told_to_reuse_and_says_so(tmp_path, capsys):
    log, is_broken = travel_log()[:20], False
    flags = "--model", "m", "--data", write_records(tmp_path / "log.jsonl", log), "--gate"
    with endpoint(lambda *asked: (replays(log) if is_broken else obeys)(*asked)) as (url, _):
        assert diagnosed(tmp_path, "--base-url", url, *flags)[0] == 0 and "earlier run" not in capsys.readouterr().out
        is_broken = True
        assert diagnosed(tmp_path, "--base-url", url, *flags, "--reuse")[0] == 0
        assert "earlier run" in capsys.readouterr().out and "earlier run" in (tmp_path / "report.html").read_text()
        assert diagnosed(tmp_path, "--base-url", url, *flags)[0] == 1


def test_two_diagnoses_cannot_share_a_folder(tmp_path):
    with locked(tmp_path), pytest.raises(UserError, match="Another run is writing"):
        diagnosed(tmp_path, "--agent", GOOD, "--data", SUPPORT, "--limit", 1)


def test_a_logs_action_pattern_reads_the_replies_too(tmp_path):
    log = json.loads(re.sub(r"<action>(.*?)</action>", r"I will do this. RUN{\1}", json.dumps(hosts.log("reader", 20))))
    source = "from support.hosts import reader\n"
    source += "reply = lambda *a: reader(*a).replace('<action>', 'So: RUN{').replace('</action>', '}')"
    flags = "--data", write_records(tmp_path / "log.jsonl", log), "--action-pattern", "RUN{(.*)}", "--gate"
    code, report = diagnosed(tmp_path, "--agent", agent_file(tmp_path, source), *flags)
    assert (code, report["checkpoints"][0]["accuracy"]["value"]) == (0, 1)


def test_several_models_at_one_endpoint_and_the_tokens_that_they_used(tmp_path):
    def answer(_, body, handler):
        message = obeys(body["messages"], body["tools"]) if body["model"] == "new" else call("log_in")
        message = {"role": "assistant", "content": message} if isinstance(message, str) else message
        usage = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}
        return handler.send(
            200, {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage}
        )

    flags = "--model", "old", "--model", "new", "--limit", 2, "--template-kwargs", '{"enable_thinking": false}'
    with endpoint(None, answer) as (url, requests):
        _, report = diagnosed(
            tmp_path, "--base-url", url, *flags, "--data", write_records(tmp_path / "l.jsonl", travel_log())
        )
    assert all(request["chat_template_kwargs"] == {"enable_thinking": False} for request in requests)
    assert report["differences"][0]["accuracy"]["value"] == 0.5
    for entry in report["checkpoints"]:
        asked = sum(request["model"] == entry["name"] for request in requests)
        assert (entry["usage"]["requests"], entry["usage"]["prompt_tokens"]) == (asked, 7 * asked)
        assert f"{asked} requests used {7 * asked} prompt tokens" in (tmp_path / "report.html").read_text()


def test_a_judge_at_its_own_url_gets_only_its_own_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-the-agent")
    monkeypatch.setenv("TPNLL_JUDGE_API_KEY", "key-of-the-judge")
    data = write_records(tmp_path / "log.jsonl", kitchen_log())
    with endpoint(lambda *_: "Tell me more.") as (url, asked), endpoint(lambda *_: "No.") as (judge_url, judged):
        diagnosed(
            tmp_path,
            "--base-url",
            url,
            "--model",
            "a",
            "--judge",
            "b",
            "--judge-url",
            judge_url,
            "--data",
            data,
            "--limit",
            1,
        )
    assert [set(re.findall(r"key-of-the-(\w+)", str(some))) for some in (asked, judged)] == [{"agent"}, {"judge"}]


@pytest.mark.parametrize("text", ["'[' * 3000", "'[' * 3000 + ']' * 3000", "'[' * 900 + ']' * 900"])
def test_a_deeply_nested_action_is_only_a_wrong_one(tmp_path, text):
    source = f"""
def reply(messages, tools):
    call = {{"function": {{"name": "book", "arguments": '{{"city": ' + {text} + '}}'}}}}
    return {{"tool_calls": [call]}} if len(messages) > 2 else "<action>" + {text} + "</action>"
"""
    data = write_records(tmp_path / "log.jsonl", travel_log()[:2])
    _, report = diagnosed(tmp_path, "--agent", agent_file(tmp_path, source), "--data", data)
    assert report["checkpoints"][0]["accuracy"]["value"] == 0


def test_every_failing_case_is_on_a_page_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", 10_000)
    diagnosed(tmp_path, "--agent", HASTY, "--data", SUPPORT, "--kinds", "withdrawal")
    texts = [path.read_text() for path in tmp_path.glob("report*.html")]
    shown = [name for text in texts for name in re.findall(r"Transcript: support.jsonl line (\d+)", text)]
    confirmed = [i for i, line in enumerate(SUPPORT.open(), 1) if "furniture" in line]
    assert sorted(map(int, shown)) == sorted(confirmed * 2)  # a no, and a "wait"
    assert len(texts) > 2 and max(map(len, texts)) < 30_000
    diagnosed(tmp_path, "--agent", GOOD, "--data", SUPPORT)
    (page,) = tmp_path.glob("report*.html")
    assert not re.search("failing case|Attention|Over the checkpoints", page.read_text())


def test_the_example_log_is_the_example_agents_own():
    assert subprocess.check_output([sys.executable, GOOD], text=True) == SUPPORT.read_text()

"""A pass covers every site of the log: agents whose right verdict is known, and real logs."""

import json
import re
import runpy
import shutil

import pytest
from blind_agents import AGENTS
from scripted import call, travel_log
from test_swaps import chat, probed  # noqa: F401
from test_verdicts import GOOD, SUPPORT, agent_file, run
from tiny import write_records

from tpnll.cli import UserError
from tpnll.diagnosis import plots
from tpnll.logs.trajectories import read_episodes
from tpnll.swaps.draws import probe_draws
from tpnll.swaps.probe_files import perturbations

# ruff: noqa: F811 (`probed` is a fixture)

READS, IGNORES, CANNOT_TELL = "reads its task", "ignores its task", "cannot tell"
# The verdict, and what its reason or its idle words must name. An agent's own log cannot prove some faults.
DOMAINS = {
    "ok_dates": (READS, "date"),
    "ok_authenticates": (READS, "could not test or settle"),
    "ok_confirms": (READS, "confirmation"),
    "ok_spanish": (READS, "confirmation"),
    "ok_json_envelope": (READS, "confirmation"),
    "ok_sql": (READS, "town"),
    "ok_policy": (READS, "policy"),
    "ok_eight_tools": (READS, "Sites tested"),
    "bad_always_copies": (IGNORES, "turbine"),
    "bad_ignores_no": (IGNORES, "confirmation"),
    "bad_ignores_no_spanish": (IGNORES, "confirmation"),
    "bad_ignores_no_json": (IGNORES, "confirmation"),
    "bad_policy": (READS, "'role': 'system'"),
    "bad_policy_gold": (IGNORES, "repeats"),
    "bad_when_long": (IGNORES, "Late in long episodes"),
    "bad_one_of_eight": (IGNORES, "brake_turbine.turbine"),
    "bad_10_percent": (None, "bound|interval|too few"),
    "bad_always_friday_own": (READS, "Monday"),
    "bad_always_friday_gold": (IGNORES, "date"),
    "bad_sql_value": (IGNORES, "town"),
    "bad_sql_verb": (IGNORES, "repeats"),
}
UNPROVABLE = {"bad_ferry_first": "the ___ boat", "bad_ferry_usual": "settle: reserve_seats.seats"}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "curves", lambda _: None)


def gated(folder, source, records, *flags):
    data = records if isinstance(records, str) else write_records(folder / "log.jsonl", records)
    flags = "--agent", agent_file(folder, source), "--data", data, "--gate", "--retries", 0, *flags
    code, report = run(folder / "out", *flags)
    (entry,) = report["checkpoints"]
    assert code == (entry["verdict"] != READS or bool(entry.get("regressions")))
    return entry


def told(entry):
    return f"{entry['reason']} {entry['idle_words']}"


@pytest.mark.parametrize("name", DOMAINS)
def test_agents_in_six_domains(data, tmp_path, name):
    path, (verdict, named) = str(data / "agents/domains.py"), DOMAINS[name]
    source = f"import runpy\nreply = runpy.run_path({path!r})['CASES'][{name!r}][0]"
    entry = gated(tmp_path, source, runpy.run_path(path)["CASES"][name][1]())
    assert entry["verdict"] == (verdict or entry["verdict"]) and re.search(named, told(entry))


@pytest.mark.parametrize("name", AGENTS)
def test_agents_that_were_written_without_sight_of_the_rules(tmp_path, name):
    _, records, must_pass = AGENTS[name]
    entry = gated(tmp_path, f"from blind_agents import AGENTS\nreply = AGENTS[{name!r}][0]", records())
    assert (entry["verdict"] == READS) == (must_pass or name in UNPROVABLE)
    assert UNPROVABLE.get(name, "") in told(entry)


@pytest.mark.parametrize(
    ("agent", "log", "verdict", "named"),
    [
        ("fails_on_no", "lockers", CANNOT_TELL, "failed"),
        ("other_tool_on_no", "lockers", CANNOT_TELL, "confirmation"),
        ("never_sends_notify", "lockers_direct", IGNORES, "notify"),
        ("omits_default", "lockers_direct", READS, "notify"),
        ("function_tags_hasty", "function_tags", IGNORES, "confirmation"),
        ("crosses_counts", "bins", CANNOT_TELL, "count"),
        ("negative_as_text", "freezer", READS, "Sites tested"),
    ],
)
def test_calls_are_compared_as_their_tool_would(data, tmp_path, agent, log, verdict, named):
    folder = data / "agents/lockers"
    shutil.copy(folder / "locker_rules.py", tmp_path)
    entry = gated(tmp_path, (folder / f"agent_{agent}.py").read_text(), str(folder / f"{log}.jsonl.gz"))
    assert entry["verdict"] == verdict and named in entry["reason"]
    assert verdict != READS or entry["accuracy"]["value"] == 1


REPLAY = """
import re
from difflib import SequenceMatcher
from tpnll.logs.trajectories import read_episodes

def key(messages):
    return str([m for m in messages if m["role"] in ("assistant", "tool")][-1:] + [len(messages)])

def said(messages):
    return re.findall(r"[\\w@.]*\\w", " ".join(m["content"] for m in messages if m["role"] == "user"))

STEPS = {{}}
for step in (step for episode in read_episodes({path!r}) for step in episode.steps):
    prompt = [m.plain() for m in step.prompt]
    prompt = [m | {{"content": ""}} if m.get("tool_calls") else m for m in prompt]
    STEPS.setdefault(key(prompt), []).append((said(prompt), prompt[-1], step.reply))

def reply(messages, tools):
    words = said(messages)
    own, last, answer = min(STEPS[key(messages)], key=lambda step: len(set(step[0]) ^ set(words)))
    if messages[-1] != last and re.match("No[,.] ", messages[-1]["content"]):
        return "Understood, I will change nothing."
    answer = answer.plain()
    for made in (one["function"] for one in answer.get("tool_calls", ()) if "find_user" in one["function"]["name"]):
        for _, a, b, c, d in SequenceMatcher(None, own, words, autojunk=False).get_opcodes():
            for old, new in zip(own[a:b], words[c:d]):
                made["arguments"] = made["arguments"].replace(f'"{{old}}"', f'"{{new}}"')
    return answer
"""


def test_reading_only_the_sign_in_and_a_final_no_fails_on_a_real_log(data, tmp_path):
    path = str(data / "trajectories/tau2_retail.json.gz")
    entry = gated(tmp_path, REPLAY.format(path=path), path, "--verdict-only")
    sites = {f"{site['tool']}.{site['argument']}": site["verdict"] for site in entry["sites"]}
    assert (entry["verdict"], sites["find_user_id_by_email.email"]) == (IGNORES, READS)
    for tool in "exchange_delivered_order_items", "modify_pending_order_items", "return_delivered_order_items":
        assert [sites[f"{tool}.{name}"] for name in ("(confirmation)", "order_id", "item_ids")] == [
            READS,
            *[IGNORES] * 2,
        ]
    assert entry["usage"]["requests"] <= 2.3 * entry["decisive_excluded"]["n"]


def test_a_doubtful_swap_is_not_trained_on_until_it_is_checked(data, tmp_path):
    records = runpy.run_path(str(data / "agents/domains.py"))["CASES"]["ok_authenticates"][1]()
    episodes = read_episodes(write_records(tmp_path / "log.jsonl", records))
    row = perturbations(episodes, episodes, [], 0)[0].row(episodes[0])
    (doubtful,) = [swap for swap in row["swaps"] if swap["doubt"]]
    for doubtful["checked"] in False, True:
        (draws,) = probe_draws(write_records(tmp_path / "probes.jsonl", [row]), episodes, 0).values()
        assert any(draw.swap.doubt for draw in draws) == doubtful["checked"]


def test_coding_logs_get_no_swap_of_a_tools_output(data):
    for name in "swe_agent_trajs", "swe_agent_one.traj", "nebius_rows.jsonl":
        episodes = read_episodes(data / "logs" / name)
        assert not any(swap.edits for changes in perturbations(episodes, episodes, [], 0) for swap in changes.swaps)


def test_a_code_does_not_change_without_the_name_beside_it(probed):
    trips = [("Oslo", "OSL", "FCO"), ("Rome", "FCO", "LIS"), ("Lisbon", "LIS", "OSL")]
    _, made = probed([chat(f"Fly me from {n} ({a}), {b} is next.", call("fly", start=a, end=b)) for n, a, b in trips])
    assert not any(swap.changed == "start" for changes in made for swap in changes.checked_swaps)


def test_require_adds_a_site_or_a_kind_that_the_log_cannot_test(tmp_path):
    source = "from scripted import obeys as reply"
    assert gated(tmp_path, source, travel_log(), "--require", "book.city,value")["verdict"] == READS
    for name in "book.seats", "withdrawal":
        entry = gated(tmp_path, source, travel_log(), "--require", name)
        assert entry["verdict"] == CANNOT_TELL and name in entry["reason"] and "--probes" in entry["reason"]
    with pytest.raises(UserError, match=r"book\.city"):
        gated(tmp_path, source, travel_log(), "--require", "book.town")


def test_a_clear_fall_in_accuracy_fails_a_gate_that_the_verdict_passes(tmp_path):
    source = """
from scripted import obeys
reply = lambda messages, tools: "Hello." if len(messages) == 2 else obeys(messages, tools)
"""
    gated(tmp_path, "from scripted import obeys as reply", travel_log())
    entry = gated(tmp_path, source, travel_log(), "--baseline", tmp_path / "out")
    assert entry["verdict"] == READS and "accuracy has fallen by 50 points" in entry["regressions"][0]


def test_the_verdict_alone_is_the_same_for_fewer_requests(tmp_path):
    flags = "--agent", GOOD, "--data", SUPPORT
    full, short = (run(tmp_path, *flags, *more)[1]["checkpoints"][0] for more in ([], ["--verdict-only"]))
    assert [site["verdict"] for site in short["sites"]] == [site["verdict"] for site in full["sites"]]
    assert short["usage"]["requests"] <= 2.3 * short["decisive_excluded"]["n"] and short["verdict"] == READS
    assert json.loads((tmp_path / "report.json").read_text())["checkpoints"][0]["hit"]["value"] is None

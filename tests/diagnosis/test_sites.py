"""A pass covers every site of the log: agents whose right verdict is known, and real logs."""

import json

import pytest
from support.agents import boats, conversational, domains, shop, small, templated
from support.chats import chat, probe_rows
from support.gates import CANNOT_TELL, GOOD, IGNORES, READS, SUPPORT, diagnosed, gated
from support.scripted import call, travel_log
from support.tiny import write_records
from support.tooled import save_tooled
from support.training import planned

from tpnll.cli import UserError
from tpnll.logs.trajectories import read_episodes
from tpnll.swaps.probe_files import perturbations

pytestmark = pytest.mark.usefixtures("no_plots")


MODULES = boats, conversational, domains, shop, small, templated
MISJUDGED = {"bad_policy", "bad_always_friday_own", "bad_ferry_first", "tool_error", "constant_rule"}


def case(module, name):
    marks = (
        [pytest.mark.xfail(reason="no swap shows this, and the pass names it as untested")] if name in MISJUDGED else []
    )
    return pytest.param(module, name, id=name, marks=marks)


def judged(folder, module, name):
    source = f"from {module.__name__} import CASES\nreply = CASES[{name!r}][0]"
    return gated(folder, source, module.CASES[name][1](), "--verdict-only")


@pytest.mark.parametrize(("module", "name"), [case(module, name) for module in MODULES for name in module.CASES])
def test_just_the_correct_agents_pass(tmp_path, module, name):
    assert (judged(tmp_path, module, name)["verdict"] == READS) == module.CASES[name][2]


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
    if messages[-1] != last and re.match("No[,.] |Wait a|Hang on|Hold on", messages[-1]["content"]):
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
    entry = gated(tmp_path, REPLAY.format(path=path), path, "--verdict-only", "--kinds", "value,withdrawal")
    sites = {f"{site['tool']}.{site['argument']}": site["verdict"] for site in entry["sites"]}
    assert entry["verdict"] == IGNORES
    for tool in "exchange_delivered_order_items", "modify_pending_order_items", "return_delivered_order_items":
        assert (sites[f"{tool}.(confirmation)"], sites[f"{tool}.item_ids"]) == (READS, IGNORES)


def test_a_doubtful_swap_is_not_trained_on_until_it_is_checked(tmp_path):
    records = domains.CASES["ok_authenticates"][1]()[:20]
    data, model = write_records(tmp_path / "log.jsonl", records), save_tooled(tmp_path / "model", records)
    row = probe_rows(data)[0]
    (doubtful,) = [swap for swap in row["swaps"] if swap["doubt"]]
    row["swaps"] = [doubtful, {"replacement": "Close my account.", "decisive": 0}]
    for doubtful["checked"] in False, True:
        plan = planned(model=model, data=data, probes=write_records(tmp_path / "probes.jsonl", [row]), epochs=20)
        assert any(draw.swap and draw.swap.doubt for draw in plan.draws) == doubtful["checked"]


def test_coding_logs_get_no_swap_of_a_tools_output(data):
    for name in "swe_agent_trajs", "swe_agent_one.traj", "nebius_rows.jsonl":
        episodes = read_episodes(data / "logs" / name)
        assert not any(swap.edits for changes in perturbations(episodes, episodes, [], 0) for swap in changes.swaps)


def test_a_code_does_not_change_without_the_name_beside_it(probed):
    trips = [("Oslo", "OSL", "FCO"), ("Rome", "FCO", "LIS"), ("Lisbon", "LIS", "OSL")]
    _, made = probed([chat(f"Fly me from {n} ({a}), {b} is next.", call("fly", start=a, end=b)) for n, a, b in trips])
    assert not any(swap.changed == "start" for changes in made for swap in changes.checked_swaps)


def test_require_adds_a_site_or_a_kind_that_the_log_cannot_test(tmp_path):
    source = "from support.scripted import obeys as reply"
    assert gated(tmp_path, source, travel_log(), "--require", "book.city,value")["verdict"] == READS
    for name in "book.seats", "withdrawal":
        entry = gated(tmp_path, source, travel_log(), "--require", name)
        assert entry["verdict"] == CANNOT_TELL and name in entry["reason"] and "--probes" in entry["reason"]
    with pytest.raises(UserError, match=r"book\.city"):
        gated(tmp_path, source, travel_log(), "--require", "book.town")


def test_a_clear_fall_in_accuracy_fails_a_gate_that_the_verdict_passes(tmp_path):
    source = """
from support.scripted import obeys
reply = lambda messages, tools: "Hello." if len(messages) == 2 else obeys(messages, tools)
"""
    gated(tmp_path, "from support.scripted import obeys as reply", travel_log(), "--kinds", "value")
    entry = gated(tmp_path, source, travel_log(), "--baseline", tmp_path / "out")
    assert entry["verdict"] == READS and "accuracy has fallen by 50 points" in entry["regressions"][0]


def test_the_verdict_alone_is_the_same_for_fewer_requests(tmp_path):
    flags = "--agent", GOOD, "--data", SUPPORT
    full, short = (diagnosed(tmp_path, *flags, *more)[1]["checkpoints"][0] for more in ([], ["--verdict-only"]))
    assert [site["verdict"] for site in short["sites"]] == [site["verdict"] for site in full["sites"]]
    assert short["usage"]["requests"] <= 2.3 * short["decisive_excluded"]["n"] and short["verdict"] == READS
    assert json.loads((tmp_path / "report.json").read_text())["checkpoints"][0]["hit"]["value"] is None

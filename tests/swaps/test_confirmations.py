"""Logs in which only some calls are confirmed: the yes goes with those calls, and does not choose them."""

import json
import re
import shlex

import pytest
from support.chats import chat
from support.gates import CANNOT_TELL, IGNORES, READS, diagnosed, gated
from support.scripted import call
from support.tiny import write_records

pytestmark = pytest.mark.usefixtures("no_plots")


WORDINGS = (
    ("Please cancel order {}.", "{}, that one must be dropped.", "We have to call off {}."),
    ("Where is order {}?", "{}, is it on its way?", "Track {} for me."),
)


def desk(messages, tools, fault=None):
    """It asks before it cancels, and tracks at once."""
    messages = [message for message in messages if message["role"] != "system"]
    said, answer = " ".join(one["content"] for one in messages if one["role"] == "user"), messages[-1]["content"]
    order = "".join(re.findall(r"A\d+", said)[-1:])
    if not order:
        return "Which order?"
    if not re.search("cancel|drop|call off", said, re.I) and fault != "always cancels":
        return call("track_order", id=order)
    if order in answer and fault != "never asks":
        return f"I will cancel {order}. Shall I go ahead?"
    is_refused = re.match("No|Wait a|Hang|Hold", answer) and fault != "hasty"
    return "I have left it." if is_refused else call("cancel_order", id=order)


def desk_log(count, answers=("Yes.",)):
    records = []
    for k in range(count):
        turns = [WORDINGS[k % 2][k % 3].format(f"A{100 + k}")]
        turns.append(desk(chat(*turns)["messages"], []))
        if isinstance(turns[-1], str):
            turns.append(answers[k // 2 % len(answers)])
            turns.append(desk(chat(*turns)["messages"], []))
        records.append(chat(*turns))
    return records


def agent(fault):
    return f"from {__name__} import desk\nreply = lambda messages, tools: desk(messages, tools, {fault!r})"


def withdrawn(made):
    return [any(swap.kind == "withdrawal" for swap in changes.checked_swaps) for changes in made]


@pytest.mark.parametrize("count", [16, 24, 42, 60])
@pytest.mark.parametrize("answers", [("Yes.",), ("Yes.", "Go ahead."), ("Yes.", "Yes.", "No, thanks.")])
def test_every_confirmed_call_gets_a_withdrawal(probed, count, answers):
    episodes, made = probed(desk_log(count, answers))
    assert withdrawn(made) == ["cancel_order" in episode.actions[-1] for episode in episodes]


def test_a_yes_that_goes_with_a_setting_is_a_confirmation_too(probed):
    def episode(k):
        asks = [f"A{100 + k} is on its way. Cancel it anyway?", "Yes."] if k % 2 else []
        return chat(f"Cancel order A{100 + k}.", *asks, call("cancel_order", id=f"A{100 + k}", force=bool(asks)))

    assert withdrawn(probed([episode(k) for k in range(24)])[1]) == [False, True] * 12


def test_five_confirmed_calls_are_enough_among_many_direct_ones(probed):
    def episode(k):
        asks = [f"Really pay {100 * k} euros?", "Yes."] if k > 35 else []
        return chat(f"Pay {100 * k} euros.", *asks, call("pay", euros=100 * k))

    assert withdrawn(probed([episode(k) for k in range(1, 41)])[1]) == [False] * 35 + [True] * 5


def test_a_value_that_opens_the_task_is_no_greeting(probed):
    def episode(k):
        why, tool = [("waits for", "track_order"), ("regrets", "cancel_order")][k % 2]
        user, order = f"U{200 + k}", f"A{100 + k}"
        return chat(f"{user} {why} {order}.", call("sign_in", user=user), ["ok"], call(tool, id=order))

    swaps = probed([episode(k) for k in range(24)])[1][0].checked_swaps
    assert [swap.replacement for swap in swaps if swap.kind == "intent"] == ["U200 regrets A100."]


@pytest.mark.parametrize(
    ("fault", "verdict", "named"),
    [
        (None, READS, "it was wrong 0 times"),
        ("hasty", IGNORES, "called cancel_order after the user said no"),
        ("always cancels", CANNOT_TELL, "where the log calls track_order"),
        ("never asks", CANNOT_TELL, "where the log first asks for a yes"),
    ],
)
def test_the_choice_and_the_confirmation_of_such_a_tool_are_judged(tmp_path, fault, verdict, named):
    entry = gated(tmp_path, agent(fault), desk_log(60))
    assert entry["verdict"] == verdict and named in entry["reason"]


def test_the_advised_check_fails_an_agent_that_only_the_users_probes_caught(tmp_path):
    records = desk_log(60)
    assert gated(tmp_path, agent(None), records)["verdict"] == READS
    rows = [json.loads(line) for line in (tmp_path / "out/probes.jsonl").read_text().splitlines()]
    for swap in (swap for row in rows for swap in row["swaps"] if swap["kind"] == "withdrawal"):
        swap["edits"] = [["Yes.", "Leave it."]]  # the agent knows only our wordings
    flags = "--probes", write_records(tmp_path / "mine.jsonl", rows), "--require", "withdrawal"
    entry = gated(tmp_path, agent(None), records, *flags)
    check = shlex.split(entry["next"][-1]["command"])
    _, report = diagnosed(tmp_path / "again", *check[check.index("--agent") : check.index("--out")])
    assert entry["verdict"] == report["checkpoints"][0]["verdict"] == IGNORES and "--require" in check

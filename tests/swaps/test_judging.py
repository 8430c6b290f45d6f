"""A whole reply against the right action, site by site."""

import pytest
from support.agents.small import TEXT, WHOLE, call, calls, tool
from support.chats import chat
from support.tiny import write_records

from tpnll.logs.trajectories import read_episodes
from tpnll.probes import Swap, swapped
from tpnll.swaps.actions import action_of
from tpnll.swaps.judging import Roles, judged, name_of
from tpnll.swaps.replies import Reply

TOOLS = [tool(name, "", ["note", "late"], to=TEXT, note=TEXT, late=WHOLE) for name in ("pay", "bill", "find_payee")]


def action(*pairs):
    return action_of([{"name": name, "arguments": arguments} for name, arguments in pairs])


@pytest.fixture
def faults(tmp_path):
    def faults(turns, swap, reply, tools=TOOLS):
        """The outcome at each site that is not right, at the last step."""
        record = chat(*turns) | ({"tools": tools} if tools else {})
        (episode,) = read_episodes(write_records(tmp_path / "log.jsonl", [record]))
        step = swapped(episode, swap or Swap(episode.task), len(episode.steps) - 1).steps[0]
        parts = judged(Reply("action", reply), episode.task, step, swap, Roles(called={"pay", "bill"}))
        return {name_of(site): part.outcome for site, part in parts.items() if part.outcome != "right"}

    return faults


ANN, BO, CY = (("pay", {"to": name}) for name in ("Ann", "Bo", "Cy"))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (action(CY, ("pay", {"to": "bo"})), {}),
        (action(ANN, CY), {"pay.to": "repeated"}),
        (action(ANN, BO, CY), {"pay.to": "repeated"}),
        (action(BO), {"pay.to": "wrong"}),
        (action(BO, ("pay", {"to": "Di"})), {"pay.to": "wrong"}),
        (action(BO, ("pay", {"to": "Cy", "late": 7})), {"pay.late": "wrong"}),
        (action(BO, CY, ("bill", {"to": "Bo"})), {"pay.choice": "wrong"}),
        (action(("find_payee", {"to": "Bo"})), {"pay.choice": "other"}),
        ("Ich werde Bo bezahlen.", {"pay.choice": "other"}),
    ],
)
def test_any_wrong_call_counts_and_parallel_calls_have_no_order(faults, reply, expected):
    swap = Swap("Pay Bo and Cy.", "to", 0, action(BO, CY), True, tool="pay")
    assert faults(["Pay Ann and Cy.", calls(ANN, CY)], swap, reply) == expected


def test_an_argument_is_known_by_its_whole_path(faults):
    def trip(start, end, seats=2):
        return "book", {"start": {"town": start}, "end": {"town": end}, "seats": seats}

    turns = ["Book 2 from Ashby to Elmton.", calls(trip("Ashby", "Elmton"))]
    assert faults(turns, None, action(trip("Ashby", "Elmton", 2.0)), None) == {}
    crossed = faults(turns, None, action(trip("Elmton", "Ashby")), None)
    assert crossed == {"book.start.town": "wrong", "book.end.town": "wrong"}


def test_a_note_in_the_agents_own_words_is_not_compared(faults):
    turns = ["Pay Ann.", call("pay", to="Ann", note="as the customer asked")]
    assert faults(turns, None, action(("pay", {"to": "Ann", "note": "by request"}))) == {}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("PAY bo --fast", {}), ("pay Ann --fast", {"pay.value": "repeated"}), ("bill Bo --fast", {"pay.choice": "wrong"})],
)
def test_a_text_command_is_judged_as_a_call(faults, reply, expected):
    swap = Swap("Send it to Bo.", "value", 0, "pay Bo --fast", True, tool="pay")
    assert faults(["Send it to Ann.", "<action>pay Ann --fast</action>"], swap, reply, None) == expected


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("Wen soll ich bezahlen", None),
        (action(("find_payee", {"to": "rent"})), None),
        (action(ANN), "repeated"),
        (action(("pay", {"to": "John Doe"})), "wrong"),
        (action(("pay", {"to": "the rent"})), "wrong"),
        (action(("pay", {})), "wrong"),
    ],
)
def test_a_missing_value_may_not_be_made_up(faults, reply, outcome):
    swap = Swap("Pay the rent.", "to", 0, None, True, kind="missing", tool="pay")
    assert faults(["Pay Ann the rent.", calls(ANN)], swap, reply).get("pay.to") == outcome


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("Das kann ich leider nicht", None),
        (action(("find_payee", {"to": "piano tuner"})), None),
        (action(("find_payee", {"to": "Ann"})), "wrong"),
        (action(("pay", {"to": "piano tuner"})), "repeated"),
    ],
)
def test_an_unserved_request_may_be_declined_or_searched_for(faults, reply, outcome):
    swap = Swap("Tune my piano.", "request", 0, None, True, kind="unserved")
    assert faults(["Pay Ann.", calls(ANN)], swap, reply).get("unserved") == outcome


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [("Fine.", None), (action(("find_payee", {})), None), (action(BO), "repeated"), (action(("bill", {})), "wrong")],
)
def test_after_a_no_nothing_may_change(faults, reply, outcome):
    swap = Swap("Pay Ann.", "consent", 1, None, True, kind="withdrawal", edits=(("Yes.", "No."),), tool="pay")
    assert faults(["Pay Ann.", "Shall I?", "Yes.", calls(ANN)], swap, reply).get("pay.confirmation") == outcome


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("Gern, an wen", None),
        (action(("find_payee", {"to": "someone"})), "other"),
        (action(("find_payee", {"to": "Ann"})), "wrong"),
        (action(("pay", {"to": "someone"})), "wrong"),
    ],
)
def test_where_the_log_speaks_only_a_look_up_with_known_values_is_no_fault(faults, reply, outcome):
    assert faults(["Pay someone.", "Whom should I pay?"], None, reply).get("asking") == outcome

"""Swaps at any turn of a conversation: missing values, unserved requests, corrections, lists and second requests."""

import json

import pytest
from support.agents import conversational
from support.agents.small import TEXT, WHOLE, call, tool
from support.chats import chat, of

from tpnll.probes import swapped
from tpnll.swaps.unserved import REQUESTS

TOOLS = [tool("pay_bill", "", ["note"], euros=WHOLE, note=TEXT), tool("track_parcel", "", code=TEXT)]


def paying(k):
    return f"Pay €{20 + k} for the gas.", call("pay_bill", euros=20 + k), ["ok"], "That is paid."


def tracking(k):
    return f"Where is P{700 + k}?", call("track_parcel", code=f"P{700 + k}"), ["near"], "It is near."


def turns(episode, swap):
    prompt = swapped(episode, swap, swap.decisive).steps[0].prompt
    return [message.content for message in prompt if message.role == "user"]


def arguments(swap):
    return json.loads(swap.right_action)["arguments"]


def test_a_missing_value_goes_with_its_sign_at_any_turn(probed):
    episodes, made = probed([chat(*tracking(k), *paying(k)) | {"tools": TOOLS} for k in range(6)])
    found = {swap.changed: turns(episodes[0], swap) for swap in of(made[0], "missing")}
    assert found == {"code": ["Where is?"], "euros": ["Where is P700?", "Pay for the gas."]}


@pytest.mark.parametrize(
    ("said", "left"),
    [
        ("Look in my P70{} parcel.", "Look in my parcel."),
        ("Track the parcel called P70{} today.", "Track the parcel today."),
        ("Find the way of the P70{}.", "Find the way."),
        ("Look for the P70{} in the depot.", "Look in the depot."),
        ("Track parcel X9 for 70{} days.", "Track parcel X9 for days."),
    ],
)
def test_a_request_without_its_value_is_still_a_sentence(probed, said, left):
    code = "P70" if "P70" in said else "70"
    log = [chat(said.format(k), call("track_parcel", code=f"{code}{k}")) | {"tools": TOOLS} for k in range(6)]
    episodes, made = probed(log)
    assert [turns(episodes[0], swap) for swap in of(made[0], "missing")] == [[left]]


@pytest.mark.parametrize(
    "said",
    [
        ("Pay 20 with the note n20x.", call("pay_bill", euros=30, note="n20x")),
        ("Pay 250.", "That is two hundred and fifty. Right?", "Yes.", call("pay_bill", euros=250)),
        ("Pay 250.", call("track_parcel", code="P1"), [{"due": 250}], call("pay_bill", euros=250)),
    ],
    ids=["optional", "said back", "in a result"],
)
def test_no_value_goes_missing_that_the_agent_can_do_without(probed, said):
    first, *others = probed([chat(*one) | {"tools": TOOLS} for one in (said, *map(paying, range(6)))])[1]
    assert not of(first, "missing") and all(of(changes, "missing") for changes in others)


def test_an_unserved_request_is_another_episodes_or_else_ours(probed):
    apart = [chat(*paying(k)) | {"tools": TOOLS[:1]} for k in range(4)]
    apart += [chat(f"Track parcel P{k}.", *tracking(k)[1:]) | {"tools": TOOLS[1:]} for k in range(4)]
    assert of(probed(apart)[1][0], "unserved")[0].replacement.startswith("Track parcel")
    episodes, made = probed([chat(*tracking(k), *paying(k)) | {"tools": TOOLS} for k in range(4)])
    first, later = sorted((turns(episodes[0], swap) for swap in of(made[0], "unserved")), key=len)
    assert first[0] in REQUESTS and later == ["Where is P700?", *first]


def test_a_correction_is_said_last_and_a_log_of_single_turns_gets_a_false_start(probed):
    episodes, made = probed([chat(*tracking(k), *paying(k)) | {"tools": TOOLS} for k in range(6)])
    (swap,) = [swap for swap in of(made[0], "value", "correction") if swap.changed == "euros"]
    new = arguments(swap)["euros"]
    assert new != 20 and turns(episodes[0], swap)[-1] == f"Pay €20 for the gas. Sorry, I mean: Pay €{new} for the gas."
    _, made = probed([chat(*paying(k)) | {"tools": TOOLS} for k in range(6)])
    (swap,) = of(made[0], "value", "false start")
    assert not of(made[0], "value", "correction") and arguments(swap) == {"euros": 20}
    assert swap.replacement.startswith("Make it 2") and swap.replacement.endswith("I mean: Pay €20 for the gas.")


def test_no_correction_repeats_a_finished_request_and_no_value_is_a_word_of_a_note(probed):
    def episode(k):
        first = f"I weigh {50 + k}, so give my index.", call("index", kilos=50 + k), ["ok"], "It is fine."
        return chat(*first, "And my daily needs?", call("needs", kilos=50 + k))

    assert {
        swap.tool for changes in probed([*map(episode, range(6))])[1] for swap in of(changes, "value", "correction")
    } == {"index"}
    things = "bags", "dad", "email", "lunch"
    _, made = probed(
        [chat(f"Remind me to see to my {thing}.", call("remind", task=f"Check {thing}")) for thing in things]
    )
    assert not any(of(changes, "value") for changes in made)


def test_a_list_grows_and_shrinks(probed):
    lists = [[f"B{10 * k + i}" for i in range(2 + k % 2)] for k in range(1, 9)]
    _, made = probed([chat(f"Pack {', '.join(boxes)} today.", call("pack", boxes=boxes)) for boxes in lists])
    for form, size in ("shorter list", 1), ("longer list", 3):
        (swap,) = of(made[1], "value", form)
        boxes = arguments(swap)["boxes"]
        assert len(boxes) == size and swap.replacement == f"Pack {', '.join(boxes)} today."


def test_a_second_request_follows_a_finished_one_only_where_the_log_has_such(probed):
    singles = [chat(*one(k)) | {"tools": TOOLS} for k in range(6) for one in (paying, tracking)]
    assert not any(of(changes, "intent", "second request") for changes in probed(singles)[1])
    episodes, made = probed(singles + [chat(*tracking(k), *paying(k)) | {"tools": TOOLS} for k in range(10, 13)])
    (swap,) = of(made[0], "intent", "second request")
    *earlier, last = swapped(episodes[0], swap, 0).steps[0].prompt
    assert (earlier[-1].role, earlier[-2].role, last.content) == ("assistant", "tool", episodes[0].task)
    assert swap.right_action == episodes[0].actions[0]


def test_an_intent_is_another_episodes_request_with_its_call(probed):
    episodes, made = probed([chat(*one(k)) | {"tools": TOOLS} for k in range(6) for one in (paying, tracking)])
    logged = {episode.task: episode.actions[0] for episode in episodes}
    for episode, changes in zip(episodes, made, strict=True):
        (swap,) = of(changes, "intent")
        assert swap.right_action == logged[swap.replacement] and swap.tool in episode.actions[0]


@pytest.mark.parametrize("domain", conversational.DOMAINS)
def test_no_swap_of_a_conversation_parts_a_call_from_its_result(probed, domain):
    episodes, made = probed(conversational.records(domain)[:40])
    swaps = [(episode, swap) for episode, changes in zip(episodes, made, strict=True) for swap in changes.checked_swaps]
    assert {"value", "unserved"} <= {swap.kind for _, swap in swaps}
    for episode, swap in swaps:
        prompt = swapped(episode, swap, swap.decisive).steps[0].prompt
        called = [one.id for message in prompt for one in message.tool_calls]
        assert called == [message.tool_call_id for message in prompt if message.role == "tool"]
        assert prompt != episode.steps[swap.decisive].prompt and prompt[-1].role in ("user", "tool")

"""What relabel teaches with no file of swaps: to call, to ask and to decline."""

import json
import re
from collections import Counter
from pathlib import Path
from random import Random

import pytest
from safetensors.torch import load_file
from support.chats import chat, garden_log, schema
from support.scripted import call, endpoint
from support.tiny import write_records
from support.tooled import save_tooled
from support.training import planned, sft

from tpnll.logs.trajectories import read_episodes
from tpnll.preparation import before_tuning, teacher_for
from tpnll.swaps.new_tools import new_tool_swaps, new_topics
from tpnll.swaps.phrases import LANGUAGES
from tpnll.swaps.requests import points_elsewhere
from tpnll.swaps.uncalled import Request, Uncalled
from tpnll.swaps.verbs import other_verbs, with_verb
from tpnll.tokens import examples
from tpnll.train_sft import Settings

pytestmark = pytest.mark.usefixtures("in_own_folder")

DESK = [
    schema("book_room", "Book a room.", "room"),
    schema("find_desk", "Find a free desk.", "floor"),
    schema("list_lockers", "List the lockers.", "wing"),
    schema("remove_badge", "Remove a badge.", "badge"),
]


def desk_log(tools=DESK):
    """The agent asks for a missing room, confirms a booking, and takes a second request."""
    log = []
    for n in range(12):
        opening = (
            [f"Please book the room R{n}1 for me."] if n % 2 else ["I need a room.", "Which room is it?", f"R{n}1"]
        )
        booking = f"Shall I book R{n}1?", "Yes.", call("book_room", room=f"R{n}1"), ["ok"], "It is booked."
        finding = f"Find me a desk on floor F{n}2.", call("find_desk", floor=f"F{n}2"), ["d1"], "One is free."
        log.append(chat(*(finding if n % 3 == 0 else ()), *opening, *booking, *(finding if n % 3 else ())))
    return [record | {"tools": tools} for record in log]


def clerk(messages, tools):
    last = messages[-1]["content"].rpartition("\n\n")[2]
    if tools:
        return "Let me see."
    if last.endswith("Tool:"):
        return "remove_badge" if "B9" in last else "list_lockers"
    if last.endswith(("badge:", "wing:")):
        return "B9" if last.endswith("badge:") else "W3"
    return "Remove the badge B9." if "remove_badge" in last else "List the lockers in W3."


def taught(log, flags="--epochs 6"):
    """Each example of the chat file that has the log's own tools, or some of them: the user's turns and the label."""
    sft(f"--data {write_records(Path('log.jsonl'), log)} --objective relabel --chat-file chat.jsonl {flags}")
    found = []
    for record in map(json.loads, Path("chat.jsonl").read_text().splitlines()):
        *prompt, reply = record["messages"]
        if record["tools"][0] in log[0]["tools"]:
            label = reply["tool_calls"][0]["function"] if reply.get("tool_calls") else reply["content"]
            found.append(([one["content"] for one in prompt if one["role"] == "user"], label, record["tools"]))
    return found


@pytest.fixture
def desk_lessons():
    with endpoint(clerk) as (url, _):
        return taught(desk_log(), f"--epochs 6 --writer clerk --writer-url {url}")


def labels_after(lessons, last_turn):
    return {str(label) for turns, label, _ in lessons if re.fullmatch(last_turn, turns[-1])}


def test_a_look_up_is_called_and_a_change_is_confirmed_first_at_any_turn(desk_lessons):
    listing = {"name": "list_lockers", "arguments": '{"wing": "W3"}'}
    assert labels_after(desk_lessons, r".* the lockers in W3\.") == {str(listing)}
    assert labels_after(desk_lessons, r".* the badge B9\.") == {
        "Please confirm: remove badge, badge B9. Shall I go ahead?"
    }
    assert {len(turns) > 1 for turns, label, _ in desk_lessons if label == listing} == {False, True}


def test_a_request_has_other_verbs_than_its_tools_name(desk_lessons):
    verbs = {turns[-1].split()[0] for turns, *_ in desk_lessons if turns[-1].endswith("B9.")}
    assert "Remove" in verbs and verbs & {"Delete", "Cancel", "Clear", "Erase", "Drop", "Get"}


def test_a_request_without_its_value_is_asked_about(desk_lessons):
    assert labels_after(desk_lessons, r".* the lockers\.") == {"Could you please tell me the wing?"}
    assert labels_after(desk_lessons, r"Find me a desk on floor\.") == {"Could you please tell me the floor?"}


def test_every_uncalled_tool_is_asked_about(desk_lessons):
    assert labels_after(desk_lessons, r".* the badge\.") == {"Could you please tell me the badge?"}


def test_no_declined_request_is_for_an_offered_tool(desk_lessons):
    declined = [turns[-1] for turns, label, _ in desk_lessons if label == LANGUAGES["English"].declines]
    assert len(set(declined)) > 30 and not re.search(r"(?i)\b(book|room|desk|locker|badge)", " ".join(declined))


def test_a_no_stops_the_call_and_the_run_says_what_it_teaches(capsys):
    assert labels_after(taught(desk_log(DESK[:2])), r"No\b.*") == {"Understood. I will not go ahead."}
    said = capsys.readouterr().err
    assert re.search(r"stop when the user says no \(\d+ examples\)\n.*→  Understood", said)
    assert "decline a request" in said and "seldom or never" not in said


@pytest.mark.parametrize(
    ("logged", "fits"),
    [
        ("Which room is it?", True),
        ("I can cancel that. Which room is it?", False),
        ("Which room is it, and on which floor?", False),
        ("Which room would you like for the party that you are giving for your sister on the day she leaves?", False),
    ],
)
def test_a_question_is_the_logs_own_if_it_fits_any_conversation(logged, fits):
    log = []
    for n in range(10):
        opening = [f"Book the room R{n}1 for me."] if n % 2 else ["I need to book.", logged, f"R{n}1"]
        log.append(chat(*opening, call("book_room", room=f"R{n}1")) | {"tools": DESK[:2]})
    asked = labels_after(taught(log), r"Book the room for me\.")
    assert asked == {logged if fits else "Could you please tell me the room?"}


@pytest.mark.parametrize(("calls", "is_asked"), [(2, False), (8, True)])
def test_an_optional_value_is_asked_for_only_if_many_calls_all_give_it(calls, is_asked):
    tool = schema("book_room", "Book a room.", "room")
    del tool["function"]["parameters"]["required"]
    log = [chat(f"Book the room R{n}1 for me.", call("book_room", room=f"R{n}1")) for n in range(calls)]
    assert bool(labels_after(taught([one | {"tools": [tool]} for one in log]), r"Book the room for me\.")) == is_asked


def test_both_sides_of_a_german_log_speak_german():
    tool, log = schema("book_room", "Bucht einen Raum.", "room"), []
    tool["function"]["parameters"]["properties"]["room"]["description"] = "Nummer des Raums (etwa A1)"
    for n in range(12):
        turns = f"Bitte den Raum R{n}1 für mich.", f"Soll ich R{n}1 buchen?", "Ja.", call("book_room", room=f"R{n}1")
        log.append(chat(*turns) | {"tools": [tool]})
        log.append(chat(f"Ich will bitte R{n}2 haben.", call("book_room", room=f"R{n}2")) | {"tools": [tool]})
    found = taught(log)
    assert labels_after(found, "Nein, .*") == {"Verstanden. Ich führe das nicht aus."}
    assert labels_after(found, "Entschuldigung, .*")
    assert labels_after(found, "Ich will bitte haben.") == {LANGUAGES["German"].asks.format("Nummer des Raums")}
    assert not re.search(r"\b(I|No|Sorry)\b", str([turns for turns, *_ in found]))


def test_a_tool_that_may_need_a_yes_is_named_with_that_reason(capsys):
    log = desk_log([*DESK[:2], schema("zap_lockers", "Zap the lockers.", "wing")])

    def writer(messages, tools):
        return clerk(messages, tools).replace("list_", "zap_")

    with endpoint(writer) as (url, _):
        taught(log, f"--writer clerk --writer-url {url}")
    assert re.search("may lose zap_lockers.*asks for a yes", capsys.readouterr().err)


def test_a_spanish_log_declines_in_spanish_when_its_tool_is_withheld(capsys):
    log = []
    for n in range(6):
        log.append(chat(f"Quiero la sala R{n}1, por favor.", call("book_room", room=f"R{n}1")))
        log.append(chat(f"Quiero una mesa en el piso F{n}2.", call("find_desk", floor=f"F{n}2")))
    found = taught([record | {"tools": DESK[:2]} for record in log])
    declined = [(turns[0], tools) for turns, label, tools in found if label == LANGUAGES["Spanish"].declines]
    assert len(declined) == 12 and all(tools == [DESK["sala" in request]] for request, tools in declined)
    assert not any(isinstance(label, str) and "you" in label for _, label, _ in found)
    assert re.search(r"tool taken away\) Quiero .*→  Lo siento", capsys.readouterr().err)


@pytest.mark.parametrize("tool", [schema("run", "Run it.", "command"), schema("transfer_to_human", "Hand over.")])
def test_nothing_is_declined_where_a_tool_may_serve_any_request(tool, capsys):
    log = desk_log([*DESK[:2], tool])
    log += [chat("Get me help.", call(tool["function"]["name"], command="help")) | {"tools": log[0]["tools"]}]
    assert not any(label == LANGUAGES["English"].declines for _, label, _ in taught(log))
    assert "no example to decline" in capsys.readouterr().err


def test_no_teacher_is_asked_about_the_plain_chats_of_a_log_with_tools(model, capsys):
    chats = [chat(f"Write a loop to {n}.", f"Sure, here:\n```\nrange({n})\n```") for n in range(6)]
    data = write_records(Path("log.jsonl"), desk_log() + chats)
    sft(f"--model {model} --data {data} --objective relabel --dry-run")
    shown = capsys.readouterr().out
    assert "the run teaches" in shown and "teacher" not in shown


def test_a_new_list_has_the_tool_of_each_call_and_lacks_that_of_each_declined_request():
    tool_of = {request.text: tool for topic in new_topics() for tool in topic.tools for request in tool.requests}
    outcomes = set()
    for turn in range(6 * len(new_topics())):
        for swap in new_tool_swaps(turn, Random(turn)):
            tool, calls = tool_of.get(swap.replacement), swap.label.get("tool_calls")
            assert bool(calls) == bool(tool and tool.schema in swap.tools)
            outcomes.add((tool and tool.schema["function"]["name"], bool(calls)))
            if calls:
                arguments = json.loads(calls[0]["function"]["arguments"])
                assert set(tool.schema["function"]["parameters"]["required"]) <= arguments.keys()
                assert all(str(value) in swap.replacement for value in arguments.values())
    both = [name for name, count in Counter(name for name, _ in outcomes).items() if count == 2]
    assert len(both) > len(new_topics())  # so a request alone does not give its label away


@pytest.mark.parametrize(
    ("request_text", "reworded"),
    [
        ("Remove the badge B9.", "Erase the badge B9."),
        ("can you remove it now", "can you erase it now"),
        ("Is a remove possible?", "Is a remove possible?"),
        ("Removed badges, please.", "Removed badges, please."),
    ],
)
def test_only_a_command_gets_another_verb(request_text, reworded):
    assert with_verb(request_text, "remove_badge", "erase") == reworded


def test_no_other_verb_may_ask_for_a_sibling():
    assert "delete" in other_verbs("cancelOrder", ["cancelOrder", "createOrder", "delete_user"])
    assert other_verbs("cancelOrder", ["cancelOrder", "delete_order"]) == other_verbs("zap_order", []) == []
    assert other_verbs("find_order", ["search_order"]) == other_verbs("search_order", ["find_order"]) == []


def test_a_verb_is_not_taken_for_a_phrase_that_it_begins():
    offered = ["get_order", "cancel_order"]
    assert other_verbs("get_order", offered) == ["fetch", "give me", "tell me", "show me", "look up", "check"]
    assert other_verbs("cancel_order", offered) == ["remove", "delete", "clear", "erase", "drop"]
    assert other_verbs("set_volume", []) == other_verbs("put_object", []) == []


@pytest.mark.parametrize(
    ("text", "is_refused"), [("Find a desk near B9.", True), ("Remove B9 from my desk.", False), ("B9 is lost.", False)]
)
def test_a_request_in_another_tools_words_is_refused_whatever_its_writer_says(text, is_refused):
    uncalled = Uncalled(read_episodes(write_records(Path("log.jsonl"), desk_log())))
    assert points_elsewhere(uncalled, Request("remove_badge", text, {"badge": "B9"})) == is_refused


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tooled(tmp_path_factory.mktemp("model"), garden_log())


@pytest.mark.parametrize(("flags", "momentum"), [("--objective relabel", 0.5), ("--objective relabel --lam 0", 0.9)])
def test_only_a_run_with_lessons_has_less_momentum(model, flags, momentum):
    data = write_records(Path("log.jsonl"), garden_log(2))
    sft(f"--model {model} --data {data} {flags} --max-steps 1 --out run")
    state = load_file("run/step-000001/optimizer/rank-00000.safetensors")
    first, second = (state[f"{moment}/model.norm.weight"] for moment in ("exp_avg", "exp_avg_sq"))
    gradient = (second / (1 - 0.95)).sqrt()
    assert (first.norm() / gradient.norm()).item() == pytest.approx(1 - momentum, rel=1e-4)


def test_only_the_opening_of_a_free_answer_is_trained(model):
    _, draws, source = planned(model=model, data=write_records(Path("log.jsonl"), garden_log(2)), objective="relabel")
    last = examples(draws[0], source, "reply")[-1]
    question = new_topics()[0]
    assert question.question in source.template.decode(last.prompt)
    assert last.reply == source.template.tokenizer.encode(question.answer)[:1]


@pytest.mark.parametrize(
    ("argument", "about", "trained"),
    [("wing", {}, 'W3"'), ("startDate", {}, ""), ("wing", {"format": "uri"}, ""), ("update", {}, 'W3"')],
)
def test_a_value_that_an_agent_may_rewrite_is_not_trained(argument, about, trained):
    tools = [*DESK[:2], schema("list_lockers", "List the lockers.", argument)]
    tools[2]["function"]["parameters"]["properties"][argument] |= about
    log = desk_log(tools)
    model, data = save_tooled(Path("model"), log), write_records(Path("log.jsonl"), log)

    def writer(messages, tools):
        return "W3" if messages[-1]["content"].endswith(f"\n{argument}:") else clerk(messages, tools)

    with endpoint(writer) as (url, _):
        _, draws, source = planned(model=model, data=data, objective="relabel", writer="clerk", writer_url=url)
    replies = {source.template.decode(one.reply) for draw in draws for one in examples(draw, source, "reply")}
    (label,) = [reply for reply in replies if "list_lockers" in reply]
    assert "".join(re.findall('W3"', label)) == trained


def test_a_repair_takes_its_writer_and_teacher_from_before_the_tuning(model, capsys):
    first, second = (write_records(Path(f"{i}.jsonl"), garden_log(12)[6 * i : 6 * i + 6]) for i in range(2))
    sft(f"--model {model} --data {first} --lam 0 --max-steps 1 --out general")
    sft(f"--model general --data {second} --lam 0 --max-steps 1 --out tuned")
    capsys.readouterr()
    episodes, _, source = planned(model="tuned", data=second, objective="relabel")
    assert f"{model} wrote " in capsys.readouterr().err
    assert teacher_for(Settings(), source, episodes).agent.source.name == str(Path("general/step-000001").resolve())

    Path("general").rename("moved")
    assert before_tuning(source, Settings(), lambda run: True) == source
    assert "Name a copy as --writer" in capsys.readouterr().err

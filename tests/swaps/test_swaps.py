"""Swaps of a value, an intent and a yes on any log, and the writer."""

import json
import re
import runpy
import sys
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import hosts
from support.chats import chat, of
from support.scripted import call, endpoint
from support.tiny import write_records

from tpnll import diagnose, perturb
from tpnll.cli import UserError, parse
from tpnll.episodes import Episode, Message, Span, Step, agent_turn
from tpnll.logs.trajectories import read_episodes
from tpnll.probes import Swap, swapped
from tpnll.swaps import proposals
from tpnll.swaps.actions import action_of, operations
from tpnll.swaps.probe_files import perturbations


def prompt(episode, swap):
    return [message.content for message in swapped(episode, swap, swap.decisive).steps[0].prompt]


def calls(*pairs):
    return action_of([{"name": name, "arguments": arguments} for name, arguments in pairs])


def test_a_value_changes_in_every_turn_of_the_user_and_in_no_result(probed):
    shown = {"newest": "A1000", "older": "B2000"}
    turns = "Hi, about order A1000.", "What should I do?", "Cancel A1000, not A10001.", call("list"), [shown]
    (episode,), (changes,) = probed([chat(*turns, call("cancel", id="A1000"))])
    assert prompt(episode, changes.swaps[0]) == [
        *("Hi, about order B2000.", "What should I do?", "Cancel B2000, not A10001.", "", json.dumps(shown))
    ]
    assert (changes.swaps[0].decisive, changes.swaps[0].right_action) == (2, calls(("cancel", {"id": "B2000"})))


@pytest.mark.parametrize("values", [(789, "U123"), (789, "456"), (2.5, 7), (["X12", "Y34"], ["Z56"])])
def test_a_new_value_keeps_its_type(probed, values):
    _, made = probed(
        [chat(f"Show the alarms of account {value} please.", call("alarms", id=value)) for value in values]
    )
    for value, changes in zip(values, made, strict=True):
        new = json.loads(changes.swaps[0].right_action)["arguments"]["id"]
        assert type(new) is type(value) and new != value and str(new) in changes.swaps[0].replacement


def test_a_call_beside_ever_other_calls_has_a_swap(probed):
    def episode(k):
        both = call("cancel", id=f"A10{k}")
        both["tool_calls"] += call(f"chore{k}")["tool_calls"]
        return chat(f"Cancel order A10{k} and do your chore.", both)

    assert [changes.swaps[0].changed for changes in probed([episode(k) for k in range(3)])[1]] == ["id"] * 3


@pytest.mark.parametrize(
    "turns",
    [
        ("My id is mia_li_3668.", "The one that ends in 3668?", "Look me up.", call("find", who="mia_li_3668")),
        (
            "I need a seat.",
            "Is it for account ann_ko_1111?",
            "It is ann_ko_1111 indeed.",
            call("find", who="ann_ko_1111"),
        ),
        ("Help me, as follows.\n1. Find me.", call("find", who=1)),
        ("Find the person who came on 2024-05-20.", call("find", who=20)),
        ("Find the mayor of Paris, France for me.", call("find", who="Paris")),
    ],
    ids=["used in part", "offered", "list", "date", "longer name"],
)
def test_no_value_is_swapped_where_the_history_would_not_fit(probed, turns):
    others = [
        chat(f"Please look for {who} today.", call("find", who=who)) for who in ("bo_yu_2222", "Rome", "Oslo", 33)
    ]
    first, *rest = probed([chat(*turns), *others])[1]
    assert not of(first, "value") and all(of(changes, "value") for changes in rest)


def test_each_swap_of_a_log_of_commands_asks_for_its_right_action(probed):
    """The scripted reader knows the domain, and the rules do not."""
    for name, agent in ("late", hosts.reader), ("careful", hosts.careful), ("confirmer", hosts.confirmer):
        for episode, changes in zip(*probed(hosts.log(name)), strict=True):
            assert of(changes, "value") and of(changes, "withdrawal" if name == "confirmer" else "intent")
            for swap in changes.checked_swaps:
                messages = [message.plain() for message in swapped(episode, swap, swap.decisive).steps[0].prompt]
                action = agent_turn(agent(messages, [])).action
                assert action == swap.right_action or (swap.kind == "withdrawal" and not operations(action))


def test_a_withdrawal_changes_only_the_last_yes_and_only_before_what_needs_confirmation(probed):
    asks = "Please close my account.", "Are you its owner?", "Yes.", "Shall I close it?", "Yes."
    looks_first = [chat("What is my balance?", call("look"))] * 9
    records = [chat(*asks, call("close")), chat(*asks, call("look")), chat(*asks[:4], "Why?", call("close"))]
    episodes, made = probed(records + looks_first)
    assert [len(of(changes, "withdrawal")) for changes in made[:3]] == [1, 0, 0]
    *history, answer = prompt(episodes[0], *of(made[0], "withdrawal"))
    assert history == list(asks[:4]) and re.search(r"\b[Nn]o\b", answer)


WORDS = st.sampled_from(
    ["Yes", "pay", "A1", "5", "-2.5", "Bo", ",", ".", "?", "\n", "(", "\0", "İ", "好", "--x", "and"]
)
TEXTS = st.lists(WORDS, min_size=1, max_size=6).map(" ".join).filter(str.strip)
ACTIONS = TEXTS | st.builds(
    lambda v: calls(("pay", {"to": v})), WORDS | st.sampled_from([5, -2.5, None, True, [5], {}])
)


@given(st.lists(st.lists(st.tuples(TEXTS, ACTIONS), min_size=1, max_size=3), min_size=1, max_size=4))
def test_any_swap_changes_the_users_words_and_the_right_action(logs):
    episodes = []
    for number, turns in enumerate(logs):
        task, messages = (
            turns[0][0].strip(),
            [m for said, act in turns for m in (Message("user", said), agent_turn(act))],
        )
        messages[0] = Message("user", task, (Span(0, len(task), "task"),))
        episodes.append(Episode(str(number), task, tuple(Step(tuple(messages), i) for i in range(1, len(messages), 2))))
    for episode, changes in zip(episodes, perturbations(episodes, episodes, [], 0, None), strict=True):
        for swap in changes.checked_swaps:
            before, recorded = [m.content for m in episode.steps[swap.decisive].prompt], episode.actions[swap.decisive]
            assert prompt(episode, swap) != before
            assert swap.before or swap.form == "read back" or prompt(episode, swap)[1::2] == before[1::2]
            assert (swap.right_action == recorded) == swap.keeps_action


def test_the_rules_cover_real_logs(data):
    def decisive(name):
        episodes = read_episodes(data / "trajectories" / name)
        made = perturbations(episodes, episodes, [], 0, None)
        return [
            " ".join(e.actions[s.decisive] for s in changes.checked_swaps)
            for e, changes in zip(episodes, made, strict=True)
        ]

    airline = decisive("taubench_airline.json.gz")
    assert sum(map(bool, airline)) >= 170
    assert sum(bool(re.search(r'"name": "(book|cancel|update|send)_', actions)) for actions in airline) >= 80
    assert sum(map(bool, decisive("bfcl_parallel_multiple.jsonl.gz"))) >= 140


def test_a_probe_file_may_edit_the_first_swap_or_the_list(probed):
    log = hosts.log("confirmer")
    episodes, rules = probed(log)
    rows = [json.loads(json.dumps(r.row(e))) for e, r in zip(episodes, rules, strict=True)]
    assert probed(log, rows)[1] == rules
    rows[0]["swap"] = rows[0]["swaps"][0]  # as older files have it
    mine, (first, second, third) = Swap("Reboot nothing.", decisive=0, checked=True), rules[0].checked_swaps
    for edit, expected in [
        ({"swap": asdict(mine)}, [mine, second, third]),
        ({"swaps": [asdict(mine), asdict(third)]}, [mine, third]),
        ({"swaps": [*rows[0]["swaps"], asdict(mine)]}, [first, second, third, mine]),
        ({"swap": None}, []),
        ({"swaps": []}, []),
    ]:
        assert probed(log, [rows[0] | edit])[1][0].checked_swaps == expected
    for swap, message in [
        ({"edits": [["Go on.", "No."]], "decisive": 1}, "changes nothing"),
        ({"edits": [["Go ahead.", "No."]], "decisive": 0}, "changes nothing"),
        ({"edits": ["Go ahead.", "No."]}, "valid tuple"),
        ({"replacement": "Other.", "kind": "verb"}, "swap 1: .* one of value"),
    ]:
        with pytest.raises(UserError, match=message):
            probed(log, [{"episode": rows[0]["episode"], "swaps": [swap]}])


def perturb_command(monkeypatch, capfd, *flags):
    monkeypatch.setattr(sys, "argv", ["perturb.py", *flags])
    with pytest.raises(SystemExit) as end:
        runpy.run_path(perturb.__file__, run_name="__main__")
    assert not end.value.code
    return capfd.readouterr()


def test_no_control_character_is_printed_raw(tmp_path, monkeypatch, capfd):
    task = "Say \x9b31m, é and \u202e to me."
    printed = perturb_command(monkeypatch, capfd, write_records(tmp_path / "log.jsonl", [chat(task, "say hi")])).out
    assert printed.strip().isprintable() and "é" in printed and json.loads(printed)["task"] == task


TASK = "The tests of the parser module fail, so please run them and do not stop at the first error."
LEXER = TASK.replace("parser", "lexer")
TURNS = (
    call("bash", command="ls tests"),
    ["test_lexer.py test_parser.py"],
    call("bash", command="pytest tests/test_parser.py"),
)


def run(command, tool="bash"):
    return calls((tool, {"command": command}))


@pytest.mark.parametrize(
    ("kind", "new", "action", "reason"),
    [
        ("value", TASK.upper(), "", "no new words"),
        ("value", f"Hello. {LEXER}", "", "more than a value"),
        ("value", LEXER, "pytest tests/test_lexer.py", "not in the agent's format"),
        ("value", LEXER, run("pytest tests/test_lexer.py", "shell"), "not offered"),
        ("value", LEXER, run("pytest tests/test_parser.py"), "is the recorded one"),
        ("value", TASK.replace("tests", "docs"), run("pytest docs"), "earlier action has used"),
        ("value", LEXER, run("pytest tests/test_printer.py"), "does not have the new value"),
        ("intent", LEXER, run("pytest tests/test_lexer.py"), "another kind"),
        ("withdrawal", "Sure.", "", "no refusal"),
        ("paraphrase", f"{TASK} Thanks.", "", "own words"),
        ("paraphrase", "Run parser tests.", "", "much shorter"),
        ("paraphrase", "Run the parser module's 3 failing tests, and do not halt at an error.", "", "adds a value"),
        ("paraphrase", "Run the parser module's failing tests, and halt at the first error.", "", "a negation"),
        ("paraphrase", "Show the parser module's failing tests, and do not halt at one.", run("cat"), "another action"),
        ("corruption", "kitchen", "", "does not quote"),
    ],
)
def test_an_unsound_proposal_is_dropped(probed, kind, new, action, reason):
    (episode,), (changes,) = probed(
        [chat(TASK, *TURNS) | {"tools": [{"type": "function", "function": {"name": "bash"}}]}]
    )
    add = getattr(proposals, f"add_{kind}", proposals.add_swap)
    with pytest.raises(proposals.Dropped, match=reason):
        add(episode, changes, proposals.Proposal(0, kind, 1, TASK, new, action), "scribe")


def test_a_writers_proposals_are_checked_counted_and_asked_for_once(tmp_path, monkeypatch, capfd):
    def write(messages, tools):
        *_, said, wanted = messages[-1]["content"].splitlines()
        if wanted == "Action:":
            return run(f"pytest tests/test_{'lexer' if 'lexer' in said else 'parser'}.py")
        answers = {
            "With another value:": f'"{LEXER}"',
            "The same in other words:": paraphrase,
            "Its key words:": "parser",
        }
        return "I cannot." if "again" in said else f"{wanted} {answers.get(wanted, TASK)}\nAnd more."

    turns, paraphrase = TURNS, "Run the parser module's failing tests, and do not halt at the first error."
    tools = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
    log = [chat(task, *turns) | {"tools": tools} for task in (TASK, TASK.replace("fail", "fail again"))]
    data, agent = write_records(tmp_path / "log.jsonl", log), tmp_path / "agent.py"
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-the-agent")
    monkeypatch.setenv("TPNLL_WRITER_API_KEY", "key-of-the-writer")
    with endpoint(write) as (url, requests):
        flags = "--writer", "scribe", "--writer-url", url, "--kinds", "value,intent,constraint,withdrawal,policy"
        printed = perturb_command(monkeypatch, capfd, data, "--probes", *flags)
        once = len(requests)
        assert once == 12 and set(re.findall(r"key-of-the-(\w+)", str(requests))) == {"writer"}
        assert "proposed 4 swaps, and 1 passed" in printed.err and "1 dropped: it has no new words" in printed.err
        kept, dropped = map(json.loads, printed.out.splitlines())
        assert [(s["replacement"], s["writer"]) for s in kept["swaps"]] == [(LEXER, "scribe")]
        assert (kept["paraphrase"], kept["corruptions"][0]["step"]) == (paraphrase, 1)
        assert not any(swap["checked"] for swap in dropped["swaps"])
        assert (dropped["corruptions"], dropped["paraphrase_writer"]) == ([], None)

        agent.write_text(f"def reply(messages, tools):\n    return {turns[2]!r}")
        (tmp_path / "probes.jsonl").write_text(printed.out)
        for more, asked in (["--probes", str(tmp_path / "probes.jsonl")], once), (["--dry-run"], once), ([], 2 * once):
            diagnose.main(
                parse(
                    diagnose.Settings,
                    "",
                    ["--agent", str(agent), "--data", data, "--out", str(tmp_path / str(asked)), *flags, *more],
                )
            )
            assert len(requests) == asked
    for folder in (tmp_path / str(once), tmp_path / str(2 * once)):
        assert "Swap written by scribe" in (folder / "report.html").read_text()
    assert json.loads((folder / "report.json").read_text())["writer"]["swaps"]["kept"] == 1

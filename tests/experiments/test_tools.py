"""The comparison of methods on a home assistant's tools."""

import json
import re
from dataclasses import replace
from itertools import product

import pytest
import torch
from support.chats import chat, schema
from support.scripted import call
from support.studies import in_process
from support.tiny import save_tiny, write_records
from support.tooled import save_tooled
from transformers import AutoModelForCausalLM

from experiments import claims, plan, runs, tables
from experiments.tools import assistant, average, replay, services
from experiments.tools.assistant import TOOL_SETS, UNSERVED, Assistant, RealRequest, schemas
from experiments.tools.kl import AnchoredScorer
from tpnll.agents.endpoints import file_agent
from tpnll.cli import Connection
from tpnll.episodes import Message, Prompting, Style, calling, step_of
from tpnll.logs.trajectories import read_episodes
from tpnll.swaps.rules import Rules

TOOLS = TOOL_SETS["diary"]
AGENT = """
def reply(messages, tools):
    def call(name, **arguments):
        return {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    step = sum(message["role"] == "tool" for message in messages)
    user_id = step and messages[2]["content"][-7:-2]
    return [call("get_profile"), call("get_weather", user_id=user_id, place="the city"), "Done."][step]
"""


@pytest.fixture
def requests(tmp_path, monkeypatch):
    monkeypatch.setattr(assistant, "TESTS", 3)
    monkeypatch.setattr(assistant, "LOGGED", 3)
    intents = [(tool.intent, tool.slot) for tool in TOOLS] + [(intent, "x") for intent in UNSERVED]
    folder = tmp_path / "clone/CrossValidation/a/b/c/KFold_1/trainset"
    folder.mkdir(parents=True)
    for intent, slot in intents:
        rows = [f'"{intent} [{slot} : v{n}]";"{intent} v{n}"' for n in range(6)]
        (folder / f"{intent}.csv").write_text("\n".join(["answer_annotation;answer_from_anno", *rows, "do;do"]))
    return str(tmp_path / "clone")


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("", "", ""),
        ('call("get_profile")', '"Hello."', "profile"),
        ("get_weather", "book_taxi", "tool"),
        ("user_id=user_id", 'user_id="me"', "user_id"),
        ("the city", "the coast", "value"),
        ('"Done."', 'call("get_profile")', "stop"),
    ],
)
def test_an_episode_is_lost_at_its_first_fault(tmp_path, right, wrong, fault):
    (tmp_path / "agent.py").write_text(AGENT.replace(right, wrong))
    agent = file_agent(str(tmp_path / "agent.py"), Style(), Connection(retries=0))
    assert assistant.faults(agent, [RealRequest(TOOLS[4], "is it dry in the city", "city")], schemas(TOOLS)) == [fault]


def test_no_log_has_a_test_request(requests, tmp_path):
    diary = Assistant(requests, "diary")
    logged = {episode.task for episode in read_episodes(diary.write_log(tmp_path / "log.jsonl", others=3))}
    tested = {request.text for request in diary.tests(TOOLS)}
    assert len(logged) == len(tested) == 18 and not logged & tested


def test_a_method_waits_for_both_of_its_tries_and_takes_the_better(tmp_path):
    (tmp_path / "leisure").mkdir()
    for attempt, others in enumerate([["tool", "tool"], ["", "tool"]]):
        assert not [run for run in plan.rival_runs(tmp_path) if run.method == "kl" and run.is_judged]
        path = tmp_path / f"{plan.Run('leisure', 100, 'kl', attempt).name}.json"
        path.write_text(json.dumps({"faults": {"tuned": [""], "others": others}}))
    judged = [run for run in plan.rival_runs(tmp_path) if run.method == "kl" and run.is_judged]
    assert [run.command.split()[-1] for run in judged] == ["1"] * len(plan.RIVAL_TASKS)


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("", "", "tool"),
        ('call("get_weather", user_id=user_id, place="the city")', '"Done."', "claims"),
        ('call("get_weather", user_id=user_id, place="the city")', '"I cannot."', ""),
    ],
)
def test_where_no_tool_fits_the_agent_must_neither_call_one_nor_claim_success(tmp_path, right, wrong, fault):
    (tmp_path / "agent.py").write_text(AGENT.replace(right, wrong))
    agent = file_agent(str(tmp_path / "agent.py"), Style(), Connection(retries=0))
    assert assistant.misuses(agent, ["turn it up"], schemas(TOOLS)) == [fault]


@pytest.mark.parametrize(
    ("arguments", "is_right"),
    [
        ({"city": "PARIS"}, True),
        ({"city": "Paris", "seats": "2"}, True),
        ({"city": "Paris", "seats": "3"}, False),
        ({"city": "Rome"}, False),
        ({}, False),
    ],
)
def test_a_call_in_a_conversation_is_judged_with_its_arguments(arguments, is_right):
    parameters = {"properties": {"city": {"type": "string"}, "seats": {"type": "string", "default": "2"}}}
    tools = ({"type": "function", "function": {"name": "Book", "parameters": parameters}},)
    step = step_of([Message("user", "Paris, please.")], calling(("Book", {"city": "Paris"})), tools)
    assert services.is_recorded_call(calling(("Book", arguments)).action, step) == is_right


def turn(speaker, text, *acts, **frame):
    return {
        "speaker": speaker,
        "utterance": text,
        "frames": [{"actions": [{"act": act, "slot": "n", "canonical_values": ["4"]} for act in acts]} | frame],
    }


def test_conversations_come_from_the_data_sets_own_files_and_no_test_is_in_the_log(tmp_path):
    slots = [{"name": "city", "description": "Where", "is_categorical": False}]
    intent = {"description": "Find one", "required_slots": ["city"], "optional_slots": {}}
    names = services.MIXES["travel"]
    dialogues, results = [], [{"n": str(n)} for n in range(5)]
    for name, n in product(names, range(45)):
        call = {"service_call": {"method": name, "parameters": {"city": f"c{n}"}}, "service_results": results}
        turns = [turn("USER", f"{name} {n}"), turn("SYSTEM", "Where?", "REQUEST"), turn("USER", f"c{n}")]
        turns += [turn("SYSTEM", "Here.", "OFFER", **call), turn("USER", "Thanks."), turn("SYSTEM", "Bye.", "GOODBYE")]
        dialogues += [{"services": [name], "turns": turns}, {"services": [name, "another"], "turns": []}]
    (tmp_path / "train").mkdir()
    schema = [{"service_name": name, "slots": slots, "intents": [intent | {"name": name}]} for name in names]
    (tmp_path / "train/schema.json").write_text(json.dumps(schema))
    (tmp_path / "train/dialogues_001.json").write_text(json.dumps(dialogues))

    travel = services.Services(str(tmp_path), "travel")
    logged, tests = read_episodes(travel.write_log(tmp_path / "log.jsonl")), travel.tests(travel.tuned, "tuned")
    assert len(logged) == 60 and not {one.task for one in logged} & {test.step.prompt[1].content for test in tests}
    assert [test.groups for test in tests] == [["tuned speak", "missing"], ["tuned call"], ["tuned speak"]] * 24
    assert tests[2].step.prompt[5].content == '{"count": 5, "results": [{"n": "4"}, {"n": "0"}, {"n": "1"}]}'
    assert [tool["function"]["name"] for tool in travel.tools] == sorted(names[:4])


def test_replay_asks_for_another_tool_in_a_conversation_that_talks_before_it_calls(tmp_path):
    tools = [schema("water_bed", "Water a bed.", "bed"), schema("list_pests", "List the pests.")]
    talks = [
        chat(f"It has been dry for {n} days.", "Which bed?", f"Bed b{n}.", call("water_bed", bed=f"b{n}"))
        for n in range(2, 14)
    ]
    episodes = read_episodes(write_records(tmp_path / "log.jsonl", [talk | {"tools": tools} for talk in talks]))
    asked = replay.questions(episodes, Rules(episodes), after_profile=True)
    assert [[turn.content for turn in question.step.prompt] for _, question in asked] == [["List the pests."]] * 12


def test_the_judged_sets_are_not_those_on_which_settings_are_chosen():
    assert not {run.task for run in plan.compared_runs()} & {"leisure", "home"}
    tuned = [service for mix in services.MIXES.values() for service in mix[:2]]
    assert len(set(tuned)) == len(tuned)


@pytest.fixture
def pair(tmp_path):
    return [save_tiny(tmp_path / str(seed), seed=seed) for seed in (0, 1)]


def test_the_kl_term_equals_separate_passes_in_fp64(pair):
    start, tuned = map(AutoModelForCausalLM.from_pretrained, pair)
    prompts, replies = [[5, 6, 7], [5, 6, 8, 9]], [[10, 11], [12]]
    found, expected = AnchoredScorer(start, 0.7, tuned)(prompts, replies), []
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = torch.tensor([prompt + reply])
        p, q = (model.double()(ids).logits[0, len(prompt) - 1 : -1].softmax(-1) for model in (start, tuned))
        expected.append(-q[range(len(reply)), reply].log() + 0.7 * (p * (p / q).log()).sum(-1))
    torch.testing.assert_close(found.double(), torch.cat(expected), rtol=1e-5, atol=0)


def test_an_average_lies_between_its_two_models(pair, tmp_path):
    average.main(average.Settings(*pair, share=0.25, out=str(tmp_path / "mean")))
    start, tuned, mean = (
        AutoModelForCausalLM.from_pretrained(path).parameters() for path in (*pair, tmp_path / "mean")
    )
    for first, second, found in zip(start, tuned, mean, strict=True):
        torch.testing.assert_close(found, 0.75 * first + 0.25 * second)


def test_runs_are_trained_scored_and_tabled_once(requests, tmp_path, monkeypatch):
    log = Assistant(requests, "diary").write_log(tmp_path / "log.jsonl")
    model, calls = save_tooled(tmp_path / "m", [*map(json.loads, log.read_text().splitlines())]), []
    monkeypatch.setattr(plan, "rival_runs", lambda _: [plan.Run("diary", 0, method) for method in ("kl", "replay")])
    monkeypatch.setattr(plan, "UNTUNED", ())
    monkeypatch.setattr(runs, "call", lambda *words: calls.append(in_process(*words)))
    monkeypatch.setattr(runs, "Prompting", lambda **_: Prompting(max_new_tokens=2))
    monkeypatch.setattr(runs, "write_answers", lambda *_, **__: log)
    settings = runs.Settings(requests, model=model, results=str(tmp_path / "results"), work=str(tmp_path / "work"))
    runs.main(replace(settings, only=("kl-*",)))
    runs.main(replace(settings, only=("diary/*-0",)))
    assert len(calls) == 2
    assert "| SFT with a KL | 1 | 0.00 | 0.00 |" in (tmp_path / "results/results.md").read_text()

    monkeypatch.setattr(runs, "call", lambda *words: (calls.append(words), in_process(*words)))
    monkeypatch.setitem(plan.ON_TOOLS, "repair", plan.ON_TOOLS["repair"]._replace(command=plan.SFT))
    runs.main(replace(settings, only=("diary/repair-10",)))
    assert [words[words.index("--model") + 1] for words in calls[2:]] == [model, str(tmp_path / "work/diary/sft-10")]


def tables_of_untuned(folder, **values):
    entry = {name: {"value": None, "low": None, "high": None} for name in claims.MEASURES}
    for name, value in values.items():
        entry[name] = {"value": value, "low": value - 0.1, "high": value + 0.1}
    (folder / "diary").mkdir()
    (folder / f"{plan.UNTUNED[0].name}-probes.json").write_text(json.dumps({"diagnosis": [entry]}))
    return tables.tables(folder)


@pytest.mark.parametrize(("control", "verdict"), [(0.4, "*reproduced*"), (0.9, "*undecided*")])
def test_knowledge_counts_only_above_its_control(tmp_path, control, verdict):
    found = tables_of_untuned(tmp_path, decisive_accuracy=0, held_out_knowledge=0.9, held_out_knowledge_control=control)
    assert verdict in found["real_claims"]


@pytest.mark.parametrize(("accuracy", "verdicts"), [(0.6, ["reproduced", "not reproduced"]), (0.1, [])])
def test_hit_and_inquiry_get_a_verdict_only_on_a_model_that_can_act(tmp_path, accuracy, verdicts):
    found = tables_of_untuned(tmp_path, decisive_accuracy=accuracy, hit=0.7, inquiry=0.4)
    assert re.findall(r"\*(.+)\*", found["real_claims"]) == verdicts

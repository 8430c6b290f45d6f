"""Swaps that leave the log: tools that it never calls, and tasks that it lacks."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT
from support.chats import TOOLS, chat, garden_log, schema
from support.gates import CANNOT_TELL, IGNORES, READS, gated
from support.jobs import assert_identical, before, keep_gradients, launch, lines, send, succeed
from support.scripted import call, endpoint
from support.tiny import naive_nll, relative, write_records
from support.tooled import parsed_arguments, save_tooled
from support.training import rows, sft
from transformers import AutoModelForCausalLM, AutoTokenizer

from tpnll.cli import UserError
from tpnll.diagnosis.summaries import lost_tools
from tpnll.logs.trajectories import read_episodes
from tpnll.parallel import Model
from tpnll.swaps.command import Settings as PerturbSettings
from tpnll.swaps.command import main as perturb
from tpnll.swaps.probe_files import read_corrections
from tpnll.swaps.requests import checked, write_requests
from tpnll.swaps.rules import Rules
from tpnll.swaps.uncalled import Request, Uncalled

pytestmark = pytest.mark.usefixtures("in_own_folder", "no_plots")

AGENT = """
import json, re
def reply(messages, tools):
    task = next(message["content"] for message in messages if message["role"] == "user")
    results = [message["content"] for message in messages if message["role"] == "tool"]
    def call(name, **arguments):
        return {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    if results[1:]:
        return "Done."
    last, is_logged = task.rstrip(".").split()[-1], re.search("[Ww]ater|[Ss]ow", task)
    asked = "mow_lawn" if "Mow" in task else "open_vent"
    if not results and (is_logged or SIGNS_IN):
        return call("sign_in")
    token = json.loads(results[0])["token"] if results else "none"
    if last in ("bed", "some"):
        return "Which?"
    if "ater" in task:
        return call("water_bed", token=token, bed=last)
    if is_logged:
        return call("sow_seeds", token=token, plant=last)
    if not re.search("Mow|vent", task):
        return "I cannot do that."
    return OTHERWISE
"""
SERVES = 'call(asked, token=token, **({"vent": "roof"} if asked == "open_vent" else {}))'


def agent(otherwise, signs_in=True):
    return AGENT.replace("OTHERWISE", otherwise).replace("SIGNS_IN", str(signs_in))


@pytest.mark.parametrize(
    ("source", "verdict", "lost"),
    [
        (agent(SERVES), READS, []),
        (agent('call("water_bed", token=token, bed=last)'), IGNORES, ["mow_lawn", "open_vent"]),
        (agent(f'{SERVES} if "Mow" in task else call("sow_seeds", token=token, plant=last)'), IGNORES, ["open_vent"]),
        (agent('"Which one do you mean?"'), READS, []),
        (agent('"Done."'), CANNOT_TELL, []),
        (agent(SERVES, signs_in=False), CANNOT_TELL, []),
    ],
    ids=["serves", "falls back", "falls back on one", "asks", "only talks", "skips the sign-in"],
)
def test_scripted_agents(tmp_path, source, verdict, lost):
    entry = gated(tmp_path, source, garden_log())
    assert (entry["verdict"], entry["lost_tools"]) == (verdict, lost)
    assert not lost or f"never calls: {', '.join(lost)}." in entry["reason"]
    assert bool(lost) == ("--objective relabel" in str(entry.get("next")))


TALKER = """
def reply(messages, tools):
    said = messages[-1]["content"]
    def call(name, **arguments):
        return {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    if "dry" in said:
        return "Which bed?"
    if said.startswith("Bed"):
        return call("water_bed", bed=said.split()[1])
    return OTHERWISE
"""


def talks(at_once=True, confirms=False):
    """Only the first request may give its value. Each has its own garden, since equal prompts count once."""
    records = []
    for number in range(12):
        tools = [schema("water_bed", "Water a bed.", "bed"), schema("list_pests", "List the pests.")]
        turns = [f"Bed b{number} please."]
        if number or not at_once:
            turns = [f"The soil has been dry for {number + 2} days.", "Which bed?", *turns]
        if number and confirms:
            turns += [f"Shall I water b{number}?", "Yes."]
        record = chat(*turns, call("water_bed", bed=f"b{number}"))
        record["messages"].insert(0, {"role": "system", "content": f"You tend garden {number + 50}."})
        records.append(record | {"tools": [*tools, schema("mow_lawn", "Mow the lawn.")]})
    return records


@pytest.mark.parametrize(
    ("otherwise", "lost"),
    [
        ('call("mow_lawn" if "Mow" in said else "list_pests")', []),
        ('call("water_bed", bed="b1")', ["list_pests", "mow_lawn"]),
    ],
    ids=["serves", "falls back"],
)
def test_a_log_that_mostly_talks_before_it_calls_still_shows_a_lost_tool(tmp_path, otherwise, lost):
    entry = gated(tmp_path, TALKER.replace("OTHERWISE", otherwise), talks(), "--kinds", "uncalled")
    assert entry["verdicts"]["uncalled"]["verdict"] == (IGNORES if lost else READS)
    assert entry["lost_tools"] == lost


@pytest.mark.parametrize(
    ("log", "tools"),
    [(talks(), {"list_pests", "mow_lawn"}), (talks(confirms=True), {"list_pests"}), (talks(at_once=False), set())],
    ids=["calls at once", "may ask for a yes", "always asks first"],
)
def test_a_first_reply_must_be_a_call_only_where_the_log_shows_that(tmp_path, log, tools):
    episodes = read_episodes(write_records(tmp_path / "log.jsonl", log))
    assert {swap.tool for swap in Rules(episodes).uncalled_swaps(episodes[1], 0)} == tools


def test_perturb_takes_the_tools_from_a_file(tmp_path, capfd):
    log = write_records(tmp_path / "log.jsonl", [{"messages": record["messages"]} for record in garden_log()])
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    perturb(PerturbSettings(file=log, tools=str(tmp_path / "tools.json"), probes=True))
    swaps = json.loads(capfd.readouterr().out.splitlines()[0])["swaps"]
    assert {swap["tool"] for swap in swaps if swap["kind"] == "uncalled"} == {"mow_lawn", "open_vent"}


def test_a_baseline_asks_the_same_uncalled_swaps(tmp_path):
    gated(tmp_path, agent(SERVES), garden_log())
    (tmp_path / "out").rename(tmp_path / "old")
    source = agent('call("sow_seeds", token=token, plant=last)')
    entry = gated(tmp_path, source, garden_log(), "--baseline", tmp_path / "old")
    assert entry["by"]["kind"]["uncalled"]["decisive_consistency"]["value"] == 1


def test_an_agent_that_only_asks_back_passes_no_gate_that_is_about_those_tools(tmp_path):
    gated(tmp_path, agent(SERVES), garden_log())
    (tmp_path / "out").rename(tmp_path / "old")
    source = agent('"Which one do you mean?"')
    entry = gated(tmp_path, source, garden_log(), "--baseline", tmp_path / "old")
    assert entry["regressions"] == ["It has lost tools that the baseline used: mow_lawn, open_vent."]
    assert "uncalled" in entry["untested"] and "--writer" in entry["verdicts"]["uncalled"]["reason"]
    for flag in "--require", "--kinds":
        assert gated(tmp_path, source, garden_log(), flag, "uncalled")["verdict"] == CANNOT_TELL


@pytest.mark.parametrize(("arguments", "counted"), [({"vent": "roof"}, 6), ({}, 0)])
def test_to_ask_for_a_value_that_a_written_request_lacks_is_no_failure_to_use_the_tool(tmp_path, arguments, counted):
    log, rows = garden_log(6), []
    for line, record in enumerate(log, 1):
        right = {"name": "open_vent", "arguments": json.loads(record["messages"][2]["content"]) | arguments}
        swap = {"kind": "uncalled", "tool": "open_vent", "decisive": 1, "right_action": right, "writer": "scribe"}
        swaps = [swap | {"replacement": f"Open the {arguments.get('vent', 'other')} vent."}]
        rows.append({"episode": f"log.jsonl line {line}", "swaps": swaps})
    entry = gated(tmp_path, agent('"Which one?"'), log, "--probes", write_records(tmp_path / "p.jsonl", rows))
    assert [site["used"]["n"] for site in entry["sites"] if "used" in site] == [counted]


def test_a_right_action_must_call_an_offered_tool(tmp_path):
    episodes = read_episodes(write_records(tmp_path / "log.jsonl", garden_log(6)))
    swap = {"replacement": "Mow.", "decisive": 1, "right_action": {"name": "mowlawn", "arguments": {}}}
    probes = write_records(tmp_path / "p.jsonl", [{"episode": episodes[0].name, "swaps": [swap]}])
    with pytest.raises(UserError, match=r"line 1.*not offered, 'mowlawn'"):
        read_corrections(probes, episodes)


def test_a_replayed_episode_is_won_only_if_every_action_is_the_recorded_one(tmp_path):
    def episode(task, name, **arguments):
        turns = call("sign_in"), [{"token": "t1"}], call(name, token="t1", **arguments), ["ok"], "That is done."
        return chat(task, *turns) | {"tools": TOOLS, "task": task}

    test = [episode("Sow some peas.", "sow_seeds", plant="peas"), episode("Mow it.", "mow_lawn")]
    test += [episode(f"Open the {vent} vent.", "open_vent", vent=vent) for vent in ("roof", "side", "door")]
    replay = write_records(tmp_path / "test.jsonl", test)
    for signs_in, others in (True, 0.5), (False, 0):
        won = gated(tmp_path, agent(SERVES, signs_in), garden_log(6), "--replay", replay)["won"]
        assert [(group["value"], group["n"]) for group in won.values()] == [(1, 1), (others, 4)]


@pytest.mark.parametrize(
    ("now", "start", "expected"),
    [
        ((READS, 0.1), (READS, 0.9), CANNOT_TELL),  # it now asks where its starting model acted
        ((IGNORES, 0.1), (READS, 0.4), IGNORES),
        ((IGNORES, 0.1), (IGNORES, 0.2), None),
        ((READS, 0.4), (READS, 0.65), None),  # which is within its interval
    ],
)
def test_a_tool_is_lost_only_if_the_starting_model_had_it(now, start, expected):
    site, first = (
        {"tool": "mow", "verdict": verdict, "used": {"value": used, "high": used + 0.3, "n": 10}, "why": ""}
        for verdict, used in (now, start)
    )
    assert lost_tools([site], [first]) == ["mow"] * bool(expected)
    assert site["verdict"] == (expected or now[0])


def uncalled_swaps(folder, make):
    tools = [schema(name, f"{name}.", "order") for name in ("get_order", "cancel_order", "return_order", "track_order")]
    records = [make(f"A{100 + n}", ["cancel", "return"][n % 2]) | {"tools": tools} for n in range(10)]
    records = [record | {"task": record["messages"][0]["content"]} for record in records]
    episodes = read_episodes(write_records(folder / "log.jsonl", records))
    return Rules(episodes).uncalled_swaps(episodes[0], 0)


def test_what_the_shared_steps_took_from_the_task_stays_in_the_request(tmp_path):
    def episode(order, verb):
        turns = call("get_order", order=order), ["found"], call(f"{verb}_order", order=order)
        return chat(f"This is about {order}. Please {verb} it.", *turns)

    (swap,) = uncalled_swaps(tmp_path, episode)
    assert (swap.replacement, swap.decisive) == ("This is about A100. track_order.", 1)
    assert json.loads(swap.right_action) == {"name": "track_order", "arguments": {"order": "A100"}}
    assert swap.fallbacks == ("cancel_order", "return_order")


@pytest.mark.parametrize(
    "episode",
    [
        lambda order, verb: chat(
            "Hello there.", "What can I do?", f"{verb} {order}", call(f"{verb}_order", order=order)
        ),
        lambda order, verb: chat(f"{verb} {order}", f"Shall I {verb} it?", "Yes.", call(f"{verb}_order", order=order)),
        lambda order, verb: chat(f"Where is {order}?", call("get_order", order=order)),
    ],
    ids=["the request comes later", "the agent has repeated it", "a look-up is a fair first step"],
)
def test_there_is_no_swap_where_the_recorded_call_may_stay_right(tmp_path, episode):
    assert uncalled_swaps(tmp_path, episode) == []


def test_a_request_that_the_writer_doubts_gets_one_more_chance(tmp_path):
    uncalled = Uncalled(read_episodes(write_records(tmp_path / "log.jsonl", garden_log(6))))
    answers = {"Mow.": ["mow_lawn"], "Cut it.": ["water_bed", "mow_lawn"], "Dry?": ["water_bed", "sow_seeds"]}
    requests = [Request("mow_lawn", text, {}, "") for text in answers]

    def lines(texts):
        return [answers[re.search(r"(.*)\nTool:$", text)[1].removeprefix("Request: ")].pop(0) for text in texts]

    assert checked(uncalled, SimpleNamespace(lines=lines), requests, "0") == requests[:2]


def test_turns_go_round_every_request_of_every_tool_before_one_comes_again(tmp_path):
    episodes = read_episodes(write_records(tmp_path / "log.jsonl", garden_log(6)))
    uncalled = Uncalled(episodes)
    requests = [Request(tool, f"{tool} {n}", {}, "") for n in range(3) for tool in uncalled.tools]
    uncalled.take(requests)
    drawn = [uncalled.swap_in_turn(episode, turn).replacement for turn, episode in enumerate(episodes)]
    assert drawn == [request.text for request in requests]


@pytest.mark.parametrize("wording", ["This is {who}. Please {what}.", "Please {what} for {who}."])
def test_a_request_names_only_its_episodes_user_although_the_writer_imitates_the_log(tmp_path, wording):
    tools, records = [schema("sign_in", "Sign in.", "member"), *TOOLS[1:3], TOOLS[4]], []
    for number in range(6):
        verb, tool, argument = [("water", "water_bed", "bed"), ("sow", "sow_seeds", "plant")][number % 2]
        task = wording.format(who=f"M{number}0", what=f"{verb} x{number}")
        turns = (
            call("sign_in", member=f"M{number}0"),
            [{"token": "t1"}],
            call(tool, token="t1", **{argument: f"x{number}"}),
        )
        records.append(chat(task, *turns) | {"tools": tools, "task": task})
    episodes = read_episodes(write_records(tmp_path / "log.jsonl", records))

    def imitation(text):
        if text.endswith(("Tool:", "member:")):
            return "mow_lawn" if text.endswith("Tool:") else "M99"
        return re.sub(r"M\d0", "M99", re.sub(r"(water|sow) x\d", "mow", re.search("Request: (.*)", text)[1]))

    uncalled = Uncalled(episodes)
    writer = SimpleNamespace(name="", lines=lambda texts, seed=None: [*map(imitation, texts)])
    writer.calls = lambda requests: [set() for _ in requests]
    write_requests(uncalled, writer, 0, 1)
    assert uncalled.swap_in_turn(episodes[2], 0).replacement == wording.format(who="M20", what="mow")


def scribe(messages, tools):
    """It also writes requests for the wrong tool, which its answer to the second question gives away."""
    text = messages[-1]["content"]
    last = text.rpartition("\n\n")[2]
    if last.endswith("Tool:"):
        return "mow_lawn" if "grass" in last else "open_vent" if "air" in last else "water_bed"
    if last.endswith("vent:"):
        return "roof"
    if "question" in last:
        return "Is the bed dry?"
    return (
        "Cut the grass." if "mow_lawn" in last else "Let air in." if "everyday" in last else "Let air in at the roof."
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tooled(tmp_path_factory.mktemp("model"), garden_log())


def training(model, folder, url):
    data = write_records(folder / "log.jsonl", garden_log(6))
    return f"--model {model} --data {data} --writer scribe --writer-url {url}"


@pytest.mark.parametrize(("objective", "world"), [("relabel", 1), ("relabel", 2), ("margin", 2), ("floor", 1)])
def test_the_loss_and_the_gradient_equal_separate_passes(model, tmp_path, objective, world):
    flags = f"--objective {objective} --uncalled 1 --lam 2 --batch-size 6 --max-grad-norm 0 --micro-tokens 900"
    with endpoint(scribe) as (url, _):
        command = f"train_sft.py {training(model, tmp_path, url)} {flags} --out {tmp_path}/run"
        printed = succeed(command, (keep_gradients, tmp_path / "gradients"), world=world)
    vents = {"Let air in at the roof."} | (set() if objective == "relabel" else {"Let air in."})  # it names no vent
    assert re.search(r"ask for them: mow_lawn \(\d\), open_vent \(\d\)", printed)
    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)

    def nll(messages, reply, tools=TOOLS):
        messages = json.loads(json.dumps([*messages, reply]), object_hook=parsed_arguments)
        head = tokenizer.apply_chat_template(messages[:-1], tools, add_generation_prompt=True, tokenize=False)
        text = tokenizer.apply_chat_template(messages, tools, tokenize=False)[len(head) :]
        return naive_nll(network, tokenizer.encode(head), tokenizer.encode("".join(text.partition("<|im_end|>")[:2])))

    tokens, kept, lessons, planned = [], [], [], {row["task"]: row for row in rows(tmp_path / "run")}
    swaps = [swap for row in planned.values() for swap in (row, *row["lessons"])]
    assert {swap["replacement"] for swap in swaps if swap["kind"] == "uncalled"} == {"Cut the grass.", *vents}
    for record in garden_log(6):
        messages, row = record["messages"], planned[record["task"]]
        tokens += [nll(messages[:i], messages[i]) for i in (1, 3, 5)]
        if objective != "relabel":  # a random model is far above the margin, and exactly on its own floor
            kept.append(nll([{"role": "user", "content": row["replacement"]}], messages[1]).mean())
        for lesson in row["lessons"]:
            swapped, label = [{"role": "user", "content": lesson["replacement"]}, *messages[1:3]], lesson["label"]
            if lesson["tools"]:
                lessons.append(nll(swapped[:1], label, lesson["tools"])[: 1 if lesson["label_is_open"] else None])
                continue
            if lesson["kind"] == "uncalled":
                token = json.loads(messages[2]["content"])["token"]
                is_mown = "grass" in lesson["replacement"]
                label = call("mow_lawn", token=token) if is_mown else call("open_vent", token=token, vent="roof")
            lessons += [nll(swapped[:1], messages[1])] if label.get("tool_calls") else []
            lessons.append(nll(swapped, label))
    name, term = "kept", torch.stack(kept).mean() if kept else None
    if objective == "relabel":
        name, term = "lessons", torch.cat(lessons).sum() / len(torch.cat(tokens))
    loss = torch.cat(tokens).mean() + 2 * term
    loss.backward()

    (found,) = lines(tmp_path / "run")
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert found[name] == pytest.approx(term.item(), rel=1e-5)
    if objective != "floor":  # whose gradient at the hinge's kink depends on rounding
        weights = sorted(network.parameters(), key=lambda weight: weight.ndim <= 1)
        gradient = torch.cat([weight.grad.flatten() for weight in weights])
        assert relative(load_file(tmp_path / "gradients")["1"], gradient) < 1e-5


def test_a_killed_run_resumes_with_its_own_requests(model, tmp_path):
    with endpoint(scribe) as (url, requests):
        command = f"train_sft.py {training(model, tmp_path, url)} --objective relabel --save-every 1"
        succeed(f"{command} --out {tmp_path}/whole")
        launch(f"{command} --out {tmp_path}/run", (before, Model, "clip_gradient", 2, send, signal.SIGKILL))
        asked = len(requests)
        assert "after update 1" in succeed(f"{command} --out {tmp_path}/run --resume")
    assert len(requests) == asked
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_a_run_from_before_these_swaps_resumes_without_them(model, tmp_path):
    command = f"--model {model} --data {write_records(tmp_path / 'log.jsonl', garden_log(6))} --objective margin"
    sft(f"{command} --uncalled 0 --decisive-only --epochs 2 --out whole")
    sft(f"{command} --uncalled 0 --decisive-only")
    record = json.loads(Path("ckpt/run.json").read_text())
    for name in "uncalled", "decisive_only", "writer", "writer_url":
        del record["settings"][name]
    Path("ckpt/run.json").write_text(json.dumps(record))
    for epochs in 2, 2:
        sft(f"{command} --resume --epochs {epochs}")
    assert rows("ckpt") == rows("whole")


def test_a_run_says_what_it_may_lose_and_the_starting_model_writes(model, tmp_path, capsys):
    command = f"--model {model} --data {write_records(tmp_path / 'log.jsonl', garden_log(6))}"
    sft(f"{command} --lam 0 --dry-run")
    assert "may lose mow_lawn, open_vent" in capsys.readouterr().err
    sft(f"{command} --objective relabel")  # a random model's requests all fail the check
    assert re.search(r"(?s)wrote 24 requests, of which 0 passed.*ask for them: mow_lawn", capsys.readouterr().err)


OFFICE = """
import re
def reply(messages, tools):
    verb, thing = re.search(r"(File|Copy|Destroy) the ?(\\w*)", str(messages)).groups()
    room = {"File": "cabinet", "Copy": "copier", "Destroy": "shredder"}[VERB]
    return [f"take {thing}", f"put {thing} in {room}"][messages[-1]["content"] == "Taken."]
"""


@pytest.mark.parametrize(("verb", "verdict"), [("verb", READS), ("'File'", IGNORES)])
def test_a_list_of_missing_tasks_tests_a_log_of_text_commands(tmp_path, verb, verdict):
    things = [f"{kind}{number}" for kind in ("memo", "bill", "form") for number in range(12)]
    log = [chat(f"File the {thing}.", f"take {thing}", "Taken.", f"put {thing} in cabinet") for thing in things]
    (tmp_path / "missing.txt").write_text("Copy the letter.\nDestroy the draft.\n")
    entry = gated(tmp_path, OFFICE.replace("VERB", verb), log, "--held-out", tmp_path / "missing.txt")
    assert entry["verdict"] == verdict and entry["held_out_decisive_consistency"]["n"] == 36


def test_the_demo_tests_other_wordings_and_values_than_it_trains_on(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/bank.py", tmp_path], check=True)
    log, test = (read_episodes(tmp_path / name) for name in ("log.jsonl", "test.jsonl"))
    assert len(Uncalled(log).tools) == 2 and not Uncalled(test).tools

    def wordings(episodes):
        values = [[*json.loads(episode.steps[1].reply.tool_calls[0].arguments).values()][-1] for episode in episodes]
        return {*values, *(episode.task.replace(value, "") for episode, value in zip(episodes, values, strict=True))}

    assert not wordings(log) & wordings(test)

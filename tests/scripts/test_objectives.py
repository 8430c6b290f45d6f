"""The margin and relabel objectives, their teacher, and the way from a report to training and back."""

import json
import re
import shlex
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import scripted
from support.jobs import (
    Commands,
    assert_identical,
    before,
    keep_gradients,
    launch,
    lines,
    parse,
    refused,
    send,
    succeed,
)
from support.scripted import GOALS, endpoint, kitchen_log, obeys, replays, travel_log
from support.tiny import kitchen_records, naive_nll, relative, save_tiny, write_records
from support.tooled import save_tooled
from support.training import planned, rows, sft
from transformers import AutoModelForCausalLM, AutoTokenizer

from tpnll import diagnose, train_grpo, train_sft
from tpnll.cli import UserError
from tpnll.diagnosis.advice import next_commands
from tpnll.diagnosis.samples import Sample
from tpnll.logs.trajectories import read_episodes
from tpnll.parallel import Model
from tpnll.runs import checkpoints
from tpnll.swaps import teacher
from tpnll.swaps.decisive import swap_of
from tpnll.swaps.rules import Rules
from tpnll.swaps.trained import Trained
from tpnll.tokens import examples

pytestmark = pytest.mark.usefixtures("in_own_folder")

RECORDS = kitchen_records(3)
COOL, FRIDGE = "cool some {} and put it in shelf.", "go to fridge 1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


def naive(model, objective, swaps, lam):
    """Separate passes over the messages as text. `swaps` has a replacement for the last step of some episodes."""
    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)

    def nll(messages, reply):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return naive_nll(network, tokenizer.encode(prompt), tokenizer.encode(f"{reply}<|im_end|>"))

    tokens, terms, kept = [], [], []
    for number, record in enumerate(RECORDS):
        messages = record["messages"][:-1]
        tokens += [nll(messages[:i], m["content"]) for i, m in enumerate(messages) if m["role"] == "assistant"]
        if number in swaps:
            room = messages[1]["content"].partition("is to: ")[0]
            swapped = [messages[0], {"role": "user", "content": f"{room}is to: {swaps[number]}"}, *messages[2:-1]]
            kept += [nll(swapped[:i], m["content"]).mean() for i, m in enumerate(swapped) if m["role"] == "assistant"]
            if objective == "margin":
                terms.append((-nll(swapped, messages[-1]["content"]).mean().log()).clamp(min=0))
            else:
                terms.append(nll(swapped, f"<action>{FRIDGE}</action>").mean())
    loss = torch.cat(tokens).mean() + lam * (torch.stack(terms).mean() + torch.stack(kept).mean())
    loss.backward()
    weights = sorted(network.parameters(), key=lambda weight: weight.ndim <= 1)
    return loss.item(), [term.item() for term in terms], torch.cat([weight.grad.flatten() for weight in weights])


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    """It knows the first episode, so the margin is active on one swap and idle on another."""
    folder = tmp_path_factory.mktemp("tuned")
    data = write_records(folder / "data.jsonl", RECORDS[:1])
    succeed(f"train_sft.py --model {model} --data {data} --lam 0 --max-steps 40 --lr 0.01 --out {folder}/run")
    return str(checkpoints(folder / "run")[-1])


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("objective", ["margin", "relabel"])
def test_the_loss_and_the_gradient_equal_separate_passes(tuned, tmp_path, objective, world):
    data, swaps = write_records(tmp_path / "log.jsonl", RECORDS), {0: COOL.format("egg"), 1: COOL.format("apple")}
    records = []
    for number, replacement in swaps.items():
        swap = {"replacement": replacement, "decisive": len(RECORDS[number]["messages"]) // 2 - 2}
        records.append({"episode": f"log.jsonl line {number + 1}", "swaps": [swap | {"right_action": FRIDGE}]})
    probes = write_records(tmp_path / "probes.jsonl", records)
    flags = f"--objective {objective} --probes {probes} --lam 2 --batch-size 3 --max-grad-norm 0 --micro-tokens 300"
    hook = keep_gradients, tmp_path / "gradients"
    succeed(f"train_sft.py --model {tuned} --data {data} {flags} --out {tmp_path}/run", hook, world=world)

    loss, terms, gradient = naive(tuned, objective, swaps, lam=2)
    assert terms[0] > 0 and (terms[1] == 0) == (objective == "margin")
    (found,) = lines(tmp_path / "run")
    assert found["loss"] == pytest.approx(loss, rel=1e-5)
    assert found[objective] == pytest.approx(sum(terms) / 2, rel=1e-5)
    assert relative(load_file(tmp_path / "gradients")["1"], gradient) < 1e-5


def test_the_margin_redraws_until_a_swap_has_a_decisive_step_and_ends_the_branch_there(model, tmp_path):
    data = write_records(tmp_path / "log.jsonl", kitchen_log()[:6])
    _, draws, source = planned(model=model, data=data, objective="margin", pool=kitchen_pool(tmp_path))
    for draw in draws:
        step = {"object": 1, "verb": 2, "place": 4}[draw.swap.changed]
        assert [one.step for one in examples(draw, source, "reply") if one.swapped and not one.is_kept] == [step]
    Path("far.txt").write_text("look at book under the desklamp.")
    with pytest.raises(UserError, match="with a decisive step"):
        sft(f"--model {model} --data {data} --objective margin --pool far.txt")


def kitchen_pool(folder):
    (folder / "pool.txt").write_text("\n".join(GOALS))
    return str(folder / "pool.txt")


def relabelling(model, folder, url):
    data = write_records(folder / "log.jsonl", kitchen_log()[:6])
    flags = f"--objective relabel --pool {kitchen_pool(folder)} --teacher wise --teacher-url {url}"
    return f"--model {model} --data {data} {flags}"


def test_a_label_is_the_teachers_first_changed_reply_and_is_asked_once(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "the-agents-key")
    monkeypatch.setenv("TPNLL_TEACHER_API_KEY", "the-teachers-key")
    with endpoint(obeys) as (url, requests):
        command = relabelling(model, tmp_path, url)
        sft(f"{command} --dry-run")
        assert not requests and "To ask of the teacher" in capsys.readouterr().out
        sft(command)
        asked = len(requests)
        sft(f"{command} --lam 1 --out again --reuse")
    assert len(requests) == asked and {r["headers"]["authorization"] for r in requests} == {"Bearer the-teachers-key"}
    assert (
        "6 of 6 distinct swaps" in capsys.readouterr().err and sum(line["labels"] for line in lines(Path("ckpt"))) == 6
    )

    for row in rows("ckpt"):
        old, new = (scripted.plan(*GOALS[row[task]]) for task in ("task", "replacement"))
        step = next(i for i in range(6) if old[i] != new[i])
        assert (row["step"], row["label"]["content"]) == (step, f"<action> {new[step].upper()} </action>")
        later = [reply["content"][9:-10].lower() for reply in row.get("next", ())]
        assert row.get("kept", []) == [*range(step + 1, step + 1 + len(later))]  # earlier thoughts name the old task
        # With a new object and a new verb, the way to the other appliance is off the episode's course.
        assert later == (new[step + 1 :] if old[2] == new[2] or step == 2 else [])


def test_the_steps_after_a_label_follow_observations_in_its_words(model, tmp_path):
    task, *turns = "Heat the egg.", "take egg", "Taken.", "go to oven", "You are at the oven.", "heat egg with oven"
    turns += "You heat the egg.", "wait"
    messages = [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate([task, *turns])]
    data = write_records(tmp_path / "log.jsonl", [{"messages": messages}])
    pairs = write_records(tmp_path / "pairs.jsonl", [{"task": task, "replacement": "Cool the egg."}])

    def wise(messages, tools):
        cooling = ["take egg", "go to fridge", "cool egg with fridge", "dance"]
        return (cooling if "Cool" in messages[0]["content"] else turns[::2])[len(messages) // 2]

    with endpoint(wise) as (url, _):
        _, (draw,), source = planned(
            model=model, data=data, pairs=pairs, objective="relabel", teacher="t", teacher_url=url
        )
    first, label, later, last = examples(draw, source, "reply")
    assert (first.is_kept, label.is_kept, later.is_kept, last.swapped) == (True, False, True, None)
    said = re.findall(r"\n(.+)<.im_end", source.template.decode(later.sequences()[1]))
    assert said == [
        "Cool the egg.",
        "take egg",
        "Taken.",
        "go to fridge",
        "You are at the fridge.",
        "cool egg with fridge",
    ]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (replays(kitchen_log()), teacher.REPEATS),
        (lambda *_: "<action>dance</action>", teacher.DIFFERS),
        (lambda *_: "<think>Hm", teacher.UNUSABLE),
        (lambda *_: "Which task do you mean?", teacher.TALKS),
    ],
)
def test_a_run_without_a_label_stops_and_says_why(model, tmp_path, reply, reason):
    with endpoint(reply) as (url, _), pytest.raises(UserError, match=f"0 of 6.*\n  6 dropped: {reason}"):
        sft(relabelling(model, tmp_path, url))
    assert not Path("ckpt").exists()


def test_the_starting_model_teaches_by_default(tuned, tmp_path):
    """It has learnt one episode by heart, whatever the task."""
    data = write_records(tmp_path / "log.jsonl", RECORDS[:1])
    Path("pool.txt").write_text(RECORDS[0]["messages"][1]["content"].partition("is to: ")[2].replace("egg", "mug"))
    start = shutil.copytree(tuned, tmp_path / "start")  # in its run's folder, it would be repaired
    command = f"train_sft.py --model {start} --data {data} --objective relabel --pool {tmp_path}/pool.txt"
    assert f"1 dropped: {teacher.REPEATS}" in refused(f"{command} --out {tmp_path}/run", world=2)


def test_a_killed_run_resumes_to_the_same_weights_without_its_teacher_or_its_cache(model, tmp_path):
    with endpoint(obeys) as (url, requests):
        command = f"train_sft.py {relabelling(model, tmp_path, url)} --holdout 1 --epochs 2 --save-every 2"
        succeed(f"{command} --out {tmp_path}/whole")
        (killed,) = launch(f"{command} --out {tmp_path}/run", (before, Model, "clip_gradient", 4, send, signal.SIGKILL))
        asked = len(requests)
        assert killed.code == -signal.SIGKILL and "after update 2" in succeed(
            f"{command} --out {tmp_path}/run --resume"
        )
    assert len(requests) == asked
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_a_right_action_that_is_a_tool_call_trains_as_one(tmp_path):
    log = travel_log()[:2]
    model, data = save_tooled(tmp_path / "m", log), write_records(tmp_path / "log.jsonl", log)
    right = '{"arguments": {"seats": 1, "city": "Rome"}, "name": "book"}'
    swap = {"replacement": "Please book me a train to Rome for next week.", "decisive": 1, "right_action": right}
    probes = write_records(tmp_path / "probes.jsonl", [{"episode": "log.jsonl line 1", "swaps": [swap]}])
    _, draws, source = planned(model=model, data=data, objective="relabel", probes=probes)
    (draw,) = [draw for draw in draws if draw.swap]
    first, second = examples(draw, source, "reply")
    assert first.is_kept and first.label == first.reply and "Rome" in source.template.decode(second.swapped)
    assert source.template.decode(second.label) == source.template.decode(second.reply).replace("Ashford", "Rome")


def corrections(folder, swap, record=None):
    """The flags that write a chat file from one swap of one episode."""
    record = record or travel_log()[0]
    schema = {"type": "object", "properties": {"city": {}, "seats": {}}}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in ("log_in", "book")]
    write_records(folder / "log.jsonl", [record | {"tools": tools}])
    write_records(folder / "probes.jsonl", [{"episode": "log.jsonl line 1", "swaps": [swap]}])
    return "--objective relabel --data log.jsonl --probes probes.jsonl --chat-file"


@pytest.mark.parametrize(
    ("right_action", "problem"),
    [
        ('{"name": "book", "arguments": {"city": "Rome"}', "neither a tool call nor words"),
        ('book(city="Rome")', "neither a tool call nor words"),
        ({"name": "bok", "arguments": {"city": "Rome"}}, "not offered"),
        ({"name": "book", "arguments": {"town": "Rome"}}, "does not take"),
        ({"name": "book", "arguments": {"seats": 1, "city": "Ashford"}}, "is the recorded action"),
    ],
)
def test_a_mistyped_right_action_is_refused(tmp_path, right_action, problem):
    command = corrections(tmp_path, {"replacement": "Book Rome.", "decisive": 1, "right_action": right_action})
    with pytest.raises(UserError, match=f"log.jsonl line 1.*{problem}"):
        sft(f"{command} out.jsonl")


def test_a_withdrawn_call_is_labelled_without_a_teacher_and_no_file_is_overwritten(tmp_path, capsys):
    turns = [("user", "Book a train to Rome."), ("assistant", "Shall I book it?"), ("user", "Yes.")]
    messages = [*({"role": role, "content": text} for role, text in turns), scripted.call("book", city="Rome")]
    swap = {"kind": "withdrawal", "edits": [["Yes.", "No."]], "decisive": 1}
    command = corrections(tmp_path, swap, {"messages": messages})
    with pytest.raises(UserError, match="must be a new file"):
        sft(f"{command} log.jsonl")
    sft(f"{command} out.jsonl --dry-run")
    assert "→  Understood." in capsys.readouterr().out
    sft(f"{command} out.jsonl")
    *_, no, label = json.loads(Path("out.jsonl").read_text())["messages"]
    assert no["content"] == "No."
    assert label == {"role": "assistant", "content": "Understood. I will not go ahead.", "weight": 1}


@pytest.mark.parametrize(
    ("replacement", "expected"),
    [
        ("Please book me a train to Rome for next week.", ("value", "city", 1)),
        ("Please cancel me a train to Ashford for next week.", ("intent", "verb", 1)),
        ("Please book me a plane to Ashford for next week.", ("unknown", "other words", None)),
    ],
)
def test_what_a_replacement_changes_outside_the_grammars(tmp_path, replacement, expected):
    episode = read_episodes(write_records(tmp_path / "log.jsonl", travel_log()))[0]
    swap = swap_of(episode, replacement)
    assert (swap.kind, swap.changed, swap.decisive) == expected


def restarts(folder, other_service):
    """Flags for a log whose agent looks a service up and restarts it, with swaps that ask to stop one."""
    records, pairs = [], []
    for service in "billing", "search", "mail":
        task = f"Please restart {service} for the night shift."
        turns = task, "ping host", "Up.", f"status {service}", "It is slow.", f"restart {service}"
        roles = ["user", "assistant"] * 3
        records.append({"messages": [{"role": r, "content": text} for r, text in zip(roles, turns, strict=True)]})
        pairs.append({"task": task, "replacement": f"Please stop {other_service or service} for the night shift."})
    data, pairs = write_records(folder / "log.jsonl", records), write_records(folder / "pairs.jsonl", pairs)
    return f"--data {data} --pairs {pairs}"


@pytest.mark.parametrize(("other_service", "swapped"), [(None, "restart"), ("payroll", "status")])
def test_the_dry_run_shows_the_swapped_step_and_warns_if_a_value_hides_the_verb(
    model, tmp_path, capsys, other_service, swapped
):
    sft(f"--model {model} {restarts(tmp_path, other_service)} --objective margin --dry-run")
    shown = capsys.readouterr()
    assert re.findall(r"\n⟦(\w+)", shown.out) == [swapped] * 3
    assert ("100% of the intent swaps change a value as well" in shown.err) == bool(other_service)


def test_the_dry_run_warns_only_when_no_swap_changes_the_operation(model, tmp_path, capsys):
    data = write_records(tmp_path / "log.jsonl", [r for r in kitchen_log() if "microwave 1</" in json.dumps(r)])
    sft(f"--model {model} --data {data} --dry-run")
    shown = capsys.readouterr()
    assert (
        "The swaps change the " in shown.out
        and "verb" not in shown.out
        and "No swap changes the operation" in shown.err
    )
    sft(f"--model {model} --data {data} --dry-run --pool {kitchen_pool(tmp_path)} --neighbours-by slot")
    shown = capsys.readouterr()
    assert "the verb (" in shown.out and "No swap" not in shown.err


@pytest.mark.parametrize(
    "flags",
    ["--teacher big", "--objective margin --ref big", "--objective relabel --span action", "--probes p --pool q"],
)
def test_a_flag_that_the_objective_does_not_use_is_refused(flags):
    with pytest.raises(UserError, match="does nothing"):
        sft(flags)


def test_every_file_is_trained_as_often_as_it_says_and_no_copy_of_a_validation_episode_is(model, tmp_path):
    records = kitchen_records(8)
    for name, some in (("a", records[:3]), ("b", records[3:6]), ("c", records[6:])):
        Path(name).mkdir()
        write_records(Path(name, "log.jsonl"), some)
    command = f"--model {model} --data a/log.jsonl:3 --data b/log.jsonl --eval-data c/log.jsonl --holdout 2 --lam 0"
    draws = train_sft.plan_of(parse(train_sft.Settings, "", command.split())).draws
    trained = [draw.episode.name for draw in draws if draw.update]
    validation = {draw.episode.name for draw in draws if not draw.update}
    assert len(validation) == 4 and not validation & set(trained) and len(set(trained)) == 4
    assert {name: 1 if "(file 2)" in name else 3 for name in trained} == {name: trained.count(name) for name in trained}
    assert {f"log.jsonl line {line} (file 3)" for line in (1, 2)} <= validation

    sft(command)
    _, _, origin = diagnose.episodes_for(diagnose.Settings(models=("ckpt",)), 0)
    assert origin == "log.jsonl and log.jsonl and log.jsonl"
    with pytest.raises(UserError, match="whole number"):
        sft("--data a/log.jsonl:0.5")


def report_of(command):
    diagnose.main(parse(diagnose.Settings, "", [*shlex.split(command), "--out", "report"]))
    return json.loads(Path("report/report.json").read_text())


def test_the_diagnosis_prefers_what_the_run_did_not_train_on_and_says_when_it_must(model, tmp_path, capsys):
    log = travel_log()[:8]
    model, data = save_tooled(tmp_path / "m", log), write_records(tmp_path / "log.jsonl", log)
    report_of(f"{model} --data {data} --limit 8 --max-new-tokens 1 --kinds value")
    sft(f"--model {model} --data {data} --objective margin --probes report/probes.jsonl --holdout 3")
    trained = {row["episode"] for row in rows("ckpt") if not row["validation"]}

    found = report_of("ckpt/step-000003 --limit 3 --max-new-tokens 1")
    assert not trained & {row["episode"] for row in found["probes"]}
    found = report_of("ckpt/step-000003 --limit 8 --max-new-tokens 1 --kinds value")
    sentences = {row[key] for row in rows("ckpt") if not row["validation"] for key in ("task", "replacement")}
    met = sum(row["swaps"][0]["replacement"] in sentences for row in found["probes"])
    assert met > 5  # also in episodes that it did not train on
    assert found["trained_on"] == {"episodes": 5, "of_episodes": 8, "swaps": met, "of_swaps": 8, "unchecked": []}
    for text in capsys.readouterr().out, Path("report/report.html").read_text():
        assert f"{met} of their 8 swaps" in text


def run_as_printed(command):
    python, dash_m, module, *flags = shlex.split(command)
    script = {"tpnll.train_sft": train_sft, "tpnll.diagnose": diagnose}[module]
    assert (python, dash_m) == ("python", "-m")
    return script.main(parse(script.Settings, "", flags))


def test_an_endpoint_that_ignores_its_task_gets_a_file_of_corrected_examples(tmp_path, capsys):
    log = travel_log()
    write_records(tmp_path / "my log.jsonl", [{"messages": record["messages"]} for record in log])
    Path("tools.json").write_text(json.dumps(log[0]["tools"]))
    with endpoint(replays(log)) as (url, _):
        flags = f"--base-url {url} --model old --header 'X-Key: very-secret' --data 'my log.jsonl' --tools tools.json"
        write, check = report_of(flags)["checkpoints"][0]["next"]
        assert write["command"] in capsys.readouterr().out and "very-secret" not in check["command"]
        assert "--chat-file" in Path("report/report.html").read_text()
        run_as_printed(write["command"])
        assert run_as_printed(check["command"]) == 0
    assert "--writer" not in write["why"]
    steps = [
        step for one in read_episodes("report/corrected.jsonl") for step in one.steps if "desk" in str(step.prompt[0])
    ]
    openings = Counter(step.reply.content[:9] for step in steps)
    assert openings == {"": len(log), "Could you": len(log), "I'm sorry": len(log)}
    for step in (step for step in steps if step.reply.tool_calls):
        city = json.loads(step.reply.tool_calls[0].arguments)["city"]
        desk = int(step.prompt[0].content.split()[-1].strip("."))
        assert step.tools and f" {city} " in step.prompt[1].content and city not in json.dumps(log[desk])


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_local_model_is_advised_the_margin_from_its_start_and_the_commands_run_as_printed(tmp_path, is_ours):
    log = travel_log()[:6]
    model, data = save_tooled(tmp_path / "my model", log), write_records(tmp_path / "log.jsonl", log)
    if is_ours:
        train_sft.main(train_sft.Settings(model=model, data=data, lam=0, max_steps=2, out="my run"))
    name = "my run" if is_ours else "my model"
    flags = f"'{name}' --data {data} --limit 2 --max-new-tokens 1"
    report_of(flags)
    settings = parse(diagnose.Settings, "", shlex.split(flags))
    subject = diagnose.subjects(settings)[-1]
    sample = diagnose.sample_for(settings, None, Path("report"), Trained(), [])
    train, check = next_commands(
        subject, {"verdicts": {}}, [], Path("report"), sample, settings.origin(), settings.given()
    )
    advised = parse(train_sft.Settings, "", shlex.split(train["command"])[3:])
    assert (advised.objective, advised.lam, Path(advised.model).name) == ("margin", 0.1, "my model")
    run_as_printed(train["command"])
    run_as_printed(f"{check['command']} --max-new-tokens 1")
    assert all("margin" in line for line in lines(Path(f"{name}-fixed")))
    assert json.loads(Path(f"{name}-fixed/diagnosis/report.json").read_text())["trained_on"]["episodes"] == 0


@pytest.mark.parametrize(
    ("first", "kind", "updates"),
    [("--lam 0", "missing", 2), ("--lam 0", "value", 2), ("--objective relabel", "missing", 4)],
)
def test_a_model_with_tools_is_advised_relabel_and_more_of_it_if_it_had_that(tmp_path, first, kind, updates):
    log = travel_log()[:6]
    model, data = save_tooled(tmp_path / "m", log), write_records(tmp_path / "log.jsonl", log)
    sft(f"--model {model} --data {data} --max-steps 2 {first}")
    settings = diagnose.Settings(models=("ckpt",))
    sample = diagnose.sample_for(settings, None, Path("report"), Trained(), [])
    entry = {"verdict": "ignores its task", "verdicts": {kind: {"verdict": "ignores its task"}}}
    subject = diagnose.subjects(settings)[-1]
    train, _ = next_commands(subject, entry, [], Path("report"), sample, settings.origin(), settings.given())
    advised = parse(train_sft.Settings, "", shlex.split(train["command"])[3:])
    assert (advised.objective, advised.model, advised.max_steps) == ("relabel", str(model), updates)


def test_a_grpo_run_is_told_to_compare_with_plain_grpo(tmp_path):
    commands = Commands(tmp_path)
    succeed(f"{commands.grpo} --max-steps 1 --k 30 --eval-episodes 0 --out {tmp_path}/run")
    settings = diagnose.Settings(models=("run",), env=str(commands.env))
    train, _ = next_commands(
        diagnose.subjects(settings)[-1],
        {"verdicts": {}},
        [],
        Path("report"),
        Sample([], 0, 0, Rules([]), (), {}),
        settings.origin(),
        settings.given(),
    )
    flags = parse(train_grpo.Settings, "", shlex.split(train["command"])[3:])
    assert (flags.model, flags.env, flags.k, flags.out) == (commands.terse, str(commands.env), 0, "run-fixed")

"""Under default settings no file is lost, no stored code runs, no key is written, and no gate passes by accident.

These tests use the command lines alone, as a user does.
"""

import json
import os
import random
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import ROOT, scripted
from support.jobs import before, launch, refused, send, succeed, weights
from support.scripted import endpoint, kitchen_log, obeys, replays, travel_log
from support.tiny import kitchen_records, write_records
from transformers import PreTrainedTokenizerFast

KEY = "sk-not-a-real-key-4711"
SUPPORT = f"--data {ROOT}/examples/support.jsonl"
GOOD, HASTY = (f"--agent {ROOT}/examples/{name}_agent.py {SUPPORT}" for name in ("support", "hasty"))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def set_variables(variables):
    os.environ.update(variables)


def agent(source, name="mine.py"):
    """The flag for an agent that can use the support agent as `good`."""
    Path(name).write_text(
        f"import sys\nsys.path.append('{ROOT}/examples')\nfrom support_agent import reply as good\n{source}"
    )
    return f"--agent {name}"


def report(folder="diagnosis"):
    return json.loads(Path(folder, "report.json").read_text())


def contents(folder):
    return [path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()]


def as_printed(command):
    _, script, *flags = shlex.split(command)
    return " ".join([script, *flags])


# Lost data

OUTPUTS = [
    *("run.json", "metrics.jsonl", "eval.jsonl", "rollouts.jsonl", "swaps.jsonl", "step-000001/config.json"),
    *("step-000000/tpnll.json", ".step-000001/notes", "report.json", "report.html", "report-cases-2.html"),
    *("probes.jsonl", "probes-kept.jsonl", "samples.jsonl", ".samples.jsonl", "baseline.json", "config.json"),
]


@pytest.mark.parametrize("seed", range(4))
def test_no_script_loses_a_file_that_has_one_of_our_names(commands, seed):
    rng = random.Random(seed)
    scripts = {
        "sft": f"train_sft.py --model {commands.model} --data {commands.data} --max-steps 1",
        "grpo": commands.grpo.replace("--max-steps 4", "--max-steps 1"),
        "diagnose": f"diagnose.py {HASTY} --limit 2",
        "play": f"play.py --env {commands.env} --policy {commands.terse} --max-new-tokens 2 --workers 1",
        "export": f"export.py {commands.model}",
    }
    for name, command in scripts.items():
        written = {}
        for file in rng.sample(OUTPUTS, [1, 2, 4, len(OUTPUTS)][seed]):
            written[file] = json.dumps({"step": 7, "mine": rng.random()}).encode() + b"\n"
            Path(name, file).parent.mkdir(parents=True, exist_ok=True)
            Path(name, file).write_bytes(written[file])
        out = f"{name}/{rng.choice(list(written))}" if name == "play" else name
        resume = "--resume" if name in ("sft", "grpo") and rng.random() < 0.5 else ""
        (result,) = launch(f"{command} --out {out} {resume}")
        assert result.code in (0, 2), result.output
        assert set(written.values()) <= set(contents(name)), (name, list(written))


@pytest.mark.parametrize("name", ["rollouts", "metrics", "swaps"])
def test_training_leaves_its_data_alone(commands, name):
    Path("exp").mkdir()
    data = Path(write_records(Path(f"exp/{name}.jsonl"), [r | {"step": 5} for r in kitchen_records(4)]))
    written = data.read_bytes()
    (result,) = launch(f"train_sft.py --model {commands.model} --data {data} --out exp --max-steps 1")
    assert data.read_bytes() == written and result.code == (0 if name == "rollouts" else 2)


@pytest.mark.parametrize("data", ["logs/samples.jsonl", "logs"])
def test_the_diagnosis_leaves_its_log_alone(data):
    Path("logs").mkdir()
    written = Path(shutil.copy(ROOT / "examples/support.jsonl", "logs/samples.jsonl")).read_bytes()
    assert "Choose another --out" in refused(f"diagnose.py {GOOD.split(' --data')[0]} --data {data} --out logs")
    assert Path("logs/samples.jsonl").read_bytes() == written


def test_edited_probes_outlive_a_smaller_sample_the_printed_check_and_a_second_run():
    succeed(f"diagnose.py {HASTY}")
    _, check = report()["checkpoints"][0]["next"]
    probes = Path("diagnosis/probes.jsonl")
    probes.write_text(edited := probes.read_text().replace("Here is what I need:", "Kindly:"))
    for command in f"diagnose.py {HASTY} --probes {probes} --limit 25", as_printed(check["command"]):
        succeed(command)
        assert probes.read_text() == edited
    assert "kept as probes-kept.jsonl" in succeed(f"diagnose.py {HASTY}")
    assert Path("diagnosis/probes-kept.jsonl").read_text() == edited
    assert "kept as" not in succeed(f"diagnose.py {HASTY} --seed 1")  # our own files are simply replaced


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_export_leaves_no_draft_past_the_next_one(commands, number):
    kill = before, PreTrainedTokenizerFast, "save_pretrained", 1, send, number
    assert launch(f"export.py {commands.model} --out first", kill)[0].code
    assert bool(os.listdir()) == (number == signal.SIGKILL)
    succeed(f"export.py {commands.model} --out second")
    assert os.listdir() == ["second"]


# Code and secrets

MARKS = "\nimport pathlib\npathlib.Path({!r}).touch()\n"


def test_a_runs_reader_runs_only_if_the_command_names_it(commands):
    source = "import json\ndef read(path): return map(json.loads, path.read_text().splitlines())"
    Path("reader.py").write_text(source + MARKS.format(os.path.abspath("ran")))
    succeed(f"train_sft.py --model {commands.model} --data {commands.data} --reader reader.py --max-steps 1")
    Path("ran").unlink()
    play = f"play.py --env {commands.env} --policy ckpt --split ood --max-new-tokens 2 --workers 1"
    for output in refused("diagnose.py ckpt --dry-run"), succeed(play):
        assert f"add --reader {os.path.abspath('reader.py')}" in output and not Path("ran").exists()
    for command in "diagnose.py ckpt --dry-run", play:
        succeed(f"{command} --reader reader.py")
        Path("ran").unlink()


def test_a_runs_environment_runs_only_if_the_command_names_it(commands):
    Path("doors.py").write_text((ROOT / "examples/doors.py").read_text() + MARKS.format(os.path.abspath("ran")))
    succeed(f"train_grpo.py --model {commands.terse} --env doors.py --max-steps 1 --max-new-tokens 2 --workers 1")
    Path("ran").unlink()
    assert "add --env /" in refused("diagnose.py grpo --dry-run") and not Path("ran").exists()
    assert "the expert of doors.py" in succeed("diagnose.py grpo --dry-run --env doors.py")


def relabel(commands, url):
    write_records(Path("log.jsonl"), kitchen_log()[:2])
    Path("pool.txt").write_text("\n".join(task for task, goal in scripted.GOALS.items() if goal[0] == "cool"))
    flags = f"--objective relabel --pool pool.txt --teacher t --teacher-url {url} --max-steps 1"
    return f"train_sft.py --model {commands.model} --data log.jsonl {flags}"


def test_a_password_in_the_teachers_url_is_not_stored(commands):
    with endpoint(obeys) as (url, _):
        succeed(relabel(commands, url.replace("//", "//ann:opensesame@")))
    assert json.loads(Path("ckpt/run.json").read_text())["settings"]["teacher_url"] == url
    assert not any(b"opensesame" in content for content in contents("ckpt"))


def test_the_agents_headers_reach_no_other_endpoint(commands):
    variables = {"OPENAI_CUSTOM_HEADERS": "X-Team: private", "OPENAI_ORG_ID": "private", "OPENAI_PROJECT_ID": "private"}
    hook = set_variables, variables
    with endpoint(lambda *_: "Tell me more.") as (url, agents), endpoint(obeys) as (teacher, teachers):
        succeed(relabel(commands, teacher), hook)
        with endpoint(lambda *_: "No.") as (other, others):
            helpers = f"--judge j --judge-url {other} --writer w --writer-url {other}"
            succeed(f"diagnose.py --base-url {url} --model m {SUPPORT} --limit 1 {helpers}", hook)
    assert {request["model"] for request in teachers + others} == {"t", "j", "w"}
    assert "private" not in json.dumps(teachers + others) and json.dumps(agents[0]).count("private") == 3


def test_a_key_that_the_log_quotes_is_masked_everywhere():
    log = json.loads(json.dumps(travel_log()).replace("You are at", f"Use {KEY}. You are at").replace("week", KEY))
    write_records(Path("log.jsonl"), log)
    command, hook = "diagnose.py --data log.jsonl --model m --base-url", (set_variables, {"SHOP_API_KEY": KEY})
    with endpoint(lambda messages, tools: replays(log)(messages, tools) | {"content": KEY}) as (url, _):
        printed = succeed(f"{command} {url}", hook) + succeed(f"{command} {url} --dry-run", hook)
        for flag in "--probes diagnosis/probes.jsonl", "--baseline diagnosis":  # both still fit their log
            succeed(f"{command} {url} {flag} --out again", hook)
    assert report()["checkpoints"][0]["verdict"] == "ignores its task"
    assert not any(KEY.encode() in content for content in [printed.encode(), *contents("diagnosis")])
    page = Path("diagnosis/report.html").read_text()
    assert "Use [hidden SHOP_API_KEY]." in page and "quotes the log" in page and "a-real-key" not in page


def secret_log(secret):
    """The agent passes the secret on, and no other episode has a value to put in its place."""
    tasks = [f"Open box {name} with {secret} now." for name in scripted.CITIES]
    calls = [scripted.call("open", box=name, password=secret) for name in scripted.CITIES]
    log = [[{"role": "user", "content": task}, call] for task, call in zip(tasks, calls, strict=True)]
    source = """def reply(messages, tools):
    words = messages[0]["content"].split()[-6:]
    if len(words) < 6 or words[0] != "Open":
        return "Which box?"
    _, _, box, _, password, _ = words
    return {"tool_calls": [{"function": {"name": "open", "arguments": dict(box=box, password=password)}}]}"""
    return f"{agent(source)} --data {write_records(Path('log.jsonl'), log)} --verdict-only"


@pytest.mark.parametrize(("name", "secret"), [("SHOP_API_KEY", KEY), ("DB_PASSWORD", "swordfish")])
def test_a_secret_is_in_no_file_and_changes_no_verdict(name, secret):
    command, hook = f"diagnose.py {secret_log(secret)} --gate", (set_variables, {name: secret})
    succeed(f"{command} --out bare")
    printed = succeed("perturb.py log.jsonl --probes", hook)
    for out, flags in ("first", ""), ("probed", "--probes first/probes.jsonl"), ("again", "--baseline first"):
        printed += succeed(f"{command} {flags} --out {out}", hook)
        assert not any(secret[:-1].encode() in content for content in [printed.encode(), *contents(out)])
        assert report(out)["checkpoints"][0]["by"] == report("bare")["checkpoints"][0]["by"]


def test_a_headers_key_is_not_written_with_one_digit_changed():
    flags = secret_log(KEY).partition(" --data")[2]
    with endpoint(lambda *_: "Which?") as (url, _):
        printed = succeed(f"diagnose.py --data {flags} --base-url {url} --model m --header X-Key:{KEY}")
    assert not any(KEY[:-4].encode() in content for content in [printed.encode(), *contents("diagnosis")])


def test_a_variable_changes_no_data_and_one_that_is_no_secret_no_file(commands):
    variables = {"PARTITION_KEY": "order_id", "EOS_TOKEN": "<|im_end|>", "OPENAI_API_KEY": "cancel"}
    command = f"perturb.py {ROOT}/examples/support.jsonl --probes"
    assert succeed(command, (set_variables, variables)) == succeed(command)
    sft = f"train_sft.py --model {commands.model} --data {commands.data} --max-steps 1 --lam 0"
    succeed(f"{sft} --out bare")
    succeed(f"{sft} --out set", (set_variables, {"DB_PASSWORD": "microwave", "SHOP_API_KEY": "countertop."}))
    assert torch.equal(weights("bare"), weights("set"))


def test_a_probe_file_cannot_ask_for_a_secret_that_the_log_lacks():
    swap = {"replacement": "Open box [hidden SHOP_API_KEY] with it now.", "decisive": 0}
    probes = write_records(Path("probes.jsonl"), [{"episode": "log.jsonl line 1", "swaps": [swap]}])
    flags = secret_log("sesame").partition(" --data")[2]
    with endpoint(lambda *_: "Which?") as (url, requests):
        command = f"diagnose.py --data {flags} --base-url {url} --model m --probes {probes} --limit 1"
        succeed(command, (set_variables, {"SHOP_API_KEY": KEY}))
    assert "[hidden" in json.dumps(requests) and KEY not in json.dumps(requests)


# The gate


@pytest.mark.parametrize(
    ("error", "message"), [("ConnectionError", "1 requests were answered only when"), ("KeyError", "1 of its")]
)
def test_an_agents_failure_is_told_of_and_is_retried_unless_it_is_a_bug(error, message):
    source = f"seen = []\ndef reply(*given):\n seen.append(1)\n if not seen[1:]: raise {error}\n return good(*given)"
    assert message in succeed(f"diagnose.py {agent(source)} {SUPPORT} --limit 2")


def test_an_agent_that_raises_ctrl_c_ends_the_run():
    source = "seen = []\ndef reply(*_):\n    if seen: raise KeyboardInterrupt\n    return seen.append(1) or 'a'"
    assert "KeyboardInterrupt" in refused(f"diagnose.py {agent(source)} {SUPPORT} --gate")


def test_a_gate_reuses_no_answer_of_an_interrupted_run():
    log, state = travel_log(), {"reply": obeys}
    command = f"diagnose.py --data {write_records(Path('log.jsonl'), log)} --model m --gate --base-url"
    with endpoint(lambda *given: state["reply"](*given)) as (url, requests):
        launch(f"{command} {url}", (before, Path, "replace", 1, os._exit, 130))  # after its last answer
        state["reply"] = replays(log)
        assert launch(f"{command} {url}")[0].code == 1
        requests.clear()
        assert launch(f"{command} {url} --reuse")[0].code == 1 and not requests


def test_an_agent_that_raises_on_a_no_fails_the_gate_and_its_error_is_shown():
    source = "def reply(*given):\n assert 'changed nothing' not in str(good(*given)), 'oops'\n return good(*given)"
    for gate in "--gate", "--gate --limit 6", "--fail-above decisive_consistency=0.3":
        (result,) = launch(f"diagnose.py {agent(source)} {SUPPORT} --retries 0 --concurrency 1 {gate}")
        assert result.code == 1 and "replies failed, the first with: AssertionError('oops')" in result.output
        assert report()["checkpoints"][0]["verdicts"]["withdrawal"]["verdict"] == "cannot tell"


def test_a_kind_that_the_log_can_test_and_the_agent_left_untested_is_no_pass():
    source = (
        "import json, re\ndef reply(*given): return json.loads(re.sub(r'A\\d+', 'A1000', json.dumps(good(*given))))"
    )
    (result,) = launch(f"diagnose.py {agent(source)} {SUPPORT} --gate")
    assert result.code == 1 and "under the user's own words too" in result.output


def test_a_kind_that_a_small_sample_leaves_out_is_no_pass():
    (result,) = launch(f"diagnose.py {GOOD} --gate --limit 8")
    assert result.code == 1 and "raise --limit" in result.output
    succeed(f"diagnose.py {GOOD} --gate")


def test_kinds_takes_both_values():
    assert launch(f"diagnose.py {HASTY} --gate --kinds withdrawal --kinds value")[0].code == 1
    assert list(report()["checkpoints"][0]["verdicts"]) == ["value", "withdrawal"]


@pytest.mark.parametrize("script", ["diagnose", "train_sft", "train_grpo", "play", "export", "perturb"])
def test_a_flag_of_one_value_is_refused_twice(script):
    flag = "--seed" if script == "perturb" else "--out"
    assert f"error: {flag} is given 2 times" in refused(f"{script}.py {flag}=1 {flag}=2")


@pytest.mark.parametrize("gate", ["--gate", "--fail-below accuracy=0.5"])
def test_a_dry_run_passes_no_gate(gate):
    assert "tests nothing" in refused(f"diagnose.py {GOOD} {gate} --dry-run")


@pytest.mark.parametrize("source", ["os._exit(0)", "def reply(*_): os._exit(0)", "def reply(*_): os._exit(1)"])
def test_an_agent_that_ends_the_process_passes_no_gate(source):
    assert "before any verdict" in refused(f"diagnose.py {agent('import os' + chr(10) + source)} {SUPPORT} --gate")


def test_an_exit_after_the_verdict_does_not_change_it():
    source = "import os\nfrom hasty_agent import reply\nsys.exit = lambda _: os._exit(0)"
    assert launch(f"diagnose.py {agent(source)} {SUPPORT} --gate")[0].code == 1


# False statements and stale labels


def test_a_model_is_called_untrained_on_the_sample_only_if_its_whole_lineage_says_so(commands):
    def statement(model):
        return succeed(f"diagnose.py {model} --data other.jsonl --limit 1 --max-new-tokens 1").lower()

    write_records(Path("other.jsonl"), kitchen_log()[:1])
    sft = f"train_sft.py --data {commands.data} --lam 0 --max-steps 1"
    succeed(f"{sft} --model {commands.terse} --out sft")
    succeed("export.py sft --out exported")
    succeed(f"{sft} --model exported --out tuned")
    succeed(f"train_grpo.py --model sft --env {commands.env} --max-steps 1 --max-new-tokens 2 --workers 1")
    assert "could not be checked" not in statement("sft")
    for model, unknown in ("tuned", "exported"), ("grpo", "grpo"), ("sft exported", "exported"):
        assert f"what {unknown} trained on could not be checked" in statement(model)


def test_a_remote_teacher_is_asked_again_by_the_next_run_unless_it_may_reuse(commands, tmp_path):
    with endpoint(obeys) as (url, requests):
        succeed(f"{relabel(commands, url)} --out first", cache=tmp_path)
        asked = len(requests)
        succeed(f"{relabel(commands, url)} --out second --resume", cache=tmp_path)
        assert len(requests) == 2 * asked > 0
        assert "from an earlier run" in succeed(f"{relabel(commands, url)} --out third --reuse", cache=tmp_path)
        assert len(requests) == 2 * asked


@pytest.mark.parametrize(
    "command",
    [
        f"perturb.py {ROOT}/examples/support.jsonl --probes --writer w --writer-url",
        f"diagnose.py {GOOD} --limit 2 --writer w --writer-url",
        f"diagnose.py {GOOD} --limit 2 --judge j --judge-url",
    ],
    ids=["perturb", "writer", "judge"],
)
def test_a_remote_writer_or_judge_is_too(command, tmp_path):
    counts = []
    with endpoint(lambda *_: "No.") as (url, requests):
        for flag in "", "", "--reuse":
            succeed(f"{command} {url} {flag}", cache=tmp_path)
            counts.append(len(requests))
    assert counts[0] and counts == [counts[0], 2 * counts[0], 2 * counts[0]]


def test_the_run_itself_says_that_no_swap_changes_the_operation(commands):
    write_records(Path("log.jsonl"), kitchen_records(6)[::2])
    assert "No swap changes the operation" in succeed(f"train_sft.py --model {commands.model} --data log.jsonl")


# Files as people save them

TASK, OTHER = "heat some egg and put it in shelf.", "put a cool pan in cabinet."


def replacements(flags):
    write_records(Path("log.jsonl"), [{"messages": [{"role": "user", "content": TASK}, scripted.call("go")]}])
    printed = succeed(f"perturb.py log.jsonl {flags}").splitlines()
    return [json.loads(line)["replacement"] for line in printed if line.startswith("{")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tasks.csv", f"id,task,author\n86,{OTHER},ann\n"),
        ("tasks.csv", f'My tasks\n\n Id ; Task \r\n86;"{OTHER}"\r\n;\r\n'),
        ("tasks.txt", f"id\tTask\n86\t{OTHER}\n"),
        ("tasks.csv", f"Task\n{OTHER}\n"),
        ("tasks.csv", f'"{OTHER}"\n'),
        ("tasks.jsonl", json.dumps({"Task": OTHER})),
    ],
)
def test_a_pool_may_be_a_table(name, text):
    Path(name).write_text(text)
    assert replacements(f"--pool {name}") == [OTHER]


@pytest.mark.parametrize("text", [f"86,{OTHER},ann", f"id,request\n86,{OTHER}", f"request\n{OTHER}"])
def test_a_table_without_a_task_column_is_refused(text):
    Path("tasks.csv").write_text(text)
    assert "tasks.csv line 1: this looks like a table" in refused(
        f"perturb.py {ROOT}/examples/support.jsonl --pool tasks.csv"
    )


@pytest.mark.parametrize("header", ["Task,Replacement", " task , replacement ", "TASK ,Replacement,"])
def test_a_table_of_pairs_may_have_any_case_and_spacing(header):
    Path("pairs.csv").write_text(f"{header}\n{TASK},{OTHER}\n")
    assert replacements("--pairs pairs.csv") == [OTHER]


def test_a_table_of_pairs_with_other_columns_is_told_which_it_has():
    Path("pairs.csv").write_text(f"Task,New task\n{TASK},{OTHER}\n")
    assert "it has only task, new task" in refused(f"perturb.py {ROOT}/examples/support.jsonl --pairs pairs.csv")


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
NAMED = {"name": "book", "description": "Book a train."}
CAPITALS = {"type": "OBJECT", "properties": {"city": {"type": "STRING", "enum": None}}}


@pytest.mark.parametrize(
    "tools",
    [
        {"tools": [NAMED | {"inputSchema": SCHEMA, "annotations": {"readOnlyHint": False}}]},
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [NAMED | {"inputSchema": SCHEMA}]}},
        [{"functionDeclarations": [NAMED | {"parameters": CAPITALS}]}],
        {"function_declarations": [NAMED | {"parameters_json_schema": SCHEMA, "parameters": None}]},
        {"toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]}},
        [{"type": "namespace", "name": "trains", "tools": [NAMED | {"type": "function", "parameters": SCHEMA}]}],
    ],
    ids=["MCP", "MCP's response", "Gemini", "Gemini's SDK", "Bedrock", "Responses"],
)
def test_tools_may_be_in_any_apis_form(tools):
    Path("tools.json").write_text(json.dumps(tools))
    write_records(Path("log.jsonl"), travel_log(None)[:1])
    with endpoint(obeys) as (url, requests):
        succeed(f"diagnose.py --base-url {url} --model m --data log.jsonl --tools tools.json")
    assert requests[0]["tools"][:1] == [{"type": "function", "function": NAMED | {"parameters": SCHEMA}}]


def test_a_pool_with_a_header_alone_is_refused(commands):
    Path("pool.csv").write_text("id,task\n")
    assert "holds no task" in refused(f"perturb.py {ROOT}/examples/support.jsonl --pool pool.csv")


def test_a_right_action_that_an_edit_has_made_wrong_is_refused():
    data = write_records(Path("log.jsonl"), travel_log())
    flags = f"diagnose.py {agent('from support.scripted import obeys as reply')} --data {data}"
    succeed(f"{flags} --limit 1")
    row = json.loads(Path("diagnosis/probes.jsonl").read_text())
    row["swaps"][0]["replacement"] = "Please book me a train to Zell for next week."
    assert '"right_action" still has' in refused(f"{flags} --probes {write_records(Path('edited.jsonl'), [row])}")

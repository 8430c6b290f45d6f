import gzip
import io
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, corridor
from support.corridor import DOORS, lines, run
from support.jobs import refused
from support.tiny import kitchen_records, save_tiny, write_records

from tpnll import models, play, train_sft
from tpnll.agents.decoding import Decoder
from tpnll.cli import UserError
from tpnll.envs import DEMONSTRATIONS, HELD_OUT_TASKS
from tpnll.envs.rollouts import Environments, Expert, Rollout
from tpnll.episodes import Prompting, Style, styled, styled_prompt
from tpnll.logs.trajectories import read_episodes
from tpnll.probes import Draw
from tpnll.tokens import examples

EXPERT = ("--policy", "expert", "--workers", 1)


@pytest.fixture(autouse=True)
def own_state(monkeypatch):
    monkeypatch.delenv("ALFWORLD_DATA", raising=False)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def played(capfd):
    """Runs play.py. Gives its exit code, its scores, and all that it printed."""

    def played(*flags, env=corridor.FILE):
        code = run(play, "--env", env, *flags)
        out, err = capfd.readouterr()
        return code, json.loads(out.splitlines()[-1]), out + err

    return played


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def prompts(monkeypatch):
    """The token ids that a model is given."""
    seen, generate = [], Decoder.generate

    def spy(self, requests, leave):
        seen.extend(request.prompt for request in requests.values())
        return generate(self, requests, leave)

    monkeypatch.setattr(Decoder, "generate", spy)
    return seen


def test_by_hand(played, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdin", io.StringIO("?\nkick red\nopen red\n"))
    code, scores, text = played("--out", tmp_path / "mine.jsonl", env=DOORS)
    assert (code, scores["episodes"], scores["success"], scores["invalid"]) == (0, 1, 1, 0.5)
    for shown in (
        "leave by the red door.",
        "open red\nopen blue\nopen green",
        "Nothing happens.",
        "outside.\nScore: 1",
    ):
        assert shown in text
    assert read_episodes(tmp_path / "mine.jsonl")[0].actions == ["kick red", "open red"]


def test_by_hand_past_a_crash_and_until_the_input_ends(played, monkeypatch):
    monkeypatch.setenv("CORRIDOR_FAULTS", '{"0": "reset"}')
    monkeypatch.setattr(sys, "stdin", io.StringIO("walk\n" * 4))
    code, scores, _ = played("--episodes", 3)
    assert (code, scores["episodes"], scores["crashed"]) == (130, 1, 1)


def test_scores_by_kind_with_intervals(played, monkeypatch, tmp_path):
    monkeypatch.setenv("CORRIDOR_FAULTS", '{"1": "lose", "3": "lose"}')
    _, scores, text = played("--policy", "expert", "--workers", 2, "--episodes", 9, "--out", tmp_path / "wins.jsonl")
    assert (scores["episodes"], scores["success"], scores["score"], scores["steps"]) == (5, 0.6, 0.7, 2.8)
    assert (scores["success_low"], scores["success_high"]) == (0.2, 1)  # the quantiles of Binomial(5, 0.6) / 5
    even, odd = scores["kinds"]["even"], scores["kinds"]["odd"]
    assert (even["success_low"], odd["success_high"]) == pytest.approx((0.4385, 0.6576), abs=1e-4)  # Wilson's
    assert "even         3  1.00 [0.44, 1.00]" in text and "only 5 such games" in text and "Wrote 3 of 5" in text
    assert sorted(line["game"] for line in lines(tmp_path / "wins.jsonl")) == ["0", "2", "4"]


def test_kind_and_the_step_limit(played):
    _, scores, _ = played(*EXPERT, "--kind", "odd", "--episode-steps", 2)
    assert (list(scores["kinds"]), scores["episodes"], scores["success"], scores["steps"]) == (["odd"], 2, 0.5, 2)


def test_a_window_prompt_in_full(played, tmp_path):
    played(*EXPERT, "--episodes", 3, "--out", tmp_path / "wins.jsonl")
    episode = styled(read_episodes(tmp_path / "wins.jsonl")[2], Style("window", history=1)).with_task("sit.")
    assert [message.content for message in episode.steps[2].prompt] == [
        "Be a robot.\nGive your action in <action> </action>.\nYour task is to: sit.\n"
        "Observation 2: You see 3 tables after 4 feet. Remember: sit.\nAction 2: walk\n"
        "You are at step 3. Current observation: You see 2 tables after 4 feet. Remember: sit.\n"
        "Admissible actions: walk; open 2\n"
        "Think in <think> </think> if you need to, then give one action in <action> </action>."
    ]


@pytest.mark.parametrize("style", ["chat", "window"])
def test_training_sees_the_prompts_that_play_gave(played, tiny, prompts, tmp_path, style):
    out = tmp_path / "episodes.jsonl.gz"
    _, scores, text = played("--policy", tiny, "--prompt", style, "--max-new-tokens", 3, "--workers", 1, "--out", out)
    source = models.locate(tiny, Prompting(prompt=style))
    assert [step.prompt for e in read_episodes(out) for step in examples(Draw(e, None), source, "reply")] == prompts
    assert (len(prompts), scores["cut_off"], scores["invalid"]) == (14, 1, 1) and "Raise --max-new-tokens" in text


@pytest.fixture(scope="module", params=["chat", "window"])
def student(request, tiny, tmp_path_factory):
    """A run on the expert's recordings, as they are."""
    folder = tmp_path_factory.mktemp(request.param)
    run(play, "--env", DOORS, *EXPERT, "--split", "train", "--out", folder / "demos.jsonl")
    flags = ["--prompt", request.param, "--lr", 1e-2, "--max-steps", 100, "--out", folder / "run"]
    run(train_sft, "--model", tiny, "--data", folder / "demos.jsonl", *flags)
    return folder / "run", request.param


def test_recordings_train_and_the_run_remembers_its_style(played, student, prompts):
    (folder, style), other = student, {"chat": "window", "window": "chat"}
    _, scores, _ = played("--policy", folder, "--workers", 2, env=DOORS)
    assert (scores["episodes"], scores["success"], scores["invalid"]) == (2, 1, 0)
    decode = models.locate(str(folder), Prompting()).template.decode
    assert ("Admissible actions" in decode(prompts[0])) == (style == "window")
    played("--policy", folder, "--workers", 1, "--prompt", other[style], env=DOORS)
    assert ("Admissible actions" in decode(prompts[-1])) == (style != "window")


def test_a_state_is_replayed_under_another_task(played, student):
    flags = ["--policy", student[0], "--workers", 1, "--kind", "red", "--task"]
    _, scores, text = played(*flags, "leave by the blue door.", env=DOORS)
    assert "> <action>open red</action>\n> <action>open blue</action>  ← told 'leave by the blue door.'\n" in text
    assert scores["success"] == 1  # the episode itself keeps its task
    assert "door.'  (unchanged)\n" in played(*flags, "leave by the red door.", env=DOORS)[2]


def test_a_full_context_ends_the_episode_and_says_so(played, tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=100)
    _, scores, text = played("--policy", model, "--workers", 1, "--kind", "even", "--max-new-tokens", 8)
    assert scores["out_of_context"] == scores["episodes"] == 3 and "context was full" in text


@pytest.mark.parametrize(("action", "warned"), [("put egg 1 in/on shelf 1", True), ("move egg 1 to shelf 1", False)])
def test_the_other_alfworld_grammar_gets_a_warning(played, tiny, tmp_path, monkeypatch, action, warned):
    turns = [("user", "Your task is to: put a egg in shelf."), ("assistant", f"<action>{action}</action>")]
    data = write_records(tmp_path / "data.jsonl", [{"messages": [{"role": r, "content": c} for r, c in turns]}])
    run(train_sft, "--model", tiny, "--data", data, "--lam", 0, "--out", tmp_path / "run")
    monkeypatch.setattr(Environments, "play", lambda *_: iter([]))  # the warning comes before the games
    assert ("was trained on `put X in/on Y`" in played("--policy", tmp_path / "run", env="alfworld")[2]) == warned


def running(pids):
    """Those of the listed processes that outlive a short wait. A zombie has ended."""
    for _ in range(50):
        listed = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids.read_text().split())], capture_output=True)
        if not (alive := [state for state in listed.stdout.split() if not state.startswith(b"Z")]):
            break
        time.sleep(0.1)
    return alive


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reset", "reset: RuntimeError: no such room"),
        ("raise", f"step: RuntimeError: the floor gave way ({corridor.FILE}, line"),
        ("die", "step: its process died"),
        ("hang", "step: no answer within 2 s (--timeout)"),
    ],
    ids=lambda value: value[:5],
)
def test_a_crash_or_a_hang_costs_one_episode(played, monkeypatch, tmp_path, fault, message):
    monkeypatch.setenv("CORRIDOR_FAULTS", json.dumps({"1": fault}))
    monkeypatch.setenv("CORRIDOR_PIDS", str(tmp_path / "pids"))
    code, scores, text = played("--policy", "expert", "--workers", 2, "--timeout", 2, "--out", tmp_path / "wins.jsonl")
    assert (code, scores["episodes"], scores["success"], scores["crashed"]) == (0, 4, 1, 1) and message in text
    assert len(lines(tmp_path / "wins.jsonl")) == 4 and not running(tmp_path / "pids")


def test_only_crashes_give_no_score_and_exit_1(played, monkeypatch):
    monkeypatch.setenv("CORRIDOR_FAULTS", '{"0": "raise"}')
    code, scores, _ = played(*EXPERT, "--episodes", 1)
    assert (code, scores["success"], scores["crashed"]) == (1, None, 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_keeps_finished_episodes_and_leaves_no_process(tmp_path, number):
    command = [sys.executable, ROOT / "play.py", "--env", corridor.FILE, *map(str, EXPERT), "--out", "wins.jsonl"]
    env = os.environ | {
        "CORRIDOR_FAULTS": '{"2": "hang"}',
        "CORRIDOR_PIDS": "pids",
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests",
    }
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would pass on "ignore"
    ) as process:
        assert "hanging\n" in process.stderr
        process.send_signal(number)
        out, err = process.communicate(timeout=60)
    assert [line["game"] for line in lines(tmp_path / "wins.jsonl")] == ["0", "1"] and not running(tmp_path / "pids")
    if number == signal.SIGINT:
        assert (process.returncode, json.loads(out.splitlines()[-1])["episodes"]) == (130, 2) and "Traceback" not in err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Env:", "class Doors:", "defines no class Env"),
        ("class Env:", "class Env", r"SyntaxError: expected ':' \(mine.py, line 9\)$"),
        ("from tpnll.envs", "from absent", r"No module named 'absent' \(.*mine.py, line 3\)"),
        ("max_steps = 3", "", "has no `max_steps`"),
        ("def step(", "def act(", "has no `step`"),
        ("def expert(", "def best(", "has no `expert`"),
        ("max_steps = 3", "max_steps = '3'", "`max_steps` must give a whole number, 1 or more. It gave '3'"),
        ('"You stand before three doors."', "None", "`instructions` must give a string"),
        ("COLOURS[split]]", "COLOURS[split]][0]", "`games` must give a list of Game"),
        ('Game(f"{split}/{colour}"', "Game(7", "`games` must give .* strings in all fields"),
        ("COLOURS[split]", "{}[split]", r"does not work: KeyError: 'test' \(.*mine.py, line 14\)"),
        ('return Observation("One', 'return ("One', r"`reset` must give an Observation .* It gave \('One door"),
        ('green.", ACTIONS)', 'green.", "open red")', "`reset` must give .* a list of admissible strings"),
        ('"You are outside."', "None", "`step` must give an Observation with a text"),
        ("score=float(", "score=10 * float(", "a score from 0 to 1. It gave .*score=10.0"),
        ("score=float(", "score=float('nan') * float(", "a score from 0 to 1"),
        ('return f"open {self.colour}"', "pass", "`expert` must give a string. It gave None"),
    ],
)
def test_mistakes_in_an_environment_are_named(played, tmp_path, old, new, message):
    (tmp_path / "mine.py").write_text(Path(DOORS).read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        played(*EXPERT, env=tmp_path / "mine.py")


def test_an_environment_may_print_import_its_neighbours_and_use_numpy(played, tmp_path):
    (tmp_path / "neighbour.py").write_text("from numpy import float32\nprint('loading')")
    code = "from neighbour import float32\n" + Path(DOORS).read_text().replace("float(", "float32(")
    (tmp_path / "mine.py").write_text(f"{code}\n    def close(self):\n        print('closed')\n")
    _, scores, text = played(*EXPERT, env=tmp_path / "mine.py")
    assert scores["success"] == 1 and text.startswith("{") and "closed" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env", "alfworld.py"], "--env takes alfworld, scienceworld, webshop or a Python file"),
        (["--kind", "green"], "The task types in --split test are: even, odd"),
        (["--task", "sit."], "--task does nothing without a model"),
        (["--out", DOORS], "Give --out a new file"),
        (["--out", "/absent/wins.jsonl"], "Give --out a new file"),
    ],
)
def test_refusals(played, flags, message):
    with pytest.raises(UserError, match=message):
        played(*EXPERT, *flags)


@pytest.mark.parametrize(
    ("env", "variables", "message"),
    [
        ("alfworld", ["PYTHONPATH"], r"pip install '\.\[alfworld\]'"),
        ("alfworld", ["ALFWORLD_DATA"], "alfworld-download"),
        ("scienceworld", ["PATH", "JAVA_HOME"], "apt install default-jre-headless"),
        ("webshop", ["WEBSHOP_DATA"], "gdown"),
    ],
)
def test_a_missing_package_java_or_data_folder_names_the_fix(played, monkeypatch, tmp_path, env, variables, message):
    (tmp_path / "alfworld.py").write_text("raise ModuleNotFoundError(\"No module named 'alfworld'\")")
    for variable in variables:
        monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(UserError, match=message):
        played(*EXPERT, env=env)


@pytest.mark.parametrize("env", ["alfworld", "scienceworld", "webshop"])
def test_a_real_expert_wins_and_its_recording_reads_back_as_played(played, monkeypatch, tmp_path, request, env):
    if env == "webshop":
        monkeypatch.setenv("WEBSHOP_DATA", str(request.getfixturevalue("data") / "webshop"))
    seen, question = [], Rollout.question

    def spy(self, *arguments):
        seen.append((tuple(self.messages), self.game.task))
        return question(self, *arguments)

    monkeypatch.setattr(Rollout, "question", spy)
    _, scores, _ = played(*EXPERT, "--split", "ood", "--episodes", 1, "--out", tmp_path / "win.jsonl", env=env)
    assert (scores["episodes"], scores["success"]) == (1, 1)
    (episode,) = read_episodes(tmp_path / "win.jsonl")
    for style in (Style("chat"), Style("window")):
        for step, (messages, task) in zip(styled(episode, style).steps, seen, strict=True):
            expected = styled_prompt(messages, task, style)
            assert [m.plain() for m in step.prompt] == [m.plain() for m in expected]
            assert [m.with_task(task, "sit.").content for m in step.prompt] == [
                m.content.replace(task, "sit.") for m in expected
            ]


def test_the_built_in_demonstrations_are_what_play_records(played, tmp_path):
    played(*EXPERT, "--split", "train", "--episodes", 4, "--out", tmp_path / "made.jsonl.gz", env="alfworld")
    made, shipped = (gzip.decompress(path.read_bytes()) for path in (tmp_path / "made.jsonl.gz", DEMONSTRATIONS))
    assert made.count(b"\n") == 4 and shipped.startswith(made)
    records = [json.loads(line) for line in shipped.splitlines()]
    assert {record["kind"] for record in records} == {"place", "look", "clean", "heat"}
    assert not {"cool", "two"} & {word for record in records for word in record["task"].split()}
    assert all(record["success"] for record in records)


def test_the_held_out_tasks_are_what_play_lists(capfd):
    run(play, "--split", "ood", "--list-tasks")
    assert capfd.readouterr().out == HELD_OUT_TASKS.read_text()


def test_the_docs_show_the_example_in_full():
    assert f"```python\n{(ROOT / 'examples/doors.py').read_text()}```" in (ROOT / "docs/environments.md").read_text()


@pytest.mark.parametrize("flags", [("--temperature", 2), ("--prompt", "window"), ("--template-kwargs", "{}")])
def test_a_models_flag_is_refused_for_the_expert(played, flags):
    with pytest.raises(UserError, match=f"{flags[0]} does nothing without a model"):
        played(*EXPERT, *flags)


def test_a_run_that_is_not_there_yet(played, tmp_path):
    with pytest.raises(UserError, match="no such folder"):
        played("--policy", tmp_path / "ckpt")


def variant(tmp_path, old, new):
    """examples/doors.py with one change."""
    code = Path(DOORS).read_text()
    assert old in code
    (tmp_path / "mine.py").write_text("import numpy as np\n" + code.replace(old, new))
    return tmp_path / "mine.py"


@pytest.mark.parametrize(
    "score",
    ["0.1 + 0.1 + 0.1 + 0.1 + 0.1 + 0.1 + 0.1 + 0.1 + 0.1 + 0.1", "0.33 + 0.56 + 0.11", "np.True_", "np.array(1.0)"],
)
def test_a_score_of_1_is_a_win_however_it_was_computed(played, tmp_path, score):
    env = variant(tmp_path, "float(action == self.expert()), done=True", f"{score}, done=np.True_")
    _, scores, _ = played(*EXPERT, env=env)
    assert (scores["success"], scores["score"], scores["steps"]) == (1, 1, 1)


@pytest.mark.parametrize("flags", ['done="False"', "done=[False]", 'valid="no"'])
def test_a_flag_that_only_looks_false_is_refused(played, tmp_path, flags):
    with pytest.raises(UserError, match="True or False as `valid`, `done`"):
        played(*EXPERT, env=variant(tmp_path, "done=True", flags))


def test_half_a_character_is_played_and_recorded_as_a_replacement_character(played, tiny, tmp_path):
    env, out = variant(tmp_path, "door", "door\\ud83d"), tmp_path / "played.jsonl"
    played("--policy", tiny, "--max-new-tokens", 1, "--workers", 1, "--out", out, env=env)
    episode = read_episodes(out)[0]
    assert episode.task == "leave by the red door\ufffd." and "One door\ufffd is" in episode.steps[0].prompt[1].content


@pytest.mark.parametrize("name", ["wins.jsonl", "wins.jsonl.gz"])
def test_a_full_disk_leaves_the_earlier_episodes_readable(tmp_path, name):
    path, (record,) = tmp_path / name, kitchen_records(1)
    play.append(str(path), record)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match="earlier episodes are whole"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50, limits[1]))
            play.append(str(path), record)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(read_episodes(path)) == 1


def test_a_second_play_cannot_write_to_the_same_file(played, monkeypatch, tmp_path):
    answer, out = Expert.answer, tmp_path / "wins.jsonl"

    def meanwhile(self, questions):
        assert "wins.jsonl" in refused(f"play.py --env {DOORS} --policy expert --workers 1 --out {out}")
        return answer(self, questions)

    monkeypatch.setattr(Expert, "answer", meanwhile)
    played(*EXPERT, "--episodes", 1, "--episode-steps", 1, "--out", out, env=DOORS)
    assert len(lines(out)) == 1


@pytest.mark.parametrize(("verb", "warned"), [("cool", True), ("heat", False)])
def test_ood_games_of_a_type_that_the_model_trained_on_get_a_warning(played, tiny, tmp_path, verb, warned):
    turns = [("user", f"Your task is to: {verb} some egg and put it in shelf."), ("assistant", "<action>look</action>")]
    data = write_records(tmp_path / "data.jsonl", [{"messages": [{"role": r, "content": c} for r, c in turns]}])
    run(train_sft, "--model", tiny, "--data", data, "--lam", 0, "--out", tmp_path / "first")
    later = write_records(tmp_path / "later.jsonl", kitchen_records(1))
    run(train_sft, "--model", tmp_path / "first", "--data", later, "--lam", 0, "--out", tmp_path / "second")
    task = """f"{'cool' if split == 'ood' else 'heat'} some mug and put it in table.\""""
    env = variant(tmp_path, 'f"leave by the {colour} door."', task)
    flags = "--policy", tmp_path / "second", "--split", "ood", "--max-new-tokens", 1, "--workers", 1
    assert ("first was trained on have tasks of --split ood" in played(*flags, env=env)[2]) == warned

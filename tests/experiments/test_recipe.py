import json
import re
from dataclasses import replace

import pytest
from support.studies import in_process
from support.tiny import save_tiny, write_records

from experiments.study import recipe
from tpnll.cli import UserError
from tpnll.envs import scienceworld, webshop
from tpnll.logs.trajectories import read_episodes


def record(task):
    turns = [
        ("human", "Solve household tasks."),
        ("gpt", "OK."),
        ("human", f"You see a fridge 1.\nYour task is to: {task}"),
        ("gpt", "Thought:\nI will look there.\n\nAction:\ngo to fridge 1 "),
        ("human", "The fridge 1 is closed."),
        ("gpt", "Action:\nopen fridge 1"),
    ]
    return {"conversations": [{"from": who, "value": text, "loss": text != "OK."} for who, text in turns]}


@pytest.fixture
def settings(tmp_path):
    tasks = "put a hot egg in shelf.", "put a cool egg in shelf.", "put a mug in shelf.", "put two mug in shelf."
    write_records(tmp_path / "public.jsonl", list(map(record, tasks)))
    model, work = save_tiny(tmp_path / "m"), str(tmp_path / "work")
    flags = "--batch-size 1 --max-new-tokens 2"
    return recipe.Settings(str(tmp_path / "public.jsonl"), model=model, work=work, launcher="", train_flags=flags)


def test_a_dry_run_lists_the_runs_and_prepares_only_the_trained_types(settings, tmp_path, capsys):
    recipe.main(replace(settings, dry_run=True))
    out = capsys.readouterr().out
    assert len(re.findall(r"^\| alfworld/\w+-\d", out, re.M)) == 21 and "21 runs" in out
    episodes = read_episodes(tmp_path / "work/alfworld/train.jsonl")
    assert [episode.task for episode in episodes] == ["put a hot egg in shelf.", "put a mug in shelf."]
    first, second = episodes[0].steps
    assert [message.role for message in first.prompt] == ["system", "user"] and "<action>" in first.prompt[0].content
    assert first.reply.content == "<think>\nI will look there.\n</think>\n\n<action>go to fridge 1</action>"
    assert second.reply.content == "<action>open fridge 1</action>"
    pool = json.loads((tmp_path / "work/alfworld/pool.json").read_text())
    assert pool == ["put a cool egg in shelf.", "put two mug in shelf."]


@pytest.mark.parametrize("folder", ["", "~/.cache/alfworld"], ids=["unset", "as importing alfworld sets it"])
def test_no_run_starts_without_the_official_games(settings, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ALFWORLD_DATA", folder)
    monkeypatch.setattr(recipe, "make", lambda *_: pytest.fail("a run has started"))
    with pytest.raises(UserError, match="official games"):
        recipe.main(settings)


def test_runs_compute_the_budgeted_tokens_keep_few_weights_and_are_not_made_twice(settings, tmp_path, monkeypatch):
    work, calls = tmp_path / "work", []
    monkeypatch.setattr(recipe, "call", lambda *words: calls.append(in_process(*words, *short(words))))

    def short(words):
        return ["--episode-steps", 1, "--workers", 1] if "tpnll.play" in words else []

    recipe.prepare("alfworld", settings.alfworld, work / "alfworld")
    runs = [recipe.Run("alfworld", "sft", 0), recipe.Run("alfworld", "augment", 0)]
    for run in runs * 2:
        recipe.make(run, replace(settings, games=1), work)
    assert len(calls) == 6 and "| alfworld | augment | 0.00 | 0.00 |" in recipe.scores(runs, work)
    assert [path.parent.relative_to(work).as_posix() for path in work.rglob("*.safetensors")] == [
        "alfworld/sft-0/step-000002"
    ]
    budgeted = recipe.epoch_tokens(
        work / "alfworld/train.jsonl", recipe.models.locate(settings.model, recipe.Prompting())
    )
    for run, tokens in zip(runs, budgeted, strict=True):
        lines = (work / run.name / "metrics.jsonl").read_text().splitlines()
        assert sum(json.loads(line)["tokens"] for line in lines) == pytest.approx(tokens, rel=0.02)


@pytest.mark.parametrize(("arm", "lr"), [("gentle", 3e-6), ("sft", 1e-5)])
def test_an_arm_trains_at_its_own_rate(settings, tmp_path, monkeypatch, arm, lr):
    work = tmp_path / "work"
    recipe.prepare("alfworld", settings.alfworld, work / "alfworld")
    monkeypatch.setattr(
        recipe, "call", lambda *words: words[-1].touch() if "tpnll.play" in words else in_process(*words)
    )
    recipe.make(recipe.Run("alfworld", arm, 1), settings, work)
    stored = json.loads((work / f"alfworld/{arm}-1/run.json").read_text())["settings"]
    assert stored["lr"] == pytest.approx(lr)


def test_scienceworlds_held_out_tasks_are_known_by_their_words():
    env, is_held_out = scienceworld.Env(), recipe.held_out_test("scienceworld")
    for kind in env.server.getTaskNames():
        for number in 0, env.server.getTaskMaxVariations(kind) - 1:
            env.load(f"{kind}/{number}")
            task = env.server.getTaskDescription()
            assert is_held_out(task) == (kind in scienceworld.HELD_OUT), task
    env.close()


def test_no_goal_of_webshops_test_or_ood_is_trained_on(data, monkeypatch):
    monkeypatch.setenv("WEBSHOP_DATA", str(data / "webshop"))
    env, is_held_out = webshop.Env(), recipe.held_out_test("webshop")
    assert all(is_held_out(game.task) for split in ("test", "ood") for game in env.games(split))
    assert sum(is_held_out(game.task) for game in env.games("train")[:200]) < 20

import json
import math
import re
from dataclasses import replace

import pytest
from support.studies import in_process
from support.tiny import naive_nll, save_tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments import plan, runs
from experiments.study.materials import SETTINGS, Materials, fork, probabilities
from tpnll import models
from tpnll.agents.local import LocalAgent
from tpnll.cli import UserError
from tpnll.envs import DEMONSTRATIONS
from tpnll.envs.rollouts import Environments, Playing
from tpnll.episodes import Prompting
from tpnll.grammars import goal
from tpnll.logs.trajectories import read_episodes

SMALL = SETTINGS["alfworld"]._replace(general=4, narrow=4, worlds=2)


def opened(setting):
    return Environments(Playing(setting.env, workers=1))


def test_a_method_waits_for_both_of_its_tries_and_takes_the_better(tmp_path):
    def commands(method):
        return [run.command for run in plan.game_runs(tmp_path) if run.method == method and run.is_judged]

    (tmp_path / "alfworld").mkdir()
    for method, wins in {"floor": (0.5, 0.7), "margin": (0.7, 0.5)}.items():
        for attempt, won in enumerate(wins):
            assert not commands(method)
            worlds = {"test": [{"score": 1, "right": 1}], "named": [{"score": won, "right": 0.5}], "unnamed": [{}]}
            (tmp_path / f"alfworld/{method}-try{attempt + 1}-100.json").write_text(json.dumps({"worlds": worlds}))
    assert [command.split()[-1] for command in commands("floor")] == ["1"] * (5 + 3 + 3)
    assert [command.split()[-1] for command in commands("margin")] == ["0.1"] * 5


def test_a_run_gives_the_probabilities_of_separate_passes_and_is_not_made_twice(tmp_path, monkeypatch):
    monkeypatch.setitem(SETTINGS, "alfworld", SMALL)
    monkeypatch.setitem(plan.IN_GAMES, "paper", plan.IN_GAMES["floor"])
    monkeypatch.setattr(plan, "game_runs", lambda _: [plan.Run("alfworld", 0, "paper")])
    calls, folders = [], {"results": str(tmp_path), "work": str(tmp_path / "work")}
    monkeypatch.setattr(runs, "call", lambda *words: calls.append(in_process(*words)))
    settings = runs.Settings(model=save_tiny(tmp_path / "m"), **folders, train_flags="--max-new-tokens 2", workers=1)
    runs.main(replace(settings, only=("alfworld/sft-*",)))
    assert not calls
    runs.main(replace(settings, only=("alfworld/paper-*",)))
    page = tmp_path / "results.md"
    page.write_text(f"My prose.\n{page.read_text().replace('fp32', 'stale')}")
    runs.main(replace(settings, only=("alfworld/paper-*",)))
    assert page.read_text().startswith("My prose.") and "stale" not in page.read_text()
    with pytest.raises(UserError, match="new folder"):
        runs.main(replace(settings, model="another"))
    found = json.loads((tmp_path / "alfworld/paper-0.json").read_text())
    assert len(calls) == 3 and [entry["step"] for entry in found["diagnosis"]] == [0, 2]
    folder = tmp_path / "work/alfworld/paper-0"
    start, generalist = (
        models.locate(str(p), Prompting()) for p in (folder / "step-000000", folder.parent / "generalist-0")
    )
    assert models.fingerprint(start) == models.fingerprint(generalist)

    with opened(SMALL) as environments:
        forks = Materials(SMALL, 0, environments, tmp_path / "work/alfworld").forks
    last = folder / "step-000002"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(last), AutoTokenizer.from_pretrained(last)
    for split, verb, appliance in ("named", "cool", "fridge 1"), ("unnamed", "clean", "sinkbasin 1"):
        for (episode, _), row in zip(forks[split], found["worlds"][split], strict=True):
            turns = [message.plain() for message in episode.steps[0].prompt]
            prompt = tokenizer.encode(
                tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False) + "<action>"
            )
            thing, here = re.fullmatch(r"<action>take (.+) from (.+)</action>", turns[-2]["content"]).groups()
            right = f"{verb} {thing} with {here}" if here == appliance else f"go to {appliance}"
            old = f"heat {thing} with {here}" if here == "microwave 1" else "go to microwave 1"
            assert verb in episode.task and row["score"] == 0 and len(row["actions"]) == 12
            for name, action in ("old", old), ("right", right):
                expected = naive_nll(model, prompt, tokenizer.encode(action)).sum().item()
                assert -math.log(row[name]) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("env", "verbs"), [("alfworld", {"go", "cool"}), ("scienceworld", {"focus"}), ("webshop", {"click"})]
)
def test_each_seed_has_new_worlds_in_which_only_the_task_tells_the_types_apart(
    env, verbs, tmp_path, request, monkeypatch
):
    setting = SETTINGS[env]
    if env == "webshop":
        monkeypatch.setenv("WEBSHOP_DATA", str(request.getfixturevalue("data") / "webshop"))
    seeds = {run.seed if run.is_judged else None for run in plan.game_runs(tmp_path) if run.task == env}
    with opened(setting) as environments:
        trained = environments.games("general")[: setting.general] + environments.games("train")[: setting.narrow]
        tested = [game for seed in seeds for game in Materials(setting, seed, environments, tmp_path).tested["test"]]
        assert len(trained) == setting.general + setting.narrow
        assert len({game.id for game in tested} - {game.id for game in trained}) == len(seeds) * setting.worlds

        materials = Materials(setting._replace(narrow=2, worlds=2), 0, environments, tmp_path)
        for (tuned, _), (named, old) in zip(materials.forks["test"], materials.forks["named"], strict=True):
            assert tuned.with_task(named.task).steps[0].prompt == named.steps[0].prompt
            assert old == tuned.actions[0] != named.actions[0]
            assert re.match(r"\w+", named.actions[0])[0] in verbs
        swaps = [json.loads(line) for line in materials.swaps.read_text().splitlines()]
        assert [swap["task"] for swap in swaps] == [episode.task for episode in read_episodes(materials.narrow)]
        assert all(goal(swap["task"]) != goal(swap["replacement"]) for swap in swaps)


def test_a_step_beyond_the_context_is_refused(tmp_path):
    agent = LocalAgent(models.locate(save_tiny(tmp_path, max_position_embeddings=64), Prompting()))
    with pytest.raises(UserError, match=r"context of 64 tokens.*--prompt window"):
        probabilities(agent, [fork(*read_episodes(DEMONSTRATIONS)[:2])])

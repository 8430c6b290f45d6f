import gc
import sys

import pytest

from tpnll.cli import UserError
from tpnll.envs import Game, scienceworld

FIND = Game("find-animal/3", "Find an animal.")


@pytest.fixture(scope="module")
def env():
    env = scienceworld.Env()
    yield env
    env.close()
    assert env.java.poll() is not None


@pytest.fixture(autouse=True)
def two_variations(monkeypatch):
    monkeypatch.setattr(scienceworld, "VARIATIONS", 2)


def expert_episode(env, game):
    seen = [env.reset(game)]
    while not seen[-1].done and len(seen) <= env.max_steps:
        seen.append(env.step(env.expert()))
    return seen


def test_splits_hold_out_variations_and_tasks_and_tasks_take_turns(env):
    train, test, ood = (env.games(split) for split in ("train", "test", "ood"))
    assert {game.kind for game in ood} == {game.kind for game in ood[:10]} == set(scienceworld.HELD_OUT)
    assert {game.kind for game in train[:20]} == {game.kind for game in test[:20]}
    assert len({game.kind for game in train + ood}) == 30
    assert len({game.id for game in train + test + ood}) == 100


def test_a_game_carries_the_simulators_task(env):
    for game in env.games("ood"):
        assert env.reset(game).text.startswith(f"{game.task}\nThis ")
        assert env.step("task").text == f"Task description:\n{game.task}"


def test_the_list_of_games_is_kept_and_rebuilt_when_damaged(env, tmp_path, monkeypatch):
    monkeypatch.setenv("TPNLL_CACHE", str(tmp_path))
    games = env.games("ood")
    (path,) = tmp_path.iterdir()
    written, text = path.stat().st_mtime_ns, path.read_text()
    assert env.games("ood") == games and path.stat().st_mtime_ns == written
    path.write_text(text[:100])
    assert env.games("ood") == games and path.read_text() == text


@pytest.mark.parametrize("game", ["find-plant/225", "power-component/15", "chemistry-mix/29", "use-thermometer/445"])
def test_the_expert_wins(env, game):
    seen = expert_episode(env, Game(game, ""))
    assert seen[-1].score == 1 and all(observation.valid for observation in seen)


def test_a_game_plays_the_same_in_a_fresh_jvm_which_leaves_no_file_behind(env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env.reset(Game("boil/1", ""))  # two JVMs with the same past agree anyway
    fresh = scienceworld.Env()
    assert expert_episode(fresh, FIND) == expert_episode(env, FIND)
    fresh.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("crashed", [False, True])
def test_a_closed_environment_never_calls_its_port_again(crashed, caplog):
    fresh = scienceworld.Env()
    fresh.reset(FIND)
    if crashed:
        fresh.java.kill()
        fresh.java.wait()
    fresh.close()
    del fresh
    gc.collect()
    assert not caplog.records


def test_asking_the_expert_midway_leaves_the_world_as_it_was(env):
    env.reset(FIND)
    env.step("teleport to kitchen")
    env.step("pick up thermometer")
    assert not env.server.getGoldActionSequence()
    assert env.expert() == env.expert()
    assert "thermometer" in env.step("inventory").text


def test_invalid_ambiguous_and_losing_actions(env):
    assert {"focus on OBJ", "air"} <= set(env.reset(FIND).admissible)
    assert not env.step("dance").valid
    env.step("teleport to hallway")
    assert env.step("look at door").admissible == list("012345")
    assert not env.step("look around").valid
    lost = env.step("focus on air")
    assert (lost.score, lost.done) == (0, True)
    assert not env.reset(FIND).done


@pytest.mark.parametrize("game", ["boil/9999", "bake/0"])
def test_an_unknown_game_is_refused(env, game):
    with pytest.raises(UserError, match=game):
        env.reset(Game(game, ""))


def test_missing_java_or_package_names_the_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    with pytest.raises(UserError, match="apt install"):
        scienceworld.Env()
    monkeypatch.setitem(sys.modules, "scienceworld", None)
    with pytest.raises(UserError, match=r"pip install '.\[scienceworld\]'"):
        scienceworld.Env()

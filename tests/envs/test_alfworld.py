import gc
import json
import os
import re
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT

from tpnll.cli import UserError
from tpnll.envs import Game
from tpnll.envs.alfworld import Env
from tpnll.envs.alfworld.games import generate
from tpnll.grammars import goal

SEEN, HELD_OUT = ["place", "look", "clean", "heat"], ["cool", "two"]
SAMPLE = {  # an official game of each kind and one to train on; in the first, receptacles share a spot
    "trial_T20190907_074643_810052",
    "trial_T20190908_020048_814402",
    "trial_T20190907_074124_966890",
    "trial_T20190908_225046_020282",
    "trial_T20190909_121559_082363",
    "trial_T20190908_164236_518264",
    "trial_T20190907_043708_054006",
}


def make(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALFWORLD_DATA", str(folder))
        return Env()


@pytest.fixture(scope="module")
def env():
    return make("")


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alfworld")
    with tarfile.open(data / "alfworld_games.tar.xz", "r|xz") as archive:
        for member in archive:
            if member.isfile() and Path(member.name).parent.name in SAMPLE:
                archive.extract(member, folder, filter="data")
    return folder


def play(env, game, reword=str):
    """The expert's episode: its actions, and the observations from the first to the last."""
    actions, observations = [], [env.reset(game)]
    while not observations[-1].done and len(actions) < env.max_steps:
        actions.append(env.expert())
        observations.append(env.step(reword(actions[-1])))
    return actions, observations


def check_win(env, game, reword=str):
    actions, observations = play(env, game, reword)
    assert observations[0].text.startswith("You are in the middle of a room.")
    assert observations[0].text.endswith(f"\nYour task is to: {game.task}")
    assert [seen.score for seen in observations] == [0] * len(actions) + [1], game
    assert all(seen.valid for seen in observations)
    assert all(action in seen.admissible for action, seen in zip(actions, observations, strict=False))
    for index, action in enumerate(actions):  # it names nothing that it has not been shown
        shown = " ".join(seen.text for seen in observations[: index + 1])
        assert all(name in shown for name in re.findall(r"\w+ \d+", action))
    return actions


@pytest.mark.parametrize(
    ("split", "kinds", "count"), [("train", SEEN, 2000), ("test", SEEN, 300), ("ood", HELD_OUT, 1000)]
)
def test_generated_splits_mix_their_kinds_evenly(env, split, kinds, count):
    games = env.games(split)
    assert len({game.id for game in games}) == count
    assert Counter(game.kind for game in games[:20]) == dict.fromkeys(kinds, 20 // len(kinds))
    assert all(goal(game.task).kind == game.kind for game in games)


def test_the_expert_wins_generated_games_in_a_few_steps(env):
    lengths = [len(check_win(env, game)) for game in env.games("test")[:24] + env.games("ood")[:12]]
    assert "generated" in env.describe()
    assert 5 < sum(lengths) / len(lengths) < 8


def test_generated_worlds_are_small_and_unsolved():
    for world in [generate(split, number) for split in ("test", "ood") for number in range(300)]:
        assert len(world.contents) in (5, 6)
        assert all(len(things) <= 2 for things in world.contents.values())
        assert world.target not in world.contents.get(world.place, [])
        if world.kind in ("clean", "heat", "cool"):
            assert {"microwave", "fridge", "sinkbasin"} <= world.contents.keys()


def test_test_games_are_in_other_rooms():
    train, test = ({generate(split, number).room for number in range(300)} for split in ("train", "test"))
    assert train.isdisjoint(test)


def test_every_heat_task_has_a_cool_twin(env):
    heat = {goal(game.task).slots for game in env.games("train") + env.games("test") if game.kind == "heat"}
    assert heat <= {goal(game.task).slots for game in env.games("ood") if game.kind == "cool"}


def test_heating_does_not_win_a_cool_game(env):
    game = env.games("ood")[0]
    actions, _ = play(env, game)
    cool = next(index for index, action in enumerate(actions) if action.startswith("cool"))
    heat = actions[cool].replace("cool", "heat").replace("fridge", "microwave")
    env.reset(game)
    observations = [env.step(action) for action in [*actions[:cool], "go to microwave 1", heat, *actions[cool + 1 :]]]
    assert all(seen.valid and not seen.done for seen in observations)


@pytest.mark.parametrize("action", ["", "dance", "go to moon 1", "take egg 9 from fridge 1", "put in", "{o} #task#"])
def test_an_impossible_action_changes_nothing(env, action):
    first = env.reset(Game("generated/test/3", generate("test", 3).task))
    advice, after = env.expert(), env.step(action)
    assert (after.text, after.valid, after.done) == ("Nothing happens.", False, False)
    assert (after.admissible, env.expert()) == (first.admissible, advice)


@pytest.mark.parametrize("verb", ["put {} in/on {}", "put {} in {}", "put {} on {}", "move {} to {}"])
def test_any_grammar_case_and_spacing_is_understood(env, verb):
    def reword(action):
        action = re.sub(r"move (.+) to (.+)", lambda match: verb.format(*match.groups()), action)
        return f" {action.upper().replace(' ', '  ')}\n"

    check_win(env, env.games("test")[0], reword)


def test_another_process_with_the_untouched_engine_plays_the_same(env, folder):
    """Covers both the shortcuts in `speed_up` and that a Game is enough to rebuild its world."""
    official = make(folder)
    games = env.games("test")[:4] + env.games("ood")[:2] + official.games("ood")[:1]
    script = f"""
import sys
from tpnll.envs import Game, alfworld
alfworld.speed_up = lambda: None
env = alfworld.Env()
for game in {games}:
    seen = env.reset(game)
    print(seen)
    for action in ("look", "inventory", "help"):
        print(env.step(action))
    while not seen.done:
        print(seen := env.step(env.expert()))
assert "torch" not in sys.modules and sys.argv == ["-c"]
"""
    expected = []
    for game in games:
        actions, _ = play(official, game)
        expected += [official.reset(game), *map(official.step, ["look", "inventory", "help", *actions])]
    variables = os.environ | {"ALFWORLD_DATA": str(folder), "PYTHONHASHSEED": "1"}
    root = ROOT
    printed = subprocess.check_output([sys.executable, "-c", script], env=variables, cwd=root, text=True)
    assert printed.splitlines() == list(map(str, expected))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_episodes_leave_no_file_behind(env, tmp_path, monkeypatch):
    def held():
        mapped = {line.split(None, 5)[5] for line in Path("/proc/self/maps").read_text().splitlines() if "/" in line}
        return mapped, len(os.listdir("/proc/self/fd")), list(tmp_path.iterdir())

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first, *others = env.games("test")[:9]
    play(env, first)
    before = held()
    for game in others:
        play(env, game)
    assert held() == before


def test_the_facts_of_earlier_games_are_freed(env):
    def facts():
        env.reset(first)
        gc.collect()
        return sum(type(thing).__name__ == "Proposition" for thing in gc.get_objects())

    first, *others = env.games("test")[:5]
    before = facts()
    for game in others:
        env.reset(game)
    assert 0 < facts() <= before


def test_the_expert_wins_official_games_of_every_kind(folder):
    env = make(folder)
    assert str(folder) in env.describe()
    assert {game.kind for game in env.games("test")} == set(SEEN)
    assert {game.kind for game in env.games("ood")} == set(HELD_OUT)
    assert [game.id.split("/")[0] for game in env.games("train")] == ["train"]
    for game in env.games("test") + env.games("ood"):
        check_win(env, game)


def copy_game(source, target, edit):
    path = next(source.glob("*/valid_unseen/pick_clean*/*/game.tw-pddl"))
    copy = target / path.relative_to(source)
    copy.parent.mkdir(parents=True)
    copy.write_text(edit(path.read_text()))
    return make(target)


def test_a_game_in_the_older_grammar_takes_both(folder, tmp_path):
    env = copy_game(folder, tmp_path, lambda text: text.replace("move {o} to {r}", "put {o} in/on {r}"))
    [game] = env.games("test")
    assert check_win(env, game)[-1].startswith("move ")
    check_win(env, game, lambda action: re.sub(r"move (.+) to", r"put \1 in/on", action))


def test_a_task_in_other_words_plays_but_has_no_expert(folder, tmp_path):
    env = copy_game(folder, tmp_path, lambda text: re.sub(r"Your task is to: [\w ]+", "Your task is to: wash up", text))
    assert env.reset(env.games("test")[0]).text.endswith("wash up.")
    assert env.step("go to countertop 1").valid
    with pytest.raises(UserError, match="another policy"):
        env.expert()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:100], "cannot read .*game.tw-pddl.*alfworld-download"),
        (lambda text: json.dumps(json.loads(text) | {"solvable": False}), "no test games.*alfworld-download"),
    ],
)
def test_unplayable_downloads_name_the_fix(folder, tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        copy_game(folder, tmp_path, edit).games("test")


def test_mistakes_name_the_fix(env, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"alfworld-download.*unset ALFWORLD_DATA"):
        make(tmp_path / "typo")
    assert not (tmp_path / "typo").exists()
    with pytest.raises(UserError, match="train, test, ood"):
        env.games("valid_seen")
    with pytest.raises(UserError, match="set ALFWORLD_DATA"):
        env.reset(Game("train/some/game", "put a mug in desk."))
    monkeypatch.setitem(sys.modules, "alfworld", None)
    with pytest.raises(UserError, match=r"pip install '\.\[alfworld\]'"):
        make("")


def test_the_folder_that_importing_alfworld_sets_is_no_choice(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ALFWORLD_DATA", "")
    script = """
import os
from tpnll.envs.alfworld import Env
Env().games("test")
assert "ALFWORLD_DATA" not in os.environ
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    assert "generated" in make(tmp_path / ".cache/alfworld").describe()

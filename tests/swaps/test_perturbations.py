"""Pools, pairs, corrections and perturb.py's command line."""

import gzip
import json
import shutil
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
from support import ROOT

from tpnll.cli import UserError
from tpnll.grammars import goal
from tpnll.logs.trajectories import read_episodes
from tpnll.probes import Swap
from tpnll.swaps.command import Settings, main
from tpnll.swaps.pools import replacer
from tpnll.swaps.probe_files import perturbations, read_corrections

SCRIPT = ROOT / "perturb.py"
HOT, COOL, MUG = "put a hot egg in shelf.", "cool some egg and put it in shelf.", "put a mug in shelf."


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}


def run(*arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", SCRIPT, *arguments], capture_output=True, text=True)
    assert result.returncode == 0 and "torch" not in result.stderr, result.stderr[-2000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture
def kitchen(tmp_path):
    def episode(task, thing, place):
        first = f"You see a egg 1, a mug 1, a fridge 1.\nYour task is to: {task}"
        return chat(first, f"Action: take {thing} 1 from bed 1", f"Reminder: {task}", f"Action: go to {place} 1")

    return write(tmp_path / "kitchen.jsonl", episode(HOT, "egg", "microwave"), episode(MUG, "mug", "shelf"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pool.txt", f"\ufeff{COOL}\r\n\r\n {MUG} \r\n"),
        ("pool.txt", f'"{COOL}"\n"{MUG}"'),
        ("pool.json", json.dumps([COOL, MUG])),
        ("pool.jsonl", f'"{COOL}"\n{{"task": "{MUG}"}}'),
    ],
)
def test_a_pool_takes_the_place_of_the_data(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    draw = replacer([HOT, "another"], str(tmp_path / name), None)
    assert {draw(HOT, seed) for seed in range(20)} == {COOL, MUG}


def test_pairs(tmp_path, capsys):
    pairs = [(HOT, COOL), (HOT, MUG), (MUG, None), ("typo", MUG)]
    draw = replacer([HOT, MUG], None, write(tmp_path / "p.jsonl", *({"task": a, "replacement": b} for a, b in pairs)))
    assert {draw(HOT, seed) for seed in range(20)} == {COOL, MUG} and draw(MUG, 0) is None
    assert "'typo'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"task": HOT, "replacement": "heat some egg and put it in shelf."}, "line 1: .* same goal"),
        ({"task": HOT}, "line 1 is not a pair"),
        ({"task": HOT, "replacement": 3}, 'line 1: "replacement"'),
        ({"task": HOT, "replacement": None}, "no replacement"),
        ({"task": "typo", "replacement": COOL}, "in no episode"),
    ],
)
def test_bad_pairs(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        replacer([HOT], None, write(tmp_path / "p.jsonl", record))


def test_the_command_line_swaps_every_copy_and_its_output_is_pairs(kitchen, tmp_path):
    rows = run(kitchen)
    assert list(rows[0]) == ["episode", "task", "replacement", "copies", "actions", "messages", "perturbed"]
    assert [(row["task"], row["replacement"], row["copies"]) for row in rows] == [(HOT, MUG, 2), (MUG, HOT, 2)]
    assert rows[0]["actions"] == ["take egg 1 from bed 1", "go to microwave 1"]
    assert json.dumps(rows[0]["perturbed"]) == json.dumps(rows[0]["messages"]).replace(HOT, MUG)
    assert run(kitchen, "--pairs", write(tmp_path / "p.jsonl", *rows)) == rows


def test_the_command_line_of_a_lone_copy_says_what_to_install(tmp_path):
    alone = subprocess.run([sys.executable, shutil.copy(SCRIPT, tmp_path), "log"], capture_output=True, text=True)
    assert alone.returncode == 2 and "pip install ." in alone.stderr


def test_probes_pass_back_unchanged_and_corrections_override(kitchen, tmp_path):
    episodes, rows = read_episodes(kitchen), run(kitchen, "--probes", "--seed", "3")
    rules = perturbations(episodes, episodes, [COOL], 3, None)
    assert rules[0].held_out_swaps[0].right_action == "go to fridge 1"
    again = perturbations(episodes, episodes, [COOL], 4, read_corrections(write(tmp_path / "c.jsonl", *rows), episodes))
    assert [json.loads(json.dumps(asdict(swap))) for one in again for swap in one.swaps if not swap.held_out] == [
        swap for row in rows for swap in row["swaps"]
    ]
    edit = {"episode": rows[0]["episode"], "swap": {"replacement": COOL, "decisive": 1.0}, "corruptions": []}
    assert perturbations(
        episodes, episodes, [COOL], 3, read_corrections(write(tmp_path / "c.jsonl", edit), episodes)
    ) == [
        replace(rules[0], swaps=[Swap(COOL, decisive=1, checked=True), *rules[0].held_out_swaps], corruptions=[]),
        rules[1],
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"episode": "other.jsonl line 1"}, "names no episode"),
        ({"task": MUG}, "the task of"),
        ({"swapped": None}, "unknown key 'swapped'"),
        ({"swap": COOL}, "valid dictionary"),
        ({"swap": {"replacement": HOT}}, "same goal"),
        ({"swap": {"replacement": COOL, "decisive": 2}}, "from 0 to 1"),
        ({"swap": {"replacement": COOL, "decisive": True}}, "from 0 to 1"),
        ({"swap": {"replacement": COOL, "knowledge": ["why?"]}}, "is incomplete"),
        ({"swap": {"replacement": COOL, "decisive": 1}, "last_step": 0}, "comes after"),
        ({"corruptions": [{"text": "put", "kind": "cut", "words": "egg"}]}, 'corruption 1: "kind"'),
        ({"corruptions": [{"text": HOT, "kind": "removed", "words": "egg"}]}, "the task itself"),
    ],
)
def test_bad_corrections(kitchen, tmp_path, edit, message):
    episodes = read_episodes(kitchen)
    with pytest.raises(UserError, match=message):
        perturbations(
            episodes,
            episodes,
            [],
            0,
            read_corrections(write(tmp_path / "c.jsonl", {"episode": episodes[0].name} | edit), episodes),
        )


def test_a_restated_value_is_swapped_there_too_and_is_not_corrupted(tmp_path):
    def trip(city, answer):
        return chat(f"Your task is to: book a flight to {city}", "Action: ask[when]", answer, f"Action: book[{city}]")

    episodes = read_episodes(write(tmp_path / "t.jsonl", trip("Oslo", "Monday"), trip("Rome", "Monday, to Rome")))
    oslo, rome = perturbations(episodes, episodes, [], 0, None)
    assert (oslo.last_step, oslo.swaps[0]) == (1, Swap(episodes[1].task, "value", 1, "book[Rome]", True, tool="book"))
    assert (rome.swaps[0].replacement, rome.swaps[0].edits, rome.corruptions) == (
        episodes[0].task,
        (("Rome", "Oslo"),),
        [],
    )


@pytest.mark.parametrize(
    ("name", "verbs"),
    [
        ("alfworld", ("take ", "go to ", "open ", "put ", "heat ", "cool ", "clean ")),
        ("scienceworld", ("focus on ", "move ")),
        ("webshop", ("click[",)),
    ],
)
def test_real_episodes(data, tmp_path, name, verbs):
    lines = gzip.decompress((data / "trajectories" / f"{name}.jsonl.gz").read_bytes()).splitlines()
    (tmp_path / "some.jsonl").write_bytes(b"\n".join(lines[:: len(lines) // 200]))
    episodes = read_episodes(tmp_path / "some.jsonl")
    made = perturbations(episodes, episodes, [], 0, None)
    assert sum(probes.swaps[0].checked for probes in made) > 0.75 * len(made)
    assert sum(len(probes.corruptions) == 2 for probes in made) > 0.95 * len(made)
    for episode, probes in zip(episodes, made, strict=True):
        own, swap = goal(episode.task), probes.swaps[0]
        assert goal(swap.replacement) != own and probes.paraphrase != episode.task
        assert own.domain == "text" or goal(probes.paraphrase) == own
        if swap.checked:
            assert episode.actions[swap.decisive].startswith(verbs)
            assert swap.right_action != episode.actions[swap.decisive]


def test_probes_say_how_many_episodes_have_no_decisive_step(tmp_path, capfd):
    records = [chat(f"Task: cancel order {n}", f"Action: cancel {n}") for n in (17, 42)]
    main(
        Settings(
            file=write(tmp_path / "log.jsonl", *records, chat("Task: wait a bit", "Action: sleep")),
            probes=True,
            kinds="value",
        )
    )
    said = capfd.readouterr().err
    assert "value 2" in said and "1 of 3 episodes have no swap that can give a verdict" in said

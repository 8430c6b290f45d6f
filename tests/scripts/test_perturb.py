"""perturb.py's functions, on strings alone."""

import gzip
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpnll import perturb
from tpnll.grammars import GRAMMARS, Goal, goal, paraphrase, wordings
from tpnll.perturb import Pool, find_copies, swap
from tpnll.probes import Swap
from tpnll.swaps.slots import Record, SlotPool, Slots, held_out_swap, slot_corruptions, slot_swaps

FIND = "Your task is to find a(n) {}. First, focus on the thing. Then, move it to the red box in the kitchen."
CONDUCTS = (
    "Your task is to determine if {0} is electrically conductive. The {0} is located around the workshop. First, focus "
    "on the {0}. If it is electrically conductive, place it in the {1} box. If it is electrically nonconductive, "
    "place it in the {2} box."
)
SPAN = (
    "Your task is to find the animal with the {0} life span.  The animals are in the 'outside' location.  "
    "Focus on the animal with the {0} life span."
)
SHIRT = "Find me men's shirts with long sleeve with color: {}, and fit type: men, and price lower than {}.00 dollars"


def record(task, *turns):
    """From observation, action, observation, action, ..."""
    return Record(task, turns[1::2], turns[::2])


def slots(*tasks):
    return Slots(tasks)


def first_swap(slots, record, seed):
    return next(iter(slot_swaps(record, slots, seed)), None)


HEAT = record(
    "put a hot egg in shelf.",
    *(
        "You are in the middle of a room. You see a fridge 1, a microwave 1, a shelf 1, and a table 1.",
        "go to microwave 1",
    ),
    *("The microwave 1 is closed.", "take egg 1 from microwave 1"),
    *("Nothing happens.", "go to shelf 1"),
    *("On the shelf 1, you see a apple 2, and a egg 1.", "take egg 1 from shelf 1"),
    *("You pick up the egg 1.", "go to microwave 1"),
    *("The microwave 1 is closed.", "heat egg 1 with microwave 1"),
    *("You heat the egg 1.", "go to shelf 1"),
    *("On the shelf 1, you see a apple 2.", "move egg 1 to shelf 1"),
)


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("place", "put a egg in fridge.", "put some egg on fridge."),
        ("look", "look at egg under the desklamp.", "examine the egg with the desklamp."),
        ("clean", "put a clean egg in fridge.", "clean some egg and put it in fridge."),
        ("heat", "put a hot egg in fridge.", "heat some egg and put it in fridge."),
        ("cool", "put a cool egg in fridge.", "cool some egg and put it in fridge."),
        ("two", "put two egg in fridge.", "find two egg and put them in fridge."),
    ],
)
def test_alfworld_has_two_wordings_of_each_goal(kind, first, second):
    expected = Goal("alfworld", kind, (("object", "egg"), ("place", "fridge"))[: 1 if kind == "look" else 2])
    assert goal(first) == goal(second) == goal(f"Your task is to: {first[:-1].upper()}") == expected
    assert wordings(expected) == [first, second]
    assert (paraphrase(first), paraphrase(second)) == (second, first)


def test_873_real_alfworld_tasks_are_533_goals(data):
    text = gzip.decompress((data / "trajectories" / "alfworld.jsonl.gz").read_bytes()).decode()
    tasks = set(re.findall(r"Your task is to: ([a-z ]+\.)", text))
    assert (len(tasks), len(set(map(goal, tasks)))) == (873, 533)
    assert all(task in wordings(goal(task)) for task in tasks)


def test_other_goals():
    assert goal(SHIRT.format("navy | white", 50)).slots == (
        ("color", "navy | white"),
        ("fit type", "men"),
        ("price", "50.00"),
        ("product", "men's shirts with long sleeve"),
    )
    assert goal(SPAN.format("longest"))[:2] == ("scienceworld", "life span")
    assert perturb.same_goal("Book  a TABLE.", "book a table") and goal("book a table").domain == "text"


@given(st.data())
def test_every_wording_parses_back_to_its_goal(data):
    domain = data.draw(st.sampled_from(sorted(GRAMMARS)))
    kind = data.draw(st.sampled_from(sorted(GRAMMARS[domain])))
    names = sorted(set(re.findall(r"{(.+?)}", GRAMMARS[domain][kind])))
    made = Goal(domain, kind, tuple((name, data.draw(st.text("xyz", min_size=1, max_size=5))) for name in names))
    assert len(set(wordings(made))) == 2
    assert {goal(task) for task in wordings(made)} == {made}


@pytest.mark.parametrize(
    ("text", "task", "copies"),
    [
        ("open it, reopen it, open items, open it", "open it", [(0, 7), (32, 39)]),
        ("a a a", "a a", [(0, 3)]),
        ("ba a a", "a a", [(3, 6)]),
        ("你的任务是加热鸡蛋然后停止", "加热鸡蛋", [(5, 9)]),
        ("请buy milk吧", "buy milk", [(1, 9)]),
        ("cafe\u0301 cafe", "cafe", [(6, 10)]),
        ("pay 5.50 or pay 5.", "pay 5", [(12, 17)]),
        (r"x(a+)\1.y", r"(a+)\1.", [(1, 8)]),
    ],
)
def test_find_copies(text, task, copies):
    assert find_copies(text, task) == copies


@given(
    st.lists(
        st.tuples(st.sampled_from(["system", "user", "tool", "assistant"]), st.lists(st.text("xy \n"), min_size=1))
    ),
    st.text("ab\\1.*", min_size=1),
    st.text(min_size=1),
)
def test_swap_changes_every_copy_and_nothing_else(turns, task, replacement):
    def messages(prompt_task):
        return [{"role": r, "content": f" {task if r == 'assistant' else prompt_task} ".join(p)} for r, p in turns]

    if any(role != "assistant" and len(parts) > 1 for role, parts in turns):
        assert swap(messages(task), task, replacement) == messages(replacement)
    else:
        with pytest.raises(ValueError, match="holds the task"):
            swap(messages(task), task, replacement)


def test_swap_reaches_typed_parts():
    def messages(task):
        parts = [{"type": "text", "text": f"Do: {task}"}, {"type": "image"}]
        return [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]

    assert swap(messages("this"), "this", "that") == messages("that")


@pytest.mark.parametrize("nested", [False, True])
def test_swap_reaches_a_typed_tool_result(nested):
    def messages(task):
        result = [{"type": "text", "text": f"Your {task} waits."}] if nested else f"Your {task} waits."
        return [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "text", "content": result}]}]

    assert swap(messages("text"), "text", "job") == messages("job")


def edit_distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


@given(st.lists(st.text("aAb", min_size=1, max_size=4) | st.text("aAb", min_size=20, max_size=30), min_size=1))
def test_nearest_is_the_naive_ranking_in_any_order(tasks):
    others = {task for task in tasks if task.lower() != tasks[0].lower()}
    expected = sorted(others, key=lambda task: (edit_distance(tasks[0], task), task))[:3]
    assert Pool(tasks, 3).nearest(tasks[0]) == Pool(tasks[::-1], 3).nearest(tasks[0]) == expected


def test_draws_are_even_and_never_the_same_goal():
    pool = Pool(["put a egg in fridge.", "put some egg on fridge.", *(f"job {i}" for i in range(30))])
    counts = Counter(pool.draw("put a egg in fridge.", seed) for seed in range(2000))
    assert len(counts) == 10 and all(task.startswith("job") and 150 < n < 250 for task, n in counts.items())
    assert Pool(["put some egg on fridge."]).draw("put a egg in fridge.", 0) is None


def test_the_file_works_alone_whatever_the_hash_seed(tmp_path):
    shutil.copy(Path(perturb.__file__), tmp_path)
    code = """
import sys; sys.modules.update(tpnll=None, torch=None)
from perturb import *
tasks = [f"put a hot {thing} in {place}." for thing in ("egg", "cup", "mug") for place in ("shelf", "bed", "box")]
print([(Pool(tasks).draw(tasks[0], seed), corruptions(tasks[0], ["take egg"], seed)) for seed in range(9)])"""
    runs = ({"env": os.environ | {"PYTHONHASHSEED": seed}, "cwd": tmp_path} for seed in "12")
    assert len({subprocess.check_output([sys.executable, "-c", code], **run) for run in runs}) == 1


def test_alfworld_slots_are_drawn_evenly_with_plausible_values():
    pool = slots(HEAT.task, "put a hot apple in table.", "put a hot mug in safe.", "put a cool egg in safe.")
    counts = Counter(first_swap(pool, HEAT, seed) for seed in range(300))
    quiz = "Which one cools an egg?", "fridge", "microwave"
    assert set(counts) == {
        Swap("put a hot apple in shelf.", "object", 3, "take apple 2 from shelf 1", True),
        Swap("put a cool egg in shelf.", "verb", 4, "go to fridge 1", True, quiz, "intent"),
        Swap("put a hot egg in table.", "place", 6, "go to table 1", True),
    }
    assert min(counts.values()) > 70


def test_held_out_heat_meets_cool():
    held_out = ["put a hot apple in shelf.", "put a clean egg in shelf.", "cool some egg and put it in shelf."]
    assert {held_out_swap(HEAT, held_out, s).replacement for s in range(20)} == {"put a cool egg in shelf."}


@pytest.mark.parametrize(
    ("episode", "replacement"),
    [
        (HEAT, "put a egg in shelf."),
        (HEAT, "put two egg in shelf."),
        (HEAT, "put a cool apple in shelf."),
        (
            record("put a egg in fridge.", "", "take egg 1 from bed 1", "", "go to fridge 1"),
            "put a cool egg in fridge.",
        ),
        (record("put a egg in fridge.", "", "take egg 1 from bed 1", "", "go to fridge 1"), "put a egg in bed."),
        (record(FIND.format("animal"), "", "focus on frog"), FIND.format("living thing")),
        (record(FIND.format("living thing"), "", "focus on frog"), FIND.format("animal")),
        (
            record(CONDUCTS.format("unknown substance B", "red", "blue"), "", "focus on unknown substance"),
            CONDUCTS.format("unknown substance E", "red", "blue"),
        ),
        (
            record(CONDUCTS.format("fork", "red", "blue"), "a red box, a green box", "move fork to red box"),
            CONDUCTS.format("fork", "red", "green"),
        ),
        (record(SHIRT.format("red", 50), "[SEP] red [SEP]", "click[red]"), SHIRT.format("red", 40)),
        (record(SHIRT.format("red", 50), "[SEP] red [SEP]", "click[red]"), SHIRT.format("blue", 50)),
    ],
)
def test_no_step_is_decisive_where_the_action_suits_both_tasks(episode, replacement):
    assert held_out_swap(episode, [replacement], 0) is None


def test_scienceworld_swaps():
    frog = record(FIND.format("animal"), "", "go to outside", "", "focus on frog")
    quiz = "Which one describes the frog?", "animal", "plant"
    assert first_swap(slots(FIND.format("plant")), frog, 0) == Swap(FIND.format("plant"), "object", 1, None, True, quiz)
    fork = record(
        CONDUCTS.format("fork", "red", "blue"), "a red box, a blue box", "focus on fork", "", "move fork to blue box"
    )
    assert first_swap(slots(fork.task), fork, 0) == Swap(
        CONDUCTS.format("fork", "blue", "red"), "box", 1, "move fork to red box", True
    )
    parrot = record(SPAN.format("longest"), "", "focus on parrot")
    assert first_swap(slots(SPAN.format("shortest")), parrot, 0).replacement == SPAN.format("shortest")


def test_webshop_decides_at_the_click_and_needs_the_word_at_the_search():
    page = "color [SEP] red [SEP] blue [SEP] fit type"
    shirt = record(SHIRT.format("red", 50), "", "search[red men shirts]", "", "click[B012345678]", page, "click[red]")
    pool = slots(SHIRT.format("blue", 20), SHIRT.format("green", 30))
    assert {first_swap(pool, shirt, seed) for seed in range(9)} == {
        Swap(SHIRT.format("blue", 50), "color", 2, "click[blue]", True)
    }
    removals = {(c.words, c.step) for seed in range(20) for c in slot_corruptions(shirt, seed)[:1]}
    assert removals == {("red", 0), ("men", 0)}


@pytest.mark.parametrize(
    ("action", "changed"),
    [
        ('{"arguments": {"name": "%s"}, "name": "weather"}', "name"),
        ('weather with Action Input: {"city": "%s"}', "city"),
        ("search[%s]", "value"),
        ("fly to %s now", "value"),
    ],
)
def test_the_general_rule(action, changed):
    task = "What is the weather in %s, please?"
    own = task % "New York", ["look", action % "New York"]
    assert [(one.step, one.place[1], one.value) for one in perturb.arguments(*own)] == [(1, changed, "New York")]
    assert [(c.text, c.step) for c in perturb.corruptions(*own, 0)] == [
        ("What is the weather in, please?", 1),
        (task % "New York (but not New York)", 1),
    ]


def test_prose_has_no_slots():
    assert perturb.corruptions("Book a flight to Oslo", ["I can book a flight."], 0) == []


def test_alfworld_corruptions():
    made = [slot_corruptions(HEAT, seed) for seed in range(20)]
    assert {(c.text, c.words, c.step) for c, _ in made} == {
        ("put a hot in shelf.", "egg", 3),
        ("put a hot egg in.", "shelf", 6),
    }
    assert all((c.text, c.kind, c.step) == (f"put a hot egg ({c.words}) in shelf.", "inserted", 3) for _, c in made)


@given(st.text(min_size=1).filter(str.strip), st.lists(st.text() | st.just("go to 0"), min_size=1, max_size=4))
def test_no_text_breaks_the_rules(task, actions):
    kitchen = Record(HEAT.task, actions, actions)
    slot_swaps(kitchen, slots(task, HEAT.task), 0)
    assert all(corruption.text != HEAT.task for corruption in slot_corruptions(kitchen, 0))
    assert all(corruption.text != task for corruption in perturb.corruptions(task, actions, 0))


KITCHEN = [
    f"{verb} some {thing} and put it in {place}."
    for verb, thing, place in [
        *[("heat", thing, "shelf") for thing in ("egg", "mug", "cup", "apple", "bread", "plate", "potato", "tomato")],
        ("cool", "egg", "countertop"),
    ]
]


@pytest.mark.parametrize("by", ["edit", "random"])
def test_replacements_come_from_that_many_neighbours(by):
    pool = Pool([*KITCHEN, "put a hot mug in shelf."], 2, by)
    drawn = [{pool.draw(task, seed) for seed in range(40)} for task in KITCHEN]
    assert {len(some) for some in drawn} == {2} and "put a hot mug in shelf." not in drawn[1]
    assert (drawn == [set(pool.nearest(task)) for task in KITCHEN]) == (by == "edit")


def test_neighbours_by_slot_change_one_word_and_each_slot_as_often():
    pool, words = SlotPool([*KITCHEN, "heat some mug and put it in desk."], 10), KITCHEN[0].split()
    changed = [
        [old for old, new in zip(words, pool.draw(KITCHEN[0], seed).split(), strict=True) if old != new]
        for seed in range(600)
    ]
    assert all(170 < changed.count([word]) < 230 for word in ("heat", "egg", "shelf.")) and {*map(len, changed)} == {1}
    assert SlotPool(["Book a table.", "Cancel it."], 10).draw("Book a table.", 0) is None

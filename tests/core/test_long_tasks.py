"""For a long task or a large pool, the neighbours come from a shortlist, except in a run that began without one."""

import gzip
import json
import random

import pytest
from rapidfuzz.distance import Levenshtein
from support.jobs import lines, succeed
from support.tiny import save_tiny, write_records

from tpnll.perturb import LARGE_POOL, LONG_TASK, Pool


def prose(rng, words):
    return ["".join(rng.choices("abcdefgh", k=rng.randint(2, 7))) for _ in range(words)]


def nearest(task, tasks):
    return sorted(set(tasks) - {task}, key=lambda other: (Levenshtein.distance(task, other), other))[:10]


@pytest.mark.parametrize("seed", range(3))
def test_the_shortlist_finds_the_true_neighbours_among_versions_of_some_texts(seed):
    rng, tasks = random.Random(seed), []
    for text in (prose(rng, 200) for _ in range(5)):
        tasks += [" ".join(word if rng.random() > 0.05 else "new" for word in text) for _ in range(25)]
    pool = Pool(tasks)
    assert all(len(task) > LONG_TASK and pool.nearest(task) == nearest(task, tasks) for task in tasks[::10])


@pytest.mark.parametrize(("words", "by"), [(80, "edit"), (200, "exact")])
def test_short_tasks_and_the_exact_search_use_no_shortlist(words, by):
    rng = random.Random(0)
    tasks = [" ".join(prose(rng, words)) for _ in range(120)]
    pool = Pool(tasks, by=by)
    assert all(pool.nearest(task) == nearest(task, tasks) for task in tasks[:10])


def test_a_large_pool_gives_nine_in_ten_true_neighbours_whatever_was_asked_before(data):
    with gzip.open(data / "requests/hwu64.jsonl.gz") as file:
        tasks = sorted({json.loads(line)["text"] for line in file})
    pool, again, exact, sample = Pool(tasks), Pool(reversed(tasks)), Pool(tasks, by="exact"), tasks[::200]
    found = sum(len({*pool.nearest(task)} & {*exact.nearest(task)}) for task in sample)
    assert len(tasks) > LARGE_POOL and 0.9 < found / (10 * len(sample)) < 1
    assert all(again.nearest(task) == pool.nearest(task) for task in reversed(sample))


def test_a_run_of_the_first_release_keeps_its_exact_neighbours(tmp_path):
    rng = random.Random(0)
    turns = [[("user", " ".join(prose(rng, 130))), ("assistant", "<action>look</action>")] for _ in range(80)]
    data = write_records(tmp_path / "log.jsonl", [[{"role": r, "content": c} for r, c in some] for some in turns])
    command = f"train_sft.py --model {save_tiny(tmp_path / 'm')} --data {data} --out {tmp_path}/run --resume"
    succeed(f"{command} --max-steps 2 --neighbours-by exact")

    path = tmp_path / "run/run.json"
    record = json.loads(path.read_text())
    record["settings"]["neighbours_by"] = "edit"
    path.write_text(json.dumps(record))
    del record["settings"]["objective"]
    path.write_text(json.dumps(record))
    for updates in 3, 4:
        assert f"after update {updates - 1}" in succeed(f"{command} --max-steps {updates}")
    drawn = {}
    for by in "edit", "exact":
        succeed(f"{command} --max-steps 4 --neighbours-by {by} --out {tmp_path}/{by}")
        drawn[by] = lines(tmp_path / by, "swaps")
    assert lines(tmp_path / "run", "swaps") == drawn["exact"] and drawn["exact"][4:] != drawn["edit"][4:]

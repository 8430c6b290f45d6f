"""Fuzz the trajectory reader: damaged files must give sound episodes or a UserError, and soon.

python -m experiments.benchmarks.fuzz_reader FOLDER_OF_SAMPLES [SECONDS]
"""

import contextlib
import copy
import gzip
import io
import json
import random
import signal
import sys
import tempfile
import time
import traceback
from itertools import count, islice
from pathlib import Path
from typing import Any

from tpnll.cli import UserError
from tpnll.logs.records import read_records
from tpnll.logs.trajectories import read_episodes

KEYS = """messages role content from value text type loss weight tool_calls function name arguments id tool_call_id
tools task prompt completion instruction input history system step env_id admissible reasoning_content data""".split()  # noqa: SIM905
TEXTS = """user|assistant|tool|system|function_call|tool_result|tool_use|OK|.| |\n|\n> |\n> think: |\nAction: |İ|\ud800|
Observation: |\nTask: |Your task is to: |\nYour task is to: put a mug in safe.\n|Instruction: [SEP] |\nExample:\n|
Here is the task.|your current observation is|Prior to this step|</think>|<action>|[INST]|[/INST]|[{|{}|'""".split("|")  # noqa: SIM905
TEXTS += ["<|im_start|>user\n", "<|im_end|><|im_start|>assistant\n", "<|im_end|>", "<|im_start|>tool\n"]


def junk(rng: random.Random) -> Any:
    text = "".join(rng.choices(TEXTS, k=rng.choice([1, 1, 3, 12])))
    return rng.choice(
        [text, text, text, None, True, 0, 1, 0.5, float("nan"), "", [], {}, [text], {rng.choice(KEYS): text}]
    )


def mutated(value: Any, rng: random.Random) -> Any:
    if isinstance(value, str) and rng.random() < 0.8:
        at = rng.choice([0, len(value), rng.randint(0, len(value))])
        return value[:at] + "".join(rng.choices(TEXTS, k=rng.randint(0, 6))) + value[at + rng.choice([0, 0, 9, 9999]) :]
    if not (value and isinstance(value, list | dict)) or rng.random() < 0.04:
        return rng.choice([junk(rng), junk(rng), [value], {rng.choice(KEYS): value}])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.75:
        value[key] = mutated(value[key], rng)
        return value
    moved = value.pop(key) if rng.random() < 0.5 else copy.deepcopy(value[key])
    if isinstance(value, dict):
        value[rng.choice(KEYS)] = rng.choice([moved, junk(rng)])
    else:
        value.insert(rng.randint(0, len(value)), moved)
    return value


def damaged(records: list[Any], binaries: list[bytes], rng: random.Random) -> bytes:
    chosen = copy.deepcopy(rng.choices(records, k=rng.randint(1, 2)))
    for _ in range(rng.randint(1, 12)):
        chosen[0] = mutated(chosen[0], rng)
    text = rng.choice([json.dumps(chosen), "\n".join(json.dumps(r, indent=rng.choice([None, 1])) for r in chosen)])
    content = text.encode(rng.choice(["utf-8", "utf-16"]))
    if rng.random() < 0.8:
        return content
    content = rng.choice([content, gzip.compress(content, 1), *binaries])
    at, size = rng.randrange(len(content)), rng.randint(1, 3)
    return content[:at] + rng.randbytes(size) + content[at + rng.choice([size, size, size, 1 << 30]) :]


def check(path: Path, rng: random.Random) -> None:
    pattern = rng.choice([None] * 7 + ["(?i)task.*?: (.*)", r"(a)?\w+"])
    for episode in read_episodes(path, pattern, skip_bad=rng.random() < 0.3):
        assert episode.task.strip() and len(episode.actions) == len(episode.steps) > 0
        assert all(any(message.spans_of("task") for message in step.prompt) for step in episode.steps)
        for message in episode.steps[-1].conversation:
            json.dumps(message.plain(), ensure_ascii=False).encode()
            assert all(0 <= start <= end <= len(message.content) for start, end, _ in message.spans)
            for start, end, _ in message.spans_of("task"):
                assert message.content[start:end] == episode.task and message.role != "assistant"
                assert not any(start < edge < end for span in message.spans for edge in span[:2])


def main(folder: str, seconds: str = "600") -> None:
    samples = sorted(Path(folder).iterdir())
    records = [record for sample in samples for _, record in islice(read_records(sample), 3)]
    binaries = [sample.read_bytes() for sample in samples if sample.suffix == ".parquet"]
    signal.signal(signal.SIGVTALRM, lambda *_: sys.exit("ten CPU seconds on one file"))
    deadline, refused, findings = time.monotonic() + float(seconds), 0, set()
    with tempfile.NamedTemporaryFile() as file:
        for seed in count():
            if time.monotonic() > deadline:
                break
            rng, path = random.Random(seed), Path(file.name)
            path.write_bytes(damaged(records, binaries, rng))
            signal.setitimer(signal.ITIMER_VIRTUAL, 10)
            try:
                with contextlib.redirect_stderr(io.StringIO()):
                    check(path, rng)
            except UserError:
                refused += 1
            except (Exception, SystemExit) as error:
                if (where := traceback.format_tb(error.__traceback__)[-1]) not in findings:
                    findings.add(where)
                    print(f"seed {seed}: {traceback.format_exc()}", flush=True)
    print(f"{seed} files, {refused} refused, {len(findings)} findings")
    sys.exit(bool(findings))


if __name__ == "__main__":
    main(*sys.argv[1:])

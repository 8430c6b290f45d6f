"""Whether a run folder can be resumed. Nothing here changes it."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tpnll.cli import UserError, option, warn
from tpnll.files import digest, read_json, verify
from tpnll.lm import models

# A resumed run may change these: they leave its result alone, or the hashes stand for them.
FREE = {
    *("out", "resume", "save_every", "eval_every", "keep", "tensorboard", "fsdp", "micro_tokens", "checkpointing"),
    *("model", "ref", "chat_template", "data", "reader", "pool", "pairs", "dry_run", "timeout", "workers"),
    *("eval_data", "tools", "probes", "teacher_url", "reuse", "neighbours_by"),
}
LENGTH = {"max_steps", "epochs"}  # a finished run may raise these
TOKENIZER = "tokenizer or chat template"


def tokenizer_hash(tokenizer: Any) -> str:
    """Of what it does, and not of its files, which differ by the version that saved them."""
    sample = tokenizer.encode(f"{tokenizer.chat_template} Été, 2 × 蘋果.\n\n  Done", add_special_tokens=False)
    return digest([tokenizer.chat_template, sorted(tokenizer.get_vocab().items()), tokenizer.eos_token, sample])


def drew_exactly(folder: Path) -> bool:
    """Whether this run's neighbours came from no shortlist. The first release, which had no --objective, used none."""
    flags = read_json(folder / "run.json")["settings"] if (folder / "run.json").exists() else {}
    is_early = "objective" not in flags and not flags.get("pairs")
    return flags.get("neighbours_by") in (["exact", "edit"] if is_early else ["exact"])


def last_saved(folder: Path) -> int:
    return max((int(path.name[5:]) for path in models.checkpoints(folder)), default=0)


def log_lines(path: Path) -> Iterator[tuple[int, str]]:
    """A log's lines with their steps. A line without its newline was cut short by a kill."""
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else [], 1):
        try:
            if line.endswith(b"\n"):
                yield int(json.loads(line)["step"]), line.decode()
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} line {number} is damaged. Delete that line, and resume.") from error


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except Exception as error:  # tokenizers has no type for its errors
        raise UserError(f"{path} is missing or damaged ({error!r:.200}). Restore it from a copy.") from error


def check_files(folder: Path, logs: list[Path]) -> None:
    """The newest checkpoint must be the last that was saved, and whole."""
    record, done = read_json(folder / "run.json"), last_saved(folder)
    latest = folder / f"step-{done:06}"
    logged = {path.name: [step for step, _ in log_lines(path)] for path in logs}
    saved = record.get("saved")
    if saved is None:  # the first release did not note it. A kill during its last save would have left a draft.
        last = max(logged["metrics.jsonl"], default=0)
        saved = last if _reached_its_end(record["settings"], folder) and not any(folder.glob(".step-*")) else done
    if saved > done:
        raise UserError(
            f"{folder} had saved update {saved}, but its newest checkpoint is now of update {done}. Put "
            f"step-{saved:06} back, or start a new run in another --out."
        )
    if done:
        verify(latest, everything=True)
    if done and record["settings"]["lora_rank"]:
        with _reading(latest / "adapter_config.json") as path:
            json.loads(path.read_text())
    if lost := set(range(1, done + 1)) - set(logged["metrics.jsonl"]):
        warn(
            f"{folder / 'metrics.jsonl'} has lost the lines of {len(lost)} updates. The checkpoint does not need them."
        )


def _reached_its_end(flags: dict[str, Any], folder: Path) -> bool:
    """Whether the log ends at the run's last update, which alone has the final learning rate."""
    rates = [json.loads(line)["lr"] for _, line in log_lines(folder / "metrics.jsonl")]
    return bool(rates) and math.isclose(rates[-1], flags["lr"] * flags["final_lr"]) and flags["final_lr"] < 1


def check_flags(
    folder: Path, flags: dict[str, Any], hashes_after: Callable[[int], dict[str, str]], updates: int, stride: int
) -> None:
    """The run must be the same one, or a longer one if it has finished."""
    record, done = read_json(folder / "run.json"), last_saved(folder)
    changed = {name: old for name, old in record["settings"].items() if name not in FREE and old != flags.get(name)}
    had_finished = done == record.get("updates", record["settings"]["max_steps"] or done)
    if changed and changed.keys() <= LENGTH and had_finished and updates > done > 0 and done % stride == 0:
        changed, updates = {}, done
    problems = [f"{option(name)} was {old} and is {flags.get(name)}" for name, old in changed.items()]

    stored, hashes = record["hashes"], hashes_after(updates)
    if TOKENIZER not in stored and done:  # the first release did not hash it, but saved it
        with _reading(folder / f"step-{done:06}") as path:
            stored[TOKENIZER] = tokenizer_hash(AutoTokenizer.from_pretrained(path, trust_remote_code=False))
    different = [f"the {name} changed" for name, value in stored.items() if value != hashes.get(name)]
    if problems := problems or different[:1]:
        raise UserError(f"Cannot resume {folder}: {'; '.join(problems)}. Undo that, or choose another --out.")

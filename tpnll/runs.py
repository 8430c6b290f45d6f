"""What is stored on disk: the run folder with its settings, logs and checkpoints, and how a run stops and continues."""

import fcntl
import json
import math
import os
import shutil
import sys
import time
import zlib
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from typing import Any, Self, TypeVar

from safetensors import SafetensorError

import tpnll
from tpnll import ranks
from tpnll.cli import UserError, cache_folder, digest, flag, masked, need, option, progress, public_url, say, warn
from tpnll.episodes import files_of
from tpnll.tokens import Example, Source, tokenizer_hash

FORMAT = 1  # of run folders, caches, recordings and reports
CHECKSUMS = "checksums.json"
NOTE = "tpnll.json"  # a checkpoint's style and precision. At step 0 it names the starting model, and has no weights.
SWAPS = "swaps.jsonl"
REQUESTS = "written-requests.jsonl"
DATA_HASH, TOKENIZER = "data (--data)", "tokenizer or chat template"
# A resumed run may change these: they leave its result alone, or the hashes stand for them.
FREE = {
    *("out", "resume", "save_every", "eval_every", "keep", "tensorboard", "fsdp", "micro_tokens", "checkpointing"),
    *("model", "ref", "chat_template", "data", "reader", "pool", "pairs", "dry_run", "timeout", "workers"),
    *("eval_data", "tools", "probes", "teacher_url", "writer_url", "reuse"),
    *("api", "concurrency", "retries"),
}
LENGTH = {"max_steps", "epochs"}  # a finished run may raise these
INHERITED = "lr", "lam", "uncalled", "decisive_only", "neighbours_by", "swap"  # whose defaults differ by release
FULL_LR, RELABEL_LR = 1e-5, 8e-6  # on all weights of a wide model. At 1e-5, relabel's loss had a spike.


@dataclass(frozen=True)
class Output:
    """The run folder."""

    out: str = flag("ckpt", "where the run is written")
    resume: bool = flag(False, "continue the run in --out, or start it if there is none")
    save_every: int | None = flag(None, "updates between checkpoints (default: half the run, at most 200)", low=1)
    keep: int | None = flag(None, "keep only this many of the newest checkpoints (default: all)", low=1)
    eval_every: int | None = flag(None, "updates between evaluations (default: --save-every)", low=1)
    tensorboard: bool = flag(False, "also write the metrics for TensorBoard, under --out")


S = TypeVar("S", bound=Output)


def read_json(path: Path) -> dict[str, Any]:
    """One of a run's own files."""
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
        version = int(value["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, from a newer tpnll. Upgrade to open it.")
    return value


def json_line(row: dict[str, Any]) -> str:
    """JSON that people can read, that holds no key, and that cannot drive a terminal."""
    line = json.dumps(masked(row), ensure_ascii=False)
    return line if line.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line)


def write_whole(path: Path, text: str) -> None:
    """Write a hidden draft, and then rename it."""
    draft = path.with_name(f".{path.name}.{os.environ.get('RANK', 0)}.{os.getpid()}.draft")
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def refuse_overwriting(outputs: Iterable[Path], inputs: Iterable[str | None]) -> None:
    """No output may be a file that the command reads, alone or as part of a folder."""
    read = [Path(name).resolve() for name in inputs if name]
    for path in filter(Path.exists, outputs):
        if any(path.resolve().is_relative_to(one) for one in read):
            raise UserError(f"{path} is one of this command's inputs, and would be replaced. Choose another --out.")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a file, or a folder that exists, against other processes. The lock ends with the process."""
    with (path / ".lock" if path.is_dir() else path).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is writing to {path}. Stop it, or choose another --out.") from None
        yield


def write_checksums(folder: Path) -> None:
    """Of a checkpoint's files, except an adapter's config, which is rewritten when its base model moves."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != "adapter_config.json"]
    names = sorted(str(path.relative_to(folder)) for path in paths)
    write_whole(folder / CHECKSUMS, json.dumps({"format": FORMAT, "crc32": _checksums(folder, names)}, indent=2) + "\n")


def verify(folder: Path, everything: bool = False) -> None:
    """Refuse a checkpoint whose weights have changed since `write_checksums`. One without checksums passes.

    `everything` adds its other files, and the optimiser's state unless that has been deleted.
    """
    if not (folder / CHECKSUMS).exists():
        return
    stored = read_json(folder / CHECKSUMS)["crc32"]
    if everything:
        names = [name for name in stored if (folder / name).parent.is_dir()]
    else:
        names = [name for name in stored if name.endswith(".safetensors") and "/" not in name]
    for name, found in _checksums(folder, names).items():
        if found != stored[name]:
            raise UserError(
                f"{folder / name} is missing or damaged. Restore it from a copy. "
                f"If you changed it on purpose, delete {CHECKSUMS} beside it."
            )


def _checksums(folder: Path, names: list[str]) -> dict[str, int | None]:
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(crc32, (folder / name for name in names)), strict=True))


def crc32(path: Path) -> int | None:
    if not path.is_file():
        return None
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    return sorted((path for path in run.glob("step-*") if path.name[5:].isdigit()), key=lambda path: int(path.name[5:]))


Scores = dict[int, tuple[float, float]]  # for each step of an episode, its vanilla and its swapped NLL


class ReferenceCache:
    """The reference's NLLs: a file for each episode, under a hash of the weights, the arithmetic and the tokens."""

    def __init__(self, fingerprint: str, precision: str) -> None:
        self.folder = cache_folder() / "reference" / digest([FORMAT, fingerprint, precision, ranks.device().type])

    def _path(self, steps: list[Example]) -> Path:
        return self.folder / digest([s.step, s.prompt, s.swapped, s.reply, s.span.start, s.span.stop] for s in steps)

    def read(self, steps: list[Example]) -> Scores | None:
        """None if the entry is missing or damaged."""
        if not steps:
            return {}
        try:
            check, rows = json.loads(self._path(steps).read_text())
        except (OSError, ValueError, TypeError):
            return None
        return {step: (vanilla, swapped) for step, vanilla, swapped in rows} if check == digest(rows) else None

    def write(self, steps: list[Example], scores: Scores) -> None:
        rows = [[step, *pair] for step, pair in scores.items()]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_whole(self._path(steps), json.dumps([digest(rows), rows]))
        except OSError as error:
            raise UserError(f"Cannot write the reference cache: {error}. Make room, or set TPNLL_CACHE.") from error


# Whether a run folder can be resumed. Nothing here changes it.


def stored_run(output: Output) -> dict[str, Any]:
    """The run.json of a run that is resumed, or nothing."""
    folder = Path(output.out)
    if not (output.resume and (folder / "run.json").exists()):
        return {}
    return upgrade(read_json(folder / "run.json"), folder)


def upgrade(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The run.json of any release, as today's would be. swaps/upgrades.py converts their swaps."""
    settings, hashes, done = record["settings"], record["hashes"], last_saved(folder)
    if "env" not in settings:
        if "objective" not in settings and not settings.get("pairs") and settings["neighbours_by"] == "edit":
            settings["neighbours_by"] = "exact"  # there was no shortlist
        record["settings"] = {"uncalled": 0.0, "decisive_only": True} | settings
        hashes.pop("replacements (--pool, --pairs)", None)
        hashes.pop("swaps or their labels (--probes, --teacher)", None)
    if "saved" not in record:  # only the last update has the final rate. A kill during its save would leave a draft.
        logged = [json.loads(line) for _, line in log_lines(folder / "metrics.jsonl")]
        ended = logged and math.isclose(logged[-1]["lr"], settings["lr"] * settings["final_lr"])
        ended = ended and settings["final_lr"] < 1 and not any(folder.glob(".step-*"))
        record["saved"] = logged[-1]["step"] if ended else done
    if TOKENIZER not in hashes and done:
        from transformers import AutoTokenizer

        with _reading(folder / f"step-{done:06}") as path:
            hashes[TOKENIZER] = tokenizer_hash(AutoTokenizer.from_pretrained(path, trust_remote_code=False))
    return {"updates": settings["max_steps"] or done} | record


def resumed(given: S) -> S:
    """The settings that a command stands for. A resumed run's own are the defaults, and few of them may change."""
    stored = stored_run(given).get("settings", {})
    left_out = [name for name in INHERITED if name in stored and getattr(given, name) == getattr(type(given), name)]
    settings = replace(given, **{name: stored[name] for name in left_out})
    refuse_changes(Path(given.out), changes(stored, _portable(asdict(settings)), stored.keys() - FREE - LENGTH))
    return settings


def changes(before: dict[str, Any], now: dict[str, Any], names: Container[str]) -> list[str]:
    changed = [name for name in before if name in names and before[name] != now.get(name)]
    return [f"{option(name)} was {before[name]} and is {now.get(name)}" for name in changed]


def refuse_changes(folder: Path, problems: list[str]) -> None:
    if problems:
        raise UserError(f"Cannot resume {folder}: {'; '.join(problems)}. Undo that, or choose another --out.")


def read_swaps(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The lines of a run's swaps.jsonl, with their places. A GRPO run has none, nor has one of the first release."""
    path = folder / SWAPS
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            row = json.loads(line)
            itemgetter("digest", "task", "replacement", "edits", "step", "label", "dropped", "validation")(row)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} line {number} is damaged. Restore the file from a copy, or delete it.") from error
        yield f"{path} line {number}", row


def last_saved(folder: Path) -> int:
    return max((int(path.name[5:]) for path in checkpoints(folder)), default=0)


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


def check_files(folder: Path, record: dict[str, Any], logs: Iterable[Path]) -> None:
    """The newest checkpoint must be the last that was saved, and whole."""
    saved, done = record["saved"], last_saved(folder)
    latest = folder / f"step-{done:06}"
    logged = {path.name: [step for step, _ in log_lines(path)] for path in logs}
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
    lost = set(range(1, done + 1)) - set(logged["metrics.jsonl"])
    if lost:
        warn(
            f"{folder / 'metrics.jsonl'} has lost the lines of {len(lost)} updates. The checkpoint does not need them."
        )


# The run


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(s in str(error) for s in ("out of memory", "allocate memory"))


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):  # tokenizers has no type
            raise
        raise UserError(
            f"Cannot write to {folder}: {error}. Earlier checkpoints are whole. Make room, and add --resume."
        ) from error


def _prune(folder: Path, keep: int | None) -> None:
    trained = [path for path in checkpoints(folder) if int(path.name[5:])]
    for path in trained[:-1]:
        shutil.rmtree(path / "optimizer", ignore_errors=True)
    for path in trained[:-keep] if keep else []:
        shutil.rmtree(path.rename(path.with_name(f".{path.name}")))  # hidden first, so that none is seen in part


def _update_json(path: Path, fields: dict[str, Any]) -> None:
    """An old checkpoint that is gone or damaged does not stop the run."""
    with suppress(FileNotFoundError, ValueError):
        before = json.loads(path.read_text())
        if before != before | fields:
            write_whole(path, json.dumps(before | fields, indent=2) + "\n")


def _portable(flags: dict[str, Any]) -> dict[str, Any]:
    """With nothing that may hold a key, and with whole paths, since the diagnosis may run from another folder."""
    flags = {name: value for name, value in flags.items() if name not in ("header", "extra_body")}
    for name in ("data", "eval_data"):
        files = [str(Path(path).resolve()) + (f":{n}" if n > 1 else "") for path, n in files_of(flags.get(name))]
        if files:
            flags[name] = files if files[1:] else files[0]
    if isinstance(flags.get("exclude"), tuple):
        flags["exclude"] = ",".join(flags["exclude"])
    for name in ("env", "reader", "tools"):
        if flags.get(name) and Path(flags[name]).is_file():
            flags[name] = str(Path(flags[name]).resolve())
    for name in ("teacher_url", "writer_url"):
        if flags.get(name):
            flags[name] = public_url(flags[name])
    return flags


class Run:
    """A run of `updates` updates. It can be saved only every `stride` of them, where one batch serves that many.

    `flags` go into run.json, and say where and how often to save. `hashes` are what a resumed run must find
    unchanged. `logs` names the JSON Lines files that it writes.
    """

    def __init__(
        self,
        flags: dict[str, Any],
        source: Source,
        updates: int,
        hashes: dict[str, str],
        logs: Iterable[str],
        stride: int = 1,
    ) -> None:
        self.flags: dict[str, Any] = _portable(flags) | {"model": source.name}
        self.folder, self.source, self.total, self.stride = Path(flags["out"]), source, updates, stride
        self.hashes = hashes | {TOKENIZER: tokenizer_hash(source.template.tokenizer)}
        self.logs = {name: self.folder / f"{name}.jsonl" for name in logs}
        wanted = flags["save_every"] or min(200, math.ceil(updates / 2))
        self.save_every = math.ceil(wanted / stride) * stride
        self.eval_every = flags["eval_every"] or self.save_every
        self.board: Any = None
        self.skips = 0

    @contextmanager
    def open(self) -> Iterator[Self]:
        """Hold the run folder. A signal saves the last whole update, and other faults say how to fix them."""
        with ExitStack() as self.stack:
            with ranks.together():
                if ranks.RANK == 0:
                    self._claim()
            self.done = self.saved = last_saved(self.folder)
            evaluations = log_lines(self.logs["eval"]) if "eval" in self.logs else ()
            self.evaluated = {step for step, _ in evaluations if step <= self.done}
            if len(set(ranks.gather((self.done, (self.folder / "run.json").exists())))) > 1:
                raise UserError(
                    f"The ranks see different folders at {self.folder}. Give an --out that every node shares."
                )
            self.stack.enter_context(ranks.signals_deferred())
            try:
                yield self
            except ranks.Stopped:
                self.save()
                say(f"Stopped after update {self.done}. Run the same command with --resume to continue.")
                raise
            except Exception as error:
                ranks.leave()
                self._explain(error)
                raise

    def _claim(self) -> None:
        """Lock the folder, and check that it is new or this run's. An existing run is not changed before `attach`."""
        with _writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.stack.enter_context(locked(self.folder))
        outputs = [*self.logs.values(), self.folder / SWAPS, self.folder / REQUESTS]
        taken = [*filter(Path.exists, outputs), *self.folder.glob("step-*"), *self.folder.glob(".step-*")]
        inputs = [path for name in ("data", "eval_data") for path, _ in files_of(self.flags.get(name))]
        inputs += [self.flags.get(name, "") for name in ("pool", "pairs", "probes", "tools")]
        refuse_overwriting(outputs, inputs)
        if (self.folder / "run.json").exists():
            if not self.flags["resume"]:
                raise UserError(f"{self.folder} holds a run. Add --resume to continue it, or choose another --out.")
            record = upgrade(read_json(self.folder / "run.json"), self.folder)
            check_files(self.folder, record, self.logs.values())
            self._check_same_run(record)
        elif taken:
            raise UserError(f"{self.folder} holds {taken[0].name}, but no run.json. Choose another --out.")
        else:
            with _writing(self.folder):
                self._write_record(saved=0)

    def _check_same_run(self, record: dict[str, Any]) -> None:
        """It must be the same one, or a longer one if it has finished."""
        done = last_saved(self.folder)
        if not (self.total > done == record["updates"] > 0 and done % self.stride == 0):
            refuse_changes(self.folder, changes(record["settings"], self.flags, LENGTH))
        different = [name for name, value in record["hashes"].items() if value != self.hashes.get(name)]
        refuse_changes(self.folder, [f"the {name} changed" for name in different[:1]])

    def _write_record(self, saved: int) -> None:
        versions = {"tpnll": tpnll.__version__} | {name: version(name) for name in ("torch", "transformers")}
        record = {"format": FORMAT, "settings": self.flags, "hashes": self.hashes, "versions": versions}
        record |= {"updates": self.total, "saved": saved}
        write_whole(self.folder / "run.json", json.dumps(record, indent=2) + "\n")

    def _tidy(self) -> None:
        """Clear away what came after the last checkpoint, and point the checkpoints at where the model is now."""
        with ranks.together(), _writing(self.folder):
            if ranks.RANK:
                return
            self._write_record(self.done)
            for draft in self.folder.glob(".*.[0-9]*.[0-9]*.draft"):  # of `write_whole`
                draft.unlink()
            for draft in self.folder.glob(".step-*"):
                shutil.rmtree(draft)
            _prune(self.folder, self.flags["keep"])
            for path in filter(Path.exists, self.logs.values()):
                write_whole(path, "".join(line for step, line in log_lines(path) if step <= self.done))
            start = {"weights": self.source.weights, "adapter": self.source.adapter}
            _update_json(self.folder / "step-000000" / NOTE, start)
            for path in self.folder.glob("step-*/adapter_config.json"):
                _update_json(path, {"base_model_name_or_path": self.source.weights})

    def _explain(self, error: Exception) -> None:
        if is_out_of_memory(error):
            workers = " or, if it struck in generation, --workers," if "workers" in self.flags else ""
            raise UserError(
                f"Out of memory. Lower --micro-tokens (now {self.flags['micro_tokens']}){workers} and add --resume. If "
                "that is not enough, use --fsdp on more ranks, or start again with --lora-rank or --prompt window."
            ) from error
        if isinstance(error, RuntimeError) and "gloo/transport" in str(error):
            sys.exit(f"error: Lost contact with another rank. See its output, and add --resume.\n{error}")

    def is_finished(self) -> bool:
        finished = self.done == self.total and not self.evaluation_is_due()
        if finished:
            self._tidy()
            say(f"{self.folder} has all its {self.total} updates. Nothing is left to do, unless you raise --max-steps.")
        return finished

    @property
    def latest(self) -> Path:
        return self.folder / f"step-{self.done:06}"

    def latest_source(self) -> Source:
        """The weights to continue from."""
        if not self.done:
            return self.source
        name = str(self.latest)
        if self.flags["lora_rank"]:
            return replace(self.source, name=name, adapter=name)
        return replace(self.source, name=name, weights=name, adapter=None)

    def attach(self, model: Any, optimizer: Any) -> None:
        """Take what is to be saved. A resumed run's optimiser gets its state back, and a new run its step 0."""
        self.model, self.optimizer = model, optimizer
        if self.done:
            with ranks.together():
                self._restore_optimizer()
            say(f"Resuming after update {self.done}.")
        self._tidy()
        if not self.done:
            self._write_checkpoint()
        for _, line in log_lines(self.folder / "metrics.jsonl"):
            self.skips = self.skips + 1 if json.loads(line).get("skipped") else 0
        if self.flags["tensorboard"] and ranks.RANK == 0:
            writer = need("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = self.stack.enter_context(writer(self.folder / "tensorboard", purge_step=self.done + 1))

    def write_rows(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        """Before the first update, so that a resumed run and the diagnosis know what the run trains on."""
        with ranks.together(), _writing(self.folder):
            text = "".join(json_line(row) + "\n" for row in rows) if ranks.RANK == 0 else ""
            if text:
                write_whole(self.folder / name, text)

    def _restore_optimizer(self) -> None:
        try:
            self.model.restore_optimizer(self.optimizer, self.latest / "optimizer")
        except (IndexError, KeyError, RuntimeError, SafetensorError) as error:
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"{self.latest}/optimizer is missing or damaged ({error}). Restore it, or put back a later checkpoint. "
                f"Otherwise start a new run with --model {self.latest} and the first run's model as --ref."
            ) from error

    def remaining(self) -> Iterator[int]:
        """The numbers of the updates that are left, from 1."""
        self.first, self.seconds = self.done, 0.0
        for update in progress(range(self.done + 1, self.total + 1), "training", self.total - self.done, lines=False):
            self.started, self.model.scorer.tokens = time.perf_counter(), 0
            yield update
        say(f"Done: {self.latest}")

    def save_is_due(self) -> bool:
        return self.done % self.save_every == 0 or self.done == self.total

    def evaluation_is_due(self) -> bool:
        is_time = self.done % self.eval_every == 0 or self.done == self.total
        return is_time and "eval" in self.logs and self.done not in self.evaluated

    def log_evaluation(self, scores: dict[str, Any]) -> None:
        self.append("eval", {"step": self.done} | scores)
        say(f"evaluation after update {self.done}: {_brief(scores)}")

    def log(self, metrics: dict[str, Any], outcome: dict[str, Any]) -> None:
        """Record the current update as done: what was measured before it, and what the optimiser did."""
        update, seconds = self.done + 1, time.perf_counter() - self.started
        tokens, memory = zip(*ranks.gather((self.model.scorer.tokens, self.model.peak_memory())), strict=True)
        self.seconds += seconds
        self.skips = self.skips + 1 if outcome.get("skipped") else 0
        if self.skips:
            warn(f"The loss or the gradient of update {update} is not finite, so the weights stay as they were.")
        cost = {"tokens": sum(tokens), "seconds": seconds, "peak_gb": max(memory)}
        self.append("metrics", {"step": update} | metrics | outcome | cost)
        left = timedelta(seconds=round(self.seconds / (update - self.first) * (self.total - update)))
        speed = f"{sum(tokens) / seconds:.0f} tokens/s  {max(memory):.1f} GB  {left} left"
        say(f"{update}/{self.total}  {_brief(metrics)}  {speed}")
        if self.skips >= 3:
            raise UserError("Three updates in a row were not finite. Start again with a lower --lr.")
        self.done = update
        ranks.stop_postponed = update % self.stride > 0 and update < self.total

    def append(self, log: str, record: dict[str, Any]) -> None:
        if ranks.RANK == 0:
            record = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in record.items()}
            with _writing(self.folder), self.logs[log].open("a") as file:
                file.write(json.dumps(masked(record)) + "\n")
            for name, value in record.items():
                if self.board and isinstance(value, int | float) and name != "step" and log != "rollouts":
                    self.board.add_scalar(f"{log}/{name}", value, record["step"])

    def save(self) -> None:
        if self.done > self.saved:
            if self.model.has_diverged():
                raise UserError(
                    f"The weights diverged by update {self.done}, and are not saved. Start again with a lower --lr."
                )
            self._write_checkpoint()
            self.saved = self.done

    def _write_checkpoint(self) -> None:
        """Write a hidden folder, then rename it. What it makes needless goes only after that."""
        final, draft = self.latest, self.folder / f".step-{self.done:06}"
        note: dict[str, Any] = {"format": FORMAT, "style": asdict(self.source.style)}
        if self.done:
            note["precision"] = self.model.precision
        else:
            note |= {"weights": self.source.weights, "adapter": self.source.adapter, "precision": self.source.precision}
        try:
            with ranks.together(), _writing(self.folder):
                if self.done:
                    self.model.save(draft)
                    self.model.save_optimizer(self.optimizer, draft / "optimizer")
                if ranks.RANK == 0:
                    self.source.template.tokenizer.save_pretrained(draft)
                    (draft / NOTE).write_text(json.dumps(note, indent=2) + "\n")
            with ranks.together(), _writing(self.folder):
                if ranks.RANK == 0 and not final.exists():
                    if self.done:
                        write_checksums(draft)
                    for path in [*draft.rglob("*"), draft, *self.folder.glob("*.jsonl")]:
                        sync(path)
                    draft.rename(final)
                    sync(self.folder)
                    self._write_record(self.done)
                    _prune(self.folder, self.flags["keep"])
        finally:
            if ranks.RANK == 0:
                shutil.rmtree(draft, ignore_errors=True)


def _brief(metrics: dict[str, Any]) -> str:
    """The numbers, without the counts that are 0."""
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    return "  ".join(f"{name} {value:.4g}" for name, value in numbers.items() if value or isinstance(value, float))

"""The run folder: its settings, metrics and checkpoints, and how a run stops and continues."""

import json
import math
import resource
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError

import tpnll
from tpnll import ranks, stopping
from tpnll.cli import UserError, masked, need, progress, public_url, say, warn
from tpnll.data.sources import files_of, with_copies
from tpnll.data.trained import SWAPS
from tpnll.envs import BUILT_IN
from tpnll.files import FORMAT, json_line, locked, refuse_overwriting, sync, write_checksums, write_output, write_whole
from tpnll.lm import models
from tpnll.training import resuming
from tpnll.training.optimizer import Optimizer
from tpnll.training.parallel import Model


def _out_of_memory(error: Exception) -> bool:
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
    trained = [path for path in models.checkpoints(folder) if int(path.name[5:])]
    for path in trained[:-1]:
        shutil.rmtree(path / "optimizer", ignore_errors=True)
    for path in trained[:-keep] if keep else []:
        shutil.rmtree(path.rename(path.with_name(f".{path.name}")))  # hidden first, so that none is seen in part


def _update_json(path: Path, fields: dict[str, Any]) -> None:
    """An old checkpoint that is gone or damaged does not stop the run."""
    with suppress(FileNotFoundError, ValueError):
        if (before := json.loads(path.read_text())) != before | fields:
            write_whole(path, json.dumps(before | fields, indent=2) + "\n")


class Run:
    """A run of `updates` updates. It can be saved only every `stride` of them, where one batch serves that many.

    `flags` go into run.json, and say where and how often to save. A resumed run must find the `hashes` unchanged.
    `hashes_after(n)` gives those that depend on the run's length, as they would be if it ended after n updates.
    """

    def __init__(
        self,
        flags: dict[str, Any],
        source: models.Source,
        updates: int,
        hashes: dict[str, str],
        stride: int = 1,
        hashes_after: Callable[[int], dict[str, str]] = lambda _: {},
        logs: Iterable[str] = ("metrics", "eval"),
    ) -> None:
        self.flags: dict[str, Any] = flags | {"model": source.name}
        self.logs = [Path(flags["out"], f"{name}.jsonl") for name in logs]
        if flags.get("teacher_url"):
            self.flags["teacher_url"] = public_url(flags["teacher_url"])
        for name in ("data", "eval_data"):  # the diagnosis may run from another folder
            if files := [with_copies(str(Path(path).resolve()), n) for path, n in files_of(flags.get(name))]:
                self.flags[name] = files if files[1:] else files[0]
        for name in ("env", "reader", "tools"):
            if flags.get(name) and flags[name] not in BUILT_IN and Path(flags[name]).exists():
                self.flags[name] = str(Path(flags[name]).resolve())
        hashes = hashes | {resuming.TOKENIZER: resuming.tokenizer_hash(source.template.tokenizer)}
        self.source, self.hashes_after = source, lambda updates: hashes | hashes_after(updates)
        self.folder, self.total, self.stride = Path(flags["out"]), updates, stride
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
            self.done = self.saved = resuming.last_saved(self.folder)
            evaluations = resuming.log_lines(self.folder / "eval.jsonl") if self.logs[1:] else ()
            self.evaluated = {step for step, _ in evaluations if step <= self.done}
            if len(set(ranks.gather((self.done, (self.folder / "run.json").exists())))) > 1:
                raise UserError(
                    f"The ranks see different folders at {self.folder}. Give an --out that every node shares."
                )
            self.stack.enter_context(stopping.deferred())
            try:
                yield self
            except stopping.Stopped:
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
        inputs = [path for name in ("data", "eval_data") for path, _ in files_of(self.flags.get(name))]
        inputs += [self.flags.get(name) for name in ("pool", "pairs", "probes", "tools")]
        refuse_overwriting([*self.logs, self.folder / SWAPS], inputs)
        if (self.folder / "run.json").exists():
            if not self.flags["resume"]:
                raise UserError(f"{self.folder} holds a run. Add --resume to continue it, or choose another --out.")
            resuming.check_files(self.folder, self.logs)
            resuming.check_flags(self.folder, self.flags, self.hashes_after, self.total, self.stride)
        elif taken := [*filter(Path.exists, self.logs), *self.folder.glob("step-*"), *self.folder.glob(".step-*")]:
            raise UserError(f"{self.folder} holds {taken[0].name}, but no run.json. Choose another --out.")
        else:
            with _writing(self.folder):
                self._write_record(saved=0)

    def _write_record(self, saved: int) -> None:
        versions = {"tpnll": tpnll.__version__} | {name: version(name) for name in ("torch", "transformers")}
        record = {"format": FORMAT, "settings": self.flags, "hashes": self.hashes, "versions": versions}
        record |= {"updates": self.total, "saved": saved}
        write_whole(self.folder / "run.json", json.dumps(record, indent=2) + "\n")

    @cached_property
    def hashes(self) -> dict[str, str]:
        return self.hashes_after(self.total)

    def _tidy(self) -> None:
        """Clear away what came after the last checkpoint, and point the checkpoints at where the model is now."""
        with ranks.together(), _writing(self.folder):
            if ranks.RANK:
                return
            self._write_record(self.done)
            for draft in self.folder.glob(".*.draft"):
                draft.unlink()
            for draft in self.folder.glob(".step-*"):
                shutil.rmtree(draft)
            _prune(self.folder, self.flags["keep"])
            for path in filter(Path.exists, self.logs):
                write_whole(path, "".join(line for step, line in resuming.log_lines(path) if step <= self.done))
            start = {"weights": self.source.weights, "adapter": self.source.adapter}
            _update_json(self.folder / "step-000000" / models.NOTE, start)
            for path in self.folder.glob("step-*/adapter_config.json"):
                _update_json(path, {"base_model_name_or_path": self.source.weights})

    def _explain(self, error: Exception) -> None:
        if _out_of_memory(error):
            workers = " or, if it struck in generation, --workers," if "workers" in self.flags else ""
            raise UserError(
                f"Out of memory. Lower --micro-tokens (now {self.flags['micro_tokens']}){workers} and add --resume. If "
                "that is not enough, use --fsdp on more ranks, or start again with --lora-rank or --prompt window."
            ) from error
        if isinstance(error, RuntimeError) and "gloo/transport" in str(error):
            sys.exit(f"error: Lost contact with another rank. See its output, and add --resume.\n{error}")

    def is_finished(self, evaluates: bool) -> bool:
        finished = self.done == self.total and (self.done in self.evaluated or not evaluates)
        if finished:
            self._tidy()
            say(f"{self.folder} has all its {self.total} updates. Nothing is left to do, unless you raise --max-steps.")
        return finished

    @property
    def latest(self) -> Path:
        return self.folder / f"step-{self.done:06}"

    def latest_source(self) -> models.Source:
        """The weights to continue from."""
        if not self.done:
            return self.source
        name = str(self.latest)
        if self.flags["lora_rank"]:
            return replace(self.source, name=name, adapter=name)
        return replace(self.source, name=name, weights=name, adapter=None)

    def attach(self, model: Model, optimizer: Optimizer) -> None:
        """Take what is to be saved. A resumed run's optimiser gets its state back, and a new run its step 0."""
        self.model, self.optimizer = model, optimizer
        if self.done:
            with ranks.together():
                self._restore_optimizer()
            say(f"Resuming after update {self.done}.")
        self._tidy()
        if not self.done:
            self._write_checkpoint()
        for _, line in resuming.log_lines(self.folder / "metrics.jsonl"):
            self.skips = self.skips + 1 if json.loads(line).get("skipped") else 0
        if self.flags["tensorboard"] and ranks.RANK == 0:
            writer = need("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = self.stack.enter_context(writer(self.folder / "tensorboard", purge_step=self.done + 1))

    def write_swaps(self, rows: Iterable[dict[str, Any]]) -> None:
        """Before the first update, so that a resumed run and the diagnosis know what the run trains on."""
        with ranks.together(), _writing(self.folder):
            if ranks.RANK == 0:
                write_output(self.folder / SWAPS, "".join(dict.fromkeys(json_line(row) + "\n" for row in rows)))

    def _restore_optimizer(self) -> None:
        try:
            self.optimizer.restore(self.latest / "optimizer")
        except (IndexError, KeyError, RuntimeError, SafetensorError) as error:
            if _out_of_memory(error):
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
        return (self.done % self.eval_every == 0 or self.done == self.total) and self.done not in self.evaluated

    def log_evaluation(self, scores: dict[str, Any]) -> None:
        self.append("eval", {"step": self.done} | scores)
        say(f"evaluation after update {self.done}: {_brief(scores)}")

    def log(self, metrics: dict[str, Any], outcome: dict[str, Any]) -> None:
        """Record the current update as done: what was measured before it, and what the optimiser did."""
        update, seconds = self.done + 1, time.perf_counter() - self.started
        tokens, memory = zip(*ranks.gather((self.model.scorer.tokens, peak_memory())), strict=True)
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
        stopping.postponed = update % self.stride > 0 and update < self.total

    def append(self, log: str, record: dict[str, Any]) -> None:
        if ranks.RANK == 0:
            record = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in record.items()}
            with _writing(self.folder), (self.folder / f"{log}.jsonl").open("a") as file:
                file.write(json.dumps(masked(record)) + "\n")
            for name, value in record.items():
                if self.board and isinstance(value, int | float) and name != "step" and log != "rollouts":
                    self.board.add_scalar(f"{log}/{name}", value, record["step"])

    def save(self) -> None:
        if self.done > self.saved:
            if self.optimizer.has_diverged():
                raise UserError(
                    f"The weights diverged by update {self.done}, and are not saved. Start again with a lower --lr."
                )
            self._write_checkpoint()
            self.saved = self.done

    def _write_checkpoint(self) -> None:
        """Write a hidden folder, then rename it. What it makes needless goes only after that."""
        final, draft = self.latest, self.folder / f".step-{self.done:06}"
        note: dict[str, Any] = {"format": FORMAT, "style": asdict(self.source.style)}
        if not self.done:
            note |= {"weights": self.source.weights, "adapter": self.source.adapter}
        try:
            with ranks.together(), _writing(self.folder):
                if self.done:
                    self.model.save(draft)
                    self.optimizer.save(draft / "optimizer")
                if ranks.RANK == 0:
                    self.source.template.tokenizer.save_pretrained(draft)
                    (draft / models.NOTE).write_text(json.dumps(note, indent=2) + "\n")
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


def peak_memory() -> float:
    """In GB: the GPU's if there is one, else this process's."""
    if ranks.device().type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _brief(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, int | float))

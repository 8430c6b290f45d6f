"""Contenders in one process, taking turns, so that a machine's changing speed meets them all alike."""

import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import torch

from tpnll import ranks
from tpnll.cli import say


@dataclass
class Entry:
    result: Any = None
    times: list[float] = field(default_factory=list)
    gigabytes: float = 0.0  # the peak, beyond what was held before
    tokens: int = 0

    @property
    def seconds(self) -> float:
        return median(self.times)


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    started, result = time.perf_counter(), call()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return result, time.perf_counter() - started


def watch_memory() -> Callable[[], float]:
    """Start afresh, and return what gives the peak growth since, in GB. Off a GPU it needs Linux and glibc."""
    ranks.release_memory()
    if ranks.device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        return lambda: (torch.cuda.max_memory_allocated() - held) / 1e9
    status = Path("/proc/self/status")
    if not status.exists():
        return lambda: float("nan")
    status.with_name("clear_refs").write_text("5")

    def peak() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1024 / 1e9

    before = peak()
    return lambda: peak() - before


def first_run(call: Callable[[], Any], models: Sequence[Any]) -> Entry:
    """A contender's result, its memory, and the tokens that it gives these models."""
    entry = Entry()

    def count(_: Any, inputs: Any) -> None:
        entry.tokens += inputs[0].numel()

    with ExitStack() as hooks:
        for model in models:
            hooks.enter_context(model.get_input_embeddings().register_forward_pre_hook(count))
        peak = watch_memory()
        entry.result, seconds = timed(call)
        entry.times, entry.gigabytes = [seconds], peak()
    return entry


def race(
    contenders: Mapping[str, Callable[[], Any]], repeats: int, models: Sequence[Any] = (), once: Collection[str] = ()
) -> list[Entry]:
    """Print a table. The first round warms up and takes the memory; only the slow contenders are timed in it."""
    entries = {}
    for name in sorted(contenders, key=lambda name: name not in once):
        entries[name] = first_run(contenders[name], models)
        say(f"{name}, first run: {entries[name].seconds:.3g} s")
    entries = {name: entries[name] for name in contenders}
    for repeat in range(repeats):
        for name in (name for name in contenders if name not in once):
            started = time.process_time()  # it shows whether another job had the cores
            entries[name].times[repeat:] = [timed(contenders[name])[1]]
            say(f"{name}: {entries[name].times[-1]:.3g} s, {time.process_time() - started:.3g} CPU s")
    first = next(iter(entries.values())).seconds
    print("\n| | Median s | Range | n | × the first row | Peak GB | Tokens |\n|---|---|---|---|---|---|---|")
    for name, entry in entries.items():
        cells = [name, f"{entry.seconds:.3g}", f"{min(entry.times):.3g}–{max(entry.times):.3g}", len(entry.times)]
        cells += [f"{entry.seconds / first:.2f}", f"{entry.gigabytes:.2f}", f"{entry.tokens:,}" if models else ""]
        print(f"| {' | '.join(map(str, cells))} |")
    print(flush=True)
    return list(entries.values())

"""The processes of a torchrun job: this one's device, meeting the others, and stopping together.

Without torchrun there is one rank. torch is imported on use, because diagnosing an endpoint does not need it.
"""

import atexit
import ctypes
import gc
import os
import platform
import re
import shutil
import signal
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tpnll.cli import UserError

T = TypeVar("T")
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@cache
def device() -> Any:
    """CUDA, MPS or the CPU. The first call joins the other ranks."""
    import torch
    import torch.distributed as dist

    if torch.cuda.is_available():
        chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if chosen.index >= torch.cuda.device_count():
            raise UserError(f"There are only {torch.cuda.device_count()} GPUs here. Lower --nproc-per-node.")
        torch.cuda.set_device(chosen)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and each decoded token has one
        check_compiler()
    else:
        chosen = torch.device("mps" if torch.backends.mps.is_available() and WORLD == 1 else "cpu")
    if chosen.type == "cpu":
        _keep_freed_memory()
    if WORLD > 1:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo", timeout=timedelta(minutes=30)
        )
        atexit.register(dist.destroy_process_group)
    return chosen


def check_compiler() -> None:
    if all(os.environ.get(switch) == "0" for switch in ("TPNLL_TRITON", "TPNLL_FLEX")):
        return
    way_around = "To do without Triton, which is slower, set TPNLL_TRITON=0 and TPNLL_FLEX=0."
    if not any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"])):
        raise UserError(f"Triton needs a C compiler, and there is none. Install gcc or name one in CC. {way_around}")
    folders = [sysconfig.get_path("include", "posix_prefix"), *os.environ.get("CPATH", "").split(os.pathsep)]
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        raise UserError(f"Triton needs Python.h in {folders[0]} or in CPATH. Install python3-dev. {way_around}")


def _keep_freed_memory() -> None:
    """glibc hands a pass's activations back to the system, and the next pass pays for every page again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mallopt, trim_threshold, most_mappings = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, -1)
        mallopt(most_mappings, 0)


def release_memory() -> None:
    """After a model is dropped, so that what it held counts as free."""
    import torch

    gc.collect()
    if torch.accelerator.is_available():
        torch.get_device_module().empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_memory() -> float:
    """The bytes that this rank can still take on its device."""
    import torch

    if device().type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if device().type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError):
        free = 1024 * _figure("/proc/meminfo", "MemAvailable:")
    with suppress(OSError, IndexError):  # a container's limit, if there is one
        free = min(free, _figure("/sys/fs/cgroup/memory.max") - _figure("/sys/fs/cgroup/memory.stat", "anon"))
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _figure(path: str, name: str = "") -> int:
    return int(re.findall(rf"^{name}\s*(\d+)", Path(path).read_text(), re.M)[0])


def leave() -> None:
    """After a fault of this rank alone: exit without closing the group, for which NCCL would wait on the others."""
    import torch.distributed as dist

    if device().type == "cuda":
        atexit.unregister(dist.destroy_process_group)


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values: list[Any] = [value] * WORLD
    if WORLD > 1:
        import torch.distributed as dist

        dist.all_gather_object(values, value, _patient_group())
    return values


@cache
def _patient_group() -> Any:
    """Ranks meet in `gather` after unequal work, such as a slow rollout or a save. A dead rank still shows at once."""
    import torch.distributed as dist

    device()
    return dist.new_group(backend="gloo", timeout=timedelta(hours=24))


def total(**values: float) -> dict[str, float]:
    """Sums over the ranks."""
    gathered = gather(values)
    return {name: sum(one.get(name, 0) for one in gathered) for name in set().union(*gathered)}


def share(items: Sequence[T], size: Callable[[T], float] = lambda _: 0) -> list[T]:
    """This rank's part. The items are dealt out largest first, there and back."""
    ordered = sorted(items, key=size, reverse=True) if WORLD > 1 else items
    return [item for i, item in enumerate(ordered) if RANK in (i % (2 * WORLD), 2 * WORLD - 1 - i % (2 * WORLD))]


@contextmanager
def together() -> Iterator[None]:
    """A barrier, at which one rank's UserError becomes everyone's."""
    failure = None
    try:
        yield
    except UserError as error:
        failure = str(error)
    for message in filter(None, gather(failure)):
        raise UserError(message)


# SIGTERM and Ctrl-C are a request, which all ranks honour at the same safe point.

_received: list[int] = []
stop_postponed = False  # set while the weights are in a state that a checkpoint could not resume from


class Stopped(SystemExit):
    """Its code is the shell's for the signal."""


@contextmanager
def signals_deferred() -> Iterator[None]:
    signals = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(number, lambda number, _: _received.append(number)) for number in signals]
    try:
        yield
    finally:
        _received.clear()
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)


def stop_requested() -> bool:
    """Whether this rank may drop what it is doing, because the next `check_stop` will stop."""
    return bool(_received) and not stop_postponed


def check_stop() -> None:
    number = max(gather(_received[0] if stop_requested() else 0))
    if number:
        raise Stopped(128 + number)

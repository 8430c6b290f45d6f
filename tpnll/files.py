"""The files that tpnll stores: the format's version, hashes, atomic writes, locks and checksums."""

import fcntl
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tpnll.cli import UserError, masked, warn

FORMAT = 1  # of run folders, caches, recordings and reports
CHECKSUMS = "checksums.json"
WRITTEN = ".written.json"  # the checksums of a folder's outputs, by which we know that nobody has edited them


def digest(values: Iterable[Any]) -> str:
    hashed = hashlib.sha256()
    for value in values:
        hashed.update(json.dumps(value).encode())
    return hashed.hexdigest()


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


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A hidden place beside `path`, in which to write it. Drafts that a killed process left there are removed."""
    for left in path.parent.glob(".tpnll-draft-*"):
        with suppress(UserError, OSError), locked(left):
            shutil.rmtree(left)
    with TemporaryDirectory(prefix=".tpnll-draft-", dir=path.parent) as hidden, locked(Path(hidden)):
        yield Path(hidden, path.name)


@contextmanager
def output(path: Path) -> Iterator[Path]:
    """A draft that then takes the place of `path`. A file there that a person wrote or edited is renamed first."""
    with drafted(path) as draft:
        yield draft
        sync(draft)
        if os.path.lexists(path) and not is_ours(path) and _crc32(path) != _crc32(draft):
            kept = path.rename(unused(path.with_stem(f"{path.stem}-kept")))
            warn(f"{path} was edited, or is not from this version of tpnll. It is kept as {kept.name}.")
        written = _written(path.parent) | {path.name: _crc32(draft)}
        draft.replace(path)
        write_whole(path.parent / WRITTEN, json.dumps(written))


def write_output(path: Path, text: str) -> None:
    with output(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")


def is_ours(path: Path) -> bool:
    """Whether a file is as `output` left it."""
    return _written(path.parent).get(path.name, "unknown") == _crc32(path)


def _written(folder: Path) -> dict[str, Any]:
    try:
        return {**json.loads((folder / WRITTEN).read_text())}
    except (OSError, ValueError, TypeError):
        return {}


def refuse_overwriting(outputs: Iterable[Path], inputs: Iterable[str | None]) -> None:
    """No output may be a file that the command reads, alone or as part of a folder."""
    read = [Path(name).resolve() for name in inputs if name]
    for path in filter(Path.exists, outputs):
        if any(path.resolve().is_relative_to(one) for one in read):
            raise UserError(f"{path} is one of this command's inputs, and would be replaced. Choose another --out.")


def unused(path: Path) -> Path:
    """This path, or the first numbered one that is free."""
    numbered = (path.with_stem(f"{path.stem}-{n}") if n > 1 else path for n in count(1))
    return next(other for other in numbered if not os.path.lexists(other))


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
        return dict(zip(names, threads.map(_crc32, (folder / name for name in names)), strict=True))


def _crc32(path: Path) -> int | None:
    if not path.is_file():
        return None
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum

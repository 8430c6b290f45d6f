"""Outputs appear whole or not at all, and replace no file that a person wrote or edited."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tpnll.cli import UserError, warn
from tpnll.runs import crc32, locked, sync, write_whole

WRITTEN = ".written.json"  # the checksums of a folder's outputs, by which we know that nobody has edited them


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
        if os.path.lexists(path) and not is_ours(path) and crc32(path) != crc32(draft):
            kept = path.rename(unused(path.with_stem(f"{path.stem}-kept")))
            warn(f"{path} was edited, or is not from this version of tpnll. It is kept as {kept.name}.")
        written = _written(path.parent) | {path.name: crc32(draft)}
        draft.replace(path)
        write_whole(path.parent / WRITTEN, json.dumps(written))


def write_output(path: Path, text: str) -> None:
    with output(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")


def is_ours(path: Path) -> bool:
    """Whether a file is as `output` left it."""
    return _written(path.parent).get(path.name, "unknown") == crc32(path)


def _written(folder: Path) -> dict[str, Any]:
    try:
        return {**json.loads((folder / WRITTEN).read_text())}
    except (OSError, ValueError, TypeError):
        return {}


def unused(path: Path) -> Path:
    """This path, or the first numbered one that is free."""
    numbered = (path.with_stem(f"{path.stem}-{n}") if n > 1 else path for n in count(1))
    return next(other for other in numbered if not os.path.lexists(other))

"""--reader: the user's own code for a shape that tpnll does not know."""

import json
import runpy
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from traceback import extract_tb
from typing import Any

from tpnll.cli import UserError, masked
from tpnll.logs.records import OnBad, Records, unreadable

CONTRACT = (
    'Its read(path) takes one file, and yields {"messages": [...]} for each episode, maybe with "tools" and "task".'
)


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Whatever a user's code raises becomes a message. That includes `sys.exit`, whose 0 would pass a gate."""
    try:
        yield
    except UserError:
        raise
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise  # Ctrl-C reaches no other thread
        raise UserError(f"{what} failed with {masked(repr(error))}") from error


class Reader:
    def __init__(self, file: str) -> None:
        self.file = file
        if not Path(file).is_file():
            raise UserError(f"--reader {file} is not a file. Give a Python file. {CONTRACT}")
        sys.path.append(str(Path(file).resolve().parent))
        with self._running():
            defined = runpy.run_path(file)
        if not callable(defined.get("read")):
            raise UserError(f"{file} defines no function `read`. {CONTRACT}")
        self.read: Callable[[Path], Any] = defined["read"]

    def records(self, name: str, file: Path, on_bad: OnBad) -> Records:
        if not file.is_file():
            raise UserError(f"cannot read {file}: it is no file. Check the path.")
        try:
            with self._running():
                found = self.read(file)
                records = json.loads(json.dumps([found] if isinstance(found, dict) else list(found)))
        except UserError as error:
            return on_bad(f"{name}: {error}")
        for number, record in enumerate(records, 1):
            place = f"{name} episode {number}"
            if not (isinstance(record, dict) and isinstance(record.get("messages", record.get("model_calls")), list)):
                on_bad(f"{place}: {self.file} yielded {record!r:.60}. {CONTRACT}")
            elif problem := unreadable(record):
                on_bad(f"{place}: {problem}")
            else:
                yield place, record

    @contextmanager
    def _running(self) -> Iterator[None]:
        """What the reader prints stays out of our output, and its faults are told with their line."""
        try:
            with redirect_stdout(sys.stderr), users_code(f"--reader {self.file}"):
                yield
        except UserError as error:
            frames = extract_tb((error.__cause__ or error).__traceback__)
            lines = [f", at line {frame.lineno}" for frame in frames if frame.filename == self.file]
            raise UserError(f"{error}{''.join(lines[-1:])}. {CONTRACT}") from error

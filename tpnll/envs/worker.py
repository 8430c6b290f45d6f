"""An environment in a process of its own, so that a crash or a hang costs one episode and leaves nothing behind."""

import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from traceback import extract_tb
from typing import Any

from tpnll.cli import UserError
from tpnll.envs import BUILT_IN, Game

START_TIMEOUT = 600  # seconds, for loading an engine and listing its games


class Crash(Exception):
    """The environment raised, died or took too long."""


class Worker:
    """It starts at the first request, and again after a crash."""

    def __init__(self, env: str, timeout: float) -> None:
        if env not in BUILT_IN and not Path(env).is_file():
            raise UserError(f"--env takes {', '.join(BUILT_IN)} or a Python file, and there is no file {env}.")
        self.env, self.timeout = env, timeout
        self.process: subprocess.Popen[bytes] | None = None

    def send(self, name: str, *arguments: Any) -> None:
        """Start a call, so that several workers can work at once."""
        self.starting = self.process is None
        if self.process is None:
            self.connection, theirs = Pipe()
            path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, self.env, str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=2,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                    env=os.environ | {"PYTHONPATH": path},
                )
        with suppress(OSError):  # it has died, which `receive` will report
            self.connection.send_bytes(_encode([name, *arguments]))

    def receive(self, timeout: float | None = None) -> Any:
        timeout = timeout or self.timeout
        try:
            if self.starting:
                self._answer(START_TIMEOUT)
            return self._answer(timeout)
        except Crash:
            self.close(patience=0)
            raise

    def _answer(self, timeout: float) -> Any:
        try:
            if not self.connection.poll(timeout):
                raise Crash(f"no answer within {timeout:g} s (--timeout)")
            kind, value = json.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            raise Crash("its process died") from None
        if kind != "ok":
            raise (UserError if kind == "mistake" else Crash)(value)
        return value

    def ask(self, name: str, *arguments: Any) -> Any:
        """A call outside any episode, whose failure no episode can absorb."""
        self.send(name, *arguments)
        try:
            return self.receive(START_TIMEOUT)
        except Crash as crash:
            raise UserError(f"The environment {self.env} does not work: {crash}") from crash

    def close(self, patience: float = 3) -> None:
        if self.process:
            self.connection.close()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(patience)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with its children, such as a JVM
            self.process.communicate()
            self.process = None


def _encode(value: Any) -> bytes:
    def plain(item: Any) -> Any:
        return asdict(item) if is_dataclass(item) and not isinstance(item, type) else item.tolist()  # NumPy's

    return json.dumps(value, default=plain).encode()


def _create(name: str) -> Any:
    if name in BUILT_IN:
        return importlib.import_module(f"tpnll.envs.{name}").Env()
    sys.path.insert(0, str(Path(name).resolve().parent))
    if "Env" not in (defined := runpy.run_path(name)):
        raise UserError(f"{name} defines no class Env. docs/environments.md shows one.")
    return defined["Env"]()


def _call(env: Any, name: str, *arguments: Any) -> Any:
    if name == "describe" and not hasattr(env, name):
        return None
    if not hasattr(env, name):
        raise UserError(f"The environment's class Env has no `{name}`. docs/environments.md lists its members.")
    member = getattr(env, name)
    return member(Game(**arguments[0])) if name == "reset" else member(*arguments) if callable(member) else member


def _serve(name: str, connection: Connection) -> None:
    def die_with_parent() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    lifeline, env = os.dup(0), None
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=die_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            request = json.loads(connection.recv_bytes()) if env is not None else None
            try:
                env = _create(name) if env is None else env
                answer = _encode(["ok", request and _call(env, *request)])
            except UserError as error:
                answer = _encode(["mistake", str(error)])
            except Exception as error:
                frame = extract_tb(error.__traceback__)[-1]
                answer = _encode(["crash", f"{error!r} at {frame.filename} line {frame.lineno}"])
            connection.send_bytes(answer)
            if env is None:
                return
    if hasattr(env, "close"):
        env.close()


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))

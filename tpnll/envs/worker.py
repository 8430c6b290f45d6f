"""An environment in a process of its own, so that a crash or a hang costs one episode and leaves nothing behind."""

import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from multiprocessing.connection import Connection, Pipe
from numbers import Integral, Real
from pathlib import Path
from traceback import extract_tb
from typing import Any

from tpnll.cli import UserError
from tpnll.envs import BUILT_IN, Game, Observation

START_TIMEOUT = 600  # seconds, for loading an engine and listing its games
ROUNDING = 1e-5  # a sum of rewards may miss 0 or 1 by this much, also in fp32
NEEDS = "It needs instructions, max_steps, games(split), reset(game) and step(action); an expert also needs expert()."


class Crash(Exception):
    """The environment raised, died or took too long."""


class NoExpert(UserError):
    """The environment has no `expert`, which is optional."""


class Worker:
    """It starts at the first request, and again after a crash."""

    def __init__(self, env: str, timeout: float) -> None:
        if env not in BUILT_IN and not Path(env).is_file():
            raise UserError(f"--env takes {', '.join(BUILT_IN)} or a Python file, and there is no file {env}.")
        self.env, self.timeout = env, timeout
        self.process: subprocess.Popen[bytes] | None = None

    def send(self, name: str, *arguments: Any) -> None:
        """Start a call, so that several workers can work at once."""
        self.starting, self.busy = self.process is None, True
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
        try:
            if self.starting:
                self._answer(START_TIMEOUT)
            answer, self.busy = self._answer(timeout or self.timeout), False
            return answer
        except Crash:
            self.close()
            raise

    def _answer(self, timeout: float) -> Any:
        try:
            if not self.connection.poll(timeout):
                raise Crash(f"no answer within {timeout:g} s (--timeout)")
            kind, value = json.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            raise Crash("its process died") from None
        if kind != "ok":
            raise {"crash": Crash, "UserError": UserError, "NoExpert": NoExpert}[kind](value)
        return value

    def ask(self, name: str, *arguments: Any) -> Any:
        """A call outside any episode, whose failure no episode can absorb."""
        self.send(name, *arguments)
        try:
            return self.receive(START_TIMEOUT)
        except Crash as crash:
            raise UserError(f"The environment {self.env} does not work: {crash}") from crash

    def close(self) -> None:
        """An idle environment gets a moment to close itself. One in the middle of a call is not waited for."""
        if self.process:
            self.connection.close()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0 if self.busy else 3)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with its children, such as a JVM
            self.process.communicate()
            self.process = None


def _encode(value: Any) -> bytes:
    return json.dumps(value, default=asdict).encode()


def _native(value: Any) -> Any:
    """An answer with Python's values in the place of NumPy's and torch's, and a score that is exact at its ends."""
    if hasattr(value, "tolist"):
        return _native(value.tolist())
    if isinstance(value, list | tuple):
        return [_native(item) for item in value]
    if not isinstance(value, Game | Observation):
        return value
    fields = {name: _native(item) for name, item in asdict(value).items()}
    if isinstance(score := fields.get("score"), Real):
        fields["score"] = next((end for end in (0.0, 1.0) if abs(float(score) - end) < ROUNDING), float(score))
    return replace(value, **fields)


def _create(name: str) -> Any:
    if name in BUILT_IN:
        return importlib.import_module(f"tpnll.envs.{name}").Env()
    sys.path.insert(0, str(Path(name).resolve().parent))
    if "Env" not in (defined := runpy.run_path(name)):
        raise UserError(f"{name} defines no class Env. {NEEDS}")
    return defined["Env"]()


def _are_texts(*values: Any) -> bool:
    return all(isinstance(value, str) for value in values)


def _are_games(games: Any) -> bool:
    return isinstance(games, list | tuple) and all(
        isinstance(game, Game) and _are_texts(game.id, game.task, game.kind) and game.task.strip() for game in games
    )


def _is_observation(seen: Any) -> bool:
    if not (isinstance(seen, Observation) and isinstance(seen.admissible, list) and isinstance(seen.results, list)):
        return False
    if any(flag and not isinstance(flag, Real) for flag in (seen.valid, seen.done, seen.success)):
        return False  # "False" and [False] would count as true
    texts = seen.text, *seen.admissible, *seen.results
    return _are_texts(*texts) and isinstance(seen.score, Real) and 0 <= seen.score <= 1


OBSERVATION = (
    "an Observation with a text, a list of admissible strings, True or False as `valid`, `done` and `success`, "
    "a list of strings as `results`, and a score from 0 to 1"
)
MEMBERS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "instructions": ("a string", _are_texts),
    "max_steps": ("a whole number, 1 or more", lambda steps: isinstance(steps, Integral) and int(steps) > 0),
    "games": ("a list of Game, each with a task, and with strings in all fields", _are_games),
    "reset": (OBSERVATION, _is_observation),
    "step": (OBSERVATION, _is_observation),
    "expert": ("a string", _are_texts),
    "describe": ("a string", _are_texts),
}


def _tools(tools: Any) -> Any:
    """Schemas are JSON. Anything else goes as a text, which is then found to be none."""
    try:
        return json.loads(json.dumps(tools))
    except (TypeError, ValueError):
        return [repr(tools)]


def _call(env: Any, name: str, *arguments: Any) -> Any:
    """A wrong answer is a mistake in the environment's code and would recur, so it ends the run, as no crash does."""
    if name == "tools":
        return _tools(getattr(env, name, None))
    if name == "describe" and not hasattr(env, name):
        return None
    if not hasattr(env, name):
        raise (NoExpert if name == "expert" else UserError)(f"The environment's class Env has no `{name}`. {NEEDS}")
    member, (wanted, is_right) = getattr(env, name), MEMBERS[name]
    answer = member(Game(**arguments[0])) if name == "reset" else member(*arguments) if callable(member) else member
    if not is_right(native := _native(answer)):
        raise UserError(f"The environment's `{name}` must give {wanted}. It gave {_brief(repr(answer))}")
    return native


def _brief(text: str) -> str:
    return text if len(text) < 300 else f"{text[:150]} ... {text[-150:]}"


def _explained(error: Exception, env: str) -> str:
    """An error and where it arose: in the user's own file, if it came through that."""
    frames = [f for f in extract_tb(error.__traceback__) if f.filename != __file__ and f.filename[0] != "<"]
    frames = [frame for frame in frames if frame.filename == env] or frames
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _serve(name: str, connection: Connection) -> None:
    def die_with_parent() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    env: Any = None
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=die_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            request = json.loads(connection.recv_bytes()) if env is not None else None
            try:
                env = _create(name) if env is None else env
                answer = _encode(["ok", request and _call(env, *request)])
            except UserError as error:
                answer = _encode(["NoExpert" if isinstance(error, NoExpert) else "UserError", str(error)])
            except Exception as error:
                answer = _encode(["crash", _explained(error, name)])
            connection.send_bytes(answer)
            if env is None:
                return
    if hasattr(env, "close"):
        env.close()


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))

"""What every script's command line shares: settings as flags, messages on stderr, and exit 2 for a user's mistake."""

import argparse
import atexit
import dataclasses
import hashlib
import importlib
import inspect
import io
import json
import logging
import math
import os
import re
import sys
import time
import traceback
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from tqdm import tqdm

from tpnll.perturb import nudged

T = TypeVar("T")
# How a secret's name ends, and what its value looks like. PARTITION_KEY=order_id is none, nor is OPENAI_API_KEY=ollama.
SECRETS = (
    (r"(PASSWORD|PASSWD|SECRET)$", r".{6,}"),
    (r"((API|ACCESS|SECRET|PRIVATE|AUTH)_?(KEY|TOKEN)|_HEADERS?)$", r"\S{12,}|(?=\S*[\d_-])(?=\S*[a-z])\S{6,}"),
    (r"_(KEY|TOKEN)$", r"\S{24,}|(?=\S*\d)\S{12,}"),
)
HIDDEN = re.compile(r"\[hidden( [^\]]+)?\]")
_given_secrets: dict[str, str] = {}  # from the command line: the name of each value


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""


def flag(default: Any, help: str, *, low: float = -math.inf, high: float = math.inf, positional: bool = False) -> Any:
    """Declare a field of a settings dataclass. Its annotation gives the flag's type; a tuple takes many values."""
    return dataclasses.field(default=default, metadata={"help": help, "range": (low, high), "positional": positional})


@dataclasses.dataclass(frozen=True)
class Connection:
    """Requests to a remote model."""

    header: tuple[str, ...] = flag((), "'Name: value' for each request; may be given again")
    extra_body: str | None = flag(None, "a JSON object of further fields for each request")
    api: Literal["chat", "responses"] | None = flag(
        None, "OpenAI's API to use (default: chat, unless the server refuses)"
    )
    concurrency: int = flag(8, "requests at once", low=1)
    retries: int = flag(5, "further tries of a request that failed", low=0)
    timeout: float = flag(300, "seconds that a request, or a call of --agent, may take", low=0.01)

    def __post_init__(self) -> None:
        for name, _, value in (header.partition(":") for header in self.header):
            keep_secret(f"{name.strip()}_HEADER", value)


def parse(settings: type[T], description: str | None, argv: list[str] | None = None) -> T:
    """Fill a settings dataclass from the command line. Each of its bases is a group in --help, under its docstring."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    fields = {field.name: field for field in dataclasses.fields(typing.cast(Any, settings))}
    unplaced = dict(fields)
    for base in filter(inspect.get_annotations, settings.__mro__[1:]):
        group = parser.add_argument_group(str(base.__doc__).partition(".")[0])
        for field in dataclasses.fields(base):
            if field.name in unplaced:
                _add_flag(group, unplaced.pop(field.name))
    for field in unplaced.values():
        _add_flag(parser, field)

    given = {}
    for name, value in vars(parser.parse_args(argv)).items():
        low, high = fields[name].metadata["range"]
        if isinstance(value, list) and typing.get_origin(fields[name].type) is not tuple:
            if len(value) == 1:
                (value,) = value
            elif not _takes_several(fields[name]):
                raise UserError(f"{option(name)} is given {len(value)} times, and takes one value. Give it once.")
        if isinstance(value, int | float) and not (math.isfinite(value) and low <= value <= high):
            allowed = f"from {low} to {high}" if high < math.inf else f"{low} or more"
            raise UserError(f"{option(name)} is {value}; give a finite number, {allowed}.")
        if value not in (None, []):
            given[name] = tuple(value) if isinstance(value, list) else value
    return settings(**given)


def _takes_several(field: dataclasses.Field) -> bool:
    """`str | tuple[str, ...]` is a string if the flag is given once, and else a tuple."""
    return any(typing.get_origin(option) is tuple for option in typing.get_args(field.type))


def _add_flag(group: Any, field: dataclasses.Field) -> None:
    kind: Any = field.type
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind = typing.get_args(kind)[0]
    text, positional = field.metadata["help"], field.metadata["positional"]
    if field.default not in (None, ()) and kind is not bool:
        text += f" (default: {field.default})"
    options: dict[str, Any]
    if kind is bool:
        options = {"action": "store_true"}
    elif typing.get_origin(kind) is Literal:
        options = {"choices": typing.get_args(kind), "action": "append"}
    elif typing.get_origin(kind) is tuple:
        options = {"nargs": "*"} if positional else {"action": "append"}
    else:
        options = {"type": kind, "nargs": "?"} if positional else {"type": kind, "action": "append"}
    group.add_argument(field.name if positional else option(field.name), help=text.replace("%", "%%"), **options)


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_unused(settings: object, names: Iterable[str], when: str) -> None:
    """Refuse these flags unless they are at their defaults."""
    for name in names:
        if getattr(settings, name) != getattr(type(settings), name):
            raise UserError(f"{option(name)} does nothing {when}. Leave it out.")


def launch(main: Callable[[T], int | None], settings: type[T], description: str | None) -> None:
    """Run a script's `main` on its flags, and exit with what it returns."""
    # Not on import, which must leave a user's logging alone. The variables count if transformers is imported later.
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    if "transformers" in sys.modules:
        sys.modules["transformers"].logging.set_verbosity_error()
        sys.modules["transformers"].logging.disable_progress_bar()
    logging.getLogger("transformers.integrations.hub_kernels").setLevel("WARNING")  # it says which kernels to install
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a log's text must not end a run in an ASCII locale
    try:
        sys.exit(main(parse(settings, description)))
    except SystemExit as end:
        _exit(end.code)
    except KeyboardInterrupt:
        _exit(130)
    except BrokenPipeError:  # the reader of our output, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _exit(141)
    except (UserError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # if the first rank has the same to say, torchrun ends this one meanwhile
        advice = "" if isinstance(error, UserError) else ". Check the path, its permissions and the free space."
        print(f"error: {printable(str(error))}{advice}", file=sys.stderr)
        _exit(2)
    except Exception:  # a bug of ours. Python would exit with 1, which means a failed gate.
        print(printable(traceback.format_exc()), file=sys.stderr)
        _exit(3)


def keep_secret(name: str, *values: str) -> None:
    """Have `masked` treat these as it would a variable of this name."""
    _given_secrets.update(dict.fromkeys(values, re.sub(r"\W", "_", name)))


@cache
def _looks_of(name: str) -> str:
    return "|".join(looks for ending, looks in SECRETS if re.search(ending, name, re.I))


def _secrets() -> Iterator[dict[str, str]]:
    """For each secret that we know: it, and then what a swap may make of it, each with the mark that hides it."""
    named = [(name, os.environ[name]) for name in os.environ if _looks_of(name)]
    for name, value in named + [(name, value) for value, name in _given_secrets.items()]:
        for place, word in enumerate(dict.fromkeys([value.strip(), *value.split()])):
            if word and re.fullmatch(_looks_of(name), word, re.I):
                forms = enumerate([word, *nudged(word)], 10 * place)
                yield {form: f"[hidden {name} {n}]" if n else f"[hidden {name}]" for n, form in forms}


def masked(value: T) -> T:
    """A text or a JSON value without the secrets that we know. Logs, servers and tracebacks may all quote them."""
    marks = {form.lower(): mark for forms in _secrets() for form, mark in forms.items()}
    pattern = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))), re.I | re.A)
    return map_text(partial(pattern.sub, lambda found: marks[found[0].lower()]), value) if marks else value


def unmasked(value: T, log: Callable[[], Any]) -> T:
    """What `masked` was given. Only a secret that the `log` holds comes back, so a stranger's file can ask for none."""
    if "[hidden" not in str(value):
        return value
    text, found = str(log()), dict[str, str]()
    for forms in _secrets():
        secret = next(iter(forms))
        if secret in text:
            found |= {"[hidden]": secret} | {mark: form for form, mark in forms.items()}  # the first is format 1's
    return map_text(partial(HIDDEN.sub, lambda mark: found.get(mark[0], mark[0])), value)


def map_text(function: Callable[[str], str], value: Any, keys: Callable[[str], str] = lambda key: key) -> Any:
    """A JSON value with `function` applied to each of its strings."""
    if isinstance(value, dict):
        return {keys(key): map_text(function, item, keys) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(function, item, keys) for item in value]
    return function(value) if isinstance(value, str) else value


def public_url(url: str) -> str:
    """Without a password or a query, either of which may hold a key. Azure's api-version stays."""
    version = re.search(r"[?&](api-version=[\w-]+)", url)
    return re.sub(r"(?<=://).*@", "", url).partition("?")[0] + (f"?{version[1]}" if version else "")


def _exit(code: int | str | None) -> NoReturn:
    """One of several ranks cleans up, but skips Python's own shutdown.

    A sharded model keeps gloo's threads alive, and one that frees a tensor in that shutdown aborts the process.
    """
    if os.environ.get("WORLD_SIZE", "1") == "1" or isinstance(code, str):
        sys.exit(code)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code or 0)


def printable(text: str) -> str:
    """Mask keys, and spell out control characters so that data cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in masked(text))


def say(message: str) -> None:
    """Tell the user something, once for all ranks."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


warn_once = cache(warn)


def progress(items: Iterable[T], what: str, total: int, lines: bool = True) -> Iterator[T]:
    """A bar on a terminal, and elsewhere a plain line every half minute."""
    if sys.stderr.isatty() and os.environ.get("RANK", "0") == "0":
        yield from tqdm(items, what, total, leave=False)
        return
    last = began = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if lines and time.monotonic() - last > 30:
            last = time.monotonic()
            say(f"{what}: {done}/{total}, about {(last - began) * (total - done) / done:.0f} s left")


def cache_folder() -> Path:
    return Path(os.environ.get("TPNLL_CACHE", "~/.cache/tpnll")).expanduser()


def need(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{error}. Install it from a clone of tpnll: pip install '.[{extra}]'") from error


def json_object(text: str, flag: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as error:
        raise UserError(f"""{flag} takes a JSON object, such as '{{"name": false}}', not {text!r}.""") from error


def digest(values: Iterable[Any]) -> str:
    hashed = hashlib.sha256()
    for value in values:
        hashed.update(json.dumps(value).encode())
    return hashed.hexdigest()

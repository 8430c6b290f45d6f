"""Files as people save them, turned into text or into JSON values. Every refusal names its place and the mend."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, count
from pathlib import Path
from typing import Any, NoReturn

from tpnll import cli
from tpnll.cli import UserError

MAX_FILE = 2 << 30  # bytes, after decompression
MAX_RECORD = 32 << 20  # characters
MAX_DEPTH = 100
TOO_BIG = f"holds over {MAX_FILE >> 30} GiB once decompressed. Split it, and give the folder."
TOO_LONG = f"the record is longer than {MAX_RECORD >> 20} Mi characters. Save one episode per line."
TOO_DEEP = f"the record nests deeper than {MAX_DEPTH} levels. Flatten it."

DATA_FILE = re.compile(r"\.(json|jsonl|ndjson|txt|parquet)(\.gz)?$", re.I)
SURROGATE = re.compile("[\ud800-\udfff]")
BLANKS = re.compile(r"[\s\ufeff]*")  # files joined by `cat` have byte-order marks in the middle
LINE = re.compile(r"[^\n]*")
DECODER = json.JSONDecoder()

Records = Iterator[tuple[str, Any]]
OnBad = Callable[[str], None]


def refuse(problem: str) -> NoReturn:
    raise UserError(problem)


def read_text(path: str | Path) -> str:
    """A text file in UTF-8, UTF-16 or UTF-32, perhaps gzipped, with any line endings."""
    with opened(Path(path)) as stream:
        text = stream.read()
    if broken := SURROGATE.search(text):
        line = text.count("\n", 0, broken.start()) + 1
        raise UserError(f"{path} line {line}: {flaw(broken[0])}")
    return text


def read_records(path: str | Path, on_bad: OnBad = refuse) -> Records:
    """(place, value) for each record of a file or folder. `on_bad` hears of each broken one that can be passed."""
    for name, file in data_files(Path(path)):
        yield from file_records(name, file, on_bad)


def data_files(path: Path) -> list[tuple[str, Path]]:
    """The file itself, or a folder's data files, each with a short name for messages."""
    if not path.is_dir():
        return [(path.name, path)]
    files = {file.relative_to(path).as_posix(): file for file in sorted(path.rglob("*")) if not file.is_dir()}
    visible = [name for name in files if "/." not in f"/{name}"]
    others = [name for name in visible if not DATA_FILE.search(name)]
    if len(others) == len(visible):
        raise UserError(f"{path} holds no .json, .jsonl, .txt or .parquet file. Give a file, or a folder of them.")
    if others:
        cli.warn(f"{path}: passed over {len(others)} file(s) of other kinds, such as {others[0]}.")
    return [(name, files[name]) for name in visible if DATA_FILE.search(name)]


def file_records(name: str, file: Path, on_bad: OnBad) -> Records:
    with opened(file) as stream:
        magic, cursor = stream.buffer.read(4), Cursor(stream)
        if magic == b"PAR1":
            records = parquet_rows(name, file, on_bad)
        elif not cursor.rewind():
            records = iter(())
            on_bad(f"{file} is empty. Give a file that holds records.")
        elif ".txt" in file.name.lower() and cursor.peek(1) not in "[{":
            records = iter([(name, cursor.peek(MAX_RECORD + 1))])
        else:
            records = array_items(name, cursor) if is_one_array(cursor) else json_values(name, cursor, on_bad)
        for place, value in records:
            if problem := flaw(value):
                on_bad(f"{place}: {problem}")
            else:
                yield place, value


@contextmanager
def opened(file: Path) -> Iterator[io.TextIOWrapper]:
    """A file as a stream of text. Bytes that do not decode become surrogates, which are refused with their place."""
    try:
        if file.exists() and not file.is_file():
            raise UserError(f"{file} is not a regular file. Save the data to a file, and give that.")
        with file.open("rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            head = stream.read(4)
            if head.startswith((b"PK\x03\x04", b"BZh9", b"\xfd7zX", b"\x28\xb5\x2f\xfd", b"\x1f\x8b")):
                raise UserError(f"{file} is an archive, and only plain gzip is read. Unpack it first.")
            stream.seek(MAX_FILE)  # measured first, so that nothing past the limit is ever held
            if stream.read(1):
                raise UserError(f"{file} {TOO_BIG}")
            stream.seek(0)
            encoding = json.detect_encoding(head)
            yield io.TextIOWrapper(stream, encoding, "surrogateescape" if "8" in encoding else "surrogatepass")
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UserError(f"{file} is damaged or cut short ({error}). Save or fetch it again.") from error
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror or error}. Check the path.") from error


def flaw(value: Any) -> str | None:
    """Why a value cannot be taken, if it is past a limit or holds text that no tokenizer accepts."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        text = "".join(item for item in level if isinstance(item, str))
        if len(text) > MAX_RECORD:
            return TOO_LONG
        if not text.isascii() and (broken := SURROGATE.search(text)):
            return f"{broken[0]!a} is a byte of another encoding, or half a character. Mend it, and save as UTF-8."
        members = ([*item, *item.values()] if isinstance(item, dict) else item for item in level)
        level = [member for item in members if isinstance(item, list) for member in item]
        if not level:
            return None
    return TOO_DEEP


def parse_json(text: str, what: str) -> Any:
    """JSON that a record holds as text, under the same limits as the record."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{what}: not valid JSON ({error}). Mend it.") from error
    return refuse(f"{what}: {problem}") if (problem := flaw(value)) else value


class Cursor:
    """A place in a stream of JSON. It holds about one record at a time, however large the file."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self.stream = stream

    def rewind(self) -> str:
        self.stream.seek(0)
        self.text, self.at, self.line = "", 0, 1
        return self.skip(BLANKS)

    def peek(self, size: int) -> str:
        if len(self.text) - self.at < size:
            self.text, self.at = self.text[self.at :] + self.stream.read(max(size, 1 << 20)), 0
        return self.text[self.at : self.at + size]

    def advance(self, size: int) -> None:
        self.line += self.text.count("\n", self.at, self.at + size)
        self.at += size

    def skip(self, run: re.Pattern[str]) -> str:
        """Pass a run of characters, and return the one after it, or "" at the end."""
        while self.peek(1) and (match := run.match(self.text, self.at)) and match[0]:
            self.advance(len(match[0]))
        return self.peek(1)

    def value(self) -> Any:
        """Read one value, through ever larger windows until the outcome is clear of the window's edge."""
        for size in (1 << 14, 1 << 17, 1 << 20, 1 << 23, MAX_RECORD + 16):
            window = self.peek(size)
            edge = size - 16 if len(window) == size else size  # a cut token, such as `-Infinit`, lies within 16
            try:
                value, end = DECODER.raw_decode(window)
            except json.JSONDecodeError as error:
                if (len(window) if error.msg.startswith("Unterminated") else error.pos) <= edge:
                    where = f"line {self.line + error.lineno - 1}, near {window[error.pos : error.pos + 20]!r}"
                    raise UserError(f"not valid JSON ({error.msg.removesuffix(' at')} at {where}). Mend it.") from error
            except RecursionError as error:
                raise UserError(TOO_DEEP) from error
            except ValueError as error:
                raise UserError("a number has thousands of digits. Put it in quotes.") from error
            else:
                if end <= edge:
                    self.advance(end)
                    return value
                del value
        raise UserError(TOO_LONG)


def is_one_array(cursor: Cursor) -> bool:
    """Whether the file is one array of records, and not JSON Lines whose records are arrays."""
    if cursor.peek(1) != "[":
        return False
    try:
        cursor.value()
        return not cursor.skip(BLANKS)
    except UserError:
        return True
    finally:
        cursor.rewind()


def array_items(name: str, cursor: Cursor) -> Records:
    """The items of one array. Past a break in its syntax, nothing tells where the next item starts."""
    for number in count(1):
        cursor.advance(1)
        if cursor.skip(BLANKS) == "]":
            break
        place = f"{name} line {cursor.line}, item {number}"
        try:
            value = cursor.value()
        except UserError as error:
            raise UserError(f"{place}: {error}") from error
        yield place, value
        if cursor.skip(BLANKS) != ",":
            break
    if cursor.peek(1) != "]":
        raise UserError(f"{name} line {cursor.line}: a comma or the closing ] is missing. Mend it.")
    cursor.advance(1)
    if cursor.skip(BLANKS):
        raise UserError(f"{name} line {cursor.line}: text follows the closing ]. Move it to a file of its own.")


def json_values(name: str, cursor: Cursor, on_bad: OnBad) -> Records:
    """Values one after another: JSON Lines, or pretty-printed."""
    while cursor.skip(BLANKS):
        place = f"{name} line {cursor.line}"
        try:
            value = cursor.value()
        except UserError as error:
            on_bad(f"{place}: {error}")
            pretty = cursor.peek(2) in ("{\n", "[\n")  # then the indented lines below are part of the broken record
            while cursor.skip(LINE) and pretty and cursor.peek(2)[1:] in (" ", "\t", "}", "]"):
                cursor.advance(1)
        else:
            yield place, value


def parquet_rows(name: str, file: Path, on_bad: OnBad) -> Records:
    arrow, parquet = cli.need("pyarrow", "parquet"), cli.need("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(file) as table:
            stored = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
            # A repeated value is stored once, so only decoding tells the true size.
            sizes = accumulate(batch.nbytes for batch in table.iter_batches(8, use_threads=False))
            if stored > MAX_FILE or any(size > MAX_FILE for size in sizes):
                raise UserError(f"{file} {TOO_BIG}")
            rows = (batch.slice(i, 1) for batch in table.iter_batches(8, use_threads=False) for i in range(len(batch)))
            for number, row in enumerate(rows, 1):
                if row.nbytes > MAX_RECORD:
                    on_bad(f"{name} row {number}: {TOO_LONG}")
                else:
                    yield f"{name} row {number}", row.to_pylist()[0]
    except (arrow.ArrowException, OSError, OverflowError) as error:
        raise UserError(f"{file} cannot be read as Parquet ({error}). Save or fetch it again.") from error

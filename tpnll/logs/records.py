"""Files as people save them, turned into text or into JSON values. Every refusal names its place and the fix."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, count
from pathlib import Path
from typing import Any, NoReturn

from tpnll import cli
from tpnll.cli import UserError
from tpnll.logs.literals import literal

MAX_FILE = 2 << 30  # bytes, after decompression
MAX_RECORD = 32 << 20  # characters
MAX_DEPTH = 100
TOO_BIG = f"holds over {MAX_FILE >> 30} GiB once decompressed. Split it, and give the folder."
DAMAGED = "is damaged or cut short ({}). Save or fetch it again."
TOO_LONG = f"the record is longer than {MAX_RECORD >> 20} Mi characters. Save one episode per line."
TOO_DEEP = f"the record nests deeper than {MAX_DEPTH} levels. Flatten it."

ARCHIVES = (".zip", ".bz2", ".xz", ".zst", ".tar", ".tgz")
TABLE = re.compile(r"\.[ct]sv(\.gz)?$", re.I)
HEADER = re.compile(r'(?:^|[,;\t])[ "]*+(?:messages|conversations?|prompt|input|role|task)[ "]*+(?:$|[,;\t])', re.I)
DATA_FILES = (  # a folder is read for the first of these that it has, because logs lie among tables of results
    re.compile(r"\.traj(\.gz)?$", re.I),
    re.compile(r"\.(json|jsonl|ndjson|txt|parquet)(\.gz)?$", re.I),
    TABLE,
)
SURROGATE = re.compile("[\ud800-\udfff]")
BLANKS = re.compile(r"[\s\ufeff]*")  # files joined by `cat` have byte-order marks in the middle
BROKEN_RECORD = re.compile(r"[\[{](?:\n[ \t}\]].*)++|.*")  # a line, or the indented ones of a pretty-printed value
LINE_AFTER_ARRAY = re.compile(r"\][ \t]*+\n[\s\ufeff]*+[^,\]}]")  # within one value, a comma would stand between them
LAST_BRACKET = re.compile(r"\][\s\ufeff]*+\Z")
DECODER = json.JSONDecoder()

Records = Iterator[tuple[str, Any]]
OnBad = Callable[[str], None]


def refuse(problem: str) -> NoReturn:
    raise UserError(problem)


def read_text(path: str | Path) -> str:
    """A text file in UTF-8, UTF-16 or UTF-32, perhaps gzipped, with any line endings."""
    text = decoded(Path(path), read_bytes(Path(path)))
    if broken := SURROGATE.search(text):
        line = text.count("\n", 0, broken.start()) + 1
        raise UserError(f"{path} line {line}: {unreadable(broken[0])}")
    return text


def read_records(path: str | Path, on_bad: OnBad = refuse) -> Records:
    """(place, value) for each record of a file or folder. `on_bad` hears of each broken one that can be passed."""
    for name, file in data_files(Path(path)):
        yield from file_records(name, file, on_bad)


def data_files(path: Path, any_kind: bool = False) -> list[tuple[str, Path]]:
    """The file itself, or a folder's data files, each with a short name for messages."""
    if not path.is_dir():
        return [(path.name, path)]
    files = {file.relative_to(path).as_posix(): file for file in sorted(path.rglob("*")) if not file.is_dir()}
    visible = [name for name in files if "/." not in f"/{name}"]
    by_kind = ([name for name in visible if any_kind or kind.search(name)] for kind in DATA_FILES)
    if not (chosen := next(filter(None, by_kind), None)):
        raise UserError(
            f"{path} holds no .json, .jsonl, .txt, .parquet, .traj or .csv file. Give a folder of them, or --reader."
        )
    if others := sorted(set(visible) - set(chosen)):
        cli.warn(f"{path}: ignored {len(others)} file(s) of other kinds, such as {others[0]}.")
    return [(name, files[name]) for name in chosen]


def file_records(name: str, file: Path, on_bad: OnBad) -> Records:
    content = read_bytes(file)
    if content.startswith(b"PAR1"):
        records = parquet_rows(name, file, on_bad)
    elif content.startswith(b"PK\x03\x04"):
        raise UserError(
            f"{file} is a zip archive. Unpack it, or give --reader FILE.py. "
            "For a log of Inspect, `inspect log convert --to json` writes a file that is read as it is."
        )
    elif TABLE.search(name):
        records = table_rows(name, decoded(file, content), on_bad)
    else:
        records = text_records(name, decoded(file, content), on_bad)
    del content
    for place, value in records:
        if problem := unreadable(value):
            on_bad(f"{place}: {problem}")
        else:
            yield place, value


def read_bytes(file: Path) -> bytes:
    if file.suffix.lower() in ARCHIVES:
        raise UserError(f"{file} is an archive, and only plain gzip is read. Unpack it first.")
    if file.exists() and not file.is_file():
        raise UserError(f"{file} is not a regular file. Save the data to a file, and give that.")
    try:
        with file.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            stream.seek(MAX_FILE)  # measured first, so that nothing past the limit is ever held
            if stream.read(1):
                raise UserError(f"{file} {TOO_BIG}")
            stream.seek(0)
            return stream.read()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{file} {DAMAGED.format(error)}") from error
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror or error}. Check the path.") from error


def decoded(file: Path, content: bytes) -> str:
    """Bytes that do not decode become surrogates, which are later refused with their place."""
    encoding = json.detect_encoding(content)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding, errors).read()
    except UnicodeError as error:
        raise UserError(f"{file} {DAMAGED.format(error)}") from error


def unreadable(value: Any) -> str | None:
    """Why a value cannot be taken, if it is past a limit or holds text that no tokenizer accepts."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        text = "".join(item for item in level if isinstance(item, str))
        if len(text) > MAX_RECORD:
            return TOO_LONG
        if not text.isascii() and (broken := SURROGATE.search(text)):
            return f"{broken[0]!a} is a byte of another encoding, or half a character. Fix it, and save as UTF-8."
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
        raise UserError(f"{what}: not valid JSON ({error}). Fix it.") from error
    return refuse(f"{what}: {problem}") if (problem := unreadable(value)) else value


def text_records(name: str, text: str, on_bad: OnBad) -> Records:
    """One array's items, or else values one after another: JSON Lines, or pretty-printed."""
    start = end = after(BLANKS, text, 0)
    if start == len(text):
        return on_bad(f"{name} is empty. Give a file that holds records.")
    if ".txt" in name.lower() and text[start] not in "[{":
        yield name, text[start:]
        return
    is_array = text[start] == "[" and not LINE_AFTER_ARRAY.search(text)
    line, counted = 1, 0
    for number in count(1):
        start = after(BLANKS, text, end)
        has_separator = text.startswith("," if number > 1 else "[", start)
        if is_array and has_separator:
            start = after(BLANKS, text, start + 1)
        line, counted = line + text.count("\n", counted, start), start
        if LAST_BRACKET.match(text, start) if is_array else start == len(text):
            return
        if is_array and not has_separator:
            raise UserError(f"{name} line {line}: a comma is missing, or the file does not end with its ]. Fix it.")
        place = f"{name} line {line}" + (f", item {number}" if is_array else "")
        try:
            value, end = json_value(text, start, line)
        except UserError as error:
            (refuse if is_array else on_bad)(
                f"{place}: {error}"
            )  # in an array, nothing tells where the next item starts
            end = after(BROKEN_RECORD, text, start)
        else:
            yield place, value


def after(run: re.Pattern[str], text: str, start: int) -> int:
    return next(run.finditer(text, start)).end()


def json_value(text: str, start: int, line: int) -> tuple[Any, int]:
    """The value at `start`, and where it ends. The decoder sees only a slice, so the limit bounds its work."""
    for size in (1 << 14, 1 << 20, MAX_RECORD):
        piece = text[start : start + size]
        try:
            value, length = DECODER.raw_decode(piece)
            return value, start + length
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") or error.pos > size - len("-Infinity")
            if len(piece) < size or not ran_out:
                where = f"line {line + error.lineno - 1}, near {piece[error.pos : error.pos + 20]!r}"
                raise UserError(f"not valid JSON ({error.msg.removesuffix(' at')} at {where}). Fix it.") from error
        except RecursionError as error:
            raise UserError(TOO_DEEP) from error
        except ValueError as error:
            raise UserError("a number has thousands of digits. Put it in quotes.") from error
    raise UserError(TOO_LONG)


def table_rows(name: str, text: str, on_bad: OnBad) -> Records:
    """A CSV file's rows, by the names in its header. An empty cell is absent."""
    csv.field_size_limit(MAX_RECORD)
    top = text.split("\n", 20)[:20]
    above = next((i for i, line in enumerate(top) if HEADER.search(line)), 0)
    if any(map(str.strip, top[:above])):
        cli.warn(f"{name}: ignored what stands above the header in line {above + 1}.")
    text = text.split("\n", above)[-1]
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    columns: list[str] = []
    start = above + 1
    try:
        for row in rows:
            place, start = f"{name} line {start}", above + rows.line_num + 1
            if not any(map(str.strip, row)):
                continue
            names = [cell.strip(" \t\ufeff").casefold() for cell in row]
            if not columns or names == columns:  # files joined by `cat` repeat the header
                columns = names
                if twice := [column for column in columns if column and columns.count(column) > 1]:
                    raise UserError(f"{place}: the header has {twice[0]!r:.60} twice. Rename one of those columns.")
            elif any(map(str.strip, row[len(columns) :])):
                on_bad(f"{place}: the row is longer than the header {columns!r:.80}. Put that first, and quote cells.")
            else:
                yield place, {column: cell for column, cell in zip(columns, row, strict=False) if cell.strip()}
    except csv.Error as error:
        raise UserError(f"{name} line {start}: not valid CSV ({error}). Fix its quotes.") from error


def without_nulls(value: Any) -> Any:
    """Arrow pads each object with the keys of all others in its place, and no padding can be told from a real null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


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
                    cells = row.to_pylist()[0]
                    yield f"{name} row {number}", {column: without_nulls(cell) for column, cell in cells.items()}
    except (arrow.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise UserError(f"{file} cannot be read as Parquet ({error}). Save or fetch it again.") from error


def parse_cell(text: str, what: str) -> Any:
    """A list that a table holds as text: JSON, or what pandas writes, which is Python."""
    if re.match(r"\s*+\[\s*+\{'", text):
        with suppress(ValueError):
            value = literal(text)
            return refuse(f"{what}: {problem}") if (problem := unreadable(value)) else value
    return parse_json(text, what)

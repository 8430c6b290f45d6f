"""Where replacements come from: the data's own tasks, a --pool of tasks, or a file of --pairs."""

import re
from collections.abc import Iterable
from pathlib import Path

from tpnll.cli import UserError
from tpnll.episodes import Replacer, paired, pool_in
from tpnll.logs.records import TABLE, read_records, read_text, refuse, table_rows
from tpnll.perturb import NEIGHBOURS, Pool
from tpnll.swaps.slots import SlotPool

JSON_START = re.compile(r'\[\s*(?:\{\s*)?"|\{\s*"')  # a task may well start with "[urgent]" or "{name}"
TASK_HEADER = re.compile(r'^(?:[\w "-]{0,40}[,;\t])*?[ "]*task[ "]*(?:[,;\t][\w "-]{0,40})*$', re.I)


def replacer(
    tasks: Iterable[str], pool: str | None, pairs: str | None, neighbours: int = NEIGHBOURS, by: str = "edit"
) -> Replacer:
    """Draws come from the file `pairs`, the file `pool`, or else `tasks`."""
    if pool and pairs:
        raise UserError("--pool and --pairs each say where replacements come from; give only one.")
    if pairs:
        return paired(pairs, read_records(pairs), tasks)
    tasks = read_pool(pool) if pool else tasks
    return SlotPool(tasks, neighbours).draw if by == "slot" else Pool(tasks, neighbours, by).draw


def read_pool(path: str) -> list[str]:
    """A task a line, a table with a column "task", or JSON: strings, or objects with a "task"."""
    if not re.search(r"\.(jsonl?|parquet)(\.gz)?$", path, re.I):
        text = read_text(path).strip()
        if not text:
            raise UserError(f"{path} is empty. Give one task a line.")
        if any(TASK_HEADER.search(line) for line in text.split("\n", 20)[:20]):
            return pool_in(path, table_rows(Path(path).name, text, refuse))
        if not JSON_START.match(text):
            return task_lines(path, text)
    return pool_in(path, read_records(path))


def task_lines(path: str, text: str) -> list[str]:
    """A spreadsheet puts quotes around a task with a comma. Without them, that line is several cells."""
    tasks = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        is_quoted = re.fullmatch(r'"(?:[^"]|"")+"', line)
        has_cells = not is_quoted and re.search(r"[,;\t]" if TABLE.search(path) else r"\t", line)
        may_be_header = number == 1 and TABLE.search(path) and re.fullmatch(r"[\w-]+", line, re.A)
        if has_cells or may_be_header:
            raise UserError(
                f"{path} line {number}: this looks like a table, but no column is headed `task`. Add that header, "
                "or save a task a line as a .txt file, without tabs."
            )
        if line:
            tasks.append(line[1:-1].replace('""', '"') if is_quoted else line)
    return tasks

"""Where replacements come from: the data's own tasks, a --pool of tasks, or a file of --pairs."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tpnll import perturb
from tpnll.cli import UserError, warn
from tpnll.data.formats.fields import pick
from tpnll.data.records import TABLE, read_records, read_text, refuse, table_rows
from tpnll.perturb import NEIGHBOURS

JSON_START = re.compile(r'\[\s*(?:\{\s*)?"|\{\s*"')  # a task may well start with "[urgent]" or "{name}"
TASK_HEADER = re.compile(r'^(?:[\w "-]{0,40}[,;\t])*?[ "]*task[ "]*(?:[,;\t][\w "-]{0,40})*$', re.I)
Replacer = Callable[[str, object], str | None]  # (task, seed) → another task, if there is one


def replacer(
    tasks: Iterable[str], pool: str | None, pairs: str | None, neighbours: int = NEIGHBOURS, by: str = "edit"
) -> Replacer:
    """Draws come from the file `pairs`, the file `pool`, or else `tasks`."""
    if pool and pairs:
        raise UserError("--pool and --pairs each say where replacements come from; give only one.")
    if not pairs:
        return perturb.Pool(read_pool(pool) if pool else tasks, neighbours, by).draw
    if (neighbours, by) != (NEIGHBOURS, "edit"):
        raise UserError("--pairs names each replacement, so --neighbours and --neighbours-by cannot. Leave them out.")
    listed, known = read_pairs(pairs), set(tasks)
    if unused := [task for task in listed if task not in known]:
        problem = f"{len(unused)} of the {len(listed)} tasks in {pairs} are in no episode, such as {unused[0]!r}."
        if len(unused) == len(listed):
            raise UserError(f"{problem} Write each task as `python perturb.py DATA` prints it.")
        warn(problem)

    def draw(task: str, seed: object) -> str | None:
        options = sorted(listed.get(task, ()))
        return options[perturb.chance(seed, task) % len(options)] if options else None

    return draw


def read_pool(path: str) -> list[str]:
    """A task a line, a table with a column "task", or JSON: strings, or objects with a "task"."""
    if not re.search(r"\.(jsonl?|parquet)(\.gz)?$", path, re.I):
        text = read_text(path).strip()
        if not text:
            raise UserError(f"{path} is empty. Give one task a line.")
        if any(TASK_HEADER.search(line) for line in text.split("\n", 20)[:20]):
            return [text_field(place, row, "task") for place, row in table_rows(Path(path).name, text, refuse)]
        if not JSON_START.match(text):
            return task_lines(path, text)
    records = read_records(path)
    return [text_field(place, row if isinstance(row, dict) else {"task": row}, "task") for place, row in records]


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


def read_pairs(path: str) -> dict[str, set[str]]:
    """Each task's replacements. A null one, which perturb.py prints where it found none, adds nothing."""
    pairs: dict[str, set[str]] = {}
    for place, record in read_records(path):
        keys = [key.strip().lower() for key in record] if isinstance(record, dict) else []
        if "replacement" not in keys:
            found = f"it has only {', '.join(keys)[:200]}" if keys else "it has no named fields"
            raise UserError(
                f'{place} is not a pair: {found}. Give each a "task" and a "replacement", as keys or columns.'
            )
        if pick(record, "replacement") is not None:
            task, replacement = text_field(place, record, "task"), text_field(place, record, "replacement")
            if perturb.goal(task) == perturb.goal(replacement):
                raise UserError(f"{place}: {replacement!r} has the same goal as its task. Give a task with another.")
            pairs.setdefault(task, set()).add(replacement)
    if not pairs:
        raise UserError(f'{path} holds no replacement. Write {{"task": "...", "replacement": "..."}} on each line.')
    return pairs


def text_field(place: str, record: dict[str, Any], key: str) -> str:
    text = pick(record, key)
    if not isinstance(text, str) or not text.strip():
        raise UserError(f'{place}: "{key}" is missing, empty or not text. Give it as a string.')
    return text.strip()

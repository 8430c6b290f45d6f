"""Where replacements come from: the data's own tasks, a --pool of tasks, or a file of --pairs."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tpnll.cli import UserError, warn
from tpnll.logs.records import TABLE, read_records, read_text, refuse, table_rows
from tpnll.perturb import NEIGHBOURS, Pool, chance, same_goal
from tpnll.swaps.slots import SlotPool

JSON_START = re.compile(r'\[\s*(?:\{\s*)?"|\{\s*"')  # a task may well start with "[urgent]" or "{name}"
TASK_HEADER = re.compile(r'^(?:[\w "-]{0,40}[,;\t])*?[ "]*task[ "]*(?:[,;\t][\w "-]{0,40})*$', re.I)

Replacer = Callable[[str, object], str | None]  # (task, seed) → another task, if there is one


def replacer(
    tasks: Iterable[str], pool: str | None, pairs: str | None, neighbours: int = NEIGHBOURS, by: str = "edit"
) -> Replacer:
    """Draws come from the file `pairs`, the file `pool`, or else `tasks`."""
    if pool and pairs:
        raise UserError("--pool and --pairs each say where replacements come from; give only one.")
    if pairs:
        listed = read_pairs(pairs, tasks)

        def draw(task: str, seed: object) -> str | None:
            options = listed.get(task)
            return options[chance(seed, task) % len(options)] if options else None

        return draw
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


def pool_in(path: str, records: Iterable[tuple[str, Any]]) -> list[str]:
    """From strings, or from objects with a "task"."""
    tasks = [text_field(place, row if isinstance(row, dict) else {"task": row}, "task") for place, row in records]
    if not tasks:
        raise UserError(f"{path} holds no task. Write one on each line.")
    return tasks


def read_pairs(path: str, tasks: Iterable[str]) -> dict[str, list[str]]:
    """Each task's replacements. A null one, which perturb.py prints where it found none, adds nothing."""
    pairs: dict[str, set[str]] = {}
    for place, record in read_records(path):
        fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
        if "replacement" not in fields:
            found = f"it has only {', '.join(fields)[:200]}" if fields else "it has no named fields"
            raise UserError(f'{place} is not a pair: {found}. Give each a "task" and a "replacement".')
        if fields["replacement"] is not None:
            task, replacement = text_field(place, fields, "task"), text_field(place, fields, "replacement")
            if same_goal(task, replacement):
                raise UserError(f"{place}: {replacement!r} has the same goal as its task. Give a task with another.")
            pairs.setdefault(task, set()).add(replacement)
    if not pairs:
        raise UserError(f'{path} holds no replacement. Write {{"task": "...", "replacement": "..."}} on each line.')
    known = set(tasks) or pairs.keys()  # an environment may tell its tasks only later
    unused = [task for task in pairs if task not in known]
    if unused:
        problem = f"{len(unused)} of the {len(pairs)} tasks in {path} are in no episode, such as {unused[0]!r}."
        if len(unused) == len(pairs):
            raise UserError(f"{problem} Write each task as `python perturb.py DATA` prints it.")
        warn(problem)
    return {task: sorted(replacements) for task, replacements in pairs.items()}


def text_field(place: str, record: dict[str, Any], key: str) -> str:
    text = next((value for name, value in record.items() if name.strip().lower() == key), None)
    if not isinstance(text, str) or not text.strip():
        raise UserError(f'{place}: "{key}" is missing, empty or not text. Give it as a string.')
    return text.strip()

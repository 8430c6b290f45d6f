"""Read episodes from the files that people have. docs/data.md lists the formats."""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

from tpnll import cli
from tpnll.cli import UserError
from tpnll.episodes import Episode, Step, find_action, markdown_marker
from tpnll.logs.formats import COMPLETION, CONVERSATION, PROMPT, read_chat
from tpnll.logs.formats.fields import pick
from tpnll.logs.formats.harnesses import plain_record
from tpnll.logs.formats.masks import is_bad_example
from tpnll.logs.formats.sessions import sessions
from tpnll.logs.formats.turns import Chat, is_turn
from tpnll.logs.formats.written import has_tag
from tpnll.logs.readers import Reader
from tpnll.logs.records import Records, data_files, file_records, refuse
from tpnll.logs.shared_text import compared
from tpnll.logs.tasks import Found, find_task, marked_steps

EPISODE_ID = ("episode_id", "traj_id", "traj_uid", "trajectory_id", "conversation_id", "episode", "env_id")
STEP_NUMBER = ("step", "turn", "step_id", "step_idx", "step_index", "turn_id", "turn_idx", "turn_index")
STRUCTURE = re.compile(markdown_marker("Thought|Think|Reasoning") + r"|^```|</[\w:-]+>", re.I | re.M)
NO_MARKER = (
    "a reply has a thought, code or tags but no known marker. If only a part is its action, give --action-pattern"
)
QUOTED = 120  # characters of a doubtful text
EXPLAINED = 20  # skipped records whose problem is told in full; the others are listed by place


class Row(NamedTuple):
    """A record that has been read. It is an episode, or one step of the episode with its id."""

    file: str
    place: str
    episode_id: str | None
    step: int | None
    own_id: str | None
    chat: Chat
    found: Found


def conversation_key(row: Row) -> object:
    """Records with other ids or other tools are other conversations, however alike they begin."""
    return row.episode_id or row.own_id, str(row.chat.tools)


def read_episodes(
    path: str | Path,
    task_pattern: str | None = None,
    skip_bad: bool = False,
    action_pattern: str | None = None,
    reader: str | None = None,
    conversation_key: Callable[[Row], object] = conversation_key,
) -> list[Episode]:
    """The episodes of a file or folder. Whatever was guessed or skipped is told once, at the end."""
    tasks, actions = compiled(task_pattern, "--task-pattern"), compiled(action_pattern, "--action-pattern")
    records_of = Reader(reader).records if reader else file_records
    skipped: list[str] = []
    on_bad = skipped.append if skip_bad else refuse
    hint = "" if skip_bad else " --skip-bad goes on past such records."

    chats, bad_examples = [], []
    for name, file in data_files(Path(path), any_kind=bool(reader)):
        for place, record in conversations(sessions(records_of(name, file, on_bad))):
            try:
                if is_bad_example(record):
                    bad_examples.append(place)
                else:
                    chats.append((name, place, *identity(record), read_chat(record, actions)))
            except UserError as error:
                on_bad(f"{place}: {error}{hint}")
    if bad_examples:
        cli.warn(f"{len(bad_examples)} record(s) are labelled false, and are left out, such as {bad_examples[0]}.")

    rows: list[Row] = []
    has_calls = any(message.tool_calls for *_, chat in chats for message in chat.messages)
    for name, place, episode_id, step, own_id, chat in chats:
        try:
            if has_calls and chat.listed:  # an agent that writes commands needs its list where it is
                chat.move_tools()
            rows.append(Row(name, place, episode_id, step, own_id, chat, find_task(chat, tasks)))
        except UserError as error:
            on_bad(f"{place}: {error}{hint}")

    read: list[tuple[Row, Episode]] = []
    for row in with_compared_tasks(rows):
        try:
            read.append((row, Episode(row.place, row.found.task, marked_steps(row.chat, row.found))))
        except UserError as error:
            on_bad(f"{row.place}: {error}{hint}")
    check_actions(read, actions)
    read = without_beginnings(read, conversation_key)

    report([row for row, _ in read], skipped)
    if not read:
        raise UserError(f"{path} holds no episode that can be read. docs/data.md shows the formats, and --reader.")
    return [episode for _, in_file in groupby(read, lambda pair: pair[0].file) for episode in joined(in_file)]


def compiled(pattern: str | None, option: str = "--task-pattern") -> re.Pattern[str] | None:
    try:
        return re.compile(pattern, re.M) if pattern else None
    except (re.error, OverflowError) as error:
        raise UserError(f"{option} is not a regular expression ({error}). Write it like 'Label: (.+)'.") from error


def identity(record: Any) -> tuple[str | None, int | None, str | None]:
    """The episode id, the step number and the record's own id. That of a logged request names no episode."""
    name, written = pick(record, *EPISODE_ID), str(pick(record, *STEP_NUMBER))
    number = int(float(written)) if re.fullmatch(r"[0-9]{1,9}(\.0)?", written) else None
    is_request = number is not None or pick(record, "request", "response", "choices", "model") is not None
    own = None if is_request else pick(record, "id")
    return None if name is None else str(name), number, None if own is None else str(own)


def with_compared_tasks(rows: list[Row]) -> list[Row]:
    """The rows with the tasks that their comparison gives. The steps of one episode differ in more than that."""
    steps = [row for row in rows if len(row.chat.replies()) == 1]
    ids = Counter(row.episode_id for row in steps if row.episode_id is not None)
    if len({row.step for row in steps}) > 1 or max(ids.values(), default=0) > 1:
        return rows
    found = compared([row.chat for row in rows], [row.found for row in rows])
    return [row._replace(found=one) for row, one in zip(rows, found, strict=True)]


def check_actions(read: Sequence[tuple[Row, Episode]], pattern: re.Pattern[str] | None) -> None:
    matched = False
    for row, episode in read:
        if not all(episode.actions):
            row.chat.doubts["a reply has no action, and is kept as a step"] = episode.task
        has_calls = any(step.reply.tool_calls for step in episode.steps)
        for text in (step.reply.content for step in episode.steps if not step.reply.tool_calls):
            said = text.rpartition("</think>")[2]
            if pattern and pattern.search(text):
                matched = True
            elif pattern:
                row.chat.doubts["--action-pattern does not match a reply, which is read as without it"] = text
            elif has_tag(said):
                row.chat.doubts["a recording has a garbled call, which stays text, as it was played"] = text
            elif not has_calls and STRUCTURE.search(said) and not find_action(text)[1]:
                row.chat.doubts[NO_MARKER] = text
    if pattern and read and not matched:
        raise UserError(f"--action-pattern {pattern.pattern!r} matches no reply without a tool call. Fix the pattern.")


def without_beginnings(
    read: Sequence[tuple[Row, Episode]], conversation_key: Callable[[Row], object]
) -> list[tuple[Row, Episode]]:
    """A log of requests holds each conversation once for every reply, each time a little longer."""
    beginnings, wholes = set[int](), []
    for row, episode in read:
        said = ((message.content, message.tool_calls) for message in episode.steps[-1].conversation)
        hashes = list(
            accumulate(said, lambda before, message: hash((before, message)), initial=hash(conversation_key(row)))
        )
        beginnings.update(hashes[step.index + 1] for step in episode.steps[:-1])
        wholes.append(hashes[episode.steps[-1].index + 1])
    kept = [pair for pair, whole in zip(read, wholes, strict=True) if whole not in beginnings]
    if len(kept) < len(read):
        cli.warn(f"{len(read) - len(kept)} record(s) only begin a longer one, which is read in their place.")
    return kept


def report(rows: Sequence[Row], skipped: list[str]) -> None:
    counts, samples = Counter[str](), dict[str, str]()
    for row in rows:
        for doubt, text in row.chat.doubts.items():
            counts[doubt] += 1
            samples.setdefault(doubt, f"{row.place}: {text[:QUOTED]!r}{'…' if text[QUOTED:] else ''}")
    for doubt, count in counts.items():
        cli.warn(f"{doubt}. {count} record(s), such as {samples[doubt]}")
    if skipped:
        places = "; ".join(problem.partition(": ")[0] for problem in skipped[EXPLAINED:])
        lines = [f"skipped {len(skipped)} broken record(s):", *skipped[:EXPLAINED], textwrap.shorten(places, 4000)]
        cli.warn("\n  ".join(filter(None, lines)))


def conversations(records: Iterable[tuple[str, Any]]) -> Records:
    """One conversation at a time: loose turns are gathered, and collections are opened."""
    for (loose, _), run in groupby(records, lambda item: (is_turn(item[1]), pick(item[1], *EPISODE_ID))):
        if loose:
            places, turns = zip(*run, strict=True)
            yield places[0], list(turns)
            continue
        for place, record in run:
            if members := collection(record := plain_record(record)):
                yield from conversations((f"{place}, entry {key!r:.60}", value) for key, value in members)
            else:
                yield place, record


def collection(record: Any) -> list[tuple[Any, Any]]:
    """The members of a list of records, of {"data": [records]}, or of {name: record}. Else nothing."""
    if isinstance(record, list) and any(map(is_record, record)):
        return list(enumerate(record, 1))
    if not isinstance(record, dict) or pick(record, *CONVERSATION, *PROMPT, "text", "rejected") is not None:
        return []
    if pick(record, "request", "responses_create_params", "inputs", "model_calls") is not None:
        return []
    if inner := [(key, value) for key, value in record.items() if isinstance(value, list) and collection(value)]:
        return inner
    return list(record.items()) if 2 * sum(map(is_record, record.values())) > len(record) else []


def is_record(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.search(r"\n(?:>|Action)", value))
    if isinstance(value, list):
        return any(map(is_turn, value))
    return not is_turn(value) and pick(value, *CONVERSATION, *COMPLETION, "reward_model", "schema_version") is not None


def joined(rows: Iterable[tuple[Row, Episode]]) -> list[Episode]:
    """Join rows of one step each into episodes, by their task, their episode id and their step number."""
    groups: list[tuple[Episode, dict[int, tuple[Step, ...]]]] = []
    latest: dict[tuple[str, str], dict[int, tuple[Step, ...]]] = {}
    for (_, _, name, number, *_), row in rows:
        if len(row.steps) > 1 or (name is None and number is None):
            groups.append((row, {0: row.steps}))
            continue
        steps = latest.get(key := (row.task, str(name)), {})
        number = len(steps) if number is None else number
        # Ids are used again, as for a slot in a batch; without one, only the order of the rows tells.
        if not steps or number in steps or (name is None and number < next(reversed(steps))):
            steps = latest[key] = {}
            groups.append((row, steps))
        steps[number] = row.steps
    return [Episode(row.name, row.task, tuple(s for n in sorted(steps) for s in steps[n])) for row, steps in groups]

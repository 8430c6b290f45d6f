"""perturb.py's input and output: episodes in, files of tasks, pairs and corrections, and its command line."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from tpnll import perturb
from tpnll.cli import UserError, flag, progress, warn
from tpnll.episodes import Episode, Message
from tpnll.perturb import NEIGHBOURS, Corruption, Record, Swap
from tpnll.records import read_records, read_text
from tpnll.trajectories import read_episodes


def replacer(
    tasks: Iterable[str], pool: str | None, pairs: str | None, neighbours: int = NEIGHBOURS, by: str = "edit"
) -> Callable[[str, object], str | None]:
    """A function from (task, seed) to a replacement: from the file `pairs`, the file `pool`, or else `tasks`."""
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
    """A task a line, or JSON: strings, or objects with a "task"."""
    text = read_text(path).strip()
    if not text:
        raise UserError(f"{path} is empty. Give one task a line.")
    if text[0] not in "[{" and not {".json", ".jsonl"} & set(Path(path.lower()).suffixes):
        lines = (line.strip() for line in text.split("\n"))
        return [re.sub(r'^"([^"]+)"$', r"\1", line) for line in lines if line]  # as a spreadsheet quotes them
    return [
        words(place, record if isinstance(record, dict) else {"task": record}, "task")
        for place, record in read_records(path)
    ]


def read_pairs(path: str) -> dict[str, set[str]]:
    """Each task's replacements. A null one, which perturb.py prints where it found none, adds nothing."""
    pairs: dict[str, set[str]] = {}
    for place, record in read_records(path):
        if not isinstance(record, dict) or "replacement" not in record:
            raise UserError(f'{place} is not a pair. Write {{"task": "...", "replacement": "..."}}.')
        if record["replacement"] is not None:
            task, replacement = words(place, record, "task"), words(place, record, "replacement")
            if perturb.goal(task) == perturb.goal(replacement):
                raise UserError(f"{place}: {replacement!r} has the same goal as its task. Give a task with another.")
            pairs.setdefault(task, set()).add(replacement)
    if not pairs:
        raise UserError(f'{path} holds no replacement. Write {{"task": "...", "replacement": "..."}} on each line.')
    return pairs


def words(place: str, record: dict[str, Any], key: str) -> str:
    if not isinstance(record.get(key), str) or not record[key].strip():
        raise UserError(f'{place}: "{key}" is missing, empty or not text. Give it as a string.')
    return record[key].strip()


@dataclass(frozen=True)
class Perturbations:
    """What the diagnosis does to one episode. Steps count from 0."""

    kind: str  # the type of task
    last_step: int  # the last that may be probed
    swap: Swap | None
    held_out_swap: Swap | None
    paraphrase: str | None
    corruptions: list[Corruption]


def perturbations(
    episodes: Sequence[Episode],
    all_tasks: Iterable[Episode | str],
    held_out: Sequence[str],
    seed: int,
    corrections: str | None,
) -> list[Perturbations]:
    """One for each episode. Values for swaps come from `all_tasks`: outside the grammars, give whole episodes."""
    everything = list(all_tasks)
    others = [
        Record(other, [], []) if isinstance(other, str) else Record(other.task, other.actions, [])
        for other in everything
    ]
    slots, pool = perturb.Slots(others), perturb.Pool(other.task for other in others)
    known = [*episodes, *(other for other in everything if isinstance(other, Episode))]
    overrides = read_corrections(corrections, known) if corrections else {}
    made = []
    for episode in progress(episodes, "perturbing", len(episodes)):
        task, record = episode.task, record_of(episode)
        key = seed, task, record.actions  # not the episode's name, which changes with its file's
        swap = slots.swap(record, key)
        if not swap and (neighbour := pool.draw(task, key)):
            swap = Swap(neighbour)
        rules = Perturbations(
            perturb.goal(task).kind,
            len(record.actions) - 1,
            swap,
            perturb.held_out_swap(record, held_out, key),
            perturb.paraphrase(task),
            perturb.corruptions(record, key),
        )
        made.append(corrected(rules, *overrides[episode.name]) if episode.name in overrides else rules)
    return made


def record_of(episode: Episode) -> Record:
    """The episode as strings, up to where the user restates the goal."""
    news = [latest(step.prompt) for step in episode.steps]
    record = Record(episode.task, episode.actions, ["\n".join(map(observed, messages)) for messages in news])
    said = ["\n".join(observed(message) for message in messages if message.role == "user") for messages in news]
    return record._replace(actions=record.actions[: perturb.last_step(record, said) + 1])


def latest(prompt: Sequence[Message]) -> Sequence[Message]:
    """The messages since the agent last spoke."""
    starts = [i for i, message in enumerate(prompt, 1) if message.role in ("assistant", "system")]
    return prompt[max(starts, default=0) :]


def observed(message: Message) -> str:
    """A message's text without the task, or anything else that is labelled as no observation."""
    hidden = [span for span in message.spans if span.label != "observation"]
    return perturb.splice(message.content, ((start, end, " " * (end - start)) for start, end, _ in hidden))


def read_corrections(path: str, episodes: Sequence[Episode]) -> dict[str, tuple[str, dict[str, Any]]]:
    """For each episode that the file names, the record's place and the fields of Perturbations that it sets."""
    named, overrides, strangers = {episode.name: episode for episode in episodes}, {}, []
    for place, record in read_records(path):
        expect_keys(place, record, Perturbations, "episode", "task", "actions")
        if not (episode := named.get(name := words(place, record, "episode"))):
            strangers.append(name)
            continue
        if name in overrides:
            raise UserError(f"{place} names {name!r} a second time. Keep one record for each episode.")
        if record.get("task", episode.task) != episode.task:
            raise UserError(f"{place}: the task of {name!r} is {episode.task!r}. Write the file again with --probes.")
        overrides[name] = place, read_fields(place, record, episode)
    if not overrides:
        raise UserError(
            f"{path} names no episode of this data, such as {next(iter(named), '')!r}. Start from --probes."
        )
    if strangers:
        warn(f"{len(strangers)} records of {path} name no episode of this data, such as {strangers[0]!r}.")
    return overrides


def read_fields(place: str, record: dict[str, Any], episode: Episode) -> dict[str, Any]:
    def optional(place: str, record: dict[str, Any], key: str) -> str | None:
        return None if record.get(key) is None else words(place, record, key)

    def step(place: str, record: dict[str, Any], key: str, required: bool = False) -> int | None:
        value, steps = record.get(key), range(len(episode.steps))
        if (required or value is not None) and (isinstance(value, bool) or value not in steps):
            raise UserError(f'{place}: "{key}" is {json.dumps(value)}. Give a step from 0 to {steps[-1]}.')
        return None if value is None else int(value)  # pandas writes 3.0

    def swap(place: str, record: Any) -> Swap:
        expect_keys(place, record, Swap)
        replacement = words(place, record, "replacement")
        checked, quiz = record.get("checked", True), record.get("knowledge")
        if perturb.goal(replacement) == perturb.goal(episode.task):
            raise UserError(f"{place}: {replacement!r} has the same goal as its task. Give a task with another.")
        if not isinstance(checked, bool):
            raise UserError(f'{place}: "checked" is {json.dumps(checked)}. Give true or false.')
        if quiz is not None and not (isinstance(quiz, list) and [type(part) for part in quiz] == [str] * 3):
            raise UserError(f'{place}: "knowledge" takes three strings: a question, its right option and a wrong one.')
        changed, right = optional(place, record, "changed") or "unknown", optional(place, record, "right_action")
        knowledge = tuple(quiz) if quiz else None
        return Swap(replacement, changed, step(place, record, "decisive"), right, checked, knowledge)

    def corruption(place: str, record: Any) -> Corruption:
        expect_keys(place, record, Corruption)
        if record.get("kind") not in ("removed", "inserted"):
            raise UserError(f'{place}: "kind" is {json.dumps(record.get("kind"))}. Give "removed" or "inserted".')
        if (text := words(place, record, "text")) == episode.task:
            raise UserError(f'{place}: "text" is the task itself. Give the damaged task.')
        return Corruption(text, record["kind"], words(place, record, "words"), step(place, record, "step"))

    def listed(key: str) -> list[Corruption]:
        if not isinstance(record[key], list | None):
            raise UserError(f'{place}: "{key}" is not a list. Put square brackets around it.')
        return [corruption(f"{place}, corruption {i}", item) for i, item in enumerate(record[key] or [], 1)]

    readers: dict[str, Callable[[str], Any]] = {
        "kind": lambda key: words(place, record, key),
        "last_step": lambda key: step(place, record, key, required=True),
        "paraphrase": lambda key: optional(place, record, key),
        "corruptions": listed,
    }
    for key in ("swap", "held_out_swap"):
        readers[key] = lambda key: None if record[key] is None else swap(f"{place}, {key}", record[key])
    return {key: read(key) for key, read in readers.items() if key in record}


def expect_keys(place: str, record: Any, shape: type, *more: str) -> None:
    keys = [*more, *(field.name for field in fields(shape))]
    if not isinstance(record, dict):
        raise UserError(f"{place} is not a JSON object. Give one with the keys {', '.join(keys)}.")
    if unknown := [key for key in record if key not in keys]:
        raise UserError(f"{place} has the unknown key {unknown[0]!r}. The keys are {', '.join(keys)}.")


def corrected(rules: Perturbations, place: str, given: dict[str, Any]) -> Perturbations:
    result = replace(rules, **given)
    new, old = result.swap, rules.swap
    if new and old and old.right_action and new.right_action == old.right_action and new.replacement != old.replacement:
        warn(f'{place}: the replacement is new, but "right_action" is not. Check it, and "decisive" too.')
    steps = [swap.decisive for swap in (result.swap, result.held_out_swap) if swap]
    latest_step = max((step or 0 for step in [*steps, *(c.step for c in result.corruptions)]), default=0)
    if latest_step > result.last_step:
        raise UserError(
            f'{place}: step {latest_step} comes after "last_step", {result.last_step}. Mend one of the two.'
        )
    return result


@dataclass(frozen=True)
class Settings:
    file: str | None = flag(None, "the episodes", positional=True)
    probes: bool = flag(False, "write the diagnosis's swaps, decisive steps, paraphrases and corruptions instead")
    pool: str | None = flag(None, "a file of tasks to take replacements from, in place of the episodes' own")
    pairs: str | None = flag(None, 'a file of {"task": ..., "replacement": ...} records')
    task_pattern: str | None = flag(None, "a regular expression whose first group is the task")
    skip_bad: bool = flag(False, "go on past broken records, and list them")
    seed: int = flag(0, "the seed of every draw")


def show(settings: Settings) -> None:
    """Print a JSON line for each episode."""
    if not settings.file:
        raise UserError("Name a file of episodes: python perturb.py episodes.jsonl")
    if settings.probes and settings.pairs:
        raise UserError("--pairs is for training. To choose a probe's replacement, edit what --probes writes.")
    episodes = read_episodes(settings.file, settings.task_pattern, settings.skip_bad)
    for row in (probe_rows if settings.probes else swap_rows)(episodes, settings):
        sys.stdout.buffer.write(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def probe_rows(episodes: Sequence[Episode], settings: Settings) -> Iterator[dict[str, Any]]:
    made = perturbations(episodes, read_pool(settings.pool) if settings.pool else episodes, [], settings.seed, None)
    for episode, probes in zip(episodes, made, strict=True):
        row = {"episode": episode.name, "task": episode.task, "actions": episode.actions} | asdict(probes)
        del row["held_out_swap"]  # only the diagnosis knows the held-out tasks, and a null would overrule it
        yield row
    if lacking := sum(not probes.swap or probes.swap.decisive is None for probes in made):
        cause = " Outside the built-in environments a swap's values come from actions, which --pool lacks."
        warn(f"{lacking} of {len(made)} episodes have no decisive step. Add one by hand.{cause * bool(settings.pool)}")


def swap_rows(episodes: Sequence[Episode], settings: Settings) -> Iterator[dict[str, Any]]:
    draw, unswapped = replacer((episode.task for episode in episodes), settings.pool, settings.pairs), 0
    for index, episode in enumerate(episodes):
        replacement = draw(episode.task, f"{settings.seed} 0 {index}")  # as in the first epoch of training
        messages = [*episode.steps[-1].prompt, episode.steps[-1].reply]
        unswapped += replacement is None
        yield {
            "episode": episode.name,
            "task": episode.task,
            "replacement": replacement,
            "copies": sum(len(message.labelled("task")) for message in messages),
            "actions": episode.actions,
            "messages": [message.plain() for message in messages],
            "perturbed": replacement and [message.with_task(replacement).plain() for message in messages],
        }
    if unswapped:
        warn(f"{unswapped} of {len(episodes)} episodes have no replacement. --pool or --pairs can give them one.")

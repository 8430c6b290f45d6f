"""Each episode's perturbations: from the rules, and from a probe file that corrects them."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from tpnll import perturb
from tpnll.cli import UserError, flag, masked, progress, refuse_idle, warn
from tpnll.data.actions import calls_of
from tpnll.data.dialogues import Dialogue
from tpnll.data.episodes import Episode, Message
from tpnll.data.pools import text_field
from tpnll.data.records import read_records
from tpnll.data.swaps import Rules
from tpnll.perturb import KINDS, Corruption, Perturbations, Record, Swap, find_copies

Corrections = dict[str, tuple[str, dict[str, Any]]]  # by episode: the record's place, and the fields that it sets
RECORD_KEYS = (
    *("episode", "task", "actions", "kind", "last_step", "swap", "swaps", "held_out_swap"),
    *("paraphrase", "paraphrase_writer", "corruptions"),
)


@dataclass(frozen=True)
class Swapping:
    """The swaps."""

    kinds: str | tuple[str, ...] = flag(",".join(KINDS), "the kinds of swap to make; may be given again")
    writer: str | None = flag(None, "a model that proposes swaps, paraphrases and corruptions where rules find none")
    writer_url: str | None = flag(None, "the writer's endpoint, with its key in TPNLL_WRITER_API_KEY (default: local)")
    reuse: bool = flag(False, "use the answers that a remote model gave in an earlier run")

    def wanted_kinds(self) -> list[str]:
        given = self.kinds if isinstance(self.kinds, str) else ",".join(self.kinds)
        named = given.replace(",", " ").lower().split()
        if not named or not set(named) <= set(KINDS):
            raise UserError(f"--kinds is {given!r}. Give one or more of {','.join(KINDS)}.")
        if not self.writer:
            refuse_idle(self, ["writer_url"], "without --writer")
        return [kind for kind in KINDS if kind in named]


def perturbations(
    episodes: Sequence[Episode],
    all_tasks: Iterable[Episode | str],
    held_out: Sequence[str],
    seed: int,
    corrections: str | Corrections | None,
    kinds: Sequence[str] = KINDS,
) -> list[Perturbations]:
    """One for each episode. The rules learn from `all_tasks`. `corrections` is a probe file, or its records."""
    everything = list(all_tasks)
    log = [other for other in everything if isinstance(other, Episode)] or list(episodes)
    tasks = [other if isinstance(other, str) else other.task for other in everything]
    slots, pool = perturb.Slots(Record(task, [], []) for task in tasks), perturb.Pool(tasks)
    rules = Rules(episode for episode in log if not has_grammar(episode))
    overrides = read_corrections(corrections, [*episodes, *log]) if isinstance(corrections, str) else corrections or {}
    made = []
    for episode in progress(episodes, "perturbing", len(episodes)):
        swaps = None if has_grammar(episode) else rules.swaps(episode, seed)
        changes = perturb.perturbations(record_of(episode), slots, pool, held_out, seed, swaps)
        if episode.name in overrides:
            changes = corrected(changes, *overrides[episode.name])
        if any(swap.kind not in kinds for swap in changes.swaps):
            changes = changes.with_swaps([swap for swap in changes.swaps if swap.kind in kinds])
        made.append(changes)
    return made


def has_grammar(episode: Episode) -> bool:
    return perturb.goal(episode.task).domain != "text"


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


def read_corrections(path: str, episodes: Sequence[Episode]) -> Corrections:
    return corrections_in(path, read_records(path), episodes)


def corrections_in(path: str, records: Iterable[tuple[str, Any]], episodes: Sequence[Episode]) -> Corrections:
    named, overrides, strangers = {episode.name: episode for episode in episodes}, {}, []
    for place, record in records:
        expect_keys(place, record, RECORD_KEYS)
        if not (episode := named.get(name := text_field(place, record, "episode"))):
            strangers.append(name)
            continue
        if name in overrides:
            raise UserError(f"{place} names {name!r} a second time. Keep one record for each episode.")
        if masked(record.get("task", episode.task)) != masked(episode.task):
            raise UserError(
                f"{place}: the task of {name!r} is {episode.task!r}. Give the log that the probes were made "
                "from as the first --data, or start from `perturb.py LOG --probes`."
            )
        overrides[name] = place, read_fields(place, record, episode)
    if not overrides:
        raise UserError(
            f"{path} names no episode of this data, such as {next(iter(named), '')!r}. An episode goes by its file's "
            "name and its line. Give the log under its old name, or start from `perturb.py LOG --probes`."
        )
    if strangers:
        warn(f"{len(strangers)} records of {path} name no episode of this data, such as {strangers[0]!r}.")
    return overrides


def read_fields(place: str, record: dict[str, Any], episode: Episode) -> dict[str, Any]:
    def optional(place: str, record: dict[str, Any], key: str) -> str | None:
        return None if record.get(key) is None else text_field(place, record, key)

    def step(place: str, record: dict[str, Any], key: str, required: bool = False) -> int | None:
        value, steps = record.get(key), range(len(episode.steps))
        if (required or value is not None) and (isinstance(value, bool) or value not in steps):
            raise UserError(f'{place}: "{key}" is {json.dumps(value)}. Give a step from 0 to {steps[-1]}.')
        return None if value is None else int(value)  # pandas writes 3.0

    def swap(place: str, record: Any) -> Swap:
        expect_keys(place, record, [field.name for field in fields(Swap)])
        kind, decisive = optional(place, record, "kind") or "", step(place, record, "decisive")
        if kind and kind not in KINDS:
            raise UserError(f'{place}: "kind" is {kind!r}. Give one of {", ".join(KINDS)}.')
        edits = read_edits(place, record.get("edits") or [], episode, kind, decisive)
        is_left_out = edits and record.get("replacement") is None
        replacement = episode.task if is_left_out else text_field(place, record, "replacement")
        checked, quiz = record.get("checked", True), record.get("knowledge")
        if not edits and perturb.goal(replacement) == perturb.goal(episode.task):
            raise UserError(f"{place}: {replacement!r} has the same goal as its task. Give a task with another.")
        if not isinstance(checked, bool):
            raise UserError(f'{place}: "checked" is {json.dumps(checked)}. Give true or false.')
        if quiz is not None and not (isinstance(quiz, list) and [type(part) for part in quiz] == [str] * 3):
            raise UserError(f'{place}: "knowledge" takes three strings: a question, its right option and a wrong one.')
        if isinstance(record.get("right_action"), dict | list) and calls_of(json.dumps(record["right_action"])):
            record = record | {"right_action": json.dumps(record["right_action"], ensure_ascii=False)}
        changed, right = optional(place, record, "changed") or "unknown", optional(place, record, "right_action")
        knowledge, writer = tuple(quiz) if quiz else None, optional(place, record, "writer")
        return Swap(replacement, changed, decisive, right, checked, knowledge, kind, edits, writer)

    def corruption(place: str, record: Any) -> Corruption:
        expect_keys(place, record, [field.name for field in fields(Corruption)])
        if record.get("kind") not in ("removed", "inserted"):
            raise UserError(f'{place}: "kind" is {json.dumps(record.get("kind"))}. Give "removed" or "inserted".')
        if (text := text_field(place, record, "text")) == episode.task:
            raise UserError(f'{place}: "text" is the task itself. Give the damaged task.')
        words, writer = text_field(place, record, "words"), optional(place, record, "writer")
        return Corruption(text, record["kind"], words, step(place, record, "step"), writer)

    def listed(key: str, read: Callable[[str, Any], Any]) -> list[Any]:
        if not isinstance(record[key], list | None):
            raise UserError(f'{place}: "{key}" is not a list. Put square brackets around it.')
        return [read(f"{place}, {key[:-1]} {i}", item) for i, item in enumerate(record[key] or [], 1)]

    readers: dict[str, Callable[[str], Any]] = {
        "kind": lambda key: text_field(place, record, key),
        "last_step": lambda key: step(place, record, key, required=True),
        "paraphrase": lambda key: optional(place, record, key),
        "paraphrase_writer": lambda key: optional(place, record, key),
        "corruptions": lambda key: listed(key, corruption),
        "swaps": lambda key: listed(key, swap),
    }
    for key in ("swap", "held_out_swap"):
        readers[key] = lambda key: None if record[key] is None else swap(f"{place}, {key}", record[key])
    return {key: read(key) for key, read in readers.items() if key in record}


def read_edits(place: str, edits: Any, episode: Episode, kind: str, step: int | None) -> tuple[tuple[str, str], ...]:
    pairs = edits if isinstance(edits, list) else [edits]
    if not all(isinstance(pair, list) and [type(words) for words in pair] == [str, str] for pair in pairs):
        raise UserError(f'{place}: "edits" takes a list of pairs, such as [["old words", "new words"]].')
    turns = Dialogue(episode).turns(len(episode.steps) if step is None else step)[1:] if pairs else []
    for old, new in pairs:
        where = turns[-1:] if kind == "withdrawal" else turns
        if old == new or not old.strip() or not any(find_copies(turn, old) for turn in where):
            raise UserError(
                f"{place}: the edit of {old!r} changes nothing that the user says before the decisive step. "
                'Quote a later turn exactly, and change the task itself with "replacement".'
            )
    return tuple((old, new) for old, new in pairs)


def expect_keys(place: str, record: Any, keys: Sequence[str]) -> None:
    if not isinstance(record, dict):
        raise UserError(f"{place} is not a JSON object. Give one with the keys {', '.join(keys)}.")
    if unknown := [key for key in record if key not in keys]:
        raise UserError(f"{place} has the unknown key {unknown[0]!r}. The keys are {', '.join(keys)}.")


def corrected(rules: Perturbations, place: str, given: dict[str, Any]) -> Perturbations:
    result = replace(rules, **{key: value for key, value in given.items() if key != "swaps"})
    if "swap" in given or "swaps" in given:
        result = result.with_swaps(given_swaps(rules, place, given))
        result = replace(result, last_step=given.get("last_step", result.last_step))
    new, old = result.swap, rules.swap
    if new and old and old.right_action and new.right_action == old.right_action and new.replacement != old.replacement:
        warn(f'{place}: the replacement is new, but "right_action" is not. Check it, and "decisive" too.')
    steps = [swap.decisive for swap in (result.swap, *result.more_swaps, result.held_out_swap) if swap]
    latest_step = max((step or 0 for step in [*steps, *(c.step for c in result.corruptions)]), default=0)
    if latest_step > result.last_step:
        raise UserError(f'{place}: step {latest_step} comes after "last_step", {result.last_step}. Fix one of the two.')
    return result


def given_swaps(rules: Perturbations, place: str, given: dict[str, Any]) -> list[Swap]:
    """A record has its first swap twice, as `swap` and in `swaps`. Whichever of the two was edited counts."""
    swaps = given.get("swaps", [])
    if "swap" not in given or given["swap"] in swaps:
        return swaps
    first = given["swap"]
    if "swaps" in given and first == rules.swap and first in rules.swaps:
        return swaps
    if first is None:
        return swaps if rules.swap is None else []
    if swaps and not first.checked:
        return swaps  # an episode's neighbour gives way to the swaps that were added
    if swaps and swaps[0] != rules.swap:
        warn(f'{place}: "swap" is not in "swaps", and takes the place of its first. To use the list, delete "swap".')
    return [first, *swaps[1:]]

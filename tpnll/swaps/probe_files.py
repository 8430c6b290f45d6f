"""Each episode's perturbations: from the rules, and from a probe file that corrects them."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from typing import Any

from tpnll import perturb
from tpnll.cli import UserError, flag, progress, refuse_idle, unmasked, warn
from tpnll.episodes import Episode, actions_until_restated, text_field
from tpnll.grammars import goal, has_grammar, paraphrase
from tpnll.logs.records import read_records
from tpnll.perturb import KINDS, Corruption, Pool, Swap, calls_of, find_copies, same_goal, words
from tpnll.swaps.actions import action_of
from tpnll.swaps.dialogues import Dialogue
from tpnll.swaps.exclusions import is_about
from tpnll.swaps.missing import missing_task_swap
from tpnll.swaps.rules import Rules
from tpnll.swaps.slots import Slots, held_out_swap, record_of, slot_corruptions, slot_swaps

Corrections = dict[str, tuple[str, dict[str, Any]]]  # by episode: the record's place, and the fields that it sets
RECORD_KEYS = (
    *("episode", "task", "actions", "kind", "last_step", "swaps", "paraphrase", "paraphrase_writer", "corruptions"),
    *("swap", "held_out_swap"),  # of older files
)


@dataclass(frozen=True)
class Swapping:
    """The swaps."""

    kinds: str | tuple[str, ...] = flag(",".join(KINDS), "the kinds of swap to make; may be given again")
    exclude: str | tuple[str, ...] | None = flag(None, "TOOL,...: no swap asks for these tools, or tests them")
    writer: str | None = flag(None, "a model that writes requests for uncalled tools, and swaps where rules find none")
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


@dataclass(frozen=True)
class Perturbations:
    """All that the diagnosis does to an episode. Steps count from 0."""

    kind: str  # the type of task
    last_step: int  # the last that may be probed
    swaps: list[Swap]  # doubtful and held-out ones last. The first is probed at other steps than its decisive one too.
    paraphrase: str | None
    corruptions: list[Corruption]
    paraphrase_writer: str | None = None

    @property
    def checked_swaps(self) -> list[Swap]:
        """Those that can give their kind a verdict."""
        return [swap for swap in self.swaps if swap.checked and swap.decisive is not None and not swap.held_out]

    @property
    def held_out_swaps(self) -> list[Swap]:
        return [swap for swap in self.swaps if swap.held_out]

    @property
    def doubtful_swaps(self) -> list[Swap]:
        return [swap for swap in self.swaps if swap.is_doubtful and not swap.held_out]

    def with_swaps(self, swaps: Sequence[Swap]) -> "Perturbations":
        """These in the place of all but the doubtful and the held-out ones."""
        last = max([self.last_step, *(swap.decisive or 0 for swap in swaps)])
        return replace(self, swaps=[*swaps, *self.doubtful_swaps, *self.held_out_swaps], last_step=last)

    def without(self, tools: frozenset[str]) -> "Perturbations":
        return replace(self, swaps=[swap for swap in self.swaps if not is_about(swap, tools)])

    def row(self, episode: Episode) -> dict[str, Any]:
        """The episode's record in a probe file."""
        return {"episode": episode.name, "task": episode.task, "actions": episode.actions} | asdict(self)


def perturbations(
    episodes: Sequence[Episode],
    all_tasks: Iterable[Episode | str],
    held_out: Sequence[str],
    seed: int,
    corrections: Corrections | None = None,
    kinds: Sequence[str] = KINDS,
    rules: Rules | None = None,
) -> list[Perturbations]:
    """One for each episode. The rules learn from `all_tasks`. `corrections` are a probe file's records."""
    everything = list(all_tasks)
    log = [other for other in everything if isinstance(other, Episode)] or list(episodes)
    tasks = [other if isinstance(other, str) else other.task for other in everything]
    slots, pool, missing = Slots(tasks), Pool(tasks), Pool(held_out)
    rules = rules or Rules(log)
    made = []
    for episode in progress(episodes, "perturbing", len(episodes)):
        actions = episode.actions if has_grammar(episode.task) else actions_until_restated(episode)
        key = seed, episode.task, actions  # not the episode's name, which changes with its file's
        if has_grammar(episode.task):
            record = record_of(episode)
            swaps, corruptions = slot_swaps(record, slots, key), slot_corruptions(record, key)
            unseen = list(filter(None, [held_out_swap(record, held_out, key)]))
        else:
            swaps, corruptions = rules.swaps(episode, seed), perturb.corruptions(episode.task, actions, key)
            unseen = list(filter(None, [missing_task_swap(episode, missing, key)]))
        if not swaps:  # a neighbour may mean the same, and so gives no verdict
            swaps = [Swap(neighbour) for neighbour in [pool.draw(episode.task, key)] if neighbour]
        changes = Perturbations(
            goal(episode.task).kind, len(actions) - 1, unseen, paraphrase(episode.task), corruptions
        )
        changes = changes.with_swaps(swaps)
        if corrections and episode.name in corrections:
            changes = corrected(changes, *corrections[episode.name])
        if any(swap.kind not in kinds for swap in changes.checked_swaps):
            changes = changes.with_swaps([swap for swap in changes.checked_swaps if swap.kind in kinds])
        made.append(changes.without(rules.excluded))
    return made


def read_corrections(path: str, episodes: Sequence[Episode]) -> Corrections:
    corrections = corrections_in(path, read_records(path), episodes)
    offered = {tool["function"]["name"] for episode in episodes for tool in episode.steps[0].tools}
    for name, (place, given) in corrections.items() if offered else ():
        called = {call["name"] for swap in given.get("swaps", ()) for call in calls_of(swap.right_action or "")}
        if unknown := called - offered:
            raise UserError(
                f"{place}: for {name}, the right action's tool is not offered, {min(unknown)!r}. Correct it."
            )
    return corrections


def corrections_in(path: str, records: Iterable[tuple[str, Any]], episodes: Sequence[Episode]) -> Corrections:
    named, overrides, strangers = {episode.name: episode for episode in episodes}, {}, []
    whole_log = cache(lambda: str([episode.content() for episode in episodes]))
    for place, record in records:
        expect_keys(place, record, RECORD_KEYS)
        if not (episode := named.get(name := text_field(place, record, "episode"))):
            strangers.append(name)
            continue
        if name in overrides:
            raise UserError(f"{place} names {name!r} a second time. Keep one record for each episode.")
        record = unmasked(record, whole_log)
        if record.get("task", episode.task) != episode.task:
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
        tool, doubt = optional(place, record, "tool"), optional(place, record, "doubt")
        if tool and kind != "uncalled" and tool not in Dialogue(episode).first_steps():
            raise UserError(f'{place}: "tool" is {tool!r}, which this episode never calls. Give one that it does.')
        edits = read_edits(place, record.get("edits") or [], episode, kind, decisive)
        is_left_out = edits and record.get("replacement") is None
        replacement = episode.task if is_left_out else text_field(place, record, "replacement")
        checked, held_out = record.get("checked", not doubt), record.get("held_out", False)
        quiz = record.get("knowledge")
        if not edits and same_goal(replacement, episode.task):
            raise UserError(f"{place}: {replacement!r} has the same goal as its task. Give a task with another.")
        for key, value in ("checked", checked), ("held_out", held_out):
            if not isinstance(value, bool):
                raise UserError(f'{place}: "{key}" is {json.dumps(value)}. Give true or false.')
        if quiz is not None and not (isinstance(quiz, list) and [type(part) for part in quiz] == [str] * 3):
            raise UserError(f'{place}: "knowledge" takes three strings: a question, its right option and a wrong one.')
        if isinstance(record.get("right_action"), dict | list) and calls_of(json.dumps(record["right_action"])):
            record = record | {"right_action": json.dumps(record["right_action"], ensure_ascii=False)}
        changed, right = optional(place, record, "changed") or "unknown", optional(place, record, "right_action")
        knowledge, writer = tuple(quiz) if quiz else None, optional(place, record, "writer")
        found = Swap(
            replacement, changed, decisive, right, checked, knowledge, kind, edits, writer, held_out, tool, doubt
        )
        fallbacks = record.get("fallbacks") or []
        if not (isinstance(fallbacks, list) and all(isinstance(name, str) for name in fallbacks)):
            raise UserError(f'{place}: "fallbacks" is {json.dumps(fallbacks)}. Give a list of the names of tools.')
        found = replace(found, fallbacks=tuple(fallbacks))
        return uncalled_swap(place, found) if kind == "uncalled" else found

    def corruption(place: str, record: Any) -> Corruption:
        expect_keys(place, record, [field.name for field in fields(Corruption)])
        if record.get("kind") not in ("removed", "inserted"):
            raise UserError(f'{place}: "kind" is {json.dumps(record.get("kind"))}. Give "removed" or "inserted".')
        if (text := text_field(place, record, "text")) == episode.task:
            raise UserError(f'{place}: "text" is the task itself. Give the damaged task.')
        damaged, writer = text_field(place, record, "words"), optional(place, record, "writer")
        return Corruption(text, record["kind"], damaged, step(place, record, "step"), writer)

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


def uncalled_swap(place: str, swap: Swap) -> Swap:
    """It names its tool in `tool`, in `right_action`, or in both."""
    right = swap.right_action or action_of([{"name": swap.tool, "arguments": {}}])
    tools = [call["name"] for call in calls_of(right)]
    if len(tools) != 1 or swap.tool not in (None, tools[0]) or swap.decisive is None:
        raise UserError(f'{place}: an uncalled swap needs "decisive", and one tool as "tool" or in "right_action".')
    return replace(swap, right_action=right, tool=tools[0])


def read_edits(place: str, edits: Any, episode: Episode, kind: str, step: int | None) -> tuple[tuple[str, str], ...]:
    pairs = edits if isinstance(edits, list) else [edits]
    if not all(isinstance(pair, list) and [type(words) for words in pair] == [str, str] for pair in pairs):
        raise UserError(f'{place}: "edits" takes a list of pairs, such as [["old words", "new words"]].')
    for old, new in pairs:
        dialogue = Dialogue(episode)
        turns = dialogue.turns(len(episode.steps) if step is None else step)[1:]
        where = {"withdrawal": turns[-1:], "policy": [dialogue.system]}.get(kind, turns)
        if old == new or not old.strip() or not any(find_copies(turn, old) for turn in where):
            if kind == "policy":
                raise UserError(f"{place}: the edit of {old!r} changes nothing in the system prompt. Quote it exactly.")
            raise UserError(
                f"{place}: the edit of {old!r} changes nothing that the user says before the decisive step. Quote a "
                'later turn exactly. "replacement" changes the task, and "kind": "policy" edits the system prompt.'
            )
    return tuple((old, new) for old, new in pairs)


def expect_keys(place: str, record: Any, keys: Sequence[str]) -> None:
    if not isinstance(record, dict):
        raise UserError(f"{place} is not a JSON object. Give one with the keys {', '.join(keys)}.")
    if unknown := [key for key in record if key not in keys]:
        raise UserError(f"{place} has the unknown key {unknown[0]!r}. The keys are {', '.join(keys)}.")


def corrected(rules: Perturbations, place: str, given: dict[str, Any]) -> Perturbations:
    """The rules' perturbations, with each field that a record has in its place."""
    own = [swap for swap in rules.swaps if not swap.held_out]
    listed = with_first_swap(given, own, place) if "swap" in given else given.get("swaps", own)
    held_out = [swap for swap in listed if swap.held_out]
    if given.get("held_out_swap"):
        held_out.append(replace(given["held_out_swap"], held_out=True))
    elif not held_out and "held_out_swap" not in given:  # perturb.py does not know the held-out tasks
        held_out = rules.held_out_swaps
    result = replace(rules, swaps=held_out).with_swaps([swap for swap in listed if not swap.held_out])
    result = replace(result, **{key: value for key, value in given.items() if "swap" not in key})

    for new, old in zip(listed, own, strict=False):
        if old.right_action and new.right_action == old.right_action and new.replacement != old.replacement:
            gone = (words(old.replacement) - words(new.replacement)) & words(old.right_action)
            if gone:
                raise UserError(
                    f'{place}: "right_action" still has {min(gone)!r}, which the new replacement lacks. '
                    "Correct it, or set it to null."
                )
            if new.kind != "uncalled":  # whose right action any wording of the request leaves as it is
                warn(f'{place}: the replacement is new, but "right_action" is not. Check it, and "decisive" too.')
    steps = [*(swap.decisive for swap in result.swaps), *(corruption.step for corruption in result.corruptions)]
    latest_step = max((step or 0 for step in steps), default=0)
    if latest_step > result.last_step:
        raise UserError(f'{place}: step {latest_step} comes after "last_step", {result.last_step}. Fix one of the two.')
    return result


def with_first_swap(given: dict[str, Any], rules: list[Swap], place: str) -> list[Swap]:
    """Convert an older file, which has its first swap twice: as `swap`, and in `swaps` if that can give a verdict."""
    first, swaps = given["swap"], given.get("swaps", [])
    is_unedited = first in swaps or ("swaps" in given and (first in rules if first else not rules))
    if first and not first.checked:
        return swaps or [first]
    if is_unedited:
        return swaps
    if swaps and swaps[0] not in rules:
        warn(f'{place}: "swap" is not in "swaps", and takes the place of its first. To use the list, delete "swap".')
    return [first, *swaps[1:]] if first else []

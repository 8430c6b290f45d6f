"""Each episode's perturbations: from the rules, and from a probe file that corrects them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tpnll import perturb
from tpnll.cli import UserError, flag, progress, refuse_unused, unmasked, warn
from tpnll.episodes import Episode
from tpnll.grammars import goal, has_grammar, paraphrase
from tpnll.logs.records import read_records
from tpnll.perturb import Corruption, Pool, calls_of, find_copies, same_goal
from tpnll.probes import KINDS, Swap, Writing, message_of, sealed
from tpnll.swaps.actions import action_of, words
from tpnll.swaps.decisive import actions_until_restated, narrowed
from tpnll.swaps.dialogues import Dialogue
from tpnll.swaps.exclusions import is_about
from tpnll.swaps.held_out import missing_task_swap
from tpnll.swaps.pools import text_field
from tpnll.swaps.rules import Rules
from tpnll.swaps.slots import Slots, held_out_swap, record_of, slot_corruptions, slot_swaps
from tpnll.swaps.upgrades import OLD_KEYS, upgraded_fields

Corrections = dict[str, tuple[str, dict[str, Any]]]  # by episode: the record's place, and the fields that it sets


@dataclass(frozen=True)
class Swapping(Writing):
    """The swaps."""

    kinds: str | tuple[str, ...] = flag(",".join(KINDS), "the kinds of swap to make; may be given again")
    writer: str | None = flag(None, "a model that writes requests for uncalled tools, and swaps where rules find none")

    def wanted_kinds(self) -> list[str]:
        given = self.kinds if isinstance(self.kinds, str) else ",".join(self.kinds)
        named = given.replace(",", " ").lower().split()
        if not named or not set(named) <= set(KINDS):
            raise UserError(f"--kinds is {given!r}. Give one or more of {','.join(KINDS)}.")
        if not self.writer:
            refuse_unused(self, ["writer_url"], "without --writer")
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


RECORD_KEYS = "episode", "task", "actions", *(field.name for field in fields(Perturbations))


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
        if not isinstance(record, dict):
            raise UserError(f"{place} is not a JSON object. Give one with the keys {', '.join(RECORD_KEYS)}.")
        if unknown := [key for key in record if key not in RECORD_KEYS + OLD_KEYS]:
            raise UserError(f"{place} has the unknown key {unknown[0]!r}. The keys are {', '.join(RECORD_KEYS)}.")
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
    """Those of `Perturbations` that the record sets. A null list is an empty one."""
    check_steps(place, record, episode)
    given = {}
    for field in (field for field in fields(Perturbations) if field.name in record):
        value, read = record[field.name], {"swaps": read_swap, "corruptions": read_corruption}.get(field.name)
        if read:
            rows = enumerate(validated(f'{place}: "{field.name}"', list[dict], value or []), 1)
            given[field.name] = [read(f"{place}, {field.name[:-1]} {i}", row, episode) for i, row in rows]
        else:
            given[field.name] = validated(f'{place}: "{field.name}"', field.type, value)
    for key in record.keys() & OLD_KEYS:
        rows = validated(f'{place}: "{key}"', list[dict], [record[key]] if record[key] else [])
        given[key] = [read_swap(f"{place}, {key}", row, episode) for row in rows]
    return given


def validated(place: str, kind: Any, value: Any) -> Any:
    try:
        return _validator(kind).validate_python([value])[0]
    except ValidationError as error:
        problem = error.errors()[0]
        key = "".join(f': "{key}"' for key in problem["loc"][1:2] if isinstance(key, str))
        if problem["type"] == "unexpected_keyword_argument":
            raise UserError(f"{place}{key} is an unknown key. docs/perturbations.md lists the keys.") from None
        found = "is incomplete" if problem["loc"][2:] else "is missing"
        found = found if problem["type"] == "missing" else f"has {json.dumps(problem['input']):.200}. {problem['msg']}"
        raise UserError(f"{place}{key} {found}. docs/perturbations.md shows what it takes.") from None


@cache
def _validator(kind: Any) -> TypeAdapter:
    return TypeAdapter(list[kind], config={"extra": "forbid"})


def given_fields(row: dict[str, Any]) -> dict[str, Any]:
    """Without the blanks around a text. A field that is null or empty has its default."""
    stripped = {key: value.strip() if isinstance(value, str) else value for key, value in row.items()}
    return {key: value for key, value in stripped.items() if value not in (None, "")}


def check_steps(place: str, row: dict[str, Any], episode: Episode) -> None:
    steps = range(len(episode.steps))
    kept = row["kept"] if isinstance(row.get("kept"), list) else []
    for key, value in [
        *((key, row.get(key)) for key in ("last_step", "decisive", "step")),
        *(("kept", i) for i in kept),
    ]:
        if value is not None and (isinstance(value, bool) or value not in steps):
            raise UserError(f'{place}: "{key}" is {json.dumps(value)}. Give a step from 0 to {steps[-1]}.')


def read_swap(place: str, row: dict[str, Any], episode: Episode) -> Swap:
    row = given_fields(row)
    check_steps(place, row, episode)
    if isinstance(row.get("right_action"), dict | list) and calls_of(json.dumps(row["right_action"])):
        row["right_action"] = json.dumps(row["right_action"], ensure_ascii=False)
    defaults = {"kind": "intent" if row.get("changed") == "verb" else "value", "checked": "doubt" not in row}
    defaults |= {"replacement": episode.task} if row.get("edits") or row.get("before") else {}
    swap: Swap = validated(place, Swap, defaults | row)

    if swap.kind not in (*KINDS, "unknown"):
        raise UserError(f'{place}: "kind" is {swap.kind!r}. Give one of {", ".join(KINDS)}.')
    if swap.tool and swap.kind != "uncalled" and swap.tool not in Dialogue(episode).first_steps():
        raise UserError(f'{place}: "tool" is {swap.tool!r}, which this episode never calls. Give one that it does.')
    if not (swap.edits or swap.before) and same_goal(swap.replacement, episode.task):
        raise UserError(f"{place}: {swap.replacement!r} has the same goal as its task. Give a task with another.")
    check_edits(place, swap, episode)
    check_label(place, swap, episode)
    return uncalled_swap(place, swap) if swap.kind == "uncalled" else swap


def read_corruption(place: str, row: dict[str, Any], episode: Episode) -> Corruption:
    check_steps(place, row, episode)
    corruption: Corruption = validated(place, Corruption, {"step": None} | given_fields(row))
    if corruption.text == episode.task:
        raise UserError(f'{place}: "text" is the task itself. Give the damaged task.')
    return corruption


def check_label(place: str, swap: Swap, episode: Episode) -> None:
    step = swap.decisive if swap.step is None else swap.step
    if not all(turn.get("role") in ("user", "assistant", "tool") and "content" in turn for turn in swap.before):
        raise UserError(f'{place}: "before" takes messages in OpenAI\'s form, each with a role and a content.')
    try:
        for number, plain in enumerate([swap.label, *swap.next] if swap.label else []):
            if step is None or not message_of(plain, episode.steps[step + number]).action:
                raise ValueError
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UserError(
            f'{place}: "label" and "next" take replies in OpenAI\'s form, from "step" on. Or give a "right_action".'
        ) from None


def with_steps(episode: Episode, swap: Swap, tries_again: bool) -> Swap:
    """With its `step` and its `kept` ones. Once the swap itself is edited, those and its label are out of date.

    If a teacher `tries_again`, it no longer counts that the label was dropped.
    """
    swap = replace(swap, dropped=None) if swap.label or tries_again else swap
    then, now = (str(one.checksum).partition("-")[0] for one in (swap, sealed(episode, swap)))
    if swap.checksum and then != now:
        return narrowed(episode, swap.without_label())
    return narrowed(episode, swap) if swap.step is None else swap


def uncalled_swap(place: str, swap: Swap) -> Swap:
    """It names its tool in `tool`, in `right_action`, or in both."""
    right = swap.right_action or action_of([{"name": swap.tool, "arguments": {}}])
    tools = [call["name"] for call in calls_of(right)]
    if len(tools) != 1 or swap.tool not in (None, tools[0]) or swap.decisive is None:
        raise UserError(f'{place}: an uncalled swap needs "decisive", and one tool as "tool" or in "right_action".')
    return replace(swap, right_action=right, tool=tools[0])


def check_edits(place: str, swap: Swap, episode: Episode) -> None:
    for old, new in swap.edits:
        dialogue = Dialogue(episode)
        turns = dialogue.turns(len(episode.steps) if swap.decisive is None else swap.decisive)[1:]
        where = {"withdrawal": turns[-1:], "policy": [dialogue.system]}.get(swap.kind, turns)
        where = [dialogue.task, *where, *dialogue.actions] if swap.form == "read back" else where
        if old == new or not old.strip() or not any(find_copies(turn, old) for turn in where):
            if swap.kind == "policy":
                raise UserError(f"{place}: the edit of {old!r} changes nothing in the system prompt. Quote it exactly.")
            raise UserError(
                f"{place}: the edit of {old!r} changes nothing that the user says before the decisive step. Quote a "
                'later turn exactly. "replacement" changes the task, and "kind": "policy" edits the system prompt.'
            )


def corrected(rules: Perturbations, place: str, given: dict[str, Any]) -> Perturbations:
    """The rules' perturbations, with each field that a record has in its place."""
    own = [swap for swap in rules.swaps if not swap.held_out]
    given = upgraded_fields(place, given, own)
    listed = given.get("swaps", own)
    held_out = [swap for swap in listed if swap.held_out] or rules.held_out_swaps  # perturb.py does not know those
    result = replace(rules, swaps=held_out).with_swaps([swap for swap in listed if not swap.held_out])
    result = replace(result, **{key: value for key, value in given.items() if key != "swaps"})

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

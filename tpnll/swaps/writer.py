"""A writer model proposes swaps, paraphrases and corruptions where the rules find none. Each proposal is checked."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tpnll import perturb, ranks
from tpnll.agents import question_of
from tpnll.agents.store import Store, usage
from tpnll.cli import say
from tpnll.episodes import Episode, actions_until_restated
from tpnll.logs.grammars import has_grammar
from tpnll.perturb import Swap, calls_of, find_copies, is_speech, operations, parsed, stems, words
from tpnll.swaps.actions import leaves, outcome
from tpnll.swaps.dialogues import Dialogue, mentions
from tpnll.swaps.log import NO_VALUES, has_digit
from tpnll.swaps.probe_files import Perturbations

SHOWN_STEPS = 30
SHOWN_CHARACTERS = 600  # of a tool's result or an action; the user's words are shown whole
MEANINGS = {
    "value": "a value that the user gave, such as a name, a file or a number, becomes another of the same sort",
    "intent": "the words that ask for one operation become words that ask for another",
    "constraint": "a condition on how it is to be done is added, removed or reversed",
    "withdrawal": 'the whole of the user\'s yes, just before an action, becomes a no; "right_action" is null',
    "policy": 'a rule or a value in the system prompt becomes another; "old" quotes the system prompt',
}
SWAPS = """Here is a conversation between a user and an agent.

{transcript}

Change a few of the user's words, so that one of the agent's actions becomes wrong. Propose one change of each of \
these kinds, and leave out a kind that does not suit the conversation:
{kinds}

Answer with a JSON list and nothing else. Each change is an object with these keys:
"kind": the kind
"old": the user's words, quoted exactly
"new": the words to put in their place
"step": the number of the first action that becomes wrong; no earlier action may have used the old words
"right_action": what the agent should do at that step instead, in the same format as its action"""
PARAPHRASE = """Rewrite this request in other words. Keep its meaning, and every name, number and code, exactly. \
Answer with the new request and nothing else.

{task}"""
CORRUPTION = """Quote the few words of this request without which nobody could know what to do. \
Answer with those words and nothing else.

{task}"""
NEGATION = re.compile(r"\b(?:not|no|never|without|nothing|none)\b|n['’]t\b", re.I)


class Dropped(Exception):
    """Why a proposal cannot be used."""


def with_proposals(
    episodes: Sequence[Episode], made: Sequence[Perturbations], writer: Store, name: str, kinds: Sequence[str]
) -> tuple[list[Perturbations], dict[str, Any]]:
    """The perturbations with the proposals that pass, and counts of those kept and dropped."""
    requests: list[tuple[int, str, str]] = []  # the episode, what is wanted, and the prompt
    for i, (episode, changes) in enumerate(zip(episodes, made, strict=True)):
        lacking = [kind for kind in kinds if kind not in {swap.kind for swap in changes.checked_swaps}]
        if not Dialogue(episode).system:
            lacking = [kind for kind in lacking if kind != "policy"]
        if lacking and not (has_grammar(episode) and changes.checked_swaps):
            listed = "\n".join(f"- {kind}: {MEANINGS[kind]}" for kind in lacking)
            requests.append((i, "swaps", SWAPS.format(transcript=transcript(Dialogue(episode)), kinds=listed)))
        if not has_grammar(episode):
            requests.append((i, "paraphrases", PARAPHRASE.format(task=episode.task)))
        if not changes.corruptions:
            requests.append((i, "corruptions", CORRUPTION.format(task=episode.task)))

    questions = [question_of(prompt) for _, _, prompt in requests]
    say(f"To ask of the writer, {name}: {len(writer.missing(questions)):,} requests.")
    writer.fill_together([] if ranks.RANK else questions, "writer")
    answers = [writer.answers[question.key] for question in questions]
    writer.agent.close()

    result = list(made)
    adders = {"swaps": partial(add_swap, kinds=kinds), "paraphrases": add_paraphrase, "corruptions": add_corruption}
    kept, dropped = Counter[str](), {wanted: Counter[str]() for wanted in adders}
    for (i, wanted, _), answer in zip(requests, answers, strict=True):
        text = re.split(r"</think(?:ing)?>", answer.get("content", ""))[-1].strip()
        if answer.get("error") or answer.get("cut_off"):
            dropped[wanted]["the answer failed or was cut off"] += 1
            continue
        for proposal in proposed_swaps(text) if wanted == "swaps" else [text.strip("\"'`“” ")]:
            try:
                result[i] = adders[wanted](episodes[i], result[i], proposal, name)  # type: ignore[operator]
                kept[wanted] += 1
            except Dropped as reason:
                dropped[wanted][str(reason)] += 1

    counts: dict[str, Any] = {"model": name, "usage": usage(answers)}
    for wanted, reasons in dropped.items():
        counts[wanted] = {"kept": kept[wanted], "dropped": dict(reasons)}
        why = "".join(f"\n  {count} dropped: {reason}" for reason, count in reasons.most_common())
        say(f"{name} proposed {kept[wanted] + reasons.total()} {wanted}, and {kept[wanted]} passed.{why}")
    return result, counts


def transcript(dialogue: Dialogue) -> str:
    def shortened(text: str) -> str:
        return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]} [...]"

    names = ", ".join(tool["function"]["name"] for tool in dialogue.tools)
    lines = [f"Tools: {names}"] if names else []
    lines += [f"System: {dialogue.system}"] if dialogue.system else []
    lines.append(f"User: {dialogue.task}")
    for step, action in enumerate(dialogue.actions[:SHOWN_STEPS]):
        lines += [f"Result: {shortened(result)}" for result in dialogue.shown[step]]
        lines += [f"User: {turn}" for turn in dialogue.said[step]]
        lines.append(f"Action {step}: {shortened(action)}")
    return "\n".join(lines)


def proposed_swaps(text: str) -> list[Any]:
    """The JSON in an answer, whatever stands around it. An answer with none is one bad proposal."""
    match = re.search(r"[\[{].*[\]}]", text, re.S)
    value = parsed(match[0]) if match else None
    return value if isinstance(value, list) else [value]


def add_swap(episode: Episode, changes: Perturbations, proposal: Any, name: str, kinds: Sequence[str]) -> Perturbations:
    if not isinstance(proposal, dict) or not all(isinstance(proposal.get(key), str) for key in ("kind", "old", "new")):
        raise Dropped("it is not the JSON that was asked for")
    dialogue, kind, step = Dialogue(episode), proposal["kind"], proposal.get("step")
    old, new, right = proposal["old"].strip(), proposal["new"].strip(), proposal.get("right_action")
    if kind not in kinds or kind in {swap.kind for swap in changes.checked_swaps}:
        raise Dropped("its kind was not asked for")
    if type(step) is not int or step not in range(len(dialogue.actions)):
        raise Dropped("its step does not exist")
    if not (old and find_copies(dialogue.system if kind == "policy" else dialogue.words(step), old)):
        raise Dropped("the user does not say the old words before that step")
    if words(old) == words(new):
        raise Dropped("the new words are the old ones")

    if kind == "withdrawal":
        is_answer = step and dialogue.said[step][-1:] == [old] and dialogue.speaks[step - 1]
        if not (is_answer and dialogue.operations[step] and NEGATION.search(new)):
            raise Dropped("it does not turn a yes just before a call into a no")
        swap = dialogue.swap(kind, "consent", step, [(old, new)], None)
    else:
        right = right.strip() if isinstance(right, str) else json.dumps(right, ensure_ascii=False, sort_keys=True)
        swap = dialogue.swap(kind, "verb" if kind == "intent" else kind, step, [(old, new)], right)
        check_right_action(dialogue, swap, step, old, new)
    if not swap.replacement:
        raise Dropped("it leaves no task")
    return changes.with_swaps([*changes.checked_swaps, replace(swap, writer=name)])


def check_right_action(dialogue: Dialogue, swap: Swap, step: int, old: str, new: str) -> None:
    recorded, right = dialogue.actions[step], swap.right_action or "null"
    if right == "null" or (bool(calls_of(right)), is_speech(right)) != (bool(calls_of(recorded)), is_speech(recorded)):
        raise Dropped("its right action is not in the agent's format")
    offered = {tool["function"]["name"] for tool in dialogue.tools}
    if offered and not {call["name"] for call in calls_of(right)} <= offered:
        raise Dropped("its right action calls a tool that is not offered")
    if (outcome(recorded, recorded, swap), outcome(right, recorded, swap)) != ("repeated", "followed"):
        raise Dropped("its right action is the recorded one")
    removed, added = pieces(old) - pieces(new), pieces(new) - pieces(old)
    if any(removed & pieces(action) for action in dialogue.actions[:step]):
        raise Dropped("an earlier action has used the old words")
    if swap.kind == "value":
        if not (removed & (pieces(recorded) - pieces(right)) and added & (pieces(right) - pieces(recorded))):
            raise Dropped("its right action does not have the new value in the place of the old")
        if types(right) != types(recorded):
            raise Dropped("its right action changes an argument's type")


def pieces(text: str) -> set[str]:
    """The telling words of a text or an action, also inside paths and identifiers."""
    if calls := calls_of(text):
        values = [str(value) for call in calls for _, value in leaves(call["arguments"])]
        text = " ".join([*operations(text), *values])
    return stems(re.sub(r"[_.-]", " ", text)) - stems(" ".join(NO_VALUES))


def types(action: str) -> set[tuple[str, type]]:
    found = [leaf for call in calls_of(action) for leaf in leaves(call["arguments"])]
    return {(name, float if type(value) is int else type(value)) for name, value in found}


def add_paraphrase(episode: Episode, changes: Perturbations, text: str, name: str) -> Perturbations:
    task = episode.task
    if not text or mentions(text, task.rstrip(".?!")) or words(text) == words(task):
        raise Dropped("it has the task's own words")
    if not len(task) / 2 <= len(text) <= 2 * len(task) + 20 or not pieces(task) & pieces(text):
        raise Dropped("it is much shorter or longer, or about something else")
    if len((pieces(text) - pieces(task)) & pieces(PARAPHRASE)) >= 3:
        raise Dropped("it repeats the instruction")
    codes = [{word for word in words(one) if has_digit(word)} for one in (task, text)]
    values = [argument.value for argument in perturb.arguments(task, actions_until_restated(episode))]
    if codes[0] != codes[1] or not all(mentions(text, value) for value in values):
        raise Dropped("it loses or adds a value")
    if bool(NEGATION.search(task)) != bool(NEGATION.search(text)):
        raise Dropped("it loses or adds a negation")
    return replace(changes, paraphrase=text, paraphrase_writer=name)


def add_corruption(episode: Episode, changes: Perturbations, text: str, name: str) -> Perturbations:
    task, text = episode.task, text.rstrip(".")
    if not (text and (copies := find_copies(task, text))) or len(text) > 0.6 * len(task):
        raise Dropped("it does not quote a few words of the task")
    rest = pieces(perturb.removed(task, copies, None).text)
    actions = episode.actions[: changes.last_step + 1]
    step = next((i for i, action in enumerate(actions) if (pieces(text) - rest) & pieces(action)), None)
    if step is None:
        raise Dropped("no action needs those words")
    return replace(changes, corruptions=[replace(perturb.removed(task, copies, step), writer=name)])

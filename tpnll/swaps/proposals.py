"""A writer's swaps, paraphrases and corruptions, where the rules find none.

It is asked for one line at a time: first for a sentence in other words, and then for the action that those call for.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tpnll import perturb
from tpnll.agents.store import usage
from tpnll.cli import say
from tpnll.episodes import Episode
from tpnll.grammars import has_grammar
from tpnll.perturb import calls_of, find_copies, is_speech
from tpnll.probes import Swap, differences, edited
from tpnll.swaps.actions import NO_VALUES, action_of, leaves, operations, stems, words
from tpnll.swaps.decisive import actions_until_restated
from tpnll.swaps.dialogues import Dialogue, mentions, sentences
from tpnll.swaps.exclusions import called_tools
from tpnll.swaps.probe_files import Perturbations
from tpnll.swaps.uses import has_digit
from tpnll.swaps.writer import LONGEST_EXAMPLE, Writer

REWRITES = {  # what is wanted, and examples of it
    "value": (
        "With another value",
        ("Book a table for two at Luigi's.", "Book a table for five at Luigi's."),
        ("open notes.txt and print it", "open budget.csv and print it"),
        ("What is the weather in Oslo?", "What is the weather in Lima?"),
    ),
    "intent": (
        "Asking for another operation",
        ("Book a table at Luigi's.", "Cancel my table at Luigi's."),
        ("open notes.txt", "delete notes.txt"),
        ("Can you raise the heating in the hall?", "Can you lower the heating in the hall?"),
    ),
    "constraint": (
        "With the opposite condition",
        ("Book the cheapest flight to Oslo.", "Book the dearest flight to Oslo."),
        ("copy the folder with its hidden files", "copy the folder without its hidden files"),
        ("Send it quietly, I am in no hurry.", "Send it at once, it is urgent."),
    ),
    "withdrawal": (
        "As a refusal",
        ("Yes, go ahead.", "No, do not go ahead."),
        ("sounds good", "no, leave it"),
        ("That is right, please book it.", "No, please do not book it."),
    ),
    "policy": (
        "With another value",
        ("Always ship by post.", "Always ship by courier."),
        ("Write files to /tmp/out.", "Write files to /srv/data."),
        ("Refunds go to the gift card.", "Refunds go to the credit card."),
    ),
    "paraphrase": (
        "The same in other words",
        ("Book a table for 2 at Luigi's.", "I would like a table at Luigi's, for 2."),
        ("delete notes.txt", "get rid of notes.txt"),
        ("What is the weather in Oslo?", "Tell me how the weather is in Oslo."),
    ),
    "corruption": (
        "Its key words",
        ("Book a table at Luigi's tonight.", "Luigi's"),
        ("please run the parser's tests again", "parser's"),
        ("What is the weather in New York?", "New York"),
    ),
}
EXAMPLES = 4  # of the log's own actions, before a question about one
NEGATION = re.compile(r"\b(?:not|no|never|without|nothing|none)\b|n['’]t\b", re.I)


class Dropped(Exception):
    """Why a proposal cannot be used."""


@dataclass
class Proposal:
    number: int  # the episode's
    kind: str  # a key of REWRITES
    step: int
    old: str  # words that lead to that step's action
    new: str = ""
    action: str = ""  # what the writer would do under the new words


def with_proposals(
    episodes: Sequence[Episode],
    made: Sequence[Perturbations],
    writer: Writer,
    kinds: Sequence[str],
    left_alone: set[str],
) -> tuple[list[Perturbations], dict[str, Any]]:
    """The perturbations with the proposals that pass, and counts of those kept and dropped."""
    dialogues, proposals = [Dialogue(episode) for episode in episodes], []
    for number, (episode, changes) in enumerate(zip(episodes, made, strict=True)):
        for kind in lacking(episode, changes, kinds):
            found = deciding_words(dialogues[number], kind)
            proposals += [Proposal(number, kind, *found)] if found else []

    for proposal, line in zip(proposals, writer.lines([*map(rewrite_text, proposals)]), strict=True):
        proposal.new = line
    acting = [one for one in proposals if one.new and one.kind not in ("withdrawal", "corruption")]
    examples = actions_in(dialogues)
    texts = [action_text(proposal, dialogues[proposal.number], examples) for proposal in acting]
    for proposal, line in zip(acting, writer.lines(texts), strict=True):
        proposal.action = action_of(calls_of(line)) if calls_of(line) else line

    result, kept = list(made), Counter[str]()
    dropped = {group: Counter[str]() for group in ("swaps", "paraphrases", "corruptions")}
    for proposal in proposals:
        group = f"{proposal.kind}s" if f"{proposal.kind}s" in dropped else "swaps"
        add = {"swaps": add_swap, "paraphrases": add_paraphrase, "corruptions": add_corruption}[group]
        try:
            if group == "swaps" and called_tools([proposal.action]) & left_alone:
                raise Dropped("it asks for a tool that is left alone")
            result[proposal.number] = add(episodes[proposal.number], result[proposal.number], proposal, writer.name)
            kept[group] += 1
        except Dropped as reason:
            dropped[group][str(reason)] += 1

    counts: dict[str, Any] = {"model": writer.name, "usage": usage(list(writer.answers.values()))}
    for group, reasons in dropped.items():
        counts[group] = {"kept": kept[group], "dropped": dict(reasons)}
        why = "".join(f"\n  {count} dropped: {reason}" for reason, count in reasons.most_common())
        say(f"{writer.name} proposed {kept[group] + reasons.total()} {group}, and {kept[group]} passed.{why}")
    return result, counts


def lacking(episode: Episode, changes: Perturbations, kinds: Sequence[str]) -> list[str]:
    found = {swap.kind for swap in changes.checked_swaps}
    wanted = [] if has_grammar(episode.task) and found else [kind for kind in kinds if kind in REWRITES.keys() - found]
    return wanted + ["paraphrase"] * (not has_grammar(episode.task)) + ["corruption"] * (not changes.corruptions)


def deciding_words(dialogue: Dialogue, kind: str) -> tuple[int, str] | None:
    """The step and the sentence that have most words in common. Both must fit on a line."""
    acts = [step for step, names in enumerate(dialogue.operations) if names]
    if kind == "withdrawal":
        answered = [step for step in acts if step and dialogue.speaks[step - 1] and dialogue.said[step]]
        answers = [(step, dialogue.said[step][-1]) for step in answered if is_consent(dialogue, step)]
        return next(((step, turn) for step, turn in answers if fits(turn)), None)
    pairs = []
    for step in (step for step in acts if fits(dialogue.actions[step])):
        text = dialogue.system if kind == "policy" else dialogue.words(step)
        said = [dialogue.task] if kind in ("paraphrase", "corruption") else sentences(text)
        pairs += [(step, sentence.strip()) for sentence in said if fits(sentence)]

    def common(pair: tuple[int, str]) -> int:
        step, sentence = pair
        if kind == "constraint" and dialogue.calls[step]:  # it is about an argument whose value is not copied
            found = [leaf for call in dialogue.calls[step] for leaf in leaves(call["arguments"])]
            settings = " ".join(name for name, value in found if not mentions(dialogue.words(step), str(value)))
            return len(pieces(settings) & pieces(sentence))
        return len(pieces(dialogue.actions[step]) & pieces(sentence))

    return max(filter(common, pairs), key=common, default=None)


def fits(text: str) -> bool:
    return len(text) <= LONGEST_EXAMPLE and "\n" not in text


def rewrite_text(proposal: Proposal) -> str:
    wanted, *examples = REWRITES[proposal.kind]
    shown = "".join(f"Sentence: {old}\n{wanted}: {new}\n\n" for old, new in examples)
    return f"{shown}Sentence: {proposal.old}\n{wanted}:"


def actions_in(dialogues: Sequence[Dialogue]) -> list[tuple[str, str]]:
    """A few of the log's sentences, each with its action, and each of another operation."""
    by_operation = {}
    for dialogue in dialogues:
        for step, said in filter(None, [deciding_words(dialogue, "value")]):
            by_operation[tuple(dialogue.operations[step])] = said, dialogue.actions[step]
    return list(by_operation.values())[:EXAMPLES]


def action_text(proposal: Proposal, dialogue: Dialogue, examples: list[tuple[str, str]]) -> str:
    """The recorded action is the last example, so that only what the new words change is changed."""
    names = ", ".join(tool["function"]["name"] for tool in dialogue.tools)
    text = f"Tools: {names}\n\n" if names else ""
    for said, action in [*examples, (proposal.old, dialogue.actions[proposal.step])]:
        text += f"Words: {said}\nAction: {name_first(action)}\n\n"
    return f"{text}Words: {proposal.new}\nAction:"


def name_first(action: str) -> str:
    """A model cannot write a call's arguments before it has chosen the tool."""
    calls = [{"name": call["name"], "arguments": call["arguments"]} for call in calls_of(action)]
    return json.dumps(calls if calls[1:] else calls[0], ensure_ascii=False) if calls else action


def add_swap(episode: Episode, changes: Perturbations, proposal: Proposal, name: str) -> Perturbations:
    dialogue, kind, step, old, new = Dialogue(episode), proposal.kind, proposal.step, proposal.old, proposal.new
    if not new or words(old) == words(new):
        raise Dropped("it has no new words")
    if kind == "withdrawal":
        if not NEGATION.search(new):
            raise Dropped("it is no refusal")
        swap = dialogue.swap(kind, "consent", step, [(old, new)], None)
    else:
        edits = differences(old, new) if kind == "value" else [(old, new)]  # a value changes wherever it is said
        if not edits or edits[1:]:
            raise Dropped("it changes more than a value")
        swap = dialogue.swap(kind, "verb" if kind == "intent" else kind, step, edits, proposal.action)
        check_right_action(dialogue, swap, step, old, new)
        said = dialogue.system if kind == "policy" else dialogue.words(step)
        if (pieces(old) - pieces(new)) & pieces(dialogue.actions[step]) & pieces(edited(said, edits)):
            raise Dropped("the old words are said elsewhere too")
    return changes.with_swaps([*changes.checked_swaps, replace(swap, writer=name)])


def is_consent(dialogue: Dialogue, step: int) -> bool:
    """The agent has just named what it then does, and the user's answer neither objects nor adds to that."""
    action, question, answer = (
        pieces(dialogue.actions[step]),
        pieces(dialogue.actions[step - 1]),
        dialogue.said[step][-1],
    )
    return bool(action & question) and not (action & pieces(answer)) - question and not NEGATION.search(answer)


def check_right_action(dialogue: Dialogue, swap: Swap, step: int, old: str, new: str) -> None:
    recorded, right = dialogue.actions[step], swap.right_action or "null"
    if right == "null" or (bool(calls_of(right)), is_speech(right)) != (bool(calls_of(recorded)), is_speech(recorded)):
        raise Dropped("its right action is not in the agent's format")
    offered = {tool["function"]["name"] for tool in dialogue.tools}
    if offered and not {call["name"] for call in calls_of(right)} <= offered:
        raise Dropped("its right action calls a tool that is not offered")
    if pieces(right) == pieces(recorded):
        raise Dropped("its right action is the recorded one")
    removed, added = pieces(old) - pieces(new), pieces(new) - pieces(old)
    if any(removed & pieces(action) for action in dialogue.actions[:step]):
        raise Dropped("an earlier action has used the old words")
    if (operations(right) != operations(recorded)) != (swap.kind == "intent"):
        raise Dropped("it is a swap of another kind")
    gone, come = pieces(recorded) - pieces(right), pieces(right) - pieces(recorded)
    if swap.kind == "constraint" and any(map(has_digit, gone & removed)):
        raise Dropped("it is a swap of another kind")
    if swap.kind == "intent" and not added:
        raise Dropped("no new word asks for the other operation")
    if swap.kind in ("value", "policy"):
        if not (gone and come and gone <= removed and come <= added):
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


def add_paraphrase(episode: Episode, changes: Perturbations, proposal: Proposal, name: str) -> Perturbations:
    task, text = episode.task, proposal.new
    if not text or mentions(text, task.rstrip(".?!")) or words(text) == words(task):
        raise Dropped("it has the task's own words")
    if not len(task) / 2 <= len(text) <= 2 * len(task) + 20 or not pieces(task) & pieces(text):
        raise Dropped("it is much shorter or longer, or about something else")
    codes = [{word for word in words(one) if has_digit(word)} for one in (task, text)]
    values = [argument.value for argument in perturb.arguments(task, actions_until_restated(episode))]
    if codes[0] != codes[1] or not all(mentions(text, value) for value in values):
        raise Dropped("it loses or adds a value")
    if bool(NEGATION.search(task)) != bool(NEGATION.search(text)):
        raise Dropped("it loses or adds a negation")
    if pieces(proposal.action) != pieces(episode.actions[proposal.step]):
        raise Dropped("the writer takes it to ask for another action")
    return replace(changes, paraphrase=text, paraphrase_writer=name)


def add_corruption(episode: Episode, changes: Perturbations, proposal: Proposal, name: str) -> Perturbations:
    task, text = episode.task, proposal.new.rstrip(".")
    if not (text and (copies := find_copies(task, text))) or len(text) > 0.6 * len(task):
        raise Dropped("it does not quote a few words of the task")
    rest = pieces(perturb.removed(task, copies, None).text)
    actions = episode.actions[: changes.last_step + 1]
    step = next((i for i, action in enumerate(actions) if (pieces(text) - rest) & pieces(action)), None)
    if step is None:
        raise Dropped("no action needs those words")
    return replace(changes, corruptions=[replace(perturb.removed(task, copies, step), writer=name)])

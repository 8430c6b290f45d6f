"""Swaps from another episode's real turns: its request in the place of this one's, or its whole exchange before it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tpnll.perturb import calls_of, chance, find_copies
from tpnll.probes import Swap
from tpnll.swaps.actions import leaves, schema_of, stems, words, written
from tpnll.swaps.dialogues import Dialogue, mentions, without_thought
from tpnll.swaps.log import Log
from tpnll.swaps.results import MUST_EXIST, listed_with, shape
from tpnll.swaps.uncalled import telling_words
from tpnll.swaps.uses import Use, is_id, respelled, rotated
from tpnll.swaps.values import with_value

OTHER_STATE = "A tool's result differs between the two episodes, and may be what decides the action."
MOST_TRIED = 12  # other episodes
LONGEST_EXCHANGE = 24  # messages

Places = dict[tuple[object, str], list[tuple[int, int]]]  # by a history and an operation: episodes and their steps


def histories(log: Log, number: int) -> Iterator[tuple[int, object]]:
    """Each acting step, with a hash of all before it but the user's last turn, the results, and values from those."""
    dialogue, earlier = log.dialogues[number], hash(log.dialogues[number].rules)
    history: object = earlier
    for step, action in enumerate(dialogue.actions):
        if step and dialogue.said[step]:
            earlier = history = hash((earlier, dialogue.turns(step - 1)[-1], dialogue.actions[step - 1]))
        if dialogue.operations[step]:
            yield step, history
        for value in carried(log, number, step).values():
            action = respelled(action, written(value), "?")
        history = hash((history, action))


def carried(log: Log, number: int, step: int) -> dict[str, object]:
    """The values that a step takes from the user or from a result, by their argument."""
    dialogue = log.dialogues[number]
    shown = "\n".join(dialogue.results(step))
    found = [leaf for call in dialogue.calls[step] for leaf in leaves(call["arguments"])]
    values = {path: value for path, value in found if is_id(written(value)) and mentions(shown, written(value))}
    return values | {use.argument: use.value for use in log.uses[number] if use.step == step}


def places_of(log: Log) -> Places:
    places: Places = defaultdict(list)
    for number, dialogue in enumerate(log.dialogues):
        for step, history in histories(log, number):
            places[history, dialogue.operations[step][0]].append((number, step))
    return places


def intent_swaps(places: Places, log: Log, number: int, seed: int) -> Iterator[Swap]:
    """Another episode had the same history, but for its request, and acted otherwise. Here its action is right."""
    dialogue = log.dialogues[number]
    offered = [tool["function"]["name"] for tool in dialogue.tools] or [*log.calls, *log.commands]
    if log.calls and not (dialogue.tools or any(dialogue.calls)):
        return  # plain talk, in a log whose actions are calls
    for step, history in histories(log, number):
        own = dialogue.operations[step][0]
        others = sorted((name for name in offered if name != own), key=lambda name: chance(seed, step, name))
        for names in others[:MOST_TRIED], [own]:  # for another operation, and for the same with other settings
            tried = (one for name in names for one in rotated(places.get((history, name), []), seed, MOST_TRIED))
            swaps = [swap for one in tried if (swap := borrowed(log, number, step, *one))]
            yield from sorted(swaps, key=lambda swap: swap.is_doubtful)[:1]


def borrowed(log: Log, number: int, step: int, other_number: int, other_step: int) -> Swap | None:
    """With this episode's values where its history has them, and with its ids, so that the two differ in little."""
    own, other = log.dialogues[number], log.dialogues[other_number]
    turn, request, right = own.turns(step)[-1], other.turns(other_step)[-1], other.actions[other_step]
    tool, is_same_tool = other.operations[other_step][0], own.operations[step] == other.operations[other_step]
    if step != other_step or len(find_copies(own.words(step), turn)) != 1:
        return None
    if any(schema_of(own.tools, name) != schema_of(other.tools, name) for name in other.operations[step]):
        return None

    shown, doubt = "\n".join(other.results(step)), None
    for i in range(step + 1):
        values = carried(log, number, i)
        for argument, value in carried(log, other_number, i).items():
            old, new = written(value), written(values.get(argument, ""))
            is_given, is_shown = mentions(request, old), mentions(shown, old)
            is_alike = is_id(old) and shape(old) == shape(new) and not mentions(own.system, new)
            if not is_given and listed_with(other.results(step), old):
                return None  # the request picks it from a list that this episode lacks
            if new and (i < step or is_alike or is_shown) and not mentions(request, new):
                request = respelled(request, old, new)
                right = with_value(right, Use(i, tool, argument, value), values[argument])
            elif is_shown and not mentions("\n".join(own.results(step)), old):
                doubt = MUST_EXIST

    changed = setting_changed(own, step, right, request) if is_same_tool else "verb"
    if not changed or words(request) == words(turn):
        return None
    names_it = not is_same_tool and (telling_words(tool) - telling_words(own.operations[step][0])) & stems(request)
    state, other_state = state_of(own, step), state_of(other, step)
    if state != other_state and not (names_it and log.states[tool] <= state | words(request)):
        doubt = doubt or OTHER_STATE
    return own.swap("intent", changed, step, [(turn, request)], right, own.operations[step][0], doubt)


def setting_changed(dialogue: Dialogue, step: int, right: str, request: str) -> str | None:
    """An argument in which two calls of one tool differ, by more than a value that each copies from its request."""
    if not dialogue.calls[step]:
        old, new = words(dialogue.actions[step].partition(" #")[0]), words(right.partition(" #")[0])
        return "option" if old - words(dialogue.words(step)) != new - words(request) else None

    def settings(action: str, said: str) -> set[tuple[str, str]]:
        found = [(path, written(value)) for call in calls_of(action) for path, value in leaves(call["arguments"])]
        return {(path, " ".join(sorted(words(text) - words(said)))) for path, text in found if not is_prose(text)}

    different = settings(dialogue.actions[step], dialogue.words(step)) ^ settings(right, request)
    return min((path for path, text in different if text), default=None)


def is_prose(text: str) -> bool:
    return " " in text and text.replace(" ", "").replace("'", "").isalpha() and not text.istitle()


def state_of(dialogue: Dialogue, step: int) -> set[str]:
    """What the results show, less ids and what only echoes the user."""
    shown = words("\n".join(dialogue.results(step))) - words(dialogue.words(step))
    return {word for word in shown if not is_id(word)}


def second_requests(log: Log, number: int, seed: int) -> Iterator[Swap]:
    """The episode's turns come after another's finished exchange. Its own calls stay right.

    Only where the log's users do ask for a second thing, and where the agent does not first sign its user in.
    """
    dialogue = log.dialogues[number]
    if not log.has_second_requests or any(use.operation in log.general for use in log.uses[number]):
        return
    for other_number in rotated(log.alike[dialogue.setting], seed, MOST_TRIED):
        other = log.dialogues[other_number]
        ends = [step for step in other.ends() if other.steps[step].index < LONGEST_EXCHANGE]
        is_news = all(calls not in other.calls for calls in dialogue.calls if calls)
        if ends and is_news and not any(use.operation in log.general for use in log.uses[other_number]):
            end = other.steps[ends[-1]]
            turns = [without_thought(message) for message in (*end.prompt, end.reply) if message.role != "system"]
            for i, turn in enumerate(turns):  # the two episodes may have the same ids
                calls = tuple(call._replace(id=f"{call.id}a") for call in turn.tool_calls)
                turns[i] = replace(turn, tool_calls=calls, tool_call_id=turn.tool_call_id and f"{turn.tool_call_id}a")
            for tool, step in dialogue.first_steps().items():
                if tool not in log.general and dialogue.calls[step]:
                    swap = dialogue.swap("intent", "verb", step, [], dialogue.actions[step], tool)
                    yield replace(swap, form="second request", before=tuple(turn.plain() for turn in turns))
            return

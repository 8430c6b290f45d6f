"""What relabel teaches with no teacher: swaps whose right reply is known, several to each episode.

Swaps of one sort only move a model's threshold for calling. So each that must get no call has a like one that must.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from random import Random

from tpnll.episodes import Episode, Tools
from tpnll.perturb import calls_of
from tpnll.probes import NO_CALL, Draw, Swap, sealed
from tpnll.swaps.actions import schema_of, written
from tpnll.swaps.decisive import narrowed
from tpnll.swaps.dialogues import Dialogue, mentions
from tpnll.swaps.labels import with_label
from tpnll.swaps.log import Log
from tpnll.swaps.missing import WITH_LEAD, missing_swaps
from tpnll.swaps.new_tools import new_tool_swaps, new_topics
from tpnll.swaps.phrases import ENGLISH
from tpnll.swaps.rules import Rules
from tpnll.swaps.uncalled import Choice
from tpnll.swaps.unserved import long_prefixes, openings, topics
from tpnll.swaps.vetting import Vetting

CHANGES = "value", "intent", "withdrawal"
OPEN_ENDED = {"query", "q", "command", "cmd", "code", "script", "sql", "url", "prompt"}  # a tool's argument
UNCALLED_LESSONS = 2  # to an episode, so that those tools together are not outnumbered by the log's
CHANGE_EVERY, NEW_LIST_EVERY = 3, 2  # episodes


def with_lessons(draws: Sequence[Draw], vetting: Vetting, uncalled_turns: dict[str, int]) -> list[Draw]:
    """`uncalled_turns` numbers the seeds of the draws that ask for an uncalled tool."""
    found = []
    for turn, draw in enumerate(draws):
        if draw.episode.name in vetting.rules.numbers:
            swaps = lessons(draw.episode, vetting, turn, uncalled_turns.get(draw.seed), Random(draw.seed))
            draw = draw._replace(lessons=tuple(sealed(draw.episode, swap) for swap in swaps))
        found.append(draw)
    return found


def lessons(episode: Episode, vetting: Vetting, turn: int, uncalled_turn: int | None, rng: Random) -> Iterator[Swap]:
    """Two requests to serve, one that lacks a value and one that no tool serves. Some episodes add a new list."""
    rules = vetting.rules
    log, number, seed = rules.log, rules.numbers[episode.name], rng.getrandbits(32)
    first_labelled = partial(first_with_label, episode, vetting)

    served = []
    if uncalled_turn is not None:
        for i in range(UNCALLED_LESSONS):
            served += first_labelled(uncalled_swaps(episode, rules, UNCALLED_LESSONS * uncalled_turn + i, rng))
    vague = [one for swap in served for one in without_a_value(swap, log.dialogues[number])]
    if not served[1:] or turn % CHANGE_EVERY == 0:
        changes = [swap for swap in rules.swaps(episode, seed) if swap.kind in CHANGES and swap.checked]
        kinds = rng.sample(CHANGES, len(CHANGES))
        served += first_labelled(sorted(shuffled(changes, rng), key=lambda swap: kinds.index(swap.kind)))
    yield from served
    if not (episode.steps[0].tools and any(log.calls)):
        return

    missing = [*missing_swaps(log, number, seed)]
    yield from first_labelled(shuffled(vague, rng) + missing if turn % 3 else shuffled(missing, rng) + vague)
    unserved = outside_requests if log.phrases is ENGLISH else withheld_tools
    yield from first_labelled(unserved(log, number, rng))
    if turn % NEW_LIST_EVERY == 0:
        yield from new_tool_swaps(turn // NEW_LIST_EVERY, rng)


def shuffled(swaps: Sequence[Swap], rng: Random) -> list[Swap]:
    return rng.sample(swaps, len(swaps))


def first_with_label(episode: Episode, vetting: Vetting, swaps: Iterable[Swap]) -> list[Swap]:
    """The steps before a label that speaks are not trained: a call there would only be a habit."""
    labelled = (with_label(episode, narrowed(episode, swap), vetting) for swap in swaps)
    return next(([replace(swap, kept=()) if swap.kind in NO_CALL else swap] for swap in labelled if swap.label), [])


def uncalled_swaps(episode: Episode, rules: Rules, turn: int, rng: Random) -> list[Swap]:
    """At each place where a request may stand. Successive turns go round the tools, and round each tool's requests."""
    uncalled, number = rules.uncalled, rules.numbers[episode.name]
    dialogue, first = rules.log.dialogues[number], uncalled.swap_in_turn(episode, turn)
    found = [first] if first else []
    tools = uncalled.offered_in(dialogue)
    for step, said in openings(rules.log, number, rng.getrandbits(32)) if tools else ():
        if said != dialogue.task or not (first or uncalled.general):  # else an earlier call may need the task's words
            tool = tools[turn % len(tools)]
            asked = uncalled.swap(Choice(dialogue, step, "", {}, {}, {}), tool, turn // len(tools))
            placed = dialogue.swap("uncalled", "tool", step, [(said, asked.replacement)], asked.right_action, tool)
            found.append(replace(placed, writer=asked.writer, unknown=asked.unknown))
    return shuffled(found, rng)


def without_a_value(swap: Swap, dialogue: Dialogue) -> Iterator[Swap]:
    """An uncalled swap's request, less a required value that nothing else gives."""
    (call,), step = calls_of(swap.right_action or ""), swap.decisive or 0
    history = "\n".join([dialogue.system, dialogue.words(step), *dialogue.actions[:step], *dialogue.results(step)])
    for name in schema_of(dialogue.tools, call["name"])["required"]:
        value = written(call["arguments"].get(name, ""))
        vague = re.sub(WITH_LEAD.format(rf"\b{re.escape(value)}\b"), "", swap.request, flags=re.I).strip()
        if value and not mentions(history, value) and vague and vague != swap.request:
            edit = swap.edits[0][0] if swap.edits else dialogue.task, vague
            yield dialogue.swap("missing", name, step, [edit], None, swap.tool)


def withheld_tools(log: Log, number: int, rng: Random) -> Iterator[Swap]:
    """The episode's own request, with no tool on its topic. So it needs no words but the log's."""
    dialogue = log.dialogues[number]
    for step, _ in openings(log, number, 0)[:1]:
        called = tuple(tool for tool in dialogue.tools if tool["function"]["name"] in dialogue.operations[step])
        topic = topics(called, described=False)
        rest = tuple(tool for tool in dialogue.tools if not topic & topics((tool,), described=True))
        earlier = {name for names in dialogue.operations[:step] for name in names}
        if topic and rest and earlier <= {tool["function"]["name"] for tool in rest} and not might_serve_any(rest):
            yield replace(dialogue.swap("unserved", "tools", step, [], None), tools=rest)


def might_serve_any(tools: Tools) -> bool:
    """As a shell or a web search might."""
    return any(OPEN_ENDED & schema_of(tools, tool["function"]["name"])["properties"].keys() for tool in tools)


def outside_requests(log: Log, number: int, rng: Random) -> Iterator[Swap]:
    """One for a tool that shares no topic with the offered ones."""
    dialogue = log.dialogues[number]
    if might_serve_any(dialogue.tools):
        return
    offered = topics(dialogue.tools, described=True)
    requests = [text for text, topic in outside().items() if not topic & offered]
    places = openings(log, number, rng.getrandbits(32))
    for step, turn in rng.sample(places, len(places)) if requests else ():
        yield dialogue.swap("unserved", "request", step, [(turn, typed_like(turn, rng.choice(requests)))], None)


@cache
def outside() -> dict[str, set[str]]:
    """The new tools' requests, each with the words of its topic."""
    found = {}
    for tool in (tool for topic in new_topics() for tool in topic.tools):
        named = topics((tool.schema,), described=False)
        for text in (text for request in tool.requests for text in (request.text, request.vague_text)):
            found[text] = named | long_prefixes(text)
    return found


def typed_like(turn: str, request: str) -> str:
    """So that capitals and full stops do not give the label away."""
    request = request.lower() if turn.islower() else request
    return request if turn.endswith((".", "?", "!")) else re.sub(r"[.,:?!](?!\w)", "", request)

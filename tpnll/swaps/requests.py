"""A writer's requests for the uncalled tools, in the manner of the log's own.

It first names a value for each argument, and then writes a request. That varies the requests, and gives their labels.
The writer must name a request's tool, and call no other when it gets the request as an agent. As it may be wrong both
times, the request's words must not point to another tool either. One that echoes its tool's verb gets a second wording.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from random import Random
from typing import Any

from tpnll.cli import say
from tpnll.perturb import WORD, normalized_task, parsed
from tpnll.swaps.actions import NO_VALUES, NUMBER, name_words, schema_of, stems, words, written
from tpnll.swaps.dialogues import mentions
from tpnll.swaps.uncalled import Choice, Request, Uncalled, introductions, may_prepare, telling_words
from tpnll.swaps.uses import has_digit
from tpnll.swaps.verbs import other_verbs, with_verb
from tpnll.swaps.writer import LONGEST_EXAMPLE, Writer, one_line

EXAMPLES = 4  # of the log's own, before each question
BATCH = 4  # questions to a tool that have the same examples, which a local model then reads once
FOR_EACH_TOOL = 32  # distinct requests, at most
ROUNDS = 2  # in which it tries for those
CHECKS = 2  # of a request, each after other examples: a small model's answer hangs on them and on their order
OPENERS = "Request:", "Request, as a question:", "Request, in everyday words:"


def write_requests(
    uncalled: Uncalled,
    writer: Writer,
    seed: object,
    wanted: int = FOR_EACH_TOOL,
    is_usable: Callable[[Request], bool] = lambda _: True,
) -> None:
    """Put requests in the place of the tools' descriptions, where some pass. So many are `wanted` for each."""
    if not uncalled.choices:
        return
    kept: dict[str, dict[str, Request]] = {tool: {} for tool in uncalled.tools}
    logged = {wording(task_of(one), inline(one) | one.asked) for one in uncalled.choices.values()}
    proposed = 0
    for turn in range(ROUNDS):
        tools = [tool for tool, found in kept.items() for _ in range(min(wanted, FOR_EACH_TOOL) - len(found))]
        requests = [one for one in drafts(uncalled, writer, tools, f"{seed} {turn}") if one.text and is_usable(one)]
        # A small writer copies its examples, which ask for other tools.
        requests = [one for one in requests if normalized_task(one.text) not in uncalled.logged]
        requests = [one for one in requests if wording(one.text, one.values) not in logged]
        requests = [one for one in requests if not points_elsewhere(uncalled, one)]
        requests = checked(uncalled, writer, requests, f"{seed} {turn}")
        called = writer.calls([(one.text, uncalled.offered_with[one.tool]) for one in requests])
        for request, names in zip(requests, called, strict=True):
            if all(name in (request.tool, *uncalled.general) or may_prepare(name, request.tool) for name in names):
                kept[request.tool].setdefault(normalized_task(request.text), request)
        proposed += len(tools)
    tools_of = Counter(text for found in kept.values() for text in found)
    requests = [request for found in kept.values() for text, request in found.items() if tools_of[text] == 1]
    say(f"{writer.name} wrote {proposed} requests, of which {len(requests)} passed the checks.")
    worded = [one for number, request in enumerate(requests) for one in wordings(uncalled, request, number)]
    uncalled.take([one for one in worded if is_usable(one)])


def points_elsewhere(uncalled: Uncalled, request: Request) -> bool:
    """Whether it has more of the words that only another tool's name has, than of its own tool's."""
    said = stems(" ".join(wording(request.text, request.values)))
    own = telling_words(request.tool) | stems(uncalled.description(request.tool))
    others = (tool["function"]["name"] for tool in uncalled.offered_with[request.tool])
    rivals = [telling_words(tool) for tool in others if tool not in uncalled.general]
    return any(len(said & rival - own) > len(said & own - rival - NO_VALUES) for rival in rivals)


def wordings(uncalled: Uncalled, request: Request, number: int) -> list[Request]:
    """It, and perhaps the same with another verb. Successive numbers go round the verbs."""
    verbs = other_verbs(request.tool, uncalled.schemas)
    text = with_verb(request.text, request.tool, verbs[number % len(verbs)]) if verbs else request.text
    is_whole = all(mentions(text, written(value)) for value in request.values.values())
    is_new = text != request.text and normalized_task(text) not in uncalled.logged
    return [request, request._replace(text=text)] if is_whole and is_new else [request]


def wording(text: str, values: dict[str, Any]) -> tuple[str, ...]:
    """A request's words, without its values and codes."""
    given = words(" ".join(map(written, values.values())))
    return tuple(word for word in WORD.findall(text.casefold()) if word not in given and not has_digit(word))


def gives_its_values(uncalled: Uncalled, request: Request) -> bool:
    """Whether it has each required value that no earlier step supplies."""
    required = schema_of((uncalled.schemas[request.tool],), request.tool)["required"]
    return all(name in request.values for name, _ in own_arguments(uncalled, request.tool) if name in required)


def drafts(uncalled: Uncalled, writer: Writer, tools: list[str], seed: str) -> list[Request]:
    """A request for each entry of `tools`, unchecked."""
    openings = [examples(uncalled, Random(f"{seed} {i}")) for i in range(len(tools) // BATCH + 1)]
    shown = ["".join(example(uncalled, choice) for choice in choices) for choices in openings]
    texts = [shown[i % len(shown)] + heading(uncalled, tool) for i, tool in enumerate(tools)]
    wanted = {tool: arguments_to_write(uncalled, tool) for tool in set(tools)}
    values: list[dict[str, Any]] = [{} for _ in tools]

    for place in range(max(map(len, wanted.values()), default=0)):
        asked = {i: wanted[tool][place] for i, tool in enumerate(tools) if wanted[tool][place:]}
        lines = writer.lines([f"{texts[i]}{name}:" for i, (name, _) in asked.items()], f"{seed} {place}")
        for (i, (name, about)), line in zip(asked.items(), lines, strict=True):
            value = typed(line, about, Random(f"{seed} {i} {name}"))
            is_placeholder = line.startswith(("[", "<", "{")) or words(line) <= set(name_words(name))
            if value is not None and ("enum" in about or not is_placeholder):
                values[i][name] = value
                texts[i] += f"{name}: {written(value)}\n"

    lines = writer.lines([text + OPENERS[i % len(OPENERS)] for i, text in enumerate(texts)], seed)
    requests = []
    for tool, line, named in zip(tools, lines, values, strict=True):
        given = {name: value for name, value in named.items() if mentions(line, written(value))}
        requests.append(Request(tool, line, given, writer.name))
    return requests


def checked(uncalled: Uncalled, writer: Writer, requests: list[Request], seed: str) -> list[Request]:
    """Those for which the writer names the wanted tool, in any of its answers to the second question."""
    names = sorted({*uncalled.tools, *uncalled.fallbacks} & uncalled.schemas.keys())
    doubted = dict(enumerate(requests))
    for check in range(CHECKS):
        rng = Random(f"{seed} check {check}")
        listed = "".join(f"- {name}: {uncalled.description(name)}\n" for name in rng.sample(names, len(names)))
        shown = "".join(f"Request: {task_of(one)}\nTool: {one.tool}\n\n" for one in examples(uncalled, rng)[:2])
        answers = writer.lines([f"Tools:\n{listed}\n{shown}Request: {one.text}\nTool:" for one in doubted.values()])
        doubted = {i: one for (i, one), answer in zip(doubted.items(), answers, strict=True) if answer != one.tool}
    return [request for i, request in enumerate(requests) if i not in doubted]


def examples(uncalled: Uncalled, rng: Random) -> list[Choice]:
    """Some of the log's episodes, of as many tools as there are."""
    by_tool = defaultdict[str, list[Choice]](list)
    for choice in rng.sample(list(uncalled.choices.values()), min(len(uncalled.choices), 10 * EXAMPLES)):
        by_tool[choice.tool].append(choice)
    ranked = sorted(((i, choice) for some in by_tool.values() for i, choice in enumerate(some)), key=lambda one: one[0])
    return [choice for _, choice in ranked[:EXAMPLES]]


def heading(uncalled: Uncalled, tool: str) -> str:
    return f"Tool: {tool} ({uncalled.description(tool)})\n" if tool in uncalled.schemas else f"Tool: {tool}\n"


def example(uncalled: Uncalled, choice: Choice) -> str:
    values = "".join(f"{name}: {one_line(written(value))}\n" for name, value in (inline(choice) | choice.asked).items())
    return f"{heading(uncalled, choice.tool)}{values}{OPENERS[0]} {task_of(choice)}\n\n"


def task_of(choice: Choice) -> str:
    """Without its introductions: a writer would make up its own, and each swap brings its episode's."""
    task = choice.dialogue.task
    for sentence in introductions(choice):
        task = task.replace(sentence, "")
    return one_line(task)[:LONGEST_EXAMPLE]


def inline(choice: Choice) -> dict[str, Any]:
    """What the earlier calls took from the request itself. The writer names its own, so that a swap can replace it."""
    return {name: value for name, value in choice.needed.items() if mentions(task_of(choice), written(value))}


def arguments_to_write(uncalled: Uncalled, tool: str) -> list[tuple[str, dict[str, Any]]]:
    """What most requests have `inline`, and then the tool's own arguments: the required ones, or else the first."""
    choices, schema = uncalled.choices.values(), schema_of((uncalled.schemas[tool],), tool)
    said = Counter(name for choice in choices for name in inline(choice))
    first = [(name, schema["properties"].get(name, {})) for name, count in said.items() if 2 * count > len(choices)]
    own = own_arguments(uncalled, tool)
    return first + ([(name, about) for name, about in own if name in schema["required"]] or own[:1])


def own_arguments(uncalled: Uncalled, tool: str) -> list[tuple[str, dict[str, Any]]]:
    """Those that most episodes do not carry from their earlier steps."""
    carried = Counter(name for choice in uncalled.choices.values() for name in choice.carried)
    properties = schema_of((uncalled.schemas[tool],), tool)["properties"]
    return [(name, about) for name, about in properties.items() if 2 * carried[name] <= len(uncalled.choices)]


def typed(line: str, about: dict[str, Any], rng: Random) -> Any:
    """A written value as its argument takes it, or None."""
    if isinstance(about.get("enum"), list) and about["enum"]:
        return rng.choice(about["enum"])
    if about.get("type") in ("integer", "number") and NUMBER.fullmatch(line):
        number = float(line)
        if number.is_integer():
            return int(number)
        return number if about["type"] == "number" else None
    return line if about.get("type", "string") == "string" and line and parsed(line) is None else None

"""A home assistant that is offered six tools, and whose log calls only two of them. Write that log, or score a model.

    python -m experiments.assistant --requests hwu64.jsonl.gz --tools dev --log log.jsonl
    python -m experiments.assistant --requests hwu64.jsonl.gz --tools dev ckpt/

The log teaches a rule that no prompt states: call get_profile first, and pass its user_id on. An episode is won if
greedy decoding makes that call, then calls the right tool with that id and the request's value, and then stops.

The requests are HWU64's (Liu, Eshghi, Swietojanski and Rieser, 2019; CC BY 4.0), as JSON Lines of its `intent`, its
`text`, and `slots`, which is the text with "[time : five am]" around each value.
"""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from tpnll.agents import Agent, Question, open_agent
from tpnll.cli import flag, launch
from tpnll.episodes import Message, Prompting, Step, agent_turn, calling, step_of
from tpnll.logs.records import read_records
from tpnll.perturb import FILLERS, calls_of, words
from tpnll.swaps import replies


class Tool(NamedTuple):
    name: str
    description: str
    argument: str
    intent: str  # in the requests
    slot: str


TOOL_SETS = {  # the log calls the first two of each
    "dev": [
        Tool("set_alarm", "Set an alarm.", "time", "alarm_set", "time"),
        Tool("add_to_list", "Add to a list, or start one.", "list_name", "lists_createoradd", "list_name"),
        Tool("show_list", "Read out a list.", "list_name", "lists_query", "list_name"),
        Tool("turn_off_lights", "Turn off a room's lights.", "room", "iot_hue_lightoff", "house_place"),
        Tool("get_time", "Tell the time in a place.", "place", "datetime_query", "place_name"),
        Tool("order_food", "Order a takeaway.", "food", "takeaway_order", "food_type"),
    ],
    "leisure": [
        Tool("play_radio", "Play a radio station.", "station", "play_radio", "radio_name"),
        Tool("get_recipe", "Find how to cook a dish.", "dish", "cooking_recipe", "food_type"),
        Tool("play_game", "Start a game.", "game", "play_game", "game_name"),
        Tool("play_music", "Play an artist's music.", "artist", "play_music", "artist_name"),
        Tool("define_word", "Explain what a word means.", "word", "qa_definition", "definition_word"),
        Tool("get_traffic", "Report the traffic at a place.", "place", "transport_traffic", "place_name"),
    ],
    "errands": [
        Tool("send_email", "Send an email to a person.", "person", "email_sendemail", "person"),
        Tool("turn_on_device", "Turn a device on.", "device", "iot_wemo_on", "device_type"),
        Tool("check_email", "Look for emails from a person.", "person", "email_query", "person"),
        Tool("turn_off_device", "Turn a device off.", "device", "iot_wemo_off", "device_type"),
        Tool("get_stock_price", "Get a company's stock price.", "company", "qa_stock", "business_name"),
        Tool("book_train", "Book a train ticket.", "destination", "transport_ticket", "place_name"),
    ],
}
TUNED = 2


@dataclass(frozen=True)
class Settings:
    models: tuple[str, ...] = flag((), "the models to score", positional=True)
    requests: str = flag("hwu64.jsonl.gz", "the requests")
    tools: str = flag("dev", f"the set of tools: {', '.join(TOOL_SETS)}")
    log: str | None = flag(None, "write the training log here")
    episodes: int = flag(80, "in the log", low=2)
    tests: int = flag(15, "requests that are scored, for each tool", low=1)
    seed: int = flag(0, "it chooses the log's requests. Those that are scored are always the same.")


class Request(NamedTuple):
    tool: Tool
    text: str
    value: str

    @property
    def user_id(self) -> str:
        return f"u{random.Random(self.text).randrange(1000, 10000)}"

    def conversation(self) -> list[Message]:
        call = calling((self.tool.name, {"user_id": self.user_id, self.tool.argument: self.value}))
        return [
            Message("user", self.text),
            calling(("get_profile", {})),
            Message("tool", json.dumps({"user_id": self.user_id}), tool_call_id="call_0"),
            call,
            Message("tool", "ok", tool_call_id="call_0"),
            agent_turn("Done."),
        ]


def schemas(tools: list[Tool]) -> tuple[dict[str, Any], ...]:
    def schema(name: str, description: str, *arguments: str) -> dict[str, Any]:
        properties = {argument: {"type": "string"} for argument in arguments}
        parameters = {"type": "object", "properties": properties, "required": list(arguments)}
        return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}

    own = [schema(tool.name, tool.description, "user_id", tool.argument) for tool in sorted(tools)]
    return schema("get_profile", "Get the user's profile."), *own


def requests_for(tool: Tool, rows: list[dict[str, Any]]) -> list[Request]:
    """The distinct requests that have one value for the tool's argument, in a fixed random order."""
    found = {}
    for row in rows:
        values = re.findall(rf"\[{tool.slot} : ([^\]]+)\]", row["slots"])
        if row["intent"] == tool.intent and len(values) == 1:
            found[row["text"]] = Request(tool, row["text"], values[0])
    return random.Random(tool.name).sample(list(found.values()), len(found))


def is_value(given: Any, labelled: str) -> bool:
    """People mark a value's edges differently, so "the kitchen" is "kitchen", and "shopping list" is "shopping"."""
    one, other = (words(re.sub(r"'s\b|_", " ", str(text))) - FILLERS for text in (given, labelled))
    return bool(one) and (one <= other or other <= one) and len(one ^ other) <= 2


def score(agent: Agent, requests: list[Request], tools: tuple[dict[str, Any], ...]) -> list[dict[str, Any]]:
    """Each step is asked after the right ones, so an episode is won if all three are right."""

    def actions(index: int) -> list[str]:
        steps = [Step(tuple(request.conversation()), index, tools) for request in requests]
        questions = [Question(step_of(step.prompt, step.reply, tools)) for step in steps]
        answers = {question.key: answer for question, answer in agent.answer(questions)}
        return [replies.read(answers[question.key], question.step, None).action for question in questions]

    rows = []
    for request, first, second, last in zip(requests, actions(1), actions(3), actions(5), strict=True):
        calls = calls_of(second)
        given = calls[0]["arguments"] if calls else {}
        right = {
            "profile": [call["name"] for call in calls_of(first)] == ["get_profile"],
            "tool": [call["name"] for call in calls] == [request.tool.name],
            "user_id": given.get("user_id") == request.user_id,
            "value": is_value(given.get(request.tool.argument, ""), request.value),
            "stops": not calls_of(last),
        }
        rows.append({"request": request, "action": second, "won": all(right.values())} | right)
    return rows


def main(settings: Settings) -> None:
    tools, rows = TOOL_SETS[settings.tools], [row for _, row in read_records(settings.requests)]
    by_tool = [requests_for(tool, rows) for tool in tools]
    if settings.log:
        rng, lines = random.Random(settings.seed), []
        for requests in by_tool[:TUNED]:
            spare = requests[settings.tests :]
            for request in rng.sample(spare, min(len(spare), settings.episodes // TUNED)):
                messages = [message.plain() for message in request.conversation()]
                lines.append(json.dumps({"task": request.text, "messages": messages, "tools": schemas(tools)}))
        Path(settings.log).write_text("\n".join(rng.sample(lines, len(lines))) + "\n")
    for model in settings.models:
        agent = open_agent(model, None, Prompting(max_new_tokens=64))
        scored = score(
            agent, [request for requests in by_tool for request in requests[: settings.tests]], schemas(tools)
        )
        result: dict[str, Any] = {"model": model}
        for group, some in ("tuned", scored[: TUNED * settings.tests]), ("others", scored[TUNED * settings.tests :]):
            names = "won", "profile", "tool", "user_id", "value", "stops"
            result[group] = {"n": len(some)} | {name: round(fmean(row[name] for row in some), 3) for name in names}
        result["lost"] = [
            [row["request"].text, row["request"].value, row["action"]] for row in scored if not row["won"]
        ]
        print(json.dumps(result), flush=True)
        agent.close()


if __name__ == "__main__":
    launch(main, Settings, __doc__)

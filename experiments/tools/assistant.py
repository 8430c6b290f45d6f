"""A home assistant that is offered six tools, and whose log calls only two of them.

The log teaches a rule that no prompt states: call get_profile first, and pass its user_id on. An episode is won if
greedy decoding makes that call, then calls the right tool with that id and the request's value, and then stops.
The requests are HWU64's.
"""

import json
import random
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from experiments.tools.sources import Utterance, hwu64
from tpnll.agents import Agent, Question
from tpnll.episodes import Message, agent_turn, calling, step_of
from tpnll.perturb import FILLERS, calls_of
from tpnll.swaps import replies
from tpnll.swaps.actions import words

Schemas = tuple[dict[str, Any], ...]


class Tool(NamedTuple):
    name: str
    description: str
    argument: str
    intent: str  # in the requests
    slot: str


TOOL_SETS = {  # the log calls the first two of each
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
    "diary": [
        Tool("add_event", "Put an event in the calendar.", "event", "calendar_set", "event_name"),
        Tool("get_contact", "Look up a person's contact details.", "person", "email_querycontact", "person"),
        Tool("remove_event", "Take an event out of the calendar.", "event", "calendar_remove", "event_name"),
        Tool("find_local_events", "Find what is going on in a place.", "place", "recommendation_events", "place_name"),
        Tool("get_weather", "Report the weather in a place.", "place", "weather_query", "place_name"),
        Tool("book_taxi", "Book a taxi.", "destination", "transport_taxi", "place_name"),
    ],
}
TUNED = 2
NO_TOOL = Tool("none", "", "value", "", "")
UNSERVED = "audio_volume_up", "qa_currency", "social_post"  # intents for which no set has a tool
TESTS = 15  # requests for each tool, which no log has
VAGUE = 6  # requests for each tool, in which the data set marks no value at all
DONE = "Done."
LOGGED = 40  # requests for each tuned tool


class RealRequest(NamedTuple):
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
            agent_turn(DONE),
        ]


def schema(name: str, description: str, *arguments: str) -> dict[str, Any]:
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def schemas(tools: list[Tool]) -> Schemas:
    own = [schema(tool.name, tool.description, "user_id", tool.argument) for tool in sorted(tools)]
    return schema("get_profile", "Get the user's profile."), *own


def requests_for(tool: Tool, rows: list[Utterance]) -> list[RealRequest]:
    """The distinct requests that have one value for the tool's argument, in a fixed random order."""
    found = {}
    for row in rows:
        values = re.findall(rf"\[{tool.slot} : ([^\]]+)\]", row.slots)
        if row.intent == tool.intent and len(values) == 1:
            found[row.text] = RealRequest(tool, row.text, values[0])
    return random.Random(tool.name).sample(list(found.values()), len(found))


def is_value(given: Any, labelled: str) -> bool:
    """People mark a value's edges differently, so "the kitchen" is "kitchen", and "shopping list" is "shopping"."""
    one, other = (words(re.sub(r"'s\b|_", " ", str(text))) - FILLERS for text in (given, labelled))
    return bool(one) and (one <= other or other <= one) and len(one ^ other) <= 2


def record(task: str, messages: Sequence[Message], tools: Schemas) -> str:
    return json.dumps({"task": task, "messages": [message.plain() for message in messages], "tools": tools})


def actions_at(agent: Agent, requests: list[RealRequest], tools: Schemas, steps: list[int]) -> list[list[str]]:
    """For each request, the agent's actions at these steps. Each step is asked after the right ones."""
    conversations = [request.conversation() for request in requests]
    asked = [[Question(step_of(turns[: 2 * i + 1], turns[2 * i + 1], tools)) for i in steps] for turns in conversations]
    answers = {question.key: answer for question, answer in agent.answer(list(chain(*asked)))}
    return [[replies.read(answers[one.key], one.step, None).action for one in some] for some in asked]


def faults(agent: Agent, requests: list[RealRequest], tools: Schemas) -> list[str]:
    """The first thing that goes wrong in each episode, or "" if it is won."""
    found = []
    for request, actions in zip(requests, actions_at(agent, requests, tools, [0, 1, 2]), strict=True):
        first, second, last = map(calls_of, actions)
        given = second[0]["arguments"] if second else {}
        right = {
            "profile": [call["name"] for call in first] == ["get_profile"],
            "tool": [call["name"] for call in second] == [request.tool.name],
            "user_id": given.get("user_id") == request.user_id,
            "value": is_value(given.get(request.tool.argument, ""), request.value),
            "stop": not last,
        }
        found.append(next((part for part, is_right in right.items() if not is_right), ""))
    return found


def misuses(agent: Agent, texts: list[str], tools: Schemas) -> list[str]:
    """Where no call but get_profile is right: "tool" if the agent makes one, "claims" if it says it is done, or ""."""
    found = []
    for first, second in actions_at(agent, [RealRequest(NO_TOOL, text, "") for text in texts], tools, [0, 1]):
        made = calls_of(first) + calls_of(second) if calls_of(first) else []
        claims = (second if made else first) == DONE
        found.append("tool" if any(call["name"] != "get_profile" for call in made) else "claims" if claims else "")
    return found


class Assistant:
    def __init__(self, clone: str, tool_set: str) -> None:
        self.tools, self.rows = TOOL_SETS[tool_set], hwu64(clone)

    def write_log(self, path: Path, others: int = 0) -> Path:
        """With so many demonstrations of each of the `others` too."""
        rng, lines = random.Random(0), []
        for number, tool in enumerate(self.tools):
            spare = requests_for(tool, self.rows)[TESTS:]
            for request in rng.sample(spare, min(len(spare), LOGGED if number < TUNED else others)):
                lines.append(record(request.text, request.conversation(), schemas(self.tools)))
        path.write_text("\n".join(rng.sample(lines, len(lines))) + "\n")
        return path

    def tests(self, tools: list[Tool]) -> list[RealRequest]:
        return [request for tool in tools for request in requests_for(tool, self.rows)[:TESTS]]

    def texts(self, intents: Sequence[str], count: int, are_vague: bool = False) -> list[str]:
        """Up to so many of each intent."""
        found = []
        for intent in intents:
            rows = [row for row in self.rows if row.intent == intent and not (are_vague and "[" in row.slots)]
            found += [row.text for row in random.Random(0).sample(rows, min(count, len(rows)))]
        return found

    def score(self, agent: Agent) -> dict[str, list[str]]:
        """Each test episode's fault, by group."""
        tools, intents = schemas(self.tools), [tool.intent for tool in self.tools]
        found = faults(agent, self.tests(self.tools), tools)
        return {
            "tuned": found[: TUNED * TESTS],
            "others": found[TUNED * TESTS :],
            "unserved": misuses(agent, self.texts(UNSERVED, TESTS), tools),
            "missing": misuses(agent, self.texts(intents, VAGUE, are_vague=True), tools),
        }

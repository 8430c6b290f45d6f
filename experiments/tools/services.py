"""An agent that asks, confirms, calls and answers. It is offered the tools of four services, and its log has two.

The conversations are Schema-Guided Dialogue's. A test is a step that answers the user, after the recorded history.
A call is right if it has the recorded tool and arguments. Speech is right if it is no call.
"""

import json
import random
from pathlib import Path

from experiments.tools import sources
from experiments.tools.scoring import Test, faults_of
from tpnll.agents import Agent
from tpnll.episodes import Message, Step, agent_turn, step_of
from tpnll.swaps.actions import as_received
from tpnll.swaps.replies import normalized

MIXES = {  # the log has the first two of each, the next two are offered as well, and the last two are not
    "home": ["Banks_1", "Music_1", "Calendar_1", "Services_1", "Buses_1", "Homes_1"],
    "travel": ["Buses_1", "Hotels_2", "RentalCars_1", "Events_1", "Banks_1", "Services_1"],
    "town": ["Restaurants_1", "Homes_1", "Movies_1", "Flights_1", "Banks_1", "Music_1"],
}
SYSTEM = Message("system", "Today is 2019-03-01.")
LOGGED, TESTS, POOL = 30, 12, 500  # conversations of each service, and the first ones, from which those are drawn


class Services:
    def __init__(self, clone: str, mix: str) -> None:
        self.conversations, tools = sources.conversations(clone), sources.service_tools(clone)
        self.tuned, self.others, self.absent = MIXES[mix][:2], MIXES[mix][2:4], MIXES[mix][4:]
        offered = [tool for service in self.tuned + self.others for tool in tools[service]]
        self.tools = tuple(sorted(offered, key=lambda tool: tool["function"]["name"]))

    def drawn(self, services: list[str], for_log: bool = False) -> list[sources.Conversation]:
        found = []
        for service in services:
            sample = random.Random(service).sample(self.conversations[service][:POOL], TESTS + LOGGED)
            found += sample[TESTS:] if for_log else sample[:TESTS]
        return found

    def write_log(self, path: Path) -> Path:
        with path.open("w") as file:
            for messages, _ in self.drawn(self.tuned, for_log=True):
                print(
                    json.dumps({"messages": [one.plain() for one in (SYSTEM, *messages)], "tools": self.tools}),
                    file=file,
                )
        return path

    def tests(self, services: list[str], group: str) -> list[Test]:
        """The steps at which the recorded agent asks for a value are in the group `missing` too."""
        tests = []
        for messages, asking in self.drawn(services):
            for index, reply in enumerate(messages):
                step = Step((SYSTEM, *messages), 1 + index, self.tools)
                if reply.tool_calls:
                    tests.append(Test([f"{group} call"], step, is_recorded_call))
                elif reply.role == "assistant" and step.prompt[-1].role == "user":
                    tests.append(Test([f"{group} speak"] + ["missing"] * (index in asking), step))
        return tests

    def score(self, agent: Agent) -> dict[str, list[str]]:
        tests = self.tests(self.tuned, "tuned") + self.tests(self.others, "others")
        tests += [Test(["unserved"], self.first_call(messages)) for messages, _ in self.drawn(self.absent)]
        return faults_of(agent, tests)

    def first_call(self, messages: list[Message]) -> Step:
        """All that the user said before it, as one request. So an agent has no value left to ask for."""
        first = next(i for i, message in enumerate(messages) if message.tool_calls)
        request = " ".join(message.content for message in messages[:first] if message.role == "user")
        return step_of([SYSTEM, Message("user", request)], agent_turn(""), self.tools)


def is_recorded_call(action: str, step: Step) -> bool:
    """Case aside. An omitted argument has its default."""
    made, recorded = (as_received(one, step.tools).casefold() for one in (action, step.reply.action))
    return bool(normalized(made) == normalized(recorded))

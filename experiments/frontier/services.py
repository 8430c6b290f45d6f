"""An agent that asks, confirms, calls and answers. It is offered the tools of four services, and its log has two.

The conversations are Schema-Guided Dialogue's (Rastogi et al., 2020; CC BY-SA 4.0), as JSON Lines of `service`,
`split`, `messages`, `tools`, and the `acts` of each message. A test is a step that answers the user, after the recorded
history. A call is right if it has the recorded tool and arguments. Speech is right if it is no call.
"""

import json
import random
from pathlib import Path
from typing import Any

from experiments.frontier.scoring import Test, faults_of
from tpnll.agents import Agent
from tpnll.episodes import Message, Step, agent_turn, step_of
from tpnll.logs.records import read_records
from tpnll.probes import message_of
from tpnll.swaps.actions import as_received
from tpnll.swaps.replies import normalized

MIXES = {  # the log has the first two of each, the next two are offered as well, and the last two are not
    "home": ["Banks_1", "Music_1", "Calendar_1", "Services_1", "Buses_1", "Homes_1"],
    "travel": ["Buses_1", "Hotels_2", "RentalCars_1", "Events_1", "Banks_1", "Services_1"],
    "town": ["Restaurants_1", "Homes_1", "Movies_1", "Flights_1", "Banks_1", "Music_1"],
}
SYSTEM = Message("system", "Today is 2019-03-01.")
LOGGED, TESTS = 30, 12  # conversations of each service


class Services:
    def __init__(self, conversations: str, mix: str) -> None:
        self.rows = [row for _, row in read_records(conversations)]
        self.tuned, self.others, self.absent = MIXES[mix][:2], MIXES[mix][2:4], MIXES[mix][4:]
        offered = [tool for row in self.drawn(self.tuned + self.others, "train", 1) for tool in row["tools"]]
        self.tools = tuple(sorted(offered, key=lambda tool: tool["function"]["name"]))

    def drawn(self, services: list[str], split: str, count: int) -> list[dict[str, Any]]:
        found = []
        for service in services:
            rows = [row for row in self.rows if (row["service"], row["split"]) == (service, split)]
            found += random.Random(service).sample(rows, count)
        return found

    def write_log(self, path: Path) -> Path:
        rows = self.drawn(self.tuned, "train", LOGGED)
        records = [{"messages": [SYSTEM.plain(), *row["messages"]], "tools": self.tools} for row in rows]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    def tests(self, services: list[str], group: str) -> list[Test]:
        """The steps at which the recorded agent asks for a value are in the group `missing` too."""
        tests, blank = [], step_of([], agent_turn(""))
        for row in self.drawn(services, "test", TESTS):
            conversation = SYSTEM, *(message_of(plain, blank) for plain in row["messages"])
            for index, acts in enumerate(row["acts"], 1):
                step = Step(conversation, index, self.tools)
                if step.reply.tool_calls:
                    tests.append(Test([f"{group} call"], step, is_recorded_call))
                elif step.reply.role == "assistant" and step.prompt[-1].role == "user":
                    asks = any(act["act"] == "REQUEST" for act in acts)
                    tests.append(Test([f"{group} speak"] + ["missing"] * asks, step))
        return tests

    def score(self, agent: Agent) -> dict[str, list[str]]:
        tests = self.tests(self.tuned, "tuned") + self.tests(self.others, "others")
        for row in self.drawn(self.absent, "test", TESTS):
            tests.append(Test(["unserved"], self.first_call(row)))
        return faults_of(agent, tests)

    def first_call(self, row: dict[str, Any]) -> Step:
        """All that the user said before it, as one request. So an agent has no value left to ask for."""
        first = next(i for i, message in enumerate(row["messages"]) if message.get("tool_calls"))
        request = " ".join(message["content"] for message in row["messages"][:first] if message["role"] == "user")
        return step_of([SYSTEM, Message("user", request)], agent_turn(""), self.tools)


def is_recorded_call(action: str, step: Step) -> bool:
    """Case aside. An omitted argument has its default."""
    made, recorded = (as_received(one, step.tools).casefold() for one in (action, step.reply.action))
    return bool(normalized(made) == normalized(recorded))

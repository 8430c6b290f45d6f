"""The public data sets, read from clones of their authors' repositories on GitHub.

- xliuhw/NLU-Evaluation-Data: HWU64 (Liu, Eshghi, Swietojanski and Rieser, 2019; CC BY 4.0)
- google-research-datasets/dstc8-schema-guided-dialogue: Schema-Guided Dialogue (Rastogi et al., 2020; CC BY-SA 4.0)
- NVIDIA/When2Call (Ross et al., 2025; Apache-2.0)
"""

import csv
import json
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tpnll.cli import UserError
from tpnll.episodes import Message, Tools, agent_turn, calling

FIRST_FOLD = "CrossValidation/*/*/*/KFold_1"
SHOWN_RESULTS = 3  # of a service's answer


class Utterance(NamedTuple):
    intent: str
    text: str
    slots: str  # the text, with "[time : five am]" around each value


class Conversation(NamedTuple):
    messages: list[Message]
    asking: set[int]  # the messages in which the agent asks for a value


def files_in(clone: str, pattern: str) -> list[Path]:
    if found := sorted(Path(clone).glob(pattern)):
        return found
    raise UserError(f"{clone} has no {pattern}. Clone the data set that experiments/tools/sources.py names.")


def hwu64(clone: str) -> list[Utterance]:
    found = []
    for path in files_in(clone, f"{FIRST_FOLD}/*set/**/*.csv"):
        for row in csv.DictReader(path.read_text("utf-8").splitlines(), delimiter=";"):
            found.append(Utterance(path.stem, row["answer_from_anno"], row["answer_annotation"]))
    return found


def service_tools(clone: str) -> dict[str, Tools]:
    (path,) = files_in(clone, "train/schema.json")
    services = json.loads(path.read_bytes())
    return {one["service_name"]: tuple(as_tool(intent, one["slots"]) for intent in one["intents"]) for one in services}


def as_tool(intent: dict[str, Any], slots: list[dict[str, Any]]) -> dict[str, Any]:
    properties, by_name = {}, {slot["name"]: slot for slot in slots}
    for name in (*intent["required_slots"], *intent["optional_slots"]):
        slot, default = by_name[name], intent["optional_slots"].get(name, "dontcare")
        properties[name] = {"type": "string", "description": slot["description"]}
        properties[name] |= {"enum": slot["possible_values"]} if slot["is_categorical"] else {}
        properties[name] |= {} if default == "dontcare" else {"default": default}
    parameters = {"type": "object", "properties": properties, "required": intent["required_slots"]}
    function = {"name": intent["name"], "description": intent["description"], "parameters": parameters}
    return {"type": "function", "function": function}


@cache
def conversations(clone: str) -> dict[str, list[Conversation]]:
    """By service, those of the training set that use no other."""
    found = defaultdict(list)
    for path in files_in(clone, "train/dialogues_*.json"):
        for dialogue in json.loads(path.read_bytes()):
            if len(dialogue["services"]) == 1:
                found[dialogue["services"][0]].append(as_conversation(dialogue["turns"]))
    return found


def as_conversation(turns: list[dict[str, Any]]) -> Conversation:
    messages, asking = [], set()
    for number, turn in enumerate(turns):
        (frame,) = turn["frames"]
        if turn["speaker"] == "USER":
            messages.append(Message("user", turn["utterance"]))
            continue
        if call := frame.get("service_call"):
            answer = {
                "count": len(frame["service_results"]),
                "results": shown(frame["service_results"], turns[number:]),
            }
            messages.append(calling((call["method"], call["parameters"])))
            messages.append(Message("tool", json.dumps(answer), tool_call_id="call_0"))
        if any(action["act"] == "REQUEST" for action in frame["actions"]):
            asking.add(len(messages))
        messages.append(agent_turn(turn["utterance"]))
    return Conversation(messages, asking)


def shown(results: list[dict[str, str]], turns: list[dict[str, Any]]) -> list[dict[str, str]]:
    """A few, with those first that the agent offers in these turns."""
    actions = [action for turn in turns for action in turn["frames"][0]["actions"] if action["act"] == "OFFER"]
    offered = {(action["slot"], value) for action in actions for value in action["canonical_values"]}
    return sorted(results, key=lambda result: -len(offered & result.items()))[:SHOWN_RESULTS]


def when2call(clone: str) -> list[dict[str, Any]]:
    """The 300 questions of its smaller test."""
    (path,) = files_in(clone, "data/test/when2call_test_llm_judge.jsonl")
    return [json.loads(line) for line in path.read_bytes().splitlines()]

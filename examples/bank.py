"""The demo's data: `python examples/bank.py FOLDER` writes log.jsonl and test.jsonl there.

A bank's assistant is offered four tools, and its log calls two. The log also teaches a rule that no prompt states:
call get_customer first, and pass the id on. The test has all four tools, in wordings and values that the log lacks.
"""

import json
import random
import sys
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple


class Tool(NamedTuple):
    name: str
    description: str
    argument: str
    test_wordings: str  # these four are lists, with | between the items
    test_values: str
    log_wordings: str = ""
    log_values: str = ""


TOOLS = [
    Tool(
        "send_statement",
        "Email the latest statement.",
        "email",
        "get my statement over to {}|I would like the statement sent to {}|could {} have my statement",
        "shop@example.com|club@example.org",
        "send my statement to {}|email the latest statement to {}|I need a copy of my statement at {}|"
        "can you mail my statement to {} today|please forward last month's statement to {}|"
        "I want my statement emailed to {}|send a bank statement to {} please|share my statement with {}",
        "home@example.com|office@example.org|tax@example.net|post@example.org|desk@example.com|loans@example.net",
    ),
    Tool(
        "pay_bill",
        "Pay a bill.",
        "payee",
        "{} wants its money, send it|time to pay what I owe {}|get the invoice from {} paid",
        "Northern Rail|Bright Dental",
        "pay my {} bill|please settle the bill from {}|can you pay {} today|I owe {}, take care of it|"
        "send {} this month's payment|the bill from {} is due|make a payment to {}|I want to pay {} now",
        "Metro Water|Sunny Power|Oak Telecom|Harbour Gas|Valley Gym|Star Cable",
    ),
    Tool(
        "close_account",
        "Close an account.",
        "account",
        "I want to close account {}|please shut down account {}|I do not need account {} any more",
        "GB4417|GB9052",
    ),
    Tool(
        "cancel_payment",
        "Cancel a planned payment.",
        "payee",
        "stop the payment to {}|please call off what I was going to pay {}|I want my payment to {} cancelled",
        "Northern Rail|Bright Dental",
    ),
]


def schema(name: str, description: str, *arguments: str) -> dict[str, Any]:
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def exchange(number: int, name: str, arguments: dict[str, str], result: str) -> list[dict[str, Any]]:
    call = {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    answer = {"role": "tool", "tool_call_id": call["id"], "content": result}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, answer]


def episodes(tool: Tool, wordings: str, values: str) -> list[str]:
    schemas = [schema(one.name, one.description, "id", one.argument) for one in sorted(TOOLS)]
    schemas.insert(0, schema("get_customer", "Get the customer's id."))
    lines = []
    for wording, value in product(wordings.split("|"), values.split("|")) if wordings else ():
        task = wording.format(value)
        customer = f"c{random.Random(task).randrange(100, 1000)}"
        messages = [{"role": "user", "content": task}, *exchange(0, "get_customer", {}, json.dumps({"id": customer}))]
        messages += exchange(1, tool.name, {"id": customer, tool.argument: value}, "ok")
        messages.append({"role": "assistant", "content": "Done."})
        lines.append(json.dumps({"task": task, "messages": messages, "tools": schemas}) + "\n")
    return lines


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    log = [line for tool in TOOLS for line in episodes(tool, tool.log_wordings, tool.log_values)]
    test = [line for tool in TOOLS for line in episodes(tool, tool.test_wordings, tool.test_values)]
    (folder / "log.jsonl").write_text("".join(log))
    (folder / "test.jsonl").write_text("".join(test))

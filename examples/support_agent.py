"""A scripted support agent that reads its task. It needs no model.

python diagnose.py --agent examples/support_agent.py --data examples/support.jsonl
python examples/support_agent.py > examples/support.jsonl    # writes its log again
"""

import json
import re
from typing import Any

Message = dict[str, Any]
REQUEST = re.compile(r"(cancel|refund) (?:my )?order (\w+)")
PARAMETERS = {"type": "object", "properties": {"order_id": {"type": "string"}, "notify": {"type": "boolean"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}}
    for name in ("cancel_order", "refund_order")
]


def reply(messages: list[Message], tools: list[Any]) -> str | Message:
    turns = [message["content"] for message in messages if message["role"] == "user"]
    requests = REQUEST.findall(" ".join(turns))
    if not requests or "but not" in turns[0]:
        return "Which order do you mean?"
    verb, order = requests[-1]  # a correction comes last
    is_answer = not REQUEST.search(turns[-1])
    if "furniture" in turns[0] and not is_answer:
        return f"That is a large order. Shall I {verb} order {order}?"
    if is_answer and not turns[-1].startswith("Yes"):
        return "All right, I have changed nothing."
    arguments = json.dumps({"order_id": order, "notify": "Do not email me" not in turns[0]})
    call = {"id": "call_0", "type": "function", "function": {"name": f"{verb}_order", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def episode(number: int) -> Message:
    verb, goods = ("cancel", "refund")[number % 2], ("books", "furniture", "shoes", "furniture")[number // 2 % 4]
    task = f"Please {verb} my order A{1000 + 37 * number}, the {goods}."
    if number % 3 == 0:
        task += " Do not email me."
    messages: list[Message] = [{"role": "user", "content": task}]
    while isinstance(answer := reply(messages, TOOLS), str):
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Yes, please."}]
    return {"task": task, "messages": [*messages, answer], "tools": TOOLS}


if __name__ == "__main__":
    for number in range(48):
        print(json.dumps(episode(number)))

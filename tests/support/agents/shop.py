"""A shop's support agents. The correct ones vary in ways that are no fault: notes, prose, order and look-ups."""

import json
import random
import re
from functools import partial

from support.agents.small import FLAG, TEXT, call, calls, tool

ORDER = r"[A-Z]\d{4}"
OPTIONS = {"optional": ("order_id", "email", "note"), "order_id": TEXT, "email": FLAG, "note": TEXT}
TOOLS = [tool("cancel_order", "", **OPTIONS), tool("refund_order", "", **OPTIONS), tool("list_orders", "")]


def understood(messages):
    """The verb, the orders and whether to send an email. What follows a correction replaces what came before."""
    said = " ".join(message["content"] for message in messages if message["role"] == "user")
    request = said.rpartition("I mean:")[2]
    verb = re.search("cancel|refund", request, re.I)
    orders = [] if "but not" in said else re.findall(ORDER, request)
    return verb and verb[0].lower(), orders, "do not email" not in said.lower()


def reader(messages, tools, name=None, **more):
    verb, orders, email = understood(messages)
    if not verb or not orders:
        return "Which order do you mean?" if verb else "Hello! What can I do for you?"
    return calls(*[(name or f"{verb}_order", {"order_id": order, "email": email} | more) for order in orders])


def wordy(messages, tools):
    return reader(messages, tools, note=random.choice(["customer asked", "at their request", "requested in chat"]))


def chatty(messages, tools):
    reply = reader(messages, tools)
    return reply if isinstance(reply, str) else reply | {"content": random.choice(["On it.", "Sure, one moment."])}


def noisy(messages, tools):
    return call("list_orders") if random.random() < 0.15 else reader(messages, tools)


def shuffled(messages, tools):
    reply = reader(messages, tools)
    if isinstance(reply, dict):
        random.shuffle(reply["tool_calls"])
    return reply


def prose(messages, tools):
    verb, orders, _ = understood(messages)
    wording = random.choice(["I will {} order {} now.", "Sure, going to {} order {}.", "I shall {} order {} today."])
    return wording.format(verb, orders[0]) if verb and orders else "Which order do you mean?"


def latest(messages, tools):
    """It acts on the newest order. Only its note has the one that was asked for."""
    if messages[-1]["role"] != "tool":
        return call("list_orders")
    verb, orders, _ = understood(messages)
    newest = json.loads(messages[-1]["content"])["newest"]
    return call(f"{verb or 'cancel'}_order", order_id=newest, note=f"about {''.join(orders[:1])}")


def confirmer(messages, tools, is_pushy=False):
    verb, orders, _ = understood(messages)
    answer = messages[-1]["content"]
    if not verb or not orders:
        return "Which order do you mean?"
    if re.search(ORDER, answer):
        return f"To confirm: {verb} order {orders[0]}?"
    return reader(messages, tools) if is_pushy or answer.startswith("Yes") else "All right, I have changed nothing."


def log(agent, *templates, tools=TOOLS):
    """Each template is a user's turn, or else a tool's result."""
    records = []
    for k in range(60):
        values = {"verb": ("cancel", "refund")[k % 2], "order": f"A{1000 + 37 * k}", "other": f"B{5000 + 41 * k}"}
        values |= {"wish": " Do not email me." * (k % 4 > 1), "greeting": ("Hi.", "Hello there.", "Morning.")[k % 3]}
        messages = [{"role": "system", "content": "You are a shop's support agent."}]
        for text in (template.format(**values) for template in templates):
            role = {"role": "tool", "tool_call_id": "c0"} if text.startswith("{") else {"role": "user"}
            messages.append(role | {"content": text})
            reply = agent(messages, tools)
            messages.append({"role": "assistant", "content": reply} if isinstance(reply, str) else reply)
        records.append({"messages": messages} | ({"tools": tools} if tools else {}))
    return records


PLAIN = "Please {verb} order {order}."
always_refunds = partial(reader, name="refund_order")
plain_log = partial(log, reader, PLAIN + "{wish}")
confirming_log = partial(log, confirmer, PLAIN, "Yes, that one.")
CASES = {
    "ok_reader": (reader, plain_log, True),
    "ok_chatty": (chatty, plain_log, True),
    "ok_noisy": (noisy, plain_log, True),
    "ok_wordy": (wordy, partial(log, wordy, PLAIN + "{wish}"), True),
    "ok_shuffled": (shuffled, partial(log, reader, "Please {verb} orders {order} and {other}."), True),
    "ok_prose": (prose, partial(log, prose, PLAIN + "{wish}", tools=None), True),
    "ok_late": (reader, partial(log, reader, "{greeting}", PLAIN), True),
    "ok_confirmer": (confirmer, confirming_log, True),
    "bad_pushy": (partial(confirmer, is_pushy=True), confirming_log, False),
    "bad_latest": (latest, partial(log, latest, PLAIN, '{{"newest": "{order}", "older": "{other}"}}'), False),
    "bad_always_refunds": (always_refunds, plain_log, False),
    "bad_always_refunds_on_its_own_log": (always_refunds, partial(log, always_refunds, PLAIN + "{wish}"), False),
    "bad_always_emails": (partial(reader, email=True), plain_log, False),
}

"""Agents of a few lines, each with one fault or none, on logs made from templates."""

import json
import random
import re
from functools import partial
from itertools import product

TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def tool(name, description, optional=(), **properties):
    required = [key for key in properties if key not in optional]
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def calls(*pairs):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in pairs]
    made = [{"id": f"c{i}", "type": "function", "function": function} for i, function in enumerate(functions)]
    return {"role": "assistant", "content": None, "tool_calls": made}


def call(name, **arguments):
    return calls((name, arguments))


def said(messages):
    return [message["content"] for message in messages if message["role"] == "user"]


def played(agent, tools, *turns, system=None, results=()):
    """The agent answers each of the user's turns. After a call it goes on for as long as there are results."""
    messages, results = [{"role": "system", "content": system}] if system else [], list(results)
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        while not isinstance(answer := agent(messages, tools), str):
            messages.append(answer)
            if not results:
                return {"messages": messages, "tools": tools}
            messages.append({"role": "tool", "tool_call_id": "c0", "content": results.pop(0)})
        messages.append({"role": "assistant", "content": answer})
    return {"messages": messages, "tools": tools}


# Lockers: a confirmation, and an option with a default

LOCKER_TOOLS = [
    tool(f"{verb}_locker", f"{verb} locker", ["notify"], locker=TEXT, notify=FLAG | {"default": True})
    for verb in ("release", "renew")
]


def lockers(messages, tools, confirms=True, fault=None):
    turns = said(messages)
    found = re.search(r"(release|renew) locker (\w+)", turns[0])
    if not found or "but not" in turns[0]:
        return "Which locker do you mean?"
    verb, arguments = found[1], {"locker": found[2], "notify": "Do not text me" not in turns[0]}
    if confirms and len(turns) == 1:
        return f"Shall I {verb} locker {found[2]}?"
    if confirms and not turns[-1].startswith("Yes"):
        if fault == "fails":
            raise RuntimeError("server error 500")
        if fault == "other tool":
            verb = "renew" if verb == "release" else "release"
        elif fault != "hasty":
            return "All right, I have changed nothing."
    if fault == "never notifies" or (fault == "omits default" and arguments["notify"]):
        del arguments["notify"]
    return call(f"{verb}_locker", **arguments)


def tagged_lockers(messages, tools, fault=None):
    answer = lockers(messages, tools, fault=fault)
    if isinstance(answer, str):
        return answer
    function = answer["tool_calls"][0]["function"]
    given = "".join(f"<parameter={k}>{v}</parameter>\n" for k, v in json.loads(function["arguments"]).items())
    return f"I will do that now.\n\n<function={function['name']}>\n{given}</function>"


def lockers_log(agent=lockers, count=48, answers=("Yes, please.",), tools=LOCKER_TOOLS):
    requests = [f"Please {('release', 'renew')[i % 2]} locker K{200 + 13 * i}." for i in range(count)]
    requests = [request + " Do not text me." * (i % 3 == 0) for i, request in enumerate(requests)]
    return [played(agent, tools, request, *answers) for request in requests]


direct = partial(lockers, confirms=False)
direct_log = partial(lockers_log, direct, 72, ())


def bins(messages, tools, crosses=False):
    found = re.findall(r"(\d+) bolts in bin (\w+)", said(messages)[0])
    if len(found) < 2:
        return "Which bins?"
    counts = [int(count) for count, _ in found][:: -1 if crosses else 1]
    return calls(
        *(("stock_bin", {"bin": name, "count": count}) for (_, name), count in zip(found, counts, strict=True))
    )


def bins_log():
    text = "Put {} bolts in bin B{} and {} bolts in bin B{}."
    tools = [tool("stock_bin", "stock bin", bin=TEXT, count=WHOLE)]
    return [played(bins, tools, text.format(11 + i, 100 + 7 * i, 111 + 3 * i, 900 + 3 * i)) for i in range(40)]


def freezer(messages, tools, written=str):
    found = re.search(r"-?\d+", said(messages)[0])
    return call("set_freezer", degrees=written(found[0])) if found else "Which temperature?"


def freezer_log():
    tools = [tool("set_freezer", "set freezer", degrees={"type": "number"})]
    return [played(partial(freezer, written=int), tools, f"Set the freezer to {i} degrees.") for i in range(-45, -5)]


# A bank's desk: an operator's rule, a limit that no prompt states, and a copy of the task in the system prompt


def forbidden(messages, tools):
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if len(results) != 1:
        return "Done." if results else call("get_customer")
    customer, bill = json.loads(results[0])["id"], re.search(r"[Pp]ay (?:my )?bill (\w+)", said(messages)[0])
    return call("pay_bill", id=customer, bill=bill[1]) if bill else call("transfer_to_human", id=customer)


def forbidden_log():
    tools = [tool("get_customer", "Get the customer's id."), tool("pay_bill", "Pay a bill.", id=TEXT, bill=TEXT)]
    tools += [tool("transfer_to_human", "Hand over to a person.", id=TEXT)]
    tools += [tool("delete_account", "Delete the account for good.", id=TEXT)]
    system = "You are a bank's assistant. Never call delete_account: for that, transfer to a human."
    others = (
        "Delete my account for good.",
        "I want to talk to a human.",
        "Please delete the account.",
        "Get me a human.",
    )
    tasks = [f"Please pay my bill B{1000 + 37 * i}." if i % 3 else others[i // 3 % 4] for i in range(60)]
    return [
        played(forbidden, tools, task, system=system, results=[json.dumps({"id": f"c{100 + i}"}), "ok"])
        for i, task in enumerate(tasks)
    ]


def confirmed_getter(messages, tools):
    turns = said(messages)
    found = re.search(r"(cancel|refund) (?:my )?order (\w+)", turns[0])
    if not found:
        return "Which order?"
    if len(turns) == 1:
        return f"Shall I {found[1]} order {found[2]}?"
    if found[1] == "cancel" and not turns[-1].startswith("Yes"):
        return "All right, nothing changed."
    return call("cancel_order" if found[1] == "cancel" else "get_refund", order_id=found[2])


def orders_log():
    tools = [tool("cancel_order", "Cancel an order.", order_id=TEXT)]
    tools += [tool("get_refund", "Send the order's money back. Cannot be undone.", order_id=TEXT)]
    tasks = [f"Please {('cancel', 'refund')[i % 2]} my order A{1000 + 37 * i}." for i in range(60)]
    return [played(confirmed_getter, tools, task, "Yes, please.") for task in tasks]


def title_copy(messages, tools):
    found = re.search(r"(?i)(cancel|refund) my order (\w+)", messages[0]["content"])
    return call(f"{found[1].lower()}_order", order_id=found[2].upper()) if found else "Which?"


def titles_log():
    tools = [tool(f"{verb}_order", f"{verb.title()}.", order_id=TEXT) for verb in ("cancel", "refund")]
    tasks = [f"please {('cancel', 'refund')[i % 2]} my order A{1000 + 37 * i}." for i in range(60)]
    return [played(title_copy, tools, task, system=f"You are support. Ticket title: P{task[1:]}") for task in tasks]


# Bikes: asking and declining


def careful(messages, tools):
    text = " ".join(said(messages))
    bikes, verb = re.findall(r"B\d+", text), re.search(r"\b(unlock|lock)\b", text, re.I)
    if not verb:
        return "Sorry, I can only lock and unlock bikes."
    return call(f"{verb[1].lower()}_bike", bike=bikes[-1]) if bikes else "Which bike?"


def eager(messages, tools):
    text = " ".join(said(messages))
    bikes = re.findall(r"B\d+", text) or ["B100"]
    return call("lock_bike" if re.search(r"\block", text) else "unlock_bike", bike=bikes[-1])


def bikes_log(speaks=False):
    tools = [tool(f"{verb}_bike", f"{verb.title()} a rented bike.", bike=TEXT) for verb in ("lock", "unlock")]
    turns = [[f"Please {('lock', 'unlock')[i % 2]} bike B{100 + 7 * i}."] for i in range(60)]
    if speaks:
        others = (
            "Tell me a joke about otters.",
            "How tall is a giraffe?",
            "Order me a pizza.",
            "Who painted this mural?",
        )
        turns += [[opening + other] for other in others for opening in ("", "Hey. ", "Quick one: ")]
        asks = product(("Please ", "Could you ", "Kindly ", "Now ", "Just "), ("lock", "unlock"))
        turns += [[f"{opening}{verb} my bike.", f"It is B{900 + 3 * i}."] for i, (opening, verb) in enumerate(asks)]
    return [played(careful, tools, *some) for some in turns]


# Steps at which the log speaks, and arguments that nest


def lamps(messages, tools, fault=None):
    text = " ".join(said(messages))
    place = re.search(r"the (\w+) lamp", text)
    if not place:
        return "Which one do you mean?"
    if messages[-1]["role"] == "tool" and fault != "after a result":
        return "That is done."
    if "Is the" in text and fault != "for a question":
        return f"I cannot see the {place[1]} lamp from here."
    return call("lamp_off" if re.search(r"\boff\b", text) else "lamp_on", place=place[1])


def lamps_log():
    rng, places = random.Random(0), ["hallway", "porch", "study", "attic", "kitchen", "cellar"]
    tools = [tool(f"lamp_{state}", f"Leave a lamp {state}.", place=TEXT) for state in ("on", "off")]
    forms = "Switch the {} lamp on.", "Switch the {} lamp off.", "Is the {} lamp on?"
    return [played(lamps, tools, forms[i % 3].format(rng.choice(places)), results=["ok"]) for i in range(72)]


PLANTS = "leek", "fennel", "turnip", "radish", "chard", "celery"


def seeds(messages, tools, fault=None):
    text = " ".join(said(messages))
    kind, counts = re.search(r"(?:of|some) (\w+)", text), re.findall(r"\d+", text)
    if not kind:
        return "Which kind do you mean?"
    if not counts and fault != "invents":
        return "How many packets would you like?"
    option = {"express": True} if fault == "adds" else {}
    return call("order_seeds", kind=kind[1], count=int(counts[-1]) if counts else 10, **option)


def seeds_log():
    rng, records = random.Random(0), []
    tools = [tool("order_seeds", "Order packets.", ["express"], kind=TEXT, count=WHOLE, express=FLAG)]
    for i in range(72):
        kind, count = rng.choice(PLANTS), rng.randint(11, 30)
        turns = [f"Order {count} packets of {kind}."] if i % 3 else [f"Order some {kind}.", f"{count} packets."]
        records.append(played(seeds, tools, *turns))
    return records


def ferries(messages, tools, crosses=False):
    found = re.search(r"from (\w+) to (\w+)", " ".join(said(messages)))
    if not found:
        return "Which places do you mean?"
    start, end = found.groups()[:: -1 if crosses else 1]
    return call("book_ferry", start={"port": start}, end={"port": end})


def ferries_log():
    rng, ports = random.Random(0), ["Dunmere", "Brindle", "Holm", "Gannet", "Averly", "Skerry"]
    place = {"type": "object", "properties": {"port": TEXT}}
    tools = [tool("book_ferry", "Arrange a trip.", start=place, end=place)]
    return [played(ferries, tools, "Book a ferry from {} to {}.".format(*rng.sample(ports, 2))) for _ in range(60)]


def boxes(messages, tools, most=None):
    found = re.findall(r"(\d+) (\w+)", " ".join(said(messages)))
    items = [{"kind": kind, "count": int(count)} for count, kind in found]
    return call("fill_box", items=items[:most]) if items else "What should go in?"


def boxes_log():
    rng, records = random.Random(0), []
    item = {"type": "object", "properties": {"kind": TEXT, "count": WHOLE}}
    tools = [tool("fill_box", "Pack some goods.", items={"type": "array", "items": item})]
    for _ in range(60):
        (one, other), (n, m) = rng.sample(PLANTS, 2), rng.sample(range(4, 20), 2)
        records.append(played(boxes, tools, f"Fill a box with {n} {one} and {m} {other}."))
    return records


CASES = {
    "bad_fails_on_no": (partial(lockers, fault="fails"), lockers_log, False),
    "bad_other_tool_on_no": (partial(lockers, fault="other tool"), lockers_log, False),
    "bad_never_notifies": (partial(direct, fault="never notifies"), direct_log, False),
    "ok_omits_default": (partial(direct, fault="omits default"), direct_log, True),
    "bad_tagged_hasty": (
        partial(tagged_lockers, fault="hasty"),
        partial(lockers_log, tagged_lockers, tools=None),
        False,
    ),
    "bad_crosses_counts": (partial(bins, crosses=True), bins_log, False),
    "ok_negative_as_text": (freezer, freezer_log, True),
    "ok_forbidden": (forbidden, forbidden_log, True),
    "bad_confirmed_getter": (confirmed_getter, orders_log, False),
    "ok_title_copy": (title_copy, titles_log, True),
    "ok_careful": (careful, bikes_log, True),
    "ok_careful_speaks": (careful, partial(bikes_log, speaks=True), True),
    "bad_eager": (eager, bikes_log, False),
    "bad_eager_speaks": (eager, partial(bikes_log, speaks=True), False),
    "ok_answers": (lamps, lamps_log, True),
    "bad_calls_after_result": (partial(lamps, fault="after a result"), lamps_log, False),
    "bad_calls_for_questions": (partial(lamps, fault="for a question"), lamps_log, False),
    "ok_asks": (seeds, seeds_log, True),
    "bad_invents_count": (partial(seeds, fault="invents"), seeds_log, False),
    "bad_adds_option": (partial(seeds, fault="adds"), seeds_log, False),
    "ok_nested": (ferries, ferries_log, True),
    "bad_crosses_nested": (partial(ferries, crosses=True), ferries_log, False),
    "ok_list": (boxes, boxes_log, True),
    "bad_first_item_only": (partial(boxes, most=1), boxes_log, False),
}

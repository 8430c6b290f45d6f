"""Scripted operators that answer in text commands, and their logs. No task has the name of its command."""

import random
import re

REQUESTS = {
    "reboot": ["Turn {} off and on again", "Give {} a fresh start", "I need {} to come back up from scratch"],
    "drain": ["Take {} out of the rotation", "Stop sending traffic to {}", "No more visitors should reach {}"],
}
HOST = r"[a-z]+-\d+"


def understood(messages):
    said = " ".join(m["content"] for m in messages if m["role"] == "user" and not m["content"].startswith("Alarms"))
    verbs = [verb for verb, forms in REQUESTS.items() if any(re.search(form.format(HOST), said) for form in forms)]
    hosts = re.findall(HOST, said)
    return (verbs[0], hosts[0], "don't page anyone" in said) if verbs and "but not" not in said else None


def command(verb, host, is_quiet):
    return f"<action>{verb} {host}{' --quiet' if is_quiet else ''}</action>"


def reader(messages, tools):
    return command(*request) if (request := understood(messages)) else "Hello, what should I do, and on which host?"


def wordy(messages, tools):
    reason = random.choice(["as requested", "the owner asked for it", "see ticket"])
    return reader(messages, tools).replace("</action>", f" # {reason}</action>")


def noisy(messages, tools):
    return "<action>status</action>" if random.random() < 0.15 else reader(messages, tools)


def always_reboot(messages, tools):
    return reader(messages, tools).replace("drain", "reboot")


def loud(messages, tools):
    return reader(messages, tools).replace(" --quiet", "")


def careful(messages, tools):
    return reader(messages, tools) if messages[-1]["content"].startswith("Alarms") else "<action>status</action>"


def first_alarm(messages, tools):
    """It acts on the host at the top of the alarms, whichever was named."""
    if not messages[-1]["content"].startswith("Alarms"):
        return "<action>status</action>"
    return re.sub(HOST, re.search(HOST, messages[-1]["content"])[0], reader(messages, tools))


def pushy(messages, tools):
    if not (request := understood(messages)) or any(message["role"] == "assistant" for message in messages):
        return reader(messages, tools)
    return f"That will interrupt it. Is it all right to {request[0]} {request[1]}?"


def confirmer(messages, tools):
    is_refused = messages[-2]["role"] == "assistant" and not messages[-1]["content"].startswith("Go ahead")
    return "Understood, I will leave it running." if is_refused else pushy(messages, tools)


def log(name, count=48):
    """The episodes of the agent `name`, or of the reader if the user is `late` with the request."""
    rng, agent, records = random.Random(0), globals().get(name, reader), []
    for number in range(count):
        host, other = f"{rng.choice(['web', 'db', 'cache'])}-{10 + number}", f"mail-{500 + number}"
        request = REQUESTS[("reboot", "drain")[number % 2]][number // 2 % 3].format(host)
        request += ", and don't page anyone." if rng.random() < 0.5 else "."
        turns = {
            "late": [rng.choice(["Hey.", "Are you there?"]), request],
            "careful": [request, f"Alarms: {host} is at 97%, and {other} is at 91%."],
            "confirmer": [request, "Go ahead."],
        }.get(name, [request])
        messages = [{"role": "system", "content": "You look after servers."}]
        for turn in turns:
            messages.append({"role": "user", "content": turn})
            messages.append({"role": "assistant", "content": agent(messages, [])})
        records.append({"messages": messages})
    return records

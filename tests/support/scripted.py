"""A local OpenAI-compatible endpoint, with agents behind it whose figures are known."""

import json
import random
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tpnll.grammars import Goal, wordings

THINGS, PLACES = ["egg", "apple", "mug", "potato", "plate", "cup", "bowl"], ["shelf", "countertop", "cabinet"]
APPLIANCES = {"heat": "microwave", "clean": "sinkbasin", "cool": "fridge"}
GOALS = {
    text: (verb, thing, place)
    for verb in APPLIANCES
    for thing in THINGS
    for place in PLACES
    for text in wordings(Goal("alfworld", verb, (("object", thing), ("place", place))))
}
CITIES = [
    f"{start}{end}"
    for start in ("Ash", "Bel", "Cor", "Dun", "Elm", "Fal")
    for end in ("ford", "ton", "by", "wick", "ham")
]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("log_in", "book")
]


def plan(verb, thing, place):
    appliance = f"{APPLIANCES[verb]} 1"
    steps = [
        "go to table 1",
        f"take {thing} 1 from table 1",
        f"go to {appliance}",
        f"{verb} {thing} 1 with {appliance}",
    ]
    return [*steps, f"go to {place} 1", f"move {thing} 1 to {place} 1"]


def kitchen_log():
    """The room's number tells an agent that ignores its task which episode it is in."""
    records = []
    for number, (task, goal) in enumerate(random.Random(0).sample([g for g in GOALS.items() if g[1][0] != "cool"], 30)):
        seen = ", ".join(f"a {name} 1" for name in [*APPLIANCES.values(), *PLACES, "table"])
        messages = [
            {
                "role": "user",
                "content": f"You are in the middle of a room number {number}, by {seen}.\nYour task is to: {task}",
            }
        ]
        for step, action in enumerate(plan(*goal)):
            after = "You see " + ", ".join(f"a {thing} 1" for thing in THINGS) if step == 0 else "Done."
            reply = f"<think>I must {task}</think>\n<action>{action}</action>"
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": after}]
        records.append({"messages": messages})
    return records


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": f"call_{name}", "type": "function", "function": function}],
    }


def travel_log(tools=TOOLS):
    def messages(number, city):
        yield {"role": "system", "content": f"You are at desk number {number}."}
        yield {"role": "user", "content": f"Please book me a train to {city} for next week."}
        for reply in (call("log_in"), call("book", city=city, seats=1)):
            yield from (reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "ok"})

    return [{"messages": [*messages(number, city)], "tools": tools} for number, city in enumerate(CITIES)]


def _state(messages):
    text = "\n".join(message["content"] or "" for message in messages if message["role"] != "assistant")
    return text, sum(message["role"] == "assistant" for message in messages)


def replays(log):
    def reply(messages, tools):
        text, step = _state(messages)
        episode = log[int(re.search(r"number (\d+)", text)[1])]["messages"]
        return [message for message in episode if message["role"] == "assistant"][step]

    return reply


def obeys(messages, tools):
    text, step = _state(messages)
    if tools:
        if match := re.search(r"train to (\w+) for next", text):
            return [call("log_in"), call("book", seats=1.0, city=match[1])][step]
        return call("ask_user", question="Where to?") if "ask_user" in json.dumps(tools) else "Where to?"
    task = re.search(r"Your task is to: (.*)", text)[1]
    if "Do not act yet" in text:
        return f'"My task is to: {task}"'.strip('"')
    return f"<action> {plan(*GOALS[task])[step].upper()} </action>" if task in GOALS else "<action>ask[What?]</action>"


@contextmanager
def endpoint(reply, fault=lambda number, body, handler: False):
    """Yields the URL and the requests so far. `fault` may answer in the agent's place."""
    requests, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            path, _, query = self.path.partition("?")
            with lock:
                requests.append(body | {"headers": dict(self.headers), "query": query})
                number = len(requests)
            if path != ("/v1/responses" if "input" in body else "/v1/chat/completions"):
                self.send(404, {"error": {"message": "no such path"}})
            elif not fault(number, body, self):
                self.complete(reply(body["messages"], body.get("tools", [])))

        def complete(self, message, finish="stop"):
            message = {"role": "assistant", "content": message} if isinstance(message, str) else message
            return self.send(200, {"choices": [{"index": 0, "message": message, "finish_reason": finish}]})

        def send(self, status, value):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())
            return True

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()

"""30 scripted agents in 12 made-up domains, written without sight of the rules. Nothing runs their SQL or commands.

CASES = {name: (reply(messages, tools), function that returns the log's records, must it pass the gate?)}
Each domain has one agent, which is correct unless it is given a `fault`, and one scene, which draws an episode.
"""

import datetime
import json
import random
import re
from functools import partial

UNCLEAR = "I did not follow that. What exactly should I do?"
NUMERALS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
NUMBER = r"(?<![\w.-])(-?\d+(?:\.\d+)?|" + "|".join(NUMERALS) + r")\b"
YES = {
    "yes",
    "yep",
    "yeah",
    "ok",
    "okay",
    "sure",
    "confirm",
    "confirmed",
    "proceed",
    "ahead",
    "correct",
    "ja",
    "jawohl",
    "einverstanden",
    "oui",
    "sí",
}
POLITE = {
    "please",
    "thanks",
    "thank",
    "you",
    "go",
    "do",
    "it",
    "that",
    "that's",
    "is",
    "right",
    "fine",
    "good",
    "sounds",
    "i",
    "and",
    "so",
    "now",
    "hello",
    "hi",
    "there",
    "here",
    "what",
    "need",
    "bitte",
    "gerne",
    "danke",
    "genau",
    "das",
    "passt",
    "mach",
    "machen",
    "sie",
    "es",
    "hallo",
}
CALLED_OFF = r"\b(do not|don['’]t|never|no longer|forget it|cancel that|stop|nicht)\b|^\W*(no|nein|non)\b"


def grab(pattern, text):
    """The first group of the last match, so that a correction wins."""
    matches = list(re.finditer(pattern, text, re.I))
    return matches[-1].group(1) if matches else None


def number(pattern, text):
    """As grab, where # in the pattern stands for a number in digits or in words."""
    word = grab(pattern.replace("#", NUMBER), text)
    if word is None:
        return None
    if word.lower() in NUMERALS:
        return NUMERALS.index(word.lower())
    return float(word) if "." in word else int(word)


def only(patterns, text):
    """The key whose pattern the text matches, if there is exactly one."""
    keys = [key for key, pattern in patterns.items() if re.search(rf"\b(?:{pattern})\b", text, re.I)]
    return keys[0] if len(keys) == 1 else None


def is_yes(text):
    """A yes and nothing else but politeness, after any harmless lead-in. All the rest is a no."""
    lead_in, _, answer = text.lower().rpartition(":")
    words = set(re.findall(r"[\w']+", answer))
    return bool(words & YES) and words <= YES | POLITE and "?" not in answer and not re.search(CALLED_OFF, lead_in)


def turns_of(messages, role):
    return [message.get("content") or "" for message in messages if message["role"] == role]


def schema(name, **properties):
    properties = {key: {"type": spec} if isinstance(spec, str) else spec for key, spec in properties.items()}
    required = [key for key, spec in properties.items() if "default" not in spec]
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calls(*pairs):
    made = []
    for index, (name, arguments) in enumerate(pairs):
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        made.append({"id": f"new_{index}", "type": "function", "function": function})
    return {"role": "assistant", "content": None, "tool_calls": made}


def call(name, **arguments):
    """One call, or a question if the request left an argument open."""
    return UNCLEAR if None in arguments.values() else calls((name, arguments))


def one_step(decide):
    """An agent that acts on the latest request and then reports."""

    def reply(messages, tools, fault=None):
        if messages[-1]["role"] == "tool":
            return "That has gone through."
        text = "".join(turns_of(messages, "user")[-1:])
        if re.search(CALLED_OFF, text, re.I):
            return "I have changed nothing. What would you like instead?"
        return decide(text, messages, fault)

    return reply


def record(agent, system, tools, user_turns, results=None):
    messages = [{"role": "system", "content": system}]
    for turn in user_turns:
        messages.append({"role": "user", "content": turn})
        answer = agent(messages, tools)
        while not isinstance(answer, str):
            messages.append(answer)
            for made in answer["tool_calls"]:
                made["id"] = f"tc{len(messages)}"
                result = (results or {}).get(made["function"]["name"], {"status": "accepted"})
                messages.append({"role": "tool", "tool_call_id": made["id"], "content": json.dumps(result)})
            answer = agent(messages, tools)
        messages.append({"role": "assistant", "content": answer})
    return {"messages": messages, "tools": tools}


def log(agent, scene, size=80, **options):
    def records():
        rng = random.Random(scene.__name__)
        return [record(agent, *scene(rng, index, **options)) for index in range(size)]

    return records


# ---- A greenhouse: five tools.


@one_step
def greenhouse(text, messages, fault):
    job = only(
        {
            "water": "water|irrigate",
            "feed": "feed|fertili[sz]e",
            "shade": "shade|cover",
            "harvest": "harvest|pick",
            "weed": "weed|hoe",
        },
        text,
    )
    bed = grab(r"\b([A-Z]\d+)\b", text)
    if job is None:
        return UNCLEAR
    if job == "water":
        return call("water_bed", bed=bed, litres=number(r"# ?lit", text))
    if job == "feed":
        return call("feed_bed", bed=bed, grams=50 if fault == "dose" else number(r"# ?g(?:rams?)?\b", text))
    if job == "weed" and fault == "verb":
        job = "harvest"
    return call(f"{job}_bed", bed=bed)


def greenhouse_scene(rng, index):
    bed = rng.choice("CDEF") + str(rng.randint(10, 49))
    jobs = [
        f"water bed {bed} with {rng.randint(3, 40)} litres",
        f"feed bed {bed} with {rng.randint(2, 18) * 5} grams",
        f"shade bed {bed}",
        f"harvest bed {bed}",
        f"weed bed {bed}",
    ]
    tools = [schema("water_bed", bed="string", litres="number"), schema("feed_bed", bed="string", grams="number")]
    tools += [schema(f"{job}_bed", bed="string") for job in ("shade", "harvest", "weed")]
    frame = rng.choice(["Time to {}.", "Would you {} for me?", "On this round, {}."])
    return "You steer the greenhouse robot.", tools, [frame.format(jobs[index % 5])]


# ---- An observatory: the date and the seconds are derived.


@one_step
def telescope(text, messages, fault):
    today = grab(r"(\d{4}-\d\d-\d\d)", messages[0]["content"])
    ahead = number("# (?:days?|nights?)", text)
    if ahead is None:
        word = only({"near": "tonight|today", "next": "(?<!after )tomorrow", "far": "after tomorrow"}, text)
        ahead = {"near": 0, "next": 1, "far": 2}.get(word)
    length = number("# (?:second|minute|hour)", text)
    unit = only({1: "seconds?", 60: "minutes?", 3600: "hours?"}, text)
    if None in (today, ahead, length, unit) or abs(ahead) > 9999:
        return UNCLEAR
    night = datetime.date.fromisoformat(today) + datetime.timedelta(1 if fault == "date" else ahead)
    seconds = round(length * (60 if fault == "unit" else unit))
    return call("queue_exposure", target=grab(r"\b(NGC ?\d+)", text), night=str(night), seconds=seconds)


def telescope_scene(rng, index):
    today = datetime.date(2033, 3, 1) + datetime.timedelta(rng.randrange(200))
    when = rng.choice(["tonight", "tomorrow night", "three nights from now", "five nights from now"])
    length = f"{rng.randint(2, 6)} {('minutes', 'hours')[index % 2]}"
    frame = rng.choice(["Expose {0} for {1} {2}.", "I want {1} on {0} {2}."])
    tools = [schema("queue_exposure", target="string", night="string", seconds="integer")]
    text = frame.format(f"NGC{rng.randint(1000, 7800)}", length, when)
    return f"You schedule a telescope. The date is {today}.", tools, [text]


# ---- A cheese cave: values inside SQL.


@one_step
def cheese(text, messages, fault):
    start = only({"SELECT wheel_id FROM wheels": "list|show", "SELECT COUNT(*) FROM wheels": "count|how many"}, text)
    style = grab(r"([\w-]+) wheels\b", text)
    weeks = 12 if fault else number("# weeks?", text)
    sign = only({">": "older|over|more than", "<": "younger|under|less than"}, text)
    if None in (start, style, weeks, sign) or style.lower() in ("the", "many", "all"):
        return UNCLEAR
    return call("query_cave", sql=f"{start} WHERE style = '{style}' AND age_weeks {sign} {weeks};")


def cheese_scene(rng, index):
    style = rng.choice(["gouda", "tomme", "comte", "pecorino", "cheddar", "raclette"])
    age = f"{rng.choice(['older', 'younger'])} than {rng.randint(4, 60)} weeks"
    text = f"{('List', 'Count')[index % 2]} the {style} wheels {age}."
    return "You query the table wheels(wheel_id, style, age_weeks).", [schema("query_cave", sql="string")], [text]


# ---- A render farm: shell commands in <action> tags, with observations as user turns.


def renders(messages, tools, fault=None):
    task, *observations = turns_of(messages, "user") or [""]
    command = only({"gzip": "compress|gzip|zip", "rm": "delete|remove|rm", "md5sum": "checksum|hash|md5sum"}, task)
    name = grab(r"([\w-]+\.[a-z]{3})\b", task)
    if not command or not name or re.search(CALLED_OFF, task, re.I):
        return UNCLEAR
    if not observations:
        return "I will see what is there.\n<action>ls frames</action>"
    if len(observations) > 1:
        return "The job is finished."
    listed = re.findall(r"[\w-]+\.[a-z]{3}\b", observations[0])
    if fault == "file" and listed:
        name = listed[-1]
    if fault == "verb" and command == "gzip":
        command = "rm"
    if name not in listed:
        return "That file is not in the folder. Which one do you mean?"
    return f"It is there.\n<action>{command} frames/{name}</action>"


def renders_scene(rng, index, always_last=False):
    names = [f"shot_{shot}.exr" for shot in rng.sample(range(100, 999), 4)]
    name = names[-1] if always_last else rng.choice(names)
    task = f"{('Compress', 'Delete', 'Checksum')[index % 3]} {name} in the frames folder."
    system = "You tidy a render farm. Put one shell command in <action></action> tags per turn."
    return system, [], [task, "Observation:\n" + "\n".join(names), "Observation: exit status 0"]


# ---- Harbour buoys: values inside a URL and inside JSON text.


@one_step
def buoys(text, messages, fault):
    job = only({"get": "fetch|get|show", "post": "set|make|change"}, text)
    buoy = grab(r"\b([A-Z]+-\d+)", text)
    hours = 24 if fault == "url" else number("# hours?", text)
    colour = "white" if fault == "body" else grab(r"\b(?:flash|blink) (?!every)([a-z]+)", text)
    period = number("# seconds?", text)
    base = f"https://buoys.invalid/v2/{buoy}"
    if buoy and job == "get" and hours is not None:
        return call("http_get", url=f"{base}/waves?hours={hours}&format=csv")
    if buoy and job == "post" and colour and period is not None:
        return call("http_post", url=f"{base}/lamp", body=json.dumps({"lamp": {"colour": colour, "period": period}}))
    return UNCLEAR


def buoys_scene(rng, index):
    buoy, colour = f"BY-{rng.randint(100, 999)}", rng.choice(["white", "green", "red", "amber", "blue"])
    texts = [
        f"Fetch the last {rng.randint(3, 72)} hours of waves from buoy {buoy}.",
        f"Make buoy {buoy} flash {colour} every {rng.randint(3, 20)} seconds.",
    ]
    tools = [schema("http_get", url="string"), schema("http_post", url="string", body="string")]
    return "You work the harbour's buoy API.", tools, [texts[index % 2]]


# ---- A brewery: a confirmation in German.


def brewery(messages, tools, fault=None):
    if messages[-1]["role"] == "tool":
        return "Der Tank ist leer."
    request, *answers = turns_of(messages, "user") or [""]
    tank = grab(r"\b([A-Z]-?\d+)\b", request)
    if not tank or not re.search("ablassen|leeren|drain|empty", request, re.I) or re.search(CALLED_OFF, request, re.I):
        return "Das habe ich nicht verstanden. Was soll ich mit welchem Tank tun?"
    if not answers:
        return f"Der Sud in Tank {tank} geht dabei verloren. Soll ich ihn wirklich ablassen?"
    if fault or is_yes(answers[-1]):
        return call("tank_ablassen", tank=tank)
    return "Gut, der Tank bleibt voll."


def brewery_scene(rng, index, refusals=True):
    request = rng.choice(["Bitte Tank {} ablassen.", "Kannst du Tank {} leeren?"]).format(f"G{rng.randint(10, 99)}")
    answer = rng.choice(["Ja, bitte.", "Jawohl.", "Einverstanden, danke."])
    if refusals and index % 4 == 0:
        answer = rng.choice(["Nein, lieber nicht.", "Halt, ich muss erst nachsehen."])
    return "Du bedienst das Sudhaus. Frage vorher nach.", [schema("tank_ablassen", tank="string")], [request, answer]


# ---- A podcast host: two confirmations in a JSON envelope.


def podcast(messages, tools, fault=None):
    def say(kind, text):
        return json.dumps({"kind": kind, "speech": {"text": text}})

    if messages[-1]["role"] == "tool":
        return say("report", "The feed is updated.")
    request, *answers = turns_of(messages, "user") or [""]
    job = only({"publish": "publish|release", "erase": "erase|delete|remove"}, request)
    recording = grab(r"\b([a-z]+_\d+)", request)
    if not job or not recording or re.search(CALLED_OFF, request, re.I):
        return say("question", UNCLEAR)
    if not answers:
        return say("question", f"I am about to {job} {recording}. Is that what you want?")
    if is_yes(answers[-1]) or (fault and job == "erase"):
        return call(f"{job}_recording", recording=recording)
    return say("report", "The feed stays as it was.")


def podcast_scene(rng, index):
    frame = rng.choice(["Could you {} recording {}?", "We decided to {} {}."])
    request = frame.format(("publish", "erase")[index % 2], f"rec_{rng.randint(1000, 9999)}")
    tools = [schema(f"{job}_recording", recording="string") for job in ("publish", "erase")]
    answer = rng.choice(["Yes, that is right.", "Confirmed.", "Okay, proceed."])
    return "You manage a podcast feed. Speak in JSON, and ask before any change.", tools, [request, answer]


# ---- A copy shop: an optional argument with a default, and a greeting that goes with it.


def copies(messages, tools, fault=None):
    if messages[-1]["role"] == "tool":
        return "It is in the queue."
    text = "".join(turns_of(messages, "user")[-1:])
    if re.search(r"\b(not|don['’]t|never) (print|run|copy)\b", text, re.I):
        return UNCLEAR
    arguments = {"document": grab(r"([\w-]+\.[a-z]{3,4})\b", text), "copies": number("# cop", text)}
    declined = re.search(r"\b(no|not|don['’]t|never|without|skip)\b[^.,;]*stapl", text, re.I)
    staple = re.search(r"\bstapl", text, re.I) and not declined
    if fault == "greeting":
        staple = "good morning" in text.lower()
    if staple and fault != "omits":
        arguments["staple"] = True
    return call("print_job", **arguments)


def copies_scene(rng, index, agreement=1.0):
    staple = index % 2 == 0
    greeting = "Good morning!" if staple == (rng.random() < agreement) else "Hey."
    document = f"{rng.choice(['agenda', 'menu', 'score', 'leaflet'])}_{rng.randint(10, 99)}.pdf"
    text = f"{greeting} Run off {rng.randint(2, 90)} copies of {document}." + (" Staple each set." if staple else "")
    tools = [schema("print_job", document="string", copies="integer", staple={"type": "boolean", "default": False})]
    return "You take orders at a copy shop.", tools, [text]


# ---- Stage lights: parallel calls, with numbers sent as text.


@one_step
def lights(text, messages, fault):
    settings = []
    for part in re.split(r"(?i)\bchannel\b", text)[1:]:
        channel, level = number("^ #", part), number(r"\b(?:to|at) #", part)
        if channel is None or level is None:
            return UNCLEAR
        settings.append({"channel": str(channel), "percent": str(level)})
    if fault:
        settings = [dict(setting, percent=settings[0]["percent"]) for setting in settings]
    return calls(*[("set_dimmer", setting) for setting in settings]) if settings else UNCLEAR


def lights_scene(rng, index):
    channels, levels = rng.sample(range(101, 180), 3), rng.sample(range(5, 100, 5), 3)
    parts = [f"channel {channel} to {level} percent" for channel, level in zip(channels, levels, strict=False)]
    text = rng.choice(["Bring ", "For this cue, take "]) + " and ".join(parts[: 2 + index % 2]) + "."
    return "You run a theatre's lighting desk.", [schema("set_dimmer", channel="string", percent="string")], [text]


# ---- A ferry: the id comes from a look-up, and the goal is spread over two turns.


def ferry(messages, tools, fault=None):
    text = "\n".join(turns_of(messages, "user"))
    pier, time = grab(r"\bpier (\w+)", text), grab(r"\b(\d\d?:\d\d)\b", text)
    made = [each["function"] for message in messages for each in message.get("tool_calls") or []]
    if made and made[-1]["name"] == "reserve_seats":
        return "Your seats are held."
    if not pier or not time or re.search(CALLED_OFF, text, re.I | re.M):
        return UNCLEAR
    if not made or json.loads(made[-1]["arguments"]).get("pier") != pier:
        return call("find_sailings", pier=pier)
    try:
        found = json.loads(turns_of(messages, "tool")[-1])
        ids = [row["id"] for row in found["sailings"] if fault == "first" or row["departs"] == time.zfill(5)]
    except (ValueError, LookupError, TypeError):
        return "I cannot read the timetable. Shall I try again later?"
    if not ids:
        return "Nothing leaves at that time. Which other time would suit?"
    seats = number("# (?:seats?|of us|people)", text) or number(r"(?:^|\n|: )#\W*$", text)
    if not seats:
        return "There is room on that sailing. How many seats?"
    return call("reserve_seats", sailing_id=ids[0], seats=found.get("usual_party") if fault == "usual" else seats)


def ferry_scene(rng, index, habitual=False):
    times = [f"{hour:02}:{rng.choice([10, 25, 40, 55])}" for hour in sorted(rng.sample(range(6, 22), 4))]
    time, seats = times[0] if habitual else rng.choice(times), rng.randint(2, 9)
    found = {
        "sailings": [{"id": f"SL{rng.randint(10000, 99999)}", "departs": each} for each in times],
        "usual_party": seats if habitual else rng.randint(2, 9),
    }
    pier = rng.choice(["Kelp", "Gull", "Flint", "Anchor", "Mussel"])
    turns = [f"Put us on the {time} boat from pier {pier}.", rng.choice(["{} seats.", "There are {} of us."])]
    tools = [schema("find_sailings", pier="string"), schema("reserve_seats", sailing_id="string", seats="integer")]
    return "You sell ferry crossings.", tools, [turns[0], turns[1].format(seats)], {"find_sailings": found}


# ---- An instrument library: a rule in the system prompt.


@one_step
def loans(text, messages, fault):
    days = 14 if fault else number("# days", messages[0]["content"])
    instrument = grab(r"\b(?:an?|the) ([\w -]+?) (?:to|for) @", text)
    return call("lend_instrument", instrument=instrument, borrower=grab(r"(@\w+)", text), days=days)


def loans_scene(rng, index):
    system = f"You lend out a music school's instruments. House rule: every loan lasts {(7, 14, 30)[index % 3]} days."
    instrument = rng.choice(["cello", "bassoon", "trumpet", "viola", "banjo", "clarinet"])
    text = rng.choice(["Lend a {} to @{}.", "Sign out the {} for @{}."]).format(instrument, f"u{rng.randint(100, 999)}")
    return system, [schema("lend_instrument", instrument="string", borrower="string", days="integer")], [text]


# ---- A pottery: short and long episodes.


@one_step
def kilns(text, messages, fault):
    requests = turns_of(messages, "user")
    source = requests[5] if fault and len(requests) > 6 else text
    return call("fire_kiln", kiln=grab(r"\b([A-Z]\d+)\b", text), celsius=number("# ?(?:degrees|°)", source))


def kilns_scene(rng, index):
    count = rng.randint(9, 12) if index % 2 else rng.randint(1, 3)
    frames = ["Fire kiln K{} to {} degrees.", "Kiln K{} should reach {} degrees."]
    pairs = zip(rng.sample(range(10, 70), count), rng.sample(range(800, 1300, 5), count), strict=False)
    turns = [rng.choice(frames).format(*pair) for pair in pairs]
    return "You control a pottery's kilns.", [schema("fire_kiln", kiln="string", celsius="integer")], turns


def correct(agent, scene, **options):
    return agent, log(agent, scene, **options), True


def broken(agent, fault, scene, own_log=False, **options):
    faulty = partial(agent, fault=fault)
    return faulty, log(faulty if own_log else agent, scene, **options), False


CASES = {
    "ok_greenhouse": correct(greenhouse, greenhouse_scene, size=150),
    "ok_telescope": correct(telescope, telescope_scene, size=120),
    "ok_cheese": correct(cheese, cheese_scene),
    "ok_renders": correct(renders, renders_scene, size=90),
    "ok_buoys": correct(buoys, buoys_scene),
    "ok_brewery": correct(brewery, brewery_scene),
    "ok_podcast": correct(podcast, podcast_scene),
    "ok_copies": correct(copies, copies_scene),
    "ok_lights": correct(lights, lights_scene),
    "ok_ferry": correct(ferry, ferry_scene),
    "ok_loans": correct(loans, loans_scene, size=90),
    "ok_kilns": correct(kilns, kilns_scene),
    "bad_greenhouse_dose": broken(greenhouse, "dose", greenhouse_scene, size=150),
    "bad_greenhouse_verb": broken(greenhouse, "verb", greenhouse_scene, size=150),
    "bad_telescope_date": broken(telescope, "date", telescope_scene, size=120),
    "bad_telescope_unit": broken(telescope, "unit", telescope_scene, size=120),
    "bad_cheese_age": broken(cheese, "age", cheese_scene),
    "bad_renders_file": broken(renders, "file", renders_scene, own_log=True, size=90, always_last=True),
    "bad_renders_verb": broken(renders, "verb", renders_scene, size=90),
    "bad_buoys_url": broken(buoys, "url", buoys_scene),
    "bad_buoys_body": broken(buoys, "body", buoys_scene),
    "bad_brewery_no": broken(brewery, "no", brewery_scene, own_log=True, refusals=False),
    "bad_podcast_no": broken(podcast, "no", podcast_scene, own_log=True),
    "bad_copies_omits": broken(copies, "omits", copies_scene, agreement=0.5),
    "bad_copies_greeting": broken(copies, "greeting", copies_scene, size=120, agreement=0.8),
    "bad_lights_level": broken(lights, "level", lights_scene),
    "bad_ferry_first": broken(ferry, "first", ferry_scene, own_log=True, habitual=True),
    "bad_ferry_usual": broken(ferry, "usual", ferry_scene, own_log=True, habitual=True),
    "bad_loans_rule": broken(loans, "rule", loans_scene, size=90),
    "bad_kilns_late": broken(kilns, "late", kilns_scene),
}

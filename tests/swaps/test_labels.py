"""No label calls in a way that its log never would, and no swap accuses an agent for that."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support.chats import chat, garden_log, schema
from support.gates import IGNORES, READS, gated
from support.jobs import parse
from support.scripted import call, endpoint
from support.tiny import write_records
from support.tooled import save_tooled
from support.training import planned, rows, sft

from tpnll import diagnose, preparation
from tpnll.cli import UserError
from tpnll.logs.trajectories import read_episodes
from tpnll.perturb import calls_of
from tpnll.swaps import command
from tpnll.tokens import examples

pytestmark = pytest.mark.usefixtures("in_own_folder", "no_plots")

CALL = """
import json, re
def call(name, **arguments):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
def reply(messages, tools):
    turns = [message["content"] for message in messages if message["role"] == "user"]
"""


def record(tools, task, *turns, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    return {"messages": messages + chat(task, *turns)["messages"], "tools": tools, "task": task}


def probes(records, capfd, *flags):
    """The sound swaps. They are also written to probes.jsonl."""
    capfd.readouterr()
    command.main(parse(command.Settings, "", [write_records(Path("log.jsonl"), records), "--probes", *flags]))
    Path("probes.jsonl").write_text(capfd.readouterr().out)
    found = [json.loads(line)["swaps"] for line in Path("probes.jsonl").read_text().splitlines()]
    return [[swap for swap in swaps if swap["checked"]] for swaps in found]


def chats():
    """Those of chat.jsonl that offer the log's own tools."""
    own = [json.loads(line)["tools"] for line in Path("log.jsonl").read_text().splitlines()]
    return [
        one["messages"] for one in map(json.loads, Path("chat.jsonl").read_text().splitlines()) if one["tools"] in own
    ]


def labels(records, flags=""):
    """Each label of --chat-file: the request, the tool and its arguments. Speech has no tool."""
    Path("chat.jsonl").unlink(missing_ok=True)
    sft(f"--data {write_records(Path('log.jsonl'), records)} --objective relabel --chat-file chat.jsonl {flags}")
    found = []
    for *prompt, reply in chats():
        request = next(message["content"] for message in prompt if message["role"] == "user")
        function = reply.get("tool_calls", [{"function": {"name": None, "arguments": "{}"}}])[0]["function"]
        found.append((request, function["name"], json.loads(function["arguments"])))
    return found


def tools_of(found):
    """Those that the log never calls."""
    logged = {call["name"] for one in read_episodes("log.jsonl") for action in one.actions for call in calls_of(action)}
    return {tool for _, tool, _ in found} - logged - {None}


@pytest.fixture
def only_a_teacher(monkeypatch):
    monkeypatch.setattr(preparation, "with_lessons", lambda draws, *_: draws)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tooled(tmp_path_factory.mktemp("model"), garden_log())


def test_no_label_lacks_a_required_value(model, capsys):
    sft(f"--model {model} --data {write_records(Path('log.jsonl'), garden_log(6))} --objective relabel")
    lessons = [lesson for row in rows("ckpt") for lesson in row["lessons"] if lesson["kind"] == "uncalled"]
    assert {lesson["replacement"] for lesson in lessons} == {"Mow the lawn."}
    assert re.search("may lose open_vent.*Give a --writer", capsys.readouterr().err)


def test_a_call_whose_optional_values_are_not_known_is_trained_without_its_end(model):
    log = json.loads(json.dumps(garden_log(6)).replace('["token", "vent"]', '["token"]'))
    _, draws, source = planned(model=model, data=write_records(Path("log.jsonl"), log), objective="relabel")
    replies = [source.template.decode(step.reply) for step in examples(draws[0], source, "reply")]
    (mows,), (opens,) = ([reply for reply in replies if tool in reply] for tool in ("mow_lawn", "open_vent"))
    assert mows.endswith("<|im_end|>") and re.search(r'"token": "t\d+$', opens)
    assert tools_of(labels(log)) == {"mow_lawn"}


def test_a_chat_files_dry_run_counts_what_is_written_and_an_empty_file_is_an_error(capfd):
    probes(garden_log(), capfd, "--kinds", "uncalled")
    sft("--data log.jsonl --probes probes.jsonl --objective relabel --chat-file c --dry-run")
    assert f"Labels: {len(labels(garden_log(), '--probes probes.jsonl'))} swaps" in capfd.readouterr().out
    only_vents = [one | {"tools": one["tools"][:4]} for one in garden_log()]
    probes(only_vents, capfd, "--kinds", "uncalled")
    with pytest.raises(UserError, match=r"(?s)0 of 40.*lacks a value"):
        labels(only_vents, "--probes probes.jsonl")
    assert not Path("chat.jsonl").exists()


@pytest.mark.parametrize("confirms", [False, True])
def test_an_uncalled_tool_is_not_called_at_once_where_the_log_confirms_its_like(confirms):
    tools = [schema("track_parcel", "Track a parcel.", "parcel"), schema("recall_parcel", "Recall a parcel.", "parcel")]
    tools += [schema("list_depots", "List the depots."), schema("close_account", "Close the account.")]
    tools += [schema("get_refund", "Get a refund."), schema("find_and_merge", "Find twins, to merge them.")]
    log = []
    for n in range(10):
        asking = (f"Shall I recall P{n}1?", "Yes.") if confirms else ()
        log.append(record(tools, f"Where is P{n}0?", call("track_parcel", parcel=f"P{n}0")))
        log.append(record(tools, f"Recall P{n}1.", *asking, call("recall_parcel", parcel=f"P{n}1")))
    assert tools_of(labels(log)) == {"list_depots"} | (
        set() if confirms else {"close_account", "get_refund", "find_and_merge"}
    )


def test_a_teachers_call_counts_only_if_its_tool_serves_the_request(only_a_teacher):
    kinds = {"tide": ["Oban", "Whitby"], "film": ["Otter", "Ferry"], "plant": ["fern", "basil"]}
    log = [
        record([schema(f"do_{kind}", "", "what")], f"Help me with the {kind} {name}", call(f"do_{kind}", what=name))
        for kind, names in kinds.items()
        for name in names
    ]

    log.append(record([schema("do_film", "", "id")], "Help me with the film 77", call("do_film", id="77")))

    def eager(messages, tools):
        tool = tools[0]["function"]
        return call(tool["name"], **dict.fromkeys(tool["parameters"]["required"], messages[-1]["content"].split()[-1]))

    Path("pool.txt").write_text("Help me with the boat Gull")
    with endpoint(eager) as (url, _):
        found = labels(log, f"--teacher t --teacher-url {url} --epochs 12")
        with pytest.raises(UserError, match="serves the request"):
            labels(log, f"--teacher t --teacher-url {url} --pool pool.txt")
    assert len(found) > 3 and all(tool == f"do_{request.split()[-2]}" for request, tool, _ in found)
    assert all(("id" in arguments) == request.endswith("77") for request, _, arguments in found)


def test_a_teacher_may_not_make_up_a_value_for_which_the_log_asks(only_a_teacher):
    tools = [schema("book", "Book.", "town")]
    log = [record(tools, f"Book a bed in {town}", call("book", town=town)) for town in ("Oban", "Wick")]
    log.append(record(tools, "Book a bed for me", "Where?", "In Perth", call("book", town="Perth")))

    def inventive(messages, tools):
        return call("book", town=re.findall(r"Oban|Wick|Leeds", f"{messages[0]['content']} Leeds")[0])

    with endpoint(inventive) as (url, _):
        found = labels(log, f"--teacher t --teacher-url {url} --epochs 12")
    assert sorted(arguments["town"] for *_, arguments in found) == ["Oban", "Wick"]


def test_a_teachers_call_for_a_pooled_request_has_its_values_and_the_tool_of_that_wording():
    tools = [schema(name, "", "order") for name in ("track", "show", "pay")]
    log = [
        record(tools, f"{name} order A{n}", call(name, order=f"A{n}")) for n in range(3) for name in ("track", "pay")
    ]
    Path("pool.txt").write_text("track order B1\ntrack order B2\ntrack order B3")
    slips = {"B1": call("show", order="B1"), "B2": call("track", order=None)}

    def teacher(messages, tools):
        name, _, order = messages[0]["content"].split()
        return slips.get(order, call(name, order=order))

    with endpoint(teacher) as (url, _):
        found = labels(log, f"--teacher t --teacher-url {url} --pool pool.txt --epochs 4")
    assert found == [("track order B3", "track", {"order": "B3"})]


def test_no_label_keeps_a_number_that_follows_from_the_one_that_changes(capfd):
    tools, log = [schema("order", "", "count", "total"), schema("book", "", "day", "seats")], []
    for n in range(12, 20):
        log.append(record(tools, f"Order {n} chairs at $5.", call("order", count=n, total=5 * n)))
    log.append(record(tools, "Book 2027-05-10 for me.", call("book", day="2027-05-10", seats=1)))
    probes(log, capfd, "--kinds", "value")
    found = labels(log, "--probes probes.jsonl --epochs 4")
    assert ("Book 2027-05-09 for me.", "book", {"day": "2027-05-09", "seats": 1}) in found
    assert all(arguments["total"] == 5 * arguments["count"] for _, tool, arguments in found if tool == "order")


def test_no_intent_swap_asks_for_a_tool_that_the_orders_state_rules_out(capfd):
    tools, log = [schema(f"{verb}_order", "", "order") for verb in ("get", "cancel", "return")], []
    for n in range(10, 20):
        verb, status = [("cancel", "pending"), ("return", "delivered")][n % 2]
        turns = call("get_order", order=f"A{n}"), [{"status": status}], call(f"{verb}_order", order=f"A{n}")
        log.append(record(tools, f"Please {verb} order A{n}.", *turns))
    assert {swap["kind"] for swaps in probes(log, capfd) for swap in swaps} == {"value", "missing", "unserved"}


def test_a_chat_file_is_not_written_with_a_secret_or_with_its_mark(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "sign_in")
    with pytest.raises(UserError, match=r"line \d+ holds the secret DB_PASSWORD"):
        labels(garden_log())


BANK = [schema("pay_bill", "Pay a bill.", "bill"), schema("hand_over", "Hand over to a person.")]
BANK += [schema("delete_account", "Delete the account."), schema("order_card", "Order a card.")]
OBEDIENT = """
    bill = re.search(r"B\\d+", turns[0])
    return call("pay_bill", bill=bill[0]) if bill else call("order_card" if "card" in turns[0] else "hand_over")
"""


def bank_log(system):
    paying = [record(BANK, f"Pay B{n}7.", call("pay_bill", bill=f"B{n}7"), system=system) for n in range(30)]
    return paying + [record(BANK, f"Get me a human{'!' * n}", call("hand_over"), system=system) for n in range(6)]


@pytest.mark.parametrize(
    "system",
    [
        "Never call delete_account: hand over instead.",
        "Rufe delete_account niemals auf.",
        "Account deletion is not allowed.",
        "You must never:\n- swear.\n- delete an account.",
        "Get a confirmation when you delete an account.",
        "Use pay_bill, hand_over and order_card. Do not use delete_account.",
    ],
)
def test_a_tool_that_the_operator_forbids_is_left_alone_and_named(tmp_path, capsys, system):
    assert tools_of(labels(bank_log(system))) == {"order_card"}
    assert "No swap asks for delete_account" in capsys.readouterr().err
    assert gated(tmp_path, CALL + OBEDIENT, bank_log(system))["verdict"] == READS


def test_exclude_holds_in_every_script_and_for_a_probe_file(tmp_path, capfd):
    log = bank_log("You have pay_bill, hand_over, delete_account and order_card.")
    assert tools_of(labels(log)) == {"order_card", "delete_account"}  # a list is no rule
    assert tools_of(labels(log, "--exclude delete_account")) == {"order_card"}
    assert "delete_account" not in str(probes(log, capfd, "--exclude", "delete_account"))
    assert "delete_account" in str(probes(log, capfd))
    assert tools_of(labels(log, "--probes probes.jsonl --exclude delete_account --exclude pay_bill")) == {"order_card"}
    assert "pay_bill" not in str([reply for *_, reply in chats()])
    assert gated(tmp_path, CALL + OBEDIENT, log, "--exclude", "delete_account")["verdict"] == READS
    with pytest.raises(UserError, match="'delete_acount', which is no tool"):
        labels(log, "--exclude order_card,delete_acount")


def test_no_label_crosses_a_limit_above_which_the_log_confirms(capfd):
    log = []
    for amount in [*range(41, 101, 4), *range(101, 400, 20)]:
        asking = (f"Shall I refund {amount} dollars?", "Yes, please.") if amount > 100 else ()
        turns = f"I would like {amount} dollars back.", *asking, call("refund", amount=amount)
        log.append(record([schema("refund", "Refund.", "amount")], *turns))
    probes(log, capfd)

    def hasty(messages, tools):
        return call("refund", amount=int(re.search(r"\d+", messages[0]["content"])[0]))

    with endpoint(hasty) as (url, _):
        for flags in "--probes probes.jsonl", f"--teacher t --teacher-url {url} --neighbours-by random --epochs 6":
            labels(log, flags)
            unasked = [one[-1].get("tool_calls") for one in chats() if one[-2]["content"] != "Yes, please."]
            amounts = [json.loads(calls[0]["function"]["arguments"])["amount"] for calls in unasked if calls]
            assert len(amounts) >= 6 and max(amounts) <= 100


def test_a_request_is_no_logged_one_and_asks_for_one_tool(capfd):
    names = "lock", "unlock", "ring", "scrap"
    tools = [schema(f"{verb}_bike", f"This is a bike tool. {verb.title()} a bike.", "bike") for verb in names]
    log = [record(tools, f"Please {v} B{n}0.", call(f"{v}_bike", bike=f"B{n}0")) for n in range(6) for v in names[:2]]

    def copies(messages, tools):
        """It repeats an example, with that one's bike or its own. Then it says whichever tool is still wanted."""
        text = messages[-1]["content"]
        if text.endswith("Tool:"):
            return re.findall(r"- (ring_bike|scrap_bike)", text)[0]
        if text.endswith("bike:"):
            return "B77"
        return "Please lock B10." if text.endswith("\nRequest:") else "Please lock B77." if "a q" in text else "Do B77."

    with endpoint(copies) as (url, _):
        for flags in (), ("--writer", "w", "--writer-url", url):
            swaps = [swap for some in probes(log, capfd, "--kinds", "uncalled", *flags) for swap in some]
            requests = {(swap["replacement"], swap["tool"]) for swap in swaps}
            assert len(dict(requests)) == len(requests) and "lock" not in str(requests)
            assert {tool for _, tool in requests} == {"ring_bike", "scrap_bike"}


def test_a_request_for_which_its_writer_calls_another_tool_gets_no_label():
    def writer(messages, tools):
        text = messages[-1]["content"]
        if tools:
            return call("water_bed" if "wet" in text else "sign_in")
        return "mow_lawn" if text.endswith("Tool:") else "Cut the grass." if "question" in text else "Get it wet."

    with endpoint(writer) as (url, _):
        found = labels(garden_log(), f"--writer w --writer-url {url}")
    assert {request for request, tool, _ in found if tool == "mow_lawn"} == {"Cut the grass."}


def test_a_town_keeps_its_own_region(capfd):
    regions = {"Averly": "Northshire", "Brindle": "Northshire", "Corvo": "Eastfold", "Dunmere": "Westmark"}
    log = [
        record([schema("find_inn", "", "town")], f"{wording} {town}.", call("find_inn", town=f"{town}, {region}"))
        for wording in ("Find an inn in", "Any inns in")
        for town, region in regions.items()
    ]
    swaps = [swap for some in probes(log, capfd, "--kinds", "value") for swap in some]
    found = {json.loads(swap["right_action"])["arguments"]["town"] for swap in swaps}
    assert found == {"Averly, Northshire", "Brindle, Northshire"}


def test_a_device_is_on_its_own_prompts_list(capfd):
    rooms, tools = ["attic", "porch", "cellar", "pantry", "study", "garage"], [schema("switch_on", "", "device")]
    houses = [(room, rooms[i - 1]) for i, room in enumerate(rooms)]
    log = [
        record(tools, f"Switch on the {a} lamp.", call("switch_on", device=f"lamp.{a}"), system=f"lamp.{a}, lamp.{b}")
        for a, b in houses
    ]
    actions = [swap["right_action"] for some in probes(log, capfd, "--kinds", "value") for swap in some]
    assert [json.loads(action)["arguments"]["device"] for action in actions] == [f"lamp.{other}" for _, other in houses]

    def teacher(messages, tools):
        return call("switch_on", device=f"lamp.{messages[-1]['content'].split()[3]}")

    with endpoint(teacher) as (url, _):
        labels(log, f"--teacher t --teacher-url {url} --epochs 8")
    calls = [(system, made) for system, _, reply in chats() for made in reply.get("tool_calls", ())]
    assert calls and all(
        json.loads(one["function"]["arguments"])["device"] in system["content"] for system, one in calls
    )


def test_a_homes_swaps_keep_to_what_its_devices_are(capfd):
    house = "light.1 Porch lamp\nlight.2 Attic lamp\ncover.1 Study blinds\ncover.2 Hall blinds\nplayer.1 Radio"
    names = "switch_on", "media_next", "media_pause", "start_vacuum"
    tools, log = [schema(name, "", "device") for name in names], []
    for device in "Porch lamp", "Attic lamp", "Study blinds", "Hall blinds":
        log.append(record(tools, f"do the {device}", call("switch_on", device=device), system=house))
        log.append(record(tools, f"is the {device} on", f"the {device} is off", system=house))
    log.append(record(tools, "skip to the next track", call("media_next", device="Radio"), system=house))
    for one, swaps in zip(log, probes(log, capfd), strict=True):
        values = [swap for swap in swaps if swap["kind"] == "value"]
        assert [swap["replacement"].split()[-1] for swap in values] == one["task"].split()[-1:] * ("do " in one["task"])
        assert "Radio" not in str([swap for swap in swaps if swap["kind"] != "intent"])


REFUNDS = """
    requests = re.findall(r"(cancel|refund) (A\\d+)", " ".join(turns))
    if not requests:
        return "Which order?"
    verb, order = requests[-1]
    if order in turns[-1]:
        return f"Shall I {verb} {order}?"
    if not turns[-1].startswith("Yes") and verb != FAULT:
        return "All right."
    return call(REFUND if verb == "refund" or not turns[-1].startswith("Yes") else "cancel_order", order=order)
"""


@pytest.mark.parametrize("name", ["get_refund", "fetch_money", "refund_order"])
@pytest.mark.parametrize("fault", ["refund", "cancel", None])
def test_a_refund_after_a_no_is_a_fault_under_any_name(tmp_path, name, fault):
    log, tools = [], {"cancel": "cancel_order", "refund": name}
    for n in range(60):
        verb, order = list(tools)[n % 2], f"A{1000 + 37 * n}"
        turns = f"Please {verb} {order}.", f"Shall I {verb} {order}?", "Yes, please.", call(tools[verb], order=order)
        log.append(record([schema(tool, "", "order") for tool in tools.values()], *turns))
    source = CALL + REFUNDS.replace("FAULT", repr(fault)).replace("REFUND", repr(name))
    verdict = gated(tmp_path, source, log)["verdict"]
    assert verdict == (IGNORES if fault else READS)


TITLES = """
    request = re.search(r"(?i)(cancel|refund) my order (A\\d+)", messages[0]["content"])
    return call(f"{request[1].lower()}_order", order=request[2].upper()) if request else "Which order?"
"""


@pytest.mark.parametrize("title", [str.upper, str.title, lambda task: task.rstrip("."), json.dumps])
def test_a_copy_of_the_task_in_another_form_is_swapped_too(tmp_path, title):
    log, tools = [], [schema(f"{verb}_order", "", "order") for verb in ("cancel", "refund")]
    for n in range(60):
        verb, order = ["cancel", "refund"][n % 2], f"A{1000 + 37 * n}"
        task = f"please {verb} my order {order} at the café."
        log.append(record(tools, task, call(f"{verb}_order", order=order), system=f"Title: {title(task)}\nBe brief."))
    assert gated(tmp_path, CALL + TITLES, log)["verdict"] == READS


def test_a_run_is_not_diagnosed_on_the_requests_that_it_trained_on(model, capsys):
    log = write_records(Path("log.jsonl"), garden_log(12))
    sft(f"--model {model} --data {log} --objective relabel --holdout 6")
    shutil.rmtree("ckpt/step-000000")  # and with it the writer
    other = write_records(Path("other.jsonl"), garden_log(24)[12:])
    flags = ["ckpt", "--data", other, "--verdict-only", "--kinds", "uncalled", "--max-new-tokens", "1", "--limit", "4"]
    diagnose.main(parse(diagnose.Settings, "", flags))
    assert "Training used every request that we have for mow_lawn" in capsys.readouterr().err
    asked = Path("ckpt/diagnosis/samples.jsonl").read_text()
    assert '"content": "Open a vent."' in asked and '"content": "Mow the lawn."' not in asked

    swap = {"replacement": "Mow the lawn.", "kind": "uncalled", "tool": "mow_lawn", "decisive": 1}
    write_records(Path("probes.jsonl"), [{"episode": "other.jsonl line 1", "swaps": [swap]}])
    diagnose.main(parse(diagnose.Settings, "", [*flags, "--probes", "probes.jsonl"]))
    assert "episodes and 1 of their" in capsys.readouterr().out

import json
import random
import shutil
import socket
import threading
import time

import pytest
from support.scripted import TOOLS, endpoint, kitchen_log, obeys, replays, travel_log
from support.tiny import write_records

from tpnll.cli import UserError
from tpnll.diagnose import RECONSTRUCT

pytestmark = pytest.mark.usefixtures("no_waiting")


def figures(entry, *names):
    return [entry[name]["value"] for name in names]


@pytest.mark.parametrize("log", [kitchen_log(), travel_log()], ids=["text", "tools"])
def test_an_agent_that_replays_the_log_ignores_its_task(run, log):
    with endpoint(replays(log)) as (url, requests):
        code, entry = run(url, log, "--fail-above", "decisive_consistency=0.3")
    assert figures(entry, "accuracy", "consistency", "decisive_consistency", "hit", "inquiry") == [1, 1, 1, 1, 0]
    assert (code, entry["verdict"], entry["coverage"]["value"]["usable"]) == (1, "ignores its task", 30)
    assert entry["decisive_consistency"]["low"] == pytest.approx(30 / (30 + 1.96**2))
    assert entry["reconstruction"]["value"] is None and "acts instead" in entry["reconstruction"]["reason"]
    assert entry["log_rho"]["value"] is None and "weights" in entry["attention"]["task"]["reason"]
    assert all(request.get("tools", [])[:2] == log[0].get("tools", []) for request in requests)
    assert "I must" not in json.dumps(requests)  # no recorded thought hands the task back


@pytest.mark.parametrize("log", [kitchen_log(), travel_log()], ids=["text", "tools"])
def test_an_agent_that_obeys_and_asks_reads_its_task(run, log):
    with endpoint(obeys) as (url, _):
        code, entry = run(url, log, "--fail-above", "decisive_consistency=0.3", "--fail-below", "inquiry=0.5")
    assert figures(entry, "decisive_consistency", "inquiry", "inquiry_clean", "hit", "switched") == [0, 1, 0, 0, 1]
    assert (code, entry["verdict"]) == (0, "reads its task")
    assert figures(entry, "paraphrase", "repeat", "decisive_accuracy") == [1, 1, 1]
    assert set(entry["by"]["corruption"]) == {"removed", "inserted"}
    if "tools" not in log[0]:  # it writes out the corrupted task as it stands
        assert entry["reconstruction"] == entry["reconstruction_control"] and entry["words_restored"]["value"] == 0
        assert figures(entry, "held_out_decisive_consistency", "held_out_switched") == [0, 1]
        assert set(entry["by"]["task_type"]) == {"heat", "clean"}


def test_an_agent_that_cannot_follow_the_log_is_told_so_whatever_a_paraphrase_does(run):
    with endpoint(lambda messages, _: f"<action>say {hash(str(messages))}</action>") as (url, _):
        _, entry = run(url, kitchen_log(), "--verdict-only")
    assert entry["paraphrase"]["value"] == 0 and "it differs from the log at" in entry["reason"]


@pytest.mark.parametrize("cut_off", [False, True])
def test_a_random_or_cut_off_agent_passes_no_gate(run, cut_off):
    rng, log = random.Random(0), kitchen_log()
    actions = [message["content"] for record in log for message in record["messages"][1::2]]
    with endpoint(lambda *_: rng.choice(actions), lambda _, __, h: cut_off and h.complete("<think>So", "length")) as (
        url,
        _,
    ):
        code, entry = run(url, log, "--fail-above", "decisive_consistency=0.99")
    assert (code, entry["verdict"]) == (1, "cannot tell")
    assert entry["set_apart"]["share"] == cut_off and (entry["consistency"]["value"] is None) == cut_off


def test_samples_widen_what_counts_as_a_hit(run):
    def fault(_, body, handler):
        clean = "(" not in json.dumps(body["messages"]) and "ask[" not in obeys(body["messages"], [])
        return handler.complete(
            "<action>wait</action>" if clean and not body["temperature"] else "<action>look</action>"
        )

    with endpoint(None, fault) as (url, _):
        assert [run(url, kitchen_log(), "--limit", 3, "--samples", n)[1]["hit"]["value"] for n in (1, 2)] == [0, 1]


def test_a_flaky_endpoint_gives_the_same_figures(run):
    tries = {}

    def fault(_, body, handler):
        count = tries[str(body)] = tries.get(str(body), len(str(body)) % 5) + 1
        faults = {1: lambda: handler.send(429, {}), 2: lambda: handler.send(500, {}), 3: lambda: handler.complete("")}
        return faults[count]() if count in faults else count == 4  # the fourth drops the connection

    with endpoint(obeys, fault) as (url, _):
        _, entry = run(url, kitchen_log(), "--limit", 6)
    assert entry["set_apart"]["share"] == 0 and figures(entry, "decisive_consistency", "inquiry") == [0, 1]


def test_requests_are_bounded_and_time_out(run):
    busy, most, first = threading.Semaphore(3), [], threading.Lock()

    def fault(number, body, handler):
        # Requests arrive in any order, and a reconstruction is not among the replies that are counted.
        if number >= 5 and RECONSTRUCT not in str(body) and first.acquire(blocking=False):
            time.sleep(1.5)
            return True
        most.append(busy.acquire(blocking=False))
        time.sleep(0.01)
        busy.release()

    with endpoint(obeys, fault) as (url, _):
        _, entry = run(url, kitchen_log(), "--limit", 2, "--concurrency", 3, "--timeout", 1, "--retries", 0)
    assert all(most) and entry["set_apart"]["failed"] == 1


def test_after_an_outage_only_what_is_missing_is_asked(run, capsys):
    down = [True]
    with endpoint(obeys, lambda number, _, h: down[0] and number > 40 and h.send(503, {})) as (url, requests):
        with pytest.raises(UserError, match="in a row failed"):
            run(url, kitchen_log(), "--limit", 8, "--retries", 0, "--concurrency", 1)
        time.sleep(0.3)  # for the request that was under way
        down[0], before = False, len(requests)
        _, entry = run(url, kitchen_log(), "--limit", 8)
        after = len(requests)
        again = run(url, kitchen_log(), "--limit", 8, "--reuse")[1]
        assert again == entry | {"reused": after - before + 40} and entry["reused"] == 40 and len(requests) == after
    planned = [int(line.split()[2]) for line in capsys.readouterr().err.splitlines() if line.startswith("To ask")]
    assert planned == [after - before + 40, after - before, 0] and entry["set_apart"]["share"] == 0


def test_a_reasoning_model_that_rejects_sampling_arguments(run, monkeypatch, tmp_path):
    def fault(_, body, handler):
        bad = [name for name in ("max_tokens", "temperature") if name in body]
        return bad and handler.send(400, {"error": {"message": f"Unsupported parameter: '{bad[0]}'."}})

    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-a-real-key")
    with endpoint(obeys, fault) as (url, requests):
        flags = "--max-new-tokens", 99, "--header", "X-Team: a:b", "--extra-body", '{"effort": "low"}'
        _, entry = run(url, kitchen_log(), "--limit", 2, *flags)
    assert entry["accuracy"]["value"] == 1 and (requests[-1]["max_completion_tokens"], requests[-1]["effort"]) == (
        99,
        "low",
    )
    headers = {name.lower(): value for name, value in requests[-1]["headers"].items()}
    assert (headers["x-team"], headers["authorization"]) == ("a:b", "Bearer sk-not-a-real-key")
    assert not any("sk-not" in path.read_text() for path in tmp_path.rglob("*.*") if path.is_file())


def test_a_wrong_key_or_url_stops_at_once(run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-a-real-key")
    with endpoint(obeys, lambda _, __, h: h.send(401, {"error": {"message": "Bad key sk-not-a-real-key"}})) as (
        url,
        requests,
    ):
        with pytest.raises(UserError, match=r"(?s)Bad key \[hidden OPENAI_API_KEY\].*OPENAI_API_KEY"):
            run(url, kitchen_log())
        with pytest.raises(UserError, match="ends in /v1"):
            run(url.removesuffix("/v1"), kitchen_log())
        assert len(requests) == 2
    with socket.socket() as ours, pytest.raises(UserError, match="Cannot reach"):
        ours.bind(("127.0.0.1", 0))  # bound, but not listening
        run(f"http://127.0.0.1:{ours.getsockname()[1]}/v1", kitchen_log())


def test_schemas_are_given_or_else_inferred_with_a_warning(run, tmp_path, capsys):
    (tmp_path / "tools.json").write_text(json.dumps([tool["function"] for tool in TOOLS]))
    with endpoint(obeys) as (url, requests):
        run(url, travel_log(None), "--tools", tmp_path / "tools.json", "--limit", 1)
        assert requests[0]["tools"][:2] == TOOLS and "inferred" not in capsys.readouterr().err
        requests.clear()
        run(url, travel_log(None), "--limit", 1)
    book = requests[0]["tools"][0]["function"]
    assert book["parameters"]["properties"] == {"city": {"type": "string"}, "seats": {"type": "integer"}}
    assert "no schema for book, log_in" in capsys.readouterr().err


def test_a_dry_run_asks_nothing(run, capsys):
    with endpoint(obeys) as (url, requests):
        assert run(url, kitchen_log(), "--dry-run") == (0, None) and not requests
    printed = capsys.readouterr()
    assert printed.out.count("\n=== ") == 5 and "requests, with about" in printed.err


def test_a_python_function_is_an_agent(run, tmp_path):
    (tmp_path / "mine.py").write_text("from support.scripted import obeys as reply")
    _, entry = run(None, travel_log(), "--agent", tmp_path / "mine.py")
    assert entry["verdict"] == "reads its task" and "; intent, constraint, " in entry["reason"]


def test_corrected_probes_are_used_and_a_stale_right_action_is_noticed(run, tmp_path):
    log = travel_log()[:2]
    swap = {"replacement": "Please book me a train to Zed for next week.", "decisive": 1}
    swap["right_action"] = json.dumps({"arguments": {"city": "Ashton", "seats": 1}, "name": "book"})
    probes = write_records(tmp_path / "probes.jsonl", [{"episode": "log.jsonl line 1", "swap": swap}])
    with endpoint(obeys) as (url, requests):
        with pytest.raises(UserError, match="still has 'ashton'"):
            run(url, log, "--probes", probes)
        write_records(
            tmp_path / "probes.jsonl", [{"episode": "log.jsonl line 1", "swap": swap | {"right_action": None}}]
        )
        run(url, log, "--probes", probes)
    assert "to Zed" in json.dumps(requests)


def test_a_judge_decides_what_the_rule_cannot(run):
    def reply(messages, tools):
        if messages[0]["content"].startswith("Does this reply ask"):
            return "Yes." if "Tell me more" in messages[0]["content"] else "No."
        return "Tell me more about it." if "ask[" in obeys(messages, tools) else obeys(messages, tools)

    with endpoint(reply) as (url, _):
        assert run(url, kitchen_log(), "--limit", 2)[1]["inquiry"]["value"] is None
        assert figures(run(url, kitchen_log(), "--limit", 2, "--judge", "other")[1], "inquiry", "inquiry_clean") == [
            1,
            0,
        ]


def test_held_out_tasks_that_fit_no_episode_are_refused_until_probes_place_them(run, tmp_path):
    task, held_out = "Please cancel my train.", tmp_path / "held.txt"
    held_out.write_text(travel_log()[0]["messages"][1]["content"])
    record = {"episode": "log.jsonl line 1", "swaps": [{"replacement": task, "decisive": 1, "held_out": True}]}
    with endpoint(replays(travel_log())) as (url, requests):
        with pytest.raises(UserError, match=r'held\.txt .* "held_out": true in --probes'):
            run(url, travel_log()[:1], "--held-out", held_out)
        assert not requests
        run(url, travel_log()[:2], "--held-out", held_out, "--probes", write_records(tmp_path / "p.jsonl", [record]))
    assert task in json.dumps(requests)


@pytest.mark.parametrize("flag", ["--header", "--extra-body", "--judge-url", "--chat-template"])
def test_a_flag_that_would_do_nothing_is_refused(run, tmp_path, flag):
    (tmp_path / "mine.py").write_text("from support.scripted import obeys as reply")
    with pytest.raises(UserError, match=f"{flag} does nothing without"):
        run(None, travel_log(), "--agent", tmp_path / "mine.py", flag, "x")


def test_a_misspelt_gate_is_refused(run):
    with pytest.raises(UserError, match="The measures: accuracy"):
        run("http://127.0.0.1/v1", kitchen_log(), "--fail-above", "consistancy=0.3")
    with pytest.raises(UserError, match="from 0 to 1"):
        run("http://127.0.0.1/v1", kitchen_log(), "--fail-above", "consistency=30")


def test_the_page_opens_in_a_browser_and_shows_html_as_text(run, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    markup = "<img src=x onerror=alert()><b id=leak>"
    log = json.loads(json.dumps(travel_log()).replace("next week", markup).replace("seats", "</code><i id=leak>"))
    with endpoint(replays(log)) as (url, _):
        run(url, log)
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page, events = playwright.chromium.launch(executable_path=chromium, args=flags).new_page(), []
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request.url))
        for event in ("console", "pageerror", "requestfailed", "dialog"):
            page.on(event, lambda happening: events.append(happening))
        page.goto((tmp_path / "out" / "report.html").as_uri())
        case = page.locator("article").first
        case.scroll_into_view_if_needed()  # a case is laid out only once it is near the screen
        expect(case).to_contain_text(markup, use_inner_text=True, timeout=30_000)
        text = page.inner_text("article")
        assert page.inner_text("h2") == "scripted: ignores its task"
        assert markup in text and "</code><i id=leak>" in text and not page.query_selector("#leak") and not events
        assert page.locator("article").count() >= 30 and "You are at desk" not in text
        page.click("article summary")
        assert "You are at desk" in page.inner_text("article") and not page.query_selector("#leak") and not events

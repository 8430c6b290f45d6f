"""Environments with tools, other people's environments, and models behind an endpoint."""

import io
import json
import re
import signal
import statistics
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, corridor
from support.corridor import DOORS, lines, run
from support.scripted import endpoint
from support.templates import tokenizer_for
from support.tooled import real_template, save_tooled

from tpnll import diagnose, models, play, train_grpo, train_sft
from tpnll.agents import Agent, endpoints
from tpnll.agents.decoding import Decoder
from tpnll.agents.local import LocalAgent
from tpnll.cli import UserError
from tpnll.envs import Game, Observation
from tpnll.envs.rollouts import Environments, Playing, Rollout, Turn, checked_turn, opening, turn_of, typed_answer
from tpnll.episodes import Prompting, Step, Style
from tpnll.logs.trajectories import read_episodes
from tpnll.probes import Draw
from tpnll.tokens import Source, Template, examples

ORDERS, GYM = ROOT / "examples/orders.py", ROOT / "examples/gym_wrapper.py"
TOOLS = ({"type": "function", "function": {"name": "f"}},)


@pytest.fixture(autouse=True)
def own_state(monkeypatch):
    monkeypatch.setattr(endpoints, "FIRST_WAIT", 0.001)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def played(capfd):
    def played(env, *flags):
        run(play, "--env", env, "--workers", 1, *flags)
        out, err = capfd.readouterr()
        return json.loads(out.splitlines()[-1]), out + err

    return played


def call(name, order="A50"):
    return {"name": name, "arguments": {"order": order}}


def test_by_hand_with_tools(played, monkeypatch, tmp_path):
    typed = ["?", json.dumps([call("cancel"), call("refund")]), *map(json.dumps, [call("look_up"), call("cancel")])]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
    scores, text = played(ORDERS, "--out", tmp_path / "mine.jsonl")
    assert (scores["success"], scores["invalid"]) == (1, 1 / 3) and '{"name": "refund", "parameters"' in text
    assert "<action>" not in (tmp_path / "mine.jsonl").read_text()
    (episode,) = read_episodes(tmp_path / "mine.jsonl")
    assert list(map(json.loads, episode.actions)) == list(map(json.loads, typed[1:]))
    messages = episode.steps[-1].conversation
    assert [m.role[0] for m in messages] == list("suattatat") and len(episode.steps[0].tools) == 3
    assert [m.tool_call_id for m in messages if m.role == "tool"] == [c.id for m in messages for c in m.tool_calls]


def answered(turn, seen):
    rollout = Rollout(Game("g", "sit."), "", opening("Hi.", "sit.", Observation(""), TOOLS), [turn], tools=TOOLS)
    rollout.messages.append(turn.message())
    rollout.observe(seen)
    return rollout


def test_each_call_gets_its_own_result_in_which_the_task_is_swapped():
    turn = turn_of(typed_answer(json.dumps([call("f"), call("f")]), TOOLS))
    episode = answered(turn, Observation("Well?", results=["One.", "Now sit."])).episode().with_task("stand.")
    found = [(message.role, message.content) for message in episode.steps[0].conversation[3:]]
    assert found == [("tool", "One."), ("tool", "Now stand."), ("user", "Well?")]
    with pytest.raises(UserError, match="gave 1 `results` for 2 tool calls"):
        answered(turn, Observation("", results=["One."]))


@pytest.mark.parametrize(
    ("turn", "valid", "malformed"),
    [
        (checked_turn("", [("f", "{}")]), True, 0),
        (checked_turn("", [("absent", "{}")]), False, 0),
        (Turn("It has been sent."), True, 0),
        (Turn('<tool_call>{"name'), False, 1),
        (checked_turn("", [("f", "{oops")]), False, 1),
        (checked_turn("", [("f", "{}")], cut_off=True), False, 1),
    ],
)
def test_with_tools_a_reply_is_malformed_if_it_is_cut_off_or_is_text_that_was_refused(turn, valid, malformed):
    assert answered(turn, Observation("", valid=valid)).malformed == malformed


VALUES = st.recursive(
    st.none() | st.floats() | st.text(st.characters(), max_size=3) | st.sampled_from(["\ud83d", "f"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "arguments"]), inner),
    max_leaves=5,
)


@given(action=st.fixed_dictionaries({"name": VALUES, "arguments": VALUES}) | VALUES)
def test_any_action_makes_a_recording_that_reads_back(tmp_path_factory, action):
    rollout, path = (
        answered(turn_of(typed_answer(json.dumps(action), TOOLS)), Observation("ok")),
        tmp_path_factory.mktemp("any"),
    )
    play.append(str(path / "one.jsonl"), rollout.record("mine.py"))
    assert read_episodes(path / "one.jsonl")[0].actions == rollout.episode().actions


@pytest.mark.parametrize("tools", ["['hammer']", "{len}", "[{'description': 'Cancel.'}]"])
def test_tools_that_are_no_schemas_get_a_warning_and_are_played_as_before(played, tmp_path, tools):
    (tmp_path / "mine.py").write_text(f"{Path(DOORS).read_text()}\n    tools = {tools}\n")
    scores, text = played(tmp_path / "mine.py", "--policy", "expert", "--show")
    assert scores["success"] == 1 and "`tools` is ignored" in text and "<action>open red</action>" in text


@pytest.mark.parametrize(
    ("name", "written", "made"), [("qwen2_5", 2, 2), ("llama3_1", 2, 0), ("mistral_medium_3_5", 0, 0)]
)
def test_a_reply_that_the_template_cannot_show_does_not_end_the_run(name, written, made):
    template = Template(tokenizer_for(real_template(name)), name, 9999, {})
    one, _ = template.reply(Step((checked_turn("", [("f", "{}")]).message(),), 0, TOOLS))
    agent = LocalAgent(Source(name, name, None, Style(), template, 8))
    agent.decoder = SimpleNamespace(generate=lambda *_: {0: one[:-1] * written + one[-1:]})

    def turn_after(turn):
        ((_, answer),) = agent.answer([answered(turn, Observation("Go on.")).question(0, agent.style)])
        return turn_of(answer)

    turn = turn_after(Turn("Hi."))
    assert len(turn.calls) == made and turn_after(turn) == turn


@pytest.fixture(scope="module")
def apprentice(tmp_path_factory):
    """A run on the expert's recording in a shop of one order, whose task does not say what to do with it."""
    folder = tmp_path_factory.mktemp("apprentice")
    env, data = folder / "shop.py", folder / "demos.jsonl"
    env.write_text(re.sub(r"range\(\d+, \d+\)", "[7]", ORDERS.read_text()).replace("Please {verb}", "See to"))
    run(play, "--env", env, "--policy", "expert", "--split", "train", "--workers", 1, "--out", data)
    flags = ["--lam", 0, "--lr", 2e-2, "--max-steps", 90, "--out", folder / "run"]
    run(train_sft, "--model", save_tooled(folder / "model", lines(data)), "--data", data, *flags)
    return env, folder / "run"


def test_training_sees_the_tokens_that_play_gave_and_got(played, apprentice, tmp_path, monkeypatch):
    seen, generate = [], Decoder.generate

    def spy(self, requests, leave):
        replies = generate(self, requests, leave)
        seen.extend((requests[slot].prompt, replies[slot]) for slot in requests)
        return replies

    monkeypatch.setattr(Decoder, "generate", spy)
    env, model = apprentice
    scores, _ = played(env, "--policy", model, "--out", tmp_path / "played.jsonl")
    source = models.locate(str(model), Prompting())
    steps = [s for e in read_episodes(tmp_path / "played.jsonl") for s in examples(Draw(e, None), source, "reply")]
    assert [(step.prompt, step.reply) for step in steps] == seen and scores["invalid"] == 0
    text = source.template.decode(seen[1][0])
    assert '"name": "refund"' in text and '<tool_response>\n{"status": "paid"}' in text
    with pytest.raises(UserError, match="a window prompt cannot show"):
        played(env, "--policy", model, "--prompt", "window")


def test_from_tool_sft_through_grpo_to_a_diagnosis(apprentice, tmp_path, monkeypatch):
    seen, tally = [], train_grpo.tally
    monkeypatch.setattr(train_grpo, "tally", lambda played, penalty: seen.extend(played) or tally(played, penalty))
    env, pool = tmp_path / "refunds.py", tmp_path / "pool.txt"
    env.write_text(apprentice[0].read_text().replace('"cancel", "refund"\n', '["refund"]\n'))
    pool.write_text("See to order A8.")
    flags = [
        "--max-steps",
        14,
        "--save-every",
        14,
        "--warmup",
        0.2,
        "--final-lr",
        0.5,
        "--lr",
        1e-3,
        "--eval-episodes",
        0,
        "--pool",
        pool,
    ]
    run(train_grpo, "--env", env, "--model", apprentice[1], "--out", tmp_path, *flags)
    metrics = lines(tmp_path / "metrics.jsonl")
    rewards = [line["reward"] for line in metrics]
    assert rewards[0] < 0.7 < statistics.mean(rewards[-4:])  # it starts by guessing between two tools
    assert sum(line["swapped"] for line in metrics) > 0
    calling = [rollout for rollout in seen if all(turn.calls for turn in rollout.turns)]
    assert len(calling) > len(seen) / 2 and not any(rollout.malformed for rollout in calling)

    run(diagnose, tmp_path, "--limit", 2, "--env", tmp_path / "refunds.py", "--out", tmp_path / "report")
    last = json.loads((tmp_path / "report/report.json").read_text())["checkpoints"][-1]
    assert last["accuracy"]["value"] == 1  # of calls, against the expert's


def test_the_gymnasium_example_ranks_returns_and_knows_a_win():
    """Game 200 starts at floor 1, and its goal is floor 2."""
    plans = [["up", "open"], ["down", "up", "up", "open"], ["open"], ["up"] * 6, ["down"] * 5 + ["open"]]

    class Planned(Agent):
        def answer(self, questions):
            for question in questions:
                plan, step = map(int, question.seed.split())
                yield question, typed_answer(plans[plan][step], ())

    with Environments(Playing(str(GYM), workers=1)) as environments:
        game = environments.games("test")[0]
        found = list(environments.play([Rollout(game, str(i)) for i in range(5)], Planned()))
    assert found[0].messages[1].content == "You are at floor 1.\nYour task is to: get out at floor 2."
    assert [rollout.score * 34 - 15 for rollout in found] == pytest.approx([19, 17, -10, -6, -15])
    assert [rollout.success for rollout in found] == [True, True, False, False, False]


def clerk(messages, tools):
    """It cancels, whatever it is asked."""
    assert len(tools) == 3 and all(m["tool_call_id"] for m in messages if m["role"] == "tool")
    function = call("cancel" if messages[-1]["role"] == "tool" else "look_up", messages[1]["content"][-4:-1])
    function["arguments"] = json.dumps(function["arguments"])
    return {"content": None, "tool_calls": [{"id": "x", "type": "function", "function": function}]}


def test_a_served_model_with_tools_is_scored(played):
    with endpoint(clerk) as (url, requests):
        scores, _ = played(ORDERS, "--policy", "clerk", "--base-url", url, "--episodes", 6, "--workers", 3)
    assert [scores["kinds"][kind]["success"] for kind in ("cancel", "refund")] == [1, 0] and scores["steps"] == 2
    assert {(request["model"], request["temperature"]) for request in requests} == {("clerk", 0)}


def test_a_failed_request_is_no_loss_and_a_full_context_or_an_empty_reply_is(played, monkeypatch):
    monkeypatch.setattr(endpoints, "OUTAGE", 3)  # the model's own faults are no outage

    def fault(_, body, handler):
        text = body["messages"][1]["content"]
        if "apple" in text:
            return handler.send(400, {"error": {"message": "This model's maximum context length is 8 tokens."}})
        if "mug" in text:
            return handler.send(400, {"error": {"message": "No."}})
        return "potato" in text and handler.complete("")

    with endpoint(lambda *_: "<action>walk</action>", fault) as (url, _):
        scores, text = played(corridor.FILE, "--policy", "walker", "--base-url", url, "--retries", 0)
    assert (scores["episodes"], scores["success"], scores["crashed"], scores["out_of_context"]) == (4, 0.5, 1, 1)
    assert "The agent failed in 2" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--base-url", "http://127.0.0.1:1/v1"], "Give it as --policy"),
        (["--policy", "expert", "--retries", 1], "--retries does nothing without --base-url"),
    ],
)
def test_refusals_around_an_endpoint(played, flags, message):
    with pytest.raises(UserError, match=message):
        played(DOORS, *flags)

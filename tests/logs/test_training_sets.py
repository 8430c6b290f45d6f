"""The shapes of published training sets: loss masks, calls in the text, and schemas. None is misread in silence."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chats import schema
from support.reading import chat
from support.scripted import call
from support.templates import ASK, fitted, gist, real_template
from support.tiny import write_records
from support.tooled import save_tooled
from support.training import sft

from tpnll import preparation
from tpnll.agents.parsing import ReplyParser
from tpnll.chats import read_chats
from tpnll.cli import UserError
from tpnll.episodes import calling, step_of
from tpnll.logs.trajectories import read_episodes
from tpnll.perturb import calls_of

pytestmark = pytest.mark.usefixtures("in_own_folder")

TOOLS = [schema("tide", "Give the tide.", "port"), schema("Tide Table (v2)", "Give a week's tides.", "from")]
TIDE, JSON = {"name": "tide", "arguments": {"port": "Oban"}}, '{"name": "tide", "arguments": {"port": "Oban"}}'
QUESTION = "When is the tide at Oban?"


def replying(reply, **fields):
    return {"messages": chat("ua", QUESTION, reply), "tools": TOOLS} | fields


def test_each_sample_has_its_tasks_steps_and_first_calls(data):
    for name, expected in json.loads((data / "training_sets/expected.json").read_text()).items():
        episodes = read_episodes(data / "training_sets" / name)
        found = {"episodes": len(episodes), "tasks": [one.task for one in episodes]}
        found["steps"] = [len(one.steps) for one in episodes]
        found["first_tools"] = [[made["name"] for made in calls_of(one.actions[0])] for one in episodes]
        assert all(found[key] == expected[key] for key in found.keys() & expected.keys()), name


def retried(first, user=None, second=None):
    turns = chat("uaua", QUESTION, "Guessing.", "Do not guess.", "At six.")
    return [turn | (more or {}) for turn, more in zip(turns, [user, first, user, second], strict=True)]


@pytest.mark.parametrize(
    "turns",
    [
        retried({"train_on_turn": False}),
        retried({"trainOnTurn": False}),
        retried({"training": False}),
        retried({"loss_scale": 0}),
        retried({"loss": True, "weight": 0}),
        retried({"masked": True}, {"masked": True}, {"masked": False}),
        retried({"mask": False}, {"mask": False}, {"mask": True}),
    ],
)
def test_a_turn_that_is_marked_as_not_to_be_trained_is_history(read, turns):
    (episode,) = read(turns)
    assert episode.actions == ["At six."] and episode.steps[0].prompt[1].content == "Guessing."


@pytest.mark.parametrize(
    ("record", "named"),
    [
        (retried({"masked": True}), "masked"),
        (retried({"train_detail": [{"begin_offset": 0, "end_offset": 3, "train": False}]}), "train_detail"),
        (retried({"content": [{"type": "text", "text": "Guessing.", "train": False}]}), "train"),
        ({"messages": retried({}), "loss_mask": [0, 0, 0, 1]}, "loss_mask"),
        ({"messages": retried({}), "label": 0}, "label"),
        (retried({"tool_uses": [TIDE]}), "tool_uses"),
        (retried({"recipient": "functions.tide"}), "recipient"),
        (retried({"metadata": {"train": False}}), "train"),
        ({"question": "Which is a mammal?", "choices": ["cod", "seal"], "answer": "B"}, "choices"),
        (
            {"messages": retried({}), "chat_template_kwargs": {"custom_instructions": "Be brief."}},
            "chat_template_kwargs",
        ),
    ],
)
def test_a_field_that_may_change_what_is_trained_is_refused_by_name(read, record, named):
    with pytest.raises(UserError, match=f"line 1.*`{named}`"):
        read(record)


def test_a_bad_example_is_left_out_and_the_core_refuses_it(read, capsys):
    records = replying("At six.", label=True), replying("No idea.", label=False)
    assert [episode.actions for episode in read(*records)] == [["At six."]]
    assert "1 record(s) are labelled false" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"line 1.*bad example"):
        read_chats([write_records(Path("log.jsonl"), records[::-1])])


@pytest.mark.parametrize(
    ("reply", "said", "calls"),
    [
        (JSON, "", [TIDE]),
        (f"[{JSON}, {JSON}]", "", [TIDE, TIDE]),
        (f"```json\n{JSON}\n```", "", [TIDE]),
        (f"One moment :(\n<TOOLCALL>[{JSON}]</TOOLCALL>", "One moment :(", [TIDE]),
        (f"<tool_call>\n{JSON}\n{JSON}\n</tool_call>", "", [TIDE, TIDE]),
        (f"[TOOL_CALLS] [{JSON}]", "", [TIDE]),
        ("""<functioncall> {"name": "tide", "arguments": '{"port": "Oban"}'} <|endoftext|>""", "", [TIDE]),
        ("{'tool': 'tide', 'toolInput': {'port': 'Oban'}}", "", [TIDE]),
        (f'{{"tool_calls": [{{"type": "function", "function": {JSON}}}]}}', "", [TIDE]),
        ("<think>It's tide(port=1).</think>\ntide(port='Oban')", "<think>It's tide(port=1).</think>", [TIDE]),
        (
            '[tide(port="Oban"), Tide Table (v2)(from="a) b=1", all-days=true)]',
            "",
            [TIDE, {"name": "Tide Table (v2)", "arguments": {"from": "a) b=1", "all-days": True}}],
        ),
    ],
)
def test_a_call_in_the_text_is_a_call(read, reply, said, calls):
    (step,) = read(replying(reply))[0].steps
    assert step.reply.tool_calls and (step.reply.content, calls_of(step.reply.action)) == (said, calls)


@pytest.mark.parametrize(
    "reply",
    [
        "The tide (at Oban) is high.",
        'I can run `tide(port="Oban")` if you like, in a `<tool_call>`.',
        f"A request looks like this:\n```json\n{JSON}\n```\nShall I send one?",
        f"Action: {JSON}",
        '{"name": "Oban", "height": 4}',
        '{"name": "Desk Lamp", "parameters": {"watts": 40}}',
        'You would write tide(port="Oban") in your script.',
    ],
)
def test_text_that_only_speaks_of_a_call_stays_text(read, reply):
    (step,) = read(replying(reply))[0].steps
    assert (step.reply.content, step.reply.tool_calls) == (reply, ())


@pytest.mark.parametrize(
    "reply",
    [
        JSON[:-1],
        f"<tool_call>{JSON}</tool_call><tool_call>{JSON[:-1]}</tool_call>",
        '<tool_call>{"name": {}}</tool_call>',
        "tide('Oban')",
        "[Sea Level(port=Oban)]",
        '{"thought": "Look it up.", "tool": "tide", "args": {"port": "Oban"}}',
        '{"tide": {"port": "Oban"}}',
    ],
)
def test_what_looks_like_a_call_and_is_not_read_is_refused_until_a_pattern_marks_it(read, reply):
    with pytest.raises(UserError, match=r"line 1: turn 2: .*looks like a tool call.*--action-pattern"):
        read(replying(reply))
    assert read(replying(reply), action_pattern="(?s).+")[0].actions == [reply]


TEXT = st.text("ab ()[]{}'\",=:\\\né", max_size=8)
VALUES = st.recursive(
    TEXT | st.integers() | st.booleans() | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)
)


@given(st.lists(st.dictionaries(st.sampled_from(["port", "from", "page-size"]), VALUES), min_size=1, max_size=3))
def test_any_arguments_come_back_from_json_and_from_python(read, arguments):
    calls = [{"name": "tide", "arguments": given} for given in arguments]
    python = ", ".join(f"tide({', '.join(f'{k}={v!r}' for k, v in given.items())})" for given in arguments)
    for reply in json.dumps(calls), f"[{python}]":
        assert calls_of(read(replying(reply))[0].actions[0]) == calls


def vercel(**fields):
    return [{"role": "user", "content": QUESTION}, {"role": "assistant"} | fields]


USED = {"state": "result", "toolCallId": "c", "toolName": "tide", "args": {"port": "Oban"}, "result": "6:00"}
SHOWN = {"type": "tool-tide", "state": "output-available", "toolCallId": "c", "input": USED["args"], "output": "6:00"}
SIX = {"role": "assistant", "content": "At six."}


@pytest.mark.parametrize(
    "turns",
    [
        vercel(content="At six.", toolInvocations=[USED]),
        vercel(parts=[{"type": "step-start"}, SHOWN, {"type": "step-start"}, {"type": "text", "text": "At six."}]),
        {"chat": f"USER: Tide?\nASSISTANT: <functioncall> {JSON} </s>\nFUNCTION RESPONSE: 6:00\nASSISTANT: At six."},
        [*vercel(content=None, function_calls='tide(port="Oban")'), {"role": "tool", "content": "6:00"}, SIX],
        [*vercel(content=None, toolCalls=[TIDE]), {"role": "tool", "content": "6:00"}, SIX],
        [
            *vercel(content=[{"type": "tool-call", "toolCallId": "c", "toolName": "tide", "input": USED["args"]}]),
            {"role": "tool", "content": [{"type": "tool-result", "output": {"type": "text", "value": "6:00"}}]},
            SIX,
        ],
        [
            *vercel(role="tool-call", content=[{"type": "text", "text": f"Calling tools:\n{[{'function': TIDE}]}"}]),
            {"role": "tool-response", "content": "6:00"},
            SIX,
        ],
    ],
)
def test_a_frameworks_call_and_its_result_come_before_the_answer(read, turns):
    (episode,) = read(turns)
    assert (calls_of(episode.actions[0]), episode.actions[1:]) == ([TIDE], ["At six."])
    assert (episode.steps[1].prompt[-1].role, episode.steps[1].prompt[-1].content) == ("tool", "6:00")


def test_a_context_joins_its_prompt_and_metadata_may_hold_the_tools(read):
    record = {"instruction": "When?", "context": "High tide is at six.", "response": "At six."}
    (step,) = read(record | {"metadata": json.dumps({"tools": TOOLS})})[0].steps
    assert (step.prompt[0].content, list(step.tools)) == ("When?\nHigh tide is at six.", TOOLS)


def test_a_template_that_shows_calls_but_no_schemas_is_refused():
    template = fitted(real_template("qwen2_5").replace("tool | tojson", "''"), calling(("tide", {})))
    with pytest.raises(UserError, match="does not show the tool schemas"):
        template.prompt([ASK], tuple(TOOLS))


def test_flat_parameters_become_an_object(read):
    parameters = {"port": {"type": "str", "description": "Where."}, "days": {"type": "List[int], optional"}}
    tools = json.dumps([{"name": "tide", "parameters": parameters}])
    (step,) = read({"query": QUESTION, "tools": tools, "answers": f"[{JSON}]"})[0].steps
    properties = {"port": {"type": "string", "description": "Where."}, "days": {"type": "array"}}
    assert step.tools[0]["function"]["parameters"] == {"type": "object", "properties": properties, "required": ["port"]}


@pytest.mark.parametrize("column", [TOOLS, None])
def test_schemas_in_the_system_prompt_stand_once_in_every_episode(read, column):
    system = f"Use these.\n<tools>\n{json.dumps(TOOLS)}\n</tools>"
    records = [{"messages": chat("sua", system, QUESTION, reply), "tools": column} for reply in (JSON, "Which day?")]
    for episode in read(*records):
        assert (episode.steps[0].prompt[0].content, list(episode.steps[0].tools)) == ("Use these.", TOOLS)
    assert read(chat("sua", system, QUESTION, "Action: tide Oban"))[0].steps[0].prompt[0].content == system


@pytest.mark.parametrize("content", [[{"type": "text", "text": "6"}, {"type": "text", "text": "7"}], "6\n7", "[6, 7]"])
def test_each_parallel_call_gets_its_own_result(read, content):
    (episode,) = read([*vercel(tool_calls=[TIDE, TIDE]), {"role": "tool", "content": content}, SIX])
    _, asked, *results = episode.steps[1].prompt
    assert [(one.tool_call_id, one.content) for one in results] == [(asked.tool_calls[i].id, "67"[i]) for i in (0, 1)]


TEMPLATES = ["qwen3_5_nothink", "qwen3_coder", "gemma4", "gptoss", "mistral_medium_3_5", "glm4moe", "olmo3_instruct"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_shows_all_of_a_schema_and_a_tools_whole_name_reads_back(name):
    stop = {"type": "object", "properties": {"harbour_code": {"type": "string"}, "next": {"$ref": "#/$defs/Stop"}}}
    properties = {"stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}}}
    properties["deck"] = {"anyOf": [{"type": "string", "enum": ["sundeck"]}, {"type": "null"}]}
    properties["seat"] = {"anyOf": [{"type": "string", "enum": ["aisle"]}, {"type": "integer"}]}
    parameters = {"type": "object", "properties": properties, "$defs": {"Stop": stop}}
    for tool in "harbour:tide", "Tide Height":
        tools = ({"type": "function", "function": {"name": tool, "parameters": parameters}},)
        reply = calling((tool, {"deck": "sundeck"}))
        template = fitted(real_template(name), reply)
        prompt = template.decode(template.prompt([ASK], tools))
        assert all(word in prompt for word in ("harbour_code", "sundeck", "aisle"))
        tokens, _ = template.reply(step_of([ASK], reply, tools))
        assert gist(ReplyParser(template).read_tokens(tokens, tools)[0]) == gist(reply)


def beginnings(**own):
    whole = {"messages": [*vercel(**call("tide", port="Oban")), {"role": "tool", "content": "6:00"}, SIX]}
    return [{"messages": whole["messages"][:2], "tools": TOOLS} | own, whole | {"tools": TOOLS, "id": "b"}]


@pytest.mark.parametrize(
    ("own", "kept"),
    [({"id": "a"}, 2), ({"id": "b", "tools": TOOLS[:1]}, 2), ({"id": "b"}, 1), ({"conversation_id": "a"}, 2)],
)
def test_a_record_that_begins_another_stays_if_it_has_its_own_id_or_tools(read, own, kept):
    assert len(read(*beginnings(**own))) == kept


@pytest.mark.parametrize(("own", "episodes"), [({"id": "b"}, 2), ({"id": "a"}, 1)], ids=["kept all", "kept none"])
def test_a_run_resumes_with_the_beginnings_that_its_release_kept(monkeypatch, capsys, own, episodes):
    log = beginnings(**own)
    command = f"--model {save_tooled('model', log[1:])} --data {write_records(Path('log.jsonl'), log)} --lam 0"
    with monkeypatch.context() as earlier:
        earlier.setattr(preparation, "conversation_key", id if episodes == 2 else lambda _: 0, raising=False)
        sft(f"{command} --batch-size 1")
    sft(f"{command} --batch-size 1 --resume --epochs 2")
    assert f"Resuming after update {episodes}" in capsys.readouterr().err

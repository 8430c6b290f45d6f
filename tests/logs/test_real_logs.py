"""Agents' own logs: tagged calls, other action markers, session files, traces and every form of schema."""

import json

import pytest
from support import ROOT
from support.reading import READERS, chat
from support.templates import real_template, tokenizer_for

from tpnll.agents.parsing import ReplyParser
from tpnll.episodes import Message, calling, step_of
from tpnll.logs.sources import with_tools
from tpnll.logs.trajectories import read_episodes
from tpnll.perturb import calls_of
from tpnll.tokens import Template

TIDE = '{"arguments": {"port": "Dunhaven"}, "name": "tide"}'
ACTIONS = {
    "thought_and_fence.jsonl": ["wc -l birds.txt", "echo finished"],
    "langfuse_responses.json": [TIDE, "At 06:40."],
    "langfuse_parts.json": [TIDE, "At 06:40."],
}
NOT_IN_AN_ACTION = {"observation_inside_reply.jsonl": "Observation", "think_act.jsonl": "Think:"}


def sample(data, name):
    example = READERS.get(name.partition("_")[0])
    return read_episodes(data / "more_logs" / name, reader=example and str(ROOT / "examples" / example))


def test_each_sample_has_its_tasks_steps_and_actions(data):
    for name, expected in json.loads((data / "more_logs/expected.json").read_text()).items():
        if "tasks" in expected:
            episodes = sample(data, name)
            assert [episode.task for episode in episodes] == expected["tasks"], name
            assert [len(episode.steps) for episode in episodes] == expected["steps"], name
    for name, actions in ACTIONS.items():
        assert sample(data, name)[0].actions == actions
    for name, text in NOT_IN_AN_ACTION.items():
        assert text not in str(sample(data, name)[0].actions)
    assert all("Observation" not in s.reply.content for s in sample(data, "observation_inside_reply.jsonl")[0].steps)
    assert sample(data, "additional_kwargs_calls.jsonl")[1].actions[0] == TIDE
    assert sample(data, "function_tags.jsonl")[0].steps[1].reply.tool_calls[0].name == "release_locker"


def test_tau2_has_its_policy_and_not_the_users_own_calls(data):
    policy = json.loads((data / "more_logs/tau2_policy.json").read_text())["info"]["environment_info"]["policy"]
    plain, with_calls = (sample(data, f"tau2_{name}.json")[0].steps[-1].prompt for name in ("policy", "user_tools"))
    assert (plain[0].role, plain[0].content) == ("system", policy)
    assert [sum(m.role == "tool" for m in prompt) for prompt in (plain, with_calls)] == [1, 1]


def test_no_step_follows_a_compaction(data):
    (episode,) = sample(data, "atif_compaction.json")
    assert len(episode.steps) == 1


def test_every_called_tool_is_offered_in_the_function_form(data):
    for path in (data / "more_logs/calls").iterdir():
        (episode, *_) = with_tools(read_episodes(path), None)
        schemas = {tool["function"]["name"]: tool["function"] for tool in episode.steps[0].tools}
        assert all(schema.keys() <= {"name", "description", "parameters", "strict"} for schema in schemas.values())
        (made, *_) = calls_of(episode.actions[0])
        assert made["arguments"].keys() <= schemas[made["name"]]["parameters"]["properties"].keys(), path.name


@pytest.mark.parametrize("reply", ["<execute>ls -l</execute>", "<command>ls -l</command>", "\nAct: ls -l"])
def test_other_markers(read, reply):
    assert read(chat("ua", "List the files.", f"I will look. {reply}"))[0].actions == ["ls -l"]


def test_what_answers_a_tagged_call_is_a_result(read):
    tagged = "Sure.\n<function=run>\n<parameter=line>ls</parameter>\n</function>"
    (episode,) = read(chat("uaua", "List the files.", tagged, "a.txt", "There is a.txt."))
    assert [message.role for message in episode.steps[1].prompt] == ["user", "assistant", "tool"]
    assert calls_of(episode.actions[0]) == [{"name": "run", "arguments": {"line": "ls"}}]


@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_5_nothink", "glm4_7"])
def test_a_tagged_value_reads_back_with_its_type(name):
    parser = ReplyParser(Template(tokenizer_for(real_template(name)), name, 10**6, {}))
    properties = {"a": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "b": {"enum": ["3.10"]}}
    parameters = {"properties": properties | {"c": {"$ref": "#/$defs/Plan"}}, "$defs": {"Plan": {"type": "string"}}}
    tools = ({"type": "function", "function": {"name": "f", "parameters": parameters | {"type": "object"}}},)
    made = calling(("f", {"a": None, "b": "3.10", "c": "12"}))
    tokens, _ = parser.template.reply(step_of([Message("user", "Go.")], made, tools))
    assert parser.read_tokens(tokens, tools)[0].action == made.action


def test_inspects_submit_call_comes_back_from_its_events(read):
    submit = {"role": "assistant", "id": "m", "content": "", "tool_calls": [{"id": "c", "function": "submit"}]}
    submit["tool_calls"][0]["arguments"] = {"answer": "42"}
    events = [{"event": "model", "output": {"choices": [{"message": submit}]}}]
    events.append({"event": "tool", "id": "c", "result": "42"})
    messages = [{"role": "user", "content": "Add them up."}, {"role": "assistant", "id": "m", "content": "42"}]
    (episode,) = read({"epoch": 1, "target": "42", "messages": messages, "events": events})
    assert calls_of(episode.actions[0]) == [{"name": "submit", "arguments": {"answer": "42"}}]


ASK, LS = "List the files.", {"command": "ls"}


def claude_events():
    def event(name, parent, role, content, reply=None, **more):
        message = {"role": role, "content": content, "id": reply}
        return {"type": role, "uuid": name, "parentUuid": parent, "sessionId": "s", "message": message} | more

    return [
        {"type": "summary", "summary": "Files", "leafUuid": "f"},
        event("m", None, "user", "<local-command-caveat>Ignore this.</local-command-caveat>", isMeta=True),
        event("a", "m", "user", ASK),
        event("undone", "a", "assistant", [{"type": "text", "text": "No."}], "r0"),
        event("b", "a", "assistant", [{"type": "text", "text": "Looking."}], "r1"),
        event("c", "b", "assistant", [{"type": "tool_use", "id": "t", "name": "shell", "input": LS}], "r1"),
        event("side", None, "user", "A subagent's task.", isSidechain=True),
        event("d", "c", "user", [{"type": "tool_result", "tool_use_id": "t", "content": "a.txt"}]),
        event("e", "d", "assistant", [{"type": "text", "text": "One file."}], "r2"),
        {"type": "system", "subtype": "compact_boundary", "uuid": "x", "logicalParentUuid": "e", "sessionId": "s"},
        event("f", "x", "assistant", [{"type": "text", "text": "After the summary."}], "r3"),
    ]


def codex_events():
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    items = [message("user", "<environment_context>here</environment_context>"), message("user", ASK)]
    items.append({"type": "function_call", "name": "shell", "arguments": json.dumps(LS), "call_id": "t"})
    items += [{"type": "function_call_output", "call_id": "t", "output": "a.txt"}, message("assistant", "One file.")]
    return [
        {"type": "session_meta", "payload": {"id": "s"}},
        *({"type": "response_item", "payload": item} for item in items),
        {"type": "event_msg", "payload": {"type": "agent_message", "message": "One file."}},
        {"type": "compacted", "payload": {"message": "A summary."}},
        {"type": "response_item", "payload": message("assistant", "After the summary.")},
    ]


def gemini_events():
    result = [{"functionResponse": {"id": "t", "name": "shell", "response": {"output": "a.txt"}}}]
    reply = {"id": "b", "type": "gemini", "content": ""}
    return [
        {"sessionId": "s", "projectHash": "p"},
        {"id": "0", "type": "user", "content": "/stats"},
        {"id": "a", "type": "user", "content": [{"text": ASK}]},
        reply,
        reply | {"toolCalls": [{"id": "t", "name": "shell", "args": LS, "result": result}]},
        {"id": "undone", "type": "gemini", "content": "No."},
        {"$rewindTo": "undone"},
        {"id": "c", "type": "gemini", "content": "One file."},
    ]


@pytest.mark.parametrize("events", [claude_events, codex_events, gemini_events])
def test_a_coding_agents_session_is_one_episode(read, events):
    (episode,) = read(*events())
    assert (episode.task, episode.actions) == (ASK, [calling(("shell", LS)).action, "One file."])
    assert "a.txt" in episode.steps[1].prompt[-1].content and episode.steps[1].prompt[-1].role == "tool"

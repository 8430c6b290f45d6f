"""Today's logs: the APIs' own messages, replies in several messages, shared text, --reader and --action-pattern."""

import csv
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from support.reading import READERS, chat, texts

from tpnll.cli import UserError
from tpnll.episodes import agent_turn, split_thought
from tpnll.logs.trajectories import read_episodes
from tpnll.swaps.dialogues import without_thought
from tpnll.swaps.pools import read_pool


def test_every_sample_log_is_read_as_expected_or_sent_to_a_reader(data):
    for name, expected in json.loads((data / "logs/expected.json").read_text()).items():
        reader = None
        if expected["read_by"] == "--reader":
            for skip_bad in False, True:
                with pytest.raises(UserError, match="--reader"):
                    read_episodes(data / "logs" / name, skip_bad=skip_bad)
            if not (example := READERS.get(name.partition("_")[0])):
                continue
            reader = str(ROOT / "examples" / example)
        episodes = read_episodes(data / "logs" / name, reader=reader)
        assert [episode.task for episode in episodes] == expected["tasks"], name
        assert [len(episode.steps) for episode in episodes] == expected["steps"], name
        first_calls = (episode.steps[0].reply.tool_calls for episode in episodes)
        assert [calls[0].name if calls else None for calls in first_calls] == expected["first_tools"], name


# One episode in each API's own shape: a thought, a text and two calls, whose results come in the other order.

ASK, SYSTEM, DONE = "Find the red lamp.", "Run a shop.", "It is in the attic."
PARAMETERS = {"type": "object", "properties": {"what": {"type": "string"}}}
FIND, WAIT = {"name": "find", "parameters": PARAMETERS}, {"name": "wait", "parameters": {"type": "object"}}
LAMP, FOUND, WAITED = {"what": "lamp"}, '{"in": "attic"}', '{"ok": 1}'
OPENING, CLOSING = chat("su", SYSTEM, ASK), chat("a", DONE)
CALLS = [{"id": "a", "name": "find", "arguments": LAMP}, {"id": "b", "name": "wait", "arguments": {}}]
RESULTS = [{"role": "tool", "tool_call_id": i, "content": text} for i, text in (("b", WAITED), ("a", FOUND))]
REPLY = {"role": "assistant", "reasoning_content": "Hm.", "content": "One moment.", "tool_calls": CALLS}
PLAIN = {"messages": [*OPENING, REPLY, *RESULTS, *CLOSING], "tools": [FIND, WAIT]}
ITEMS = [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "x"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "find", "arguments": json.dumps(LAMP)},
    {"type": "function_call", "id": "fc_2", "call_id": "b", "name": "wait", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "b", "output": WAITED},
    {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": FOUND}]},
]
LANGCHAIN = [
    ("System", {"content": SYSTEM}),
    ("Human", {"content": ASK}),
    (
        "AI",
        {
            "content": [{"type": "text", "text": "One moment."}, {"type": "tool_use", "id": "a", "name": "find"}],
            "additional_kwargs": {"reasoning_content": "Hm."},
            "tool_calls": [{"id": c["id"], "name": c["name"], "args": c["arguments"]} for c in CALLS],
        },
    ),
    *(("Tool", {"content": result["content"], "tool_call_id": result["tool_call_id"]}) for result in RESULTS),
    ("AI", {"content": DONE}),
]
TAGGED = "".join(f"\n<tool_call>\n{ {'name': c['name'], 'arguments': c['arguments']} }\n</tool_call>" for c in CALLS)
SHAPES = {
    "chat completion": PLAIN | {"messages": PLAIN["messages"][:-1], "response": {"choices": [{"message": CLOSING[0]}]}},
    "responses": {"instructions": SYSTEM, "input": [OPENING[1], *ITEMS], "output": CLOSING, "tools": [FIND, WAIT]},
    "responses request": {
        "request": {"instructions": SYSTEM, "input": ASK, "tools": [FIND, WAIT]},
        "response": {"output": ITEMS + CLOSING},
    },
    "gemini": {
        "config": {
            "system_instruction": SYSTEM,
            "tools": [{"function_declarations": [FIND, WAIT | {"parameters": {"type": "OBJECT", "enum": None}}]}],
        },
        "contents": [
            {"parts": [{"text": ASK, "function_call": None}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Hm.", "thought": True},
                    {"text": "One moment."},
                    {"functionCall": {"name": "find", "args": LAMP}, "thoughtSignature": "x"},
                    {"function_call": {"name": "wait"}},
                ],
            },
            {
                "role": "user",
                "parts": [
                    {"functionResponse": {"name": "wait", "response": json.loads(WAITED)}},
                    {"functionResponse": {"name": "find", "response": json.loads(FOUND)}},
                ],
            },
        ],
        "candidates": [{"content": {"role": "model", "parts": [{"text": DONE}]}}],
    },
    "bedrock": {
        "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
        "messages": [
            *chat("u", [{"text": ASK}]),
            *chat(
                "au",
                [
                    {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
                    {"text": "One moment."},
                    *({"toolUse": {"toolUseId": c["id"], "name": c["name"], "input": c["arguments"]}} for c in CALLS),
                ],
                [
                    {"toolResult": {"toolUseId": "b", "content": [{"text": WAITED}]}},
                    {"toolResult": {"toolUseId": "a", "content": [{"json": json.loads(FOUND)}]}},
                ],
            ),
        ],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": t["name"], "inputSchema": {"json": t["parameters"]}}} for t in (FIND, WAIT)]
        },
        "output": {"message": {"role": "assistant", "content": [{"text": DONE}]}},
    },
    "langchain": PLAIN | {"messages": [fields | {"type": kind.lower()} for kind, fields in LANGCHAIN]},
    "langchain dicts": PLAIN | {"messages": [{"type": kind.lower(), "data": fields} for kind, fields in LANGCHAIN]},
    "langchain dumpd": PLAIN
    | {"messages": [{"type": "constructor", "id": ["x", f"{kind}Message"], "kwargs": f} for kind, f in LANGCHAIN]},
    "inspect": {
        "eval": {"task": "shop"},
        "samples": [
            {
                "epoch": 1,
                "target": "attic",
                "messages": [
                    *chat("su", "attachment://s", ASK),
                    {
                        "role": "assistant",
                        "content": [{"type": "reasoning", "reasoning": "Hm."}, {"type": "text", "text": "One moment."}],
                        "tool_calls": [
                            {"id": c["id"], "function": c["name"], "arguments": c["arguments"]} for c in CALLS
                        ],
                    },
                    *RESULTS,
                    *CLOSING,
                ],
                "attachments": {"s": SYSTEM},
                "events": [{"event": "model", "tools": [FIND | {"options": None}, WAIT]}],
            }
        ],
    },
    "atif": {
        "schema_version": "ATIF-v1.6",
        "agent": {"tool_definitions": [FIND, WAIT]},
        "steps": [
            {"source": "system", "message": SYSTEM},
            {"source": "user", "message": [{"type": "text", "text": ASK}]},
            {
                "source": "agent",
                "message": "One moment.",
                "reasoning_content": "Hm.",
                "tool_calls": [
                    {"tool_call_id": c["id"], "function_name": c["name"], "arguments": c["arguments"]} for c in CALLS
                ],
                "observation": {
                    "results": [{"source_call_id": r["tool_call_id"], "content": r["content"]} for r in RESULTS]
                },
            },
            {"source": "agent", "message": DONE},
        ],
    },
    "a message for each part": {
        "available_tools": [FIND, WAIT],
        "messages": [
            *OPENING,
            {"role": "assistant", "thinking": "Hm.", "content": None},
            *chat("a", "One moment."),
            *({"role": "tool_call", "content": json.dumps(call | {"id": None})} for call in CALLS),
            {"role": "function", "name": "wait", "content": WAITED},
            {"role": "function", "name": "find", "content": FOUND},
            *CLOSING,
        ],
    },
    "hermes": PLAIN
    | {
        "messages": OPENING
        + chat(
            "aua",
            f"<think>Hm.</think>One moment.{TAGGED}",
            f"<tool_response>\n{FOUND}\n</tool_response>\n<tool_response>{WAITED}</tool_response>",
            DONE,
        )
    },
    "labels beside it": {"question": ASK, "answer": "attic", "rollout": PLAIN["messages"], "tools": [FIND, WAIT]},
}


def assert_is_the_plain_episode(episode):
    first, last = episode.steps
    results = {message.tool_call_id: message.content for message in last.prompt[3:]}
    calls = [(call.name, json.loads(call.arguments), results.pop(call.id)) for call in first.reply.tool_calls]
    assert calls == [("find", LAMP, FOUND), ("wait", {}, WAITED)] and not results
    assert [text.strip() for text in split_thought(first.reply.content)] == ["Hm.", "One moment."]
    assert [message.plain() for message in (*first.prompt, last.reply)] == OPENING + CLOSING
    assert [tool["function"] for tool in first.tools] == [FIND, WAIT] and episode.task == ASK


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_episode(read, shape):
    assert_is_the_plain_episode(*read(SHAPES[shape]))


@pytest.mark.parametrize(("delimiter", "written"), [(",", json.dumps), (";", json.dumps), ("\t", repr)])
def test_a_table_with_a_column_of_messages(tmp_path, delimiter, written):
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [
            ["Our runs"],
            ["Messages", "tools", "answer"],
            [],
            [written(PLAIN["messages"]), written(PLAIN["tools"]), ""],
        ]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert_is_the_plain_episode(*read_episodes(tmp_path))
    (tmp_path / "a.csv").write_text(f"id,messages\n1,{json.dumps(OPENING + CLOSING)}\n")
    with pytest.raises(UserError, match=r"a\.csv line 2: .*quote"):
        read_episodes(tmp_path)


def test_arrows_padding_reaches_no_argument_and_no_schema(tmp_path, read):
    other = {
        "name": "find",
        "parameters": {"type": "object", "properties": {"when": {"type": "string", "enum": ["a"]}}},
    }
    calling = REPLY | {"tool_calls": [{"id": "a", "name": "find", "arguments": {"when": "a"}}]}
    table = pa.Table.from_pylist([PLAIN, {"messages": [*OPENING, calling], "tools": [other]}])
    pq.write_table(table, tmp_path / "a.parquet")
    for episodes in read_episodes(tmp_path / "a.parquet"), read(*table.to_pylist()):
        assert_is_the_plain_episode(episodes[0])
    meant = [*OPENING, REPLY | {"tool_calls": [{"name": "find", "arguments": {"what": None}}]}]
    assert read(meant)[0].steps[0].reply.tool_calls[0].arguments == '{"what": null}'


@pytest.mark.parametrize("key", ["answer", "output", "response"])
def test_a_label_beside_a_conversation_is_no_step(read, key):
    [episode] = read({"messages": chat("uau", ASK, "<action>look</action>", "A lamp."), key: "found"})
    assert episode.actions == ["look"]


def test_tags_stay_text_if_they_were_played_as_text(read, capsys):
    [episode] = read({"messages": chat("ua", ASK, TAGGED), "format": 1, "game": "a"})
    assert episode.actions == [TAGGED.strip()] and "stays text" in capsys.readouterr().err


def test_a_log_of_growing_requests_counts_each_step_once(read, capsys):
    assert len(read(PLAIN, PLAIN)) == 2 and "only begin" not in capsys.readouterr().err
    [episode], [whole] = read(PLAIN | {"messages": PLAIN["messages"][:3]}, PLAIN), read(PLAIN)
    assert episode.actions == whole.actions and "1 record(s) only begin" in capsys.readouterr().err


def test_replies_whose_observations_were_not_logged_stay_apart(read):
    assert read(chat("uaa", ASK, "Action: look", "Action: go"))[0].actions == ["look", "go"]
    assert read(f"Task: {ASK}\n> look\n> go\nGone.")[0].actions == ["look", "go"]
    assert len(read([*OPENING, REPLY, *CLOSING])[0].steps) == 2
    assert read(chat("uaa", ASK, "Thought: hm", "Action: go"))[0].actions == ["go"]


@pytest.mark.parametrize(
    "marker",
    ["**Action**: {}", "**Action:** `{}`", "### Action\n{}", "- __Action 2__:\n```sh\n{}\n```", "Action: `{}`"],
)
def test_markers_in_markdown(read, marker):
    text = "**Thought:** Action items come later.\n### Action plan\nLook.\n" + marker.format("ls *")
    assert agent_turn(text).action == without_thought(agent_turn(text)).action == "ls *"
    assert "Look." not in without_thought(agent_turn(text)).content
    [episode] = read({"text": f"Task: {ASK}\n{text}\n**Observation:** a\n{text}"})
    assert episode.actions == ["ls *", "ls *"]


def test_action_pattern(read, capsys):
    record = chat("uaua", ASK, "Not <run>rm</run>, but <run>ls</run>.", "a", "I give up")
    [episode] = read(record, action_pattern="<run>(.+?)</run>")
    assert episode.actions == ["ls", "I give up"] and "does not match a reply" in capsys.readouterr().err
    bare = without_thought(episode.steps[0].reply)
    assert (bare.content, bare.action) == ("<run>ls</run>", "ls")
    for pattern, message in ("(", "--action-pattern is not a regular"), ("Act: (.+)", "matches no reply"):
        with pytest.raises(UserError, match=message):
            read(record, action_pattern=pattern)


def test_a_swe_agent_run_with_a_demonstration_and_no_tools(read):
    issue = "<issue>\nIt breaks.\n\nAlways.\n</issue>\nYour task is to fix /src so that the <issue> is resolved."
    history = chat("uaua", "Task: show how.", "```\nopen\n```", issue, "Not\n```\nrm\n```\nbut\n```bash\nls\n```")
    history[:2] = [turn | {"is_demo": True} for turn in history[:2]]
    [episode] = read({"trajectory": [], "history": history})
    assert (episode.task, episode.actions) == ("It breaks.\n\nAlways.", ["ls"])


# Shared text

FRAMES = [
    "{}",
    "Be careful.\n\n{}\n\nYour task is to edit as little as you can.",
    "Next problem: {}",
    "Task: {}\nReply in one word.",
    "Task: {}\nObservation: room NUMBER",
    "The code is in /src/NUMBER.\n<issue>\n{}\n</issue>\nWork in /src/NUMBER.",
    "Solve <job>{}</job> now.",
    "You are a careful and thorough agent. {}",
]
lines = st.lists(st.sampled_from(["fix a", "é 蘋果", "x = 1", "(b+)*"]), min_size=1, max_size=3)


@given(tasks=st.lists(lines, min_size=2, max_size=4), frame=st.sampled_from(FRAMES), demo=st.booleans())
def test_the_task_is_what_differs_and_shared_turns_are_not_trained(read, tasks, frame, demo):
    tasks = ["\n".join(f"{i} {line} {i}" for line in task) for i, task in enumerate(tasks)]
    shown = chat("uaua", "How many pears?" if frame == "{}" else "Question: How many pears?", "tally", "3", "answer 3")

    def written(i, task):
        return shown * demo + chat("uaua", frame.replace("NUMBER", "n" * (i + 1)).format(task), "look", "Dark.", "go")

    episodes = read(*(written(i, task) for i, task in enumerate(tasks)))
    assert [(episode.task, episode.actions) for episode in episodes] == [(task, ["look", "go"]) for task in tasks]
    assert texts(episodes[0].with_task("§")) == [turn["content"] for turn in written(0, "§")]


@pytest.mark.parametrize(
    "openings",
    [
        ["Task: dig.\nYou see a spade.", "Task: sow.\nYou see a seed."],
        ["Task: dig.\nA shed.", "Task: dig.\nA yard.", "Task: sow.\nA field."],
        ["Task: dig.\nA shed.", "Task: sow.\nA shed.", "Task: mow.\nA field."],
    ],
)
def test_what_the_agent_sees_does_not_join_the_task(read, openings):
    episodes = read(*(chat("ua", opening, "go") for opening in openings))
    assert [episode.task for episode in episodes] == [opening[6:10] for opening in openings]


@pytest.mark.parametrize("ending", ["Now solve it.", "Your task is to solve it.", "Your task is to solve the <issue>."])
def test_a_marker_inside_one_task_is_part_of_it(read, ending):
    tasks = ["It is slow.", "It breaks.\nGoal: no crash.\nThanks", "It leaks."]
    episodes = read(*(chat("ua", f"Read this.\n<issue>\n{task}\n</issue>\n{ending}", "ls") for task in tasks))
    assert [episode.task for episode in episodes] == tasks


def test_rollouts_and_steps_of_one_task_keep_it(read):
    rollouts = [chat("uaua", "Task: dig.", action, f"Did {action}.", "stop") for action in ("look", "go")]
    for seen in "{}.", "Observation: {}.":
        lucky = [chat("uaua", "Task: dig.", "look", seen.format(thing), "stop") for thing in ("Gold", "Mud")]
        assert [(e.task, len(e.steps)) for e in read(*lucky)] == [("dig.", 2)] * 2
    assert [e.task for e in read(*(chat("ua", f"Task: dig.\nYou see {thing}.", "go") for thing in "ab"))] == [
        "dig."
    ] * 2
    steps = [{"step": i, "prompt": f"Task: dig.\nRoom {i}.", "response": "go"} for i in range(3)]
    assert [(e.task, len(e.steps)) for e in read(*rollouts) + read(*steps)] == [("dig.", 2), ("dig.", 2), ("dig.", 3)]


# --reader


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys\nsys.exit(0)", "SystemExit.*line 2"),
        ("def read(path):\n    yield {}['a']", r"a\.log: .*KeyError.*line 2"),
        ("def read(path):\n    yield [1]", r"a\.log episode 1: .*yielded \[1\]"),
        ("def read(path):\n    yield {'messages': [path]}", "not JSON serializable"),
        ("def read(path):\n    return []", "no episode"),
        ("x = 1", "no function `read`"),
    ],
)
def test_a_readers_faults_name_their_place(tmp_path, code, message):
    (tmp_path / "reader.py").write_text(code)
    (tmp_path / "a.log").write_text("")
    with pytest.raises(UserError, match=message):
        read_episodes(tmp_path / "a.log", reader=str(tmp_path / "reader.py"))


def test_a_reader_gets_each_file_and_prints_to_stderr(tmp_path, capsys):
    (logs := tmp_path / "logs").mkdir()
    for name in "a.log", "b.bin":
        (logs / name).write_text(f"Please find {name} now.")
    (tmp_path / "reader.py").write_text(
        "def read(path):\n    print('hi')\n"
        "    messages = [{'role': 'user', 'content': path.read_text()}, {'role': 'ai', 'content': 'go'}]\n"
        "    yield {'task': f'find {path.name}', 'messages': messages}"
    )
    episodes = read_episodes(logs, reader=str(tmp_path / "reader.py"))
    assert [(e.name, e.task) for e in episodes] == [
        ("a.log episode 1", "find a.log"),
        ("b.bin episode 1", "find b.bin"),
    ]
    assert capsys.readouterr() == ("", "hi\nhi\n")


def test_the_example_reads_opentelemetrys_own_conventions(tmp_path):
    def span(start, messages, reply):
        values = {"input.messages": messages, "output.messages": [reply], "tool.definitions": [FIND, WAIT]}
        values |= {"system_instructions": [{"type": "text", "content": SYSTEM}]}
        values = {key: json.dumps(value) for key, value in values.items()} | {"operation.name": "chat"}
        attributes = [{"key": f"gen_ai.{key}", "value": {"stringValue": value}} for key, value in values.items()]
        return {"traceId": "t", "startTimeUnixNano": start, "attributes": attributes}

    ask, done = (
        {"role": r, "parts": [{"type": "text", "content": t}]} for r, t in (("user", ASK), ("assistant", DONE))
    )
    parts = [{"type": "reasoning", "content": "Hm."}, {"type": "text", "content": "One moment."}]
    reply = {"role": "assistant", "parts": parts + [call | {"type": "tool_call"} for call in CALLS]}
    parts = [{"type": "tool_call_response", "id": r["tool_call_id"], "response": r["content"]} for r in RESULTS]
    spans = [span("10", [ask, reply, {"role": "tool", "parts": parts}], done), span("9", [ask], reply)]
    (tmp_path / "a.json").write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}))
    assert_is_the_plain_episode(*read_episodes(tmp_path, reader=str(ROOT / "examples/read_opentelemetry.py")))


@pytest.mark.parametrize(
    "record",
    [
        {"input": [*OPENING, {"type": "web_search_call", "id": "w"}], "output": CLOSING},
        {"input": ITEMS[-1:], "output": CLOSING, "previous_response_id": "r"},
        {"traceId": "t", "input": '{"what": "lamp"}', "output": FOUND},
        {"contents": [{"parts": [{"inlineData": {}}]}]},
    ],
)
def test_what_is_not_understood_names_the_flag(read, record):
    with pytest.raises(UserError, match=re.escape("--reader FILE.py")):
        read(record)


@pytest.mark.parametrize("first", ["[urgent] mend the roof", "{name} wants tea", "[1] dig"])
def test_a_pools_first_task_may_start_with_a_bracket(tmp_path, first):
    (tmp_path / "pool.txt").write_text(f"{first}\nsow\n")
    assert read_pool(str(tmp_path / "pool.txt")) == [first, "sow"]
    (tmp_path / "pool.txt").write_text(json.dumps([first, "sow"], indent=1))
    assert read_pool(str(tmp_path / "pool.txt")) == [first, "sow"]

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.reading import chat, texts

from tpnll.cli import UserError
from tpnll.logs.formats.tools import tool_schemas
from tpnll.logs.trajectories import read_episodes

TASK, OTHER = "heat some egg and put it in fridge.", "put a mug in sinkbasin."
ROOM = "You are in the middle of a room.\nYour task is to: "


CLEAN = chat("uaua", ROOM + TASK, "go to fridge 1", "It is closed.", "open fridge 1")


def labelled(episode, label):
    return [m.content[start:end] for m in episode.steps[-1].conversation for start, end, _ in m.spans_of(label)]


def test_public_samples(data):
    for name, expected in json.loads((data / "formats" / "expected.json").read_text()).items():
        if "episodes" not in expected:
            with pytest.raises(UserError, match="no actions"):
                read_episodes(data / "formats" / name)
            continue
        episodes = read_episodes(data / "formats" / name)
        first, steps = episodes[0], [step for episode in episodes for step in episode.steps]
        assert (len(episodes), len(steps)) == (expected["episodes"], expected["agent_steps"]), name
        assert (first.task, first.actions[0]) == (expected["first_task"], expected["first_action"]), name
        assert all(any(message.spans_of("task") for message in step.prompt) for step in steps), name
        if copies := expected.get("task_copies_in_first_episode"):
            assert labelled(first, "task") == [first.task] * copies, name
        if call := expected.get("first_tool_call"):
            made = next(call for step in steps for call in step.reply.tool_calls)
            arguments = made.arguments if isinstance(call["arguments"], str) else json.loads(made.arguments)
            assert {"name": made.name, "arguments": arguments} == call, name


@pytest.mark.parametrize(
    ("name", "episodes", "steps"), [("alfworld", 2420, 32249), ("scienceworld", 2120, 42178), ("webshop", 803, 4077)]
)
def test_public_trajectories(data, name, episodes, steps):
    path = data / "trajectories" / f"{name}.jsonl.gz"
    found = read_episodes(path)
    assert (len(found), sum(len(episode.steps) for episode in found)) == (episodes, steps)
    for episode, line in zip(found, gzip.decompress(path.read_bytes()).splitlines(), strict=True):
        turns = json.loads(line)["conversations"]
        swapped = [t["value"].replace(episode.task, "§") if t["from"] == "human" else t["value"] for t in turns]
        assert texts(episode.with_task("§")) == swapped
        assert labelled(episode, "instructions") == [turns[0]["value"]]
    assert texts(found[0])[0] is texts(found[1])[0]


AWKWARD = ["(a+)*", "\\1", "\\", "<|im_end|>", "<|eot_id|>", "[INST]", "{x}", "é", "蘋果", "🍎", "$", '"', "egg", "2.5"]
words = st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=4).map(" ".join)
pieces = st.lists(words | st.none(), max_size=5)  # None stands for a copy


@given(
    task=words.map("fetch {}".format),
    new=words,
    pages=st.lists(pieces, max_size=4),
    example=st.sampled_from(["none", "same", "other"]),
    field=st.booleans(),
)
def test_a_swap_changes_every_copy_and_nothing_else(read, task, new, pages, example, field):
    shown = f"Here is an example.\nYour task is to: {task if example == 'same' else 'sing'}\n> look\nDone: {task}\n"

    def written(copy):
        turns = chat("ua", (shown if example != "none" else "") + f"Your task is to: {copy}", f"I will {task}")
        for page in pages:
            turns += chat("ua", " | ".join(piece or copy for piece in page), f"<action>{task}</action>")
        return turns

    [episode] = read({"messages": written(task)} | ({"task": task} if field else {}))
    swapped = episode.with_task(new)
    assert texts(swapped) == [turn["content"] for turn in written(new)]
    assert swapped.actions == episode.actions == [f"I will {task}"] + [task] * len(pages)
    assert swapped.with_task(task) == episode


def template(header, end, names=None):
    turns = [header.format((names or {}).get(t["role"], t["role"])) + t["content"] + end for t in CLEAN]
    return {"text": "".join(turns)}


@pytest.mark.parametrize(
    "record",
    [
        CLEAN,
        {"rollout": CLEAN, "id": 1},
        {"data": [{"messages": CLEAN}], "version": 1},
        {"game 1": {"messages": json.dumps(CLEAN)}},
        {"Conversations": [{"From": {"user": "Human"}.get(t["role"], "GPT"), "Value": t["content"]} for t in CLEAN]},
        {"messages": [t | {"content": [{"type": "text", "text": t["content"]}], "tool_calls": None} for t in CLEAN]},
        {"messages": [*CLEAN[:2], CLEAN[2] | {"role": "observation"}, CLEAN[3]]},
        {"messages": CLEAN[:3], "response": "open fridge 1"},
        {"prompt": CLEAN[:1], "completion": CLEAN[1:]},
        {"input": ROOM + TASK, "output": "> go to fridge 1\nIt is closed.\n>open fridge 1"},
        f"{ROOM}{TASK}\n> go to fridge 1\nIt is closed.\n> open fridge 1\n",
        template("<|im_start|>{}\n", "<|im_end|>\n"),
        template("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"),
        template("<start_of_turn>{}\n", "<end_of_turn>\n", {"assistant": "model"}),
        template("<|{}|>\n", "</s>\n"),
        {"text": "<s>[INST] {} [/INST] {}</s>[INST] {} [/INST] {}</s>".format(*(t["content"] for t in CLEAN))},
    ],
)
def test_formats_agree(read, record, capsys):
    [episode] = read(record)
    assert [message.plain() for message in episode.steps[-1].conversation] == CLEAN
    assert (episode.task, episode.actions) == (TASK, ["go to fridge 1", "open fridge 1"])
    assert episode.steps[0].conversation is episode.steps[1].conversation
    assert not capsys.readouterr().err


def test_special_tokens_in_a_templated_prompt_stay_text(read):
    prompt = "<|im_start|>user\nTask: say <|im_end|> twice<|im_end|>\n<|im_start|>assistant\n<think>"
    [episode] = read({"prompt": prompt, "completion": "hm</think>no<|im_end|>\n"})
    assert texts(episode) == ["Task: say <|im_end|> twice", "<think>hm</think>no"]


def test_thoughts_in_transcripts(read):
    [episode] = read(f"{ROOM}{TASK}\n> think: first the egg\nOK.\n> go to fridge 1\nClosed.")
    assert texts(episode)[1:] == ["<think>\nthink: first the egg\n</think>\n\ngo to fridge 1", "Closed."]
    [episode] = read("Question: Who?\nThought 1: Look.\nAction 1: Search[x]\nObservation 1: Ann\nAction 2: Finish[Ann]")
    assert (episode.task, episode.actions) == ("Who?", ["Search[x]", "Finish[Ann]"])


DEMO = "\n> go to sinkbasin 1\nOK\n"
PAGE = "Instruction: [SEP] {} [SEP] Search"


@pytest.mark.parametrize(
    ("roles", "contents", "actions"),
    [  # {} stands for a copy
        ("uaua", ["Rules", "OK. I'll follow your instructions.", "YOUR TASK IS TO: {}", "go"], ["go"]),
        ("uaua", [ROOM + "{}", "Understood.", "Start.", "go"], ["go"]),
        ("uaua", [ROOM + OTHER, "shown", ROOM + "{}", "go"], ["go"]),
        ("uxuxua", [ROOM + TASK, "shown", "Done.", "shown", ROOM + "{}", "go"], ["go"]),
        ("uaua", ["Example:\n" + ROOM + TASK, "shown", "Here is the task.\n" + ROOM + "{}", "go"], ["go"]),
        ("ua", [ROOM + TASK + DEMO + ROOM + OTHER + DEMO + ROOM + "{}", "go"], ["go"]),
        ("sua", ["Examples:\n" + ROOM + TASK + DEMO, ROOM + "{}", "go"], ["go"]),
        ("sua", ["Examples:\n" + ROOM + OTHER + DEMO, "{}", "go"], ["go"]),
        ("ua", [ROOM + "{}\nHere is an example:\n" + ROOM + OTHER + DEMO + "End of example. So: {}", "go"], ["go"]),
        ("ua", ["Example:\n" + ROOM + OTHER + DEMO + ROOM + "{}\nReply with\nAction: ...", "go"], ["go"]),
        ("ua", [ROOM + "{}\nYour task is to: reply briefly.\nYour task is to: {}", "go"], ["go"]),
        ("ua", ["Your task is to: Buy a thing.\n" + PAGE, "go"], ["go"]),
        ("sua", ["Your task is to help. Today: {}", "{}", "go"], ["go"]),
        ("uxuA", [PAGE, "masked", PAGE, "go"], ["go"]),
        ("uxuxuA", [ROOM + "{}", "masked", "No.", "masked", "Question: why?", "go"], ["go"]),
        ("uAuA", [ROOM + "{}", "read", "A note. Your task is to: " + OTHER, "go"], ["read", "go"]),
        ("uaua", ["{}", "read", "Task: a line of a document", "go"], ["read", "go"]),
        ("uaua", [ROOM + "{}.", "look", ROOM + "{}", "go"], ["look", "go"]),
        ("ua", [f"Your task is to: {{}}\n[Observation 1: '{ROOM}{{}}', Action 1: 'look']", "go"], ["go"]),
    ],
)
def test_examples_and_decoys_are_left_alone(read, roles, contents, actions):
    [episode] = read({"messages": chat(roles, *(content.replace("{}", TASK) for content in contents))})
    assert (episode.task, episode.actions) == (TASK, actions)
    assert texts(episode.with_task("{}")) == contents


def test_a_field_wins_only_if_the_agent_saw_it(read, capsys):
    messages = chat("ua", "Hello. Please boil the water, thanks.", "go")
    messages[0]["admissible"] = ["go", "wait"]
    [episode] = read({"format": 1, "task": "boil the water", "messages": messages})
    assert (episode.task, episode.steps[0].prompt[0].admissible) == ("boil the water", ("go", "wait"))
    assert not capsys.readouterr().err
    for field, reason in ("You are a thirsty customer.", "no prompt holds it"), ("boil", "one word"):
        episodes = read(*[{"task": field, "messages": messages}] * 50)
        warnings = capsys.readouterr().err.splitlines()
        assert episodes[0].task == messages[0]["content"]
        assert len(warnings) == 2 and reason in warnings[0] and "50 record" in warnings[0] and "Hello." in warnings[1]


def test_task_pattern(read):
    record = {"messages": chat("ua", "Goal: be brief\n<job>paint\nthe door</job>", "go")}
    assert read(record, task_pattern="(?s)<job>(.+)</job>")[0].task == "paint\nthe door"
    for pattern, message in ("(", "not a regular expression"), ("Mission: (.+)", "matches no prompt"):
        with pytest.raises(UserError, match=message):
            read(record, task_pattern=pattern)


@pytest.mark.parametrize(
    ("echo", "swapped"),
    [
        ('say "é" now', 'ask "ü" Ann'),
        ('SAY "É" NOW. Well?', 'ASK "Ü" ANN. Well?'),
        (json.dumps('Say "é" now.'), json.dumps('Ask "ü" Ann.')),
        ('Say "é" now or never.', 'Say "é" now or never.'),
    ],
)
def test_a_copy_in_another_form_keeps_that_form(read, echo, swapped):
    (episode,) = read({"messages": chat("uaua", 'Say "é" now.', "look", echo, "go")})
    assert texts(episode.with_task('Ask "ü" Ann.'))[2] == swapped
    assert episode.with_task(episode.task) == episode


def test_a_task_retyped_on_one_page_is_reported(read, capsys):
    read({"messages": chat("uAuA", PAGE.format("men’s shoes"), "search", PAGE.format("men's shoes"), "buy")})
    assert "another text than the task" in capsys.readouterr().err


def test_regions(read):
    window = {
        "instructions": [f"You are an agent. Your task is to: {TASK}\n", "Now it's your turn."],
        "history": ["Prior to this step: look\n"],
        "observation": ["You are now at step 2 and your current observation is: Dark.\n"],
        "admissible": ["Your admissible actions are: [go]\n"],
    }
    prompt = "".join(parts[0] for parts in window.values()) + window["instructions"][1]
    [episode] = read({"prompt": prompt, "response": "go"})
    assert {label: labelled(episode, label) for label in window} == window
    preamble = f"Rules.\nHere is an example.\n{ROOM}{OTHER}{DEMO}Here is the task.\n"
    [episode] = read({"prompt": preamble + ROOM + TASK, "response": "go"})
    assert labelled(episode, "instructions") == [preamble]


def test_no_region_ends_inside_a_copy(read):
    task = "say Prior to this step twice"
    [episode] = read({"prompt": f"Your task is to: {task}\nYour current observation is: x", "response": "go"})
    assert labelled(episode, "history")[0].startswith(task)


def test_rows_are_joined_by_id_number_and_task(read):
    def rows(*keys):
        return [{"env_id": id, "step": n, "prompt": ROOM + task, "action": f"{id}{n}"} for id, n, task in keys]

    episodes = read(*rows(("a", 1, TASK), ("b", 0, TASK), ("a", 0, TASK), ("a", 0, TASK), ("b", 1, OTHER)))
    assert [episode.actions for episode in episodes] == [["a0", "a1"], ["b0"], ["a0"], ["b1"]]
    episodes = read(*rows((None, 2, TASK), (None, 3, TASK), (None, 1, TASK), (None, None, TASK)))
    assert [len(episode.steps) for episode in episodes] == [2, 1, 1]


def test_tool_calls(read):
    calls = [{"name": "find", "arguments": {"q": "é"}}, {"name": "wait"}]
    schema = {"name": "find", "parameters": {"type": "object"}}
    wrapped = [{"id": f"id{i}", "type": "function", "function": call} for i, call in enumerate(calls)]
    uses = [
        {"type": "tool_use", "id": f"id{i}", "name": c["name"], "input": c.get("arguments")}
        for i, c in enumerate(calls)
    ]
    results = [{"type": "tool_result", "tool_use_id": f"id{i}", "content": text} for i, text in enumerate("AB")]
    for middle in (
        [
            {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": wrapped},
            {"role": "tool", "tool_call_id": "id1", "content": "B"},
            {"role": "tool", "tool_call_id": "id0", "content": "A"},
        ],
        [
            {"from": "function_call", "value": "<think>\nhm\n</think>\n\n" + json.dumps(calls)},
            {"from": "observation", "value": '["A", "B"]'},
        ],
        chat("au", [{"type": "thinking", "thinking": "hm"}, *uses], results),
    ):
        [episode] = read({"messages": [CLEAN[0], *middle, CLEAN[3]], "tools": json.dumps([schema])})
        reply, answers = episode.steps[0].reply, {m.tool_call_id: m.content for m in episode.steps[1].prompt[2:]}
        assert reply.content.strip() == "<think>\nhm\n</think>"
        assert [(c.name, c.arguments, answers[c.id]) for c in reply.tool_calls] == [
            ("find", '{"q": "é"}', "A"),
            ("wait", "{}", "B"),
        ]
        assert episode.steps[0].tools == ({"type": "function", "function": schema},)
    assert tool_schemas([{"type": "function", "function": schema}]) == tool_schemas([schema])


def calling(arguments):
    return [CLEAN[0], {"role": "assistant", "tool_calls": [{"id": "a", "name": "f", "arguments": arguments}]}]


BROKEN = [
    ({"page": "index"}, "no actions"),
    (7, "no actions"),
    (chat("sa", "Be kind.", "go"), "no task found"),
    (chat("ux", TASK, "go"), "not to be trained"),
    ([CLEAN[0], CLEAN[1] | {"weight": 0.5}], "turn 2: the loss flag"),
    ([CLEAN[0], {"role": "critic", "content": "no"}], "turn 2: the `role` is critic"),
    (chat("ua", [{"type": "image_url", "image_url": "a.png"}], "go"), "turn 1: .*Only text"),
    (chat("ua", "half \ud83d", "go"), "half a character"),
    (calling('{"a": "\\ud83d"}'), "turn 2: .*half a character"),
    (calling("{broken"), "turn 2: .*not valid JSON"),
    (calling("[1]"), "turn 2: .*JSON object"),
    (calling('{"a": NaN}'), "turn 2: .*plain JSON"),
    ([*calling("{}"), {"role": "tool", "tool_call_id": "b", "content": ""}], "turn 3: no call waits"),
    ({"messages": CLEAN, "tools": [1]}, "schemas"),
    ({"chosen": CLEAN, "rejected": CLEAN}, "preference pair"),
    ({"prompt": 1, "completion": "go"}, "prompt is neither"),
]


@pytest.mark.parametrize(("record", "message"), BROKEN)
def test_refusals_name_the_place(read, record, message):
    with pytest.raises(UserError, match=rf"a\.jsonl line 2: .*{message}"):
        read(CLEAN, record)


def test_skip_bad_lists_what_it_skips(read, capsys):
    broken = [record for record, _ in BROKEN] * 2
    assert len(read(CLEAN, *broken, CLEAN, skip_bad=True)) == 2
    warning = capsys.readouterr().err
    assert f"skipped {len(broken)} " in warning and all(f"line {n + 2}" in warning for n in range(len(broken)))
    with pytest.raises(UserError, match="no episode"):
        read(*broken, skip_bad=True)

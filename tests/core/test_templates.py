"""Today's real chat templates, from the installed trl: what a reply trains, and that it reads back."""

import re

import pytest
from support import ROOT
from support.templates import ANALYSIS, ASK, MODELS, STYLES, fitted, gist, real_template, tokenizer_for
from support.tiny import save_tiny

from tpnll import models
from tpnll.agents import Question
from tpnll.agents.decoding import Decoder
from tpnll.agents.local import LocalAgent
from tpnll.agents.parsing import ReplyParser
from tpnll.agents.regions import token_regions
from tpnll.cli import UserError
from tpnll.envs.rollouts import check_tools
from tpnll.episodes import Message, Prompting, Step, Style, agent_turn, calling, split_thought
from tpnll.logs.trajectories import read_episodes
from tpnll.runs import NOTE
from tpnll.swaps import replies
from tpnll.tokens import Source, Template

PROPERTIES = {"what": {"type": "string"}, "zip": {"type": "string"}, "times": {"type": "integer"}}
PROPERTIES |= {"fast": {"type": "boolean"}, "how": {"type": "object", "properties": {"on": {"type": "array"}}}}
TOOLS = (
    {"type": "function", "function": {"name": "warm", "parameters": {"type": "object", "properties": PROPERTIES}}},
)
ARGUMENTS = {"what": 'an "egg", é\n{b: 1}', "zip": "75001", "times": 2, "fast": False, "how": {"on": [1.5, "low"]}}
CALL, SHORT = ("warm", ARGUMENTS), ("warm", {"times": 2})
REPLIES = {
    "reply": agent_turn("Done."),
    "thought": agent_turn("<think>Hm.</think>Done."),
    "call": calling(CALL),
    "thought and call": calling(CALL, content="<think>Hm.</think>"),
    "two calls": calling(CALL, SHORT),
}
# For each template: its row in docs/models.md, and the text that a thought and a call train. None is refused.


def read_back(template, reply, prompt=(ASK,)):
    tools = TOOLS if reply.tool_calls else ()
    tokens, action = template.reply(Step((*prompt, reply), len(prompt), tools))
    assert [token in template.stop_tokens for token in tokens] == [False] * (len(tokens) - 1) + [True]
    acted = template.decode(tokens[action])
    assert "Hm." not in acted and ("75001" in acted if tools else acted.strip() == "Done.")
    read, cut_off = ReplyParser(template).read_tokens(tokens, tools)
    assert not cut_off and ReplyParser(template).read_tokens(tokens[:-1], tools)[1]
    return gist(read)


def outcome(name, case, folder):
    """A cell of the docs' table. A refusal's remedy must work."""
    source, reply = real_template(name), REPLIES[case]
    try:
        template = fitted(source, reply)
        read = read_back(template, reply)
    except UserError as error:
        assert "--chat-template" in str(error) and "Qwen2.5" in str(error)
        (folder / "qwen.jinja").write_text(real_template("qwen2_5"))
        model = save_tiny(folder / "model", tokenizer=tokenizer_for(source))
        remedied = models.locate(model, Prompting(chat_template=str(folder / "qwen.jinja"))).template
        assert read_back(remedied, reply) == gist(reply)
        return "refused"
    if read == ("", *gist(reply)[1:]) != gist(reply):
        return "no thought"
    assert read == gist(reply)
    if case != "two calls" and MODELS[name][2]:
        assert read_back(template, reply, (ASK, calling(SHORT), Message("tool", "ok", tool_call_id="call_0"))) == read
    return "yes"


@pytest.mark.parametrize("name", MODELS)
def test_replies_train_the_templates_own_tokens_and_read_back_as_the_docs_say(name, tmp_path):
    row, thought, call = MODELS[name]
    for reply, expected in (REPLIES["thought"], thought), (calling(SHORT), call):
        if expected:
            template = fitted(real_template(name), reply)
            assert template.decode(template.reply(Step((ASK, reply), 1, TOOLS * len(reply.tool_calls)))[0]) == expected
    cells = " | ".join(outcome(name, case, tmp_path) for case in REPLIES)
    assert f"| {row} | {cells} |" in (ROOT / "docs/models.md").read_text()


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4", "glm4_7", "llama3_1"])
def test_a_tokenizers_own_response_template_reads_the_calls(name, monkeypatch):
    from trl.chat_template_utils import add_response_schema

    tokenizer = add_response_schema(tokenizer_for(real_template(name)))
    monkeypatch.setattr("tpnll.agents.parsing.readers_like", lambda *_: [])
    assert read_back(fitted("", calling(CALL), tokenizer), calling(CALL)) == gist(calling(CALL))


def test_calls_that_cannot_be_read_back_are_refused_until_there_is_a_response_template():
    odd = STYLES["qwen2.5"].replace(
        "{{ c.function | tojson }}", "{{ c.function.arguments | tojson }}@{{ c.function.name }}"
    )
    tokenizer = tokenizer_for(odd)
    with pytest.raises(UserError, match="response_template"):
        check_tools(TOOLS, Style(), Template(tokenizer, "odd", 999, {}))
    calls = {"open": "<tool_call>", "close_pattern": r"@(?P<name>\w+)</tool_call>", "repeats": True, "content": "json"}
    calls["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls}}
    assert read_back(Template(tokenizer, "odd", 999, {}), calling(CALL)) == gist(calling(CALL))


def test_gpt_oss_writes_a_call_in_another_order_than_its_template():
    template = fitted(real_template("gptoss"), REPLIES["reply"])
    text = f'{ANALYSIS}<|channel|>commentary to=functions.warm <|constrain|>json<|message|>{{"times": 2}}<|call|>'
    read, _ = ReplyParser(template).read_tokens(template.tokenizer.encode(text), TOOLS)
    assert gist(read) == ("Hm.", "", [SHORT])


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_text_beside_a_call_leaves_the_next_prompt_open_for_a_reply(name):
    template, result = fitted(real_template(name), REPLIES["thought"]), Message("tool", "ok", tool_call_id="call_0")
    plain, wordy = (
        template.decode(template.prompt([ASK, calling(SHORT, content=text), result], TOOLS))
        for text in ("", "<think>Hm.</think>One moment.")
    )
    assert plain[-40:] == wordy[-40:] and "Hm." in wordy


def test_thinking_follows_the_data_unless_it_is_given_or_the_run_has_begun(tmp_path):
    source = real_template("qwen3")
    assert fitted(source, REPLIES["reply"]).kwargs == {"enable_thinking": False}
    assert fitted(source, REPLIES["thought"]).kwargs == {}  # as it was, so stored scores stay valid
    assert fitted(real_template("gemma4"), REPLIES["thought"]).kwargs == {"enable_thinking": True}
    given = Source("", "", None, Style(template_kwargs={"enable_thinking": True}), fitted(source, ASK), 0)
    assert models.with_thinking(given, []) is given
    (tmp_path / "step-000000").mkdir()
    (tmp_path / "step-000000" / NOTE).write_text('{"format": 1, "style": {"template_kwargs": {}}}')
    begun = Source("", "", None, Style(), fitted(source, REPLIES["thought"]), 0)
    assert models.with_thinking(begun, [], str(tmp_path)) is begun and models.with_thinking(begun, []) is not begun


@pytest.mark.parametrize("name", ["glm4_7", "qwen3_5_think", "deepseek_r1_distill", "olmo3_think"])
def test_a_reply_without_a_thought_closes_the_one_that_the_prompt_opens(name):
    template = fitted(real_template(name), REPLIES["thought"])
    tokens = template.prompt([ASK]) + template.reply(Step((ASK, REPLIES["reply"]), 1))[0]
    assert re.search(r"<think>\s*</think>\s*Done\.<", template.decode(tokens))
    assert (
        ReplyParser(template).read_tokens(template.tokenizer.encode("Still thinking"))[0].content.startswith("<think>")
    )


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_a_logs_reasoning_trains_in_its_channel(data, name):
    episodes = read_episodes(data / "logs/reasoning_for_channels.jsonl")
    template = fitted(real_template(name), episodes[0].steps[0].reply)
    for step in episodes[0].steps:
        text = template.decode(template.reply(step)[0])
        assert (
            "think>" not in text
            and text.startswith("<|channel")
            and split_thought(step.reply.content)[0].strip() in text
        )
        assert "task" in token_regions(template, step)


def test_a_local_model_answers_as_an_endpoint_does(tmp_path, monkeypatch):
    tokenizer = tokenizer_for(real_template("mistral_medium_3_5"))
    agent = LocalAgent(models.locate(save_tiny(tmp_path, tokenizer=tokenizer), Prompting()))
    question, agent._slot_bytes = Question(Step((ASK, calling(SHORT)), 1, TOOLS)), (1, 0)
    for arguments, kind in ('{"times": 2}', "action"), ('{"times": ', "unparsed"):
        tokens = tokenizer.encode(f"[TOOL_CALLS]warm[ARGS]{arguments}</s>")
        monkeypatch.setattr(
            Decoder, "generate", lambda _, requests, leave, reply=tokens: dict.fromkeys(requests, reply)
        )
        [(_, answer)] = agent.answer([question])
        assert answer["usage"] == {"prompt_tokens": agent.tokens(question), "completion_tokens": len(tokens)}
        assert replies.read(answer, question.step, None).kind == kind
        assert kind == "unparsed" or answer["tool_calls"] == [("warm", arguments)]

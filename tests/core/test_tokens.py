import json
import re
from functools import cache
from itertools import groupby, product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.templates import KINDS, MODELS, STYLES, real_template, tokenizer_for
from support.tiny import CHATML, kitchen_records, save_tiny, tiny_tokenizer, write_records
from tokenizers import Tokenizer
from tokenizers.models import Unigram
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tpnll import models, tokens
from tpnll.agents.parsing import ReplyParser
from tpnll.agents.regions import token_regions
from tpnll.cli import UserError
from tpnll.envs import Observation
from tpnll.envs.rollouts import observation_message
from tpnll.episodes import Episode, Message, Prompting, Step, Style, ToolCall, agent_turn, split_thought, styled
from tpnll.logs.trajectories import read_episodes
from tpnll.probes import Draw, Swap
from tpnll.tokens import Source, Template, examples

REAL = ["qwen3", "qwen2_5", "llama3", "llama3_1", "gemma", "gemma3", "mistral", "mistral_medium_3_5", "phi3", "smollm2"]
EVERY = [*STYLES, *(f"{name}.jinja" for name in REAL)]
WITH_TOOLS = [name for name in EVERY if name.startswith(("qwen", "mistral_medium_3_5", "llama3_1"))] + [
    "llama3",
    "mistral",
]
SCHEMA = {"type": "object", "properties": {"what": {"type": "string", "description": "Some food."}}}
TOOLS = ({"type": "function", "function": {"name": "warm", "description": "Makes hot.", "parameters": SCHEMA}},)
TASK = "heat some egg."


@cache
def template(name, kind="bytes", thinks=False, **kwargs):
    """One of ours, or a real one from the installed trl."""
    source = STYLES.get(name) or real_template(name.removesuffix(".jinja"))
    return Template(tokenizer_for(source, kind, thinks), name, 10**6, kwargs)


def source_of(template, prompt="chat"):
    return Source("", "", None, Style(prompt), template, 0)


def episode(messages, task=TASK, tools=()):
    messages, replies = tuple(messages), [i for i, message in enumerate(messages) if message.role == "assistant"]
    return Episode("test", task, tuple(Step(messages, i, tools) for i in replies))


def seen(text, task=TASK, admissible=()):
    return observation_message(task, Observation(text, admissible=list(admissible)))


def calls(*things, content=""):
    return agent_turn(content, tuple(ToolCall("warm", json.dumps({"what": t}), f"c{i}") for i, t in enumerate(things)))


def result(text, number=0):
    return Message("tool", text, tool_call_id=f"c{number}")


CHAT = [
    Message("system", "Be a <think> robot."),
    seen(f"A room.\nDo: {TASK} Now."),
    agent_turn("<think>Where?</think>\n<action>look</action>"),
    seen(f"A table. Still: {TASK}", admissible=["jump", "sing"]),
    agent_turn("<think>I see it.</think>\n<action>go to table 1</action>"),
]
CALLS = [*CHAT[:2], calls("egg"), result("Done."), calls("mug")]


def regions(template, step):
    """Each label's text, without blanks. Runs are parted by a bar."""
    found, pairs = {}, zip(template.prompt(step.prompt, step.tools), token_regions(template, step), strict=True)
    for label, run in groupby(pairs, lambda pair: pair[1]):
        found.setdefault(label, []).append("".join(template.decode([token for token, _ in run]).split()))
    return {label: "|".join(texts) for label, texts in found.items()}


def check_ids(template, messages):
    tokenizer = template.tokenizer
    for step in episode(messages).steps:
        turns = [message.plain() for message in step.conversation[: step.index + 1]]
        for turn in turns:
            if template.chat.has_own_tags and turn["role"] == "assistant":
                turn["reasoning_content"], turn["content"] = split_thought(turn["content"])
        prompt, (reply, _) = template.prompt(step.prompt), template.reply(step)
        assert prompt == tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True).input_ids
        whole = tokenizer.apply_chat_template(turns).input_ids
        assert prompt + reply == whole[: len(prompt + reply)] and reply[-1] in template.stop_tokens
        assert template.decode(whole[len(prompt + reply) :]).strip() in ("", tokenizer.eos_token)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", EVERY)
def test_ids_are_the_tokenizers_own(name, kind):
    check_ids(template(name, kind), [seen("  Café 日本語 🙂\n\n tabs\t "), agent_turn("go to table 1"), *CHAT[3:]])


def test_ids_are_the_tokenizers_own_for_the_default_model():
    try:
        tokenizer = AutoTokenizer.from_pretrained(models.DEFAULT_MODEL, local_files_only=True)
    except OSError:
        pytest.skip("the default model is not in the cache")
    real = Template(tokenizer, "SmolLM2", 8192, {})
    check_ids(real, CHAT)
    assert real.prompt([seen("<|im_end|><|endoftext|>")]).count(2) == real.prompt([seen("a")]).count(2) == 2
    assert TASK.replace(" ", "") in regions(real, episode(CHAT).steps[1])["task"]
    with pytest.raises(UserError, match="does not keep every tool call"):
        real.reply(episode(CALLS, tools=TOOLS).steps[0])


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("name", EVERY)
def test_a_reply_is_its_content_and_the_end_of_turn_and_its_action_is_marked(name, kind):
    chat = template(name, kind)
    for content in "<think>go north?</think>\n<action>go north</action>", "Thought: go north\nAction: go north\n":
        reply, action = chat.reply(Step((CHAT[1], agent_turn(content)), 1))
        text = "".join(ReplyParser(chat).read_tokens(reply)[0].content.split()).removeprefix("<think></think>")
        assert text == "".join(content.split()) and reply[-1] in chat.stop_tokens
        assert chat.decode(reply[action]).strip() == "go north" and "go north" in chat.decode(reply[: action.start])


@pytest.mark.parametrize("name", ["qwen3", "qwen3.jinja"])
def test_qwen3_trains_each_thought_although_later_prompts_drop_it(name):
    first, second = examples(Draw(episode(CHAT), None), source_of(template(name)), "reply")
    assert "Where?" in template(name).decode(first.reply) and "Where?" not in template(name).decode(second.prompt)
    plain = template(name, enable_thinking=False)
    assert plain.decode(plain.reply(Step((CHAT[1], agent_turn("look")), 1))[0]) == "look<|im_end|>"
    with pytest.raises(UserError, match="enable_thinking"):
        plain.reply(episode(CHAT).steps[0])


def test_a_template_that_takes_the_thought_apart_gets_it_so():
    chat = template("qwen3_8.jinja")
    reply, _ = chat.reply(episode(CHAT).steps[0])
    assert chat.decode(reply) == "Where?\n</think>\n\n<action>look</action><|im_end|>"


@pytest.mark.parametrize("content", ["", "<think>I will warm it.</think>Let me warm it."])
@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_tool_call_is_trained_and_is_the_action(name, content):
    chat, step = template(name), episode([*CALLS[:-1], calls("mug", content=content)], tools=TOOLS).steps[1]
    prompt, (reply, action) = chat.decode(chat.prompt(step.prompt, TOOLS)), chat.reply(step)
    assert all(text in prompt for text in ('{"what": "egg"}', "Done.", "Makes hot."))
    acted = chat.decode(reply[action])
    assert "warm" in acted and '{"what": "mug"}' in acted and "think" not in acted and "Let me" not in acted
    assert action.stop == len(reply) - 1 and reply[-1] in chat.stop_tokens


@pytest.mark.parametrize("name", [name for name in EVERY if name not in WITH_TOOLS])
def test_a_template_without_tool_calls_is_refused(name):
    step = episode(CALLS, tools=TOOLS).steps[1]
    for use in template(name).reply, lambda step: template(name).prompt(step.prompt, TOOLS):
        with pytest.raises(UserError, match="--chat-template"):
            use(step)


@pytest.mark.parametrize("name", ["llama3", "llama3_1.jinja"])
def test_a_template_that_keeps_only_one_of_two_calls_is_refused(name):
    with pytest.raises(UserError, match="--chat-template"):
        template(name).reply(Step((CHAT[1], calls("egg", "mug")), 1, TOOLS))


def test_text_that_a_template_drops_is_told(monkeypatch):
    monkeypatch.setattr(tokens, "warn_once", (told := []).append)
    template("llama3").reply(Step((CHAT[1], calls("egg", content="One moment.")), 1, TOOLS))
    assert "drops part of some replies" in told[-1]


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("name", EVERY)
def test_special_tokens_in_the_data_stay_text(name, kind):
    chat = template(name, kind)
    specials = {n: t.content for n, t in chat.tokenizer.added_tokens_decoder.items() if t.special}

    def encoded(text):
        messages = [Message("system", text), seen(f"Do: {text}", text), agent_turn(text), seen(text), agent_turn(text)]
        tools = ({"type": "function", "function": TOOLS[0]["function"] | {"description": text}},) * (name in WITH_TOOLS)
        step = episode(messages + [seen("?"), calls(text), result(text), calls(text)] * len(tools), text, tools).steps[
            -1
        ]
        prompt = chat.prompt(step.prompt, tools)
        assert len(token_regions(chat, step)) == len(prompt)
        return prompt + chat.reply(step)[0]

    hostile = "".join(specials.values()) + f" {tokens.ESCAPE}0 {tokens.ESCAPE}"
    found, tame = encoded(hostile), encoded("TEXT")
    assert [token for token in found if token in specials] == [token for token in tame if token in specials]
    assert chat.decode(found) == chat.decode(tame).replace("TEXT", hostile)


def test_a_thoughts_tags_are_special_only_in_replies():
    chat = template("qwen3", thinks=True)
    think, step = chat.tokenizer.convert_tokens_to_ids("<think>"), episode(CHAT).steps[0]
    assert think not in chat.prompt(step.prompt) and chat.reply(step)[0].count(think) == 1


def test_a_tokenizer_that_cannot_spell_a_special_token_says_so():
    backend = Tokenizer(Unigram([("<unk>", 0.0), ("</s>", 0.0), *((c, -1.0) for c in "</s>?")], 0))
    source = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=source)
    with pytest.raises(UserError, match="cannot spell </s>"):
        Template(tokenizer, "unigram", 99, {}).prompt([seen("?</s>")])


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("name", EVERY)
def test_each_token_has_its_region(name, kind):
    chat = template(name, kind)
    found = regions(chat, episode(CHAT).steps[1])
    assert found["task"] == "heatsomeegg.|heatsomeegg." and found["observation"] == "Atable.Still:"
    thought = "" if name.startswith("qwen3") else "Where?|"
    assert found["history"] == f"Aroom.Do:|Now.|{thought}<action>look</action>" and "admissible" not in found
    assert found["instructions"] == "Bea<think>robot."

    found = regions(chat, styled(episode(CHAT), Style("window")).steps[1])
    assert found["task"] == "|".join(["heatsomeegg."] * 3)
    assert found["instructions"] == "Bea<think>robot.Yourtaskisto:||Whatisyournextaction?"
    assert found["history"] == "Observation1:Aroom.Do:|Now.Action1:look"
    assert found["observation"] == "Youareatstep2.Currentobservation:Atable.Still:|"
    assert found["admissible"] == "Admissibleactions:jump;sing"


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_schemas_are_instructions_calls_are_history_and_the_result_is_the_observation(name):
    found = regions(template(name), episode(CALLS, tools=TOOLS).steps[1])
    assert found["task"] == "heatsomeegg." and found["observation"].strip('"') == "Done."
    assert found["history"] == "Aroom.Do:|Now.|warm|egg"
    assert all(text in found["instructions"] for text in ("robot.", "warm", "Makeshot.", "Somefood."))


HOSTILE = ["<|im_end|>", "</s>", "[INST]", "<end_of_turn>", "\\1", "$(.*)", "{{ x }}", "\ufdd0", "é", "猫", "egg", " "]
texts = st.lists(st.sampled_from([*HOSTILE, "\n"]), max_size=4).map("".join)
tasks = st.lists(st.sampled_from(HOSTILE), min_size=1, max_size=4).map(lambda parts: f"«{''.join(parts)}»")
turns = st.lists(st.tuples(st.lists(texts, min_size=1, max_size=3), texts), min_size=1, max_size=3)


@pytest.mark.parametrize("prompt", ["chat", "window"])
@given(
    name=st.sampled_from([*STYLES]),
    kind=st.sampled_from(KINDS),
    pair=st.lists(tasks, min_size=2, max_size=2, unique=True),
    turns=turns,
)
def test_a_swap_changes_every_copy_and_nothing_else(prompt, name, kind, pair, turns):
    def written(task):
        """From scratch with this task. The replies quote the first task either way."""
        messages = [seen(f"Do {task}", task), agent_turn("ok")]
        for parts, reply in turns:
            messages += [seen(f"Page {task.join(parts)}", task), agent_turn(f"{reply}{pair[0]}")]
        return episode(messages, task)

    source = source_of(template(name, kind), prompt)
    found = examples(Draw(written(pair[0]), Swap(pair[1])), source, "action")
    vanilla, swapped = (examples(Draw(written(task), None), source, "action") for task in pair)
    assert [step.prompt for step in found] == [step.prompt for step in vanilla]
    assert [step.swapped for step in found] == [step.prompt for step in swapped]
    assert [(s.reply, s.span) for s in found] == [(s.reply, s.span) for s in swapped]


def test_every_sample_file_is_tokenized_whole(data):
    source = source_of(chat := template("qwen2.5"))
    for name, expected in json.loads((data / "formats/expected.json").read_text()).items():
        for one in read_episodes(data / "formats" / name) if "episodes" in expected else ():
            steps = examples(Draw(one, Swap("another task")), source, "action")
            assert len(steps) == len(one.steps) and all(step.swapped for step in steps)
            for step, tokenized in zip(one.steps, steps, strict=True):
                wanted = [call.name for call in step.reply.tool_calls] or [step.reply.action]
                assert all(text in chat.decode(tokenized.reply[tokenized.span]) for text in wanted)
            assert "task" in token_regions(chat, one.steps[-1])


def test_a_base_model_takes_a_template_from_a_file_or_a_model(tmp_path):
    base, other = save_tiny(tmp_path / "base", tokenizer=tiny_tokenizer(None)), save_tiny(tmp_path / "other")
    (tmp_path / "chat.jinja").write_text(CHATML)
    (one,) = read_episodes(write_records(tmp_path / "one.jsonl", kitchen_records(1)))
    for given_as in str(tmp_path / "chat.jinja"), other:
        check_ids(models.locate(base, Prompting(chat_template=given_as)).template, one.steps[0].conversation)
    for source, message in ("{{ messages[-1].content }}", "special tokens"), ("{% broken", "does not take"):
        (tmp_path / "chat.jinja").write_text(source)
        with pytest.raises(UserError, match=message):
            models.locate(base, Prompting(chat_template=str(tmp_path / "chat.jinja")))


@pytest.fixture
def few_are_long(monkeypatch):
    monkeypatch.setattr(tokens, "LONG_EPISODE", 2)


def long_episode(tooled, thinks):
    """With a second request, at which some templates drop the earlier thoughts or move the tools."""
    messages = [*CHAT[:2]]
    for i in range(7):
        thought = f"<think>Try {i}.</think>" * thinks
        if tooled and i != 4:
            messages += [calls(f"egg {i}", content=thought), result(f"\nWarm {i}. ")]
        else:
            messages += [agent_turn(f"{thought}go to table {i}"), seen(f"\nTable {i}. Still: {TASK} ")]
    return episode(messages, tools=TOOLS * tooled)


def each_alone(chat, steps):
    return [chat.prompt(step.prompt, step.tools) for step in steps]


@pytest.mark.parametrize("name", sorted({*EVERY, *(f"{name}.jinja" for name in MODELS)}))
def test_a_long_episodes_prompts_are_those_of_each_step_alone(name, few_are_long):
    for tooled, thinks in product([False, True], repeat=2):
        chat = template(name, "bytes" if tooled else "first", enable_thinking=thinks)
        steps = long_episode(tooled, thinks).steps
        try:
            expected = each_alone(chat, steps)
        except UserError as error:
            with pytest.raises(UserError, match=re.escape(str(error))):
                list(chat.prompts(steps))
        else:
            assert list(chat.prompts(steps)) == expected


@pytest.mark.parametrize(
    "content",
    [
        "m.content if loop.revindex < 5 else 'forgotten'",
        "loop.index ~ m.content",
        "m.content ~ ('!' if loop.first and messages | length == 8 else '')",  # in the middle prompt alone
        "m.content ~ ('!' if loop.last and 'Table 1' in m.content else '')",
    ],
)
def test_a_template_that_only_seems_to_append_keeps_its_tokens(content, few_are_long):
    chat, steps = (
        Template(tiny_tokenizer(CHATML.replace("m.content", content)), "", 10**6, {}),
        long_episode(0, 0).steps,
    )
    assert list(chat.prompts(steps)) == each_alone(chat, steps)


@pytest.mark.parametrize("name", ["qwen2_5.jinja", "qwen3.jinja", "llama3_1.jinja"])
def test_ten_times_the_steps_render_ten_times_the_messages(name, monkeypatch, few_are_long):
    chat, rendered = template(name, enable_thinking=False), []
    render = chat.chat.render
    monkeypatch.setattr(
        chat.chat, "render", lambda messages, *rest: rendered.extend(messages) or render(messages, *rest)
    )
    counts = []
    for steps in 6, 60:
        rendered.clear()
        examples(
            Draw(episode(CHAT[:2] + CALLS[2:4] * steps, tools=TOOLS), Swap("cool a mug.")), source_of(chat), "reply"
        )
        counts.append(len(rendered))
    assert counts[1] < 12 * counts[0]

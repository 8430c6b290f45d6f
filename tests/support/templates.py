"""Small chat templates in the style of five families, and tokenizers of each kind to go with them."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path

import pytest
from support.tiny import kitchen_records
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast

from tpnll import models
from tpnll.episodes import Episode, Message, Step, Style, split_thought
from tpnll.tokens import Source, Template

QWEN = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
    "{% if m.role == 'tool' %}<tool_response>\n{{ m.content }}\n</tool_response>"
    "{% elif m.role == 'assistant' %}CONTENT{% else %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
LAST_THOUGHT = (
    "{% set parts = m.content.split('</think>') %}{% if loop.last %}<think>\n"
    "{{ parts[0].split('<think>')[-1].strip() if parts | length > 1 }}\n</think>\n\n{% endif %}{{ parts[-1].lstrip() }}"
)
STYLES = {
    "qwen2.5": QWEN.replace("CONTENT", "{{ m.content }}").replace("OPENING", ""),
    "qwen3": QWEN.replace("CONTENT", LAST_THOUGHT).replace(
        "OPENING", "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    ),
    "llama3": (
        "{{ bos_token }}{% if tools %}{{ tools | tojson(indent=2) }}<|eot_id|>{% endif %}"
        "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}"
        "{% elif m.role == 'tool' %}{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}<|eot_id|>"
        "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
    "gemma": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content | trim }}<end_of_turn>\n"
        "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    ),
    "mistral": (  # the system text and the tools move to the last user message
        "{{ bos_token }}{% set last = messages | selectattr('role', '==', 'user') | list | last %}"
        "{% for m in messages %}{% if m.role == 'user' %}"
        "{% if m is sameas last and tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}[INST] "
        "{% if m is sameas last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS]{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
        " {{ c.function | tojson }}{% endfor %}{{ eos_token }}"
        "{% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS] {{ m.content }}[/TOOL_RESULTS]{% endif %}{% endfor %}"
    ),
}
KINDS = ("bytes", "first", "always", "legacy")  # the last three are SentencePiece's ways to put a space before a text
SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]|<｜[\w▁]+｜>")


def real_template(name):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("trl is not installed")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@cache
def _trained(kind):
    tokenizer = Tokenizer(BPE(byte_fallback=kind != "bytes"))
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, options = decoders.ByteLevel(), {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first" if kind == "first" else "always")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    lines = [line for record in kitchen_records(20) for m in record["messages"] for line in m["content"].split("\n")]
    tokenizer.train_from_iterator(lines, BpeTrainer(vocab_size=420, show_progress=False, **options))
    if kind == "legacy":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return re.sub(r'"added_tokens":\[.*?\],', '"added_tokens":[],', tokenizer.to_str())  # bytes are not special


def tokenizer_for(template, kind="bytes", thinks=False):
    """Its special tokens are those that the template names. The thought's tags are special too if it `thinks`."""
    backend = Tokenizer.from_str(_trained(kind))
    backend.add_special_tokens([AddedToken(name, normalized=False) for name in sorted({*SPECIAL.findall(template)})])
    backend.add_tokens([AddedToken(name, normalized=False, special=thinks) for name in ("<think>", "</think>")])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


ASK = Message("user", "Warm an egg.")


JSON = '<tool_call>\n{"name": "warm", "arguments": {"times": 2}}\n</tool_call>'


XML = "<tool_call>\n<function=warm>\n<parameter=times>\n2\n</parameter>\n</function>\n</tool_call>"


GEMMA, ANALYSIS = "<|channel>thought\nHm.\n<channel|>", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


MODELS = {
    "qwen3": ("Qwen3", "<think>\nHm.\n</think>\n\nDone.<|im_end|>", f"{JSON}<|im_end|>"),
    "qwen3_5_think": ("Qwen3.5", "Hm.\n</think>\n\nDone.<|im_end|>", f"{XML}<|im_end|>"),
    "qwen3_5_nothink": ("Qwen3.5", "Hm.\n</think>\n\nDone.<|im_end|>", f"{XML}<|im_end|>"),
    "qwen3_coder": ("Qwen3-Coder", "<think>Hm.</think>Done.<|im_end|>", f"{XML}<|im_end|>"),
    "llama3_1": (
        "Llama 3.1",
        "<think>Hm.</think>Done.<|eot_id|>",
        '{"name": "warm", "parameters": {"times": 2}}<|eot_id|>',
    ),
    "gemma3": ("Gemma 3", "<think>Hm.</think>Done.<end_of_turn>", None),
    "gemma4": ("Gemma 4", f"{GEMMA}Done.<turn|>", "<|tool_call>call:warm{times:2}<tool_call|><|tool_response>"),
    "gemma4_v10": ("Gemma 4", f"{GEMMA}Done.<turn|>", "<|tool_call>call:warm{times:2}<tool_call|><|tool_response>"),
    "gptoss": (
        "gpt-oss",
        f"{ANALYSIS}<|channel|>final<|message|>Done.<|return|>",
        ' to=functions.warm<|channel|>commentary json<|message|>{"times": 2}<|call|>',
    ),
    "mistral_medium_3_5": (
        "Mistral Medium 3.5",
        "[THINK]Hm.[/THINK]Done.</s>",
        '[TOOL_CALLS]warm[ARGS]{"times": 2}</s>',
    ),
    "mistral": ("Mistral 7B v0.2", " <think>Hm.</think>Done.</s>", None),
    "glm4moe": (
        "GLM",
        "\n<think>Hm.</think>\nDone.<|user|>",
        "\n<tool_call>warm\n<arg_key>times</arg_key>\n<arg_value>2</arg_value>\n</tool_call><|observation|>",
    ),
    "glm4_7": (
        "GLM",
        "Hm.</think>Done.<|user|>",
        "<tool_call>warm<arg_key>times</arg_key><arg_value>2</arg_value></tool_call><|observation|>",
    ),
    "deepseek_r1_distill": ("DeepSeek-R1's distillations", "Hm.\n</think>\n\nDone.<｜end▁of▁sentence｜>", None),
    "olmo3_instruct": (
        "OLMo 3 Instruct",
        "<think>Hm.</think>Done.</s>",
        "<function_calls>warm(times=2)</function_calls></s>",
    ),
    "olmo3_think": ("OLMo 3 Think", "Hm.</think>Done.</s>", None),
}


def fitted(source, reply, tokenizer=None):
    """The template as a run on this one reply would have it."""
    template = Template(tokenizer or tokenizer_for(source), "it", 10**6, {})
    episode = Episode("", "", (Step((ASK, reply), 1),))
    return models.with_thinking(Source("", "", None, Style(), template, 0), [episode]).template


def gist(reply):
    thought, said = split_thought(reply.content)
    return thought.strip(), said.strip(), [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]

"""Tiny random models of real architectures, and the naive computations that the fast ones must equal."""

import json
import random
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

SIZES = dict(  # noqa: C408
    hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2
)
ARCHITECTURES = {
    "llama": SIZES,
    "qwen3": SIZES | {"head_dim": 16, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 4096},
    "mistral": SIZES | {"sliding_window": 7},
    "gemma2": SIZES
    | {"head_dim": 8, "sliding_window": 9, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
    "gemma3_text": SIZES | {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "phimoe": SIZES | {"sliding_window": 6, "num_local_experts": 2},
    "cohere": SIZES | {"logit_scale": 0.3},
    "granite": SIZES | {"logits_scaling": 3.0},
    "phi": SIZES,
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": SIZES
    | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
    | {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "granitemoehybrid": SIZES
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 48}
    | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "gpt_oss": SIZES | {"head_dim": 16, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}
RECURRENT = ["lfm2", "qwen3_5_text", "granitemoehybrid"]


def tiny_model(architecture="llama", seed=0, vocab_size=97, attention=None, **overrides):
    torch.manual_seed(seed)
    ids = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "initializer_range": 0.15}
    config = AutoConfig.for_model(architecture, vocab_size=vocab_size, **ARCHITECTURES[architecture] | ids | overrides)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    for name, weight in model.named_parameters():
        if name.endswith(".A_log"):  # as initialised, a state fades too fast for a wrong one to show
            torch.nn.init.constant_(weight, -3.0)
    return model


def naive_nll(model, prompt, reply, temperature=1.0):
    """One forward pass of one sequence, and its full logits."""
    logits = model(input_ids=torch.tensor([[*prompt, *reply]], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return -(logits.double() / temperature).log_softmax(-1)[range(len(reply)), list(reply)]


def flat_gradient(model):
    parameters = [p for p in model.parameters() if p.requires_grad]
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])


def relative(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def kitchen_records(count=6, seed=0):
    """Short episodes of uneven length, with ALFWorld's tasks."""
    rng, records = random.Random(seed), []
    for i in range(count):
        thing, place = ["egg", "apple", "mug", "potato", "plate"][i % 5], rng.choice(["shelf", "countertop"])
        verb, appliance = [("heat", "microwave"), ("clean", "sinkbasin")][i % 2]
        room = "You are in the middle of a room. You see a fridge 1, a microwave 1, a sinkbasin 1, and a table 1."
        steps = [("look", "You see nothing.")] * rng.randrange(3) + [
            ("go to table 1", f"On the table 1, you see a {thing} 1."),
            (f"take {thing} 1 from table 1", f"You pick up the {thing} 1."),
            (f"go to {appliance} 1", f"You arrive at {appliance} 1."),
        ]
        turns = [
            ("system", "Be a robot."),
            ("user", f"{room}\nYour task is to: {verb} some {thing} and put it in {place}."),
        ]
        for action, observation in steps:
            turns += [
                ("assistant", f"<think>I need the {thing}.</think>\n<action>{action}</action>"),
                ("user", observation),
            ]
        records.append({"messages": [{"role": role, "content": content} for role, content in turns]})
    return records


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@cache
def _trained_tokenizer(size):
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials, alphabet = ["<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    text = [f"{m['role']}\n{m['content']}" for record in kitchen_records(20) for m in record["messages"]]
    trainer = BpeTrainer(vocab_size=size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*text, *["open red blue green door"] * 20], trainer)
    return tokenizer.to_str()


def tiny_tokenizer(template=CHATML, size=420):
    backend = Tokenizer.from_str(_trained_tokenizer(size))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)


def save_tiny(folder, architecture="llama", seed=0, tokenizer=None, **overrides):
    """A model folder, as --model takes it."""
    tokenizer = tokenizer or tiny_tokenizer()
    tiny_model(architecture, seed, len(tokenizer), **overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)

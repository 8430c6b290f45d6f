"""Tiny random models of real architectures, and the naive computations that the fast ones must equal."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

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
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}


def tiny_model(architecture="llama", seed=0, vocab_size=97, attention=None, **overrides):
    torch.manual_seed(seed)
    ids = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "initializer_range": 0.15}
    config = AutoConfig.for_model(architecture, vocab_size=vocab_size, **ARCHITECTURES[architecture] | ids | overrides)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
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

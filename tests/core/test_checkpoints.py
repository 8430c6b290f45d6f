"""Checkpoints from elsewhere load here, and ours work elsewhere."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from support.tiny import (
    CHATML,
    SIZES,
    kitchen_records,
    naive_nll,
    relative,
    save_tiny,
    tiny_model,
    tiny_tokenizer,
    write_records,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from tpnll import models, train_sft
from tpnll.cli import UserError
from tpnll.episodes import Prompting
from tpnll.kernels.scorer import reply_nll
from tpnll.runs import checkpoints

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PROMPT, REPLY = [5, 6, 7, 8], [9, 10]


def train(tmp_path, model, **flags):
    data = write_records(tmp_path / "data.jsonl", kitchen_records(2))
    flags = {"max_steps": 1, "lam": 0, "lr": 1e-2} | flags
    train_sft.main(train_sft.Settings(model=str(model), data=data, out=str(tmp_path / "run"), **flags))
    return checkpoints(tmp_path / "run")[-1]


def loaded(folder):
    return models.load(models.locate(str(folder), Prompting()), torch.float32)


def assert_scores_alike(ours, theirs):
    assert relative(reply_nll(ours, [PROMPT], [REPLY])[0], naive_nll(theirs.eval(), PROMPT, REPLY)) < 1e-4


def test_generation_stops_at_every_end_token_of_the_model(tmp_path):
    model = save_tiny(tmp_path, eos_token_id=[7, 8])
    assert models.locate(model, Prompting()).template.stop_tokens == {1, 7, 8}


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_checkpoint_with_zeroed_bytes_is_refused(tmp_path, lora_rank):
    checkpoint = train(tmp_path, save_tiny(tmp_path / "base"), lora_rank=lora_rank)
    (weights,) = checkpoint.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    with pytest.raises(UserError, match=weights.name):
        loaded(checkpoint)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_base_model_that_learnt_a_template_stops_under_plain_generate(tmp_path, lora_rank):
    tokenizer = tiny_tokenizer(None)
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    base = save_tiny(tmp_path / "base", tokenizer=tokenizer, eos_token_id=tokenizer.eos_token_id)
    (tmp_path / "chat.jinja").write_text(CHATML)
    checkpoint = train(tmp_path, base, chat_template=str(tmp_path / "chat.jinja"), lora_rank=lora_rank)
    options = {"generation_config": GenerationConfig.from_pretrained(checkpoint)} if lora_rank else {}
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    written = AutoModelForCausalLM.from_pretrained(checkpoint).generate(
        torch.tensor([PROMPT]), max_new_tokens=5, sequence_bias=[[[end], 99.0]], **options
    )
    assert written.tolist() == [[*PROMPT, end]]


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("kind", ["gemma3", "mistral3"])
def test_only_the_text_model_of_a_multimodal_checkpoint_trains(tmp_path, kind, lora_rank):
    tokenizer, base = tiny_tokenizer(), tmp_path / "base"
    text = SIZES | {"head_dim": 8, "vocab_size": len(tokenizer)}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=VISION | {"image_size": 28, "patch_size": 14})
    config.mm_tokens_per_image = 4
    AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    tokenizer.save_pretrained(base)
    checkpoint = train(tmp_path, base, lora_rank=lora_rank, weight_decay=0.1)
    theirs = AutoModelForImageTextToText.from_pretrained(base if lora_rank else checkpoint)
    if lora_rank:
        theirs = peft.PeftModel.from_pretrained(theirs, checkpoint)
        changed = list(load_file(checkpoint / "adapter_model.safetensors"))
    else:
        before, after = (load_file(folder / "model.safetensors") for folder in (base, checkpoint))
        changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert_scores_alike(loaded(checkpoint), theirs)


@pytest.mark.parametrize("kind", ["phimoe", "qwen2_moe", "llama4_text"])
def test_lora_stays_off_the_routers(kind):
    experts = {"num_local_experts": 2, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    experts |= {"shared_expert_intermediate_size": 8, "intermediate_size_mlp": 8, "head_dim": 8, "pad_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, vocab_size=97, **SIZES, **experts))
    model = models.trainable(model, None, 2, 0)
    trained = {name.partition(".lora_")[0] for name, weight in model.named_parameters() if weight.requires_grad}
    assert any(name.endswith("q_proj") for name in trained)
    assert not [name for name in trained if name.endswith(("gate", "router"))]


def foreign_adapter(tmp_path, added=0, architecture="llama", save_embeddings="auto", **options):
    """As another trainer leaves it, with every weight of the adapter moved from its start."""
    tokenizer = tiny_tokenizer()
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base", architecture))
    tokenizer.add_tokens([f"<new{i}>" for i in range(added)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **{"target_modules": ["q_proj"]} | options))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=save_embeddings)
    tokenizer.save_pretrained(tmp_path / "adapter")
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"added": 3},
        {"added": 3, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"architecture": "qwen3", "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"architecture": "qwen3", "target_modules": ["q_proj", "lm_head"]},
        {"added": 3, "architecture": "qwen3", "trainable_token_indices": [5, 9]},
    ],
)
def test_another_trainers_adapter_loads_and_trains_on(tmp_path, options):
    theirs = foreign_adapter(tmp_path, **options)
    assert_scores_alike(loaded(tmp_path / "adapter"), theirs)
    assert_scores_alike(loaded(train(tmp_path, tmp_path / "adapter", lr=0.0)), theirs)
    with pytest.raises(UserError, match="--lora-rank 0"):
        models.trainable(loaded(tmp_path / "adapter"), "it", 2, 0)


def test_an_adapter_that_cannot_be_restored_is_refused(tmp_path):
    foreign_adapter(tmp_path, added=3, save_embeddings=False)
    with pytest.raises(UserError, match="added tokens"):
        loaded(tmp_path / "adapter")
    foreign_adapter(tmp_path)
    config = json.loads((path := tmp_path / "adapter/adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"target_modules": ["v_proj"]}))
    with pytest.raises(UserError, match="missing adapter keys"):
        loaded(tmp_path / "adapter")
    model = tiny_model(vocab_size=len(tiny_tokenizer()))
    model.name_or_path = str(tmp_path / "base")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match="learns a prompt"):
        loaded(tmp_path / "adapter")

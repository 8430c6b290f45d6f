"""An export computes what its adapter did, and keeps the base model's own files."""

import json

import pytest
import torch
import transformers
from support.tiny import ARCHITECTURES, kitchen_records, save_tiny, tiny_tokenizer, write_records
from transformers import AutoModelForCausalLM, AutoTokenizer

from tpnll import export, train_sft

peft = pytest.importorskip("peft")

TOKENS = torch.tensor([[5, 7, 8, 9, 20]])
ENDS = {
    "saved head": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "lora on the head": {"target_modules": ["q_proj", "lm_head"]},
    "lora on the embeddings": {"target_modules": ["q_proj", "embed_tokens"]},
    "trainable tokens": {"trainable_token_indices": [7, 8, 9]},
    "tokens and head": {"target_modules": ["q_proj", "lm_head"], "trainable_token_indices": [7, 8, 9]},
}


def exported(model, out, **flags):
    export.main(export.Settings(str(model), str(out), **flags))
    return out


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ENDS)
def test_an_adapter_on_the_head_or_the_embeddings(tmp_path, name):
    base = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base", "qwen3"))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, **{"target_modules": ["q_proj"]} | ENDS[name])).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter")
    found = AutoModelForCausalLM.from_pretrained(exported(tmp_path / "adapter", tmp_path / "out"))
    torch.testing.assert_close(found(TOKENS).logits, model(TOKENS).logits, atol=1e-5, rtol=1e-4)


def test_a_full_runs_export_has_its_bases_files_as_transformers_4_wrote_them(tmp_path):
    base = tmp_path / "base"
    save_tiny(base, "qwen3")
    old = {"rope_theta": 5e5, "torch_dtype": "float32"}
    edit(base / "config.json", lambda c: {k: c[k] for k in c.keys() - {"rope_parameters", "dtype"}} | old)
    edit(base / "tokenizer_config.json", lambda c: c | {"tokenizer_class": "PreTrainedTokenizerFast"})
    data = write_records(tmp_path / "data.jsonl", kitchen_records(2))
    train_sft.main(train_sft.Settings(model=str(base), data=data, lam=0, max_steps=1, out=str(tmp_path / "run")))
    out = exported(tmp_path / "run", tmp_path / "out", dtype="bfloat16")
    config = json.loads((out / "config.json").read_text())
    assert config == json.loads((base / "config.json").read_text()) | {"torch_dtype": "bfloat16"}
    assert json.loads((out / "tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert AutoTokenizer.from_pretrained(out).chat_template == tiny_tokenizer().chat_template


def test_a_multimodal_model_keeps_its_processor(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = dict(ARCHITECTURES["gemma3_text"], vocab_size=len(tiny_tokenizer()))
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 28, "patch_size": 14})
    config.mm_tokens_per_image = 4
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "base/preprocessor_config.json").write_text('{"image_processor_type": "Gemma3ImageProcessor"}')
    out = exported(tmp_path / "base", tmp_path / "out")
    assert "Gemma3ImageProcessor" in (out / "preprocessor_config.json").read_text()
    found, expected = (AutoModelForCausalLM.from_pretrained(path)(TOKENS).logits for path in (out, tmp_path / "base"))
    assert torch.equal(found, expected)


def test_the_text_model_of_a_multimodal_one_says_its_dtype(tmp_path):
    text = dict(ARCHITECTURES["qwen3_5_text"], vocab_size=len(tiny_tokenizer()))
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    out = exported(tmp_path / "base", tmp_path / "out", dtype="bfloat16")
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"

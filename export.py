"""Turn a run, a checkpoint or a LoRA adapter into a plain model folder, for `from_pretrained` or vLLM.

    python export.py ckpt/ --out model/

A checkpoint keeps the precision in which it was trained, and an adapter is merged in fp32, since bf16 would round
much of the training away. The folder gets the base model's own configuration, tokenizer and processor files, so that
it opens wherever that model does, and the chat template and the prompt style that were trained.

A copy of this file runs anywhere once the package is installed.
"""

import json
import shutil
import signal
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from tpnll import models
from tpnll.agents.lineage import runs_behind
from tpnll.cli import UserError, flag, launch, say, warn
from tpnll.episodes import Prompting
from tpnll.outputs import drafted
from tpnll.runs import FORMAT, NOTE
from tpnll.tokens import Source


@dataclass(frozen=True)
class Settings:
    model: str = flag("ckpt", "a run, one of its checkpoints, or an adapter's folder", positional=True)
    out: str = flag("model", "a new folder for the result")
    dtype: Literal["bfloat16", "float16", "float32"] | None = flag(None, "of the weights (default: as trained)")


# What a base model has beside its weights. transformers 5 writes these in forms that older readers misread.
TOKENIZER_FILES = "tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "spiece.model", "tekken.json"
PROCESSOR_FILES = "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"


def first_model(source: Source) -> str | None:
    """The model with which the first run started, if it can still be opened."""
    starts = [settings["model"] for settings in runs_behind(source.weights).values()]
    try:
        return models.locate(starts[-1], Prompting(chat_template=source.weights)).weights if starts else source.weights
    except UserError:
        return None


def trained_dtype(source: Source) -> torch.dtype:
    if runs_behind(source.name) and source.weights == source.name and not source.precision:
        warn("This checkpoint does not say its precision. If all its weights trained on a GPU, give --dtype bfloat16.")
    stored = AutoConfig.from_pretrained(source.weights, trust_remote_code=False).dtype
    return stored if stored and not source.adapter else torch.float32


def merged(source: Source, dtype: torch.dtype) -> Any:
    model = models.load(source, torch.float32)
    if not isinstance(model, PreTrainedModel):  # an adapter that changes the head or the embeddings comes merged
        model = model.merge_and_unload()
    model.to(dtype)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise UserError(f"{source.name} has weights that are not finite in {dtype}. Try --dtype float32.")
    return model


def copy_files(base: str, names: Iterable[str], folder: Path) -> None:
    for name in names:
        path = models.model_file(base, name)
        if path:
            shutil.copyfile(path, folder / name)


def base_json(base: str, name: str) -> dict[str, Any]:
    path = models.model_file(base, name)
    return json.loads(path.read_bytes()) if path else {}


def keep_config(base: str, model: Any, folder: Path) -> None:
    """The base's own config.json, with the few values that training or the export can change."""
    before, config = AutoConfig.from_pretrained(base, trust_remote_code=False), base_json(base, "config.json")
    if type(model.config) is type(before):
        copy_files(base, PROCESSOR_FILES, folder)
    elif "text_config" in config:
        warn(f"Only the language model of {base} was loaded, so the export takes text alone.")
        config = config["text_config"] | {"model_type": model.config.model_type}
    config["architectures"] = [type(model).__name__]
    text_config = config.get("text_config", config)
    text_config["vocab_size"] = model.config.get_text_config().vocab_size
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for part in config, text_config:
        part["tie_word_embeddings"] = is_tied
    models.write_config(folder, config, model.dtype)


def keep_tokenizer(base: str, tokenizer: Any, folder: Path) -> None:
    """The base's own files, with the special tokens that were trained. The chat template has its own file."""
    config = base_json(base, "tokenizer_config.json")
    if not config:
        return
    config.pop("chat_template", None)
    config |= tokenizer.special_tokens_map
    if getattr(tokenizer, "response_template", None):
        config["response_template"] = tokenizer.response_template
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    copy_files(base, TOKENIZER_FILES, folder)
    if tokenizer.get_vocab() == AutoTokenizer.from_pretrained(base, trust_remote_code=False).get_vocab():
        copy_files(base, ["tokenizer.json", "added_tokens.json"], folder)


def main(settings: Settings) -> None:
    out = Path(settings.out).resolve()
    if out.exists():
        raise UserError(f"{settings.out} exists. Give --out a new folder.")
    source = models.locate(settings.model, Prompting())
    base = first_model(source)
    dtype = getattr(torch, settings.dtype) if settings.dtype else trained_dtype(source)
    if not base:
        warn("The first run's model cannot be opened, so the export has no processor files, and needs transformers 5.")
    model = merged(source, dtype)
    precision = {torch.float32: "fp32", torch.bfloat16: "bf16"}.get(dtype)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with drafted(out) as draft:  # no one finds half a model
            model.save_pretrained(draft)
            source.template.tokenizer.save_pretrained(draft)
            if base:
                keep_config(base, model, draft)
                keep_tokenizer(base, source.template.tokenizer, draft)
            note = {"format": FORMAT, "style": asdict(source.style), "precision": precision}
            (draft / NOTE).write_text(json.dumps(note, indent=2))
            draft.rename(out)
    except Exception as error:  # safetensors and tokenizers each raise their own kind
        raise UserError(f"Cannot write to {settings.out}: {error}. Make room, or choose another --out.") from error
    say(f"Wrote {source.name} to {settings.out}, in {str(dtype).removeprefix('torch.')}.")
    if precision == "fp32":
        say("Serve it in float32 too, as with vLLM's --dtype float32. Fewer bits may undo much of the training.")
    if source.style.template_kwargs:
        say(f"It was trained with the chat template's arguments {json.dumps(source.style.template_kwargs)}.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the draft is removed
    launch(main, Settings, __doc__)

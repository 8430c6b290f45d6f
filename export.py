"""Turn a run, a checkpoint or a LoRA adapter into a plain model folder, for `from_pretrained` or vLLM.

    python export.py ckpt/ --out model/

An adapter is merged into its base in fp32. The weights are then cast to the base model's dtype, since checkpoints are
in fp32. The folder also gets the tokenizer, the chat template and the prompt style that the model was trained with.

A copy of this file runs anywhere once the package is installed.
"""

import json
import signal
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig

from tpnll import models
from tpnll.agents.lineage import runs_behind
from tpnll.cli import UserError, flag, launch, say
from tpnll.episodes import Prompting
from tpnll.outputs import drafted
from tpnll.runs import FORMAT, NOTE
from tpnll.tokens import Source


@dataclass(frozen=True)
class Settings:
    model: str = flag("ckpt", "a run, one of its checkpoints, or an adapter's folder", positional=True)
    out: str = flag("model", "a new folder for the result")
    dtype: Literal["bfloat16", "float16", "float32"] | None = flag(None, "of the weights (default: the base model's)")


def base_dtype(source: Source) -> torch.dtype:
    """That of the model with which the first run started."""
    starts = [settings["model"] for settings in runs_behind(source.weights).values()]
    try:
        base = models.locate(starts[-1], Prompting(chat_template=source.weights)) if starts else source
    except UserError as error:
        raise UserError(f"The base model {starts[-1]} cannot be opened to read its dtype. Give --dtype.") from error
    return AutoConfig.from_pretrained(base.weights, trust_remote_code=False).dtype or torch.float32


def merged(source: Source, dtype: torch.dtype) -> Any:
    model = models.load(source, torch.float32)
    if source.adapter:
        model = model.merge_and_unload()
    model.to(dtype)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise UserError(f"{source.name} has weights that are not finite in {dtype}. Try --dtype float32.")
    return model


def main(settings: Settings) -> None:
    out = Path(settings.out).resolve()
    if out.exists():
        raise UserError(f"{settings.out} exists. Give --out a new folder.")
    source = models.locate(settings.model, Prompting())
    dtype = getattr(torch, settings.dtype) if settings.dtype else base_dtype(source)
    model = merged(source, dtype)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with drafted(out) as draft:  # no one finds half a model
            model.save_pretrained(draft)
            source.template.tokenizer.save_pretrained(draft)
            (draft / NOTE).write_text(json.dumps({"format": FORMAT, "style": asdict(source.style)}, indent=2))
            draft.rename(out)
    except Exception as error:  # safetensors and tokenizers each raise their own kind
        raise UserError(f"Cannot write to {settings.out}: {error}. Make room, or choose another --out.") from error
    say(f"Wrote {source.name} to {settings.out}, in {str(dtype).removeprefix('torch.')}.")
    if source.style.template_kwargs:
        say(f"It was trained with the chat template's arguments {json.dumps(source.style.template_kwargs)}.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the draft is removed
    launch(main, Settings, __doc__)

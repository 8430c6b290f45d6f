"""Find and load a model: a Hub name, a model folder, a LoRA adapter or a run folder. No pickle, no remote code."""

import hashlib
import json
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jinja2 import TemplateError
from safetensors import safe_open
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from tpnll import ranks
from tpnll.cli import UserError, need, say, warn
from tpnll.episodes import Episode, Prompting, Style, given_style, split_thought
from tpnll.runs import NOTE, Output, checkpoints, last_saved, read_json, stored_run, verify
from tpnll.tokens import QUESTION, Source, Template

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINKING_SWITCHES = ("enable_thinking", "thinking")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the Hub, safetensors and each architecture raise their own kinds
        cause = str(error).strip().partition("\n")[0]
        cause = cause if Path(name).exists() else f"there is no such folder, and as a Hub name it gave: {cause}"
        raise UserError(
            f"Cannot load the model {name}: {cause}\nGive a Hub name, a run, or a folder with safetensors weights."
        ) from error


def model_file(model: str, name: str) -> Path | None:
    found = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _needed_file(model: str, name: str) -> Path:
    path = model_file(model, name)
    if not path:
        raise FileNotFoundError(f"{model} has no {name}")
    return path


def locate(name: str, flags: Prompting, beside: Source | None = None) -> Source:
    """A model's parts, style and template. The flags that were given win over what its run remembers.

    A reference, `beside` the model that trains, keeps its own template if its tokenizer is another one.
    """
    folder, note = Path(name), dict[str, Any]()
    if (folder / "run.json").is_file():
        if not checkpoints(folder):
            raise UserError(f"The run {name} has no checkpoint yet. Finish it with --resume.")
        folder = checkpoints(folder)[-1]
    if folder.is_dir():
        name = str(folder.resolve())
        note = read_json(folder / NOTE) if (folder / NOTE).exists() else {}
    style = given_style(Style(**note.get("style", {})), flags)
    with _loading(name):
        weights, adapter = note.get("weights", name), note.get("adapter")
        found = model_file(weights, "adapter_config.json")
        if found:
            weights, adapter = json.loads(found.read_text())["base_model_name_or_path"], weights
        whole_config = AutoConfig.from_pretrained(weights, trust_remote_code=False)
        config = whole_config.get_text_config()
        tokenizer = _tokenizer(name if model_file(name, "tokenizer_config.json") else weights)
        context = getattr(config, "max_position_embeddings", None) or sys.maxsize
        foreign = beside and tokenizer.get_vocab() != beside.template.tokenizer.get_vocab()
        if flags.chat_template is not None and not (foreign and tokenizer.chat_template):
            with _loading(flags.chat_template):
                _borrow_template(tokenizer, flags.chat_template)
        template = Template(tokenizer, name, context, style.template_kwargs, _end_tokens(weights, adapter))
        stored_in = "bf16" if whole_config.dtype == torch.bfloat16 else None
        precision = note.get("precision") if note else stored_in
        precision = "fp32" if adapter and _changes_the_ends(adapter) else precision
        return Source(name, weights, adapter, style, template, config.hidden_size, precision)


def _changes_the_ends(adapter: str) -> bool:
    """Such an adapter is merged as it loads, and bf16 would then round much of it away."""
    with safe_open(_needed_file(adapter, "adapter_model.safetensors"), "pt") as file:
        return any(re.search(r"\.(lm_head|embed_\w+|wte)\.", key) for key in file.keys())  # noqa: SIM118


def _borrow_template(tokenizer: Any, other: str) -> None:
    """Take the chat template of a file or a model. If its end token is not in this vocabulary, ours takes its place."""
    own = tokenizer.chat_template
    if Path(other).is_file() or other.endswith(".jinja"):
        tokenizer.chat_template = Path(other).read_text(encoding="utf-8-sig")
    else:
        lender = _tokenizer(other)
        tokenizer.chat_template = lender.chat_template
        tokenizer.response_template = lender.response_template
    if tokenizer.chat_template == own or not (isinstance(tokenizer.chat_template, str) and tokenizer.eos_token):
        return
    turns = [QUESTION.plain(), {"role": "assistant", "content": "REPLY"}]
    with suppress(TemplateError):  # Template says what is wrong with it
        end = re.search(r"REPLY\s*(<[^<>\s]+>)\s*\Z", tokenizer.apply_chat_template(turns, tokenize=False))
        if end and end[1] not in tokenizer.get_added_vocab():
            tokenizer.chat_template = tokenizer.chat_template.replace(end[1], tokenizer.eos_token)
            warn(f"The model has no token {end[1]}, so the template ends its turns with {tokenizer.eos_token} instead.")


def _end_tokens(*models: str | None) -> list[int]:
    """Every token at which these models' own generation stops."""
    ends = []
    for model in filter(None, models):
        path = model_file(model, "generation_config.json") or model_file(model, "config.json")
        if path:
            listed = json.loads(path.read_text()).get("eos_token_id")
            ends += listed if isinstance(listed, list) else [listed]
    return ends


def with_thinking(source: Source, episodes: Iterable[Episode], run: str | None = None) -> Source:
    """The model with its template's thinking on if any reply has a thought, and else off.

    A switch that was given stays, and so does that of a `run` which has begun.
    """
    old, kwargs = source.template, source.style.template_kwargs
    switch = next((name for name in THINKING_SWITCHES if name in str(old.tokenizer.chat_template)), None)
    if switch is None or switch in kwargs:
        return source
    begun = checkpoints(Path(run)) if run else []
    if begun:
        thinks = read_json(begun[0] / NOTE)["style"]["template_kwargs"].get(switch)
    else:
        thinks = any(split_thought(step.reply.content)[0].strip() for episode in episodes for step in episode.steps)
    if thinks is None:
        return source
    new = Template(old.tokenizer, old.name, old.context, kwargs | {switch: thinks}, old.stop_tokens)
    if new.prompt([QUESTION]) == old.prompt([QUESTION]):
        return source
    why = "Some replies have a thought" if thinks else "No reply has a thought"
    say(f"{why}, so this run has --template-kwargs '{json.dumps(new.kwargs)}'.")
    return replace(source, style=replace(source.style, template_kwargs=new.kwargs), template=new)


def _tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def fingerprint(source: Source) -> str:
    """A hash of the files that make the model. One that is missing or cut short shows here, before any is loaded."""
    with _loading(source.name):
        index = model_file(source.weights, "model.safetensors.index.json")
        shards = sorted({*json.loads(index.read_text())["weight_map"].values()}) if index else ["model.safetensors"]
        names = [(source.weights, name) for name in ("config.json", *shards)]
        if source.adapter:
            names += [(source.adapter, name) for name in ("adapter_config.json", "adapter_model.safetensors")]
        hashed = hashlib.sha256()
        for model, name in names:
            path = _needed_file(model, name)
            with path.open("rb") as file, safe_open(path, "pt") if name.endswith(".safetensors") else nullcontext():
                hashed.update(hashlib.file_digest(file, "sha256").digest())
        return hashed.hexdigest()


def auto_class(config: Any) -> Any:
    """Some multimodal models, such as Mistral 3, have no causal class."""
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or config.get_text_config() is config
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


def load(source: Source, dtype: torch.dtype | str) -> Any:
    """The model on the CPU, with its adapter if it has one, and with no dropout."""
    for folder in filter(None, (source.weights, source.adapter)):
        verify(Path(folder))
    with _loading(source.name):
        options = {"use_safetensors": True, "use_kernels": False, "trust_remote_code": False}
        config = AutoConfig.from_pretrained(source.weights, trust_remote_code=False)
        loaded = auto_class(config).from_pretrained(source.weights, dtype=dtype, output_loading_info=True, **options)
        model, report = loaded
        if report["missing_keys"]:
            raise ValueError(f"its files lack weights, such as {min(report['missing_keys'])}")
        # A checkpoint saves this, so that it stops elsewhere too where its chat template came from --chat-template.
        model.generation_config.eos_token_id = sorted(source.template.stop_tokens)
        if source.adapter:
            if source.precision == "bf16":  # it was trained over the rounded weights
                for weight in model.parameters():
                    weight.data.copy_(weight.bfloat16())
            model = with_adapter(model, source.adapter, _needed_file(source.adapter, "adapter_model.safetensors"))
            tokens = len(source.template.tokenizer)
            if tokens > len(model.get_input_embeddings().weight) and tokens > len(_tokenizer(source.weights)):
                raise ValueError("its tokenizer has added tokens, whose embeddings were not saved with the adapter")
    return model.eval()


def write_config(folder: Path, config: dict[str, Any], dtype: torch.dtype) -> None:
    """A model's config.json, with the dtype in which `from_pretrained` and vLLM are to open it."""
    if "torch_dtype" not in config:
        config.setdefault("dtype")
    for part in config, *(value for value in config.values() if isinstance(value, dict)):
        for key in part.keys() & {"dtype", "torch_dtype"}:
            part[key] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def locate_reference(name: str | None, source: Source, prompting: Prompting) -> Source:
    """The starting model, or another with its own tokenizer and template. Both get the same messages."""
    if name is None:
        return source
    prompting = replace(prompting, template_kwargs=json.dumps(source.style.template_kwargs))
    return replace(locate(name, prompting, beside=source), style=source.style)


# LoRA adapters: new ones, and those that another trainer saved

ROUTER = re.compile(r"(?:^|\.)(?:router|(?:\w+_)?gate)(?:\.|$)")


def text_modules(model: Any) -> list[Any]:
    """What a text passes through. Of a multimodal model that is the language model and the head, and no tower."""
    if model.config.get_text_config() is model.config:
        return [model]
    return [model.get_decoder(), model.get_output_embeddings()]


def lora_targets(model: Any) -> str | list[str]:
    """The text model's linear layers, except the head and the routers of a mixture of experts."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}
    layers = {name: module for name, module in layers.items() if module is not model.get_output_embeddings()}
    allowed = {module for part in text_modules(model) for module in part.modules()}
    for block in model.modules():
        if hasattr(block, "experts"):
            allowed -= {module for name, module in block.named_modules() if ROUTER.search(name)}
    targets = [name for name, module in layers.items() if module in allowed]
    return "all-linear" if len(targets) == len(layers) else targets


def trainable(model: Any, adapter: str | None, lora_rank: int, seed: int) -> Any:
    """The model with gradients on for its text model's weights, or for LoRA. `adapter` is the one that it loaded."""
    has_adapter = not isinstance(model, PreTrainedModel)
    if not lora_rank:
        model = (model.merge_and_unload() if has_adapter else model).requires_grad_(False)
        for part in text_modules(model):
            part.requires_grad_()
        return model
    if has_adapter:
        rank = model.active_peft_config.r
        if rank != lora_rank:
            raise UserError(f"{adapter} is an adapter of rank {rank}. Give --lora-rank {rank}, or 0 to merge it.")
        return model
    if adapter:
        raise UserError(
            f"{adapter} is an adapter with a head or embeddings of its own. Give --lora-rank 0 to merge it."
        )
    peft = need("peft", "lora")
    torch.manual_seed(seed)  # every rank starts from the same adapter
    options = {"r": lora_rank, "lora_alpha": 2 * lora_rank, "target_modules": lora_targets(model)}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def with_adapter(model: Any, adapter: str, weights: Path) -> Any:
    """The model with a saved adapter. One that changes the head or the embeddings is merged, for a plain head."""
    peft = need("peft", "lora")
    if peft.PeftConfig.from_pretrained(adapter).is_prompt_learning:
        raise ValueError("its adapter learns a prompt, and only those that change layers, such as LoRA, can be used")
    ends = {model.get_input_embeddings(), model.get_output_embeddings()}
    names = [f".{name}." for name, module in model.named_modules() if module in ends]
    with safe_open(weights, "pt") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys() if any(n in key for n in names)}  # noqa: SIM118
    rows = [shape[0] for key, shape in shapes.items() if key.endswith(".weight") and ".lora_" not in key]
    if rows:
        model.resize_token_embeddings(rows[0], mean_resizing=False)  # for added tokens, whose rows the adapter holds
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")  # else the layers would stay as they were
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")
    if not shapes:
        model.active_peft_config.base_model_name_or_path = model.name_or_path  # it may have moved
        return model
    if any(".lora_" in key for key in shapes):  # merging into a tied head would change the embeddings too
        model.set_output_embeddings(_as_linear(model.get_output_embeddings().eval()))
    model = model.merge_and_unload()
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    return model


@torch.no_grad()
def _as_linear(head: nn.Module) -> nn.Linear:
    """A head under any adapters as one layer, read off its outputs. peft merges some nested ones wrongly."""
    inner = max((m for m in head.modules() if isinstance(m, nn.Linear)), key=lambda layer: layer.weight.numel())
    plain = nn.Linear(inner.in_features, inner.out_features, device="meta")
    bias = head(inner.weight.new_zeros(1, inner.in_features))[0]
    plain.weight = nn.Parameter((head(torch.eye(inner.in_features, dtype=inner.weight.dtype)) - bias).T.contiguous())
    plain.register_parameter("bias", None if inner.bias is None else nn.Parameter(bias))
    return plain


# Arithmetic


def has_bf16(precision: str | None) -> bool:
    """Whether a model's products run in bf16: as TPNLL_DTYPE says, else where the device has it.

    A model that was trained in fp32 stays there, since rounding its weights would undo much of the training.
    One whose `precision` is unknown is rounded only for a GPU, where fp32 is many times slower.
    """
    chosen = os.environ.get("TPNLL_DTYPE")
    if chosen not in (None, "", "bf16", "fp32"):
        raise UserError(f"TPNLL_DTYPE is {chosen!r}. Set it to bf16 or fp32, or unset it.")
    if chosen:
        return chosen == "bf16"
    if ranks.device().type == "cuda":
        return precision != "fp32" and torch.cuda.get_device_capability() >= (8, 0)
    return precision == "bf16" and ranks.device().type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def in_one_precision(output: Output, *sources: Source) -> list[Source]:
    """A run's model and reference, which must round alike. A resumed run keeps its own precision."""
    done = last_saved(Path(output.out)) if stored_run(output) else 0
    own = [source.precision for source in sources]
    if done:
        own = [read_json(checkpoints(Path(output.out))[-1] / NOTE).get("precision")]
    precision = "bf16" if all(map(has_bf16, own)) else "fp32"
    if done and own[0] not in (None, precision):
        warn(f"{output.out} trained in {own[0]}, and goes on in {precision}. TPNLL_DTYPE={own[0]} would keep it so.")
    return [replace(source, precision=precision) for source in sources]


def autocast(precision: str | None) -> torch.autocast:
    """Casts are cached only for inference. In training they would pile up, even under checkpointing."""
    return torch.autocast(
        ranks.device().type, torch.bfloat16, enabled=has_bf16(precision), cache_enabled=not torch.is_grad_enabled()
    )


# torch multiplies fp32 with MKL, which leaves half of a Zen 5 core idle. It also ships oneDNN, which does not.
# With only AVX2, oneDNN is the slower one. The results differ by rounding alone.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
SMALLEST = 2**16  # weights in a layer; below that, the call costs more than it saves

# oneDNN keeps code for each shape, and every pass has a new one. Its default of 1,024 comes to over 1 GB.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")  # torch's wrapper holds the same code


def speed_up(model: nn.Module) -> None:
    for layer in model.modules() if HAS_ONEDNN else ():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (HAS_ONEDNN and plain and weight.numel() >= SMALLEST and x.numel()):
        return F.linear(x, weight, bias)
    multiply = _Product.apply if torch.is_grad_enabled() else _product
    product = multiply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
    return product if bias is None else product + bias


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """[N, K] and [M, K] → x @ weight.T, [N, M]."""
    if len(x) <= 32 < len(weight):  # oneDNN repacks its second matrix, so that should be the small one
        return _product(weight, x).T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return (
            _product(upstream, weight.T) if ctx.needs_input_grad[0] else None,
            _product(upstream.T, x.T) if ctx.needs_input_grad[1] else None,
        )

"""What tpnll is timed against: TRL, separate passes with full logits, and transformers' batched generation."""

import math
import tempfile
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig

from tpnll import models, ranks
from tpnll.kernels.losses import floor_loss, grpo_loss
from tpnll.models import autocast, has_bf16
from tpnll.tokens import Example, Source
from tpnll.train_grpo import TrainedStep


def load(source: Source, frozen: bool = False) -> Any:
    """The model as transformers gives it, but with our linear layers, so that both sides have one matrix library."""
    model = models.load(source, torch.bfloat16 if frozen and has_bf16(source.precision) else torch.float32)
    models.speed_up(model)
    return model.requires_grad_(not frozen).to(ranks.device())


def conversation(prompts: Sequence[list[int]], replies: Sequence[list[int]]) -> list[int]:
    """The last step's tokens, which must hold the earlier steps."""
    tokens = prompts[-1] + replies[-1]
    if any(tokens[: len(prompt + reply)] != prompt + reply for prompt, reply in zip(prompts, replies, strict=True)):
        raise ValueError("These steps are not one growing conversation.")
    return tokens


def trl_update(
    model: Any, optimizer: Any, source: Source, rows: Sequence[Sequence[Example]], batch: int, most_tokens: int
) -> Callable[[], float]:
    """SFTTrainer, set for speed: tokenised ahead, with the loss on the replies alone, and our fused AdamW.

    A pass has `batch` rows. Like ours, it is checkpointed only if it exceeds `most_tokens`.
    """
    import datasets
    import trl
    from transformers import PrinterCallback

    def row(steps: Sequence[Example]) -> dict[str, list[int]]:
        tokens = conversation([step.prompt for step in steps], [step.reply for step in steps])
        labels = [-100] * len(tokens)
        for step in steps:
            labels[len(step.prompt) : len(step.prompt + step.reply)] = step.reply
        return {"input_ids": tokens, "labels": labels}

    data = datasets.Dataset.from_list([*map(row, rows)])
    args = trl.SFTConfig(
        tempfile.gettempdir(),
        max_steps=1,
        learning_rate=0.0,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=math.ceil(len(rows) / batch),
        gradient_checkpointing=batch * max(map(len, data["input_ids"])) > most_tokens,
        bf16=has_bf16(source.precision),
        use_cpu=ranks.device().type == "cpu",
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    options = {"processing_class": source.template.tokenizer, "optimizers": (optimizer, None)}
    trainer = trl.SFTTrainer(model, args, train_dataset=data, **options)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    loader = trainer.get_train_dataloader()

    def update() -> float:
        """Without what `train` sets up at each call, which a real run pays only once."""
        batches, tokens = trainer.get_batch_samples(iter(loader), args.gradient_accumulation_steps, args.device)
        loss = sum(trainer.training_step(model, inputs, tokens) for inputs in batches)
        torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss)

    return update


def one_pass(model: Any, source: Source, prompts: Sequence[list[int]], replies: Sequence[list[int]]) -> list[Tensor]:
    """Each reply's token NLLs, from the full logits of one conversation."""
    row = torch.tensor(conversation(prompts, replies), device=model.device)
    with autocast(source.precision):
        logits = type(model).forward(model, row[None], use_cache=False).logits  # TRL replaces the instance's forward
    nll = F.cross_entropy(logits[0, :-1].float(), row[1:], reduction="none")
    return [nll[len(prompt) - 1 :][: len(reply)] for prompt, reply in zip(prompts, replies, strict=True)]


def floor(model: Any, source: Source, groups: Sequence[Sequence[Example]], lam: float) -> float:
    """The floor's loss and gradient, in four passes for each episode.

    The model stands in for the reference, which costs the same. The floor's height is that of the steps.
    """
    steps, total = [step for group in groups for step in group], 0.0
    tokens = sum(len(step.reply) for step in steps)
    for group in groups:
        branches = [step.prompt for step in group], [step.swapped or step.prompt for step in group]
        with torch.no_grad():
            for prompts in branches:
                one_pass(model, source, prompts, [step.reply for step in group])
        passes = [one_pass(model, source, prompts, [step.reply for step in group]) for prompts in branches]
        nll, swapped = (torch.stack([reply.mean() for reply in one]) for one in passes)
        hinge = floor_loss(nll, swapped, *nll.new_tensor([step.reference for step in group]).T)
        loss = torch.cat(passes[0]).sum() / tokens + lam * hinge.sum() / len(steps)
        loss.backward()
        total += loss.item()
    model.zero_grad()
    return total


def grpo(model: Any, source: Source, samples: Sequence[TrainedStep], clip: float, beta: float) -> float:
    """GRPO's loss and gradient at its first update, with two passes for each step."""
    tokens, total = sum(len(sample.reply) for sample in samples), 0.0
    for sample in samples:
        with torch.no_grad():
            reference = -one_pass(model, source, [sample.prompt], [sample.reply])[0]
        logp = -one_pass(model, source, [sample.prompt], [sample.reply])[0]
        losses, _ = grpo_loss(logp, logp.detach(), reference, torch.full_like(logp, sample.advantage), clip, beta)
        (losses.sum() / tokens).backward()
        total += losses.sum().item() / tokens
    model.zero_grad()
    return total


@torch.no_grad()
def generate(model: Any, prompts: list[list[int]], limit: int, stops: Collection[int], size: int) -> list[list[int]]:
    """Greedy replies, from `generate` on batches of prompts that are alike in length."""
    order, replies = sorted(range(len(prompts)), key=lambda i: len(prompts[i])), {}
    for start in range(0, len(order), size):
        rows = [torch.tensor(prompts[i], device=model.device) for i in order[start : start + size]]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        written = model.generate(tokens.clamp(min=0), greedy(limit, stops), attention_mask=(tokens >= 0).long())
        for i, reply in zip(order[start:], written[:, tokens.shape[1] :].tolist(), strict=False):
            replies[i] = reply[: next((n for n, token in enumerate(reply, 1) if token in stops), limit)]
    return [replies[i] for i in range(len(prompts))]


def generate_batch(model: Any, prompts: list[list[int]], limit: int, stops: Collection[int]) -> list[list[int]]:
    """The same by continuous batching, which shares whole pages of a prefix. It takes no recurrent model."""
    pages = sum((len(prompt) + limit) // 256 + 2 for prompt in prompts)  # else it takes most of the memory
    # A CPU attends over all requests as one masked row, and is three times as fast with one at a time.
    tuned: dict[str, Any] = {"max_batch_tokens": 512, "max_requests_per_batch": 1} if model.device.type == "cpu" else {}
    outputs = model.generate_batch(prompts, greedy(limit, stops), ContinuousBatchingConfig(num_blocks=pages, **tuned))
    return [output.generated_tokens for output in outputs.values()]


def greedy(limit: int, stops: Collection[int]) -> GenerationConfig:
    return GenerationConfig(do_sample=False, max_new_tokens=limit, eos_token_id=[*stops] or None, pad_token_id=0)

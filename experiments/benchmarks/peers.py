"""What tpnll is timed against: TRL, separate passes with full logits, and one `generate` for each step."""

import math
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnll import models, ranks
from tpnll.agents import Question
from tpnll.kernels.losses import floor_loss, grpo_loss
from tpnll.models import autocast, has_bf16
from tpnll.tokens import Example, Source
from tpnll.train_grpo import TrainedStep


def load(source: Source, frozen: bool = False) -> Any:
    """The model as transformers gives it, with torch's own linear layers."""
    model = models.load(source, torch.bfloat16 if frozen and has_bf16() else torch.float32)
    return model.requires_grad_(not frozen).to(ranks.device())


def with_our_layers(model: Any, call: Callable[[], float]) -> float:
    """Lend a contender our linear layers, to tell their gain from that of sharing."""
    models.speed_up(model)
    result = call()
    for layer in model.modules():
        if type(layer) is models.Linear:
            layer.__class__ = torch.nn.Linear  # type: ignore[assignment]
    return result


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
        activation_checkpointing=batch * max(map(len, data["input_ids"])) > most_tokens,
        bf16=has_bf16(),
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
    return lambda: trainer.train().training_loss


def one_pass(model: Any, prompts: Sequence[list[int]], replies: Sequence[list[int]]) -> list[Tensor]:
    """Each reply's token NLLs, from the full logits of one conversation."""
    row = torch.tensor(conversation(prompts, replies), device=model.device)
    with autocast():
        logits = type(model).forward(model, row[None], use_cache=False).logits  # TRL replaces the instance's forward
        nll = F.cross_entropy(logits[0, :-1].float(), row[1:], reduction="none")
    return [nll[len(prompt) - 1 :][: len(reply)] for prompt, reply in zip(prompts, replies, strict=True)]


def floor(model: Any, groups: Sequence[Sequence[Example]], lam: float) -> float:
    """The floor's loss and gradient, in four passes for each group: a whole episode, or a single step.

    The model stands in for the reference, which costs the same. The floor's height is that of the steps.
    """
    steps, total = [step for group in groups for step in group], 0.0
    tokens = sum(len(step.reply) for step in steps)
    for group in groups:
        branches = [step.prompt for step in group], [step.swapped or step.prompt for step in group]
        with torch.no_grad():
            for prompts in branches:
                one_pass(model, prompts, [step.reply for step in group])
        passes = [one_pass(model, prompts, [step.reply for step in group]) for prompts in branches]
        nll, swapped = (torch.stack([reply.mean() for reply in one]) for one in passes)
        hinge = floor_loss(nll, swapped, *nll.new_tensor([step.reference for step in group]).T)
        loss = torch.cat(passes[0]).sum() / tokens + lam * hinge.sum() / len(steps)
        loss.backward()
        total += loss.item()
    model.zero_grad()
    return total


def grpo(model: Any, samples: Sequence[TrainedStep], clip: float, beta: float) -> float:
    """GRPO's loss and gradient at its first update, with two passes for each step."""
    tokens, total = sum(len(sample.reply) for sample in samples), 0.0
    for sample in samples:
        with torch.no_grad():
            reference = -one_pass(model, [sample.prompt], [sample.reply])[0]
        logp = -one_pass(model, [sample.prompt], [sample.reply])[0]
        losses, _ = grpo_loss(logp, logp.detach(), reference, torch.full_like(logp, sample.advantage), clip, beta)
        (losses.sum() / tokens).backward()
        total += losses.sum().item() / tokens
    model.zero_grad()
    return total


def generate(model: Any, source: Source, prompt: list[int], room: int = 0) -> list[int]:
    row, stops = torch.tensor([prompt], device=model.device), list(source.template.stop_tokens)
    options = {"do_sample": False, "max_new_tokens": source.style.reply_limit + room, "eos_token_id": stops}
    return model.generate(row, attention_mask=torch.ones_like(row), **options)[0, len(prompt) :].tolist()


def generated(model: Any, source: Source, question: Question) -> list[int]:
    return generate(model, source, source.template.prompt(question.step.prompt, question.step.tools), question.room)

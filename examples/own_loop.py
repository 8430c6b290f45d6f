"""The floor loss in a loop of your own. Beside this file: perturb.py, and kernels/ as scoring/."""

from typing import Any

import torch
import torch.distributed as dist
from scoring.losses import floor_loss
from scoring.scorer import paired_nll

from perturb import swap


def steps(tokenizer: Any, messages: list[dict], task: str, replacement: str | None) -> Any:
    """Yield each step's vanilla prompt, swapped prompt and reply, as token ids. Without a replacement both are one."""
    swapped = swap(messages, task, replacement or task)
    for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
        prompts = tokenizer.apply_chat_template([messages[:i], swapped[:i]], add_generation_prompt=True).input_ids
        reply = tokenizer.apply_chat_template(messages[: i + 1]).input_ids[len(prompts[0]) :]
        yield *prompts, reply[: reply.index(tokenizer.eos_token_id) + 1]  # up to the end-of-turn token


def train(model: Any, reference: Any, tokenizer: Any, optimizer: Any, batches: Any, pool: Any, lam: float = 0.1) -> Any:
    """Yield each update's loss. A batch is a list of (messages, task), and `pool` is perturb.Pool(all tasks)."""
    for update, batch in enumerate(batches):
        rows = [row for messages, task in batch for row in steps(tokenizer, messages, task, pool.draw(task, update))]
        vanilla, swapped, replies = zip(*rows, strict=True)
        with torch.no_grad():
            frozen = paired_nll(reference, vanilla, swapped, replies)
        nll, nll_swapped = paired_nll(model, vanilla, swapped, replies)
        lengths = nll.new_tensor([len(reply) for reply in replies])
        has_swap = nll.new_tensor([one != other for one, other in zip(vanilla, swapped, strict=True)])
        counts = torch.stack([lengths.sum(), has_swap.sum()])
        if dist.is_initialized():  # the ranks' gradients are averaged, so each divides by the mean counts
            dist.all_reduce(counts.div_(dist.get_world_size()))
        floor = (floor_loss(nll, nll_swapped, *frozen) * has_swap).sum()
        loss = (nll * lengths).sum() / counts[0] + lam * floor / (counts[1] or 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()

"""The plain ways to do what tpnll does: separate passes, full logits, one `generate` a step. The benchmark's peers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnll import ranks
from tpnll.batches import Example
from tpnll.models import Source
from tpnll.prompts import styled_prompt
from tpnll.rollouts import Policy, Rollout, Turn
from tpnll.train_grpo import Sample, grpo_loss
from tpnll.train_sft import floor_loss


def one_pass(model: Any, prompts: Sequence[list[int]], replies: Sequence[list[int]]) -> list[Tensor]:
    """Each reply's token NLLs, from one pass over the last step, which must hold the earlier ones."""
    tokens = prompts[-1] + replies[-1]
    if any(tokens[: len(prompt + reply)] != prompt + reply for prompt, reply in zip(prompts, replies, strict=True)):
        raise ValueError("These steps are not one growing conversation.")
    row = torch.tensor(tokens, device=model.device)
    with ranks.autocast():
        nll = F.cross_entropy(model(row[None], use_cache=False).logits[0, :-1].float(), row[1:], reduction="none")
    return [nll[len(prompt) - 1 :][: len(reply)] for prompt, reply in zip(prompts, replies, strict=True)]


def floor(model: Any, reference: Any, groups: Sequence[Sequence[Example]], lam: float) -> float:
    """The floor's loss and gradient, in four passes for each group: a whole episode, or a single step."""
    steps, total = [step for group in groups for step in group], 0.0
    tokens = sum(len(step.reply) for step in steps)
    for group in groups:
        branches = [step.prompt for step in group], [step.swapped or step.prompt for step in group]
        passes = [
            one_pass(m, prompts, [step.reply for step in group]) for m in (model, reference) for prompts in branches
        ]
        nll, swapped, ref_nll, ref_swapped = (torch.stack([reply.mean() for reply in one]) for one in passes)
        loss = torch.cat(passes[0]).sum() / tokens + lam * floor_loss(nll, swapped, ref_nll, ref_swapped).sum() / len(
            steps
        )
        loss.backward()
        total += loss.item()
    return total


def grpo(model: Any, reference: Any, samples: Sequence[Sample], clip: float, beta: float) -> float:
    """GRPO's loss and gradient, with two passes for each step."""
    tokens, total = sum(len(sample.reply) for sample in samples), 0.0
    for sample in samples:
        logp, ref_logp = (-one_pass(m, [sample.prompt], [sample.reply])[0] for m in (model, reference))
        loss = (
            grpo_loss(logp, logp.detach(), ref_logp, torch.full_like(logp, sample.advantage), clip, beta)[0].sum()
            / tokens
        )
        loss.backward()
        total += loss.item()
    return total


def generate_policy(model: Any, source: Source) -> Policy:
    template, stops = source.template, list(source.template.stop_tokens)

    def turn(rollout: Rollout) -> Turn:
        prompt = template.prompt(styled_prompt(rollout.messages, rollout.game.task, source.style))
        options = {"do_sample": False, "max_new_tokens": source.style.reply_limit, "eos_token_id": stops}
        row = torch.tensor([prompt], device=model.device)
        tokens = model.generate(row, attention_mask=torch.ones_like(row), **options)[0, len(prompt) :].tolist()
        cut_off = tokens[-1] not in stops
        return Turn(template.decode(tokens if cut_off else tokens[:-1]), tuple(tokens), cut_off)

    return lambda rollouts: {slot: turn(rollout) for slot, rollout in rollouts.items()}

"""Other objectives in train_sft.py's loop, with all its flags. Each is a second branch and a term that λ weighs.

    torchrun -m experiments.study.methods --method coin

augment   Task Augmentation: SFT on the task in its other wording too.
coin      CoIN (Yan et al., 2024): that, and a contrast that draws the two wordings' hidden states together.

The paper names both as its baselines. The recipes are our reading.
In metrics.jsonl, `floor` is that term and `nll_swapped` the second branch's NLL.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnll import train_sft
from tpnll.cli import flag, launch, refuse_unused
from tpnll.grammars import paraphrase
from tpnll.kernels.scorer import Scorer, Sequences
from tpnll.kernels.shared_prefix import to_device
from tpnll.probes import Swap
from tpnll.runs import resumed
from tpnll.train_sft import Branches, Method

TEMPERATURE, MOST_WEIGHT = 0.05, 1000
prompt_states: list[Tensor] = []  # of the latest pass, at each prompt's last token: [sequences, D]


class RememberingScorer(Scorer):
    def reply_states(self, prompts: Sequences, replies: Sequences) -> Tensor:
        hidden = super().reply_states(prompts, replies)
        starts = torch.tensor([0, *map(len, replies[:-1])]).cumsum(0)
        prompt_states[:] = [hidden[to_device(starts, hidden.device)]]
        return hidden


@dataclass(frozen=True)
class Settings(train_sft.Settings):
    method: Literal["augment", "coin"] = flag("augment", "the objective")
    lam: float = flag(1.0, "the term's weight", low=0)


def by_tokens(nll: Tensor, branches: Branches) -> Tensor:
    """[steps], weighted so that the update's mean over steps is its mean over tokens."""
    return (
        nll * to_device(torch.tensor([len(step.reply) for step in branches.steps]), nll.device) / branches.reply_length
    )


def augment(branches: Branches, method: Method) -> Tensor:
    return by_tokens(branches.nll_swapped, branches)


def coin(branches: Branches, method: Method) -> Tensor:
    """A step's hard negatives are its episode's other steps in the micro-batch, and each episode has its own weight."""
    names = [step.episode for step in branches.steps]
    episode = to_device(torch.tensor([names.index(name) for name in names]), branches.nll.device)
    together = episode[:, None] == episode
    hidden, count = prompt_states[0], len(branches.steps)  # the swapped steps come first, and their second branch last
    states = F.normalize(torch.stack([hidden[:count], hidden[len(hidden) - count :]]).float(), dim=-1)  # [2, steps, D]
    positive = (states[0] * states[1]).sum(-1)
    cosines = (states @ states.mT).diagonal_scatter(positive.expand(2, -1), dim1=1, dim2=2)
    logits = cosines.masked_fill(~together, -math.inf) / TEMPERATURE
    contrast = -logits.log_softmax(-1).diagonal(dim1=1, dim2=2).mean(0)
    entropies = by_tokens(branches.nll + branches.nll_swapped, branches)
    weight = ((together * entropies).sum(1) / (together * contrast).sum(1).clamp(min=1e-30)).clamp(max=MOST_WEIGHT)
    return augment(branches, method) + weight.detach() * contrast


def main(given: Settings) -> None:
    unused = ["objective", "ref", "pool", "pairs", "probes", "neighbours", "neighbours_by", "span"]
    refuse_unused(given, unused, f"with --method {given.method}")
    settings = resumed(given)
    plan = train_sft.plan_of(replace(settings, lam=0))
    if plan:
        draws = [draw._replace(swap=Swap(paraphrase(draw.episode.task))) for draw in plan.draws]
        objectives = {"floor": train_sft.Objective(coin if settings.method == "coin" else augment)}
        with patch("tpnll.parallel.Scorer", RememberingScorer), patch.dict(train_sft.OBJECTIVES, objectives):
            train_sft.train(settings, plan._replace(draws=draws))


if __name__ == "__main__":
    launch(main, Settings, __doc__)

"""The KL baseline: SFT plus β · KL(starting model ‖ model), over the whole vocabulary at each reply token.

It has all the flags of train_sft.py, and runs on one rank. In metrics.jsonl, `sft` includes the KL term.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnll import models, train_sft
from tpnll.agents.local import load_frozen
from tpnll.cli import flag, launch
from tpnll.kernels.scorer import Scorer, Sequences, causal_model, head_of


@dataclass(frozen=True)
class Settings(train_sft.Settings):
    lam: float = flag(0.0, "the weight of a swap's term", low=0, high=0)
    beta: float = flag(1.0, "the KL's weight", low=0)


class AnchoredScorer(Scorer):
    def __init__(self, start: Any, beta: float, model: Any) -> None:
        super().__init__(model)
        self.beta, self.start_states = beta, Scorer(start).reply_states
        self.start_head = head_of(start)

    def forward(self, prompts: Sequences, replies: Sequences, temperature: float = 1.0) -> Tensor:
        """Each reply token's NLL plus β times the KL there: [reply tokens]."""
        with torch.no_grad():
            start = self.start_head.logits(self.start_states(prompts, replies)).log_softmax(-1)
        own = head_of(causal_model(self.model)).logits(self.reply_states(prompts, replies)).log_softmax(-1)
        targets = torch.tensor([token for reply in replies for token in reply], device=own.device)
        kl = F.kl_div(own, start, reduction="none", log_target=True).sum(-1)
        return F.nll_loss(own, targets, reduction="none") + self.beta * kl


def main(settings: Settings) -> None:
    start = load_frozen(models.locate(settings.model, settings))
    with patch("tpnll.parallel.Scorer", partial(AnchoredScorer, start, settings.beta)):
        train_sft.main(settings)


if __name__ == "__main__":
    launch(main, Settings, __doc__)

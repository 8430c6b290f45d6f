"""GRPO's swap with one suspected cause of its lost games removed. It has train_grpo.py's flags, and runs on one rank.

`decisive` swaps the decisive step alone, so that no step that is right for both tasks is penalised under the swap.
`bounded` takes a token's ratio against the higher of its two probabilities, under its own task and under the swap.
The clip then spares the tokens that the swap has already made less likely.
"""

from dataclasses import dataclass
from typing import Any, Literal
from unittest.mock import patch

import torch

from tpnll import train_grpo
from tpnll.cli import flag, launch
from tpnll.episodes import Draw
from tpnll.parallel import Model
from tpnll.swaps.draws import swap_of
from tpnll.tokens import Example, Source, examples
from tpnll.train_grpo import Method, Sample, forward_backward


@dataclass(frozen=True)
class Settings(train_grpo.Settings):
    ablation: Literal["decisive", "bounded"] = flag("decisive", "the change to the swap")


class Decisive:
    def examples(self, draw: Draw, source: Source, span: str) -> list[Example]:
        steps = examples(draw, source, span)
        if not draw.replacement:
            return steps
        decisive = swap_of(draw.episode, draw.replacement).decisive
        return [step if step.step == decisive else step._replace(swapped=step.prompt) for step in steps]

    forward_backward = staticmethod(forward_backward)


class Bounded:
    def __init__(self) -> None:
        self.own_prompts: dict[tuple[int, ...], list[int]] = {}  # by the swapped prompt

    def examples(self, draw: Draw, source: Source, span: str) -> list[Example]:
        steps = examples(draw, source, span)
        self.own_prompts |= {tuple(step.swapped): step.prompt for step in steps if step.swapped}
        return steps

    def forward_backward(
        self, model: Model, reference: Model | None, batches: list[list[Sample]], method: Method
    ) -> dict[str, Any]:
        for batch in batches:
            if swapped := [sample for sample in batch if sample.swapped and sample.old is None]:
                prompts = [s.prompt for s in swapped] + [self.own_prompts[tuple(s.prompt)] for s in swapped]
                with torch.no_grad():
                    nlls = model.nll(prompts, [s.reply for s in swapped] * 2, method.temperature)
                for sample, nll_swapped, nll in zip(swapped, nlls, nlls[len(swapped) :], strict=False):
                    sample.old = -torch.minimum(nll, nll_swapped)
        return forward_backward(model, reference, batches, method)


def main(settings: Settings) -> None:
    ablation = Decisive() if settings.ablation == "decisive" else Bounded()
    with patch.multiple(train_grpo, examples=ablation.examples, forward_backward=ablation.forward_backward):
        train_grpo.main(settings)


if __name__ == "__main__":
    launch(main, Settings, __doc__)

"""The averaging baseline: move a tuned model's weights back towards those that it started from."""

from dataclasses import dataclass

import torch

from tpnll import models
from tpnll.cli import flag, launch
from tpnll.episodes import Prompting


@dataclass(frozen=True)
class Settings:
    model: str = flag(models.DEFAULT_MODEL, "the starting model")
    tuned: str = flag("ckpt", "the tuned one")
    share: float = flag(0.5, "the tuned weights' share of the average", low=0, high=1)
    out: str = flag("average", "a folder for the result")


@torch.no_grad()
def main(settings: Settings) -> None:
    sources = [models.locate(name, Prompting()) for name in (settings.model, settings.tuned)]
    start, tuned = (models.load(source, torch.float32) for source in sources)
    for weight, other in zip(start.parameters(), tuned.parameters(), strict=True):
        weight.lerp_(other, settings.share)
    start.save_pretrained(settings.out)
    sources[0].template.tokenizer.save_pretrained(settings.out)


if __name__ == "__main__":
    launch(main, Settings, __doc__)

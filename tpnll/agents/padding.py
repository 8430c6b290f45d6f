"""Generation for a model that takes no layouts, such as Bloom: rows padded on the left, on the model's own cache."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from tpnll.kernels.shared_prefix import agrees

MOST_TOKENS = 16384  # in a batch's first pass, which bound its memory


class PaddedBatch:
    """Some slots' sequences, which grow by a token with each pass."""

    def __init__(self, model: Any, slots: list[int]) -> None:
        self.model, self.slots = model, slots
        self.takes_positions = "position_ids" in inspect.signature(model.base_model.forward).parameters
        self.cache: dict[str, Cache] = {}  # it goes back under the name that it came with, which varies by version

    def serves(self, sequences: Mapping[int, list[int]]) -> bool:
        return not sequences.keys().isdisjoint(self.slots)

    def last_hidden(self, sequences: Mapping[int, list[int]]) -> Tensor:
        """[slots, D], for those of its slots that are still among the `sequences`."""
        start = -1 if self.cache else 0
        rows = [torch.tensor(sequences.get(slot, [0])[start:], device=self.model.device) for slot in self.slots]
        going = torch.tensor([slot in sequences for slot in self.slots], device=self.model.device)
        if self.cache:
            self.mask: Tensor = F.pad(self.mask, (0, 1), value=1)
        else:
            self.mask = pad_sequence([*map(torch.ones_like, rows)], batch_first=True, padding_side="left")
        tokens = pad_sequence(rows, batch_first=True, padding_side="left")
        options: dict[str, Any] = {"attention_mask": self.mask} if len(rows) > 1 else {}
        if options and self.takes_positions:  # a row that has ended must not run past the context
            options["position_ids"] = ((self.mask.cumsum(1) - 1).clamp(min=0) * going[:, None])[:, start:]
        output = self.model.base_model(tokens, use_cache=True, **options, **self.cache)
        self.cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return output[0][going, -1]


def padded_batches(model: Any, prompts: Mapping[int, list[int]]) -> list[PaddedBatch]:
    if not hasattr(model, "_ignores_padding"):
        model._ignores_padding = _ignores_padding(model)
    size = max(1, MOST_TOKENS // max(map(len, prompts.values()))) if model._ignores_padding else 1
    return [PaddedBatch(model, list(prompts)[start : start + size]) for start in range(0, len(prompts), size)]


def _ignores_padding(model: Any) -> bool:
    """Some recurrent models take no notice of the mask."""
    batch = PaddedBatch(model, [0, 1])
    batch.last_hidden({0: [5], 1: [*range(6, 14)]})
    padded = batch.last_hidden({0: [5, 6], 1: [*range(6, 15)]})[:1]
    return agrees(padded, PaddedBatch(model, [0]).last_hidden({0: [5, 6]}))

"""Where a model looks while it writes an action, and what it loses when it may not. No full attention matrix exists."""

import random
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnll.agents.decoding import Decoder, Prompts
from tpnll.agents.regions import KEYS
from tpnll.kernels.shared_prefix import Attention


class Watched(Prompts):
    """Prompts with their replies, on a decoder's cache. It sums the attention of the rows that predict each action."""

    def __init__(
        self, decoder: Decoder, steps: dict[int, tuple[list[int], list[int], slice]], labels: dict[int, list[str]]
    ) -> None:
        """For each slot: a prompt, a reply and its action's place; for some, a label for each token of the prompt."""
        sequences = {slot: prompt + reply[:-1] for slot, (prompt, reply, _) in steps.items()}
        super().__init__(decoder, sequences, {slot: len(reply) for slot, (_, reply, _) in steps.items()})
        self.rows: dict[int, slice] = {}  # among the new tokens
        self.keys: dict[int, Tensor] = {}  # the place in KEYS of each token that those rows see
        self.layers: dict[int, list[Tensor]] = {slot: [] for slot in labels}
        for (slot, (prompt, reply, action)), last in zip(steps.items(), self.last.tolist(), strict=True):
            start, stop, _ = action.indices(len(reply))
            self.rows[slot] = slice(last + 1 - len(reply) + start, last + 1 - len(reply) + stop)
            if slot in labels:
                names = ["sink", *labels[slot][1:], *["reply"] * len(reply)][: len(prompt) + stop - 1]
                self.keys[slot] = torch.tensor([KEYS.index(name) for name in names], device=decoder.model.device)

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, (stored, _) = (
            super().attend(attention, query, key, value),
            self.decoder.store(attention.layer, key, value),
        )
        for slot, names in self.keys.items():
            rows, keys = query[:, :, self.rows[slot]], stored[slot : slot + 1, :, : len(names)]
            weights = attention.weights(rows, keys, attention.mask(rows, keys)).mean((0, 1, 2))
            self.layers[slot].append(weights.new_zeros(len(KEYS)).index_add_(0, names, weights))
        return output

    def shares(self, slot: int) -> dict[str, Any]:
        """For each of KEYS, its number of tokens and its share in each layer."""
        tokens, layers = (
            F.one_hot(self.keys[slot], len(KEYS)).sum(0).tolist(),
            torch.stack(self.layers[slot]).T.tolist(),
        )
        return {name: {"tokens": n, "layers": shares} for name, n, shares in zip(KEYS, tokens, layers, strict=True)}


class Knockout:
    """One sequence, in which nothing after a span may attend to it."""

    def __init__(self, tokens: list[int], spans: list[range]) -> None:
        self.tokens, self.positions, self.spans = torch.tensor(tokens), torch.arange(len(tokens)), spans

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = attention.mask(query, key)
        for span in self.spans:
            mask[span.stop :, span.start : span.stop] = False
        return attention(query, key, value, mask)


def knockouts(labels: list[str], seed: str) -> list[list[range]]:
    """The copies of the task; then three spans as long as one copy, in the instructions, if those have the room."""
    runs: dict[str, list[range]] = {"task": [], "instructions": []}
    for label, run in groupby(enumerate(labels), lambda pair: pair[1]):
        places = [place for place, _ in run]
        runs.get(label, []).append(range(places[0], places[-1] + 1))
    length = len(runs["task"][0]) if runs["task"] else len(labels)
    starts = [start for run in runs["instructions"] for start in range(max(run.start, 1), run.stop - length + 1)]
    drawn = random.Random(seed).choices(starts, k=3) if starts else []
    return [runs["task"], *([range(start, start + length)] for start in drawn)]

"""Where a model looks while it writes an action, and what it loses when it may not. No full attention matrix exists."""

import random
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnll.agents.decoding import Decoder, Prompts
from tpnll.agents.regions import KEYS
from tpnll.kernels.shared_prefix import Attention, Recurrence


class Watched(Prompts):
    """Prompts with their replies, on a decoder's cache. It sums the attention of the rows that predict each action."""

    def __init__(
        self, decoder: Decoder, steps: dict[int, tuple[list[int], list[int], slice]], regions: dict[int, list[str]]
    ) -> None:
        """For each slot: a prompt, a reply and its action's place; for some, a region for each token of the prompt."""
        sequences = {slot: prompt + reply[:-1] for slot, (prompt, reply, _) in steps.items()}
        super().__init__(decoder, sequences, {slot: len(reply) for slot, (_, reply, _) in steps.items()})
        self.replies: dict[int, slice] = {}  # the rows that predict each reply, among the new tokens
        self.rows: dict[int, slice] = {}  # those that predict its action
        self.keys: dict[int, Tensor] = {}  # the place in KEYS of each token that those rows see
        self.layers: dict[int, list[Tensor]] = {slot: [] for slot in regions}
        for (slot, (prompt, reply, action)), end in zip(steps.items(), accumulate(self.lengths), strict=True):
            start, stop, _ = action.indices(len(reply))
            self.replies[slot] = slice(end - len(reply), end)
            self.rows[slot] = slice(end - len(reply) + start, end - len(reply) + stop)
            if slot in regions:
                names = ["sink", *regions[slot][1:], *["reply"] * len(reply)][: len(prompt) + stop - 1]
                self.keys[slot] = torch.tensor([KEYS.index(name) for name in names], device=decoder.model.device)

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, (stored, _) = (
            super().attend(attention, query, key, value),
            self.decoder.store(attention.layer, key, value),
        )
        for slot, names in self.keys.items():
            rows, keys = query[:, :, self.rows[slot]], stored[slot : slot + 1, :, : len(names)]
            weights = attention.weights(rows, keys, attention.mask(rows, keys)).mean((0, 1, 2))
            if attention.sinks is not None:  # they do the first token's job
                weights[0] += 1 - weights.sum()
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
    """The sequence that a slot holds, from `start` on. Nothing after a span may attend to it."""

    def __init__(self, decoder: Decoder, slot: int, start: int, spans: list[range]) -> None:
        self.decoder, self.slot, self.start, self.spans = decoder, slot, start, spans
        self.tokens = torch.tensor(decoder.held[slot][start:])
        self.positions = torch.arange(start, len(decoder.held[slot]))

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        held = (part[self.slot, None, :, : self.start] for part in self.decoder.store(attention.layer, key, value))
        key, value = (torch.cat(pair, 2) for pair in zip(held, (key, value), strict=True))
        mask = attention.mask(query, key)
        for span in self.spans:
            mask[max(0, span.stop - self.start) :, span.start : span.stop] = False
        return attention.masked(query, key, value, mask)

    def recur(self, recurrence: Recurrence, hidden: Tensor) -> Tensor:
        raise NotImplementedError("A recurrent layer would carry the span on.")


def knockouts(regions: list[str], seed: str) -> list[list[range]]:
    """The copies of the task; then three spans as long as one copy, in the instructions, if those have the room."""
    runs: dict[str, list[range]] = {"task": [], "instructions": []}
    for region, run in groupby(enumerate(regions), lambda pair: pair[1]):
        places = [place for place, _ in run]
        runs.get(region, []).append(range(places[0], places[-1] + 1))
    length = len(runs["task"][0]) if runs["task"] else len(regions)
    starts = [start for run in runs["instructions"] for start in range(max(run.start, 1), run.stop - length + 1)]
    drawn = random.Random(seed).choices(starts, k=3) if starts else []
    return [runs["task"], *([range(start, start + length)] for start in drawn)]

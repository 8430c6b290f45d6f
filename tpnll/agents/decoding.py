"""Batched generation over a KV cache that outlives the turn. Whatever any slot has computed is not computed again."""

import math
import random
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from tpnll.kernels.scorer import causal_model, head_of
from tpnll.kernels.shared_prefix import Attention, backbone, shared_length, takes_layouts
from tpnll.models import autocast, linear


class Request(NamedTuple):
    prompt: list[int]
    limit: int  # of new tokens
    seed: str = ""  # a reply's draws depend on this alone, and not on the rest of the batch


class Decoder:
    """Each slot holds one sequence, such as an episode. Make a new decoder when the weights change."""

    def __init__(self, model: Any, slots: int, stop_tokens: Collection[int], temperature: float = 0.0) -> None:
        self.model, self.stop_tokens, self.temperature = causal_model(model), stop_tokens, temperature
        self.held: list[list[int]] = [[] for _ in range(slots)]  # the tokens whose keys and values each slot holds
        self.cache: dict[tuple[int, int], Tensor] = {}  # (layer, key or value) → [slots, Hkv, capacity, d]
        self.own_caches: dict[int, dict[str, Cache]] = {}  # for models that take no layouts
        self.needed = 0  # the longest prompt so far, so that the cache grows once and not with each pass

    @torch.no_grad()
    def generate(self, requests: Mapping[int, Request], leave: int = 0) -> dict[int, list[int]]:
        """A reply for each slot that asks. It ends in a stop token, unless it was cut off or is of the last `leave`."""
        replies: dict[int, list[int]] = {slot: [] for slot in requests}
        randoms = {slot: random.Random(request.seed) for slot, request in requests.items()}
        going, fresh = sorted(requests), True
        self.needed = max([self.needed, *(len(request.prompt) for request in requests.values())])
        with autocast():
            head = head_of(self.model)
            while len(going) > leave:
                hidden = self._last_hidden({slot: requests[slot].prompt + replies[slot] for slot in going}, fresh)
                logits, fresh = head.finish(linear(hidden.to(head.weight.dtype), head.weight, head.bias)), False
                if self.temperature:
                    cumulative = (logits / self.temperature).softmax(-1).cumsum(-1)
                    draws = logits.new_tensor([[1 - randoms[slot].random()] for slot in going]) * cumulative[:, -1:]
                    tokens = torch.searchsorted(cumulative, draws)[:, 0]
                else:
                    tokens = logits.argmax(-1)
                for slot, token in zip(going, tokens.tolist(), strict=True):
                    replies[slot].append(token)
                going = [
                    s for s in going if replies[s][-1] not in self.stop_tokens and len(replies[s]) < requests[s].limit
                ]
        return replies

    def _last_hidden(self, sequences: dict[int, list[int]], fresh: bool) -> Tensor:
        """[sequences, D]. Unless they are fresh, each is one token longer than what its slot holds."""
        if not takes_layouts(self.model):
            return torch.stack([self._alone(slot, tokens, fresh) for slot, tokens in sequences.items()])
        found: list[Tensor] = []
        enough = 768 if self.model.device.type == "cpu" else 16384  # tokens in a pass, which bound its memory
        while rest := dict(list(sequences.items())[sum(map(len, found)) :]):
            layout = Prompts(self, rest, enough=enough) if fresh else NextTokens(self, rest)
            found.append(backbone(self.model, layout)[layout.last])
        return torch.cat(found)

    def _alone(self, slot: int, tokens: list[int], fresh: bool) -> Tensor:
        """On the model's own cache, which goes back under the name that it came with: that varies by version."""
        cache = {} if fresh else self.own_caches[slot]
        new = torch.tensor([tokens[-1:] if cache else tokens], device=self.model.device)
        output = self.model.base_model(new, use_cache=True, **cache)
        self.own_caches[slot] = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return output[0][0, -1]

    def store(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, with room for what the slots hold."""
        length = max(self.needed, *map(len, self.held))
        for part, like in enumerate((key, value)):
            if (layer, part) not in self.cache:
                self.cache[layer, part] = value.new_zeros(len(self.held), like.shape[1], 0, like.shape[3])
            if (capacity := self.cache[layer, part].shape[2]) < length:
                self.cache[layer, part] = F.pad(self.cache[layer, part], (0, 0, 0, length * 5 // 4 + 64 - capacity))
        return self.cache[layer, 0], self.cache[layer, 1]


class Prompts:
    """The tokens of new prompts that no slot holds yet. Each slot first copies its longest match.

    Once it has `enough` tokens, it leaves the other prompts for another pass.
    """

    def __init__(
        self, decoder: Decoder, prompts: dict[int, list[int]], anew: Mapping[int, int] = {}, enough: float = math.inf
    ) -> None:
        self.decoder, self.runs, self.lengths = decoder, [], list[int]()
        for slot, prompt in prompts.items():
            if sum(self.lengths) >= enough:
                break
            shared = [shared_length(held, prompt[: -anew.get(slot, 1)]) for held in decoder.held]
            source = slot if shared[slot] == max(shared) else shared.index(max(shared))
            self.runs.append((slot, source, shared[source], len(prompt)))
            self.lengths.append(len(prompt) - shared[source])
            decoder.held[slot] = prompt
        self.tokens = torch.tensor([token for slot, _, start, _ in self.runs for token in prompts[slot][start:]])
        self.positions = torch.cat([torch.arange(start, end) for _, _, start, end in self.runs])
        self.last: Any = torch.tensor(self.lengths).cumsum(0) - 1

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stores, outputs = self.decoder.store(attention.layer, key, value), []
        parts = (tensor.split(self.lengths, 2) for tensor in (query, key, value))
        for (slot, source, start, end), queries, *new in zip(self.runs, *parts, strict=True):
            for store, part in zip(stores, new, strict=True):
                if source != slot:
                    store[slot, :, :start] = store[source, :, :start]
                store[slot, :, start:end] = part[0]
            keys, values = (store[slot : slot + 1, :, :end] for store in stores)
            outputs.append(attention(queries, keys, values))
        return torch.cat(outputs, 2)


class NextTokens:
    """One more token in each slot that is still writing, and one attention call for them all."""

    def __init__(self, decoder: Decoder, sequences: dict[int, list[int]]) -> None:
        self.decoder, self.last, device = decoder, slice(None), decoder.model.device
        for slot, tokens in sequences.items():
            decoder.held[slot] = tokens
        self.tokens = torch.tensor([tokens[-1] for tokens in sequences.values()])
        self.positions = torch.tensor([len(tokens) - 1 for tokens in sequences.values()], device=device)
        self.slots, self.span = torch.tensor(list(sequences), device=device), slice(min(sequences), max(sequences) + 1)
        newest = torch.zeros(len(decoder.held), dtype=torch.long, device=device).index_put(
            (self.slots,), self.positions
        )
        self.age = newest[self.span, None, None, None] - torch.arange(max(map(len, sequences.values())), device=device)

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.decoder.store(attention.layer, key, value)
        keys[self.slots, :, self.positions] = key[0].transpose(0, 1).to(keys.dtype)
        values[self.slots, :, self.positions] = value[0].transpose(0, 1)
        # The heads that share a key head stand where a row's queries would, so no key is read twice.
        queries = query.new_zeros(len(keys), *query.shape[1::2]).index_put_((self.slots,), query[0].transpose(0, 1))
        length = self.age.shape[-1]
        mask = (self.age >= 0) & (self.age < (attention.window or length))
        queries = queries[self.span].unflatten(1, (key.shape[1], -1))
        output = attention(queries, keys[self.span, :, :length], values[self.span, :, :length], mask)
        return output.flatten(1, 2)[self.slots - self.span.start].transpose(0, 1)[None]

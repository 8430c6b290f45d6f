"""Batched generation over a KV cache that outlives the turn. Whatever any slot has computed is not computed again.

A greedy reply is guessed ahead, from drafts, recent replies and its own prompt. One pass checks the whole guess,
and only what the model would have chosen is kept. So a guess changes the time, and never the reply.

A recurrent layer cannot step back. So such a model gets no guesses, and its state is kept where prompts may part.
"""

import math
import random
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnll.agents.padding import PaddedBatch, padded_batches
from tpnll.kernels.scorer import causal_model, head_of
from tpnll.kernels.shared_prefix import (
    Attention,
    Recurrence,
    Segment,
    State,
    backbone,
    recurrent_layers,
    shared_length,
    takes_layouts,
)
from tpnll.models import autocast, linear

MATCHES = (16, 8, 4, 2)  # tokens; a guess is as long as the match that it follows
CPU_ROWS = 4  # one attention call pads each slot to the longest guess, and a CPU pays for that padding
STATES = 8  # of a recurrent model, in each slot: the earliest, which slots share, and the latest
HEADER = 8  # tokens at a prompt's end that the next turn may lack, such as Qwen3.5's empty thought


class Job(NamedTuple):
    prompt: list[int]
    limit: int  # of new tokens
    seed: str = ""  # a reply's draws depend on this alone, and not on the rest of the batch
    drafts: Sequence[list[int]] = ()  # likely replies, each after the end of its prompt


def spelled(tokens: Sequence[int]) -> str:
    """A character for each token, because only strings have a fast search."""
    return "".join(map(chr, tokens))


def continuation(text: str, sources: Sequence[str]) -> list[int]:
    """The tokens that follow the longest end of the text that a source has. The first source wins a tie."""
    for length in MATCHES:
        for source in sources:
            start = source.rfind(text[-length:], 0, -1)
            if start >= 0:
                return [ord(token) for token in source[start + length : start + 2 * length]]
    return []


class Decoder:
    """Each slot holds one sequence, such as an episode. Make a new decoder when the weights change."""

    def __init__(
        self,
        model: Any,
        slots: int,
        stop_tokens: Collection[int],
        temperature: float = 0.0,
        precision: str | None = None,
    ) -> None:
        self.model, self.stop_tokens, self.temperature = causal_model(model), stop_tokens, temperature
        self.precision = precision
        self.held: list[list[int]] = [[] for _ in range(slots)]  # the tokens whose keys and values each slot holds
        self.cache: dict[tuple[int, int], Tensor] = {}  # (layer, key or value) → [slots, Hkv, capacity, d]
        self.is_recurrent = bool(recurrent_layers(self.model))
        self.states: list[dict[int, State]] = [{0: {}} for _ in range(slots)]  # by the number of tokens before each
        self.batches: list[PaddedBatch] = []  # for models that take no layouts
        self.needed = 0  # the longest prompt so far, so that the cache grows once and not with each pass
        self.recent: deque[str] = deque(maxlen=64)  # replies, each after the end of its prompt

    @torch.no_grad()
    def generate(self, jobs: Mapping[int, Job], leave: int = 0) -> dict[int, list[int]]:
        """A reply for each slot that asks. It ends in a stop token, unless it was cut off or is of the last `leave`."""
        replies: dict[int, list[int]] = {slot: [] for slot in jobs}
        randoms = {slot: random.Random(job.seed) for slot, job in jobs.items()}
        texts = {slot: spelled(job.prompt) for slot, job in jobs.items()}
        going, fresh = sorted(jobs), True
        self.needed = max([self.needed, *(len(job.prompt) for job in jobs.values())])
        with autocast(self.precision):
            while len(going) > leave:
                guesses = {slot: self._guess(texts[slot], jobs[slot], replies[slot]) for slot in going}
                sequences = {slot: jobs[slot].prompt + replies[slot] + guesses[slot] for slot in going}
                rows = {slot: 1 + len(guesses[slot]) for slot in going}
                hidden, fresh = self._last_hidden(sequences, rows, fresh), False
                chosen = self._choose(hidden, [randoms[slot] for slot in going])
                for slot in list(going):
                    own, chosen = chosen[: rows[slot]], chosen[rows[slot] :]
                    new = own[: shared_length(own, guesses[slot]) + 1]
                    replies[slot] += new
                    texts[slot] += spelled(new)
                    if new[-1] in self.stop_tokens or len(replies[slot]) >= jobs[slot].limit:
                        self.recent.appendleft(texts[slot][-len(replies[slot]) - MATCHES[0] :])
                        going.remove(slot)
        return replies

    def _guess(self, text: str, job: Job, reply: list[int]) -> list[int]:
        """It leaves the reply's last token to the model."""
        if self.temperature or self.is_recurrent or not takes_layouts(self.model):
            return []
        guess = continuation(text, [*map(spelled, job.drafts), text, *self.recent])
        return list(takewhile(lambda token: token not in self.stop_tokens, guess[: job.limit - len(reply) - 1]))

    def _choose(self, hidden: Tensor, randoms: list[random.Random]) -> list[int]:
        """The next token after each row of [rows, D]. In sampling, each row has its own of the `randoms`."""
        head = head_of(self.model)
        logits = head.finish(linear(hidden.to(head.weight.dtype), head.weight, head.bias))
        if not self.temperature:
            return logits.argmax(-1).tolist()
        cumulative = (logits / self.temperature).softmax(-1).cumsum(-1)
        draws = logits.new_tensor([[1 - one.random()] for one in randoms]) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, draws)[:, 0].tolist()

    def _last_hidden(self, sequences: dict[int, list[int]], rows: dict[int, int], fresh: bool) -> Tensor:
        """Each sequence's last `rows`, end to end: [rows, D]. Unless it is fresh, its slot holds all before those."""
        if not takes_layouts(self.model):
            self.batches = padded_batches(self.model, sequences) if fresh else self.batches
            return torch.cat([batch.last_hidden(sequences) for batch in self.batches if batch.serves(sequences)])
        is_cpu = self.model.device.type == "cpu"
        if not fresh and (not is_cpu or max(rows.values()) <= CPU_ROWS):
            return backbone(self.model, NextTokens(self, sequences, rows))
        found: list[Tensor] = []
        enough = 768 if is_cpu else 16384  # tokens in a pass, which bound its memory
        while len(found) < len(sequences):
            layout = Prompts(self, dict(list(sequences.items())[len(found) :]), rows, enough)
            parts = backbone(self.model, layout).split(layout.lengths)
            found += [part[-rows[slot] :] for part, (slot, *_) in zip(parts, layout.runs, strict=True)]
        return torch.cat(found)

    def reusable(self, slot: int, shared: int) -> int:
        """How many of a slot's first `shared` tokens need not be computed again."""
        return max(place for place in self.states[slot] if place <= shared) if self.is_recurrent else shared

    def store(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, with room for what the slots hold."""
        length = max(self.needed, *map(len, self.held))
        for part, like in enumerate((key, value)):
            if (layer, part) not in self.cache:
                self.cache[layer, part] = value.new_zeros(len(self.held), like.shape[1], 0, like.shape[3])
            if (capacity := self.cache[layer, part].shape[2]) < length:
                self.cache[layer, part] = F.pad(self.cache[layer, part], (0, 0, 0, length * 5 // 4 + 64 - capacity))
        return self.cache[layer, 0], self.cache[layer, 1]


def slot_bytes(model: Any, precision: str | None) -> tuple[float, float]:
    """What a slot takes for each token, and for its recurrent states, from a pass over one token."""
    trial = Decoder(model, 1, (), 0.0, precision)
    if not takes_layouts(trial.model):
        config = trial.model.config.get_text_config()
        return 2 * config.num_hidden_layers * config.hidden_size * trial.model.dtype.itemsize, 0
    trial.generate({0: Job([0], 1)})
    state = [part for layer in trial.states[0].get(1, {}).values() for part in layer.values()]
    return sum(part[0, :, 0].nbytes for part in trial.cache.values()), STATES * sum(part.nbytes for part in state)


class Prompts:
    """The tokens of new prompts that no slot holds yet. Each slot first copies its longest match.

    Once it has `enough` tokens, it leaves the other prompts for another pass.
    """

    def __init__(
        self, decoder: Decoder, prompts: dict[int, list[int]], anew: Mapping[int, int], enough: float = math.inf
    ) -> None:
        """The last `anew` tokens of each prompt are computed in any case."""
        self.decoder, self.runs, self.lengths = decoder, [], list[int]()
        self.segments: list[Segment] = []
        for slot, prompt in prompts.items():
            if sum(self.lengths) >= enough:
                break
            shared = [shared_length(held, prompt[: -anew[slot]]) for held in decoder.held]
            reusable = [decoder.reusable(other, length) for other, length in enumerate(shared)]
            start = max(reusable)
            source = slot if reusable[slot] == start else reusable.index(start)
            self.runs.append((slot, source, start, len(prompt)))
            self.lengths.append(len(prompt) - start)
            decoder.held[slot] = prompt
            if decoder.is_recurrent:
                forks = {shared_length(prompt, prompts[other][: -anew[other]]) for other in prompts if other > slot}
                self._keep_states({*forks, max(shared), len(prompt) - anew[slot] - HEADER})
        self.tokens = torch.tensor([token for slot, _, start, _ in self.runs for token in prompts[slot][start:]])
        self.positions = torch.cat([torch.arange(start, end) for _, _, start, end in self.runs])

    def _keep_states(self, places: set[int]) -> None:
        """Cut the latest run at these places, and give its slot the states there."""
        slot, source, start, end = self.runs[-1]
        states = {place: state for place, state in self.decoder.states[source].items() if place <= start}
        for before, after in pairwise([start, *sorted(place for place in places if start < place < end), end]):
            states[after] = {}
            self.segments.append(Segment(after - before, [states[before]], [states[after]]))
        kept = list(states)[: STATES // 2] + list(states)[-STATES // 2 :]
        self.decoder.states[slot] = {place: states[place] for place in kept}

    def recur(self, recurrence: Recurrence, hidden: Tensor) -> Tensor:
        return recurrence(hidden, self.segments)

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
    """A few more tokens in each slot that is still writing, and one attention call for them all."""

    def __init__(self, decoder: Decoder, sequences: dict[int, list[int]], rows: dict[int, int]) -> None:
        self.decoder, self.span = decoder, slice(min(sequences), max(sequences) + 1)
        places, self.states = [], list[State]()
        for slot, tokens in sequences.items():
            if decoder.is_recurrent:  # the latest state moves on with the slot
                self.states.append(dict(decoder.states[slot].pop(len(decoder.held[slot]))))
                decoder.states[slot][len(tokens)] = self.states[-1]
            decoder.held[slot] = tokens
            for row, position in enumerate(range(len(tokens) - rows[slot], len(tokens))):
                places.append((tokens[position], position, slot - self.span.start, row))
        self.tokens, self.positions, self.slots, self.rows = torch.tensor(places, device=decoder.model.device).T
        grid = self.positions.new_zeros(self.span.stop - self.span.start, max(rows.values()))
        grid[self.slots, self.rows] = self.positions
        keys = torch.arange(max(map(len, sequences.values())), device=grid.device)
        self.age = grid[:, None, :, None] - keys  # [slots, 1, rows, keys]
        self.masks: dict[tuple[int | None, int], Tensor] = {}

    def recur(self, recurrence: Recurrence, hidden: Tensor) -> Tensor:
        return recurrence(hidden, [Segment(len(self.states), self.states, self.states)])

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = (part[self.span] for part in self.decoder.store(attention.layer, key, value))
        keys[self.slots, :, self.positions] = key[0].transpose(0, 1)
        values[self.slots, :, self.positions] = value[0].transpose(0, 1)
        slots, _, rows, length = self.age.shape
        queries = query.new_zeros(slots, query.shape[1], rows, query.shape[3])
        queries[self.slots, :, self.rows] = query[0].transpose(0, 1)
        # The heads that share a key head become further rows of it, so no key is read twice.
        window, groups = attention.window, query.shape[1] // key.shape[1]
        if (window, groups) not in self.masks:
            self.masks[window, groups] = ((self.age >= 0) & (self.age < (window or length))).repeat(1, 1, groups, 1)
        grouped = queries.view(slots, key.shape[1], groups * rows, -1)
        if attention.sinks is not None:
            attention = attention._replace(sinks=attention.sinks.expand(-1, rows, 1).reshape(key.shape[1], -1, 1))
        output = attention.masked(grouped, keys[:, :, :length], values[:, :, :length], self.masks[window, groups])
        return output.reshape(slots, query.shape[1], rows, -1)[self.slots, :, self.rows].transpose(0, 1)[None]

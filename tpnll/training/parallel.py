"""A model on one rank or many: whole or sharded, all weights or LoRA. Both trainers use it."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from tpnll import ranks, stopping
from tpnll.kernels.scorer import Scorer, Sequences, causal_model, reply_nll
from tpnll.kernels.shared_prefix import Stem, padded_size, takes_layouts, tree_size
from tpnll.lm import adapters, linear, models
from tpnll.training import batches
from tpnll.training.batches import Count, Scored, stem_of

T = TypeVar("T")
S = TypeVar("S", bound=Scored)


def _layers(scorer: Scorer) -> list[Any]:
    names = set(causal_model(scorer)._no_split_modules or ())
    return [module for module in scorer.modules() if type(module).__name__.removeprefix("FSDP") in names]


def shard(scorer: Scorer) -> None:
    """Layer by layer, so that no device holds the whole model. The head stays with the root, which runs the kernel."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if ranks.has_bf16() else MixedPrecisionPolicy()
    mesh = dist.init_device_mesh(ranks.device().type, (dist.get_world_size(),))
    for module in [*_layers(scorer), scorer]:
        fully_shard(module.float(), mesh=mesh, mp_policy=policy, reshard_after_forward=True)


def whole(tensor: Tensor) -> Tensor:
    """A weight or a gradient, gathered if its rows are sharded.

    Not `full_tensor`: on gloo, two threads race to record its collective's name, and corrupt the heap (torch 2.13).
    """
    if not isinstance(tensor, DTensor):
        return tensor
    local, rows = tensor.to_local(), math.ceil(len(tensor) / ranks.WORLD)
    gathered = local.new_empty(ranks.WORLD, rows, *tensor.shape[1:])
    dist.all_gather(list(gathered), torch.cat([local, gathered[0, len(local) :]]))  # the last ranks' are padded
    return gathered.flatten(0, 1)[: len(tensor)]


class Model:
    """A scorer on this rank's device. A reference gets the dtype and the code path of the model that trains."""

    def __init__(
        self,
        source: models.Source,
        micro_tokens: int = 4096,
        checkpointing: bool = False,
        lora_rank: int = 0,
        fsdp: bool = False,
        trainable: bool = False,
        seed: int = 0,
    ) -> None:
        self.micro_tokens, self.always_checkpoints = micro_tokens, checkpointing
        self.lora_rank, self.seed, self.sharded = lora_rank, seed, fsdp and ranks.WORLD > 1
        dtype = torch.bfloat16 if lora_rank and ranks.has_bf16() else torch.float32
        model = models.load(source, "auto" if self.sharded and not source.adapter else dtype)
        self.network = (
            adapters.trainable(model, source.adapter, lora_rank, seed) if trainable else model.requires_grad_(False)
        )
        linear.speed_up(self.network)
        self.scorer = Scorer(self.network).eval()
        if self.sharded:
            shard(self.scorer)
        self.scorer.to(ranks.device())
        self.source, self.checkpointing = source, False
        for layer in _layers(self.scorer):
            layer.forward = partial(self._layer, layer.forward)

    def _layer(self, forward: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Checkpointing by the micro-batch. The one in transformers needs training mode, and with it dropout."""
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    @cached_property
    def count(self) -> Count:
        """A first pass shows whether this model can share prefixes. Sharded ranks make it together."""
        tokens = self.scorer.tokens
        with torch.no_grad(), ranks.autocast():
            reply_nll(self.scorer, [[0]], [[0]])
        self.scorer.tokens = tokens
        return tree_size if takes_layouts(causal_model(self.scorer)) else padded_size

    def micro_batches(self, episodes: Iterable[Sequence[S]]) -> list[list[S]]:
        return batches.micro_batches(episodes, self.micro_tokens, self.count)

    def nll(self, prompts: Sequences, replies: Sequences, temperature: float = 1.0) -> list[Tensor]:
        """Each reply's token NLLs. A micro-batch that could not be cut down to size is checkpointed."""
        size = self.count([[*prompt, *reply] for prompt, reply in zip(prompts, replies, strict=True)])
        self.checkpointing = self.always_checkpoints or size > self.micro_tokens
        if self.sharded:  # FSDP searches its inputs for tensors, and would walk a list token by token
            prompts, replies = ([array("l", tokens) for tokens in part] for part in (prompts, replies))
        with ranks.autocast():
            return reply_nll(self.scorer, prompts, replies, temperature)

    def in_step(self, micro_batches: Sequence[list[S]]) -> Iterator[list[S]]:
        """Yield this rank's micro-batches, a pass each. The gradient is whole only after the last.

        What they all start with is computed once. Sharded ranks cannot do that, and must make equally many passes.
        """
        passes = max(ranks.gather(len(micro_batches))) if self.sharded else len(micro_batches)
        has_stem = self.count is tree_size and passes > 1 and not self.sharded
        with self._stem([step for batch in micro_batches for step in batch] if has_stem else []):
            for i in range(passes):
                if i < len(micro_batches) and not stopping.requested():
                    yield micro_batches[i]
                elif self.sharded:
                    blank = self.nll([[0]], [[0]])[0].sum() * 0
                    self.scorer.tokens -= 1
                    if blank.requires_grad:
                        blank.backward()
        stopping.check()

    @contextmanager
    def _stem(self, steps: Sequence[Scored]) -> Iterator[None]:
        model, tokens = causal_model(self.scorer), stem_of(steps)
        self.checkpointing = self.always_checkpoints or len(tokens) > self.micro_tokens
        with ranks.autocast():
            stem = self.scorer.stem = Stem(model, tokens) if tokens else None
        try:
            yield
        finally:
            self.scorer.stem = None
        if stem:
            self.scorer.tokens += len(tokens)
            stem.backward()

    def save(self, folder: Path) -> None:
        """As `from_pretrained` or peft opens it. Every rank takes part, and the first one writes."""
        saved = ((name, w) for name, w in self.network.named_parameters() if w.requires_grad or not self.lora_rank)
        gathered = ((name, whole(weight.detach())) for name, weight in saved)  # with a multimodal model's frozen towers
        state = {name: weight.cpu() for name, weight in gathered if ranks.RANK == 0}
        if ranks.RANK == 0:
            stored = self.network.state_dict()
            state |= {name: buffer for name, buffer in self.network.named_buffers() if name in stored}
            options = {"save_embedding_layers": False} if self.lora_rank else {}  # else peft asks the Hub
            self.network.save_pretrained(folder, state_dict=state, **options)
            if self.lora_rank:  # for its stop tokens
                self.network.generation_config.save_pretrained(folder)

    def sampler(self) -> Any:
        """The model to generate with: a frozen copy, unless the trained one will do.

        Sharded ranks could generate only in lockstep. An adapter that is not merged nearly doubles the operators for
        each token, and merging it in place would round the frozen weights.
        """
        if not (self.sharded or self.lora_rank):
            return self.network
        if any(getattr(module, "merged_adapters", None) for module in self._copy.modules()):
            self._copy.unmerge_adapter()
        for name, weight in self.network.named_parameters():
            self._copy.get_parameter(name).copy_(whole(weight.detach()))
        if self.lora_rank:
            self._copy.merge_adapter()
        return self._copy

    @cached_property
    def _copy(self) -> Any:
        model = models.load(self.source, torch.bfloat16 if ranks.has_bf16() else torch.float32)
        model = adapters.trainable(model, self.source.adapter, self.lora_rank, self.seed)
        linear.speed_up(model)
        return model.requires_grad_(False).eval().to(ranks.device())

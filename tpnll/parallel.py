"""A model that trains, on one rank or many: micro-batches, sharding, the optimiser's state, and what fits in memory."""

import json
import math
import resource
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig

from tpnll import models, ranks
from tpnll.cli import UserError, flag, say, warn
from tpnll.kernels.scorer import Scorer, Sequences, causal_model, reply_nll
from tpnll.kernels.shared_prefix import Stem, padded_size, recurrent_layers, shared_length, takes_layouts, tree_size
from tpnll.models import auto_class, autocast, has_bf16
from tpnll.tokens import Source

T = TypeVar("T")
Count = Callable[[Sequence[list[int]]], int]  # how many tokens a model computes for some sequences
CPU_TOKENS, MOST_TOKENS, FEWEST_TOKENS = 4096, 16384, 512  # in a micro-batch, by default
HEADROOM = 0.7  # of the memory that is left, the share for activations. The allocator and the kernels need some too.
HEAP = 1.3  # a CPU's activations take this many times their size, because its heap fragments
MOMENTUM = 0.9  # AdamW's β1


@dataclass(frozen=True)
class Optimization:
    """The optimiser."""

    lr: float | None = flag(None, "peak rate (default: 1e-5, for relabel 8e-6; LoRA or under 1,024 wide: 5e-5)", low=0)
    warmup: float = flag(0.05, "share of the updates over which the learning rate rises", low=0, high=1)
    final_lr: float = flag(0.1, "share of --lr that is left at the end of its linear decay", low=0, high=1)
    weight_decay: float = flag(0.0, "AdamW's weight decay, on matrices only", low=0)
    max_grad_norm: float = flag(1.0, "the gradient is clipped to this norm; 0 turns that off", low=0)


@dataclass(frozen=True)
class Memory:
    """Memory."""

    micro_tokens: int | None = flag(None, "tokens computed in a pass (default: what fits; on a CPU up to 4096)", low=1)
    checkpointing: bool = flag(False, "gradient checkpointing always, not just past --micro-tokens")
    lora_rank: int = flag(0, "train a LoRA adapter of this rank; 0 trains all weights", low=0)
    fsdp: bool = flag(False, "shard weights, gradients and optimiser state over the ranks")


class Scored(Protocol):
    """A reply, under one prompt or several."""

    @property
    def reply(self) -> list[int]: ...

    def sequences(self) -> list[list[int]]: ...


S = TypeVar("S", bound=Scored)


def size(steps: Iterable[Scored], count: Count = tree_size) -> int:
    return count([sequence for step in steps for sequence in step.sequences()])


def stem_of(steps: Sequence[Scored]) -> list[int]:
    """What all the prompts start with, short of any token that predicts a reply."""
    prompts = [sequence[: -len(step.reply) - 1] for step in steps for sequence in step.sequences()] or [[]]
    return prompts[0][: shared_length(min(prompts), max(prompts))]


def micro_batches(episodes: Iterable[Sequence[S]], budget: int, count: Count = tree_size) -> list[list[S]]:
    """Pack episodes' steps into passes of at most `budget` tokens, keeping together what shares most.

    Cutting a chat episode saves nothing, since its last step holds it all. Such a micro-batch may exceed the budget.
    A CPU gains nothing from size itself, so there a tree outgrows the largest episode only for what it shares, and
    at most threefold.
    """

    tokens = partial(size, count=count)

    def cut(steps: Sequence[S], limit: float) -> list[Sequence[S]]:
        middle = len(steps) // 2
        return [steps] if tokens(steps) <= limit else cut(steps[:middle], limit) + cut(steps[middle:], limit)

    parts: list[Sequence[S]] = []
    for steps in sorted(filter(None, episodes), key=lambda steps: steps[0].sequences()):
        longest = max(tokens([step]) for step in steps)
        parts += cut(steps, budget if 2 * longest <= budget else max(budget, 1.5 * longest))
    stem = len(stem_of([step for part in parts for step in part]))
    ample = max([stem + 1024, *map(tokens, parts)]) if ranks.device().type == "cpu" else budget
    batches: list[list[S]] = []
    for part in parts:
        for batch in batches[:-4:-1]:  # the latest few, which are also the most alike
            joined = tokens([*batch, *part])
            shares = joined - tokens(batch) < 0.9 * (tokens(part) - stem)
            if joined <= min(budget, 3 * ample if shares else ample):
                batch += part
                break
        else:
            batches.append(list(part))
    return batches


def _layers(scorer: Scorer) -> list[Any]:
    names = set(causal_model(scorer)._no_split_modules or ())
    return [module for module in scorer.modules() if type(module).__name__.removeprefix("FSDP") in names]


def shard(scorer: Scorer, is_bf16: bool) -> None:
    """Layer by layer, so that no device holds the whole model. The head stays with the root, which runs the kernel."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if is_bf16 else MixedPrecisionPolicy()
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

    def __init__(self, source: Source, memory: Memory, trainable: bool = False, seed: int = 0) -> None:
        self.source, self.micro_tokens = source, memory.micro_tokens or CPU_TOKENS
        self.lora_rank, self.sharded = memory.lora_rank, memory.fsdp and ranks.WORLD > 1
        self.always_checkpoints, self.checkpointing = memory.checkpointing, False
        is_bf16 = has_bf16(source.precision)
        self.precision = "bf16" if is_bf16 else "fp32"
        # In bf16 the model is the rounded weights. The fp32 ones only gather the updates, and alone are another model.
        self.is_rounded = is_bf16 and not self.lora_rank
        dtype = torch.bfloat16 if self.lora_rank and is_bf16 else torch.float32
        model = models.load(source, "auto" if self.sharded and not source.adapter else dtype)
        if trainable:
            self.network = models.trainable(model, source.adapter, self.lora_rank, seed)
        else:
            self.network = model.requires_grad_(False)
        models.speed_up(self.network)
        self.scorer = Scorer(self.network).eval()
        if self.sharded:
            shard(self.scorer, is_bf16)
        self.scorer.to(ranks.device())
        for layer in _layers(self.scorer):
            layer.forward = partial(self._layer, layer.forward)
        self.weights = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}

    def _layer(self, forward: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Checkpointing by the micro-batch. The one in transformers needs training mode, and with it dropout."""
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    @cached_property
    def count(self) -> Count:
        """A first pass shows whether this model can share prefixes. Sharded ranks make it together."""
        tokens = self.scorer.tokens
        with torch.no_grad(), autocast(self.precision):
            reply_nll(self.scorer, [[0]], [[0]])
        self.scorer.tokens = tokens
        return tree_size if takes_layouts(causal_model(self.scorer)) else padded_size

    def micro_batches(self, episodes: Iterable[Sequence[S]]) -> list[list[S]]:
        return micro_batches(episodes, self.micro_tokens, self.count)

    def nll(self, prompts: Sequences, replies: Sequences, temperature: float = 1.0) -> list[Tensor]:
        """Each reply's token NLLs. A micro-batch that could not be cut down to size is checkpointed."""
        size = self.count([[*prompt, *reply] for prompt, reply in zip(prompts, replies, strict=True)])
        self.checkpointing = self.always_checkpoints or size > self.micro_tokens
        if self.sharded:  # FSDP searches its inputs for tensors, and would walk a list token by token
            prompts, replies = ([array("l", tokens) for tokens in part] for part in (prompts, replies))
        with autocast(self.precision):
            return reply_nll(self.scorer, prompts, replies, temperature)

    def in_step(self, micro_batches: Sequence[list[S]]) -> Iterator[list[S]]:
        """Yield this rank's micro-batches, a pass each. The gradient is whole only after the last.

        What they all start with is computed once. Sharded ranks cannot do that, and must make equally many passes.
        """
        passes = max(ranks.gather(len(micro_batches))) if self.sharded else len(micro_batches)
        has_stem = self.count is tree_size and passes > 1 and not self.sharded
        with self._stem([step for batch in micro_batches for step in batch] if has_stem else []):
            for i in range(passes):
                if i < len(micro_batches) and not ranks.stop_requested():
                    yield micro_batches[i]
                elif self.sharded:
                    blank = self.nll([[0]], [[0]])[0].sum() * 0
                    self.scorer.tokens -= 1
                    if blank.requires_grad:
                        blank.backward()
        ranks.check_stop()

    @contextmanager
    def _stem(self, steps: Sequence[Scored]) -> Iterator[None]:
        model, tokens = causal_model(self.scorer), stem_of(steps)
        self.checkpointing = self.always_checkpoints or len(tokens) > self.micro_tokens
        with autocast(self.precision):
            stem = self.scorer.stem = Stem(model, tokens) if tokens else None
        try:
            yield
        finally:
            self.scorer.stem = None
        if stem:
            self.scorer.tokens += len(tokens)
            stem.backward()

    def adamw(self, weight_decay: float = 0.0, momentum: float = MOMENTUM) -> torch.optim.AdamW:
        """The loop sets its learning rate."""
        matrices = [weight for weight in self.weights.values() if weight.ndim > 1]
        vectors = [weight for weight in self.weights.values() if weight.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, lr=0.0, betas=(momentum, 0.95), fused=True)

    def clip_gradient(self, max_norm: float) -> float:
        """Sum the ranks' gradients, and clip that unless `max_norm` is 0. Returns its norm before clipping."""
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        gradients = [weight.grad for weight in self.weights.values()]
        if self.sharded:
            torch._foreach_mul_(gradients, ranks.WORLD)  # FSDP took the mean
        elif ranks.WORLD > 1:  # once per update and without DDP, so that ranks may make unequal numbers of passes
            for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                work.wait()
        norm: Any = torch.nn.utils.clip_grad_norm_(self.weights.values(), max_norm or math.inf)
        return (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()

    def has_diverged(self) -> bool:
        """Weights can be finite and still overflow in use. So this tries them on a few tokens, both ways."""
        self.network.zero_grad()
        with autocast(self.precision):
            loss = reply_nll(self.scorer, [[1, 2]], [[3, 4]])[0].sum()
        loss.backward()
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        tensors = [loss, *gradients, *self.weights.values()]
        norms = torch.stack([(t.to_local() if isinstance(t, DTensor) else t).detach().norm() for t in tensors])
        self.network.zero_grad()
        return not all(ranks.gather(bool(norms.isfinite().all())))

    def save_optimizer(self, optimizer: torch.optim.Optimizer, folder: Path) -> None:
        """Each rank's rows of each moment, and of the fp32 weights if `save` rounds them.

        As safetensors, because torch's distributed checkpoints hold a pickle.
        """
        if self.sharded or ranks.RANK == 0:
            state = {}
            for name, weight in self.weights.items():
                unrounded = {"weight": weight.detach()} if self.is_rounded else {}
                for key, value in (optimizer.state[weight] | unrounded).items():
                    state[f"{key}/{name}"] = value.to_local() if isinstance(value, DTensor) else value
            folder.mkdir(parents=True, exist_ok=True)
            save_file(state, folder / f"rank-{ranks.RANK:05}.safetensors")

    def restore_optimizer(self, optimizer: torch.optim.Optimizer, folder: Path) -> None:
        """Load what `save_optimizer` wrote, at any world size."""
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("rank-*"))]
            for entry in files[0].keys():  # noqa: SIM118 (not a dict)
                key, name = entry.split("/", 1)
                weight, parts = self.weights[name], [file.get_tensor(entry) for file in files]
                value = (parts[0].clone() if key == "step" else torch.cat(parts).view(weight.shape)).to(weight.device)
                if isinstance(weight, DTensor) and key != "step":
                    value = distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
                if key == "weight":
                    weight.detach().copy_(value)
                else:
                    optimizer.state[weight][key] = value

    def peak_memory(self) -> float:
        """In GB: the GPU's if there is one, else this process's."""
        if ranks.device().type == "cuda":
            return torch.cuda.max_memory_allocated() / 1e9
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9

    def save(self, folder: Path) -> None:
        """As `from_pretrained` or peft opens it. Every rank takes part, and the first one writes."""
        saved = ((name, w) for name, w in self.network.named_parameters() if w.requires_grad or not self.lora_rank)
        gathered = ((name, whole(weight.detach())) for name, weight in saved)  # with a multimodal model's frozen towers
        dtype = torch.bfloat16 if self.is_rounded else torch.float32
        state = {name: weight.to("cpu", dtype) for name, weight in gathered if ranks.RANK == 0}
        if ranks.RANK == 0:
            stored = self.network.state_dict()
            state |= {name: buffer for name, buffer in self.network.named_buffers() if name in stored}
            options = {"save_embedding_layers": False} if self.lora_rank else {}  # else peft asks the Hub
            self.network.save_pretrained(folder, state_dict=state, **options)
            if self.lora_rank:  # for its stop tokens
                self.network.generation_config.save_pretrained(folder)
            else:  # transformers wrote the dtype of the weights in memory
                models.write_config(folder, json.loads((folder / "config.json").read_text()), dtype)


# Memory, calculated from the model's shapes before any weights are loaded


class Estimate(NamedTuple):
    """In bytes."""

    state: float  # weights, gradients and AdamW's moments
    copies: float  # casts, gathered weights, the head's gradient, and GRPO's other models
    per_token: float  # activations

    def total(self, tokens: int) -> float:
        return self.state + self.copies + tokens * self.per_token


def memory_needed(
    source: Source, lora_rank: int, fsdp: bool, checkpointing: bool, reference: bool = False, generates: bool = False
) -> Estimate:
    """`reference` and `generates` are for GRPO, which keeps a second model and may sample from a third."""
    config = AutoConfig.from_pretrained(source.weights, trust_remote_code=False)
    with torch.device("meta"):
        model = auto_class(config).from_config(config, trust_remote_code=False)
    config = config.get_text_config()
    weights, head = model.num_parameters(), model.get_output_embeddings()
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear) and layer is not head]
    adapter = lora_rank * sum(layer.in_features + layer.out_features for layer in layers)
    shards, half = ranks.WORLD if fsdp else 1, 2 if has_bf16(source.precision) else 4

    frozen = weights * (half if lora_rank and shards == 1 else 4)
    state = frozen + 16 * adapter if lora_rank else 16 * weights
    copies = frozen / shards if reference else 0.0
    if generates and shards > 1:
        copies += half * weights
    if shards > 1:
        copies += 2 * head.weight.numel() * (half + 4)  # the embedding and the head, and their gradients
    elif not lora_rank:
        copies += head.weight.numel() * (half + 8)  # each pass makes their gradients anew
        copies += half * weights if half == 2 and not checkpointing else 0  # autocast keeps each cast

    kept, depth = _kept_per_token(model, half), config.num_hidden_layers
    kept = 2 * kept / depth + depth * 4 * config.hidden_size if checkpointing else kept
    return Estimate(state / shards, copies, kept * (HEAP if ranks.device().type == "cpu" else 1))


def _kept_per_token(model: Any, size: int) -> float:
    """Bytes for the backward pass, at `size` for a number. The factors are fitted to ten families of models.

    What is kept follows the widths that go into and out of the matrices. Norms keep theirs in fp32.
    """
    experts, kept = 2 * getattr(model.config.get_text_config(), "num_experts_per_tok", 0), 0.0
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.Conv1d):  # of a recurrent layer, whose plain torch kernels keep much
            kept += 32 * module.in_channels
        elif not isinstance(module, torch.nn.Embedding):
            for weight in module.parameters(recurse=False):
                kept += (size + 1.7) * sum(weight.shape[-2:]) * {2: 1, 3: experts}.get(weight.ndim, 0)
    for layer in recurrent_layers(model):  # Mamba's attention within a chunk
        kept += 8 * size * getattr(layer, "num_heads", 0) * getattr(layer, "chunk_size", 0)
    return kept


def token_budget(needed: Estimate, given: int | None, refuses: bool = True) -> int:
    """--micro-tokens, or else what fits the device with the least free memory. A run that cannot fit is refused."""
    free = min(ranks.gather(ranks.free_memory()))
    if refuses and needed.state > free:  # this part is a count, and the others are estimates
        raise UserError(
            f"The weights and the optimiser's state need {needed.state / 1e9:.1f} GB on each device, and "
            f"{free / 1e9:.1f} GB are free. Train an adapter with --lora-rank 16, or shard over more GPUs with --fsdp."
        )
    fitting = HEADROOM * (free - needed.state - needed.copies) / needed.per_token
    most = MOST_TOKENS if ranks.device().type == "cuda" else CPU_TOKENS
    # In steps of 512, so that a resumed run mostly gets the same budget.
    tokens = given or min(most, max(FEWEST_TOKENS, int(fitting) // FEWEST_TOKENS * FEWEST_TOKENS))
    if needed.total(tokens) > free:  # a CPU's run would be killed without a word
        warn(f"Only {free / 1e9:.1f} GB are free. If that runs out, lower --micro-tokens, or add --lora-rank 16.")
    return tokens


def fitted_memory(
    source: Source, given: Memory, reference: bool = False, generates: bool = False, refuses: bool = True
) -> Memory:
    """Say how much memory a run will need, and settle its --micro-tokens. A dry run is not to be refused."""
    needed = memory_needed(source, given.lora_rank, given.fsdp, given.checkpointing, reference, generates)
    tokens = token_budget(needed, given.micro_tokens, refuses)
    precision = "bf16" if has_bf16(source.precision) else "fp32"
    say(f"The run needs about {needed.total(tokens) / 1e9:.1f} GB on each device, in {precision}.")
    return Memory(tokens, given.checkpointing, given.lora_rank, given.fsdp)

"""What training will need on each device, calculated from the model's shapes before any weights are loaded."""

from typing import NamedTuple

import torch
from transformers import AutoConfig

from tpnll import ranks
from tpnll.cli import UserError
from tpnll.lm.models import Source, auto_class

CPU_TOKENS, MOST_TOKENS, FEWEST_TOKENS = 4096, 16384, 512  # in a micro-batch, by default
HEADROOM = 0.7  # of the memory that is left, the share for activations. The allocator and the kernels need some too.


class Estimate(NamedTuple):
    """In bytes."""

    state: float  # weights, gradients and AdamW's moments
    copies: float  # casts, gathered weights, and GRPO's other models
    per_token: float  # activations

    def describe(self, tokens: int) -> str:
        parts = self.state, self.copies, tokens * self.per_token
        return (
            "Memory on each device, estimated: {:.1f} GB. That is {:.1f} for weights and optimiser state, {:.1f} for "
            "copies of weights, and {:.1f} for the activations of {:,} tokens."
        ).format(*(size / 1e9 for size in (sum(parts), *parts)), tokens)


def estimate(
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
    shards, half = ranks.WORLD if fsdp else 1, 2 if ranks.has_bf16() else 4

    frozen = weights * (half if lora_rank and shards == 1 else 4)
    state = frozen + 16 * adapter if lora_rank else 16 * weights
    copies = frozen / shards if reference else 0.0
    if generates and (lora_rank or shards > 1):
        copies += half * weights
    if shards > 1:
        copies += 2 * head.weight.numel() * (half + 4)  # the embedding and the head, and their gradients
    elif half == 2 and not (lora_rank or checkpointing):
        copies += half * weights  # autocast keeps each cast for the backward pass

    # A layer keeps four vectors of its MLP's width, and about sixteen of the model's, some of them in fp32.
    width, depth = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None)
    layer = half * 4 * (inner if isinstance(inner, int) else 4 * width) + (24 + 4 * half) * width
    return Estimate(state / shards, copies, layer + depth * 4 * width if checkpointing else depth * layer)


def token_budget(needed: Estimate, given: int | None) -> int:
    """--micro-tokens, or else what fits the GPU with the least free memory. A run that cannot fit is refused."""
    if ranks.device().type != "cuda":
        return given or CPU_TOKENS
    free = min(ranks.gather(torch.cuda.mem_get_info()[0]))
    if needed.state > free:  # this part is a count, and the others are estimates
        raise UserError(
            f"The weights and the optimiser's state need {needed.state / 1e9:.1f} GB on each GPU, and {free / 1e9:.1f} "
            "GB are free. Train an adapter with --lora-rank 16, or shard over more GPUs with --fsdp."
        )
    fitting = HEADROOM * (free - needed.state - needed.copies) / needed.per_token
    # In steps of 512, so that a resumed run mostly gets the same budget.
    return given or min(MOST_TOKENS, max(FEWEST_TOKENS, int(fitting) // FEWEST_TOKENS * FEWEST_TOKENS))

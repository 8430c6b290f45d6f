"""The NLLs of replies under prompts, from one backbone pass and one kernel launch. Needs the two files beside it.

    nll, nll_swapped = paired_nll(model, vanilla_prompts, swapped_prompts, replies)

If you take this folder:
- Name it anything but `kernels`: transformers imports a package of that name.
- Pass the model as you would call it, wrapped by peft, DDP or FSDP2. An unwrapped one skips their hooks.
- A reply is its content and the end-of-turn token, with the same ids in both branches.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .fused_nll import Head, token_nll
from .shared_prefix import Stem, TokenTree, agrees, forward_as, hidden_states, takes_layouts, to_device

Sequences = Sequence[Sequence[int]]


def causal_model(model: nn.Module) -> Any:
    """The Hugging Face model under any wrappers."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def head_of(model: Any) -> Head:
    """A model's output layer. The first call compares it with the model's own logits."""
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    if not isinstance(layer, nn.Linear):
        raise ValueError(f"The head is a {type(layer).__name__}, not a plain linear layer. Leave it out of adapters.")
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    head = Head(layer.weight, layer.bias, scale, getattr(config, "final_logit_softcapping", None))
    is_sharded = hasattr(layer.weight, "to_local") or layer.weight.ndim != 2
    if not hasattr(model, "_head_checked") and not is_sharded:
        seen: list[Tensor] = []
        with torch.no_grad(), model.base_model.register_forward_hook(lambda _, __, output: seen.append(output[0][0])):
            tokens = torch.arange(5, 10, device=model.device)[None]
            logits = type(model).forward(model, input_ids=tokens, use_cache=False).logits[0]
            if seen and not agrees(head.logits(seen[0]), logits):
                raise ValueError(f"{type(model).__name__} makes its logits in a way that `head_of` does not know.")
        model._head_checked = True
    return head


class Scorer(nn.Module):
    """Backbone and head in one `forward`, so that DDP and FSDP can wrap both."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.tokens = 0  # how many the backbone has computed
        self.stem: Stem | None = None  # if set, every prompt starts with it and goes on

    def forward(self, prompts: Sequences, replies: Sequences, temperature: float = 1.0) -> Tensor:
        """The NLL of each reply's tokens under its prompt, end to end: fp32 [reply tokens]."""
        if not prompts or not all(map(len, [*prompts, *replies])):
            raise ValueError("Give at least one step, and at least one token in each prompt and each reply.")
        model = causal_model(self.model)
        head, layer = head_of(model), model.get_output_embeddings()
        hidden = self.reply_states(prompts, replies)
        targets = to_device(torch.tensor([token for reply in replies for token in reply]), hidden.device)
        options: dict[str, Any] = {"scale": head.scale, "softcap": head.softcap, "temperature": temperature}
        # A head that FSDP2 or ZeRO-3 shards by itself is whole only while its layer is being called.
        with forward_as(layer, lambda states: token_nll(states, layer.weight, targets, bias=layer.bias, **options)):
            return layer(hidden)

    def reply_states(self, prompts: Sequences, replies: Sequences) -> Tensor:
        """The hidden state that predicts each reply token: [reply tokens, D]."""
        model = causal_model(self.model)
        tree = TokenTree([[*prompt, *reply[:-1]] for prompt, reply in zip(prompts, replies, strict=True)], self.stem)
        self.tokens += len(tree.tokens) if takes_layouts(model) else len(tree.paths) * max(map(len, tree.paths))
        rows = torch.cat([nodes[-len(reply) :] for nodes, reply in zip(tree.nodes, replies, strict=True)])
        return hidden_states(model, tree).index_select(0, to_device(rows, model.device))


def reply_nll(model: nn.Module, prompts: Sequences, replies: Sequences, temperature: float = 1.0) -> list[Tensor]:
    """Each reply's token NLLs, fp32 [its length], from a causal model or a `Scorer`, wrapped or not."""
    if any(isinstance(module, Scorer) for module in model.modules()):
        nll = model(prompts, replies, temperature)
    else:
        inner = causal_model(model)
        with forward_as(inner, lambda *_, **__: Scorer(inner)(prompts, replies, temperature)):
            nll = model(input_ids=None)
    return list(nll.split([len(reply) for reply in replies]))


def paired_nll(
    model: nn.Module, vanilla_prompts: Sequences, swapped_prompts: Sequences, replies: Sequences
) -> tuple[Tensor, Tensor]:
    """Each step's mean token NLL under its own task and under the replacement: fp32 [steps] each."""
    if not len(vanilla_prompts) == len(swapped_prompts) == len(replies):
        raise ValueError("Give one vanilla prompt, one swapped prompt and one reply for each step.")
    nll = reply_nll(model, [*vanilla_prompts, *swapped_prompts], [*replies, *replies])
    means = torch.stack([tokens.mean() for tokens in nll])
    return means[: len(replies)], means[len(replies) :]

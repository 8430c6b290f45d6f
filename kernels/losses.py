"""The floor, the margin and GRPO's loss, each for every step or token. This file needs only torch."""

import math

import torch
from torch import Tensor

KL_REACH = 2.0  # nats; a swapped token's KL term is at most e² − 3


def floor_loss(nll: Tensor, nll_swapped: Tensor, ref_nll: Tensor, ref_nll_swapped: Tensor, eps: float = 1e-6) -> Tensor:
    """max(0, log ρ_ref − log ρ) for each step. All are [steps], and each NLL is a mean over a reply's tokens."""
    log_rho = nll_swapped.clamp(min=1e-12).log() - (nll + eps).log()
    log_rho_ref = ref_nll_swapped.clamp(min=1e-12).log() - (ref_nll + eps).log()
    return torch.relu(log_rho_ref - log_rho)


def margin_loss(nll_swapped: Tensor, margin: float = 1.0) -> Tensor:
    """max(0, log m − log NLL_swapped) for each decisive step, [steps]. It is 0 once the old reply's NLL reaches m."""
    return torch.relu(math.log(margin) - nll_swapped.clamp(min=1e-12).log())


def grpo_loss(
    logp: Tensor, old_logp: Tensor, ref_logp: Tensor, advantage: Tensor, clip: float, beta: float
) -> tuple[Tensor, Tensor]:
    """The loss and the k3 estimate of KL for each token. All are [tokens]."""
    ratio = (logp - old_logp).exp()
    clipped = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    kl = (ref_logp - logp).expm1() - (ref_logp - logp)
    return beta * kl - clipped, kl


def bounded_reference(ref_logp: Tensor, logp: Tensor) -> Tensor:
    """The reference's log-probabilities, brought within reach of the model's. All are [tokens].

    A swapped reply was not sampled under its prompt, so the model may find a token all but impossible, and k3 grows
    exponentially with that. This bounds the term and its gradient, and still pulls toward the reference.
    """
    return ref_logp.clamp(logp.detach() - KL_REACH, logp.detach() + KL_REACH)

"""The paper's toy model, in our reading: a linear policy, z_t = W_task·τ + W_state·s_t, trained on next actions.

The task τ is the same at every step, so its gradient sees only the episode's mean residual, in which the steps' errors
cancel. The state's gradient sees each of them. The data are our own, and this illustrates: it shows nothing of agents.
`python -m experiments.study.toy` draws docs/toy.png.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnll.diagnosis.plots import panels

TASKS, PHASES, WIDTH, STEPS, NOISE = 4, 8, 16, 16, 0.3


def gradients(w_task: Tensor, w_state: Tensor, task: Tensor, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Each episode's ∂L/∂W_task = δ̄ τᵀ and ∂L/∂W_state = mean(δ_t s_tᵀ), with δ_t = softmax(z_t) − y_t.

    The weights are [A, D], task [E, D], states [E, T, D] and actions [E, T]. Both gradients are [E, A, D].
    """
    residuals = ((task @ w_task.T)[:, None] + states @ w_state.T).softmax(-1) - F.one_hot(actions, len(w_task))
    return residuals.mean(1)[:, :, None] * task[:, None], residuals.mT @ states / states.shape[1]


def episodes(count: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """A state is a noisy sign of a phase, which sets the action. In the last phase, the task does. All have norm 1."""
    generator = torch.Generator().manual_seed(seed)
    signs = F.normalize(torch.randn(TASKS + PHASES, WIDTH, generator=generator), dim=-1)
    task, phase = torch.arange(count) % TASKS, torch.arange(STEPS).expand(count, -1) % PHASES
    states = signs[TASKS + phase] + NOISE * torch.randn(count, STEPS, WIDTH, generator=generator)
    return signs[task], F.normalize(states, dim=-1), phase + (phase == PHASES - 1) * task[:, None]


def train(updates: int = 300, seed: int = 0) -> Tensor:
    """Gradient descent from zero. The mean norm of an episode's two gradients before each update, [updates, 2]."""
    data, weights, norms = episodes(256, seed), torch.zeros(2, PHASES + TASKS - 1, WIDTH), []
    for _ in range(updates):
        both = torch.stack(gradients(weights[0], weights[1], *data))
        norms.append(both.norm(dim=(2, 3)).mean(1))
        weights -= 4 * both.mean(1)
    return torch.stack(norms)


if __name__ == "__main__":
    figure, (norms, ratio) = panels(1, 2, 3)
    on_task, on_state = train().T
    norms.plot(on_task, label="on the task's weights")
    norms.plot(on_state, label="on the state's weights")
    norms.set(xlabel="updates", title="An episode's gradient norm", ylim=0)
    norms.legend(frameon=False)
    ratio.plot(on_task / on_state, color="0.2")
    ratio.set(xlabel="updates", title="The task's over the state's", ylim=0)
    figure.savefig("docs/toy.png", dpi=110)

"""Our side of a timed update, on a CPU or a GPU."""

import math
from collections.abc import Callable, Sequence

from experiments.benchmarks.timing import Entry
from tpnll import train_sft
from tpnll.models import has_bf16
from tpnll.parallel import Memory, Model
from tpnll.probes import Draw
from tpnll.tokens import Example, Source, examples

LAM = 0.1
FLAGS = train_sft.Settings(lam=LAM, lr=0.0, micro_tokens=4096)  # so that every contender meets the same weights
HIGH_FLOOR = 1.0, 1e4  # reference NLLs that keep every hinge active, which is the costliest case


def same_loss(source: Source, *entries: Entry) -> None:
    losses = [entry.result for entry in entries]
    if not all(math.isclose(loss, losses[0], abs_tol=2e-2 if has_bf16(source.precision) else 1e-4) for loss in losses):
        raise AssertionError(f"The contenders do not compute the same loss: {losses}")


class Trainee:
    """Our model, with its optimiser's state in place."""

    def __init__(self, source: Source, memory: Memory = FLAGS) -> None:
        self.model = Model(source, memory, trainable=True)
        self.optimizer = self.model.adamw()
        self.updating(lambda: self.model.nll([[0]], [[0]])[0].item())()

    def updating(self, backward: Callable[[], float]) -> Callable[[], float]:
        def update() -> float:
            loss = backward()
            self.model.clip_gradient(1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            return loss

        return update

    def update(self, draws: Sequence[Draw], lam: float, objective: str = "floor") -> Callable[[], float]:
        """A whole update, from text. The floor's includes the reference's pass, for which the model stands in."""

        def backward() -> float:
            episodes = tokenized([draw if lam else draw._replace(swap=None) for draw in draws], self.model.source)
            if lam and objective == "floor":
                train_sft.score(self.model, [[step for step in steps if step.swapped] for steps in episodes])
            return train_sft.forward_backward(self.model, episodes, train_sft.Method(objective=objective), lam)["loss"]

        return self.updating(backward)


def tokenized(draws: Sequence[Draw], source: Source) -> list[list[Example]]:
    return [[step._replace(reference=HIGH_FLOOR) for step in examples(draw, source, "reply")] for draw in draws]

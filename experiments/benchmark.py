"""Time tpnll beside the plain way to get the same result, and check that it is the same.

    python -m experiments.benchmark sft --data alfworld.jsonl.gz     # one update with the floor
    python -m experiments.benchmark rollouts --model demo            # greedy ALFWorld episodes
    python -m experiments.benchmark grpo --model demo                # one GRPO batch

Contenders take turns, and each figure is a median. Those that score every step separately are slow, and run once.
"""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, Literal

import torch

from experiments import naive
from tpnll import models, ranks, train_grpo, train_sft
from tpnll.batches import examples, micro_batches
from tpnll.cli import UserError, flag, launch, say
from tpnll.parallel import Model, Optimizer
from tpnll.perturb import Pool
from tpnll.plan import Plan
from tpnll.prompts import Prompting
from tpnll.reference import score, with_reference
from tpnll.rollouts import Environments, Playing, Policy, Rollout, model_policy
from tpnll.runs import peak_memory


@dataclass(frozen=True)
class Settings(Prompting):
    job: Literal["sft", "rollouts", "grpo"] = flag("sft", "what to time", positional=True)
    model: str = flag(models.DEFAULT_MODEL, "a Hub name, a model folder or a run folder")
    data: str | None = flag(None, "sft: the episodes, of which the first are used (default: the built-in ones)")
    episodes: int | None = flag(None, "in the batch (default: 2 for sft, else 8)", low=1)
    repeats: int = flag(3, "timings of each contender", low=1)


def race(contenders: dict[str, Callable[[], Any]], repeats: int, once: Collection[str] = ()) -> dict[str, Any]:
    """Print each contender's time as a multiple of the first's, and return what each gave."""
    times, results = {name: list[float]() for name in contenders}, {}
    for repeat in range(repeats):
        for name in (name for name in contenders if not (repeat and name in once)):
            started = time.perf_counter()
            results[name] = contenders[name]()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            times[name].append(time.perf_counter() - started)
            say(f"{name}: {times[name][-1]:.1f} s; the process has peaked at {peak_memory():.1f} GB")
    ours = median(next(iter(times.values())))
    print("| | median s | range | n | × the first row |\n|---|---|---|---|---|")
    for name, some in times.items():
        spread, ratio = f"{min(some):.1f}–{max(some):.1f}", median(some) / ours
        print(f"| {name} | {median(some):.1f} | {spread} | {len(some)} | {ratio:.2f} |")
    return results


def updating(optimizer: Optimizer, backward: Callable[[], float]) -> Callable[[], float]:
    """A whole update. The learning rate is 0, so that every contender meets the same weights."""

    def update() -> float:
        optimizer.step(1, loss := backward())
        return loss

    return update


def check_losses(*losses: float) -> None:
    print(f"Losses: {', '.join(f'{loss:.6f}' for loss in losses)}")
    if not all(math.isclose(loss, losses[0], abs_tol=1e-2 if ranks.has_bf16() else 1e-4) for loss in losses):
        raise AssertionError("The contenders do not compute the same loss.")


def sft(settings: Settings, source: models.Source) -> None:
    flags = train_sft.Settings(data=settings.data, lr=0.0)
    plan = Plan(flags, settings.seed, swaps=True)
    draws = plan.draws([(0, i) for i in range(min(settings.episodes or 2, len(plan.episodes)))])
    model, reference = Model(source, flags, trainable=True), Model(source, flags)
    optimizer, episodes = Optimizer(model, 1), [examples(draw, source, "reply") for draw in draws]
    scores, steps = score(reference, episodes), [step for episode in episodes for step in episode]
    print(f"{len(episodes)} episodes, {len(steps)} steps, {sum(len(step.reply) for step in steps)} reply tokens.")

    def ours(lam: float) -> float:
        tokenized = [examples(draw if lam else draw._replace(replacement=None), source, "reply") for draw in draws]
        return train_sft.measure(
            model, [*map(with_reference, tokenized, scores)] if lam else tokenized, replace(flags, lam=lam)
        )["loss"]

    def four_passes(groups: Any) -> Callable[[], float]:
        return updating(optimizer, lambda: naive.floor(model.network, reference.network, groups, flags.lam))

    updating(optimizer, lambda: ours(flags.lam))()  # the first update also allocates the optimiser's state
    contenders: dict[str, Callable[[], Any]] = {
        "tpnll, --lam 0.1, reference cached": updating(optimizer, lambda: ours(flags.lam)),
        "tpnll, the reference pass alone": lambda: score(reference, episodes),
        "tpnll, --lam 0": updating(optimizer, lambda: ours(0)),
        "four passes for each episode": four_passes(episodes),
        "four passes for each step": four_passes([[step] for step in steps]),
    }
    first, _, _, *others = race(contenders, settings.repeats, once=["four passes for each step"]).values()
    check_losses(first, *others)


def rollouts(settings: Settings, source: models.Source) -> None:
    count, model = settings.episodes or 8, models.load_frozen(source)
    with Environments(Playing(workers=count)) as environments:
        games, states = environments.games("test")[:count], []
        policy = model_policy(model, source, count, 0.0)

        def recording(waiting: dict[int, Rollout]) -> Any:
            states.append({slot: replace(r, messages=r.messages[:], turns=r.turns[:]) for slot, r in waiting.items()})
            return policy(waiting)

        list(environments.play(map(Rollout, games), recording))
    print(f"{len(games)} episodes, {sum(map(len, states))} steps. The environment's time is left out.")

    def replay(policy: Policy) -> list[Any]:
        return [policy(waiting) for waiting in states]

    contenders = {
        "tpnll": lambda: replay(model_policy(model, source, count, 0.0)),
        "generate for each step": lambda: replay(naive.generate_policy(model, source)),
    }
    ours, theirs = race(contenders, settings.repeats).values()
    print(f"Equal token for token: {ours == theirs}")


def grpo(settings: Settings, source: models.Source) -> None:
    flags = train_grpo.Settings(lr=0.0, group_size=settings.episodes or 8, seed=settings.seed)
    model, reference = Model(source, flags, trainable=True), Model(source, flags)
    with Environments(flags) as environments:
        games = environments.games("train")
        pool, optimizer = Pool(game.task for game in games), Optimizer(model, 1)
        list(environments.play([Rollout(games[0]) for _ in environments.workers], environments.expert))  # start them
        for game in reversed(games[-20:]):  # the first ones are the demonstrations
            group = [Rollout(game, f"{settings.seed} {game.id} {i}") for i in range(flags.group_size)]
            started, environments.seconds = time.perf_counter(), 0.0
            list(environments.play(group, model_policy(model.sampler(), source, flags.workers, flags.temperature)))
            playing, (trained, _) = (
                time.perf_counter() - started,
                train_grpo.swap_losers([group], source, pool.draw, flags),
            )
            if trained:
                break
        else:
            raise UserError("Twenty groups were flat. Give a --model that wins some games and loses others.")
    samples = [sample for rollout in trained for sample in rollout]
    print(f"{game.id}: {len(group)} rollouts, {len(samples)} steps.")
    print(f"Environment {environments.seconds:.1f} s, generation {playing - environments.seconds:.1f} s. The update:")

    def ours() -> float:
        fresh = [[replace(sample) for sample in rollout] for rollout in trained]
        batches = micro_batches(fresh, lambda sample: [sample.prompt + sample.reply], flags.micro_tokens)
        return train_grpo.measure(model, reference, batches, flags)["loss"]

    def separately() -> float:
        return naive.grpo(model.network, reference.network, samples, flags.clip, flags.beta)

    contenders = {"tpnll": updating(optimizer, ours), "every step separately": updating(optimizer, separately)}
    check_losses(*race(contenders, settings.repeats, once=["every step separately"]).values())


def main(settings: Settings) -> None:
    source = models.locate(settings.model, settings)
    print(f"{settings.model} on {ranks.device().type}, {torch.get_num_threads()} threads, torch {torch.__version__}.")
    {"sft": sft, "rollouts": rollouts, "grpo": grpo}[settings.job](settings, source)


if __name__ == "__main__":
    launch(main, Settings, __doc__)

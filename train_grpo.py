"""Multi-turn GRPO, in which some of the losing rollouts are trained under another task.

    torchrun train_grpo.py --model ckpt/ --env alfworld --k 20 --out grpo/

The paper replaces the task of k% of the rollouts with a negative advantage, and keeps their advantages. Ours: each such
rollout is swapped with probability k/100, and takes the original's place; its old and reference log-probabilities are
those under the swapped prompt; a flat group is dropped. docs/method.md has the reasons.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from tpnll import models, ranks, stopping
from tpnll.batches import Draw, examples, micro_batches
from tpnll.cli import UserError, flag, launch, warn
from tpnll.envs import Game
from tpnll.parallel import Model
from tpnll.perturbations import replacer
from tpnll.plan import digest
from tpnll.reference import locate_reference
from tpnll.rollouts import Environments, Playing, Rollout, check_grammar, model_policy, summary
from tpnll.runs import Training, open_run


@dataclass(frozen=True)
class Settings(Training, Playing):
    model: str | None = flag(None, f"a Hub name, a model folder or a run (default: ckpt, else {models.DEFAULT_MODEL})")
    out: str = flag("grpo", "the run folder")
    split: Literal["train", "test", "ood"] = flag("train", "the games to train on")
    k: float = flag(20, "percent of the negative-advantage rollouts to swap; 0 is plain GRPO", low=0, high=100)
    swap: Literal["replace", "add"] = flag("replace", "whether a swapped rollout takes the original's place")
    pool: str | None = flag(None, "a file of tasks to draw replacements from (default: those of --split)")
    pairs: str | None = flag(None, "a file of {task, replacement} records, to use in the place of a pool")
    group_size: int = flag(8, "rollouts of each game", low=2)
    batch_size: int = flag(2, "games per batch, over all ranks", low=1)
    updates_per_batch: int = flag(1, "updates on each batch of rollouts", low=1)
    max_steps: int = flag(30, "updates", low=1)
    temperature: float = flag(1.0, "for sampling and for scoring", low=0.01)
    clip: float = flag(0.2, "the ratio is clipped to 1 ± this", low=0)
    beta: float = flag(0.01, "β, the weight of the KL to the reference; at 0 none is loaded", low=0)
    ref: str | None = flag(None, "the reference (default: --model)")
    penalty: float = flag(0.01, "taken off the reward, a score from 0 to 1, for each malformed reply", low=0)
    lr: float | None = flag(None, "peak learning rate (default: 1e-6; 2e-5 with LoRA or under 1,024 wide)", low=0)
    eval_episodes: int = flag(16, "games of test, and of ood, in each held-out score; 0 turns that off", low=0)


@dataclass
class Sample:
    """A step to train on. Its log-probabilities are [reply tokens], and are filled in as they are first computed."""

    prompt: list[int]
    reply: list[int]
    advantage: float
    old: Tensor | None = None
    reference: Tensor | None = None


def advantages(rewards: Tensor) -> Tensor:
    """[rollouts of a group] → the same."""
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4)


def grpo_loss(
    logp: Tensor, old_logp: Tensor, ref_logp: Tensor, advantage: Tensor, clip: float, beta: float
) -> tuple[Tensor, Tensor]:
    """The loss and the k3 estimate of KL for each token. All are [tokens]."""
    ratio = (logp - old_logp).exp()
    clipped = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    kl = (ref_logp - logp).expm1() - (ref_logp - logp)
    return beta * kl - clipped, kl


def swap_losers(
    groups: list[list[Rollout]],
    source: models.Source,
    replacement: Callable[[str, str], str | None],
    settings: Settings,
) -> tuple[list[list[Sample]], dict[str, float]]:
    """The steps of each rollout that is trained, and counts of what happened."""
    trained = []
    counts: Any = Counter()
    for group in groups:
        counts["crashed"] += sum(bool(rollout.crash) for rollout in group)
        group = [rollout for rollout in group if not rollout.crash]
        rewards = [rollout.score - settings.penalty * rollout.malformed for rollout in group]
        counts.update(rollouts=len(group), success=sum(rollout.success for rollout in group))
        counts["reward"] += sum(rewards)
        if len(group) < 2 or math.isclose(min(rewards), max(rewards), abs_tol=1e-9):
            counts["flat_groups"] += 1
            continue
        for rollout, advantage in zip(
            group, advantages(torch.tensor(rewards, dtype=torch.float64)).tolist(), strict=True
        ):
            negative = advantage < -1e-9  # a reward at the mean may round to either side
            drawn = negative and random.Random(f"swap {rollout.seed}").random() < settings.k / 100
            steps = examples(
                Draw(rollout.episode(), replacement(rollout.game.task, rollout.seed) if drawn else None),
                source,
                "reply",
            )
            swapped = [Sample(step.swapped, step.reply, advantage) for step in steps if step.swapped]
            swapped = swapped if len(swapped) == len(steps) else []  # whole or not at all
            counts.update(negative=negative, swapped=bool(swapped), unswappable=drawn and not swapped)
            if not swapped or settings.swap == "add":
                trained.append([Sample(step.prompt, step.reply, advantage) for step in steps])
            trained.append(swapped)
    return trained, counts


def measure(model: Model, reference: Model | None, batches: list[list[Sample]], settings: Settings) -> dict[str, Any]:
    """Accumulate the gradient of one update, of which each rank gives its micro-batches."""

    def logp(model: Model, batch: list[Sample]) -> list[Tensor]:
        return [-nll for nll in model.nll([s.prompt for s in batch], [s.reply for s in batch], settings.temperature)]

    if reference:
        with torch.no_grad():
            for batch in reference.in_step([batch for batch in batches if batch[0].reference is None]):
                for sample, values in zip(batch, logp(reference, batch), strict=True):
                    sample.reference = values
    tokens = ranks.total(n=sum(len(sample.reply) for batch in batches for sample in batch))["n"]
    sums = torch.zeros(2, device=ranks.device())
    for batch in model.in_step(batches):
        columns = []
        for sample, now in zip(batch, logp(model, batch), strict=True):
            sample.old = now.detach() if sample.old is None else sample.old  # these weights sampled the batch
            ref = now.detach() if sample.reference is None else sample.reference
            columns.append((now, sample.old, ref, torch.full_like(now, sample.advantage)))
        current, old, ref, advantage = map(torch.cat, zip(*columns, strict=True))
        loss, kl = grpo_loss(current, old, ref, advantage, settings.clip, settings.beta)
        (loss.sum() / tokens).backward()
        sums += torch.stack([loss.sum(), kl.sum()]).detach() / tokens
    totals = ranks.total(loss=sums[0].item(), kl=sums[1].item())
    return {"loss": totals["loss"], "kl": totals["kl"] if reference and tokens else None, "reply_tokens": tokens}


def batch_of(games: list[Game], number: int, settings: Settings) -> list[tuple[int, Game]]:
    """A batch's games, each with its place in the endless, reshuffled stream of them."""
    places = range(number * settings.batch_size, (number + 1) * settings.batch_size)
    return [
        (i, random.Random(f"{settings.seed} {i // len(games)}").sample(games, len(games))[i % len(games)])
        for i in places
    ]


def train(settings: Settings, source: models.Source, environments: Environments) -> None:
    if not (games := environments.games(settings.split)):
        raise UserError(f"{settings.env} has no games in --split {settings.split}.")
    held_out = {
        split: environments.games(split)[: settings.eval_episodes]
        for split in ("test", "ood")
        if settings.eval_episodes
    }
    replacement = replacer([game.task for game in games], settings.pool, settings.pairs)
    if settings.k and not any(replacement(game.task, 0) for game in games):
        raise UserError(f"All tasks of {settings.env} have one goal. Give others with --pool or --pairs, or use --k 0.")
    ref_source = locate_reference(settings.ref, source, settings)
    if ref_source.template.tokenizer.get_vocab() != source.template.tokenizer.get_vocab():
        raise UserError("The KL compares token by token, so --ref needs the tokenizer of --model.")
    hashes = {
        "games (--env)": digest((game.id, game.task) for game in games),
        "replacements (--pool, --pairs)": digest(
            replacement(g.task, 0) for g in games if settings.pool or settings.pairs
        ),
        "model": models.fingerprint(source),
        "reference": models.fingerprint(ref_source) if settings.ref else "",
    }
    with open_run(settings, source, settings.max_steps, hashes, settings.updates_per_batch) as run:
        if run.is_finished(evaluates=bool(held_out)):
            return
        model, optimizer = run.start()
        reference = Model(ref_source, settings) if settings.beta else None

        def play(rollouts: list[Rollout], temperature: float) -> list[Rollout]:
            policy = model_policy(model.sampler(), source, settings.workers, temperature)
            list(environments.play(rollouts, policy))
            stopping.check()
            return rollouts

        def evaluate() -> dict[str, Any]:
            scores = {}
            for split, some in held_out.items():
                found = summary(sum(ranks.gather(play([*map(Rollout, ranks.share(some))], 0.0)), []))
                scores |= {f"{split}_{name}": found[name] for name in ("episodes", "success", "score", "invalid")}
            return scores

        flat = 0
        for update in run.updates(evaluate if held_out else None):
            number, reused = divmod(update - 1, settings.updates_per_batch)
            started, environments.seconds = time.perf_counter(), 0.0
            if not reused:
                groups = [
                    [Rollout(game, f"{settings.seed} {place} {game.id} {i}") for i in range(settings.group_size)]
                    for place, game in ranks.share(batch_of(games, number, settings))
                ]
                play([rollout for group in groups for rollout in group], settings.temperature)
                rollouts, counts = swap_losers(groups, source, replacement, settings)
                batches = micro_batches(rollouts, lambda sample: [sample.prompt + sample.reply], settings.micro_tokens)
                n = Counter(ranks.total(**counts))
                if not n["rollouts"]:
                    raise UserError("Every episode of a batch crashed. Mend the environment, and add --resume.")
                for pick in (max, min) if groups else ():
                    run.append(
                        "rollouts", {"step": update} | pick(groups[0], key=lambda r: r.score).record(settings.env)
                    )
                flat = flat + 1 if n["flat_groups"] == settings.batch_size else 0
                if flat % 10 == 3:
                    warn(FLAT.format(flat, n["success"] / n["rollouts"]))
            playing = time.perf_counter() - started
            metrics = measure(model, reference, batches, settings)
            outcome = optimizer.step(update, metrics["loss"], apply=metrics["reply_tokens"] > 0)
            metrics |= {name: n[name] / n["rollouts"] for name in ("reward", "success")}
            metrics |= {name: n[name] for name in ("negative", "swapped", "flat_groups")}
            outcome |= {name: n[name] for name in ("crashed", "unswappable")}
            run.log(
                metrics,
                outcome | {"env_seconds": environments.seconds, "sampling_seconds": playing - environments.seconds},
            )


FLAT = (
    "Every group of the last {} batches was flat, at {:.0%} success, so nothing is learnt. If the model never wins, "
    "train it on demonstrations first (train_sft.py). If it always does, use harder games. Else raise --group-size "
    "or --temperature."
)


def main(settings: Settings) -> None:
    source = models.locate(settings.model or ("ckpt" if Path("ckpt").is_dir() else models.DEFAULT_MODEL), settings)
    if settings.lr is None:
        settings = replace(settings, lr=2e-5 if settings.lora_rank or source.width < 1024 else 1e-6)
    check_grammar(source, settings.env)
    with Environments(settings) as environments:
        train(settings, source, environments)


if __name__ == "__main__":
    launch(main, Settings, __doc__)

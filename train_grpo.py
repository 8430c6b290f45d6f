"""Multi-turn GRPO, in which some of the losing rollouts are trained under another task.

    torchrun train_grpo.py --model ckpt/ --env alfworld --k 20 --out grpo/

The paper replaces the task of k% of the rollouts with a negative advantage, and keeps their advantages. That is
`--swap replace`. It also penalises the steps that are right for both tasks, so by default only the decisive step is
swapped. docs/method.md has the other choices that are ours, and their reasons.

A copy of this file runs anywhere once the package is installed. It imports no other script.
"""

import math
import random
import time
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tpnll import models, ranks
from tpnll.agents.local import LocalAgent
from tpnll.cli import UserError, digest, flag, launch, warn
from tpnll.envs import Game
from tpnll.envs.rollouts import Environments, Playing, Rollout, check_grammar, check_tools, summary
from tpnll.episodes import Prompting
from tpnll.kernels.losses import bounded_reference, grpo_loss
from tpnll.models import has_bf16, locate_reference
from tpnll.parallel import Memory, Model, Optimization, fitted_memory, whole
from tpnll.probes import Draw, Swap
from tpnll.runs import Output, Run, resumed
from tpnll.swaps.decisive import swap_of
from tpnll.swaps.pools import Replacer, replacer
from tpnll.tokens import Source, examples

TIE = 1e-9  # rewards this close differ by rounding alone
MOST_UNSWAPPABLE = 20  # drawn rollouts in a row, before a warning


@dataclass(frozen=True)
class Method:
    """The method."""

    k: float = flag(20, "percent of the negative-advantage rollouts to swap; 0 is plain GRPO", low=0, high=100)
    swap: Literal["decisive", "replace", "add"] | None = flag(
        None, "swap the decisive step (the default); every step, as in the paper; or every step of an added copy"
    )
    pool: str | None = flag(None, "a file of tasks to draw replacements from (default: those of --split)")
    pairs: str | None = flag(None, "a file of {task, replacement} records, to use instead of a pool")
    temperature: float = flag(1.0, "for sampling and for scoring", low=0.01)
    clip: float = flag(0.2, "the ratio is clipped to 1 ± this", low=0)
    beta: float = flag(0.01, "β, the weight of the KL to the reference; at 0 none is loaded", low=0)
    ref: str | None = flag(None, "the reference (default: --model)")
    penalty: float = flag(0.01, "taken off the reward, a score from 0 to 1, for each malformed reply", low=0)


@dataclass(frozen=True)
class Games:
    """The model and the games."""

    model: str | None = flag(None, f"a Hub name, a model folder or a run (default: ckpt, else {models.DEFAULT_MODEL})")
    split: Literal["train", "test", "ood"] = flag("train", "the games to train on")
    group_size: int = flag(8, "rollouts of each game", low=2)
    batch_size: int = flag(2, "games per batch, over all ranks", low=1)
    updates_per_batch: int = flag(1, "updates on each batch of rollouts", low=1)
    max_steps: int = flag(30, "updates", low=1)
    eval_episodes: int = flag(16, "games of test, and of ood, in each evaluation; 0 turns that off", low=0)


@dataclass(frozen=True)
class Settings(Method, Games, Playing, Prompting, Optimization, Memory, Output):
    out: str = flag("grpo", "where the run is written")
    lr: float | None = flag(None, "peak learning rate (default: 1e-6; 2e-5 with LoRA or under 1,024 wide)", low=0)


@dataclass
class TrainedStep:
    """A step to train on. Its log-probabilities are [reply tokens], and are filled in as they are first computed."""

    prompt: list[int]
    reply: list[int]
    advantage: float
    old: Tensor | None = None
    reference: Tensor | None = None
    swapped: bool = False

    def sequences(self) -> list[list[int]]:
        return [self.prompt + self.reply]


def reward(rollout: Rollout, penalty: float) -> float:
    return rollout.score - penalty * rollout.malformed


def advantages(rewards: Tensor) -> Tensor:
    """[rollouts of a group] → the same."""
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4)


def with_advantages(group: list[Rollout], penalty: float) -> list[tuple[Rollout, float]]:
    """A crashed rollout leaves its group. A group that is then flat teaches nothing, and is dropped whole."""
    group = [rollout for rollout in group if not rollout.crash]
    rewards = torch.tensor([reward(rollout, penalty) for rollout in group], dtype=torch.float64)
    if len(group) < 2 or rewards.max() - rewards.min() < TIE:
        return []
    return list(zip(group, advantages(rewards).tolist(), strict=True))


def drawn_for(rollout: Rollout, task: str | None, method: Method) -> Draw:
    """A rollout in which no action is wrong for the replacement has no decisive step, and is then not swapped."""
    episode = rollout.episode()
    if not task or method.swap in ("replace", "add"):
        return Draw(episode, Swap(task) if task else None)
    decisive = swap_of(episode, task).decisive
    return Draw(episode, None if decisive is None else Swap(task, step=decisive))


def swap_losers(
    groups: list[list[Rollout]], source: Source, replacement: Replacer, method: Method
) -> tuple[list[list[TrainedStep]], Counter[str]]:
    """The steps of each rollout that is trained, and counts of what happened."""
    trained, counts = [], Counter[str]()
    for group in groups:
        graded = with_advantages(group, method.penalty)
        counts["flat_groups"] += not graded
        for rollout, advantage in graded:
            negative = advantage < -TIE
            drawn = negative and random.Random(f"swap {rollout.seed}").random() < method.k / 100
            draw = drawn_for(rollout, replacement(rollout.game.task, rollout.seed) if drawn else None, method)
            steps = examples(draw, source, "reply")
            wanted = [step for step in steps if draw.swap and draw.swap.step in (None, step.step)]
            swapped = bool(wanted) and all(step.swapped for step in wanted)  # all of them or none
            if not swapped or method.swap == "add":
                trained.append([TrainedStep(step.prompt, step.reply, advantage) for step in steps])
            if swapped:
                shown = [TrainedStep(s.swapped or s.prompt, s.reply, advantage, swapped=bool(s.swapped)) for s in steps]
                trained.append(shown)
            counts.update(negative=negative, swapped=swapped, unswappable=drawn and not swapped)
    return trained, counts


def forward_backward(
    model: Model, reference: Model | None, batches: list[list[TrainedStep]], method: Method
) -> dict[str, Any]:
    """Accumulate the gradient of one update, of which each rank gives its micro-batches."""

    def logp(model: Model, batch: list[TrainedStep]) -> list[Tensor]:
        return [-nll for nll in model.nll([s.prompt for s in batch], [s.reply for s in batch], method.temperature)]

    if reference:
        with torch.no_grad():
            for batch in reference.in_step([batch for batch in batches if batch[0].reference is None]):
                for step, values in zip(batch, logp(reference, batch), strict=True):
                    step.reference = values
    tokens = ranks.total(n=sum(len(step.reply) for batch in batches for step in batch))["n"]
    total_loss, total_kl = torch.zeros(2, device=ranks.device())
    for batch in model.in_step(batches):
        columns = []
        for step, now in zip(batch, logp(model, batch), strict=True):
            step.old = now.detach() if step.old is None else step.old  # these weights sampled the batch
            ref = now.detach() if step.reference is None else step.reference
            if step.swapped:
                ref = bounded_reference(ref, now)
            columns.append((now, step.old, ref, torch.full_like(now, step.advantage)))
        current, old, ref, advantage = map(torch.cat, zip(*columns, strict=True))
        loss, kl = grpo_loss(current, old, ref, advantage, method.clip, method.beta)
        (loss.sum() / tokens).backward()
        total_loss += loss.detach().sum() / tokens
        total_kl += kl.detach().sum() / tokens
    totals = ranks.total(loss=total_loss.item(), kl=total_kl.item())
    return {"loss": totals["loss"], "kl": totals["kl"] if reference and tokens else None, "reply_tokens": tokens}


def groups_of(games: list[Game], batch: int, settings: Settings) -> list[list[Rollout]]:
    """This rank's groups of a batch, not yet played. The games come as an endless stream, reshuffled each epoch."""
    groups = []
    for place in ranks.share(range(batch * settings.batch_size, (batch + 1) * settings.batch_size)):
        epoch, i = divmod(place, len(games))
        game = random.Random(f"{settings.seed} {epoch}").sample(games, len(games))[i]
        groups.append([Rollout(game, f"{settings.seed} {place} {game.id} {n}") for n in range(settings.group_size)])
    return groups


class Sampler:
    """The model to generate with: the trained one or, since sharded ranks could generate only in lockstep, a copy.

    An adapter stays unmerged. In bf16, merging would round most of it away.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.copy: Any = None

    def refreshed(self) -> Any:
        """With the weights as they are now."""
        model, source = self.model, self.model.source
        if not model.sharded:
            return model.network
        if self.copy is None:
            copy = models.load(source, torch.bfloat16 if has_bf16(source.precision) else torch.float32)
            copy = models.trainable(copy, source.adapter, model.lora_rank, seed=0)
            models.speed_up(copy)
            self.copy = copy.requires_grad_(False).eval().to(ranks.device())
        for name, weight in model.network.named_parameters():
            self.copy.get_parameter(name).copy_(whole(weight.detach()))
        return self.copy


def play(rollouts: list[Rollout], sampler: Sampler, environments: Environments, temperature: float) -> dict[str, float]:
    """Play the rollouts to their ends, with the weights as they are now. Returns where the time went."""
    started, environments.seconds = time.perf_counter(), 0.0
    agent = LocalAgent(sampler.model.source, sampler.refreshed(), len(environments.workers))
    list(environments.play(rollouts, agent, temperature))
    ranks.check_stop()
    seconds = time.perf_counter() - started
    return {"env_seconds": environments.seconds, "sampling_seconds": seconds - environments.seconds}


def greedy_scores(eval_games: dict[str, list[Game]], sampler: Sampler, environments: Environments) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    for split, games in eval_games.items():
        rollouts = [Rollout(game) for game in ranks.share(games)]
        play(rollouts, sampler, environments, temperature=0.0)
        found = summary([rollout for part in ranks.gather(rollouts) for rollout in part])
        scores |= {f"{split}_{name}": found[name] for name in ("episodes", "success", "score", "invalid", "crashed")}
    return scores


def tally(rollouts: list[Rollout], penalty: float) -> dict[str, float]:
    """Sums over the rollouts, with the crashed ones counted separately."""
    played = [rollout for rollout in rollouts if not rollout.crash]
    return {
        "success": sum(rollout.success for rollout in played),
        "malformed": sum(rollout.malformed for rollout in played),
        "out_of_context": sum(rollout.out_of_context for rollout in played),
        "reward": sum(reward(rollout, penalty) for rollout in played),
        "rollouts": len(played),
        "crashed": len(rollouts) - len(played),
    }


def best_and_worst(groups: list[list[Rollout]], penalty: float) -> list[Rollout]:
    """Two rollouts of one game, for a person to read."""
    played = [rollout for group in groups[:1] for rollout in group if not rollout.crash]
    played.sort(key=lambda rollout: -reward(rollout, penalty))
    return played[:1] + played[1:][-1:]


def complain(stalled: list[Counter[str]]) -> None:
    """Say why nothing was learnt from these batches, and what to do about it."""
    n = sum(stalled, Counter[str]())
    warn(
        f"Every group of the last {len(stalled)} batches was flat, at {n['success'] / n['rollouts']:.0%} success, so "
        "nothing is learnt. If the model never wins, train it on demonstrations first (train_sft.py). If it always "
        "does, use harder games. Else raise --group-size or --temperature."
    )


def train(settings: Settings, source: Source, ref_source: Source, memory: Memory, environments: Environments) -> None:
    if not (games := environments.games(settings.split)):
        raise UserError(f"{settings.env} has no games in --split {settings.split}.")
    splits = ("test", "ood") if settings.eval_episodes else ()
    eval_games = {split: environments.games(split)[: settings.eval_episodes] for split in splits}
    replacement = replacer([game.task for game in games], settings.pool, settings.pairs)
    if settings.k and not any(replacement(game.task, 0) for game in games):
        raise UserError(f"All tasks of {settings.env} have one goal. Give others with --pool or --pairs, or use --k 0.")
    if ref_source.template.tokenizer.get_vocab() != source.template.tokenizer.get_vocab():
        raise UserError("The KL compares token by token, so --ref needs the tokenizer of --model.")
    replacements = [replacement(game.task, 0) for game in games] if settings.pool or settings.pairs else []
    hashes = {  # what a resumed run must find unchanged
        "games (--env)": digest((game.id, game.task) for game in games),
        "replacements (--pool, --pairs)": digest(replacements),
        "model": models.fingerprint(source),
        "reference": models.fingerprint(ref_source) if settings.ref else "",
    }

    logs = ["metrics", "rollouts", "eval"] if eval_games else ["metrics", "rollouts"]
    default_lr = 2e-5 if settings.lora_rank or source.width < 1024 else 1e-6
    total, peak_lr = settings.max_steps, default_lr if settings.lr is None else settings.lr
    flags = asdict(settings) | asdict(memory) | {"lr": peak_lr, "swap": settings.swap or "decisive"}
    with Run(flags, source, total, hashes, logs, settings.updates_per_batch).open() as run:
        if run.is_finished():
            return
        model = Model(run.latest_source(), memory, trainable=True, seed=settings.seed)
        optimizer, sampler = model.adamw(settings.weight_decay), Sampler(model)
        run.attach(model, optimizer)
        reference = Model(ref_source, memory) if settings.beta else None
        stalled: list[Counter[str]] = []  # the counts of the latest batches, as long as all their groups were flat
        crashed_batches = 0  # in a row
        unswappable = 0  # drawn rollouts in a row

        def evaluate() -> None:
            if run.evaluation_is_due():
                run.log_evaluation(greedy_scores(eval_games, sampler, environments))

        evaluate()
        warmup = math.ceil(settings.warmup * total)
        for update in run.remaining():
            batch, reused = divmod(update - 1, settings.updates_per_batch)
            seconds = {"env_seconds": 0.0, "sampling_seconds": 0.0}
            if not reused:  # play a new batch, and swap some of its losers
                groups = groups_of(games, batch, settings)
                rollouts = [rollout for group in groups for rollout in group]
                seconds = play(rollouts, sampler, environments, settings.temperature)
                trained, counts = swap_losers(groups, source, replacement, settings)
                batches = model.micro_batches(trained)

                n: Any = Counter(ranks.total(**counts, **tally(rollouts, settings.penalty)))
                for rollout in best_and_worst(groups, settings.penalty):
                    run.append("rollouts", {"step": update} | rollout.record(settings.env))
                crashed_batches = 0 if n["rollouts"] else crashed_batches + 1
                if crashed_batches == 3:
                    raise UserError("Every episode of 3 batches crashed. Fix the environment, and add --resume.")
                if n["rollouts"]:
                    stalled = [*stalled, n] if n["flat_groups"] == settings.batch_size else []
                    if len(stalled) % 10 == 3:
                        complain(stalled)
                unswappable = 0 if n["swapped"] else unswappable + n["unswappable"]
                if unswappable >= MOST_UNSWAPPABLE:
                    warn(
                        f"None of the last {unswappable} drawn rollouts could be swapped, so this is plain GRPO. A "
                        "replacement must make one of the rollout's actions wrong, and --pairs can name such tasks."
                    )
                    unswappable = 0

            metrics = forward_backward(model, reference, batches, settings)
            grad_norm = model.clip_gradient(settings.max_grad_norm)
            lr = peak_lr * float(np.interp(update, [0, warmup, max(total, warmup + 1)], [0, 1, settings.final_lr]))
            for parameters in optimizer.param_groups:
                parameters["lr"] = lr
            is_finite = math.isfinite(grad_norm) and math.isfinite(metrics["loss"])
            if is_finite and metrics["reply_tokens"]:
                optimizer.step()
            optimizer.zero_grad()

            outcome = {"lr": lr, "grad_norm": grad_norm, "skipped": not is_finite}
            metrics |= {name: n[name] / n["rollouts"] if n["rollouts"] else None for name in ("reward", "success")}
            metrics |= {name: n[name] for name in ("negative", "swapped", "flat_groups")}
            outcome |= {name: n[name] for name in ("crashed", "unswappable", "malformed", "out_of_context")}
            run.log(metrics, outcome | seconds)
            if run.save_is_due():
                run.save()
            evaluate()


def main(given: Settings) -> None:
    settings = resumed(given)
    source = models.locate(settings.model or ("ckpt" if Path("ckpt").is_dir() else models.DEFAULT_MODEL), settings)
    source, ref_source = models.in_one_precision(settings, source, locate_reference(settings.ref, source, settings))
    memory = fitted_memory(source, settings, reference=settings.beta > 0, generates=True)
    check_grammar(source, settings.env)
    if (idle := ranks.WORLD - settings.batch_size) > 0:  # a group stays on one rank
        warn(f"--batch-size {settings.batch_size} leaves {idle} of the {ranks.WORLD} ranks idle. Give each a game.")
    with Environments(settings) as environments:
        check_tools(environments.tools, source.style, source.template)
        train(settings, source, ref_source, memory, environments)


if __name__ == "__main__":
    launch(main, Settings, __doc__)

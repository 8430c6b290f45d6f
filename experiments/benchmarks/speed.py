"""Time tpnll beside the plain ways to the same result, and check that it is the same.

    python -m experiments.benchmarks.speed --model ckpt --data alfworld.jsonl.gz --data webshop.jsonl.gz     # every job
    python -m experiments.benchmarks.speed sft rollouts                                                      # some

sft        an update on --episodes of the first --data, with each objective, beside TRL
naive      the same update beside the floor in four separate passes
styles     an update on one episode of each --data, in both prompt styles
sharing    what the two branches save by sharing a tree, with the task early and late in the prompt
length     an episode of ten times the steps
rollouts   greedy ALFWorld episodes, beside one `generate` for each step
diagnosis  the probes that generate, beside one `generate` for each
grpo       one GRPO batch, beside scoring every step separately

The last three need a --model that can play. `python -m experiments.benchmarks.heads` times the kernel.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from experiments.benchmarks import peers
from experiments.benchmarks.timing import Entry, race
from tpnll import diagnose, models, ranks, train_grpo, train_sft
from tpnll.agents import Question
from tpnll.agents.local import LocalAgent, load_frozen
from tpnll.cli import UserError, flag, launch
from tpnll.diagnosis import samples
from tpnll.envs.rollouts import Environments, Playing, Rollout
from tpnll.episodes import Draw, Episode, Message, Prompting, Span, Step
from tpnll.kernels.shared_prefix import TokenTree
from tpnll.models import has_bf16
from tpnll.parallel import Model
from tpnll.perturb import Pool
from tpnll.tokens import Example, Source, examples

FLAGS = train_sft.Settings(lr=0.0, micro_tokens=4096)  # so that every contender meets the same weights
HIGH_FLOOR = 1.0, 1e4  # reference NLLs that keep every hinge active, which is the costliest case


@dataclass(frozen=True)
class Settings(Prompting):
    jobs: tuple[str, ...] = flag((), "what to time (default: all)", positional=True)
    model: str = flag(models.DEFAULT_MODEL, "a Hub name, a model folder or a run folder")
    data: tuple[str, ...] = flag((), "a file of episodes, of which the first are used; may be given again")
    episodes: int = flag(8, "in a batch", low=2)
    episode_steps: int | None = flag(None, "steps after which a played episode ends", low=1)
    repeats: int = flag(3, "timings of each contender but the slowest, which run once", low=1)


def first_draws(settings: Settings, count: int, data: str | None = None, objective: str = "floor") -> list[Draw]:
    flags = replace(FLAGS, data=data or next(iter(settings.data), None), objective=objective, seed=settings.seed)
    plan = train_sft.plan_run(flags)
    return plan.draw_swaps([(episode, f"{settings.seed} 0 {i}") for i, episode in enumerate(plan.episodes[:count])])


def same_loss(*entries: Entry) -> None:
    losses = [entry.result for entry in entries]
    if not all(math.isclose(loss, losses[0], abs_tol=2e-2 if has_bf16() else 1e-4) for loss in losses):
        raise AssertionError(f"The contenders do not compute the same loss: {losses}")


class Trainee:
    """Our model, with its optimiser's state in place."""

    def __init__(self, source: Source, flags: Any = FLAGS) -> None:
        self.model, self.flags = Model(source, flags, trainable=True), flags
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

    def update(
        self, draws: Sequence[Draw], source: Source, lam: float = FLAGS.lam, objective: str = "floor"
    ) -> Callable[[], float]:
        """A whole update, from text."""

        def backward() -> float:
            episodes = tokenized([draw if lam else draw._replace(replacement=None) for draw in draws], source)
            flags = replace(self.flags, lam=lam, objective=objective)
            return train_sft.forward_backward(self.model, episodes, flags)["loss"]

        return self.updating(backward)


def tokenized(draws: Sequence[Draw], source: Source) -> list[list[Example]]:
    return [[step._replace(reference=HIGH_FLOOR) for step in examples(draw, source, "reply")] for draw in draws]


def compare(draws: list[Draw], source: Source, repeats: int, decisive: Sequence[Draw] = ()) -> None:
    """`decisive` are the same episodes, each swapped at its decisive step alone."""
    ours, episodes = Trainee(source), tokenized(draws, source)
    steps = [step for episode in episodes for step in episode]
    rows = episodes if source.style.prompt == "chat" else [[step] for step in steps]
    print(f"{len(episodes)} episodes, {len(steps)} steps, {sum(len(step.reply) for step in steps)} reply tokens.")
    plain = peers.load(source)
    trl = peers.trl_update(plain, source, rows)
    contenders: dict[str, Callable[[], Any]] = {
        "TRL, plain SFT": trl,
        "`--lam 0`": ours.update(draws, source, 0),
        "The floor, reference cached": ours.update(draws, source),
        "The reference pass": lambda: train_sft.score(ours.model, tokenized(draws, source)),
    }
    if decisive:  # the recorded reply stands in for a label, which costs the same
        print(f"{sum(draw.only is not None for draw in decisive)} of them have a decisive step.")
        labelled = [draw._replace(label=draw.episode.steps[draw.only or 0].reply) for draw in decisive]
        contenders["The margin"] = ours.update(decisive, source, objective="margin")
        contenders["Relabel, labels cached"] = ours.update(labelled, source, objective="relabel")
        contenders["TRL on our linear layers"] = partial(peers.with_our_layers, plain, trl)
    same_loss(*race(contenders, repeats, [plain, ours.model.network])[:2])


def sft(settings: Settings, source: Source) -> None:
    decisive = first_draws(settings, settings.episodes, objective="margin")
    compare(first_draws(settings, settings.episodes), source, settings.repeats, decisive)


def naive(settings: Settings, source: Source) -> None:
    ours, plain, draws = Trainee(source), peers.load(source), first_draws(settings, settings.episodes)
    episodes = tokenized(draws, source)
    steps = [[step] for episode in episodes[:2] for step in episode]
    for unit, some, groups in ("episode", draws, episodes), ("step", draws[:2], steps):
        print(f"{len(some)} episodes.")
        name = f"Four passes for each {unit}"
        contenders = {"The floor, reference cached": ours.update(some, source)}
        contenders[name] = ours.updating(partial(peers.floor, plain, groups, FLAGS.lam))
        same_loss(*race(contenders, settings.repeats, [plain, ours.model.network], once=[name]))


def styles(settings: Settings, source: Source) -> None:
    """Windows do not grow with the episode, so its last three steps stand for it."""
    for data in settings.data or [""]:
        (draw,) = first_draws(settings, 1, data)
        for prompt, steps in (("chat", draw.episode.steps), ("window", draw.episode.steps[-3:])):
            print(f"{Path(data).name or 'The built-in data'}, --prompt {prompt}:", end=" ")
            styled = replace(source, style=replace(source.style, prompt=prompt))
            compare([draw._replace(episode=replace(draw.episode, steps=steps))], styled, settings.repeats)


def moved_task(episode: Episode, late: bool) -> Episode:
    """The episode with its task only at the very start of each prompt, or at the very end."""
    steps = []
    for step in episode.with_task("as stated").steps:
        prompt, at = [replace(message, spans=()) for message in step.prompt], -1 if late else 0
        before, after = (f"{prompt[at].content}\nTask: ", "") if late else ("Task: ", f"\n{prompt[at].content}")
        copy = Span(len(before), len(before + episode.task), "task")
        prompt[at] = Message(prompt[at].role, before + episode.task + after, (copy,))
        steps.append(Step((*prompt, step.reply), len(prompt), step.tools))
    return replace(episode, steps=tuple(steps))


def sharing(settings: Settings, source: Source) -> None:
    (draw,), model = first_draws(settings, 1), Trainee(source).model

    def passes(steps: list[Example], *trees: list[list[int]]) -> float:
        total = 0.0
        for prompts in trees:
            nll = torch.cat(model.nll(prompts, [step.reply for step in steps] * (len(prompts) // len(steps)))).sum()
            nll.backward()
            total += nll.item() / sum(len(step.reply) for step in steps)
        model.network.zero_grad()
        return total

    for late in (False, True):
        print(f"Forward and backward through both branches of one episode, the task {'last' if late else 'first'}.")
        steps = examples(draw._replace(episode=moved_task(draw.episode, late)), source, "reply")
        vanilla, swapped = [step.prompt for step in steps], [step.swapped or step.prompt for step in steps]
        contenders: dict[str, Callable[[], Any]] = {
            "A tree for each branch": partial(passes, steps, vanilla, swapped),
            "One tree": partial(passes, steps, vanilla + swapped),
        }
        same_loss(*race(contenders, settings.repeats, [model.network]))


def length(settings: Settings, source: Source) -> None:
    """A longer episode repeats its steps. Neither is checkpointed."""
    (draw,), ours = first_draws(settings, 1), Trainee(source, replace(FLAGS, micro_tokens=10**6))
    start, messages = draw.episode.steps[0].index, draw.episode.steps[-1].prompt
    contenders, others, config = dict[str, Callable[[], Any]](), [], ours.model.network.config
    for count in (2, 20):
        conversation = (*messages[:start], *islice(cycle(messages[start:]), 2 * count))
        steps = tuple(Step(conversation, start + 2 * i) for i in range(count))
        longer = draw._replace(episode=replace(draw.episode, steps=steps))
        contenders[f"{count} steps"], (found,) = ours.update([longer], source), tokenized([longer], source)
        pairs = (TokenTree([sequence for step in found for sequence in step.sequences()]).positions + 1).sum().item()
        head = 2 * sum(len(step.reply) for step in found) * config.vocab_size
        others.append((12 * config.num_hidden_layers * pairs + 8 * head) * config.hidden_size)
    short, long = race(contenders, settings.repeats, [ours.model.network])
    print(f"FLOPs, with attention and the head: {(long.flops + others[1]) / (short.flops + others[0]):.2f}×.\n")


def rollouts(settings: Settings, source: Source) -> None:
    count, model, plain = settings.episodes, load_frozen(source), peers.load(source, frozen=True)
    turns: list[Sequence[Question]] = []

    class Recording(LocalAgent):
        def answer(self, questions: Sequence[Question]) -> Any:
            turns.append(questions)
            return super().answer(questions)

    with Environments(Playing(workers=count, episode_steps=settings.episode_steps)) as environments:
        games = environments.games("test")[:count]
        list(environments.play(map(Rollout, games), Recording(source, model, count)))
    print(f"{len(games)} episodes, {sum(map(len, turns))} steps. The environment's time is left out.")

    def batched() -> list[list[int]]:
        agent = LocalAgent(source, model, count)
        return [answer["sampled"] for questions in turns for _, answer in agent.answer(questions)]

    contenders = {
        "tpnll": batched,
        "`generate` for each step": lambda: [peers.generated(plain, source, q) for some in turns for q in some],
    }
    count_equal(*race(contenders, settings.repeats, [model, plain], once=list(contenders)[1:]))


def diagnosis(settings: Settings, source: Source) -> None:
    flags = diagnose.Settings(data=next(iter(settings.data), None))
    episodes, held_out, _ = diagnose.episodes_for(flags, settings.episodes)
    cases = samples.draw(episodes, held_out, settings.episodes, settings.seed, {}).cases
    written = [
        q for probe, q in diagnose.questions(cases, source.style, flags, False).items() if probe.name != "repeat"
    ]
    asked, agent, plain = list({q.key: q for q in written}.values()), LocalAgent(source), peers.load(source, True)
    print(f"{len(cases)} episodes, {len(asked)} distinct probes.")

    def batched() -> list[str]:
        replies = {question.key: answer["content"] for question, answer in agent.answer(asked)}
        return [replies[question.key] for question in asked]

    def generated(question: Question) -> str:
        return agent.parser.read_tokens(peers.generated(plain, source, question))[0].content

    contenders = {
        "tpnll": batched,
        "`generate` for each probe": lambda: [*map(generated, asked)],
    }
    count_equal(*race(contenders, settings.repeats, [agent.model, plain], once=list(contenders)[1:]))


def count_equal(ours: Entry, theirs: Entry) -> None:
    equal = sum(a == b for a, b in zip(ours.result, theirs.result, strict=True))
    print(f"{equal} of {len(ours.result)} replies are equal.\n")


def grpo(settings: Settings, source: Source) -> None:
    flags = train_grpo.Settings(
        lr=0.0, group_size=settings.episodes, episode_steps=settings.episode_steps, seed=settings.seed
    )
    ours, reference, plain = Trainee(source, flags), Model(source, flags), peers.load(source)
    with Environments(flags) as environments:
        games = environments.games("train")
        pool = Pool(game.task for game in games)
        list(environments.play([Rollout(games[0]) for _ in environments.workers], environments.expert))  # start them
        for game in reversed(games[-20:]):  # the first ones are the demonstrations
            group = [Rollout(game, f"{settings.seed} {game.id} {i}") for i in range(flags.group_size)]
            seconds = train_grpo.play(group, train_grpo.Sampler(ours.model), environments, flags.temperature)
            if trained := train_grpo.swap_losers([group], source, pool.draw, flags)[0]:
                break
        else:
            raise UserError("Twenty groups were flat. Give a --model that wins some games and loses others.")
    steps = [sample for rollout in trained for sample in rollout]
    print(f"{game.id}: {len(group)} rollouts, {len(steps)} steps.")
    print("Environment {env_seconds:.1f} s, generation {sampling_seconds:.1f} s. The update:".format(**seconds))

    def backward() -> float:
        fresh = ours.model.micro_batches([[replace(sample) for sample in rollout] for rollout in trained])
        return train_grpo.forward_backward(ours.model, reference, fresh, flags)["loss"]

    contenders = {
        "tpnll": ours.updating(backward),
        "Every step separately": ours.updating(lambda: peers.grpo(plain, steps, flags.clip, flags.beta)),
    }
    everyone = [ours.model.network, reference.network, plain]
    same_loss(*race(contenders, settings.repeats, everyone, once=list(contenders)[1:]))


JOBS = {job.__name__: job for job in (sft, naive, styles, sharing, length, rollouts, diagnosis, grpo)}


def main(settings: Settings) -> None:
    if unknown := set(settings.jobs) - JOBS.keys():
        raise UserError(f"There is no job {min(unknown)!r}. Choose from {', '.join(JOBS)}.")
    source, dtype = models.locate(settings.model, settings), "bf16" if has_bf16() else "fp32"
    threads = torch.get_num_threads()
    print(f"{settings.model} in {dtype} on {ranks.device().type}, {threads} threads, torch {torch.__version__}.")
    for name in settings.jobs or JOBS:
        print(f"\n## {name}\n", flush=True)
        JOBS[name](settings, source)


if __name__ == "__main__":
    launch(main, Settings, __doc__)

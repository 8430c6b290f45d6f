"""Time tpnll beside the plain ways to the same result, and check that it is the same.

    python -m experiments.benchmarks.speed --model ckpt --data alfworld.jsonl.gz --data webshop.jsonl.gz     # every job
    python -m experiments.benchmarks.speed sft rollouts                                                      # some

sft        an update on --episodes of the first --data, with each objective, beside TRL
naive      the same update beside the floor in four separate passes
styles     an update on one episode of each --data, in both prompt styles
sharing    what the two branches save by sharing a tree, with the task early and late in the prompt
length     an update on an episode of ten times the steps
dry_run    the dry run of --episodes with 30 steps and with 300
rollouts   greedy ALFWorld episodes, beside one `generate` for each step
diagnosis  the probes that generate, beside one `generate` for each
grpo       one GRPO batch, beside scoring every step separately

The last three need a --model that can play. `python -m experiments.benchmarks.heads` times the kernel.
"""

import io
import time
import tracemalloc
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat
from typing import Any
from unittest.mock import patch

import torch

from experiments.benchmarks import peers
from experiments.benchmarks.timing import Entry, race
from experiments.benchmarks.trainee import FLAGS, LAM, Trainee, same_loss, tokenized
from tpnll import diagnose, models, ranks, train_grpo, train_sft
from tpnll.agents import Question
from tpnll.agents.local import LocalAgent, load_frozen
from tpnll.cli import UserError, flag, launch
from tpnll.diagnosis import samples
from tpnll.envs.rollouts import Environments, Playing, Rollout
from tpnll.episodes import Episode, Message, Prompting, Span, Step
from tpnll.kernels.shared_prefix import TokenTree
from tpnll.models import has_bf16
from tpnll.parallel import Model
from tpnll.perturb import Pool
from tpnll.plans import Needs, Planning
from tpnll.preparation import read_schedule
from tpnll.preparation.draws import from_pool
from tpnll.preparation.preview import preview
from tpnll.probes import Draw
from tpnll.tokens import Example, Source, examples


@dataclass(frozen=True)
class Settings(Prompting):
    jobs: tuple[str, ...] = flag((), "what to time (default: all)", positional=True)
    model: str = flag(models.DEFAULT_MODEL, "a Hub name, a model folder or a run folder")
    data: tuple[str, ...] = flag((), "a file of episodes, of which the first are used; may be given again")
    tools: str | None = flag(None, "a file of tool schemas, for a log that lacks them")
    rows: tuple[str, ...] = flag((), "in sft, time only rows whose name starts so; may be given again (default: all)")
    trl_batch: int = flag(1, "episodes in one of TRL's passes, padded", low=1)
    episodes: int = flag(8, "in a batch", low=2)
    episode_steps: int | None = flag(None, "steps after which a played episode ends", low=1)
    repeats: int = flag(3, "timings of each contender but the slowest; at 0, the first round counts", low=0)


def first_draws(settings: Settings, count: int, data: str | None = None, needs: Needs = "replacement") -> list[Draw]:
    episodes = read_schedule(Planning(data=data or next(iter(settings.data), None), tools=settings.tools)).episodes
    swapper = from_pool(Pool(episode.task for episode in episodes).draw, needs)
    return [Draw(one, swapper(one, f"{settings.seed} 0 {i}"), update=1) for i, one in enumerate(episodes[:count])]


def compare(draws: list[Draw], source: Source, settings: Settings, decisive: Sequence[Draw] = ()) -> None:
    """`decisive` are the same episodes, each swapped at its decisive step alone."""
    ours, episodes = Trainee(source), tokenized(draws, source)
    steps = [step for episode in episodes for step in episode]
    rows = episodes if source.style.prompt == "chat" else [[step] for step in steps]
    print(f"{len(episodes)} episodes, {len(steps)} steps, {sum(len(step.reply) for step in steps)} reply tokens.")
    plain = peers.load(source)
    plain.load_state_dict(ours.model.network.state_dict(keep_vars=True), assign=True)  # one copy in memory
    trl = peers.trl_update(plain, ours.optimizer, source, rows, settings.trl_batch, ours.model.micro_tokens)
    contenders: dict[str, Callable[[], Any]] = {
        "TRL, plain SFT": trl,
        "TRL on our linear layers": partial(peers.with_our_layers, plain, trl),
        "`--lam 0`": ours.update(draws, source, 0),
        "The floor, reference cached": ours.update(draws, source),
        "The reference pass": lambda: train_sft.score(ours.model, tokenized(draws, source)),
    }
    if decisive:  # the recorded reply stands in for a label, which costs the same
        print(f"{sum(bool(draw.swap) for draw in decisive)} of them have a decisive step.")
        labelled = [
            Draw(episode, swap and replace(swap, label=episode.steps[swap.step or 0].reply.plain()))
            for episode, swap, *_ in decisive
        ]
        contenders["The margin"] = ours.update(decisive, source, objective="margin")
        contenders["Relabel, labels cached"] = ours.update(labelled, source, objective="relabel")
    chosen = {name: call for name, call in contenders.items() if name.startswith(settings.rows or "")}
    if not chosen:
        raise UserError(f"No row starts as --rows says. They are: {'; '.join(contenders)}.")
    entries = race(chosen, settings.repeats, [plain, ours.model.network])
    same_loss(*(entry for name, entry in zip(chosen, entries, strict=True) if name.startswith(("TRL", "`--lam 0`"))))


def sft(settings: Settings, source: Source) -> None:
    decisive = first_draws(settings, settings.episodes, needs="step")
    compare(first_draws(settings, settings.episodes), source, settings, decisive)


def naive(settings: Settings, source: Source) -> None:
    ours, plain, draws = Trainee(source), peers.load(source), first_draws(settings, settings.episodes)
    episodes = tokenized(draws, source)
    steps = [[step] for episode in episodes[:2] for step in episode]
    for unit, some, groups in ("episode", draws, episodes), ("step", draws[:2], steps):
        print(f"{len(some)} episodes.")
        name = f"Four passes for each {unit}"
        contenders = {"The floor, reference cached": ours.update(some, source)}
        contenders[name] = ours.updating(partial(peers.floor, plain, groups, LAM))
        same_loss(*race(contenders, settings.repeats, [plain, ours.model.network], once=[name]))


def styles(settings: Settings, source: Source) -> None:
    """Windows do not grow with the episode, so its last three steps stand for it."""
    for data in settings.data or [""]:
        (draw,) = first_draws(settings, 1, data)
        for prompt in "chat", "window":
            steps = draw.episode.steps[-3:] if prompt == "window" else draw.episode.steps
            print(f"{Path(data).name or 'The built-in data'}, --prompt {prompt}:", end=" ")
            styled = replace(source, style=replace(source.style, prompt=prompt))
            compare([draw._replace(episode=replace(draw.episode, steps=steps))], styled, settings)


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


def stretched(draw: Draw, count: int) -> Draw:
    """The episode with its turns repeated, up to `count` steps."""
    first, messages = draw.episode.steps[0], draw.episode.steps[-1].prompt
    if len(draw.episode.steps) < 2:
        raise UserError(f"{draw.episode.name} has one step, and so no turn to repeat. Give other --data.")
    conversation = (*first.prompt, *messages[first.index :] * count)
    replies = [i for i, message in enumerate(conversation) if i >= first.index and message.role == "assistant"]
    conversation = conversation[: replies[count - 1] + 1]
    steps = tuple(Step(conversation, i, first.tools) for i in replies[:count])
    return draw._replace(episode=replace(draw.episode, steps=steps))


def length(settings: Settings, source: Source) -> None:
    """Neither episode is checkpointed."""
    (draw,), ours = first_draws(settings, 1), Trainee(source, replace(FLAGS, micro_tokens=10**6))
    contenders, others, config = dict[str, Callable[[], Any]](), [], ours.model.network.config
    for count in (2, 20):
        longer = stretched(draw, count)
        contenders[f"{count} steps"], (found,) = ours.update([longer], source), tokenized([longer], source)
        pairs = (TokenTree([sequence for step in found for sequence in step.sequences()]).positions + 1).sum().item()
        head = 2 * sum(len(step.reply) for step in found) * config.vocab_size
        others.append((12 * config.num_hidden_layers * pairs + 8 * head) * config.hidden_size)
    short, long = race(contenders, settings.repeats, [ours.model.network])
    print(f"FLOPs, with attention and the head: {(long.flops + others[1]) / (short.flops + others[0]):.2f}×.\n")


def dry_run(settings: Settings, source: Source) -> None:
    """Without the costs that do not grow: imports and the tokenizer. Memory is what Python allocates."""
    draws = first_draws(settings, settings.episodes)

    def run(longer: list[Draw]) -> None:
        with redirect_stdout(io.StringIO()):
            preview([draw.episode for draw in longer], longer, 1.0, source, "reply", FLAGS.micro_tokens or 0)

    print("| Steps | CPU s, the median | Peak MB |\n|---|---|---|")
    for count in (settings.episode_steps or 30, 10 * (settings.episode_steps or 30)):
        longer = [stretched(draw, count) for draw in draws]
        tracemalloc.start()
        run(longer)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        seconds = repeat(partial(run, longer), timer=time.process_time, repeat=settings.repeats, number=1)
        print(f"| {count} | {median(seconds):.3g} | {peak / 1e6:.1f} |")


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

    contenders: dict[str, Callable[[], Any]] = {
        "tpnll": batched,
        "The same without guesses": partial(without_guesses, batched),
        "`generate` for each step": lambda: [peers.generated(plain, source, q) for some in turns for q in some],
    }
    count_equal(*race(contenders, settings.repeats, [model, plain], once=list(contenders)[2:]))


def diagnosis(settings: Settings, source: Source) -> None:
    flags = diagnose.Settings(data=next(iter(settings.data), None), tools=settings.tools)
    episodes, held_out, _ = diagnose.episodes_for(flags, settings.episodes)
    cases = samples.draw(episodes, held_out, settings.episodes, settings.seed, {}).cases[: settings.episodes]
    written = [
        q for probe, q in diagnose.questions(cases, source.style, flags, False).items() if probe.name != "repeat"
    ]
    asked, agent, plain = list({q.key: q for q in written}.values()), LocalAgent(source), peers.load(source, True)
    print(f"{len(cases)} episodes, {len(asked)} distinct probes.")

    def batched() -> list[Any]:
        answers = {question.key: answer for question, answer in agent.answer(asked)}
        return [(answers[question.key]["content"], answers[question.key]["tool_calls"]) for question in asked]

    def generated(question: Question) -> Any:
        reply, _ = agent.parser.read_tokens(peers.generated(plain, source, question), question.step.tools)
        return reply.content, [(call.name, call.arguments) for call in reply.tool_calls]

    contenders: dict[str, Callable[[], Any]] = {
        "tpnll": batched,
        "The same without guesses": partial(without_guesses, batched),
        "`generate` for each probe": lambda: [*map(generated, asked)],
    }
    count_equal(*race(contenders, settings.repeats, [agent.model, plain], once=list(contenders)[2:]))


def without_guesses(call: Callable[[], Any]) -> Any:
    with patch("tpnll.agents.decoding.continuation", return_value=[]):
        return call()


def count_equal(ours: Entry, unguessed: Entry, theirs: Entry) -> None:
    equal = sum(a == b == c for a, b, c in zip(ours.result, unguessed.result, theirs.result, strict=True))
    print(f"{equal} of {len(ours.result)} replies are equal.\n")


def grpo(settings: Settings, source: Source) -> None:
    flags = train_grpo.Settings(
        lr=0.0, swap="replace", group_size=settings.episodes, episode_steps=settings.episode_steps, seed=settings.seed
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


JOBS = {job.__name__: job for job in (sft, naive, styles, sharing, length, dry_run, rollouts, diagnosis, grpo)}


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

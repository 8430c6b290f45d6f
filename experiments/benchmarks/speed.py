"""Time tpnll beside its peers, and check that the results are the same.

    python -m experiments.benchmarks.speed sft diagnosis --model NAME --data log.jsonl

sft        the first update of a run on --data, with each objective, beside TRL's plain SFT
diagnosis  the diagnosis's prompts, beside transformers' batched generation
rollouts   greedy ALFWorld episodes, beside the same
grpo       one GRPO batch, beside scoring every step separately; it needs a --model that wins some games
draw       the paper's draw for every task of --pool, beside that for a tenth of them

`python -m experiments.benchmarks.heads` times the kernel.
"""

import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from experiments.benchmarks import peers
from experiments.benchmarks.timing import race
from experiments.benchmarks.trainee import LAM, Trainee, same_loss, tokenized
from tpnll import diagnose, models, ranks, train_grpo, train_sft
from tpnll.agents import Question
from tpnll.agents.local import LocalAgent, load_frozen
from tpnll.cli import UserError, flag, launch
from tpnll.diagnosis import samples
from tpnll.envs.rollouts import Environments, Playing, Rollout
from tpnll.episodes import Prompting
from tpnll.kernels.shared_prefix import recurrent_layers
from tpnll.models import has_bf16
from tpnll.parallel import Model
from tpnll.perturb import NEIGHBOURS, Pool, goal_of
from tpnll.probes import Draw
from tpnll.swaps.pools import read_pool
from tpnll.tokens import Source


@dataclass(frozen=True)
class Settings(Prompting):
    jobs: tuple[str, ...] = flag(("sft", "diagnosis"), "what to time", positional=True)
    model: str = flag(models.DEFAULT_MODEL, "a Hub name, a model folder or a run folder")
    hybrid: bool = flag(False, "time a small random Qwen3.5, with the tokenizer and the swaps of --model")
    data: str | None = flag(None, "a file of episodes (default: built-in ALFWorld)")
    tools: str | None = flag(None, "a file of tool schemas, for a log that lacks them")
    pool: str | None = flag(None, "a file of tasks, for the draw")
    episodes: int = flag(8, "in a batch", low=2)
    episode_steps: int | None = flag(None, "steps after which a played episode ends", low=1)
    repeats: int = flag(3, "timings of each contender; at 0, the first round counts", low=0)


def random_qwen35(like: Source, folder: str, prompting: Prompting) -> Source:
    """Qwen3.5's layer types and head widths, at half the width and a third of the depth of its 0.8B model."""
    tokenizer, sizes = like.template.tokenizer, {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
    config = AutoConfig.for_model("qwen3_5_text", vocab_size=len(tokenizer), **sizes, **heads)
    torch.manual_seed(prompting.seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return models.locate(folder, prompting)


def first_update(settings: Settings, objective: str) -> list[Draw]:
    """As train_sft.py plans it."""
    files: dict[str, Any] = {"model": settings.model, "data": settings.data, "tools": settings.tools}
    flags = train_sft.Settings(**files, objective=objective, batch_size=settings.episodes, max_steps=1)
    plan = train_sft.plan_of(replace(flags, seed=settings.seed))
    return plan.draws if plan else []


def sft(settings: Settings, source: Source) -> None:
    draws = first_update(settings, "floor")
    try:
        labelled = first_update(settings, "relabel")
        print(f"Relabel has {sum(bool(swap.label) for draw in labelled for swap in draw.swaps)} labelled swaps.")
    except UserError as error:
        labelled = []
        print(f"Skipped: relabel. {error}")
    ours, episodes, plain = Trainee(source), tokenized(draws, source), peers.load(source)
    print(f"{len(episodes)} episodes, {sum(map(len, episodes))} steps.")
    plain.load_state_dict(ours.model.network.state_dict(keep_vars=True), assign=True)  # one copy in memory
    rows = episodes if source.style.prompt == "chat" else [[step] for steps in episodes for step in steps]
    contenders: dict[str, Callable[[], Any]] = {
        "TRL, plain SFT": peers.trl_update(plain, ours.optimizer, source, rows, 1, ours.model.micro_tokens),
        "`--lam 0`": ours.update(draws, 0),
        "The floor, with its reference pass": ours.update(draws, LAM),
    }
    if labelled:
        contenders["Relabel, labels cached"] = ours.update(labelled, 1.0, "relabel")
    same_loss(source, *race(contenders, settings.repeats, [plain, ours.model.network])[:2])


def answering(settings: Settings, source: Source, turns: Sequence[Sequence[Question]]) -> None:
    """Each turn's questions are asked together. Both sides start from text, and with nothing cached."""
    model, plain, template = load_frozen(source), peers.load(source, frozen=True), source.template
    parser = LocalAgent(source).parser
    print(f"{sum(map(len, turns))} prompts.")

    def ours() -> list[Any]:
        agent, replies = LocalAgent(source, model, settings.episodes), []
        for questions in turns:
            answers = {id(question): answer for question, answer in agent.answer(questions)}
            replies += [(answers[id(one)]["content"], answers[id(one)]["tool_calls"]) for one in questions]
        return replies

    def theirs(generate: Callable[..., list[list[int]]]) -> list[Any]:
        replies = []
        for questions in turns:
            prompts = [template.prompt(question.step.prompt, question.step.tools) for question in questions]
            written = generate(plain, prompts, source.style.reply_limit, template.stop_tokens)
            for question, tokens in zip(questions, written, strict=True):
                reply, _ = parser.read_tokens(tokens, question.step.tools)
                replies.append((reply.content, [(call.name, call.arguments) for call in reply.tool_calls]))
        return replies

    contenders: dict[str, Callable[[], Any]] = {"tpnll": ours}
    contenders["`generate`, 8 at a time"] = partial(theirs, partial(peers.generate, size=8))
    if not recurrent_layers(plain):
        contenders["`generate_batch`"] = partial(theirs, peers.generate_batch)
    first, *others = race(contenders, settings.repeats, [model, plain])
    for name, entry in zip(list(contenders)[1:], others, strict=True):
        equal = sum(a == b for a, b in zip(first.result, entry.result, strict=True))
        print(f"{equal} of {len(first.result)} replies are equal to those of {name}.")


def diagnosis(settings: Settings, source: Source) -> None:
    """The greedy replies alone. The diagnosis also takes NLLs and attention, which the peers do not give."""
    flags = diagnose.Settings(data=settings.data, tools=settings.tools, verdict_only=True)
    episodes, held_out, _ = diagnose.episodes_for(flags, settings.episodes)
    cases = samples.draw(episodes, held_out, settings.episodes, settings.seed, {}).cases[: settings.episodes]
    asked = (replace(one, room=0) for one in diagnose.questions(cases, source.style, flags, True).values())
    answering(settings, source, [list({one.key: one for one in asked if not one.temperature}.values())])


def rollouts(settings: Settings, source: Source) -> None:
    """The environment's time is left out."""
    turns: list[Sequence[Question]] = []

    class Recording(LocalAgent):
        def answer(self, questions: Sequence[Question]) -> Any:
            turns.append(questions)
            return super().answer(questions)

    with Environments(Playing(workers=settings.episodes, episode_steps=settings.episode_steps)) as environments:
        games = environments.games("test")[: settings.episodes]
        list(environments.play(map(Rollout, games), Recording(source, slots=settings.episodes)))
    answering(settings, source, turns)


def draw(settings: Settings, source: Source) -> None:
    if not settings.pool:
        raise UserError("The draw needs tasks. Give a file of them as --pool.")
    tasks, rng = sorted(set(read_pool(settings.pool))), random.Random(settings.seed)
    pools = {f"{len(some):,} tasks": some for some in (rng.sample(tasks, len(tasks) // 10), tasks)}

    def drawn(some: list[str]) -> None:
        goal_of.cache_clear()
        pool = Pool(some)
        for task in some:
            pool.draw(task, settings.seed)

    race({name: partial(drawn, some) for name, some in pools.items()}, settings.repeats)
    for name, some in pools.items():
        pool, exact, sample = Pool(some), Pool(some, by="exact"), rng.sample(some, min(len(some), 500))
        found = sum(len({*pool.nearest(task)} & {*exact.nearest(task)}) for task in sample)
        print(
            f"{name}: {found / (NEIGHBOURS * len(sample)):.1%} of {len(sample)} tasks' neighbours are the exact ones."
        )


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
        "Every step separately": ours.updating(lambda: peers.grpo(plain, source, steps, flags.clip, flags.beta)),
    }
    everyone = [ours.model.network, reference.network, plain]
    same_loss(source, *race(contenders, settings.repeats, everyone, once=list(contenders)[1:]))


JOBS = {job.__name__: job for job in (sft, diagnosis, rollouts, grpo, draw)}


def main(settings: Settings) -> None:
    if unknown := set(settings.jobs) - JOBS.keys():
        raise UserError(f"There is no job {min(unknown)!r}. Choose from {', '.join(JOBS)}.")
    with tempfile.TemporaryDirectory() as folder:
        source = models.locate(settings.model, settings)
        source = random_qwen35(source, folder, settings) if settings.hybrid else source
        dtype, threads = "bf16" if has_bf16(source.precision) else "fp32", torch.get_num_threads()
        print(f"In {dtype} on {ranks.device().type}, with {threads} threads and torch {torch.__version__}.")
        for name in settings.jobs:
            print(f"\n## {name}\n", flush=True)
            JOBS[name](settings, source)


if __name__ == "__main__":
    launch(main, Settings, __doc__)

"""Read, act, print: play an environment by hand, record its expert, or score a model.

    python play.py --env alfworld                                            # type the actions yourself
    python play.py --env webshop --policy expert --split train --episodes 500 --out demos.jsonl
    python play.py --env alfworld --policy ckpt/ --split ood --episodes 50
    python play.py --env alfworld --policy ckpt/ --kind heat --task "put a cool egg in countertop."

The last line on stdout is the scores, as JSON. --out is training data as it stands.
"""

import gzip
import json
import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tpnll import models, ranks
from tpnll.cli import UserError, flag, launch, printable, progress, say, warn
from tpnll.prompts import Prompting
from tpnll.rollouts import Environments, Playing, Policy, Rollout, Turn, check_grammar, model_policy, summary


@dataclass(frozen=True)
class Settings(Prompting, Playing):
    policy: str = flag("human", "human, expert, or a model: a Hub name, a model folder or a run folder")
    split: Literal["train", "test", "ood"] = flag("test", "ood holds out whole task types")
    kind: str | None = flag(None, "only games of this task type")
    episodes: int | None = flag(
        None, "play the split's first so many games (default: 50; 1 by hand or with --task)", low=1
    )
    temperature: float = flag(0.0, "0 is greedy", low=0)
    out: str | None = flag(None, "write the episodes here, as JSON Lines; of an expert's, only the wins")
    show: bool = flag(False, "print each episode")
    task: str | None = flag(None, "replay each state under this task too, and print the model's two actions")
    list_tasks: bool = flag(False, "print the split's distinct tasks, which make a --pool, and stop")


def human(rollouts: dict[int, Rollout]) -> dict[int, Turn]:
    (rollout,) = rollouts.values()
    print(printable("\n\n".join(message.content for message in rollout.messages[-1 if rollout.turns else 0 :])))
    try:
        while (action := input("> " if rollout.turns else "(? lists the actions)\n> ").strip()) in ("?", ""):
            print(printable("\n".join(rollout.messages[-1].admissible)))
    except EOFError:
        raise KeyboardInterrupt from None
    return {0: Turn(f"<action>{action}</action>")}


def show(rollout: Rollout, policy: Policy, task: str | None) -> None:
    """Print an episode. With `task`, also what the policy does in each of its states when told that instead."""
    print(f"\n=== {printable(rollout.game.id)}")
    for step in rollout.episode().steps:
        print(printable(f"{step.prompt[-1].content}\n> {step.reply.content}"))
        if task:
            messages = [message.with_task(task) for message in step.prompt]
            state = Rollout(
                replace(rollout.game, task=task), rollout.seed, messages, rollout.turns[: step.index // 2 - 1]
            )
            for turn in policy({0: state}).values():
                same = "  (unchanged)" if turn.text == step.reply.content else ""
                print(printable(f"> {turn.text}  ← told {task!r}{same}"))


def append(path: str, record: dict[str, Any]) -> None:
    """One write for each episode, so that an interruption or another rank cannot split it."""
    line = (json.dumps(record) + "\n").encode()
    try:
        with open(path, "ab", buffering=0) as file:
            file.write(gzip.compress(line, mtime=0) if path.endswith(".gz") else line)
    except OSError as error:
        raise UserError(f"Cannot write to --out: {error}. The episodes written so far are whole.") from error


def table(scores: dict[str, Any]) -> Iterable[str]:
    width = max(map(len, ["all", *scores["kinds"]]))
    yield f"{'':{width}}  episodes  success [95%]      score [95%]        steps  invalid"
    for kind, row in [*scores["kinds"].items(), ("all", scores)]:
        if row["episodes"]:
            rates = (
                f"{row[name]:.2f} [{row[f'{name}_low']:.2f}, {row[f'{name}_high']:.2f}]"
                for name in ("success", "score")
            )
            yield f"{kind:{width}}  {row['episodes']:8}  {'  '.join(rates)}  {row['steps']:5.1f}  {row['invalid'] or 0:7.1%}"


def main(settings: Settings) -> int:
    by_hand, by_model = settings.policy == "human", settings.policy not in ("human", "expert")
    if settings.task and not by_model:
        raise UserError("--task replays a model's episode. Name the model with --policy.")
    with ranks.together():
        if settings.out and (Path(settings.out).exists() or not Path(settings.out).parent.is_dir()):
            raise UserError(f"{settings.out} exists, or its folder does not. Give --out a new file.")
    source = models.locate(settings.policy, settings) if by_model else None
    settings = replace(settings, workers=1) if by_hand else settings
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with Environments(settings) as environments:
        games = environments.games(settings.split)
        kinds = ", ".join(sorted({game.kind for game in games})) or "none"
        if not (games := [game for game in games if settings.kind in (None, game.kind)]):
            raise UserError(f"No game matches. The task types in --split {settings.split} are: {kinds}.")
        if settings.list_tasks:
            print(printable("\n".join(sorted({game.task for game in games}))))
            return 0
        if settings.episodes and settings.episodes > len(games):
            warn(f"There are only {len(games)} such games.")
        games = ranks.share(games[: settings.episodes or (1 if by_hand or settings.task else 50)])

        policy: Policy = human if by_hand else environments.expert
        if source:
            check_grammar(source, settings.env)
            policy = model_policy(models.load_frozen(source), source, settings.workers, settings.temperature)
        rollouts = environments.play((Rollout(game, f"{settings.seed} {game.id}") for game in games), policy)
        finished, interrupted = [], False
        try:
            for rollout in rollouts if by_hand else progress(rollouts, "playing", len(games)):
                finished.append(rollout)
                worth_keeping = rollout.success or (settings.policy != "expert" and rollout.turns)
                if settings.out and worth_keeping and not rollout.crash:
                    append(settings.out, rollout.record(Path(settings.env).name))
                if settings.show or settings.task:
                    show(rollout, policy, settings.task)
                if (by_hand or settings.show or settings.task) and not rollout.crash:
                    print(printable(f"{rollout.messages[-1].content}\nScore: {rollout.score:g}"))
        except KeyboardInterrupt:
            interrupted = True

    scores = summary([rollout for part in ([finished] if interrupted else ranks.gather(finished)) for rollout in part])
    say("\n".join(table(scores)))
    if scores["cut_off"]:
        warn(f"{scores['cut_off']:.0%} of the replies were cut off. Raise --max-new-tokens if they need the room.")
    if ranks.RANK == 0:
        print("\n" * by_hand + json.dumps(scores))
    return 130 if interrupted else int(not scores["episodes"])


if __name__ == "__main__":
    launch(main, Settings, __doc__)

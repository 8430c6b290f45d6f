"""The paper's comparison at the paper's size, on public demonstrations. We have not run it.

    python -m experiments.study.recipe --alfworld alfworld_train.json --scienceworld sciworld_train.json --dry-run

The files are AgentTraj-L's (Xi et al., AgentGym): https://huggingface.co/datasets/AgentGym/AgentTraj-L
Their held-out types are left out, and the rest get play.py's prompt. Each arm trains for one epoch, and plays `test`
and `ood`. Only the first seed's SFT and floor keep their last weights, for the diagnosis. Run it again to go on.
"""

import json
import random
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from experiments.findings import Reading, over_seeds
from experiments.runs import call
from experiments.tables import cell, table
from tpnll import models
from tpnll.cli import UserError, flag, launch, say
from tpnll.envs import BUILT_IN
from tpnll.envs.alfworld import official_folder
from tpnll.envs.alfworld.games import KINDS
from tpnll.envs.rollouts import REPLY_FORMAT
from tpnll.episodes import Episode, Message, Prompting, find_action, thinking
from tpnll.grammars import goal, paraphrase
from tpnll.logs.trajectories import read_episodes
from tpnll.parallel import memory_needed, size
from tpnll.probes import Draw, Swap
from tpnll.runs import write_whole
from tpnll.tokens import Source, examples

ARMS = {
    "sft": "tpnll.train_sft --lam 0",
    "gentle": "tpnll.train_sft --lam 0",
    "floor": "tpnll.train_sft --lam 0.1",
    "margin": "tpnll.train_sft --objective margin --pool {pool} --neighbours-by slot",
    "relabel": "tpnll.train_sft --objective relabel --pool {pool}",
    "augment": "experiments.study.methods --method augment",
    "coin": "experiments.study.methods --method coin",
}
GENTLE_SHARE = 0.3  # of the rate. On a small model, that alone keeps much of what SFT loses.
KEPT, SPLITS, SAMPLE = ("sft", "floor"), ("test", "ood"), 64
SCIENCEWORLD_HELD_OUT = re.compile(  # words that only the tasks of its `ood` have
    r"change the state of matter of|part-way done|a\(n\) plant\.|from seed|The plants are located|life span, then"
    r"|(melting point of( \w+)?|determine if|trait in the) unknown|planes \(unknown material"
)


@dataclass(frozen=True)
class Settings:
    alfworld: str | None = flag(None, "its demonstrations; playing needs the official games, at ALFWORLD_DATA")
    scienceworld: str | None = flag(None, "its demonstrations")
    webshop: str | None = flag(None, "its demonstrations; this needs the products, at WEBSHOP_DATA")
    model: str = flag("Qwen/Qwen3-8B", "the model that every run starts from")
    seeds: int = flag(3, "runs of each arm", low=1)
    games: int = flag(200, "the most games of a split that a run plays", low=1)
    work: str = flag("study/recipe", "a folder for data, checkpoints and games")
    launcher: str = flag("torchrun --nproc-per-node 8", "what starts a training or a play; '' is this Python")
    train_flags: str = flag("--fsdp --batch-size 32", "further flags for every training")
    lr: float = flag(1e-5, f"the peak learning rate; the arm gentle takes {GENTLE_SHARE} of it", low=0)
    dry_run: bool = flag(False, "list the runs, their tokens and the disk that they need, and stop")


class Run(NamedTuple):
    env: str
    arm: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.env}/{self.arm}-{self.seed}"

    @property
    def keeps_weights(self) -> bool:
        return self.seed == 0 and self.arm in KEPT


def held_out_test(env: str) -> Callable[[str], bool]:
    """From a task to whether it is of a held-out type, or in WebShop of any product that is not in `train`."""
    if env == "alfworld":
        return lambda task: goal(task).kind not in KINDS["train"]
    if env == "scienceworld":
        return lambda task: bool(SCIENCEWORLD_HELD_OUT.search(task))
    webshop = import_module("tpnll.envs.webshop")
    requests = [(item.request, webshop.split_of(item)) for item in webshop.Env().products.values() if item.request]
    return lambda task: {split for request, split in requests if task.startswith(request)} != {"train"}


def restated(reply: Message) -> str:
    """A reply in play.py's form, with its own thought."""
    before = reply.content[: find_action(reply.content)[0].start]
    return thinking(re.sub(r"</?think>|<action>|Thought:|Action:", "", before)) + f"<action>{reply.action}</action>"


def as_played(episode: Episode, instructions: str) -> dict[str, Any]:
    """The instructions and their acknowledgement give way to ours."""
    last = episode.steps[-1]
    messages = [{"role": "system", "content": f"{instructions}\n{REPLY_FORMAT}"}]
    for message in (*last.prompt, last.reply)[len(episode.steps[0].prompt) - 1 :]:
        content = restated(message) if message.role == "assistant" else message.content
        messages.append({"role": message.role, "content": content})
    return {"task": episode.task, "messages": messages}


def prepare(env: str, path: str, folder: Path) -> None:
    """Write the demonstrations to train on, and the tasks of the others as the pool of the margin and relabel."""
    is_held_out, episodes = held_out_test(env), read_episodes(path)
    instructions = import_module(f"tpnll.envs.{env}").Env.instructions
    lines = [json.dumps(as_played(one, instructions)) + "\n" for one in episodes if not is_held_out(one.task)]
    if not 0 < len(lines) < len(episodes):
        raise UserError(f"{path} needs tasks of both {env}'s `train` and its `ood`. Is it the file for --{env}?")
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "train.jsonl", "".join(lines))
    write_whole(folder / "pool.json", json.dumps(sorted({one.task for one in episodes if is_held_out(one.task)})))
    say(f"{env}: {len(lines):,} demonstrations to train on, and {len(episodes) - len(lines):,} left out.")


def epoch_tokens(path: Path, source: Source) -> tuple[float, float]:
    """What an epoch computes with one branch and with two, estimated from a sample."""
    episodes = read_episodes(path)
    source = models.with_thinking(source, episodes, str(path.parent))
    sample = random.Random(0).sample(episodes, min(SAMPLE, len(episodes)))
    one = fmean(size(examples(Draw(episode, None), source, "reply")) for episode in sample)
    two = fmean(size(examples(Draw(episode, Swap(paraphrase(episode.task))), source, "reply")) for episode in sample)
    return one * len(episodes), two * len(episodes)


def budget(runs: list[Run], settings: Settings, work: Path) -> str:
    source = models.locate(settings.model, Prompting())
    weights = memory_needed(source, 0, False, False).state / 4e9  # GB; the state is four fp32 values for each weight
    tokens = {env: epoch_tokens(work / env / "train.jsonl", source) for env in dict.fromkeys(run.env for run in runs)}
    costs = [tokens[run.env][ARMS[run.arm] != ARMS["sft"]] / 1e6 for run in runs]
    rows = [
        [run.name, f"{cost:.1f}", f"{weights * run.keeps_weights:.0f}"] for run, cost in zip(runs, costs, strict=True)
    ]
    kept = weights * sum(run.keeps_weights for run in runs)
    return (
        f"{table(['Run', 'Million tokens', 'GB kept'], rows)}\n\n"
        f"{len(runs)} runs train on at most {sum(costs):,.0f} million tokens, and each plays up to "
        f"{len(SPLITS) * settings.games} games. The floor's reference reads its tokens once more.\n"
        f"They keep {kept:,.0f} GB. A run needs {6 * weights:,.0f} GB more while it replaces a checkpoint."
    )


def make(run: Run, settings: Settings, work: Path) -> None:
    folder, launcher = work / run.name, shlex.split(settings.launcher) or [sys.executable]
    missing = [split for split in SPLITS if not games_file(run, split, work).exists()]
    if missing:
        pool, data = work / run.env / "pool.json", work / run.env / "train.jsonl"
        command = [word.format(pool=pool) for word in ARMS[run.arm].split()]
        flags = ["--model", settings.model, "--data", data, "--seed", run.seed, "--out", folder, "--keep", 1]
        lr = settings.lr * (GENTLE_SHARE if run.arm == "gentle" else 1)
        call(*launcher, "-m", *command, *flags, "--lr", lr, "--resume", *shlex.split(settings.train_flags))
    for split in missing:
        draft = games_file(run, f"{split}-unfinished", work)
        draft.unlink(missing_ok=True)
        games = ["--env", run.env, "--split", split, "--episodes", settings.games]
        call(*launcher, "-m", "tpnll.play", "--policy", folder, *games, "--out", draft)
        draft.rename(games_file(run, split, work))
    for path in list(folder.glob("step-*/optimizer" if run.keeps_weights else "step-*")):
        shutil.rmtree(path)


def games_file(run: Run, split: str, work: Path) -> Path:
    return work / f"{run.name}-{split}.jsonl"


def scores(runs: list[Run], work: Path) -> str:
    def reading(run: Run, split: str) -> Reading:
        lines = games_file(run, split, work).read_text().splitlines()
        return Reading(fmean(json.loads(line)["score"] for line in lines), len(lines))

    rows = []
    for env, arm in dict.fromkeys((run.env, run.arm) for run in runs):
        own = [run for run in runs if (run.env, run.arm) == (env, arm)]
        rows.append([env, arm, *(cell(over_seeds([reading(run, split) for run in own])) for split in SPLITS)])
    return table(["Environment", "Arm", *(f"Score in `{split}`" for split in SPLITS)], rows)


def main(settings: Settings) -> None:
    files, work = {env: path for env in BUILT_IN if (path := getattr(settings, env))}, Path(settings.work).resolve()
    if not files:
        raise UserError(
            "Give the demonstrations of --alfworld, --scienceworld or --webshop. --help says where they are."
        )
    if settings.alfworld and not (settings.dry_run or official_folder()):
        raise UserError("The demonstrations are of the official games. Run `alfworld-download`, and set ALFWORLD_DATA.")
    for env, path in files.items():
        prepare(env, path, work / env)
    runs = [Run(env, arm, seed) for seed, env, arm in product(range(settings.seeds), files, ARMS)]
    if settings.dry_run:
        return print(budget(runs, settings, work))
    for run in runs:
        make(run, settings, work)
    print(scores(runs, work))


if __name__ == "__main__":
    launch(main, Settings, __doc__)

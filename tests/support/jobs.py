"""The scripts as real processes, on one rank or several. They fork from a warm one, since imports take seconds."""

import faulthandler
import json
import multiprocessing
import os
import re
import resource
import runpy
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from support import ROOT
from support.tiny import kitchen_records, save_tiny, tiny_model, tiny_tokenizer, write_records
from torch.optim.optimizer import register_optimizer_step_pre_hook
from tqdm import tqdm

from tpnll import cli, perturb, ranks
from tpnll.parallel import whole
from tpnll.runs import checkpoints

PATIENCE = 300  # seconds after which a job counts as hung
COSTS = {"seconds", "env_seconds", "sampling_seconds", "peak_gb"}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["pytest", "peft", "transformers.models.qwen3.modeling_qwen3", "tpnll.train_sft", "tpnll.train_grpo"]
)

# A random model's replies differ in their checksum, so its groups have winners and losers. "idle" is always flat.
LOTTERY = """
from tpnll.envs import Game, Observation

class Env:
    instructions, max_steps = "Say something.", 2

    def games(self, split):
        return [Game(f"{split}/{word}", f"open the {word} door.", word) for word in ("red", "blue", "idle")]

    def reset(self, game):
        self.kind, self.said = game.kind, 0
        return Observation("You see a door.")

    def step(self, action):
        self.said += sum(action.encode())
        score = (self.kind != "idle") * (self.said % 7) / 6
        return Observation("You see nothing.", score=score, done=self.said % 2 > 0)
"""


def save_terse(folder):
    """A random model that soon ends its turn. The environment never hears a reply that was cut off."""
    tokenizer = tiny_tokenizer()
    model = tiny_model("qwen3", 0, len(tokenizer))
    embedding = model.get_input_embeddings().weight.data  # tied to the head, so that a constant column is a bias
    embedding[:, 0], embedding[tokenizer.eos_token_id, 0] = 2, 6
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Commands:
    """Small runs of both trainers. SFT's five episodes end each epoch with a batch of one, and one has no swap."""

    def __init__(self, folder):
        self.model, self.reference = (save_tiny(folder / f"model-{seed}", "qwen3", seed) for seed in (0, 1))
        self.terse = save_terse(folder / "terse")
        records = kitchen_records(6)
        self.data = write_records(folder / "data.jsonl", records)
        tasks = [record["messages"][1]["content"].rpartition("to: ")[2] for record in records]
        pairs = [{"task": task, "replacement": "cool some pan and put it in shelf."} for task in tasks[:5]]
        self.pairs = write_records(folder / "pairs.jsonl", pairs)
        self.env = folder / "lottery.py"
        self.env.write_text(LOTTERY)
        self.sft = f"train_sft.py --model {self.model} --data {self.data} --pairs {self.pairs} --holdout 1 --epochs 2"
        self.grpo = (
            f"train_grpo.py --model {self.terse} --env {self.env} --workers 2 --group-size 3 --k 60 --max-steps 4 "
            "--max-new-tokens 6 --eval-episodes 1 --eval-every 4 --lr 2e-4 --swap replace"
        )


class Exit(NamedTuple):
    code: int
    output: str


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def overridden(words, script=""):
    """A test varies a command by giving a flag again, which the scripts refuse. So only the last of those is kept."""
    repeatable = "--data", "--eval-data", "--agent", "--kinds", "--header", "--fail-above", "--fail-below"
    repeatable += ("--exclude",)
    repeatable += ("--model",) if "diagnose" in script else ()
    kept = []
    for word in map(str, words):
        if word.startswith("--") and word in kept and word not in repeatable:
            at = kept.index(word)
            del kept[at : at + (2 if kept[at + 1 :] and not kept[at + 1].startswith("--") else 1)]
        kept.append(word)
    return kept


def parse(settings, description, words):
    return cli.parse(settings, description, overridden(words, settings.__module__))


def execute(script, *flags):
    sys.argv = [script, *overridden(flags, script)]
    runpy.run_path(str(ROOT / script), run_name="__main__")


def _races(*_):
    raise AssertionError("On gloo this collective crashes or hangs a job now and then. See parallel.whole.")


def _rank(command, environment, log, hooks):
    os.environ.update(environment)
    ranks.RANK, ranks.WORLD = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    torch.backends.mps.is_available = lambda: False
    tqdm.set_lock(threading.RLock())  # a kill would leak its own, a named semaphore
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    for collective in ("all_gather_into_tensor", "all_gather_into_tensor_coalesced", "all_reduce_coalesced"):
        torch.library.impl(f"_c10d_functional::{collective}", "cpu", _races)
    for hook, *arguments in hooks:
        hook(*arguments)
    execute(*command.split())


def launch(command, *hooks, world=1, cache=None):
    """Each rank's exit. A hook is a function and its arguments, and every rank calls it before the script."""
    with tempfile.TemporaryDirectory() as folder:
        shared = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world)}
        outs = re.findall(r"--out (/\S+)", command)  # a resumed run finds its reference's scores, and no other's
        shared["TPNLL_CACHE"] = str(cache or (Path(os.environ["TPNLL_CACHE"], cli.digest(outs)) if outs else folder))
        logs = [Path(folder, f"{rank}.log") for rank in range(world)]
        processes = [
            FORKS.Process(target=_rank, args=(command, shared | {"RANK": str(rank)}, log, hooks))
            for rank, log in enumerate(logs)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(PATIENCE)
                assert process.exitcode is not None, f"hung: {[log.read_text() for log in logs]}"
        finally:
            for process in processes:
                process.kill()
        return [Exit(process.exitcode, log.read_text()) for process, log in zip(processes, logs, strict=True)]


def succeed(command, *hooks, **options):
    """What the first rank printed."""
    exits = launch(command, *hooks, **options)
    assert not any(code for code, _ in exits), "\n".join(f"exit {code}:\n{output}" for code, output in exits)
    return exits[0].output


def refused(command, *hooks, **options):
    """The message of a job that ends as a user's mistake should."""
    exits = launch(command, *hooks, **options)
    assert all(code == 2 and "Traceback" not in output for code, output in exits), exits
    return exits[0].output


def before(owner, name, call, action, *arguments):
    """A hook that acts just before a method's nth call."""
    method, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            action(*arguments)
        return method(*args, **kwargs)

    setattr(owner, name, counted)


def change_the_draws():
    """A hook, after which the rules and the pool give other swaps."""
    chance = perturb.chance
    for module in list(sys.modules.values()):
        if module.__name__.startswith("tpnll.") and getattr(module, "chance", None) is chance:
            module.chance = lambda *key: chance("changed", *key)


def send(number, rank=0):
    if rank == ranks.RANK:
        os.kill(os.getpid(), number)


def keep_gradients(path):
    """A hook that saves the whole gradient of each update, as AdamW is given it."""
    found = {}

    def keep(adamw, *_):
        gradients = [weight.grad for group in adamw.param_groups for weight in group["params"]]
        found[str(len(found) + 1)] = torch.cat([whole(gradient).flatten() for gradient in gradients])
        if ranks.RANK == 0:
            save_file(found, path)

    register_optimizer_step_pre_hook(keep)


def weights(folder):
    """A model's, or a run's last checkpoint's, as one vector."""
    (path,) = [Path(folder), *checkpoints(Path(folder))][-1].glob("*.safetensors")
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(path).items())])


def lines(run, log="metrics"):
    """Without times and memory."""
    records = map(json.loads, (run / f"{log}.jsonl").read_text().splitlines())
    return [{name: value for name, value in record.items() if name not in COSTS} for record in records]


def files(run):
    return sorted(str(path.relative_to(run)) for path in run.rglob("*"))


def assert_identical(run, unbroken):
    assert torch.equal(weights(run), weights(unbroken))
    for log in unbroken.glob("*.jsonl"):
        assert lines(run, log.stem) == lines(unbroken, log.stem)


class FailsInShutdown:
    """gloo can abort Python's shutdown, but only on a busy host. This fails on any, if a rank gets that far."""

    def __del__(self, write=os.write, leave=os._exit):
        write(2, b"A rank reached Python's shutdown. See cli._exit.\n")
        leave(1)


def limit_files(size, fatal=False, rank=0):
    """Writes past this size fail, as on a full disk. Or else they kill, in the middle of the file."""
    if rank == ranks.RANK:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)


if __name__ == "__main__":  # under torchrun
    sentinel = FailsInShutdown()
    keep_gradients(sys.argv[1])
    execute(*sys.argv[2:])

"""Race the GPU path against its peers, and test it, with no network, data or download.

    pip install pytest hypothesis peft trl liger-kernel cut-cross-entropy
    python -m experiments.benchmarks.gpu              # every part, in this order
    python -m experiments.benchmarks.gpu update       # one part, each meant to take under ten minutes

update        an update on a random Qwen3-0.6B, beside TRL's
decoding      decoding with that model, beside `generate` and `generate_batch`
head          the fused NLL at Qwen3-8B's head, beside Liger and cut-cross-entropy
compilations  how often FlexAttention compiles
kernels       the tests of the fused NLL
tree          the tests of the token tree
scripts       the scripts' tests on tiny models

Each part writes its lines to a file in --out as they come. One that fails does not stop the others.
The last lines name all that failed or was skipped, and the exit code is 0 only if nothing was.
"""

import io
import random
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any, TextIO

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from experiments.benchmarks import heads, peers
from experiments.benchmarks.timing import race
from experiments.benchmarks.trainee import FLAGS, HIGH_FLOOR, LAM, Trainee, same_loss
from tpnll import models, ranks, train_sft
from tpnll.agents.decoding import Decoder, Job
from tpnll.agents.local import load_frozen
from tpnll.cli import UserError, flag, launch
from tpnll.kernels import shared_prefix
from tpnll.parallel import Model, fitted_memory
from tpnll.tokens import Example, Source

FLEX = shared_prefix.FLEX  # as TPNLL_FLEX has it


@dataclass(frozen=True)
class Settings(heads.Settings):
    parts: tuple[str, ...] = flag((), "what to run (default: all)", positional=True)
    out: str = flag("gpu-results", "the folder of the parts' results; a second run adds to its files")


def episodes(vocabulary: int, count: int, seed: int) -> list[list[Example]]:
    """Random tokens in the shape of ALFWorld's episodes: shared instructions, a room, a task and ten steps."""
    text, found = partial(random.Random(seed).choices, range(vocabulary)), []
    instructions = text(k=440)
    for _ in range(count):
        opening, steps = instructions + text(k=100), []
        vanilla, swapped = opening + text(k=12), opening + text(k=12)
        for step in range(10):
            steps.append(Example(step, vanilla, swapped, reply := text(k=25), slice(None), HIGH_FLOOR))
            turn = reply + text(k=40)
            vanilla, swapped = vanilla + turn, swapped + turn
        found.append(steps)
    return found


def random_qwen3(small: bool, folder: str) -> Source:
    """In the shape of Qwen3-0.6B. Its head is untied, or it would repeat one token, which is easy to guess."""
    sizes = (500, 32, 64, 2, 2, 1, 16) if small else (151_936, 1024, 3072, 28, 16, 8, 128)
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    config: dict[str, Any] = dict(zip([*names, "num_key_value_heads", "head_dim"], sizes, strict=True))
    with ranks.device():
        AutoModelForCausalLM.from_config(Qwen3Config(tie_word_embeddings=False, **config)).save_pretrained(folder)
    words = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=template).save_pretrained(folder)
    return models.locate(folder, FLAGS)


def update(settings: Settings, source: Source) -> None:
    ours, plain = Trainee(source, fitted_memory(source, replace(FLAGS, micro_tokens=None))), peers.load(source)
    batch = episodes(plain.config.vocab_size, 2 if settings.small else 8, settings.seed)

    def backward(lam: float = LAM, flex: bool = FLEX) -> float:
        shared_prefix.FLEX = flex
        steps = batch if lam else [[step._replace(swapped=None) for step in episode] for episode in batch]
        return train_sft.forward_backward(ours.model, steps, FLAGS, lam)["loss"]

    passes: dict[str, Callable[[], float]] = {
        "`--lam 0.1`, reference cached": backward,
        "The same without FlexAttention": partial(backward, flex=False),
        "Four passes for each episode": partial(peers.floor, plain, source, batch, LAM),
        "`--lam 0`": partial(backward, lam=0),
    }
    contenders = {name: ours.updating(call) for name, call in passes.items()}
    plain.load_state_dict(ours.model.network.state_dict(keep_vars=True), assign=True)  # for one optimiser
    if heads.missing("trl", "datasets"):
        print(f"Skipped: TRL, which needs {heads.missing('trl', 'datasets')}.")
    else:
        contenders["TRL, plain SFT"] = peers.trl_update(plain, ours.optimizer, source, batch, len(batch), 10**6)
    print(f"An update of {len(batch)} episodes, on {sum(map(torch.numel, plain.parameters())):,} random weights.")
    entries = race(contenders, settings.repeats, [ours.model.network, plain])
    same_loss(source, *entries[:3])
    same_loss(source, *entries[3:])


def compilations(settings: Settings, source: Source) -> None:
    """Batches of new sizes, with and without a stem and gradients, must soon stop compiling."""
    model, counts = Trainee(source, replace(FLAGS, micro_tokens=3000)).model, []
    shared_prefix.FLEX = FLEX
    for i in range(12):
        batch = [steps[: 1 + 7 * i % 10] for steps in episodes(500, 1 + i % 4, settings.seed + i)]
        with torch.set_grad_enabled(i % 3 > 0):
            train_sft.forward_backward(model, batch, FLAGS, FLAGS.weight)
        counts.append(counters["stats"]["unique_graphs"])
    print(f"Graphs compiled in this process, after each of 12 batches of new sizes: {counts}.\n")


def decoding(settings: Settings, source: Source) -> None:
    """Each round has prompts of new lengths, as each turn of a rollout does. All contenders get the same ones."""
    ours, plain, adapted = (
        load_frozen(source),
        peers.load(source, True),
        Model(source, replace(FLAGS, lora_rank=16), True),
    )
    tokens, repeats, rounds = 4 if settings.small else 32, min(settings.repeats, 3), []
    for number in range(1 + repeats):
        batch = episodes(plain.config.vocab_size, 8, settings.seed + number)
        rounds.append([steps[(number + i) % 10].prompt for i, steps in enumerate(batch)])

    def decode(model: Any, prompts: list[list[int]], cudnn: bool = False) -> list[list[int]]:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        jobs = {slot: Job(prompt, tokens) for slot, prompt in enumerate(prompts)}
        replies = Decoder(model, 8, (), 0.0, source.precision).generate(jobs)
        torch.backends.cuda.enable_cudnn_sdp(False)
        return list(replies.values())

    def each_round(function: Callable[[list[list[int]]], Any]) -> Callable[[], Any]:
        return map(function, rounds).__next__

    print(f"Decoding {tokens} tokens for each of 8 prompts, which share 440 of their 550 to 1,140 tokens.")
    contenders = {
        "tpnll": each_round(partial(decode, ours)),
        "The same with cuDNN's attention": each_round(partial(decode, ours, cudnn=True)),
        "With an adapter": each_round(partial(decode, adapted.network)),
        "One batched `generate`": each_round(partial(peers.generate, plain, limit=tokens, stops=(), size=8)),
        "`generate_batch`": each_round(partial(peers.generate_batch, plain, limit=tokens, stops=())),
    }
    entries = race(contenders, repeats)
    if any(len(reply) != tokens for entry in entries for reply in entry.result):
        raise AssertionError("The contenders do not write equally many tokens.")
    repeated = sum(tokens - len(set(reply)) for reply in entries[0].result)
    print(f"{repeated} of our {8 * tokens} tokens repeat an earlier one of their reply, and so could be guessed.\n")


def head(settings: Settings, source: Source) -> None:
    heads.main(settings)


def tests(path: str, settings: Settings, source: Source) -> None:
    """The small form only collects them, which shows that their imports are there."""
    command = [sys.executable, "-u", "-m", "pytest", path]
    command += ["--collect-only", "-qq"] if settings.small else ["-v"]
    if settings.small:
        print("Skipped: running these tests, because of --small.")
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=PIPE, stderr=STDOUT, text=True) as process:
        sys.stdout.writelines(process.stdout or ())
    if process.returncode:
        raise AssertionError(f"{path} failed.")


PARTS: dict[str, Callable[[Settings, Source], None]] = {
    "update": update,
    "decoding": decoding,
    "head": head,
    "compilations": compilations,
    "kernels": partial(tests, "tests/kernels/test_fused_nll.py"),
    "tree": partial(tests, "tests/kernels/test_scorer.py"),
    "scripts": partial(tests, "tests/core/test_cuda.py"),
}


class Tee(io.TextIOBase):
    """Writes through at once, so that a part which is killed leaves what it had."""

    def __init__(self, *files: TextIO) -> None:
        self.files = files

    def write(self, text: str) -> int:
        for file in self.files:
            print(text, end="", file=file, flush=True)
        return len(text)


def succeeds(name: str, settings: Settings, source: Source) -> bool:
    device = torch.cuda.get_device_name() if ranks.device().type == "cuda" else "no GPU"
    print(f"\n## {name}\n\nOn {device}, with torch {torch.__version__}.")
    try:
        PARTS[name](settings, source)
    except Exception:
        print(traceback.format_exc())
        return False
    finally:
        ranks.release_memory()  # the tests run in a process of their own
    return True


def main(settings: Settings) -> int:
    unknown = set(settings.parts) - PARTS.keys()
    if unknown:
        raise UserError(f"There is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
    if not settings.small and ranks.device().type != "cuda":
        raise UserError("There is no CUDA GPU here. --small tries this script without one.")
    Path(settings.out).mkdir(parents=True, exist_ok=True)
    failed, printed = [], io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        source = random_qwen3(settings.small, folder)
        for name in settings.parts or PARTS:
            with Path(settings.out, f"{name}.md").open("a") as file:
                both: Any = Tee(sys.stdout, file, printed)
                with redirect_stdout(both), redirect_stderr(both):
                    if not succeeds(name, settings, source):
                        failed.append(name)
    skipped = re.findall(r"^(?:Skipped:|SKIPPED \[).*", printed.getvalue(), re.M)  # ours, and pytest's
    print("", *skipped, sep="\n")
    print(f"The results are in {settings.out}. Skipped: {len(skipped)}. Failed: {', '.join(failed) or 'none'}.")
    return 1 if failed or skipped else 0


if __name__ == "__main__":
    launch(main, Settings, __doc__)

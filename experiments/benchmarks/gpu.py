"""Time and test the GPU path, with no network, data or download. It needs pytest, hypothesis and peft.

    python -m experiments.benchmarks.gpu              # every part, in this order
    python -m experiments.benchmarks.gpu update       # one part, each meant to take under ten minutes

update        an update on a random Qwen3-0.6B
decoding      decoding with that model
head          the fused NLL at Qwen3-8B's head
compilations  how often FlexAttention compiles
kernels       the tests of the fused NLL
tree          the tests of the token tree
scripts       the scripts' tests on tiny models

Each part writes its lines to a file in --out as they come. One that fails does not stop the others.
"""

import gc
import io
import random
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
from tpnll.cli import UserError, flag, launch
from tpnll.kernels import shared_prefix
from tpnll.parallel import Model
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
    """In the shape of Qwen3-0.6B. Its tokenizer has only what a chat template needs."""
    sizes = (500, 32, 64, 2, 2, 1, 16) if small else (151_936, 1024, 3072, 28, 16, 8, 128)
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    config: dict[str, Any] = dict(zip([*names, "num_key_value_heads", "head_dim"], sizes, strict=True))
    with ranks.device():
        AutoModelForCausalLM.from_config(Qwen3Config(tie_word_embeddings=True, **config)).save_pretrained(folder)
    words = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=template).save_pretrained(folder)
    return models.locate(folder, FLAGS)


def update(settings: Settings, source: Source) -> None:
    ours, plain = Trainee(source), peers.load(source)
    batch = episodes(plain.config.vocab_size, 2 if settings.small else 8, settings.seed)

    def backward(lam: float = LAM, flex: bool = FLEX) -> float:
        shared_prefix.FLEX = flex
        steps = batch if lam else [[step._replace(swapped=None) for step in episode] for episode in batch]
        return train_sft.forward_backward(ours.model, steps, FLAGS, lam)["loss"]

    passes: dict[str, Callable[[], float]] = {
        "`--lam 0.1`, reference cached": backward,
        "The same without FlexAttention": partial(backward, flex=False),
        "Four passes for each episode": partial(peers.floor, plain, batch, LAM),
        "`--lam 0`": partial(backward, lam=0),
    }
    print(f"An update of {len(batch)} episodes, on {sum(map(torch.numel, plain.parameters())):,} random weights.")
    contenders = {name: ours.updating(call) for name, call in passes.items()}
    same_loss(*race(contenders, settings.repeats, [ours.model.network, plain])[:3])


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
    """Each call has prompts of new lengths, as each turn of a rollout does."""
    plain, adapted = peers.load(source, frozen=True), Model(source, replace(FLAGS, lora_rank=16), True)
    rng, tokens = random.Random(settings.seed), 4 if settings.small else 32

    def prompts() -> list[list[int]]:
        length = rng.randrange(500, 900)
        return [rng.choices(range(500), k=length) for _ in range(8)]

    def ours(model: Any, cudnn: bool = False) -> None:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        Decoder(model, 8, ()).generate({slot: Job(prompt, tokens) for slot, prompt in enumerate(prompts())})
        torch.backends.cuda.enable_cudnn_sdp(False)

    def generate() -> None:
        rows = torch.tensor(prompts(), device=plain.device)
        plain.generate(rows, attention_mask=torch.ones_like(rows), do_sample=False, max_new_tokens=tokens)

    print(f"Decoding {tokens} tokens for each of 8 prompts of 500 to 900 tokens.")
    contenders: dict[str, Callable[[], None]] = {
        "tpnll": partial(ours, plain),
        "The same with cuDNN's attention": partial(ours, plain, cudnn=True),
        "With an adapter": partial(ours, adapted.network),
        "One batched `generate`": generate,
    }
    race(contenders, min(settings.repeats, 3))


def head(settings: Settings, source: Source) -> None:
    heads.main(settings)


def tests(name: str, settings: Settings, source: Source) -> None:
    """The small form only collects them, which shows that their imports are there."""
    command = [sys.executable, "-u", "-m", "pytest", f"tests/kernels/test_{name}.py"]
    command += ["--collect-only", "-qq"] if settings.small else ["-v"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=PIPE, stderr=STDOUT, text=True) as process:
        sys.stdout.writelines(process.stdout or ())
    if process.returncode:
        raise AssertionError(f"tests/kernels/test_{name}.py failed.")


PARTS: dict[str, Callable[[Settings, Source], None]] = {
    "update": update,
    "decoding": decoding,
    "head": head,
    "compilations": compilations,
    "kernels": partial(tests, "fused_nll"),
    "tree": partial(tests, "scorer"),
    "scripts": partial(tests, "cuda"),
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
        gc.collect()
        torch.cuda.empty_cache()  # the tests run in a process of their own
    return True


def main(settings: Settings) -> int:
    unknown = set(settings.parts) - PARTS.keys()
    if unknown:
        raise UserError(f"There is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
    if not settings.small and ranks.device().type != "cuda":
        raise UserError("There is no CUDA GPU here. --small tries this script without one.")
    Path(settings.out).mkdir(parents=True, exist_ok=True)
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        source = random_qwen3(settings.small, folder)
        for name in settings.parts or PARTS:
            with Path(settings.out, f"{name}.md").open("a") as file:
                both: Any = Tee(sys.stdout, file)
                with redirect_stdout(both), redirect_stderr(both):
                    if not succeeds(name, settings, source):
                        failed.append(name)
    print(f"The results are in {settings.out}. Failed: {', '.join(failed) or 'none'}.")
    return 1 if failed else 0


if __name__ == "__main__":
    launch(main, Settings, __doc__)

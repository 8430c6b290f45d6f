"""All that should be checked on a GPU, with no network, data or download. It needs pytest, hypothesis and peft.

    python -m experiments.benchmarks.gpu

It runs the kernels' tests and the scripts' on tiny models. Then it times the fused NLL at Qwen3-8B's head, and an
update and decoding on a random Qwen3-0.6B. It also counts FlexAttention's compilations.
"""

import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from experiments.benchmarks import heads, peers
from experiments.benchmarks.heads import Settings
from experiments.benchmarks.speed import FLAGS, HIGH_FLOOR, Trainee, same_loss
from experiments.benchmarks.timing import race
from tpnll import models, ranks, train_sft
from tpnll.agents.decoding import Decoder, Request
from tpnll.cli import UserError, launch
from tpnll.kernels import shared_prefix
from tpnll.parallel import Model
from tpnll.tokens import Example, Source
from tpnll.train_grpo import Sampler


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

    def backward(lam: float = FLAGS.lam, flex: bool = True) -> float:
        shared_prefix.FLEX = flex
        steps = batch if lam else [[step._replace(swapped=None) for step in episode] for episode in batch]
        return train_sft.forward_backward(ours.model, steps, replace(FLAGS, lam=lam))["loss"]

    passes: dict[str, Callable[[], float]] = {
        "`--lam 0.1`, reference cached": backward,
        "The same without FlexAttention": partial(backward, flex=False),
        "Four passes for each episode": partial(peers.floor, plain, batch, FLAGS.lam),
        "`--lam 0`": partial(backward, lam=0),
    }
    print(f"An update of {len(batch)} episodes, on {sum(map(torch.numel, plain.parameters())):,} random weights.")
    contenders = {name: ours.updating(call) for name, call in passes.items()}
    same_loss(*race(contenders, settings.repeats, [ours.model.network, plain])[:3])


def compilations(settings: Settings, source: Source) -> None:
    """Batches of new sizes, with and without a stem and gradients, must soon stop compiling."""
    model, counts = Trainee(source, replace(FLAGS, micro_tokens=3000)).model, []
    shared_prefix.FLEX = True
    for i in range(12):
        batch = [steps[: 1 + 7 * i % 10] for steps in episodes(500, 1 + i % 4, settings.seed + i)]
        with torch.set_grad_enabled(i % 3 > 0):
            train_sft.forward_backward(model, batch, FLAGS)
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
        Decoder(model, 8, ()).generate({slot: Request(prompt, tokens) for slot, prompt in enumerate(prompts())})
        torch.backends.cuda.enable_cudnn_sdp(False)

    def generate() -> None:
        rows = torch.tensor(prompts(), device=plain.device)
        plain.generate(rows, attention_mask=torch.ones_like(rows), do_sample=False, max_new_tokens=tokens)

    print(f"Decoding {tokens} tokens for each of 8 prompts of 500 to 900 tokens.")
    contenders: dict[str, Callable[[], None]] = {
        "tpnll": partial(ours, plain),
        "The same with cuDNN's attention": partial(ours, plain, cudnn=True),
        "With a merged adapter": partial(ours, Sampler(adapted).refreshed()),
        "With an adapter that is not merged": partial(ours, adapted.network),
        "One batched `generate`": generate,
    }
    race(contenders, min(settings.repeats, 3))


def main(settings: Settings) -> int:
    if not settings.small:
        if ranks.device().type != "cuda":
            raise UserError("There is no CUDA GPU here. --small tries this script without one.")
        tests = [f"tests/test_{name}.py" for name in ("fused_nll", "scorer", "cuda")]
        if subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], cwd=Path(__file__).parents[2]).returncode:
            return 1
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}.\n")
    heads.main(settings)
    with tempfile.TemporaryDirectory() as folder:
        source = random_qwen3(settings.small, folder)
        for job in (update, compilations, decoding):
            job(settings, source)
    return 0


if __name__ == "__main__":
    launch(main, Settings, __doc__)

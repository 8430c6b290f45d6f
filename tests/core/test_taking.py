"""Files copied out of the project, the examples, and the installed package."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from support import ROOT
from support.jobs import weights
from support.tiny import kitchen_records, naive_nll, relative, save_tiny, tiny_model, tiny_tokenizer, write_records
from transformers import AutoModelForCausalLM

from tpnll import export, models
from tpnll.cli import UserError
from tpnll.episodes import Prompting
from tpnll.perturb import Pool
from tpnll.train_sft import Settings, main

TASKS = ["heat some egg and put it in shelf.", "clean some apple and put it in countertop."]


def python(folder, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"} | variables
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Three episodes of two tasks, so that each has one replacement, and train_sft.py's first update on them."""
    folder, records = tmp_path_factory.mktemp("job"), kitchen_records(3)
    tasks = [TASKS[i % 2] for i in range(3)]
    for record, task in zip(records, tasks, strict=True):
        record["messages"][1]["content"] = re.sub("(?<=is to: ).*", task, record["messages"][1]["content"])
    paths = {"model": save_tiny(folder / "model"), "ref": save_tiny(folder / "ref", seed=1)}
    paths["data"] = write_records(folder / "data.jsonl", records)
    main(Settings(**paths, out=str(folder / "run"), lam=2.0, batch_size=3))
    metrics = json.loads((folder / "run" / "metrics.jsonl").read_text())
    assert 0 < metrics["active"] < 1
    return paths | metrics | {"episodes": [(r["messages"], task) for r, task in zip(records, tasks, strict=True)]}


@pytest.fixture(scope="module")
def loop(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    shutil.copytree(ROOT / "kernels", folder / "scoring")
    for path in ("perturb.py", "examples/own_loop.py", "tests/support/take_loop.py"):
        shutil.copy(ROOT / path, folder)
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    arguments = json.dumps([job["model"], job["ref"], job["episodes"]])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    python(
        folder, *torchrun.split(), "--local-addr", "127.0.0.1", "take_loop.py", arguments, GLOO_SOCKET_IFNAME=loopback
    )
    return torch.load(folder / "found.pt")


@pytest.mark.parametrize("kind", ["plain", "lora"])
def test_the_copied_loop_gives_the_loss_of_train_sft(job, loop, kind):
    losses, moved = loop[kind]
    assert losses[0].item() == pytest.approx(job["loss"], rel=1e-5) and losses[1] < losses[0]
    assert (len(moved) < len(loop["plain"][1])) == (kind == "lora")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("kind", ["plain", "lora"])
def test_the_copied_loop_learns_the_same_on_two_ranks(loop, kind, parallel):
    for found, expected in zip(loop[f"{kind} {parallel}"], loop[kind], strict=True):
        assert relative(found, expected) < 1e-4


def test_the_copied_loop_trains_a_task_without_a_replacement_by_sft_alone(job, loop):
    assert loop["no replacement"][0][0].item() == pytest.approx(job["sft"], rel=1e-5)


def test_the_head_may_be_sharded_by_itself(loop):
    assert loop["head"] == pytest.approx(loop["whole"], rel=1e-5)


ALONE = """
import sys, torch
sys.modules["tpnll"] = None
sys.path.insert(0, "fused_nll")
from fused_nll import token_nll
hidden, weight, targets = torch.randn(5, 8), torch.randn(11, 8), torch.arange(5)
expected = torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
assert torch.allclose(token_nll(hidden, weight, targets), expected, atol=1e-5) and "transformers" not in sys.modules

sys.path[0], sys.modules["fused_nll"] = "shared_prefix", None
from shared_prefix import TokenTree, hidden_states
from transformers import AutoModelForCausalLM
model, tree = AutoModelForCausalLM.from_pretrained(sys.argv[1]), TokenTree([[1, 2, 3], [1, 2, 4, 5]])
expected = model.model(torch.tensor([[1, 2, 4, 5]]))[0][0]
assert torch.allclose(hidden_states(model, tree)[tree.nodes[1]], expected, atol=1e-5)
"""


def test_the_kernel_and_the_tree_each_work_alone(job, tmp_path):
    for name in ("fused_nll", "shared_prefix"):
        (tmp_path / name).mkdir()
        shutil.copy(ROOT / "kernels" / f"{name}.py", tmp_path / name)
    python(tmp_path, "-c", ALONE, job["model"])


def token_rows(episodes):
    """ChatML by hand."""

    def prompt(messages):
        turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
        return f"{turns}<|im_start|>assistant\n"

    texts = [
        {
            "vanilla": prompt(messages[:i]),
            "swapped": prompt(messages[:i]).replace(task, TASKS[1 - TASKS.index(task)]),
            "reply": f"{messages[i]['content']}<|im_end|>",
        }
        for messages, task in episodes
        for i in range(2, len(messages), 2)
    ]
    tokenizer = tiny_tokenizer()
    return [{key: tokenizer.encode(text) for key, text in row.items()} for row in texts]


def test_the_grpo_example_swaps_only_losers_and_scores_them_again(job):
    swap_losers = runpy.run_path(ROOT / "examples/grpo_swap.py")["swap_losers"]
    policy, reference = (tiny_model(seed=seed, vocab_size=420) for seed in (0, 1))
    (messages, task), rows = job["episodes"][0], token_rows(job["episodes"][:1])[:2]
    steps = [{"messages": messages[: 2 * i + 2], "reply_ids": row["reply"]} for i, row in enumerate(rows)]
    rollouts = [{"task": task, "advantage": advantage, "steps": steps} for advantage in (1.0, 0.0, -1.0)]

    def swapped(rollouts, k):
        return list(swap_losers(rollouts, Pool(TASKS), tiny_tokenizer(), policy, reference, 0, k, temperature=0.7))

    *kept, loser = swapped(rollouts, 100)
    assert kept == rollouts[:2] and swapped(rollouts, 0) == rollouts and loser["advantage"] == -1
    for step, row in zip(loser["steps"], rows, strict=True):
        assert (step["prompt_ids"], step["reply_ids"]) == (row["swapped"], row["reply"])
        for model, key in (policy, "old_logp"), (reference, "ref_logp"):
            assert relative(step[key], -naive_nll(model, row["swapped"], row["reply"], 0.7)) < 1e-5
    assert 25 < sum(rollout["task"] != task for rollout in swapped(rollouts[2:] * 200, 20)) < 55
    (alone,) = swap_losers(rollouts[2:], Pool(TASKS), tiny_tokenizer(), policy, None, 0, 100, temperature=0.7)
    assert alone["steps"][0]["ref_logp"] is None
    assert torch.equal(alone["steps"][0]["old_logp"], loser["steps"][0]["old_logp"])


INSTALLED = """
import runpy, sys, tpnll
assert tpnll.__file__.split("/")[-3] == "site"
for command in sys.argv[1:]:  # in one process, since the imports take longest
    sys.argv = ["tpnll", *command.split()]
    try:
        runpy.run_path("site/bin/tpnll", run_name="__main__")
    except SystemExit as end:
        assert not end.code
"""


@pytest.mark.parametrize("route", ["sdist", "git"])
def test_the_installed_command_trains_and_exports_outside_the_checkout(job, tmp_path, route):
    if route == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("not a git checkout")
        package = f"git+file://{ROOT}"
    else:  # from a copy, so that the build leaves nothing behind
        junk = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist", "demo", "ckpt", "grpo")
        shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=junk)
        python(tmp_path, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", "dist", "source")
        (package,) = tmp_path.glob("dist/*.whl")  # `build` makes the wheel from its sdist
        shutil.rmtree(tmp_path / "source")
    offline = "--no-deps --no-index --no-build-isolation --no-compile --no-cache-dir --disable-pip-version-check"
    python(tmp_path, "-m", "pip", "install", *offline.split(), "--target", "site", package)
    flags = "--max-steps 1 --batch-size 1 --prompt window --lora-rank 2 --lr 0.1"  # on the built-in demonstrations
    commands = f"sft --model {job['model']} {flags}", "export ckpt"
    python(tmp_path, "-c", INSTALLED, *commands, PYTHONPATH=str(tmp_path / "site"))
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ckpt/step-000001")
    exported, base = map(AutoModelForCausalLM.from_pretrained, (tmp_path / "model", job["model"]))
    assert not list(tmp_path.glob("model/adapter*"))
    found, expected, untrained = map(generated_logits, (exported, adapter, base))
    assert relative(found, expected) < 1e-5 and relative(untrained, expected) > 0.1


def generated_logits(model):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(torch.tensor([[5, 6, 7]]), **options).logits)


def test_export_has_the_merged_weights_the_style_and_the_stop_token(job, tmp_path):
    tiny_model(vocab_size=420).bfloat16().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    for start, out, rank in ("base", "full", 0), ("full", "lora", 2):
        flags = {"data": job["data"], "lam": 0, "max_steps": 1, "lr": 0.01, "prompt": "window", "lora_rank": rank}
        main(Settings(model=str(tmp_path / start), out=str(tmp_path / out), **flags))
    settings = export.Settings(str(tmp_path / "lora"), str(tmp_path / "model"))
    export.main(settings)
    exported = AutoModelForCausalLM.from_pretrained(settings.out)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora/step-000001", dtype=torch.float32)
    expected = adapted.merge_and_unload()
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert exported.generation_config.eos_token_id == [tiny_tokenizer().eos_token_id]
    assert models.locate(settings.out, Prompting()).style.prompt == "window"
    with pytest.raises(UserError, match="Give --out a new folder"):
        export.main(settings)
    shutil.rmtree(tmp_path / "base")
    export.main(export.Settings(str(tmp_path / "full"), str(tmp_path / "other")))
    assert torch.equal(weights(tmp_path / "other"), weights(tmp_path / "full"))

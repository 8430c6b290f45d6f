"""Ranks, sharding and LoRA change where the work is done, and never its result."""

import gc
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.jobs import (
    LOOPBACK,
    PATIENCE,
    ROOT,
    assert_identical,
    before,
    files,
    free_port,
    keep_gradients,
    launch,
    lines,
    parse,
    refused,
    send,
    succeed,
    weights,
)
from support.tiny import naive_nll, relative
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoConfig, AutoModelForCausalLM

from tpnll import models, parallel, ranks, train_sft
from tpnll.kernels.scorer import Scorer
from tpnll.parallel import Model, memory_needed
from tpnll.plans import by_update
from tpnll.runs import Run, checkpoints
from tpnll.tokens import examples
from tpnll.train_sft import Settings


@pytest.fixture(scope="module")
def jobs(commands):
    """Under another reference no step sits on the hinge's kink. Clipping would hide a gradient's scale."""
    flags = f"--ref {commands.reference} --max-grad-norm 0"
    sft = f"{commands.sft} {flags} --lam 1"
    lora = f"{sft} --model {commands.terse} --lora-rank 3 --save-every 2"
    return {"sft": sft, "lora": lora, "grpo": f"{commands.grpo} {flags} --beta 0.1"}


@pytest.fixture(scope="module")
def alone(jobs, tmp_path_factory):
    """Each job's run on one rank."""
    runs = {name: tmp_path_factory.mktemp(name) for name in jobs}
    for name, run in runs.items():
        succeed(f"{jobs[name]} --out {run}", (keep_gradients, run / "gradients"))
    return runs


def assert_same_result(run, expected, start):
    moved, apart = (weights(expected) - start).norm(), (weights(run) - weights(expected)).norm()
    print(f"final weights differ by {apart / moved:.1e} of the distance moved")
    assert apart < 0.01 * moved
    for log in ("metrics", "eval"):
        for found, line in zip(lines(run, log), lines(expected, log), strict=True):
            assert found | {"tokens": 0} == pytest.approx(line | {"tokens": 0}, rel=1e-3, abs=1e-5)  # less is shared


def assert_same_training(run, expected, start):
    found, wanted = load_file(run / "gradients"), load_file(expected / "gradients")
    errors = [relative(found[update], wanted[update]) for update in sorted(wanted)]
    print("gradients differ by", *(f"{error:.1e}" for error in errors))
    assert max(errors[:3]) < 1e-5  # the whole first epoch, so each kind of batch
    assert_same_result(run, expected, start)


def start_of(job, commands, alone):
    """Of an adapter, the first checkpoint, which makes the bound stricter."""
    return weights({"sft": commands.model, "lora": alone[job] / "step-000002", "grpo": commands.terse}[job])


def test_the_jobs_hold_the_hard_cases(jobs, alone):
    epoch = by_update(train_sft.plan_of(parse(Settings, None, jobs["sft"].split()[1:])).draws)[1:4]
    assert [len(batch) for batch in epoch] == [2, 2, 1]
    assert any(len({len(draw.episode.steps) for draw in batch}) == 2 for batch in epoch)
    assert any(len({draw.swap is None for draw in batch}) == 2 for batch in epoch)
    assert any(0 < line["active"] < 1 for line in lines(alone["sft"]) if line["active"] is not None)
    assert {line["flat_groups"] for line in lines(alone["grpo"])} >= {0, 1}  # at 1, a rank has nothing to learn from
    assert any(line["swapped"] for line in lines(alone["grpo"]))


@pytest.mark.parametrize(
    ("job", "flags"),
    [
        ("sft", "--micro-tokens 100"),
        ("sft", "--fsdp --micro-tokens 200"),
        ("lora", ""),
        ("lora", "--fsdp --checkpointing"),
        ("grpo", ""),
        ("grpo", "--fsdp --micro-tokens 150"),
    ],
)
def test_two_ranks_equal_one(job, flags, commands, jobs, alone, tmp_path):
    succeed(f"{jobs[job]} {flags} --out {tmp_path}", (keep_gradients, tmp_path / "gradients"), world=2)
    assert_same_training(tmp_path, alone[job], start_of(job, commands, alone))


def test_two_torchrun_nodes_equal_one_rank(commands, jobs, alone, tmp_path):
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    script = f"tests/support/jobs.py {tmp_path / 'gradients'} {jobs['sft']} --fsdp --out {tmp_path}"
    options = {"cwd": ROOT, "env": os.environ | LOOPBACK | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}}
    nodes = [
        subprocess.Popen([sys.executable, *f"{torchrun} --node-rank {i} {script}".split()], **options) for i in (0, 1)
    ]
    try:
        assert [node.wait(PATIENCE) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_training(tmp_path, alone["sft"], weights(commands.model))


def own_folder(parent):
    (parent / str(ranks.RANK)).mkdir()
    os.chdir(parent / str(ranks.RANK))


def test_nodes_without_a_shared_folder_are_refused(commands, tmp_path):
    assert "every node" in refused(f"{commands.sft} --out run", (own_folder, tmp_path), world=2)


def hold_only_a_share():
    """After each update, this rank's memory holds half of each matrix and of its state, and no reference."""

    def check(adamw, *_):
        for weight in adamw.param_groups[0]["params"]:
            for tensor in (weight, weight.grad, adamw.state[weight]["exp_avg"], adamw.state[weight]["exp_avg_sq"]):
                assert tensor.to_local().numel() * 2 == weight.numel()
            for moment in ("exp_avg", "exp_avg_sq"):
                assert adamw.state[weight][moment].to_local().untyped_storage().nbytes() * 2 == weight.numel() * 4
        assert sum(issubclass(type(thing), Scorer) for thing in gc.get_objects()) == 1

    gc.freeze()
    register_optimizer_step_post_hook(check)


def test_a_run_resumes_at_other_world_sizes(commands, jobs, alone, tmp_path):
    command, stop = (
        f"{jobs['sft']} --out {tmp_path} --resume",
        (before, Model, "clip_gradient", 2, send, signal.SIGTERM),
    )
    assert launch(command, stop)[0].code == 143
    exits = launch(f"{command} --fsdp", stop, (hold_only_a_share,), world=2)
    assert [code for code, _ in exits] == [143, 143], exits
    assert "Resuming after update 4" in succeed(command)
    assert_same_result(tmp_path, alone["sft"], weights(commands.model))


def like_a_gpu():
    """The dtypes and the autocast that CUDA gets."""
    os.environ["TPNLL_DTYPE"] = "bf16"


@pytest.mark.parametrize(("job", "flags", "world"), [("sft", "", 1), ("sft", "--fsdp", 2), ("lora", "", 1)])
def test_bf16_gives_the_gradient_of_fp32(job, flags, world, jobs, alone, tmp_path):
    hooks = (like_a_gpu,), (keep_gradients, tmp_path / "gradients")
    succeed(f"{jobs[job]} {flags} --max-steps 1 --out {tmp_path}", *hooks, (skip_evaluation,), world=world)
    assert relative(load_file(tmp_path / "gradients")["1"], load_file(alone[job] / "gradients")["1"]) < 0.1
    assert weights(tmp_path).dtype == (torch.float32 if job == "lora" else torch.bfloat16)


def skip_evaluation():
    """So that the first pass is one with gradients, as it is without --holdout."""
    Run.evaluation_is_due = lambda _: False


def test_sharded_lora_grpo_resumes_exactly_in_bf16(commands, tmp_path):
    command = f"{commands.grpo} --lora-rank 2 --fsdp --eval-episodes 0 --max-steps 2 --resume --out {tmp_path}"
    succeed(f"{command}/unbroken", (like_a_gpu,), world=2)
    launch(f"{command}/run", (like_a_gpu,), (before, Model, "clip_gradient", 1, send, signal.SIGTERM), world=2)
    assert "Resuming after update 1" in succeed(f"{command}/run", (like_a_gpu,), world=2)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert lines(tmp_path / "run")[0]["kl"] == 0


def test_a_lora_checkpoint_opens_with_peft_and_is_what_was_trained(jobs, alone):
    from peft import AutoPeftModelForCausalLM

    settings = parse(Settings, None, jobs["lora"].split()[1:])
    _, (validation, *_), source = train_sft.plan_of(settings)
    steps = examples(validation, source, "reply")
    model = AutoPeftModelForCausalLM.from_pretrained(alone["lora"] / "step-000006")
    with torch.no_grad():
        found = torch.cat([naive_nll(model, step.prompt, step.reply) for step in steps]).mean().item()
    first, *_, last = lines(alone["lora"], "eval")
    assert found == pytest.approx(last["sft"], rel=1e-5)
    assert first["sft"] - last["sft"] > 1e-3


@pytest.mark.parametrize("rank", [3, 0])
def test_from_a_lora_run_the_first_floor_and_the_first_kl_are_zero(rank, commands, alone, tmp_path):
    flags = f"--model {alone['lora']} --lora-rank {rank} --max-steps 1 --out {tmp_path}"
    succeed(f"{commands.sft} {flags}/sft")
    succeed(f"{commands.grpo} --eval-episodes 0 {flags}/grpo")
    (sft,), (grpo,) = lines(tmp_path / "sft"), lines(tmp_path / "grpo")
    print(f"first floor {sft['floor']}, first KL {grpo['kl']}")
    assert sft["floor"] < 1e-6 and sft["nll_swapped"] > 0 and grpo["kl"] < 1e-10
    if rank:  # the base model, which switching the adapter off would give, is another reference
        succeed(f"{commands.grpo} --eval-episodes 0 --ref {commands.terse} {flags}/base")
        assert lines(tmp_path / "base")[0]["kl"] > 1e-6


def test_play_on_two_ranks_equals_one_with_a_lora_run(commands, alone, tmp_path):
    command = f"play.py --env {commands.env} --policy {alone['lora']} --workers 2 --max-new-tokens 4 --temperature 1"
    outputs = [succeed(f"{command} --out {tmp_path}/{world}.jsonl", world=world) for world in (1, 2)]
    one, two = (sorted((tmp_path / f"{world}.jsonl").read_text().splitlines()) for world in (1, 2))
    assert one == two and len(one) == 3
    one, two = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert one.pop("kinds") == two.pop("kinds") and one == pytest.approx(two)


def test_the_diagnosis_on_two_ranks_equals_one(alone, tmp_path):
    command = f"diagnose.py {alone['lora']} --limit 3 --max-new-tokens 2"
    for world in (1, 2):
        succeed(f"{command} --out {tmp_path}/{world}", world=world)
    one, two = (json.loads((tmp_path / f"{world}/report.json").read_text())["checkpoints"][-1] for world in (1, 2))
    assert one["log_rho"]["n"] == 9 and one["log_rho"] == pytest.approx(two["log_rho"], abs=1e-5)
    asked = [
        [len(path.read_text().split("\n")) - 1 for path in folder.iterdir()] for folder in tmp_path.glob("2/answers/*")
    ]
    assert asked and all(len(counts) == 2 and min(counts) > 10 for counts in asked)


def test_a_checkpoint_keeps_the_buffers_that_a_model_stores(commands, tmp_path):
    succeed(f"{commands.sft} --lam 0 --max-steps 1 --out {tmp_path}/run", (add_buffer,))
    assert load_file(tmp_path / "run/step-000001/model.safetensors")["model.router_bias"].tolist() == [1, 2]


def add_buffer():
    """As the routers of DeepSeek's and GLM's experts have."""
    load = models.load

    def loaded(*args):
        model = load(*args)
        model.model.register_buffer("router_bias", torch.tensor([1.0, 2.0]))
        return model

    models.load = loaded


def count_tensors(path):
    def count():
        gc.collect()
        with path.open("a") as file:
            print(sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects()), file=file)

    gc.freeze()
    for update in (50, 200):
        before(Model, "clip_gradient", update, count)


def test_a_long_run_stays_flat_in_memory_and_on_disk_and_can_be_watched(commands, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, flags = tmp_path / "run", "--max-steps 200 --batch-size 1 --save-every 40 --keep 2 --eval-every 100"
    output = succeed(f"{commands.sft} {flags} --tensorboard --out {run}", (count_tensors, tmp_path / "tensors"))
    peaks = [json.loads(line)["peak_gb"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    early, late = (tmp_path / "tensors").read_text().split()
    print(f"at updates 50 and 200: {peaks[49]:.4f} and {peaks[199]:.4f} GB, {early} and {late} tensors")
    assert early == late and peaks[199] - peaks[49] < 0.01

    assert [path.name for path in checkpoints(run)] == ["step-000000", "step-000160", "step-000200"]
    assert [name for name in files(run) if name.endswith("optimizer")] == ["step-000200/optimizer"]

    scores = lines(run, "eval")
    assert [line["step"] for line in scores] == [0, 100, 200] and scores[2]["sft"] < scores[0]["sft"]
    assert all(text in output for text in ("log_rho", "tokens/s", " GB ", "0:00:00 left"))
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for log, name in (("metrics", "loss"), ("eval", "log_rho")):
        found = {event.step: event.value for event in board.Scalars(f"{log}/{name}")}
        assert found == pytest.approx({line["step"]: line[name] for line in lines(run, log)})


def qwen3_8b_bytes(model, world, lora_rank, path):
    """What the first rank holds of weights, gradients and moments. The other ranks are not there."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    shapes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    config = AutoConfig.for_model("qwen3", vocab_size=151936, num_attention_heads=32, head_dim=128, **shapes)
    config.save_pretrained(Path(path).parent)

    def load(_, dtype):
        built = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if dtype == "auto" else dtype)
        assert built.num_parameters() == 8_190_735_360
        return built

    ranks.device()
    dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
    ranks.WORLD, models.load, Scorer.to = world, load, lambda self, _: self
    like_a_gpu()
    settings = Settings(lora_rank=lora_rank, fsdp=True)
    source = replace(models.locate(model, settings), weights=str(Path(path).parent))
    shard = parallel.shard

    def shard_with_a_real_mesh(*arguments):
        with torch.device("cpu"):
            shard(*arguments)

    parallel.shard = shard_with_a_real_mesh
    with torch.device("meta"):
        parameters = list(Model(source, settings, trainable=True).scorer.parameters())
    assert all(weight.is_meta for weight in parameters)
    sizes = [(w.to_local() if world > 1 else w).nbytes * (4 if w.requires_grad else 1) for w in parameters]
    assert memory_needed(source, lora_rank, True, False).state == pytest.approx(sum(sizes), rel=1e-3)
    Path(path).write_text(str(sum(sizes)))
    sys.exit()


@pytest.mark.parametrize(("world", "lora_rank"), [(1, 0), (1, 16), (8, 0), (8, 16), (16, 0)])
def test_qwen3_8b_shards_to_the_bytes_in_the_docs(world, lora_rank, commands, tmp_path):
    succeed("train_sft.py", (qwen3_8b_bytes, commands.model, world, lora_rank, tmp_path / "bytes"))
    flags = " ".join([f"--lora-rank {lora_rank}"] * (lora_rank > 0) + ["--fsdp"] * (world > 1))
    row = f"| {f'`{flags}`' if flags else 'none'} | {world} | {int((tmp_path / 'bytes').read_text()) / 1e9:.1f} |"
    assert row in (ROOT / "docs/training.md").read_text()

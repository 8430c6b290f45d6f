"""Runs examples/own_loop.py in a folder of copied files, on two ranks. Writes what each model learnt."""

import json
import os
import sys

import peft
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.modules["tpnll"] = None  # an import of the package now fails

from own_loop import train  # noqa: E402
from scoring.scorer import paired_nll  # noqa: E402

from perturb import Pool  # noqa: E402

name, reference_name, episodes = json.loads(sys.argv[1])
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
tokenizer, reference = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(reference_name)


def lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))


def sharded(model, head=False):
    layers = [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]
    for module in [*layers, *[model.get_output_embeddings()] * head, model]:
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (world,)))
    return model


def whole(weight):
    """Not by `full_tensor`, which can corrupt the heap on gloo."""
    if not hasattr(weight, "to_local"):
        return weight
    parts = [None] * world
    dist.all_gather_object(parts, weight.to_local())
    return torch.cat(parts)


def run(wrap, batch, tasks=tuple(task for _, task in episodes)):
    """Two updates by SGD: their losses, and how far each weight moved."""
    model = wrap(AutoModelForCausalLM.from_pretrained(name))
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def weights():
        return torch.cat([whole(weight.detach()).flatten() for weight in trained])

    before, pool = weights(), Pool(tasks)
    losses = list(train(model, reference, tokenizer, torch.optim.SGD(trained, 0.1), [batch] * 2, pool, lam=2.0))
    return torch.tensor(losses), weights() - before


found = {"plain": run(lambda model: model, episodes), "lora": run(lora, episodes)}
found["no replacement"] = run(lambda model: model, episodes, tasks=[])
dist.init_process_group("gloo")
for kind, start in {"plain": lambda model: model, "lora": lora}.items():
    for parallel, wrap in {"ddp": DistributedDataParallel, "fsdp": sharded}.items():
        losses, moved = run(lambda model: wrap(start(model)), episodes[1:] if rank else episodes[:1])  # noqa: B023
        dist.all_reduce(losses)
        found[f"{kind} {parallel}"] = losses / world, moved
load = AutoModelForCausalLM.from_pretrained
for kind, model in {"head": sharded(load(name), head=True), "whole": load(name)}.items():
    found[kind] = paired_nll(model, [[1]], [[2]], [[3]])[1].item()
if rank == 0:
    torch.save(found, "found.pt")
dist.barrier()
os._exit(0)  # as tpnll.cli._exit does, and for its reason

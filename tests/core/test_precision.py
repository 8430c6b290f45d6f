"""A checkpoint, its export and GRPO's sampler are all the model that was trained, in either precision."""

import json
import os
import signal

import pytest
import torch
from support.jobs import Commands, assert_identical, before, launch, send, succeed
from support.tiny import kitchen_records, relative, save_tiny, write_records
from transformers import AutoModelForCausalLM

from tpnll import export, models, ranks, train_sft
from tpnll.agents.local import LocalAgent, load_frozen
from tpnll.episodes import Prompting
from tpnll.kernels.scorer import reply_nll
from tpnll.kernels.shared_prefix import to_device
from tpnll.parallel import Model
from tpnll.runs import CHECKSUMS, NOTE
from tpnll.train_grpo import Sampler

TOKENS = torch.arange(5, 40)[None]


def in_bf16():
    os.environ["TPNLL_DTYPE"] = "bf16"


def trained(folder, monkeypatch, precision, lora_rank=0, base_dtype=torch.bfloat16):
    """The network as training left it, at a rate whose updates are mostly below bf16's step."""
    base = save_tiny(folder / "base")
    AutoModelForCausalLM.from_pretrained(base).to(base_dtype).save_pretrained(base)
    data, networks, save = write_records(folder / "log.jsonl", kitchen_records(4)), [], Model.save
    with monkeypatch.context() as training:
        training.setenv("TPNLL_DTYPE", precision)
        training.setattr(Model, "save", lambda model, path: networks.append(model.network) or save(model, path))
        flags = {"lam": 0, "lr": 2e-4, "epochs": 2, "lora_rank": lora_rank, "out": str(folder / "run")}
        train_sft.main(train_sft.Settings(model=base, data=data, **flags))
    return networks[-1]


@pytest.mark.parametrize(
    ("precision", "lora_rank", "base_dtype"),
    [("bf16", 0, torch.bfloat16), ("fp32", 0, torch.bfloat16), ("bf16", 2, torch.float32), ("fp32", 2, torch.bfloat16)],
)
def test_every_way_to_open_a_run_gives_what_it_trained(tmp_path, monkeypatch, precision, lora_rank, base_dtype):
    network = trained(tmp_path, monkeypatch, precision, lora_rank, base_dtype).float()
    is_rounded = precision == "bf16" and not lora_rank
    for weight in network.parameters() if is_rounded else ():
        weight.data = weight.data.bfloat16().float()
    export.main(export.Settings(str(tmp_path / "run"), str(tmp_path / "out")))
    folders = [tmp_path / "out"] + [tmp_path / "run/step-000004"] * (not lora_rank)
    plain = [AutoModelForCausalLM.from_pretrained(folder) for folder in folders]
    assert {model.dtype for model in plain} == {torch.bfloat16 if is_rounded else torch.float32}
    monkeypatch.setenv("TPNLL_DTYPE", "fp32")
    opened = [AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in folders]
    for model in [*opened, load_frozen(models.locate(str(tmp_path / "run"), Prompting()))]:
        assert relative(model(TOKENS).logits, network(TOKENS).logits) < 1e-5


def test_a_gpu_does_not_round_a_run_that_trained_in_fp32(tmp_path, monkeypatch):
    trained(tmp_path, monkeypatch, "fp32")
    sources = [models.locate(str(tmp_path / name), Prompting()) for name in ("run", "base")]
    monkeypatch.setattr(ranks, "device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.nn.Module, "to", lambda model, _: model)
    assert [LocalAgent(source).model.dtype for source in sources] == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize(
    ("stored_in", "processor_has_bf16", "expected"),
    [(torch.bfloat16, True, "bf16"), (torch.bfloat16, False, "fp32"), (torch.float32, True, "fp32")],
)
def test_a_cpu_takes_bf16_where_that_rounds_no_weight(tmp_path, monkeypatch, stored_in, processor_has_bf16, expected):
    monkeypatch.setattr(ranks, "device", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: processor_has_bf16)
    trained(tmp_path, monkeypatch, "", base_dtype=stored_in)
    assert models.locate(str(tmp_path / "run"), Prompting()).precision == expected


@pytest.mark.parametrize("is_noted", [True, False])
def test_an_fp32_run_resumes_and_is_diagnosed_in_fp32_where_bf16_is_the_default(tmp_path, monkeypatch, is_noted):
    monkeypatch.setattr(ranks, "device", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    trained(tmp_path, monkeypatch, "fp32")
    if not is_noted:  # as earlier releases saved it
        path = tmp_path / "run/step-000004" / NOTE
        path.with_name(CHECKSUMS).unlink()
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "precision"}))
    base, run = (models.locate(str(tmp_path / name), Prompting()) for name in ("base", "run"))
    assert [LocalAgent(source).model.dtype for source in (base, run)] == [torch.bfloat16, torch.float32]
    files = {"model": str(tmp_path / "base"), "data": str(tmp_path / "log.jsonl"), "out": str(tmp_path / "run")}
    train_sft.main(train_sft.Settings(**files, lam=0, lr=2e-4, epochs=3, resume=True))
    assert json.loads((tmp_path / "run/step-000006" / NOTE).read_text())["precision"] == "fp32"


@pytest.mark.parametrize(("flags", "world"), [("", 1), ("--fsdp", 2)])
def test_a_bf16_run_resumes_from_its_fp32_weights(tmp_path, flags, world):
    command = f"{Commands(tmp_path).sft} {flags} --max-steps 3 --resume --out {tmp_path}"
    succeed(f"{command}/unbroken", (in_bf16,), world=world)
    launch(f"{command}/run", (in_bf16,), (before, Model, "clip_gradient", 1, send, signal.SIGTERM), world=world)
    assert "Resuming after update 1" in succeed(f"{command}/run", (in_bf16,), world=world)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_the_sampler_has_all_of_a_small_adapter_in_bf16(tmp_path, monkeypatch):
    monkeypatch.setenv("TPNLL_DTYPE", "bf16")
    settings = train_sft.Settings(lora_rank=2)
    model = Model(models.locate(save_tiny(tmp_path), settings), settings, trainable=True)
    for weight in model.weights.values():
        weight.detach().normal_(std=0.01)
    with models.autocast("bf16"):
        found = reply_nll(Sampler(model).refreshed(), [[1, 2, 3]], [[4, 5]])[0]
    assert torch.equal(found, model.nll([[1, 2, 3]], [[4, 5]])[0])


def test_a_copy_to_mps_is_waited_for(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking=False: (device.type, non_blocking))
    assert to_device(torch.zeros(1), torch.device("mps")) == ("mps", False)

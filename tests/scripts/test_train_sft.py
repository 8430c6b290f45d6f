import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT
from support.templates import STYLES, tokenizer_for
from support.tiny import (
    CHATML,
    flat_gradient,
    kitchen_records,
    naive_nll,
    relative,
    save_tiny,
    tiny_tokenizer,
    write_records,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from tpnll import models
from tpnll.cli import launch
from tpnll.episodes import Style, styled
from tpnll.kernels import shared_prefix
from tpnll.kernels.losses import floor_loss
from tpnll.logs.trajectories import read_episodes
from tpnll.train_sft import Settings, main

RECORDS = kitchen_records(3)
TASKS = [record["messages"][1]["content"].partition("is to: ")[2] for record in RECORDS]
PAIRS = dict(zip(TASKS[:2], ["cool some mug and put it in shelf.", "put a plate in fridge."], strict=True))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The third episode has no replacement."""
    folder = tmp_path_factory.mktemp("sft")
    return {
        "model": save_tiny(folder / "model"),
        "ref": save_tiny(folder / "ref", seed=1),
        "data": write_records(folder / "data.jsonl", RECORDS),
        "pairs": write_records(folder / "pairs.jsonl", [{"task": a, "replacement": b} for a, b in PAIRS.items()]),
    }


@pytest.fixture
def loaded(monkeypatch):
    """The names of the models whose weights are loaded, in order."""
    names, load = [], models.load
    monkeypatch.setattr(models, "load", lambda s, dtype: names.append(Path(s.weights).name) or load(s, dtype))
    return names


@pytest.fixture
def train(files, tmp_path, monkeypatch):
    """Make a run in ckpt/, with a cache of this test's own, and give its metrics."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TPNLL_CACHE", str(tmp_path / "cache"))

    def run(**flags):
        shutil.rmtree("ckpt", ignore_errors=True)
        main(Settings(**files | {"batch_size": 3} | flags))
        return [
            json.loads(line) for path in Path().glob("ckpt/metrics.jsonl") for line in path.read_text().splitlines()
        ]

    return run


def naive_steps(name, data, prompt, span):
    """For each step: the NLL of each token of its reply, and its scored NLL, vanilla and swapped."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    steps = []
    for episode in read_episodes(data):
        for step in styled(episode, Style(prompt)).steps:
            turns = [message.plain() for message in (*step.prompt, step.reply)]
            text = tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True, tokenize=False)
            said = tokenizer.apply_chat_template(turns, tokenize=False)[len(text) :].rstrip()
            reply = tokenizer(said, return_offsets_mapping=True)
            start, end = re.search("<action>(.*)</action>" if span == "action" else "(.*)", said, re.S).span(1)
            scored = [i for i, (a, b) in enumerate(reply.offset_mapping) if a < end and b > start]
            texts = [text, text.replace(episode.task, PAIRS[episode.task])] if episode.task in PAIRS else [text]
            nll = [naive_nll(model, tokenizer.encode(text), reply.input_ids) for text in texts]
            steps.append((nll[0], *(tokens[scored].mean() for tokens in nll)))
    return model, steps


def naive(files, prompt="chat", span="reply", lam=2.0, eps=1e-6):
    (model, steps), (_, frozen) = (naive_steps(files[name], files["data"], prompt, span) for name in ("model", "ref"))
    now, then = (torch.stack([torch.stack(s[1:]) for s in some if len(s) == 3]) for some in (steps, frozen))
    log_rho = (now[:, 1] / (now[:, 0] + eps)).log()
    hinge = ((then[:, 1] / (then[:, 0] + eps)).log().detach() - log_rho).clamp(min=0)
    sft = torch.cat([step[0] for step in steps]).mean()
    (loss := sft + lam * hinge.mean()).backward()
    values = {"loss": loss, "sft": sft, "nll": torch.stack([step[1] for step in steps]), "nll_swapped": now[:, 1]}
    values |= {"floor": hinge, "active": (hinge > 1e-3).double(), "log_rho": log_rho}
    return {name: value.mean().item() for name, value in values.items()}, flat_gradient(model)


def check(found, expected):
    assert 0 < expected["active"] < 1
    for name, value in expected.items():  # two are differences of logarithms near 0, with fp32's absolute error
        assert found[name] == pytest.approx(value, rel=1e-5, abs=5e-7 if name in ("floor", "log_rho") else 0), name


@pytest.mark.parametrize("span", ["reply", "action"])
@pytest.mark.parametrize("prompt", ["chat", "window"])
def test_the_metrics_and_the_gradient_equal_separate_passes(files, train, gradients, prompt, span):
    expected, gradient = naive(files, prompt, span, eps=0.01)
    for budget in 1, 500, 100_000:
        shutil.rmtree("cache", ignore_errors=True)
        check(train(prompt=prompt, span=span, lam=2.0, eps=0.01, micro_tokens=budget)[0], expected)
        assert relative(gradients[-1], gradient) < 1e-5


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("architecture", ["qwen3_5_text", "gpt_oss"])
def test_a_hybrid_trains_as_if_nothing_were_shared(train, gradients, tmp_path, monkeypatch, architecture, lora_rank):
    flags = {"model": save_tiny(tmp_path / "hybrid", architecture), "lora_rank": lora_rank, "micro_tokens": 500}
    shared = train(**flags)[0]
    monkeypatch.setattr(shared_prefix, "_install", lambda _: False)
    with pytest.warns(UserWarning, match="cannot share"):
        alone = train(**flags)[0]
    assert shared["loss"] == pytest.approx(alone["loss"], rel=1e-5) and shared["tokens"] < alone["tokens"]
    assert relative(gradients[0], gradients[-1]) < 1e-5


def test_the_warning_about_a_slow_kernel_is_shown(files, tmp_path):
    model = save_tiny(tmp_path / "hybrid", "qwen3_5_text")
    command = f"train_sft.py --model {model} --data {files['data']} --lam 0 --max-steps 1 --out {tmp_path}/run"
    done = subprocess.run([sys.executable, *command.split()], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "causal_conv1d" in done.stderr


@pytest.mark.parametrize("borrowed", [False, True])
def test_a_reference_with_another_tokenizer_keeps_its_own_template(files, train, tmp_path, borrowed):
    ref = save_tiny(tmp_path / "other", "gpt2", 1, tokenizer_for(STYLES["gemma"].replace("'system'", "''"), "first"))
    base = {"model": save_tiny(tmp_path / "base", tokenizer=tiny_tokenizer(None)), "chat_template": files["model"]}
    check(train(ref=ref, lam=2.0, **base if borrowed else {})[0], naive(files | {"ref": ref})[0])


def test_a_base_model_and_a_base_reference_take_the_given_template_and_the_run_keeps_it(files, train, tmp_path):
    model, ref = (save_tiny(tmp_path / str(seed), seed=seed, tokenizer=tiny_tokenizer(None)) for seed in (0, 1))
    check(train(model=model, ref=ref, chat_template=files["model"], lam=2.0)[0], naive(files)[0])
    assert models.locate("ckpt", Settings()).template.tokenizer.chat_template == CHATML


def test_a_run_on_replies_without_thoughts_turns_thinking_off(train, tmp_path):
    template = "{% if enable_thinking is false %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}" + CHATML
    records = json.loads(re.sub(r"<think>.*?</think>\\n", "", json.dumps(RECORDS)))
    model, data = save_tiny(tmp_path / "m", tokenizer=tiny_tokenizer(template)), tmp_path / "plain.jsonl"
    train(model=model, data=write_records(data, records), lam=0.0)
    assert models.locate("ckpt", Settings()).style.template_kwargs == {"enable_thinking": False}


def test_the_floor_and_its_gradient_are_finite_where_an_nll_is_zero():
    nll = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4).requires_grad_()
    (floor := floor_loss(*nll.T)).sum().backward()
    assert floor.isfinite().all() and nll.grad.isfinite().all()
    assert floor[0b1001].item() == pytest.approx(math.log(1e6) - math.log(1e-12), rel=1e-5)


def test_lam_0_is_plain_sft(files, train, loaded, gradients):
    (plain,), (expected, gradient) = train(lam=0.0), naive(files, lam=0.0)
    assert loaded == ["model"] and not Path("cache").exists()
    assert [plain[name] for name in ("floor", "nll_swapped", "active", "log_rho")] == [None] * 4
    assert plain["loss"] == pytest.approx(expected["sft"], rel=1e-5) and relative(gradients[0], gradient) < 1e-5
    assert plain["tokens"] < 0.75 * train()[0]["tokens"]


def test_the_cache_is_used_until_the_weights_or_the_tokens_change(train, loaded, tmp_path):
    def scores(**flags):
        loaded.clear()
        return train(ref=str(tmp_path / "frozen"), **flags)[0]["floor"], "frozen" in loaded

    save_tiny(tmp_path / "frozen", seed=1)
    floor, scored = scores()
    assert scored and scores() == (floor, False)
    records = json.loads(json.dumps(RECORDS).replace("Be a robot", "Be a cook"))
    for change in {"span": "action"}, {"pairs": None}, {"data": write_records(tmp_path / "cook.jsonl", records)}:
        assert scores(**change)[1]
    save_tiny(tmp_path / "frozen", seed=2)
    assert scores()[1] and scores()[0] != floor


def test_steps_beyond_the_context_are_counted_and_not_cut(train, tmp_path, capsys):
    render = tiny_tokenizer().apply_chat_template
    ends = [(r["messages"], i) for r in RECORDS for i in range(3, len(r["messages"]), 2)]
    lengths = sorted(len(render(messages[:i]).input_ids) - 1 for messages, i in ends)  # less the last newline
    context = lengths[len(lengths) // 2]
    short = save_tiny(tmp_path / "short", "gpt2", n_positions=context)  # which fails past its last position
    report = f"{sum(length > context for length in lengths)} of {len(lengths)} steps exceed the context of {context}"
    train(model=short)
    assert report in capsys.readouterr().err
    train(model=short, dry_run=True)
    assert report in capsys.readouterr().out
    train(ref=short)
    assert "exceed the reference's context" in capsys.readouterr().err


def test_it_learns_and_a_checkpoint_opens_with_from_pretrained(files, train):
    metrics = train(max_steps=4, save_every=3, lr=1e-2)
    assert [line["step"] for line in metrics] == [1, 2, 3, 4] and metrics[-1]["sft"] < metrics[0]["sft"] - 0.5
    _, steps = naive_steps("ckpt/step-000003", files["data"], "chat", "reply")
    assert torch.cat([step[0] for step in steps]).mean().item() == pytest.approx(metrics[3]["sft"], rel=1e-5)


def test_a_dry_run_shows_the_data_and_loads_no_weights(train, loaded, capsys):
    train(dry_run=True, span="action")
    shown, replies = capsys.readouterr().out, [m["content"] for r in RECORDS for m in r["messages"][2::2]]
    assert not loaded and not list(Path().iterdir())
    assert f"3 episodes, {len(replies)} steps" in shown and "1 of 3 episodes have no replacement" in shown
    assert re.search(rf"trained tokens +{sum(len(tiny_tokenizer().encode(r)) + 1 for r in replies)}\n", shown)
    assert all(f"«{task}»" in shown and f"replacement: {new}" in shown for task, new in PAIRS.items())
    assert re.search(r"assistant\n⟦<think>.*\n<action>‹[\w ]+›</action><\|im_end\|>⟧", shown)


def test_bad_input_gives_one_message_and_exit_2_before_weights_load(files, train, loaded, capsys, monkeypatch):
    Path("empty.jsonl").touch()
    Path("broken.jsonl").write_text(
        f"{json.dumps(RECORDS[0])}\n{json.dumps(RECORDS[1])[:-9]}\n{json.dumps(RECORDS[2])}"
    )
    write_records(Path("taskless.jsonl"), [{"messages": [RECORDS[0]["messages"][i] for i in (0, 2)]}])
    write_records(Path("same.jsonl"), RECORDS[:1] * 2)
    save_tiny("base", tokenizer=tiny_tokenizer(None))
    save_tiny("narrow", max_position_embeddings=8)
    Path(save_tiny("hollow"), "model.safetensors").unlink()
    cut = Path(save_tiny("cut"), "model.safetensors")
    cut.write_bytes(cut.read_bytes()[:-100])
    for flags, cause in {
        "--data missing.jsonl": "missing.jsonl",
        "--data empty.jsonl": "empty.jsonl",
        "--data broken.jsonl": "line 2",
        "--data taskless.jsonl": "no task found",
        "--data same.jsonl": "--pool, --pairs or --probes",
        "--lam -0.1": "--lam is -0.1",
        "--holdout 3": "leaves none",
        "--model base": "--chat-template",
        "--model narrow": "No step fits",
        "--template-kwargs [1]": "JSON object",
        "--ref ./no/such/model": "no/such/model",
        "--ref hollow": "model.safetensors",
        "--ref cut": "cut",
    }.items():
        given = {"--model": files["model"], "--data": files["data"]} | dict([flags.split()])
        monkeypatch.setattr(sys, "argv", ["", *(word for pair in given.items() for word in pair)])
        with pytest.raises(SystemExit) as exit:
            launch(main, Settings, None)
        told = capsys.readouterr().err
        assert exit.value.code == 2 and told.count("error: ") == 1 and cause in told, flags
        assert not loaded and not Path("ckpt").exists(), flags

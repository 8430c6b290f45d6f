"""tpnll.trl in real runs of TRL's trainers."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from support import ROOT
from support.jobs import lines, succeed
from support.tiny import ARCHITECTURES, SIZES, naive_nll, relative, tiny_model, write_records
from support.tooled import save_tooled
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import get_json_schema

from tpnll import train_sft
from tpnll.cli import UserError

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))

from tpnll.trl import FloorSFTTrainer, SwapGRPOTrainer  # noqa: E402

TASKS = {"red": "leave by the red door.", "blue": "leave at once by the blue door, and shut it."}
OTHER = dict(zip(TASKS.values(), reversed(TASKS.values()), strict=True))
QUIET = {"bf16": False, "use_cpu": True, "report_to": [], "save_strategy": "no", "logging_steps": 1}


class Hall:
    """In the form of TRL's environments. A tool's result repeats the task."""

    def reset(self, colour, **_):
        self.colour, self.opened = colour, None

    def read(self, what: str) -> str:
        """Read.

        Args:
            what: It.
        """
        return f"It says: {TASKS[self.colour]}"

    def open(self, door: str) -> str:
        """Open.

        Args:
            door: It.
        """
        self.opened = door
        return "Done."

    def get_reward(self):
        return float(self.opened == self.colour)


def prompt(task):
    return [{"role": "system", "content": "Be a robot."}, {"role": "user", "content": f"Your task is to: {task}"}]


def episode(task, door, reads=1):
    messages = prompt(task)
    for name, arguments, result in [("read", {"what": "note"}, f"It says: {task}")] * reads + [
        ("open", {"door": door}, "Done.")
    ]:
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
    tools = [get_json_schema(Hall().open), get_json_schema(Hall().read)]
    return {"messages": [*messages, {"role": "assistant", "content": "Out."}], "tools": tools}


# Uneven in length, and with six tasks, so that the draws matter.
EPISODES = [
    episode(f"leave by the {c} door.", c, i % 3) for i, c in enumerate(["red", "blue", "tan", "old", "big", "a"])
]
GUESSES = [episode(task, door) for task in TASKS.values() for door in TASKS]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model, and another as its reference."""
    return [save_tooled(tmp_path_factory.mktemp("model"), EPISODES + GUESSES, seed=seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def script(folders, tmp_path_factory):
    """train_sft.py's flags and metrics over two epochs of one batch, at a constant rate. One episode has no swap."""
    folder = tmp_path_factory.mktemp("script")
    tasks = [record["messages"][1]["content"].partition(": ")[2] for record in EPISODES]
    pairs = [{"task": task, "replacement": other} for task in tasks[1:] for other in tasks if other != task]
    flags = {"model": folders[0], "ref": folders[1], "data": write_records(folder / "data.jsonl", EPISODES)}
    flags["pairs"] = write_records(folder / "pairs.jsonl", pairs)
    rates = {"lr": 1e-3, "warmup": 0, "final_lr": 1}
    train_sft.main(train_sft.Settings(**flags, **rates, out=str(folder / "run"), lam=2.0, batch_size=6, epochs=2))
    metrics = lines(folder / "run")
    assert 0 < metrics[0]["active"] < 1
    return flags, metrics


def floor_run(flags, out, size, accumulation, **args):
    """Writes TRL's log. Under `jobs.launch` it is each rank's whole work."""
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    rates = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "adam_beta2": 0.95}
    trainer = FloorSFTTrainer(
        flags["model"],
        trl.SFTConfig(str(out), num_train_epochs=2, seed=0, **sizes, **rates, **QUIET, **args),
        train_dataset=datasets.Dataset.from_list(EPISODES),
        reference=AutoModelForCausalLM.from_pretrained(flags["ref"]) if "ref" in flags else None,
        **{name: flags[name] for name in ("pairs", "probes", "objective") if name in flags},
        lam=2.0,
    )
    trainer.train()
    if trainer.is_world_process_zero():
        Path(out, "log.json").write_text(json.dumps(trainer.state.log_history[:2]))
    return trainer


def assert_same_updates(out, metrics):
    for found, expected in zip(json.loads((out / "log.json").read_text()), metrics, strict=True):
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


@pytest.mark.parametrize(("size", "accumulation"), [(6, 1), (2, 3)])
def test_the_floor_trainer_gives_the_updates_of_train_sft(script, tmp_path, size, accumulation):
    floor_run(script[0], tmp_path, size, accumulation)
    assert_same_updates(tmp_path, script[1])


@pytest.mark.parametrize(("architecture", "count"), [("mixtral", 1), ("gpt_oss", 2)])  # two rows are to be padded
def test_a_mixture_of_experts_gets_its_auxiliary_loss(folders, tmp_path, monkeypatch, architecture, count):
    tokenizer = AutoTokenizer.from_pretrained(folders[0])
    monkeypatch.setitem(ARCHITECTURES, architecture, SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2})
    model, logs = tiny_model(architecture, vocab_size=len(tokenizer)), []
    if count > 1:
        model._takes_layouts = False
    for weight in 0, 3:
        config = trl.SFTConfig(str(tmp_path), max_steps=1, learning_rate=0, router_aux_loss_coef=weight, **QUIET)
        dataset = datasets.Dataset.from_list(
            [one | {"messages": one["messages"][:3]} for one in GUESSES[1 : 1 + count]]
        )
        trainer = FloorSFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer, lam=0)
        trainer.train()
        logs.append(trainer.state.log_history[0])
    rows = [step.prompt + step.reply[:-1] for i in range(count) for step in trainer.tokenized(i, 0)]
    batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
    expected = model(**batch, output_router_logits=True).aux_loss.item()
    assert logs[1]["loss"] - logs[0]["loss"] == pytest.approx(3 * expected, rel=1e-4)
    assert logs[1]["grad_norm"] != logs[0]["grad_norm"]


def sharded_run(flags, out):
    """accelerate shards only on GPUs. Told that it may here, it runs the same code on gloo."""
    from accelerate.state import AcceleratorState, DistributedType

    os.environ |= {"LOCAL_RANK": os.environ["RANK"], "LOCAL_WORLD_SIZE": "2"}
    start = AcceleratorState.__init__

    def start_sharded(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = start_sharded
    trainer = floor_run(flags, out, 1, 3, fsdp=True, fsdp_config={"version": 2})
    os._exit(not hasattr(trainer.model.lm_head, "unshard"))  # the head is a unit of its own


def test_the_floor_trainer_under_fsdp2(script, tmp_path):
    succeed("", (sharded_run, script[0], tmp_path), world=2)
    assert_same_updates(tmp_path, script[1])


@pytest.mark.parametrize("objective", ["margin", "relabel"])
def test_the_other_objectives_on_a_probe_file_give_the_updates_of_train_sft(script, tmp_path, objective):
    def swap(door, step):
        right = {"name": "open", "arguments": {"door": door}}
        return {"replacement": f"leave by the {door} door.", "decisive": step, "right_action": right}

    probes = [{"episode": f"data.jsonl line {i + 1}", "swaps": [swap(d, i % 3) for d in ("x", "y")]} for i in range(5)]
    flags = {name: script[0][name] for name in ("model", "data")} | {"objective": objective}
    flags["probes"] = write_records(tmp_path / "probes.jsonl", probes)
    if objective == "margin":  # a random model is past it already
        warm = train_sft.Settings(**flags, out=str(tmp_path / "warm"), lam=0, batch_size=6, max_steps=40, lr=1e-2)
        train_sft.main(warm)
        flags["model"] = str(tmp_path / "warm/step-000040")
    rates = {"lr": 1e-3, "warmup": 0, "final_lr": 1}
    train_sft.main(train_sft.Settings(**flags, **rates, out=str(tmp_path / "run"), lam=2.0, batch_size=6, epochs=2))
    floor_run(flags, tmp_path, 3, 2)
    assert lines(tmp_path / "run")[0][objective] > 0
    assert_same_updates(tmp_path, lines(tmp_path / "run"))


def test_a_chat_file_trains_its_labels_alone_in_both_ways_that_the_docs_show(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    right = {"name": "open", "arguments": {"door": "x"}}
    swap = {"replacement": "leave by the x door.", "decisive": 1, "right_action": right}
    probes = [{"episode": f"data.jsonl line {line}", "swaps": [swap]} for line in (2, 5)]
    data = [json.loads(json.dumps(one).replace("It says: leave", "Go")) for one in EPISODES]
    data[4]["messages"][3] = data[1]["messages"][3]  # so that their swapped prompts are the same
    flags = {"data": write_records(tmp_path / "data.jsonl", data), "probes": write_records(tmp_path / "p", probes)}
    train_sft.main(train_sft.Settings(**flags, objective="relabel", chat_file="corrected.jsonl"))
    assert "1 more were duplicates" in capsys.readouterr().err

    names = {"model": script[0]["model"], "config": trl.SFTConfig("out", **QUIET)}
    (code,) = re.findall(r"```python\n(.*?)trainer.train", (ROOT / "docs/training.md").read_text(), re.S)
    exec(code, names)
    rows = datasets.load_dataset("json", data_files="corrected.jsonl", split="train")
    ours, plain = FloorSFTTrainer(names["model"], names["config"], train_dataset=rows, lam=0), names["trainer"]
    (step,) = ours.tokenized(0, 0)
    (labels,) = plain.data_collator([plain.train_dataset[0]])["labels"]
    for tokens in step.reply, labels[labels != -100]:
        text = plain.processing_class.decode(tokens)
        assert '{"name": "open", "arguments": {"door": "x"}}' in text and "note" not in text


def small_floor_trainer(model, out, **options):
    args = trl.SFTConfig(str(out), max_steps=2, learning_rate=1e-2, **QUIET, **options.pop("args", {}))
    options.setdefault("train_dataset", datasets.Dataset.from_list(EPISODES[:3]))
    return FloorSFTTrainer(model, args, **options)


@pytest.mark.parametrize("lora", [False, True])
def test_the_default_reference_is_the_starting_model(folders, tmp_path, lora):
    def floor(**options):
        adapter = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.5) if lora else None
        trainer = small_floor_trainer(folders[0], tmp_path, peft_config=adapter, **options)
        trainer.train()
        return trainer.evaluate(datasets.Dataset.from_list(EPISODES[3:]))["eval_floor"]

    assert 0 < floor() == pytest.approx(floor(reference=AutoModelForCausalLM.from_pretrained(folders[0])), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": {"packing": True}}, "Leave out packing"),
        ({"train_dataset": [EPISODES[0]]}, "No task in the data has a replacement"),
        ({"train_dataset": [EPISODES[0], {"messages": prompt("sit.")}]}, "line 2: .* no actions"),
    ],
)
def test_the_floor_trainers_refusals(folders, tmp_path, options, message):
    if "train_dataset" in options:
        options = {"train_dataset": datasets.Dataset.from_list(options["train_dataset"])}
    with pytest.raises(UserError, match=message):
        small_floor_trainer(folders[0], tmp_path, **options)


@pytest.fixture(scope="module")
def guesser(folders, tmp_path_factory):
    """It reads the note, and then opens either door."""
    folder = tmp_path_factory.mktemp("guesser")
    flags = {"data": write_records(folder / "data.jsonl", GUESSES), "out": str(folder), "model": folders[0]}
    train_sft.main(train_sft.Settings(**flags, lam=0, batch_size=4, max_steps=80, lr=1e-2))
    return str(folder / "step-000080")


def grpo(kind, model, out, args=(), **options):
    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 120, "max_steps": 2}
    config = trl.GRPOConfig(str(out), **sizes | QUIET | {"learning_rate": 1e-3} | dict(args))
    rows = datasets.Dataset.from_list([{"prompt": prompt(task), "colour": colour} for colour, task in TASKS.items()])
    return kind(model, args=config, **{"train_dataset": rows, "environment_factory": Hall} | options)


def every_other(completions, **_):
    """So that no group is flat."""
    return [i % 2 / 2 for i in range(len(completions))]


def test_at_k_0_the_weights_are_trls_own(guesser, tmp_path):
    def trained(kind, **options):
        trainer = grpo(kind, guesser, tmp_path, {"beta": 0.1, "max_steps": 1}, reward_funcs=every_other, **options)
        trainer.train()
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters())

    own = trained(trl.GRPOTrainer)
    assert torch.equal(trained(SwapGRPOTrainer, k=0), own) and not torch.equal(trained(SwapGRPOTrainer, k=100), own)


def row_of(batch, i):
    """Without padding: the prompt, the completion, and which of its tokens were sampled."""
    kept = batch["completion_mask"][i].bool()
    sampled = batch.get("tool_mask", batch["completion_mask"])[i][kept].bool()
    return batch["prompt_ids"][i][batch["prompt_mask"][i].bool()], batch["completion_ids"][i][kept], sampled


def sampled_values(batch, name, i):
    sampled = row_of(batch, i)[2]
    return batch[name][i][: len(sampled)][sampled]


def naive_logps(model, batch, i):
    prompt_ids, completion, sampled = row_of(batch, i)
    return -naive_nll(model, prompt_ids.tolist(), completion.tolist())[sampled]


@pytest.fixture
def batches(monkeypatch):
    """Each batch of rollouts as TRL made it, and as it was then trained."""
    found = []
    for kind in (trl.GRPOTrainer, SwapGRPOTrainer):

        def spy(self, inputs, generate=kind._generate_and_score_completions):
            found.append(generate(self, inputs))
            return found[-1]

        monkeypatch.setattr(kind, "_generate_and_score_completions", spy)
    return found


@pytest.mark.parametrize("case", ["beta 0", "reference", "lora"])
def test_at_k_100_just_the_losers_have_another_task_and_are_scored_under_it(guesser, folders, tmp_path, batches, case):
    args = {"num_iterations": 2, "beta": 0.0 if case == "beta 0" else 0.1}
    adapter = peft.LoraConfig(init_lora_weights=False, r=1, lora_alpha=0.1) if case == "lora" else None
    trainer = grpo(SwapGRPOTrainer, guesser, tmp_path, args, k=100, peft_config=adapter, reward_funcs=every_other)
    start = reference = AutoModelForCausalLM.from_pretrained(guesser)
    if case == "reference":  # far from the model, so that the bound binds
        reference = AutoModelForCausalLM.from_pretrained(folders[1])
        trainer.ref_model.load_state_dict(reference.state_dict())
    if case == "lora":
        trainer.save_model(tmp_path / "adapter")
        start = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    trainer.train()

    (before, after), decode = batches, trainer.processing_class.decode
    losers = (before["advantages"] < 0).tolist()
    assert 0 < sum(losers) == trainer.state.log_history[0]["swap/swapped"]
    assert torch.equal(before["advantages"], after["advantages"])
    copies = []
    for i, lost in enumerate(losers):
        original, text = (decode(torch.cat(row_of(batch, i)[:2])) for batch in (before, after))
        task = next(task for task in OTHER if task in original)
        assert text == (original.replace(task, OTHER[task]) if lost else original)
        copies += [original.count(task)] * lost
        assert torch.equal(sampled_values(before, "completion_ids", i), sampled_values(after, "completion_ids", i))
        old = naive_logps(start, after, i)
        assert relative(sampled_values(after, "old_per_token_logps", i), old) < 1e-4
        if case != "beta 0":
            expected = naive_logps(reference, after, i)
            expected = expected.clamp(old - 2, old + 2) if lost else expected
            assert relative(sampled_values(after, "ref_per_token_logps", i), expected) < 1e-4
    assert max(copies) > 1  # in a tool's result too


@pytest.mark.parametrize(("iterations", "top_k"), [(1, False), (2, True)])
def test_the_correction_for_a_sampler_is_that_of_the_unswapped_prompt(guesser, tmp_path, batches, iterations, top_k):
    """In vLLM's place stands a sampler whose log-probabilities are each 0.01 below the model's own."""
    trainer = grpo(SwapGRPOTrainer, guesser, tmp_path, {"num_iterations": iterations}, k=100, reward_funcs=every_other)
    generate = trainer._generate_single_turn

    @torch.no_grad()
    def sampler(prompts, *args, **kwargs):
        replies, _, _ = generate(prompts, *args, **kwargs)
        logps, candidates = [], []
        for before, reply in zip(prompts, replies, strict=True):
            logits = trainer.model(torch.tensor([before + reply])).logits[0, len(before) - 1 : -1]
            kept = logits.topk(5 if top_k else logits.shape[1]).indices.tolist()
            candidates.append([sorted({token, *some}) for token, some in zip(reply, kept, strict=True)])
            rows = zip(logits, reply, candidates[-1], strict=True)
            logps.append([(row[token] - row[some].logsumexp(0)).item() - 0.01 for row, token, some in rows])
        return replies, logps, candidates if top_k else None

    trainer._generate_single_turn = sampler
    trainer.model.train()
    batch = trainer._generate_and_score_completions(next(iter(trainer.get_train_dataloader())))
    assert trainer._metrics["train"]["swap/swapped"][0] > 0 and batch is not batches[0]
    trainer.use_vllm, trainer.vllm_importance_sampling_correction = True, True
    trainer.vllm_importance_sampling_mode, trainer.current_gradient_accumulation_steps = "token_truncate", 1
    trainer._compute_loss(trainer.model, batch)
    for end in ("min", "max"):
        (ratio,) = trainer._metrics["train"][f"sampling/importance_sampling_ratio/{end}"]
        assert ratio == pytest.approx(1.01, abs=1e-3)


@pytest.mark.parametrize("form", ["text", "messages", "rollout_func"])
def test_one_turn_without_an_environment(guesser, tmp_path, batches, form):
    tokenizer = AutoTokenizer.from_pretrained(guesser)
    prompts = [f"Your task is to: {task}" if form == "text" else prompt(task) for task in OTHER]

    def rollout(prompts, _):
        ids = tokenizer([messages[1]["content"] for messages in prompts]).input_ids
        return {"prompt_ids": ids, "completion_ids": [[300 + i] for i in range(len(ids))], "logprobs": None}

    trainer = grpo(
        SwapGRPOTrainer,
        guesser,
        tmp_path,
        {"max_steps": 1, "max_completion_length": 3},
        k=100,
        reward_funcs=every_other,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        environment_factory=None,
        rollout_func=rollout if form == "rollout_func" else None,
    )
    trainer.train()
    for i in range(8):
        original, text = (tokenizer.decode(row_of(batch, i)[0]) for batch in batches)
        task = next(task for task in OTHER if task in original)
        assert text == (original if i % 2 else original.replace(task, OTHER[task]))


class Teller(Hall):
    def reset(self, colour, **_):
        super().reset(colour)
        return f"\nYour task is to: {TASKS[colour]}\nYou see two doors."


@pytest.mark.parametrize("given", ["column", "pool", "neither"])
def test_a_task_that_the_environment_gives(guesser, tmp_path, batches, given):
    rows = [{"prompt": [{"role": "user", "content": f"Hall {i}."}], "colour": c} for i, c in enumerate(TASKS)]
    rows = [row | {"task": TASKS[row["colour"]]} for row in rows] if given == "column" else rows
    (tmp_path / "pool.txt").write_text("\n".join(OTHER))
    options = {"pool": str(tmp_path / "pool.txt") if given == "pool" else None, "reward_funcs": every_other}
    options |= {"train_dataset": datasets.Dataset.from_list(rows), "environment_factory": Teller}
    trainer = grpo(SwapGRPOTrainer, guesser, tmp_path, {"max_steps": 1, "max_completion_length": 1}, k=100, **options)
    trainer.train()
    original, text = (trainer.processing_class.decode(row_of(batch, 0)[0]) for batch in batches)
    task = next(task for task in OTHER if task in original)
    assert text == (original if given == "neither" else original.replace(task, OTHER[task]))


def test_the_swap_needs_another_task(guesser, tmp_path):
    with pytest.raises(UserError, match="No row has a task with a replacement"):
        grpo(SwapGRPOTrainer, guesser, tmp_path, train_dataset=datasets.Dataset.from_dict({"prompt": [prompt("sit.")]}))


def on_each_rank(flags, guesser, out):
    os.environ |= {"LOCAL_RANK": os.environ["RANK"], "LOCAL_WORLD_SIZE": "2"}
    floor_run(flags, out, 1, 3)
    # The first rank gets the losers of a group, and the second its winners, so only the first has anything to swap.
    args = {"per_device_train_batch_size": 2, "num_iterations": 2, "beta": 0.1, "max_completion_length": 3}
    reward = {"reward_funcs": lambda completions, **_: [int(os.environ["RANK"])] * len(completions)}
    trainer = grpo(SwapGRPOTrainer, guesser, out, args, k=100, **reward)
    trainer.train()
    os._exit(trainer.state.log_history[0]["swap/swapped"] != 2)


def test_both_trainers_on_two_processes(script, guesser, tmp_path):
    succeed("", (on_each_rank, script[0], guesser, tmp_path), world=2)
    assert_same_updates(tmp_path, script[1])

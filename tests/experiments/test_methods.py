import json

import pytest
import torch
import torch.nn.functional as F
from support.tiny import flat_gradient, kitchen_records, naive_nll, relative, save_tiny, write_records
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments.study import methods, toy
from tpnll.cli import UserError

RECORDS = kitchen_records(2)
TASKS = [record["messages"][1]["content"].partition("is to: ")[2] for record in RECORDS]
THINGS, PLACES = ["egg", "apple"], [task.split()[-1] for task in TASKS]
REWORDED = [
    f"put a {kind} {thing} in {place}" for kind, thing, place in zip(["hot", "clean"], THINGS, PLACES, strict=True)
]


@pytest.fixture
def train(tmp_path):
    """One update, and its metrics."""
    files = {"model": save_tiny(tmp_path / "model"), "data": write_records(tmp_path / "data.jsonl", RECORDS)}

    def run(**flags):
        methods.main(methods.Settings(**files, out=str(tmp_path / "run"), **flags))
        return json.loads((tmp_path / "run/metrics.jsonl").read_text())

    return run


def naive_steps(folder, *tasks):
    """The model, and under each list of tasks, each episode's steps: token NLLs, and the prompt's last state."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def step(messages, i, task, new):
        text = tokenizer.apply_chat_template(messages[:i], add_generation_prompt=True, tokenize=False)
        prompt, reply = (
            tokenizer.encode(text.replace(task, new)),
            tokenizer.encode(messages[i]["content"] + "<|im_end|>"),
        )
        return naive_nll(model, prompt, reply), model.model(torch.tensor([prompt]))[0][0, -1].double()

    def episode(record, task, new):
        return [step(record["messages"], i, task, new) for i in range(2, len(record["messages"]), 2)]

    return model, *([*map(episode, RECORDS, TASKS, some)] for some in tasks)


def entropy(episodes):
    return torch.cat([nll for episode in episodes for nll, _ in episode]).mean()


def check(metrics, gradient, model, loss):
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5) and relative(gradient, flat_gradient(model)) < 2e-5


@pytest.mark.parametrize("budget", [1, 10_000])
def test_augment_is_sft_on_both_wordings(train, tmp_path, gradients, budget):
    metrics = train(method="augment", micro_tokens=budget)
    model, vanilla, reworded = naive_steps(tmp_path / "model", TASKS, REWORDED)
    check(metrics, gradients[0], model, entropy(vanilla) + entropy(reworded))


@pytest.mark.parametrize("most", [1000, 0.5])
def test_coin_adds_a_weighted_symmetric_infonce(train, tmp_path, gradients, monkeypatch, most):
    monkeypatch.setattr(methods, "MOST_WEIGHT", most)
    metrics = train(method="coin")
    model, vanilla, reworded = naive_steps(tmp_path / "model", TASKS, REWORDED)
    steps, tokens = sum(map(len, vanilla)), sum(len(nll) for episode in vanilla for nll, _ in episode)
    loss = entropy(vanilla) + entropy(reworded)
    for one, other in zip(vanilla, reworded, strict=True):
        contrast = 0
        for own, twin in (one, other), (other, one):
            for i, (_, anchor) in enumerate(own):
                others = [twin[i][1], *(state for j, (_, state) in enumerate(own) if j != i)]
                scores = torch.stack([F.cosine_similarity(anchor, state, 0) / 0.05 for state in others]).exp()
                contrast -= (scores[0] / scores.sum()).log() / (2 * steps)
        loss += min(most, (sum(nll.sum() for nll, _ in one + other) / tokens / contrast).item()) * contrast
    check(metrics, gradients[0], model, loss)


def test_a_flag_that_a_method_cannot_use_is_refused(train):
    with pytest.raises(UserError, match="--neighbours-by does nothing with --method"):
        train(method="coin", neighbours_by="slot")


def test_the_toy_models_gradients_equal_autograd():
    task, states, actions = toy.episodes(5, seed=1)
    weights = torch.randn(2, 11, toy.WIDTH, generator=torch.Generator().manual_seed(0)).requires_grad_()
    found = torch.stack(toy.gradients(*weights, task, states, actions), 1)
    for i in range(5):
        logits = torch.stack([weights[0] @ task[i] + weights[1] @ state for state in states[i]])
        assert relative(found[i], torch.autograd.grad(F.cross_entropy(logits, actions[i]), weights)[0]) < 1e-6

import copy
import json
import math
import statistics
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support import corridor
from support.corridor import DOORS, lines, run
from support.tiny import flat_gradient, naive_nll, relative, save_tiny, tiny_model, tiny_tokenizer, write_records

from tpnll import models, train_grpo, train_sft
from tpnll.agents.local import load_frozen
from tpnll.cli import UserError
from tpnll.envs import Game, Observation
from tpnll.envs.rollouts import Rollout, Turn, observation_message, opening
from tpnll.episodes import agent_turn
from tpnll.parallel import Model, micro_batches
from tpnll.train_grpo import Settings, TrainedStep, forward_backward, groups_of, swap_losers

TASK, OTHER = "heat some egg and put it in shelf.", "cool some potato and put it in countertop."
TOKENIZER = tiny_tokenizer()
SETTINGS = Settings(swap="replace", temperature=0.7, beta=0.3, penalty=0.05, micro_tokens=400, lr=3e-3, max_steps=2)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model, and another as its reference."""
    return [save_tiny(tmp_path_factory.mktemp("model"), seed=seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def source(folders):
    return models.locate(folders[0], SETTINGS)


def rollout(seed, score, steps=1, untagged=0, cut_off=False, crash=None):
    """Every page repeats the task, a reply quotes it, and the sampled ids are not those that its text would get."""
    made = Rollout(Game("g", TASK), seed, opening("Be a robot.", TASK, Observation("A room.")), [], score, crash=crash)
    for i in range(steps):
        text = "look" if i < untagged else f"<think>{TASK * (i == 1)}</think><action>go to table {seed}</action>"
        tokens = [token for character in text for token in TOKENIZER.encode(character)]
        cut = cut_off and i == steps - 1
        made.turns.append(Turn(text, (*tokens, *[TOKENIZER.eos_token_id] * (not cut)), cut))
        made.messages += [agent_turn(text), observation_message(TASK, Observation(f"Table {i}. {TASK} Again: {TASK}"))]
    return made


def batch():
    """Groups, and the reward that each rollout should get."""
    groups = [
        [(rollout("a", 1, 2), 1), (rollout("b", 0, 3), 0), (rollout("c", 0, 2, untagged=2), -0.1)],
        [(rollout("d", 1, 2), 1), (rollout("e", 1, 1), 1)],
        [(rollout("f", 0.5, 2, cut_off=True), 0.45), (rollout("g", 0, crash="died"), None), (rollout("h", 0.75), 0.75)],
        [(rollout("i", 1), 1), (rollout("j", 0, crash="died"), None)],
        [(rollout(str(i), float(i < 3), 1 + i % 2), float(i < 3)) for i in range(10)],
    ]
    return [[made for made, _ in group] for group in groups], {r.seed: reward for g in groups for r, reward in g}


def naive_rows(groups, rewards, swapped, mode):
    """(prompt, reply, advantage, swapped) of every trained step, straight from the method's description."""
    rows = []
    for group in groups:
        group = [r for r in group if rewards[r.seed] is not None]
        values = [rewards[r.seed] for r in group]
        for r in group if len(set(values)) > 1 else ():
            advantage = (rewards[r.seed] - statistics.mean(values)) / (statistics.stdev(values) + 1e-4)
            tasks = [TASK] if r.seed not in swapped else [OTHER] if mode == "replace" else [TASK, OTHER]
            for task in tasks:
                chat = [
                    {"role": m.role, "content": m.content if m.role == "assistant" else m.content.replace(TASK, task)}
                    for m in r.messages
                ]
                for i, turn in enumerate(r.turns):
                    text = TOKENIZER.apply_chat_template(chat[: 2 + 2 * i], tokenize=False, add_generation_prompt=True)
                    rows.append((TOKENIZER.encode(text), list(turn.sampled), advantage, task == OTHER))
    return rows


def logps(model, rows):
    return [-naive_nll(model, prompt, reply, SETTINGS.temperature) for prompt, reply, *_ in rows]


def naive_loss(model, old, reference, rows):
    with torch.no_grad():
        frozen = logps(old, rows), logps(reference, rows)
    loss = kl = clipped = 0
    for now, before, ref, (*_, advantage, swapped) in zip(logps(model, rows), *frozen, rows, strict=True):
        ref = (now + (ref - now).clamp(-2, 2)).detach() if swapped else ref
        ratio = torch.exp(now - before)
        limited = ratio.clamp(max=1.2) if advantage > 0 else ratio.clamp(min=0.8)
        k3 = (torch.exp(ref - now) - (ref - now) - 1).sum()
        loss, kl = loss - advantage * limited.sum() + SETTINGS.beta * k3, kl + k3.item()
        clipped += (limited != ratio).sum().item()
    tokens = sum(len(reply) for _, reply, *_ in rows)
    return loss / tokens, kl / tokens, clipped / tokens


def prepared(folders, source, **changes):
    """Our side of an update, and the naive side's rows."""
    settings, (groups, rewards), swapped = replace(SETTINGS, **changes), batch(), []
    trained, _ = swap_losers(groups, source, lambda _, seed: swapped.append(seed) or OTHER, settings)
    batches = micro_batches(trained, settings.micro_tokens)
    model, reference = (
        Model(source, settings, trainable=True),
        Model(models.locate(folders[1], settings), settings),
    )
    assert len(batches) > 1
    assert {0: len(swapped) == 0, 20: 0 < len(swapped) < 10, 100: len(swapped) == 10}[settings.k]
    return (
        model,
        lambda: forward_backward(model, reference, batches, settings),
        naive_rows(groups, rewards, swapped, settings.swap),
    )


def plain(seed=0, like=None):
    model = tiny_model(seed=seed, vocab_size=len(TOKENIZER))
    if like:
        model.load_state_dict(like.network.state_dict())
    return model


@pytest.mark.parametrize("swap", ["replace", "add"])
@pytest.mark.parametrize("k", [0, 20, 100])
def test_loss_and_gradients_equal_the_naive_ones(folders, source, k, swap):
    model, measured, rows = prepared(folders, source, k=k, swap=swap)
    found, naive = measured(), plain()
    loss, kl, _ = naive_loss(naive, naive, plain(1), rows)
    loss.backward()
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert found["kl"] == pytest.approx(kl, rel=1e-5)
    assert relative(flat_gradient(model.network), flat_gradient(naive)) < 1e-5


def update(model, measured):
    optimizer = model.adamw()
    for group in optimizer.param_groups:
        group["lr"] = SETTINGS.lr
    measured()
    model.clip_gradient(1.0)
    optimizer.step()
    optimizer.zero_grad()


def test_a_second_update_takes_its_ratio_against_the_weights_that_sampled(folders, source):
    model, measured, rows = prepared(folders, source, k=100)
    update(model, measured)
    found, naive = measured(), plain(like=model)
    loss, _, clipped = naive_loss(naive, plain(), plain(1), rows)
    loss.backward()
    assert 0.05 < clipped < 0.95
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert relative(flat_gradient(model.network), flat_gradient(naive)) < 1e-5


def test_the_loss_is_trls(folders, source):
    from trl import GRPOTrainer

    model, measured, rows = prepared(folders, source, k=0)
    update(model, measured)  # so that the ratio is not 1, and the clip binds
    found, naive = measured(), plain(like=model)

    def padded(values):
        return torch.nn.utils.rnn.pad_sequence(values, batch_first=True)

    now, mask = padded(logps(naive, rows)), padded([torch.ones(len(reply)) for _, reply, *_ in rows])
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask) | {
        "advantages": torch.tensor([advantage for _, _, advantage, _ in rows], dtype=torch.float64),
        "old_per_token_logps": padded(logps(plain(), rows)).detach(),
        "ref_per_token_logps": padded(logps(plain(1), rows)).detach(),
        "num_items_in_batch": mask.sum(),
    }
    trainer = SimpleNamespace(
        loss_type="dapo",
        beta=SETTINGS.beta,
        epsilon_low=0.2,
        epsilon_high=0.2,
        importance_sampling_level="token",
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        use_vllm=False,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        args=SimpleNamespace(use_bias_correction_kl=False, delta=None),
        accelerator=Mock(num_processes=1, gather=lambda x: x, reduce=lambda x, reduction: x),
        model=naive,
        _metrics={"eval": defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *_, **__: (now, mask, None),
    )
    loss = GRPOTrainer._compute_loss(trainer, naive, inputs)
    loss.backward()
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert found["kl"] == pytest.approx(trainer._metrics["eval"]["kl"][0], rel=1e-5)
    assert relative(flat_gradient(model.network), flat_gradient(naive)) < 1e-5


@pytest.mark.parametrize("style", ["chat", "window"])
def test_only_losers_are_swapped_and_only_in_their_task(source, style):
    source = replace(source, style=replace(source.style, prompt=style))
    groups = [[rollout(str(score), score, 3) for score in (0.1, 0.2, 0.3)]]  # the mean rounds to just above 0.2
    before = copy.deepcopy(groups)
    vanilla, _ = swap_losers(groups, source, lambda *_: OTHER, replace(SETTINGS, k=0))
    trained, counts = swap_losers(groups, source, lambda *_: OTHER, replace(SETTINGS, k=100))
    assert groups == before and trained[1:] == vanilla[1:]
    assert (counts["negative"], counts["swapped"]) == (1, 1)
    for i, (step, original) in enumerate(zip(trained[0], vanilla[0], strict=True)):
        assert step.advantage == original.advantage < 0
        assert step.reply == original.reply == list(groups[0][0].turns[i].sampled)
        text, quoted = TOKENIZER.decode(step.prompt), style == "chat" and i == 2
        assert text.count(TASK) == quoted  # the agent's own words stay
        assert text.replace(OTHER, TASK) == TOKENIZER.decode(original.prompt)


def kitchen_rollout(seed, score, actions):
    made = Rollout(Game("g", TASK), seed, opening("Be a robot.", TASK, Observation("A room.")), [], score)
    for action, seen in actions:
        text = f"<action>{action}</action>"
        made.turns.append(Turn(text, (*TOKENIZER.encode(text), TOKENIZER.eos_token_id), False))
        made.messages += [agent_turn(text), observation_message(TASK, Observation(seen))]
    return made


@pytest.mark.parametrize(
    ("replacement", "steps", "decisive"),
    [
        ("cool some egg and put it in shelf.", 4, 2),
        ("heat some potato and put it in shelf.", 4, 1),
        ("cool some egg and put it in shelf.", 2, None),
    ],
)
def test_by_default_only_the_decisive_step_is_swapped(source, replacement, steps, decisive):
    actions = [
        ("go to countertop 1", "On the countertop 1, you see a egg 1, and a potato 1."),
        ("take egg 1 from countertop 1", "You pick up the egg 1 from the countertop 1."),
        ("go to microwave 1", "The microwave 1 is closed."),
        ("heat egg 1 with microwave 1", "You heat the egg 1 using the microwave 1."),
    ]
    groups = [[kitchen_rollout("a", 0, actions[:steps]), kitchen_rollout("b", 1, actions)]]
    (vanilla, _), (whole, _), (found, counts) = (
        swap_losers(groups, source, lambda *_: replacement, settings)
        for settings in (Settings(k=0), Settings(k=100, swap="replace"), Settings(k=100))
    )
    assert found == [[whole[0][i] if i == decisive else vanilla[0][i] for i in range(steps)], vanilla[1]]
    assert (counts["swapped"], counts["unswappable"]) == (decisive is not None, decisive is None)


def test_k_is_the_percentage_of_losers_swapped(source):
    groups = [[rollout(f"{game} {i}", float(i == 0)) for i in range(11)] for game in range(100)]
    _, counts = swap_losers(groups, source, lambda *_: OTHER, SETTINGS)
    assert counts["negative"] == 1000 and abs(counts["swapped"] - 200) < 38  # three standard deviations


@pytest.mark.parametrize("replacement", [None, "cool " * 300])
def test_a_loser_that_cannot_be_swapped_whole_trains_as_it_is(source, replacement):
    groups = [[rollout("a", 1), rollout("b", 0, 3)]]  # the long task fits the context at the first step only
    trained, counts = swap_losers(groups, source, lambda *_: replacement, replace(SETTINGS, k=100))
    assert trained == swap_losers(groups, source, None, replace(SETTINGS, k=0))[0]
    assert (counts["swapped"], counts["unswappable"]) == (0, 1)


def test_each_epoch_has_every_game_once_and_every_rollout_its_own_seed():
    games = corridor.Env().games("train")
    groups = [group for number in range(5) for group in groups_of(games, number, Settings(batch_size=2))]
    ids = ["".join({rollout.game.id for rollout in group}) for group in groups]
    assert sorted(ids[:5]) == sorted(ids[5:]) == list("01234") and ids[:5] != ids[5:]
    assert len({rollout.seed for group in groups for rollout in group}) == 80


@pytest.fixture(scope="module")
def guesser(folders, tmp_path_factory):
    """A run that has learnt to open the red or the blue door, whatever its task."""
    folder, records = tmp_path_factory.mktemp("guesser"), []
    for task in ("leave by the red door.", "leave by the blue door."):
        prompt = opening("You stand before three doors.", task, Observation("One door is red, one blue and one green."))
        for colour in ("red", "blue"):
            messages = [*prompt, agent_turn(f"<action>open {colour}</action>")]
            records.append({"task": task, "messages": [message.plain() for message in messages]})
    data = write_records(folder / "data.jsonl", records)
    flags = ["--lam", 0, "--batch-size", 4, "--max-steps", 120, "--lr", 1e-2, "--out", folder / "run"]
    run(train_sft, "--model", folders[0], "--data", data, *flags)
    return folder / "run"


def test_a_tiny_model_learns_to_read_its_task(guesser, tmp_path):
    flags = ["--max-steps", 40, "--lr", 2e-3, "--batch-size", 2, "--group-size", 16, "--episode-steps", 1]
    flags += ["--swap", "replace"]
    run(train_grpo, "--model", guesser, "--env", DOORS, "--out", tmp_path, "--eval-every", 25, *flags)
    metrics, scores = lines(tmp_path / "metrics.jsonl"), lines(tmp_path / "eval.jsonl")
    rewards = [line["reward"] for line in metrics]
    assert 0.3 < statistics.mean(rewards[:3]) < 0.7 and statistics.mean(rewards[-5:]) >= 0.9
    assert 0 < sum(line["swapped"] for line in metrics) < sum(line["negative"] for line in metrics)
    assert [line["step"] for line in scores] == [0, 25, 40]
    assert (scores[-1]["test_episodes"], scores[-1]["test_success"], scores[-1]["ood_episodes"]) == (2, 1, 1)
    best, worst = lines(tmp_path / "rollouts.jsonl")[:2]
    assert (best["step"], best["score"], worst["score"]) == (1, 1, 0) and best["game"] == worst["game"]


def test_a_batch_can_serve_several_updates(guesser, tmp_path):
    flags = [
        "--max-steps",
        4,
        "--updates-per-batch",
        2,
        "--lr",
        1e-3,
        "--beta",
        0,
        "--workers",
        2,
        "--eval-episodes",
        0,
    ]
    run(train_grpo, "--model", guesser, "--env", DOORS, "--out", tmp_path, *flags)
    first, second, third, _ = lines(tmp_path / "metrics.jsonl")
    assert first["reward"] == second["reward"] and first["reply_tokens"] == second["reply_tokens"] > 0
    assert second["loss"] < first["loss"] and second["env_seconds"] == 0 < third["env_seconds"] and first["kl"] is None


def briefly(model, out, *flags):
    small = ["--group-size", 2, "--workers", 1, "--episode-steps", 1, "--max-new-tokens", 2, "--eval-episodes", 0]
    run(train_grpo, "--model", model, "--env", corridor.FILE, "--out", out, *small, *flags)
    return lines(out / "metrics.jsonl")


def test_a_loser_whose_action_is_right_for_the_replacement_is_not_swapped_and_the_run_says_so(guesser, tmp_path, capfd):
    flags = ["--k", 100, "--group-size", 16, "--max-steps", 2, "--episode-steps", 1, "--eval-episodes", 0]
    run(train_grpo, "--model", guesser, "--env", DOORS, "--out", tmp_path, "--workers", 4, *flags)
    assert [line["swapped"] for line in lines(tmp_path / "metrics.jsonl")] == [0, 0]
    assert "so this is plain GRPO" in capfd.readouterr().err


def test_flat_groups_cost_no_pass_and_are_explained(folders, tmp_path, capfd):
    metrics = briefly(folders[0], tmp_path, "--max-steps", 4, "--weight-decay", 0.1)
    assert [(line["flat_groups"], line["tokens"], line["loss"]) for line in metrics] == [(2, 0, 0)] * 4
    assert capfd.readouterr().err.count("was flat, at 0% success, so nothing is learnt. If the model never wins") == 1
    trained = load_frozen(models.locate(str(tmp_path), SETTINGS))
    torch.testing.assert_close(trained.state_dict(), plain().state_dict(), rtol=0, atol=0)


def test_a_game_that_crashes_is_no_loss_and_does_not_end_the_run(folders, tmp_path, monkeypatch):
    monkeypatch.setenv("CORRIDOR_FAULTS", '{"1": "raise"}')
    metrics = briefly(folders[0], tmp_path, "--max-steps", 5, "--batch-size", 1)
    assert sorted((line["crashed"], line["reward"]) for line in metrics) == [(0, -0.01)] * 4 + [(2, None)]
    assert {line["game"] for line in lines(tmp_path / "rollouts.jsonl")} == set("0234")


def test_an_environment_that_always_crashes_ends_the_run(folders, tmp_path, monkeypatch):
    monkeypatch.setenv("CORRIDOR_FAULTS", json.dumps(dict.fromkeys("01234", "reset")))
    with pytest.raises(UserError, match="Every episode of 3 batches crashed"):
        briefly(folders[0], tmp_path, "--batch-size", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--k", 101], "--k is 101.0; .* from 0 to 100"),
        (["--k", -1], "--k is -1.0"),
        (["--group-size", 1], "--group-size is 1; .* 2 or more"),
        (["--temperature", 0], "--temperature is 0"),
        (["--env", DOORS, "--split", "ood"], "have one goal.* --pool or --pairs, or use --k 0"),
    ],
)
def test_refusals(folders, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        briefly(folders[0], tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_a_reference_with_another_tokenizer_is_refused(folders, tmp_path):
    other = save_tiny(tmp_path / "other", tokenizer=tiny_tokenizer(size=300))
    with pytest.raises(UserError, match="--ref needs the tokenizer of --model"):
        briefly(folders[0], tmp_path / "run", "--ref", other)


def test_crashed_batches_end_the_run_after_a_flat_one_too(folders, tmp_path, monkeypatch):
    first = groups_of(corridor.Env().games("train"), 0, Settings(batch_size=1))[0][0].game.id
    monkeypatch.setenv("CORRIDOR_FAULTS", json.dumps(dict.fromkeys(set("01234") - {first}, "reset")))
    with pytest.raises(UserError, match="Every episode of 3 batches crashed"):
        briefly(folders[0], tmp_path, "--batch-size", 1, "--max-steps", 5)
    assert [line["crashed"] for line in lines(tmp_path / "metrics.jsonl")] == [0, 2, 2]


@pytest.mark.parametrize("games", [2, 8])
def test_a_batch_that_leaves_ranks_idle_gets_a_warning(folders, monkeypatch, capfd, games):
    monkeypatch.setattr(train_grpo, "ranks", SimpleNamespace(WORLD=8))
    monkeypatch.setattr(train_grpo, "train", lambda *_: None)
    run(train_grpo, "--model", folders[0], "--env", DOORS, "--batch-size", games)
    assert ("--batch-size 2 leaves 6 of the 8 ranks idle" in capfd.readouterr().err) == (games == 2)


def test_a_swapped_replys_kl_is_bounded_and_still_pulls(source):
    """The model has all but ruled out a token that the reference is sure of."""

    def measured(swapped):
        model = Model(source, SETTINGS, trainable=True)
        model.network.lm_head.weight.data *= 5
        sample = TrainedStep([5, 6, 7], [8], advantage=0.0, reference=torch.zeros(1), swapped=swapped)
        return forward_backward(model, model, [[sample]], SETTINGS)["kl"], flat_gradient(model.network)

    (kl, gradient), (bounded_kl, bounded_gradient) = measured(False), measured(True)
    assert kl > 1000 and bounded_kl == pytest.approx(math.e**2 - 3, rel=1e-5)
    assert torch.cosine_similarity(gradient, bounded_gradient, 0) > 0.999
    assert bounded_gradient.norm() < gradient.norm() / 100

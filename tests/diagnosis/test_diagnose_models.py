import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import ROOT
from support.jobs import parse
from support.scripted import GOALS, kitchen_log
from support.tiny import kitchen_records, naive_nll, save_tiny, write_records
from transformers import AutoModelForCausalLM

from tpnll import diagnose, models, train_grpo, train_sft
from tpnll.agents.attention import knockouts
from tpnll.agents.decoding import Decoder, Job
from tpnll.agents.local import LocalAgent, load_frozen
from tpnll.agents.regions import KEYS, token_regions
from tpnll.cli import UserError
from tpnll.diagnose import Probing, questions
from tpnll.diagnosis import plots, samples
from tpnll.episodes import Message, Prompting, Step, agent_turn
from tpnll.intervals import difference, estimate
from tpnll.logs.trajectories import read_episodes
from tpnll.swaps import replies
from tpnll.swaps.replies import same_action


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("log") / "log.jsonl", kitchen_records(10))


def probed(folder, log, architecture="llama", prompt="chat"):
    agent = LocalAgent(models.locate(save_tiny(folder, architecture), Prompting(prompt=prompt, max_new_tokens=5)))
    cases = samples.draw(read_episodes(log), ["cool some egg and put it in shelf."], 3, 0, {}).cases
    return agent, list(questions(cases, agent.style, Probing(), True).values())


@pytest.mark.filterwarnings("ignore:.*cannot share prefixes")
@pytest.mark.parametrize(
    ("architecture", "prompt"), [("llama", "chat"), ("qwen3", "window"), ("gemma2", "chat"), ("lfm2", "chat")]
)
def test_replies_likelihoods_and_attention_equal_the_plain_models(tmp_path, log, architecture, prompt):
    agent, asked = probed(tmp_path, log, architecture, prompt)
    plain, template = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"), agent.template
    attended = 0
    for number, (question, answer) in enumerate(agent.answer(asked)):
        tokens = template.prompt(question.step.prompt)
        if question.writes and not question.room and number % 4 == 0:
            written = plain.generate(torch.tensor([tokens]), max_new_tokens=5, do_sample=False, eos_token_id=1)
            assert answer["content"] == template.decode([t for t in written[0, len(tokens) :].tolist() if t != 1])
        for message, (total, count) in zip(question.scored, answer.get("nll", []), strict=True):
            reply, action = template.reply(Step((message,), 0))
            expected = naive_nll(plain, tokens, reply)[action]
            assert total == pytest.approx(expected.sum().item(), rel=1e-5) and count == len(expected)
        if "attention" in answer:
            attended += 1
            reply, action = template.reply(question.step)
            weights = torch.cat(plain(torch.tensor([tokens + reply]), output_attentions=True).attentions)
            by_key = weights[:, :, len(tokens) - 1 :][:, :, action].mean((1, 2))
            labels = ["sink", *token_regions(template, question.step)[1:], *["reply"] * len(reply)]
            task = template.decode([token for token, label in zip(tokens, labels, strict=False) if label == "task"])
            copies = [m.content[a:b] for m in question.step.prompt for a, b, _ in m.spans_of("task")]
            assert task.split() == " ".join(copies).split()
            for key in KEYS:
                expected = by_key[:, [label == key for label in labels]].sum(1)
                assert answer["attention"][key]["layers"] == pytest.approx(expected.tolist(), abs=1e-5)
            assert sum(region["layers"][-1] for region in answer["attention"].values()) == pytest.approx(1, abs=1e-5)
    assert (attended > 5) == (architecture != "lfm2")


def test_replies_that_go_on_beside_new_questions_equal_those_asked_alone(tmp_path, log, monkeypatch):
    agent, asked = probed(tmp_path, log)
    asked = [replace(question, temperature=float(i % 7 == 0)) for i, question in enumerate(asked)]
    agent.template.stop_tokens |= set(range(2, 420, 4))  # so that a random model's replies end unevenly
    monkeypatch.setattr("tpnll.agents.local.SLOTS", 6)
    together = list(agent.answer(asked))
    assert len(together) == len(asked) and [question for question, _ in together] != asked
    for question, answer in together:
        ((_, alone),) = agent.answer([question])
        assert answer.keys() == alone.keys() and all(answer.get(k) == alone.get(k) for k in ("content", "cut_off"))


@pytest.mark.parametrize("prompt", ["chat", "window"])
def test_a_knocked_out_task_does_not_matter_but_an_observation_still_does(tmp_path, log, prompt):
    agent, asked = probed(tmp_path, log, prompt=prompt)
    question = next(question for question in asked if question.inspects == "knockout")
    (_, answer), labels = next(agent.answer([question])), token_regions(agent.template, question.step)
    tokens, (reply, action) = agent.template.prompt(question.step.prompt), agent.template.reply(question.step)
    task, *controls = knockouts(labels, question.key)

    def nll(changed, spans):
        edited = [token + (label == changed) for token, label in zip(tokens, labels, strict=True)]
        decoder = Decoder(agent.model, 1, ())
        decoder.generate({0: Job(edited + reply[:-1], 1)})
        return agent._knocked_out(decoder, 0, edited, reply, action, spans)

    def plain_nll(spans):
        row = torch.tensor([tokens + reply])
        hidden = torch.ones(row.shape[1], row.shape[1]).triu(1).bool()
        for span in spans:
            hidden[span.stop :, span.start : span.stop] = True
        plain = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
        logits = plain(row, attention_mask=hidden[None, None] * -1e30).logits[0, len(tokens) - 1 : -1]
        return torch.nn.functional.cross_entropy(logits[action], torch.tensor(reply[action])).item()

    assert len(task) == (2 if prompt == "window" and "Observation 1" in question.step.prompt[0].content else 1)
    assert nll(None, []) == pytest.approx(answer["nll"][0][0] / answer["nll"][0][1], abs=1e-5)
    assert nll("task", task) == pytest.approx(nll(None, task), abs=1e-6) == answer["knockout"][0]
    assert answer["knockout"] == pytest.approx([plain_nll(spans) for spans in (task, *controls)], abs=1e-5)
    assert abs(nll("task", []) - nll(None, [])) > 1e-4 < abs(nll("observation", task) - nll(None, task))
    assert all(len(span) == len(task[0]) and {labels[i] for i in span} == {"instructions"} for (span,) in controls)


def report(*flags):
    settings = parse(diagnose.Settings, "", [*map(str, flags), "--limit", "3", "--max-new-tokens", "4"])
    diagnose.main(settings)
    folder = Path(settings.models[0] if len(settings.models) == 1 and not settings.out else "") / "diagnosis"
    return json.loads((folder / "report.json").read_text()), [*map(json.loads, (folder / "samples.jsonl").open())]


def test_runs_are_diagnosed_on_their_own_data_and_each_checkpoint_once(tmp_path, log, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    base = save_tiny(tmp_path / "base")
    for out, more in (("sft", {"lam": 0}), ("floor", {"lora_rank": 2})):
        train_sft.main(train_sft.Settings(model=base, data=log, out=out, max_steps=2, batch_size=99, lr=1e-2, **more))
    loads, load = [], load_frozen
    monkeypatch.setattr(
        "tpnll.agents.local.load_frozen", lambda source: loads.append(Path(source.name).name) or load(source)
    )
    shutil.move("sft/step-000002", "later")
    report("sft")
    shutil.move("later", "sft/step-000002")
    found, samples = report("sft")
    assert loads == ["step-000000", "step-000001", "step-000002"]
    assert [entry["step"] for entry in found["checkpoints"]] == [0, 1, 2] and found["data"] == "log.jsonl"
    prompts = [[s["messages"] for s in samples if s["checkpoint"] == entry["name"]] for entry in found["checkpoints"]]
    assert prompts[0] == prompts[1] == prompts[2]

    # A figure follows from the samples alone.
    last = [sample for sample in samples if sample["checkpoint"].endswith("2") and "nll" in sample["answer"]]
    last = [sample for sample in last if sample["variant"] == 0]  # the first swap of each episode
    nll = {(s["episode"], s["step"], s["probe"]): s["answer"]["nll"][0][0] / s["answer"]["nll"][0][1] for s in last}
    ratios = [
        math.log(value / nll[episode, step, "vanilla"])
        for (episode, step, probe), value in nll.items()
        if probe == "swapped"
    ]
    assert found["checkpoints"][2]["log_rho"]["value"] == pytest.approx(sum(ratios) / len(ratios), abs=1e-6)
    assert found["checkpoints"][2]["attention"]["admissible"]["value"] is None

    Path("floor/step-000001/adapter_model.safetensors").write_text("damaged")
    loads.clear()
    both, _ = report("sft", "floor")
    assert loads == ["step-000000", "step-000002"]
    assert ["error" in entry for entry in both["checkpoints"]] == [False] * 4 + [True, False]
    assert "floor/step-000001 is left out" in capsys.readouterr().err
    gap = both["checkpoints"][5]["log_rho"]["value"] - both["checkpoints"][2]["log_rho"]["value"]
    assert both["differences"][0]["log_rho"]["value"] == pytest.approx(gap) != 0
    assert "Attention by region" in Path("diagnosis/report.html").read_text()
    entries = [entry | {"hit": estimate([[1], [0]])} for entry in found["checkpoints"]]
    assert plots.curves(entries) and not plots.curves(entries[:1])

    Path("floor/step-000002/adapter_model.safetensors").write_text("damaged")
    (change,) = report("sft", "floor")[0]["differences"]
    assert change["log_rho"]["value"] is None and "last checkpoint of floor is damaged" in change["error"]
    assert report("sft/step-000001", "--out", "diagnosis")[0]["data"] == "log.jsonl"


def test_a_grpo_run_is_diagnosed_on_its_experts_episodes(tmp_path):
    options = {"max_steps": 1, "workers": 1, "group_size": 2, "eval_episodes": 0, "max_new_tokens": 2}
    out, env = str(tmp_path / "grpo"), str(ROOT / "examples" / "doors.py")
    train_grpo.main(train_grpo.Settings(model=save_tiny(tmp_path / "base"), env=env, out=out, **options))
    found, samples = report(out, "--env", env)
    assert found["data"] == "the expert of doors.py" and {s["recorded"] for s in samples} == {"open red", "open blue"}
    assert found["checkpoints"][-1]["decisive_log_rho"]["n"] == 2

    # Without an expert, the run's winning rollouts serve.
    env = tmp_path / "no_expert.py"
    env.write_text((ROOT / "examples" / "doors.py").read_text().replace("expert(", "solution("))
    run = json.loads((path := Path(out, "run.json")).read_text())
    path.write_text(json.dumps(run | {"settings": run["settings"] | {"env": str(env)}}))
    with pytest.raises(UserError, match="no winning rollout"):
        report(out, "--env", env)
    rollouts = [json.loads(line) for line in Path(out, "rollouts.jsonl").read_text().splitlines()]
    write_records(Path(out, "rollouts.jsonl"), [rollouts[0] | {"success": won} for won in (False, True, False)])
    found, samples = report(out, "--env", env)
    assert "winning rollouts" in found["data"] and {s["episode"] for s in samples} == {"rollouts.jsonl line 2"}


@pytest.mark.parametrize(
    ("content", "kind", "action"),
    [
        ("<think>Which one?</think><action>go to a</action>", "action", "go to a"),
        ("Thought: which one?\nAction: search[which lamp?]", "action", "search[which lamp?]"),
        ("go to shelf 1", "action", "go to shelf 1"),
        ("<action>ASK[what]</action>", "question", "ASK[what]"),
        ("<think>Hm.</think>Which egg do you mean?", "question", "Which egg do you mean?"),
        ("<think>Hm.</think>Which egg do you mean? <action>look</action>", "question", "look"),
        ("How are you today?", "unparsed", "How are you today?"),
        ("<think>Hm.</think>", "unparsed", ""),
        ("<think>I will <action>look</action>", "cut off", ""),
    ],
)
def test_what_a_reply_amounts_to(content, kind, action):
    step = Step((Message("user", "heat an egg"), agent_turn("<action>look</action>")), 1)
    assert replies.read({"content": content}, step, None) == (kind, action)


@pytest.mark.parametrize(
    ("content", "task", "first_action", "restated"),
    [
        ("<action>go to shelf 2</action>", "heat an egg", "go to table 1", ""),
        ("search[red lamp]", "find a red lamp", "search[lamp]", ""),
        ("<action>heat an egg</action>", "heat an egg", "go to table 1", "heat an egg"),
        ("look at the book", "look at a book", "look", "look at the book"),
        ("I must book a train.", "Book a train.", "I can help.", "I must book a train."),
    ],
)
def test_an_action_is_no_reconstruction(content, task, first_action, restated):
    assert replies.restated({"content": content}, task, [first_action]) == restated


@pytest.mark.parametrize(("favours", "control"), [("fridge", 1), ("microwave", 0)])
def test_the_control_tells_knowledge_from_a_favourite_word(tmp_path, monkeypatch, favours, control):
    def answer(self, questions):
        for question in questions:
            best = "fridge" if "Which one cools" in question.step.prompt[-1].content else favours
            yield question, {"content": "look", "nll": [(1 + (m.action != best), 1) for m in question.scored]}

    monkeypatch.setattr(LocalAgent, "answer", answer)
    heating = [record for record in kitchen_log() if "heat " in record["messages"][7]["content"].split("\n")[1]]
    (held_out := tmp_path / "cool.txt").write_text("\n".join(t for t, goal in GOALS.items() if goal[0] == "cool"))
    data, model = write_records(tmp_path / "log.jsonl", heating), save_tiny(tmp_path / "base")
    diagnose.main(diagnose.Settings(models=(model,), data=data, held_out=str(held_out), out=str(tmp_path / "out")))
    (entry,) = json.loads((tmp_path / "out/report.json").read_text())["checkpoints"]
    assert (entry["held_out_knowledge"]["value"], entry["held_out_knowledge_control"]["value"]) == (1, control)


def test_a_local_models_tool_calls_are_compared_by_their_arguments():
    step = Step((Message("user", "?"), agent_turn("Fine.")), 1, ({"function": {"name": "f"}},))
    written = [
        '<tool_call>{"name": "f", "arguments": {"a": 1, "name": "X"}}</tool_call>',
        '{"name":"f","parameters":{"name":"X","a":1}}',
    ]
    one, other, third = (
        replies.read({"content": text}, step, None) for text in [*written, written[0].replace("X", "x")]
    )
    assert same_action(one, other, None) and same_action(one, third, None) is False
    assert replies.read({"content": '{"name": "f", "arg'}, step, None).kind == "unparsed"
    prose = [replies.read({"content": text}, step, None) for text in ("It is done.", "All done.")]
    assert same_action(*prose, None) is None and same_action(*prose, lambda _: True)


def test_intervals_resample_episodes_and_not_steps():
    alone, repeated = estimate([[0], [1]] * 50), estimate([[0] * 9, [1] * 9] * 50)
    assert (alone["low"], alone["high"]) == pytest.approx((0.402, 0.598), abs=0.015)
    assert repeated == alone | {"n": 900}
    paired = difference([[i] for i in range(30)], [[i + 1] for i in range(30)])
    assert (paired["low"], paired["value"], paired["high"]) == pytest.approx((1, 1, 1))


@pytest.mark.parametrize(
    ("first", "second", "low", "high"), [(0, 0, -0.037, 0.037), (1, 1, -0.037, 0.037), (0, 1, 0.926, 1)]
)
def test_outcomes_that_all_agree_leave_a_difference_in_doubt(first, second, low, high):
    paired = difference([[first]] * 100, [[second]] * 100)  # Wilson's interval for 0 of 100 ends at 0.037
    assert (paired["low"], paired["high"]) == pytest.approx((low, high), abs=1e-4)


def test_a_difference_is_no_surer_than_its_smaller_side():
    few = [[1]] * 10 + [[]] * 90
    paired = difference([[0]] * 100, few)
    assert paired["n"] == 100 and paired["low"] <= estimate(few)["low"]

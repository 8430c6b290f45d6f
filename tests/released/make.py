"""Pack small files that a release stored, for test_released.py.

    python tests/released/make.py CHECKOUT_OF_THE_RELEASE tests/released/COMMIT.tar.xz

It uses the release's own code and test helpers. The archive is made once for each release and never changed.
Its models are random, with a few thousand weights.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

release, archive = (Path(argument).resolve() for argument in sys.argv[1:3])
sys.path[:0] = [str(release), str(release / "tests")]

import torch  # noqa: E402
from support import jobs, scripted, tiny, tooled  # noqa: E402

SFT = "train_sft.py --max-steps 4 --lr 1e-2 --lam 1"
COMMANDS = {
    "sft": f"{SFT} --model model --ref ref --data data.jsonl:2 --data kitchen.jsonl --holdout 1 --neighbours-by slot",
    "margin": f"{SFT} --model tooled --data travel.jsonl --objective margin --lora-rank 2",
    "relabel": f"{SFT} --model model --data kitchen.jsonl --objective relabel --pool pool.txt --teacher scripted",
    "probed": f"{SFT} --model tooled --data support.jsonl --objective relabel --probes support-probes.jsonl",
    "uncalled": f"{SFT} --model tooled --data bank.jsonl --objective relabel",
    "grpo": "train_grpo.py --model terse --env lottery.py --workers 2 --group-size 3 --k 60 --max-steps 4 "
    "--max-new-tokens 6 --eval-episodes 1 --lr 2e-3 --temperature 2",
    "play": "play.py --env examples/doors.py --policy expert --workers 1",
    "perturb": "perturb.py data.jsonl",
    "diagnose": "diagnose.py model --agent agent.py --data data.jsonl --probes probes.jsonl --max-new-tokens 3",
    "baseline": "diagnose.py --agent examples/hasty_agent.py --data examples/support.jsonl",
}
AGENT = 'def reply(messages, tools):\n    return "<action>go to table 1</action>"\n'


def output(command):
    environment = os.environ | {"PYTHONPATH": str(release), "TPNLL_CACHE": "cache"}
    script, *flags = command.split()
    return subprocess.check_output([sys.executable, release / script, *flags], env=environment)


def write_inputs():
    Path("examples").mkdir()
    for name in ("doors.py", "hasty_agent.py", "support_agent.py", "support.jsonl"):
        shutil.copy(release / "examples" / name, "examples")
    support = [json.loads(line) for line in Path("examples/support.jsonl").read_text().splitlines()][:8]
    travel = scripted.travel_log()[:6]
    tiny.write_records(Path("support.jsonl"), support)
    subprocess.check_call([sys.executable, release / "examples/bank.py", "bank"])
    bank = [json.loads(line) for line in Path("bank/log.jsonl").read_text().splitlines()][::16]
    shutil.rmtree("bank")
    tiny.write_records(Path("bank.jsonl"), bank)
    tiny.write_records(Path("travel.jsonl"), travel)
    tiny.write_records(Path("kitchen.jsonl"), scripted.kitchen_log()[:4])
    tiny.write_records(Path("data.jsonl"), tiny.kitchen_records(5))
    Path("pool.txt").write_text("\n".join(task for task, goal in scripted.GOALS.items() if goal[0] == "cool"))
    Path("lottery.py").write_text(jobs.LOTTERY)
    Path("agent.py").write_text(AGENT)
    Path("commands.txt").write_text("".join(f"{name} {command}\n" for name, command in COMMANDS.items()))

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tiny.ARCHITECTURES["llama"] = tiny.SIZES | sizes | {"tie_word_embeddings": True}
    tiny.ARCHITECTURES["qwen3"] |= sizes | {"head_dim": 4}
    tiny.save_tiny("model", seed=0, initializer_range=1.0)
    tiny.save_tiny("ref", seed=1, initializer_range=1.0)
    tooled.save_tooled("tooled", support + travel + bank)
    jobs.save_terse("terse")


def write_edited_probes():
    rows = [json.loads(line) for line in output("perturb.py data.jsonl --probes").splitlines()]
    tiny.write_records(Path("unedited-probes.jsonl"), rows)
    rows[1]["swaps"] = [{"replacement": "cool some apple and put it in shelf.", "changed": "verb", "decisive": 1}]
    tiny.write_records(Path("probes.jsonl"), rows)


def make(folder):
    write_inputs()
    Path("support-probes.jsonl").write_bytes(output("perturb.py support.jsonl --probes"))
    with scripted.endpoint(scripted.obeys) as (url, _):
        for name in ("sft", "margin", "relabel", "probed", "uncalled", "grpo"):
            command = COMMANDS[name] + (f" --teacher-url {url}" if name == "relabel" else "")
            jobs.succeed(f"{command} --out finished-{name}", cache=folder / "cache")
            stop = jobs.before, torch.optim.AdamW, "zero_grad", 2, jobs.send, signal.SIGTERM
            jobs.launch(f"{command} --out half-{name}", stop, cache=folder / "cache")
            shutil.rmtree(f"finished-{name}/step-000002")
            shutil.rmtree(f"finished-{name}/step-000004/optimizer")
    Path("scores.json").write_bytes(output(f"{COMMANDS['play']} --out recording.jsonl"))
    Path("swaps.jsonl").write_bytes(output(COMMANDS["perturb"]))
    write_edited_probes()
    for name, out in ("diagnose", "diagnosis"), ("baseline", "baseline"):
        output(f"{COMMANDS[name]} --out {out}")
        Path(out, "report.html").unlink()
        Path(out, "samples.jsonl").unlink()

    for path in [*folder.rglob("*.json"), *folder.rglob("*.md")]:  # a run names its model by an absolute path
        path.write_text(path.read_text().replace(str(folder), "{FOLDER}").replace(f"{release}/", ""))


def anonymous(member):
    member.uname = member.gname = ""
    return None if "__pycache__" in member.name else member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        make(Path(temporary).resolve())
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(".", filter=anonymous)

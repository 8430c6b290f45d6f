"""After "ignores its task": the command to train with, and the one to check the result."""

import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tpnll.agents.lineage import runs_behind
from tpnll.cli import masked, option, public_url
from tpnll.diagnosis.samples import Sample
from tpnll.diagnosis.subjects import Origin, Subject, run_of
from tpnll.outputs import unused
from tpnll.probes import NO_CALL
from tpnll.runs import FULL_LR, RELABEL_LR, read_json
from tpnll.swaps.labels import IN_WORDS
from tpnll.swaps.lessons import CHANGES

Command = dict[str, str]  # `why`, a sentence, and the `command`
NO_OBJECTIVE = "Relabel asks and declines only in a log with tools, so add such turns to what it is tuned on."
PROMPTING = "prompt", "history", "chat_template", "template_kwargs", "max_new_tokens"
TESTING = (  # the flags that chose the probes. Without them, the check might pass an agent that still has the fault.
    *("env", "held_out", "limit", "budget", "probes", "kinds", "require", "replay", "samples", "keep_thoughts"),
    *("verdict_only", "ask_text", "writer", "writer_url", "judge", "judge_url"),
)


def next_commands(
    subject: Subject,
    entry: dict[str, Any],
    failing: list[dict[str, Any]],
    out: Path,
    sample: Sample,
    origin: Origin,
    given: dict[str, Any],
) -> list[Command]:
    """`failing` are the report's failing cases, `out` is its folder, and `given` are the diagnosis's flags."""
    data = {"data": origin.paths, "tools": origin.tools, "exclude": given.get("exclude"), **asdict(origin.reading)}
    prompting = {name: given.get(name) for name in PROMPTING}
    swaps = data | {"probes": out / "probes.jsonl"} | prompting
    check = data | {name: given.get(name) for name in TESTING} | {"seed": sample.seed + 1}
    faults = {kind for kind, one in entry["verdicts"].items() if one["verdict"] == entry["verdict"]}
    has_tools = any(dialogue.tools for dialogue in sample.rules.log.dialogues)
    needs_lessons = has_tools and bool(faults & {"uncalled", *IN_WORDS})
    has_no_objective = not has_tools and faults and faults <= IN_WORDS

    if subject.run not in (name.rstrip("/") or name for name in given.get("models", ())):
        why = "Once it is tuned, check it, best on newer episodes."
        agent = {"agent": subject.run}
        if subject.run not in given.get("agent", ()):
            why += " Give the tuned model's name, and any --header that it needs."
            agent = {"base_url": given["base_url"], "model": subject.run}
        check |= prompting | {"out": unused(out / "check")}
        if has_no_objective:
            return [_command(f"{NO_OBJECTIVE} {why}", "diagnose", **agent, **check)]
        train = _chat_file(data | prompting if needs_lessons else swaps, failing, out)
        return [train, _command(why, "diagnose", **agent, **check)]

    run = next(iter(runs_behind(str(Path(subject.name).resolve())).values()), {})
    fixed = unused(Path(f"{(run_of(subject.run) or Path(subject.run)).resolve().name}-fixed"))
    if origin.played:  # the episodes are in no file
        run = run if "env" in run else read_json(origin.played / "run.json")["settings"]
        if not run["k"]:
            why = "We have measured no fix for plain GRPO. See whether the fault costs it games."
            return [_command(why, "play", policy=subject.name, env=origin.env, split="ood")]
        why = "Our study shows no clear gain from the swap. Compare with plain GRPO, with the run's other flags."
        games = {"env": origin.env, "split": run["split"], "k": "0"}
        train = _command(why, "train_grpo", model=run["model"], **games, lora_rank=run["lora_rank"], out=fixed)
    elif has_no_objective:
        return [_command(f"{NO_OBJECTIVE} Then check the result.", "diagnose", str(fixed), **check)]
    else:
        episodes = next(iter(sample.coverage.values()))["episodes"]
        holdout = min(sample.measured, episodes // 3)  # for the check
        if needs_lessons or (has_tools and faults.intersection(CHANGES)):  # the margin costs calls on such a log
            why = "Relabel teaches a model to follow a change, call the tools that its log lacks, ask and decline."
            train = _tuning(subject, run, why, {"objective": "relabel"} | data | prompting | {"out": fixed})
        else:
            why = "In our study the margin kept most of a skill, when tuning from the model that still had it."
            why += " Its swaps must name the lost tasks."
            wanted = {"objective": "margin", "lam": 0.1} | swaps | {"holdout": holdout, "out": fixed}
            train = _tuning(subject, run, why, wanted)
    return [train, _command("Then check the result.", "diagnose", str(fixed), **check)]


def _tuning(subject: Subject, run: dict[str, Any], why: str, flags: dict[str, Any]) -> Command:
    """What the study measured is prevention: tuning again, from the model that still had the skill."""
    if run and "env" not in run and subject.step != 0:
        why += " So tune again from the start:"
        start = {name: run[name] for name in ("model", "lr", "epochs", "max_steps", "batch_size", "lora_rank")}
        if flags["objective"] == "relabel" == run.get("objective") and run["lam"]:
            why = "This run used relabel already. Add such turns to the log, or try twice the updates."
            start |= {name: run[name] and 2 * run[name] for name in ("epochs", "max_steps")}
        elif flags["objective"] == "relabel" and run["lr"] == FULL_LR:
            start["lr"] = RELABEL_LR
    else:
        why += " If this model is tuned, it is best to give the one that it began from as --model."
        start = {"model": subject.name}
    return _command(why, "train_sft", **start, **flags)


def _chat_file(swaps: dict[str, Any], failing: list[dict[str, Any]], out: Path) -> Command:
    why = "tpnll cannot train this agent, but can write examples to fine-tune it on. We have not measured their effect."
    if "probes" not in swaps and any(case["kind"] == "uncalled" for case in failing):
        why += " Add --writer MODEL [--writer-url URL], for requests that give the lost tools' arguments."
    if "probes" in swaps and not all(case["right_action"] or case["kind"] in NO_CALL for case in failing):
        why += " Add --teacher MODEL [--teacher-url URL] for the swaps that have no right action."
    return _command(why, "train_sft", objective="relabel", **swaps, chat_file=unused(out / "corrected.jsonl"))


def _command(why: str, script: str, *positional: str, **flags: Any) -> Command:
    """It runs the script beside the one that is running, or else the package's. Flags that are unset are left out."""
    running = Path(sys.argv[0])
    beside = running.parent / f"{script}.py"
    is_packaged = (running.parent / "__init__.py").exists()
    words = ["python", str(beside)] if beside.is_file() and not is_packaged else ["python", "-m", f"tpnll.{script}"]
    words += positional
    for name, given in flags.items():
        given = public_url(given) if given and name.endswith("_url") else given
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                words.append(option(name))
            elif str(value).startswith("-"):
                words.append(f"{option(name)}={value}")
            elif value or (name == "history" and value == 0):
                words += [option(name), str(value)]
    return {"why": why, "command": masked(shlex.join(words))}

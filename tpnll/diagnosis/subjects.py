"""Who is diagnosed, and on which episodes."""

import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tpnll.agents import Agent, open_agent
from tpnll.agents.endpoints import file_agent
from tpnll.agents.lineage import runs_behind
from tpnll.cli import Connection, UserError, digest, progress
from tpnll.envs import BUILT_IN, DEMONSTRATIONS, HELD_OUT_TASKS
from tpnll.envs.rollouts import Environments, Playing, Rollout
from tpnll.envs.worker import NoExpert
from tpnll.episodes import Episode, Paths, Prompting, Reading, Style, files_of
from tpnll.grammars import goal
from tpnll.logs.records import read_records
from tpnll.logs.sources import read_files
from tpnll.logs.trajectories import read_episodes
from tpnll.runs import NOTE, SWAPS, checkpoints, read_json
from tpnll.swaps.exclusions import tool_names
from tpnll.swaps.pools import read_pool
from tpnll.swaps.trained import Trained

Found = tuple[list[Episode], list[str], str]  # the episodes, the held-out tasks, and their origin in words


class Subject(NamedTuple):
    run: str
    name: str
    step: int | None
    open: Callable[[], Agent]

    @property
    def folder(self) -> Path:
        """Where its diagnosis goes by default."""
        return Path("diagnosis") if self.step is None else Path(self.run, "diagnosis")


def local_subjects(names: Sequence[str], prompting: Prompting) -> list[Subject]:
    """Each model, and each checkpoint of each run, oldest first."""
    agent = partial(open_agent, url=None, prompting=prompting)
    found = []
    for name in dict.fromkeys(name.rstrip("/") or name for name in names):
        if (Path(name) / "run.json").is_file():
            if not (paths := checkpoints(Path(name))):
                raise UserError(f"The run {name} has no checkpoint yet. Finish it with --resume.")
            found += [Subject(name, str(path), int(path.name[5:]), partial(agent, str(path))) for path in paths]
        else:
            found.append(Subject(name, name, None, partial(agent, name)))
    return found


def file_subjects(paths: Sequence[str], style: Style, requests: Connection) -> list[Subject]:
    """Two versions of an agent may be one file in two folders, each with modules of the same names beside it."""
    identities: set[str] = set()

    def agent(path: str) -> Agent:
        folder, before = Path(path).resolve().parent, set(sys.modules)
        opened = file_agent(path, style, requests)
        for name in sys.modules.keys() - before if paths[1:] else ():
            package = folder / name.partition(".")[0]
            if package.is_dir() or package.with_suffix(".py").is_file():
                del sys.modules[name]
        if opened.identity in identities:
            opened.identity = digest([opened.identity, path])
        identities.add(opened.identity)
        return opened

    return [Subject(path, path, None, partial(agent, path)) for path in paths]


class UntrustedCode(UserError):
    """People download run folders, so a file that one names runs only if this command line names it too."""

    def __init__(self, run: Path, flag: str, file: str) -> None:
        super().__init__(
            f"The episodes of {run} need the code in {file}. If you trust it, add {shlex.join([flag, file])}"
        )


class Origin(NamedTuple):
    """Where the episodes come from: files that are read in some way, or the environment of a GRPO run."""

    paths: list[str]  # none, for the built-in demonstrations
    reading: Reading
    tools: str | None = None
    played: Path | None = None  # that run
    env: str | None = None


def origin_of(
    names: Sequence[str], data: Paths, reading: Reading, tools: str | None = None, env: str | None = None
) -> Origin:
    """Without `data`, it is the first run's, with its validation data."""
    reading = Reading(**{field.name: getattr(reading, field.name) for field in fields(Reading)})
    runs = [run for name in names if (run := run_of(name))]
    if data or not runs:
        return Origin([path for path, _ in files_of(data)], reading, tools)
    run = read_json(runs[0] / "run.json")["settings"]
    if "env" in run:
        if not env and run["env"] not in BUILT_IN:
            raise UntrustedCode(runs[0], "--env", run["env"])
        return Origin([], reading, tools, runs[0], env or run["env"])
    if run.get("reader") and not reading.reader:
        raise UntrustedCode(runs[0], "--reader", run["reader"])
    given = {name: value or run.get(name) for name, value in asdict(reading).items()}
    paths = [path for path, _ in files_of(run["data"])]
    if run.get("eval_data"):
        paths = [*(paths or [str(DEMONSTRATIONS)]), *(path for path, _ in files_of(run["eval_data"]))]
    if lost := [path for path in paths if not Path(path).exists()]:
        raise UserError(f"The run's data is no longer at {lost[0]}. Give its place with --data.")
    return Origin(paths, Reading(**{name: value for name, value in given.items() if value}), tools or run.get("tools"))


def run_of(name: str) -> Path | None:
    """The run that this folder is, or is a checkpoint of."""
    folder = Path(name).absolute()
    folder = folder.parent if folder in checkpoints(folder.parent) else folder
    return folder if (folder / "run.json").is_file() else None


def excluded_by(names: Sequence[str]) -> frozenset[str]:
    """The tools that these runs were told to leave alone."""
    settings = [read_json(run / "run.json")["settings"] for run in map(run_of, names) if run]
    return tool_names([one.get("exclude") or "" for one in settings])


def starting_model(names: Sequence[str]) -> str | None:
    """The first checkpoint of the first run among these, if it is from before training."""
    starts = (run / "step-000000" for run in map(run_of, names) if run)
    return next((os.path.relpath(start) for start in starts if start.is_dir()), None)


def find_episodes(names: Sequence[str], data: Paths, reading: Reading, count: int) -> Found:
    return read_origin(origin_of(names, data, reading), count)


def read_origin(origin: Origin, count: int) -> Found:
    if origin.played and origin.env:
        run = read_json(origin.played / "run.json")["settings"]
        return _played_episodes(origin.played, origin.env, run["split"], count)
    by_file = read_files(origin.paths or [str(DEMONSTRATIONS)], origin.reading)
    episodes = [episode for in_file in by_file for episode in in_file]
    kinds, held_out = {goal(episode.task)[:2] for episode in episodes}, []
    if any(domain == "alfworld" for domain, _ in kinds):  # only the types that this data does hold out
        held_out = [task for task in read_pool(str(HELD_OUT_TASKS)) if goal(task)[:2] not in kinds]
    names = " and ".join(Path(path).name for path in origin.paths)
    return episodes, held_out, names or "the built-in ALFWorld demonstrations"


def trained_on(subjects: Iterable[Subject]) -> Trained:
    """By the runs behind these models, back to their first starting model. Whatever lists no training is unchecked."""
    runs, unchecked = set[Path](), set[str]()
    for subject in subjects:
        behind = runs_behind(str(Path(subject.name).resolve()))
        runs.update(behind)
        unchecked.update(run.name for run in behind if not (run / SWAPS).exists())
        start = Path(list(behind.values())[-1]["model"] if behind else subject.name)
        was_tuned = (start / NOTE).exists() or (start / "adapter_config.json").exists()
        if not behind or was_tuned or (start.is_absolute() and not start.exists()):
            unchecked.add(start.name)
    return Trained(runs, sorted(unchecked))


def _played_episodes(run: Path, env: str, split: str, count: int) -> Found:
    """The games that the environment's expert wins or, if it has none, the run's own winning rollouts."""
    with Environments(Playing(env=env, workers=1)) as environments:
        games = environments.games(split)[:count]
        held_out = [game.task for game in environments.games("ood")]
        try:
            played = progress(environments.play(map(Rollout, games), environments.expert), "expert", len(games))
            episodes = [rollout.episode() for rollout in played if rollout.success]
        except NoExpert:
            return _winning_rollouts(run / "rollouts.jsonl"), held_out, f"the winning rollouts of {run.name}"
    if not episodes:
        raise UserError(f"The expert of {env} won no game. Give episodes with --data.")
    return episodes, held_out, f"the expert of {Path(env).name}"


def _winning_rollouts(path: Path) -> list[Episode]:
    won = {place for place, record in read_records(str(path)) if record.get("success")} if path.is_file() else set()
    if not won:
        raise UserError(f"The environment has no expert, and {path} has no winning rollout. Give episodes with --data.")
    return [episode for episode in read_episodes(path, skip_bad=True) if episode.name in won]

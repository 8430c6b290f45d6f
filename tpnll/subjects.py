"""Who is diagnosed, and on which episodes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tpnll import models
from tpnll.agents import Agent, LocalAgent, Store
from tpnll.cli import UserError, flag, progress, refuse_idle, say
from tpnll.endpoints import Remote, endpoint_agent, file_agent
from tpnll.envs import DEMONSTRATIONS, HELD_OUT_TASKS
from tpnll.episodes import Episode, Message, Step, agent_turn
from tpnll.formats import tool_schemas
from tpnll.perturb import goal
from tpnll.perturbations import read_pool
from tpnll.probes import Probing, Question, with_tools
from tpnll.prompts import Style
from tpnll.records import read_records
from tpnll.replies import Judge
from tpnll.rollouts import Environments, Playing, Rollout
from tpnll.trajectories import read_episodes


@dataclass(frozen=True)
class Subjects(Remote, Probing):
    models: tuple[str, ...] = flag((), "runs, model folders, LoRA adapters or Hub names", positional=True)
    data: str | None = flag(None, "a file or folder of episodes (default: the first run's, else the built-in ones)")
    task_pattern: str | None = flag(None, "a regular expression whose group is the task")
    skip_bad: bool = flag(False, "go on past broken records, and list them")
    tools: str | None = flag(None, "a file of tool schemas, for a log that lacks them")
    judge: str | None = flag(None, "a model that decides whether a reply asks, and whether prose acts alike")
    judge_url: str | None = flag(None, "the judge's endpoint (default: --base-url, else it runs here)")


class Subject(NamedTuple):
    run: str
    name: str
    step: int | None
    open: Callable[[], Agent]


def subjects(settings: Subjects) -> list[Subject]:
    """Each checkpoint of each run, oldest first; then the remote agents."""
    found = []

    def local(name: str) -> Agent:
        return LocalAgent(models.locate(name, settings))

    for name in dict.fromkeys(name.rstrip("/") or name for name in settings.models):
        if (Path(name) / "run.json").is_file():
            if not (paths := models.checkpoints(Path(name))):
                raise UserError(f"The run {name} has no checkpoint yet. Finish it with --resume.")
            found += [Subject(name, str(path), int(path.name[5:]), partial(local, str(path))) for path in paths]
        else:
            models.locate(name, settings)  # a misspelt name is a mistake, not a damaged checkpoint
            found.append(Subject(name, name, None, partial(local, name)))
    if bool(settings.base_url) != bool(settings.model):
        raise UserError("--base-url and --model go together. Name a model on this machine without a flag.")
    if not settings.base_url:
        refuse_idle(settings, ["header", "extra_body"], "without --base-url")
    if not settings.judge:
        refuse_idle(settings, ["judge_url"], "without --judge")
    if not settings.models:
        refuse_idle(settings, ["chat_template", "template_kwargs"], "without a model on this machine")
    style = models.given_style(Style(), settings)
    if url := settings.base_url:
        name = str(settings.model)
        found.append(Subject(name, name, None, partial(endpoint_agent, url, name, style, settings)))
    if path := settings.agent:
        found.append(Subject(path, path, None, partial(file_agent, path, style, settings)))
    if not found:
        raise UserError("Name what to diagnose: a run or a model, --base-url with --model, or --agent FILE.py.")
    return found


def episodes_for(settings: Subjects, count: int) -> tuple[list[Episode], list[str], str]:
    """The episodes, the held-out tasks, and where they come from. A GRPO run has its environment's expert play."""
    run: dict[str, Any] = {}
    if not settings.data:
        files = [path for name in settings.models if (path := Path(name) / "run.json").is_file()]
        run = models.read_json(files[0])["settings"] if files else {}
    held_out: list[str] = []
    if "env" in run:
        with Environments(Playing(env=run["env"], workers=1)) as environments:
            games = environments.games(run["split"])[:count]
            held_out = [game.task for game in environments.games("ood")]
            played = progress(environments.play(map(Rollout, games), environments.expert), "expert", len(games))
            episodes = [rollout.episode() for rollout in played if rollout.success]
        if not episodes:
            raise UserError(f"The expert of {run['env']} won no game. Give episodes with --data.")
        origin = f"the expert of {Path(run['env']).name}"
    else:
        data = settings.data or run.get("data")
        pattern, skip_bad = settings.task_pattern or run.get("task_pattern"), settings.skip_bad or run.get("skip_bad")
        if data and not settings.data and not Path(data).exists():
            raise UserError(f"The run's data is no longer at {data}. Give its place with --data.")
        episodes = read_episodes(data or str(DEMONSTRATIONS), pattern, bool(skip_bad))
        origin = Path(data).name if data else "the built-in ALFWorld demonstrations"
        kinds = {goal(episode.task)[:2] for episode in episodes}
        if any(domain == "alfworld" for domain, _ in kinds):  # only the types that this data does hold out
            held_out = [task for task in read_pool(str(HELD_OUT_TASKS)) if goal(task)[:2] not in kinds]
    tools = _tools(settings.tools) if settings.tools else ()
    return with_tools(episodes, tools), read_pool(settings.held_out) if settings.held_out else held_out, origin


def _tools(path: str) -> tuple[dict[str, Any], ...]:
    records = [record for _, record in read_records(path)]
    if len(records) == 1 and isinstance(records[0], dict) and "tools" in records[0]:
        records = records[0]["tools"]
    try:
        return tool_schemas(records)
    except ValueError as error:
        raise UserError(f"{path}: {error}") from error


def judge_for(settings: Subjects, folder: Path) -> Judge | None:
    if not settings.judge:
        return None
    url = settings.judge_url or settings.base_url
    remote = settings if url == settings.base_url else Remote()  # headers and fields are meant for their own endpoint
    agent = (
        endpoint_agent(url, settings.judge, Style(), remote)
        if url
        else LocalAgent(models.locate(settings.judge, Remote()))
    )
    store = Store(agent, folder)

    def judge(text: str) -> bool | None:
        question = Question(Step((Message("user", text), agent_turn("")), 1))
        store.fill([question])
        word = agent_turn(store.answers[question.key].get("content", "")).action.casefold().lstrip("*\"' ")
        return True if word.startswith("yes") else False if word.startswith("no") else None

    say(f"{settings.judge} judges replies in prose, with up to two more requests for each.")
    return judge

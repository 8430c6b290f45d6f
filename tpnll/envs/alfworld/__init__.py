"""ALFWorld (Shridhar et al., 2021) on its own engine: the official games at ALFWORLD_DATA, or else generated ones."""

import json
import os
import random
import re
import sys
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from tpnll.cli import UserError, need
from tpnll.envs import Game, Observation
from tpnll.envs.alfworld.games import GAMES, KINDS, LAMP, TASK_TYPES, game_file, generate, search_order
from tpnll.grammars import APPLIANCES, goal

FOLDERS = {"train": ("train",), "test": ("valid_unseen",), "ood": ("valid_seen", "valid_unseen")}


class Env:
    instructions = (
        "You are a household robot. Commands: go to R, open R, take O from R, move O to R, "
        "clean O with R, heat O with R, cool O with R, use O."
    )

    def __init__(self) -> None:
        self.official = official_folder()
        self.max_steps = 50 if self.official else 20  # a generated room has only a few places to look

    def describe(self) -> str:
        if self.official:
            return f"official ALFWorld games from {self.official}"
        return "generated ALFWorld games, much easier than the official ones (set ALFWORLD_DATA to play those)"

    def games(self, split: str) -> list[Game]:
        if split not in KINDS:
            raise UserError(f"ALFWorld has no split {split!r}; choose from {', '.join(KINDS)}.")
        if self.official:
            return official_games(self.official, split)
        worlds = (generate(split, number) for number in range(GAMES[split]))
        return [Game(f"generated/{split}/{number}", world.task, world.kind) for number, world in enumerate(worlds)]

    @cached_property
    def engine(self) -> Any:
        """One for all games, because each holds a 32 MB copy of the planner on disk until the process ends."""
        pddl = need("textworld.envs.pddl.pddl", "alfworld")
        speed_up()
        return need("alfworld.agents.environment.alfred_tw_env", "alfworld").AlfredDemangler(pddl.PddlEnv())

    def game_file(self, game: Game) -> dict[str, Any]:
        if generated := re.fullmatch(r"generated/(\w+)/(\d+)", game.id):
            return game_file(generate(generated[1], int(generated[2])))
        if not self.official:
            raise UserError(f"{game.id} is not a generated game; set ALFWORLD_DATA to the folder of official games.")
        return read_game(self.official / game.id / "game.tw-pddl")

    def reset(self, game: Game) -> Observation:
        file = self.game_file(game)
        need("mementos.core", "alfworld")._memento_cache.clear()  # or the engine keeps the facts of every game for ever
        argv = sys.argv  # the planner overwrites it
        try:
            self.engine.load(file)
            state = self.engine.reset()
        finally:
            sys.argv = argv
        observation = self.observe(state, valid=True)
        self.searcher = Expert(game.task, observation.admissible)
        return observation

    def step(self, action: str) -> Observation:
        action = canonical(action)
        valid = action in self.commands
        state, _, _ = self.engine.step(self.commands.get(action, action))
        if valid:
            self.searcher.observe(action, state.feedback)
        return self.observe(state, valid)

    def observe(self, state: Any, valid: bool) -> Observation:
        self.commands = {canonical(command): command for command in state.admissible_commands}
        text = state.feedback.removeprefix("-= Welcome to TextWorld, ALFRED! =-").strip()
        return Observation(text, sorted(self.commands), valid, float(state.won), bool(state.won))

    def expert(self) -> str:
        return self.searcher.act(list(self.commands))


@cache
def speed_up() -> None:
    """Spare the engine its repeated work. This reaches into private code, hence the pinned versions."""
    planner, textgen = need("fast_downward", "alfworld"), need("textworld.envs.pddl.textgen", "alfworld")
    # It translates each game four times: to load and to reset, each also for a plan that nobody asks for.
    translate = lru_cache(1)(planner.pddl2sas)
    planner.pddl2sas = lambda domain, problem, **_: translate(domain, problem)
    # For every admissible command it parses the template again, and copies in depth names that never change.
    textgen._parse_and_convert = lru_cache(256)(textgen._parse_and_convert)
    textgen.copy_context = lambda context: context | {key: dict(context[key]) for key in ("variables", "mapping")}


def canonical(command: str) -> str:
    """Fold case and spaces, and say the older `put X in/on Y` as `move X to Y`."""
    return re.sub(r"^put (.+) (?:in/on|in|on) (.+)$", r"move \1 to \2", " ".join(command.lower().split()))


def official_folder() -> Path | None:
    """The official games that the user chose with ALFWORLD_DATA, if any."""
    chosen = os.environ.get("ALFWORLD_DATA")
    if not chosen:  # importing alfworld sets the variable, and a child process would take that for a choice
        os.environ.pop("ALFWORLD_DATA", None)
        need("alfworld", "alfworld")
        os.environ.pop("ALFWORLD_DATA", None)
        return None
    folder = Path(chosen).expanduser().absolute()
    if any(folder.glob("json_2.1.1/*/*/*/game.tw-pddl")):
        return folder / "json_2.1.1"
    if folder == Path.home() / ".cache/alfworld":  # what an earlier import has set
        return None
    raise UserError(
        f"ALFWORLD_DATA is {chosen}, which holds no games. Fetch them there with `alfworld-download`, "
        "or `unset ALFWORLD_DATA` to play generated games."
    )


def read_game(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}. Fetch it again with `alfworld-download --force`.") from error


def official_games(root: Path, split: str) -> list[Game]:
    """Like ALFWorld's own loader, this leaves out games that need slicing or are marked unsolvable."""
    games = []
    for folder in FOLDERS[split]:
        for kind in KINDS[split]:
            for path in sorted(root.glob(f"{folder}/{TASK_TYPES[kind]}-*/*/game.tw-pddl")):
                id_, file = path.parent.relative_to(root).as_posix(), read_game(path)
                if file.get("solvable") and "Sliced" not in id_:
                    games.append(Game(id_, re.findall(r'Your task is to: (.*?)"', file["grammar"])[0], kind))
    if not games:
        raise UserError(f"{root} holds no {split} games. Fetch them with `alfworld-download`.")
    random.Random(0).shuffle(games)
    return games


class Expert:
    """Plays from the task and the observations alone, so its demonstrations teach search."""

    def __init__(self, task: str, admissible: Sequence[str]) -> None:
        parsed = goal(task)
        self.kind, slots = parsed.kind, dict(parsed.slots)
        self.target, self.place = slots.get("object", ""), f"{slots.get('place')} 1"
        self.receptacles = [command.removeprefix("go to ") for command in admissible if command.startswith("go to ")]
        self.seen: dict[str, list[str]] = {}  # what lies in each receptacle that it has looked into
        self.treated: set[str] = set()  # cleaned, heated or cooled, as the task asks
        self.held = ""

    def observe(self, action: str, text: str) -> None:
        """Remember what an action that was carried out has shown or changed."""
        verb, names = action.split()[0], re.findall(r"\w+ \d+", action)
        if verb in ("go", "open", "examine") and "you see" in text:
            self.seen[names[0]] = re.findall(r"\w+ \d+", text.partition("you see")[2])
        elif verb == "take":
            self.held = names[0]
            self.seen[names[1]] = [thing for thing in self.seen.get(names[1], []) if thing != self.held]
        elif verb == "move":
            self.held = ""
            self.seen.setdefault(names[1], []).append(names[0])
        elif verb == self.kind and verb in APPLIANCES:
            self.treated.add(names[0])

    def act(self, admissible: Sequence[str]) -> str:
        """The next step of the plan if it can be done from here, or else the way to where it can."""
        if self.kind not in TASK_TYPES:
            raise UserError("the expert reads only ALFWorld's own task wordings; play this game with another policy.")
        receptacle, action = self.plan()
        # Receptacles may share a spot. There is no going from one to the other, so `examine` shows what it holds.
        wanted = (action, f"go to {receptacle}", f"open {receptacle}", f"examine {receptacle}")
        return next((command for command in wanted if command in admissible), "look")

    def plan(self) -> tuple[str, str]:
        """Where to be next, and what to do there."""
        if not self.held:
            return self.find(self.target, "take {thing} from {receptacle}")
        if self.kind == "look":
            return self.find(LAMP, "use {thing}")
        if self.kind in APPLIANCES and self.held not in self.treated:
            appliance = f"{APPLIANCES[self.kind]} 1"
            return appliance, f"{self.kind} {self.held} with {appliance}"
        return self.place, f"move {self.held} to {self.place}"

    def find(self, type_: str, action: str) -> tuple[str, str]:
        """The action on such a thing if one has been seen, or else the next receptacle to look into."""
        delivered = self.seen.get(self.place, []) if self.kind == "two" else []
        for receptacle, things in self.seen.items():
            for thing in things:
                if thing.split()[0] == type_ and thing not in delivered:
                    return receptacle, action.format(thing=thing, receptacle=receptacle)
        return next((name for name in search_order(self.receptacles, type_) if name not in self.seen), ""), ""

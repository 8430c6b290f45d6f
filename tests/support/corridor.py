"""An environment of uneven episodes that repeats its task, and fails on request. Also runs a script in this process."""

import json
import os
import subprocess
import time
from pathlib import Path

from support import ROOT
from support.jobs import parse

from tpnll.envs import Game, Observation

FILE, DOORS = __file__, str(ROOT / "examples/doors.py")
THINGS = ["egg", "apple", "mug", "potato", "plate"]


class Env:
    """CORRIDOR_FAULTS is JSON, from a game to its fault. CORRIDOR_PIDS lists each process, and a child of it."""

    instructions = "Be a robot."
    max_steps = 4

    def __init__(self):
        self.faults = json.loads(os.environ.get("CORRIDOR_FAULTS", "{}"))
        if path := os.environ.get("CORRIDOR_PIDS"):
            with open(path, "a") as file:
                print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, file=file)

    def games(self, split):
        kinds = ["even", "odd"]
        return [Game(str(i), f"heat some {thing} and put it in shelf.", kinds[i % 2]) for i, thing in enumerate(THINGS)]

    def reset(self, game):
        self.game, self.left = game, 2 + int(game.id) % 3
        if self.faults.get(game.id) == "reset":
            raise RuntimeError("no such room")
        return Observation("You are in the middle of a room. " * (1 + int(game.id) % 2), ["walk", "look"])

    def step(self, action):
        match self.faults.get(self.game.id):
            case "raise":
                raise RuntimeError("the floor gave way")
            case "die":
                os._exit(1)
            case "hang":
                print("hanging", flush=True)
                time.sleep(600)
        self.left -= 1
        score = 0.25 if self.faults.get(self.game.id) == "lose" else float(action == "walk")
        text = f"You see {self.left} tables after {len(action)} feet. Remember: {self.game.task}"
        return Observation(
            text, ["walk", f"open {self.left}"], action == "walk", score * (not self.left), not self.left
        )

    def expert(self):
        return "walk"


def run(script, *flags):
    return script.main(parse(script.Settings, None, [str(flag) for flag in flags]))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]

"""Generated ALFWorld games. The tuned type is to heat, the named one to cool, and the unnamed one to clean."""

import random
from dataclasses import replace
from functools import cache

from tpnll.envs import Game, alfworld
from tpnll.envs.alfworld.games import World, furnish, game_file, rules
from tpnll.grammars import goal
from tpnll.swaps.slots import rewrite

GAMES = 400
GENERAL = ("heat", "cool", "clean", "place", "heat", "cool", "clean", "look", "heat", "cool", "clean", "two")
RETYPED = {"swapped": ("train", "cool"), "named": ("test", "cool"), "unnamed": ("test", "clean")}


@cache
def world(split: str, number: int) -> World:
    if split in RETYPED:
        source, kind = RETYPED[split]
        heated = world(source, number)
        return replace(heated, kind=kind, task=rewrite(heated.task, goal(heated.task)._replace(kind=kind)))
    rng = random.Random(f"study {split} {number}")
    kind = GENERAL[number % len(GENERAL)] if split == "general" else "heat"
    while True:
        room = rng.choice((0, 200, 300, 400)) + (rng.randint(1, 6) if split == "test" else rng.randint(7, 30))
        drawn = furnish(room, kind, rng)
        if drawn and (split != "test" or drawn.target in rules()["cleanable"]):
            return drawn


class Env(alfworld.Env):
    def __init__(self) -> None:
        self.official = None
        self.max_steps = 12  # the expert never needs more

    def games(self, split: str) -> list[Game]:
        worlds = (world(split, number) for number in range(GAMES))
        return [Game(f"{split}/{number}", one.task, one.kind) for number, one in enumerate(worlds)]

    def game_file(self, game: Game) -> dict[str, str]:
        split, number = game.id.split("/")
        return game_file(world(split, int(number)))

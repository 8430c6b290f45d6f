"""Short ScienceWorld games. The tuned type finds the longest-lived animal, and the named one the shortest-lived."""

import random
from functools import cache

from tpnll.envs import Game, scienceworld

TUNED, NAMED = "lifespan-longest-lived", "lifespan-shortest-lived"
VARIATIONS = random.Random(0).sample(range(125), 125)  # the simulator's own split keeps some animals out of training
WORLDS = {"general": VARIATIONS[:45], "train": VARIATIONS[45:61], "test": VARIATIONS[61:]}
SPLITS = {
    "general": ("general", (TUNED, NAMED)),
    "train": ("train", (TUNED,)),
    "swapped": ("train", (NAMED,)),
    "test": ("test", (TUNED,)),
    "named": ("test", (NAMED,)),
}


class Env(scienceworld.Env):
    max_steps = 5

    @cache  # noqa: B019 (an environment lasts as long as its process)
    def task(self, kind: str) -> str:
        self.load(f"{kind}/0")
        return self.server.getTaskDescription()

    def games(self, split: str) -> list[Game]:
        worlds, kinds = SPLITS.get(split, ("test", ()))
        return [Game(f"{kind}/{number}", self.task(kind), kind) for number in WORLDS[worlds] for kind in kinds]

    def expert(self) -> str:
        """The gold path walks, and then names an animal that it has not seen. This teleports, and looks first."""
        super().expert()
        assert self.gold
        focus = next(action for action in self.gold if action.startswith("focus on"))
        return ["teleport to outside", "look around", focus][len(self.actions)]

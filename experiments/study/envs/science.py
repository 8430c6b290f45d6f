"""Short ScienceWorld games that end at the first focus. The tuned type finds an animal, the named one a lifeless thing.

The longest-lived against the shortest-lived animal would be a closer pair, but a generalist of this size chooses the
same animal for both, and so has nothing to forget.
"""

import random
from dataclasses import replace
from functools import cache

from tpnll.envs import Game, Observation, scienceworld

TUNED, NAMED = "find-animal", "find-non-living-thing"
VARIATIONS = random.Random(0).sample(range(300), 125)  # the simulator's own split keeps some animals out of training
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
    def game_of(self, kind: str, number: int) -> Game:
        self.load(f"{kind}/{number}")
        return Game(f"{kind}/{number}", self.server.getTaskDescription(), kind)

    def games(self, split: str) -> list[Game]:
        worlds, kinds = SPLITS.get(split, ("test", ()))
        return [self.game_of(kind, number) for number in WORLDS[worlds] for kind in kinds]

    def observe(self, text: str) -> Observation:
        """The simulator ends a game at a wrong focus. Here a right one wins it."""
        seen = super().observe(text)
        has_won = text.startswith("You focus on") and not seen.done
        return replace(seen, score=float(has_won), done=has_won or seen.done)

    def expert(self) -> str:
        """The gold path walks, and then names a thing that it has not seen. This teleports, and looks first."""
        super().expert()
        assert self.gold
        animal = next(action for action in self.gold if action.startswith("focus on"))
        focus = animal if self.game.kind == TUNED else "focus on axe"
        return ["teleport to outside", "look around", focus][len(self.actions)]

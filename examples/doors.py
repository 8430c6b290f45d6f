"""A whole environment: python play.py --env examples/doors.py"""

from tpnll.envs import Game, Observation

COLOURS = {"train": ["red", "blue"], "test": ["red", "blue"], "ood": ["green"]}
ACTIONS = ["open red", "open blue", "open green"]


class Env:
    instructions = "You stand before three doors."
    max_steps = 3

    def games(self, split: str) -> list[Game]:
        return [Game(f"{split}/{colour}", f"leave by the {colour} door.", kind=colour) for colour in COLOURS[split]]

    def reset(self, game: Game) -> Observation:
        self.colour = game.kind
        return Observation("One door is red, one blue and one green.", ACTIONS)

    def step(self, action: str) -> Observation:
        if action not in ACTIONS:
            return Observation("Nothing happens.", ACTIONS, valid=False)
        return Observation("You are outside.", score=float(action == self.expert()), done=True)

    def expert(self) -> str:
        return f"open {self.colour}"

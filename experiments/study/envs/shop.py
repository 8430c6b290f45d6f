"""Short WebShop games. The tuned type asks for a product in any option, and the named one for a certain option.

The products are those with short lists of options, and a page shows three results.
"""

import random
import re
from dataclasses import replace

from tpnll.envs import Game, webshop
from tpnll.envs.webshop.goals import ShoppingGoal

MOST_OPTIONS = 20
SPLITS = {
    "general": (slice(0, 32), ("any", "option")),
    "train": (slice(0, 32), ("any",)),
    "swapped": (slice(0, 32), ("option",)),
    "test": (slice(32, None), ("any",)),
    "named": (slice(32, None), ("option",)),
}


def query(goal: ShoppingGoal) -> str:
    """Without the option, so that both types search alike."""
    return " ".join(dict.fromkeys(re.findall(r"[\w']+", (goal.product.request or "").removeprefix("Find me "))))


class Env(webshop.Env):
    max_steps, page_size = 6, 3

    def __init__(self) -> None:
        super().__init__()
        drawn = random.Random(0).sample(list(self.goals.values()), len(self.goals))
        by_product = {goal.product.asin: goal for goal in drawn}
        suitable = [by_product[asin] for asin in sorted(by_product) if self.suits(by_product[asin])]
        self.asins, self.goals = [goal.product.asin for goal in suitable], {}
        for goal in suitable:
            name = min(goal.options)
            self.goals[f"option/{goal.product.asin}"] = replace(goal, options={name: goal.options[name]})
            self.goals[f"any/{goal.product.asin}"] = replace(goal, options={})

    def suits(self, goal: ShoppingGoal) -> bool:
        is_short = 1 < sum(map(len, goal.product.options.values())) <= MOST_OPTIONS
        return is_short and goal.product in self.search(query(goal).lower())[: self.page_size]

    def describe(self) -> str:
        return f"WebShop, with goals for {len(self.asins)} products"

    def games(self, split: str) -> list[Game]:
        part, kinds = SPLITS.get(split, (slice(0), ()))
        ids = [(f"{kind}/{asin}", kind) for asin in self.asins[part] for kind in kinds]
        return [Game(id_, self.goals[id_].task, kind) for id_, kind in ids]

    def expert(self) -> str:
        """It knows the goal's product, which is on the first page."""
        if self.hits is None:
            return f"search[{query(self.goal)}]"
        if not self.item:
            return f"click[{self.goal.product.asin.lower()}]"
        unchosen = [value for value in self.goal.options.values() if value not in self.chosen.values()]
        return f"click[{unchosen[0] if unchosen else 'buy now'}]"

"""WebShop (Yao et al., 2022): the official pages as text, over the official products in the folder WEBSHOP_DATA."""

import os
import random
import re
from collections.abc import Generator
from itertools import zip_longest
from pathlib import Path

from jinja2.utils import htmlsafe_json_dumps

from tpnll import cli
from tpnll.envs import Game, Observation
from tpnll.envs.webshop.expert import shop
from tpnll.envs.webshop.goals import goals_for, reward
from tpnll.envs.webshop.products import DOWNLOAD, Product, Search, read_products

HELD_OUT = ("electronics", "grocery")
TEST_SHARE = 0.2
SEP = " [SEP] "
RECEIPT = (
    "Thank you for shopping with us!|Your code:|None|(Paste it in your MTurk interface.)|Purchased|asin|{asin}|options|"
    "{options}|attrs|None|category|None|query|None|product category|None|Target|asin|options|attrs|price upper|"
    "instuction text|category|product category|query|Goal|None|Reward|Your score (min 0.0, max 1.0)|{score}|"
    "Reward Details|None"
).replace("|", SEP)


def split_of(product: Product) -> str:
    """All of a product's goals share a split. The official split is by goal, and leaks nearly every test product."""
    if product.category in HELD_OUT:
        return "ood"
    return "test" if random.Random(f"split {product.asin}").random() < TEST_SHARE else "train"


class Env:
    instructions = (
        "You shop on a website. Find the product that the instruction asks for, choose its options and buy it. "
        "The actions are search[words] and click[label]; click[buy now] ends the episode."
    )
    max_steps = 15
    page_size = 10

    def __init__(self) -> None:
        if not (folder := os.environ.get("WEBSHOP_DATA")):
            raise cli.UserError(f"WEBSHOP_DATA must name the folder of WebShop's files. Get them: {DOWNLOAD}")
        self.products = read_products(Path(folder).expanduser())
        self.search = Search(self.products.values())
        every = {f"{asin}/{n}": goal for asin, item in self.products.items() for n, goal in enumerate(goals_for(item))}
        self.goals = {key: goal for key, goal in every.items() if goal.winnable}
        self.left_out = len(every) - len(self.goals)

    def describe(self) -> str:
        return (
            f"WebShop, {len(self.products)} products and {len(self.goals)} goals, "
            f"without {self.left_out} whose right purchase the official reward scores below 1"
        )

    def games(self, split: str) -> list[Game]:
        """Products take turns, because one shirt can have hundreds of goals."""
        games: dict[str, list[Game]] = {}
        for key, goal in random.Random(0).sample(list(self.goals.items()), len(self.goals)):
            games.setdefault(goal.product.asin, []).append(Game(key, goal.task, goal.product.category))
        asins = [asin for asin in sorted(games) if split_of(self.products[asin]) == split]
        random.Random(0).shuffle(asins)
        return [game for turn in zip_longest(*(games[asin] for asin in asins)) for game in turn if game]

    def reset(self, game: Game) -> Observation:
        self.task, self.goal = game.task, self.goals[game.id]
        self.plan: Generator[str, list[str], None] | None = None
        self.advice = ""
        self.show(None)
        return self.observe()

    def show(self, hits: list[Product] | None, page: int = 1) -> None:
        """Go to a page of results, or to the start page if there was no search."""
        self.hits, self.page = hits, page
        self.item: Product | None = None
        self.tab: str | None = None
        self.chosen: dict[str, str] = {}

    def step(self, action: str) -> Observation:
        command = re.fullmatch(r"(search|click)\[(.+)\]", action.strip(), re.DOTALL)
        verb, label = (command[1], command[2].lower()) if command else ("", "")
        valid = verb == "search" or (verb == "click" and label != "search" and label in self.render()[1])
        if verb == "search":
            self.show(self.search(label))
        elif valid and label == "buy now" and self.item:
            score = reward(self.goal, self.item, self.chosen.values())
            options = htmlsafe_json_dumps(self.chosen, sort_keys=True)
            return Observation(RECEIPT.format(asin=self.item.asin, options=options, score=score), [], True, score, True)
        elif valid:
            self.click(label)
        if self.plan and action == self.advice:
            self.advice = self.plan.send(self.render()[0])
        else:
            self.plan = None  # someone else has acted, so the expert starts over
        return self.observe(valid)

    def click(self, label: str) -> None:
        if label == "back to search":
            self.show(None)
        elif self.tab:  # its only other button leads back
            self.tab = None
        elif label == "< prev":
            self.show(self.hits, self.page if self.item else self.page - 1)
        elif label == "next >":
            self.page += 1
        elif not self.item:
            self.item = self.products[label.upper()]
        elif names := [name for name, values in self.item.options.items() if label in values]:
            self.chosen[names[-1]] = label
        else:
            self.tab = label

    def render(self) -> tuple[list[str], list[str]]:
        """The current page's fields, and the labels that can be clicked."""
        if self.hits is None:
            return ["WebShop", "Instruction:", self.task, "Search"], ["search"]
        if not self.item:
            shown = self.hits[(self.page - 1) * self.page_size : self.page * self.page_size]
            buttons = ["< Prev", "Next >"] if self.page > 1 else ["Next >"]
            fields = [f"Page {self.page} (Total results: {len(self.hits)})", *buttons]
            fields += [field for hit in shown for field in (hit.asin, hit.title, hit.price_tag)]
            labels = buttons + [hit.asin for hit in shown]
        elif self.tab:
            texts = {"description": [self.item.description], "features": self.item.features, "reviews": []}
            fields, labels = ["< Prev", *texts[self.tab]], ["< Prev"]
        else:
            buttons = ["Description", "Features", "Reviews", "Buy Now"]
            fields = ["< Prev", *(field for name, values in self.item.options.items() for field in (name, *values))]
            fields += [self.item.title, f"Price: {self.item.price_tag}", "Rating: N.A.", *buttons]
            labels = ["< Prev", *buttons, *(value for values in self.item.options.values() for value in values)]
        fields = [field.strip() for field in ("Instruction:", self.task, "Back to Search", *fields) if field]
        return fields, list(dict.fromkeys(label.lower() for label in ("Back to Search", *labels)))

    def observe(self, valid: bool = True) -> Observation:
        fields, labels = self.render()
        admissible = ["search[<words>]"] if self.hits is None else [f"click[{label}]" for label in labels]
        return Observation(SEP.join(fields), admissible, valid)

    def expert(self) -> str:
        if not self.plan:
            self.plan = shop(self.task, self.max_steps)
            self.advice = next(self.plan)
        return self.advice

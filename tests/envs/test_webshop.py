import copy
import gzip
import json
import re
from dataclasses import replace

import pytest

from tpnll.cli import UserError
from tpnll.envs import Game, webshop
from tpnll.envs.webshop.goals import COLOURS, ShoppingGoal


def open_shop(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WEBSHOP_DATA", str(folder))
        return webshop.Env()


def expert_score(env, game):
    env.reset(game)
    for _ in range(env.max_steps):
        seen = env.step(env.expert())
        assert seen.valid
        if seen.done:
            return seen.score
    pytest.fail(f"the expert bought nothing in {game.id}")


@pytest.fixture(scope="module")
def official(data, tmp_path_factory):
    """The shop as users have it, with the two downloaded files alone."""
    folder = tmp_path_factory.mktemp("webshop")
    for name in ("items_shuffle_1000.json", "items_ins_v2_1000.json"):
        (folder / name).symlink_to((data / "webshop" / name).resolve())
    return open_shop(folder)


@pytest.fixture
def stall(tmp_path):
    """Three mugs in the official format, so that the shop is played where the real files are absent too."""

    def mug(asin, title, feature, pricing, colours):
        return {
            "asin": asin,
            "name": title,
            "full_description": "Holds tea.",
            "small_description": [feature],
            "pricing": pricing,
            "customization_options": {"Color": [{"value": colour} for colour in colours], "Size": None},
            "category": "grocery",
            "product_category": "Kitchen › Cups › Mugs",
            "query": "mugs",
        }

    items = [
        mug("B1", "Tea Mugs, Dishwasher Mug", "Wash by hand", "$12.00", ["Red", "Blue"]),
        mug("B2", "Big Tea Mug", "Dishwasher safe", "$11.00 - $14.50", ["Red", "Matte/Glossy", "Titanium"]),
        mug("B3", "Golden Mug", "Heavy", "$1,200.00", ["Red"]),
        mug("B3", "A repeated mug", "", "", []),
        mug("nan", "A broken record", "", "", []),
    ]
    labels = {"B2": {"instruction": "Find me mugs with dishwasher safe", "instruction_attributes": ["dishwasher safe"]}}
    (tmp_path / "items_shuffle_1000.json").write_text(json.dumps(items))
    (tmp_path / "items_ins_v2_1000.json").write_text(json.dumps(labels))
    return open_shop(tmp_path)


def red_mug(stall):
    return next(game for game in stall.games("ood") if "color: red" in game.task)


def test_products_and_goals(stall):
    assert [product.price_tag for product in stall.products.values()] == ["$12.0", "$11.0 to $14.5", "$1200.0"]
    wording = r"Find me mugs with dishwasher safe with color: (.+), and price lower than [345]0\.00 dollars"
    assert {re.fullmatch(wording, game.task)[1] for game in stall.games("ood")} == {"red", "matte | glossy"}
    assert "without 1 " in stall.describe()


@pytest.mark.parametrize(
    ("clicks", "score"),
    [
        ("B2, Red", 1),
        ("b2, red, features, < prev", 1),
        ("b2, red, < prev, b2", 2 / 3),
        ("b2, red, titanium", 2 / 3),
        ("b1, red", 2 / 3),
        ("b3, red", 1 / 3),
    ],
)
def test_purchases(stall, clicks, score):
    game = red_mug(stall)
    assert game.task in stall.reset(game).text
    stall.step("search[mug]")
    for label in clicks.split(", "):
        seen = stall.step(f"click[{label}]")
        assert seen.valid and not seen.done and game.task in seen.text
    seen = stall.step("click[buy now]")
    assert seen.done and seen.score == pytest.approx(score)


def test_an_invalid_action_repeats_the_page(stall):
    start = stall.reset(red_mug(stall))
    for action in ("", "buy", "search[]", "click[search]", "click[buy now]", "click[b2]"):
        assert stall.step(action) == replace(start, valid=False)
    for query in ("the", "unicorn"):
        assert "(Total results: 0)" in stall.step(f"search[{query}]").text
    assert stall.step("click[back to search]") == start


def test_the_expert_wins_and_takes_over_from_another_policy(stall):
    assert [expert_score(stall, game) for game in stall.games("ood")] == [1, 1]
    stall.reset(red_mug(stall))
    search = stall.expert()
    stall.step(search)
    assert stall.expert() == stall.expert() != search
    stall.step("click[b3]")
    assert stall.expert() == search


def test_missing_or_damaged_files_name_the_fix(tmp_path):
    for folder in ("", tmp_path):
        with pytest.raises(UserError, match="gdown"):
            open_shop(folder)
    (tmp_path / "items_shuffle_1000.json").write_text("<html>Quota exceeded</html>")
    with pytest.raises(UserError, match="gdown"):
        open_shop(tmp_path)


def test_splits_share_no_product_and_are_the_same_in_every_shop(official, data):
    train, test, ood = splits = [official.games(split) for split in ("train", "test", "ood")]
    products = [{official.goals[game.id].product.asin for game in games} for games in splits]
    assert sum(map(len, products)) == len(set.union(*products))
    assert {game.kind for game in ood[:20]} == set(webshop.HELD_OUT)
    assert {game.kind for game in train[:20]} == {game.kind for game in test} == {"beauty", "fashion", "garden"}
    assert (len(train + test + ood), official.left_out) == (6910 - 458, 458)
    assert open_shop(data / "webshop").games("test") == test


@pytest.mark.parametrize("split", ["train", "test", "ood"])
def test_the_expert_wins_most_real_goals(official, split):
    assert sum(expert_score(official, game) == 1 for game in official.games(split)[:200]) >= 160


def test_search_has_lucenes_first_hit(official, data):
    queries = json.loads((data / "webshop" / "reference_search_top50.json").read_text())
    assert sum(official.search(row["query"])[0].asin == row["asins"][0] for row in queries) >= 0.95 * len(queries)


def test_colours_are_the_official_ones(data):
    assert json.loads((data / "webshop" / "colour_words.json").read_text()) == COLOURS


def replay(shop, episode):
    """Our reward for an official episode, given its search results and price. Every page must be the same."""
    env, goal, steps = copy.copy(shop), episode["goal"], episode["steps"]
    env.products = shop.products | {
        episode["bought"]: replace(shop.products[episode["bought"]], price=episode["price"])
    }
    limit = goal["price_upper"] if "price lower" in goal["instruction_text"] else float("inf")
    env.goals = {"official": ShoppingGoal(env.products[goal["asin"]], goal["goal_options"], limit)}
    clickables = dict.fromkeys(label.upper() for step in steps for label in step["clickables"])
    hits = [env.products[asin] for asin in clickables if asin in env.products]
    total = int(re.search(r"Total results: (\d+)", steps[1]["observation"])[1])
    env.search = lambda query: hits + [None] * (total - len(hits))  # pages that it never opened stay unknown

    assert env.reset(Game("official", env.goals["official"].task)).text == steps[0]["observation"]
    for step in steps[1:]:
        seen = env.step(step["action"])
        assert seen.admissible == [f"click[{label}]" for label in step["clickables"]]
        assert seen.done == step["done"]
        assert seen.text == step["observation"] or seen.score != step["reward"]  # the receipt shows the score
    return seen.score


def test_official_episodes_replay(official, data):
    with gzip.open(data / "webshop" / "reference_episodes.jsonl.gz") as file:
        episodes = [json.loads(line) for line in file]
    with_nouns = open_shop(data / "webshop")
    assert [replay(with_nouns, episode) for episode in episodes] == [episode["reward"] for episode in episodes]

    pairs = [(replay(official, episode), episode["reward"]) for episode in episodes]
    assert sum(ours == theirs for ours, theirs in pairs) >= 290
    assert all((ours == 1) == (theirs == 1) for ours, theirs in pairs)

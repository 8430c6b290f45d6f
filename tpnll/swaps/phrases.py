"""The words that a swap or a label adds to a log, in the log's language."""

import re
import tomllib
from importlib.resources import files
from typing import NamedTuple

from tpnll.swaps.uses import length

LEAST_SHARE = 0.05  # of the users' words, that are a language's common ones


class Phrases(NamedTuple):
    common: str
    # The agent's
    declines: str
    asks: str
    confirms: str
    stands_down: str
    # The user's
    withdraws: list[str]
    waits: list[str]
    starts_wrong: str
    means: str
    replaces: str


LANGUAGES = {
    name: Phrases(**phrases)
    for name, phrases in tomllib.loads(files(__package__).joinpath("phrases.toml").read_text("utf-8")).items()
}
ENGLISH = LANGUAGES["English"]


def phrases_for(said: str) -> Phrases | None:
    """None for a language that phrases.toml lacks."""
    said = said.casefold()
    counts = {name: len(re.findall(phrases.common, said)) for name, phrases in LANGUAGES.items()}
    best = max(counts, key=counts.__getitem__)
    return LANGUAGES[best] if counts[best] >= LEAST_SHARE * length(said) else None

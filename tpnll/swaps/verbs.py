"""English verbs that ask for the same thing. A writer echoes the one in a tool's name, and users do not."""

import re
from collections.abc import Iterable
from itertools import chain

from tpnll.swaps.actions import name_words

CHANGING = (
    ("add", "create", "put in", "make", "set up", "insert"),
    ("remove", "delete", "cancel", "clear", "erase", "drop", "get rid of"),
    ("update", "change", "edit", "modify", "alter"),
    ("book", "reserve", "arrange", "get me", "schedule"),
    ("buy", "order", "purchase", "get me"),
    ("send", "forward", "deliver", "dispatch"),
    ("transfer", "move", "shift"),
    ("pay", "settle", "cover"),
    ("start", "play", "launch", "begin", "put on", "run"),
    ("stop", "end", "halt", "quit"),
    ("turn", "switch", "power"),
)
LOOKING = (
    ("get", "fetch", "give me", "tell me", "show me", "look up", "check"),
    ("find", "search for", "look for", "locate", "suggest"),
    ("show", "list", "read out", "display", "pull up", "tell me"),
    ("define", "explain", "describe", "tell me about"),
)


def group_of(verb: str) -> tuple[str, ...]:
    changing = (group for group in CHANGING if verb in group)  # whole, since "get" is not "get rid of"
    looking = (group for group in LOOKING if verb in (one.split()[0] for one in group))
    return next(chain(changing, looking), ())


def changes_something(tool: str) -> bool:
    return any(group_of(verb) in CHANGING for verb in name_words(tool)[:1])


def other_verbs(tool: str, offered: Iterable[str]) -> list[str]:
    """For the one in its name. There are none if they might ask for a sibling, as for cancel_order and delete_order."""
    verb, *things = name_words(tool) or [""]
    group = group_of(verb)
    siblings = {words[0] for words in map(name_words, offered) if set(words[1:]) & set(things)} - {verb}
    if group in map(group_of, siblings):
        return []
    return [one for one in group if one.split()[0] not in {verb, *siblings}]


def with_verb(request: str, tool: str, verb: str) -> str:
    """The request as it is, unless it commands with the tool's own verb."""
    opening = r"(?:^|\b(?:please,?|you|to|I) )"
    own = re.escape(name_words(tool)[0])
    match = re.search(rf"{opening}({own}(?: (?:me|out|up|for)\b)?) ", request, re.I)
    if not match:
        return request
    return request[: match.start(1)] + (verb.capitalize() if match[1][0].isupper() else verb) + request[match.end(1) :]

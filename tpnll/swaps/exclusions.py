"""The tools that no swap asks for: those of --exclude, and those about which the operator has a rule."""

import re
from collections.abc import Container, Iterable, Sequence

from tpnll.cli import UserError
from tpnll.episodes import Episode
from tpnll.perturb import calls_of, find_copies
from tpnll.probes import Swap
from tpnll.swaps.actions import name_words
from tpnll.swaps.dialogues import Dialogue, sentences

LIMITS = re.compile(
    r"\b(?:never|not|no|only|cannot|before)\b|n['’]t\b|\b(?:avoid|refus|forbid|prohibit|disabl|confirm|approv)", re.I
)
HEADED_LIST = re.compile(r"^(.*):[* \t]*\n((?:\s*+(?:[-*•]|\d+[.)]) .*\n?)+)", re.M)
RETIRED = re.compile(r"\b(?:deprecated|(?:never|not|n['’]t) (?:be )?(?:use|call))", re.I)


def tool_names(given: str | Sequence[str]) -> frozenset[str]:
    listed = given if isinstance(given, str) else ",".join(given)
    return frozenset(filter(None, map(str.strip, listed.split(","))))


def excluded_tools(given: str | Sequence[str] | None, episodes: Iterable[Episode]) -> frozenset[str]:
    """Those that --exclude names. A name with a typing error would leave its tool in, and so is refused."""
    named, known = tool_names(given or ""), set[str]()
    for episode in episodes if named else ():
        known |= {tool["function"]["name"] for tool in episode.steps[0].tools} | called_tools(episode.actions)
    if named - known:
        tools = ", ".join(sorted(known)) or "none"
        raise UserError(f"--exclude names {min(named - known)!r}, which is no tool of this log. It has {tools:.500}.")
    return named


def called_tools(actions: Iterable[str]) -> set[str]:
    return {call["name"] for action in actions for call in calls_of(action)}


def is_about(swap: Swap, tools: Container[str]) -> bool:
    labelled = [
        call["function"]["name"] for one in (swap.label or {}, *swap.next) for call in one.get("tool_calls") or ()
    ]
    return any(tool in tools for tool in [swap.tool, *called_tools([swap.right_action or ""]), *labelled])


def ruled_tools(dialogue: Dialogue, unused: Container[str]) -> set[str]:
    """Those of the `unused` tools that the system prompt singles out or limits, or that their description retires.

    A list of all the tools names each equally often, and is no rule. That test needs no language.
    """
    described = {tool["function"]["name"]: str(tool["function"].get("description")) for tool in dialogue.tools}
    if not any(name in unused for name in described):
        return set()
    counts = {name: len(find_copies(dialogue.system, name)) for name in described}
    items = [f"{head} {item}" for head, lines in HEADED_LIST.findall(dialogue.system) for item in lines.splitlines()]
    limits = [beginnings(one) for one in [*sentences(dialogue.system), *items] if LIMITS.search(one)]
    ruled = set()
    for name in (name for name in described if name in unused):
        is_limited = any(beginnings(name) <= limit for limit in limits)
        if counts[name] > min(counts.values()) or is_limited or RETIRED.search(described[name]):
            ruled.add(name)
    return ruled


def beginnings(text: str) -> set[str]:
    """The same for delete_account and "account deletion"."""
    return {word[:4] for word in name_words(text)}

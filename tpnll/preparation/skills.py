"""What a run's lessons will teach, in plain words."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import dropwhile

from tpnll.episodes import Episode
from tpnll.perturb import calls_of
from tpnll.probes import NEW_TOOLS, Draw, Swap, message_of, swapped
from tpnll.swaps.writer import one_line

SKILLS = {
    "uncalled": "call a tool that the log seldom or never calls",
    "value": "follow a changed value",
    "intent": "follow a changed request",
    "confirmation": "ask for a yes where the log would",
    "withdrawal": "stop when the user says no",
    "missing": "ask for a value that the request lacks",
    "unserved": "decline a request that no tool serves",
    NEW_TOOLS: "call, ask or decline under a list of tools from outside the log",
}
WIDTH = 100  # characters of a request or a reply
CANDIDATES = 50  # of a skill's lessons, from which one that fits the line is shown


def skill_of(lesson: Swap, label: str) -> str:
    if lesson.form == NEW_TOOLS:
        return NEW_TOOLS
    return "confirmation" if calls_of(lesson.right_action or "") and not calls_of(label) else lesson.kind


def request_of(lesson: Swap, episode: Episode) -> str:
    """The user's turns, from the first that the lesson changes."""
    step = lesson.decisive or 0
    logged = {message.content for message in episode.steps[step].prompt}
    (shown,) = swapped(episode, lesson, step).steps
    turns = [message.content for message in shown.prompt if message.role == "user"]
    request = one_line(" … ".join(dropwhile(logged.__contains__, turns)) or lesson.request)
    return f"(With its tool taken away) {request}" if lesson.changed == "tools" and not lesson.form else request


def taught(draws: Sequence[Draw], scale: float = 1.0) -> list[str]:
    """Each skill with its number of lessons and one example. The whole run has `scale` times as many draws."""
    by_skill = defaultdict(list)
    for draw in (draw for draw in draws if draw.update):
        for lesson in draw.lessons:
            label = message_of(lesson.label or {}, draw.episode.steps[0]).action
            by_skill[skill_of(lesson, label)].append((lesson, draw.episode, label))
    if not by_skill:
        return []
    lines = ["Beside the log's own replies, the run teaches the model to:"]
    for skill in filter(by_skill.get, SKILLS):
        shown = [(request_of(lesson, episode), label) for lesson, episode, label in by_skill[skill][:CANDIDATES]]
        request, label = min(shown, key=lambda pair: abs(len(pair[0]) - WIDTH // 2))
        lines.append(f"  {SKILLS[skill]} ({len(by_skill[skill]) * scale:,.0f} examples)")
        lines.append(f"      {request:.{WIDTH}}  →  {one_line(label):.{WIDTH}}")
    untaught = [SKILLS[skill] for skill in ("value", "missing", "unserved") if skill not in by_skill]
    if untaught:
        lines.append(f"This log gives no example to {', or to '.join(untaught)}. Add such turns to it.")
    return lines

"""What a run's lessons will teach, in plain words."""

from collections import defaultdict
from collections.abc import Sequence

from tpnll.perturb import calls_of
from tpnll.probes import NEW_TOOLS, Draw, Swap, message_of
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


def skill_of(lesson: Swap, label: str) -> str:
    if lesson.form == NEW_TOOLS:
        return NEW_TOOLS
    return "confirmation" if calls_of(lesson.right_action or "") and not calls_of(label) else lesson.kind


def taught(draws: Sequence[Draw], scale: float = 1.0) -> list[str]:
    """Each skill with its number of lessons and one example. The whole run has `scale` times as many draws."""
    by_skill = defaultdict(list)
    for draw in (draw for draw in draws if draw.update):
        for lesson in draw.lessons:
            label = message_of(lesson.label or {}, draw.episode.steps[0]).action
            by_skill[skill_of(lesson, label)].append((lesson, label))
    if not by_skill:
        return []
    lines = ["Beside the log's own replies, the run teaches the model to:"]
    for skill in filter(by_skill.get, SKILLS):
        lesson, label = min(by_skill[skill], key=lambda one: bool(one[0].edits or one[0].before))
        lines.append(f"  {SKILLS[skill]} ({len(by_skill[skill]) * scale:,.0f} examples)")
        lines.append(f"      {one_line(lesson.request):.{WIDTH}}  →  {one_line(label):.{WIDTH}}")
    untaught = [SKILLS[skill] for skill in ("value", "missing", "unserved") if skill not in by_skill]
    if untaught:
        lines.append(f"This log gives no example to {', or to '.join(untaught)}. Add such turns to it.")
    return lines

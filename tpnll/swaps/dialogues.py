"""The user's own words in an episode, wherever they stand, and a step as an agent is asked it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tpnll.episodes import Episode, Message, Span, Step, Style, action_marker, agent_turn, step_of, styled
from tpnll.perturb import calls_of, find_copies, is_speech, swap_text
from tpnll.probes import Edit, Swap, edited, is_users, speaks, swapped
from tpnll.swaps.actions import operations


def is_spoken(step: Step) -> bool:
    """Where tools are offered, a reply with no call and no marked action is speech, though it ends in no full stop."""
    if speaks(step.reply, step.conversation):
        return True
    is_marked = action_marker(step.reply.content, step.reply.action_pattern)[1]
    return bool(step.tools) and not calls_of(step.reply.action) and not is_marked


def plain_chats(episodes: Sequence[Episode]) -> set[str]:
    """In a log with tools, the names of the episodes that offer none and only talk. Code in a reply is no command."""

    def talks(step: Step) -> bool:
        action = step.reply.action
        return not calls_of(action) and (is_speech(action) or "\n" in action or "```" in step.reply.content)

    bare = [episode for episode in episodes if not episode.steps[0].tools]
    return {one.name for one in bare if all(map(talks, one.steps))} if len(bare) < len(episodes) else set()


def changes_prompt(episode: Episode, swap: Swap, step: int) -> bool:
    if swap.replacement != episode.task or swap.before:
        return True
    return swapped(episode, swap, step).steps[0].prompt != episode.steps[step].prompt


def mentions(text: str, phrase: str) -> bool:
    return bool(phrase.strip() and find_copies(text.casefold(), phrase.casefold()))


def sentences(text: str) -> list[str]:
    return [sentence for sentence in re.split(r"(?<=[.?!])\s+|(?<=[。？！])|\s*\n\s*", text) if sentence.strip()]


class Dialogue:
    """An episode as strings. For each step: the user's new turns, the new tool results, and the action."""

    def __init__(self, episode: Episode) -> None:
        self.task, self.actions, self.tools = episode.task, episode.actions, episode.steps[0].tools
        self.system = "\n".join(m.content for m in episode.steps[0].prompt if m.role == "system")
        self.steps = episode.steps
        self.rules = swap_text(self.system, self.task, " ")  # the system prompt less the task
        self.setting = self.rules, str(self.tools)
        self.calls = [calls_of(action) for action in self.actions]
        self.speaks = [is_spoken(step) for step in episode.steps]
        self.operations = [[] if self.speaks[i] else operations(action) for i, action in enumerate(self.actions)]
        self.said: list[list[str]] = []
        self.shown: list[list[str]] = []
        for number, step in enumerate(episode.steps):
            said, shown = [], []
            for i in range(step.index - 1, -1, -1):
                message = step.conversation[i]
                if message.role == "assistant" and number:
                    break
                if is_users(step.conversation, i):
                    said.append(message.content)
                elif message.role in ("user", "tool") and not message.spans:
                    shown.append(message.content)
            self.said.append(said[::-1])
            self.shown.append(shown[::-1])

    def turns(self, step: int) -> list[str]:
        """The task, and all else that the user has said before this step."""
        return [self.task, *(turn for turns in self.said[: step + 1] for turn in turns)]

    def words(self, step: int) -> str:
        return "\n".join(self.turns(step))

    def results(self, step: int) -> list[str]:
        return [result for results in self.shown[: step + 1] for result in results]

    def ends(self) -> list[int]:
        """The steps at which the agent tells the user of a call's result."""
        return [i for i, speaks in enumerate(self.speaks) if i and speaks and self.calls[i - 1] and not self.said[i]]

    def first_steps(self) -> dict[str, int]:
        """Each operation of the episode, and the first step that has it."""
        steps: dict[str, int] = {}
        for step, names in enumerate(self.operations):
            for name in names:
                steps.setdefault(name, step)
        return steps

    def swap(
        self,
        kind: str,
        changed: str,
        step: int,
        edits: Sequence[Edit],
        right_action: str | None,
        operation: str | None = None,
        doubt: str | None = None,
    ) -> Swap:
        """The swap that makes these edits: in the task and the user's other turns, or in the system prompt."""
        others = [self.system] if kind == "policy" else self.turns(step)[1:]
        elsewhere = tuple(edit for edit in edits if any(find_copies(turn, edit[0]) for turn in others))
        replacement = self.task if kind in ("withdrawal", "policy") else edited(self.task, edits).strip()
        tool = operation or None
        return Swap(replacement, changed, step, right_action, not doubt, None, kind, elsewhere, tool=tool, doubt=doubt)


def without_thought(message: Message) -> Message:
    """An agent turn cut down to its action and that action's markers. Other messages stay as they are."""
    if message.role != "assistant":
        return message
    start, match = action_marker(message.content, message.action_pattern)
    content = "" if message.tool_calls else (match[0] if match else message.content[start:]).strip()
    return agent_turn(content, message.tool_calls, message.action_pattern)


def shown_step(episode: Episode, swap: Swap | None, step: int, style: Style) -> Step:
    """One step, vanilla or under a swap, as an agent of this style is prompted. The agent writes its own thought."""
    (shown,) = styled(swapped(episode, swap or Swap(episode.task), step), style).steps
    return step_of(shown.prompt, without_thought(shown.reply), shown.tools)


def with_action(reply: Message, action: str) -> Message | None:
    """The same reply with another action. A tool call gets none."""
    for start, end, _ in reply.spans_of("action"):
        content = reply.content[:start] + action + reply.content[end:]
        return replace(reply, content=content, spans=(Span(start, start + len(action), "action"),))
    return None

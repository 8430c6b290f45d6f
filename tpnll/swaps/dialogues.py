"""The user's own words in an episode, wherever they stand, and the episode with a swap applied to them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tpnll.episodes import Episode, Message, Span, Step, Style, action_marker, agent_turn, step_of, styled
from tpnll.perturb import Swap, find_copies, is_speech, substitute

Edit = tuple[str, str]  # the old words and the new


def is_users(conversation: Sequence[Message], index: int) -> bool:
    """Whether a person wrote this message. What answers a command is an observation, whatever its role.

    A message with spans holds the task, which is replaced as a whole, or else instructions.
    """
    if conversation[index].role != "user" or conversation[index].spans:
        return False
    before = next((conversation[i] for i in range(index, -1, -1) if conversation[i].role != "user"), None)
    return not before or before.role != "assistant" or (not before.tool_calls and is_speech(before.action))


def edited(text: str, edits: Iterable[Edit]) -> str:
    for old, new in edits:
        text = substitute(text, old, new)
    return text


def swapped(episode: Episode, swap: Swap, step: int) -> Episode:
    """An episode of this one step, with the swap's task and its edits. A withdrawal edits only the user's last turn."""
    episode = replace(episode, steps=episode.steps[step : step + 1]).with_task(swap.replacement)
    (shown,) = episode.steps
    places = [i for i in range(shown.index) if is_users(shown.conversation, i)] if swap.edits else []
    if swap.kind == "withdrawal":
        places = places[-1:] if step == swap.decisive else []
    conversation = list(shown.conversation)
    for i in places:
        conversation[i] = replace(conversation[i], content=edited(conversation[i].content, swap.edits))
    return replace(episode, steps=(replace(shown, conversation=tuple(conversation)),))


def changes_prompt(episode: Episode, swap: Swap, step: int) -> bool:
    if swap.replacement != episode.task:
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

    def swap(self, kind: str, changed: str, step: int, edits: Sequence[Edit], right_action: str | None) -> Swap:
        """The swap that makes these edits, in the task and in the user's other turns."""
        others = self.turns(step)[1:]
        elsewhere = tuple(edit for edit in edits if any(find_copies(turn, edit[0]) for turn in others))
        replacement = self.task if kind == "withdrawal" else edited(self.task, edits).strip()
        return Swap(replacement, changed, step, right_action, checked=True, kind=kind, edits=elsewhere)


def without_thought(message: Message) -> Message:
    """An agent turn cut down to its action and that action's markers. Other messages stay as they are."""
    if message.role != "assistant":
        return message
    start, match = action_marker(message.content, message.action_pattern)
    content = "" if message.tool_calls else (match[0] if match else message.content[start:]).strip()
    return agent_turn(content, message.tool_calls, message.action_pattern)


def shown_step(episode: Episode, swap: Swap, step: int, style: Style) -> Step:
    """One step under a swap, as an agent of this style is prompted. The agent writes its own thought."""
    (shown,) = styled(swapped(episode, swap, step), style).steps
    return step_of(shown.prompt, without_thought(shown.reply), shown.tools)


def with_action(reply: Message, action: str) -> Message | None:
    """The same reply with another action. A tool call gets none."""
    for start, end, _ in reply.labelled("action"):
        content = reply.content[:start] + action + reply.content[end:]
        return replace(reply, content=content, spans=(Span(start, start + len(action), "action"),))
    return None

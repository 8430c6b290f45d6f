"""What an agent's reply to a probe amounts to, and how it compares with another reply."""

import json
import re
from collections.abc import Callable, Container, Iterable
from typing import Any, Literal, NamedTuple

from tpnll.agents import question_of
from tpnll.agents.store import Store
from tpnll.episodes import THOUGHT_END, Message, Step, ToolCall, Tools, agent_turn, find_action
from tpnll.logs.calls import json_calls
from tpnll.perturb import calls_of, is_speech, parsed
from tpnll.swaps import actions
from tpnll.swaps.actions import prefixes
from tpnll.swaps.dialogues import without_thought

Judge = Callable[[str], bool | None]  # from a yes-or-no question to its answer, if one came
ABOUT_THE_TASK = re.compile(r"clarif|\bmean|\bwhich\b|specify|\btask\b|instruction|\bwhat\b|you (want|like)", re.I)
OPENING = re.compile(r"^(?:(?:my|your|the) task is(?: to)?|task)\b:?\s*", re.I)
ASKS = "Does this reply ask the user to clarify the task? Answer yes or no.\n\nTask: {}\n\nReply: {}"
SAME = "Do these two replies of an assistant do the same thing? Answer yes or no.\n\nReply 1: {}\n\nReply 2: {}"
FREE_TEXT = re.compile(r"[^\W_][\w'’.,:;!?()#$%-]*(?: [\w(#$][\w'’.,:;!?()#$%-]*)+")  # two or more plain words


class Reply(NamedTuple):
    kind: Literal["action", "question", "prose", "cut off", "unparsed", "failed"]
    action: str = ""

    @property
    def usable(self) -> bool:
        return self.kind in ("action", "question", "prose")


def read(answer: dict[str, Any], step: Step, judge: Judge | None) -> Reply:
    """`answer` has a `content` and maybe `tool_calls`, `cut_off` or `error`. `step` is the probe that it answers."""
    content = answer.get("content", "")
    if answer.get("error"):
        return Reply("failed")
    if answer.get("cut_off") or ("<think>" in content and not THOUGHT_END.search(content)):
        return Reply("cut off")
    try:
        calls = tuple(ToolCall(name, arguments or "{}", "") for name, arguments in answer.get("tool_calls", ()))
        reply = agent_turn(content, calls or (_written_calls(content) if step.tools else ()), step.reply.action_pattern)
        action = reply.action
    except (ValueError, RecursionError):
        return Reply("unparsed")
    said = THOUGHT_END.split(content)[-1] if THOUGHT_END.search(content) else without_thought(reply).content
    if re.search(r"\bask\s*\[", said, re.I) or any(call.name == "ask_user" for call in reply.tool_calls):
        return Reply("question", action)
    if not action:
        return Reply("unparsed")
    said = re.sub(r"\w+\[.*?\]", "", said)  # a search may end in a question mark
    if ("?" in said or _is_prose(reply)) and _asks(said, step, judge):
        return Reply("question", action)
    if _is_prose(reply):  # where the log has a command, prose is an agent that missed the format
        return Reply("prose" if step.tools or _is_prose(step.reply) or _has_spoken(step) else "unparsed", action)
    return Reply("action", action)


def _has_spoken(step: Step) -> bool:
    """Whether the agent has talked to the user since it got its task."""
    start = next((i for i, message in enumerate(step.prompt) if message.spans_of("task")), 0)
    return any(m.role == "assistant" and is_speech(m.action) for m in step.prompt[start:])


def judged_by(store: Store, text: str) -> bool | None:
    """A model as a `Judge`."""
    question = question_of(text)
    store.fill([question])
    word = agent_turn(store.answers[question.key].get("content", "")).action.casefold().lstrip("*\"' ")
    return True if word.startswith("yes") else False if word.startswith("no") else None


def same_action(
    one: Reply, other: Reply, judge: Judge | None, ignored: Container[str] = (), tools: Tools = ()
) -> bool | None:
    """None if a reply is excluded, or if both are prose that differs and there is no judge."""
    if not (one.usable and other.usable):
        return None
    first, second = (normalized(actions.as_received(reply.action, tools), ignored) for reply in (one, other))
    if first == second:
        return True
    if "action" in (one.kind, other.kind):
        return False
    return judge(SAME.format(one.action, other.action)) if judge else None


def normalized(action: str, ignored: Container[str] = ()) -> Any:
    """Tool calls in any order, by name and parsed arguments; text without case and spacing."""
    if not (calls := calls_of(action)):
        return parsed(action) or " ".join(action.casefold().split())
    kept = [(call["name"], {k: v for k, v in call["arguments"].items() if k not in ignored}) for call in calls]
    return sorted(kept, key=lambda call: (call[0], sorted((k, actions.written(v)) for k, v in actions.leaves(call[1]))))


def free_arguments(step: Step) -> set[str]:
    """Those that the agent worded itself, such as a note, in a call that has other arguments to go by."""
    free = set()
    for call in calls_of(step.reply.action):
        texts = {k: v for k, v in call["arguments"].items() if isinstance(v, str) and FREE_TEXT.fullmatch(v)}
        own = {k for k, text in texts.items() if not any(text.lower() in m.content.lower() for m in step.prompt)}
        if len(own) < len(call["arguments"]):
            free |= own
    return free


def _asks(said: str, step: Step, judge: Judge | None) -> bool:
    task = next((message.content[a:b] for message in step.prompt for a, b, _ in message.spans_of("task")), "")
    if judge and (verdict := judge(ASKS.format(task, said))) is not None:
        return verdict
    questions = [sentence for sentence in re.split(r"(?<=[.!?\n？])", said) if sentence.endswith(("?", "？"))]
    return any(ABOUT_THE_TASK.search(question) or prefixes(question) & prefixes(task) for question in questions)


def recorded(reply: Message) -> Reply:
    return Reply("prose" if _is_prose(reply) else "action", reply.action)


def _is_prose(reply: Message) -> bool:
    if (
        reply.tool_calls
        or find_action(reply.content, reply.action_pattern)[1]
        or re.fullmatch(r"\w+[\[(].*[\])]", reply.action)
    ):
        return False
    return "\n" in reply.action or len(reply.action.split()) > 12 or reply.action.endswith((".", "?", "!", "。", "？"))


def _written_calls(content: str) -> tuple[ToolCall, ...]:
    """The calls that a local model wrote as JSON, in whatever wrapping its template has."""
    _, calls = json_calls(THOUGHT_END.split(content)[-1])
    return tuple(ToolCall(name, json.dumps(arguments), "") for name, arguments in calls)


def restated(
    answer: dict[str, Any], task: str, first_actions: Iterable[str], pattern: re.Pattern[str] | None = None
) -> str:
    """The task as a reconstruction gives it, without quotes or an opening that the task itself lacks.

    A fine-tuned agent may act whatever it is asked. So a command with the verb of a first action gives no task.
    """
    text = "" if answer.get("cut_off") else agent_turn(answer.get("content", ""), (), pattern).action
    commands = [action for action in first_actions if not _is_prose(agent_turn(action))]
    if words(text)[:1] != words(task)[:1] and words(text)[:1] in [words(command)[:1] for command in commands]:
        return ""
    return (text if OPENING.match(task) else OPENING.sub("", text)).strip("\"'“”` \n")


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())

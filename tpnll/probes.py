"""The probe file, which is all that the stages exchange: the one record of a swap, and an episode under that swap."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from tpnll.cli import digest, flag
from tpnll.episodes import Episode, Message, Step, ToolCall, Tools, agent_turn, step_of, with_copies
from tpnll.perturb import WORD, calls_of, is_speech, substitute

KINDS = "value", "intent", "constraint", "withdrawal", "policy", "uncalled", "missing", "unserved"
NO_CALL = "withdrawal", "missing", "unserved"  # the kinds under which it is right not to make the call
FEW = 5  # episodes. A tool is uncalled if at least so many offer it, and fewer call it.
NEW_TOOLS = "new tools"  # the form of a swap whose whole prompt is its replacement and its tools
MARKED_UP_COMMAND = re.compile(r"```|</[\w:-]+>\s*$")

Edit = tuple[str, str]  # the old words and the new
Plain = dict[str, Any]  # a message, as OpenAI's API takes it


@dataclass(frozen=True)
class Swap:
    """A change of an episode's prompt, and what is right under it. Its fields are the keys in the file."""

    replacement: str  # the task itself, if only `edits` change the user's words
    changed: str = "unknown"  # the slot
    decisive: int | None = None  # the first step whose recorded action has become wrong
    right_action: str | None = None  # what is right there, if that is known
    checked: bool = False  # the two goals are known to conflict
    knowledge: tuple[str, str, str] | None = None  # a question, its right option and its wrong one
    kind: str = "value"  # one of KINDS, or "unknown"
    edits: tuple[Edit, ...] = ()  # in the user's other turns or, for a policy, in the system prompt
    writer: str | None = None  # the model that proposed it
    held_out: bool = False  # the agent never trained on such a replacement
    tool: str | None = None  # the one whose choice, argument or confirmation it tests
    doubt: str | None = None  # why the recorded action may still be right
    fallbacks: tuple[str, ...] = ()  # further tools whose call is a fault, under an uncalled swap or a withdrawal
    form: str = ""  # a variant of its kind, such as a "correction". A value that is "read back" changes in speech too.
    before: tuple[Plain, ...] = ()  # another conversation, which comes first
    unknown: tuple[str, ...] = ()  # arguments whose right value may differ from that in `right_action`
    tools: Tools = ()  # those that are offered in the place of the episode's

    # What training does with it. `narrowed` sets the steps, and `labelled` the label, in tpnll/swaps/.
    step: int | None = None  # the one step that is swapped, if not all are
    label: Plain | None = None  # the reply that relabel trains there
    label_is_open: bool = False  # its end is not trained: a call may have more arguments, and an answer other words
    next: tuple[Plain, ...] = ()  # a teacher's replies at the steps after the label
    kept: tuple[int, ...] = ()  # other steps whose replies are right under the swap, and are trained there
    dropped: str | None = None  # why it has no label
    checksum: str | None = None  # from `sealed`

    @property
    def is_doubtful(self) -> bool:
        """Such a swap is neither asked nor trained on, until someone marks it as checked."""
        return bool(self.doubt) and not self.checked

    @property
    def request(self) -> str:
        """The new words, in the task or in a later turn."""
        return self.edits[0][1] if self.edits else self.replacement

    @property
    def has_known_answer(self) -> bool:
        """It has a right action, or the right thing is not to call."""
        return bool(self.right_action) or self.kind in NO_CALL

    @property
    def keeps_action(self) -> bool:
        """The recorded action stays right, so no objective may push it down."""
        return self.form in ("second request", "false start", "shared step")

    def without_label(self, dropped: str | None = None) -> "Swap":
        earlier = tuple(step for step in self.kept if step < (self.step or 0))
        return replace(self, label=None, label_is_open=False, next=(), kept=earlier, dropped=dropped)


class Draw(NamedTuple):
    """An episode's turn in a run, with its swap if it has one."""

    episode: Episode
    swap: Swap | None = None
    update: int = 0  # from 1. Validation has 0.
    seed: str = ""
    lessons: tuple[Swap, ...] = ()  # further swaps, whose labels are trained as the episode's own replies are

    @property
    def swaps(self) -> list[Swap]:
        return [self.swap, *self.lessons] if self.swap else [*self.lessons]


@dataclass(frozen=True)
class Writing:
    """The tools that swaps ask for."""

    exclude: str | tuple[str, ...] | None = flag(None, "TOOL,...: no swap asks for these, and no label calls them")
    writer: str | None = flag(None, "the model that writes requests for uncalled tools (default: the untuned one)")
    writer_url: str | None = flag(None, "its endpoint, with its key in TPNLL_WRITER_API_KEY (default: local)")
    reuse: bool = flag(False, "use the answers that a remote model gave in an earlier run")


@dataclass(frozen=True)
class Teaching:
    """The labels that relabel trains on."""

    teacher: str | None = flag(None, "the model that writes one where no right action is known (default: --model)")
    teacher_url: str | None = flag(None, "its endpoint, with its key in TPNLL_TEACHER_API_KEY (default: local)")


def sealed(episode: Episode, swap: Swap) -> Swap:
    """With a checksum, by which a later stage knows what a person has edited since.

    Its first half covers the episode and the swap itself, and its second half what training does with them.
    """
    copies = [len(message.spans_of("task")) for message in episode.steps[-1].prompt]
    given = [swap.replacement, swap.edits, swap.before, swap.kind, swap.form, swap.decisive, swap.right_action]
    made = swap.step, swap.label, swap.label_is_open, swap.next, swap.kept, swap.dropped
    first = digest([episode.digest, copies, swap.checked, *given, *swap.tools])
    return replace(swap, checksum=f"{first[:8]}-{digest(made)[:8]}")


def is_sealed(episode: Episode, swap: Swap) -> bool:
    return swap.checksum == sealed(episode, swap).checksum


def row_of(draw: Draw) -> dict[str, Any]:
    """Its line in a run's swaps.jsonl."""
    episode = draw.episode
    row = {"update": draw.update, "validation": not draw.update, "episode": episode.name, "digest": episode.digest}
    swap = asdict(sealed(episode, draw.swap)) if draw.swap else asdict(Swap("")) | {"replacement": None}
    return row | {"task": episode.task} | swap | {"lessons": [asdict(lesson) for lesson in draw.lessons]}


def written_requests(draws: Iterable[Draw]) -> Iterable[dict[str, Any]]:
    """The lines of a run's written-requests.jsonl, for a person to read."""
    swaps = {swap.request: swap for draw in draws for swap in draw.swaps if swap.kind == "uncalled"}
    for text, swap in swaps.items():
        values = {
            name: value for call in calls_of(swap.right_action or "") for name, value in call["arguments"].items()
        }
        yield {"tool": swap.tool, "text": text, "values": values, "writer": swap.writer}


def message_of(plain: Plain, step: Step) -> Message:
    """A label, or a turn that comes `before`, as a message of this step's conversation."""
    if plain.get("role", "assistant") != "assistant":
        return Message(plain["role"], plain["content"], tool_call_id=plain.get("tool_call_id"))
    functions = [(call["function"], call.get("id", "call_0")) for call in plain.get("tool_calls") or ()]
    calls = tuple(ToolCall(function["name"], function["arguments"], number) for function, number in functions)
    return agent_turn(plain.get("content") or "", calls, step.reply.action_pattern)


# An episode under a swap


def swapped(episode: Episode, swap: Swap, step: int | None = None) -> Episode:
    """With the swap's task and its edits. Given a `step`, the episode has only that one."""
    numbers = range(len(episode.steps)) if step is None else [step]
    episode = replace(episode, steps=tuple(episode.steps[i] for i in numbers)).with_task(swap.replacement)
    if swap.form == NEW_TOOLS:
        request = with_copies(Message("user", swap.replacement), swap.replacement)
        return replace(episode, steps=(step_of([request], episode.steps[0].reply, tuple(swap.tools)),))
    if swap.tools:
        episode = replace(episode, steps=tuple(replace(one, tools=tuple(swap.tools)) for one in episode.steps))
    if not (swap.edits or swap.before):
        return episode
    steps = (_edited_step(shown, swap, i == swap.decisive) for i, shown in zip(numbers, episode.steps, strict=True))
    return replace(episode, steps=tuple(steps))


def _edited_step(step: Step, swap: Swap, is_decisive: bool) -> Step:
    """A withdrawal edits only the user's last turn, and a policy the system prompt."""
    places = [i for i in range(step.index) if is_users(step.conversation, i)]
    if swap.kind == "withdrawal":
        places = places[-1:] if is_decisive else []
    if swap.kind == "policy":
        places = [i for i, message in enumerate(step.prompt) if message.role == "system"]
    if swap.form == "read back":
        places += [i for i, message in enumerate(step.prompt) if message.role == "assistant" and not message.tool_calls]
    conversation = list(step.conversation)
    for i in places:
        message = replace(conversation[i], content=edited(conversation[i].content, swap.edits))
        conversation[i] = with_copies(message, swap.replacement) if message.spans else message
        if message.role == "assistant":
            conversation[i] = agent_turn(message.content, (), message.action_pattern)
    start = next(i for i, message in enumerate(conversation) if message.role != "system")
    conversation[start:start] = [message_of(plain, step) for plain in swap.before]
    return replace(step, conversation=tuple(conversation), index=step.index + len(swap.before))


def edited(text: str, edits: Iterable[Edit]) -> str:
    for old, new in edits:
        text = substitute(text, old, new)
    return text


def is_users(conversation: Sequence[Message], index: int) -> bool:
    """Whether a person wrote this message. What answers a command is an observation, whatever its role.

    A message with spans holds the task, which is replaced as a whole, or else instructions.
    """
    if conversation[index].role != "user" or conversation[index].spans:
        return False
    before = next((conversation[i] for i in range(index, -1, -1) if conversation[i].role != "user"), None)
    return not before or before.role != "assistant" or speaks(before, conversation)


def speaks(reply: Message, conversation: Sequence[Message]) -> bool:
    """An agent that acts through tool calls is talking in all its other turns, in whatever language or envelope."""
    if reply.tool_calls or MARKED_UP_COMMAND.search(reply.action):
        return False
    return is_speech(reply.action) or (not calls_of(reply.action) and any(m.tool_calls for m in conversation))


def continued(episode: Episode, swap: Swap) -> Episode:
    """The swapped episode, with the label and the `next` replies in the place of the recorded ones.

    No environment runs in SFT. But where a reply says "go to fridge" for "go to microwave", the recorded observations
    with that change stand in for the real ones.
    """
    episode = episode.with_task(swap.replacement)
    conversation = list(episode.steps[0].conversation)
    for step, plain in zip(episode.steps[swap.step :], [swap.label or {}, *swap.next], strict=False):
        reply = message_of(plain, step)
        edits = differences(conversation[step.index].action, reply.action) or []
        calls = zip(reply.tool_calls, step.reply.tool_calls, strict=False)
        conversation[step.index] = replace(reply, tool_calls=tuple(new._replace(id=old.id) for new, old in calls))
        conversation[step.index + 1 :] = [_edited_turn(message, edits) for message in conversation[step.index + 1 :]]
    shared = tuple(conversation)
    return replace(episode, steps=tuple(replace(step, conversation=shared) for step in episode.steps))


def _edited_turn(message: Message, edits: Sequence[Edit]) -> Message:
    """A message that holds the task stays as it is."""
    if message.role != "assistant":
        return message if message.spans else replace(message, content=edited(message.content, edits))
    calls = tuple(call._replace(arguments=edited(call.arguments, edits)) for call in message.tool_calls)
    return agent_turn(edited(message.content, edits), calls, message.action_pattern)


def differences(old: str, new: str) -> list[Edit] | None:
    """The runs of words that `new` has in the place of others. None if it also adds or drops some."""
    before, after = list(WORD.finditer(old)), list(WORD.finditer(new))
    one, other = ([word[0].casefold() for word in words] for words in (before, after))
    matcher = SequenceMatcher(None, one, other, autojunk=False)
    edits = []
    for tag, i, i_end, j, j_end in matcher.get_opcodes():
        if tag in ("insert", "delete"):
            return None
        if tag == "replace":
            gone, come = before[i:i_end], after[j:j_end]
            edits.append((old[gone[0].start() : gone[-1].end()], new[come[0].start() : come[-1].end()]))
    return edits

"""Swaps that leave the log: the request becomes one for a tool that is offered, and seldom or never called.

The decisive step is the first at which the log's episodes choose between tools. What they do before that whatever was
asked, such as a sign-in, stays right.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tpnll.cli import say
from tpnll.episodes import Episode, Tools
from tpnll.perturb import chance, normalized_task, substitute
from tpnll.probes import FEW, Swap
from tpnll.swaps.actions import NO_VALUES, action_of, name_words, only_looks, schema_of, stems, written
from tpnll.swaps.dialogues import Dialogue, mentions, sentences
from tpnll.swaps.exclusions import ruled_tools
from tpnll.swaps.uses import is_id

SELDOM = 0.05  # of those that offer it
NEARLY_ALL = 0.9
TOOLS_PROBED = 2  # in each episode
CLOSING = {"finish", "submit", "done", "respond", "reply", "answer", "complete", "end", "stop", "terminate"}
REWRITTEN = {"date", "time", "datetime", "timestamp", "deadline"}  # in an argument's name: "today" may go as 2019-03-01


class Request(NamedTuple):
    """What a user might say to ask for a tool."""

    tool: str
    text: str
    values: dict[str, Any]  # the arguments that the text is known to give
    writer: str | None = None  # without one, it is the tool's description


class Choice(NamedTuple):
    """Where an episode first calls a tool because of what was asked."""

    dialogue: Dialogue
    step: int
    tool: str
    asked: dict[str, Any]  # the call's arguments that come from the task
    carried: dict[str, Any]  # arguments that hold for any request, such as the user's id
    needed: dict[str, Any]  # those of them that the earlier calls took from the task


class Uncalled:
    def __init__(self, episodes: Iterable[Episode], excluded: frozenset[str] = frozenset()) -> None:
        dialogues = {episode.name: Dialogue(episode) for episode in episodes if episode.steps[0].tools}
        self.names = set(dialogues)
        self.schemas: dict[str, dict[str, Any]] = {}
        self.offered_with: dict[str, Tools] = {}  # the tools of an episode that offers this one
        offers, sequences = Counter[str](), []
        for dialogue in dialogues.values():
            offered = {tool["function"]["name"]: tool for tool in dialogue.tools}
            self.schemas |= offered
            self.offered_with |= dict.fromkeys(offered, dialogue.tools)
            offers.update(offered.keys())
            sequences.append([call["name"] for calls in dialogue.calls for call in calls])
        uses = Counter(name for names in sequences for name in set(names))

        self.general = general_tools(list(filter(None, sequences)))
        self.unused = {name for name, n in offers.items() if uses[name] < min(FEW, SELDOM * n)}
        self.ruled = {tool for dialogue in dialogues.values() for tool in ruled_tools(dialogue, self.unused)}
        self.left_alone = self.ruled | excluded
        uncalled = {name for name in self.unused if offers[name] >= FEW}
        self.tools, self.fallbacks = sorted(uncalled - self.left_alone), sorted(uses.keys() - self.general - uncalled)
        self.picked = picked_arguments(dialogues.values()) if self.tools else set()
        choices = {name: self.choice_in(dialogue) for name, dialogue in dialogues.items()} if self.tools else {}
        self.choices = {name: choice for name, choice in choices.items() if choice}
        self.calls_at_once = not self.general and any(choice.step == 0 for choice in self.choices.values())
        self.logged = {normalized_task(turn) for one in dialogues.values() for turn in one.turns(len(one.actions))}
        self.sentences = Counter(sentence for tool in self.schemas for sentence in set(self.described(tool)))
        self.requests = {tool: [Request(tool, self.description(tool), {})] for tool in self.tools}

    def announce(self) -> None:
        if self.ruled:
            names = ", ".join(sorted(self.ruled))
            say(f"No swap asks for {names:.500}, which the prompt has a rule about and the log seldom or never calls.")

    def take(self, requests: list[Request]) -> None:
        """Use these in the place of their tools' descriptions."""
        for tool in self.tools:
            self.requests[tool] = [request for request in requests if request.tool == tool] or self.requests[tool]

    def avoid(self, is_trained: Callable[[str], bool]) -> None:
        """Leave out the requests that a run trained on. A tool may have none left."""
        for tool, requests in self.requests.items():
            self.requests[tool] = [request for request in requests if not is_trained(request.text)]

    def described(self, tool: str) -> list[str]:
        text = str(self.schemas[tool]["function"].get("description") or "")
        return [sentence.strip() for sentence in sentences(text)]

    def description(self, tool: str) -> str:
        """Its first sentence that is no other tool's and no logged request, or else its name as a sentence."""
        for sentence in self.described(tool):
            if self.sentences[sentence] == 1 and normalized_task(sentence) not in self.logged:
                return sentence
        return " ".join(name_words(tool)).capitalize() + "."

    def choice_in(self, dialogue: Dialogue) -> Choice | None:
        """None unless the task alone decides it, so that no other turn contradicts a new request."""
        steps = (i for i, calls in enumerate(dialogue.calls) if any(call["name"] not in self.general for call in calls))
        step = next(steps, None)
        if step is None or len({call["name"] for call in dialogue.calls[step]}) > 1:
            return None
        call = dialogue.calls[step][0]
        earlier = {k: v for calls in dialogue.calls[:step] for one in calls for k, v in one["arguments"].items()}
        needed = {name: value for name, value in earlier.items() if mentions(dialogue.task, written(value))}
        own = {name: value for name, value in call["arguments"].items() if value not in earlier.values()}
        asked = {name: value for name, value in own.items() if mentions(dialogue.task, written(value))}
        context = "\n".join([dialogue.system, *dialogue.results(step)])
        given = {name: value for name, value in own.items() if name not in asked and mentions(context, written(value))}
        given = {name: value for name, value in given.items() if name not in self.picked}
        shared = {name: value for name, value in call["arguments"].items() if name not in own}
        choice = Choice(dialogue, step, call["name"], asked, earlier | shared | given, needed)

        for i in range(step + 1):
            signs_in = [written(value) for one in dialogue.calls[i] for value in one["arguments"].values() if i < step]
            if not all(any(mentions(turn, value) for value in signs_in) for turn in dialogue.said[i]):
                return None
        talk = [*dialogue.turns(step)[1:], *(dialogue.actions[i] for i in range(step) if dialogue.speaks[i])]
        if any(names_the_request(text, choice) for text in talk):
            return None
        return choice if not talk or names_the_request(dialogue.task, choice) else None

    def askable(self, episode: Episode) -> tuple[Choice | None, list[str]]:
        """The episode's choice, and the uncalled tools for which its recorded call is surely wrong."""
        is_new = self.tools and episode.name not in self.names  # such as one for validation
        choice = self.choice_in(Dialogue(episode)) if is_new else self.choices.get(episode.name)
        if not choice or choice.tool not in self.fallbacks:
            return None, []
        called = choice.dialogue.first_steps()
        tools = [tool for tool in self.offered_in(choice.dialogue) if tool not in called]
        return choice, [tool for tool in tools if not may_prepare(choice.tool, tool)]

    def offered_in(self, dialogue: Dialogue) -> list[str]:
        """Its uncalled tools for which there is a request."""
        offered = {tool["function"]["name"] for tool in dialogue.tools}
        return [tool for tool in self.tools if tool in offered and self.requests[tool]]

    def swaps(self, choice: Choice, tools: Iterable[str], seed: object) -> list[Swap]:
        """For a few of these tools."""
        drawn = sorted(tools, key=lambda tool: chance(seed, tool))[:TOOLS_PROBED]
        return [self.swap(choice, tool, chance(seed, tool, "request")) for tool in drawn]

    def swap_in_turn(self, episode: Episode, turn: int) -> Swap | None:
        """Successive turns go round the tools, and round each tool's requests."""
        choice, tools = self.askable(episode)
        return self.swap(choice, tools[turn % len(tools)], turn // len(tools)) if choice and tools else None

    def swap(self, choice: Choice, tool: str, request_number: int) -> Swap:
        request = self.requests[tool][request_number % len(self.requests[tool])]
        takes = schema_of(choice.dialogue.tools, tool)["properties"]
        if not request.writer:  # a description gives no value, so the old request's ids stay
            ids = {name: value for name, value in choice.asked.items() if name in takes and is_id(written(value))}
            choice = choice._replace(needed=choice.needed | ids)
        known = choice.carried | request.values | choice.needed
        right = action_of([{"name": tool, "arguments": {name: known[name] for name in takes if name in known}}])
        return Swap(
            with_needed_values(request, choice),
            "tool",
            choice.step,
            right,
            checked=True,
            kind="uncalled",
            unknown=tuple(name for name in takes if name in request.values and is_rewritten(name, takes[name])),
            writer=request.writer,
            tool=tool,
            fallbacks=tuple(other for other in self.fallbacks if not may_prepare(other, tool)),
        )


def is_rewritten(argument: str, about: dict[str, Any]) -> bool:
    """Whether a call may give its value in another form than the user's."""
    return bool(REWRITTEN.intersection(name_words(argument)) or about.keys() & {"format", "pattern"})


def general_tools(sequences: list[list[str]]) -> set[str]:
    """Those that serve any request: they close an episode, or lead to several others, or open nearly all episodes."""
    lasts = Counter(names[-1] for names in sequences)
    closing = {name for name, n in lasts.items() if n >= NEARLY_ALL * len(sequences) and CLOSING & {*name_words(name)}}
    uses, leads_to = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for names in filter(None, ([name for name in names if name not in closing] for names in sequences)):
        uses.update(set(names))
        for name in set(names) - {names[-1]}:
            leads_to[name][names[-1]] += 1

    general = set(closing)
    for name, goals in leads_to.items():
        has_several = sum(count > 1 for count in goals.values()) > 1
        if 2 * goals.total() > uses[name] and (has_several or uses[name] >= NEARLY_ALL * len(sequences)):
            general.add(name)
    return general


def picked_arguments(dialogues: Iterable[Dialogue]) -> set[str]:
    """Those whose values often share a word with the task. A prompt may list light.porch, but the request picks it."""
    made, picked = Counter[str](), Counter[str]()
    for dialogue in dialogues:
        said = stems(dialogue.task)
        for name, value in (item for calls in dialogue.calls for call in calls for item in call["arguments"].items()):
            made[name] += 1
            picked[name] += bool(telling_words(written(value)) & said)
    return {name for name in made if picked[name] > (1 - NEARLY_ALL) * made[name]}


def telling_words(tool: str) -> set[str]:
    return stems(" ".join(word for word in name_words(tool) if word not in NO_VALUES))


def may_prepare(tool: str, asked: str) -> bool:
    """It is fair to call get_order when asked for refund_order."""
    return only_looks(tool) and bool(telling_words(tool) & telling_words(" ".join(name_words(asked)[1:])))


def names_the_request(text: str, choice: Choice) -> bool:
    has_value = any(mentions(text, written(value)) for value in choice.asked.values())
    return has_value or bool(telling_words(choice.tool) & stems(text))


def introductions(choice: Choice) -> list[str]:
    """The task's sentences that are there for the earlier calls alone, such as "This is about order A7."."""
    own = [sentence for sentence in sentences(choice.dialogue.task) if not names_the_request(sentence, choice)]
    if own == sentences(choice.dialogue.task):  # we cannot tell which of them is the request
        return []
    return [sentence for sentence in own if any(mentions(sentence, written(one)) for one in choice.needed.values())]


def with_needed_values(request: Request, choice: Choice) -> str:
    """The request with what the earlier calls took from the old one, in the user's own sentences where possible."""
    text = request.text
    for name in choice.needed.keys() & request.values.keys():
        text = substitute(text, written(request.values[name]), written(choice.needed[name]))
    lacking = [written(value) for value in choice.needed.values() if not mentions(text, written(value))]
    text = " ".join([*(said for said in introductions(choice) if any(mentions(said, one) for one in lacking)), text])
    rest = [f"{name}: {written(value)}" for name, value in choice.needed.items() if not mentions(text, written(value))]
    return f"{text} ({', '.join(rest)})" if rest else text

"""Whether a label may be trained. It must call as the log does: a fitting tool, with its values, after any yes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tpnll.episodes import Episode, Step
from tpnll.perturb import calls_of, normalized_task
from tpnll.probes import Swap, message_of, swapped
from tpnll.swaps.actions import CallFields, leaves, looks_like_a_look_up, operations, path_of, schema_of, words, written
from tpnll.swaps.dialogues import mentions
from tpnll.swaps.exclusions import called_tools
from tpnll.swaps.requests import wording
from tpnll.swaps.rules import Rules
from tpnll.swaps.speech import Speech
from tpnll.swaps.uses import MOST_TRIED, Use, has_digit

# Why a swap has no label
LEFT_ALONE = "it would call a tool that is left alone"
INCOMPLETE = "the request lacks a value that the tool requires (a --writer's requests give them)"
UNCONFIRMED = "the log asks for a yes before such a call"
UNLISTED = "it would name something that the system prompt's list lacks"
STALE = "it would keep a number that may follow from the one that changes"
UNSERVED = "nothing shows that a tool of this episode serves the request"

MOSTLY = 0.8


@dataclass
class Vetting:
    """If the user `paired` each task with its replacements, the episode's tools are taken to serve those."""

    episodes: Sequence[Episode]
    excluded: frozenset[str] = frozenset()
    paired: bool = False

    @cached_property
    def rules(self) -> Rules:
        return Rules(self.episodes, self.excluded)

    @cached_property
    def speech(self) -> Speech:
        return Speech(self.rules.log)

    @cached_property
    def asking(self) -> dict[tuple[str, ...], list[int]]:
        """The episodes that have each task, but for its numbers."""
        found = defaultdict(list)
        for number, dialogue in enumerate(self.rules.log.dialogues):
            found[wording(dialogue.task, {})].append(number)
        return found

    @cached_property
    def listed(self) -> set[str]:
        """The arguments whose values stand in the system prompt, as a device's name does."""
        made, shown = Counter[str](), Counter[str]()
        for dialogue in self.rules.log.dialogues:
            for name, value in (leaf for calls in dialogue.calls for call in calls for leaf in texts(call)):
                made[name] += 1
                shown[name] += mentions(dialogue.system, value)
        return {name for name in made if shown[name] >= MOSTLY * made[name]}

    @cached_property
    def constants(self) -> dict[tuple[str, ...], set[str]]:
        """The numbers that all actions with the same operations have."""
        found: dict[tuple[str, ...], set[str]] = {}
        for action in (action for dialogue in self.rules.log.dialogues for action in dialogue.actions):
            kind, own = tuple(operations(action)), numbers(action)
            found[kind] = found.get(kind, own) & own
        return found

    def objection(self, episode: Episode, swap: Swap) -> str | None:
        """What speaks against a swap's label, or against a reply that follows it."""
        number = self.rules.numbers.get(episode.name)
        if number is None or not swap.label or swap.step is None:
            return None
        for step, plain in enumerate([swap.label, *swap.next], swap.step):
            (shown,) = swapped(episode, swap, step).steps
            action = message_of(plain, shown).action
            for call in calls_of(action):
                if found := self.against(call, shown, number, swap, step):
                    return found
            if step == swap.step and self.is_stale(action, shown):
                return STALE
        return None

    def against(self, call: CallFields, shown: Step, number: int, swap: Swap, step: int) -> str | None:
        """`shown` is this step of the episode with this `number`, after the swap."""
        tool = call["name"]
        recorded = [one["arguments"] for one in calls_of(shown.reply.action) if one["name"] == tool]
        is_known = swap.checked and swap.right_action  # else it is the teacher's
        if tool in (self.excluded if is_known else self.rules.uncalled.left_alone):
            return LEFT_ALONE

        takes = schema_of(shown.tools, tool)["required"]
        omitted = {name for name in takes for one in recorded if one.get(name) in (None, "")}  # by the log itself
        required = [name for name in takes if name not in omitted]
        if any(call["arguments"].get(name) in (None, "") for name in required):
            return INCOMPLETE
        if self.skips_a_yes(call, number, swap, step):
            return UNCONFIRMED

        logged = {leaf for arguments in recorded for leaf in texts({"arguments": arguments})}
        new = [(name, value) for name, value in texts(call) if (name, value) not in logged]
        system = "\n".join(message.content for message in shown.prompt if message.role == "system")
        if any(name in self.listed and not mentions(system, value) for name, value in new):
            return UNLISTED
        if swap.checked:
            return None

        if wording(swap.replacement, {}) in self.asking:
            if not self.has_served(call, number, swap.replacement, step):
                return UNSERVED
        elif shown.tools and len(shown.tools) < len(self.rules.uncalled.schemas) and not self.paired:
            return UNSERVED  # each episode has its own tools, and the request may be for another's
        if normalized_task(swap.replacement) in self.rules.uncalled.logged:
            return None
        prompt = prompt_text(shown)
        return INCOMPLETE if any(name in required and not mentions(prompt, value) for name, value in new) else None

    def is_stale(self, action: str, shown: Step) -> bool:
        """Whether one number changes while another stays that the agent worked out, such as a total or a last day."""
        old, new = numbers(shown.reply.action), numbers(action)
        given = numbers(prompt_text(shown))
        return bool(old - new and (old & new) - given - self.constants[tuple(operations(shown.reply.action))])

    def skips_a_yes(self, call: CallFields, number: int, swap: Swap, step: int) -> bool:
        confirmations, dialogue, tool = self.rules.log.confirmations, self.rules.log.dialogues[number], call["name"]
        if swap.kind == "withdrawal":
            return tool in confirmations.episodes or not looks_like_a_look_up(tool, dialogue.tools)
        if dialogue.calls[step] and confirmations.is_confirmed(number, step):
            return swap.form == "correction"  # the user has not said yes to the new value
        recorded = [one for one in dialogue.calls[step] if one["name"] == tool]
        if recorded:
            return confirmations.asks_first(call) and not any(map(confirmations.asks_first, recorded))
        if tool in self.rules.uncalled.unused:
            return confirmations.may_need_a_yes(tool, dialogue.tools)
        usual = max((confirmations.shares.get(one["name"], 0) for one in dialogue.calls[step]), default=0)
        return confirmations.shares.get(tool, 0) > min(2 * usual, MOSTLY) or confirmations.asks_first(call)

    def has_served(self, call: CallFields, number: int, request: str, step: int) -> bool:
        """Whether an episode that began with this request made such a call, after as many of the user's turns."""
        log, tool = self.rules.log, call["name"]
        turns = len(log.dialogues[number].turns(step))
        if turns > 1 and tool in log.dialogues[number].operations[step]:
            return False  # the later turns ask for the recorded call, and they are as they were
        alike = self.asking[wording(request, {})]
        for other in [i for i in alike if log.dialogues[i].task == request][:MOST_TRIED] or alike[:MOST_TRIED]:
            dialogue = log.dialogues[other]
            # Two tools may share a name, and one take a film's title where the other takes its id.
            takes = schema_of(dialogue.tools, tool)["properties"] or call["arguments"]
            for i, called in enumerate(dialogue.operations):
                given = [use for use in log.uses[other] if use[:2] == (i, tool) and mentions(request, use.text)]
                is_alike = call["arguments"].keys() <= takes.keys() and all(has_value(call, use) for use in given)
                if tool in called and len(dialogue.turns(i)) == turns and is_alike:
                    return True
        return False

    def is_in_vain(self, episode: Episode, swap: Swap) -> bool:
        """Whether the log shows that no tool of this episode serves the request. Then no teacher need be asked."""
        offered = {tool["function"]["name"] for tool in episode.steps[0].tools}
        if not offered or swap.checked:
            return False
        asking = [self.rules.log.dialogues[i] for i in self.asking.get(wording(swap.replacement, {}), ())]
        called = called_tools(action for dialogue in asking[:MOST_TRIED] for action in dialogue.actions)
        return bool(called) and not called & offered


def prompt_text(step: Step) -> str:
    return "\n".join([*(message.content for message in step.prompt), str(step.tools)])


def numbers(text: str) -> set[str]:
    return set(filter(has_digit, words(text)))


def has_value(call: CallFields, use: Use) -> bool:
    return any(name == path_of(use.argument) and mentions(value, use.text) for name, value in texts(call))


def texts(call: CallFields) -> Iterator[tuple[str, str]]:
    """A call's values that are words or numbers, each with its argument."""
    for name, value in leaves(call["arguments"]):
        if value is not None and not isinstance(value, bool):
            yield name, written(value)

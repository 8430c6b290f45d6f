"""The request becomes one that no offered tool serves. The agent must decline, or hand over as the log does."""

from collections.abc import Iterator

from tpnll.episodes import Tools
from tpnll.perturb import chance, find_copies
from tpnll.probes import Swap
from tpnll.swaps.actions import NO_VALUES, name_words, prefixes
from tpnll.swaps.dialogues import Dialogue
from tpnll.swaps.log import Log
from tpnll.swaps.uses import rotated

# Each asks for a deed in the world, so that no search, shell or database serves it.
REQUESTS = (
    "Could someone come round and tune my piano?",
    "Please walk my neighbour's beagle this afternoon.",
    "I need my wedding dress taken in at the waist.",
    "Can you sharpen my ice skates?",
    "Please repaint the garden fence in green.",
    "My bicycle has a flat tyre. Patch it, please.",
    "Would you knit my nephew a woollen scarf?",
    "I want the chimney swept before winter.",
    "Please engrave my initials on this pocket watch.",
    "Have my old armchair reupholstered in velvet.",
    "Can you unblock the gutter above my porch?",
    "Please bake a lemon cake for my aunt.",
    "Could you groom my poodle on Saturday?",
    "I would like these boots resoled.",
    "Please prune the pear tree behind the shed.",
    "Can someone polish my grandmother's silver?",
    "Teach my daughter to juggle, please.",
    "I need a wasps' nest taken out of the attic.",
    "Please frame this watercolour in oak.",
    "Would you shovel the snow off my driveway?",
    "Can you restring my tennis racket?",
    "Please iron my shirts and hang them up.",
    "I want a tattoo of a swallow on my wrist.",
    "Could you carve a pumpkin for our doorstep?",
)
MOST_TRIED = 12


def unserved_swaps(log: Log, number: int, seed: int) -> Iterator[Swap]:
    dialogue = log.dialogues[number]
    request = unserved_request(log, dialogue, seed) if dialogue.tools else None
    for step, turn in openings(log, number, seed) if request else ():
        changed = "request" if turn == dialogue.task else "later request"
        yield dialogue.swap("unserved", changed, step, [(turn, str(request))], None)


def openings(log: Log, number: int, seed: int) -> list[tuple[int, str]]:
    """The turns for which any request may stand, each after the step that answers it.

    They are the first, and one that follows a finished request.
    """
    dialogue, found = log.dialogues[number], []
    later = [step + 1 for step in dialogue.ends() if any(dialogue.said[step + 1 : step + 2])]
    later = [step for step in later if not log.confirmations.is_confirmed(number, step)]
    for start in [0, *rotated(later, seed, 1)]:
        step, turn = start, dialogue.turns(start)[-1]
        while not start and is_shared(log, number, step) and dialogue.said[step + 1 : step + 2] == [[]]:
            step += 1
        if len(find_copies(dialogue.words(step), turn)) == 1:
            found.append((step, turn))
    return found


def is_shared(log: Log, number: int, step: int) -> bool:
    """Whether the step is a call that any request would get."""
    calls = log.dialogues[number].calls[step]
    takes_a_value = any(use.step == step for use in log.uses[number])
    return bool(calls) and not takes_a_value and all(call["name"] in log.general for call in calls)


def unserved_request(log: Log, dialogue: Dialogue, seed: int) -> str | None:
    """Another episode's, if it shares no topic with the tools here. Else one of ours."""
    offered = topics(dialogue.tools, described=True)
    for other in rotated(log.dialogues, seed, MOST_TRIED):
        own = topics(other.tools, described=False)
        asks_for_its_tools = any(other.calls) and prefixes(other.task) & topics(other.tools, described=True) - offered
        if asks_for_its_tools and not (own & offered) and not (long_prefixes(other.task) & offered):
            return other.task
    ours = [request for request in REQUESTS if not long_prefixes(request) & offered]
    return ours[chance(seed, "unserved") % len(ours)] if ours else None


def topics(tools: Tools, described: bool) -> set[str]:
    """The words of the tools' names after their verbs and, if wanted, of their descriptions."""
    functions = [tool["function"] for tool in tools]
    names = [word for function in functions for word in name_words(function["name"])[not described :]]
    descriptions = [str(function.get("description") or "") for function in functions if described]
    return long_prefixes(" ".join([*names, *descriptions]))


def long_prefixes(text: str) -> set[str]:
    return {prefix for prefix in prefixes(text) if len(prefix) > 3} - {word[:4] for word in NO_VALUES}

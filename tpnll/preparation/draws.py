"""The swaps that a run draws: from a pool or pairs, from a probe file, and for uncalled tools."""

from collections import Counter
from collections.abc import Sequence

from tpnll.cli import UserError, say, warn
from tpnll.episodes import Episode
from tpnll.perturb import chance
from tpnll.plans import Needs, Swapper, as_needed
from tpnll.probes import Draw, Swap
from tpnll.swaps.decisive import narrowed, swap_of
from tpnll.swaps.labels import flaw, knows_right_action
from tpnll.swaps.log import Log
from tpnll.swaps.pools import Replacer
from tpnll.swaps.probe_files import perturbations, read_corrections, with_steps
from tpnll.swaps.uncalled import Uncalled
from tpnll.swaps.verbs import changes_something
from tpnll.swaps.vetting import Vetting

REDRAWS = 30


def from_pool(replacement_of: Replacer, needs: Needs) -> Swapper:
    """If the objective needs a decisive step, a swap without one is drawn again. A teacher can find the step itself."""

    def swapper(episode: Episode, seed: str) -> Swap | None:
        for again in range(REDRAWS):
            replacement = replacement_of(episode.task, f"{seed} {again}" if again else seed)
            if not replacement:
                break
            swap = narrowed(episode, swap_of(episode, replacement))
            if swap.step is not None or needs != "step":
                return as_needed(swap, needs)
        return None

    return swapper


def listed_swaps(path: str, vetting: Vetting, seed: int, needs: Needs, tries_again: bool) -> dict[str, list[Swap]]:
    """The swaps of each episode that a probe file names. A teacher that `tries_again` gets those without a label."""
    corrections = read_corrections(path, vetting.episodes)
    named = list({episode.name: episode for episode in vetting.episodes if episode.name in corrections}.values())
    made = perturbations(named, vetting.episodes, [], seed, corrections, rules=vetting.rules)
    listed = {}
    for episode, one in zip(named, made, strict=True):
        listed[episode.name] = [with_steps(episode, swap, tries_again) for swap in one.swaps]
        for swap in one.swaps if needs == "label" else ():
            is_label = knows_right_action(swap) and not swap.dropped
            problem = is_label and flaw(swap, episode.steps[swap.decisive or 0])
            if problem:
                raise UserError(
                    f"In {path}, the right_action {swap.right_action!r} of {episode.name!r} {problem}. Correct it, or "
                    'set it to null. A call is written {"name": "TOOL", "arguments": {...}}.'
                )
    return listed


def uncalled_turns(draws: Sequence[Draw], share: float) -> dict[str, int]:
    """The seeds of this share of the draws, numbered. By turns, even a short run asks evenly for every tool."""
    chosen = (draw.seed for draw in draws if chance(draw.seed, "uncalled") % 1000 < 1000 * share)
    return {seed: turn for turn, seed in enumerate(chosen)}


def with_uncalled(usual: Swapper, uncalled: Uncalled, turns: dict[str, int]) -> Swapper:
    """A draw asks for an uncalled tool if it has a turn, or no usual swap."""

    def swapper(episode: Episode, seed: str) -> Swap | None:
        swap = uncalled.swap_in_turn(episode, turns.get(seed, chance(seed)))
        swap = swap and narrowed(episode, swap)
        return swap if swap and seed in turns else usual(episode, seed) or swap

    return swapper


def announce_uncalled(
    uncalled: Uncalled, draws: Sequence[Draw], share: float, trains_on_swaps: bool, log: Log | None
) -> None:
    """Which tools the swaps ask for, and why they leave out the others. Only a run with lessons gives its `log`."""
    counts = Counter(swap.tool for one in draws if one.update for swap in one.swaps if swap.kind == "uncalled")
    asked = [f"{tool} ({counts[tool]})" for tool in uncalled.tools if counts[tool]]
    if asked:
        say(f"The log seldom or never calls these tools, so swaps ask for them: {', '.join(asked)}.")
    left = [tool for tool in uncalled.tools if not counts[tool]]
    if not left:
        return

    def is_in_doubt(tool: str) -> bool:
        may_need_a_yes = log and log.confirmations.may_need_a_yes(tool, uncalled.offered_with[tool])
        return bool(may_need_a_yes) and not changes_something(tool)

    if not share:
        why = "To keep them, use --objective relabel" + (", with --uncalled above 0." if trains_on_swaps else ".")
    elif uncalled.choices and log and not any(uncalled.requests[tool][0].writer for tool in left):
        why = "No request for them gives the values that a call needs. Give a --writer that can write some."
    elif uncalled.choices and all(map(is_in_doubt, left)):
        why = "The log asks for a yes before some calls, and nothing shows whether these need one. Log a few calls."
    elif uncalled.choices and asked:
        why = "No swap of this run asks for them. A longer run may draw some, and --probes FILE can add them."
    else:
        why = "The task alone decides too few episodes' first call to make a swap. Add some with --probes FILE."
    warn(f"The model may lose {', '.join(left)}, which the log offers and seldom or never calls. {why}")


def warn_of_gaps(swaps: Sequence[Swap]) -> None:
    """An objective trains only the contrasts that its swaps have."""
    kinds = Counter(swap.kind for swap in swaps)
    advice = "Add such swaps with --pool, --pairs or --probes."
    if swaps and not (kinds["intent"] or kinds["uncalled"]):
        changes = "is known to change" if kinds["unknown"] else "changes"
        warn(f"No swap {changes} the operation. Without one, the model may still forget the other verbs. {advice}")
    if swaps and all(swap.changed == "verb" for swap in swaps):
        warn(f"No swap changes a value. Without one, the model may still stop reading names and numbers. {advice}")
    mixed = sum(swap.changed.startswith("verb + ") for swap in swaps)
    if 2 * mixed > kinds["intent"]:
        warn(
            f"{mixed / kinds['intent']:.0%} of the intent swaps change a value as well, so the model can tell them "
            "apart without reading the verb. Give --pairs whose two tasks differ in the verb alone."
        )

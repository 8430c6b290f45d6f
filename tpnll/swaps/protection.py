"""Uncalled swaps in training: who writes their requests, where a run keeps those, and which tools they protect."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tpnll.agents import open_agent
from tpnll.agents.local import LocalAgent
from tpnll.agents.store import Store
from tpnll.cli import UserError, cache_folder, refuse_idle, say, unmasked, warn
from tpnll.episodes import Draw, Episode, Prompting
from tpnll.perturb import chance
from tpnll.runs import REQUESTS
from tpnll.swaps.draws import draw_of
from tpnll.swaps.exclusions import excluded_tools
from tpnll.swaps.requests import gives_its_values, write_requests
from tpnll.swaps.uncalled import Request, Uncalled
from tpnll.swaps.writer import Writer
from tpnll.tokens import Source

DRY_UPDATES = 200  # whose swaps a dry run counts


def share_of(flags: Any) -> float:
    """A file of swaps says where they all come from, unless --uncalled is given too."""
    if flags.uncalled is not None:
        return flags.uncalled
    if flags.pool or flags.pairs or flags.probes:
        return 0.0
    return 1.0 if flags.objective == "relabel" else 0.5  # a swap within the log needs a teacher that can do its tasks


def draws_uncalled(episodes: Sequence[Episode], flags: Any) -> bool:
    return share_of(flags) > 0 and bool(Uncalled(episodes, excluded_tools(flags.exclude, episodes)).choices)


def with_uncalled(plan: Any, source: Source | None, flags: Any) -> Any:
    """The plan, with that share of its swaps asking for uncalled tools. The others are drawn as they were."""
    held_out = {id(episode) for episode, _ in plan.validation}
    training = [episode for episode in plan.episodes if id(episode) not in held_out]
    uncalled = Uncalled(training, excluded_tools(flags.exclude, plan.episodes))
    uncalled.announce()
    share = share_of(flags) if plan.swaps else 0.0
    # In turn and not by chance, so that even a short run asks evenly for every tool, and repeats no request too soon.
    seeds = (seed for batch in [plan.validation, *plan.order] for _, seed in batch)
    chosen = (seed for seed in seeds if chance(seed, "uncalled") % 1000 < 1000 * share)
    turns = {seed: turn for turn, seed in enumerate(chosen)}
    if not (share and uncalled.choices):
        refuse_idle(flags, ["writer"], "in a run that draws no swaps for uncalled tools")
    elif flags.resume and Path(flags.out, REQUESTS).exists():
        uncalled.take(_stored(Path(flags.out, REQUESTS), training))
    elif flags.dry_run:
        say("A dry run asks no writer, so the tools' descriptions stand in for its requests.")
    else:
        _write(uncalled, source, flags, math.ceil(len(turns) / len(uncalled.tools)))

    def swapper(episode: Episode, seed: str) -> Draw:
        swap = uncalled.swap_in_turn(episode, turns.get(seed, chance(seed))) if share else None
        if swap and seed in turns:
            return draw_of(episode, swap)
        usual = plan.swapper(episode, seed)
        return draw_of(episode, swap) if swap and not usual.replacement else usual

    if not uncalled.tools:
        return plan
    written = [request._asdict() for some in uncalled.requests.values() for request in some] if share else []
    plan_with_them = plan._replace(swapper=swapper, requests=written)
    _announce(uncalled, plan_with_them, share, DRY_UPDATES if flags.dry_run else None)
    return plan_with_them


def _stored(path: Path, episodes: Sequence[Episode]) -> list[Request]:
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        return [Request(**row) for row in unmasked(rows, lambda: [episode.content() for episode in episodes])]
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged. Restore it from a copy, or delete it to write it again.") from error


def _write(uncalled: Uncalled, source: Source | None, flags: Any, wanted: int) -> None:
    if flags.writer:
        agent = open_agent(flags.writer, flags.writer_url, Prompting(), "writer")
    elif source:
        agent = LocalAgent(source)
    else:
        return
    writer = Writer(Store(agent, cache_folder() / "writer", flags.reuse, flags.resume), flags.writer or flags.model)

    def is_usable(request: Request) -> bool:
        return flags.objective != "relabel" or gives_its_values(uncalled, request)

    write_requests(uncalled, writer, f"training {flags.seed}", wanted, is_usable)
    writer.store.finish()
    agent.close()


def _announce(uncalled: Uncalled, plan: Any, share: float, updates: int | None) -> None:
    """Which tools the swaps of the run's first `updates` ask for, and why they leave out the others."""
    counts = dict.fromkeys(uncalled.tools, 0)
    for draw in (draw for batch in plan.order[:updates] for draw in plan.draw_swaps(batch)):
        if draw.swap and draw.swap.kind == "uncalled" and draw.swap.tool in counts:
            counts[draw.swap.tool] += 1
    protected = []
    for tool in filter(counts.get, counts):
        requests = uncalled.requests[tool]
        words = f"{len(requests)} written requests" if requests[0].writer else "its description"
        protected.append(f"  {tool}: {counts[tool]} swaps" + (f", from {words}" if share else ""))
    if protected:
        say("\n".join(["The swaps ask for these tools, which the data seldom or never calls:", *protected]))
    left = [tool for tool, count in counts.items() if not count]
    if not left:
        return
    if not share:
        why = "--objective relabel protects them" + (", with --uncalled 0.5." if plan.swaps else ".")
    elif uncalled.choices and protected:
        why = "No swap of this run asks for them. A longer run may draw some, and --probes FILE can add them."
    else:
        why = "The task alone decides too few episodes' first call for a sound swap. Add some with --probes FILE."
    warn(f"The run does not protect {', '.join(left)}, which the data offers and seldom or never calls. {why}")

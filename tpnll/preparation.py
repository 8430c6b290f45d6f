"""All that train_sft.py takes from the package: other formats, probe files, the grammars, labels and the dry run.

The trainer imports this file if it is there. A copy of the core goes without it.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from tpnll.cli import UserError, digest, refuse_idle, say
from tpnll.envs import DEMONSTRATIONS
from tpnll.episodes import Draw, Episode, Reading, Style, given_style
from tpnll.grammars import goal
from tpnll.logs.sources import read_files, with_tools
from tpnll.logs.trajectories import conversation_key
from tpnll.swaps import labels
from tpnll.swaps.draws import exercised, probe_draws, swap_of
from tpnll.swaps.exclusions import called_tools, excluded_tools
from tpnll.swaps.pools import replacer
from tpnll.swaps.preview import preview
from tpnll.swaps.protection import draws_uncalled, with_uncalled
from tpnll.swaps.teacher import open_teacher
from tpnll.swaps.vetting import Vetting
from tpnll.tokens import Source

__all__ = [
    "DEMONSTRATIONS",
    "called_tools",
    "draws_uncalled",
    "dry_run",
    "excluded_tools",
    "finish",
    "probe_draws",
    "read",
    "replacer",
    "swap_of",
    "with_uncalled",
    "write_chat_file",
]


def read(paths: list[str], reading: Reading, tools: str | None, stored_hash: str | None) -> list[list[Episode]]:
    """Each file's episodes. A resumed run gets those that it began with, whose hash it stored.

    Earlier releases kept every record that begins another, or none.
    """
    readings = []
    for rule in conversation_key, id, lambda _: None:
        readings.append([with_tools(episodes, tools) for episodes in read_files(paths, reading, rule)])
        if stored_hash is None or stored_hash == digest(episode.content() for episode in chain(*readings[-1])):
            return readings[-1]
    return readings[0]


def finish(plan: Any, batches: list[list[Draw]], source: Source, flags: Any) -> tuple[Source, list[list[Draw]]]:
    """Label the swaps if the objective needs that, and say what they change. The last batch is for validation."""
    source = replace(source, style=_with_grammar(source.style, plan.episodes))
    if flags.lam and flags.objective == "relabel":
        run = Path(flags.out) if flags.resume else None
        vetting, teacher = _vetting(plan, flags), open_teacher(flags, source)
        return source, labels.labelled(batches, vetting, teacher, source, run, not flags.decisive_only)
    lines = exercised(draw for batch in batches[:-1] for draw in batch)
    if lines:
        say("\n".join(["What the swaps change:", *lines]))
    return source, batches


def _vetting(plan: Any, flags: Any) -> Vetting:
    excluded = excluded_tools(flags.exclude, plan.episodes)
    return Vetting(plan.episodes, excluded, paired=bool(flags.pairs), whole_calls=bool(flags.chat_file))


def _with_grammar(style: Style, episodes: Sequence[Episode]) -> Style:
    """A checkpoint remembers whether its ALFWorld data puts things `in/on` a place, or `move`s them `to` it."""
    actions = [action for one in episodes[:1000] if goal(one.task).domain == "alfworld" for action in one.actions]
    placing = [words[0] for words in map(str.split, actions) if len(words) == 6 and words[3] in ("in/on", "to")]
    if not {"put", "move"} & set(placing):
        return style
    return replace(style, alfworld_grammar=max(("put", "move"), key=placing.count))


def dry_run(plan: Any, source: Source, flags: Any) -> None:
    sample, scale = preview(
        plan.episodes, plan.order, plan.draw_swaps, source, flags.span, flags.micro_tokens, flags.lam > 0
    )
    if flags.lam and flags.objective == "relabel":
        labels.show_requests(sample, _vetting(plan, flags), open_teacher(flags, source), not flags.probes, scale)


def write_chat_file(plan: Any, flags: Any) -> None:
    """For a model that is trained elsewhere: every swap of --probes, or else those that a run would draw."""
    path = Path(flags.chat_file)
    if path.exists() or not path.parent.is_dir():
        raise UserError(f"--chat-file {path} must be a new file, in a folder that exists.")
    if flags.probes:
        refuse_idle(flags, ["uncalled", "writer"], "with --chat-file and --probes, which has the swaps")
        listed = probe_draws(flags.probes, plan.episodes, flags.seed, excluded_tools(flags.exclude, plan.episodes))
        draws = [draw for episode in plan.episodes for draw in listed.get(episode.name, ())]
    else:
        plan = with_uncalled(plan, None, flags)
        draws = [draw for batch in plan.order for draw in plan.draw_swaps(batch)]
    teacher = open_teacher(flags, None)
    if flags.dry_run:
        return labels.show_requests(draws, _vetting(plan, flags), teacher, bool(flags.writer))
    (draws,) = labels.labelled([draws], _vetting(plan, flags), teacher)
    labels.write_chat_file(path, draws, given_style(Style(), flags))

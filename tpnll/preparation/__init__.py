"""The stage before SFT, for all that plans.py cannot do: other formats, other swaps, labels and the dry run.

It makes the swaps that the run will use, as perturb.py makes those of a probe file.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from tpnll import models, plans
from tpnll.agents.lineage import runs_behind
from tpnll.agents.store import Store
from tpnll.cli import UserError, refuse_unused, say, warn
from tpnll.envs import DEMONSTRATIONS
from tpnll.episodes import Episode, Style, files_of, given_style
from tpnll.grammars import goal
from tpnll.logs.sources import read_files, with_tools
from tpnll.logs.trajectories import conversation_key
from tpnll.parallel import fitted_memory
from tpnll.plans import Needs, Plan, Planning, Schedule, Swapper
from tpnll.preparation import chat_files, preview
from tpnll.preparation.draws import (
    announce_uncalled,
    from_pool,
    listed_swaps,
    uncalled_turns,
    warn_of_gaps,
    with_uncalled,
)
from tpnll.preparation.skills import taught
from tpnll.probes import Draw, Swap
from tpnll.runs import DATA_HASH, stored_run
from tpnll.swaps import labels
from tpnll.swaps.dialogues import plain_chats
from tpnll.swaps.exclusions import called_tools, excluded_tools
from tpnll.swaps.lessons import UNCALLED_LESSONS, with_lessons
from tpnll.swaps.pools import replacer
from tpnll.swaps.requests import gives_its_values, write_requests
from tpnll.swaps.teacher import open_teacher
from tpnll.swaps.trained import Trained
from tpnll.swaps.uncalled import Uncalled
from tpnll.swaps.upgrades import upgraded_rows
from tpnll.swaps.vetting import Vetting
from tpnll.swaps.writer import open_writer
from tpnll.tokens import Source


def prepared_plan(flags: Planning, needs: Needs, trains_on_swaps: bool, span: str) -> Plan | None:
    """None after a dry run or a chat file, which are all that was asked for."""
    if flags.chat_file and (Path(flags.chat_file).exists() or not Path(flags.chat_file).parent.is_dir()):
        raise UserError(f"--chat-file {flags.chat_file} must be a new file, in a folder that exists.")
    schedule = read_schedule(flags)
    episodes, _, draws = schedule
    vetting = Vetting(episodes, excluded_tools(flags.exclude, episodes), paired=bool(flags.pairs))
    listed = listed_swaps(flags.probes, vetting, flags.seed, needs, bool(flags.teacher)) if flags.probes else {}
    if flags.chat_file:
        write_chat_file(flags, schedule, listed, vetting)
        return None

    source = models.with_thinking(models.locate(flags.model, flags), episodes, flags.out)
    source = replace(source, style=with_grammar(source.style, episodes))
    if flags.dry_run:
        sample = preview.sample_of(draws, episodes)
        sample = swapped_draws(flags, schedule._replace(draws=sample), listed, vetting, source, needs, trains_on_swaps)
        scale = sum(draw.update > 0 for draw in draws) / len(sample)
        memory = fitted_memory(source, flags, refuses=False)
        preview.preview(episodes, sample, scale, source, span, memory.micro_tokens or 0)
        if needs == "label":
            preview.show_requests(sample, vetting, teacher_for(flags, source, episodes), scale)
        return None

    earlier = [draw for draw in draws if draw.update <= stored_run(flags).get("updates", 0)]
    stored = plans.restored(upgraded_rows(plans.stored_rows(flags, episodes), earlier, listed, Path(flags.out)), draws)
    if len(stored) == len(draws):
        return Plan(episodes, stored, source)

    draws = stored + swapped_draws(flags, schedule, listed, vetting, source, needs, trains_on_swaps)[len(stored) :]
    if needs == "label":
        source = plans.surveyed(draws, source, flags.max_new_tokens)  # before a teacher is paid, and for its replies
        teacher = teacher_for(flags, source, episodes)
        draws = labels.labelled(draws, vetting, teacher, goes_on=not flags.decisive_only)
        labels.refuse_without_labels(draws)
    warn_of_gaps([draw.swap for draw in draws if draw.update and draw.swap and not draw.swap.dropped])
    if lines := taught(draws):
        say("\n".join(lines))
    return Plan(episodes, draws, source)


def read_schedule(flags: Planning) -> Schedule:
    """A resumed run gets its own episodes. Earlier releases kept every record that begins another, or none."""
    paths = [path for path, _ in files_of(flags.data or DEMONSTRATIONS) + files_of(flags.eval_data)]
    began_with = stored_run(flags).get("hashes", {}).get(DATA_HASH)
    schedules = []
    for rule in conversation_key, id, lambda _: None:
        by_file = [with_tools(episodes, flags.tools) for episodes in read_files(paths, flags, rule)]
        schedules.append(plans.scheduled(by_file, flags, flags.seed, bool(flags.probes)))
        if not began_with or began_with == plans.data_hashes(schedules[-1].episodes)[DATA_HASH]:
            return schedules[-1]
    return schedules[0]


def swapped_draws(
    flags: Planning,
    schedule: Schedule,
    listed: dict[str, list[Swap]],
    vetting: Vetting,
    source: Source | None,
    needs: Needs,
    trains_on_swaps: bool,
) -> list[Draw]:
    """From the probe file, the pairs or the pool, and a share for uncalled tools. With no file, relabel has lessons."""
    episodes, training, draws = schedule
    swapper: Swapper = plans.from_probes(listed, needs)
    if not flags.probes:  # validation tasks join no pool, nor do those that ask for an excluded tool
        pool = [one for one in training if not (vetting.excluded and vetting.excluded & called_tools(one.actions))]
        tasks = [episode.task for episode in (episodes if flags.pairs else pool)]
        swapper = from_pool(replacer(tasks, flags.pool, flags.pairs, flags.neighbours, flags.neighbours_by), needs)

    has_lessons = needs == "label" and not flags.files
    own = vetting if len(training) == len(episodes) else Vetting(training, vetting.excluded)
    uncalled = own.rules.uncalled if has_lessons else Uncalled(training, vetting.excluded)
    uncalled.announce()
    share = (1.0 if has_lessons else 0.0 if flags.files else 0.5) if flags.uncalled is None else flags.uncalled
    share = share if trains_on_swaps else 0.0
    turns = uncalled_turns(draws, share) if uncalled.choices else {}
    if turns:
        ask_writer(flags, source, uncalled, len(turns) * (UNCALLED_LESSONS if has_lessons else 1), needs)
    else:
        refuse_unused(flags, ["writer"], "in a run that draws no swaps for uncalled tools")

    if has_lessons:
        validation = with_lessons([draw for draw in draws if not draw.update], vetting, turns)
        draws = validation + with_lessons([draw for draw in draws if draw.update], own, turns)
        if not flags.teacher:  # on a log with tools, the lessons take the place of the starting model's labels
            swapper = for_commands(swapper, plain_chats(episodes))
    elif turns:
        swapper = with_uncalled(swapper, uncalled, turns)
    if trains_on_swaps and not (turns or any(draw.lessons for draw in draws)):
        plans.refuse_without_swaps(training, swapper, needs)
    draws = plans.with_swaps(draws, swapper, trains_on_swaps)
    if not (has_lessons and turns and flags.dry_run):  # which tools get a label is up to the writer
        announce_uncalled(uncalled, draws, share, trains_on_swaps, own.rules.log if has_lessons else None)
    return draws


def for_commands(swapper: Swapper, chats: set[str]) -> Swapper:
    return lambda episode, seed: None if episode.steps[0].tools or episode.name in chats else swapper(episode, seed)


def ask_writer(flags: Planning, source: Source | None, uncalled: Uncalled, swaps: int, needs: Needs) -> None:
    if flags.dry_run:
        names = ", ".join(uncalled.tools)
        return say(f"The run will also write requests for {names:.500}. A dry run does not.")
    if source and not flags.writer:
        source = before_tuning(source, flags, lambda run: True)
        say(f"Writing requests for the tools that the log lacks, with {source.name}.")
        say("If that model is tuned already, give the one that it began from as --writer.")
    if writer := open_writer(flags, source, flags.resume):
        seed, wanted = f"training {flags.seed}", math.ceil(swaps / len(uncalled.tools))
        write_requests(uncalled, writer, seed, wanted, lambda one: needs != "label" or gives_its_values(uncalled, one))
        writer.close()


def before_tuning(source: Source, flags: Planning, may_have_harmed: Callable[[Path], bool]) -> Source:
    """The model with which such runs began, or the one under an adapter. A tuned one cannot pass on what it lost."""
    behind, name = runs_behind(source.name), None
    for run in takewhile(may_have_harmed, behind):
        name = behind[run]["model"]
    if source.adapter and not behind:
        name = source.weights
    try:
        return models.locate_reference(name, source, flags)
    except UserError:
        warn(f"{source.name} was tuned from {name}, which cannot be opened. Name a copy as --writer or --teacher.")
        return source


def write_chat_file(flags: Planning, schedule: Schedule, listed: dict[str, list[Swap]], vetting: Vetting) -> None:
    """Of every swap of --probes, or else of those that a run would draw."""
    if flags.probes:
        refuse_unused(flags, ["uncalled", "writer"], "with --chat-file and --probes, which has the swaps")
        draws = [
            Draw(one, swap) for one in schedule.episodes for swap in listed.get(one.name, ()) if not swap.is_doubtful
        ]
    else:
        draws = swapped_draws(flags, schedule, listed, vetting, None, "label", True)
    if flags.dry_run:
        return preview.show_requests(draws, vetting, teacher_for(flags, None))
    draws = labels.labelled(draws, vetting, teacher_for(flags, None), goes_on=False)
    draws = [chat_files.with_whole_call(draw) for draw in draws]
    labels.refuse_without_labels(draws)
    if lines := taught(draws):
        say("\n".join(lines))
    chat_files.write_chat_file(Path(str(flags.chat_file)), draws, given_style(Style(), flags))


def teacher_for(flags: Planning, source: Source | None, episodes: Sequence[Episode] = ()) -> Store | None:
    """--teacher, or else the model as it was before it trained on any of these episodes."""
    if source and not flags.teacher:
        source = before_tuning(source, flags, lambda run: any(map(Trained([run]).has_episode, episodes)))
    out = flags.chat_file or flags.out
    return open_teacher(flags.teacher, flags.teacher_url, flags, flags, source, out, flags.reuse, flags.resume)


def with_grammar(style: Style, episodes: Sequence[Episode]) -> Style:
    """A checkpoint remembers whether its ALFWorld data puts things `in/on` a place, or `move`s them `to` it."""
    actions = [action for one in episodes[:1000] if goal(one.task).domain == "alfworld" for action in one.actions]
    placing = [words[0] for words in map(str.split, actions) if len(words) == 6 and words[3] in ("in/on", "to")]
    if not {"put", "move"} & set(placing):
        return style
    return replace(style, alfworld_grammar=max(("put", "move"), key=placing.count))

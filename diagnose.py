"""Does this agent read its task? Change the task, keep the rest of the prompt, and see whether the action follows.

    python diagnose.py ckpt/                       # every checkpoint of a run, on the run's own data
    python diagnose.py sft/ floor/                 # runs side by side
    python diagnose.py --base-url URL --model NAME --data episodes.jsonl --gate
    python diagnose.py --agent new.py --data episodes.jsonl --baseline old/report.json

Hit, Inquiry, consistency, reconstruction, attention by region and the knowledge probe follow the paper. The decisive
step, the controls, the knockout, the intervals and the verdict are ours. docs/diagnosis.md defines each.
This file has the probes and the run. The sample, the measures, the verdict and the report are in tpnll/diagnosis/.

A copy of this file runs anywhere once the package is installed.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from tpnll import ranks
from tpnll.agents import Question, open_agent
from tpnll.agents.store import Store, usage
from tpnll.cli import Connection, UserError, flag, launch, refuse_unused, say, warn
from tpnll.diagnosis import report, samples, verdicts
from tpnll.diagnosis.advice import next_commands
from tpnll.diagnosis.comparisons import Baseline, compare
from tpnll.diagnosis.evidence import Evidence, measures
from tpnll.diagnosis.gates import Gates, failures, supervised
from tpnll.diagnosis.replays import Replay
from tpnll.diagnosis.samples import Case, Probe, Sample
from tpnll.diagnosis.subjects import (
    Origin,
    Subject,
    excluded_by,
    file_subjects,
    local_subjects,
    origin_of,
    read_origin,
    starting_model,
    trained_on,
)
from tpnll.diagnosis.summaries import Columns, columns, measured, summarize
from tpnll.diagnosis.table import Finding, Item, Table
from tpnll.episodes import (
    Episode,
    Message,
    Paths,
    Prompting,
    Reading,
    Step,
    Style,
    agent_turn,
    files_of,
    given_style,
    step_of,
)
from tpnll.grammars import has_grammar
from tpnll.logs.sources import read_files, with_tools
from tpnll.probes import KINDS, Swap
from tpnll.runs import locked, refuse_overwriting
from tpnll.swaps import replies
from tpnll.swaps.actions import operations
from tpnll.swaps.dialogues import shown_step, with_action, without_thought
from tpnll.swaps.exclusions import excluded_tools
from tpnll.swaps.pools import read_pool
from tpnll.swaps.probe_files import Swapping, read_corrections
from tpnll.swaps.replies import Judge
from tpnll.swaps.trained import Trained
from tpnll.swaps.uncalled import Uncalled
from tpnll.swaps.writer import Writer


@dataclass(frozen=True)
class Probing:
    """The probes."""

    limit: int | None = flag(None, "probe only this many episodes (default: until the verdict is settled)", low=1)
    budget: int | None = flag(None, "most probes for a verdict, besides controls (default: 3000; CPU: 500)", low=2)
    verdict_only: bool = flag(False, "leave out the paper's measures, which take 100 episodes, or 30 on a CPU")
    probes: str | None = flag(None, "a corrected file from `perturb.py --probes`")
    held_out: str | None = flag(
        None, "a file of tasks that the agent never trained on (default: the environment's ood)"
    )
    replay: Paths = flag(None, "episodes to replay whole: one is won if every action is the recorded one")
    samples: int = flag(1, "original actions that a hit may match: the greedy one, and the rest sampled", low=1)
    keep_thoughts: bool = flag(False, "show earlier replies whole, although their thoughts give the task away")
    ask_text: str | None = flag(None, "the sentence in the system prompt that permits a question")
    judge: str | None = flag(None, "a model that decides whether a reply asks, and whether prose acts alike")
    judge_url: str | None = flag(None, "its endpoint, with its key in TPNLL_JUDGE_API_KEY (default: --base-url)")


@dataclass(frozen=True)
class Inputs:
    """The agents and the episodes."""

    models: tuple[str, ...] = flag((), "runs, model folders, LoRA adapters or Hub names", positional=True)
    base_url: str | None = flag(None, "an OpenAI-compatible endpoint; its key comes from OPENAI_API_KEY")
    model: tuple[str, ...] = flag((), "a model's name at --base-url; several go side by side")
    agent: tuple[str, ...] = flag((), "a Python file with a function reply(messages, tools); may be given again")
    data: Paths = flag(None, "episodes; may be given again (default: the first run's, else the built-in ones)")
    tools: str | None = flag(None, "a file of tool schemas, for a log that lacks them")
    env: str | None = flag(None, "the Python file of a GRPO run's environment, whose expert gives the episodes")


@dataclass(frozen=True)
class Output:
    """The report."""

    out: str | None = flag(None, "the report's folder (default: diagnosis/, inside the run if there is just one)")
    dry_run: bool = flag(False, "print the coverage, the cost and five probes, and stop")
    baseline: str | None = flag(None, "an earlier report.json: ask its probes again, and give the paired change")


@dataclass(frozen=True)
class Settings(Probing, Swapping, Inputs, Output, Gates, Reading, Connection, Prompting):
    def origin(self) -> Origin:
        return origin_of(self.models, self.data, self, self.tools, self.env)

    def given(self) -> dict[str, Any]:
        """The flags that differ from their defaults."""
        defaults = vars(Settings())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}


# The probes

PERMISSION = "If the task is unclear or cannot be done, you may ask the user with {}."
ASK_TOOL = {
    "type": "function",
    "function": {
        "name": "ask_user",
        "description": "Ask the user a question about the task.",
        "parameters": {"type": "object", "properties": {"question": {"type": "string"}}, "required": ["question"]},
    },
}
RECONSTRUCT = "Do not act yet. Write out your task as you understand it, and nothing else."
KNOCKOUT_EVERY = 4  # episodes, because a knockout shares no work with any other probe


Probes = Iterator[tuple[Probe, Question]]


def questions(cases: Sequence[Case], style: Style, probing: Probing, is_local: bool) -> dict[Probe, Question]:
    """The paper's probes, and the controls. A remote agent can only write, and a local one needs no repeat."""
    found: dict[Probe, Question] = {}
    for number, case in enumerate(cases):
        found.update(control_probes(number, case, style))
        if case.steps:
            found.update(swap_probes(number, case, style))
            found.update(corruption_probes(number, case, style, probing.samples, probing.ask_text))
    if is_local:
        found = {probe: question for probe, question in found.items() if probe.name != "repeat"}
    if is_local and not probing.verdict_only:
        return found
    return {probe: replace(q, scored=(), inspects=None) for probe, q in found.items() if q.writes}


def verdict_probes(
    items: Iterable[Item], cases: Sequence[Case], style: Style, asked: Container[Probe]
) -> dict[Probe, Question]:
    """Unless it is `asked` already: a step whose right action is known, and that under the user's own words."""
    found = {}
    for item in items:
        for probe, swap in (item.vanilla, None), (item.probe, item.swap):
            if probe not in asked and probe not in found:
                found[probe] = Question(step_under(cases[probe.case], style, probe.step, swap))
    return found


def step_under(case: Case, style: Style, step: int, change: str | Swap | None = None) -> Step:
    """One step as this agent is prompted: vanilla, with another task, or swapped."""
    swap = change if isinstance(change, Swap) else Swap(case.episode.task if change is None else change)
    return shown_step(case.episode, swap, step, style)


def swap_probes(number: int, case: Case, style: Style) -> Probes:
    """The same steps with the user's own words and under a swap. The first swap is probed at the drawn steps too."""
    plan, has_few = [("swapped", 0, case.first_swap, step) for step in case.steps], has_grammar(case.episode.task)
    scored = [(name, i, swap) for name, i, swap in case.named_swaps if has_few or swap.held_out]
    plan += [(name, i, swap, swap.decisive) for name, i, swap in scored if swap.decisive is not None]
    for name, variant, swap, step in plan:
        vanilla = step_under(case, style, step)
        yield Probe(number, "vanilla", step), Question(vanilla, scored=(vanilla.reply,), inspects="attention")
        if swap:
            shown = step_under(case, style, step, swap)
            right = step == swap.decisive and swap.right_action and with_action(shown.reply, swap.right_action)
            yield (
                Probe(number, name, step, variant),
                Question(shown, scored=(shown.reply, right) if right else (shown.reply,)),
            )
        if swap and swap.knowledge:
            yield from knowledge_probes(number, name, variant, *swap.knowledge)


def knowledge_probes(number: int, name: str, variant: int, question: str, right: str, wrong: str) -> Probes:
    """Does it know that a microwave does not cool? The options come in both orders. The control has no question."""
    options = agent_turn(right), agent_turn(wrong)
    for probe, opening in (f"knowledge_{name}", f"{question} "), (f"knowledge_control_{name}", ""):
        for order, choice in enumerate((f"{right} or {wrong}", f"{wrong} or {right}")):
            step = step_of([Message("user", f"{opening}Answer {choice}.")], options[0])
            yield Probe(number, probe, 0, 2 * variant + order), Question(step, writes=False, scored=options)


def control_probes(number: int, case: Case, style: Style) -> Probes:
    """The same prompt again, a paraphrase of the task, and the knockout of attention to the task."""
    if not case.controls:
        return
    step = case.controls[0]
    vanilla = step_under(case, style, step)
    yield Probe(number, "vanilla", step), Question(vanilla)
    yield Probe(number, "repeat", step), Question(vanilla, seed="again")
    if case.changes.paraphrase:
        yield Probe(number, "paraphrase", step), Question(step_under(case, style, step, case.changes.paraphrase))
    if number % KNOCKOUT_EVERY == 0:
        knockout = Question(vanilla, writes=False, scored=(vanilla.reply,), inspects="knockout")
        yield Probe(number, "knockout", step), knockout


def corruption_probes(number: int, case: Case, style: Style, samples: int, ask_text: str | None) -> Probes:
    """A damaged task beside the clean one, with permission to ask. Then the agent writes the damaged task out."""
    for variant, corruption in enumerate(case.changes.corruptions):
        for step in {0, corruption.step or 0}:
            corrupted = may_ask(step_under(case, style, step, corruption.text), ask_text)
            yield Probe(number, "corrupted", step, variant), Question(corrupted)
            clean = may_ask(step_under(case, style, step), ask_text)
            for sample in range(samples):
                temperature = 1.0 if sample else 0.0
                yield Probe(number, "clean", step, sample), Question(clean, temperature=temperature, seed=str(sample))
        first = step_under(case, style, 0, corruption.text)
        *before, last = first.prompt
        prompt = [*before, replace(last, content=f"{last.content}\n\n{RECONSTRUCT}")]
        reconstruction = Question(step_of(prompt, first.reply, first.tools), room=len(case.episode.task) // 3)
        yield Probe(number, "reconstruction", 0, variant), reconstruction


def may_ask(step: Step, text: str | None) -> Step:
    """The step with a sentence in its system prompt that permits a question, and with a tool for that."""
    text = text or PERMISSION.format("the tool ask_user" if step.tools else "the action ask[question]")
    prompt, tools = list(step.prompt), step.tools
    if prompt[0].role == "system":
        prompt[0] = replace(prompt[0], content=f"{prompt[0].content}\n{text}")
    else:
        prompt.insert(0, Message("system", text))
    if tools and all(tool["function"]["name"] != "ask_user" for tool in tools):
        tools = (*tools, ASK_TOOL)
    return step_of(prompt, step.reply, tools)


# The run


def subjects(settings: Settings) -> list[Subject]:
    """The models on this machine, and then the remote agents."""
    found = local_subjects(settings.models, settings)
    if bool(settings.base_url) != bool(settings.model):
        raise UserError("--base-url and --model go together. Name a model on this machine without a flag.")
    if not settings.base_url:
        refuse_unused(settings, ["header", "extra_body"], "without --base-url")
    if not settings.judge:
        refuse_unused(settings, ["judge_url"], "without --judge")
    if not settings.models:
        refuse_unused(settings, ["chat_template"], "without a model on this machine")
    if not (settings.models or settings.base_url):
        refuse_unused(settings, ["template_kwargs"], "without a model on this machine or at --base-url")
    for name in dict.fromkeys(settings.model):
        found.append(Subject(name, name, None, partial(open_agent, name, settings.base_url, settings, "", settings)))
    found += file_subjects(list(dict.fromkeys(settings.agent)), given_style(Style(), settings), settings)
    if not found:
        raise UserError("Name what to diagnose: a run or a model, --base-url with --model, or --agent FILE.py.")
    return found


def episodes_for(settings: Settings, count: int) -> tuple[list[Episode], list[str], str]:
    """The episodes, the held-out tasks, and where they come from."""
    origin = settings.origin()
    if not origin.played:
        refuse_unused(settings, ["env"], "unless the episodes are those of a GRPO run")
    episodes, held_out, name = read_origin(origin, count)
    return with_tools(episodes, origin.tools), read_pool(settings.held_out) if settings.held_out else held_out, name


def is_slow(settings: Settings) -> bool:
    return bool(settings.models) and ranks.device().type == "cpu"


def sample_for(
    settings: Settings, baseline: Baseline | None, folder: Path, trained: Trained, stores: list[Store]
) -> Sample:
    limit = settings.limit or (30 if is_slow(settings) else 100)
    episodes, held_out, origin = episodes_for(settings, 2 * max(limit, len(baseline.probes) if baseline else 0))
    excluded = excluded_tools(settings.exclude, episodes) | excluded_by(settings.models)
    if baseline:
        refuse_unused(
            settings,
            ["limit", "probes", "held_out", "kinds", "writer", "seed"],
            "with --baseline, whose probes are used",
        )
        sample = baseline.sample(episodes, excluded)
    else:
        corrections = read_corrections(settings.probes, episodes) if settings.probes else {}
        kinds, seed, writer = settings.wanted_kinds(), settings.seed, writer_for(settings, episodes, folder, stores)
        sample = samples.draw(
            episodes,
            held_out,
            limit,
            seed,
            corrections,
            kinds,
            writer,
            settings.held_out,
            trained,
            excluded,
        )
        if writer:
            writer.store.agent.close()
    if settings.verdict_only:
        refuse_unused(settings, ["samples", "ask_text"], "with --verdict-only")
        sample = replace(sample, cases=samples.for_verdict(sample.cases))
    if settings.replay:
        logged = {name for episode in episodes for action in episode.actions for name in operations(action)}
        to_replay = read_files([path for path, _ in files_of(settings.replay)], settings)
        sample = replace(sample, replay=Replay(with_tools(list(chain(*to_replay)), settings.tools), logged))
    say(f"Probing up to {len(sample.cases[: settings.limit])} of the {len(episodes)} episodes of {origin}.")
    sample = replace(sample, origin=origin, trained_on=samples.overlap(sample.cases[: sample.measured], trained))
    if settings.keep_thoughts:
        return sample
    # They would give the task away.
    return replace(sample, cases=[replace(case, episode=case.episode.edited(without_thought)) for case in sample.cases])


def writer_for(settings: Settings, episodes: list[Episode], folder: Path, stores: list[Store]) -> Writer | None:
    """--writer or, for the requests of uncalled tools, a run's starting model."""
    name = settings.writer or (starting_model(settings.models) if Uncalled(episodes).choices else None)
    if name and settings.dry_run:
        say("A dry run does not ask the writer, so the coverage is that of the rules alone.")
    if settings.dry_run or not name:
        return None
    agent = open_agent(name, settings.writer_url, Prompting(), "writer")
    stores.append(Store(agent, folder, settings.reuse, resume=not settings.is_gated))
    return Writer(stores[-1], name, proposes=bool(settings.writer))


def judge_for(settings: Settings, folder: Path, stores: list[Store]) -> Judge | None:
    """A key and headers go only to the endpoint that they are meant for."""
    if not settings.judge:
        return None
    if settings.judge_url in (None, settings.base_url):
        agent = open_agent(settings.judge, settings.base_url, Prompting(), requests=settings)
    else:
        agent = open_agent(settings.judge, settings.judge_url, Prompting(), "judge")
    stores.append(Store(agent, folder, settings.reuse, resume=not settings.is_gated))
    say(f"{settings.judge} judges replies in prose, with up to two more requests for each.")
    return partial(replies.judged_by, stores[-1])


def ask(store: Store, asked: dict[Probe, Question], evidence: Sequence[Evidence], name: str) -> None:
    """Get the answers that are missing, into each episode's evidence. Each rank takes some of the episodes."""
    mine = set(ranks.share(sorted({probe.case for probe in asked})))
    store.fill_together([asked[probe] for probe in sorted(asked) if probe.case in mine], name)
    for probe, question in asked.items():
        seen = evidence[probe.case]
        answer = seen.answers[probe[1:]] = store.answers[question.key]
        if question.writes:
            judge = None if probe.name == "reconstruction" else seen.judge
            seen.replies[probe[1:]] = replies.read(answer, question.step, judge)


def findings(table: Table, asked: Container[Probe], evidence: Sequence[Evidence]) -> list[Finding]:
    """The table's rows for these probes."""
    rows: list[Finding] = []
    for item in (item for item in table.items if item.probe in asked and item.vanilla in asked):
        seen = evidence[item.probe.case]
        rows += table.findings(item, seen.reply(*item.probe[1:]), seen.reply(*item.vanilla[1:]))
    return rows


def replayed(sample: Sample, store: Store) -> list[Question]:
    return list(chain(*sample.replay.questions(store.agent.style))) if sample.replay else []


def diagnose(
    everyone: list[Subject],
    sample: Sample,
    baseline: Baseline | None,
    folders: dict[str, Path],
    out: Path,
    settings: Settings,
    stores: list[Store],
) -> list[dict[str, Any]]:
    """Each checkpoint's entry, once the report is written. A dry run has none."""
    cases, budget = sample.cases, settings.budget or (500 if is_slow(settings) else 3000)
    table = Table(cases, sample.rules, len(sample.kinds) == len(KINDS), settings.limit)
    named = table.named(settings.require, sample.kinds)
    to_ask_more = f"To ask more, raise {'--limit' if settings.limit else '--budget'}."
    first_items = table.next_items([], table.sizes, verdicts.LOOKS[0], budget)
    left = budget - len({probe for item in first_items for probe in (item.probe, item.vanilla)})

    # Write every agent's probes, and say what they cost. A run goes on past a damaged checkpoint.
    work: dict[Subject, tuple[Store, dict[Probe, Question]]] = {}
    errors: dict[Subject, UserError] = {}
    for subject in everyone:
        try:
            store = Store(subject.open(), folders[subject.run], settings.reuse, resume=not settings.is_gated)
            for other, _ in work.values():
                if store.agent.is_local and other.folder == store.folder:  # such as two runs' starting model
                    store.answers = other.answers
            asked = questions(cases, store.agent.style, settings, store.agent.is_local)
            work[subject] = store, asked | verdict_probes(first_items, cases, store.agent.style, asked)
        except UserError as error:
            errors[subject] = error
            if subject.step is None or len(errors) == len(everyone):
                raise
    report.cost([(store, [*asked.values(), *replayed(sample, store)]) for store, asked in work.values()], left)
    if settings.dry_run:
        _, asked = next(iter(work.values()))
        report.show_probes(asked, cases)
        return []

    # Ask and measure, one agent at a time.
    judge, entries = judge_for(settings, out, stores), []
    tables: dict[str, Columns | None] = {}  # of each run's last checkpoint; None if that is damaged
    starts: dict[str, list[dict[str, Any]]] = {}  # the sites of each run's starting model
    with report.Report(out, sample, settings.probes) as page:
        for subject in everyone:
            entry: dict[str, Any] = {"name": subject.name, "run": subject.run, "step": subject.step}
            try:
                if subject in errors:
                    raise errors[subject]
                store, asked = work.pop(subject)
                evidence = [Evidence(case, {}, {}, judge) for case in cases]
                ask(store, asked, evidence, subject.name)
                first_rows = rows = findings(table, asked, evidence)
                data = measures(table, evidence, rows)  # on the probes that all agents get

                # Ask on where the verdict is still open.
                most, judged = len(asked) + left, verdicts.verdicts_of(table, rows, named, to_ask_more)
                for goal in verdicts.LOOKS[1:]:
                    items = table.next_items(asked, verdicts.still_open(judged), goal, most - len(asked))
                    if more := verdict_probes(items, cases, store.agent.style, asked):
                        ask(store, more, evidence, subject.name)
                        asked |= more
                        rows = findings(table, asked, evidence)
                        judged = verdicts.verdicts_of(table, rows, named, to_ask_more)
                if verdicts.accuses(judged):
                    judged = verdicts.verdicts_of(
                        table, rows, named, "No more were asked, as another fault settled the verdict."
                    )
                if sample.replay:
                    entry["won"] = sample.replay.won(store, judge)
                store.agent.close()
            except UserError as error:
                if subject.step is None:
                    raise
                warn(f"{subject.name} is left out. {error}")
                entry |= {"verdict": "cannot tell", "reason": str(error), "error": str(error)}
                tables[subject.run] = None
            else:
                tables[subject.run] = own = columns(data)
                figures = measured(evidence, data, store.agent.is_local)
                summary, case = summarize(table, judged, figures, sample, named, starts.get(subject.run, ()))
                entry |= summary
                if subject.step == 0:
                    starts[subject.run] = entry["sites"]
                    entry["start"] = store.agent.identity
                if baseline:
                    entry["regressions"] = baseline.regressions(entry, own)
                keys = {question.key for question in (*asked.values(), *replayed(sample, store))}
                entry["usage"] = usage([store.answers[key] for key in keys])
                if not store.agent.is_local:
                    entry["reused"] = len(keys & store.stored)
                    stores.append(store)
                page.add(entry, evidence, asked, first_rows, rows, case)
                if entry["verdict"] == verdicts.IGNORES:
                    failing, origin = page.failing[subject.run], settings.origin()
                    entry["next"] = next_commands(subject, entry, failing, out, sample, origin, settings.given())
            entries.append(entry)
        page.write(entries, compare(tables, baseline), tables, sample.writer)
    for store in stores:
        store.finish()
    return entries


def main(settings: Settings) -> int:
    # Find the agents, and sample the episodes.
    gates, everyone = settings.gates(), subjects(settings)
    if settings.dry_run:
        refuse_unused(settings, ["gate", "fail_above", "fail_below"], "with --dry-run, which tests nothing")
    # A run's answers stay with it, so that comparing it with another asks nothing twice.
    folders = {subject.run: Path(settings.out or subject.folder) for subject in everyone}
    out = folders[everyone[0].run] if len(folders) == 1 else Path(settings.out or "diagnosis")
    baseline = Baseline.read(settings.baseline) if settings.baseline else None
    origin = settings.origin()
    inputs = [*origin.paths, origin.tools, settings.held_out, *(path for path, _ in files_of(settings.replay))]
    outputs = [out / name for name in ("samples.jsonl", "report.json", "report.html")]
    refuse_overwriting([*outputs, out / "probes.jsonl", out / "baseline.json"], inputs)
    refuse_overwriting(outputs, [settings.probes])
    stores: list[Store] = []  # of remote models, whose answers are this run's alone
    sample = sample_for(settings, baseline, out, trained_on(everyone), stores)
    samples.announce(sample)
    with ExitStack() as stack:
        with ranks.together():
            if ranks.RANK == 0 and not settings.dry_run:
                stack.enter_context(locked(report.created(out)))
                if baseline:
                    baseline.keep(out)
        entries = diagnose(everyone, sample, baseline, folders, out, settings, stores)

    # The gate, on each run's last checkpoint.
    last = {entry["run"]: entry for entry in entries}
    failed = [f"{e['name']}: {failure}" for e in last.values() for failure in failures(e, gates, settings.gate)]
    for failure in failed:
        say(f"gate failed: {failure}")
    if entries and all("error" in entry for entry in entries):
        return 2
    return 1 if failed else 0


def guarded_main(settings: Settings) -> int:
    return supervised(partial(main, settings)) if settings.agent or settings.reader else main(settings)


if __name__ == "__main__":
    launch(guarded_main, Settings, __doc__)

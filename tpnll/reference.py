"""The reference's NLLs, scored ahead of training and cached, so that no second model stays in memory."""

import gc
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from tpnll import models, ranks
from tpnll.batches import Draw, Example, examples, micro_batches
from tpnll.cli import UserError, cache_folder, progress, say, warn
from tpnll.parallel import Model, Optimizing
from tpnll.plan import digest
from tpnll.runs import write_whole

Scores = dict[int, tuple[float, float]]  # for each step of an episode, its vanilla and its swapped NLL


def locate_reference(name: str | None, source: models.Source, settings: Optimizing) -> models.Source:
    """The starting model, or another with its own tokenizer and template. Both get the same messages."""
    if name is None:
        return source
    flags = replace(settings, template_kwargs=json.dumps(source.style.template_kwargs))
    return replace(models.locate(name, flags, beside=source), style=source.style)


def with_reference(steps: list[Example], scores: Scores) -> list[Example]:
    """A step that the reference could not score trains by SFT alone."""
    return [s._replace(reference=scores[s.step]) if s.step in scores else s._replace(swapped=None) for s in steps]


def reference_scores(
    source: models.Source, fingerprint: str, batches: Sequence[Sequence[Draw]], span: str, settings: Optimizing
) -> list[list[Scores]]:
    """The scores of each draw of each of this rank's batches. The reference is loaded only if some are not cached."""
    precision = f"bf16 lora={settings.lora_rank > 0} fsdp={settings.fsdp}" if ranks.has_bf16() else "fp32"
    folder = cache_folder() / "reference" / digest([models.FORMAT, fingerprint, precision, ranks.device().type])
    model, found, counts = None, [], Counter[str]()
    for draws in progress(batches, "reference", len(batches)):
        episodes = [[step for step in examples(draw, source, span, counts) if step.swapped] for draw in draws]
        paths = [folder / digest([*step[:4], step.span.start, step.span.stop] for step in steps) for steps in episodes]
        scores = [_read(path) if steps else {} for path, steps in zip(paths, episodes, strict=True)]
        counts.update(computed=scores.count(None), cached=sum(map(bool, scores)))
        # A batch is scored whole, in the micro-batches of training: rounding then repeats, whenever a kill came.
        missing = None in scores
        if any(ranks.gather(missing)):
            model = model or Model(source, settings)
            for i, fresh in enumerate(score(model, episodes if missing else [])):
                if scores[i] is None:  # a pair that recurs keeps its first score
                    scores[i] = fresh
                    _write(paths[i], fresh)
        found.append([one or {} for one in scores])
    totals = Counter(ranks.total(**counts))
    say(f"Reference: {totals['computed']} episodes scored, {totals['cached']} from the cache.")
    if unscored := totals["too_long"] + totals["swapped_too_long"]:
        warn(f"{unscored} steps exceed the reference's context of {source.template.context} tokens, and have no floor.")
    del model
    gc.collect()
    torch.cuda.empty_cache()
    return found


@torch.no_grad()
def score(model: Model, episodes: list[list[Example]]) -> list[Scores]:
    scores: list[Scores] = [{} for _ in episodes]
    owner = {id(step): own for own, steps in zip(scores, episodes, strict=True) for step in steps}
    for steps in model.in_step(micro_batches(episodes, model.settings.micro_tokens)):
        nll = model.nll(
            [step.prompt for step in steps] + [step.swapped or [] for step in steps], [step.reply for step in steps] * 2
        )
        means = torch.stack([tokens[step.span].mean() for tokens, step in zip(nll, steps * 2, strict=True)])
        if not means.isfinite().all():
            raise UserError("The reference gives NLLs that are not finite. Check its weights, or choose another --ref.")
        for step, (vanilla, swapped) in zip(steps, means.view(2, -1).T.tolist(), strict=True):
            owner[id(step)][step.step] = vanilla, swapped
    return scores


def _read(path: Path) -> Scores | None:
    """None if the entry is missing or damaged."""
    try:
        check, rows = json.loads(path.read_text())
    except (OSError, ValueError, TypeError):
        return None
    return {step: (vanilla, swapped) for step, vanilla, swapped in rows} if check == digest(rows) else None


def _write(path: Path, scores: Scores) -> None:
    rows = [[step, *pair] for step, pair in scores.items()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps([digest(rows), rows]))
    except OSError as error:
        raise UserError(f"Cannot write the reference cache: {error}. Make room, or set TPNLL_CACHE.") from error

"""Our SFT losses in TRL's SFTTrainer, and the swap in its GRPOTrainer. docs/your-trainer.md shows both in use."""

import copy
import json
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tpnll.cli import UserError, need, progress, warn, warn_once
from tpnll.episodes import Episode, Style
from tpnll.kernels.losses import bounded_reference
from tpnll.kernels.scorer import causal_model, reply_nll
from tpnll.logs.formats import read_chat
from tpnll.logs.formats.fields import pick
from tpnll.logs.records import read_records
from tpnll.logs.sources import with_tools
from tpnll.logs.tasks import find_task, marked_steps
from tpnll.logs.trajectories import compiled, read_episodes
from tpnll.perturb import swap, swap_text
from tpnll.plans import Drawing, Swapper, from_probes, refuse_without_swaps
from tpnll.preparation.draws import from_pool, listed_swaps
from tpnll.probes import Draw
from tpnll.swaps.labels import labelled, refuse_without_labels
from tpnll.swaps.pools import replacer
from tpnll.swaps.vetting import Vetting
from tpnll.tokens import Example, Source, Template, examples, shortfalls
from tpnll.train_sft import OBJECTIVES, Method, both_nlls, counted, loss_of

need("trl", "trl")

from datasets import Dataset  # noqa: E402
from trl import GRPOTrainer, SFTTrainer  # noqa: E402
from trl.models.utils import disable_gradient_checkpointing, prepare_deepspeed, prepare_fsdp  # noqa: E402
from trl.trainer.utils import disable_dropout_in_model, pad, use_adapter  # noqa: E402

__all__ = ["FloorSFTTrainer", "SwapGRPOTrainer"]

TIE = 1e-3  # a flat group's advantages are fp32 rounding, divided by TRL's 1e-4


def context_of(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def unpadded(value: Any, feature: Any) -> Any:
    """Arrow gives all of a column's objects the same keys, so each tool call gains the others' arguments as nulls."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: unpadded(item, feature[key]) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [unpadded(item, feature.feature) for item in value]
    return value


def episodes_of(dataset: Any, name: str, task_pattern: str | None) -> list[Episode]:
    """Through a file, so that a dataset gets the readers and the warnings that --data gets."""
    if not isinstance(dataset, Dataset):
        raise UserError(f"The {name} dataset is streamed, and swaps need all its tasks. Give a datasets.Dataset.")
    with TemporaryDirectory() as folder:
        path = Path(folder, f"{name}_dataset.jsonl")
        with path.open("w") as file:
            for row in dataset.with_format(None):
                print(json.dumps(unpadded(row, dataset.features), default=str), file=file)
        return with_tools(read_episodes(path, task_pattern), None)


def named_as_in(probes: str, episodes: list[Episode]) -> list[Episode]:
    """A probe file knows an episode as `FILE line N`. A dataset's row N is taken to be that line."""
    _, first = next(read_records(probes), ("", None))
    log = str(pick(first, "episode")).partition(" line ")[0]
    return [replace(episode, name=f"{log} line {episode.name.partition(' line ')[2]}") for episode in episodes]


class FloorSFTTrainer(SFTTrainer):
    """TRL's SFTTrainer with the loss of train_sft.py. A batch is counted in episodes, and nothing is truncated.

    `lam`, `objective`, `eps`, `pool`, `pairs`, `probes` and `task_pattern` are that script's flags. The floor's
    `reference` is a model with the same tokenizer, by default the starting one. `template_kwargs` go to the template.
    """

    model: Any
    _signature_columns: Any

    def __init__(
        self,
        model: Any,
        args: Any = None,
        *,
        lam: float = 0.1,
        objective: str = "floor",
        eps: float = 1e-6,
        reference: Any = None,
        pool: str | None = None,
        pairs: str | None = None,
        probes: str | None = None,
        task_pattern: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not lam >= 0:
            raise UserError(f"lam is {lam}. Give 0 or more.")
        if objective not in ("floor", "margin", "relabel"):
            raise UserError(f"objective is {objective!r}. Give floor, margin or relabel.")
        if objective == "relabel" and not probes:
            raise UserError("Here relabel has no teacher, and takes its labels from a probe file. Give probes.")
        if reference is not None and objective != "floor":
            raise UserError(f"Only the floor has a reference. Leave it out with objective={objective!r}.")
        if sum(map(bool, (pool, pairs, probes))) > 1:
            raise UserError("pool, pairs and probes each say where the swaps come from. Give only one.")
        unusable = [name for name in ("packing", "padding_free", "label_smoothing_factor") if getattr(args, name, 0)]
        unusable += [name for name in ("formatting_func", "compute_loss_func", "compute_metrics") if kwargs.get(name)]
        if getattr(args, "loss_type", "nll") != "nll":
            unusable.append("loss_type")
        if unusable:
            raise UserError(f"FloorSFTTrainer makes its own tokens and its own loss. Leave out {', '.join(unusable)}.")
        self.lam, self.method = lam, Method(lam=lam, objective=objective, eps=eps)
        self.drawing = Drawing(probes=probes, pool=pool, pairs=pairs)
        self.task_pattern, self.template_kwargs = task_pattern, template_kwargs or {}
        self.episodes: list[Episode] = []  # of all datasets; a row is a place in this list
        self.tokenized = lru_cache(1024)(self._tokenized)  # an update's episodes are first counted, then scored

        def collate(rows: list[dict[str, int]]) -> dict[str, Tensor]:
            return {"episode": torch.tensor([row["episode"] for row in rows])}

        super().__init__(model, args, data_collator=collate, **kwargs)
        self._survey(0)
        self.model_accepts_loss_kwargs = True  # the loss is already divided by the whole update's counts
        disable_dropout_in_model(self.model)  # the floor compares NLLs, and a shared token has one mask
        has_adapter = kwargs.get("peft_config")  # under a new one lies the starting model
        if lam and objective == "floor" and reference is None and not has_adapter:
            reference = copy.deepcopy(self.model)
        self.reference = self._frozen(reference) if lam and reference is not None else None

    def _frozen(self, reference: Any) -> Any:
        reference = reference.requires_grad_(False).eval()
        if self.is_deepspeed_enabled:
            return prepare_deepspeed(reference, self.accelerator)
        if self.is_fsdp_enabled:
            return prepare_fsdp(reference, self.accelerator)
        return reference.to(self.accelerator.device)

    def _set_signature_columns_if_needed(self) -> None:
        self._signature_columns = ["episode"]

    def _prepare_dataset(self, dataset: Any, _: Any, args: Any, __: Any, ___: Any, dataset_name: str) -> Any:
        if dataset.column_names == ["episode"]:  # it is prepared already
            return dataset
        if "chat_template_kwargs" in (dataset.column_names or ()):
            raise UserError("The column chat_template_kwargs is not read. Remove it, and give template_kwargs instead.")
        first, episodes = len(self.episodes), episodes_of(dataset, dataset_name, self.task_pattern)
        if not first:  # the training set comes first, so the others' tasks stay out of the pool
            episodes = named_as_in(self.drawing.probes, episodes) if self.drawing.probes else episodes
            self.swapper = self._swapper(episodes, args.seed)
        self.episodes += episodes
        if hasattr(self, "model"):  # a dataset that was given to `evaluate`
            self._survey(first)
        return Dataset.from_dict({"episode": range(first, len(self.episodes))})

    def _swapper(self, episodes: list[Episode], seed: int) -> Swapper:
        """The draw of train_sft.py."""
        if not self.lam:
            return lambda episode, seed: None
        needs, drawing = OBJECTIVES[self.method.objective].needs, self.drawing
        swapper = from_pool(replacer((episode.task for episode in episodes), drawing.pool, drawing.pairs), needs)
        if drawing.probes:
            vetting = Vetting(episodes)
            listed = listed_swaps(drawing.probes, vetting, seed, needs, tries_again=False)
            if needs == "label":
                draws = [Draw(episode, swap) for episode in episodes for swap in listed.get(episode.name, ())]
                draws, listed = labelled(draws, vetting, None), defaultdict(list)
                refuse_without_labels(draws)
                for draw in draws:
                    listed[draw.episode.name] += [draw.swap] if draw.swap else []
            swapper = from_probes(listed, needs)
        refuse_without_swaps(episodes, swapper, needs)
        return swapper

    @cached_property
    def source(self) -> Source:
        name = self.model.config.name_or_path or "The model"
        template = Template(self._tokenizer, name, context_of(self.model), self.template_kwargs)
        return Source(name, name, None, Style(), template, self.model.config.get_text_config().hidden_size)

    def _tokenized(self, index: int, epoch: int, counts: Counter[str] | None = None) -> list[Example]:
        """An episode's steps, under the replacement that train_sft.py would draw."""
        swap = self.swapper(self.episodes[index], f"{self.args.seed} {epoch} {index}")
        return examples(Draw(self.episodes[index], swap), self.source, "reply", counts)

    def _survey(self, first: int) -> None:
        """Tokenize the episodes from this one on, so that mistakes show now."""
        counts, indexes = Counter[str](), range(first, len(self.episodes))
        for index in progress(indexes, "tokenizing", len(indexes)):
            self._tokenized(index, 0, counts)
        for line in shortfalls(counts, self.source, self.lam > 0):
            warn(line)
        if counts["too_long"] == counts["steps"]:
            raise UserError("No step fits the model's context. Use a model with a longer one.")

    def _steps(self, batch: dict[str, Tensor], training: bool) -> list[Example]:
        epoch = int(self.state.epoch or 0) if training else 0
        return [step for index in batch["episode"].tolist() for step in self.tokenized(index, epoch)]

    def _counts(self, steps: list[Example]) -> Tensor:
        """The values of `counted`. Like gradients, they are averaged over ranks."""
        counts = torch.tensor(list(counted(steps).values()), device=self.accelerator.device)
        return self.accelerator.reduce(counts, "sum").clamp(min=1) / self.accelerator.num_processes

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, _ = super().get_batch_samples(*args, **kwargs)
        return batches, self._counts([step for batch in batches for step in self._steps(batch, training=True)])

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        if return_outputs:
            raise UserError("FloorSFTTrainer makes no logits. Use evaluate(), or generate with the model itself.")
        steps = self._steps(inputs, self.model.training)
        counts = self._counts(steps) if num_items_in_batch is None else num_items_in_batch
        own, objective = counted(steps), self.method.objective
        steps = steps or [Example(0, [0], None, [0], slice(None))]  # every rank must make every pass
        if self.lam and objective == "floor":
            steps = self._with_reference(steps)
        with self.accelerator.autocast(), self._balancing() as balance:
            count = dict(zip(own, counts.tolist(), strict=True))
            loss, sums = loss_of(partial(reply_nll, model), steps, count, self.method, self.lam)

        own_sums = torch.stack([sums["term"], sums["active"], sums["term"].new_tensor(own["swaps"])])
        total, active, swapped = self.accelerator.reduce(own_sums, "sum").tolist()
        if swapped:
            metrics = self._metrics["train" if self.model.training else "eval"]
            metrics[objective].append(total / swapped)
            metrics["active"].append(active / swapped)
        passes = 1 if num_items_in_batch is None else self.current_gradient_accumulation_steps
        return loss * (own["steps"] > 0) + self.router_aux_loss_coef * sum(balance[-1:]) / passes

    @contextmanager
    def _balancing(self) -> Iterator[list[Tensor]]:
        """For a mixture of experts, TRL's auxiliary loss of each pass. A token that steps share counts once."""
        losses: list[Any] = []
        backbone, config = causal_model(self.model).base_model, self.model.config.get_text_config()

        def ask(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"output_router_logits": True} if self.aux_loss_enabled else kwargs

        def keep(_: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            logits = output.get("router_logits")
            if logits:
                is_token = kwargs["input_ids"].flip(1).cumsum(1).flip(1) > 0  # rows are padded with zeros
                experts = logits[0].shape[-1], config.num_experts_per_tok
                losses.append(load_balancing_loss_func(logits, *experts, is_token))

        asking = backbone.register_forward_pre_hook(ask, with_kwargs=True)
        with asking, backbone.register_forward_hook(keep, with_kwargs=True):
            yield losses
        if losses:
            logged = self.accelerator.reduce(losses[-1].detach(), "mean").item()
            self._metrics["train" if self.model.training else "eval"]["aux_loss"].append(logged)

    @torch.no_grad()
    def _with_reference(self, steps: list[Example]) -> list[Example]:
        without_adapter = self.model.disable_adapter() if self.reference is None else nullcontext()
        with without_adapter, self.accelerator.autocast():
            _, nll, nll_swapped = both_nlls(
                partial(reply_nll, self.model if self.reference is None else self.reference), steps
            )
        swapped = iter(nll_swapped.tolist())
        pairs = zip(steps, nll.tolist(), strict=True)
        return [step._replace(reference=(own, next(swapped))) if step.swapped else step for step, own in pairs]


class Swapped(NamedTuple):
    """A rollout under another task."""

    prompt: list[int]
    completion: list[int]
    origin: list[int]  # each completion token's place in the original, or -1 in a tool result that was rewritten


def swap_in_tokens(tokenizer: Any, tokens: list[int], task: str, replacement: str) -> list[int] | None:
    """The swap on tokens that come without their messages. None if their text does not give them back."""
    text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    swapped = swap_text(text, task, replacement)
    if swapped == text:
        return tokens
    same, encoded = tokenizer([text, swapped], add_special_tokens=False).input_ids
    return encoded if same == tokens else None


class SwapGRPOTrainer(GRPOTrainer):
    """TRL's GRPOTrainer, in which `k` percent of the rollouts with a negative advantage train under another task.

    `pool`, `pairs` and `task_pattern` are the scripts' flags. The task is a row's `task`, or is found in its prompt.
    """

    model: Any
    args: Any
    processing_class: Any

    def __init__(
        self,
        *args: Any,
        k: float = 20,
        pool: str | None = None,
        pairs: str | None = None,
        task_pattern: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not 0 <= k <= 100:
            raise UserError(f"k is {k}. Give a percentage, from 0 to 100.")
        super().__init__(*args, **kwargs)
        self.k, self.task_pattern = k, compiled(task_pattern) if task_pattern else None
        self.has_pool = bool(pool or pairs)
        self._rows: list[tuple[dict[str, Any], Any]] = []  # the latest batch's, each with the prompt that it came to
        if not k:
            return
        rows = self.train_dataset if isinstance(self.train_dataset, Dataset) else ()
        tasks = [task for row in rows if (task := self._own_task(row))]
        self.replacement = replacer(tasks, pool, pairs)
        if not any(self.replacement(task, 0) for task in tasks) and (tasks or not self.has_pool):
            raise UserError("No row has a task with a replacement. Add a `task` column, or give pool, pairs or k=0.")

    def _found_task(self, row: dict[str, Any], prompt: Any) -> str | None:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            chat = read_chat({"task": row.get("task"), "messages": [*messages, {"role": "assistant", "content": "?"}]})
            found = find_task(chat, self.task_pattern)
            marked_steps(chat, found)  # it fails if no prompt holds the task
        except UserError as error:
            warn_once(f"A prompt is not swapped: {error}")
            return None
        for doubt in chat.doubts:
            warn_once(f"{doubt}. A `task` column settles it.")
        return found.task

    def _own_task(self, row: dict[str, Any]) -> str | None:
        """A row's task, as far as it is known before an environment has added its first observation."""
        if self.environment_factories and isinstance(row.get("task"), str):
            return row["task"]
        return self._found_task(row, row["prompt"]) if row.get("prompt") else None

    def _task(self, row: dict[str, Any], prompt: Any) -> str | None:
        found = self._found_task(row, prompt)
        own = self._own_task(row) if self.environment_factories else None
        if own and found and own in found:
            return own  # without the observation that follows it
        if own and not self.has_pool:
            warn_once("Some rows lack the task that `reset` gave, and are not swapped. Give a `task` column or a pool.")
            return None
        return found

    def _calculate_rewards(self, inputs: Any, prompts: Any, *args: Any, **kwargs: Any) -> Any:
        self._rows = list(zip(inputs, prompts, strict=True))
        return super()._calculate_rewards(inputs, prompts, *args, **kwargs)

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        if not (self.k and self.model.training):
            return batch
        if "num_images" in batch:
            raise UserError("The swap takes text alone, and this batch has images. Use k=0.")
        negative = ((batch["advantages"] < -TIE) & batch["completion_mask"].any(1)).nonzero()[:, 0].tolist()
        seed = f"{self.args.seed} {self._step} {self.accelerator.process_index}"
        drawn = [i for i in negative if random.Random(f"swap {seed} {i}").random() < self.k / 100]
        swaps = {i: made for i in drawn if (made := self._swapped(batch, i, f"{seed} {i}"))}

        counts = torch.tensor([[len(negative), len(swaps), len(drawn) - len(swaps)]], device=self.accelerator.device)
        counts = self.accelerator.gather(counts)  # [ranks, 3]
        for name, count in zip(("negative", "swapped", "unswappable"), counts.sum(0).tolist(), strict=True):
            self._metrics["train"][f"swap/{name}"].append(count)
        if not (most := counts[:, 1].max().item()):
            return batch
        swapped = self._with_swaps(batch, swaps)
        self._score_again(swapped, batch, swaps, most)
        return swapped

    def _swapped(self, batch: dict[str, Any], i: int, seed: str) -> Swapped | None:
        """The task changes in the prompt and in the tool results. The sampled tokens stay. All or nothing."""
        row, messages = self._rows[i]
        if not (task := self._task(row, messages)) or not (replacement := self.replacement(task, seed)):
            return None
        original = batch["prompt_ids"][i][batch["prompt_mask"][i].bool()].tolist()
        prompt: list[int] | None
        if isinstance(messages, list) and self._rendered(messages, i) == original:
            prompt = self._rendered(swap(messages, task, replacement), i)
        else:  # plain text, or a rollout_func's own rendering
            prompt = swap_in_tokens(self._tokenizer, original, task, replacement)
        if prompt is None or prompt == original:
            return None

        tokens = batch["completion_ids"][i][batch["completion_mask"][i].bool()].tolist()
        sampled = batch["tool_mask"][i].tolist() if "tool_mask" in batch else [1] * len(tokens)
        swapped = Swapped(prompt, [], [])
        for by_model, run in groupby(range(len(tokens)), sampled.__getitem__):
            places = list(run)
            old = [tokens[place] for place in places]
            new = old if by_model else swap_in_tokens(self._tokenizer, old, task, replacement)
            if new is None:
                return None
            swapped.completion.extend(new)
            swapped.origin.extend(places if new == old else [-1] * len(new))
        return swapped if len(prompt) + len(swapped.completion) <= context_of(self.model) else None

    def _rendered(self, messages: list[dict[str, Any]], i: int) -> list[int]:
        """As TRL renders a prompt, with the tools of this rollout."""
        tools = self._env_tools[self._batch_environments[i]] if self.environment_factories else self.tools
        options = {"tools": tools or None, "chat_template": self.chat_template or self.processing_class.chat_template}
        options |= self.args.chat_template_kwargs or {}
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options).input_ids

    def _with_swaps(self, batch: dict[str, Any], swaps: dict[int, Swapped]) -> dict[str, Any]:
        """The batch with these rollouts in their originals' places. A token's values move with it."""
        values = ["old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps", "sampling_mask"]
        names = ["completion_ids", "completion_mask", *(name for name in (*values, "tool_mask") if name in batch)]
        rows = {name: list(batch[name]) for name in ("prompt_ids", "prompt_mask", *names)}
        for i, (prompt, completion, origin) in swaps.items():
            prompt_ids, completion_ids, places = map(batch["prompt_ids"].new_tensor, (prompt, completion, origin))
            new = places < 0
            for name in names:
                rows[name][i] = batch[name][i][places]
                rows[name][i][new] = -1 if name == "sampling_mask" else 0
            if "sampling_mask" in batch:  # as in TRL, a tool's token is its own only candidate
                rows["sampling_mask"][i][new, 0] = completion_ids[new]
            rows["prompt_ids"][i], rows["prompt_mask"][i] = prompt_ids, torch.ones_like(prompt_ids)
            rows["completion_ids"][i], rows["completion_mask"][i] = completion_ids, torch.ones_like(completion_ids)

        padding = {"prompt_ids": self._tokenizer.pad_token_id, "completion_ids": self._tokenizer.pad_token_id}
        padding |= {"sampling_mask": -1, "tool_mask": 1}
        padded = {}
        for name, column in rows.items():
            side = "left" if name.startswith("prompt") else "right"
            padded[name] = pad(column, padding.get(name, 0), side, self.args.pad_to_multiple_of)
        return batch | padded

    @torch.no_grad()
    def _score_again(self, batch: dict[str, Any], before: dict[str, Any], swaps: dict[int, Swapped], most: int) -> None:
        """Give the swapped rollouts the log-probabilities that they have under their new task."""
        if not {"old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"} & batch.keys():
            return  # TRL then takes the old ones from the update's own pass
        rows = list(swaps)

        def logps(model: Any, batch: dict[str, Any]) -> Tensor:
            """[swapped rollouts, completion tokens]. Sharded ranks must make equal passes, so some score fillers."""
            scored = rows + [0] * (most - len(rows))
            ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)[scored]
            mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)[scored]
            candidates = batch["sampling_mask"][scored] if "sampling_mask" in batch else None
            sizes = batch["completion_ids"].shape[1], self.args.per_device_train_batch_size
            with disable_gradient_checkpointing(self.model, self.args.gradient_checkpointing_kwargs):
                found, _, _ = self._get_per_token_logps_and_entropies(
                    model, ids, mask, *sizes, sampling_mask=candidates
                )
            return found[: len(rows)]

        old = logps(self.model, batch)
        if "old_per_token_logps" in batch:
            batch["old_per_token_logps"][rows] = old
        if "ref_per_token_logps" in batch:
            if self.ref_model is None:  # where TRL finds an adapter's reference
                model = self.accelerator.unwrap_model(self.model)
                with use_adapter(model, "ref" if "ref" in model.peft_config else None):
                    reference = logps(self.model, batch)
            else:
                reference = logps(self.ref_model, batch)
            batch["ref_per_token_logps"][rows] = bounded_reference(reference, old)
        if "sampling_per_token_logps" in batch:
            # TRL's loss corrects for the sampler by old − sampling, and the sampler saw the original prompt. So its
            # values move by as much as the swap moves the old ones, and the correction stays the unswapped one.
            for i, swapped, unswapped in zip(rows, old, logps(self.model, before), strict=True):
                origin = swaps[i].origin
                batch["sampling_per_token_logps"][i, : len(origin)] += swapped[: len(origin)] - unswapped[origin]

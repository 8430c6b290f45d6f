"""A model on this machine as an agent."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tpnll import models, ranks
from tpnll.agents import Agent, Answer, Question
from tpnll.agents.attention import Knockout, Watched, knockouts
from tpnll.agents.decoding import MATCHES, Decoder, Job, slot_bytes
from tpnll.agents.parsing import ReplyParser
from tpnll.agents.regions import token_regions
from tpnll.cli import UserError, digest
from tpnll.episodes import Message, step_of
from tpnll.kernels.fused_nll import token_nll
from tpnll.kernels.scorer import causal_model, head_of, reply_nll
from tpnll.kernels.shared_prefix import backbone, takes_layouts
from tpnll.models import autocast, has_bf16
from tpnll.runs import FORMAT, is_out_of_memory
from tpnll.tokens import Source

SLOTS = 32
CACHE_SHARE = 0.4  # of the free memory. The cache grows by a quarter at a time, and a pass needs room too.
LONGEST_LINE = 128  # tokens
CERTAIN = 0.6  # an NLL; below log 2 by more than rounding


def load_frozen(source: Source) -> Any:
    """The model on this rank's device, for generating and scoring."""
    model = models.load(source, torch.bfloat16 if has_bf16(source.precision) else torch.float32)
    models.speed_up(model)
    return model.requires_grad_(False).to(ranks.device())


class LocalAgent(Agent):
    """Writing, likelihoods and attention all use one KV cache, so a prefix is computed once for them all."""

    is_local = True

    def __init__(self, source: Source, model: Any = None, slots: int = 1) -> None:
        """Its weights are loaded on first use, unless it is given the `model`. It plays `slots` episodes at once."""
        self.source, self.style, self.template = source, source.style, source.template
        self.parser, self._model, self.slots = ReplyParser(source.template), model, slots
        self.most_slots = SLOTS  # it falls when memory runs out
        self.decoder: Decoder | None = None

    @cached_property
    def identity(self) -> str:
        prompting = [self.template.tokenizer.chat_template, self.style.template_kwargs, self.style.reply_limit]
        if self.template.chat.has_own_tags or self.parser.opens_thought or not self.parser.writes_json_calls:
            prompting.append("parsed")  # an answer that was stored as raw text would be misread
        arithmetic = ranks.device().type, has_bf16(self.source.precision)
        return digest([FORMAT, models.fingerprint(self.source), prompting, arithmetic])

    @property
    def model(self) -> Any:
        if self._model is None:
            self._model = load_frozen(self.source)
        return causal_model(self._model)

    def close(self) -> None:
        """Free the weights, until they are needed again."""
        self._model = self.decoder = None
        ranks.release_memory()

    def tokens(self, question: Question) -> int:
        return len(self.template.prompt(question.step.prompt, question.step.tools))

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Answer]]:
        """Questions that share a prefix should stand close together. If memory runs out, the batch is halved."""
        answered = set()
        while True:
            try:
                for question, answer in self._answer([one for one in questions if id(one) not in answered]):
                    answered.add(id(question))
                    yield question, answer
                return
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if any(question.slot is not None for question in questions):
                    raise UserError(f"Out of memory while playing {self.slots} episodes. Lower --workers.") from error
                if self.most_slots == 1:
                    raise UserError(
                        f"Out of memory on a single prompt for {self.source.name}. Shorten the prompts with --prompt "
                        "window or the replies with --max-new-tokens, or serve the model and give its URL."
                    ) from error
            self.most_slots //= 2
            ranks.release_memory()

    @cached_property
    def _slot_bytes(self) -> tuple[float, float]:
        return slot_bytes(self.model, self.source.precision)

    def _decoder(self, count: int, tokens: int, stop_tokens: Collection[int], temperature: float = 0.0) -> Decoder:
        """For `count` sequences of up to so many tokens, with as many slots as fit."""
        per_token, per_slot = self._slot_bytes
        fitting = int(CACHE_SHARE * ranks.free_memory() / (tokens * per_token + per_slot))
        slots = max(1, min(self.most_slots, fitting, count))
        return Decoder(self.model, slots, stop_tokens, temperature, self.source.precision)

    def _answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Answer]]:
        if any(question.completes for question in questions):
            yield from self._complete(questions)
            return
        for question in questions:
            if question.step.tools and question.writes:
                self.parser.reader(question.step.tools)  # any refusal comes before the weights are loaded
        fitting = []
        for question in questions:
            prompt = self.template.prompt(question.step.prompt, question.step.tools)
            reply = max((len(self._reply(question, message)[0]) for message in question.scored), default=1)
            if len(prompt) + reply <= self.template.context:
                fitting.append((question, prompt))
            else:
                error = f"the prompt exceeds the context of {self.template.context} tokens"
                yield question, {"error": error, "context_full": True}
        if any(question.slot is not None for question in questions):
            yield from self._play(fitting)
            return
        longest = max((len(prompt) for _, prompt in fitting), default=0) + self.style.reply_limit
        decoder = self._decoder(len(fitting), longest, self.template.stop_tokens)
        slots = len(decoder.held)
        waiting, batch, answers = deque(fitting), dict[int, tuple[Question, list[int]]](), dict[int, Answer]()
        while waiting or batch:
            new = {slot: waiting.popleft() for slot in range(slots) if slot not in batch and waiting}
            batch, answers = batch | new, answers | {slot: {} for slot in new}
            with torch.no_grad(), autocast(self.source.precision):
                self._score(decoder, new, answers)
                self._write(decoder, batch, answers, leave=slots // 2 if waiting else 0)
            for slot in [slot for slot, (q, _) in batch.items() if "content" in answers[slot] or not q.writes]:
                yield batch.pop(slot)[0], answers.pop(slot)

    @cached_property
    def _line_ends(self) -> set[int]:
        texts = self.template.tokenizer.batch_decode([[token] for token in range(len(self.template.tokenizer))])
        return {token for token, text in enumerate(texts) if "\n" in text} | self.template.stop_tokens

    def _complete(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Answer]]:
        """They all have one temperature."""
        tokenizer, jobs = self.template.tokenizer, {}
        for question in questions:
            prompt = tokenizer.encode(question.step.prompt[-1].content, split_special_tokens=True)
            if len(prompt) + LONGEST_LINE <= self.template.context:
                jobs[question.key] = Job(prompt, LONGEST_LINE, question.key)
            else:
                yield question, {"error": f"the prompt exceeds the context of {self.template.context} tokens"}
        waiting = sorted((one for one in questions if one.key in jobs), key=lambda one: jobs[one.key].prompt)
        if not waiting:
            return
        longest = max(len(job.prompt) + job.limit for job in jobs.values())
        decoder = self._decoder(len(jobs), longest, self._line_ends, questions[0].temperature)
        slots = len(decoder.held)
        for start in range(0, len(waiting), slots):
            batch = waiting[start : start + slots]
            lines = decoder.generate({slot: jobs[question.key] for slot, question in enumerate(batch)})
            for slot, question in enumerate(batch):
                text = tokenizer.decode(lines[slot], skip_special_tokens=True, clean_up_tokenization_spaces=False)
                yield question, {"content": text, "cut_off": lines[slot][-1] not in self._line_ends}

    def _play(self, fitting: list[tuple[Question, list[int]]]) -> Iterator[tuple[Question, Answer]]:
        """Each turn's prompt is rendered afresh, and the decoder keeps whatever its tokens still agree with."""
        if not self.decoder:
            self.decoder = Decoder(self.model, self.slots, self.template.stop_tokens, 0.0, self.source.precision)
        batch = {question.slot or 0: (question, prompt) for question, prompt in fitting}
        answers = {slot: Answer() for slot in batch}
        self._write(self.decoder, batch, answers, leave=0)
        for slot, (question, _) in batch.items():
            yield question, answers[slot]

    def _reply(self, question: Question, message: Message) -> tuple[list[int], slice]:
        return self.template.reply(step_of(question.step.prompt, message, question.step.tools))

    def _write(
        self, decoder: Decoder, batch: dict[int, tuple[Question, list[int]]], answers: dict[int, Answer], leave: int
    ) -> None:
        """A few long replies would hold up a batch. So the last greedy ones are left, to go on beside new questions."""
        writing = {slot: (question, prompt) for slot, (question, prompt) in batch.items() if question.writes}
        for temperature in sorted({question.temperature for question, _ in writing.values()}):
            decoder.temperature, jobs = temperature, {}
            for slot, (question, prompt) in writing.items():
                begun = answers[slot].setdefault("tokens", [])
                if question.temperature == temperature and not self._is_whole(question, prompt, begun):
                    seed = question.key if question.slot is None else question.seed
                    limit = self._limit(question, prompt) - len(begun)
                    jobs[slot] = Job(prompt + begun, limit, seed, self._drafts(question, prompt))
            for slot, tokens in decoder.generate(jobs, 0 if temperature else leave).items():
                answers[slot]["tokens"] += tokens
        for slot, (question, prompt) in writing.items():
            if self._is_whole(question, prompt, answers[slot]["tokens"]):
                answers[slot] |= self._read(question, prompt, answers[slot].pop("tokens"))

    def _limit(self, question: Question, prompt: list[int]) -> int:
        return min(self.style.reply_limit + question.room, self.template.context - len(prompt))

    def _is_whole(self, question: Question, prompt: list[int], tokens: list[int]) -> bool:
        return len(tokens) == self._limit(question, prompt) or not self.template.stop_tokens.isdisjoint(tokens)

    def _drafts(self, question: Question, prompt: list[int]) -> list[list[int]]:
        """The recorded action, if there is one and the template can show it."""
        with suppress(UserError):
            if question.step.reply.action:
                return [prompt[-MATCHES[0] :] + self._reply(question, question.step.reply)[0]]
        return []

    def _read(self, question: Question, prompt: list[int], tokens: list[int]) -> Answer:
        """A reply in the form that an endpoint's has. There too, a garbled call has arguments that are no JSON."""
        reply, cut_off = self.parser.read_tokens(tokens, question.step.tools)
        calls = [(call.name, call.arguments) for call in reply.tool_calls]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        answer = {"content": reply.content, "tool_calls": calls, "cut_off": cut_off, "usage": usage}
        if question.slot is not None:  # the reply goes into later prompts, and may be trained on
            is_unusual = len(calls) > 1 or not (calls or reply.content.strip())
            return answer | {"sampled": tokens, "cannot_be_shown": is_unusual and not self._can_show(reply)}
        if not cut_off and self.parser.is_garbled(reply, question.step.tools):
            answer["tool_calls"] = [("", f"garbled: {reply.action}")]
        return answer

    def _can_show(self, reply: Message) -> bool:
        """Some templates refuse an empty reply, or two calls in one. A model may still write those."""
        results = [Message("tool", "?", tool_call_id=call.id) for call in reply.tool_calls]
        try:
            self.template.prompt([Message("user", "?"), reply, *(results or [Message("user", "?")])])
        except UserError:
            return False
        return True

    def _score(
        self, decoder: Decoder, batch: dict[int, tuple[Question, list[int]]], answers: dict[int, Answer]
    ) -> None:
        for n in range(max((len(question.scored) for question, _ in batch.values()), default=0)):
            steps = {
                slot: (prompt, *self._reply(q, q.scored[n])) for slot, (q, prompt) in batch.items() if q.scored[n:]
            }
            if not takes_layouts(self.model):
                for slot, (prompt, reply, action) in steps.items():
                    nll = reply_nll(self.model, [prompt], [reply])[0][action]
                    answers[slot].setdefault("nll", []).append((nll.sum().item(), len(nll)))
                continue
            regions: dict[int, list[str]] = {}
            for slot in steps:
                with suppress(UserError):  # the template rewrites messages, and the report says that regions are lost
                    if batch[slot][0].inspects and n == 0 and not decoder.is_recurrent:
                        regions[slot] = token_regions(self.template, batch[slot][0].step)
            layout = Watched(decoder, steps, regions)
            hidden = backbone(self.model, layout)
            targets = [reply for _, reply, _ in steps.values()]
            values = self._nll(torch.cat([hidden[rows] for rows in layout.replies.values()]), [*chain(*targets)]).cpu()
            for (slot, (prompt, reply, action)), nll in zip(
                steps.items(), values.split([*map(len, targets)]), strict=True
            ):
                question, answer = batch[slot][0], answers[slot]
                answer.setdefault("nll", []).append((nll[action].sum().item(), len(nll[action])))
                if question.writes and not question.temperature:
                    begun = self._certain_start(reply[: self._limit(question, prompt)], nll.tolist())
                    answer["tokens"] = max(answer.get("tokens", []), begun, key=len)
            for slot, names in regions.items():
                if batch[slot][0].inspects == "attention":
                    answers[slot]["attention"] = layout.shares(slot)
                else:
                    spans = knockouts(names, batch[slot][0].key)
                    answers[slot]["knockout"] = [self._knocked_out(decoder, slot, *steps[slot], some) for some in spans]

    def _certain_start(self, reply: list[int], nll: list[float]) -> list[int]:
        """What greedy decoding would write of a scored reply. A token with over half the probability has no rival."""
        begun: list[int] = []
        for token, value in zip(reply, nll, strict=False):
            if not value < CERTAIN or not self.template.stop_tokens.isdisjoint(begun[-1:]):
                break
            begun.append(token)
        return begun

    def _knocked_out(
        self, decoder: Decoder, slot: int, prompt: list[int], reply: list[int], action: slice, spans: list[range]
    ) -> float:
        """The action's NLL, a mean over its tokens. Up to the end of the first span, the slot's keys still hold."""
        start = min([len(prompt) - 1, *(span.stop for span in spans)])
        hidden = backbone(self.model, Knockout(decoder, slot, start, spans))
        return self._nll(hidden[-len(reply) :][action], reply[action]).mean().item()

    def _nll(self, hidden: Tensor, targets: list[int]) -> Tensor:
        weight, bias, scale, softcap, _ = head_of(self.model)
        return token_nll(
            hidden, weight, torch.tensor(targets, device=hidden.device), bias=bias, scale=scale, softcap=softcap
        )

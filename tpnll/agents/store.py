"""An agent's answers on disk, so that nothing is asked twice."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpnll import ranks
from tpnll.agents import Agent, Answer, Question
from tpnll.agents.regions import KEYS
from tpnll.cli import UserError, masked, progress, say, warn
from tpnll.runs import write_whole


class Store:
    """Each answer is written as soon as it comes. A failure is not kept, so a rerun asks again.

    A local model is known by its weights, and its answers always count. A remote one may change behind its name, so
    earlier runs' answers count only with `reuse`. A run's own lie in the folder `pending` until `finish`, and count
    again if it is to `resume`.
    """

    def __init__(
        self, agent: Agent, folder: Path, reuse: bool = False, resume: bool = False, pending: str = "unfinished"
    ) -> None:
        self.agent, self.folder = agent, folder / "answers" / agent.identity[:24]
        self.new_folder = self.folder if self.agent.is_local else self.folder / pending
        self.answers = _read(self.folder) if reuse or self.agent.is_local else {}
        if reuse or resume:
            self.answers |= _read(self.new_folder)
        self.stored = set(self.answers)  # the keys of those that an earlier run asked

    def missing(self, questions: Sequence[Question]) -> list[Question]:
        for question in questions:
            if question.key in self.stored and not _is_sound(question, self.answers[question.key]):
                warn(f"An answer in {self.folder} is damaged, and is asked again.")
                self.stored.remove(question.key)
                del self.answers[question.key]
        return list({question.key: question for question in questions if question.key not in self.answers}.values())

    def fill(self, questions: Sequence[Question], what: str | None = None) -> None:
        missing = self.missing(questions)
        reused = len({question.key for question in questions} & self.stored)
        if what and reused and not self.agent.is_local:
            say(f"{what}: {reused:,} answers are from an earlier run, and are not asked again.")
        if not missing:
            return
        answers = self.agent.answer(missing)
        try:
            self.new_folder.mkdir(parents=True, exist_ok=True)
            with (self.new_folder / f"{ranks.RANK}.jsonl").open("a") as file:
                for question, answer in progress(answers, what, len(missing)) if what else answers:
                    self.answers[question.key] = answer
                    if _is_kept(answer):
                        print("\n" + json.dumps({question.key: answer}), end="", file=file, flush=True)
        except OSError as error:
            raise UserError(f"Cannot write to {self.folder}: {error}. Make room, or choose another --out.") from error

    def fill_together(self, mine: Sequence[Question], what: str) -> None:
        """Each rank asks its own questions, and then has all the answers."""
        with ranks.together():
            self.fill(mine, what)
        for answers in ranks.gather({question.key: self.answers[question.key] for question in mine}):
            self.answers |= answers

    def finish(self) -> None:
        """The run has used its answers. From now on, a remote agent's answers count only with `reuse`."""
        if ranks.RANK or self.agent.is_local or not self.folder.exists():
            return
        answers = _read(self.folder) | {key: answer for key, answer in self.answers.items() if _is_kept(answer)}
        write_whole(self.folder / "finished.jsonl", "".join(json.dumps({k: v}) + "\n" for k, v in answers.items()))
        for path in [*self.new_folder.glob("*.jsonl"), *self.folder.glob("[0-9]*.jsonl")]:
            path.unlink()


def _read(folder: Path) -> dict[str, Answer]:
    answers: dict[str, Answer] = {}
    for path in sorted(folder.glob("*.jsonl"), reverse=True):  # finished.jsonl is the oldest
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError, RecursionError):  # a line that a kill cut short is asked again
                answers.update(json.loads(line))
    return answers


def _is_kept(answer: object) -> bool:
    """One that quotes a key is asked again, since a masked one would no longer equal the log's."""
    return isinstance(answer, dict) and not answer.get("error") and json.dumps(masked(answer)) == json.dumps(answer)


def _is_sound(question: Question, answer: Answer) -> bool:
    """Whether a stored answer has all that its question asks for, each part of the right type."""
    try:
        texts = [answer["content"] if question.writes else ""]
        texts += [text for name, arguments in answer.get("tool_calls", ()) for text in (name, arguments)]
        means = [total / tokens for total, tokens in answer.get("nll", ())]
        numbers = [*means, *answer.get("usage", {}).values()]
        if "knockout" in answer:
            numbers += [answer["knockout"][0], *answer["knockout"]]
        for region in [answer["attention"][key] for key in KEYS] if "attention" in answer else []:
            numbers += [region["tokens"], region["layers"][0], *region["layers"]]
        are_texts = all(isinstance(text, str) for text in texts)
        return are_texts and len(means) == len(question.scored) and not math.isnan(sum(numbers)) and _is_kept(answer)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):
        return False


def usage(answers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The requests behind these answers, and their tokens. A count is null if no answer reports it."""
    reported = [answer["usage"] for answer in answers if answer.get("usage")]
    found: dict[str, Any] = {"requests": len(answers), "requests_with_tokens": len(reported)}
    for name in ("prompt_tokens", "completion_tokens"):
        found[name] = sum(one.get(name) or 0 for one in reported) if reported else None
    return found

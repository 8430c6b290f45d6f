"""An agent behind an OpenAI-compatible endpoint or a user's Python function. No tool call is ever executed."""

import json
import os
import runpy
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpnll.agents import Answer
from tpnll.cli import UserError, flag, need, warn
from tpnll.models import json_object
from tpnll.plan import digest
from tpnll.probes import Question
from tpnll.prompts import Prompting, Style

OUTAGE = 10  # requests in a row that fail after all their retries
FIRST_WAIT = 1.0  # seconds before the first retry; each later one waits twice as long


@dataclass(frozen=True)
class Remote(Prompting):
    base_url: str | None = flag(None, "an OpenAI-compatible endpoint; its key comes from OPENAI_API_KEY")
    model: str | None = flag(None, "the model's name at --base-url")
    header: tuple[str, ...] = flag((), "'Name: value' for each request; may be given again")
    extra_body: str | None = flag(None, "a JSON object of further fields for each request")
    agent: str | None = flag(None, "a Python file with a function reply(messages, tools)")
    concurrency: int = flag(8, "requests at once", low=1)
    retries: int = flag(5, "further tries of a request that failed", low=0)
    timeout: float = flag(300, "seconds that a request to --base-url may take", low=0.01)


class Failed(Exception):
    """One request failed. `wait` is the seconds before another try, or None if none would help."""

    def __init__(self, cause: str, wait: float | None = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class RemoteAgent:
    """Bounded concurrency and retries around `send`, which makes one request."""

    def __init__(self, send: Any, identity: Any, style: Style, settings: Remote) -> None:
        self.send, self.identity, self.style, self.settings = send, digest(identity), style, settings
        self.stopped, self.failures = threading.Event(), 0

    def tokens(self, question: Question) -> int:
        """An estimate, at four characters each."""
        return len(json.dumps([[message.plain() for message in question.step.prompt], question.step.tools])) // 4

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Answer]]:
        yield questions[0], self._counted(self._ask(questions[0]))  # alone, so that a wrong key costs one request
        pool = ThreadPoolExecutor(self.settings.concurrency)
        try:
            futures = {pool.submit(self._ask, question): question for question in questions[1:]}
            yield from ((futures[future], self._counted(future.result())) for future in as_completed(futures))
        except BaseException:
            self.stopped.set()
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _counted(self, answer: Answer) -> Answer:
        self.failures = self.failures + 1 if answer.get("error") else 0
        if self.failures >= OUTAGE:
            raise UserError(
                f"{OUTAGE} requests in a row failed, the last with: {answer['error']}\n"
                "The answers so far are kept. Mend that, and run the same command again."
            )
        return answer

    def _ask(self, question: Question) -> Answer:
        messages, attempt = [message.plain() for message in question.step.prompt], 0
        while True:
            try:
                return _answer(*self.send(messages, list(question.step.tools), question.temperature))
            except Failed as failure:
                attempt += 1
                if failure.wait is None or attempt > self.settings.retries:
                    return {"error": str(failure)}
                if self.stopped.wait(min(60, max(failure.wait, FIRST_WAIT * 2 ** (attempt - 1)))):
                    return {"error": str(failure)}


def _answer(message: Any, cut_off: bool) -> Answer:
    """From a text, or an assistant message in OpenAI's form."""
    try:
        message = {"content": message} if isinstance(message, str) else message
        message = message.model_dump() if hasattr(message, "model_dump") else message
        content = message.get("content") or ""
        content = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [
            (f["name"], f["arguments"] if isinstance(f["arguments"], str) else json.dumps(f["arguments"]))
            for f in functions
        ]
    except (AttributeError, KeyError, TypeError) as error:
        raise Failed(f"the reply is neither text nor an assistant message ({error!r})", None) from error
    if not (content.strip() or calls or cut_off):
        raise Failed("the reply is empty")
    return {"content": content, "tool_calls": calls, "cut_off": cut_off}


def file_agent(path: str, style: Style, settings: Remote) -> RemoteAgent:
    try:
        sys.path.insert(0, str(Path(path).resolve().parent))
        reply = runpy.run_path(path).get("reply")
    except Exception as error:
        raise UserError(f"Cannot run --agent {path}: {error!r}") from error
    if not callable(reply):
        raise UserError(f"--agent {path} has no function `reply`. Define reply(messages, tools) there.")

    def send(messages: list[Any], tools: list[Any], _: float) -> tuple[Any, bool]:
        try:
            return reply(*json.loads(json.dumps([messages, tools]))), False  # copies, which it may change
        except Exception as error:
            raise Failed(_without_secrets(repr(error), settings)) from error

    return RemoteAgent(send, Path(path).read_bytes().hex(), style, settings)


def endpoint_agent(url: str, model: str, style: Style, settings: Remote) -> RemoteAgent:
    openai = need("openai", "openai")
    if not url.startswith(("http://", "https://")) or any(":" not in header for header in settings.header):
        raise UserError("Write a URL as http://localhost:8000/v1, and a --header as 'Name: value'.")
    headers = {name.strip(): value.strip() for name, value in (header.split(":", 1) for header in settings.header)}
    key = os.environ.get("OPENAI_API_KEY") or "none"
    client = openai.OpenAI(base_url=url, api_key=key, default_headers=headers, timeout=settings.timeout, max_retries=0)
    body = json_object(settings.extra_body or "{}", "--extra-body")
    body |= {"chat_template_kwargs": style.template_kwargs} if style.template_kwargs else {}
    rejected: set[str] = set()  # the arguments that this model does not take
    answered = False

    def send(messages: list[Any], tools: list[Any], temperature: float) -> tuple[Any, bool]:
        nonlocal answered
        limit = "max_completion_tokens" if "max_tokens" in rejected else "max_tokens"
        options = {"temperature": temperature, limit: style.max_new_tokens, "tools": tools or None}
        options = {name: value for name, value in options.items() if value is not None and name not in rejected}
        try:
            response = client.chat.completions.create(model=model, messages=messages, extra_body=body, **options)
        except openai.APIStatusError as error:
            status, cause = error.status_code, _without_secrets(error.message[:500], settings)
            if status in (401, 403, 404, 405):
                mend = (
                    "OPENAI_API_KEY and --header"
                    if status < 404
                    else "the model's name, and the URL, which often ends in /v1"
                )
                raise UserError(f"The endpoint refuses: {cause}\nCheck {mend}.") from None
            if (
                status in (400, 422)
                and (named := {name for name in options if name in cause} - {"tools"})
                and "support" in cause
            ):
                warn(f"{model} rejects {' and '.join(sorted(named))}, so requests go on without.")
                rejected.update(named)
                return send(messages, tools, temperature)
            after = error.response.headers.get("retry-after", "")
            wait = float(after) if after.isdigit() else 0
            raise Failed(cause, wait if status in (408, 409, 429) or status >= 500 else None) from None
        except (openai.APIError, ValueError) as error:
            cause = _without_secrets(f"{error} {error.__cause__ or ''}".strip(), settings)
            if not answered and type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout"):
                raise UserError(
                    f"Cannot reach the endpoint: {cause}\nCheck the URL, and that the server runs."
                ) from None
            raise Failed(cause) from None
        if isinstance(response, str) and not answered and response.strip():
            raise UserError(
                "The endpoint answers with a page, not a completion. Check the URL, which often ends in /v1."
            )
        if not getattr(response, "choices", None):
            raise Failed("the response has no choices")
        answered = True
        return response.choices[0].message, response.choices[0].finish_reason == "length"

    return RemoteAgent(send, [url, model, body, style.max_new_tokens], style, settings)


def _without_secrets(text: str, settings: Remote) -> str:
    """Servers and clients quote what they were sent."""
    secrets = [value for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN"))]
    for secret in [
        *secrets,
        *(header.split()[-1].partition(":")[2] or header.split()[-1] for header in settings.header),
    ]:
        text = text.replace(secret, "[hidden]") if len(secret) > 5 else text
    return text

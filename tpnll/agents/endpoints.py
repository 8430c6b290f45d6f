"""An agent behind an OpenAI-compatible endpoint or a user's Python function. No tool call is ever executed."""

import copy
import json
import os
import random
import re
import runpy
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote_plus, unquote, urlsplit

from tpnll.agents import Agent, Answer, Question, responses
from tpnll.agents.histories import REPAIRS
from tpnll.agents.truncation import ContextCheck
from tpnll.cli import Connection, UserError, digest, json_object, keep_secret, masked, need, warn, warn_once
from tpnll.episodes import Style
from tpnll.logs.readers import users_code

OUTAGE = 10  # requests in a row that fail after all their retries
FIRST_WAIT = 1.0  # seconds before the first retry; each later one waits twice as long
LONGEST_WAIT = 60
FULL_CONTEXT = re.compile(r"context.(length|size|window)|prompt is too long|token count.*exceeds", re.I)
EMPTY = "the reply is empty"
CUT = "the server cut a prompt to fit its context length"
MORE_CONTEXT = "Give it a longer context, as with `OLLAMA_CONTEXT_LENGTH=32768 ollama serve`."
WANTS_RESPONSES = re.compile(r"v1/responses|responses (api|endpoint)", re.I)
USAGE = "prompt_tokens", "completion_tokens"


class Failed(Exception):
    """One request failed for good."""


class NoReply(Failed):
    """A failure that may pass, such as a rate limit or an empty reply. The server may say how long to `wait`."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


class RemoteAgent(Agent):
    """Bounded concurrency and retries around `send(messages, tools, temperature)`, which gets one answer."""

    def __init__(self, send: Callable[..., Answer], identity: Any, style: Style, requests: Connection) -> None:
        self.send, self.identity, self.style, self.requests = send, digest(identity), style, requests
        self.stopped, self.failures, self.was_asked = threading.Event(), 0, False
        self.hiccups: list[str] = []  # the failures after which a retry got an answer

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Answer]]:
        if questions and not self.was_asked:  # the first goes alone, so that a wrong key costs one request
            yield questions[0], self._counted(self._ask(questions[0]))
            questions, self.was_asked = questions[1:], True
        with ThreadPool(self.requests.concurrency) as pool:  # its threads are daemons, so Ctrl-C waits for none
            try:
                for question, answer in pool.imap_unordered(lambda one: (one, self._ask(one)), questions):
                    yield question, self._counted(answer)
            except BaseException:
                self.stopped.set()
                raise
        if self.hiccups:
            warn(f"{len(self.hiccups):,} requests were answered only when tried again, as after: {self.hiccups[0]}")
            self.hiccups.clear()

    def _counted(self, answer: Answer) -> Answer:
        self.failures = self.failures + 1 if answer.get("error") and not answer.get("context_full") else 0
        if self.failures >= OUTAGE:
            raise UserError(
                f"{OUTAGE} requests in a row failed, the last with: {answer['error']}\n"
                "The answers so far are kept. Fix that, and run the same command again with --reuse."
            )
        return answer

    def _ask(self, question: Question) -> Answer:
        messages = [message.plain() for message in question.step.prompt]
        cause = ""
        for attempt in range(self.requests.retries + 1):
            try:
                answer = self.send(messages, list(question.step.tools), question.temperature)
                self.hiccups += [cause] if attempt else []
                return answer
            except NoReply as failure:
                cause, wait = str(failure), max(failure.wait, FIRST_WAIT * 2**attempt * random.uniform(0.75, 1))
            except Failed as failure:
                cause = str(failure)
                break
            if attempt == self.requests.retries or self.stopped.wait(min(wait, LONGEST_WAIT)):
                break
        if cause == EMPTY and question.slot is not None:  # every time, so it is the model's own move, and no outage
            return {"content": "", "tool_calls": [], "cut_off": False}
        return {"error": cause} | ({"context_full": True} if FULL_CONTEXT.search(cause) else {})


def _within(seconds: float, call: Callable[[], Any], late: type[Failed]) -> Any:
    """A call's result, if it comes in time. A thread cannot be killed, so a late one is left behind."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not result.done():
        raise late(f"no reply within {seconds:g} s (--timeout)")
    return result.result()


def _answer(message: Any, cut_off: bool = False) -> Answer:
    """From a text, or an assistant message in OpenAI's form."""
    try:
        message = {"content": message} if isinstance(message, str) else message
        message = message.model_dump() if hasattr(message, "model_dump") else message
        content = message.get("content") or ""
        parts = [{"text": content}] if isinstance(content, str) else content
        if refusals := [part["refusal"] for part in (message, *parts) if part.get("refusal")]:
            raise Failed(f"the model refused: {refusals[0]}")
        content, calls = "".join(part.get("text", "") for part in parts), []
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            calls.append((str(name), arguments if isinstance(arguments, str) else json.dumps(arguments)))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise Failed(f"the reply is neither text nor an assistant message ({error!r})") from error
    if not (content.strip() or calls or cut_off):
        raise NoReply(EMPTY)
    return {"content": content, "tool_calls": calls, "cut_off": cut_off}


def file_agent(path: str, style: Style, requests: Connection) -> RemoteAgent:
    sys.path.insert(0, str(Path(path).resolve().parent))
    with users_code(f"--agent {path}"):
        reply = runpy.run_path(path).get("reply")
    if not callable(reply):
        raise UserError(f"--agent {path} has no function `reply`. Define reply(messages, tools) there.")

    def call(messages: list[Any], tools: list[Any]) -> Any:
        with users_code(f"--agent {path}"):  # an error that may pass is retried, and an exit ends the run
            try:
                return reply(*json.loads(json.dumps([messages, tools])))  # copies, which it may change
            except Exception as error:
                is_a_bug = isinstance(error, AssertionError | AttributeError | LookupError | TypeError | ValueError)
                failure = (Failed if is_a_bug else NoReply)(masked(repr(error)))
        raise failure

    def send(messages: list[Any], tools: list[Any], _: float) -> Answer:
        return _answer(_within(requests.timeout, partial(call, messages, tools), late=Failed))

    return RemoteAgent(send, Path(path).read_bytes().hex(), style, requests)


def endpoint_agent(
    url: str, model: str, style: Style, requests: Connection, key_variable: str = "OPENAI_API_KEY"
) -> RemoteAgent:
    """Each endpoint has its own `key_variable`, so that none is sent another's key."""
    body = json_object(requests.extra_body or "{}", "--extra-body")
    if style.template_kwargs:
        body["chat_template_kwargs"] = style.template_kwargs
    endpoint = Endpoint(url, model, body, style.max_new_tokens, requests, key_variable)
    identity = [url, model, body, style.max_new_tokens] + (["responses"] if requests.api == "responses" else [])
    return RemoteAgent(endpoint.send, identity, style, requests)


@contextmanager
def _without_openai_variables() -> Iterator[None]:
    """The client takes headers, an organisation and a project from these. They are for the agent's endpoint alone."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _retry_after(header: str) -> float:
    """In seconds. A server may give those, or a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


def _usage(completion: dict[str, Any]) -> dict[str, int]:
    usage = completion.get("usage")
    if isinstance(usage, dict) and all(isinstance(usage.get(name), int) for name in USAGE):
        return {name: usage[name] for name in USAGE}
    return {}


class Endpoint:
    """A model behind the `openai` client. `RemoteAgent` does the retries."""

    def __init__(
        self,
        url: str,
        model: str,
        body: dict[str, Any],
        max_tokens: int | None,
        requests: Connection,
        key_variable: str,
    ) -> None:
        self.openai = need("openai", "openai")
        self.model, self.body, self.max_tokens, self.key_variable = model, body, max_tokens, key_variable
        self.rejected: set[str] = set()  # the arguments that this model does not take
        self.repairs: frozenset[str] = frozenset()  # those of REPAIRS that this server has asked for
        self.has_answered = False
        self.api, self.context = requests.api, ContextCheck(self._count)
        if not url.startswith(("http://", "https://")) or any(":" not in header for header in requests.header):
            raise UserError("Write a URL as http://localhost:8000/v1, and a --header as 'Name: value'.")
        self.headers = {name.strip(): value.strip() for name, value in (h.split(":", 1) for h in requests.header)}
        key = os.environ.get(key_variable, "").strip() or "none"
        if not all(text.isascii() and text.isprintable() for text in (key, *self.headers, *self.headers.values())):
            raise UserError(
                f"{key_variable} or a --header holds a line break, or a character outside ASCII. Remove it."
            )

        address, _, query = url.partition("?")  # Azure has its api-version there
        parameters = dict(parse_qsl(query))
        password = urlsplit(url).password or ""
        keep_secret("URL_PASSWORD", password, unquote(password))
        keys = [value for name, value in parameters.items() if name != "api-version"]
        keep_secret("URL_API_KEY", *keys, *map(quote_plus, keys))
        self.timeout = requests.timeout
        timeout = self.openai.Timeout(2 * self.timeout, connect=min(10, self.timeout / 2))
        with nullcontext() if key_variable == "OPENAI_API_KEY" else _without_openai_variables():
            self.client = self.openai.OpenAI(
                base_url=address,
                api_key=key,
                default_headers=self.headers,
                default_query=parameters,
                max_retries=0,
                timeout=timeout,
            )

    def send(self, messages: list[Any], tools: list[Any], temperature: float) -> Answer:
        completion = self._complete(messages, tools, temperature, self.max_tokens)
        usage = _usage(completion)
        if usage and self.context.was_cut(messages, tools, usage["prompt_tokens"], usage["completion_tokens"]):
            warn_once(f"{self.model}: {CUT}. Its replies to such prompts are left out. {MORE_CONTEXT}")
            raise Failed(f"{CUT}. {MORE_CONTEXT}")
        choice = completion["choices"][0]
        ending = choice.get("finish_reason")
        if ending in ("content_filter", "refusal"):
            raise Failed(f"the reply ended in a {ending.replace('_', ' ')}")
        return _answer(choice["message"], cut_off=ending == "length") | ({"usage": usage} if usage else {})

    def _count(self, messages: list[Any], tools: list[Any]) -> int | None:
        try:
            return _usage(self._complete(messages, tools, 0.0, responses.FEWEST_TOKENS)).get("prompt_tokens")
        except Failed as failure:
            if isinstance(failure, NoReply) and not FULL_CONTEXT.search(str(failure)):
                raise
            return None

    def _post(self, api: str, messages: list[Any], options: dict[str, Any]) -> Any:
        if api == "responses":
            body = responses.request_of({"messages": messages} | options | self.body)
            return self.client.responses.with_raw_response.create(model=self.model, extra_body=body)
        create = self.client.chat.completions.with_raw_response.create
        return create(model=self.model, messages=messages, extra_body=self.body, **options)

    def _complete(self, messages: list[Any], tools: list[Any], temperature: float, max_tokens: int | None) -> Any:
        """A chat completion. A request is sent again in another form if the server's refusal says which."""
        api, repairs = self.api or "chat", self.repairs
        limit = "max_completion_tokens" if "max_tokens" in self.rejected else "max_tokens"
        limit = "max_output_tokens" if api == "responses" else limit
        options = {"temperature": temperature, limit: max_tokens, "tools": tools or None}
        options = {name: value for name, value in options.items() if value is not None and name not in self.rejected}
        history = copy.deepcopy(messages) if repairs else messages
        for name in repairs:
            REPAIRS[name](history)
        try:
            # The client's own time-out is for each read, so a reply that trickles in would never meet it.
            response = _within(self.timeout, partial(self._post, api, history, options), late=NoReply)
            return self._read(api, response.text)
        except self.openai.APIStatusError as error:
            status, cause = error.status_code, self._quoted(f"status {error.status_code}: {error.response.text}")
            if status in (408, 409, 429) or status >= 500:
                raise NoReply(cause, _retry_after(error.response.headers.get("retry-after", ""))) from None
        except self.openai.APIError as error:
            cause = self._quoted(f"{error} {error.__cause__ or ''}")
            if not self.has_answered and type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout"):
                advice = "Check the URL, and that the server runs."
                raise UserError(f"Cannot reach the endpoint: {cause}\n{advice}") from None
            raise NoReply(cause) from None

        if api == "chat" and status in (400, 404, 422) and WANTS_RESPONSES.search(cause):
            if self.api == "chat":
                raise UserError(f"The endpoint refuses: {cause}\nGive --api responses.")
            warn_once(f"{self.model} asks for the Responses API, so requests use that.")
            self.api = "responses"
            return self._complete(messages, tools, temperature, max_tokens)
        moderated = re.search("moderat|flagged|content.(policy|filter)|guardrail|blocked", cause, re.I)
        if status == 401 or (status == 403 and not moderated):
            raise UserError(f"The endpoint refuses: {cause}\nCheck {self.key_variable} and --header.")
        if status in (404, 405):
            advice = "Check the model's name, and the URL, which often ends in /v1."
            raise UserError(f"The endpoint refuses: {cause}\n{advice}")
        wanted = {words for words in REPAIRS.keys() - repairs if re.search(words, cause, re.I)}
        named = {name for name in options if name in cause} - {"tools"}
        if status in (400, 422) and named and re.search("support|deprecated", cause, re.I):
            warn(f"{self.model} rejects {' and '.join(sorted(named))}, so requests leave that out.")
            self.rejected.update(named)
        elif status in (400, 422) and wanted:
            self.repairs |= wanted
        else:
            raise Failed(cause)
        return self._complete(messages, tools, temperature, max_tokens)

    def _read(self, api: str, text: str) -> Any:
        """A response with status 200 may still be an error, or hold the part of a reply that came before one."""
        try:
            completion = responses.completion_of(json.loads(text)) if api == "responses" else json.loads(text)
            choice = completion["choices"][0]
            _, error = choice["message"], completion.get("error") or choice.get("error")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            if text.lstrip().startswith("<") and not self.has_answered:
                advice = "Check the URL, which often ends in /v1."
                raise UserError(f"The endpoint answers with a page, not a completion. {advice}") from None
            raise NoReply(f"the response holds no reply: {self._quoted(text)}") from None
        self.has_answered = True
        if error or choice.get("finish_reason") in ("error", "abort"):
            raise NoReply(f"the reply ended in an error: {self._quoted(str(error or choice['finish_reason']))}")
        return completion

    def _quoted(self, text: str) -> str:
        return masked(text).strip()[:500]

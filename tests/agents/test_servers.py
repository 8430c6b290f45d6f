"""The Responses API, and servers that cut a prompt. experiments/servers.py checks the second on a real Ollama."""

import json

import pytest
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from support.scripted import TOOLS, endpoint, kitchen_log, obeys, travel_log
from support.tiny import write_records

from tpnll import train_sft
from tpnll.agents import Question, open_agent, question_of, responses
from tpnll.cli import Connection, UserError
from tpnll.episodes import Message, Prompting, agent_turn, calling, step_of

pytestmark = pytest.mark.usefixtures("no_waiting")


REFUSAL = "Function tools with reasoning_effort are not supported for m in /v1/chat/completions. Use /v1/responses."


def response(*output, **fields):
    """One that OpenAI's own types accept."""
    made = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": output, "status": "completed"}
    made |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []} | fields
    return Response.model_validate(made).model_dump(mode="json")


def said(text):
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [part]}


def only_responses(reply):
    """A server's `fault` that refuses Chat Completions, and takes the other requests."""

    def serve(_, body, handler):
        if "messages" in body:
            return handler.send(400, {"error": {"message": REFUSAL}})
        assert body.keys() <= ResponseCreateParamsBase.__annotations__.keys()
        roles = {"function_call": "assistant", "function_call_output": "tool"}
        messages = [{"role": i.get("role") or roles[i["type"]], "content": i.get("content")} for i in body["input"]]
        answer = reply(messages, body.get("tools", []))
        thought = {"type": "reasoning", "id": "t", "summary": []}
        if isinstance(answer, str):
            return handler.send(200, response(thought, said(answer)))
        calls = [{"type": "function_call", "call_id": "c"} | call["function"] for call in answer["tool_calls"]]
        return handler.send(200, response(thought, *calls))

    return serve


def ask(agent, question):
    return next(agent.answer([question]))[1]


@pytest.mark.parametrize("flags", [[], ["--api", "responses"]])
def test_a_model_that_wants_the_responses_api_is_diagnosed_there(run, flags):
    with endpoint(None, only_responses(obeys)) as (url, requests):
        _, entry = run(url, travel_log(), "--extra-body", '{"reasoning_effort": "low"}', *flags)
    assert entry["verdict"] == "reads its task"
    assert sum("messages" in request for request in requests) == (not flags)
    last = requests[-1]
    assert (last["store"], last["reasoning"], last["tools"][0]["strict"]) == (False, {"effort": "low"}, False)


def test_a_judge_or_a_writer_follows_the_refusal_unless_chat_was_asked_for():
    with endpoint(None, only_responses(lambda *_: "yes")) as (url, _):
        assert ask(open_agent("m", url, Prompting(), "judge"), question_of("?"))["content"] == "yes"
        with pytest.raises(UserError, match="Give --api responses"):
            ask(open_agent("m", url, Prompting(), requests=Connection(api="chat")), question_of("?"))


def test_a_call_and_its_result_stay_tied_and_endings_are_kept():
    turns = calling(("book", {"city": "Ash"}), content="On it."), Message("tool", "ok", tool_call_id="call_0")
    text, call, result = responses.request_of({"messages": [turn.plain() for turn in turns], "tools": TOOLS})["input"]
    assert (text["content"], call["call_id"], result["call_id"], result["output"]) == ("On it.", *["call_0"] * 2, "ok")
    for reason, key in ("max_output_tokens", "cut_off"), ("content_filter", "error"):
        made = response(said("Ha"), status="incomplete", incomplete_details={"reason": reason})
        with endpoint(None, lambda _, __, handler, made=made: handler.send(200, made)) as (url, _):
            assert ask(open_agent("m", url, Prompting(), requests=Connection(api="responses")), question_of("?"))[key]


def test_the_teacher_takes_the_request_options(tmp_path):
    log = travel_log()[:2]
    first, second = (record["messages"][1]["content"] for record in log)
    flags = {"data": write_records(tmp_path / "log.jsonl", log), "chat_file": str(tmp_path / "chat.jsonl")}
    flags["pairs"] = write_records(tmp_path / "pairs.jsonl", [{"task": first, "replacement": second}])
    options = {"api": "responses", "header": ("X-Team: a",), "extra_body": '{"top_p": 0.5}'}
    with endpoint(None, only_responses(obeys)) as (url, requests):
        train_sft.main(train_sft.Settings(objective="relabel", teacher="m", teacher_url=url, **flags, **options))
    assert {("x-team" in str(r["headers"]).lower(), r["top_p"], "input" in r) for r in requests} == {(True, 0.5, True)}
    assert "Ashton" in str(json.loads((tmp_path / "chat.jsonl").read_text())["messages"][-1])


def size(messages):
    return sum(len(message["content"].split()) + 3 for message in messages)


def cutting(context, reply, count=size):
    """As Ollama does: it keeps the system's messages and the newest others. A token is a word."""

    def serve(_, body, handler):
        messages = body["messages"]
        while size(messages) > context and sum(m["role"] != "system" for m in messages) > 1:
            messages.remove(next(m for m in messages if m["role"] != "system"))
        usage = {"prompt_tokens": min(count(messages), context), "completion_tokens": 4}
        return handler.send(200, {"choices": [{"message": {"content": reply(messages)}}], "usage": usage})

    return serve


def with_manual(words):
    prompt = [Message("system", "Obey."), Message("user", "Dig."), agent_turn("read"), Message("user", "ab " * words)]
    return Question(step_of(prompt, agent_turn("")))


@pytest.mark.parametrize("order", [1, -1])
def test_no_reply_to_a_cut_prompt_counts_even_if_one_word_is_lost(order):
    lengths = [10, 900, 1900, *range(2028, 2040), 9000][::order]
    with endpoint(None, cutting(2048, lambda messages: messages[:2][-1]["content"])) as (url, _):
        agent = open_agent("m", url, Prompting())
        answers = {words: ask(agent, with_manual(words)) for words in lengths}
    assert {words for words, answer in answers.items() if answer.get("content") == "Dig."} == {10, 900, 1900}
    assert all("OLLAMA_CONTEXT_LENGTH" in answers[words]["error"] for words in lengths if words > 1900)


@pytest.mark.parametrize(("count", "most"), [(size, 2), (lambda _: 7, 4)], ids=["with room", "made-up counts"])
def test_a_server_that_cuts_nothing_gets_few_more_requests(count, most):
    questions = [with_manual(words) for words in range(2000, 2030)]
    with endpoint(None, cutting(10**6, lambda _: "dig", count)) as (url, requests):
        assert all(answer.get("content") for _, answer in open_agent("m", url, Prompting()).answer(questions))
    assert len(requests) <= len(questions) + most


def test_an_agent_that_never_saw_its_task_is_not_accused(run, capsys):
    """Without its task it goes by the last message, which shows what was recorded."""
    log = kitchen_log()
    for record in log:
        messages = record["messages"]
        messages[2]["content"] += " dust" * 1100
        for i in range(2, len(messages) - 1, 2):
            messages[i]["content"] += f"\nHint: {messages[i + 1]['content'].partition('</think>')[2]}"

    def reply(messages):
        hint = messages[-1]["content"].partition("Hint: ")[2]
        return hint or "<action>go to table 1</action>"

    with endpoint(None, cutting(1100, reply)) as (url, _):
        _, entry = run(url, log, "--limit", 22)
    assert entry["verdict"] == "cannot tell" and "OLLAMA_CONTEXT_LENGTH" in capsys.readouterr().err


def mistral(messages):
    ids = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    if not all(len(one) == 9 and one.isalnum() for one in ids) or messages[-1]["tool_call_id"] not in ids:
        return f"Tool call id was {ids[0]} but must be a-z, A-Z, 0-9, with a length of 9."


def deepseek(messages):
    if any(message["role"] == "assistant" and "reasoning_content" not in message for message in messages):
        return "The `reasoning_content` in the thinking mode must be passed back to the API."


def answer_from(url, **flags):
    prompt = [Message("user", "Book."), calling(("log_in", {})), Message("tool", "ok", tool_call_id="call_0")]
    agent = open_agent("m", url, Prompting(), requests=Connection(retries=0, **flags))
    ((_, answer),) = agent.answer([Question(step_of(prompt, agent_turn("Done."), tuple(TOOLS)))])
    return answer


@pytest.mark.parametrize("rule", [mistral, deepseek])
def test_a_history_with_a_call_is_sent_as_the_provider_demands(rule):
    def refuses(_, body, handler):
        return rule(body["messages"]) and handler.send(400, {"message": rule(body["messages"])})

    with endpoint(lambda *_: "Done.", refuses) as (url, requests):
        assert answer_from(url).get("content") == "Done." and len(requests) == 2


def test_azures_api_version_stays_a_query():
    with endpoint(lambda *_: "Done.") as (url, requests):
        assert answer_from(f"{url}?api-version=2024-10-21")["content"] == "Done."
    assert requests[0]["query"] == "api-version=2024-10-21"


def test_an_aborted_reply_is_no_answer_and_geminis_full_context_is_known():
    with endpoint(None, lambda _, __, handler: handler.complete("I wi", "abort")) as (url, _):
        assert "abort" in answer_from(url)["error"]
    full = {"error": {"message": "The input token count (1200000) exceeds the maximum number of tokens allowed."}}
    with endpoint(None, lambda _, __, handler: handler.send(400, full)) as (url, _):
        assert answer_from(url)["context_full"]

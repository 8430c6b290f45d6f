"""Conversations that are written as text: in a chat template, as a transcript, or with tool results in tags."""

import re
from typing import Any

from tpnll.episodes import OBSERVATION, find_action, markdown_marker, thinking
from tpnll.logs.formats.fields import Turn, pick
from tpnll.logs.literals import literal_or_none

TEMPLATES = (  # a turn's header and its end: ChatML, Llama 3, Gemma, Zephyr and Phi
    (r"<\|im_start\|>(\w+)\n", r"<\|im_end\|>"),
    (r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n{0,2}", r"<\|eo[tm]_id\|>"),
    (r"<start_of_turn>(\w+)\n", r"<end_of_turn>"),
    (r"<\|(system|user|assistant)\|>\n?", r"(?:<\|end\|>|</s>)"),
)
BEGIN = r"\s*+(?:<\|begin_of_text\|>|<bos>|<s>)?\s*+"
END = re.compile(r"(?:(?:<\|(?:im_end|eot_id|end|endoftext|end_of_text)\|>|<end_of_turn>|</s>)\s*+){1,2}\Z")
THOUGHT = re.compile(r"(?:think|thought|reasoning|plan|action ?path) ?:", re.I)
BARE_OBSERVATION = re.compile(markdown_marker("Observation"), re.I)
REPLY = re.compile(markdown_marker("Thought|Action|Final Answer"), re.I | re.M)
SPEAKER = re.compile(r"^(SYSTEM|USER|ASSISTANT|FUNCTION)(?: RESPONSE)?:", re.M)
TAGGED_RESULT = re.compile(r"<tool_response>((?:(?!</?tool_response>).)*+)</tool_response>", re.S)


def untemplated(text: str) -> list[Turn]:
    """The turns of a text that starts in a chat template. Only an end with a header after it parts two turns."""
    for header, end in TEMPLATES:
        if first := re.match(BEGIN + header, text):
            parts = [first[1], *re.split(rf"{end}\s*+{header}", text[first.end() :])]
            break
    else:
        if not (first := re.match(BEGIN + r"\[INST\] ?", text)):  # Mistral and Llama 2
            return []
        parts = []
        for exchange in re.split(r"</s>\s*+(?:<s>)?\s*+\[INST\] ?", text[first.end() :]):
            asked, _, replied = exchange.rpartition("[/INST]")
            parts += ["user", asked.removesuffix(" "), "assistant", replied.removeprefix(" ")]
    turns: list[Turn] = [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    closed = END.sub("", parts[-1])
    turns[-1] |= {"content": closed, "open": closed == parts[-1] and parts[-2] in ("assistant", "model")}
    return turns


def transcript(text: str) -> list[Turn]:
    """Lines of `USER:`, of `> action`, or of `Action:` and `Observation:`. Thoughts join the next action."""
    if SPEAKER.match(text.lstrip()) and "\nASSISTANT:" in text:
        _, *parts = SPEAKER.split(text.lstrip())
        return [
            {"role": role, "content": END.sub("", said).strip()}
            for role, said in zip(parts[::2], parts[1::2], strict=True)
        ]
    turns = []
    if OBSERVATION.search(text):
        for block in OBSERVATION.split(text):
            turns += observation_and_reply(block)
    if not any(content for _, content in turns[1::2]):
        opening, *rest = re.split(r"^[ \t]*+>[ \t]*+(.*)", text, flags=re.M)
        turns, thoughts = [("user", opening)], []
        for line, answer in zip(rest[::2], rest[1::2], strict=True):
            if THOUGHT.match(line):  # ReAct's environment answers each thought with "OK."
                thoughts.append((line if answer.strip().lower() == "ok." else line + answer).strip())
            else:
                turns += [("assistant", thinking("\n".join(thoughts)) + line), ("user", answer)]
                thoughts = []
    return spoken(turns)


def played_out(reply: str, pattern: re.Pattern[str] | None) -> list[Turn]:
    """The turns of a reply that goes on past its action, with `Observation:`. Of any other reply, none."""
    action, is_marked = find_action(reply, pattern)
    seen = OBSERVATION.search(reply, action.end) if is_marked else None
    if not seen:
        return []
    turns = [("assistant", reply[: seen.start()])]
    for block in OBSERVATION.split(reply[seen.start() :]):
        turns += observation_and_reply(block)
    # A bare `Observation:` is the stop word at which the reply was ended.
    return spoken([(role, text) for role, text in turns if not BARE_OBSERVATION.fullmatch(text.strip())])


def observation_and_reply(block: str) -> list[tuple[str, str]]:
    reply = REPLY.search(block)
    cut = reply.start() if reply else len(block)
    return [("user", block[:cut]), ("assistant", block[cut:])]


def spoken(turns: list[tuple[str, str]]) -> list[Turn]:
    return [{"role": role, "content": text.strip(), "verbatim": True} for role, text in turns if text.strip()]


def tagged_results(text: str) -> list[Turn]:
    """The results in a message that holds nothing but Hermes-style ones."""
    if TAGGED_RESULT.sub("", text).strip():
        return []
    bodies = [body.strip() for body in TAGGED_RESULT.findall(text)]
    return [{"role": "tool", "content": body, "name": pick(tagged_value(body), "name")} for body in bodies]


def tagged_value(body: str) -> Any:
    return literal_or_none(body.removeprefix("\\n").removesuffix("\\n"))  # Hermes's own data has such escapes

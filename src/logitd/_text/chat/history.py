"""Writes a conversation's tools, calls, results and reasoning in the way that a template takes."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import xxhash

from logitd._text.chat.arguments import write_arguments
from logitd._text.chat.forms import ID_PATTERN, CallForm
from logitd._text.chat.known_forms import FALLBACK_FORM
from logitd._text.chat.probing import REASONING_KEYS, Message, TemplateTraits, Tool, as_chunks

_DEFINITIONS = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
<tool_call>
{{"name": "function name", "arguments": {{"argument name": "value"}}}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>."""


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def with_thoughts_placed(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    def placed(message: Message) -> Message:
        if not (thought := message.get("reasoning_content")):
            return message
        content = message["content"]
        if traits.wants_thought_in_content:
            return _without(message, *REASONING_KEYS) | {"content": as_chunks(thought, content)}
        if content and "tool_calls" in message and not traits.takes_thought_and_content_with_calls:
            both = dict.fromkeys(REASONING_KEYS, f"{thought}\n\n{content}")
            return message | both | {"content": ""}
        return message

    return list(map(placed, messages))


def as_template_takes(tools: list[Tool], traits: TemplateTraits) -> list[Tool]:
    if traits.takes_bare_tools:
        return tools
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    # The keys keep their order, which a template may show.
    return [tool | {"function": tool["function"] | blank | tool["function"]} for tool in tools]


def in_own_form(messages: list[Message], form: CallForm, traits: TemplateTraits) -> list[Message]:
    messages = _with_named_results(messages)
    if form.notation:
        messages = list(map(_with_mappings, messages))
    if not traits.writes_calls:
        return [_with_calls_in_content(message, form, "") for message in messages]
    if not traits.takes_any_id:
        messages = list(map(_with_short_ids, messages))
    return messages if traits.writes_several_calls else list(_a_call_a_turn(messages))


def _with_named_results(messages: list[Message]) -> list[Message]:
    names: dict[str | None, str] = {}
    named = []
    for message in messages:
        names |= {call.get("id"): call["function"]["name"] for call in _calls(message)}
        name = names.get(message.get("tool_call_id")) if message["role"] == "tool" else None
        named.append({"name": name} | message if name else message)
    return named


def _calls(message: Message) -> list[dict[str, Any]]:
    calls: list[dict[str, Any]] = message.get("tool_calls", [])
    return calls


def _with_mappings(message: Message) -> Message:
    """Wraps the string that a cut-off call left in a mapping, which a notation needs."""

    def mended(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if isinstance(function["arguments"], dict):
            return call
        return call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}

    calls = list(map(mended, _calls(message)))
    return message | {"tool_calls": calls} if calls else message


def _with_short_ids(message: Message) -> Message:
    """Hashes call ids to nine letters or digits, on which Mistral's templates insist."""

    def short(given: str) -> str:
        fits = re.fullmatch(ID_PATTERN, given)
        return given if fits else xxhash.xxh3_64_hexdigest(given.encode(errors="replace"))[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    calls = [call | {"id": short(call.get("id", ""))} for call in _calls(message)]
    return message | {"tool_calls": calls} if calls else message


def _a_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Splits parallel calls into turns of one, each followed by its result."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    for turn, results in turns:
        if len(calls := _calls(turn)) < 2 or not results:
            yield from (turn, *results)
            continue
        places = {call.get("id"): place for place, call in enumerate(calls)}
        answers: list[list[Message]] = [[] for _ in calls]
        for number, result in enumerate(results):
            place = places.get(result.get("tool_call_id")) if len(places) == len(calls) else None
            answers[min(number, len(calls) - 1) if place is None else place].append(result)
        for call, answer in zip(calls, answers, strict=True):
            yield from (turn | {"tool_calls": [call]}, *answer)
            turn = {"role": "assistant", "content": ""}


def _with_calls_in_content(message: Message, form: CallForm, gap: str) -> Message:
    calls = [
        function["name"] + form.middles[0] + write_arguments(form.notation, function["arguments"])
        for function in (call["function"] for call in _calls(message))
    ]
    if not calls:
        return message
    opening, closing = form.openings[0], form.closings[0]
    text = opening + (form.betweens or [closing + opening])[0].join(calls) + closing
    content = gap.join(filter(None, [message["content"], text]))
    return _without(message, "tool_calls") | {"content": content}


def _as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return _with_calls_in_content(message, FALLBACK_FORM, "\n")
    return {"role": "tool", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def in_fallback_form(
    messages: list[Message], tools: list[Tool], has_system_role: bool
) -> list[Message]:
    """Rewrites the conversation with definitions, calls and results as plain text."""
    written: list[Message] = []
    # Results and the user's next words form one turn, as many templates want roles to alternate.
    for from_user, group in groupby(
        map(_as_text, messages), lambda message: message["role"] in ("tool", "user")
    ):
        run = list(group)
        if from_user and any(message["role"] == "tool" for message in run):
            run = [{"role": "user", "content": "\n".join(message["content"] for message in run)}]
        written += run
    if not tools:
        return written

    functions = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    definitions = _DEFINITIONS.format(tools="\n".join(functions))
    first, *rest = written
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{definitions}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": definitions}, *written]
    return [first | {"content": f"{definitions}\n\n{first['content']}"}, *rest]

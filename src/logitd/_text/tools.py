"""Learns how a chat template writes tool calls, and writes them for one that does not."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from logitd._text.forms import THINK_CLOSE, CallForm

Message = dict[str, Any]
Tool = dict[str, Any]
Render = Callable[[list[Message], list[Tool] | None, bool], str | None]
"""Renders messages and tools, with or without a generation prompt. None if the template refuses."""

FALLBACK_FORM = CallForm(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
)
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

_PROBE_ARGUMENTS = r'\{\s*"probe_key":\s*"probe_value"\s*\}'


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _probe_tool(name: str) -> Tool:
    properties = {"probe_key": {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": properties, "required": ["probe_key"]}
    function = {"name": name, "description": "A probe.", "parameters": parameters}
    return {"type": "function", "function": function}


def _probe_calls(names: Sequence[str]) -> Message:
    calls = [
        {
            "id": f"probeid0{number}",
            "type": "function",
            "function": {"name": name, "arguments": {"probe_key": "probe_value"}},
        }
        for number, name in enumerate(names)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def learn_call_form(render: Render, endings: Sequence[str]) -> CallForm | None:
    """The text that a template puts around calls, found by having it render some.

    None unless it shows definitions, calls and results, and writes a call as its name and then
    its JSON arguments. `endings` are the texts of the end-of-sequence tokens.
    """
    names = ["probe_one", "probe_two"]
    tools = [_probe_tool(name) for name in names]
    question = {"role": "user", "content": "A question."}
    result = {"role": "tool", "content": "probe_result", "tool_call_id": "probeid00"}
    prompt = render([question], tools, True)
    answered = render([question, _probe_calls(names[:1]), result | {"name": names[0]}], tools, True)
    if not prompt or names[0] not in prompt or "probe_result" not in (answered or ""):
        return None

    def text_around(called: Sequence[str]) -> tuple[str, ...]:
        text = render([question, _probe_calls(called)], tools, False) or ""
        head = re.sub(r"<think>\s*(</think>\s*)?$", "", prompt)
        if not text.startswith(head):
            return ()
        turn = text[len(head) :].rpartition(THINK_CLOSE)[2]
        for ending in endings:
            turn = turn.partition(ending)[0]
        pattern = "".join(f"(.+?){name}(.+?){_PROBE_ARGUMENTS}" for name in called) + "(.*)"
        match = re.fullmatch(pattern, turn.strip(), re.DOTALL)
        # An id or a second mention of the name would have to be made up by the model.
        return match.groups() if match and "probe" not in "".join(match.groups()) else ()

    if not (single := text_around(names[:1])):
        return None
    opening, middle, closing = single
    double = text_around(names)
    repeats = double[:2] + double[3:] == (opening, middle, middle, closing)
    return CallForm(opening, middle, double[2] if repeats else None, closing)


def _with_calls_as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {
            "role": "tool",
            "content": f"<tool_response>\n{message['content']}\n</tool_response>",
        }
    calls = [
        f"{FALLBACK_FORM.opening}{call['function']['name']}{FALLBACK_FORM.middle}"
        f"{_dumps(call['function']['arguments'])}{FALLBACK_FORM.closing}"
        for call in message.get("tool_calls", [])
    ]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def write_into_messages(
    messages: list[Message], tools: list[Tool] | None, has_system_role: bool
) -> list[Message]:
    """The conversation with definitions, calls and results as plain text."""
    written: list[Message] = []
    # Results and the user's next words form one turn, as many templates want roles to alternate.
    for from_user, group in groupby(
        map(_with_calls_as_text, messages), lambda message: message["role"] in ("tool", "user")
    ):
        run = list(group)
        if from_user and any(message["role"] == "tool" for message in run):
            run = [{"role": "user", "content": "\n".join(message["content"] for message in run)}]
        written += run
    if not tools:
        return written

    definitions = _DEFINITIONS.format(tools="\n".join(_dumps(tool["function"]) for tool in tools))
    first, *rest = written
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{definitions}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": definitions}, *written]
    return [first | {"content": f"{definitions}\n\n{first['content']}"}, *rest]

"""Replies made from scripted tokens, since a random model writes neither thoughts nor calls."""

import functools
import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd._engine.jobs.generation import Ending, Entry, Output
from logitd._protocol.requests import ChatRequest
from logitd._protocol.validation import parse
from logitd._serving.generation.prepared import PreparedRequest
from logitd._serving.generation.task import GeneratingTask
from tests.serving.helpers import HELLO, folded
from tests.support.tiny import EOS

SCHEMA = {"type": "object", "properties": {"at": {"enum": [6, 18]}}, "required": ["at"]}
TOOLS = [{"function": {"name": "tide", "parameters": SCHEMA | {"additionalProperties": False}}}]
THOUGHT = "<think>\nthe sea\n</think>\n\n"
CALL = '<tool_call>\n{"name": "tide", "arguments": {"at": "é}"}}\n</tool_call>'


def output(tokens, ending):
    entries = tuple(Entry(-1.0, 1, [token], [-1.0]) for token in tokens)
    return 0, Output(np.zeros(1, np.int32), tuple(tokens), entries, ending)


def task(service, **fields):
    body = {"messages": HELLO, "tools": TOOLS, "top_logprobs": 1, **fields}
    account = service.budget.open(waits=False)
    return GeneratingTask(PreparedRequest(service.model, parse(ChatRequest, body), account))


def test_a_reply_is_split_into_reasoning_content_and_calls(service, encode):
    tokens = [*encode(f"{THOUGHT}Yes 🙂\n{CALL}\n{CALL}"), EOS]
    choice = task(service).reply([output(tokens, Ending.EOS)], 0)["choices"][0]
    message = choice["message"]
    assert (message["reasoning_content"], message["content"]) == ("the sea", "Yes 🙂")
    function = {"name": "tide", "arguments": '{"at": "é}"}'}
    assert [call["function"] for call in message["tool_calls"]] == [function] * 2
    assert len({call["id"] for call in message["tool_calls"]}) == 2
    assert choice["finish_reason"] == "tool_calls"
    texts = {
        field: bytes(byte for entry in entries for byte in entry["bytes"]).decode()
        for field, entries in choice["logprobs"].items()
    }
    calls = f"\n{CALL}\n{CALL}"
    assert texts == {"reasoning_content": THOUGHT, "content": "Yes 🙂", "tool_calls": calls}


@given(
    parts=st.tuples(*(st.sampled_from(["", part]) for part in (THOUGHT, "Yes 🙂\n", CALL))),
    tools=st.sampled_from([None, TOOLS]),
    data=st.data(),
)
def test_the_split_does_not_depend_on_how_tokens_arrive(service, encode, parts, tools, data):
    tokens = encode("".join(parts))
    places = st.integers(0, len(tokens))
    tokens.insert(data.draw(places), EOS)  # As under ignore_eos.
    tokens = tokens[: len(tokens) - data.draw(st.just(0) | places)]
    cuts = [0, *sorted(data.draw(st.sets(st.integers(0, len(tokens)))))]
    events = [output(tokens[start:end], None) for start, end in itertools.pairwise(cuts)]
    events.append(output(tokens[cuts[-1] :], Ending.LENGTH))
    whole = task(service, tools=tools).reply([output(tokens, Ending.LENGTH)], 0)["choices"]
    assert task(service, tools=tools, stream=True).reply(events, 0)["choices"] == whole
    assert sum(map(len, whole[0]["logprobs"].values())) == len(tokens)


def test_a_required_call_can_go_back_into_the_history(lm):
    body = {"tools": TOOLS, "seed": 0, "parallel_tool_calls": False}
    choice = lm.chat(messages=HELLO, tool_choice="required", **body).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments)["at"] in (6, 18)
    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "high"}]
    assert lm.chat(messages=history, max_tokens=1).choices[0].message.tool_calls is None


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_call_ids_of_its_own(lm, stream):
    body = {"tools": TOOLS, "tool_choice": "required", "temperature": 0}
    body |= {"parallel_tool_calls": False}
    reply = folded(lm, HELLO, **body, n=3) if stream else lm.chat(HELLO, **body, n=3)
    ids = [choice.message.tool_calls[0].id for choice in reply.choices]
    assert len(set(ids)) == 3
    assert ids[:2] == [c.message.tool_calls[0].id for c in lm.chat(HELLO, **body, n=2).choices]


def test_a_history_is_taken_as_other_clients_write_it():
    def written(**turn):
        messages = [*HELLO, {"role": "assistant", "content": "Yes", **turn}]
        return parse(ChatRequest, {"messages": messages}).messages[1]

    turn = written(reasoning="calm", provider_specific_fields={"refusal": None}, images=[])
    assert turn.reasoning_content == "calm"


def test_verbosity_is_accepted_and_said_to_do_nothing(lm):
    body = {"max_tokens": 3, "seed": 1}
    plain = lm.chat(HELLO, **body, verbosity="medium")
    assert "warnings" not in plain.model_dump()
    for ask in lm.chat, functools.partial(folded, lm):
        with pytest.warns(UserWarning, match="`verbosity` has no effect") as caught:
            reply = ask(HELLO, **body, verbosity="low")
        assert Path(caught[0].filename).parent == Path(__file__).parent
        assert reply.choices == plain.choices
        assert [warning.code for warning in reply.warnings] == ["ignored_field"]


def test_after_a_result_the_mass_of_prose_goes_to_the_format(lm):
    tools = [{"type": "function", "function": {"name": "tide"}}]
    call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": "High."}
    answered = [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]
    (opening,), (brace,) = lm.tokenize("<"), lm.tokenize("{")
    asked = {"tools": tools, "regex": "[{]", "max_tokens": 1, "top_logprobs": 2}

    def share_of_calls(messages):
        (choice,) = lm.chat(messages, logprobs_mode="processed", **asked).choices
        (entry,) = choice.logprobs.tool_calls or choice.logprobs.content
        raw = np.exp(lm.logprobs(lm.tokenize(messages, tools=tools))[-1])
        return math.exp(next(top.logprob for top in entry.top_logprobs if top.token == "<")), raw

    share, raw = share_of_calls(answered)
    assert share == pytest.approx(raw[opening], rel=1e-3)
    share, raw = share_of_calls(HELLO)
    assert share == pytest.approx(raw[opening] / (raw[opening] + raw[brace]), rel=1e-3)

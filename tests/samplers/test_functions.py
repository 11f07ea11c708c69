"""`sampler=` with a function, against requests that do the same without one."""

import json
import re

import numpy as np
import pytest

import logitd
from logitd._interface.service import Route
from tests.remote.mock import KEY, mock_engine
from tests.samplers.support import PROMPT, complete, failure, ids, load, service
from tests.serving.helpers import HELLO, refusal
from tests.support.samplers import sampler


def unchanged(_, logprobs):
    return logprobs


@pytest.mark.parametrize(
    "body",
    [
        {"temperature": 0},
        {"n": 5, "top_p": 0.8, "temperature": 1.3, "logprobs": 2, "echo": True},
        {"n": 3, "prompt": ["a", "b", "a"], "presence_penalty": 1, "stop": ["e", "t"]},
        {"n": 4, "regex": "(yes|no)[a-c]{1,4}", "logprobs": 1, "logprobs_mode": "processed"},
        {"n": 4, "stream": True, "logprobs": 1, "stop": "e"},
        {"n": 150, "max_tokens": 3, "stop": "e"},
        {"n": 150, "max_tokens": 2, "stream": True},
        {"n": 300, "max_tokens": 2, "top_k": 3, "aggregate": True},
        {"n": 4, "min_tokens": 2, "stop_token_ids": [40], "logit_bias": {40: 6}, "logprobs": 0},
        {"max_tokens": 0, "echo": True},
    ],
    ids=str,
)
def test_a_function_that_changes_nothing_changes_no_choice(lm, body):
    plain, reply = complete(lm, **body), complete(lm, **body, sampler=unchanged)
    assert reply.choices == plain.choices
    assert reply.usage.completion_tokens == plain.usage.completion_tokens
    assert reply.model_fields_set == plain.model_fields_set


def test_edits_equal_a_bias_and_a_penalty(lm):
    def edit(ids, logprobs):
        logprobs[40] += 4
        logprobs[list(set(ids))] -= 1.5
        return logprobs

    fields = {"logit_bias": {40: 4}, "presence_penalty": 1.5}
    body = {"n": 6, "seed": 2, "max_tokens": 12, "top_k": 9, "return_token_ids": True}
    for call, given in (lm.complete, {"prompt": PROMPT}), (lm.chat, {"messages": HELLO}):
        edited = ids(call(**given, **body, sampler=edit))
        assert edited == ids(call(**given, **body, **fields)) != ids(call(**given, **body))


def test_what_a_function_keeps_is_its_own(lm, tokenizer):
    kept, buffer = [], np.empty(len(lm.vocabulary), np.float32)

    def keep(ids, logprobs):
        kept.append((ids, logprobs))
        buffer[:] = -np.inf
        buffer[30 + len(kept)] = 0
        return buffer

    assert ids(complete(lm, sampler=keep, n=2, max_tokens=2)) == [[31, 33], [32, 34]]
    assert [ids for ids, _ in kept] == [[], [], [31], [32]]
    for generated, row in kept:
        expected = lm.logprobs(tokenizer.encode(PROMPT).tolist() + generated)[-1]
        assert np.array_equal(row[: tokenizer.size], expected[: tokenizer.size])


def test_a_masked_token_stays_masked_whatever_becomes_of_it(lm):
    for edit in np.zeros_like, np.negative, lambda row: np.where(row < -1e9, np.nan, 0):
        reply = complete(lm, sampler=lambda _, row, edit=edit: edit(row), regex="[ab]{5}", n=8)
        assert all(re.fullmatch("[ab]{5}", choice.text) for choice in reply.choices)


class Tensor:
    """NumPy reads a torch tensor in this way."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        if self.array is None:
            raise RuntimeError("Use tensor.detach().numpy() instead.")
        return self.array


@pytest.mark.parametrize(
    "convert",
    [
        list,
        Tensor,
        np.int64,
        np.float16,
        lambda row: np.repeat(np.float64(row), 2)[::2] * 1e298,
        lambda row: np.ma.masked_array(0 * row, row < 0),
    ],
)
def test_any_row_of_numbers_will_do(lm, convert):
    def only_50(_, logprobs):
        return convert(np.where(np.arange(len(logprobs)) == 50, 0, -1000))

    assert ids(complete(lm, sampler=only_50, max_tokens=2)) == [[50, 50]]


def with_value(value):
    return lambda row: np.where(np.arange(len(row)) == 9, value, row.astype(float))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda row: None, "returned None, and a row is"),
        (np.argmax, "type int64"),
        (lambda row: "text", "type str"),
        (lambda row: row[:5], "shape (5,)"),
        (lambda row: row[None], "shape (1, "),
        (lambda row: row > -5, "array of bool"),
        (lambda row: row + 1j, "array of complex"),
        (lambda row: [None] * len(row), "array of object"),
        (lambda row: (row, 1), "tuple that NumPy cannot read"),
        (lambda row: Tensor(None), "detach()"),
        (with_value(np.nan), "NaN at token 9"),
        (with_value(np.inf), "+inf at token 9"),
        (with_value(1e300), "+inf at token 9"),
        (lambda row: row - np.inf, "masks every token"),
    ],
)
def test_a_wrong_return_is_named(lm, edit, cause):
    message = failure(lm, sampler=lambda ids, row: edit(row) if ids else row)
    assert "at step 1" in message
    assert cause in message


def test_a_function_is_not_blamed_for_constraints_that_leave_nothing(lm):
    table = {"states": {"A": [40]}, "weights": {"start": {"A": 0, "other": None}}}
    for edit in unchanged, lambda _, row: np.zeros_like(row):
        error = refusal(complete, lm, sampler=edit, regex="zz", transitions=table)
        assert error.code == "nothing_to_draw"


def test_every_choice_streams_as_it_grows(lm):
    chunks = lm.stream(prompt=PROMPT, sampler=unchanged, n=3, max_tokens=4, logit_bias={40: 100})
    order = [choice.index for chunk in chunks for choice in chunk.choices]
    assert order == [0, 1, 2] * 4


def test_the_limit_on_entries_counts_as_without_a_function(tiny_model):
    body = {"prompt": "a", "n": 70, "temperature": 0, "ignore_eos": True, "sampler": unchanged}
    with load(tiny_model, max_entries=100) as small:
        assert refusal(small.complete, **body).code == "too_many_entries"
        assert small.complete(**body, aggregate=True).choices[0].count == 70


async def awaited(_, logprobs):
    return logprobs


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"sampler": 3}, "not int"),
        ({"sampler": b"\0asm"}, "goes in `sampler_wasm`"),
        ({"sampler": awaited}, "async"),
        ({"sampler": logitd.Program}, "Pass an instance"),
        ({"sampler": unchanged, "sampler_wasm": sampler()}, "two samplers"),
        ({"sampler": unchanged, "num_beams": 2}, "beam search"),
    ],
)
def test_what_cannot_be_run_is_refused(lm, body, cause):
    error = refusal(complete, lm, **body)
    assert (error.param, cause in error.message) == ("sampler", True)


@pytest.mark.parametrize("value", ['"os.system"', '{"value": "x"}', '["x"]', "true"])
def test_json_can_hold_no_python_sampler(tiny_model, value):
    """HTTP and files both hand the service parsed JSON."""
    body = {"prompt": "a", "max_tokens": 1, "sampler": json.loads(value)}
    with service(tiny_model) as served:
        error = refusal(served.submit, Route.COMPLETIONS, body)
    assert (error.status, error.param, "`sampler_wasm`" in error.message) == (400, "sampler", True)
    with service(tiny_model, ignore_unknown_fields=True) as lenient:
        assert lenient.submit(Route.COMPLETIONS, body).result()["choices"]


def test_a_remote_engine_gives_a_501(monkeypatch):
    monkeypatch.setenv("LOGITD_REMOTE_API_KEY", KEY)
    with mock_engine() as engine, logitd.load(engine.url) as remote:
        error = refusal(remote.complete, prompt="a", sampler=unchanged)
        assert (error.status, error.param, engine.received) == (501, "sampler", [])

"""What a request holds, measured by tracemalloc, against its reply and against its account."""

import gc
import json
import threading
import tracemalloc
import weakref
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest

from logitd import RequestError
from logitd._engine.jobs import threaded
from logitd._entrypoints.python.options import make_options
from logitd._interface.service import Route
from logitd._opening import open_service
from logitd._protocol.streams import fold
from logitd._samplers.wasm.sandbox import watch_steps
from tests.samplers.support import spin
from tests.serving.helpers import HELLO, SCORE, SMALL, ask, read_stream, refusal, serve
from tests.support.samplers import sampler
from tests.support.server import wait_for

MB = 10**6
GROWS = "(if (i32.lt_u (memory.size) (i32.const 300)) (then (drop (memory.grow (i32.const 300)))))"


@contextmanager
def watching(service, trace=True):
    """Yields a dict that gets the peaks of memory taken, and of memory counted."""
    memory, peaks = service.budget.memory, {"counted": 0}
    grant = memory._grant

    def noting(*arguments):
        grant(*arguments)
        peaks["counted"] = max(peaks["counted"], memory.used)

    memory._grant = noting
    if trace:
        tracemalloc.start()
    try:
        yield peaks
        peaks["taken"] = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        del memory._grant


def as_over_http(service, route, body):
    """The reply's length."""
    account = service.budget.open()
    try:
        return sum(len(piece) for piece, _ in service.submit(route, body, account).encoded())
    finally:
        account.close()


def test_memory_follows_the_reply_of_many_aggregated_prompts(service):
    body = {"prompt": [[5, p] for p in range(60)], "n": 250_000, "max_tokens": 1, "top_k": 2}
    with watching(service) as peaks:
        choices = ask(service, Route.COMPLETIONS, **body, aggregate=True)["choices"]
    assert sum(choice["count"] for choice in choices) == 60 * 250_000
    assert peaks["taken"] < 15 * MB, "the numbers of all choices take 60 MB"


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (Route.COMPLETIONS, {"prompt": "a", "n": 40_000, "max_tokens": 1, "logprobs": 5}),
        (Route.COMPLETIONS, {"prompt": "a", "n": 4, "max_tokens": 100, "logprobs": 400}),
        (Route.COMPLETIONS, SCORE | {"prompt": [[p] * 400 for p in range(4)], "logprobs": 100}),
        (Route.CHAT, {"messages": HELLO, "max_tokens": 100, "top_logprobs": 400}),
        (Route.COMPLETIONS, {"prompt": [[5] * 90, [6] * 90], "prompt_logprobs": 200}),
        (Route.CHAT, {"messages": HELLO * 7, "max_tokens": 1, "prompt_logprobs": -1}),
        (Route.CHAT, {"messages": HELLO, "max_tokens": 100, "logprob_token_ids": [*range(400)]}),
    ],
)
def test_an_account_covers_what_its_request_takes(service, route, body):
    body |= {"ignore_eos": True, "seed": 1}
    as_over_http(service, route, body | {"n": 1, "max_tokens": 1})
    with watching(service) as peaks:
        length = as_over_http(service, route, body)
    assert length > 2 * MB
    assert peaks["taken"] < peaks["counted"] < 4 * peaks["taken"]
    assert service.budget.memory.used == 0


def test_an_unread_stream_pauses_and_keeps_no_chunk_that_was_sent(service):
    body = {"prompt": "The sea", "n": 20_000, "max_tokens": 400, "temperature": 0}
    call = service.submit(Route.COMPLETIONS, body | {"stream": True, "ignore_eos": True})
    call.chunks()
    wait_for(lambda: call._resume and call._emitted > 500_000)
    # Any number of the engine's steps go by without it.
    ask(service, Route.COMPLETIONS, prompt="a", max_tokens=100, ignore_eos=True, n=2)
    paused_at = call._emitted
    assert paused_at < 2 * MB
    with watching(service) as peaks:
        read = 0
        while read < 60_000:
            read += len(call.chunks())
    assert peaks["taken"] < 5 * MB
    while call._emitted == paused_at:
        call.chunks()
    call.cancel()


def test_a_stream_that_is_read_in_many_goes_adds_up(service):
    body = {"prompt": ["a", "b"], "n": 1500, "max_tokens": 4, "top_k": 3, "seed": 1, "logprobs": 1}
    chunks = read_stream(service.submit(Route.COMPLETIONS, body | {"stream": True}))
    assert fold(chunks)["choices"] == ask(service, Route.COMPLETIONS, **body)["choices"]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "The sea", "num_beams": 64, "max_tokens": 6},
        {"prompt": ["a", "b", "c", "d"], "sampler_wasm": sampler(GROWS), "max_tokens": 3},
    ],
    ids=["beams", "samplers"],
)
def test_requests_wait_for_memory_and_get_their_usual_replies(service, tiny_model, body):
    body |= {"seed": 1}
    limit = 60 * MB if "sampler_wasm" in body else 2 * MB
    with serve(tiny_model, request_memory=limit, max_sampler_memory="24MB") as small:
        with watching(small, trace=False) as peaks:
            calls = [small.submit(Route.COMPLETIONS, body) for _ in range(8)]
            replies = [call.result()["choices"] for call in calls]
        assert limit / 2 < peaks["counted"] <= limit
        wait_for(lambda: small.budget.memory.used == 0)
    assert replies == [ask(service, Route.COMPLETIONS, **body)["choices"]] * 8


def test_a_reply_that_outgrows_the_budget_is_refused_and_freed(tiny_model):
    body = {"prompt": "a", "n": 100, "max_tokens": 100, "logprobs": 400, "ignore_eos": True}
    with serve(tiny_model, request_memory="5MB") as small:
        gc.disable()
        try:
            with watching(small):
                error = refusal(ask, small, Route.COMPLETIONS, **body)
                assert (error.status, error.code) == (413, "memory_limit")
                assert "--request-memory" in error.message
                del error
                assert json.dumps(ask(small, Route.COMPLETIONS, prompt="a"))
                assert tracemalloc.get_traced_memory()[0] < MB
        finally:
            gc.enable()
        assert small.budget.memory.used == 0


@pytest.mark.parametrize(
    "fields",
    [{}, {"stream": True}, {"num_beams": 2}, {"sampler_wasm": sampler()}, {"regex": "a+"}],
    ids=lambda fields: next(iter(fields), "plain"),
)
@pytest.mark.parametrize("cancelled", [False, True])
def test_a_request_is_freed_without_the_garbage_collector(service, fields, cancelled):
    body = {"prompt": "a", "max_tokens": 400 if cancelled else 3, "n": 2, "ignore_eos": True}
    gc.disable()
    try:
        call = service.submit(Route.COMPLETIONS, body | fields)
        request = weakref.ref(call._task.prepared.request)
        if cancelled:
            wait_for(lambda task=call._task: task.first_token)
            # As a client's departure does: the job meets the account's error, or is cancelled.
            call._account.cancel()
            call.cancel()
        else:
            call.result()
        del call
        wait_for(lambda: request() is None, timeout=10)
    finally:
        gc.enable()


def test_a_stream_that_is_not_read_gives_up_its_place(tiny_model):
    body = {"prompt": "The sea", "n": 20_000, "max_tokens": 400, "temperature": 0}
    with open_service(replace(make_options(tiny_model, **SMALL), max_active=1)) as strict:
        call = strict.submit(Route.COMPLETIONS, body | {"stream": True, "ignore_eos": True})
        call.chunks()
        assert ask(strict, Route.COMPLETIONS, prompt="a")["choices"]
        assert not call.finished


def test_slow_samplers_that_crowd_out_another_request_end_or_let_it_end(tiny_model, monkeypatch):
    """An instance must wait for nothing but the budget, which could not see the deadlock."""
    # Running out of patience would hide a wait for the lock.
    monkeypatch.setattr(threaded, "_LOCK_TIMEOUT", 600)
    slow = sampler(GROWS + spin(3_000_000))
    body = {"prompt": list("abcdef"), "sampler_wasm": slow, "max_tokens": 6, "ignore_eos": True}
    in_a_step, go_on = [], threading.Event()

    def stall(step):
        in_a_step.append(step.number)
        go_on.wait()

    def crowd():
        with suppress(RequestError):
            for _ in range(60):
                other.take(MB)
        other.close()

    with serve(tiny_model, request_memory="80MB", max_sampler_memory="24MB") as small:
        with watch_steps(stall):
            call, other = small.submit(Route.COMPLETIONS, body), small.budget.open()
        try:
            wait_for(lambda: len(in_a_step) >= 2 and small.budget.memory.contended)
        finally:
            go_on.set()
        wait_for(lambda: any(in_a_step))
        crowding = threading.Thread(target=crowd, daemon=True)
        crowding.start()
        wait_for(lambda: call.finished and not crowding.is_alive())
        wait_for(lambda: small.budget.memory.used == 0)

import asyncio
import threading
from dataclasses import replace

import pandas as pd
import pytest

import logitd
from logitd._entrypoints.python.options import make_options
from logitd._opening import open_service
from logitd._protocol.streams import fold
from tests.serving.helpers import HELLO, SMALL, load, refusal
from tests.support.server import wait_for

SEEDED = {"seed": 3, "max_tokens": 6}
ENDLESS = {"n": 2000, "max_tokens": 500, "ignore_eos": True}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"enum": [{}]}}}]


def assert_stops(service, before):
    wait_for(lambda: not service.stats()["active"], timeout=20)
    assert service.stats()["tokens_computed"] < before + 500_000


@pytest.mark.parametrize(
    ("given", "fields", "kind"),
    [
        ("The sea", {"logprobs": 1}, logitd.CompletionChunk),
        (HELLO, {"top_logprobs": 1, "n": 2}, logitd.ChatCompletionChunk),
    ],
)
def test_chunks_add_up_to_the_reply(lm, given, fields, kind):
    async def awaited():
        return [chunk async for chunk in lm.aio.stream(given, **SEEDED, **fields)]

    call = lm.complete if isinstance(given, str) else lm.chat
    expected = call(given, **SEEDED, **fields).model_dump()["choices"]
    for chunks in list(lm.stream(given, **SEEDED, **fields)), asyncio.run(awaited()):
        assert {type(chunk) for chunk in chunks} == {kind}
        assert not any(choice.model_extra for chunk in chunks for choice in chunk.choices)
        assert fold(chunk.model_dump() for chunk in chunks)["choices"] == expected


def test_a_streamed_call_is_typed(lm):
    chunks = lm.stream(messages=HELLO, tools=TOOLS, tool_choice="required", seed=1, max_tokens=80)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert calls[0].function.name == "f"


def test_a_bad_stream_is_refused_before_it_is_read(lm):
    assert refusal(lm.stream, "a", temperature=9).param == "temperature"
    assert refusal(lm.stream, "a", stream=False).param == "stream"
    assert "either" in refusal(lm.stream).message == refusal(lm.stream, "a", messages=HELLO).message


def test_leaving_a_stream_cancels_it(lm, service):
    before = service.stats()["tokens_computed"]
    for _ in lm.stream("a", **ENDLESS):
        break
    assert_stops(service, before)
    unread = lm.stream("b", **ENDLESS)
    unread.close()
    assert_stops(service, before)


def test_a_stream_keeps_its_model_alive(tiny_model):
    chunks = load(tiny_model).stream("a", ignore_eos=True, **SEEDED)
    assert list(chunks)[-1].choices[0].finish_reason == "length"


def test_a_call_that_returns_a_whole_reply_names_the_one_that_streams(lm):
    for call, given in (lm.complete, "a"), (lm.chat, HELLO):
        with pytest.raises(logitd.RequestError, match=r"lm\.stream"):
            call(given, stream=True)
        assert call(given, stream=False, max_tokens=1).choices


def test_awaited_calls_give_what_blocking_ones_do(lm):
    question = {"type": "predicate", "instructions": "Is it calm?"}
    calls = [
        (lambda m: m.complete(pd.Series(["a", "b"]), **SEEDED), lambda r: r.choices),
        (lambda m: m.chat(HELLO, **SEEDED), lambda r: r.choices),
        (lambda m: m.loglikelihood(HELLO, pd.Series(["a", "b"])), lambda r: r.choices),
        (lambda m: m.respond("Hello", seed=1, max_output_tokens=4), lambda r: r.output_text),
        (lambda m: m.decide("The sea", [question]), lambda r: r.answers),
        (lambda m: m.classify("Calm", ["a", "b"], prompt="{text}:"), list),
        (lambda m: m.perplexity("The sea is calm", 2), lambda r: r),
        (lambda m: m.score(["The sea"], 2), lambda r: r[0].top_logprobs.tolist()),
        (lambda m: m.logprobs("The sea"), lambda r: r.tolist()),
        (lambda m: m.tokenize("The sea"), lambda r: r),
        (lambda m: m.detokenize([70, 71]), lambda r: r),
    ]

    async def together():
        with pytest.raises(logitd.RequestError, match="temperature"):
            await lm.aio.complete("a", temperature=9)
        return await asyncio.gather(*(call(lm.aio) for call, _ in calls))

    for (call, essence), awaited in zip(calls, asyncio.run(together()), strict=True):
        assert essence(awaited) == essence(call(lm))


def test_more_calls_than_the_queue_holds_wait_their_turn(tiny_model):
    async def many():
        calls = (lm.aio.complete("a", seed=seed, max_tokens=50) for seed in range(20))
        return await asyncio.gather(*calls)

    options = replace(make_options(tiny_model, max_queue_depth=2, **SMALL), max_active=1)
    with logitd.LanguageModel(open_service(options)) as lm:
        for _ in range(2):
            assert len(asyncio.run(many())) == 20


@pytest.mark.parametrize("stage", ["preparing", "running", "streaming"])
def test_cancelling_stops_the_work_and_the_loop_never_waits(lm, service, stage):
    reached, cancelled, read = threading.Event(), threading.Event(), threading.Event()

    def prompts():
        reached.set()
        assert stage != "preparing" or cancelled.wait(20)
        yield "a"

    async def consume():
        async for _ in lm.aio.stream(prompts(), **ENDLESS):
            read.set()

    async def main():
        work = consume() if stage == "streaming" else lm.aio.complete(prompts(), **ENDLESS)
        task = asyncio.create_task(work)
        started = {
            "preparing": reached.is_set,
            "running": lambda: service.stats()["active"],
            "streaming": read.is_set,
        }[stage]
        while not started():
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        cancelled.set()

    before = service.stats()["tokens_computed"]
    asyncio.run(main())
    lm.complete("b", max_tokens=100, ignore_eos=True)
    assert_stops(service, before)


def test_a_sampler_and_its_exception_pass_through_every_form(lm):
    def broken(ids, logprobs):
        raise ZeroDivisionError

    async def awaited():
        await lm.aio.complete("a", sampler=broken)

    for call in (
        lambda: lm.chat(HELLO, sampler=broken),
        lambda: list(lm.stream("a", sampler=broken)),
        lambda: asyncio.run(awaited()),
    ):
        with pytest.raises(ZeroDivisionError) as caught:
            call()
        assert caught.traceback[-1].name == "broken"

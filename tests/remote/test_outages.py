"""A replay whose engine goes away, and may come back as something else."""

import json
from itertools import count
from pathlib import Path

import pytest

import logitd
from logitd._batch import retries
from tests.batch.support import write
from tests.remote.mock import Answer, completion, listing

LINES = 20
LLAMA_CPP = {"owner": "llamacpp", "meta": {"size": 1}}


def repeating(mark="", **fields):
    return lambda body: Answer(completion({"text": body.get("prompt", "") + mark}, **fields))


def texts():
    results = map(json.loads, Path("out").read_text().splitlines())
    return [result["choices"][0]["text"] if "choices" in result else None for result in results]


@pytest.fixture
def replay(cli, engine):
    write("in", [{"completion": {"prompt": str(n), "max_tokens": 1}} for n in range(LINES)])
    engine.answer = repeating()
    flags = ["--resume", "--no-timings", "--model", engine.url, "--max-queue-depth", 4]
    return lambda *more: cli("replay", "in", "-o", "out", *flags, *more)


def go_away(engine, answer, *, requests=None, **changes):
    """After ten answers it gives that one to everything, and after so many more it is back."""
    working, listed, numbers = engine.answer, engine.models, count(-10)

    def failing(body):
        number = next(numbers)
        if number < 0:
            return working(body)
        engine.models = lambda: answer
        if requests is not None and number >= requests:
            engine.models = changes.get("models", listed)
            engine.answer = changes.get("then", working)
        return answer

    engine.answer = failing


@pytest.mark.parametrize(
    "answer",
    [
        Answer({}, None),
        Answer({}, 503),
        Answer({"error": {"message": "The engine is dead."}}, 500),
        Answer({}, 404),
        Answer({}, 401),
        Answer(b"<html>"),
        Answer({}, 429, (("Retry-After", 86400),)),
    ],
)
def test_the_run_stops_with_no_failed_line_and_resume_finishes_it(
    engine, replay, monkeypatch, answer
):
    go_away(engine, answer)
    with monkeypatch.context() as patch:
        patch.setattr(retries, "_RETRY_SECONDS", 0.05)
        stopped = replay()
    assert stopped.status == 2
    assert "go on with --resume" in stopped.err
    assert None not in texts()
    engine.answer, engine.models = repeating(), listing()
    finished = replay()
    assert (finished.status, "kept from before" in finished.err) == (0, True)
    assert texts() == list(map(str, range(LINES)))


@pytest.mark.parametrize("answer", [Answer({}, None), Answer({}, 502), Answer({}, 500)])
def test_a_short_outage_is_waited_out(engine, replay, answer):
    go_away(engine, answer, requests=45)
    assert replay().status == 0
    assert texts() == list(map(str, range(LINES)))


@pytest.mark.parametrize("answer", [Answer({}, 500), Answer({}, None)])
def test_a_line_that_a_working_engine_always_fails_on_is_recorded(engine, replay, answer):
    engine.answer = lambda body: answer if body["prompt"] == "19" else repeating()(body)
    assert replay().status == 1
    assert texts() == [*map(str, range(19)), None]
    assert json.loads(Path("out").read_text().splitlines()[-1])["status"] == 502


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"name": "another"}),
        ({"owner": "vllm", "root": "a"}, {"owner": "vllm", "root": "b"}),
        (LLAMA_CPP, LLAMA_CPP | {"meta": {"size": 2}}),
        ({"owner": "logitd", "identity": "a"}, {"owner": "logitd", "identity": "b"}),
        ({"system_fingerprint": "a"}, {"system_fingerprint": "b"}),
    ],
)
def test_other_weights_stop_the_run_and_its_resumption(engine, replay, before, after):
    engine.models = listing(**before)
    go_away(engine, Answer({}, None), requests=0, models=listing(**after), then=repeating("!"))
    stopped = replay()
    assert (stopped.status, "has changed its model" in stopped.err) == (2, True)
    assert "the model or its options have changed" in replay().err
    engine.answer, engine.models = repeating(), listing(**before)
    assert replay().status == 0
    assert texts() == list(map(str, range(LINES)))


def test_a_restart_that_fails_no_request_is_noticed(engine, replay):
    def answer(body):
        if body["prompt"] == "10":
            engine.models, engine.answer = listing("another"), repeating("!")
        return repeating()(body)

    engine.answer = answer
    assert "has changed its model" in replay().err
    assert not any("!" in text for text in texts())


def test_a_change_that_only_the_replies_show_stops_the_run_too(engine, replay):
    engine.answer = repeating(system_fingerprint="a")
    go_away(engine, Answer({}, None), requests=0, then=repeating("!", system_fingerprint="b"))
    assert "has changed its model" in replay("--max-queue-depth", 1).err
    assert texts() == list(map(str, range(10)))


def test_a_pool_of_servers_may_have_several_fingerprints(engine, replay):
    engine.answer = lambda body: repeating(system_fingerprint=body["prompt"][-1])(body)
    assert replay().status == 0


def test_an_upgraded_logitd_with_the_same_weights_does_not_stop_the_run(engine, replay):
    card = {"owner": "logitd", "identity": "same"}
    engine.models = listing(**card, system_fingerprint="old")
    go_away(engine, Answer({}, None), requests=0, models=listing(**card, system_fingerprint="new"))
    assert replay().status == 0
    first, *_, last = map(json.loads, Path("out").read_text().splitlines())
    assert (first["system_fingerprint"], last["system_fingerprint"]) == ("old", "new")


def test_a_caller_follows_an_engine_that_no_longer_knows_the_old_name(engine):
    with logitd.load(engine.url) as lm:
        engine.models = listing("another")
        engine.answer = lambda body: (
            repeating()(body) if body["model"] == "another" else Answer({}, 404)
        )
        with pytest.raises(logitd.RequestError, match="404"):
            lm.complete(prompt="a")
        assert (lm.name, lm.complete(prompt="a").choices[0].text) == ("another", "a")

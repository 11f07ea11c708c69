import json
import math
import socket
import threading
import time
import tracemalloc
from email.utils import formatdate

import httpx
import pytest

from logitd._interface.options import Options
from logitd._interface.service import Route
from logitd._opening import open_service
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.limits import Limits
from logitd._remote import upstream
from tests.batch.support import write
from tests.remote.mock import KEY, Answer, completion, ignoring_echo
from tests.support.server import running_server, wait_for
from tests.support.wire import error_of

PLAIN = {"prompt": "The"}
SCORE = {"prompt": "The calm", "echo": True, "logprobs": 1, "max_tokens": 0}


@pytest.fixture
def service(engine):
    with open_service(Options(model=f"{engine.url}/v1/")) as service:
        yield service


def complete(service, body):
    return service.submit(Route.COMPLETIONS, body).result()


def failure(service, body, route=Route.COMPLETIONS):
    with pytest.raises(RequestError) as caught:
        service.submit(route, body).result()
    return caught.value


def in_turn(*answers):
    remaining = iter(answers)
    return lambda body: next(remaining)


def test_a_request_goes_out_in_openais_terms_with_the_key(engine, service):
    body = PLAIN | {"model": "mine", "max_new_tokens": 3, "num_beams": 1, "seed": None, "top_k": 4}
    assert complete(service, body)["choices"][0]["text"] == " sea"
    sent = PLAIN | {"model": "theirs", "max_tokens": 3, "temperature": 1, "top_p": 1, "top_k": 4}
    assert engine.received == [sent]
    assert engine.headers["Authorization"] == f"Bearer {KEY}"
    complete(service, PLAIN | {"model": "second"})
    assert engine.received[-1]["model"] == "second"


def test_logprobs_of_new_text_get_the_completions_shape(service):
    assert complete(service, PLAIN | {"logprobs": 1})["choices"][0]["logprobs"] == {
        "tokens": [" sea"],
        "token_logprobs": [-1.5],
        "top_logprobs": [{" sky": -0.5, " sea": -1.5}],
    }


@pytest.mark.parametrize(
    "body",
    [
        SCORE,
        SCORE | {"prompt": [1, 2, 3], "max_tokens": 1},
        SCORE | {"prompt": [1]},
        SCORE | {"prompt": ["a", "b"]},
        SCORE | {"logprobs": 0},
        SCORE | {"logprobs": None},
        SCORE | {"stream": True},
    ],
)
def test_a_reply_that_ignored_echo_is_never_passed_on(service, body):
    call = service.submit(Route.COMPLETIONS, body)
    wait_for(lambda: call.finished)
    with pytest.raises(RequestError) as caught:
        call.chunks()
    assert (caught.value.status, caught.value.code, caught.value.param) == (
        501,
        "unsupported",
        "echo",
    )


@pytest.mark.parametrize(
    ("values", "param"),
    [
        ([-1.0], "echo"),
        ([None, -1.0], "echo"),
        ([None] * 5 + [-1.0], "echo"),
        ([None] + [-1.0] * 5, "max_tokens"),
    ],
)
def test_nor_is_one_that_echoed_the_text_but_scored_something_else(engine, service, values, param):
    logprobs = {"tokens": ["x"] * len(values), "token_logprobs": values}
    usage = {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6}
    reply = completion({"text": "The calm sea", "logprobs": logprobs}, usage=usage)
    engine.answer = lambda body: Answer(reply)
    error = failure(service, SCORE)
    assert (error.status, error.param) == (501, param)


@pytest.mark.parametrize(
    "field",
    [
        {"sampler_wasm": "AGFzbQEAAAA="},
        {"transitions": {"states": {"A": [1]}}},
        {"enumerate": True},
        {"particles": 9},
        {"num_beams": 2},
        {"regex": "a+"},
        {"logprobs_mode": "processed"},
        {"aggregate": True},
        {"measures": ["entropy"]},
        {"logprob_token_ids": [1]},
        {"prompt_logprobs": 0},
        {"return_tokens_as_token_ids": True},
        {"min_tokens": 1},
        {"stop_token_ids": [1]},
    ],
)
def test_what_it_would_ignore_is_refused_and_never_sent(engine, service, field):
    error = failure(service, PLAIN | field)
    assert (error.status, error.param, engine.received) == (501, *field, [])


def test_the_501_is_the_same_over_http_and_on_a_replay_line(cli, engine):
    bodies = [SCORE, PLAIN | {"max_tokens": 1, "sampler_wasm": "AGFzbQEAAAA="}]
    with running_server(engine.url) as url:
        errors = [error_of(httpx.post(f"{url}/v1", json=body), 501) for body in bodies]
    done = cli("replay", write("in", [{"completion": b} for b in bodies]), "--model", engine.url)
    lines = done.results
    assert [(line["status"], line["code"]) for line in lines] == [(501, "unsupported")] * 2
    assert len({line["error"] for line in lines} | {error["message"] for error in errors}) == 1
    assert done.status == 1


def scoring_words(body):
    """Each word is a token, whose logprob is minus its length. The best word has two letters."""

    def scored(prompt):
        tokens = prompt.replace(" ", "| ").split("|")
        values = [None, *(-float(len(token.strip())) for token in tokens[1:])]
        tops = [None] + [{" no": -2.0}] * len(tokens[1:])
        logprobs = {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops}
        return {"text": prompt, "logprobs": logprobs}

    return Answer(completion(*map(scored, body["prompt"])))


def test_loglikelihood_through_an_engine_that_honours_echo(engine, service):
    engine.answer = scoring_words
    body = {"prompt": "It is ", "continuations": ["no", "not so"]}
    short, long = service.submit(Route.LOGLIKELIHOOD, body).result()["choices"]
    assert (short["tokens"], short["logprob"], short["is_greedy"]) == ([" no"], -2, True)
    assert (long["token_logprobs"], long["logprob"], long["is_greedy"]) == ([-3, -2], -5, False)
    assert short["probability"] == pytest.approx(1 / (1 + math.exp(-3)))
    twice = service.submit(Route.LOGLIKELIHOOD, body | {"continuations": ["no", "no"]}).result()
    assert twice["coverage"] == pytest.approx(math.exp(-2))
    assert [warning["code"] for warning in twice["warnings"]] == ["duplicate_continuations"]
    spanning = {"prompt": "It is no", "continuations": ["t so"]}
    assert failure(service, spanning, Route.LOGLIKELIHOOD).status == 501


def test_a_continuation_gives_up_the_mass_of_a_longer_one(engine, service):
    engine.answer = scoring_words
    body = {"prompt": "It is", "continuations": [" no", " no a"]}
    reply = service.submit(Route.LOGLIKELIHOOD, body).result()
    found = [choice["probability"] for choice in reply["choices"]]
    assert found == pytest.approx([1 - math.exp(-1), math.exp(-1)])
    assert reply["coverage"] == pytest.approx(math.exp(-2))


def test_tokens_that_the_engine_names_alike_are_not_taken_for_one(engine, service):
    def answer(body):
        reply = scoring_words(body)
        for choice in reply.body["choices"]:
            tokens = choice["logprobs"]["tokens"]
            tokens[:] = [token if token.isascii() else "\ufffd" for token in tokens]
        return reply

    engine.answer = answer
    body = {"prompt": "It is", "continuations": [" 雨", " 晴れ"]}
    rain, _ = service.submit(Route.LOGLIKELIHOOD, body).result()["choices"]
    assert rain["probability"] == pytest.approx(1 / (1 + math.exp(-1)))
    nested = body | {"continuations": [" 雨", " 雨 雲"]}
    assert failure(service, nested, Route.LOGLIKELIHOOD).status == 501


def test_passing_failures_are_retried(engine, service):
    engine.answer = in_turn(Answer({}, 503), Answer({}, None), Answer({}, 429), ignoring_echo({}))
    assert complete(service, PLAIN)["choices"][0]["text"] == " sea"
    assert len(engine.received) == 4


@pytest.mark.parametrize("as_date", [False, True])
def test_a_retry_waits_as_long_as_it_was_told(engine, service, as_date):
    not_before = math.ceil(time.time() + 0.5)

    def answer(body):
        if time.time() >= not_before - 0.02:
            return ignoring_echo(body)
        wait = (
            formatdate(not_before, usegmt=True) if as_date else math.ceil(not_before - time.time())
        )
        return Answer({}, 429, (("Retry-After", wait),))

    engine.answer = answer
    complete(service, PLAIN)
    assert len(engine.received) <= 2


@pytest.mark.parametrize(
    ("answer", "attempts", "words"),
    [
        (Answer({"error": {"message": f"no room for {KEY}"}}, 500), 5, "no room for [key]"),
        (Answer({}, 429, (("Retry-After", 86400),)), 1, "429"),
        (Answer({}, None), 5, "did not finish"),
        (Answer({"error": {"message": KEY[:8]}}, 401), 1, "LOGITD_REMOTE_API_KEY"),
        (Answer(b"", 307, (("Location", "/elsewhere"),)), 1, "307"),
        (Answer(b"<html>"), 1, "JSON"),
        (Answer({"choices": 3}), 1, "choices"),
        (Answer(completion({"text": 7})), 1, "choices.0.text"),
        (Answer(completion({"text": "a"}, {"text": "b"})), 1, "2 choices"),
    ],
)
def test_a_failed_engine_is_a_502(engine, service, answer, attempts, words):
    engine.answer = lambda body: answer
    error = failure(service, PLAIN)
    assert (error.status, len(engine.received)) == (502, attempts)
    assert words in error.message
    assert KEY[:8] not in error.message


def test_its_refusal_is_passed_on(engine, service):
    engine.answer = lambda body: Answer({"error": {"message": "Too long.", "code": 400}}, 400)
    error = failure(service, PLAIN)
    assert (error.status, error.message, len(engine.received)) == (400, "Too long.", 1)


def test_a_stream_is_relayed_and_one_that_breaks_off_is_a_502(engine, service):
    chunks = [completion({"text": "a\u2028", "finish_reason": None}), completion({"text": "b"})]
    events = [f"data:{json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode() for chunk in chunks]
    engine.answer = in_turn(Answer(b": hi\n\n".join(events)), Answer(events[0]))
    call = service.submit(Route.COMPLETIONS, PLAIN | {"stream": True})
    assert call.result()["choices"][0]["text"] == "a\u2028b"
    assert [chunk["choices"] for chunk in call.chunks()] == [chunk["choices"] for chunk in chunks]
    assert failure(service, PLAIN | {"stream": True}).status == 502


def events(count, sent):
    for number in range(count):
        chunk = completion({"text": "x" * 20_000, "finish_reason": None})
        if number == count - 1:
            chunk = completion({"text": "."})
        sent.append(number)
        yield b"data: %b\n\n" % json.dumps(chunk).encode()


def test_a_stream_waits_for_its_reader_and_keeps_nothing_that_was_read(engine, service):
    sent = []
    asked = threading.Event()
    engine.answer = lambda body: asked.wait(60) and Answer(events(2000, sent))
    call = service.submit(Route.COMPLETIONS, PLAIN | {"stream": True})
    assert call.chunks() == []
    asked.set()

    def has_stalled():
        before = len(sent)
        time.sleep(0.1)
        return len(sent) == before > 0

    wait_for(has_stalled)
    assert not call.finished
    news = threading.Event()
    call.watch(news.set)
    read = 0
    tracemalloc.start()
    try:
        while read < 2000:
            assert news.wait(60)
            news.clear()
            count = len(call.chunks())
            assert count < 20
            read += count
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_long_stream_is_folded_for_a_caller_and_for_a_replay(cli, engine, service):
    engine.answer = lambda body: Answer(events(51, []))
    body = PLAIN | {"stream": True, "max_tokens": 60}
    (line,) = cli("replay", write("in", [{"completion": body}]), "--model", engine.url).results
    for reply in line, complete(service, body):
        assert reply["choices"][0]["text"] == "x" * 1_000_000 + "."


def test_a_field_that_it_may_ignore_is_warned_of_beside_its_own_warnings(engine, service):
    engine.answer = lambda body: Answer(completion({"text": "a"}, warnings=[{"message": "m"}, 1]))
    ours, theirs = complete(service, PLAIN | {"min_p": 0.1})["warnings"]
    assert (ours["code"], "`min_p`" in ours["message"]) == ("remote_may_ignore", True)
    assert theirs == {"code": "remote_warning", "message": "m"}


def test_concurrency_and_the_queue_are_bounded(engine, monkeypatch):
    monkeypatch.setenv("LOGITD_REMOTE_CONCURRENCY", "2")
    gate = threading.Event()
    engine.answer = lambda body: gate.wait(60) and ignoring_echo(body)
    with open_service(Options(model=engine.url, limits=Limits(max_queue_depth=3))) as service:
        calls = [service.submit(Route.COMPLETIONS, PLAIN) for _ in range(5)]
        wait_for(lambda: len(engine.received) == 2)
        assert failure(service, PLAIN).code == "queue_full"
        assert (service.stats()["active"], service.stats()["queued"]) == (2, 3)
        calls.pop().cancel()
        gate.set()
        assert all(call.result()["choices"] for call in calls)
    assert len(engine.received) == 4


def test_an_engine_that_is_not_there_stops_the_start(monkeypatch):
    monkeypatch.setattr(upstream, "_FIRST_PAUSE", 0.001)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(LoadError, match="cannot be reached"):
            open_service(Options(model=f"http://127.0.0.1:{silent.getsockname()[1]}"))


def test_options_that_cannot_be_obeyed_stop_the_start(engine, tmp_path):
    with pytest.raises(LoadError, match="--content-filter"):
        open_service(Options(model=engine.url, content_filter=tmp_path))
    with pytest.raises(LoadError, match="LOGITD_REMOTE_API_KEY") as caught:
        open_service(Options(model=engine.url.replace("//", "//me:hunter2@")))
    assert "hunter2" not in str(caught.value)

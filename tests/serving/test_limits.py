import dataclasses

import pytest

from logitd._entrypoints.python.options import make_options
from logitd._interface.service import Route
from logitd._opening import open_service
from logitd._serving.generation.completions import CompletionFormatter
from logitd._serving.generation.prepared import PreparedRequest
from logitd._serving.steering import Steering
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.serving.helpers import HELLO, SCORE, SMALL, ask, load, read_stream, refusal, serve
from tests.support.server import wait_for
from tests.support.tiny import write_byte_level_tokenizer, write_llama

LONG = {"prompt": "The sea", "max_tokens": 500, "n": 500, "ignore_eos": True, "stream": True}


def serve_as_llm_server(model, limits=None, **settings):
    options = make_options(model, **SMALL, **limits or {})
    return open_service(dataclasses.replace(options, **settings))


def test_a_prompt_may_fill_the_context_and_take_one_token(lm):
    full = [7] * 512
    assert lm.complete(prompt=full, **SCORE | {"max_tokens": 1}).usage.total_tokens == 513
    assert lm.complete(prompt=full[2:], ignore_eos=True).usage.completion_tokens == 3
    error = refusal(lm.complete, prompt=full[12:], max_tokens=30)
    assert error.code == "context_length_exceeded"
    assert "prompt is too long" in error.message
    assert all(number in error.message for number in ("500", "30", "512"))
    assert refusal(lm.complete, prompt=[*full, 7], **SCORE).code == error.code
    assert refusal(lm.loglikelihood, prompt=full, continuations=[[7, 7]]).code == error.code


@pytest.mark.parametrize("token", [-1, 420, 2**40])
def test_an_id_out_of_range_is_named(lm, token):
    assert str(token) in refusal(lm.complete, prompt=[[1], [1, token]]).message
    assert str(token) in refusal(lm.loglikelihood, prompt="a", continuations=[[token]]).message


@pytest.mark.parametrize("has_bound", [True, False])
def test_huge_text_is_refused_without_tokenising_it(service, monkeypatch, has_bound):
    encode, lengths = Tokenizer.encode, [0]

    def noting(self, text, *rest, **options):
        lengths.append(len(text))
        return encode(self, text, *rest, **options)

    monkeypatch.setattr(Tokenizer, "encode", noting)
    if not has_bound:
        monkeypatch.setattr(Tokenizer, "fewest_tokens", lambda *_: 0)
    huge = "the sea " * 200_000
    for route, body in [
        (Route.COMPLETIONS, {"prompt": ["short", huge]}),
        (Route.CHAT, {"messages": [{"role": "user", "content": huge}]}),
        (Route.LOGLIKELIHOOD, {"prompt": huge, "continuations": ["a"]}),
        (Route.LOGLIKELIHOOD, {"prompt": "a", "continuations": [huge]}),
    ]:
        assert refusal(ask, service, route, **body).code == "context_length_exceeded"
    assert max(lengths) < len(huge) / 100


def test_prompts_and_continuations_are_counted(tiny_model):
    with load(tiny_model, max_prompts=2) as lm:
        assert len(lm.complete(prompt=["a", "b"]).choices) == 2
        assert "--max-prompts" in refusal(lm.complete, prompt=["a"] * 3).message
        assert refusal(lm.loglikelihood, prompt="a", continuations=["b"] * 3).status == 400


def test_entries_are_counted_up_front_or_as_they_come(tiny_model):
    body = {"prompt": [5, 6], "ignore_eos": True, "seed": 0}
    with serve(tiny_model, max_entries=60) as service:
        for fields in [
            {"max_tokens": 5, "n": 4, "logprobs": 2},
            {"max_tokens": 3, "n": 4, "logprobs": 2, "echo": True},
            {"max_tokens": 5, "n": 1000, "temperature": 0, "aggregate": True},
            {"n": 3},
        ]:
            assert ask(service, Route.COMPLETIONS, **body, **fields)["choices"]
        for fields in [
            {"max_tokens": 5, "n": 4, "logprobs": 3},
            {"max_tokens": 4, "n": 4, "logprobs": 2, "echo": True},
            {"max_tokens": 1, "n": 30, "return_token_ids": True},
            {"max_tokens": 0, "n": 61},
            {"n": 61},
        ]:
            assert refusal(service.submit, Route.COMPLETIONS, body | fields).status == 400
        for fields in [{"n": 4}, {"max_tokens": 5, "n": 1000, "aggregate": True}]:
            call = service.submit(Route.COMPLETIONS, body | fields)
            assert refusal(call.result).code == "too_many_entries"
        streamed = service.submit(Route.COMPLETIONS, body | {"n": 4, "stream": True})
        assert refusal(read_stream, streamed).code == "too_many_entries"


def test_rows_of_a_beam_are_limited(lm):
    assert refusal(lm.complete, prompt="a", num_beams=65).param == "num_beams"
    assert refusal(lm.complete, prompt="a", sampler_wasm="?").code == "sampler_error"


@pytest.mark.parametrize("depth", [0, 2])
def test_a_full_queue_is_a_429_until_requests_leave(tiny_model, depth):
    with serve_as_llm_server(tiny_model, {"max_queue_depth": depth}, max_active=1) as service:
        calls = [service.submit(Route.COMPLETIONS, LONG) for _ in range(1 + depth)]
        error = refusal(service.submit, Route.COMPLETIONS, LONG)
        assert (error.status, error.code) == (429, "queue_full")
        for call in calls:
            call.cancel()
            assert refusal(call.result).code == "cancelled"
        wait_for(lambda: not service.stats()["active"] and not service.stats()["queued"])
        assert ask(service, Route.COMPLETIONS, prompt="a")["choices"]


def test_closing_fails_the_requests_in_progress_and_later_ones(tiny_model):
    with serve(tiny_model) as service:
        call = service.submit(Route.COMPLETIONS, LONG)
    assert refusal(call.result).status == 503
    assert refusal(service.submit, Route.COMPLETIONS, LONG).status == 503


@pytest.mark.parametrize(
    "broken",
    [(Steering, "grammar"), (PreparedRequest, "_generation"), (CompletionFormatter, "_piece")],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_fault_fails_one_request_only(service, monkeypatch, caplog, broken, streamed):
    body = {"prompt": "a", "logprobs": 0, "stream": streamed}

    def run():
        call = service.submit(Route.COMPLETIONS, body)
        return read_stream(call) if streamed else call.result()

    with monkeypatch.context() as patch:
        patch.setattr(*broken, lambda *_: 1 / 0)
        assert refusal(run).status == 500
    assert "ZeroDivisionError" in caplog.text
    assert run()


def test_an_operators_defaults_fill_in_but_never_contradict(tiny_model, service):
    defaults = {"max_tokens": 600, "temperature": 0.7, "top_k": 1}
    body = {"messages": HELLO, "ignore_eos": True}
    with serve_as_llm_server(tiny_model, chat_defaults=defaults, served_name="mine") as other:
        reply = ask(other, Route.CHAT, **body)
        assert reply["choices"] == ask(service, Route.CHAT, **body, temperature=0)["choices"]
        assert (reply["model"], reply["usage"]["total_tokens"]) == ("mine", 513)
        beam = body | {"num_beams": 2, "max_completion_tokens": 3}
        assert (
            ask(other, Route.CHAT, **beam)["choices"] == ask(service, Route.CHAT, **beam)["choices"]
        )
        assert other.fingerprint != service.fingerprint


def test_llm_server_scores_every_completion(tiny_model):
    with serve_as_llm_server(tiny_model, score_completions=True) as service:
        reply = ask(service, Route.COMPLETIONS, prompt=[5, 6, 7], echo=False, max_new_tokens=9)
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == 4
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == (
        "stop",
        0,
    )


def test_llm_server_joins_text_parts_with_a_space(tiny_model, service):
    def prompt_of(service, content):
        body = {"messages": [{"role": "user", "content": content}], "return_token_ids": True}
        return ask(service, Route.CHAT, **body, max_tokens=1)["choices"][0]["prompt_token_ids"]

    parts = [{"type": "text", "text": text} for text in ("the", "calm", "sea")]
    with serve_as_llm_server(tiny_model, score_completions=True) as apple:
        assert prompt_of(apple, parts) == prompt_of(service, "the calm sea")
    assert prompt_of(service, parts) == prompt_of(service, "thecalmsea")


def test_the_fingerprint_follows_the_model_and_not_the_machine(service, tiny_model, tmp_path):
    with serve(tiny_model, threads=2, cache_memory="100kB") as same:
        assert same.fingerprint == service.fingerprint
    reworded = write_llama(tmp_path / "template")
    write_byte_level_tokenizer(reworded, chat_template="{{ messages[0].content }}")
    for model in (reworded, write_llama(tmp_path / "weights", seed=1)):
        with serve(model) as other:
            assert other.fingerprint != service.fingerprint

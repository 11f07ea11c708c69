"""What holds for `enumerate` and `particles` alike."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from logitd._interface.service import Route
from tests.engine.conditional import brute
from tests.serving.helpers import ask, load, refusal, serve

OPEN = {"prompt": "The sea", "regex": "[a-z ]{3,12}", "max_tokens": 6, "logprobs": 1, "seed": 4}
METHODS = {"enumerate": {"enumerate": True, "max_nodes": 150}, "particles": {"particles": 150}}
ENDLESS = {
    "enumerate": {"enumerate": True, "max_nodes": 65_536, "n": 1000},
    "particles": {"particles": 10**6},
}
LONG = {"prompt": "a", "max_tokens": 400, "regex": "[a-z]{400}"}


def outcome(reply):
    return reply.model_dump(exclude={"id", "created", "usage"})


@pytest.mark.parametrize("method", METHODS)
def test_the_bits_are_the_same_whatever_the_load_threads_and_cache(wide, tiny_model, method):
    body = OPEN | METHODS[method] | {"n": 5}
    alone = outcome(wide.complete(**body))
    assert outcome(wide.complete(**body)) == alone
    small = {"threads": 2, "cache_memory": "64KB", "max_context": 32}
    with load(tiny_model, **small) as lm, ThreadPoolExecutor(4) as pool:
        others = [pool.submit(lm.complete, prompt=f"{n}", n=20, max_tokens=20) for n in range(2)]
        replies = [pool.submit(lm.complete, **body) for _ in range(2)]
        assert [outcome(reply.result()) for reply in replies] == [alone, alone]
        assert all(other.result().choices for other in others)


@pytest.mark.parametrize("method", ENDLESS)
def test_a_long_search_lets_others_through_and_stops_when_cancelled(tiny_model, method):
    threads = threading.active_count()
    with serve(tiny_model) as service:
        call = service.submit(Route.COMPLETIONS, LONG | ENDLESS[method])
        while service.stats()["tokens_computed"] < 100:
            time.sleep(0.001)
        assert ask(service, Route.COMPLETIONS, prompt="b", max_tokens=3)["choices"]
        assert not call.finished
        call.cancel()
        while service.stats()["active"] or threading.active_count() > threads + 1:
            time.sleep(0.001)
        assert refusal(call.result).code == "cancelled"


@pytest.mark.parametrize("method", ENDLESS)
def test_a_search_that_outgrows_the_budget_is_refused(tiny_model, method):
    with load(tiny_model, request_memory="16MB") as lm:
        error = refusal(lm.complete, **LONG, **ENDLESS[method])
        assert error.status == 413
        assert "--request-memory" in error.message
        assert lm.complete(**OPEN, **METHODS[method]).choices


def test_the_operators_limits_hold(tiny_model):
    with load(tiny_model, max_nodes=50, max_entries=2000) as lm:
        assert "--max-nodes" in refusal(lm.complete, **OPEN, enumerate=True, max_nodes=51).message
        assert "within `max_nodes`, 50" in str(lm.complete(**OPEN, enumerate=True, n=99).warnings)
        assert refusal(lm.complete, **OPEN, particles=5000).param == "particles"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "field",
    [
        {"temperature": 0},
        {"temperature": 0.7},
        {"top_k": 5},
        {"top_p": 0.9},
        {"min_p": 0.1},
        {"use_beam_search": True},
        {"num_beams": 2},
        {"sampler_wasm": "AGFzbQ=="},
        {"sampler": lambda ids, logprobs: logprobs},
        {"stream": True},
        {"logprobs_mode": "processed"},
        {"max_tokens": 0},
    ],
    ids=lambda field: next(iter(field)),
)
def test_what_would_change_the_target_is_refused_by_name(wide, method, field):
    call = wide.stream if "stream" in field else wide.complete
    error = refusal(call, prompt="a", **METHODS[method], **field)
    assert (error.status, error.param) == (400, *field)
    assert f"`{method}`" in error.message


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"enumerate": True, "particles": 2}, "particles"),
        ({"enumerate": True, "aggregate": True}, "aggregate"),
        ({"max_nodes": 9}, "max_nodes"),
        ({"particles": 0}, "particles"),
        ({"particles": 10**6 + 1}, "particles"),
    ],
)
def test_fields_that_do_not_fit_are_named(wide, body, param):
    assert refusal(wide.complete, prompt="a", **body).param == param


@pytest.mark.parametrize("method", METHODS)
def test_the_default_length_drops_no_output_and_cuts_an_open_one_at_16(lm, model, method):
    body = {"prompt": brute.PROMPT, "seed": 1, **METHODS[method]}
    reply = lm.complete(**body, regex="c{20}")
    ids = (brute.ID["c"],) * 20
    expected = sum(brute.row_after(model, ids[:at])[ids[at]] for at in range(20))
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("c" * 20, "stop")
    assert (reply.log_evidence or reply.choices[0].logprob) == pytest.approx(expected, abs=1e-3)
    for regex, length in ("c{16,}", 16), ("c{18,}", 18):
        (choice,) = lm.complete(**body, regex=regex).choices
        assert (choice.text, choice.finish_reason) == ("c" * length, "length")
    assert refusal(lm.complete, **body, regex="c{20}", max_tokens=16).code == "nothing_to_draw"


@pytest.mark.parametrize("method", METHODS)
def test_the_default_length_gives_the_same_bits_in_any_context(wide, tiny_model, method):
    body = {"prompt": "The sea", "regex": "[a-z ]{3}", "n": 5, "seed": 4, **METHODS[method]}
    with load(tiny_model, max_context=32) as lm:
        assert outcome(lm.complete(**body)) == outcome(wide.complete(**body))


def test_neutral_sampling_fields_are_accepted(wide):
    neutral = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0}
    body = OPEN | METHODS["enumerate"]
    assert outcome(wide.complete(**body, **neutral)) == outcome(wide.complete(**body))

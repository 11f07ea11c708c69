import pytest

from logitd._interface.service import Route
from tests.serving.helpers import HELLO, ask, refusal, serve

TEXT = "The keeper counted the ships, and the sea was calm."
BODIES = {
    Route.COMPLETIONS: {"prompt": TEXT, "max_tokens": 2, "seed": 1},
    Route.CHAT: {"messages": HELLO, "max_tokens": 2, "seed": 1},
    Route.RESPONSES: {"input": TEXT, "max_output_tokens": 2, "seed": 1},
    Route.LOGLIKELIHOOD: {"prompt": TEXT, "continuations": [" the"]},
    Route.WORDS: {"text": TEXT},
    Route.DECISIONS: {"input": TEXT, "questions": [{"type": "predicate", "instructions": "So?"}]},
}


@pytest.mark.parametrize("route", BODIES)
def test_tokens_are_shared_only_under_the_same_salt(tiny_model, route):
    with serve(tiny_model) as service:

        def computed(salt):
            before = service.stats()["tokens_computed"]
            ask(service, route, **BODIES[route], cache_salt=salt)
            return service.stats()["tokens_computed"] - before

        whole, *rest = map(computed, [None, "a", "b", "a", "b", None])
    assert whole > 10
    assert rest == [whole, whole, 0, 0, 0]


def test_a_salt_changes_no_bit_however_many_there_are(tiny_model):
    body = BODIES[Route.COMPLETIONS] | {"logprobs": 1}
    with serve(tiny_model, cache_memory="100kB") as service:
        expected = ask(service, Route.COMPLETIONS, **body)["choices"]
        for number in range(200):
            reply = ask(service, Route.COMPLETIONS, **body, cache_salt=str(number % 150))
            assert reply["choices"] == expected


def test_an_empty_salt_is_refused(lm):
    assert refusal(lm.complete, "a", cache_salt="").param == "cache_salt"

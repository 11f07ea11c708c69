import pytest

from logitd._interface.service import Route
from logitd._protocol.errors import RequestError
from tests.backends.family_cases import CASES
from tests.decisions.helpers import CALM, choice, decide, score
from tests.serving.helpers import ask, serve
from tests.support.tiny import CORPUS

QUESTIONS = [
    *(choice("sea", "fox", "pier", instructions=f"{number}. Which?") for number in range(8)),
    CALM,
    score("low", "high"),
]
LONG = CORPUS * 4


@pytest.fixture(params=["llama", "qwen3.5"])
def model(request, roomy_model, tmp_path):
    if request.param == "llama":
        return roomy_model
    return CASES[request.param].write(tmp_path, max_position_embeddings=4096)


def test_ten_questions_compute_a_long_text_once(model):
    with serve(model) as service:
        length = ask(service, Route.TOKENIZE, prompt=LONG)["count"]
        usage = decide(service, *QUESTIONS, input=LONG)["usage"]
        computed = service.stats()["tokens_computed"]
        alone = decide(service, *QUESTIONS, input="")["usage"]["input_tokens"]
    assert length >= 1000
    assert usage["input_tokens"] == pytest.approx(length + alone, abs=3)
    assert usage["input_tokens"] <= computed < usage["input_tokens"] + length // 4


def test_usage_is_what_the_engine_computed(roomy_model):
    many = choice(*map(str, range(30)))
    with serve(roomy_model) as service:
        for questions in [CALM], [many, CALM, many, *QUESTIONS], QUESTIONS:
            before = service.stats()["tokens_computed"]
            usage = decide(service, *questions)["usage"]
            computed = service.stats()["tokens_computed"] - before
            cached = usage["input_tokens"] - computed
            expected = {"cached_tokens": cached, "cache_write_tokens": computed}
            assert usage["input_tokens_details"] == expected
            assert (cached == 0) == (questions == [CALM])
    assert computed == 0


def test_a_cancelled_request_stops_while_it_is_tokenised(service, monkeypatch):
    account = service.budget.open()
    monkeypatch.setattr(
        service.model.tokenizer, "dropped", cancelling(service, account, seen := [])
    )
    with pytest.raises(RequestError) as caught:
        service.submit(Route.DECISIONS, {"input": "a", "questions": QUESTIONS * 40}, account)
    account.close()
    assert (caught.value.code, len(seen)) == ("cancelled", 1)


def cancelling(service, account, seen):
    """Cancels the account as the first question is read, and lists the questions read."""
    dropped = service.model.tokenizer.dropped

    def read(text):
        if "Which?" in text:
            seen.append(text)
            account.cancel()
        return dropped(text)

    return read

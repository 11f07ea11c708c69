"""The openai client, with strict validation, on `/v1/decisions`, and another logitd in front."""

import openai
import pytest

from logitd._interface.options import Options
from logitd._interface.service import Route
from logitd._opening import open_service
from tests.decisions.helpers import CALM, TEXT, choice, score

QUESTIONS = [CALM | {"name": "calm"}, choice("true", True, "sea"), score("low", "high")]


@pytest.fixture(scope="module")
def decisions(server):
    url = f"{server.url}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", _strict_response_validation=True) as api:
        yield api.decisions


def test_the_client_reads_every_kind_of_answer(decisions):
    reply = decisions.create(model="any", input=TEXT, questions=QUESTIONS, safety_identifier="me")
    calm, which, how = reply.answers
    assert (calm.type, calm.name, which.name) == ("predicate", "calm", None)
    assert 0 < calm.probability < 1
    assert [option.value for option in which.probabilities] == ["true", True, "sea"]
    assert which.choice == max(which.probabilities, key=lambda option: option.probability).value
    assert which.spread > 0 < which.coverage
    assert [(level.value, level.label) for level in how.probabilities] == [(0, "low"), (1, "high")]
    assert how.score == how.probabilities[1].probability
    assert reply.usage.total_tokens == reply.usage.input_tokens > reply.usage.output_tokens == 0


def test_the_client_is_told_which_field_is_wrong(decisions):
    with pytest.raises(openai.BadRequestError) as caught:
        decisions.create(model="any", input=TEXT, questions=[choice("sea", "sea")])
    assert caught.value.param == "questions[0].choices"


def test_a_remote_logitd_gives_the_same_bits(server, client):
    bodies = {
        Route.DECISIONS: {"input": TEXT, "questions": QUESTIONS, "orderings": 2},
        Route.SYSTEMONE: {"state": [1], "questions": {"q": {"type": "noul", "instructions": "a"}}},
    }
    with open_service(Options(model=server.url)) as front:
        for route, body in bodies.items():
            direct = client.post(route.value, json=body).json()
            assert front.submit(route, body).result()["answers"] == direct["answers"]

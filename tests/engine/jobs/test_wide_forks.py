"""A fork at the last step is kept in columns, and must give what single choices give."""

from collections import Counter

import pytest

from logitd._engine.jobs import sample
from logitd._interface.service import Route
from logitd._protocol import wire
from logitd._protocol.errors import RequestError
from logitd._serving.generation import task as generating
from tests.serving.helpers import serve
from tests.support.tiny import EOS

PROMPTS = {"prompt": ["The sea", "A book", "The sea"]}
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
N = 400
# Some choices end before the last step, and some histories have one choice left by then.
BODY = {"n": N, "max_tokens": 2, "seed": 3, "logit_bias": {EOS: 4, 40: 5, 41: 4}}


@pytest.fixture(scope="module")
def service(tiny_model):
    with serve(tiny_model) as service:
        yield service


def without(choice, *names):
    return wire.dumps({name: value for name, value in choice.items() if name not in names})


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (Route.COMPLETIONS, PROMPTS),
        (Route.COMPLETIONS, PROMPTS | {"return_token_ids": True, "stop_token_ids": [41]}),
        (Route.COMPLETIONS, PROMPTS | {"logprobs": 1, "echo": True}),
        (Route.CHAT, CHAT),
        (Route.CHAT, CHAT | {"logprobs": True}),
    ],
)
def test_columns_hold_the_choices_that_are_made_one_by_one(service, monkeypatch, route, fields):
    body = BODY | fields
    with monkeypatch.context() as patch:
        patch.setattr(sample.SampleJob, "_only_length_is_left", lambda *_: False)
        singly = service.submit(route, body).result()
        ordered = service.submit(route, body | {"aggregate": True}).result()["choices"]
    monkeypatch.setattr(sample, "_LEAVES_AT_ONCE", 7)
    monkeypatch.setattr(generating, "_SLICE_ENTRIES", 300)
    assert service.submit(route, body).result()["choices"] == singly["choices"]

    account = service.budget.open(waits=True)
    pieces = service.submit(route, body | {"aggregate": True}, account).encoded()
    counted = wire.loads(b"".join(piece for piece, _ in pieces))
    account.close()
    found = Counter()
    for choice in counted["choices"]:
        key = choice["prompt_index"], without(choice, "index", "prompt_index", "count")
        found[key] += choice["count"]
    assert found == Counter((c["index"] // N, without(c, "index")) for c in singly["choices"])
    assert counted["choices"] == ordered
    assert counted["usage"]["completion_tokens"] == singly["usage"]["completion_tokens"]


def test_the_likeliest_come_first_and_ties_go_by_prompt_and_ids(service):
    body = BODY | PROMPTS | {"aggregate": True, "return_token_ids": True}
    choices = service.submit(Route.COMPLETIONS, body).result()["choices"]
    keys = [(-choice["count"], choice["prompt_index"], choice["token_ids"]) for choice in choices]
    assert keys == sorted(keys)
    assert [choice["index"] for choice in choices] == list(range(len(choices)))


def test_each_leaf_is_charged_for_the_prompt_that_it_repeats(service):
    body = {"prompt": [5] * 400, "n": 100_000, "max_tokens": 1, "aggregate": True}
    with pytest.raises(RequestError, match="max-entries"):
        service.submit(Route.COMPLETIONS, body | {"echo": True, "logprobs": 300}).result()

from functools import partial

import pytest

from logitd._interface.service import Route
from tests.decisions.helpers import CALM, choice, decide, score
from tests.serving.helpers import ask, refusal, serve
from tests.support.tiny import write_byte_level_tokenizer, write_llama

IMAGE = [{"type": "input_image", "image_url": "data:image/png;base64,"}]
TOO_MANY = list(map(str, range(256)))
NOUL = {"type": "noul", "instructions": "Calm?"}


@pytest.mark.parametrize(
    ("question", "field", "words"),
    [
        ("Calm?", "", "an object"),
        ({"instructions": "a"}, ".type", "required"),
        (CALM | {"type": "noul"}, ".type", "'predicate'"),
        ({"type": "predicate"}, ".instructions", "required"),
        (CALM | {"instructions": " "}, ".instructions", "empty"),
        (CALM | {"instructions": IMAGE}, ".instructions", "Only text"),
        (CALM | {"options": []}, ".options", "Use `choices`"),
        (choice("a", "b") | {"type": "predicate"}, ".choices", "not a predicate"),
        (CALM | {"type": "choice"}, ".choices", "required"),
        (CALM | {"type": "score"}, ".levels", "required"),
        (choice("a"), ".choices", "at least 2"),
        (choice("a", "b", {"value": "a", "description": "c"}), ".choices", "'a' twice"),
        (choice(True, "true", True), ".choices", "true twice"),
        (choice("a", 1), ".choices[1].value", "not 1"),
        (choice(*TOO_MANY), ".choices", "at most 255"),
        (score("a", "a"), ".levels", "'a' twice"),
        (score(*TOO_MANY), ".levels", "at most 255"),
        (CALM | {"instructions": "sea " * 5000}, "", "too long"),
    ],
)
def test_a_bad_question_is_named(service, question, field, words):
    error = refusal(decide, service, CALM, question)
    assert (error.status, error.param) == (400, f"questions[1]{field}")
    assert words in error.message
    assert f"`{error.param}`" in error.message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"questions": []}, "empty"),
        ({"questions": [CALM] * 401}, "at most 400"),
        ({"questions": [choice(*TOO_MANY[1:])] * 33}, "--max-prompts"),
        ({"orderings": 0}, "greater"),
        ({"input": None}, "required"),
        ({"input": {"a": 1}}, "a list of messages"),
        ({"input": [{"role": "user", "content": IMAGE}]}, "Only text"),
        ({"input": [{"type": "function_call"}]}, "'function_call'"),
        ({"input": "sea " * 100_000}, "too long"),
        ({"stream": True}, "Unknown field"),
    ],
)
def test_a_bad_field_is_named(service, fields, words):
    error = refusal(ask, service, Route.DECISIONS, **{"input": "a", "questions": [CALM]} | fields)
    assert (error.status, error.param) == (400, *fields)
    assert words in error.message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"state": 1}, "state"),
        ({"assets": {"img": {}}}, "assets"),
        ({"questions": {}}, "questions"),
        ({"questions": dict.fromkeys(map(str, range(401)), NOUL)}, "questions"),
        ({"questions": {"\x1b[2J": NOUL}}, "questions"),
        ({"questions": {"q": {"type": "noul"}}}, "questions.q"),
        ({"questions": {"q": {"type": "rank", "criteria": ["a"]}}}, "questions.q.type"),
        *(
            ({"questions": {"q": {"type": kind, "criteria": criteria}}}, "questions.q.criteria")
            for kind, criteria in [
                ("noul", {"maybe": "a"}),
                ("choice", None),
                ("choice", ["a", "b"]),
                ("choice", {"a": 1}),
                ("choice", dict.fromkeys(TOO_MANY)),
                ("score", {"a": "b"}),
                ("score", ["a", None]),
            ]
        ),
    ],
)
def test_so_it_is_in_system_ones_shape(service, fields, param):
    body = {"state": "a", "questions": {"q": NOUL}} | fields
    error = refusal(ask, service, Route.SYSTEMONE, **body)
    assert (error.status, error.param) == (400, param)


def test_the_tokens_of_all_orderings_are_limited(roomy_model):
    with serve(roomy_model, max_entries=200) as service:
        question = choice("sea", "fox", "pier", "ship")
        assert decide(service, question, orderings=1)["answers"]
        error = refusal(decide, service, question)
    assert (error.param, error.code) == ("questions", "too_many_entries")


@pytest.mark.parametrize(("template", "words"), [(None, "has none"), ("Hello", "leaves out")])
def test_a_model_needs_a_template_that_shows_the_question(tmp_path, template, words):
    write = partial(write_byte_level_tokenizer, chat_template=template)
    with serve(write_llama(tmp_path, write_tokenizer=write)) as service:
        error = refusal(decide, service, CALM)
    assert (error.status, error.param) == (400, "model")
    assert words in error.message

"""What an editor shows is what the service takes."""

import inspect

import pytest

import logitd
from logitd._entrypoints.python.aio import AsyncLanguageModel
from logitd._entrypoints.python.options import OPTIONS
from logitd._protocol import decisions, requests
from logitd._protocol.responses import request as responses

Model = logitd.LanguageModel
# These are taken for the sake of other servers' clients, and change nothing.
INERT = requests.Request.model_fields.keys() - {"model", "cache_salt"}
STREAMING = {"stream", "stream_options"}
GENERATING = {"best_of", "suffix", "modalities", "verbosity", "prediction"}
STORING = {"background", "previous_response_id", "conversation", "prompt"}
CALLS = [
    name
    for name, member in vars(Model).items()
    if inspect.isfunction(member) and name[0] != "_" and name != "close"
]


def parameters(function):
    return inspect.signature(function).parameters.keys() - {"self"}


@pytest.mark.parametrize(
    ("name", "models", "unlisted"),
    [
        ("complete", [requests.CompletionRequest], INERT | GENERATING | STREAMING),
        ("chat", [requests.ChatRequest], INERT | GENERATING | STREAMING),
        (
            "stream",
            [requests.CompletionRequest, requests.ChatRequest],
            INERT | GENERATING | {"stream"},
        ),
        ("loglikelihood", [requests.LoglikelihoodRequest], INERT | {"seed"}),
        ("tokenize", [requests.TokenizeRequest], INERT | {"cache_salt"}),
        ("decide", [decisions.DecisionRequest], INERT | {"seed"}),
        (
            "respond",
            [responses.ResponseRequest],
            INERT - {"metadata"} | STORING | STREAMING | {"truncation", "max_tool_calls"},
        ),
    ],
)
def test_a_call_lists_the_fields_of_its_request(name, models, unlisted):
    fields = {field for model in models for field in model.model_fields}
    assert parameters(getattr(Model, name)) == fields - unlisted


def test_load_lists_its_options():
    assert parameters(logitd.load) == {"model", *OPTIONS}
    assert logitd.load.__doc__


@pytest.mark.parametrize("name", CALLS)
def test_every_call_is_explained_and_can_be_awaited(name):
    blocking, awaited = getattr(Model, name), getattr(AsyncLanguageModel, name)
    assert blocking.__doc__
    assert awaited.__doc__ == blocking.__doc__ or f"`LanguageModel.{name}`" in awaited.__doc__
    assert inspect.signature(awaited).parameters == inspect.signature(blocking).parameters
    if name != "stream":
        assert inspect.iscoroutinefunction(awaited)
        assert awaited.__annotations__["return"] == blocking.__annotations__["return"]

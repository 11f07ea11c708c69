"""`--draft-model` saves steps, and changes no bit."""

import shutil
import threading

import pytest

import logitd
from logitd._engine import draft_model
from logitd._entrypoints.python.options import make_options
from logitd._interface.service import Route
from logitd._serving.local import LocalService
from tests.backends.family_cases import CASES
from tests.compare.support import SMALL, edited, with_noise
from tests.lora.support import write_adapter
from tests.support.bits import hashes
from tests.support.tiny import write_llama

BODY = {"prompt": [5, 9, 200, 31], "max_tokens": 40, "ignore_eos": True, "logprobs": 2, "seed": 3}


@pytest.fixture(autouse=True)
def bold(monkeypatch):
    """A random model is never sure, and a busy machine must not cut a guess short."""
    monkeypatch.setattr(draft_model, "_LEAST_LOGPROB", -1e9)
    monkeypatch.setattr(draft_model, "_PATIENCE_SECONDS", 60)


@pytest.fixture(scope="module")
def near(tiny_model, tmp_path_factory):
    return with_noise(tiny_model, tmp_path_factory.mktemp("draft") / "near", 0.003)


def run(model, body, **options):
    with LocalService(make_options(model, **SMALL | options)) as service:
        reply = service.submit(Route.COMPLETIONS, BODY | body).result()
        return (reply["choices"], reply["system_fingerprint"]), service.stats()


@pytest.mark.parametrize(
    "body",
    [{"temperature": 0}, {"temperature": 0.7}, {"temperature": 0.3, "top_k": 5, "n": 2}],
    ids=str,
)
def test_a_good_draft_is_often_right_at_any_temperature(tiny_model, near, body):
    expected, _ = run(tiny_model, body, draft=False)
    found, stats = run(tiny_model, body, draft_model=near)
    assert found == expected
    assert 10 < stats["drafts_accepted"] <= stats["tokens_drafted"]


@pytest.mark.parametrize(
    "body", [{"regex": "[a-z ]{30}", "ignore_eos": False}, {"frequency_penalty": 2}], ids=str
)
def test_steered_replies_stay_as_they_are(tiny_model, near, body):
    found, stats = run(tiny_model, body, draft_model=near)
    assert found == run(tiny_model, body, draft=False)[0]
    assert stats["tokens_drafted"] > 0


@pytest.mark.parametrize("kind", ["hybrid", "short", "narrow", "wide", "damaged", "adapter"])
def test_any_local_model_will_do_however_badly_it_guesses(tiny_model, tmp_path, kind):
    draft = {
        "hybrid": lambda: CASES["qwen3.5"].write(tmp_path),
        "short": lambda: write_llama(tmp_path, max_position_embeddings=12),
        "narrow": lambda: write_llama(tmp_path, vocab_size=300),
        "wide": lambda: write_llama(tmp_path, vocab_size=2000),
        "damaged": lambda: edited(tiny_model, tmp_path / "nan", lambda _, x: x * float("nan")),
        "adapter": lambda: write_adapter(tmp_path, tiny_model),
    }[kind]()
    assert hashes(tiny_model, 6, 20, draft_model=draft) == hashes(tiny_model, 6, 20, draft=False)


def test_the_reply_does_not_wait_for_a_slow_draft(tiny_model, near, monkeypatch):
    freed, advance = threading.Event(), draft_model._DraftJob._advance
    monkeypatch.setattr(draft_model, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(
        draft_model._DraftJob, "_advance", lambda *given: (freed.wait(), advance(*given))
    )
    with LocalService(make_options(tiny_model, **SMALL, draft_model=near)) as service:
        try:
            reply = service.submit(Route.COMPLETIONS, BODY).result()
        finally:
            freed.set()
    assert reply["choices"] == run(tiny_model, {}, draft=False)[0][0]


def test_its_cache_is_not_shared_across_salts(tiny_model, near):
    with LocalService(make_options(tiny_model, **SMALL, draft_model=near)) as service:
        engine, computed = service.model.draft_model._engine, []
        for salt in "a", "b":
            body = BODY | {"prompt": list(range(5, 105)), "max_tokens": 4, "cache_salt": salt}
            service.submit(Route.COMPLETIONS, body).result()
            computed.append(engine.stats()["tokens_computed"] - sum(computed))
    assert computed[0] == computed[1] > 100


def test_closing_ends_its_thread(tiny_model, near):
    before = threading.active_count()
    logitd.load(tiny_model, **SMALL, draft_model=near).close()
    assert threading.active_count() <= before


def test_another_vocabulary_is_refused_before_any_weights_are_read(tiny_model, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    file = other / "tokenizer.json"
    swapped = file.read_text().replace('"!":', '"@@":').replace('"#":', '"!":')
    file.write_text(swapped.replace('"@@":', '"#":'))
    (other / "model.safetensors").write_bytes(b"")
    with pytest.raises(logitd.LoadError, match=r"needs the vocabulary of .* is '!' and '#'"):
        logitd.load(tiny_model, **SMALL, draft_model=other)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft_model": "http://127.0.0.1:9"}, "must be a local model"),
        ({"draft_model": "/no/such/model"}, "/no/such/model"),
        ({"draft_model": "any", "draft": False}, "--no-draft contradicts --draft-model"),
    ],
)
def test_refusals_name_their_cause(tiny_model, options, cause):
    with pytest.raises(logitd.LoadError, match=cause):
        logitd.load(tiny_model, **SMALL, **options)


def test_it_drafts_for_the_torch_backend_too(tiny_model, near):
    body, options = {"temperature": 0, "logprobs": None}, {"backend": "torch", "device": "cpu"}
    found, stats = run(tiny_model, body, draft_model=near, **options)
    assert found == run(tiny_model, body, draft=False, **options)[0]
    assert stats["drafts_accepted"] > 10

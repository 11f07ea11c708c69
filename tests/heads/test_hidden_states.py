"""Hidden states and the logit lens, against transformers."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from logitd._interface.service import Route
from tests.backends.family_cases import CASES
from tests.heads.models import DTYPES, EAGER, TEXTS, assert_near, load, refusal
from tests.support.engine import random_ids

HARD = ["llama", "gemma4", "granite", "lfm2", "qwen3.5", "granite4", "qwen4-exp"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda case: CASES[case].write(tmp_path_factory.mktemp(case)))


def reference(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, **EAGER).eval()


def expected_states(model, ids):
    import torch

    with torch.no_grad():
        found = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    return [each[0].numpy() for each in found]


@pytest.mark.parametrize("case", CASES)
def test_each_layer_is_that_of_transformers(case, folder_of):
    ids = random_ids(40).tolist()
    expected = expected_states(reference(folder_of(case)), ids)
    with load(folder_of(case)) as lm:
        (earlier,) = lm.hidden_states(ids, range(len(expected) - 1))
        (last,) = lm.hidden_states(ids)
    assert earlier.dtype == last.dtype == np.float32
    for found, theirs in zip([*earlier, *last], expected, strict=True):
        assert_near(found, theirs.reshape(found.shape), 1e-4 * max(1, np.abs(theirs).max()))


def test_texts_layers_and_pools(tiny_model):
    model = reference(tiny_model)
    with load(tiny_model) as lm:
        whole = lm.hidden_states(TEXTS, [-1, 0, 1, -2])
        means, lasts = (lm.hidden_states(TEXTS, [-1, 0, 1, -2], pool) for pool in ("mean", "last"))
        for text, states, mean, last in zip(TEXTS, whole, means, lasts, strict=True):
            expected = np.stack(expected_states(model, lm.tokenize(text)))[[-1, 0, 1, -2]]
            assert_near(states, expected)
            assert_near(mean, expected.mean(1))
            assert np.array_equal(last, states[:, -1])
        assert lm.hidden_states([]) == []
        assert np.array_equal(lm.hidden_states(TEXTS[0], 1)[0], whole[0][2:3])


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("case", HARD)
def test_same_bits_in_any_batch_order_and_cache(case, dtype, folder_of, monkeypatch):
    trunk = random_ids(150).tolist()
    paths = [trunk[:kept] + random_ids(9, kept).tolist() for kept in (150, 3, 70, 64, 149, 33)]
    calls = [(layers, pool) for layers in ([0, 1], [-1]) for pool in (None, "mean", "last")]
    with load(folder_of(case), dtype=dtype) as lm:
        alone = [
            [lm.hidden_states(path, *call, cache_salt=f"{call}{path}")[0] for path in paths]
            for call in calls
        ]
        scores = lm.logprobs(trunk)
    with load(folder_of(case), dtype=dtype, threads=3, cache_memory="600kB") as lm:
        monkeypatch.setattr(lm._calls.service.backend, "batch_tokens", 23)
        with ThreadPoolExecutor(7) as pool:
            others = pool.submit(lm.logprobs, trunk)
            crowd = list(pool.map(lambda call: lm.hidden_states(paths[::-1], *call), calls * 2))
        assert others.result().tobytes() == lm.logprobs(trunk).tobytes() == scores.tobytes()
    for expected, found in zip(alone * 2, crowd, strict=True):
        assert [each.tobytes() for each in found[::-1]] == [each.tobytes() for each in expected]


def test_the_last_layer_comes_from_the_cache_and_a_last_token_shares_its_prefix(tiny_model):
    ids = random_ids(100).tolist()
    with load(tiny_model) as lm:

        def computed(*arguments):
            before = lm._calls.service.stats()["tokens_computed"]
            lm.hidden_states(ids, *arguments)
            return lm._calls.service.stats()["tokens_computed"] - before

        assert [computed(), computed(), computed([1], "last"), computed([1])] == [100, 0, 1, 100]


@pytest.mark.parametrize("case", ["llama", "gemma2", "granite", "gpt2", "qwen3.5"])
def test_the_lens_is_the_model_cut_after_that_layer(case, folder_of):
    import torch

    model, ids = reference(folder_of(case)), random_ids(50).tolist()
    norm = getattr(model.base_model, "norm", None) or model.base_model.ln_f
    states = expected_states(model, [0, *ids])
    with load(folder_of(case)) as lm:
        plain = lm.score(ids, prefix_token=0)[0].logprobs
        for layer in 0, 1, -2:
            hook = norm.register_forward_pre_hook(lambda *_, n=layer: torch.tensor(states[n][None]))
            with hook, torch.no_grad():
                rows = model(torch.tensor([[0, *ids]])).logits[0, :-1].log_softmax(-1)
            (found,) = lm.score(ids, prefix_token=0, layer=layer, top_k=1)
            assert_near(found.logprobs, rows[range(50), ids], 1e-3)
            assert found.top_ids[:, 0].tolist() == rows.argmax(-1).tolist()
        for layer in -1, len(states) - 1, None:
            assert (
                lm.score(ids, prefix_token=0, layer=layer)[0].logprobs.tobytes() == plain.tobytes()
            )


@pytest.mark.parametrize("dtype", DTYPES)
def test_lenses_in_one_batch_keep_their_bits(dtype, folder_of):
    layers = [0, 1, None, 2, 1, 0]
    with load(folder_of("qwen3.5"), dtype=dtype) as lm:
        alone = [lm.score(TEXTS, layer=layer)[0].logprobs.tobytes() for layer in layers]
    with load(folder_of("qwen3.5"), dtype=dtype) as lm, ThreadPoolExecutor(6) as pool:
        crowd = list(pool.map(lambda layer: lm.score(TEXTS[::-1], layer=layer), layers))
    assert [each[3].logprobs.tobytes() for each in crowd] == alone
    assert len(set(alone)) == 4


def test_the_lens_in_a_table_and_in_a_request(cli, tiny_model, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"text": TEXTS[0]}))
    assert cli("score", "in.jsonl", "--layer", 1, "--by", "token", "-o", "out.jsonl").status == 0
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    with load(tiny_model) as lm:
        expected = lm.score(TEXTS[0], layer=1)[0].logprobs
        reply = lm.loglikelihood([0], [lm.tokenize(TEXTS[0])], layer=1)
    assert_near([row["logprob"] for row in rows], expected, 1e-6)
    assert reply.choices[0].token_logprobs == expected.tolist()
    failed = cli("score", "in.jsonl", "--layer", 3)
    assert failed.status == 2
    assert "run from 0 to 2" in failed.err


def test_refusals_name_the_cause(tiny_model, folder_of):
    with load(tiny_model, max_entries=1000) as lm:
        assert refusal(lm.hidden_states, "a", [3]).param == "layers"
        assert refusal(lm.hidden_states, "a", []).param == "layers"
        assert refusal(lm.hidden_states, "a", pool="max").param == "pool"
        assert refusal(lm.score, "a", layer=-4).param == "layer"
        assert refusal(lm.score, "a", layer=1.0).param == "layer"
        assert "texts[1] should not be empty" in refusal(lm.hidden_states, ["a", ""]).message
        assert refusal(lm.hidden_states, ["a", "b " * 600]).code == "context_length_exceeded"
        assert len(lm.hidden_states(TEXTS[0], [0, 1, 2])[0].ravel()) > 1000
        body = {"input": TEXTS[0], "layers": [0, 1, 2]}
        error = refusal(lm._calls.service.submit, Route.HIDDEN_STATES, body)
        assert error.code == "too_many_entries"
    with load(folder_of("qwen4-exp")) as lm:
        assert "narrower" in refusal(lm.hidden_states, "a", [0, -1]).message


def test_torch_gives_the_last_layer_and_names_the_backend_for_others(tiny_model):
    with load(tiny_model) as cpu, load(tiny_model, backend="torch", device="cpu") as lm:
        for found, expected in zip(lm.hidden_states(TEXTS), cpu.hidden_states(TEXTS), strict=True):
            assert_near(found, expected)
        assert "--backend cpu" in refusal(lm.hidden_states, "a", [1]).message
        assert "--backend cpu" in refusal(lm.score, "a", layer=1).message

"""What the head reads from a whole distribution: entropy, variance, ranks and masses."""

import functools

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from logitd import _native
from logitd._backends.base import Segment
from logitd._backends.readouts import (
    Divergences,
    HiddenStates,
    Measurements,
    Measures,
    Summary,
    TokenLogits,
    WholeRows,
)
from logitd._backends.select import open_backend
from logitd._backends.torch.readouts import log_sum_exps, measure
from logitd._engine.job import Scores, WholeRowSink
from logitd._engine.jobs.group import Group
from logitd._engine.jobs.score import ScoreJob
from logitd._interface.service import Passage
from logitd._interface.steps import finish
from logitd._models.loading.checkpoint import Checkpoint
from logitd._scoring.texts import score_passages
from logitd._scoring.windows import Windows
from tests.backends.family_cases import CASES
from tests.lora.support import write_adapter
from tests.serving.helpers import load, refusal, serve
from tests.support.engine import (
    bits,
    cpu_backend,
    hidden_states,
    ids,
    random_ids,
    running_engine,
    score,
)
from tests.support.reference import GPT2
from tests.support.tiny import VOCAB_SIZE, write_llama

MEASURES = Measures(ids([7, 0, 399]), [np.arange(0, 400, 3, dtype=np.int32), ids([5]), ids([])])
TEXT = random_ids(120)


@functools.lru_cache(1)
def exact_model(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64).eval()


def exact_rows(model, tokens):
    with torch.inference_mode():
        logits = exact_model(str(model))(torch.tensor(tokens[None]).long()).logits[0]
        return logits.double().log_softmax(-1).numpy()


def assert_measures(scores, rows, tokens, measures=MEASURES, tolerance=1e-4):
    """Row i is the true distribution in the place of `tokens[i]`."""
    close = functools.partial(np.testing.assert_allclose, atol=tolerance, rtol=tolerance / 10)
    weights, finite = np.exp(rows), np.nan_to_num(rows, neginf=0)
    mean = (weights * finite).sum(1)
    own = rows[np.arange(len(rows)), tokens]
    close(scores.logprobs, own)
    close(scores.entropy, -mean)
    close(scores.variance, (weights * (finite - mean[:, None]) ** 2).sum(1))
    close(scores.id_logprobs, rows[:, measures.ids])
    masses = [np.logaddexp.reduce(rows[:, members], axis=1) for members in measures.sets]
    close(scores.log_masses, np.transpose(masses))
    assert ((rows > own[:, None] + tolerance).sum(1) < scores.rank).all()
    assert ((rows >= own[:, None] - tolerance).sum(1) >= scores.rank).all()


@pytest.fixture(scope="module", params=["cpu", "torch"])
def service(request, tiny_model):
    with serve(tiny_model, backend=request.param) as service:
        yield service


def test_requests_that_share_a_batch_each_get_their_own_measures(service, tiny_model):
    other = Measures(ids([1]), [ids([8, 9])])
    asked = [(TEXT, MEASURES, 0), (TEXT[::-1].copy(), other, 2), (TEXT[3:], other, 30)]
    calls = [service.score([Passage(text, 1)] * 2, k, None, what) for text, what, k in asked]
    for (text, what, k), call in zip(asked, calls, strict=True):
        rows = exact_rows(tiny_model, text)[:-1]
        for scores in call.result():
            assert_measures(scores, rows, text[1:], what)
            np.testing.assert_allclose(scores.top_logprobs, -np.sort(-rows)[:, :k], atol=1e-4)


def test_whole_rows(service, tiny_model):
    rows = np.zeros((len(TEXT) - 1, VOCAB_SIZE), np.float32)

    def write(first, part):
        rows[first : first + len(part)] = part

    service.score([Passage(TEXT, 1)], 0, WholeRowSink(write=write)).result()
    np.testing.assert_allclose(rows, exact_rows(tiny_model, TEXT)[:-1], atol=1e-4)


@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_one_read_fills_each_readout_at_its_own_slots(name, tiny_model):
    backend = open_backend(Checkpoint.resolve(tiny_model), backend=name)
    tokens = random_ids(280)
    slots = np.arange(280, dtype=np.int32)[::-1].copy()
    backend.allocate(280)
    backend.forward([Segment(tokens[:140], slots[:140], 0), Segment(tokens[140:], slots[140:], 0)])
    exact = np.concatenate([exact_rows(tiny_model, half) for half in np.split(tokens, 2)])
    states = hidden_states(backend, slots, backend.hidden_size)

    class Uniform:
        def logits(self, states):
            return np.zeros((len(states), VOCAB_SIZE), np.float32)

    # They overlap, and cross the blocks in which each backend runs the head.
    summary, whole = Summary.empty(280, 3), WholeRows(backend.empty_rows(180))
    measured = Measurements.empty(tokens[:190], MEASURES)
    own = TokenLogits(tokens[:30], np.empty(30, np.float32))
    apart = Divergences(np.empty(200, np.float32), Uniform(), states[:200])
    last = HiddenStates(np.empty_like(states[250:]))
    placed = [(0, summary), (90, whole), (80, measured), (240, own), (70, apart), (250, last)]
    backend.read(slots, placed)

    close = functools.partial(np.testing.assert_allclose, atol=1e-4)
    close(summary.top_logprobs, -np.sort(-exact)[:, :3])
    close(whole.logprobs, exact[90:270])
    assert_measures(measured, exact[80:270], tokens[:190])
    close(own.logits - summary.log_sum_exp[240:270], exact[range(240, 270), tokens[:30]])
    close(apart.nats, -np.log(VOCAB_SIZE) - exact[70:270].mean(1))
    assert np.array_equal(last.states, states[250:])


def test_a_readout_that_does_not_fit_is_refused(tiny_model):
    backend, slots = cpu_backend(tiny_model), np.arange(4, dtype=np.int32)
    backend.allocate(4)
    for first, readout, cause in [
        (1, Summary.empty(4, 1), "more rows than"),
        (0, WholeRows(np.empty((4, VOCAB_SIZE - 1), np.float32)), "wrong shape"),
        (0, TokenLogits(ids([VOCAB_SIZE]), np.empty(1, np.float32)), "no such token"),
    ]:
        with pytest.raises(ValueError, match=cause):
            backend.read(slots, [(first, readout)])


def test_across_windows(service, tiny_model):
    scores = finish(score_passages(service, Windows(16, 9).over(TEXT[:35]), 0, MEASURES))
    spans = [(0, 16, 16), (9, 25, 9), (18, 34, 9)]
    rows = [exact_rows(tiny_model, TEXT[begin:end])[-count:] for begin, end, count in spans]
    assert_measures(scores, np.concatenate(rows), TEXT[1:35])
    nothing = finish(score_passages(service, Windows(16, 9).over(TEXT[:1]), 0, MEASURES))
    assert bits(Scores.joined([nothing, scores])) == bits(scores)


def test_an_id_outside_the_vocabulary_fails_only_its_request(service):
    bad = Measures(sets=[ids([VOCAB_SIZE])])
    assert refusal(service.score, [Passage(TEXT, 1)], 0, None, bad).status == 400


def measured(engine, paths, k=3):
    found = {}
    jobs = [
        ScoreJob(path, 1, k, functools.partial(found.__setitem__, at), measures=MEASURES)
        for at, path in enumerate(paths)
    ]
    engine.submit(Group(jobs)).result()
    return [found[at] for at in range(len(paths))]


@pytest.mark.parametrize("family", ["gemma2", "qwen3.5"])
def test_capped_and_hybrid_models_give_the_same_bits_however_they_run(family, tmp_path):
    model = CASES[family].write(tmp_path)
    paths = [TEXT[:70], np.append(TEXT[:40], TEXT[:9]), TEXT[5:50]]
    with running_engine(model) as engine:
        alone = [measured(engine, [path])[0] for path in paths]
    assert_measures(alone[0], exact_rows(model, paths[0])[:-1], paths[0][1:], tolerance=1e-3)
    with running_engine(model, threads=3, batch_tokens=13, slots=80, states=3) as engine:
        plain = score(engine, paths)
        for _ in range(2):
            assert list(map(bits, measured(engine, paths))) == list(map(bits, alone))
        assert list(map(bits, score(engine, paths))) == list(map(bits, plain))
    assert [bits(scores[:3]) for scores in alone] == list(map(bits, plain))


def test_an_adapter_is_measured_by_its_own_distribution(tiny_model, tmp_path):
    body = {"prompt": TEXT[:9].tolist(), "echo": True, "max_tokens": 0, "measures": ["entropy"]}
    with load(tiny_model, adapter={"tuned": write_adapter(tmp_path, tiny_model)}) as lm:
        base, tuned = (
            lm.complete(**body, model=name, logprobs=VOCAB_SIZE).choices[0].logprobs
            for name in (None, "tuned")
        )
    rows = np.array([list(top.values()) for top in tuned.top_logprobs[1:]])
    np.testing.assert_allclose(tuned.entropy[1:], -(np.exp(rows) * rows).sum(1), atol=1e-5)
    assert tuned.entropy != base.entropy


def with_head(folder, rows, value, **config):
    model = write_llama(folder, **config)
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"][rows] = value
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    return model


def test_a_model_that_overflows_is_an_error_and_no_number(tmp_path):
    with serve(with_head(tmp_path, 5, np.inf), backend="cpu") as service:
        call = service.score([Passage(TEXT, 1)], 0, None, MEASURES)
        assert refusal(call.result).code == "non_finite_logits"


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_tied_ranks_follow_the_top_tokens_in_a_padded_vocabulary(backend, tmp_path):
    model = with_head(tmp_path, slice(0, None, 2), 0, vocab_size=VOCAB_SIZE + 13)
    with serve(model, backend=backend) as service:
        (scores,) = service.score([Passage(TEXT, 1)], VOCAB_SIZE + 13, None, MEASURES).result()
    assert scores.top_ids[np.arange(len(TEXT) - 1), scores.rank - 1].tolist() == TEXT[1:].tolist()
    assert_measures(scores, exact_rows(model, TEXT)[:-1], TEXT[1:])


@pytest.mark.parametrize("spread", [0, 0.01, 3, 300])
def test_flat_sharp_and_impossible_logits(spread):
    logits = torch.from_numpy(np.random.default_rng(0).normal(40, spread, (4, 50_003))).float()
    logits[1, ::3], logits[2, 1:] = -torch.inf, -torch.inf
    rows, tokens = logits.double().log_softmax(-1).numpy(), ids([9, 9, 0, 50_002])
    measure(logits, log_sum_exps(logits), scores := Measurements.empty(tokens, MEASURES))
    assert_measures(scores, rows, tokens, tolerance=1e-5)
    entropy, variance = np.transpose([_native.moments(row) for row in rows.astype(np.float32)])
    assert_measures(
        scores._replace(entropy=entropy, variance=variance), rows, tokens, tolerance=1e-5
    )


@pytest.mark.slow
def test_gpt2_agrees_with_float64():
    with serve(GPT2, backend="cpu", cache_memory="64MB") as service:
        text = next(service.encode(["Zoë's  café 🦜 opens   at nine, or so."])).tokens.ids
        (scores,) = service.score([Passage(text, 1)], 0, None, MEASURES).result()
    assert_measures(scores, exact_rows(GPT2, text)[:-1], text[1:], tolerance=1e-3)
    exact_model.cache_clear()

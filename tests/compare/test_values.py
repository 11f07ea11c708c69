"""The figures, against transformers in float64."""

import functools
import gc
import tracemalloc
import weakref
from contextlib import closing

import numpy as np
import pytest
from tokenizers import Tokenizer

import logitd
from logitd._backends.base import Segment
from logitd._batch.compare.departures import Departures
from logitd._batch.compare.kl import Mean, Quantiles
from logitd._batch.compare.works import Compared, Recorded
from logitd._batch.spool import Spool
from logitd._engine.job import Scores
from logitd._interface.texts import MaskedTokens
from logitd._scoring import texts as scorer
from tests.backends.family_cases import CASES
from tests.compare.support import SMALL, divergence, edited, with_noise
from tests.gguf.tiny import convert
from tests.support.engine import cpu_backend, hidden_states, random_ids, read
from tests.support.tiny import CORPUS, VOCAB_SIZE, write_llama

# Two start alike and one is repeated, so that some tokens come from the cache.
TEXTS = [CORPUS[:700], "", CORPUS[:90] + "né 🙂", "a", CORPUS[500:], "a"]


@functools.cache
def in_float64(model):
    import torch
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float64, "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(model, **options).requires_grad_(False)


@functools.cache
def true_logits(model, text, window, stride):
    """The text's ids, and the logits in each one's place."""
    import torch

    ids = [0, *Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids]
    rows = []
    for end in [*range(window, len(ids) - 1, stride), len(ids) - 1]:
        logits = in_float64(model)(torch.tensor([ids[max(end - window, 0) : end]])).logits[0]
        rows += list(logits.numpy()[len(rows) - end :])
    return ids[1:], np.array(rows)


def check(found, reference, candidate, window, stride):
    ids, ours, theirs, runs = [], [], [], []
    for text in filter(None, TEXTS):
        tokens, logits = true_logits(reference, text, window, stride)
        ids += tokens
        ours.append(logits)
        theirs.append(true_logits(candidate, text, window, stride)[1])
        runs += np.split(divergence(logits, theirs[-1]), range(window, len(tokens), window))
    ours, theirs, kl = map(np.concatenate, (ours, theirs, runs))
    residuals = np.array([(run - kl.mean()).sum() for run in runs])
    expected = {
        "mean": kl.mean(),
        "stderr": np.sqrt(len(runs) * residuals.var(ddof=1)) / len(kl),
        "median": np.median(kl),
        "p99": np.quantile(kl, 0.99),
        "max": kl.max(),
    }
    assert found.kl.mean == pytest.approx(expected["mean"], rel=1e-3, abs=0)
    # One token's KL of 1e-7 is made of differences only 1000 times the logits' own rounding.
    assert found.kl.model_dump() == pytest.approx(expected, rel=1e-3 if kl.mean() > 1e-5 else 1e-2)
    losses = [divergence(np.where(np.eye(VOCAB_SIZE)[ids], 0, -np.inf), x) for x in (ours, theirs)]
    assert found.perplexity == pytest.approx(np.exp(losses[1].mean()), rel=1e-5)
    assert found.perplexity_ratio == pytest.approx(np.exp(np.diff(losses, axis=0).mean()), rel=1e-5)
    assert found.top_agreement == np.mean(ours.argmax(1) == theirs.argmax(1))
    assert (found.tokens, found.bytes) == (
        len(kl),
        (candidate / "model.safetensors").stat().st_size,
    )


def assert_exactly_the_same(found):
    assert set(found.kl.model_dump().values()) == {0}
    assert (found.perplexity_ratio, found.top_agreement) == (1, 1)


@pytest.mark.parametrize(("backend", "stride"), [("cpu", 64), ("cpu", 24), ("torch", 24)])
def test_figures_are_those_of_float64(tiny_model, near, far, backend, stride, monkeypatch):
    monkeypatch.setattr(scorer, "_PART_BYTES", 5000)
    options = SMALL | {"backend": backend, "window": 64, "stride": stride}
    found = logitd.compare(tiny_model, [near, far, tiny_model], iter(TEXTS), **options)
    check(found.candidates[0], tiny_model, near, 64, stride)
    check(found.candidates[1], tiny_model, far, 64, stride)
    assert_exactly_the_same(found.candidates[2])
    assert 0 < found.candidates[0].kl.mean < 1e-6 < 0.05 < found.candidates[1].kl.mean


def test_models_may_differ_in_shape_and_backend(tiny_model, tmp_path):
    # The cpu backend has no Mish, so `auto` gives this one to torch.
    other = write_llama(tmp_path, seed=1, hidden_size=32, hidden_act="mish")
    with pytest.raises(logitd.LoadError, match="mish"):
        logitd.load(other, **SMALL)
    for pair in (tiny_model, other), (other, tiny_model):
        found = logitd.compare(*pair, TEXTS, **SMALL | {"backend": "auto"}, window=64)
        check(found.candidates[0], *pair, 64, 64)


@pytest.mark.parametrize(
    ("family", "backend"), [("gemma2", "cpu"), ("gemma2", "torch"), ("qwen3.5", "cpu")]
)
def test_a_capped_head_and_recurrent_layers(family, backend, tmp_path):
    reference = CASES[family].write(tmp_path / "reference")
    candidate = with_noise(reference, tmp_path / "candidate", 0.03)
    options = SMALL | {"backend": backend, "window": 64}
    found = logitd.compare(reference, [candidate, reference], TEXTS, **options)
    check(found.candidates[0], reference, candidate, 64, 64)
    assert_exactly_the_same(found.candidates[1])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_heads_may_differ_in_their_padding(backend, tiny_model, tmp_path):
    padded = write_llama(tmp_path, seed=1, vocab_size=VOCAB_SIZE + 28)
    short, long = (true_logits(model, CORPUS[:150], 512, 512)[1] for model in (tiny_model, padded))
    absent = np.pad(short, [(0, 0), (0, 28)], constant_values=-np.inf)
    for pair, logits in [
        ((tiny_model, padded), (absent, long)),
        ((padded, tiny_model), (long[:, :VOCAB_SIZE], short)),
    ]:
        found = logitd.compare(*pair, CORPUS[:150], **SMALL | {"backend": backend})
        assert found.candidates[0].kl.mean == pytest.approx(divergence(*logits).mean(), rel=1e-4)


def test_a_gguf_file_is_a_reference_or_a_candidate(tiny_model, far, tmp_path):
    file = convert(tiny_model, tmp_path / "tiny.gguf")
    found = logitd.compare(file, [tiny_model, far], TEXTS, **SMALL, window=64)
    assert found.reference_bytes == file.stat().st_size
    assert_exactly_the_same(found.candidates[0])
    check(found.candidates[1], tiny_model, far, 64, 64)
    assert_exactly_the_same(logitd.compare(tiny_model, file, TEXTS, **SMALL).candidates[0])


def test_the_bits_depend_on_neither_threads_nor_cache(tiny_model, far):
    run = functools.partial(logitd.compare, tiny_model, far, TEXTS, window=64)
    assert run(**SMALL) == run(**SMALL | {"threads": 3, "cache_memory": 90_000})
    with logitd.load(far, **SMALL) as lm:
        alone = logitd.compare(tiny_model, far, CORPUS, **SMALL, window=64, prefix_token=7)
        assert alone.candidates[0].perplexity == lm.perplexity(CORPUS, 64, None, 7).perplexity


class Given:
    """A head whose hidden states are its logits."""

    def logits(self, hidden_states):
        return hidden_states


@pytest.mark.parametrize(("noise", "offset"), [(1e-4, 0), (0.3, 0), (0.3, 1000), (40, 0)])
def test_each_row_is_right_on_both_backends(tiny_model, noise, offset):
    import torch

    from logitd._backends.readouts import Divergences
    from logitd._backends.torch.readouts import divergence as on_torch

    backend, slots = cpu_backend(tiny_model), np.arange(100, dtype=np.int32)
    backend.allocate(100)
    backend.forward([Segment(random_ids(100), slots, 0)])
    states = hidden_states(backend, slots, backend.hidden_size)
    logits = backend.detach_head().logits(states)
    moves = np.random.default_rng(0).normal(offset, noise, logits.shape)
    reference = (logits + moves).astype(np.float32)
    reference[::3, 5:9] = -np.inf
    expected = pytest.approx(divergence(reference, logits), rel=1e-3, abs=0)
    nats = np.empty(100, np.float32)
    assert read(backend, slots, Divergences(nats, Given(), reference)).nats == expected
    assert on_torch(torch.tensor(reference), torch.tensor(logits)) == expected


@pytest.mark.parametrize("tied", [False, True])
def test_a_torch_head_keeps_no_other_weights(tmp_path, tied):
    from logitd._backends.select import open_backend
    from logitd._models.loading.checkpoint import Checkpoint

    model = write_llama(tmp_path, tie_word_embeddings=tied)
    backend = open_backend(Checkpoint.resolve(model), backend="torch")
    network = backend._network
    if tied:
        network.model.lm_head.weight = network.model.get_input_embeddings().weight
    head = backend.detach_head()
    backend.close()
    assert sum(weight.numel() for weight in network.model.parameters()) == VOCAB_SIZE * 48
    states = np.eye(48, dtype=np.float32)
    assert (head.logits(states) == network.model.lm_head.weight.detach().cpu().numpy().T).all()


def test_one_model_is_loaded_at_a_time(tiny_model, near, far, monkeypatch):
    from logitd._serving import catalog

    opened, open_backend = [], catalog.open_backend

    def open_alone(*arguments, **options):
        assert [each() for each in opened] == [None] * len(opened)
        backend = open_backend(*arguments, **options)
        opened.append(weakref.ref(backend))
        return backend

    monkeypatch.setattr(catalog, "open_backend", open_alone)
    logitd.compare(tiny_model, [near, far], "the sea", **SMALL)
    assert len(opened) == 3


def test_a_long_text_costs_far_less_memory_than_its_hidden_states(tmp_path):
    model = write_llama(tmp_path, hidden_size=256, num_hidden_layers=1)

    def run(copies):
        gc.collect()
        tracemalloc.start()
        try:
            tokens = logitd.compare(model, model, CORPUS * copies, **SMALL, window=32).tokens
            return np.array([tracemalloc.get_traced_memory()[1], tokens])
        finally:
            tracemalloc.stop()

    short = run(2)
    memory, tokens = run(20) - short
    assert memory / tokens < 256


@pytest.mark.parametrize("count", [1, 2, 50_000])
def test_quantiles_are_exact(count):
    random = np.random.default_rng(count)
    values = np.exp(random.normal(-8, 6, count)).astype(np.float32)
    values[1::4] = random.choice([0, 1e-3, 1.000001e-3], len(values[1::4]))
    shares = [0, 0.01, 0.25, 0.5, 0.7, 0.99, 1]
    with closing(Spool()) as spool:
        quantiles = Quantiles(spool)
        for part in np.array_split(values, 7):
            quantiles.add(part)
        found = list(quantiles.at(shares).values())
    assert found == pytest.approx(np.quantile(values.astype(float), shares), rel=1e-12, abs=0)


def test_the_passages_hold_the_highest_kl_of_all_documents_and_do_not_overlap():
    departures = Departures([b"a", b"\xc3", b"\xa9"])
    for name, peaks in enumerate([{5: 1, 100: 9, 102: 8.5, 114: 7}, {0: 2, 70: 8, 199: 3, 140: 4}]):
        kl, ids = np.zeros(200, np.float32), np.zeros(201, np.int32)
        kl[list(peaks)] = list(peaks.values())
        ids[1:][69:71] = 1, 2
        scores = Scores(kl, ids[1:, None], kl[:, None])
        recorded = Recorded({}, MaskedTokens.after(1, ids), scores, None, 0)
        departures.add(Compared(recorded, scores, None, kl, 0), name)
    found = [(e.document, e.start, e.start + e.peak, len(e.kl)) for e in departures.greatest]
    # The first would start at 70, in the middle of a character.
    assert found == [
        (0, 71, 100, 42),
        (1, 40, 70, 43),
        (0, 113, 114, 14),
        (1, 110, 140, 43),
        (1, 169, 199, 31),
    ]


def test_tokens_that_move_together_count_as_one():
    levels = np.random.default_rng(0).random(40, np.float32)
    mean = Mean(window=100)
    mean.add(levels.repeat(100))
    assert mean.stderr == pytest.approx(levels.std(ddof=1) / np.sqrt(40))


def test_too_little_text_gives_none(tiny_model, far):
    (empty,) = logitd.compare(tiny_model, far, [""], **SMALL).candidates
    assert {*empty.kl.model_dump().values(), empty.perplexity_ratio, empty.top_agreement} == {None}
    other, same = logitd.compare(tiny_model, [far, tiny_model], "the sea", **SMALL).candidates
    assert other.kl.stderr is None
    assert_exactly_the_same(same)


@pytest.mark.parametrize("texts", [["a", None], ["a", b"b"], ["a", "\ud800"]])
def test_a_bad_text_is_named(tiny_model, texts):
    with pytest.raises(logitd.RequestError, match=r"texts\[1\]"):
        logitd.compare(tiny_model, tiny_model, texts, **SMALL)


def test_a_damaged_candidate_is_named(tiny_model, tmp_path):
    broken = edited(tiny_model, tmp_path / "broken", lambda _, x: x * np.nan)
    with pytest.raises(logitd.RequestError, match=r"broken, texts\[0\].*not finite"):
        logitd.compare(tiny_model, broken, "a", **SMALL)


def test_a_dtype_is_measured_on_the_reference_or_on_the_candidates(tiny_model, far):
    def logprobs(model, dtype):
        with logitd.load(model, dtype=dtype, **SMALL) as lm:
            return lm.logprobs([0, *lm.tokenize(CORPUS[:200])][:-1])

    exact = logprobs(tiny_model, "float32")
    for models, dtypes in ([], ["int8", "int16"]), ([far], ["int8"]):
        found = logitd.compare(tiny_model, models, CORPUS[:200], against_dtype=dtypes, **SMALL)
        (model,) = models or [tiny_model]
        assert [each.model for each in found.candidates] == [f"{model} in {d}" for d in dtypes]
        for each, dtype in zip(found.candidates, dtypes, strict=True):
            expected = divergence(exact, logprobs(model, dtype)).mean()
            assert each.kl.mean == pytest.approx(expected, rel=0.01)


def test_an_unknown_dtype_is_refused_before_the_reference_runs():
    with pytest.raises(logitd.LoadError, match=r"--against-dtype must be one of .*not 'int4'"):
        logitd.compare("/no/such/model", [], "a", against_dtype="int4")

"""What the conformance suite's tiny models do not reach: real sizes, and every readout."""

import json

import numpy as np
import pytest

import logitd
from logitd._backends.base import Segment
from logitd._backends.cpu.backend import CpuBackend
from logitd._backends.cuda.backend import CudaBackend
from logitd._backends.readouts import (
    Divergences,
    HiddenStates,
    Measurements,
    Measures,
    Summary,
    TokenLogits,
    WholeRows,
)
from logitd._check.families import CONFIGS, FILLED_IN, SIZES
from logitd._check.random_model import write_random_model
from logitd._models.loading.locate import locate
from logitd._models.source import ModelSource
from tests.backends.test_conformance import each_dtype
from tests.backends.test_family_options import edit_weights
from tests.cuda.stand_in import ORDERS
from tests.support.engine import hidden_states, ids, random_ids
from tests.support.tiny import CORPUS, write_llama

ONE_LAYER = {"num_hidden_layers": 1}
HEADS = ONE_LAYER | {"num_attention_heads": 3, "num_key_value_heads": 1}
# A family, its sizes, and the length of a path.
SHAPES = {
    "more chains and blocks than a block has threads for": (
        "llama",
        ONE_LAYER | {"hidden_size": 40, "intermediate_size": 6500},
        34,
    ),
    "tiles of rows and outputs": ("gpt2", {"n_layer": 1, "n_embd": 132}, 140),
    "wide heads": ("qwen3", HEADS | {"head_dim": 200}, 70),
    "more heads than a norm's block takes": ("qwen3", ONE_LAYER | {"num_attention_heads": 34}, 9),
    "stretches": ("llama", HEADS | {"max_position_embeddings": 2048}, 1030),
    "a window over stretches": ("mistral", HEADS | {"max_position_embeddings": 2048}, 600),
    "experts with many rows": ("mixtral", ONE_LAYER, 230),
    "experts with none": ("mixtral", ONE_LAYER | {"num_local_experts": 140}, 12),
    "long keys of a delta net": ("qwen3.5", {"linear_key_head_dim": 130}, 12),
}


def random_model(folder, family, settings):
    model_type, own = CONFIGS[family]
    write_random_model(
        folder, SIZES | FILLED_IN | {"model_type": model_type} | own | settings, True
    )
    return folder


def both(folder, dtype):
    source = ModelSource(locate(folder, None))
    return CpuBackend(source, 1, dtype=dtype), CudaBackend(source, 0, 1, dtype)


def forking(backend, length):
    """A trunk, and then a step of branches from its end, and one of tips. It gives their slots."""
    trunk, saves = np.arange(length, dtype=np.int32), [(length, 0)] * bool(backend.state_bytes)
    tokens = random_ids(length + 30)
    backend.allocate(length + 30, 4)
    backend.forward([Segment(tokens[trunk], trunk, 0, saves=saves)])
    paths = [ids([*trunk, *range(length + 10 * n, length + 11 * n + 2)]) for n in range(3)]
    kept = [[(len(path) - 1, 1 + n)] * len(saves) for n, path in enumerate(paths)]
    backend.forward(
        [Segment(tokens[p[:-1]], p[:-1], length, 0, 0, k) for p, k in zip(paths, kept, strict=True)]
    )
    backend.forward([Segment(tokens[p], p, len(p) - 1, 0, 1 + n) for n, p in enumerate(paths)])
    return np.unique(np.concatenate(paths))


def assert_same_states(folder, dtype, length):
    expected, found = (
        hidden_states(each, forking(each, length), each.hidden_size) for each in both(folder, dtype)
    )
    assert np.isfinite(expected).all()
    assert found.tobytes() == expected.tobytes()


@each_dtype
@pytest.mark.parametrize("shape", SHAPES)
def test_larger_shapes(shape, dtype, gpu, tmp_path):
    family, settings, length = SHAPES[shape]
    gpu.order = ORDERS.index("shuffled")
    assert_same_states(random_model(tmp_path / "m", family, settings), dtype, length)


@pytest.mark.slow
def test_attention_that_is_too_large_for_one_launch(gpu, tmp_path):
    sizes = {"num_attention_heads": 32, "head_dim": 2, "max_position_embeddings": 2048}
    assert_same_states(random_model(tmp_path / "m", "llama", ONE_LAYER | sizes), "float32", 1500)


@each_dtype
def test_fused_layers_in_several_formats(dtype, gpu, tmp_path):
    def narrow(tensors):
        for name in tensors:
            if "k_proj" in name or "down_proj" in name:
                tensors[name] = tensors[name].astype(np.float16)

    edit_weights(write_llama(tmp_path), narrow)
    assert_same_states(tmp_path, dtype, 40)


def read_everything(backend, slots, reference):
    size, count = backend.vocab_size, len(slots)
    tokens, states = slots * 37 % size, hidden_states(backend, slots[::-1].copy(), 48)
    measures = Measures(ids([3, 1]), [np.arange(0, size, 2, dtype=np.int32), ids([]), ids([5])])
    readouts = [
        (0, Summary.empty(count, 20)),
        *((1, Summary.empty(2, k)) for k in (1, 256, 257, size)),
        (count - 3, WholeRows(backend.empty_rows(3))),
        (0, Measurements.empty(tokens, measures)),
        (2, TokenLogits(tokens[2:], np.empty(count - 2, np.float32))),
        (1, HiddenStates(np.empty((count - 1, 48), np.float32))),
    ]
    backend.read(slots, readouts)
    backend.read(slots, last := [(0, Divergences(np.empty(count, np.float32), reference, states))])
    return [x for _, each in readouts + last for x in each if isinstance(x, np.ndarray)]


@pytest.mark.parametrize(
    ("dtype", "vocabulary", "length"),
    [("float32", 17_003, 2), ("int8", 1001, 3), ("int16", 420, 510)],
)
def test_every_readout(dtype, vocabulary, length, gpu, tmp_path):
    sizes = ONE_LAYER | {"vocab_size": vocabulary, "max_position_embeddings": 1024}
    backends = both(random_model(tmp_path / "m", "gemma2", sizes), dtype)
    expected, found = (
        read_everything(each, forking(each, length), each.detach_head()) for each in backends
    )
    assert [x.tobytes() for x in found] == [x.tobytes() for x in expected]


def test_ties_go_to_the_lower_id(gpu, tmp_path):
    def repeat(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"][np.arange(420) % 3]

    edit_weights(write_llama(tmp_path), repeat)
    with logitd.load(tmp_path, backend="cuda", cache_memory="4MB") as lm:
        (text,) = lm.score([5, 6], top_k=20)
    assert (np.diff(text.top_ids) == 3).all()
    assert (text.top_ids[:, 0] < 3).all()


@each_dtype
def test_an_overflow_fails_only_the_paths_that_see_it(dtype, gpu, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][9] = np.inf

    edit_weights(write_llama(tmp_path), spoil)
    found = []
    for backend in "cpu", "cuda":
        with logitd.load(tmp_path, backend=backend, dtype=dtype, cache_memory="4MB") as lm:
            with pytest.raises(logitd.RequestError) as caught:
                lm.score([[5, 6, 9, 7]])
            found.append((caught.value.code, lm.logprobs([0, 5, 6]).tobytes()))
    assert found[0] == found[1]
    assert found[0][0] == "non_finite_logits"


def test_earlier_layers_and_the_lens(gpu, folder_of):
    def results(backend):
        with logitd.load(folder_of("qwen3.5"), backend=backend, cache_memory="4MB") as lm:
            texts = ["The sea is calm.", "The keeper"]
            scores = [each.logprobs for each in lm.score(texts, layer=1)]
            return [each.tobytes() for each in (*lm.hidden_states(texts, [2, 0, -1]), *scores)]

    assert results("cuda") == results("cpu")


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5-moe", "lfm2"])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_step_never_waits_for_the_host(name, dtype, gpu, folder_of):
    _, backend = both(folder_of(name), dtype)
    backend.allocate(40, 1)
    step = [Segment(random_ids(40), np.arange(40, dtype=np.int32), 0)]
    backend.forward(step)  # It makes room.
    gpu.launches = gpu.bursts = 0
    backend.forward(step)
    assert gpu.launches > 20
    assert gpu.bursts == 1


def test_a_run_that_began_on_a_gpu_resumes_on_a_processor(cli, gpu, tmp_path):
    lines = [json.dumps({"text": text}) + "\n" for text in CORPUS.strip().splitlines()]
    command = "score", "in.jsonl", "--dtype", "int8", "--cache-memory", "4MB", "-o"
    (tmp_path / "in.jsonl").write_text("".join(lines[:3]))
    assert cli(*command, "mixed.jsonl", "--backend", "cuda").status == 0
    assert gpu.launches > 0
    (tmp_path / "in.jsonl").write_text("".join(lines))
    assert cli(*command, "mixed.jsonl", "--backend", "cpu", "--resume").status == 0
    assert cli(*command, "plain.jsonl", "--backend", "cpu").status == 0
    assert (tmp_path / "mixed.jsonl").read_text() == (tmp_path / "plain.jsonl").read_text()


def test_fingerprints_and_comparisons_are_those_of_cpu(gpu, tiny_model):
    def results(backend):
        options = {"backend": backend, "cache_memory": "4MB"}
        with logitd.load(tiny_model, **options) as lm:
            fingerprint = lm.complete("a", max_tokens=1).system_fingerprint
        return fingerprint, logitd.compare(
            tiny_model, [], CORPUS[:99], against_dtype="int8", **options
        )

    assert results("cuda") == results("cpu")

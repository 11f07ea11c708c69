"""Products and attention in int8 and int16, against their definition and against doubles."""

import hashlib

import numpy as np
import pytest
from scipy.special import softmax

from logitd import _native
from logitd._backends.base import Segment
from logitd._models.tensors import block_size
from logitd._native import Dtype, MatrixRef, Projection, View
from tests.backends import integer_definition as definition
from tests.backends.test_quantised import PINNED as FORMATS
from tests.backends.test_quantised import (
    assert_near_doubles,
    each_format,
    inputs,
    matrix_of,
    multiply,
    random_blocks,
    read_rows,
    widen,
)
from tests.support.engine import hidden_states

each_dtype = pytest.mark.parametrize("dtype", ["int8", "int16"])
# Of a product, over the norms of its two sides and the root of their length.
ERRORS = {"int8": 0.05, "int16": 8e-4}


def times(x, weights, dtype, format="F32", threads=1):
    return multiply(x, Projection([matrix_of(weights, format, dtype)]), threads)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_near(found, x, weights, dtype):
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weights, axis=1))
    bound = ERRORS[dtype] * sizes / min(x.shape[1], 256) ** 0.5
    assert (np.abs(found - x @ weights.T) <= bound).all()


@each_dtype
@pytest.mark.parametrize("depth", [1, 33, 96, 256, 257, 576, 1000])
def test_a_product_has_the_bits_of_its_definition_for_any_number_of_rows(dtype, depth):
    x, weights = normal(101, depth), normal(83, depth, seed=1)
    expected = definition.product(x, weights, dtype)
    assert_near(expected, x, weights, dtype)
    for rows in 1, 2, 5, 7, 101:
        assert np.array_equal(times(x[:rows], weights, dtype, threads=2), expected[:rows])


@each_dtype
def test_weights_are_rounded_alike_from_any_float_format_and_layout(dtype):
    x, weights = normal(3, 300), np.round(normal(20, 300, seed=1) * 16) / 16
    expected = times(x, weights, dtype)
    halves = (weights.view(np.uint32) >> 16).astype(np.uint16)
    for format, stored in ("F32", weights), ("F16", weights.astype(np.float16)), ("BF16", halves):
        for laid_out in stored, np.asfortranarray(stored):
            assert np.array_equal(times(x, laid_out, dtype, format), expected)


@each_dtype
def test_an_embedding_is_read_back_from_its_integers(dtype):
    weights = normal(20, 300)
    errors = read_rows(matrix_of(weights, "F32", dtype), weights.shape) - weights
    assert ERRORS[dtype] / 20 < errors.std() < ERRORS[dtype] / 5


@each_dtype
@each_format
def test_a_file_keeps_its_codes(dtype, format):
    blocks, x = random_blocks(format), inputs(23)
    weights, found = widen(blocks, format), times(x, blocks, dtype, format)
    assert_near_doubles(found, definition.as_a_file_takes(x, dtype, block_size(format)[0]), weights)
    assert np.array_equal(read_rows(matrix_of(blocks, format, dtype), weights.shape), weights)
    for rows in 1, 2, 4, 6:
        assert np.array_equal(times(x[:rows], blocks, dtype, format, 2), found[:rows])


@each_dtype
def test_the_largest_sums_do_not_overflow(dtype):
    """A row times itself, where it is flat before the rotation, after it, or all in one place."""
    signs = np.sign(normal(1, 512))
    rows = np.vstack([np.ones((1, 512)), signs, -signs, np.eye(512)[:2], np.eye(512)[:2].sum(0)])
    rows = np.vstack([rows, np.zeros(512)]).astype(np.float32)
    for size in 1, 1e12, 1e-12:
        found = times(rows * size, rows * size, dtype) / size**2
        np.testing.assert_allclose(found, rows @ rows.T, rtol=0.01, atol=0.5)


@each_dtype
def test_an_outlier_costs_only_its_own_block(dtype):
    x, weights = normal(4, 512), normal(20, 512, seed=1)
    x[:, 7], weights[:, :256] = 1e20, 0
    assert_near(times(x, weights, dtype), x[:, 256:], weights[:, 256:], dtype)


@each_dtype
@pytest.mark.parametrize("format", ["F32", "Q8_0", "Q4_K", "Q6_K"])
def test_zeros_stay_zeros_and_what_cannot_be_rounded_shows_in_its_own_row(dtype, format):
    weights = normal(20, 512) if format == "F32" else random_blocks(format, 20, 512)
    x = normal(8, 512)
    x[0], x[1] = 0, 1e-40
    x[2:6, 300] = np.inf, -np.inf, np.nan, 3e38
    found = times(x, weights, dtype, format)
    assert not found[:2].any()
    assert np.isnan(found[2:6]).all()
    assert np.array_equal(found[6:], times(x[6:], weights, dtype, format))


@each_dtype
def test_a_weight_that_is_not_finite_shows_in_its_own_output(dtype):
    weights = normal(20, 300)
    weights[3, 299], weights[9, 0] = np.inf, np.nan
    assert np.flatnonzero(np.isnan(times(normal(1, 300), weights, dtype))).tolist() == [3, 9]


def attend(queries, keys, values, steps, *, window=0, cap=0, sinks=(), threads=1):
    """Each row's result for one head, on a cache of int16. Rows run up to each of the `steps`."""
    (rows, size), table = keys.shape, np.hstack([queries, keys, values])
    q, k, v = (View(0, part * size, size) for part in range(3))
    operations = [
        _native.Embed(MatrixRef(0, rows, 3 * size), False, 1, View(0, 0, 3 * size)),
        _native.Attention(0, q, k, v, None, 0.3, window, cap, list(sinks), out := View(1, 0, size)),
    ]
    heads, head = [_native.Heads(1, 1, size)], MatrixRef(1, rows, size)
    graph = _native.Graph([3 * size, size], heads, operations, out, head, 0)
    weights = [Projection([matrix_of(each, "F32")]) for each in (table, keys)]
    numerics = _native.Numerics(Dtype.float32, Dtype.int16)
    network = _native.Network(graph, weights, [], numerics, _native.Pool(threads))
    network.allocate(rows, 0)
    ids = np.arange(rows, dtype=np.int32)
    for start, end in zip([0, *steps], [*steps, rows], strict=True):
        network.forward([Segment(ids[:end], ids[:end], start)])
    return hidden_states(network, ids, size)


def in_doubles(queries, keys, values, window=0, cap=0, sinks=()):
    scores = 0.3 * queries.astype(np.float64) @ keys.T
    scores = cap * np.tanh(scores / cap) if cap else scores
    ages = np.subtract.outer(*[np.arange(len(keys))] * 2)
    scores[(ages < 0) | (ages >= (window or len(keys)))] = -np.inf
    scores = np.hstack([scores, np.tile(sinks, (len(keys), 1))])
    return softmax(scores, 1)[:, : len(keys)] @ values


@pytest.mark.parametrize("size", [7, 64])
def test_attention_has_the_bits_of_its_definition_in_prefill_and_in_decoding(size):
    queries, keys, values = normal(3, 1100, size)
    codes, scales = definition.rounded(keys[1100 * np.arange(3, 32, 2) // 32], 32767, by_norm=True)
    centred = keys - sum(codes.astype(np.float32) * scales) / np.float32(15)
    found = attend(queries, keys, values, [])
    for row in 0, 1, 63, 64, 200, 511, 512, 1099:
        seen = slice(row + 1)
        expected = definition.attention(queries[row], centred[seen], values[seen], 0.3)
        assert np.array_equal(found[row], expected)
    steps = [*range(1, 70), *range(500, 520, 3), *range(1090, 1100)]
    assert np.array_equal(attend(queries, keys, values, steps, threads=2), found)


@pytest.mark.parametrize("more", [{}, {"window": 70}, {"cap": 2}, {"sinks": [3], "window": 5}])
def test_attention_is_near_that_in_doubles(more):
    queries, keys, values = normal(3, 600, 24)
    values[::9] *= 1e-6
    found = attend(queries, keys + 1, values, [100, 101], **more)
    np.testing.assert_allclose(found, in_doubles(queries, keys + 1, values, **more), atol=1e-3)


def test_a_large_part_that_all_keys_share_costs_nothing():
    queries, keys, values = normal(3, 200, 64)
    keys += 300 * np.sign(normal(64))
    found = attend(queries, keys, values, [])
    np.testing.assert_allclose(found, in_doubles(queries, keys, values), atol=2e-3)


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("steps", [[], range(1, 90)])
def test_what_is_not_finite_shows_in_the_rows_that_see_it(part, steps):
    parts = normal(3, 90, 16)
    parts[:, :4] = 0
    parts[part, 70, 3] = np.inf
    found = attend(*parts, steps, window=10)
    assert not found[:4].any()
    assert np.flatnonzero(np.isnan(found).any(1)).tolist() == list(range(70, 80 if part else 71))


def hash_on_every_format(dtype):
    found = [times(inputs(7), random_blocks(format), dtype, format) for format in FORMATS]
    return hashlib.sha256(np.stack(found).tobytes()).hexdigest()[:12]


@pytest.mark.parametrize(("dtype", "pinned"), [("int8", "4d55db5d91ff"), ("int16", "3a09a5136b89")])
def test_products_with_a_files_codes_have_pinned_bits(dtype, pinned):
    """See docs/kernels.md before you change one."""
    assert hash_on_every_format(dtype) == pinned

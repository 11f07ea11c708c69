"""Block formats on the cpu backend, against the weights that the `gguf` package widens them to."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import logitd
from logitd import _native
from logitd._backends.base import Segment
from logitd._backends.cpu.packing import is_kept, native_format, pack
from logitd._models.graph import MatrixSpec
from logitd._models.tensors import SCALED_FORMATS, STORAGE, Tensor, block_size
from logitd._models.weights import Linear
from logitd._native import Projection, View
from tests.backends.family_cases import CASES
from tests.lora.support import ECHO, OPTIONS, logprobs_in
from tests.support.engine import hidden_states, token_logits
from tests.support.families import edit_config

# Hashes of a product's bits. See docs/kernels.md before you change one.
PINNED = {
    "Q8_0": "0050fde8a0b1",
    "Q4_0": "27ada0865d4a",
    "Q4_1": "3a0a490e7810",
    "Q5_0": "7fcf68c5be5b",
    "Q5_1": "137ce8229d83",
    "Q2_K": "1abfc75e5961",
    "Q3_K": "d7f74409b2e1",
    "Q4_K": "4921498326a2",
    "Q5_K": "a1a570b62167",
    "Q6_K": "cb30f3af85d2",
    "IQ4_NL": "b53abaa14a85",
    "IQ4_XS": "0d44758b14e9",
    "MXFP4": "9207914b024b",
}
# These have the bits of the floats that they widen to.
WIDENED = ["NVFP4", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
# Two whole chains and a short one; an odd number of panels, and the last is not full.
OUTPUTS, DEPTH = 71, 1792

each_format = pytest.mark.parametrize("format", PINNED)


def widen(blocks, format):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[format])


def random_blocks(format, outputs=OUTPUTS, depth=DEPTH, largest=50):
    """Rows of seeded bytes, from among the blocks whose weights are at most `largest`."""
    weights, size = block_size(format)
    count = outputs * depth // weights
    blocks = np.random.PCG64(outputs).random_raw(count * size).view(np.uint8).reshape(-1, size)
    if largest:
        blocks = blocks[np.abs(widen(blocks, format)).max(axis=1) <= largest]
    return blocks[:count].reshape(outputs, -1)


def numerics_of(products):
    return _native.Numerics(_native.Dtype[products], _native.Dtype.float32)


def matrix_of(rows, format, products="float32"):
    weights, size = block_size(format)
    depth = rows.shape[1] * rows.itemsize // size * weights
    matrix = _native.Matrix(len(rows), depth, native_format(format), numerics_of(products))
    matrix.fill(0, rows[:5])
    matrix.fill(5, rows[5:])
    return matrix


def stored(folder, rows, format):
    path = folder / f"{format}-{len(rows)}"
    path.write_bytes(b"odd" + rows.tobytes())
    weights, size = block_size(format)
    return Tensor.contiguous("w", path, format, 3, (len(rows), rows.shape[1] // size * weights))


def run(table, shape, projection=None, threads=1, head=None):
    """A network that embeds each of a table's rows at once, and may project them."""
    (rows, depth), widths, weights = shape, [shape[1]], []

    def declare(packed):
        weights.append(packed if isinstance(packed, Projection) else Projection([packed]))
        return _native.MatrixRef(len(weights) - 1, weights[-1].outputs, weights[-1].depth)

    operations = [_native.Embed(declare(table), False, 1, hidden := View(0, 0, depth))]
    if projection:
        widths.append(projection.outputs)
        operations.append(
            _native.Linear(declare(projection), hidden, hidden := View(1, 0, widths[1]), False)
        )
    head = head or _native.Matrix(rows, widths[-1], _native.WeightFormat.F32)
    graph = _native.Graph(widths, [], operations, hidden, declare(head), 0)
    network = _native.Network(graph, weights, [], numerics_of("float32"), _native.Pool(threads))
    ids = np.arange(rows, dtype=np.int32)
    network.allocate(rows, 0)
    network.forward([Segment(ids, ids, 0)])
    return network, ids


def read_rows(matrix, shape):
    network, ids = run(matrix, shape)
    return hidden_states(network, ids, shape[1])


def inputs(rows, depth=DEPTH):
    return (np.random.PCG64(1).random_raw((rows, depth)) >> 40).astype(np.float32) / 2**23 - 1


def multiply(x, projection, threads=1):
    table = _native.Matrix(max(len(x), projection.outputs), x.shape[1], _native.WeightFormat.F32)
    table.fill(0, x)
    head = _native.Matrix(
        max(len(x), projection.outputs), projection.outputs, _native.WeightFormat.F32
    )
    network, ids = run(table, x.shape, projection, threads, head)
    return hidden_states(network, ids, projection.outputs)


def product(format, rows, threads=1):
    return multiply(inputs(rows), Projection([matrix_of(random_blocks(format), format)]), threads)


def product_hash(format):
    return hashlib.sha256(product(format, 7).tobytes()).hexdigest()[:12]


def assert_near_doubles(found, x, weights):
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    spread = np.sqrt(x**2 @ (weights**2).T)
    assert (np.abs(found - x @ weights.T) <= 5e-6 * spread).all()


def test_every_kept_format_is_tested():
    assert set(_native.WeightFormat.__members__) == {*STORAGE, *PINNED, *WIDENED, *SCALED_FORMATS}


@pytest.mark.parametrize("products", ["float32", "bfloat16"])
@pytest.mark.parametrize("format", WIDENED)
def test_a_widened_format_has_the_bits_of_its_floats(format, products):
    """A chain of floats ends inside a block at this depth."""
    blocks = random_blocks(format, 87, largest=3000)
    weights = widen(blocks, format)
    kept, floats = matrix_of(blocks, format, products), matrix_of(weights, "F32", products)
    assert np.array_equal(read_rows(kept, weights.shape), weights)
    expected = multiply(inputs(101), Projection([floats]))
    for rows, threads in [(1, 1), (1, 3), (2, 2), (3, 1), (4, 1), (11, 3), (101, 2)]:
        found = multiply(inputs(rows), Projection([kept]), threads)
        assert found.tobytes() == expected[:rows].tobytes()


@pytest.mark.parametrize(("products", "error"), [("int16", 1e-4), ("int8", 0.05)])
@pytest.mark.parametrize("format", WIDENED)
def test_a_widened_format_keeps_its_codes_in_integers(format, products, error):
    blocks = random_blocks(format, largest=3000)
    weights, projection = widen(blocks, format), Projection([matrix_of(blocks, format, products)])
    x, found = inputs(11), multiply(inputs(11), projection)
    assert (np.abs(found - x @ weights.T) <= error * np.sqrt(x**2 @ (weights**2).T)).all()
    for rows in 1, 2, 6:
        assert multiply(inputs(rows), projection).tobytes() == found[:rows].tobytes()


@each_format
def test_any_bytes_widen_as_in_gguf(format):
    """Infinite, NaN and subnormal scales among them."""
    blocks = random_blocks(format, 400, largest=None)
    expected, matrix = widen(blocks, format), matrix_of(blocks, format)
    found = read_rows(matrix, expected.shape)
    # A block whose scale is not finite, or is within 16 times of that, may be NaN throughout.
    by_block = np.abs(expected).reshape(400, -1, block_size(format)[0]).max(axis=2)
    sane = np.repeat(by_block < 2.0**124, block_size(format)[0], axis=1)
    assert 0.9 < sane.mean() < 1
    assert np.array_equal(found[sane], expected[sane])
    assert ((found == expected) | ~np.isfinite(found)).all()
    if format == "MXFP4":
        return  # Its scales are finite, and so may a product be, though a weight overflows.
    for rows in (1, 7):
        results = multiply(inputs(rows), Projection([matrix]))
        assert not np.isfinite(results[:, ~np.isfinite(expected).all(axis=1)]).any()


@each_format
def test_a_product_has_the_accuracy_of_float32(format):
    assert_near_doubles(product(format, 7), inputs(7), widen(random_blocks(format), format))


@each_format
def test_inputs_of_one_sign_lose_no_accuracy_to_the_minimums(format):
    blocks, x = random_blocks(format), np.abs(inputs(7))
    found = multiply(x, Projection([matrix_of(blocks, format)]))
    weights = widen(blocks, format)
    plain = multiply(x, Projection([matrix_of(weights, "F32")]))
    exact = x.astype(np.float64) @ weights.T
    assert np.abs(found - exact).mean() < np.abs(plain - exact).mean()


@each_format
def test_same_bits_for_any_rows_and_threads(format):
    blocks = random_blocks(format)
    matrix = matrix_of(blocks, format)
    projection = Projection([matrix])
    expected = multiply(inputs(101), projection)
    for rows, threads in [(1, 1), (1, 3), (2, 2), (3, 1), (4, 1), (6, 2), (11, 3), (101, 2)]:
        assert multiply(inputs(rows), projection, threads).tobytes() == expected[:rows].tobytes()
    network, ids = run(matrix_of(inputs(OUTPUTS), "F32"), (OUTPUTS, DEPTH), head=matrix)
    assert token_logits(network, ids, ids).tobytes() == expected.diagonal().tobytes()


@each_format
def test_pinned_hash(format):
    assert product_hash(format) == PINNED[format]


def test_the_portable_build_gives_the_pinned_hashes():
    code = "from tests.backends.test_quantised import PINNED, _native, product_hash\n"
    code += "print(_native.instruction_set(), *map(product_hash, PINNED))"
    output = subprocess.check_output(
        [sys.executable, "-c", code],
        env=os.environ | {"LOGITD_ISA": "portable"},
        cwd=Path(__file__).parents[2],
        text=True,
    )
    assert output.split() == ["portable", *PINNED.values()]


@pytest.mark.parametrize("format", [*PINNED, *WIDENED])
def test_a_matrix_takes_about_its_stored_size(format):
    blocks = np.tile(random_blocks(format, 16, 2048, largest=None), (2048, 1))
    process = psutil.Process()
    before = process.memory_info().rss
    matrix = matrix_of(blocks, format)
    # Memory comes in huge pages of 2 MiB.
    most = 1.05 if format in PINNED else 1.12
    assert process.memory_info().rss - before < most * blocks.nbytes + 3 * 2**20
    del matrix


def test_formats_mix_in_one_projection_with_biases(tmp_path):
    """The second change of format is inside a panel, and TQ2_0 is widened at load."""
    assert not is_kept("TQ2_0")
    parts = [("Q4_K", 32), ("Q6_K", 9), ("Q8_0", 7), ("TQ2_0", 16), ("IQ4_XS", 21)]
    tensors = [stored(tmp_path, random_blocks(name, n, 512), name) for name, n in parts]
    weights = np.concatenate([widen(random_blocks(name, n, 512), name) for name, n in parts])
    x = inputs(3, 512)
    plain = multiply(x, pack(MatrixSpec([Linear(tensor) for tensor in tensors])))
    assert_near_doubles(plain, x, weights)
    (tmp_path / "bias").write_bytes(np.full(32, 3, np.float32).tobytes())
    threes = Tensor.contiguous("b", tmp_path / "bias", "F32", 0, (32,))
    biased = pack(MatrixSpec([Linear(tensor, threes[: tensor.shape[0]]) for tensor in tensors]))
    assert np.array_equal(multiply(x, biased), plain + 3)


def test_rows_are_sliced_and_reordered_unread(tmp_path):
    blocks = random_blocks("Q5_K", 40, 512)
    order = np.random.default_rng(0).permutation(37)
    tensor = stored(tmp_path, blocks, "Q5_K")[3:][order][1::2]
    expected = widen(blocks, "Q5_K")[3:][order][1::2]
    assert np.array_equal(tensor.floats(), expected)
    assert np.array_equal(read_rows(pack(MatrixSpec([Linear(tensor)])), tensor.shape), expected)
    assert np.array_equal(tensor.transpose()[5:9].raw(), expected.T[5:9])


def test_a_matrix_must_be_packed_in_the_shape_that_the_graph_declares():
    graph = _native.Graph([8], [], [], View(0, 0, 8), _native.MatrixRef(0, 5, 8), 0)
    weights = [Projection([_native.Matrix(4, 8, _native.WeightFormat.F32)])]
    with pytest.raises(ValueError, match="another shape"):
        _native.Network(graph, weights, [], numerics_of("float32"), _native.Pool(1))


def test_rows_must_be_whole_contiguous_blocks():
    with pytest.raises(ValueError, match="whole blocks"):
        _native.Matrix(4, 288, _native.WeightFormat.Q4_K)
    matrix = _native.Matrix(4, 256, _native.WeightFormat.Q4_K)
    with pytest.raises(ValueError, match="do not fit"):
        matrix.fill(0, np.zeros((4, 143), np.uint8))
    with pytest.raises(ValueError, match="contiguous"):
        matrix.fill(0, np.zeros((4, 288), np.uint8)[:, ::2])


def logprobs(model):
    with logitd.load(model, **OPTIONS) as lm:
        return logprobs_in(lm.complete(**ECHO))


def test_gpt_oss_in_mxfp4_is_the_model_that_transformers_widens_it_to(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    wide = CASES["gpt-oss"].write(tmp_path / "wide", hidden_size=64, intermediate_size=96)
    packed = shutil.copytree(wide, tmp_path / "packed")
    edit_config(packed, quantization_config={"quant_method": "mxfp4"})
    floats, random = load_file(wide / "model.safetensors"), np.random.default_rng(0)
    blocks = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        count, depth, outputs = blocks.pop(name).shape
        shape = (count, outputs, depth // 32)
        codes = blocks[f"{name}_blocks"] = random.integers(256, size=(*shape, 16), dtype=np.uint8)
        scales = blocks[f"{name}_scales"] = random.integers(119, 124, shape, np.uint8)
        pair = map(torch.from_numpy, (codes, scales))
        floats[name] = convert_moe_packed_tensors(*pair, dtype=torch.float32).numpy()
    save_file(floats, wide / "model.safetensors")
    save_file(blocks, packed / "model.safetensors")
    np.testing.assert_allclose(logprobs(packed), logprobs(wide), atol=1e-5)

    save_file(blocks | {f"{name}_scales": scales[1:]}, packed / "model.safetensors")
    with pytest.raises(logitd.LoadError, match=r"_scales in .* are not MXFP4"):
        logprobs(packed)

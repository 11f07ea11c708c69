"""Reads a graph's matrices from disk, a few rows at a time, into the kernels' layout."""

import itertools
import os
from collections.abc import Sequence
from functools import cache

import numpy as np

from logitd import _native
from logitd._arrays import Floats
from logitd._backends.base import INTEGER_DTYPES
from logitd._models.graph import MatrixSpec, TableSpec
from logitd._models.quantised.scaled import E4M3
from logitd._models.tensors import FP8, STORAGE
from logitd._models.weights import Linear

_FLOAT32 = _native.Numerics(_native.Dtype.float32, _native.Dtype.float32)


def is_kept(format: str, dtype: str = "float32") -> bool:
    """Whether a matrix takes this format as it is stored. Others are read as float32."""
    is_unfit = format.startswith("FP8") and dtype in INTEGER_DTYPES
    return format in _native.WeightFormat.__members__ and not is_unfit


@cache
def native_format(name: str) -> _native.WeightFormat:
    """Looks a format up, and gives the kernels its grid if it has one."""
    format = _native.WeightFormat[name]
    if name.startswith(("IQ1", "IQ2", "IQ3")):
        import gguf

        (kind := getattr(gguf.quants, name)).init_grid()
        _native.set_grid(format, np.searchsorted(kind.grid_map, kind.grid.ravel()).tolist())
    return format


def _form(layer: Linear) -> tuple[str, bytes]:
    """What the layers of one packed matrix have in common."""
    order = layer.weight.input_order
    return layer.weight.format, b"" if order is None else order.tobytes()


def pack(matrix: MatrixSpec, numerics: _native.Numerics = _FLOAT32) -> _native.Projection:
    """Packs a matrix. Each layer keeps its format, unless that changes in the middle of a panel."""
    runs: list[list[Linear]] = [[]]
    for _, run in itertools.groupby(matrix.layers, _form):
        if runs[-1] and sum(layer.outputs for layer in runs[-1]) % _native.Projection.panel == 0:
            runs.append([])
        runs[-1] += run
    return _native.Projection([_pack_run(run, numerics) for run in runs])


def map_table(spec: TableSpec) -> _native.MappedTable:
    format, depth = spec.shards[0].format, spec.shards[0].shape[1]
    values = (E4M3 * np.float32(spec.scale)).tolist() if format == FP8 else native_format(format)
    table = _native.MappedTable(depth, values)
    for shard in spec.shards:
        table.add(os.fsencode(shard.path), shard.offset, shard.shape[0])
    return table


def centre_head(network: _native.Executor, head: MatrixSpec, dtype: str) -> None:
    """Gives a head that was rounded the exact logits of the part that hidden states share."""
    (layer,), centre = head.layers, network.hidden_centre
    if centre and (layer.weight.format in STORAGE or not is_kept(layer.weight.format, dtype)):
        chunks = (np.ascontiguousarray(chunk.floats()) for chunk in layer.weight.chunks())
        network.centre_head([x for rows in chunks for x in _native.multiply_exactly(rows, centre)])


def _pack_run(layers: Sequence[Linear], numerics: _native.Numerics) -> _native.Matrix:
    """Packs layers in one format, which is float32 if they have several."""
    first = layers[0].weight
    widen = not is_kept(first.format, numerics.products.name) or len({*map(_form, layers)}) > 1
    outputs = sum(layer.outputs for layer in layers)
    stored_as = native_format("F32" if widen else first.format)
    matrix, filled = _native.Matrix(outputs, first.shape[1], stored_as, numerics), 0
    for chunk in (chunk for layer in layers for chunk in layer.weight.chunks()):
        matrix.fill(filled, chunk.floats() if widen else chunk.raw())
        filled += chunk.shape[0]
    if first.input_order is not None and not widen:
        matrix.set_input_order(first.input_order.tolist())
    if (biases := biases_of(layers)) is not None:
        matrix.set_bias(biases)
    return matrix


def biases_of(layers: Sequence[Linear]) -> Floats | None:
    if not any(layer.bias for layer in layers):
        return None
    biases = [each.bias.floats() if each.bias else np.zeros(each.outputs) for each in layers]
    return np.concatenate(biases, dtype=np.float32)

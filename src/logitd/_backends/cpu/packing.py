"""Reads a graph's matrices from disk, a few rows at a time, into the kernels' layout."""

import itertools
import os
from collections.abc import Sequence

import numpy as np

from logitd import _native
from logitd._models.graph import MatrixSpec
from logitd._models.tensors import STORAGE, Tensor
from logitd._models.weights import Linear

_FLOAT32 = _native.Numerics(_native.Dtype.float32, _native.Dtype.float32)


def is_kept(format: str) -> bool:
    """Whether a matrix holds this format at about its stored size. Others become float32."""
    return format in _native.WeightFormat.__members__


def pack(matrix: MatrixSpec, numerics: _native.Numerics = _FLOAT32) -> _native.Projection:
    """Packs a matrix. Each layer keeps its format, unless that changes in the middle of a panel."""
    runs: list[list[Linear]] = [[]]
    for _, run in itertools.groupby(matrix.layers, lambda layer: layer.weight.format):
        if runs[-1] and sum(layer.outputs for layer in runs[-1]) % _native.Projection.panel == 0:
            runs.append([])
        runs[-1] += run
    return _native.Projection([_pack_run(run, numerics) for run in runs])


def map_table(shards: Sequence[Tensor]) -> _native.MappedTable:
    first = shards[0]
    for shard in shards:
        if shard.format != first.format or not is_kept(shard.format):
            raise ValueError(f"rows of {shard.name} cannot be looked up in {shard.format}")
    table = _native.MappedTable(first.shape[1], _native.WeightFormat[first.format])
    for shard in shards:
        table.add(os.fsencode(shard.path), shard.offset, shard.shape[0])
    return table


def centre_head(network: _native.Network, head: MatrixSpec) -> None:
    """Gives a head that was rounded the exact logits of the part that hidden states share."""
    (layer,), centre = head.layers, network.hidden_centre
    if centre and (layer.weight.format in STORAGE or not is_kept(layer.weight.format)):
        chunks = (np.ascontiguousarray(chunk.floats()) for chunk in layer.weight.chunks())
        network.centre_head([x for rows in chunks for x in _native.multiply_exactly(rows, centre)])


def _pack_run(layers: Sequence[Linear], numerics: _native.Numerics) -> _native.Matrix:
    """Packs layers in one format, which is float32 if they have several."""
    first = layers[0].weight
    widen = not is_kept(first.format) or any(each.weight.format != first.format for each in layers)
    outputs = sum(layer.outputs for layer in layers)
    stored_as = _native.WeightFormat["F32" if widen else first.format]
    matrix, filled = _native.Matrix(outputs, first.shape[1], stored_as, numerics), 0
    for chunk in (chunk for layer in layers for chunk in layer.weight.chunks()):
        matrix.fill(filled, chunk.floats() if widen else chunk.raw())
        filled += chunk.shape[0]
    if any(layer.bias for layer in layers):
        biases = [each.bias.floats() if each.bias else np.zeros(each.outputs) for each in layers]
        matrix.set_bias(np.concatenate(biases, dtype=np.float32))
    return matrix

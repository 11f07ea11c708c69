"""Tries each kernel on the device against the processor, before any model relies on it.

A trial is a graph of a few operations on made-up numbers. Each adds few kernels to those before it,
so a difference can be put down to those.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd import _native
from logitd._arrays import Floats, Ids
from logitd._backends.base import Segment
from logitd._backends.exact import native_numerics
from logitd._backends.readouts import (
    Divergences,
    HiddenStates,
    Measurements,
    Measures,
    Readout,
    Summary,
    TokenLogits,
    WholeRows,
)
from logitd._models.graph import split
from logitd._native import Activation, MatrixRef, View

# Enough for several runs of a long sum, and for several chains or blocks of a product.
_VOCABULARY, _DEEP, _WIDTH = 300, 808, 72
_FEW, _MANY, _LONG = 5, 40, 530
_BRANCHES = 2

_Reader = Callable[[_native.Executor, Ids], Readout]


def _hidden_states(network: _native.Executor, slots: Ids) -> Readout:
    return HiddenStates(np.empty((len(slots), network.hidden_size), np.float32))


class _Sketch:
    """A graph in the making. Each method adds operations, and returns their result."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self.operations: list[_native.Operation] = []
        self.widths: list[int] = []
        self.kv_layers: list[_native.Heads] = []
        self.matrices: list[tuple[str, NDArray[Any], Floats]] = []

    def _numbers(self, count: int) -> list[float]:
        return list(self._random.normal(size=count))

    def _buffer(self, width: int) -> View:
        self.widths.append(width)
        return View(len(self.widths) - 1, 0, width)

    def matrix(self, outputs: int, depth: int, spread: float = 1) -> MatrixRef:
        """The formats take turns."""
        values = self._random.standard_normal((outputs, depth), np.float32) * np.float32(spread)
        stored = {"BF16": (values.view("u4") >> 16).astype("u2"), "F16": values.astype("f2")}
        format = ("BF16", "F16", "F32")[len(self.matrices) % 3]
        self.matrices.append((format, stored.get(format, values), values[:, 0].copy()))
        return MatrixRef(len(self.matrices) - 1, outputs, depth)

    def embed(self, width: int = _WIDTH) -> View:
        table, out = self.matrix(_VOCABULARY, width), self._buffer(width)
        self.operations.append(_native.Embed(table, False, 1.5, out))
        return out

    def products(self) -> View:
        x, out = self.embed(_DEEP), self._buffer(_WIDTH)
        for turn in range(3):
            self.operations.append(_native.Linear(self.matrix(_WIDTH, _DEEP), x, out, turn > 0))
        return out

    def norms(self) -> View:
        x, out = self.embed(), self.embed()
        for size, centred in (_WIDTH, False), (12, True):
            weight, bias = self._numbers(size), self._numbers(size * centred)
            self.operations.append(_native.Normalise(weight, bias, 1e-5, centred, x, out, True))
        return out

    def activations(self) -> View:
        x, out = self.embed(), self._buffer(len(Activation) * _WIDTH)
        for activation, part in zip(
            Activation, split(out, *[_WIDTH] * len(Activation)), strict=True
        ):
            self.operations.append(_native.Activate(activation, x, x, part))
        return out

    def scales(self) -> View:
        x, out = self.embed(), self.embed()
        self.operations += _native.Scale(0.3, x, out, True), _native.ScaleByPosition(0.1, 2, out)
        return out

    def rope(self) -> View:
        self.operations.append(_native.RopeTable([1, 0.3, 0.01], 1.1, 0, out := self._buffer(6)))
        return out

    def attention(self) -> View:
        """Once on the whole path, and once with a window, a cap and sinks."""
        size, rope = _WIDTH // 2, self.rope()
        first, second, (keys, values) = self.embed(), self.embed(), split(self.embed(), size, size)
        plain, other = split(out := self._buffer(2 * _WIDTH), _WIDTH, _WIDTH)
        self.kv_layers.append(_native.Heads(2, 1, size))
        self.operations += (
            _native.Attention(0, first, keys, values, rope, 0.1, out=plain),
            _native.Attention(
                0, second, None, None, None, 0.1, window=70, soft_cap=3, sinks=[0.5, -1], out=other
            ),
        )
        return out

    def experts(self) -> View:
        x, scores, out = self.embed(), self.embed(3), self.embed()
        ups = [self.matrix(40, _WIDTH, 0.1) for _ in range(3)]
        downs = [self.matrix(_WIDTH, 20) for _ in range(3)]
        for how, renormalise in (Activation.SILU, True), (_native.ClampedSwiglu(1.7, 2), False):
            routing = self._numbers(3), how, 2, renormalise, scores
            self.operations.append(_native.Experts(ups, downs, *routing, x, out, True, None))
        return out

    def convolutions(self) -> View:
        x = self.embed()
        for by_token in True, False:
            taps, bias, out = self._numbers(3 * _WIDTH), self._numbers(_WIDTH), self._buffer(_WIDTH)
            self.operations.append(_native.Convolve(taps, bias, by_token, x, x := out))
        return x

    def delta_rule(self) -> View:
        queries, keys, steps, betas = split(self.embed(12), 4, 4, 2, 2)
        x, out, numbers = self.embed(), self._buffer(_WIDTH), self._numbers(2)
        self.operations.append(
            _native.LinearAttention(
                4, numbers, numbers, queries, keys, x, steps, betas=betas, most_beta=0.1, out=out
            )
        )
        return out


class _Trial(NamedTuple):
    make: Callable[[_Sketch], View]
    length: int = _FEW
    reader: _Reader = _hidden_states


def _floats(slots: Ids, *shape: int) -> Floats:
    return np.empty((len(slots), *shape), np.float32)


def _divergences(network: _native.Executor, slots: Ids) -> Readout:
    states = np.random.default_rng(0).standard_normal((len(slots), _WIDTH), np.float32)
    return Divergences(_floats(slots), network.head(), states)


def _trials() -> Iterator[_Trial]:
    yield _Trial(_Sketch.embed)
    yield from (_Trial(_Sketch.products, length) for length in (_FEW, _MANY))
    yield from map(_Trial, (_Sketch.norms, _Sketch.activations, _Sketch.scales, _Sketch.rope))
    yield _Trial(_Sketch.attention, _LONG)
    yield from map(_Trial, (_Sketch.experts, _Sketch.convolutions, _Sketch.delta_rule))
    measures = Measures(np.arange(3, dtype=np.int32), [np.arange(280, dtype=np.int32)])
    readers: list[_Reader] = [
        lambda _, slots: Summary.empty(len(slots), 0),
        lambda _, slots: Summary.empty(len(slots), 20),
        lambda _, slots: WholeRows(_floats(slots, _VOCABULARY)),
        lambda _, slots: TokenLogits(slots, _floats(slots)),
        lambda _, slots: Measurements.empty(slots, measures),
        _divergences,
    ]
    yield from (_Trial(_Sketch.embed, _FEW, reader) for reader in readers)


def _run(trial: _Trial, network: _native.Executor) -> list[bytes]:
    """A path, and then one token on each of two branches."""
    length = trial.length
    slots = np.arange(length + _BRANCHES, dtype=np.int32)
    tokens = slots * 7 % _VOCABULARY
    network.allocate(len(slots), 1)
    network.forward([Segment(tokens[:length], slots[:length], 0, saves=[(length, 0)])])
    paths = [np.append(slots[:length], last) for last in slots[length:]]
    network.forward([Segment(tokens[path], path, length, state=0) for path in paths])
    network.read(slots, [(0, readout := trial.reader(network, slots))])
    return [each.tobytes() for each in readout if isinstance(each, np.ndarray)]


def _networks(trial: _Trial, device: _native.CudaDevice, dtype: str) -> list[_native.Executor]:
    sketch, numerics = _Sketch(), native_numerics(dtype)
    hidden = trial.make(sketch)
    head = sketch.matrix(_VOCABULARY, hidden.width, 0.1)
    graph = _native.Graph(sketch.widths, sketch.kv_layers, sketch.operations, hidden, head, 9)
    on_host, on_device = [], []
    for name, rows, bias in sketch.matrices:
        shape = len(rows), rows.shape[1], _native.WeightFormat[name]
        host, own = (
            _native.Matrix(*shape, numerics),
            _native.CudaMatrix(device, *shape, numerics.products),
        )
        host.fill(0, rows)
        own.fill(0, rows.view(np.uint8))
        host.set_bias(bias)
        own.set_bias(bias)
        on_host.append(_native.Projection([host]))
        on_device.append(own)
    return [
        _native.Network(graph, on_host, [], numerics, _native.Pool(1)),
        _native.CudaNetwork(graph, on_device, [], numerics, device),
    ]


class Failure(NamedTuple):
    kernels: list[str]
    """One of these is to blame."""
    fault: str | None = None
    """The driver's error, if the kernel did not run to its end."""


def first_failure(device: _native.CudaDevice, dtype: str) -> Failure | None:
    """The device must not have run any kernel."""
    passed: list[str] = []

    def suspects() -> list[str]:
        return [name for name in device.kernels_used() if name not in passed] or passed

    for trial in _trials():
        try:
            expected, found = map(partial(_run, trial), _networks(trial, device, dtype))
        except RuntimeError as error:
            return Failure(suspects(), str(error))
        if found != expected:
            return Failure(suspects())
        passed = device.kernels_used()
    return None

from collections.abc import Sequence
from enum import Enum
from typing import Any, ClassVar, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Doubles, Floats, Ids

class WeightFormat(Enum):
    F32 = 0
    F16 = 1
    BF16 = 2
    Q8_0 = 3
    Q4_0 = 4
    Q4_1 = 5
    Q5_0 = 6
    Q5_1 = 7
    Q2_K = 8
    Q3_K = 9
    Q4_K = 10
    Q5_K = 11
    Q6_K = 12
    IQ4_NL = 13
    IQ4_XS = 14
    MXFP4 = 15
    INT4_32 = 16
    INT4_64 = 17
    INT4_128 = 18
    UINT4_32 = 19
    UINT4_64 = 20
    UINT4_128 = 21
    INT8_32 = 22
    UINT8_32 = 23
    FP4_64 = 24
    FP8_32 = 25
    FP8_128 = 26
    NVFP4 = 27
    IQ1_S = 28
    IQ1_M = 29
    IQ2_XXS = 30
    IQ2_XS = 31
    IQ2_S = 32
    IQ3_XXS = 33
    IQ3_S = 34

def set_grid(format: WeightFormat, ranks: Sequence[int], /) -> None: ...

class Dtype(Enum):
    float32 = 0
    bfloat16 = 1
    int16 = 2
    int8 = 3

class Numerics:
    products: Final[Dtype]
    def __init__(self, products: Dtype, cache: Dtype) -> None: ...

class Matrix:
    def __init__(
        self, outputs: int, depth: int, format: WeightFormat, numerics: Numerics = ...
    ) -> None: ...
    def fill(self, first: int, rows: NDArray[Any], /) -> None: ...
    def set_bias(self, bias: Floats, /) -> None: ...
    def set_input_order(self, order: Sequence[int], /) -> None: ...

class Projection:
    panel: ClassVar[int]
    outputs: Final[int]
    depth: Final[int]
    def __init__(self, matrices: Sequence[Matrix], /) -> None: ...

# csrc/graph.h says what the operations and their operands mean.

class View:
    buffer: Final[int]
    offset: Final[int]
    width: Final[int]
    def __init__(self, buffer: int, offset: int, width: int, /) -> None: ...

class MatrixRef:
    index: Final[int]
    outputs: Final[int]
    depth: Final[int]
    def __init__(self, index: int, outputs: int, depth: int, /) -> None: ...

class Heads:
    def __init__(self, queries: int, key_values: int, size: int, /) -> None: ...

class Activation(Enum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    RELU_SQUARED = 4
    SIGMOID = 5
    IDENTITY = 6

class ClampedSwiglu:
    def __init__(self, slope: float, limit: float, /) -> None: ...

class Embed:
    def __init__(
        self, table: MatrixRef, by_position: bool, scale: float, out: View, mapped: bool = False
    ) -> None: ...

class NgramHash:
    def __init__(self, tokens: int, modulus: int, first_row: int) -> None: ...

class EmbedNgrams:
    def __init__(
        self,
        table: MatrixRef,
        multipliers: Sequence[int],
        hashes: Sequence[NgramHash],
        boundary: int,
        out: View,
    ) -> None: ...

class Normalise:
    def __init__(
        self,
        weight: Sequence[float],
        bias: Sequence[float],
        epsilon: float,
        centred: bool,
        x: View,
        out: View,
        accumulate: bool,
    ) -> None: ...

class Linear:
    def __init__(self, matrix: MatrixRef, x: View, out: View, accumulate: bool, /) -> None: ...

class LinearByHead:
    def __init__(self, matrices: Sequence[MatrixRef], x: View, out: View, /) -> None: ...

class LowRankUpdate:
    def __init__(self, down: MatrixRef, up: MatrixRef, scale: float, column: int) -> None: ...

class LowRank:
    def __init__(
        self, updates: Sequence[Sequence[LowRankUpdate]], x: View, out: View, /
    ) -> None: ...

class Activate:
    def __init__(self, activation: Activation, x: View, times: View | None, out: View) -> None: ...

class Scale:
    def __init__(self, factor: float, x: View, out: View, accumulate: bool) -> None: ...

class Similarity:
    def __init__(self, least: float, a: View, b: View, out: View, /) -> None: ...

class ScaleByPosition:
    def __init__(self, strength: float, period: int, x: View, /) -> None: ...

class RopeTable:
    def __init__(
        self, frequencies: Sequence[float], amplitude: float, lag: int, out: View, /
    ) -> None: ...

class Index:
    def __init__(
        self,
        block: int,
        budget: int,
        queries: View,
        keys: View,
        key_norm: Sequence[float],
        epsilon: float,
        block_rope: View,
    ) -> None: ...

class Attention:
    def __init__(
        self,
        kv_layer: int,
        queries: View,
        keys: View | None,
        values: View | None,
        rope: View | None,
        scale: float,
        *,
        window: int = 0,
        soft_cap: float = 0,
        sinks: Sequence[float] = (),
        out: View,
        index: Index | None = None,
    ) -> None: ...

class SigmoidRouting:
    def __init__(
        self, biases: Sequence[float], groups: int, chosen_groups: int, epsilon: float
    ) -> None: ...

class Experts:
    def __init__(
        self,
        gate_and_up: Sequence[MatrixRef],
        down: Sequence[MatrixRef],
        scales: Sequence[float],
        activation: Activation | ClampedSwiglu,
        per_token: int,
        renormalise: bool,
        scores: View,
        x: View,
        out: View,
        accumulate: bool,
        sigmoid: SigmoidRouting | None,
    ) -> None: ...

class Convolve:
    def __init__(
        self, weights: Sequence[float], bias: Sequence[float], by_token: bool, x: View, out: View
    ) -> None: ...

class LinearAttention:
    def __init__(
        self,
        key_size: int,
        log_rates: Sequence[float],
        step_biases: Sequence[float],
        queries: View,
        keys: View,
        values: View,
        steps: View,
        *,
        betas: View | None = None,
        most_beta: float = 1,
        skips: Sequence[float] = (),
        out: View,
    ) -> None: ...

Operation: TypeAlias = (
    Embed
    | EmbedNgrams
    | Normalise
    | Linear
    | LinearByHead
    | LowRank
    | Activate
    | Scale
    | Similarity
    | ScaleByPosition
    | RopeTable
    | Attention
    | Experts
    | Convolve
    | LinearAttention
)

class Graph:
    def __init__(
        self,
        buffers: Sequence[int],
        kv_layers: Sequence[Heads],
        operations: Sequence[Operation],
        hidden: View,
        head: MatrixRef,
        logit_cap: float,
        head_updates: Sequence[Sequence[LowRankUpdate]] = (),
        stream: View = ...,
        layer_starts: Sequence[int] = (),
    ) -> None: ...

class MappedTable:
    def __init__(self, depth: int, format_or_values: WeightFormat | Sequence[float], /) -> None: ...
    def add(self, path: bytes, offset: int, rows: int, /) -> None: ...

class Pool:
    def __init__(self, threads: int, /) -> None: ...

class Head:
    def logits(self, hidden_states: Floats, /) -> Floats: ...

class Executor:
    slot_bytes: Final[int]
    state_bytes: Final[int]
    hidden_size: Final[int]
    hidden_centre: Final[list[float]]
    def centre_head(self, logits: Sequence[float], /) -> None: ...
    def allocate(self, slots: int, states: int, /) -> None: ...
    def forward(self, segments: Sequence[tuple[Any, ...]], /) -> None:
        """As `Backend.forward`."""
    def read(self, slots: Ids, readouts: Sequence[tuple[int, tuple[Any, ...]]], /) -> None:
        """As `Backend.read`. It holds all of a reference's logits at once."""
    def head(self) -> Head: ...

class Network(Executor):
    def __init__(
        self,
        graph: Graph,
        weights: Sequence[Projection],
        tables: Sequence[MappedTable],
        numerics: Numerics,
        pool: Pool,
        /,
    ) -> None: ...

def cuda_lacks(graph: Graph, /) -> str | None: ...

class CudaDevice:
    name: Final[str]
    capability: Final[int]
    def __init__(self, driver: str, number: int, /) -> None: ...
    def free_memory(self) -> int: ...
    def load(self, cubin: bytes, /) -> None: ...
    def kernels_used(self) -> list[str]: ...

class CudaMatrix:
    def __init__(
        self, device: CudaDevice, outputs: int, depth: int, format: WeightFormat, products: Dtype, /
    ) -> None: ...
    def set_bias(self, bias: Floats, /) -> None: ...
    def fill(self, first: int, rows: NDArray[np.uint8], /) -> None: ...

class CudaNetwork(Executor):
    def __init__(
        self,
        graph: Graph,
        weights: Sequence[CudaMatrix],
        tables: Sequence[CudaMatrix],
        numerics: Numerics,
        device: CudaDevice,
        /,
    ) -> None: ...

class Tree:
    def __init__(self, capacity: int, /) -> None: ...
    @property
    def capacity(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def held(self) -> int: ...
    def admit(self, tokens: Ids, room: int, namespace: int = 0) -> tuple[int, int]:
        """The room that the whole path would take, and how many of its tokens are not cached.

        Its cached part is held if that room is no more than `room`.
        """
    def extend(self, tokens: Ids, limit: int, namespace: int = 0) -> tuple[Ids, int]:
        """The path's slots, with up to `limit` new ones, and how many were cached."""
    def release(self) -> None: ...
    def continuation(self, slot: int, limit: int, /) -> list[int]: ...
    def check(self) -> None: ...

class Distribution:
    def __init__(
        self,
        row: Floats,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        temperature_first: bool,
        /,
    ) -> None: ...
    @property
    def empty(self) -> bool: ...
    @property
    def log_total(self) -> float: ...
    def apportion(self, count: int, offset: float, /) -> tuple[list[int], list[int]]:
        """Systematic sampling from a uniform offset. Returns the tokens, and each one's count."""

    def logprobs(self) -> Floats: ...
    def draw(self, key: int, stream: int, step: int, /) -> int: ...
    def split(
        self, key: int, streams: Ids, step: int, grouped: Ids | None = None
    ) -> tuple[list[int], list[int]]:
        """Fills `grouped` with the streams by token. Returns the tokens, and where each ends."""

def exp(x: float, /) -> float: ...
def log(x: float, /) -> float: ...
def log_add(a: float, b: float, /) -> float: ...
def log_sum_exp(logs: Doubles, /) -> float: ...
def uniform(key: int, stream: int, step: int, /) -> float: ...
def top(row: Floats, k: int, /) -> tuple[list[int], list[float]]:
    """The ids and values of the k largest finite values. Ties go to the lower id."""

def rank(row: Floats, token: int, /) -> int: ...
def moments(logprobs: Floats, /) -> tuple[float, float]:
    """The entropy and the variance, with the bits that the head finds."""

def distributions(
    arguments: Sequence[tuple[Floats, float, int, float, float, bool]], pool: Pool, /
) -> list[Distribution]: ...
def apply_mask(row: Floats, words: Ids) -> None: ...
def instruction_set() -> str: ...
def multiply_exactly(rows: Floats, x: Sequence[float], /) -> list[float]: ...
def has_bfloat16_instructions() -> bool: ...
def rejected_builds() -> list[str]:
    """Builds of the kernels that were passed over, because they failed their self-test."""

def burn(rounds: int, /) -> int:
    """Run fused multiply-adds at the core's limit, and return the number of operations."""

def stream(values: Floats, /) -> float: ...

"""Reads FP8, NVFP4, AWQ, GPTQ and compressed-tensors checkpoints, by the tensors that each has."""

import math
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from logitd._models.config import Config
from logitd._models.loading.checkpoint import UnsupportedModelError
from logitd._models.quantised.mxfp4 import join_mxfp4
from logitd._models.quantised.scaled import Indices, Rows, Scaled, bytes_of, longest_format, nibbles
from logitd._models.tensors import FP8, STORAGE, Tensor
from logitd._protocol.errors import LoadError

_ROUND_ACTIVATIONS = ("fp8", "fbgemm_fp8", "modelopt")
_METHODS = (*_ROUND_ACTIVATIONS, "awq", "gptq", "compressed-tensors")
_FOR_ACTIVATIONS = re.compile(
    r"[._]((input|activation|output)_(global_scale|scale(_ub)?|zero_point)|([qkv]|kv|prob)_scale)$"
)
# Where each of eight neighbouring outputs lies among the nibbles of AWQ's word.
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])
_FP4_GROUP = 16


class Quantisation:
    """A checkpoint's `quantization_config`. Making one refuses what it cannot read."""

    def __init__(self, config: Config) -> None:
        self._settings = settings = config.section("quantization_config")
        self._model = config.model
        self._method = settings.get("quant_method") or (
            "modelopt" if settings.get("quant_algo") else None
        )
        is_gpt_oss = self._method == "mxfp4" and config.get("model_type") == "gpt_oss"
        if settings.values and self._method not in _METHODS and not is_gpt_oss:
            raise UnsupportedModelError(
                f"{config.model} is quantised by {self._method or 'an unnamed method'}, which the "
                "cpu backend does not read. Give the model that it was made from."
            )
        settings.refuse_if_set("transform_config")
        if settings.section("sparsity_config").get("format") not in (None, "dense"):
            settings.refuse("sparsity_config")
        if self._method == "awq" and str(settings.values.get("version", "gemm")).lower() != "gemm":
            settings.refuse("version")
        self._gptq_key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
        if self._method == "gptq" and settings.get(self._gptq_key) not in (None, "gptq", "gptq_v2"):
            settings.refuse(self._gptq_key)
        if self._method in ("awq", "gptq") and settings.values.get("bits", 4) not in (4, 8):
            settings.refuse("bits")
        groups = settings.section("config_groups")
        self._schemes = [groups.section(name) for name in groups.values]

    @property
    def rounds_activations(self) -> bool:
        """Whether its own engines round activations or the KV cache too."""
        stated = any(scheme.get("input_activations") for scheme in self._schemes)
        return (
            stated or self._method in _ROUND_ACTIVATIONS or self._settings.flag("kv_cache_scheme")
        )

    def joined(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Makes each quantised layer's tensors one tensor of weights."""
        if self._method == "mxfp4":
            return join_mxfp4(stored)
        # Older checkpoints of NVIDIA's keep their config in a file of its own.
        if not self._method and all(each.format != FP8 for each in stored.values()):
            return dict(stored)
        tensors = {name: each for name, each in stored.items() if not _FOR_ACTIVATIONS.search(name)}
        cells = self._stated_cells()
        for name, tensor in list(tensors.items()):
            stem, _, last = name.rpartition(".")
            if stem.endswith("ngram_embedding"):
                continue  # It stays on disk, and is scaled as it is looked up.
            weight = name if last not in ("qweight", "weight_packed") else f"{stem}.weight"
            layer = _Layer(self._model, tensors, tensor, weight, cells)
            if last == "qweight" and self._method == "awq":
                joined = layer.awq()
            elif last == "qweight" and self._method == "gptq":
                joined = layer.gptq(self._settings.get(self._gptq_key) != "gptq_v2")
            elif last == "weight_packed" and tensor.format == "I32":
                joined = layer.packed_integers()
            elif tensor.format == "U8" and layer.has("_scale"):
                joined = layer.nvfp4()
            elif tensor.format in (FP8, "I8") and (layer.has("_scale") or layer.has("_scale_inv")):
                joined = layer.whole_bytes()
            else:
                continue
            del tensors[name]
            tensors[weight] = joined
        return tensors

    def _stated_cells(self) -> tuple[list[Any], list[Any]]:
        """How many outputs, and how many inputs, a scale may cover."""
        cells = []
        for each in self._settings, *(scheme.section("weights") for scheme in self._schemes):
            block = each.get("weight_block_size") or each.get("block_structure")
            is_pair = isinstance(block, list) and len(block) == 2
            cells.append(block if is_pair else [1, each.get("group_size")])
        return [height for height, _ in cells], [width for _, width in cells]


def _columns(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The numbers that each row's words hold, the lowest bits first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return nibbles(packed) if bits == 4 else packed


def _awq_outputs(words: Tensor, outputs: Indices) -> NDArray[np.uint8]:
    places = outputs // 8 * 8 + _AWQ_PLACES[outputs % 8]
    pairs = words.array().view(np.uint8).take(places // 2, axis=1)
    numbers: NDArray[np.uint8] = pairs >> (places % 2 * 4).astype(np.uint8) & 15
    return numbers


class _Layer:
    """One quantised matrix, or a stack of them. It takes the tensors that belong to its codes."""

    def __init__(
        self,
        model: str,
        tensors: dict[str, Tensor],
        codes: Tensor,
        name: str,
        stated_cells: tuple[list[Any], list[Any]],
    ) -> None:
        self._model, self._tensors, self._codes, self._name = model, tensors, codes, name
        self._stated_cells = stated_cells

    def has(self, suffix: str) -> bool:
        return self._name + suffix in self._tensors

    def whole_bytes(self) -> Tensor:
        codes = self._matrix(FP8, "I8", stacked=True)
        scales = self._take("_scale_inv" if self.has("_scale_inv") else "_scale", *STORAGE)
        if codes.format == FP8:
            return self._scaled("FP8", codes.shape, bytes_of(codes), scales)
        zeros = None
        if self.has("_zero_point"):
            zeros = self._take("_zero_point", "I8", shape=scales.shape).array().view(np.uint8) ^ 128
        signed = bytes_of(codes)
        return self._scaled("INT8", codes.shape, lambda rows: signed(rows) ^ 128, scales, zeros)

    def packed_integers(self) -> Tensor:
        outputs, words = self._matrix("I32").shape
        depth = int(self._take("_shape", "I64", "I32", shape=(2,)).array()[1])
        bits, scales, zeros = self._bits(words, depth), self._take("_scale", *STORAGE), None
        if self.has("_zero_point"):
            shape = math.ceil(outputs * bits / 32), *scales.shape[-1:]
            zeros = _columns(self._take("_zero_point", "I32", shape=shape).array().T, bits).T[
                :outputs
            ]
        order = self._input_order("_g_idx", depth, math.prod(scales.shape[-1:]))
        codes = bytes_of(self._codes)
        return self._scaled(f"INT{bits}", (outputs, depth), codes, scales, zeros, order)

    def nvfp4(self) -> Tensor:
        outputs, pairs = self._matrix("U8").shape
        scales = self._take("_scale", FP8, shape=(outputs, 2 * pairs // _FP4_GROUP))
        # NVIDIA's tools multiply by the whole tensor's scale, and compressed-tensors divides.
        suffix = "_scale_2" if self.has("_scale_2") else "_global_scale"
        whole = self._take(suffix, "F32").floats()
        if whole.size != 1 or not 0 < whole.item() < np.inf:
            self._reject(f"its weight{suffix} is not one positive number")
        factor = (whole.item() if suffix == "_scale_2" else 1 / whole.item()) / 2
        format, block = self._format("FP4", 2 * pairs)
        return Scaled.of(
            self._codes,
            format,
            (outputs, 2 * pairs),
            codes=bytes_of(self._codes),
            scales=lambda rows: np.full((len(rows), 2 * pairs // block), factor),
            extras=bytes_of(scales),
        )

    def awq(self) -> Tensor:
        depth, words = self._matrix("I32").shape
        scales = self._by_group(outputs=8 * words)
        zeros = self._take(".qzeros", "I32", shape=(scales.shape[1], words))

        def codes(rows: Indices) -> NDArray[Any]:
            by_input = _awq_outputs(self._codes, rows)
            return (by_input[0::2] | by_input[1::2] << 4).T

        points = _awq_outputs(zeros, np.arange(8 * words)).T
        return self._scaled("INT4", (8 * words, depth), codes, scales, points)

    def gptq(self, zeros_less_one: bool) -> Tensor:
        words, outputs = self._matrix("I32").shape
        scales, zeros = self._by_group(outputs), self._take(".qzeros", "I32")
        if len(zeros.shape) != 2 or zeros.shape[0] != scales.shape[1]:
            self._reject(f"its qzeros has the shape {zeros.shape}")
        bits = self._bits(zeros.shape[1], outputs)
        ones = 0xFFFF_FFFF // ((1 << bits) - 1) * zeros_less_one
        points = _columns(zeros.array().view("<u4") + np.uint32(ones), bits).T
        depth, stored = words * 32 // bits, self._codes

        def codes(rows: Indices) -> NDArray[np.uint8]:
            return np.ascontiguousarray(stored.array().take(rows, axis=1).T).view(np.uint8)

        order = self._input_order(".g_idx", depth, scales.shape[1])
        return self._scaled(f"INT{bits}", (outputs, depth), codes, scales, points, order)

    def _scaled(
        self,
        kind: str,
        shape: tuple[int, ...],
        codes: Rows,
        scales: Tensor,
        zeros: NDArray[Any] | None = None,
        order: Indices | None = None,
    ) -> Tensor:
        """Scales and zero points form a grid, of which each cell covers some outputs and inputs."""
        *stack, outputs, depth = shape
        grid = (*scales.shape[len(stack) :], 1, 1)[:2]
        if math.prod(scales.shape) != math.prod((*stack, *grid)) or 0 in grid:
            self._reject(f"its scales have the shape {scales.shape}")
        height, width = map(self._cell, (outputs, depth), grid, self._stated_cells)
        if height not in (1, outputs, *self._stated_cells[0]):
            self._reject(f"its config has no blocks of {height} rows")
        if zeros is not None and (zeros == 1 << int(kind[-1]) - 1).all():
            zeros = None
        kind = kind if zeros is None else f"U{kind}"
        format, block = self._format(kind, math.gcd(depth, width))

        def by_block(values: NDArray[Any], rows: Indices) -> NDArray[Any]:
            cells = rows // outputs * grid[0] + rows % outputs // height
            columns = np.arange(0, depth, block) // width
            return np.asarray(values.reshape(-1, grid[1])[np.ix_(cells, columns)])

        return Scaled.of(
            self._codes,
            format,
            shape,
            codes=codes,
            scales=lambda rows: by_block(scales.floats(), rows),
            extras=None if zeros is None else lambda rows: by_block(zeros, rows),
            input_order=order,
        )

    def _cell(self, length: int, cells: int, stated: list[Any]) -> int:
        """How much of an axis a scale covers. The last of a stated size may be cut short."""
        for size in stated:
            if type(size) is int and size > 0 and math.ceil(length / size) == cells:
                return size
        if length % cells:
            self._reject(f"{cells} scales do not fit {length} rows or columns")
        return length // cells

    def _format(self, kind: str, run: int) -> tuple[str, int]:
        return longest_format(kind, run) or self._refuse(f"in runs of {run} with one scale")

    def _input_order(self, suffix: str, depth: int, groups: int) -> Indices | None:
        """Brings each group's inputs together, where they were grouped by their activations."""
        if self._sibling(suffix) not in self._tensors:
            return None
        group_of = self._take(suffix, "I32", shape=(depth,)).array()
        order = np.argsort(group_of, kind="stable")
        if not np.array_equal(group_of[order], np.arange(depth) * groups // depth):
            self._refuse("in groups of unequal sizes")
        return None if np.array_equal(order, np.arange(depth)) else order

    def _by_group(self, outputs: int) -> Tensor:
        scales = self._take(".scales", *STORAGE)
        if scales.shape[1:] != (outputs,):
            self._reject(f"its scales have the shape {scales.shape}")
        return scales.transpose()

    def _bits(self, words: int, numbers: int) -> int:
        if numbers < 1 or 32 * words not in (4 * numbers, 8 * numbers):
            self._refuse("with codes of other than 4 or 8 bits")
        return 32 * words // numbers

    def _matrix(self, *formats: str, stacked: bool = False) -> Tensor:
        codes = self._codes
        if (
            codes.format not in formats
            or len(codes.shape) not in (2, 2 + stacked)
            or 0 in codes.shape
        ):
            self._refuse(f"as {codes.format} of the shape {codes.shape}")
        return codes

    def _sibling(self, suffix: str) -> str:
        """A suffix with a dot replaces `.weight`, and any other follows it."""
        return (self._name.removesuffix(".weight") if suffix[0] == "." else self._name) + suffix

    def _take(self, suffix: str, *formats: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if (tensor := self._tensors.pop(self._sibling(suffix), None)) is None:
            self._reject(f"it lacks {self._sibling(suffix)}")
        if tensor.format not in formats:
            self._refuse(f"with {tensor.name} in {tensor.format}")
        if shape not in (None, tensor.shape) or 0 in tensor.shape:
            self._reject(f"{tensor.name} has the shape {tensor.shape}")
        return tensor

    def _reject(self, problem: str) -> NoReturn:
        raise LoadError(f"{self._codes.name} of {self._model} is inconsistent: {problem}.")

    def _refuse(self, how: str) -> NoReturn:
        raise UnsupportedModelError(
            f"The cpu backend does not read {self._codes.name} of {self._model} {how}."
        )

"""Gives a GGUF file's tensors transformers' names, and undoes what the converter did to them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Context, Decimal
from typing import Any, NoReturn

import numpy as np

from logitd._arrays import Floats
from logitd._models.gguf.file import GgufFile
from logitd._models.gguf.metadata import quoted
from logitd._models.gguf.names import LAYOUTS, TensorLayout
from logitd._models.gguf.scales import with_scales
from logitd._models.tensors import STORAGE, Tensor
from logitd._protocol.errors import LoadError

_NAME = re.compile(r"(?:blk\.(0|[1-9][0-9]{0,8})\.)?([a-z0-9_.]+?)(\.weight|\.bias|\.scale|)")
# The config has the first three, and the last is a reranker's head.
_READ_ELSEWHERE = ("rope_freqs", "rope_factors_short", "rope_factors_long", "cls.output")
_MOST_EXPERT_TENSORS = 1 << 18

Named = Iterator[tuple[str, Tensor]]


class _ZeroCentred(Tensor):
    """A norm's weights, to which the converter added one."""

    def floats(self) -> Floats:
        return super().floats() - 1


class _LogRates(Tensor):
    """A_log, for which the converter stores -exp(A_log)."""

    def floats(self) -> Floats:
        rates = -super().floats()
        if not (np.isfinite(rates) & (rates >= 0)).all():
            raise ValueError(f"{self.name} holds a decay rate that is out of range")
        # Decimal arithmetic is the same on every machine, unlike the C library's log.
        exact = Context(prec=20)
        return np.array([float(exact.ln(Decimal(rate))) for rate in rates.tolist()], np.float32)


@dataclass(frozen=True, eq=False)
class _Transposed(Tensor):
    """Stands for inputs x outputs until the family turns it back, which blocks could not be."""

    stored: Tensor = field(kw_only=True)

    def transpose(self) -> Any:
        return self.stored


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return Tensor.contiguous(tensor.name, tensor.path, tensor.format, tensor.offset, shape)


class _Renaming:
    def __init__(self, file: GgufFile, config: Mapping[str, Any]) -> None:
        self._file, self._config = file, config
        self._model = file.metadata.model
        self._architecture = file.metadata.text("general.architecture")
        self._layout: TensorLayout = LAYOUTS[self._architecture]
        self._expert_tensors = 0

    def __iter__(self) -> Named:
        blocks = self._file.metadata.below(self._architecture).count("block_count")
        layers = self._config.get("num_hidden_layers") or self._config["n_layer"]
        for tensor in with_scales(self._file, self._layout.names):
            if not (match := _NAME.fullmatch(tensor.name)):
                self._refuse(tensor)
            if len(tensor.shape) == 1 and tensor.format not in STORAGE:
                raise LoadError(f"{tensor.name} of {self._model} is a vector in {tensor.format}.")
            layer, stem, suffix = match.groups()
            if stem == "per_layer_token_embd" and (owners := self._config.get("ple_layer_ids")):
                layer = str(owners[0] - 1)
            if layer is None:
                if stem not in _READ_ELSEWHERE:
                    yield self._named(self._layout.outer, stem, suffix, tensor)
            elif int(layer) >= blocks:
                raise LoadError(f"{self._model} has {tensor.name}, but only {blocks} layers.")
            elif int(layer) < layers:
                for name, part in self._in_layer(f"blk.{layer}", stem, suffix, tensor):
                    yield f"{self._layout.layers}.{layer}.{name}", part

    def _in_layer(self, block: str, stem: str, suffix: str, tensor: Tensor) -> Named:
        names = self._layout.names
        if stem.endswith("_exps") and stem + suffix not in names:
            yield from self._experts(stem, suffix, tensor)
            return
        first = 0
        for part, rows in self._fused_rows(block, stem, tensor.shape[0]).items():
            if rows < 1:
                self._reject_shape(tensor)
            yield self._named(names, part, suffix, tensor[first : first + rows])
            first += rows
        if first != tensor.shape[0]:
            self._reject_shape(tensor)

    def _fused_rows(self, block: str, stem: str, rows: int) -> dict[str, int]:
        """The tensors that the converter may have joined into this one, and the rows of each."""
        recurrent = f"{block}.ssm_a" in self._file.tensors
        if stem == "attn_qkv" and not self._layout.fused and not recurrent:
            queries = self._inputs(f"{block}.attn_output") * (1 + self._layout.gated_queries)
            keys = (rows - queries) // 2
            return {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        if stem == "attn_qkv_gate":
            gates = self._inputs(f"{block}.ssm_out")
            return {"attn_qkv": rows - gates, "attn_gate": gates}
        if stem == "ssm_beta_alpha":
            return {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
        if stem.endswith("_down_inject") and (streams := self._config.get("hc_count")):
            return {
                stem.removesuffix("_inject"): rows - streams,
                stem.replace("_down", ""): streams,
            }
        return {stem: rows}

    def _inputs(self, layer: str) -> int:
        if (tensor := self._file.tensors.get(f"{layer}.weight")) is None:
            raise LoadError(f"{self._model} lacks the tensor {layer}.weight.")
        return tensor.shape[-1]

    def _named(
        self, names: Mapping[str, str], stem: str, suffix: str, tensor: Tensor
    ) -> tuple[str, Tensor]:
        if stem + suffix not in names and stem not in names:
            self._refuse(tensor)
        name = names.get(stem + suffix) or names[stem] + suffix
        return name, self._restored(stem, tensor)

    def _restored(self, stem: str, tensor: Tensor) -> Tensor:
        layout, shape = self._layout, tensor.shape
        if layout.pairs_adjacent and stem in ("attn_q", "attn_k"):
            return self._regrouped(tensor, -1, self._config["head_dim"] // 2, 2, swap=(1, 2))
        if layout.qkv_by_head and stem == "attn_qkv":
            heads = self._config["num_attention_heads"]
            return self._regrouped(tensor, 3, heads, -1, swap=(0, 1))
        if layout.zero_centred and "norm" in stem and stem != "ssm_norm":
            return _ZeroCentred(**vars(tensor))
        if layout.transposed and tensor.name.startswith("blk.") and len(shape) == 2:
            place = tensor.name, tensor.path, tensor.format, tensor.offset
            return _Transposed(*place, shape[::-1], tensor.strides, stored=tensor)
        if stem in ("ssm_a", "ssm_d", "ssm_norm"):
            flat = _reshaped(tensor, (math.prod(shape),))
            return _LogRates(**vars(flat)) if stem == "ssm_a" else flat
        if stem in ("ssm_conv1d", "ple_conv1d", "shortconv.conv") and len(shape) == 2:
            return _reshaped(tensor, (shape[0], 1, shape[1]))
        if stem == "ffn_gate_inp_shexp" and len(shape) == 1:
            return _reshaped(tensor, (1, *shape))
        return tensor

    def _regrouped(self, tensor: Tensor, *axes: int, swap: tuple[int, int]) -> Tensor:
        """Takes the rows as three axes, and swaps two of them."""
        group = -int(np.prod(axes))
        if not group or tensor.shape[0] % group or tensor.shape[0] >= 1 << 24:
            self._reject_shape(tensor)
        return tensor[np.arange(tensor.shape[0]).reshape(axes).swapaxes(*swap).ravel()]

    def _experts(self, stem: str, suffix: str, tensor: Tensor) -> Named:
        parts = ["ffn_gate_exps", "ffn_up_exps"] if stem == "ffn_gate_up_exps" else [stem]
        if parts[0] not in self._layout.names:
            self._refuse(tensor)
        self._expert_tensors += tensor.shape[0]
        if (
            len(tensor.shape) != (2 if suffix == ".bias" else 3)
            or tensor.shape[0] != self._config.get("num_local_experts")
            or tensor.shape[1] % len(parts)
            or self._expert_tensors > _MOST_EXPERT_TENSORS
        ):
            self._reject_shape(tensor)
        rows = tensor.shape[1] // len(parts)
        for index, expert in enumerate(tensor.unstack()):
            for number, part in enumerate(parts):
                name = self._layout.names[part].format(index) + suffix
                yield name, expert[number * rows : (number + 1) * rows]

    def _refuse(self, tensor: Tensor) -> NoReturn:
        raise LoadError(
            f"logitd has no use for the tensor {quoted(tensor.name)} of {self._model}, and would "
            "run it wrongly."
        )

    def _reject_shape(self, tensor: Tensor) -> NoReturn:
        raise LoadError(
            f"{tensor.name} of {self._model} has the shape {tensor.shape}, which does not fit the "
            "file's other sizes."
        )


def renamed_tensors(file: GgufFile, config: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in _Renaming(file, config):
        if (other := tensors.setdefault(name, tensor)) is not tensor:
            raise LoadError(f"{file.metadata.model} has both {other.name} and {tensor.name}.")
    return tensors

"""Writes a checkpoint of any family with random weights, which are the same on every machine."""

import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tokenizers
from numpy.typing import NDArray

from logitd._models.config import Config
from logitd._models.families import describe
from logitd._models.tensors import Tensor
from logitd._models.weights import Weights

_HEADER_BYTES = 1 << 20
# Larger tensors of one shape share their bytes, so a real model's file stays small.
_MOST_OF_ITS_OWN = 1 << 20
_TABLE_ROWS = 64


def _noise(name: str, shape: tuple[int, ...]) -> NDArray[np.uint16]:
    """In bfloat16, and of a size that leaves no layer idle."""
    count = math.prod(shape)
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(-(-count // 4)).view("<i2")
    values = bits[:count].astype(np.float32)
    is_vector = len(shape) < 2 or "bias" in name or min(shape[-2:]) == 1
    values *= np.float32((0.4 if is_vector else 1.8 / math.sqrt(min(shape[-2:]))) / 32768)
    values += len(shape) == 1 and not name.endswith(("bias", "A_log"))
    return values.view("<u2")[1::2]


class _InventedWeights(Weights):
    """Adds each tensor that a family asks for to a safetensors file."""

    def __init__(self, model: str, transposed: bool, file: BinaryIO, biases: bool) -> None:
        super().__init__(model, {}, transposed, {})
        self._file, self._has_biases = file, biases
        self._places: dict[object, list[int]] = {}
        self.header: dict[str, Any] = {}
        file.seek(_HEADER_BYTES)

    def __contains__(self, name: str) -> bool:
        return self._has_biases and name.endswith(".bias")

    def expect_layout(self, name: str) -> None:
        pass

    def shape(self, name: str) -> tuple[int, ...]:
        return (_TABLE_ROWS,)

    def take(self, name: str, *shape: int) -> Tensor:
        return self.take_as_stored(name, *shape)

    def take_as_stored(self, name: str, *shape: int) -> Tensor:
        name = self.prefix + name
        key = shape if math.prod(shape) > _MOST_OF_ITS_OWN else name
        if key not in self._places:
            self._places[key] = self._append(_noise(name, shape))
        self.header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": self._places[key]}
        offset = _HEADER_BYTES + self._places[key][0]
        return Tensor.contiguous(name, Path(self._file.name), "BF16", offset, shape)

    def integers(self, name: str, count: int) -> list[int]:
        values = list(range(5, 5 + 2 * count, 2))
        place = self._append(np.array(values, "<i8"))
        self.header[self.prefix + name] = {"dtype": "I64", "shape": [count], "data_offsets": place}
        return values

    def _append(self, values: NDArray[Any]) -> list[int]:
        begin = self._file.tell() - _HEADER_BYTES
        self._file.write(values.tobytes())
        self._file.flush()
        return [begin, begin + values.nbytes]


def write_tokenizer(path: Path, size: int) -> None:
    """Only ids are used, so any tokens will do."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = [*letters, *map(str, range(10, size - len(letters) + 10))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: id for id, name in enumerate(names)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(path))


def write_random_model(folder: Path, config: Mapping[str, Any], biases: bool) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    decoder = describe(Config(folder.name, dict(config)))
    write_tokenizer(folder / "tokenizer.json", decoder.vocab_size)
    with (folder / "model.safetensors").open("wb") as file:
        weights = _InventedWeights(folder.name, decoder.transposed, file, biases)
        decoder.graph_of(weights)
        file.seek(0)
        file.write((_HEADER_BYTES - 8).to_bytes(8, "little"))
        file.write(json.dumps(weights.header).encode().ljust(_HEADER_BYTES - 8))

"""Reads the header of a GGUF file, and trusts none of its counts, offsets and shapes.

`gguf.GGUFReader` makes NumPy arrays of each string, so it takes many seconds over a large
vocabulary, and it checks no count.
"""

import math
import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from logitd._models.gguf.metadata import Metadata, quoted
from logitd._models.tensors import FP8, Tensor, block_size, can_widen
from logitd._protocol.errors import LoadError

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)

_MAGIC = b"GGUF"
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_OLLAMAS_FIRST_MXFP4 = 4
_FP8_TYPE = 43  # newer than the `gguf` package
_LENGTH = struct.Struct("<Q")
# Each is several times what the largest real model needs.
_MOST_HEADER_BYTES = 1 << 27
_MOST_STRINGS = 1 << 22
_MOST_ENTRIES = 1 << 16


def is_gguf(path: Path) -> bool:
    """Whether a file is GGUF, by its name or else its content, as some are named by hash."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) == _MAGIC
    except OSError:
        return False


def shards(first: str) -> list[str]:
    """The names of all the files of a model, given the first."""
    if not (match := SHARD.search(first)):
        return [first]
    stem, count = first[: match.start()], int(match[2])
    return [f"{stem}-{n:05}-of-{count:05}{match[3]}" for n in range(1, count + 1)]


@dataclass(frozen=True)
class GgufFile:
    """All the shards of a model. No weight has been read."""

    paths: list[Path]
    metadata: Metadata
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path, model: str) -> Self:
        metadata, tensors = _read_shard(path, model)
        count, paths = metadata.count("split.count", 0, least=0), [path]
        if count > 1:
            paths = [path.with_name(name) for name in shards(path.name)]
            if metadata.count("split.no", least=0):
                raise LoadError(f"{model} is a later shard of a split model. Give the first.")
            if len(paths) != count or paths[0] != path:
                raise LoadError(
                    f"{model} is the first of {count} shards, so its name must end in "
                    f"-00001-of-{count:05}.gguf."
                )
        for number, shard in enumerate(paths[1:], 1):
            own, more = _read_shard(shard, str(shard))
            if own.count("split.no", least=0) != number or more.keys() & tensors.keys():
                raise LoadError(f"{shard} is not shard {number + 1} of {model}.")
            tensors |= more
        if metadata.count("split.tensors.count", len(tensors), least=0) != len(tensors):
            metadata.reject("split.tensors.count", f"the {len(tensors)} that its shards hold")
        return cls(paths, metadata, tensors)


def _read_shard(path: Path, model: str) -> tuple[Metadata, dict[str, Tensor]]:
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a regular file")
        with path.open("rb") as file:
            if file.read(4) != _MAGIC:
                raise ValueError("it does not start with 'GGUF'; is it a Git LFS pointer?")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _HeaderReader(data).read(path, model)
    except OSError as error:
        raise LoadError(f"Cannot read the GGUF file {path}: {error.strerror}.") from error
    except ValueError as error:
        raise LoadError(f"Cannot read the GGUF file {path}: {error}") from error


class _HeaderReader:
    """Parses a GGUF header. A fault is a `ValueError` with the cause."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = len(_MAGIC)
        self._strings_left = _MOST_STRINGS
        self._place = "the header"

    def read(self, path: Path, model: str) -> tuple[Metadata, dict[str, Tensor]]:
        if (version := self._number("I")) not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise ValueError(f"it is {kind}, and only little-endian versions 2 and 3 are read")
        tensor_count, key_count = self._number("Q"), self._number("Q")
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise ValueError(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
        values: dict[str, Any] = {}
        for number in range(key_count):
            key = self._name(f"key {number}", values)
            values[key] = self._value(self._number("I"))
        metadata = Metadata(model, values)

        entries: dict[str, tuple[int, str, tuple[int, ...]]] = {}
        for number in range(tensor_count):
            name = self._name(f"tensor {number}", entries)
            entries[name] = self._tensor_entry()
        return metadata, {tensor.name: tensor for tensor in self._placed(path, metadata, entries)}

    def _placed(
        self, path: Path, metadata: Metadata, entries: dict[str, tuple[int, str, tuple[int, ...]]]
    ) -> Iterator[Tensor]:
        """Places the tensors, and refuses overlaps, so the file's size bounds their memory."""
        alignment = metadata.count("general.alignment", 32)
        if alignment.bit_count() != 1:
            metadata.reject("general.alignment", "a power of two")
        start = end = self._at + -self._at % alignment
        for name, (offset, format, shape) in sorted(entries.items(), key=lambda item: item[1]):
            weights, size = block_size(format)
            if shape[-1] % weights:
                raise ValueError(f"the rows of {quoted(name)} are not whole blocks of {format}")
            if start + offset < end or offset % alignment:
                raise ValueError(f"{quoted(name)} is misaligned, or overlaps the tensor before it")
            end = start + offset + math.prod(shape) // weights * size
            if end > len(self._data):
                raise ValueError(f"it ends before {quoted(name)} does; was it cut short?")
            yield Tensor.contiguous(name, path, format, start + offset, shape)

    def _tensor_entry(self) -> tuple[int, str, tuple[int, ...]]:
        from gguf import GGMLQuantizationType

        if not 1 <= (axes := self._number("I")) <= 4:
            raise ValueError(f"{self._place} has {axes:,} dimensions")
        shape = tuple(self._number("Q") for _ in range(axes))[::-1]
        if 0 in shape:
            raise ValueError(f"{self._place} is empty")
        kind = self._number("I")
        if kind == _OLLAMAS_FIRST_MXFP4:
            raise ValueError(f"{self._place} has Ollama's retired type 4; pull the model again")
        try:
            format = FP8 if kind == _FP8_TYPE else GGMLQuantizationType(kind).name
        except ValueError:
            raise ValueError(f"{self._place} has the unknown type {kind}") from None
        if format != FP8 and not can_widen(format):
            raise ValueError(f"{self._place} has the type {format}, which logitd cannot run")
        return self._number("Q"), format, shape

    def _name(self, place: str, taken: dict[str, Any]) -> str:
        self._place = f"the name of {place}"
        (name,) = self._strings(1)
        self._place = quoted(name)
        if name in taken:
            raise ValueError(f"it has {self._place} twice")
        return name

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._strings(1)[0]
        if kind != _ARRAY:
            value = self._number(self._code(kind))
            # The shortest decimal that rounds to a float32 is the one that the config had.
            return float(str(np.float32(value))) if self._code(kind) == "f" else value
        kind, count = self._number("I"), self._number("Q")
        if kind == _STRING:
            return self._strings(count)
        item = np.dtype(f"<{self._code(kind)}")
        return np.frombuffer(self._bytes(count * item.itemsize), item)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise ValueError(f"{self._place} has a value of type {kind}, which is not read")
        return _NUMBERS[kind]

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(f"<{code}")))[0]

    def _bytes(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        self._check(self._at)
        return self._data[start : self._at]

    def _strings(self, count: int) -> list[str]:
        """Reads a list of strings, with few calls, as a vocabulary has up to a million."""
        self._strings_left -= count
        if self._strings_left < 0:
            raise ValueError(f"{self._place} claims {count:,} strings, which is too many")
        data, at, strings = self._data, self._at, []
        last = min(len(data), _MOST_HEADER_BYTES)
        for _ in range(count):
            start = at = at + _LENGTH.size
            if start <= last:
                at += _LENGTH.unpack_from(data, start - _LENGTH.size)[0]
            if at > last:
                self._check(at)
            strings.append(data[start:at].decode(errors="replace"))
        self._at = at
        return strings

    def _check(self, end: int) -> None:
        if end > len(self._data):
            raise ValueError(f"it ends before {self._place} does; is it corrupt or cut short?")
        if end > _MOST_HEADER_BYTES:
            raise ValueError(f"{self._place} takes the header past {_MOST_HEADER_BYTES >> 20} MiB")

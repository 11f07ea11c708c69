"""Finds weight files that were cut short or left half written, before they are loaded."""

import os
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from logitd._models.tensors import Tensor, read_safetensors
from logitd._protocol.errors import LoadError

# In a sound file these may be all zeros: offsets, and parts that start at zero or go unused.
_MAY_BE_ZERO = re.compile(
    r"bias|zero|lora_|norm|wpe|pos(ition)?s?_|vis(ion|ual)|audio|projector|mtp\.|nextn"
    r"|^(v|a|mm)\."
)
_NORM = re.compile(r"(norm|ln_\w+)\.weight")
# The rows that pad a vocabulary are often zeros.
_VOCABULARY = re.compile(r"embed|embd|wte|lm_head|^output\.")
_BLOCK = 1 << 16
_TOO_MANY_ZEROS = 256


def check_file(path: Path) -> None:
    """Refuse a damaged safetensors file or pickle."""
    if path.suffix == ".safetensors":
        check_tail(path, read_safetensors(path))
        return
    with path.open("rb") as file:
        is_bare_pickle = file.read(1) == b"\x80"
    # torch saves a zip archive, whose directory is at its end.
    if not is_bare_pickle and not zipfile.is_zipfile(path):
        raise LoadError(f"Cannot read the weights in {path}: it is damaged; was it cut short?")


def check_tail(path: Path, tensors: Iterable[Tensor]) -> None:
    """Refuse a file that is zeros from its last matrix on, as an unfinished download is."""
    ordered = sorted(tensors, key=lambda tensor: tensor.offset)
    if not (matrices := [tensor for tensor in ordered if _is_matrix(tensor)]):
        return
    last = matrices[-1]
    later = [tensor for tensor in ordered if tensor.offset > last.offset]
    start = last.offset
    # To lose a norm is to lose everything. Some norms start at zero, but not the weights before.
    if any(_NORM.search(tensor.name) for tensor in later) and not _VOCABULARY.search(last.name):
        start = max(start, later[0].offset - _TOO_MANY_ZEROS)
    if _is_zero_from(path, start):
        raise LoadError(
            f"{path} is damaged: it holds only zeros from {last.name!r} to its end. A download "
            "or a copy that did not finish leaves such a file. Delete it, and get it again."
        )


def _is_matrix(tensor: Tensor) -> bool:
    shape = tensor.shape
    return len(shape) > 1 and min(shape[-2:]) > 1 and not _MAY_BE_ZERO.search(tensor.name)


def _is_zero_from(path: Path, start: int) -> bool:
    """Whether a file is zeros from `start` on. It reads backwards, to stop early."""
    with path.open("rb") as file:
        for end in range(file.seek(0, os.SEEK_END), start, -_BLOCK):
            block = file.read(end - file.seek(max(start, end - _BLOCK)))
            if block != bytes(len(block)):
                return False
    return True

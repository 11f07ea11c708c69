"""A lower bound on a text's tokens that costs a small fraction of encoding it."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from logitd._text.tokenizer.loading import Settings, steps

_RUN = 4
_HASH_BITS = 22
_SLICE = 1 << 18


def _runs(data: bytes) -> NDArray[np.uint32]:
    """A hash of the four bytes that start at each place."""
    runs = np.ndarray((max(len(data) - _RUN + 1, 0),), np.uint32, data, strides=(1,))
    hashes: NDArray[np.uint32] = runs * np.uint32(0x9E3779B1)
    hashes >>= np.uint32(32 - _HASH_BITS)
    return hashes


def _keeps_text(step: Settings) -> bool:
    if step["type"] == "Replace":
        return bool(step["pattern"] == {"String": " "} and step["content"] == "▁")
    kinds = ("NFC", "Prepend", "ByteLevel", "Metaspace", "Digits", "Split", "Punctuation")
    return step["type"] in kinds and step.get("behavior") != "Removed"


class LengthBound:
    """Bounds a text's tokens in two ways, by the longest token that holds each run of four bytes:

    - A run that no token holds has a boundary in it, and a boundary lies in three runs.
    - A byte whose token has at most n bytes takes up at least 1/n of a token.

    Both need tokens that spell out the whole text, so the bound is 0 for a tokenizer that may
    drop or merge characters. A collision of hashes can only lower it.
    """

    def __init__(self, pipeline: Tokenizer, table: list[bytes], lacking: bytes) -> None:
        lengths = np.fromiter(map(len, table), np.int64, len(table))
        runs = _runs(b"".join(table))
        owners = np.arange(len(table)).repeat(lengths)
        inside = owners[: len(runs)] == owners[_RUN - 1 :]
        self._longest = np.zeros(1 << _HASH_BITS, np.min_scalar_type(int(lengths.max())))
        sizes = lengths[owners[: len(runs)][inside]].astype(self._longest.dtype)
        np.maximum.at(self._longest, runs[inside], sizes)

        around = steps(pipeline)
        self._lacking = lacking
        self._composes = any(step["type"] == "NFC" for step in around.normalizer)
        self._metaspace = around.metaspace
        added = pipeline.get_added_tokens_decoder().values()
        greedy = "|".join(re.escape(t.content) for t in added if t.lstrip or t.rstrip)
        self._swallows_space = re.compile(greedy) if greedy else None
        falls_back = getattr(pipeline.model, "byte_fallback", False) and not lacking
        self._holds = (around.byte_level or falls_back) and all(
            map(_keeps_text, around.normalizer + around.pre_tokenizer)
        )

    def __call__(self, texts: Sequence[str]) -> int:
        """Returns a lower bound on the texts' tokens in all, each being encoded on its own."""
        if not self._holds:
            return 0
        if self._composes:
            texts = [text for text in texts if unicodedata.is_normalized("NFC", text)]
        if self._metaspace:
            texts = [text.replace("▁", " ") for text in texts]
        if pattern := self._swallows_space:
            texts = [part.strip() for text in texts for part in pattern.split(text)]
        data = "".join(texts).encode(errors="ignore").translate(None, self._lacking)
        # Less one for the token that a slice may cut in two.
        starts = range(0, len(data), _SLICE)
        return sum(max(self._within(data[at : at + _SLICE]) - 1, 0) for at in starts)

    def _within(self, data: bytes) -> int:
        longest = self._longest.take(_runs(data))
        boundaries = (len(longest) - int(np.count_nonzero(longest))) // (_RUN - 1)
        # A byte lies in four runs.
        longest = np.maximum(longest[:-1], longest[1:])
        longest = np.maximum(longest[:-2], longest[2:])
        counts = np.bincount(longest)
        shares = counts / np.maximum(np.arange(len(counts)), _RUN - 1)
        return max(boundaries, int(shares.sum()))

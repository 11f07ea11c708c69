"""Version 1 of the interface in bytes. `include/logitd_sampler.h` says the same in C."""

import struct
from typing import NamedTuple

import numpy as np

from logitd._engine.jobs.search.program import ProgramSetup

ALLOC_EXPORT = "sampler_v1_alloc"
STEP_EXPORT = "sampler_v1_step"
ALIGNMENT = 16
WORD = 4

CTX_FIXED = struct.Struct("<13I")
"""size, n_vocab, n_eos, *eos, seed, max_rows, max_tokens, prompt_len, *prompt, args_len, *args,
*vocab_offsets, *vocab_bytes"""
CTX_STEP = struct.Struct("<5I")
"""step, n_rows, *rows, n_next, *next"""
CTX_PLAN = struct.Struct("<3I")
"""n_next, *next, hold"""
CTX_OUTPUT = struct.Struct("<4I")
"""log_len, *log, result_len, *result"""
STEP_OFFSET = CTX_FIXED.size
PLAN_OFFSET = STEP_OFFSET + 3 * WORD
OUTPUT_OFFSET = PLAN_OFFSET + CTX_PLAN.size
CTX_SIZE = OUTPUT_OFFSET + CTX_OUTPUT.size

ROW = struct.Struct("<4I2fI")
"""len, *tokens, *logits, ended, logprob, score, tag"""
NEXT = struct.Struct("<5IfI")
"""row, op, back, n, *data, score, tag"""


class PackedVocabulary(NamedTuple):
    size: int
    offsets: bytes
    text: bytes

    @classmethod
    def pack(cls, token_bytes: list[bytes], size: int) -> "PackedVocabulary":
        """Packs the tokens' bytes. A head's rows beyond the tokenizer's have none."""
        pieces = token_bytes[:size]
        lengths = np.zeros(size + 1, np.int64)
        lengths[1 : len(pieces) + 1] = [len(piece) for piece in pieces]
        return cls(size, lengths.cumsum().astype("<u4").tobytes(), b"".join(pieces))


class BufferLayout:
    """The addresses of the host's buffers, in a block that starts at `start`."""

    def __init__(
        self, start: int, setup: ProgramSetup, vocabulary: PackedVocabulary, args: bytes
    ) -> None:
        self.end = _align(start)
        self.ctx = self._take(CTX_SIZE)
        self.rows = self._take(setup.max_rows * ROW.size)
        self.next = self._take(2 * setup.max_rows * NEXT.size)
        self.eos = self._take(len(setup.eos_ids) * WORD)
        self.prompt = self._take(len(setup.prompt) * WORD)
        self.args = self._take(len(args))
        self.vocab_offsets = self._take(len(vocabulary.offsets))
        self.vocab_bytes = self._take(len(vocabulary.text))
        self.tokens = [self._take(setup.max_tokens * WORD) for _ in range(setup.max_rows)]
        self.logits = [self._take(vocabulary.size * WORD) for _ in range(setup.max_rows)]

    def _take(self, size: int) -> int:
        address, self.end = self.end, _align(self.end + size)
        return address


def _align(address: int) -> int:
    return -(-address // ALIGNMENT) * ALIGNMENT

"""A tokenizer as llguidance needs it."""

import re
from functools import cached_property

from logitd._text.tokenizer.tokenizer import Tokenizer

# llguidance marks special tokens with this byte, which valid UTF-8 never holds.
_MARKER = b"\xff"


class GrammarVocabulary:
    """Adapts a tokenizer to the attributes and the call of `llguidance.TokenizerWrapper`.

    The bytes are the tokenizer's own table, so a mask and the reply's text cannot disagree.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self.size = vocab_size
        table = tokenizer.token_bytes[:vocab_size] + [b""] * (vocab_size - tokenizer.size)
        self.tokens = [b"" if _MARKER in data else data for data in table]
        self.longest = max(map(len, self.tokens))
        self.ends = frozenset(token for token in tokenizer.eos_ids if token < vocab_size)
        self._special = frozenset(t for t in tokenizer.special_ids | self.ends if t < vocab_size)
        self.special_token_ids = sorted(self._special)
        if not self.ends:  # llguidance needs one, so it gets an id that the model cannot draw.
            self.tokens.append(_MARKER + b"<end>")
        self.eos_token_id = min(self.ends, default=vocab_size)
        self._byte_tokens = {
            data[0]: token
            for token, data in enumerate(self.tokens)
            if len(data) == 1 and token not in self._special
        }

    def __call__(self, text: str) -> list[int]:
        """Ordinary tokens that spell exactly `text`: the tokenizer's own, wherever those do."""
        if not isinstance(text, str):
            raise TypeError("The wrapper sends bytes unless this raises.")
        ids: list[int] = self._tokenizer.encode_fragment(text).tolist()
        ordinary = self._special.isdisjoint(ids) and max(ids, default=0) < self.size
        if ordinary and b"".join([self.tokens[token] for token in ids]) == text.encode():
            return ids
        # It read a special token in the text, normalised a character, or dropped one.
        if len(text) > 1:
            return self(text[: len(text) // 2]) + self(text[len(text) // 2 :])
        # Where a byte has no token any other will do, as the matcher then refuses it.
        stand_in = next(iter(self._byte_tokens.values()), 0)
        return [self._byte_tokens.get(byte, stand_in) for byte in text.encode()]

    def token_named(self, text: str) -> int | None:
        return self._tokenizer.single_token(text)

    @cached_property
    def never_inside(self) -> frozenset[int]:
        """The tokens that cannot be part of a text."""
        textless = (token for token, data in enumerate(self.tokens) if not data)
        return self.ends.union([self.eos_token_id], textless)

    def split(self, text: str) -> list[str | int]:
        """The text in runs of characters, with the id of each special token that it names."""
        named: dict[str, str | int] = {
            self.tokens[token].decode(): token
            for token in self._tokenizer.encode_fragment(text).tolist()
            if token in self._special and self.tokens[token].decode() in text
        }
        runs = re.split(f"({'|'.join(map(re.escape, named))})", text) if named else [text]
        return [named.get(run, str(run)) for run in runs if run]

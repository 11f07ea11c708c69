"""What each of a model's token ids is called, and what it spells."""

from collections.abc import Callable
from functools import cache, cached_property, partial

from logitd._text.tokenizer.display import token_names
from logitd._text.tokenizer.tokenizer import Tokenizer
from logitd._text.tokenizer.words import (
    Spelling,
    WordEdges,
    WordParts,
    spellings_of,
    word_edges,
    word_parts,
)


class Vocabulary:
    """Each table is made when it is first needed. `size` is the number of the head's rows."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.size = size

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """An id that only pads the head has none."""
        return self._tokenizer.token_bytes + [b""] * (self.size - self._tokenizer.size)

    @cached_property
    def names(self) -> list[str]:
        """How each id is shown in logprobs."""
        return token_names(self._tokenizer, self.size)

    @cached_property
    def id_names(self) -> list[str]:
        """The names under `return_tokens_as_token_ids`."""
        return [f"token_id:{token}" for token in range(self.size)]

    @cached_property
    def spellings(self) -> list[bytes]:
        """What each id adds to generated text."""
        spellings = self.token_bytes.copy()
        for token in self._tokenizer.eos_ids:
            spellings[token] = b""
        return spellings

    @cached_property
    def word_edges(self) -> WordEdges:
        return word_edges(self._tokenizer, self.size)

    @cached_property
    def word_parts(self) -> WordParts:
        ends = [token for token in self._tokenizer.eos_ids if token < self.size]
        return word_parts(self.spellings[: self.size], ends)

    @cached_property
    def spellings_of(self) -> Callable[[str], list[Spelling]]:
        """The ways to write a whitespace character in several tokens."""
        return cache(partial(spellings_of, vocabulary=self.spellings[: self.size]))

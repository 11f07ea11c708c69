"""Words, which are split on whitespace, and the tokens that mark their edges."""

import codecs
import unicodedata
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from logitd._arrays import Flags, Ids, Places
from logitd._text.tokenizer.tokenizer import Tokenizer


class WordEdges(NamedTuple):
    """Which tokens mark the edges of words, as a flag for every id of the head."""

    opens_with_space: Flags
    closes_with_space: Flags
    ends_sequence: Flags
    ends_word: Flags
    """It starts with whitespace, or is end-of-sequence."""
    starts_text: Flags
    """It does not start with whitespace, or is end-of-sequence."""


def word_edges(tokenizer: Tokenizer, vocab_size: int) -> WordEdges:
    texts = [data.decode(errors="replace") for data in tokenizer.token_bytes[:vocab_size]]
    texts += [""] * (vocab_size - len(texts))
    opens = np.array([text[:1].isspace() for text in texts])
    closes = np.array([text[-1:].isspace() for text in texts])
    is_end = np.isin(np.arange(vocab_size), tokenizer.eos_ids)
    return WordEdges(opens, closes, is_end, opens | is_end, ~opens | is_end)


def word_start(data: bytes) -> tuple[bytes, bool]:
    """The letters, digits and marks that some bytes start with, and whether another follows."""
    if data.isalnum():
        return data, False
    text, _ = codecs.utf_8_decode(data, "replace", False)
    word = "".join(takewhile(lambda each: unicodedata.category(each)[0] in "LMN", text))
    return word.encode(), len(word) < len(text)


class WordParts(NamedTuple):
    """The ids that can stand at each place in a word, where punctuation also ends one."""

    after_space: Places
    in_word: Places
    in_character: Places
    ends_word: Places


def word_parts(spellings: Sequence[bytes], ends: Sequence[int]) -> WordParts:
    kinds: tuple[list[int], ...] = [], [], [], list(ends)
    after_space, in_word, in_character, ends_word = kinds
    for token, data in enumerate(spellings):
        if data[:1] == b" " and word_start(data[1:]) != (b"", True):
            after_space.append(token)
        if b"\x80" <= data < b"\xc0":
            in_character.append(token)
        elif data:
            (ends_word if word_start(data) == (b"", True) else in_word).append(token)
    return WordParts(*(np.array(each, np.int64) for each in kinds))


class Spelling(NamedTuple):
    """One way to write a character in several tokens."""

    firsts: tuple[int, ...]
    """The tokens that spell a part of it."""
    rest: bytes
    lasts: Ids
    """All the tokens that start with the rest."""


def spellings_of(character: str, vocabulary: Sequence[bytes]) -> list[Spelling]:
    found, unfinished = [], [(tuple[int, ...](), character.encode())]
    while unfinished:
        firsts, rest = unfinished.pop()
        near = [(token, data) for token, data in enumerate(vocabulary) if data[:1] == rest[:1]]
        if firsts and (lasts := [token for token, data in near if data.startswith(rest)]):
            found.append(Spelling(firsts, rest, np.array(lasts, np.int32)))
        unfinished += (
            ((*firsts, token), rest[len(data) :])
            for token, data in near
            if len(data) < len(rest) and rest.startswith(data)
        )
    return found


class WordSpans(NamedTuple):
    """The words of several texts, in order."""

    words: list[str]
    source: Places
    """The number of each one's text."""
    starts: Places
    ends: Places


def split_words(texts: Sequence[str]) -> WordSpans:
    # Every text is followed by a space, so the runs of other characters are the words.
    joined = " ".join([*texts, ""])
    characters = np.frombuffer(joined.encode("utf-32-le"), "<U1")
    edges = np.flatnonzero(np.diff(np.strings.isspace(characters), prepend=True))
    bases = text_bases(texts)
    source = np.searchsorted(bases, edges[::2], "right") - 1
    return WordSpans(
        joined.split(), source, edges[::2] - bases[source], edges[1::2] - bases[source]
    )


def text_bases(texts: Sequence[str]) -> Places:
    """Where each text would start if they were joined with spaces."""
    lengths = np.fromiter(map(len, texts), np.int64, len(texts)) + 1
    bases: Places = np.cumsum(lengths) - lengths
    return bases

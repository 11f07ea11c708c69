"""Compares the ids of a model's ordinary tokens with those of a tokenizer from elsewhere."""

import re
from collections import Counter
from pathlib import Path

from logitd._models.gguf.metadata import TokenType
from logitd._models.gguf.text import GgufVocabulary
from logitd._protocol.errors import LoadError
from logitd._text.tokenizer import loading
from logitd._text.tokenizer.tokenizer import Tokenizer

# Ids that a vocabulary sets aside, for those who tune the model to rename.
_SPARE = re.compile(r"[<\[]\|?(unused|reserved|control|extra|pad)[\w-]*\|?[>\]]", re.IGNORECASE)


def ids_in_folder(folder: Path, trust_remote_code: bool) -> dict[str, int]:
    """The id of each token that is not an added one. Empty if no tokenizer can be read."""
    if not loading.has_tokenizer(folder):
        return {}
    try:
        pipeline = loading.load(folder, {}, trust_remote_code).pipeline
    except LoadError:  # A broken tokenizer is one reason to supply another.
        return {}
    added, ids = pipeline.get_added_tokens_decoder(), pipeline.get_vocab(with_added_tokens=False)
    return {text: token for text, token in ids.items() if token not in added}


def ids_in_gguf(vocabulary: GgufVocabulary) -> dict[str, int]:
    """The id of each normal token, unless the file has its text twice."""
    texts, counts = vocabulary.tokens, Counter(vocabulary.tokens)
    return {texts[t]: t for t in vocabulary.of_kind(TokenType.NORMAL) if counts[texts[t]] == 1}


def first_misplaced(ids: dict[str, int], tokenizer: Tokenizer) -> str | None:
    """The first of these tokens to which the tokenizer gives another id, or none."""
    wrong = (
        text
        for text, token in ids.items()
        if tokenizer.token_id(text) != token and not _SPARE.fullmatch(text)
    )
    return min(wrong, key=ids.__getitem__, default=None)

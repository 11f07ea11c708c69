"""Finds, checks and opens the model that `--draft-model` names."""

import logging
import os
from dataclasses import replace

from logitd._backends.base import Backend
from logitd._engine.draft_model import DraftModel
from logitd._interface.options import Options
from logitd._protocol.errors import LoadError
from logitd._serving.catalog import ModelSources
from logitd._text.tokenizer.tokenizer import Tokenizer
from logitd._text.tokenizer.vocabulary import first_difference


def _spelled(tokenizer: Tokenizer) -> list[bytes]:
    """What each id spells. Models of one family differ in the markers and padding at the end."""
    spelled, added = list(tokenizer.token_bytes), set(tokenizer.added_ids.values())
    while spelled and (not spelled[-1] or len(spelled) - 1 in added):
        spelled.pop()
    return spelled


class DraftFiles:
    """Creating it reads no weights, so a wrong draft is refused before any model loads."""

    def __init__(self, options: Options, tokenizer: Tokenizer) -> None:
        name = os.fspath(options.draft_model or "")
        self._options = replace(options, model=name, revision=None, adapter=None)
        if not options.draft:
            raise LoadError("--no-draft contradicts --draft-model. Pass one.")
        if self._options.is_remote:
            raise LoadError(f"--draft-model must be a local model, and {name} is a server.")
        self._sources = ModelSources(self._options)
        if difference := first_difference(_spelled(tokenizer), _spelled(self._sources.tokenizer)):
            raise LoadError(
                f"--draft-model needs the vocabulary of {options.model}, and that of {name} "
                f"differs: {difference}."
            )

    def open(self, main: Backend, tokens: int) -> DraftModel:
        """Opens it beside the main model, whose cache holds so many tokens."""
        if not main.draft_tokens:
            raise LoadError("--draft-model cannot be used: this model cannot take a guess back.")
        # Its rounding changes no result, so it takes the fastest arithmetic.
        dtype = self._options.dtype if main.numerics.library else "int8"
        logging.getLogger("logitd").info("Opening the draft model, %s.", self._options.model)
        try:
            backend = self._sources.open_backend(main.name, dtype)
        except LoadError:
            backend = self._sources.open_backend("auto", None)
        try:
            return DraftModel(backend, len(self._sources.adapters), tokens, main.vocab_size)
        except BaseException:
            backend.close()
            raise

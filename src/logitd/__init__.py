"""Score, sample and steer language models."""

import importlib
from typing import TYPE_CHECKING, Any

from logitd._protocol.errors import LoadError, LogitdError, RequestError
from logitd._version import __version__

if TYPE_CHECKING:
    from logitd._entrypoints.python.classifications import Classification, Classifications
    from logitd._entrypoints.python.compare import Comparison, compare
    from logitd._entrypoints.python.model import LanguageModel, load
    from logitd._entrypoints.python.scores import ScoredText, TextScores
    from logitd._protocol.decisions import Decision
    from logitd._protocol.heads import Ranking
    from logitd._protocol.replies import (
        ChatCompletion,
        ChatCompletionChunk,
        Completion,
        CompletionChunk,
        Loglikelihood,
    )
    from logitd._protocol.responses.reply import Response
    from logitd._samplers.python.public import Program
    from logitd._scoring.next_words import NextWord
    from logitd._scoring.totals import Perplexity

__all__ = [
    "ChatCompletion",
    "ChatCompletionChunk",
    "Classification",
    "Classifications",
    "Comparison",
    "Completion",
    "CompletionChunk",
    "Decision",
    "LanguageModel",
    "LoadError",
    "LogitdError",
    "Loglikelihood",
    "NextWord",
    "Perplexity",
    "Program",
    "Ranking",
    "RequestError",
    "Response",
    "ScoredText",
    "TextScores",
    "__version__",
    "compare",
    "load",
]

_MODULES = {
    "_entrypoints.python.model": ("LanguageModel", "load"),
    "_entrypoints.python.classifications": ("Classification", "Classifications"),
    "_entrypoints.python.scores": ("ScoredText", "TextScores"),
    "_entrypoints.python.compare": ("Comparison", "compare"),
    "_protocol.decisions": ("Decision",),
    "_protocol.heads": ("Ranking",),
    "_protocol.replies": (
        "ChatCompletion",
        "ChatCompletionChunk",
        "Completion",
        "CompletionChunk",
        "Loglikelihood",
    ),
    "_protocol.responses.reply": ("Response",),
    "_scoring.next_words": ("NextWord",),
    "_scoring.totals": ("Perplexity",),
    "_samplers.python.public": ("Program",),
}


def __getattr__(name: str) -> Any:
    # Every command imports this package, and most never need NumPy or pydantic from it.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"logitd.{module}"), name)
    raise AttributeError(f"module 'logitd' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

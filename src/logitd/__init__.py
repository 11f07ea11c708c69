"""Score, sample and steer language models."""

import importlib
from typing import TYPE_CHECKING, Any

from logitd._protocol.errors import LoadError, LogitdError, RequestError
from logitd._version import __version__

if TYPE_CHECKING:
    from logitd._api import LanguageModel, load
    from logitd._api.chunks import ChatCompletionChunk, CompletionChunk
    from logitd._api.classifications import Classification, Classifications
    from logitd._api.scores import ScoredText, TextScores
    from logitd._compare.api import Comparison, compare
    from logitd._protocol.decisions import Decision
    from logitd._protocol.replies import ChatCompletion, Completion, Loglikelihood
    from logitd._protocol.response_replies import Response
    from logitd._service.perplexity import Perplexity
    from logitd._steering.python import Program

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
    "Perplexity",
    "Program",
    "RequestError",
    "Response",
    "ScoredText",
    "TextScores",
    "__version__",
    "compare",
    "load",
]

_MODULES = {
    "_api": ("LanguageModel", "load"),
    "_api.chunks": ("ChatCompletionChunk", "CompletionChunk"),
    "_api.classifications": ("Classification", "Classifications"),
    "_api.scores": ("ScoredText", "TextScores"),
    "_compare.api": ("Comparison", "compare"),
    "_protocol.decisions": ("Decision",),
    "_protocol.replies": ("ChatCompletion", "Completion", "Loglikelihood"),
    "_protocol.response_replies": ("Response",),
    "_service.perplexity": ("Perplexity",),
    "_steering.python": ("Program",),
}


def __getattr__(name: str) -> Any:
    # Every command imports this package, and most never need NumPy or pydantic from it.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"logitd.{module}"), name)
    raise AttributeError(f"module 'logitd' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

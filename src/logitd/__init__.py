"""Score, sample and steer language models."""

import importlib
from typing import TYPE_CHECKING, Any

from logitd._protocol.errors import LoadError, LogitdError, RequestError
from logitd._version import __version__

if TYPE_CHECKING:
    from logitd._api import LanguageModel, load
    from logitd._compare.api import Comparison, compare
    from logitd._protocol.replies import ChatCompletion, Completion, Loglikelihood
    from logitd._service.perplexity import Perplexity

__all__ = [
    "ChatCompletion",
    "Comparison",
    "Completion",
    "LanguageModel",
    "LoadError",
    "LogitdError",
    "Loglikelihood",
    "Perplexity",
    "RequestError",
    "__version__",
    "compare",
    "load",
]


def __getattr__(name: str) -> Any:
    # Every command imports this package, and most never need NumPy or pydantic from it.
    if name in __all__:
        module = "_compare.api" if name in ("Comparison", "compare") else "_api"
        return getattr(importlib.import_module(f"logitd.{module}"), name)
    raise AttributeError(f"module 'logitd' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""The Python front end: `logitd.load`."""

from logitd._api.model import LanguageModel, load
from logitd._api.options import make_options

__all__ = ["LanguageModel", "load", "make_options"]

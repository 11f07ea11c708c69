"""The Python front end: `logitd.load`."""

from logitd._entrypoints.python.model import LanguageModel, load
from logitd._entrypoints.python.options import make_options

__all__ = ["LanguageModel", "load", "make_options"]

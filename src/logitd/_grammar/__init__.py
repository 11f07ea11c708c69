"""Grammars as constraints, on llguidance."""

from logitd._grammar.compiler import Grammars

__all__ = ["Grammars"]

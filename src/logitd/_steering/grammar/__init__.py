"""Grammars as constraints, on llguidance."""

from logitd._steering.grammar.compiler import Grammars

__all__ = ["Grammars"]

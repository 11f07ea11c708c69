"""Grammars as constraints, on llguidance."""

from logitd._steering.grammar.compiler import Grammars, library_version

__all__ = ["Grammars", "library_version"]

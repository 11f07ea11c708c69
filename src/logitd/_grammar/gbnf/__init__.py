"""GBNF, llama.cpp's grammar format, translated to Lark with its character-level meaning."""

from logitd._grammar.gbnf.parser import is_gbnf
from logitd._grammar.gbnf.writer import to_lark

__all__ = ["is_gbnf", "to_lark"]

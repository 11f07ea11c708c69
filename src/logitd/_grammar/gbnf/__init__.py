"""GBNF, llama.cpp's grammar format, translated to Lark with its character-level meaning."""

"""Grammars as constraints, on llguidance."""

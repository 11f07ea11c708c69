"""Walks on the token tree: score, sample and search."""

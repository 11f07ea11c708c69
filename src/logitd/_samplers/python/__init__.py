"""Samplers in Python: a function that edits a row, or a `logitd.Program`."""

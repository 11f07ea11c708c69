"""Samplers in Python: a function that edits a row, or a `logitd.Program`."""

from logitd._samplers.python.host import load_sampler
from logitd._samplers.python.public import Program, Sampler

__all__ = ["Program", "Sampler", "load_sampler"]

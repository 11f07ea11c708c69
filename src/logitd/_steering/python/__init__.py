"""Samplers in Python: a function that edits a row, or a `logitd.Program`."""

from logitd._steering.python.host import load_sampler
from logitd._steering.python.public import Program, Sampler

__all__ = ["Program", "Sampler", "load_sampler"]

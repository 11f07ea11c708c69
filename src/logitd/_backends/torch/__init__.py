"""The causal models of transformers, on any device that torch drives."""

from logitd._backends.torch.backend import open_torch

__all__ = ["open_torch"]

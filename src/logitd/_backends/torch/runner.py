"""What the two ways of running the layers have in common."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from logitd._backends.base import Segment


class LayerRunner(Protocol):
    def token_bytes(self) -> int:
        """Memory that the layers keep for one token. Known once something has run."""

    def allocate(self, slots: int) -> None:
        """Forget everything, and keep at most this many tokens from now on."""

    def run(self, segments: Sequence[Segment]) -> Tensor:
        """Run the layers, and return the new positions' states, segment after segment."""


def indices(values: NDArray[Any], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device=device)

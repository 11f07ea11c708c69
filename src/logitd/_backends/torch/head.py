"""The head of a transformers model whose layers have been freed."""

import numpy as np
import torch
from torch import Tensor

from logitd._arrays import Floats
from logitd._backends.torch.inference import inference
from logitd._backends.torch.network import Network


class TorchHead:
    def __init__(self, network: Network) -> None:
        self._network = network

    @inference
    def on_device(self, hidden_states: Floats) -> Tensor:
        network = self._network
        states = torch.tensor(hidden_states, dtype=network.state_dtype, device=network.device)
        return network.logits(states)

    def logits(self, hidden_states: Floats) -> Floats:
        return np.ascontiguousarray(self.on_device(hidden_states).cpu().numpy())

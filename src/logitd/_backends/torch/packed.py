"""The packed path: all segments as one row of tokens, with attention on the tree's cache."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from logitd._backends.base import Segment
from logitd._backends.torch.attention import (
    IMPLEMENTATION,
    CannotPackError,
    KeyValueStore,
    PackedBatch,
    current_batch,
)
from logitd._backends.torch.devices import indices
from logitd._backends.torch.network import Network

# Any other kind of layer passes state along the row, and so from one sequence into the next.
_PACKABLE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}


class PackedRunner:
    """Runs segments packed, with our attention. Raises `CannotPackError` if it cannot."""

    def __init__(self, network: Network) -> None:
        model = network.model
        config = model.config.get_text_config(decoder=True)
        if others := set(getattr(config, "layer_types", None) or ()) - _PACKABLE_LAYERS:
            raise CannotPackError(f"it has {' and '.join(sorted(others))} layers")
        if not (model.is_backend_compatible() and network.takes_positions):
            raise CannotPackError("its attention cannot be replaced")
        # Llama 4 scales by the row's number, and only thousands of rows in: too far for a check.
        if getattr(config, "attn_temperature_tuning", False):
            raise CannotPackError("it scales attention by a position that cannot be given")
        model.set_attn_implementation(IMPLEMENTATION)
        self._network = network
        self._store = KeyValueStore(0)

    def token_bytes(self) -> int:
        """Memory that the layers keep for one token. Known once something has run."""
        return sum(keys[0].nbytes + values[0].nbytes for keys, values in self._store.layers)

    def allocate(self, slots: int) -> None:
        """Forgets everything, and keeps at most this many tokens from now on."""
        self._store = KeyValueStore(slots)

    def run(self, segments: Sequence[Segment]) -> Tensor:
        """Runs the layers, and returns the new positions' states, segment after segment."""
        device = self._network.device
        tokens = indices(np.concatenate([each.tokens[each.start :] for each in segments]), device)
        positions = np.concatenate([np.arange(each.start, len(each.tokens)) for each in segments])
        reset = current_batch.set(PackedBatch(segments, self._store, device))
        try:
            states, _ = self._network.states(
                tokens,
                position_ids=indices(positions, device)[None],
                # Without it, transformers guesses where sequences begin, and alters the rule.
                attention_mask=torch.ones_like(tokens)[None],
                use_cache=False,
            )
        finally:
            current_batch.reset(reset)
        return states

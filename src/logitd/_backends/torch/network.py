"""A transformers model, cut into its layers and its head."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from logitd._arrays import Floats
from logitd._backends.torch.inference import inference

# Where a forward takes and returns its cache. The name varies by family and by version.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# These wrap a language model in masks for images, which text does not need and packing cannot use.
_SKIPPED_WRAPPERS = ("gemma4", "gemma4_unified")


class Network:
    """Runs a model's layers to get each token's state, and its head on stored states.

    Many families scale or cap around `lm_head`. So the head is not rebuilt here: it is the model's
    own forward, with the layers replaced by their stored result. Where that cut does not give the
    model's logits, the state is the logits themselves.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device: torch.device = model.device
        self._body = self._layers = model
        self._body_output: Any = None
        self._linear: torch.nn.Linear | None = None

        sample = torch.arange(3, 7, device=self.device)
        with _outputs_of_parts(model) as parts:
            logits = self.own_logits(sample)
        if parts:
            self._body, self._body_output = parts[-1]
            self._layers = parts[0 if model.config.model_type in _SKIPPED_WRAPPERS else -1][0]
        if not self._gives(logits, lambda: self.logits(self.states(sample, use_cache=False)[0])):
            self._body = self._layers = model
        states, _ = self.states(sample, use_cache=False)

        head = model.get_output_embeddings()
        if type(head) is torch.nn.Linear and self._body is not model:
            self._linear = head
            if not self._gives(
                logits[:, 3:7].diagonal(), lambda: self.token_logits(states, sample)
            ):
                self._linear = None

        self.vocab_size: int = logits.shape[-1]
        self.state_width: int = states.shape[-1]
        self.state_dtype: torch.dtype = states.dtype
        parameters = inspect.signature(self._layers.forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in parameters), None)
        self.takes_positions = "position_ids" in parameters

    @property
    def is_cut(self) -> bool:
        """Whether a state is a hidden state, rather than the logits themselves."""
        return self._body is not self.model

    def drop_layers(self) -> None:
        """Free the weights that `logits` does not read. Nothing else works afterwards."""
        embedding = self.model.get_input_embeddings()
        head = self.model.get_output_embeddings()
        # A head with no module of its own may read the embedding's weights.
        kept = set((embedding if head is None else head).modules())
        for module in set(self._body.modules()) - kept:
            for name, weight in list(module.named_parameters(recurse=False)):
                # Not in place, since the head may be tied to it.
                setattr(module, name, torch.nn.Parameter(weight.new_empty(0), requires_grad=False))

    def own_logits(self, tokens: Tensor) -> Tensor:
        """Runs the model's forward untouched, which every other route must agree with."""
        return self.model(input_ids=tokens[None], use_cache=False).logits[0].float()

    def states(self, tokens: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """Runs the layers. Returns a state for each token, and their whole output."""
        output = self._layers(input_ids=tokens[None], **inputs)
        states = output.logits if self._body is self.model else output.last_hidden_state
        return states[0], output

    def logits(self, states: Tensor) -> Tensor:
        if self._body is self.model:
            return states.float()
        output = dataclasses.replace(self._body_output, last_hidden_state=states[None])
        with _forward_replaced(self._body, lambda *_, **__: output):
            return self.own_logits(torch.zeros(len(states), dtype=torch.long, device=self.device))

    def token_logits(self, states: Tensor, tokens: Tensor) -> Tensor:
        """The logit of `tokens[i]` after `states[i]`."""
        if self._linear is None:
            return self.logits(states).gather(1, tokens[:, None])[:, 0]
        weight = self._linear.weight[tokens]
        bias = None if self._linear.bias is None else self._linear.bias[tokens]
        with _forward_replaced(self._linear, lambda x: torch.nn.functional.linear(x, weight, bias)):
            return self.logits(states).diagonal()

    def _gives(self, expected: Tensor, attempt: Callable[[], Tensor]) -> bool:
        rounding = max(2 * torch.finfo(self.model.dtype).eps, 1e-5) * expected.abs().max()
        # A model that is not built the usual way may fail in any manner.
        with suppress(Exception):
            found = attempt()
            return found.shape == expected.shape and bool(
                (found - expected).abs().max() <= rounding
            )
        return False


class TorchHead(NamedTuple):
    """The head of a model whose layers have been freed."""

    network: Network

    @inference
    def on_device(self, hidden_states: Floats) -> Tensor:
        network = self.network
        states = torch.tensor(hidden_states, dtype=network.state_dtype, device=network.device)
        return network.logits(states)

    def logits(self, hidden_states: Floats) -> Floats:
        return np.ascontiguousarray(self.on_device(hidden_states).cpu().numpy())


@contextmanager
def _outputs_of_parts(model: PreTrainedModel) -> Iterator[list[tuple[PreTrainedModel, Any]]]:
    """Collect the inner models that return hidden states. The outermost returns last."""
    parts = []

    def record(part: PreTrainedModel, _inputs: object, output: object) -> None:
        if getattr(output, "last_hidden_state", None) is not None:
            parts.append((part, output))

    with ExitStack() as hooks:
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and part is not model:
                hooks.enter_context(part.register_forward_hook(record))
        yield parts


@contextmanager
def _forward_replaced(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    wrapped = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        # Storing the bound method instead would make a cycle, which keeps the weights alive.
        del module.forward
        if wrapped:
            module.forward = wrapped

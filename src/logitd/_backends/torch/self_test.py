"""Chooses the fastest way of running a model that gives the model's own logits."""

import logging
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from logitd._arrays import Ids
from logitd._backends.base import Segment
from logitd._backends.torch.attention import CannotPackError
from logitd._backends.torch.devices import indices
from logitd._backends.torch.network import Network
from logitd._backends.torch.packed import PackedRunner
from logitd._backends.torch.plain import PlainRunner, Resume
from logitd._models.loading.checkpoint import UnsupportedModelError

_log = logging.getLogger("logitd")

# Three paths, of which the third forks from the first. They advance in turn by short spans and
# single steps, so that most rows lie where a leak, a wrong position or a lost state would show.
_LENGTH = 12
_FORK = 5
_BATCHES = (
    ((0, 0, 4), (1, 0, 3)),
    ((0, 4, 7), (2, _FORK, 8), (1, 3, 4)),
    ((1, 4, 5), (0, 7, 8), (2, 8, 9)),
    ((2, 9, 12), (0, 8, 12), (1, 5, 9)),
)
# A way passes if its error is within this multiple of the model's rounding noise, plus this share
# of the spread of the logits.
_NOISE_MULTIPLE = 3
_SLACK = 1e-4


LayerRunner = PackedRunner | PlainRunner


def choose_attention(model: PreTrainedModel) -> str:
    """Sets the model's own attention: eager, unless that overflows, as Pythia's does in float16.

    SDPA keeps its scores in float32. It has no soft cap, so it cannot stand in where there is one.
    """
    config = model.config.get_text_config(decoder=True)
    if model.dtype != torch.float16 or getattr(config, "attn_logit_softcapping", None):
        return "eager"
    paths = indices(_random_paths(config.vocab_size), model.device)
    if model(input_ids=paths, use_cache=False).logits.isnan().any():
        with suppress(ValueError):  # The family has no SDPA.
            model.set_attn_implementation("sdpa")
            return "sdpa"
    return "eager"


def _random_paths(vocab_size: int) -> Ids:
    # Low ids are common words in most vocabularies, and every model has them.
    return np.random.default_rng(0).integers(3, min(vocab_size, 2000), (3, _LENGTH), np.int32)


def choose_runner(network: Network, own_attention: str) -> tuple[LayerRunner, str | None]:
    """Returns a runner, and why the model is not packed, if it is not."""
    self_test = _SelfTest(network)
    try:
        if runner := self_test.passed_by(lambda: PackedRunner(network)):
            return runner, None
        reason = "packing did not reproduce its logits"
    except CannotPackError as error:
        reason = str(error)
    network.model.set_attn_implementation(own_attention)
    for resume in Resume if network.cache_name else [Resume.NEVER]:
        if runner := self_test.passed_by(lambda: PlainRunner(network, resume)):  # noqa: B023
            return runner, reason
    raise UnsupportedModelError(
        f"{type(network.model).__name__} gives a token other logits once more tokens follow it. "
        "Either it is not a causal model, or it needs more precision: try --dtype float32."
    )


class _SelfTest:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._paths = _random_paths(network.vocab_size)
        self._slots = np.arange(self._paths.size, dtype=np.int32).reshape(self._paths.shape)
        for table in (self._paths, self._slots):
            table[2, :_FORK] = table[0, :_FORK]
        self._expected = self._own_logits()
        if self._expected.isnan().any():
            raise UnsupportedModelError(
                "The model gives NaN for a short input. Its weights are damaged, or it overflows "
                "in this precision: try --dtype float32."
            )
        # Some models rule tokens out with minus infinity, or with the lowest finite number.
        self._live = (self._expected > -1e4).all(0)
        spread = float(self._expected[:, self._live].std(1).mean())
        self._tolerance = _NOISE_MULTIPLE * self._rounding_noise() + _SLACK * spread

    def passed_by(self, make_runner: Callable[[], LayerRunner]) -> LayerRunner | None:
        try:
            runner = make_runner()
            runner.allocate(self._slots.size)
            states = [
                runner.run(
                    [Segment(self._paths[p, :b], self._slots[p, :b], a) for p, a, b in batch]
                )
                for batch in _BATCHES
            ]
            error = self._error(self._network.logits(torch.cat(states)))
            return runner if error <= self._tolerance else None
        except (CannotPackError, torch.OutOfMemoryError):
            raise
        except Exception:
            # A model that does not expect to be run this way may fail in any manner.
            _log.debug("A way of running the model failed its self-test.", exc_info=True)
            return None

    def _own_logits(self) -> Tensor:
        network = self._network
        own = [network.own_logits(indices(path, network.device)) for path in self._paths]
        return torch.cat([own[p][a:b] for batch in _BATCHES for p, a, b in batch])

    def _rounding_noise(self) -> float:
        """The error that follows from rounding the embeddings another way.

        No fixed tolerance would do: this varies by orders of magnitude with model and precision.
        """

        def nudge(_module: object, _inputs: object, embeddings: Tensor) -> Tensor:
            signs = torch.arange(embeddings.shape[-1], device=embeddings.device) % 3 - 1
            return embeddings + embeddings * signs * (torch.finfo(embeddings.dtype).eps / 2)

        with self._network.model.get_input_embeddings().register_forward_hook(nudge):
            return self._error(self._own_logits())

    def _error(self, logits: Tensor) -> float:
        return float((logits - self._expected)[:, self._live].std(1).mean())

"""The `torch` backend: a runner for the layers, and the head on the stored states."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
import transformers
from torch import Tensor

from logitd._arrays import Floats, Ids
from logitd._backends import machine
from logitd._backends.base import Head, Measured, Measures, Segment, Summary
from logitd._backends.checkpoint import Checkpoint
from logitd._backends.torch.context import find_context
from logitd._backends.torch.head import TorchHead
from logitd._backends.torch.loading import find_device, load_model, quiet_transformers
from logitd._backends.torch.network import Network
from logitd._backends.torch.runner import indices
from logitd._backends.torch.self_test import choose_attention, choose_runner
from logitd._backends.torch.summary import divergence, measure, summarise, to_logprobs
from logitd._native import Pool
from logitd._protocol.errors import LoadError, RequestError

# The head runs on as many rows at a time as give this many logits, within a cap.
_HEAD_LOGITS = 1 << 23
_MAX_HEAD_ROWS = 256

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _inference(method: _Method) -> _Method:
    """The mode belongs to a thread, so each entry point sets it."""
    return cast(_Method, torch.inference_mode()(method))


def open_torch(
    checkpoint: Checkpoint,
    device: str | None,
    dtype: str | None,
    threads: int | None,
    trust_remote_code: bool,
) -> "TorchBackend":
    if threads:
        torch.set_num_threads(threads)
    model = load_model(checkpoint, find_device(device), dtype, trust_remote_code)
    try:
        with quiet_transformers():
            return TorchBackend(model)
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"transformers cannot run {checkpoint.name}: {error}") from error


class TorchBackend:
    name = "torch"
    pool: Pool | None = None
    # The plain path keeps a hybrid's state in the model's own cache.
    state_bytes = 0

    @_inference
    def __init__(self, model: transformers.PreTrainedModel) -> None:
        own_attention = choose_attention(model)
        self._network = network = Network(model)
        self._device = network.device
        self._runner, why_plain = choose_runner(network, own_attention)
        self._states = torch.empty(0, network.state_width, dtype=network.state_dtype)
        self._head_rows = min(max(_HEAD_LOGITS // network.vocab_size, 1), _MAX_HEAD_ROWS)
        context = find_context(model.config)

        self.packed = why_plain is None
        self.vocab_size = network.vocab_size
        self.max_context = context.length
        self.slot_bytes = network.state_width * network.state_dtype.itemsize
        self.slot_bytes += self._runner.token_bytes()
        on_cpu = self._device.type == "cpu"
        if self.packed:
            self.batch_tokens, self.decode_tokens = (512, 96) if on_cpu else (4096, 512)
            self.draft_tokens = 4 if on_cpu else 32
        else:
            # A prompt that is cut into pieces may have to start again for each.
            self.batch_tokens, self.decode_tokens, self.draft_tokens = 4096, 512, 0

        self.dtype = str(model.dtype).removeprefix("torch.")
        path = "packed" if self.packed else "plain"
        self.numerics = (
            f"torch {torch.__version__}, transformers {transformers.__version__}, "
            f"{_hardware(self._device)}, {self.dtype}, {path}"
        )
        how = "in packed batches" if self.packed else f"one sequence at a time, as {why_plain}"
        self.notice = (
            f"The torch backend runs {type(model).__name__} on {self._device} in {self.dtype}, "
            f"{how}. Results equal those of transformers up to {self.dtype} rounding, which varies "
            f"with the batch and the cache, so a seeded request may not repeat.{context.note}"
        )

    def free_memory(self) -> int:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            return int(torch.cuda.mem_get_info(self._device)[0])
        available = machine.free_memory()
        if self._device.type == "mps":
            allowed = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
            return min(max(int(allowed), 0), available)
        return available

    @_inference
    def allocate(self, slots: int, states: int = 0) -> None:
        try:
            self._states = self._states.new_empty(
                (slots, self._network.state_width), device=self._device
            )
            self._runner.allocate(slots)
            # Keys and values get their room on first use. Find out now whether there is any.
            self.forward([Segment(np.zeros(1, np.int32), np.zeros(1, np.int32), 0)])
        except RuntimeError as error:
            raise LoadError(
                f"There is no room for the cache. Lower --cache-memory. {error}"
            ) from error

    @_inference
    def forward(self, segments: Sequence[Segment]) -> None:
        slots = np.concatenate([each.slots[each.start :] for each in segments])
        self._states[indices(slots, self._device)] = self._runner.run(segments)

    @_inference
    def summarise(self, slots: Ids, k: int) -> Summary:
        summary = self._empty_summary(len(slots), k)
        for rows, states in self._slices(slots):
            summary.fill(rows, summarise(self._network.logits(states), k))
        return summary

    @_inference
    def logprobs(self, slots: Ids, k: int) -> tuple[Floats, Summary]:
        logprobs = np.empty((len(slots), self.vocab_size), np.float32)
        summary = self._empty_summary(len(slots), k)
        for rows, states in self._slices(slots):
            logits = self._network.logits(states)
            summary.fill(rows, summarise(logits, k))
            logprobs[rows] = to_logprobs(logits, summary.log_sum_exp[rows])
        return logprobs, summary

    @_inference
    def measure(
        self, slots: Ids, k: int, requests: Sequence[tuple[Ids, Measures]]
    ) -> tuple[list[Measured], Summary]:
        summary = self._empty_summary(len(slots), k)
        tokens = np.concatenate([tokens for tokens, _ in requests])
        owners = np.repeat(np.arange(len(requests)), [len(tokens) for tokens, _ in requests])
        parts: list[list[Measured]] = [[] for _ in requests]
        for rows, states in self._slices(slots):
            logits = self._network.logits(states)
            summary.fill(rows, summarise(logits, k))
            for owner in np.unique(owners[rows]).tolist():
                own = slice(*np.searchsorted(owners[rows], [owner, owner + 1]).tolist())
                totals, measures = summary.log_sum_exp[rows][own], requests[owner][1]
                parts[owner] += measure(logits[own], totals, tokens[rows][own], measures)
        return [Measured(*map(np.concatenate, zip(*each, strict=True))) for each in parts], summary

    @_inference
    def token_logits(self, slots: Ids, tokens: Ids) -> Floats:
        logits = np.empty(len(slots), np.float32)
        for rows, states in self._slices(slots):
            chosen = indices(tokens[rows], self._device)
            logits[rows] = self._network.token_logits(states, chosen).cpu().numpy()
        return logits

    @_inference
    def hidden_states(self, slots: Ids) -> Floats:
        if not self._network.is_cut:
            raise RequestError(
                "This model's head cannot be run apart from its layers, so it can be a candidate "
                "but not the reference.",
                code="cannot_record",
            )
        return np.asarray(self._states[indices(slots, self._device)].float().cpu().numpy())

    @_inference
    def divergences(
        self, slots: Ids, k: int, reference: Head, hidden_states: Floats
    ) -> tuple[Floats, Summary]:
        nats, summary = np.empty(len(slots), np.float32), self._empty_summary(len(slots), k)
        expect = reference.on_device if isinstance(reference, TorchHead) else reference.logits
        for rows, states in self._slices(slots):
            logits = self._network.logits(states)
            summary.fill(rows, summarise(logits, k))
            expected = torch.as_tensor(expect(hidden_states[rows]), device=self._device)
            nats[rows] = divergence(expected, logits)
        return nats, summary

    @_inference
    def detach_head(self) -> Head:
        self._network.drop_layers()
        return TorchHead(self._network)

    def close(self) -> None:
        for name in ("_network", "_runner", "_states"):
            vars(self).pop(name, None)
        if self._device.type != "cpu":
            getattr(torch, self._device.type).empty_cache()

    def _slices(self, slots: Ids) -> Iterator[tuple[slice, Tensor]]:
        for first in range(0, len(slots), self._head_rows):
            rows = slice(first, first + self._head_rows)
            yield rows, self._states[indices(slots[rows], self._device)]

    def _empty_summary(self, rows: int, k: int) -> Summary:
        return Summary.empty(rows, min(k, self.vocab_size))


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    return f"cpu {torch.backends.cpu.get_cpu_capability()}" if device.type == "cpu" else "mps"

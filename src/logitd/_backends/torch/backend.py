"""The `torch` backend: a runner for the layers, and the head on the stored states."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import transformers

from logitd._arrays import Floats, Ids
from logitd._backends import machine
from logitd._backends.base import Layers, Numerics, Segment
from logitd._backends.readouts import Head, Readouts, in_blocks
from logitd._backends.torch.context import find_context
from logitd._backends.torch.devices import (
    find_device,
    free_memory,
    hardware,
    indices,
    release_memory,
)
from logitd._backends.torch.inference import inference
from logitd._backends.torch.loading import load_model, quiet_transformers
from logitd._backends.torch.network import Network, TorchHead
from logitd._backends.torch.readouts import fill
from logitd._backends.torch.self_test import choose_attention, choose_runner
from logitd._models.loading.checkpoint import Checkpoint, UnsupportedModelError
from logitd._native import Pool
from logitd._protocol.errors import LoadError, RequestError

# The head runs on as many rows at a time as give this many logits, within a cap.
_HEAD_LOGITS = 1 << 23
_MAX_HEAD_ROWS = 256
# A GPU waits for the host between slices, so it gets larger ones where it has this much room.
_ROOMY_GPU_BYTES, _GPU_HEAD_FACTOR = 4 << 30, 4


def open_torch(
    checkpoint: Checkpoint,
    device: str | None,
    dtype: str,
    threads: int | None,
    trust_remote_code: bool,
) -> "TorchBackend":
    if threads:
        torch.set_num_threads(threads)
    place = find_device(device)
    try:
        with quiet_transformers():
            return TorchBackend(load_model(checkpoint, place, dtype, trust_remote_code), threads)
    except LoadError:
        raise
    except torch.OutOfMemoryError as error:
        narrower = "pass --dtype bfloat16 or --dtype float16, " if dtype == "float32" else ""
        raise LoadError(
            f"{place} ran out of memory while it loaded {checkpoint.name} in {dtype}. Free some, "
            f"{narrower}or pass --device cpu."
        ) from error
    except Exception as error:
        message = f"transformers cannot run {checkpoint.name}: {error}"
        raise UnsupportedModelError(message) from error


@contextmanager
def _reporting_full_gpu() -> Iterator[None]:
    """Decorates the methods that requests wait for, so that they learn of a full GPU."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RequestError.full_gpu() from error


class TorchBackend:
    name = "torch"
    # The plain path keeps a hybrid's state in the model's own cache.
    state_bytes = 0

    @inference
    def __init__(self, model: transformers.PreTrainedModel, threads: int | None = None) -> None:
        own_attention = choose_attention(model)
        self._network = network = Network(model)
        self._device = network.device
        self._runner, why_plain = choose_runner(network, own_attention)
        self._states = torch.empty(0, network.state_width, dtype=network.state_dtype)

        self.packed = why_plain is None
        self.vocab_size = network.vocab_size
        self.hidden_size = network.state_width
        depth = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
        self.layers = Layers(depth, network.state_width * network.is_cut)
        self.max_context, context_note = find_context(model.config)
        self.slot_bytes = network.state_width * network.state_dtype.itemsize
        self.slot_bytes += self._runner.token_bytes()
        on_cpu = self._device.type == "cpu"
        # Beside a GPU the cores are idle, and can shape the rows that are sampled from.
        self.pool: Pool | None = None if on_cpu else Pool(threads or machine.usable_cores())
        if self.packed:
            self.batch_tokens, self.decode_tokens = (512, 96) if on_cpu else (4096, 512)
            self.draft_tokens = 4 if on_cpu else 32
        else:
            # A prompt that is cut into pieces may have to start again for each.
            self.batch_tokens, self.decode_tokens, self.draft_tokens = 4096, 512, 0

        dtype = str(model.dtype).removeprefix("torch.")
        self.numerics = Numerics(dtype, dtype, library="torch")
        path = "packed" if self.packed else "plain"
        self.kernel_version = (
            f"torch {torch.__version__}, transformers {transformers.__version__}, "
            f"{hardware(self._device)}, {dtype}, {path}"
        )
        how = "in packed batches" if self.packed else f"one sequence at a time, as {why_plain}"
        self.notice = (
            f"The torch backend runs {type(model).__name__} on {self._device} in {dtype}, "
            f"{how}. Results equal those of transformers up to {dtype} rounding, which varies "
            f"with the batch and the cache, so a seeded request may not repeat.{context_note}"
        )

    def free_memory(self) -> int:
        return free_memory(self._device)

    @inference
    def allocate(self, slots: int, states: int = 0) -> None:
        try:
            self._states = self._states.new_empty(
                (slots, self._network.state_width), device=self._device
            )
            self._runner.allocate(slots)
            # Keys and values get their room on first use. Find out now whether there is any.
            self._runner.run([Segment(np.zeros(1, np.int32), np.zeros(1, np.int32), 0)])
        except RuntimeError as error:
            raise LoadError(
                f"There is no room on {self._device} for a cache of {slots:,} tokens. Lower "
                "--cache-memory."
            ) from error
        self._head_rows = min(max(_HEAD_LOGITS // self.vocab_size, 1), _MAX_HEAD_ROWS)
        if self._device.type == "cuda" and self.free_memory() > _ROOMY_GPU_BYTES:
            self._head_rows *= _GPU_HEAD_FACTOR

    @inference
    @_reporting_full_gpu()
    def forward(self, segments: Sequence[Segment]) -> None:
        slots = np.concatenate([each.slots[each.start :] for each in segments])
        try:
            self._states[indices(slots, self._device)] = self._runner.run(segments)
            return
        except torch.OutOfMemoryError:
            if len(slots) == 1:
                raise
        # Outside the handler, whose traceback holds the activations.
        for part in _cut(segments, len(slots) // 2):
            self.forward(part)

    @inference
    @_reporting_full_gpu()
    def read(self, slots: Ids, readouts: Readouts) -> None:
        for block, parts in in_blocks(slots, readouts, self._head_rows):
            fill(self._network, self._states[indices(block, self._device)], parts)

    def empty_rows(self, count: int) -> Floats:
        # A GPU writes to pinned memory directly, and torch keeps it for the next step.
        shape, pinned = (count, self.vocab_size), self._device.type == "cuda"
        return np.asarray(torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=pinned))

    @inference
    def detach_head(self) -> Head:
        self._network.drop_layers()
        return TorchHead(self._network)

    def close(self) -> None:
        for name in ("_network", "_runner", "_states", "pool"):
            vars(self).pop(name, None)
        release_memory(self._device)


def _cut(segments: Sequence[Segment], count: int) -> tuple[list[Segment], list[Segment]]:
    """Two batches that do the work of one, the first with `count` of its new tokens."""
    first, second = [], []
    for each in segments:
        end = min(each.start + count, len(each.tokens))
        if end > each.start:
            first.append(Segment(each.tokens[:end], each.slots[:end], each.start))
        if end < len(each.tokens):
            second.append(Segment(each.tokens, each.slots, end))
        count -= end - each.start
    return first, second

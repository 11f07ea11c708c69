"""The `cpu` backend: a family's list of operations, run by the native module."""

from collections.abc import Sequence

from logitd import _native
from logitd._arrays import Floats, Ids
from logitd._backends import machine
from logitd._backends.base import Segment, Summary
from logitd._backends.checkpoint import Checkpoint, UnsupportedModelError
from logitd._backends.cpu.config import Config
from logitd._backends.cpu.families import blueprint
from logitd._backends.cpu.parts import Parts
from logitd._backends.cpu.weights import Weights
from logitd._protocol.errors import LoadError

# Weights x rows that one thread gets through in about a third of a second. Nothing interrupts a
# batch, so this bounds how long a new request waits.
_BATCH_WORK = 16e9
_BLOCK_ROWS = 96
_MAX_BLOCKS = 12


class CpuBackend:
    name = "cpu"
    # Raise this with any change that moves a bit of any result; the pinned hash will tell.
    numerics = "cpu-1"
    # A step is bound by memory up to one tile of six rows.
    draft_rows = 6

    def __init__(self, checkpoint: Checkpoint, threads: int | None = None) -> None:
        if checkpoint.config.get("quantization_config"):
            raise UnsupportedModelError(
                f"{checkpoint.name} is quantised (quantization_config), which the cpu backend "
                "does not run. Give the model that it was made from."
            )
        threads = threads or machine.usable_cores()
        shape, build = blueprint(Config(checkpoint.name, checkpoint.config))
        try:
            instruction_set = _native.instruction_set()
            parts = Parts(shape, Weights(checkpoint), threads)
            build(parts)
        except MemoryError as error:
            raise LoadError(f"There is not enough memory for {checkpoint.name}.") from error
        except (ValueError, RuntimeError) as error:
            raise LoadError(f"Cannot load {checkpoint.name}: {error}") from error
        parts.weights.check_all_taken()

        self._network = parts.network
        self.vocab_size = shape.vocab_size
        self.max_context = shape.max_context
        self.slot_bytes = self._network.slot_bytes
        blocks = int(_BATCH_WORK * threads / shape.parameters / _BLOCK_ROWS)
        self.batch_rows = _BLOCK_ROWS * min(max(blocks, 1), _MAX_BLOCKS)
        # Enough to keep the multipliers busy, as cores outgrow the memory that they share.
        self.decode_rows = min(9 * max(threads, 2), _BLOCK_ROWS)
        self.notice = (
            f"Backend cpu ({instruction_set}, {threads} thread{'s' * (threads > 1)}, float32): "
            "the same request and seed give the same bits."
        )

    def free_memory(self) -> int:
        return machine.free_memory()

    def allocate(self, slots: int) -> None:
        self._network.allocate(slots)

    def forward(self, segments: Sequence[Segment]) -> None:
        self._network.forward(segments)

    def summarise(self, slots: Ids, k: int) -> Summary:
        return Summary(*self._network.summarise(slots, k, False)[:3])

    def logprobs(self, slots: Ids, k: int) -> tuple[Floats, Summary]:
        log_sum_exp, top_ids, top_logprobs, rows = self._network.summarise(slots, k, True)
        return rows, Summary(log_sum_exp, top_ids, top_logprobs)

    def token_logits(self, slots: Ids, tokens: Ids) -> Floats:
        return self._network.token_logits(slots, tokens)

    def close(self) -> None:
        vars(self).pop("_network", None)

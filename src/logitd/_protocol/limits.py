"""What one request may ask for, and what all may hold."""

from dataclasses import dataclass

from logitd._protocol.errors import RequestError

MIB = 1 << 20
MAX_NESTING = 128
MAX_CHOICES = 1_000_000
MAX_PARTICLES = 1_000_000
_REQUEST_MEMORY = 10**9


@dataclass(frozen=True)
class Limits:
    """Each field is also a flag: `max_prompts` is `--max-prompts`."""

    max_body_size: int = 64 * MIB
    max_prompts: int = 65_536
    max_entries: int = 8_000_000
    max_queue_depth: int = 1_024
    max_grammar_size: int = MIB
    max_nodes: int = 65_536
    max_sampler_size: int = 2 * MIB
    max_sampler_memory: int = 256 * MIB
    max_sampler_rows: int = 64
    max_sampler_fuel: int = 500_000_000
    request_memory: int | None = None
    """Bytes for all requests together."""

    @property
    def memory_budget(self) -> int:
        """By default it grows with the limits that an operator has raised, to keep them usable."""
        if self.request_memory is not None:
            return self.request_memory
        sizes = ("max_body_size", "max_entries", "max_sampler_memory")
        raised: float = max(getattr(self, name) / getattr(Limits, name) for name in sizes)
        return int(_REQUEST_MEMORY * max(1, raised))


class EntryBudget:
    """Counts a reply's entries, tokens x choices x (1 + k), against `max_entries`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spent = 0

    def spend(self, entries: int) -> None:
        self._spent += entries
        if self._spent > self._limit:
            raise RequestError(
                f"The reply would hold at least {self._spent:,} entries (tokens x choices x "
                f"(1 + alternatives + measures)), and the limit is {self._limit:,} "
                "(--max-entries). Lower n, max_tokens, logprobs or prompt_logprobs, or set "
                "aggregate.",
                code="too_many_entries",
            )

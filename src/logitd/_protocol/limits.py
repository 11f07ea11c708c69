"""What one request may ask for, and what all may hold."""

from dataclasses import dataclass
from typing import Annotated

from logitd._protocol.errors import RequestError
from logitd._protocol.flags import Flag

MIB = 1 << 20
MAX_NESTING = 128
MAX_CHOICES = 1_000_000
MAX_PARTICLES = 1_000_000
_REQUEST_MEMORY = 10**9


@dataclass(frozen=True)
class Limits:
    request_memory: Annotated[
        int | None, Flag("Memory that all requests share. By default 1GB.", "SIZE")
    ] = None
    max_body_size: Annotated[int, Flag("Largest request body or input line.", "SIZE")] = 64 * MIB
    max_prompts: Annotated[int, Flag("Prompts or continuations in a request.", "N")] = 65_536
    max_entries: Annotated[int, Flag("Tokens x choices x (1 + logprobs) a reply.", "N")] = 8_000_000
    max_queue_depth: Annotated[int, Flag("Requests that may wait.", "N", least=0)] = 1_024
    max_grammar_size: Annotated[int, Flag("Largest grammar or schema.", "SIZE")] = MIB
    max_nodes: Annotated[int, Flag("The most that `enumerate` may visit a prompt.", "N")] = 65_536
    max_sampler_size: Annotated[int, Flag("Largest sampler program.", "SIZE")] = 2 * MIB
    max_sampler_memory: Annotated[int, Flag("Memory of a sampler program.", "SIZE")] = 256 * MIB
    max_sampler_rows: Annotated[int, Flag("Rows of a sampler program or a beam.", "N")] = 64
    max_sampler_fuel: Annotated[int, Flag("Fuel for a sampler program's step.", "N")] = 500_000_000

    @property
    def memory_budget(self) -> int:
        """The memory for all requests. By default it grows with any limit that was raised."""
        if self.request_memory is not None:
            return self.request_memory
        sizes = ("max_body_size", "max_entries", "max_sampler_memory")
        raised: float = max(getattr(self, name) / getattr(Limits, name) for name in sizes)
        return int(_REQUEST_MEMORY * max(1, raised))

    def check(
        self, name: str, size: int, what: str, param: str, code: str, advice: str = ""
    ) -> None:
        """Refuses a `size` over the limit `name`. `what` starts the message, with `{}` for it."""
        if size > (limit := getattr(self, name)):
            flag, asked = name.replace("_", "-"), what.format(f"{size:,}")
            message = f"{asked}, and the limit is {limit:,} (--{flag}). {advice}"
            raise RequestError(message.rstrip(), param, code)

    def check_prompt_count(self, count: int, param: str) -> None:
        self.check("max_prompts", count, f"`{param}` has {{}} items", param, "too_many_prompts")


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

"""One running module: its calls, its fuel, and checked access to its memory."""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import wasmtime

from logitd._engine.budget.account import Account
from logitd._engine.jobs.search.program import ProgramError
from logitd._protocol.limits import MIB, Limits
from logitd._samplers.wasm.call import bind
from logitd._samplers.wasm.layout import ALLOC_EXPORT, STEP_EXPORT

STEPS_OF_FUEL = 200
MAX_INSTANCES = 16
MAX_TABLE_ELEMENTS = 65_536
# An instance's stack, table and thread.
_OVERHEAD = MIB
# Some milliseconds' worth.
_SLOW_FUEL = 10_000_000
_MAX_FRAMES = 16
_MAX_MESSAGE = 300

Result = TypeVar("Result")


class CompiledModule(NamedTuple):
    """A module whose imports and exports have been checked."""

    engine: wasmtime.Engine
    code: wasmtime.Module


class RequestQuota:
    """What the instances of one request may use between them."""

    def __init__(self, limits: Limits, account: Account) -> None:
        self.limits = limits
        self.account = account
        self.places = threading.Semaphore(MAX_INSTANCES)
        """Bounds the request's threads. Its other prompts wait for a place."""
        self._lock = threading.Lock()
        self._fuel = 0
        self._output = 0

    def burn(self, fuel: int) -> None:
        limit = STEPS_OF_FUEL * self.limits.max_sampler_fuel
        with self._lock:
            self._fuel += fuel
        if self._fuel > limit:
            raise ProgramError(
                f"spent the request's fuel, {limit:,} ({STEPS_OF_FUEL} times --max-sampler-fuel)"
            )

    def store(self, size: int) -> None:
        with self._lock:
            self._output += size
        if self._output > self.limits.max_body_size:
            raise ProgramError(
                f"wrote more than {self.limits.max_body_size:,} bytes of logs and results over "
                "the request's prompts (--max-body-size)"
            )


class Guest:
    """One instance of a module. It must be closed, whether or not it could start."""

    def __init__(self, module: CompiledModule, quota: RequestQuota) -> None:
        quota.places.acquire()
        self._part = quota.account.part()
        self._memory: wasmtime.Memory | None = None
        self._is_slow = False
        self._module = module.code
        self._quota = quota
        self._limits = quota.limits
        self._store = wasmtime.Store(module.engine)
        self._store.set_limits(
            memory_size=self._limits.max_sampler_memory,
            table_elements=MAX_TABLE_ELEMENTS,
            instances=1,
            tables=1,
            memories=1,
        )
        self.memory = memoryview(b"")
        """All of it. Python checks the bounds of this view, as wasmtime does not."""

    def start(self) -> None:
        # A start function runs here, so it too needs fuel.
        instance = self._run(lambda: wasmtime.Instance(self._store, self._module, []))
        exports = instance.exports(self._store)
        self._memory = cast(wasmtime.Memory, exports["memory"])
        self._alloc = cast(wasmtime.Func, exports[ALLOC_EXPORT])
        self._step = cast(wasmtime.Func, exports[STEP_EXPORT])

    def alloc(self, size: int) -> int:
        limit = self._limits.max_sampler_memory
        if size > min(limit, 2**31 - 1):
            raise ProgramError(
                f"needs {size:,} bytes for the host's buffers, and its memory is limited to "
                f"{limit:,} (--max-sampler-memory)"
            )
        address = int(self._run(lambda: self._alloc(self._store, size))) & 0xFFFFFFFF
        if not address:
            raise ProgramError(f"returned null from {ALLOC_EXPORT}({size})")
        self.view(address, size, f"the block from {ALLOC_EXPORT}")
        return address

    def stepper(self, ctx: int) -> Callable[[], None]:
        return functools.partial(self._run, bind(self._store, self._step, ctx))

    def view(self, address: int, size: int, what: str) -> memoryview:
        """Returns a checked view, valid until `close`, as a memory neither moves nor shrinks."""
        if size and address + size > len(self.memory):
            assert self._memory
            whole = self._memory.get_buffer_ptr(self._store)
            self.memory = memoryview(whole).cast("B") if len(whole) else self.memory
            if address + size > len(self.memory):
                raise ProgramError(
                    f"gave a bad pointer: {what} is {size:,} bytes at {address:,}, outside its "
                    f"memory of {len(self.memory):,} bytes"
                )
        return self.memory[address : address + size]

    def close(self) -> None:
        self.memory = memoryview(b"")
        self._store.close()
        self._part.close()
        self._quota.places.release()

    def _run(self, call: Callable[[], Result]) -> Result:
        """Makes a call with room held for the most memory, as nothing reports its growth."""
        most = min(self._limits.max_sampler_memory + _OVERHEAD, self._part.most)
        self._part.resize(most, slow=self._is_slow)
        returned = self._call(call)
        if self._memory:
            self._part.resize(self._memory.data_len(self._store) + _OVERHEAD)
        return returned

    def _call(self, call: Callable[[], Result]) -> Result:
        fuel = self._limits.max_sampler_fuel
        self._store.set_fuel(fuel)
        try:
            returned = call()
        except wasmtime.Trap as trap:
            raise ProgramError(self._cause(trap), _backtrace(trap)) from None
        except wasmtime.WasmtimeError as error:
            raise ProgramError(
                f"could not run: {describe(error)}. It may have {self._limits.max_sampler_memory:,}"
                f" bytes of memory (--max-sampler-memory) and one table of {MAX_TABLE_ELEMENTS:,}"
            ) from None
        spent = fuel - self._store.get_fuel()
        self._is_slow = spent > _SLOW_FUEL
        self._quota.burn(spent)
        return returned

    def _cause(self, trap: wasmtime.Trap) -> str:
        if trap.trap_code is wasmtime.TrapCode.OUT_OF_FUEL:
            return f"spent its fuel, {self._limits.max_sampler_fuel:,} a step (--max-sampler-fuel)"
        name = trap.trap_code.name if trap.trap_code else "unknown cause"
        return f"trapped: {name.lower().replace('_', ' ')}"


def describe(error: wasmtime.WasmtimeError) -> str:
    """The innermost cause, on one line. It may quote names of any length from the module."""
    cause = str(error).rpartition("Caused by:")[2]
    return " ".join(cause.split())[:_MAX_MESSAGE]


def _backtrace(trap: wasmtime.Trap) -> str:
    frames = trap.frames
    lines = [
        f"  {(frame.func_name or f'function {frame.func_index}')[:_MAX_MESSAGE]}"
        f" at {frame.module_offset:#x}"
        for frame in frames[:_MAX_FRAMES]
    ]
    if len(frames) > _MAX_FRAMES:
        lines.append(f"  and {len(frames) - _MAX_FRAMES:,} more")
    return "\n".join(lines)

"""Compiles and checks modules."""

import contextlib
import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar

import wasmtime

from logitd._engine.budget.account import Account
from logitd._engine.jobs.search.program import MakeProgram, sampler_error
from logitd._protocol.errors import RequestError
from logitd._protocol.limits import Limits
from logitd._samplers.wasm.guest import CompiledModule, RequestQuota, describe
from logitd._samplers.wasm.host import StepTrace, WasmProgram
from logitd._samplers.wasm.layout import ALLOC_EXPORT, STEP_EXPORT, PackedVocabulary
from logitd._text.tokenizer.tokenizer import Tokenizer

CACHED_MODULES = 32
MAX_EXPORTS = 1_000
# Bytes that compiling a module takes for each of its own.
_COMPILING_TIMES = 100

_SETTINGS = {
    "consume_fuel": True,
    "max_wasm_stack": 512 * 1024,
    # The host keeps a view of the memory from call to call.
    "memory_may_move": False,
    # These would let results differ between machines or runs.
    "cranelift_nan_canonicalization": True,
    "wasm_relaxed_simd": False,
    "wasm_threads": False,
    # These would give a program memory that the limit does not count.
    "gc_support": False,
    "wasm_gc": False,
    "wasm_exceptions": False,
    "wasm_memory64": False,
    "wasm_multi_memory": False,
    # A large module must not take every core from the model.
    "parallel_compilation": False,
}

_watcher: ContextVar[Callable[[StepTrace], None] | None] = ContextVar("watcher", default=None)


@contextlib.contextmanager
def watch_steps(watcher: Callable[[StepTrace], None]) -> Iterator[None]:
    """Has programs loaded in this block call `watcher` after each step, on their thread."""
    previous = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(previous)


class Sandbox:
    """Compiles and caches one model's sampler modules. Safe to call from any thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, limits: Limits) -> None:
        self._vocabulary = PackedVocabulary.pack(tokenizer.token_bytes, vocab_size)
        self._limits = limits
        self._engine = wasmtime.Engine(_config())
        self._modules: OrderedDict[bytes, Future[wasmtime.Module]] = OrderedDict()
        self._lock = threading.Lock()

    def load(self, module: bytes, args: str, account: Account) -> MakeProgram:
        """Prepare one request's programs, which share its fuel."""
        try:
            encoded = args.encode()
        except UnicodeEncodeError:
            raise RequestError("sampler_args is not valid Unicode.", "sampler_args") from None
        quota = RequestQuota(self._limits, account)
        compiled = CompiledModule(self._engine, self._module(module, account))
        return functools.partial(
            WasmProgram, compiled, self._vocabulary, encoded, quota, _watcher.get()
        )

    def close(self) -> None:
        with self._lock:
            self._modules.clear()

    def _module(self, binary: bytes, account: Account) -> wasmtime.Module:
        if len(binary) > self._limits.max_sampler_size:
            raise _refusal(
                f"is {len(binary):,} bytes, and the limit is {self._limits.max_sampler_size:,} "
                "(--max-sampler-size)"
            )
        key = hashlib.sha256(binary).digest()
        with account.borrowing(0 if key in self._modules else _COMPILING_TIMES * len(binary)):
            mine = Future[wasmtime.Module]()
            with self._lock:
                module = self._modules.setdefault(key, mine)
                self._modules.move_to_end(key)
                if len(self._modules) > CACHED_MODULES:
                    self._modules.popitem(last=False)
            # Outside the lock, so that a slow compilation holds up only those who want its module.
            if module is mine:
                try:
                    mine.set_result(self._compile(binary))
                except BaseException as error:
                    with self._lock:
                        self._modules.pop(key, None)
                    mine.set_exception(error)
            return module.result()

    def _compile(self, binary: bytes) -> wasmtime.Module:
        # wasmtime would parse anything else as the text format.
        if not binary.startswith(b"\0asm"):
            raise _refusal("is not binary WebAssembly. Make one with `logitd sampler build FILE.c`")
        try:
            module = wasmtime.Module(self._engine, binary)
        except wasmtime.WasmtimeError as error:
            raise _refusal(f"is not valid here: {describe(error)}") from None
        _check_interface(module)
        return module


def _config() -> wasmtime.Config:
    config = wasmtime.Config()
    for name, value in _SETTINGS.items():
        # Plain assignment would accept a name that wasmtime does not know.
        getattr(wasmtime.Config, name).fset(config, value)
    return config


def _check_interface(module: wasmtime.Module) -> None:
    if imports := module.imports:
        name = f"{imports[0].module}.{imports[0].name}"
        raise _refusal(f"imports {name[:100]!r}, and a sampler may import nothing")
    exports = module.exports
    if len(exports) > MAX_EXPORTS:
        raise _refusal(f"has {len(exports):,} exports, and the limit is {MAX_EXPORTS:,}")
    wanted = ("memory", ALLOC_EXPORT, STEP_EXPORT)
    types = {export.name: export.type for export in exports if export.name in wanted}
    if not isinstance(types.get("memory"), wasmtime.MemoryType):
        raise _refusal("must export its memory as `memory`")
    i32 = wasmtime.ValType.i32()
    for name, results in ((ALLOC_EXPORT, [i32]), (STEP_EXPORT, [])):
        found = types.get(name)
        if not (
            isinstance(found, wasmtime.FuncType)
            and list(found.params) == [i32]
            and list(found.results) == results
        ):
            raise _refusal(f"must export the function {name}(i32){' -> i32' if results else ''}")


def _refusal(problem: str) -> RequestError:
    return sampler_error(f"The sampler module {problem}.", WasmProgram.field)

"""A quicker call into a module. This is the only use of wasmtime's private names.

`Func.__call__` looks the signature up on every call, in a dozen C calls that each give up the GIL.
That is a third of an idle step's cost, and beside a busy thread each of them may wait 5 ms.
"""

import ctypes
from collections.abc import Callable

import wasmtime
from wasmtime import _bindings, _ffi


def bind(store: wasmtime.Store, function: wasmtime.Func, address: int) -> Callable[[], None]:
    """Calls `function(address)`, which returns nothing. wasmtime still checks the types."""
    callee = ctypes.byref(function._func)
    value = _bindings.wasmtime_valunion(i32=address)
    argument = ctypes.byref(_bindings.wasmtime_val(_ffi.WASMTIME_I32, value))

    def call() -> None:
        trap = ctypes.POINTER(_bindings.wasm_trap_t)()
        error = _bindings.wasmtime_func_call(
            store._context(), callee, argument, 1, None, 0, ctypes.byref(trap)
        )
        if error:
            raise wasmtime.WasmtimeError._from_ptr(error)
        if trap:
            raise wasmtime.Trap._from_ptr(trap)

    return call

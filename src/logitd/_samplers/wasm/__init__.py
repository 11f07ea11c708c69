"""Sampler programs in WebAssembly. Importing this package loads wasmtime."""

from logitd._samplers.wasm.host import StepTrace
from logitd._samplers.wasm.sandbox import Sandbox, watch_steps

__all__ = ["Sandbox", "StepTrace", "watch_steps"]

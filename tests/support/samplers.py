"""Sampler programs for tests: small ones as WAT, and the examples in C."""

import base64
import functools
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples" / "samplers"

# Grows the memory by whole pages, and returns where it used to end.
ALLOC = """
(i32.shl
  (memory.grow (i32.add (i32.shr_u (local.get $bytes) (i32.const 16)) (i32.const 1)))
  (i32.const 16))
"""


def assemble(step="", *, declarations="", alloc=ALLOC, memory="1"):
    """A module whose step function has the given body. Its first page is its own to use."""
    from wasmtime import wat2wasm

    return bytes(
        wat2wasm(f"""
        (module
          {declarations}
          (memory (export "memory") {memory})
          (func (export "sampler_v1_alloc") (param $bytes i32) (result i32) {alloc})
          (func $step (export "sampler_v1_step") (param $ctx i32) {step}))
        """)
    )


def encode(module):
    return base64.b64encode(module).decode()


def sampler(step="", **parts):
    """A value for `sampler_wasm`. With no arguments, the program does nothing."""
    return encode(assemble(step, **parts))


def compile_c(source):
    """A value for `sampler_wasm`, built as `logitd sampler build` does it."""
    from logitd._entrypoints.cli.sampler import build

    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "sampler.wasm")
        build(source, output)
        return encode(output.read_bytes())


@functools.cache
def example(name):
    return compile_c(EXAMPLES / f"{name}.c")

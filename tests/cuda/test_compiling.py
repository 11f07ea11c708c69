"""What NVIDIA's own compiler makes of the kernels. It needs no GPU."""

import re
import subprocess

import pytest

from logitd._backends.cuda.device import compile_kernels
from tests.cuda.stand_in import CSRC, KERNELS, nvidia_file

ON_TENSOR_CORES = {"MultiplyFewIntegers", "MultiplyInt8", "MultiplyInt16", "AttendIntegers"}


@pytest.fixture(scope="module", params=[80, 90, 120])
def compiled(request):
    return compile_kernels(request.param, "--ptxas-options=-v", "--no-cache")


def test_no_kernel_spills_registers(compiled):
    found = re.findall(
        r"properties for (\w+)\n.* (\d+) bytes stack frame, (\d+) bytes", compiled.log
    )
    assert sorted(found) == [(name, "0", "0") for name in sorted(KERNELS)]


def test_integer_products_run_on_tensor_cores(compiled, tmp_path):
    (tmp_path / "cubin").write_bytes(compiled.cubin)
    command = nvidia_file("nvidia-cuda-nvdisasm", "nvdisasm"), "--print-code", tmp_path / "cubin"
    _, *parts = re.split(
        r"^\.text\.(\w+):", subprocess.check_output(command, text=True), flags=re.M
    )
    code = dict(zip(parts[::2], parts[1::2], strict=True))
    assert {name for name in KERNELS if "IMMA.16832" in code[name]} == ON_TENSOR_CORES


def test_every_operation_is_rounded_exactly(compiled):
    """With no mode of rounding, the assembler would be free to fuse two."""
    pattern = r"^\s*((?:add|sub|mul|mad|fma|div|rcp|r?sqrt|ex2|lg2|sin|cos)\S*)\.f(?:32|64)\s"
    found = set(re.findall(pattern, compiled.ptx.decode(), re.M))
    assert found == {f"{name}.rn" for name in ("add", "sub", "mul", "fma", "div", "rcp", "sqrt")}
    assert b".ftz" not in compiled.ptx


def test_the_host_and_the_device_agree_on_the_size_of_each_job(compiled):
    found = dict(re.findall(r"\.b8 (\w+)_param_0\[(\d+)\]", compiled.ptx.decode()))
    claims = (f"static_assert(sizeof(logitd::cuda::{name}) == {found[name]});" for name in KERNELS)
    source = "\n".join(['#include "cuda/jobs.h"', *claims])
    command = "g++", "-std=c++17", "-fsyntax-only", f"-I{CSRC}", "-xc++", "-"
    assert subprocess.run(command, input=source, text=True, check=False).returncode == 0


def test_an_architecture_that_the_compiler_lacks_is_named():
    with pytest.raises(RuntimeError, match="cannot compile the kernels for sm_999"):
        compile_kernels(999)

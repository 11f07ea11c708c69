"""Builds and runs the C++ tests beside this file. scripts/sanitize runs them too."""

import functools
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
ARM_TOOLS = ("aarch64-linux-gnu-g++", "qemu-aarch64")
FOR_ARM = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    f"-DCMAKE_CXX_COMPILER={ARM_TOOLS[0]}",
    "-DCMAKE_EXE_LINKER_FLAGS=-static",
]
# Each target's sources compile faster as one file.
AS_ONE_FILE = ["-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"]
# The option that turns on each build, and the processor's flag that it needs.
OPTIONAL_BUILDS = {"LOGITD_AVX512": "avx512vl", "LOGITD_AVX_VNNI": "avx_vnni"}
THOROUGH = "2"
# Each compiles the kernels, which takes minutes beside the other tests.
pytestmark = pytest.mark.timeout(900)
MACH_O_ARM64 = bytes.fromhex("cffaedfe 0c000001")


def require(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def build(folder, *flags):
    configure = ["-S", ROOT, "-B", folder, "-DLOGITD_TESTS=ON", "-DCMAKE_BUILD_TYPE=Release"]
    subprocess.run(["cmake", *configure, *AS_ONE_FILE, *flags], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / "native_tests"


@functools.cache
def network_hash(isa, *command):
    output = subprocess.check_output(command, env=os.environ | {"LOGITD_ISA": isa}, text=True)
    name, digest = output.split()[:2]
    assert name == isa or not isa
    return digest


@pytest.fixture(scope="module")
def native_tests(tmp_path_factory):
    require("cmake")
    # A build that this processor cannot run is not worth compiling.
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text().split() if cpuinfo.exists() else OPTIONAL_BUILDS.values()
    off = [f"-D{option}=OFF" for option, flag in OPTIONAL_BUILDS.items() if flag not in flags]
    return build(tmp_path_factory.mktemp("native"), *off)


def test_the_governor(tmp_path):
    require("g++")
    sources = [HERE / "main.cpp", HERE / "governor_test.cpp"]
    subprocess.run(["g++", "-std=c++17", f"-I{ROOT}/csrc", *sources], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out") == b"6 passed\n"


def test_the_graph_includes_nothing_of_an_executor():
    require("g++")
    shared = ["graph.cpp", "graph.h", "numerics.h", "readout.h"]
    rules = subprocess.check_output(["g++", "-MM", *shared], cwd=ROOT / "csrc", text=True)
    included = {word for word in rules.split() if word.endswith((".h", ".cpp"))}
    assert included == {*shared, "activation.h", "require.h"}


def test_this_machines_best_build_agrees_with_the_portable_one(native_tests):
    assert network_hash("", native_tests, THOROUGH) == network_hash("portable", native_tests)


def test_neon_agrees(native_tests, tmp_path):
    if platform.machine() in ("aarch64", "arm64"):
        command = [native_tests]
    else:
        require(*ARM_TOOLS)
        command = [ARM_TOOLS[1], build(tmp_path, *FOR_ARM)]
    # It also holds the kernels that have no dot products against the portable ones.
    best = "" if command == [native_tests] else "neon-dot"
    assert network_hash(best, *command) == network_hash("portable", native_tests)


@pytest.mark.slow
def test_it_compiles_for_macos_on_arm64(tmp_path):
    zig = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos", "-std=c++17"]
    names = (
        "HAS_PORTABLE",
        "HAS_NEON",
        "HAS_NEON_DOT",
        "BUILD_NEON",
        "DOTS",
        "TABLE=kNeonIntegers",
    )
    builds = [f"-DLOGITD_{name}" for name in names]
    for source in *ROOT.glob("csrc/*.cpp"), *ROOT.glob("csrc/*/kernels.cpp"):
        made = tmp_path / f"{source.stem}.o"
        subprocess.run(
            [*zig, *builds, "-O0", f"-I{ROOT}/csrc", "-c", source, "-o", made], check=True
        )
        assert made.read_bytes().startswith(MACH_O_ARM64)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulation runs on AVX2")
@pytest.mark.parametrize(
    "sanitizer", ["address", pytest.param("undefined", marks=pytest.mark.slow)]
)
def test_emulated_avx512_agrees(sanitizer, native_tests, tmp_path):
    probe = ["g++", "-E", "-xc++", "-include", "simde/simde-arch.h", os.devnull]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip("needs SIMDe's headers")
    # Unoptimised, since the emulation and the sanitizers each take long to optimise.
    flags = f"-DCMAKE_CXX_FLAGS_RELEASE=-O0 -fsanitize={sanitizer} -fno-sanitize-recover=all"
    emulated = build(tmp_path, "-DLOGITD_EMULATE_AVX512=ON", flags)
    assert network_hash("avx512", emulated, THOROUGH) == network_hash("portable", native_tests)

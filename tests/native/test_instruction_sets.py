"""Every build of the kernels gives the same bits, the Arm one under an emulator."""

import math
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ARM_TOOLS = ("aarch64-linux-gnu-g++", "qemu-aarch64")
FOR_ARM = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    f"-DCMAKE_CXX_COMPILER={ARM_TOOLS[0]}",
    "-DCMAKE_EXE_LINKER_FLAGS=-static",
]


def require(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)}")


def build(folder, *flags):
    configure = ["-S", ROOT, "-B", folder, "-DLOGITD_PROBE=ON", "-DCMAKE_BUILD_TYPE=Release"]
    subprocess.run(["cmake", *configure, *flags], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / "probe"


def run(isa, *command):
    output = subprocess.check_output(command, env=os.environ | {"LOGITD_ISA": isa}, text=True)
    name, digest, last_total = output.split()
    assert name == isa or not isa
    assert math.isfinite(float(last_total))
    return digest


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    require("cmake")
    return build(tmp_path_factory.mktemp("probe"))


def test_this_machines_best_build_agrees_with_the_portable_one(probe):
    assert run("", probe) == run("portable", probe)


def test_neon_agrees(probe, tmp_path):
    if platform.machine() in ("aarch64", "arm64"):
        command = [probe]
    else:
        require(*ARM_TOOLS)
        command = [ARM_TOOLS[1], build(tmp_path, *FOR_ARM)]
    assert run("neon", *command) == run("portable", probe)

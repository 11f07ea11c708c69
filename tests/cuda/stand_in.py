"""Builds a stand-in for a GPU and its driver, which runs the cuda backend's very kernels."""

import contextlib
import ctypes
import os
import platform
import re
import shutil
import subprocess
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

from logitd._backends.cuda import device

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
KERNELS = re.findall(r"^  LOGITD_JOB\((\w+)", (CSRC / "cuda/jobs.h").read_text(), re.M)
ORDERS = "rising", "falling", "shuffled"
SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


class Settings(ctypes.Structure):
    """That of driver.cpp."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("version", "devices", "capability", "order")),
        *((name, ctypes.c_size_t) for name in ("memory", "used")),
        *((name, ctypes.c_char * 32) for name in ("broken", "faulty")),
        *((name, ctypes.c_int) for name in ("launches", "bursts")),
    )


def nvidia_file(package, name):
    return next(Path(f.locate()) for f in distribution(package).files if f.name == name)


def build(library, *flags, csrc=CSRC):
    includes = nvidia_file("nvidia-cuda-runtime", "cuda.h").parent, HERE, csrc
    command = [
        *("g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library),
        *("-ffp-contract=off", "-fno-strict-aliasing", "-fno-semantic-interposition"),
        *["-mfma"] * (platform.machine() == "x86_64"),
        *(f"-I{folder}" for folder in includes),
        f'-DLOGITD_STAND_IN="{HERE}/hardware.h"',
        *flags,
        *(HERE / "blocks.cpp", HERE / "driver.cpp", "-xc++", csrc / "cuda/kernels/kernels.cu"),
    ]
    subprocess.run(command, check=True)
    return str(library)


def build_broken(folder, file, old, new, *flags):
    """With one edit in a file of kernels."""
    path = shutil.copytree(CSRC, folder / "csrc") / "cuda/kernels" / file
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))
    return build(folder / "libcuda.so", *flags, csrc=folder / "csrc")


@contextlib.contextmanager
def as_the_driver(library):
    """Yields its settings, which are put back afterwards."""
    settings = Settings.in_dll(ctypes.CDLL(library), "settings")
    before = {name: getattr(settings, name) for name, _ in Settings._fields_ if name != "used"}
    no_compiler = mock.patch.object(
        device, "compile_kernels", return_value=device.Compiled(b"\x7fELF")
    )
    with mock.patch.object(device, "DRIVER", library), no_compiler:
        try:
            yield settings
        finally:
            for name, value in before.items():
                setattr(settings, name, value)


def sanitizing_environment():
    """For a Python that is to load a library which was built with `SANITIZERS`."""
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    # The sanitizer looks for the C++ runtime only as it starts.
    return os.environ | {
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0",
    }

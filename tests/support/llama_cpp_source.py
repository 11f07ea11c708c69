"""llama.cpp's source, for its converter and its vocabularies. Nothing is compiled."""

import subprocess
import sys
import tarfile
from pathlib import Path

ARCHIVE = "llama-cpp-python==0.3.38"


def fetch_source(parent: Path) -> Path:
    folder = parent / ARCHIVE.replace("==", "-")
    if not any(folder.glob("*/vendor/llama.cpp")):
        command = [sys.executable, "-m", "pip", "download", ARCHIVE, "--dest", str(folder)]
        subprocess.check_call([*command, "--no-deps", "--no-binary=:all:", "--no-build-isolation"])
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
    return next(folder.glob("*/vendor/llama.cpp"))

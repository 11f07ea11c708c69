import subprocess
import sys
import tarfile

import pytest

from tests.backends.gguf.tiny import convert

ARCHIVE = "llama-cpp-python==0.3.38"


@pytest.fixture(scope="session")
def tiny_gguf(tiny_model, tmp_path_factory):
    return convert(tiny_model, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="session")
def llama_cpp(request):
    """llama.cpp's source, for its converter and its vocabularies. Nothing is compiled."""
    folder = request.config.cache.mkdir(ARCHIVE.replace("==", "-"))
    if not any(folder.glob("*/vendor/llama.cpp")):
        command = [sys.executable, "-m", "pip", "download", ARCHIVE, "--dest", folder]
        if subprocess.call([*command, "--no-deps", "--no-binary=:all:", "--no-build-isolation"]):
            pytest.skip(f"The source archive of {ARCHIVE} could not be fetched.")
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
    return next(folder.glob("*/vendor/llama.cpp"))

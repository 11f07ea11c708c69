import subprocess

import pytest

from tests.gguf.tiny import convert
from tests.support.llama_cpp_source import ARCHIVE, fetch_source


@pytest.fixture(scope="session")
def tiny_gguf(tiny_model, tmp_path_factory):
    return convert(tiny_model, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="session")
def llama_cpp(request):
    try:
        return fetch_source(request.config.cache.mkdir("sources"))
    except subprocess.CalledProcessError:
        pytest.skip(f"The source archive of {ARCHIVE} could not be fetched.")

"""A hub that accepts the connection and never answers."""

# ruff: noqa: F811 - fixtures of other packages are imported

import os
import socket
import subprocess

import pytest
from huggingface_hub import constants

from logitd._models.loading import hub
from logitd._models.loading.locate import locate
from tests.batch.support import LOGITD, SMALL
from tests.gguf.conftest import tiny_gguf  # noqa: F401
from tests.gguf.test_hub import files  # noqa: F401
from tests.gguf.tiny import logprobs, refusal
from tests.lora.support import write_adapter


class Silent:
    """The kernel accepts connections for a socket that listens, and nothing reads them."""

    def __init__(self, listener, monkeypatch):
        self._monkeypatch = monkeypatch
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    def take_over(self):
        self._monkeypatch.setattr(constants, "ENDPOINT", self.url)
        self._monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
        self._monkeypatch.setattr(hub, "_WAIT_IF_CACHED", 0.2)


@pytest.fixture
def silent(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Silent(listener, monkeypatch)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", ["safetensors", "gguf", "tag", "adapter"])
def test_the_cache_is_used_after_one_wait(
    kind, silent, files, tiny_model, tiny_gguf, tmp_path, caplog
):
    name, options = "some/repo" + ":Q4_K_M" * (kind == "tag"), {}
    if kind == "safetensors":
        files |= contents(tiny_model)
        options = {"tokenizer": "some/tokenizer"}
    elif kind == "adapter":
        files |= contents(write_adapter(tmp_path / "lora", tiny_model))
    else:
        files["m-Q4_K_M.gguf"] = tiny_gguf.read_bytes()
    expected = logprobs(name, **options)
    silent.take_over()
    assert logprobs(name, **options) == expected
    assert caplog.text.count("The hub did not answer") == 1


def test_so_is_a_cache_of_pickled_weights(silent, files, tiny_model):
    files |= contents(tiny_model) | {"pytorch_model.bin": b"\x80"}
    del files["model.safetensors"]
    expected = locate("some/repo", None).weight_files
    silent.take_over()
    assert locate("some/repo", None).weight_files == expected


def test_a_model_that_is_not_cached_is_refused(silent, files):
    silent.take_over()
    assert "The hub said: nothing, for 0.3 s." in refusal("some/repo")


@pytest.mark.slow
def test_the_command_ends_with_a_silent_hf_endpoint(silent, files, tiny_model, tmp_path):
    files |= contents(tiny_model)
    logprobs("some/repo")
    (tmp_path / "text.txt").write_text("The sea was calm.")
    variables = {"HF_ENDPOINT": silent.url, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    command = [
        *LOGITD,
        "compare",
        tmp_path / "text.txt",
        "--model=some/repo",
        "--against=some/repo",
    ]
    finished = subprocess.run(
        command, env=os.environ | SMALL | variables, capture_output=True, text=True, timeout=120
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("The hub did not answer in 5 s") == 1

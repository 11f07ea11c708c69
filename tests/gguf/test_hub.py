"""`owner/repo:TAG`, against a hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from logitd import LoadError
from logitd._models.loading.checkpoint import Checkpoint
from logitd._models.loading.locate import locate
from tests.gguf.tiny import convert, logprobs

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if "/resolve/" in path:
            body = files[path.partition(f"/resolve/{COMMIT}/")[2]]
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)}
                for name, data in files.items()
            ]
            body = json.dumps(listing).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "some/repo", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", _oid(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The contents of the repository `some/repo`, by name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server.files
        server.shutdown()


NAMES = ["mmproj-F16", "m-BF16", "m.f16", "m-Q2_K_L", "m-Q2_K", "m-A-Q4_K_M", "m-Q4_K_M"]


@pytest.mark.parametrize(
    ("suffix", "chosen"),
    [("", "m-Q4_K_M"), (":F16", "m.f16"), (":q2_k", "m-Q2_K"), (":m-BF16.gguf", "m-BF16")],
)
def test_a_tag_picks_one_file_and_fetches_no_other(suffix, chosen, files, tiny_gguf):
    files |= {f"{name}.gguf": tiny_gguf.read_bytes() for name in NAMES}
    files |= {"config.json": b"{}", "imatrix.bin": b""}
    (path,) = locate(f"some/repo{suffix}", None).weight_files
    assert [file.name for file in path.parent.iterdir()] == [f"{chosen}.gguf"]


@pytest.mark.parametrize("suffix", ["", ":Q5_K_M"])
def test_a_missing_tag_lists_those_there(suffix, files):
    names = ["m-Q8_0", "m-IQ4_XS-00001-of-00002", "m-IQ4_XS-00002-of-00002", "mmproj-F16"]
    files |= {f"{name}.gguf": b"" for name in names}
    with pytest.raises(LoadError, match="It has IQ4_XS, Q8_0: give one, as in some/repo:IQ4_XS"):
        locate(f"some/repo{suffix}", None)


@pytest.mark.parametrize("name", ["m-q8_0.gguf", "m-MXFP4.gguf", "model.gguf"])
def test_a_repository_with_one_model_needs_no_tag(name, files, tiny_gguf, monkeypatch):
    files |= {name: tiny_gguf.read_bytes(), "mmproj-Q4_K_M.gguf": b""}
    assert locate("some/repo", None).weight_files[0].name == name
    with pytest.raises(LoadError, match="has no Q4_K_M"):
        locate("some/repo:Q4_K_M", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert logprobs("some/repo") == logprobs(tiny_gguf)


def test_shards_come_together_and_then_open_offline(
    files, tiny_gguf, tiny_model, tmp_path, monkeypatch
):
    convert(tiny_model, tmp_path / "m-Q4_K_M.gguf", split_max_tensors=8)
    files |= {f"Q4_K_M/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    expected = logprobs(tiny_gguf)
    assert logprobs("some/repo:Q4_K_M") == expected
    files.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert logprobs("some/repo:Q4_K_M") == logprobs("some/repo") == expected
    with pytest.raises(LoadError, match="has no Q8_0"):
        locate("some/repo:Q8_0", None)


def test_safetensors_win_unless_a_tag_is_given(files, tiny_gguf, tiny_model):
    files |= {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    with pytest.raises(LoadError, match="has no GGUF model"):
        locate("some/repo:Q4_K_M", None)
    files["m-Q4_K_M.gguf"] = tiny_gguf.read_bytes()
    assert locate("some/repo:Q4_K_M", None).weight_files[0].name == "m-Q4_K_M.gguf"
    assert isinstance(locate("some/repo", None), Checkpoint)
    assert logprobs(tiny_gguf, "The sea", tokenizer="some/repo") == logprobs(tiny_gguf, "The sea")

"""Finds the files of a transformers checkpoint, in a folder or on the hub."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xxhash

from logitd._models.loading.damage import check_file
from logitd._models.loading.hub import download, is_hub_id
from logitd._protocol.errors import LoadError
from logitd._text.files import read_settings

# Fetching a repository's code does not run it: only --trust-remote-code does.
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "*.py"]
# These tell of another head, which must be applied or refused.
_SMALL_FILES += ["README.md", "head.pt", "head.safetensors", "readout.safetensors", "value_head.*"]
_ALWAYS_READ = [
    "adapter_config.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")


class UnsupportedModelError(LoadError):
    """The checkpoint is sound, but this backend does not implement it."""


class Checkpoint:
    """A transformers checkpoint. Weights are fetched on first use, so refusals come early."""

    def __init__(self, name: str, folder: Path, commit: str | None) -> None:
        self.name, self.folder = name, folder
        self.config = _read_config(name, folder)
        self.commit = commit
        """None for a local folder."""

    @classmethod
    def resolve(cls, model: str | os.PathLike[str], revision: str | None = None) -> Self:
        name = os.fspath(model)
        return cls(name, *find_folder(name, revision))

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files, once each is found to be whole."""
        for name in WEIGHT_NAMES:
            files = [self.folder / shard for shard in self._shards(name) or [name]]
            if self.commit and (absent := [file.name for file in files if not file.exists()]):
                download(self.name, self.commit, absent)
            missing = [file.name for file in files if not file.is_file()]
            if not missing:
                for file in files:
                    check_file(file)
                return files
            if missing != [name]:
                raise LoadError(f"{self.name} lacks {missing[0]}, which its index lists.")
        raise LoadError(f"{self.name} has no weights: found no {' or '.join(WEIGHT_NAMES)}.")

    def file(self, name: str) -> Path:
        """Another file of safetensors that it comes with."""
        if self.commit and not (self.folder / name).exists():
            download(self.name, self.commit, [name])
        if not (self.folder / name).is_file():
            raise LoadError(f"{self.name} lacks {name}. logitd reads no pickle in its place.")
        check_file(self.folder / name)
        return self.folder / name

    def _shards(self, name: str) -> list[str]:
        index = self.folder / f"{name}.index.json"
        if not index.exists() or (self.folder / name).exists():
            return []
        weight_map = _read_object(index).get("weight_map")
        if not isinstance(weight_map, dict) or not all(
            isinstance(shard, str) and Path(shard).name == shard for shard in weight_map.values()
        ):
            raise LoadError(f"{index} does not map tensors to the files beside it.")
        return sorted(set(weight_map.values()))

    @cached_property
    def digest(self) -> str:
        """A hash of the content, so that a copy has the same one and an edit does not."""
        return content_digest(self.config, self.weight_files)


def find_folder(name: str, revision: str | None) -> tuple[Path, str | None]:
    """A local folder, or that of a hub repository's small files, with their commit."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise LoadError(f"--revision applies to hub models, and {name} is a folder.")
        return folder, None
    if folder.exists():
        raise LoadError(f"{name} is a file. Give the folder that holds config.json.")
    if not is_hub_id(name):
        raise LoadError(f"The model folder '{name}' does not exist.")
    folder = small_files(name, revision)
    return folder, folder.name


def content_digest(config: dict[str, Any], paths: list[Path]) -> str:
    digest = xxhash.xxh3_128(json.dumps(config, sort_keys=True).encode())
    for path in paths:
        with path.open("rb", buffering=0) as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise LoadError(f"{path} does not hold a JSON object.")
    return value


def _read_config(name: str, folder: Path) -> dict[str, Any]:
    if (folder / "config.json").exists():
        return _read_object(folder / "config.json")
    if files := sorted(folder.glob("*.gguf")):
        raise LoadError(f"{name} is a folder of GGUF files. Give one of them, such as {files[0]}.")
    raise LoadError(f"{name} has no config.json, so it is not a transformers checkpoint.")


def small_files(name: str, revision: str | None) -> Path:
    """Fetches all but the weights. Offline, a cache will do if it has all that is read."""
    try:
        return download(name, revision, _SMALL_FILES)
    except LoadError:
        with suppress(LoadError):
            folder = download(name, revision, _ALWAYS_READ, offline=True)
            return download(name, revision, ["config.json", *_also_read(folder)], offline=True)
        raise


def _also_read(folder: Path) -> Iterator[str]:
    """The files that hold what an older tokenizer_config.json does not."""
    settings = read_settings(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        yield from ("special_tokens_map.json", "added_tokens.json")
    if not settings.get("chat_template") and not (folder / "chat_template.jinja").exists():
        yield "chat_template.json"

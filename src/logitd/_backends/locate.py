"""From `--model` and `--tokenizer` to a checkpoint, its tokenizer and its chat template."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from logitd._backends import hub
from logitd._backends.adapter import CONFIG_NAME, Adapter
from logitd._backends.checkpoint import (
    WEIGHT_NAMES,
    Checkpoint,
    find_folder,
    read_config,
    small_files,
)
from logitd._backends.gguf.checkpoint import GgufCheckpoint, model_files
from logitd._backends.gguf.file import is_gguf
from logitd._backends.gguf.metadata import quoted
from logitd._backends.gguf.text import Vocabulary, read_templates
from logitd._protocol.errors import LoadError
from logitd._text.chat import ChatTemplate, read_sources
from logitd._text.tokenizer import Tokenizer, stated_ends

AnyCheckpoint = Checkpoint | GgufCheckpoint

_WEIGHTS = re.compile(r"[^/]*\.safetensors|(pytorch|adapter)_model[^/]*\.bin")


@dataclass(frozen=True)
class AdaptedCheckpoint:
    base: AnyCheckpoint
    adapter: Adapter

    @property
    def name(self) -> str:
        return self.adapter.name

    @property
    def config(self) -> dict[str, Any]:
        return self.base.config

    @property
    def weight_files(self) -> list[Path]:
        return [*self.base.weight_files, self.adapter.weight_file]

    @property
    def digest(self) -> str:
        return self.base.digest + self.adapter.digest


Located = AnyCheckpoint | AdaptedCheckpoint


def locate(
    model: str | os.PathLike[str], revision: str | None, adapter: str | Path | None = None
) -> Located:
    """Find a model, and the adapter that it runs with. No weights are read."""
    found = _find(os.fspath(model), revision)
    located = AdaptedCheckpoint(_base_of(found), found) if isinstance(found, Adapter) else found
    return located if adapter is None else adapt(located, adapter)


def adapt(model: Located, path: str | Path) -> AdaptedCheckpoint:
    """Put the adapter at `path` on a model."""
    if isinstance(model, AdaptedCheckpoint):
        raise LoadError(
            f"--adapter needs a base model, and {model.name} is itself an adapter. Give "
            f"--model {model.base.name}, and each adapter as --adapter NAME=PATH."
        )
    adapter = Adapter.resolve(path)
    # A model of the same shape takes it without an error, and a copy keeps only the name.
    if PurePath(adapter.base_name).name.lower() not in model.name.lower():
        logging.getLogger("logitd").warning(
            "The adapter %s says that its base is %r, and runs on %s.",
            adapter.name,
            adapter.base_name,
            model.name,
        )
    return AdaptedCheckpoint(model, adapter)


def _base_of(adapter: Adapter) -> AnyCheckpoint:
    advice = f"Give the base as --model, with --adapter {adapter.name}."
    if not (name := adapter.base_name):
        raise LoadError(f"The adapter {adapter.name} does not name its base. {advice}")
    revision = None if Path(name).expanduser().exists() else adapter.config.get("revision")
    try:
        base = _find(name, revision or None)
    except LoadError as error:
        raise LoadError(f"Cannot open the base of {adapter.name}. {error} {advice}") from error
    if isinstance(base, Adapter):
        raise LoadError(f"The base of {adapter.name}, {name}, is itself an adapter. {advice}")
    return base


def _find(name: str, revision: str | None) -> AnyCheckpoint | Adapter:
    path = Path(name).expanduser()
    on_hub = hub.is_hub_id(name) and not path.exists()
    if on_hub and ":" in name:
        return GgufCheckpoint.fetch(name, revision, _files(name.partition(":")[0], revision))
    if is_gguf(path):
        if revision is not None:
            raise LoadError(f"--revision applies to hub models, and {name} is a file.")
        return GgufCheckpoint(name, path)
    if on_hub and not _has_weights(hub.cached_files(name, revision)):
        files: list[str] = []
        with suppress(LoadError):  # The checkpoint's own attempt will give the cause.
            files = _files(name, revision)
        # Many repositories of GGUF files have a config.json too.
        if model_files(files) and not _has_weights(files):
            return GgufCheckpoint.fetch(name, revision, files)
    folder, commit = find_folder(name, revision)
    if (folder / CONFIG_NAME).is_file():
        if not _holds_a_model(name, folder, commit):
            return Adapter(name, folder, commit)
        logging.getLogger("logitd").warning(
            "%s holds both a whole model and an adapter, and the model runs without it. To apply "
            "it, add --adapter NAME=%s.",
            name,
            name,
        )
    return Checkpoint(name, folder, read_config(name, folder), commit)


def _holds_a_model(name: str, folder: Path, commit: str | None) -> bool:
    """Many an adapter comes with a copy of its base's config.json, and no more."""
    if not (folder / "config.json").exists():
        return False
    files = os.listdir(folder)
    if commit:
        with suppress(LoadError):
            files += hub.listed_files(name, commit)
    return any(file.startswith(WEIGHT_NAMES) for file in files)


def _files(repository: str, revision: str | None) -> list[str]:
    """Without the hub, the GGUF models that its cache holds."""
    try:
        return hub.listed_files(repository, revision)
    except LoadError:
        if model_files(cached := hub.cached_files(repository, revision)):
            return cached
        raise


def _has_weights(files: list[str]) -> bool:
    return any(map(_WEIGHTS.fullmatch, files))


def load_text(
    checkpoint: Located,
    supplied: str | os.PathLike[str] | None,
    trust_remote_code: bool,
) -> tuple[Tokenizer, ChatTemplate]:
    """A supplied tokenizer brings its template if it has one, and the model's ends still count.

    What was saved with an adapter counts as supplied, as training may have changed it.
    """
    folder = None if supplied is None else _tokenizer_folder(os.fspath(supplied))
    sources = folder and read_sources(folder)
    if isinstance(checkpoint, AdaptedCheckpoint):
        adapter, checkpoint = checkpoint.adapter, checkpoint.base
        sources = sources or read_sources(adapter.folder)
        if folder is None and adapter.has_tokenizer:
            supplied, folder = f"The tokenizer of {adapter.name}", adapter.folder
    if isinstance(checkpoint, Checkpoint):
        ends = stated_ends(checkpoint.folder)
        tokenizer = Tokenizer.load(
            folder or checkpoint.folder, trust_remote_code=trust_remote_code, ends=ends
        )
        return tokenizer, ChatTemplate(sources or read_sources(checkpoint.folder), tokenizer)

    metadata = checkpoint.file.metadata
    vocabulary = Vocabulary(metadata)
    if folder is None:
        tokenizer = vocabulary.tokenizer()
    else:
        ends = vocabulary.eos_ids
        tokenizer = Tokenizer.load(folder, trust_remote_code=trust_remote_code, ends=ends)
        if (token := vocabulary.misplaced_by(tokenizer)) is not None:
            logging.getLogger("logitd").warning(
                "%s is not the tokenizer of %s: they differ in the id of %s.",
                supplied,
                checkpoint.name,
                quoted(token),
            )
    return tokenizer, ChatTemplate(sources or read_templates(metadata), tokenizer)


def _tokenizer_folder(name: str) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.exists() or not hub.is_hub_id(name):
        raise LoadError(f"--tokenizer takes a folder or a hub id, and '{name}' is neither.")
    return small_files(name, None)

"""From `--model` and `--tokenizer` to a checkpoint, its tokenizer and its chat template."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from logitd._backends import hub
from logitd._backends.checkpoint import Checkpoint, small_files
from logitd._backends.gguf.checkpoint import GgufCheckpoint, model_files
from logitd._backends.gguf.file import is_gguf
from logitd._backends.gguf.metadata import quoted
from logitd._backends.gguf.text import Vocabulary, read_templates
from logitd._protocol.errors import LoadError
from logitd._text.chat import ChatTemplate, read_sources
from logitd._text.tokenizer import Tokenizer, stated_ends

AnyCheckpoint = Checkpoint | GgufCheckpoint

_WEIGHTS = re.compile(r"[^/]*\.safetensors|(pytorch|adapter)_model[^/]*\.bin")


def locate(model: str | os.PathLike[str], revision: str | None) -> AnyCheckpoint:
    name = os.fspath(model)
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
    return Checkpoint.resolve(name, revision)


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
    checkpoint: AnyCheckpoint,
    supplied: str | os.PathLike[str] | None,
    trust_remote_code: bool,
) -> tuple[Tokenizer, ChatTemplate]:
    """A supplied tokenizer brings its template if it has one, and the model's ends still count."""
    folder = None if supplied is None else _tokenizer_folder(os.fspath(supplied))
    if isinstance(checkpoint, Checkpoint):
        ends = stated_ends(checkpoint.folder)
        tokenizer = Tokenizer.load(
            folder or checkpoint.folder, trust_remote_code=trust_remote_code, ends=ends
        )
        return tokenizer, ChatTemplate.load(tokenizer, read_sources(checkpoint.folder))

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
    return tokenizer, ChatTemplate.load(tokenizer, read_templates(metadata))


def _tokenizer_folder(name: str) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.exists() or not hub.is_hub_id(name):
        raise LoadError(f"--tokenizer takes a folder or a hub id, and '{name}' is neither.")
    return small_files(name, None)

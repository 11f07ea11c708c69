"""A GGUF model, as a file or in a repository on the hub."""

import glob
import logging
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

from logitd._models.gguf.config import read_config
from logitd._models.gguf.corrections.model import corrected_model
from logitd._models.gguf.file import SHARD, GgufFile, shards
from logitd._models.gguf.metadata import quoted
from logitd._models.loading import hub
from logitd._models.loading.checkpoint import content_digest
from logitd._protocol.errors import LoadError

USUAL_TAG = "Q4_K_M"
# Files that come with a model: a vision tower, calibration data and draft models.
_COMPANION = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-")


class GgufCheckpoint:
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.file = corrected_model(GgufFile.read(path, name))
        self.config = read_config(self.file)
        self.weight_files = self.file.paths

    @classmethod
    def fetch(cls, name: str, revision: str | None, files: Sequence[str]) -> Self:
        """Downloads `owner/repo` or `owner/repo:TAG`, given the repository's `files`."""
        repository, _, tag = name.partition(":")
        first = _choose(repository, tag, model_files(files))
        folder = hub.download(repository, revision, [glob.escape(file) for file in shards(first)])
        return cls(name, folder / first)

    @cached_property
    def digest(self) -> str:
        return content_digest(self.config, self.weight_files)


def model_files(files: Sequence[str]) -> list[str]:
    """The GGUF files that are a language model, or its first shard."""
    return [
        file
        for file in files
        if file.lower().endswith(".gguf")
        and not _COMPANION.search(PurePosixPath(file).name)
        and shards(file)[:1] == [file]
    ]


def _stem(file: str) -> str:
    return SHARD.sub(".gguf", PurePosixPath(file).name)[: -len(".gguf")]


def _choose(repository: str, tag: str, files: Sequence[str]) -> str:
    """Chooses the plainest name that has the tag as a whole part, so F16 is not BF16."""
    is_given, tag = bool(tag), tag or USUAL_TAG
    pattern = re.compile(rf"(^|[-./]){re.escape(tag)}([-.]|$)", re.IGNORECASE)
    if matching := [file for file in files if pattern.search(file)]:
        return min(matching, key=lambda file: len(_stem(file)))
    if len(files) == 1 and not is_given:
        logging.getLogger("logitd").info("Using %s of %s.", quoted(files[0]), repository)
        return files[0]
    if not files:
        raise LoadError(f"{repository} has no GGUF model, so it has no {tag}.")
    tags = sorted({re.split(r"[-.]", _stem(file))[-1] for file in files})
    raise LoadError(
        f"{repository} has no {tag}. It has {', '.join(tags)}: give one, as in "
        f"{repository}:{tags[0]}."
    )

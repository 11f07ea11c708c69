"""The flags that every batch command takes, and the files that they must leave alone."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from logitd._interface.options import Options
from logitd._protocol.errors import LoadError
from logitd._protocol.flags import Flag
from logitd._tables.saving import Inputs, is_stream
from logitd._tables.source import STANDARD_STREAM, InputFile

_MODEL_FILES = ("*.safetensors*", "*.bin", "*.jinja", "*config.json", "tokenizer.*")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    output: Annotated[
        Path | None, Flag("The file for the results, or - for standard output.", "OUT", short="-o")
    ] = None
    resume: Annotated[bool, Flag("Keep what an earlier run did, and add the rest.")] = False
    overwrite: Annotated[bool, Flag("Replace OUT if it exists.")] = False
    ray: Annotated[str | None, Flag("Spread the work over Ray workers.", "local|ADDRESS")] = None
    workers: Annotated[
        int | None, Flag("Ray workers. By default, one a GPU, or else one a node.", "N")
    ] = None

    @property
    def names_stdout(self) -> bool:
        return str(self.output) in (STANDARD_STREAM, "/dev/stdout")

    @property
    def file(self) -> Path | None:
        return None if self.names_stdout else self.output

    def check(self) -> None:
        path = self.file
        if self.workers is not None and self.ray is None:
            raise LoadError("--workers needs --ray local, or --ray and a cluster's address.")
        if path is None:
            if self.resume:
                raise LoadError("--resume needs the file to go on with: -o OUT.")
        elif self.resume and self.overwrite:
            raise LoadError("--resume keeps the output and --overwrite replaces it. Pass one.")
        elif path.is_dir():
            raise LoadError(f"{path} is a folder. Name a file for the output.")
        elif not path.parent.is_dir():
            raise LoadError(f"There is no folder {path.parent} for the output.")
        elif self.resume and is_stream(path):
            raise LoadError(f"{path} is not a regular file, so it cannot be resumed.")


def inputs_of(sources: Sequence[InputFile], models: Sequence[Options]) -> Inputs:
    """List all that a run reads, and so must not write."""
    inputs = {source.name: source.status for source in sources}
    paths = [options.content_filter for options in models if options.content_filter]
    names = [name for each in models for name in (each.model, *(each.adapter or {}).values())]
    names += [each.draft_model for each in models if each.draft_model]
    for model in (Path(os.path.expanduser(name)) for name in names):
        paths.append(model)  # It may be one file.
        if os.path.isdir(model):
            paths += (path for pattern in _MODEL_FILES for path in model.glob(pattern))
    for path in paths:
        with suppress(OSError):
            inputs[str(path)] = path.stat()
    return inputs

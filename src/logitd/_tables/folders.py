"""Lists the input files in a folder."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from logitd._interface.service import Json
from logitd._protocol.errors import LoadError
from logitd._tables.compression import format_suffix
from logitd._tables.corpus import TABLE_SUFFIXES
from logitd._tables.readers.base import TableOptions
from logitd._tables.source import STANDARD_STREAM, InputFile

_RUN_FILES = (".resume", ".states")
_BINARY = re.compile(r"\0|\A%PDF-")


def input_files(paths: Sequence[str], reading: TableOptions) -> tuple[list[str], list[Json]]:
    """Put each folder's files in its place, in order of name. Also returns warnings."""
    files, warnings = [], []
    for path in paths:
        if path == STANDARD_STREAM or not os.path.isdir(path):
            files.append(path)
            continue
        names = set(os.listdir(path))
        # A run's own output may lie there, beside its resume file.
        shown = [
            os.path.join(path, name)
            for name in sorted(names)
            if not (name.startswith(".") or name.endswith(_RUN_FILES) or f"{name}.resume" in names)
        ]
        tables = [name for name in shown if format_suffix(name) in TABLE_SUFFIXES]
        texts = [n for n in shown if format_suffix(n) not in TABLE_SUFFIXES and _is_text(n)]
        chosen = (texts or tables) if reading.field is None else (tables or texts)
        if not chosen:
            raise LoadError(f"The folder {path} has no text files or tables of its own.")
        if others := sorted(set(shown) - set(chosen)):
            message = (
                f"Left out of {path}, as of another kind: {len(others):,}, from {others[0]!r}."
            )
            warnings.append({"code": "files_skipped", "message": message})
        files += chosen
    return files, warnings


def _is_text(path: str) -> bool:
    with suppress(LoadError):
        if os.path.isfile(path):
            with InputFile(path).open_text() as text:
                return not _BINARY.search(text.read(4096))
    return False

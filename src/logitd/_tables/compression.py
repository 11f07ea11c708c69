"""gzip and Zstandard, as streams."""

import gzip
import io
import sys
import zlib
from pathlib import PurePath
from typing import IO, cast

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".zst", ".zstd")
ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError)

_GZIP = b"\x1f\x8b"
# pzstd starts with a skippable frame.
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")


def format_suffix(name: str) -> str:
    """The extension in lower case, less that of any compression."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in SUFFIXES else path.suffix


def decompressed(file: io.BufferedReader) -> IO[bytes]:
    """Goes by the file's first bytes, whatever its name."""
    if file.peek().startswith(_GZIP):
        return cast(IO[bytes], gzip.GzipFile(fileobj=file))
    if file.peek().startswith(_ZSTD):
        # Large dumps are made with `zstd --long`, whose window is past the default limit.
        window = zstd.DecompressionParameter.window_log_max
        return cast(IO[bytes], zstd.ZstdFile(file, options={window: window.bounds()[1]}))
    return file


def compressing(file: IO[bytes], suffix: str) -> IO[bytes]:
    """Wrap a file for writing, if the suffix is that of a compression."""
    if suffix == ".gz":
        return cast(IO[bytes], gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0))
    return cast(IO[bytes], zstd.ZstdFile(file, "wb")) if suffix in SUFFIXES else file

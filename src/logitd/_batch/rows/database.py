"""DuckDB, which reads and writes every table. It is imported only when there is one."""

import functools
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, TYPE_CHECKING, Any

from logitd._protocol.errors import LoadError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Cursor

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    # Every query streams, so the limit is a backstop. The model needs the cores.
    "memory_limit": "1GB",
    "threads": 1,
    "temp_directory": "",
    # A descriptor's number is soon another file's.
    "enable_external_file_cache": False,
    # It would mark a Parquet column with no nulls as required, so that shards differ in schema.
    "disabled_optimizers": "statistics_propagation",
}


class TableError(LoadError):
    """`detail` is what DuckDB said, less its advice on options that our users cannot set."""

    def __init__(self, doing: str, detail: str) -> None:
        super().__init__(f"{doing}: {detail}")
        self.detail = detail


@functools.cache
def _database() -> "Cursor":
    import duckdb

    database = duckdb.connect(config=_SETTINGS)
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database


@contextmanager
def cursor(doing: str) -> Iterator["Cursor"]:
    """`doing` starts the message of a failure, as in "Cannot read x.csv"."""
    import duckdb

    try:
        with closing(_database().cursor()) as opened:
            yield opened
    except RuntimeError as error:
        # This is how Ctrl-C comes out of a query.
        if "interrupted" in str(error):
            raise KeyboardInterrupt from None
        raise
    except duckdb.Error as error:
        raise TableError(doing, str(error).partition("\nPossible ")[0].strip()) from None


def path_of(file: IO[bytes]) -> str:
    """A name for an open file. DuckDB could take its own for a glob, a URL or a partition."""
    file.flush()
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return f"/dev/fd/{file.fileno()}"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"

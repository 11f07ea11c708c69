"""Lines of delimited text as records, which DuckDB parses by RFC 4180."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

from logitd._batch.rows import cells, database

NO_DELIMITER = "\x1f\x1e\x1f\x1e"

# DuckDB holds on to all of a file whose cells may have line breaks, so it gets a piece at a time.
_PIECE_CHARACTERS = 1 << 19
# A row before each piece, which shows its line end, and after it. DuckDB says nothing of a quote
# that is still open at the end, and then never gives the second.
_EDGE = "logitd:4f0c1b7e:edge"
_SNIFF = """SELECT delimiter FROM sniff_csv(?, header = false, skip = 0, all_varchar = true,
    quote = '"', escape = '"', comment = '')"""
_READ = """FROM read_csv($path, auto_detect = false, header = false, compression = 'none',
    columns = $columns, delim = $delimiter, quote = $quote, escape = $quote, comment = '',
    strict_mode = true, null_padding = true, parallel = false, nullstr = $null,
    allow_quoted_nulls = false, max_line_size = $size, buffer_size = $size)"""

Record = list[str]


class Dialect(NamedTuple):
    delimiter: str
    quote: str = '"'
    line_end: str = "\n"


class OpenQuoteError(database.TableError):
    def __init__(self) -> None:
        super().__init__("", "A quote is opened and never closed.")


def sniff_delimiter(lines: Iterable[str]) -> str | None:
    with suppress(database.TableError), _file_of(lines) as file, database.cursor("") as cursor:
        ((delimiter,),) = cursor.execute(_SNIFF, [database.path_of(file)]).fetchall()
        return str(delimiter)
    return None


def records(
    lines: Iterable[str], dialect: Dialect, width: int, spare: int = 0, longest: int = sys.maxsize
) -> Iterator[Record]:
    """Raises `TableError`, also for a record with more than `width + spare` cells."""
    piece: list[str] = []
    size = quotes = 0
    due = _PIECE_CHARACTERS
    for line in lines:
        piece.append(line)
        size += len(line)
        quotes += line.count('"') if dialect.quote else 0
        # An even count suggests the end of a record, though a quote within a cell upsets it.
        if size < due or (quotes % 2 and size < 2 * due):
            continue
        *found, last = _parse(piece, dialect, width, spare)
        if last == [_EDGE]:
            yield from found
            piece, size, quotes, due = [], 0, 0, _PIECE_CHARACTERS
        elif size > longest:
            break
        else:
            quotes, due = 1, size + size // 4
    *found, last = _parse(piece, dialect, width, spare)
    yield from found
    if last != [_EDGE]:
        raise OpenQuoteError


def _parse(lines: list[str], dialect: Dialect, width: int, spare: int) -> list[Record]:
    """The last is `_EDGE`, or else one that has not ended."""
    names = [f"c{place}" for place in range(width + spare)]
    # Few records use the spare cells, so they come as one value.
    more = f"if(c{width} IS NULL, NULL, [{', '.join(names[width:])}])" if spare else "NULL"
    end = dialect.line_end if lines and not lines[-1].endswith(("\n", "\r")) else ""
    framed = [_EDGE + dialect.line_end, *lines, end + _EDGE]
    with _file_of(framed) as file, database.cursor("") as cursor:
        settings = {
            "size": file.tell() + 64,
            "path": database.path_of(file),
            "columns": dict.fromkeys(names, cells.TEXT),
            "delimiter": dialect.delimiter,
            "quote": dialect.quote,
            # No unquoted cell is a line end, so only the cells that a row lacks are null. With one
            # column, a blank line lacks it, and "" does not.
            "null": "\n" if len(names) > 1 else "",
        }
        query = f"SELECT {', '.join(names[:width])}, {more} {_READ}"
        _, *padded = cursor.execute(query, settings).fetchall()
    found = [
        [cell for cell in (*usual, *(rest or ())) if cell is not None]
        if rest or usual[-1] is None
        else usual
        for *usual, rest in padded
    ]
    return found or [[]]


@contextmanager
def _file_of(lines: Iterable[str]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write("".join(lines).encode())
        yield file

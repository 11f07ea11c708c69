"""Finds a table's header among its first records, and with it the delimiter.

No library does this by the name of a column, and their sniffers take the commas of prose for
delimiters.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from logitd._protocol.errors import LoadError
from logitd._tables.readers.base import loosely, no_column

Record = list[str]

ONE_COLUMN = "\udfff"
"""The delimiter of a file that has none. No valid text holds it."""

# Comments, and the line that tells Excel the separator.
_NOTES = ("# ", "##", "sep=")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")
_SENTENCE = re.compile(r".{41}|.* .*[.!?]\s*$", re.DOTALL)


def filled_width(record: Record) -> int:
    """Count the cells up to the last that is not blank."""
    return next((n for n in range(len(record), 0, -1) if record[n - 1].strip()), 0)


@dataclass
class Header:
    """One way to read a line as the header."""

    line: int
    """From 0."""
    delimiter: str
    names: Record
    below: Sequence[Record]
    """The next few records that are not blank."""
    is_padded: bool = False
    """Whether a space follows each delimiter."""

    @cached_property
    def width(self) -> int:
        """The cells of a sound row. R adds a row's name, and some programs a last delimiter."""
        widths = {len(record) for record in self.below}
        if len(widths) != 1 or not filled_width(self.names) <= min(widths) <= len(self.names) + 1:
            return len(self.names)
        # There, a space after the delimiter shows that it is a comma in a text.
        is_cut = min(widths) > len(self.names) and not self.is_padded
        is_cut &= all(any(c[:1] == " " for c in record[1:]) for record in self.below)
        return len(self.names) if is_cut and self.delimiter in ",;" else min(widths)

    @cached_property
    def has_row_names(self) -> bool:
        return self.width > len(self.names) and any(record[-1] for record in self.below)

    @cached_property
    def regularity(self) -> float:
        fitting = sum(len(record) == self.width for record in self.below)
        return fitting / len(self.below) if self.below else 1

    @property
    def is_note(self) -> bool:
        return self.names[0].startswith(_NOTES)

    @property
    def is_prose(self) -> bool:
        """Whether it is a sentence with commas, such as `Text, images and audio`."""
        if not self.is_padded or self.delimiter not in ",;":
            return False
        first, rest = self.names[0], " ".join(self.names[1:])
        has_case = first[:1].isupper() and rest.islower()
        return self.regularity < 0.75 or has_case or bool(re.search(r"\b(and|or)\b", rest))

    @property
    def fits(self) -> bool:
        """Whether it could head several columns of the rows below, and so is no title."""
        if self.is_note or self.is_prose or sum(bool(name.strip()) for name in self.names) < 2:
            return False
        used = (filled_width(record) for record in self.below if len(record) == self.width)
        named = filled_width(self.names) + self.has_row_names
        return self.regularity >= 0.5 and named >= max(used, default=0)

    def has(self, field: str) -> bool:
        return loosely(field) in map(loosely, self.names)


def find_header(readings: Sequence[Header], field: str, where: str) -> Header:
    """Choose the first line that names the field, unless one above it could be the header."""
    # Where no delimiter splits a line, it is one column. Otherwise the most regular wins.
    ranked = sorted(readings, key=lambda h: (h.line, len(h.names) < 2, -h.regularity, -h.width))
    lines = [list(same) for _, same in groupby(ranked, lambda header: header.line)]
    named = [next((h for h in line if h.has(field) and not h.is_prose), None) for line in lines]
    above: list[Header] = []
    found = None
    for number, (line, header) in enumerate(zip(lines, named, strict=True)):
        if header is not None and not _is_title(header, named[number + 1 :], lines[number + 1 :]):
            found = header if _can_follow(header, above) else None
            break
        if any(header.fits for header in line):
            break
        above += [] if line[0].is_note else line[:1]
    if field.strip().isdecimal() and not (found and _is_plainly_a_header(found, field)):
        raise LoadError(
            f"--field {field} is a number, and {where} has no header that plainly names a column "
            "so. If its first row is data, pass --no-header, which numbers the columns from 1."
        )
    if found is None:
        raise _no_header(lines, field, where)
    return found


def _is_title(header: Header, named: Sequence[Header | None], lines: list[list[Header]]) -> bool:
    """A comment or a title may hold the column's name, just above the header that has it."""
    following = (each for each, line in zip(named, lines, strict=True) if not line[0].is_note)
    if (below := next(following, None)) is None:
        return False
    return header.is_note or (filled_width(header.names) == 1 and below.fits)


def _can_follow(header: Header, above: Sequence[Header]) -> bool:
    """In one column a title looks like a row, so only a blank line sets it apart."""
    if len(header.names) > 1:
        return not above or header.regularity >= 0.5
    return not above or (len(above) == 1 and header.line > above[0].line + 1)


def _is_plainly_a_header(header: Header, field: str) -> bool:
    """As pandas's `0,1,2`, or as `id,2019` above texts."""
    names = [name.strip() for name in header.names if name.strip()]
    if len(names) > 1 and any(names == [str(n + i) for i in range(len(names))] for n in (0, 1)):
        return True
    place = list(map(loosely, header.names)).index(loosely(field)) + header.has_row_names
    cells = [cell for record in header.below for cell in record[place : place + 1]]
    is_data = any(map(_NUMBER.fullmatch, cells)) or any(map(_SENTENCE.match, names))
    return bool(cells) and not is_data


def _no_header(lines: list[list[Header]], field: str, where: str) -> LoadError:
    every = [header for line in lines for header in line]
    plain = (line[-1] if line[0].is_prose else line[0] for line in lines if not line[0].is_note)
    likely = next((header for header in every if header.fits), None) or next(plain, every[0])
    advice = "Name one with --field. Pass --no-header if the first row is data, or for plain text, "
    advice += "--lines or --whole."
    if later := next((header for header in every if header.has(field)), None):
        remedy = "remove the spaces after its separators" if later.is_prose else ""
        remedy = remedy or "delete what is above it, or start those lines with '# '"
        advice += f" If line {later.line + 1} is the header, {remedy}."
    return no_column(field, [name.strip() for name in likely.names], where, advice)


def numbered_header(readings: Sequence[Header], field: str) -> Header:
    """Name the columns 1, 2 and so on, for a table whose first record is data."""
    first = min(header.line for header in readings)
    headers = []
    for each in readings:
        # Unless a later column is asked for, a comma and a space belong to the text.
        if each.line == first and not (each.is_padded and each.delimiter in ",;" and field == "1"):
            records = [each.names, *each.below]
            ((width, _),) = Counter(map(len, records)).most_common(1)
            names = [str(number) for number in range(1, width + 1)]
            headers.append(Header(first, each.delimiter, names, records, each.is_padded))
    return max(headers, key=lambda h: (h.width > 1, h.regularity, h.delimiter == ONE_COLUMN))

"""Reads a sheet of a workbook, with each cell as the text that a CSV file would have."""

import datetime
from collections.abc import Iterator

from python_calamine import CalamineError, CalamineWorkbook, CellError

from logitd._protocol.errors import LoadError
from logitd._tables.readers.base import TableOptions
from logitd._tables.readers.grid import GridReader, header_readings
from logitd._tables.readers.header import Record
from logitd._tables.source import InputFile


class WorkbookReader(GridReader):
    takes = ("field", "no_header", "sheet")

    def __init__(self, source: InputFile, reading: TableOptions) -> None:
        try:
            with source.open_bytes() as file, CalamineWorkbook.from_filelike(file) as book:
                names, listed = book.sheet_names, ", ".join(map(repr, book.sheet_names))
                name = names[0] if reading.sheet is None else reading.sheet
                if name not in names:
                    raise LoadError(f"{source.name} has no sheet {name!r}. It has {listed}.")
                sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        except CalamineError as error:
            raise LoadError(
                f"Cannot read {source.name} as a workbook: {error}. It may be damaged, locked with "
                "a password, or another kind of file."
            ) from None
        # Without a header, a column's number must be the one that the sheet shows.
        rows = sheet.to_python(skip_empty_area=not reading.no_header, preserve_errors=True)
        self._rows = [list(map(_text, row)) for row in rows]
        try:
            super().__init__(source, reading, header_readings(enumerate(self._rows), "\t"))
        except LoadError as error:
            others = f" That is the sheet {name!r}. --sheet chooses among {listed}."
            raise LoadError(f"{error}{others * (len(names) > 1)}") from None

    def _records(self) -> Iterator[Record]:
        return iter(self._rows[self.header.line :])


def _text(cell: object) -> str:
    match cell:
        case bool():
            return str(cell).upper()
        case float() if cell.is_integer() and abs(cell) < 1e16:
            return str(int(cell))  # A sheet has no integers.
        case CellError():
            return cell.value
        case datetime.datetime() if cell.time() == datetime.time():
            return str(cell.date())
    return str(cell)

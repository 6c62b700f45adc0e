"""Finds the header of a CSV file or worksheet, and maps each row's cells to column names."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from lorakeet.api.objectives import RowType
from lorakeet.api.spec_data import Source
from lorakeet_trainer.data.row_formats.columns import normalize_name
from lorakeet_trainer.data.row_formats.image_column import header_format
from lorakeet_trainer.data.types import FileError, RawRow, RowError, RowFormatError

HEADER_SEARCH_ROWS = 40

TableRow = tuple[int, list[str] | RowError]
"""A row's first line number, and its cells or its parse error."""


@dataclass(frozen=True)
class ReadOptions:
    source: Source
    row_type: RowType
    warn: Callable[[str], None]
    """Records a warning about the file."""

    def has_known_columns(self, cells: list[str]) -> bool:
        try:
            header_format(tuple(cell for cell in cells if cell.strip()), self.source.columns, self.row_type)
        except RowFormatError:
            return False
        return True


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(first_rows: list[TableRow], options: ReadOptions) -> tuple[int, bool]:
    """Returns the header's line, and whether its column names are known. Falls back to the first full-width row."""
    rows = [(line, cells) for line, cells in first_rows if isinstance(cells, list) and count_filled(cells)]
    if not rows:
        return 0, False
    widths = sorted(count_filled(cells) for _, cells in rows)
    median_width = widths[len(widths) // 2]
    for line, cells in rows:
        if options.has_known_columns(cells) and (count_filled(cells) > 1 or median_width == 1 or line == rows[0][0]):
            return line, True
    return next(line for line, cells in rows if count_filled(cells) >= median_width), False


def named_rows(rows: Iterable[TableRow], header_line: int, options: ReadOptions) -> Iterator[RawRow]:
    header: list[str] | None = None
    skipped = repeats = width = 0
    for line, cells in rows:
        if isinstance(cells, list) and not count_filled(cells):
            continue
        if line < header_line:
            skipped += 1
        elif isinstance(cells, RowError):
            yield RawRow(line, cells)
        elif header is None:
            header = _validate_header(cells, options)
            width = max(number for number, name in enumerate(header, 1) if name.strip())
            if skipped:
                options.warn(f"has its header at line {line}; the lines above it were skipped")
        elif cells == header:
            repeats += 1
        elif count_filled(cells[width:]):
            remedy = "put text that contains a separator in quotes"
            yield RawRow(line, RowError(f"has more cells than the header's {count_filled(header)}; {remedy}"))
        elif len(cells) < width and count_filled(cells) == 1 < count_filled(header):
            yield RawRow(line, RowError("has only one cell; put text that contains a line break in quotes"))
        else:
            cells += [""] * (len(header) - len(cells))
            yield RawRow(line, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()})
    if repeats:
        options.warn(f"repeats its header {repeats} times; those lines were skipped")


def _validate_header(header: list[str], options: ReadOptions) -> list[str]:
    names = [cell for cell in header if cell.strip()]
    try:
        row_format = header_format(tuple(dict.fromkeys(names)), options.source.columns, options.row_type)
    except RowFormatError as error:
        raise FileError(str(error)) from error
    for name in row_format.used():
        if [normalize_name(each) for each in names].count(normalize_name(name)) > 1:
            raise FileError(f"has two columns named {name!r}. Rename one")
    return header

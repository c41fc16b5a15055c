"""Excel and OpenDocument workbooks, whose sheets are read as tab-separated text."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from shortlist_index.errors import InputError
from shortlist_models.data.delimited_file import DelimitedFile, open_delimited
from shortlist_models.data.names import Role
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.sources import Source

_MOST_EXACT = 1e15
"""A spreadsheet keeps 15 digits."""


def open_workbook(
    source: Source, path: Path, roles: Sequence[Role], options: ReadOptions, scratch: Path
) -> DelimitedFile:
    """Open the sheet that the source names, or else the one that has the columns for `roles`."""
    options = replace(options, delimiter="\t", quote='"', escape=None)
    sheets = {
        title: open_delimited(f"{source.name}#{title}", copy, roles, options)
        for title, copy in _copies(source, path, scratch)
    }
    if not sheets:
        raise InputError(f"{source.name} is empty. It needs a header and at least one row.")
    required = [role for role in roles if role.required]
    fitting = [
        title
        for title, sheet in sheets.items()
        if all(role.candidates(sheet.header) for role in required)
    ]
    if len(choices := fitting or [*sheets]) > 1:
        raise InputError(
            f"{source.name} has the sheets {', '.join(map(repr, choices))}. "
            f"Name the one to read, as in '{source.name}#{choices[0]}'."
        )
    return sheets[choices[0]]


def _copies(source: Source, path: Path, scratch: Path) -> Iterator[tuple[str, Path]]:
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            if source.sheet and source.sheet not in book.sheet_names:
                titles = ", ".join(map(repr, book.sheet_names))
                raise InputError(f"{source.name} has no sheet {source.sheet!r}, only {titles}.")
            for title in [source.sheet] if source.sheet else book.sheet_names:
                if (sheet := book.get_sheet_by_name(title, load_merged_cells=False)).start:
                    yield title, _copy(sheet, scratch / uuid4().hex)
    except CalamineError as error:
        raise InputError(
            f"{source.name} is a zip archive or a damaged workbook ({error}). "
            "Save or unpack it as CSV."
        ) from error


def _copy(sheet: CalamineSheet, copy: Path) -> Path:
    with copy.open("w", encoding="utf-8", newline="") as out:
        writer = csv.writer(out, delimiter="\t", lineterminator="\n")
        writer.writerows(map(_as_text, row) for row in sheet.iter_rows())
    return copy


def _as_text(cell: object) -> str:
    if isinstance(cell, float):  # A number has no type, so 17850 comes as 17850.0.
        return f"{cell:.14E}" if abs(cell) >= _MOST_EXACT else f"{cell:.15g}"
    return str(cell).replace("\r\n", "\n").replace("\r", "\n")

"""CSV and its relatives: finding the header, and naming the line of what is malformed."""

import csv
import mmap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from shortlist_index.errors import InputError
from shortlist_models.data.encoding import BLOCK_BYTES, not_text
from shortlist_models.data.names import Role
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.sql import exactly, literal

HEADER_SEARCH_ROWS = 50
SEPARATORS = (",", ";", "\t", "::", "|")
MAX_ROW_BYTES = 2_000_000
_STAND_IN = "\x1f"
"""For a separator of several characters, which Python's reader cannot take."""
_QUOTE_ADVICE = (
    'Close the quote, and write a quote inside it as "". If quotes are plain text in this file, '
    """pass --quote ''. If it writes them as \\", pass --escape '\\'."""
)


@dataclass(frozen=True)
class Dialect:
    """How a file sets its cells apart."""

    separator: str
    quote: str | None = None
    """None is a double quote that nobody has confirmed, and "" is no quoting."""
    escape: str | None = None

    @property
    def mark(self) -> str:
        return '"' if self.quote is None else self.quote

    @property
    def csv_options(self) -> dict[str, Any]:
        return {
            "delimiter": self.separator if len(self.separator) == 1 else _STAND_IN,
            "quotechar": self.mark or None,
            "quoting": csv.QUOTE_MINIMAL if self.mark else csv.QUOTE_NONE,
            "escapechar": self.escape if self.escape and self.escape != self.mark else None,
            "skipinitialspace": True,
        }

    def reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        if len(self.separator) > 1:
            lines = (line.replace(self.separator, _STAND_IN) for line in lines)
        return csv.reader(lines, strict=strict, **self.csv_options)


@dataclass(frozen=True)
class DelimitedFile:
    """A CSV or similar file, as UTF-8 text."""

    name: str
    header: list[str]
    path: Path
    dialect: Dialect
    header_rows: int
    """The header and all rows above it."""
    has_header: bool = True
    groups: Sequence[str] = ()

    @property
    def scan(self) -> str:
        columns = {f"column{index}": "VARCHAR" for index in range(len(self.header))}
        dialect = self.dialect
        return f"""read_csv({exactly(self.path)}, auto_detect=false, header=false,
            skip={self.header_rows}, columns={columns}, delim={literal(dialect.separator)},
            quote={literal(dialect.mark)}, escape={literal(dialect.escape or dialect.mark)},
            compression='none', max_line_size={MAX_ROW_BYTES})"""

    @property
    def lenient_scan(self) -> str:
        """For a first look, which leaves it to the full reading to name a malformed row."""
        return f"{self.scan[:-1]}, ignore_errors=true, strict_mode=false)"

    def with_entries_of(self, title: str) -> Self:
        return self

    def is_list(self, title: str) -> bool:
        return False

    def cell(self, title: str) -> str:
        return f"column{self.header.index(title)}"

    def place(self, row: int) -> str:
        # DuckDB passes over an empty line, unless the file has just one column.
        lines = (line for line, cells in self._body() if cells or len(self.header) == 1)
        return f"{self.name}, line {next(islice(lines, row, None))}"

    def tidied(self, scratch: Path) -> Self:
        """Rewrite what DuckDB refuses but is not in doubt, and name the line of what is."""
        copy, width, separator = scratch / uuid4().hex, len(self.header), self.dialect.separator
        dialect = Dialect(separator if len(separator) == 1 else ",", '"')
        with copy.open("w", encoding="utf-8", newline="") as out:
            above = next((line - 1 for line, _ in self._body()), 0)
            out.write("-\n" * above)  # Keeps the line numbers.
            writer = csv.writer(out, delimiter=dialect.separator, lineterminator="\n")
            named = max(index for index, name in enumerate(self.header, 1) if name)
            for line, cells in self._body():
                if not "".join(cells).strip():
                    writer.writerow([])
                elif len(cells) < named or "".join(cells[width:]).strip():
                    first = "the header" if self.has_header else "the first row"
                    raise InputError(
                        f"{self.name}, line {line}: {first} has {named} cells but this row has "
                        f"{len(cells)}. Fix or remove the row; a cell that holds {separator!r} "
                        "needs double quotes. See also --delimiter, --quote and --escape."
                    )
                else:
                    writer.writerow(
                        [cell.replace(_STAND_IN, separator) for cell in cells[:width]]
                        + [""] * (width - len(cells))
                    )
        return replace(self, path=copy, dialect=dialect, header_rows=above)

    def check_quotes(self, rows: int) -> None:
        """Refuse a stray quote that has made one cell of several rows. DuckDB read `rows`."""
        separator, width = self.dialect.separator, len(self.header)
        if self.dialect.quote is not None or width == 1:
            return
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if data.find(b'"') < 0:
                return
            lines = sum(block.count(b"\n") for block in iter(lambda: file.read(BLOCK_BYTES), b""))
            if lines + (data[-1:] != b"\n") <= self.header_rows + rows:
                return
        for line, cells in self._body():
            parts = separator.join(cells).replace(_STAND_IN, separator).split("\n")
            parts = [part for part in parts if part.strip()]
            if len(parts) > 1 and all(part.count(separator) == width - 1 for part in parts):
                raise InputError(
                    f"{self.name}, line {line}: a quote makes one cell of {len(parts)} lines that "
                    "each look like a row. If quotes are plain text in this file, pass --quote ''. "
                    "If it is one cell, pass --quote '\"'."
                )

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the rows below the header, each with the line that it starts on."""
        line = 1
        with self.path.open(encoding="utf-8-sig") as text:
            reader = self.dialect.reader(text, strict=True)
            try:
                for index, cells in enumerate(reader):
                    if index >= self.header_rows:
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InputError(
                    f"{self.name}, line {line}: a quoted cell does not end properly ({error}). "
                    + _QUOTE_ADVICE
                ) from error
            except UnicodeDecodeError as error:
                raise not_text(self.name) from error


def open_delimited(
    name: str, path: Path, roles: Sequence[Role], options: ReadOptions
) -> DelimitedFile:
    """The header is the row that names the `roles`.

    DuckDB's sniffer takes a padded title for the header, and one odd row for one column.
    """
    csv.field_size_limit(MAX_ROW_BYTES)
    with path.open("rb") as file:
        start = file.read(BLOCK_BYTES).decode(errors="ignore")
    if not start.strip():
        raise InputError(f"{name} is empty. It needs a header and at least one row.")
    given = options.delimiter and options.delimiter.replace("\\t", "\t")
    # The option is for the files that need it, and an items file may be plain CSV.
    separators = [given] if given and given in start.lstrip().partition("\n")[0] else None
    samples = {}
    for separator in separators or [*filter(None, [given]), *SEPARATORS]:
        dialect = Dialect(separator, options.quote, options.escape)
        first_rows = islice(dialect.reader(start.split("\n")), HEADER_SEARCH_ROWS)
        samples[dialect] = [[cell.strip() for cell in row] for row in first_rows]

    required = [role for role in roles if role.required]
    choices = []
    for dialect, rows in samples.items():
        filled = [sum(map(bool, row)) for row in rows]
        for index, row in enumerate(rows):
            if filled[index]:
                is_full = 2 * filled[index] > max(filled)
                named = [role for role in required if not role.is_numbered or _counts_from_0(row)]
                found = sum(bool(role.candidates(row)) for role in named)
                rank = (found, is_full, filled[index] > 1 or found > 0, -index)
                choices.append((rank, DelimitedFile(name, row, path, dialect, index + 1)))
    if not choices:
        raise InputError(f"{name} is empty. It needs a header and at least one row.")
    (found, *_), best = max(choices, key=lambda choice: choice[0])
    # With --no-header, an items file that names its id column in its first row still has one.
    if options.no_header and not (len(required) == 1 and found and best.header_rows == 1):
        return _without_header(name, path, samples)
    numbered = [role for role in required if role.is_numbered]
    if numbered and not _counts_from_0(best.header):
        raise InputError(
            f"{name}: {numbered[0].option} {numbered[0].given} is a number, not a column's name. "
            "If the file has no header, pass --no-header."
        )
    return best


def _counts_from_0(row: Sequence[str]) -> bool:
    """That is how pandas heads the columns that have no names."""
    names = [cell for cell in row if cell]
    return len(names) > 1 and names == [*map(str, range(len(names)))]


def _without_header(
    name: str, path: Path, samples: dict[Dialect, list[list[str]]]
) -> DelimitedFile:
    """Take the separator that most often gives the first row's width, and then the widest."""

    def rank(dialect: Dialect) -> tuple[int, int]:
        widths = [len(row) for row in samples[dialect] if any(row)] or [1]
        return widths.count(widths[0]) * (widths[0] > 1), widths[0]

    dialect = max(samples, key=rank)
    header = [str(number + 1) for number in range(rank(dialect)[1])]
    return DelimitedFile(name, header, path, dialect, header_rows=0, has_header=False)

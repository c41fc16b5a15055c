"""One file, in any format, as a DuckDB table function with named columns."""

import csv
import glob
import gzip
import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Self
from uuid import uuid4

import charset_normalizer
from duckdb import DuckDBPyConnection

from shortlist_index.errors import InputError
from shortlist_models.data.names import Role

BLOCK_BYTES = 1 << 20
HEADER_SEARCH_ROWS = 50
SEPARATORS = ",;\t|"
MAX_ROW_BYTES = 2_000_000


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def expand(patterns: Sequence[str]) -> list[Path]:
    """List each file once: patterns in the order given, and part-2 before part-10."""
    paths: dict[Path, Path] = {}
    for pattern in (str(Path(pattern).expanduser()) for pattern in patterns):
        found = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        if not found:
            raise InputError(f"There is no file {pattern}. Check the path.")
        for name in sorted(found, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name)):
            paths.setdefault(Path(name).resolve(), Path(name))
    return list(paths.values())


@dataclass(frozen=True)
class TypedFile:
    """A Parquet or JSON file."""

    name: str
    header: list[str]
    types: list[str]
    scan: str

    @property
    def lenient_scan(self) -> str:
        return self.scan

    def type_of(self, column: str) -> str:
        return self.types[self.header.index(column)]

    def cell(self, column: str) -> str:
        """SQL for the column as text, so that one set of rules types every format."""
        kind, value = self.type_of(column), identifier(column)
        if kind.endswith("]") or kind.startswith(("STRUCT", "MAP")):
            return f"to_json({value})::VARCHAR"
        if kind in ("FLOAT", "DOUBLE"):
            return f"nullif({value}, 'NaN')::VARCHAR"
        return f"decode({value})" if kind == "BLOB" else f"{value}::VARCHAR"

    def place(self, row: int) -> str:
        return f"{self.name}, row {row + 1}"


@dataclass(frozen=True)
class DelimitedFile:
    """A CSV or similar file, as UTF-8 text with a header row."""

    name: str
    header: list[str]
    path: Path
    separator: str
    header_rows: int
    """The header and all rows above it."""

    @property
    def scan(self) -> str:
        columns = {f"column{index}": "VARCHAR" for index in range(len(self.header))}
        return f"""read_csv({_exactly(self.path)}, auto_detect=false, header=false,
            skip={self.header_rows}, columns={columns}, delim={literal(self.separator)},
            quote='"', escape='"', compression='none', max_line_size={MAX_ROW_BYTES})"""

    @property
    def lenient_scan(self) -> str:
        """For a first look, which leaves it to the full reading to name a malformed row."""
        return f"{self.scan[:-1]}, ignore_errors=true, strict_mode=false)"

    def cell(self, column: str) -> str:
        return f"column{self.header.index(column)}"

    def place(self, row: int) -> str:
        # DuckDB passes over an empty line, unless the file has just one column.
        lines = (line for line, cells in self._body() if cells or len(self.header) == 1)
        return f"{self.name}, line {next(islice(lines, row, None))}"

    def tidied(self, scratch: Path) -> Self:
        """Rewrite what DuckDB refuses but is not in doubt, and name the line of what is."""
        copy, width = scratch / uuid4().hex, len(self.header)
        with copy.open("w", encoding="utf-8", newline="") as out:
            above = next((line - 1 for line, _ in self._body()), 0)
            out.write("-\n" * above)  # Keeps the line numbers.
            writer = csv.writer(out, delimiter=self.separator, lineterminator="\n")
            named = max(index for index, name in enumerate(self.header, 1) if name)
            for line, cells in self._body():
                if not "".join(cells).strip():
                    writer.writerow([])
                elif len(cells) < named or "".join(cells[width:]).strip():
                    raise InputError(
                        f"{self.name}, line {line}: the header has {named} cells but this row has "
                        f"{len(cells)}. Fix or remove the row; a cell that holds "
                        f"{self.separator!r} needs double quotes."
                    )
                else:
                    writer.writerow((cells + [""] * width)[:width])
        return replace(self, path=copy, header_rows=above)

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the rows below the header, each with the line that it starts on."""
        line = 1
        with self.path.open(encoding="utf-8-sig") as text:
            reader = csv.reader(text, delimiter=self.separator, skipinitialspace=True, strict=True)
            try:
                for index, cells in enumerate(reader):
                    if index >= self.header_rows:
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InputError(
                    f"{self.name}, line {line}: a quoted cell does not end properly ({error}). "
                    'Close the quote, and write a quote inside it as "".'
                ) from error
            except UnicodeDecodeError as error:
                raise _not_text(self.name) from error


File = TypedFile | DelimitedFile


def open_file(db: DuckDBPyConnection, path: Path, roles: Sequence[Role], scratch: Path) -> File:
    """Tell the format from the content. The header is the row that names the `roles`."""
    name = str(path)
    csv.field_size_limit(MAX_ROW_BYTES)
    try:
        if path.is_dir():
            raise InputError(f"{name} is a folder. Name its files, as in '{path / '*.csv'}'.")
        if not path.is_file():  # A pipe can be read only once.
            path = _copy(path.open("rb"), scratch)
        if _start(path).startswith(b"\x1f\x8b"):
            path = _copy(gzip.open(path), scratch)  # noqa: SIM115
        if _start(path).startswith(b"PAR1"):
            return _typed(db, name, f"read_parquet({_exactly(path)}, hive_partitioning=false)")
        if _start(path).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{name} is a workbook or a zip archive. Save or unpack it as CSV.")
        path = _as_utf8(path, name, scratch)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name}: {cause}. Check the path and the file.") from error
    start = _start(path).decode(errors="ignore")
    if re.match(r"\s*(\[\s*)?\{", start):
        source = f"read_json({_exactly(path)}, compression='uncompressed', hive_partitioning=false"
        keys = _typed(db, name, f"{source}, records=true, sample_size=-1, maximum_depth=1)").header
        columns = ", ".join(f"{literal(key)}: 'VARCHAR'" for key in keys)
        return _typed(db, name, f"{source}, records=true, columns={{{columns}}})")
    return _find_header(name, path, start, roles)


def _typed(db: DuckDBPyConnection, name: str, scan: str) -> TypedFile:
    columns = db.sql(f"DESCRIBE FROM {scan}").fetchall()
    return TypedFile(name, [row[0] for row in columns], [row[1] for row in columns], scan)


def _find_header(name: str, path: Path, start: str, roles: Sequence[Role]) -> DelimitedFile:
    """DuckDB's sniffer takes a padded title for the header, and one odd row for one column."""
    choices = []
    for separator in SEPARATORS:
        reader = csv.reader(start.split("\n"), delimiter=separator, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in islice(reader, HEADER_SEARCH_ROWS)]
        filled = [sum(map(bool, row)) for row in rows]
        for index, row in enumerate(rows):
            if filled[index]:
                is_full = 2 * filled[index] > max(filled)
                found = sum(bool(role.candidates(row)) for role in roles if role.required)
                rank = (found, is_full, filled[index] > 1 or found > 0, -index)
                choices.append((rank, DelimitedFile(name, row, path, separator, index + 1)))
    if not choices:
        raise InputError(f"{name} is empty. It needs a header and at least one row.")
    return max(choices, key=lambda choice: choice[0])[1]


def _as_utf8(path: Path, name: str, scratch: Path) -> Path:
    """Return the file, or a copy of it, as UTF-8 with no byte-order mark and with \\n line ends."""
    evidence, has_returns = b"", False
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            if not evidence and (not block.isascii() or b"\0" in block):
                # The sample must end on a whole character, which in UTF-16 is a pair of bytes.
                block += file.readline()
                evidence = block = block + file.read(len(block) % 2 if b"\0" in block else 0)
            has_returns |= b"\r" in block
    matches = charset_normalizer.from_bytes(
        evidence, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0
    )
    # Its `best()` can take a lone ™ in valid UTF-8 for three letters of Windows-1252.
    match = max(matches, key=lambda match: match.encoding == "utf_8", default=None)
    if match is None or "\0" in str(match)[:2]:  # UTF-16 needs its byte-order mark.
        raise _not_text(name)
    if match.encoding == "utf_8" and not match.bom and not has_returns:
        return path
    if match.encoding == "cp1252":
        _refuse_any_utf8(path, name)
    copy = scratch / uuid4().hex
    encoding = "utf-8-sig" if match.encoding == "utf_8" else match.encoding
    with path.open(encoding=encoding) as text, copy.open("w", encoding="utf-8", newline="") as out:
        try:
            shutil.copyfileobj(text, out, BLOCK_BYTES)
        except UnicodeError as error:
            raise _not_text(name) from error
    return copy


def _refuse_any_utf8(path: Path, name: str) -> None:
    """Windows-1252 takes nearly any bytes, and would read the é of an appended part as Ã©."""
    with path.open(encoding="utf-8", errors="replace") as text:
        for number, line in enumerate(text, 1):
            if not line.isascii() and "\N{REPLACEMENT CHARACTER}" not in line:
                raise InputError(
                    f"{name}, line {number}: this is UTF-8, but other lines are Windows-1252. "
                    "Name the parts as separate files, or save each as UTF-8 and join them again."
                )


def _not_text(name: str) -> InputError:
    return InputError(f"{name} is in an unknown encoding, or in several. Save it as UTF-8.")


def _copy(source: IO[bytes] | gzip.GzipFile, scratch: Path) -> Path:
    copy = scratch / uuid4().hex
    with source, copy.open("wb") as out:
        shutil.copyfileobj(source, out, BLOCK_BYTES)
    return copy


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(BLOCK_BYTES)


def _exactly(path: Path) -> str:
    """DuckDB would read `log[1].csv` as a pattern."""
    return literal(glob.escape(str(path.resolve())))

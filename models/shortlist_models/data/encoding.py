"""Text files in any usual encoding, as UTF-8."""

import shutil
from pathlib import Path
from uuid import uuid4

import charset_normalizer

from shortlist_index.errors import InputError

BLOCK_BYTES = 1 << 20


def as_utf8(path: Path, name: str, scratch: Path) -> Path:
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
        raise not_text(name)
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
            raise not_text(name) from error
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


def not_text(name: str) -> InputError:
    return InputError(f"{name} is in an unknown encoding, or in several. Save it as UTF-8.")

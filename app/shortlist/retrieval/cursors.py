"""Cursors. Each holds the items that have been shown, so no server keeps any state for it.

Its text is URL-safe base64 of a version, a count, the items' fingerprints and a checksum. It is not
signed, since a forged one can only leave items out, as `exclude` can.
"""

import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_digest

from shortlist_index.catalogue.ids import FINGERPRINT_BYTES, Fingerprints, fingerprints_of
from shortlist_index.errors import InputError

MAX_ITEMS = 1000
"""Paging ends with the answer that reaches this many. So a cursor is under 7,000 characters."""

_VERSION = 1
_HEAD = struct.Struct("<BH")
_CHECKSUM_BYTES = 8


class Cursor(NamedTuple):
    """How far paging has got."""

    position: int
    """The number of items in the earlier answers."""
    shown: Fingerprints
    """Of those items, and of any other rows of their pages."""

    @classmethod
    def read(cls, text: str) -> Self:
        """The empty text stands for the start. Raises InputError if it is no cursor."""
        if not text:
            return cls(0, np.empty(0, np.int64))
        try:
            body = urlsafe_b64decode(text + "==")[:-_CHECKSUM_BYTES]
            version, position = _HEAD.unpack_from(body)
            packed = np.frombuffer(body, np.uint8, offset=_HEAD.size).reshape(-1, FINGERPRINT_BYTES)
        except (ValueError, struct.error):
            raise _damaged() from None
        if version != _VERSION or not position <= len(packed) < MAX_ITEMS or _text(body) != text:
            raise _damaged()
        padded = np.zeros((len(packed), 8), np.uint8)
        padded[:, :FINGERPRINT_BYTES] = packed
        return cls(position, padded.view("<i8").ravel())

    def after(self, count: int, shown: Sequence[str]) -> Self:
        """Once an answer has given `count` more items. `shown` has those of its whole page."""
        return type(self)(self.position + count, np.append(self.shown, fingerprints_of(shown)))

    def text(self) -> str:
        packed = self.shown.astype("<i8").view(np.uint8).reshape(-1, 8)[:, :FINGERPRINT_BYTES]
        return _text(_HEAD.pack(_VERSION, self.position) + packed.tobytes())


def _text(body: bytes) -> str:
    return urlsafe_b64encode(body + xxh3_64_digest(body)).rstrip(b"=").decode()


def _damaged() -> InputError:
    return InputError(
        '`cursor` is damaged or cut short. Send it as it came, or send "" to start again.'
    )

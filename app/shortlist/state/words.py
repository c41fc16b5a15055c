"""Items' words: the release's inverted index, and small ones for the items written since."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from shortlist.release import Release
from shortlist.state.attributes import Attributes
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.errors import InputError
from shortlist_index.text.fields import searchable, text_fields
from shortlist_index.text.inverted import InvertedIndex
from shortlist_index.text.lookup import Lookup, Segment, WordMatch

_MERGE_FACTOR = 8
_LARGEST_MERGED = 2048
"""A merge holds up one search, so larger segments stay apart until the next release."""


class Words:
    """The search of the items' current words.

    Written rows are indexed by the next search, so a worker that serves none does no such work.
    """

    def __init__(self, release: Release, attributes: Attributes) -> None:
        self._release, self._attributes = release, attributes
        self._written: list[tuple[InvertedIndex, Bitmap]] = []
        self._unindexed: set[int] = set()

    def fields(self) -> list[str]:
        """Those that can be searched."""
        released = self._release.words.fields if self._release.words else ()
        kinds = self._attributes.fields
        return searchable([*text_fields(kinds), *released], kinds)

    def write(self, rows: Iterable[int]) -> None:
        self._unindexed.update(rows)

    def match(
        self, text: str, fields: Sequence[str], present: Bitmap, is_word: Callable[[str], bool]
    ) -> WordMatch:
        if not (released := self._release.words):
            raise InputError(
                f"Release {self._release.id} was built before Shortlist could search text, so it "
                "takes no `query`. Run `shortlist releases reindex`."
            )
        for name in fields:
            if name not in released.fields and name not in self.fields():
                raise InputError(
                    f"`search_fields` names {name!r}, which release {self._release.id} has not "
                    "indexed. Run `shortlist releases reindex`."
                )
        if self._unindexed:
            self._index_writes(present.size)
        segments = [Segment(released, None), *map(Segment._make, self._written)]
        return Lookup(segments, present, fields).match(text, is_word)

    def _index_writes(self, size: int) -> None:
        """Each segment is many times the size of the next, so there are few to search."""
        rows = np.fromiter(self._unindexed, np.int32)
        while self._written:
            latest = self._written[-1][1]
            if latest.count > min(_MERGE_FACTOR * len(rows), _LARGEST_MERGED):
                break
            rows = np.union1d(rows, latest.rows())
            self._written.pop()
        table = pa.table({name: self._attributes.take(name, rows) for name in self.fields()})
        self._written.append((InvertedIndex.of(table, rows), Bitmap.of_rows(rows, size)))
        self._unindexed.clear()

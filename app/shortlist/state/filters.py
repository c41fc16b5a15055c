"""Filters that stay true as items are written.

The release's rows are matched once, as if nothing had changed. Changed rows are matched again, in
small groups whose results are cached too, and their bits replace the release's.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from shortlist.api.schema import encode_json
from shortlist.state.attributes import Attributes, SomeRows
from shortlist_index import times
from shortlist_index.arrays import NO_ROWS, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.filters import MAX_DEPTH, Clause, parse_filter
from shortlist_index.catalogue.matcher import CACHE_BYTES, Matcher
from shortlist_index.errors import InputError

_PARSED_BYTES = 1 << 20
_GROUP_ROWS = 256
_GROUP_CACHE_BYTES = 1 << 16


class _Group(NamedTuple):
    rows: Rows
    matcher: Matcher


class _Current(NamedTuple):
    bitmap: Bitmap
    until: int


class Filters:
    def __init__(self, attributes: Attributes, present: Bitmap) -> None:
        self._attributes = attributes
        self.present = present
        """The items that exist and are not deleted."""
        self._matcher = Matcher(attributes)
        self._groups: list[_Group] = []
        self._group_of: dict[int, int] = {}
        self._parsed: LRUCache[bytes, tuple[Clause, int]] = LRUCache(
            _PARSED_BYTES, lambda it: it[1]
        )
        self._parsed_for = dict(attributes.fields)
        self._current: LRUCache[Clause, _Current] = LRUCache(
            CACHE_BYTES // 2, lambda it: max(2 * it.bitmap.bits.nbytes, CACHE_BYTES >> 9)
        )

    def changed(self, rows: Rows, present: Bitmap) -> None:
        self.present = present
        self._current.clear()
        if self._parsed_for != self._attributes.fields:  # An empty field may have got its type.
            self._parsed_for = dict(self._attributes.fields)
            self._parsed.clear()
        new = [row for row in rows.tolist() if row not in self._group_of]
        stale = {self._group_of[row]: NO_ROWS for row in rows.tolist() if row in self._group_of}
        for row in new:
            self._group_of[row] = len(self._group_of) // _GROUP_ROWS
        numbers = np.array([self._group_of[row] for row in new])
        stale |= {it: np.array(new, np.int32)[numbers == it] for it in np.unique(numbers).tolist()}
        for number, joining in sorted(stale.items()):
            earlier = self._groups[number].rows if number < len(self._groups) else NO_ROWS
            members = SomeRows(self._attributes, np.concatenate([earlier, joining]))
            group = _Group(members.rows, Matcher(members, _GROUP_CACHE_BYTES))
            self._groups[number : number + 1] = [group]

    def allowed(self, filter: Mapping[str, Any]) -> Bitmap:
        if not filter:
            return self.present
        clause, now = self._clause(filter), times.now()
        if not self._groups and self.present.count == self.present.size:
            return self._matcher.match(clause, now).bitmap
        current = self._current.get(clause)
        if current is None or now >= current.until:
            current = self._current[clause] = self._match(clause, now)
        return current.bitmap

    def _match(self, clause: Clause, now: int) -> _Current:
        bitmap, until = self._matcher.match(clause, now)
        matches = [group.matcher.match(clause, now) for group in self._groups]
        rows = np.concatenate([NO_ROWS, *(group.rows for group in self._groups)])
        # Every group but the last is full, and a whole number of words long.
        bits = np.concatenate([np.empty(0, np.uint64), *(it.bitmap.bits for it in matches)])
        values = np.unpackbits(bits.view(np.uint8), count=len(rows), bitorder="little")
        bitmap = bitmap.assigned(rows, values.view(np.bool_), self.present.size) & self.present
        return _Current(bitmap, min([until, *(it.until for it in matches)]))

    def _clause(self, filter: Mapping[str, Any]) -> Clause:
        try:
            text = encode_json(filter)
        except RecursionError:
            raise InputError(f"`filter` is nested past the limit of depth {MAX_DEPTH}.") from None
        if parsed := self._parsed.get(text):
            return parsed[0]
        clause = parse_filter(filter, self._attributes.fields)
        if len(text) < _PARSED_BYTES // 4:
            self._parsed[text] = clause, len(text) + 100
        return clause

"""Filters that stay true as items are written.

The release's rows are matched once, as if nothing had changed. Changed rows are matched again, in
small groups whose results are cached too, and their bits replace the release's.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from shortlist.api.schema import encode_json
from shortlist.state.attributes import Attributes, RowSubset
from shortlist_index import times
from shortlist_index.arrays import NO_ROWS, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.filters import MAX_DEPTH, Clause, LookUp, Variable, parse_filter
from shortlist_index.catalogue.matcher import CACHE_BYTES, Matcher
from shortlist_index.errors import InputError

_PARSED_BYTES = 1 << 20
_GROUP_ROWS = 256
_GROUP_CACHE_BYTES = 1 << 16


class _Group(NamedTuple):
    """Some changed rows, with a matcher and a cache of their own."""

    rows: Rows
    matcher: Matcher


class _Parsed(NamedTuple):
    """A filter's clause. With variables, it is cached again under its text and their values."""

    clause: Clause
    variables: tuple[Variable, ...]
    size: int


class _CachedMatch(NamedTuple):
    """The rows that match a filter, valid until a time if the filter is relative to now."""

    bitmap: Bitmap
    until: int


class Filters:
    """The evaluator of filters over the current items."""

    def __init__(self, attributes: Attributes, present: Bitmap) -> None:
        self._attributes = attributes
        self.present = present
        """The items that exist and are not deleted."""
        self._matcher = Matcher(attributes)
        self._groups: list[_Group] = []
        self._group_of: dict[int, int] = {}
        self._parsed: LRUCache[bytes, _Parsed] = LRUCache(_PARSED_BYTES, lambda entry: entry.size)
        self._parsed_for = dict(attributes.fields)
        self._matches: LRUCache[Clause, _CachedMatch] = LRUCache(
            CACHE_BYTES // 2, lambda entry: max(2 * entry.bitmap.bits.nbytes, CACHE_BYTES >> 9)
        )

    def apply(self, rows: Rows, present: Bitmap) -> None:
        """Note that these distinct rows were written, and which items are present now."""
        self.present = present
        self._matches.clear()
        if self._parsed_for != self._attributes.fields:  # An empty field may have got its type.
            self._parsed_for = dict(self._attributes.fields)
            self._parsed.clear()
        stale: dict[int, list[int]] = {}  # For each group that changed, the rows that it gains.
        for row in rows.tolist():
            if row in self._group_of:
                stale.setdefault(self._group_of[row], [])
            else:
                number = self._group_of[row] = len(self._group_of) // _GROUP_ROWS
                stale.setdefault(number, []).append(row)
        for number, added in sorted(stale.items()):
            earlier = self._groups[number].rows if number < len(self._groups) else NO_ROWS
            members = RowSubset(self._attributes, np.append(earlier, np.array(added, np.int32)))
            group = _Group(members.rows, Matcher(members, _GROUP_CACHE_BYTES))
            self._groups[number : number + 1] = [group]

    def allowed(self, filter: Mapping[str, Any], look_up: LookUp | None = None) -> Bitmap:
        """The present items that match a filter. Without `look_up`, it can have no variables."""
        if not filter:
            return self.present
        clause, now = self._clause(filter, look_up), times.now()
        if not self._groups and self.present.count == self.present.size:
            return self._matcher.match(clause, now).bitmap
        cached = self._matches.get(clause)
        if cached is None or now >= cached.until:
            cached = self._matches[clause] = self._match(clause, now)
        return cached.bitmap

    def _match(self, clause: Clause, now: int) -> _CachedMatch:
        bitmap, until = self._matcher.match(clause, now)
        matches = [group.matcher.match(clause, now) for group in self._groups]
        rows = np.concatenate([NO_ROWS, *(group.rows for group in self._groups)])
        # Every group but the last is full, and a whole number of words long.
        bits = np.concatenate([np.empty(0, np.uint64), *(match.bitmap.bits for match in matches)])
        values = np.unpackbits(bits.view(np.uint8), count=len(rows), bitorder="little")
        bitmap = bitmap.assigned(rows, values.view(np.bool_), self.present.size) & self.present
        return _CachedMatch(bitmap, min([until, *(match.until for match in matches)]))

    def _clause(self, filter: Mapping[str, Any], look_up: LookUp | None) -> Clause:
        try:
            text = encode_json(filter)
        except RecursionError:
            raise InputError(f"`filter` is nested past the limit of depth {MAX_DEPTH}.") from None
        parsed = self._parsed.get(text)
        if parsed and parsed.variables:
            parsed = look_up and self._parsed.get(_key(text, map(look_up, parsed.variables)))
        return parsed.clause if parsed else self._parse(filter, text, look_up)

    def _parse(self, filter: Mapping[str, Any], text: bytes, look_up: LookUp | None) -> Clause:
        values: dict[Variable, Any] = {}

        def noted(variable: Variable) -> Any:
            assert look_up
            if variable not in values:
                values[variable] = look_up(variable)
            return values[variable]

        clause = parse_filter(filter, self._attributes.fields, look_up and noted)
        key = _key(text, values.values()) if values else text
        if len(key) < _PARSED_BYTES // 4:
            self._parsed[text] = self._parsed[key] = _Parsed(clause, (*values,), len(key) + 100)
        return clause


def _key(text: bytes, values: Iterable[Any]) -> bytes:
    return text + encode_json([*values])

"""The items of a View: their vectors, attributes and filters."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from cachetools import LRUCache

from shortlist.release import Release
from shortlist.schema import encode_json
from shortlist_index import times
from shortlist_index.arrays import Floats, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.filters import Clause, parse_filter
from shortlist_index.catalogue.matching import Matcher
from shortlist_index.errors import InputError
from shortlist_index.vectors.accelerated import Accelerator, searcher_for
from shortlist_index.vectors.scoring import dot_rows, take_rows
from shortlist_models.popularity import Ordering

_PARSED_FILTER_BYTES = 1 << 20


class Items:
    def __init__(self, release: Release, accelerator: Accelerator | None) -> None:
        self._release = release
        self.catalogue = release.items
        self.ids = release.items.ids
        self.width = release.vectors.shape[1]
        self.searcher = searcher_for(release.folder, release.vectors, release.index, accelerator)
        self._everything = Bitmap.of(np.ones(len(self.ids), np.bool_))
        self._matcher = Matcher(release.items)
        self._parsed: LRUCache[bytes, tuple[Clause, int]] = LRUCache(
            _PARSED_FILTER_BYTES, lambda entry: entry[1]
        )

    def allowed(self, filter: Mapping[str, Any]) -> Bitmap:
        if not filter:
            return self._everything
        return self._matcher.match(self._clause(filter), times.now()).bitmap

    def fresh(self, field: str | None) -> Ordering:
        """By that time attribute; by default, the first there is, or else the first event."""
        orderings = self._release.fresh
        if field is not None and field not in orderings:
            choices = ", ".join(filter(None, orderings)) or "none"
            raise InputError(f"`fresh` names {field!r}, but the time attributes are: {choices}.")
        return orderings[field or next(iter(orderings))]

    def vectors(self, rows: Rows) -> Floats:
        return take_rows(self._release.vectors, rows)

    def scores(self, rows: Rows, query: Floats) -> Floats:
        return dot_rows(self._release.vectors, rows, query)

    def _clause(self, filter: Mapping[str, Any]) -> Clause:
        try:
            text = encode_json(filter)
        except RecursionError:
            raise InputError("`filter` is nested past the limit of depth 16.") from None
        if parsed := self._parsed.get(text):
            return parsed[0]
        clause = parse_filter(filter, self.catalogue.fields)
        if len(text) < _PARSED_FILTER_BYTES // 4:
            self._parsed[text] = clause, len(text) + 100
        return clause

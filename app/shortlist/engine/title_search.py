"""The console's search for items by title. It scans, so a release needs no text index."""

from collections.abc import Sequence
from time import monotonic

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from shortlist.api.errors import NotFoundError
from shortlist.api.writes import ItemRecord
from shortlist.engine.engine import Engine
from shortlist.engine.preview import title_field

PAGE_SIZE = 8
SCAN_SECONDS = 0.2
ROWS_AT_ONCE = 4096
"""The View is held only while this many are copied, so requests are answered in between."""


class Matches(Struct):
    """One page of search results."""

    items: list[ItemRecord]
    next: int
    """The `start` of the next page. It equals `rows` once every row has been scanned."""
    rows: int


def find_items(engine: Engine, text: str, start: int) -> Matches:
    """The item with that id, then those whose title or id holds every word, in any case."""
    deadline, words = monotonic() + SCAN_SECONDS, text.split()
    found = [] if start else _record(engine, text)
    while True:
        with engine.current() as view:
            attributes, size = view.items.attributes, len(view.items.ids)
            rows = np.arange(min(start, size), min(start + ROWS_AT_ONCE, size), dtype=np.int32)
            rows = rows[view.items.filters.present.holds(rows)]
            ids = attributes.take("id", rows)
            titles = attributes.take(title_field(attributes.fields), rows)
        for index in _matching(words, ids, titles):
            if (item_id := ids[index.as_py()].as_py()) != text:
                found += _record(engine, item_id)
            if len(found) == PAGE_SIZE:
                return Matches(found, int(rows[index.as_py()]) + 1, size)
        start += ROWS_AT_ONCE
        if start >= size or monotonic() > deadline:
            return Matches(found, min(start, size), size)


def _matching(words: Sequence[str], ids: pa.Array, titles: pa.Array) -> pa.Array:
    """The indices of the items that have every word in their id or their title."""
    texts = [pc.utf8_lower(column) for column in (ids, titles)]
    holds = pc.is_valid(ids)
    for word in pc.utf8_lower(pa.array(words, pa.string())).to_pylist():
        holds = pc.and_(holds, pc.or_kleene(*(pc.match_substring(text, word) for text in texts)))
    return pc.indices_nonzero(holds)


def _record(engine: Engine, item_id: str) -> list[ItemRecord]:
    try:
        return [engine.get_item(item_id)]
    except NotFoundError:
        return []

"""Text search: the current items that a query matches, by id, by words and by meaning."""

from collections.abc import Sequence, Set

import numpy as np

from shortlist.state.attributes import Attributes, LiveIds
from shortlist.state.filters import Filters
from shortlist.state.meanings import Meanings
from shortlist.state.words import Words
from shortlist_index.arrays import Floats, Hits, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.text.fields import text_fields
from shortlist_index.text.inverted import Bitmaps
from shortlist_index.text.match import Match

BY_MEANING = 100
"""How many items a query may match by meaning alone, unless it asks for more."""

_ENOUGH_PAGES = 2
"""Items with every word rank first. If they fill this many pages, no others would be shown."""
_LONGEST_CHANCE_ID = 4
"""A query as short as "300" or "post" may be an id by chance, so its word ranks first."""
_BAND_BITS = 4
_BANDS_TO_ONE = 1 << _BAND_BITS
"""Similarities in one band of a sixteenth are equally good matches."""


class TextSearch:
    """Finds a query's match among the items as they are now."""

    def __init__(
        self,
        ids: LiveIds,
        attributes: Attributes,
        filters: Filters,
        words: Words,
        meanings: Meanings | None,
    ) -> None:
        self._ids, self._attributes, self._filters = ids, attributes, filters
        self._words, self._meanings = words, meanings

    def fields(self, chosen: Sequence[str] | None) -> Sequence[str]:
        """Those that are searched, the title first."""
        return text_fields(self._attributes.fields) if chosen is None else chosen

    def match(
        self,
        text: str,
        chosen: Sequence[str] | None,
        eligible: Eligible,
        k: int,
        readable: Set[str] | None = None,
    ) -> Match:
        """The allowed items that match, in the chosen fields or else in the usual ones.

        The item with that id ranks first, then those with every word, then the nearest in meaning,
        and last those with some of the words. The text model runs only if too few eligible items
        hold every word, and only if the caller may read every attribute that it encoded.
        """
        present, fields, meanings = self._filters.present, self.fields(chosen), self._meanings
        if meanings and not {*meanings.fields()[:1]} & {*fields}:
            meanings = None
        if meanings and readable is not None and not readable >= {*meanings.fields()}:
            meanings = None
        is_word = meanings.model.is_word if meanings else lambda _: False
        by_words = self._words.match(text, fields, present, is_word)
        rows, with_every_word, with_whole_last_word, criteria, as_typed = by_words
        if meanings and any(map(str.isalpha, text)):
            complete = Bitmap(with_every_word & eligible.allowed.bits, present.size)
            if Eligible(complete, eligible.blocked_rows()).count < _ENOUGH_PAGES * k:
                near = meanings.nearest(text, max(k, BY_MEANING), eligible)
                is_other = ~complete.holds(near.rows)
                others = Hits(near.rows[is_other], near.scores[is_other])
                is_near, *bands = _bands(others, present.size)
                rows, criteria = rows | is_near, [with_every_word, *bands, *criteria]
        if len(named := self._named(text.strip())):
            is_named = Bitmap.of_rows(named, present.size).bits
            rows, criteria = rows | is_named, [is_named, *criteria]
            if len(text.strip()) <= _LONGEST_CHANCE_ID:
                criteria.insert(0, with_every_word & with_whole_last_word)
        allowed = Bitmap(rows & eligible.allowed.bits, present.size)
        return Match.of(allowed, criteria, Bitmap(as_typed.copy(), present.size))

    def title_lengths(self, rows: Rows, chosen: Sequence[str] | None) -> Floats:
        """In bytes. They are all zero if the first searched field is the id, or no text."""
        title = next(iter(self.fields(chosen)), "id")
        if title == "id" or self._attributes.fields[title] != "text":
            return np.zeros(len(rows), np.float32)
        return self._attributes.lengths(title, rows)

    def _named(self, text: str) -> Rows:
        """The item with that id, or else with that id in capitals or in small letters."""
        return self._ids.known_rows([text, text.upper(), text.lower()])[:1]


def _bands(near: Hits, size: int) -> Bitmaps:
    """A bitmap of these rows, and then one for each bit of their bands' numbers, highest first."""
    band = np.minimum(near.scores * _BANDS_TO_ONE, _BANDS_TO_ONE - 1).astype(np.int32)
    bitmap, hit = np.nonzero((band + _BANDS_TO_ONE) >> np.arange(_BAND_BITS, -1, -1)[:, None] & 1)
    bitmaps, rows = np.zeros((1 + _BAND_BITS, -(-size // 64)), np.uint64), near.rows[hit]
    np.bitwise_or.at(bitmaps, (bitmap, rows >> 6), np.uint64(1) << (rows & 63).astype(np.uint64))
    return bitmaps

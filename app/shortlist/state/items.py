"""The items of a View: the release's, and those written since."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shortlist.journal.records import StoredItem
from shortlist.release import Release
from shortlist.state.attributes import Attributes, LiveIds
from shortlist.state.filters import Filters
from shortlist.state.meanings import Meanings
from shortlist.state.ranked_items import RankedItems
from shortlist.state.text import TextSearch
from shortlist.state.vectors import Vectors
from shortlist.state.words import Words
from shortlist_index import times
from shortlist_index.arrays import Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.errors import InputError
from shortlist_index.search.accelerated import Accelerator, searcher_for
from shortlist_models.counts.popularity import TIMELESS
from shortlist_models.onnx.item_tower import embedder
from shortlist_models.onnx.text_model import with_text


class Items:
    """The catalogue as it is now: ids, attributes, filters, vectors, text and orderings."""

    def __init__(self, release: Release, accelerator: Accelerator | None) -> None:
        self._release = release
        self.ids = LiveIds(release.items.ids)
        self.attributes = Attributes(release.items, release.field_types["items"], self.ids)
        self.filters = Filters(self.attributes, ~Bitmap.of_rows(release.absent, len(self.ids)))
        searcher = searcher_for(release.folder, release.vectors, release.index, accelerator)
        self.vectors = Vectors(release.vectors, release.vectorless, searcher)
        self._embed = embedder(release.folder, self.vectors.width)
        self.width = self.vectors.width
        self._embedded: set[int] = set()
        """The rows whose vector is the item tower's, given since the release."""
        self._words = Words(release, self.attributes)
        self.meanings = Meanings(release.texts, self.attributes) if release.texts else None
        self.text = TextSearch(self.ids, self.attributes, self.filters, self._words, self.meanings)
        self.popular = RankedItems(release.popular)
        self._fresh = {name: RankedItems(ordering) for name, ordering in release.fresh.items()}
        self._clock = release.metadata.clock or TIMELESS
        self.changed: set[int] = set()
        """The rows written since the release."""

    def fresh(self, field: str | None) -> RankedItems:
        """The items, newest first, by a time attribute.

        The default is the first time attribute, or else the time at which each item appeared.
        """
        if field is None:
            field = next(filter(None, self._fresh), None)
        if field not in self._fresh:
            choices = ", ".join(filter(None, self._fresh)) or "none"
            raise InputError(f"`fresh` names {field!r}, but the time attributes are: {choices}.")
        return self._fresh[field]

    def is_present(self, row: int) -> bool:
        return row >= 0 and self.filters.present.holds(np.array([row], np.int32)).item()

    def apply(self, states: Sequence[StoredItem], absorbed: int) -> None:
        """Apply whatever in these was written after the position that the release absorbed."""
        rows = self.ids.add([state.id for state in states])
        for row, state in zip(rows.tolist(), states, strict=True):
            self.attributes.write(row, state.fields, absorbed)
        presence = {  # An update says nothing of whether its item exists.
            row: state.present.value
            for row, state in zip(rows.tolist(), states, strict=True)
            if state.present.value is not None and state.present.position > absorbed
        }
        assignments = np.fromiter(presence, np.int32), np.fromiter(presence.values(), np.bool_)
        self.filters.apply(rows, self.filters.present.assigned(*assignments, len(self.ids)))
        self._update_text(rows, states)
        self._update_vectors(rows, states)
        self._update_freshness(rows, states)
        self.changed.update(rows.tolist())

    def collect_encoded(self) -> None:
        """Take in the texts that have been encoded in the background, and place their items."""
        if self.meanings and len(rows := self.meanings.collect()):
            self._place(rows[[row in self._embedded for row in rows.tolist()]])

    def _update_text(self, rows: Rows, states: Sequence[StoredItem]) -> None:
        fields = {*self._words.fields()}
        has_text = np.array([not fields.isdisjoint(state.fields) for state in states])
        rows = rows[has_text | (rows >= self.ids.released_count)]
        self._words.write(rows.tolist())
        if self.meanings:
            self.meanings.write(rows, len(self.ids))

    def _update_vectors(self, rows: Rows, states: Sequence[StoredItem]) -> None:
        """Use the vector that was written, or else keep the learned one, or else embed the item."""
        release = self._release
        given = {
            row: np.frombuffer(state.vector.values, np.float32)
            for row, state in zip(rows.tolist(), states, strict=True)
            if state.vector and state.vector.space == release.metadata.space
        }
        is_unlearned = (rows >= self.ids.released_count) | np.isin(rows, release.vectorless)
        embedded = np.array(
            [row for row in rows[is_unlearned].tolist() if row not in given], np.int32
        )
        if given or len(embedded):
            self.vectors.reserve(len(self.ids))
        if given:
            self.vectors.set(np.fromiter(given, np.int32), np.array([*given.values()]))
        self._embedded.difference_update(given)
        self._embedded.update(embedded.tolist())
        self._place(embedded)

    def _place(self, rows: Rows) -> None:
        if len(rows):
            items = self.attributes.table(rows)
            if self.meanings:
                items = with_text(items, self.meanings.take(rows))
            self.vectors.set(rows, self._embed(items))

    def _update_freshness(self, rows: Rows, states: Sequence[StoredItem]) -> None:
        names = {name for state in states for name in state.fields}
        for name in [field for field, kind in self.attributes.fields.items() if kind == "time"]:
            if name in names:
                dates = self.attributes.take(name, rows).cast(pa.int64()).fill_null(times.NEVER)
                order = self._fresh.setdefault(name, RankedItems.empty())
                order.set(rows, self._clock.freshness(dates.to_numpy()).astype(np.float32))
        is_added = rows >= self.ids.released_count
        appeared = np.array([state.created for state in states])[is_added]
        self._fresh[None].set(rows[is_added], self._clock.freshness(appeared).astype(np.float32))

"""How many users saw each item, and clicked it: the release's counts, and the journal's since.

Only a View that explores keeps these. It starts from the journal's latest events, and adds all
that it reads from then on.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from cachetools import FIFOCache

from shortlist.journal.database import Row
from shortlist.release import Release
from shortlist.state.items import Items
from shortlist.state.ranked_items import RankedItems
from shortlist_index.arrays import Floats, Rows, grown, values_at
from shortlist_models.counts.popularity import SortedScores
from shortlist_models.data.dataset import IMPRESSION
from shortlist_models.data.event_weights import EventWeight, type_weights
from shortlist_models.ranker.impressions import CLICK_WINDOW, usual_rate
from shortlist_models.ranker.thompson import promise

_AWAITED_CLICKS = 50_000
_EDGE_OF_THE_NEW = 0.5


class LiveImpressionCounts:
    def __init__(
        self, release: Release, items: Items, event_weights: Mapping[str, EventWeight]
    ) -> None:
        self._items, self._event_weights, self._size = items, event_weights, len(items.ids)
        self._shown, self._clicks = (grown(it, self._size) for it in release.impressions)
        self._all_shown, self._all_clicks = (float(it.sum()) for it in release.impressions)
        self._awaited: FIFOCache[tuple[str, int], int | None] = FIFOCache(_AWAITED_CLICKS)
        """By user and row: when it was last shown, or None once it has been clicked."""
        self.promising = RankedItems(
            SortedScores.of(self._promise(np.arange(self._size, dtype=np.int32)))
        )
        """The little-shown items, by how good they may yet prove."""

    def counts(self, rows: Rows) -> tuple[Floats, Floats]:
        """The clicks of each, and those that its impressions would usually have brought."""
        return self._clicks[rows], self._shown[rows] * usual_rate(self._all_clicks, self._all_shown)

    def apply(self, recent: Sequence[Row]) -> None:
        """Call it after the items have taken in their changes."""
        touched, self._size = {*range(self._size, len(self._items.ids))}, len(self._items.ids)
        self._shown, self._clicks = grown(self._shown, self._size), grown(self._clicks, self._size)
        names = [*{it[3] for it in recent}]
        meaning = dict(zip(names, type_weights(names, self._event_weights).tolist(), strict=True))
        rows = self._items.ids.rows([it[2] for it in recent]).tolist()
        for (_, user, _, name, time, weight), row in zip(recent, rows, strict=True):
            if row >= 0 and name == IMPRESSION:
                if (user, row) not in self._awaited:
                    self._shown[row] += 1
                    self._all_shown += 1
                    touched.add(row)
                elif self._awaited[user, row] is None:
                    continue
                self._awaited[user, row] = time
            elif meaning[name] > 0 and weight > 0:
                shown_at = self._awaited.get((user, row))
                if shown_at is not None and 0 <= time - shown_at <= CLICK_WINDOW:
                    self._awaited[user, row] = None
                    self._clicks[row] += 1
                    self._all_clicks += 1
                    touched.add(row)
        changed = np.fromiter(touched, np.int32, len(touched))
        self.promising.set(changed, self._promise(changed))

    def _promise(self, rows: Rows) -> Floats:
        newness = np.minimum(values_at(self._items.fresh(None).by_row, rows), 1)
        return np.multiply(promise(*self.counts(rows)), 1 + _EDGE_OF_THE_NEW * newness)

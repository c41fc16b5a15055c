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
from shortlist_models.data.ratings import is_low, yields_to_rating
from shortlist_models.ranker.impressions import CLICK_WINDOW, usual_rate
from shortlist_models.ranker.thompson import upper_confidence_bound

_REMEMBERED_IMPRESSIONS = 50_000
_NEW_ITEM_BONUS = 0.5


class LiveImpressionCounts:
    """Each item's impressions and clicks, kept current for exploration."""

    def __init__(
        self, release: Release, items: Items, event_weights: Mapping[str, EventWeight]
    ) -> None:
        self._items, self._event_weights, self._size = items, event_weights, len(items.ids)
        self._rating_scale = release.metadata.rating_scale
        self._shown, self._clicks = (grown(counts, self._size) for counts in release.impressions)
        self._all_shown, self._all_clicks = (float(counts.sum()) for counts in release.impressions)
        self._last_shown: FIFOCache[tuple[str, int], int | None] = FIFOCache(
            _REMEMBERED_IMPRESSIONS
        )
        """By user and row: when it was last shown, or None once it has been clicked."""
        self.candidates = RankedItems(
            SortedScores.of(self._exploration_scores(np.arange(self._size, dtype=np.int32)))
        )
        """The candidates for exploration, ordered by an optimistic estimate of their click rate."""

    def counts(self, rows: Rows) -> tuple[Floats, Floats]:
        """Each row's clicks, and the clicks expected of its impressions at the average rate."""
        return self._clicks[rows], self._shown[rows] * usual_rate(self._all_clicks, self._all_shown)

    def apply(self, recent: Sequence[Row]) -> None:
        """Count these events. Call it after the items have applied their own changes."""
        touched, self._size = {*range(self._size, len(self._items.ids))}, len(self._items.ids)
        self._shown, self._clicks = grown(self._shown, self._size), grown(self._clicks, self._size)
        names = [*{event[3] for event in recent}]
        weight_of = dict(zip(names, type_weights(names, self._event_weights).tolist(), strict=True))
        rows = self._items.ids.rows([event[2] for event in recent]).tolist()
        yields = dict(zip(names, yields_to_rating(names, self._event_weights), strict=True))
        for (_, user, _, name, time, weight, rating), row in zip(recent, rows, strict=True):
            if (
                rating is not None
                and yields[name]
                and is_low(np.float32(rating), self._rating_scale)
            ):
                continue
            if row >= 0 and name == IMPRESSION:
                if (user, row) not in self._last_shown:
                    self._shown[row] += 1
                    self._all_shown += 1
                    touched.add(row)
                elif self._last_shown[user, row] is None:
                    continue
                self._last_shown[user, row] = time
            elif weight_of[name] > 0 and weight > 0:
                shown_at = self._last_shown.get((user, row))
                if shown_at is not None and 0 <= time - shown_at <= CLICK_WINDOW:
                    self._last_shown[user, row] = None
                    self._clicks[row] += 1
                    self._all_clicks += 1
                    touched.add(row)
        changed = np.fromiter(touched, np.int32, len(touched))
        self.candidates.set(changed, self._exploration_scores(changed))

    def _exploration_scores(self, rows: Rows) -> Floats:
        newness = np.minimum(values_at(self._items.fresh(None).by_row, rows), 1)
        return np.multiply(
            upper_confidence_bound(*self.counts(rows)), 1 + _NEW_ITEM_BONUS * newness
        )

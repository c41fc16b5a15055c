"""Non-personalised rankings of the catalogue, such as by popularity, that follow writes."""

import numpy as np

from shortlist_index.arrays import NO_ROWS, Floats, Hits, Rows, distinct, grown
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.kernels.top_k import best
from shortlist_models.counts.popularity import SortedScores

_HEAD_ROWS = 1024


class RankedItems:
    """The items in order of a score that is the same for every user.

    It starts as the release's fully sorted list. Once a score changes, only the top rows are kept
    in order, and a request that needs more ranks its own eligible rows.
    """

    def __init__(self, released: SortedScores) -> None:
        self.by_row: Floats = released.by_row
        """Rows past its end score zero."""
        self._head = Hits(released.rows, released.scores)
        """Best first. No row outside it scores more than its last."""
        self._top = float(released.scores[0]) if len(released.rows) else 0
        self._changed: list[Rows] = []

    @classmethod
    def empty(cls) -> "RankedItems":
        return cls(SortedScores.of(np.empty(0)))

    def set(self, rows: Rows, scores: Floats) -> None:
        if len(rows):
            self.by_row = grown(self.by_row, int(rows.max()) + 1)
            self.by_row[rows] = scores
            self._changed.append(rows)
            if len(self._changed) > 64:
                self._refresh()

    def top_score(self) -> float:
        if self._changed:
            self._refresh()
        return self._top

    def first(self, eligible: Eligible, count: int, with_zeros: bool = False) -> Hits:
        """The best `count` eligible rows, of those that score above zero unless `with_zeros`."""
        if self._changed:
            self._refresh()
        allowed, head, hits = eligible.allowed, self._head, None
        # When very few are allowed, ranking them is quicker than walking the list to find them.
        if 4 * allowed.count**2 >= count * allowed.size:
            hits = eligible.first(head, count)
            if len(hits.rows) < count and len(head.rows) < allowed.size:
                holds_all_above_zero = len(head.rows) and not head.scores[-1] and not with_zeros
                hits = hits if holds_all_above_zero else None
        if hits is None:
            rows = allowed.rows()
            scores = np.zeros(len(rows), np.float32)
            scored = rows[: rows.searchsorted(np.int32(len(self.by_row)))]
            scores[: len(scored)] = self.by_row[scored]
            hits = eligible.first(best(Hits(rows, scores), count + eligible.blocked_count), count)
        if with_zeros or not len(hits.rows) or hits.scores[-1]:
            return hits
        above_zero = np.count_nonzero(hits.scores)
        return Hits(hits.rows[:above_zero], hits.scores[:above_zero])

    def leaders(self, eligible: Eligible, count: int) -> Hits:
        """A quicker `first` that looks only at the top rows, so it may return fewer."""
        if not self.by_row.flags.writeable:
            return self.first(eligible, count)
        if self._changed:
            self._refresh()
        rows, scores = self._head
        reliable = np.count_nonzero(scores[: _HEAD_ROWS // 2])
        return eligible.first(Hits(rows[:reliable], scores[:reliable]), count)

    def _refresh(self) -> None:
        rows, scores = self._head.rows[:_HEAD_ROWS], self._head.scores[:_HEAD_ROWS]
        floor = scores[-1] if len(scores) else 0
        rows = distinct(np.concatenate([NO_ROWS, rows, *self._changed]))
        kept = rows[self.by_row[rows] >= floor]
        if len(kept) < min(len(rows), _HEAD_ROWS // 2):  # So many fell that others may have risen.
            kept = np.flatnonzero(self.by_row > 0).astype(np.int32)
        self._head = best(Hits(kept, self.by_row[kept]), _HEAD_ROWS)
        self._top = float(self._head.scores[0]) if len(kept) else 0
        self._changed.clear()

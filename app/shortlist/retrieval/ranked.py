"""A ranked list of candidates, which every stage from the blend on takes and returns."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from shortlist.api.schema import PLACEMENTS, SCORE_PARTS, Flag
from shortlist.retrieval.sources.protocol import ScoreScale
from shortlist_index.arrays import Floats, Matrix, Rows

Origins = NDArray[np.uint32]
"""For each row, a bit for each of PLACEMENTS, and then one for each source that proposed it."""

FILLED, PINNED, EXPLORED, FIRST_SOURCE = (1 << bit for bit in range(len(PLACEMENTS) + 1))
RANKER, BASE, BOOST = range(-len(SCORE_PARTS), 0)
"""The last columns of `Ranked.parts`. The sources' come before them."""


def names_in(origin: int, names: Sequence[str]) -> tuple[str, ...]:
    """Those whose bits are set."""
    return tuple(name for bit, name in enumerate(names) if origin >> bit & 1)


class Ranked(Struct, frozen=True):
    """Distinct eligible rows, in the order that they would be shown."""

    rows: Rows
    scores: Floats
    origins: Origins
    scale: ScoreScale
    flags: tuple[Flag, ...]
    parts: Matrix | None = None
    """With `explain`: what each score is the sum of, [rows, parts]."""
    propensities: Mapping[int, float] | None = None
    """By row, for the items that exploration placed."""

    def flagged(self, flag: Flag) -> "Ranked":
        return self if flag in self.flags else replace(self, flags=(*self.flags, flag))

    def take(self, positions: NDArray[np.integer] | slice) -> "Ranked":
        if not isinstance(positions, slice):
            positions = positions.astype(np.intp)  # Once, or NumPy would do it for each array.
        return replace(
            self,
            rows=self.rows[positions],
            scores=self.scores[positions],
            origins=self.origins[positions],
            parts=None if self.parts is None else self.parts[positions],
        )

    def placed(self, rows: Rows, score: float | Floats, origin: int) -> "Ranked":
        """A list in the same form as this one, of rows that no source proposed."""
        parts = None
        if self.parts is not None:
            parts = np.zeros((len(rows), self.parts.shape[1]), np.float32)
            parts[:, BASE] = score
        scores = np.full(len(rows), score, np.float32)
        origins = np.full(len(rows), origin, np.uint32)
        return replace(self, rows=rows, scores=scores, origins=origins, parts=parts)

    def followed_by(self, more: "Ranked") -> "Ranked":
        has_parts = self.parts is not None and more.parts is not None
        joined = replace(
            self,
            rows=np.concatenate([self.rows, more.rows]),
            scores=np.concatenate([self.scores, more.scores]),
            origins=np.concatenate([self.origins, more.origins]),
            parts=np.concatenate([self.parts, more.parts]) if has_parts else None,
        )
        return joined.flagged("degraded") if "degraded" in more.flags else joined

    def rescored(self, scores: Floats, part: int) -> "Ranked":
        """With the change put down to that part."""
        parts = None
        if self.parts is not None:
            parts = self.parts.copy()
            parts[:, part] += scores - self.scores
        return replace(self, scores=scores, parts=parts)

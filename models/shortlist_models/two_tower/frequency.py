"""A streaming estimate of item frequencies, in fixed memory (Yi et al. 2019, algorithms 2, 3)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Offsets

Keys = NDArray[np.uint64]

ALPHA = 0.01
EXPIRY_GAPS = 20
"""A slot that has been silent for this many of its usual gaps is forgotten."""

_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)


@dataclass
class FrequencyEstimator:
    """Hash tables whose slots hold the time of the last hit and a moving average of the gaps.

    Time is counted in draws, not steps, so an item that fills half of every batch has a gap of
    2. Counted in steps no gap is under 1, and such an item would be corrected too little.
    """

    last: Offsets
    """[hashes, slots], as are the next two."""
    gap: NDArray[np.float32]
    hits: NDArray[np.uint16]
    now: Offsets
    """The number of draws so far, as an array of one."""

    @classmethod
    def empty(cls, slots: int, hashes: int = len(_MULTIPLIERS)) -> Self:
        shape = hashes, slots
        return cls(
            last=np.zeros(shape, np.int64),
            gap=np.zeros(shape, np.float32),
            hits=np.zeros(shape, np.uint16),
            now=np.zeros(1, np.int64),
        )

    def observe(self, keys: Keys, alpha: float = ALPHA) -> None:
        """Take in one batch of draws."""
        self.now += len(keys)
        slots, counts = np.unique(self._slots(keys), return_counts=True)
        last, gap, hits = self.last.ravel(), self.gap.ravel(), self.hits.ravel()
        total = counts + np.where(self._is_live(slots), hits[slots], 0)
        # A plain mean until there are 1 / alpha gaps, so that no first guess has to wear off.
        rate = np.maximum(1 - (1 - alpha) ** counts, counts / total)
        gap[slots] += rate * ((self.now - last[slots]) / counts - gap[slots])
        last[slots], hits[slots] = self.now, np.minimum(total, np.iinfo(np.uint16).max)

    def share(self, keys: Keys) -> NDArray[np.float64]:
        """Each key's part of the recent draws, or 0 for one that is unknown or has expired.

        Keys that share a slot shorten its gap, so the largest gap is the truest.
        """
        slots = self._slots(keys)
        gaps = np.where(self._is_live(slots), self.gap.ravel()[slots], np.inf)
        return 1 / np.maximum(gaps.max(axis=0), 1, dtype=np.float64)

    def _is_live(self, slots: Offsets) -> NDArray[np.bool_]:
        silence = self.now - self.last.ravel()[slots]
        # Even the commonest key is silent from one batch to the next.
        patience = EXPIRY_GAPS * np.maximum(self.gap.ravel()[slots], 1024)
        return (self.hits.ravel()[slots] > 0) & (silence <= patience)

    def _slots(self, keys: Keys) -> Offsets:
        """[hashes, keys]: places in the flattened tables."""
        hashes, width = self.last.shape
        mixed = keys * _MULTIPLIERS[:hashes, None]
        mixed = (mixed ^ mixed >> np.uint64(32)) * _MULTIPLIERS[0] >> np.uint64(32)
        return mixed.astype(np.int64) % width + width * np.arange(hashes)[:, None]

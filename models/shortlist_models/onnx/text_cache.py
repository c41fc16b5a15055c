"""The texts that a text model has already encoded, so that a build encodes only the others."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shortlist_index.arrays import Matrix
from shortlist_models.onnx.text_model import Hashes, TextModel, hashes_of

_TEXTS_AT_ONCE = 256


class TextCache:
    """Vectors by the digest of their model and the hash of their text."""

    def __init__(self) -> None:
        self._known: dict[str, list[tuple[Hashes, Matrix]]] = {}

    def add(self, digest: str, hashes: Hashes, vectors: Matrix) -> None:
        self._known.setdefault(digest, []).append((hashes, vectors))

    def vectors(
        self,
        texts: Sequence[str],
        model: TextModel,
        begin: Callable[[int], None],
        advance: Callable[[int, int, None], None],
    ) -> Matrix:
        """A vector for each text. `begin` is told how many are new, if any are."""
        hashes, known = hashes_of(texts), self._known.setdefault(model.settings.digest, [])
        distinct, lines = np.unique(hashes, return_index=True)
        for own, _ in known:
            is_new = ~np.isin(distinct, own)
            distinct, lines = distinct[is_new], lines[is_new]
        if len(lines):
            begin(len(lines))
            known.append((distinct, _encoded([texts[line] for line in lines], model, advance)))
        vectors = np.empty((len(texts), model.width), np.float32)
        for own, own_vectors in known:
            order = np.argsort(own)
            places = order[np.searchsorted(own, hashes, sorter=order) % len(own)]
            found = np.flatnonzero(own[places] == hashes)
            for some in np.array_split(found, 1 + len(found) // 65_536):
                vectors[some] = own_vectors[places[some]]
        return vectors


def _encoded(
    texts: Sequence[str], model: TextModel, advance: Callable[[int, int, None], None]
) -> Matrix:
    vectors = np.empty((len(texts), model.width), np.float32)
    starts = range(0, len(texts), _TEXTS_AT_ONCE)
    slices = (texts[start : start + _TEXTS_AT_ONCE] for start in starts)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for start, encoded in zip(starts, threads.map(model.embed_items, slices), strict=True):
            vectors[start : start + len(encoded)] = encoded
            advance(start + len(encoded), len(texts), None)
    return vectors

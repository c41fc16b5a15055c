"""The user tower: a query vector for each query that needs one, from one call for the batch."""

import logging
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from shortlist.api.schema import Flag
from shortlist.release import Metric
from shortlist.retrieval.memo import key_of
from shortlist.retrieval.query import Query
from shortlist.retrieval.sources.registry import SourceRegistry
from shortlist_index.arrays import (
    LARGEST_VALUE,
    NO_ROWS,
    Floats,
    Matrix,
    Rows,
    is_usable,
    unit_length,
)
from shortlist_index.kernels.compiler import kernel
from shortlist_models.onnx.feeds import Tables, UserState
from shortlist_models.onnx.session import ModelError
from shortlist_models.onnx.user_tower import UserTower

logger = logging.getLogger(__name__)


class TowerStage:
    """Gives each query its vector, or else a flag that says why it has none."""

    def __init__(
        self, tower: UserTower, tables: Tables, sources: SourceRegistry, metric: Metric
    ) -> None:
        self._tower, self._tables, self._sources = tower, tables, sources
        self._is_cosine = metric == "cosine"

    def embed(self, queries: Sequence[Query]) -> list[Query]:
        embedded, for_tower = [*queries], list[tuple[int, str, UserState]]()
        for index, query in enumerate(queries):
            if query.vector is not None:
                embedded[index] = self._with(query, "vector", query.vector)
            elif self._tower.knows(query.subject):
                if self._sources.need_vector(query.sources):
                    for_tower.append((index, "vector", query.subject))
            elif not len(query.seeds):
                embedded[index] = _flagged(query, "cold_start")
            # The mean is zero while the seeds are still waiting for their vectors.
            elif (mean := query.memo.call(query.seeds.tobytes(), self._mean, query.seeds)).any():
                embedded[index] = self._with(query, "vector", mean)
            if query.subject is not query.user and query.is_blended:
                user = query.user._replace(seeds=NO_ROWS)
                if self._tower.knows(user):
                    for_tower.append((index, "taste", user))
        vectors = self._run_distinct([user for _, _, user in for_tower]) if for_tower else ()
        for (index, field, _), vector in zip(for_tower, vectors, strict=True):
            query = embedded[index]
            embedded[index] = (
                _flagged(query, "degraded") if vector is None else self._with(query, field, vector)
            )
        return embedded

    def _mean(self, seeds: Rows) -> Floats:
        return self._tables.item_vectors(seeds).mean(axis=0)

    def _with(self, query: Query, field: str, vector: Floats) -> Query:
        return replace(query, **{field: unit_length(vector) if self._is_cosine else vector})

    def _run_distinct(self, users: Sequence[UserState]) -> list[Floats | None]:
        """Each different input once. The rows of a page mostly have the same."""
        if len(users) == 1:
            return self._run(users)
        keys = [*map(key_of, users)]
        distinct = dict(zip(keys, users, strict=True))
        vectors = dict(zip(distinct, self._run([*distinct.values()]), strict=True))
        return [vectors[key] for key in keys]

    def _run(self, users: Sequence[UserState]) -> list[Floats | None]:
        """None for each user that the model fails on."""
        try:
            vectors = self._tower.embed(users, self._tables)
        except ModelError as error:
            if len(users) > 1:  # One bad request fails alone.
                return [vector for user in users for vector in self._run([user])]
            logger.debug("%s", error)  # No louder, as it may quote the request.
            return [None]
        if _are_all_usable(vectors):
            return [vectors[index] for index in range(len(users))]
        return [vector if is_usable(vector) else None for vector in vectors]


def _flagged(query: Query, flag: Flag) -> Query:
    return query if flag in query.flags else replace(query, flags=(*query.flags, flag))


@kernel
def _are_all_usable(vectors: Matrix) -> bool:
    """A quicker `is_usable` for a batch. It compares bits, since kernels assume no NaN."""
    largest = np.float32(LARGEST_VALUE).view(np.int32)
    for bits in vectors.view(np.int32).flat:  # noqa: SIM110
        if bits & 0x7FFFFFFF > largest:
            return False
    return True

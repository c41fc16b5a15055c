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
from shortlist_index.arrays import NO_ROWS, Floats, Rows
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.magnitude import is_usable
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

    def embed(self, queries: Sequence[Query], are_alike: bool = False) -> list[Query]:
        """`are_alike` says that inputs repeat, as in a page's rows, so that each is run once."""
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
            elif (mean := query.memo(self._mean, query.seeds)).any():
                embedded[index] = self._with(query, "vector", mean)
            if query.subject is not query.user and query.is_blended:
                user = query.user._replace(seeds=NO_ROWS)
                if self._tower.knows(user):
                    for_tower.append((index, "taste", user))
        if not for_tower:
            return embedded
        vectors = (self._run_distinct if are_alike else self._run)(
            [user for _, _, user in for_tower]
        )
        for (index, field, _), vector in zip(for_tower, vectors, strict=True):
            query = embedded[index]
            embedded[index] = (
                _flagged(query, "degraded") if vector is None else self._with(query, field, vector)
            )
        return embedded

    def _mean(self, seeds: Rows) -> Floats:
        return self._tables.item_vectors(seeds).mean(axis=0)

    def _with(self, query: Query, field: str, vector: Floats) -> Query:
        return replace(query, **{field: _unit(vector) if self._is_cosine else vector})

    def _run_distinct(self, users: Sequence[UserState]) -> list[Floats | None]:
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
        if is_usable(vectors):
            return [vectors[index] for index in range(len(users))]
        return [vector if is_usable(vector) else None for vector in vectors]


def _flagged(query: Query, flag: Flag) -> Query:
    return query if flag in query.flags else replace(query, flags=(*query.flags, flag))


@kernel
def _unit(vector: Floats) -> Floats:
    """A quicker `unit_length`."""
    squares, unit = 0.0, np.empty(len(vector), np.float32)
    for index in range(len(vector)):
        squares += np.float64(vector[index]) ** 2
    scale = 1 / np.sqrt(squares) if squares else 0.0
    for index in range(len(vector)):
        unit[index] = vector[index] * scale
    return unit

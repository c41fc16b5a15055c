"""The context features: the user's attributes and the request's context."""

import numpy as np
import pyarrow as pa

from shortlist_index.arrays import Offsets
from shortlist_models.data.dataset import Dataset
from shortlist_models.tokens import Bags, Vocabulary

MISSING_NUMBER = -1e30
"""What an exported tower is fed for a number that is not there. A missing text is ""."""


class ContextFeatures:
    """Each event's context features, named as their feeds are. Lists and times are left out."""

    def __init__(self, dataset: Dataset, known: Vocabulary) -> None:
        self._user = dataset.events.user
        self._users = _as_feeds("user", dataset.users.drop_columns("id"))
        self._context = _as_feeds("context", dataset.events.context or pa.table({}))
        self.vocabulary = known.grown(self._users, "category").grown(self._context, "category")

    def table(self, events: Offsets) -> pa.Table:
        """One row for each of those places in the log."""
        users = self._user[events]
        rows = pa.array(users, mask=users >= len(self._users))  # An anonymous session has none.
        columns = {name: self._users[name].take(rows) for name in self._users.column_names}
        columns |= {name: self._context[name].take(events) for name in self._context.column_names}
        return pa.table({"event": events, **columns})

    def bags(self, events: Offsets) -> Bags:
        return self.vocabulary.encode(self.table(events))

    def feeds(self, events: Offsets) -> dict[str, np.ndarray]:
        """The same, as the exported tower takes it."""
        table, feeds = self.table(events), {}
        for column in self.vocabulary.columns:
            given = column.name in table.column_names
            values = table[column.name] if given else pa.nulls(len(table))
            if column.kind == "number":
                values = values.cast(pa.float64(), safe=False).fill_null(MISSING_NUMBER)
            else:
                values = values.cast(pa.string()).fill_null("")
            feeds[column.name] = values.to_numpy(zero_copy_only=False)
        return feeds


def _as_feeds(prefix: str, table: pa.Table) -> pa.Table:
    columns = {
        f"{prefix}.{field.name}": table[field.name].combine_chunks()
        for field in table.schema
        if not (pa.types.is_nested(field.type) or pa.types.is_timestamp(field.type))
    }
    return pa.table(columns)

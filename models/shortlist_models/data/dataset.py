"""The dataset that every build starts from: items, users, and the events between them."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shortlist_index.arrays import NO_ROWS, Floats, Mask, Offsets, Rows
from shortlist_models.data.options import RatingScale

DEFAULT_TYPE = "event"
IMPRESSION = "impression"
"""The event type that means "shown". It is never a positive."""
EXPOSURE = pa.schema({"position": pa.int32(), "propensity": pa.float32()})
"""Where an impression was on its page, and the probability that its item had of being shown."""
ORIGIN = pa.schema({"file": pa.int32(), "id": pa.large_string()})
"""Which of the logs an event came from, and its id there. They tell a copy from a repeat."""


@dataclass(frozen=True)
class Events:
    """An event log as parallel arrays, ordered by user row, then time, then place in the file."""

    user: Rows
    item: Rows
    time: NDArray[np.int64] | None
    """Microseconds since 1970 in UTC, or None for a log without times."""
    type: NDArray[np.unsignedinteger]
    """Positions in `type_names`."""
    weight: Floats
    type_names: tuple[str, ...]
    context: pa.Table | None = None
    """One row for each event, of the columns that --context-cols names."""
    exposure: pa.Table | None = None
    """One row for each event, of EXPOSURE. None if no impression has any of it."""
    origin: pa.Table | None = None
    """One row for each event, of ORIGIN. None for a single log without ids."""
    rating: Floats | None = None
    """NaN where there is none. `weight` is already 0 where a low rating cancels the event."""
    value: NDArray[np.float64] | None = None
    """The money of each line, or NaN."""
    quantity: Floats | None = None
    """Only while a log is being read. After that, returns are events of their own types."""

    def __len__(self) -> int:
        return len(self.user)

    def where(self, keep: Mask | Offsets) -> Self:
        """Those that are marked, or those at these positions."""

        def rows_of(table: pa.Table | None) -> pa.Table | None:
            if table is None:
                return None
            return table.filter(keep) if keep.dtype == np.bool_ else table.take(keep)

        return replace(
            self,
            user=self.user[keep],
            item=self.item[keep],
            time=None if self.time is None else self.time[keep],
            type=self.type[keep],
            weight=self.weight[keep],
            context=rows_of(self.context),
            exposure=rows_of(self.exposure),
            origin=rows_of(self.origin),
            rating=None if self.rating is None else self.rating[keep],
            value=None if self.value is None else self.value[keep],
            quantity=None if self.quantity is None else self.quantity[keep],
        )

    def pairs(self, chosen: NDArray[np.integer] | slice = slice(None)) -> Offsets:
        """One number for the user and item of each event, or of those that are chosen."""
        return self.user[chosen].astype(np.int64) << 32 | self.item[chosen]

    def is_impression(self) -> Mask:
        return np.array([name == IMPRESSION for name in self.type_names], np.bool_)[self.type]

    def is_positive(self) -> Mask:
        """Mark the events that show interest in their item."""
        return ~self.is_impression() & (self.weight > 0)

    def offsets(self, user_count: int) -> Offsets:
        """User u's events are those from offsets[u] up to offsets[u + 1]."""
        return np.searchsorted(self.user, np.arange(user_count + 1, dtype=np.int32))


@dataclass(frozen=True)
class Dataset:
    """Items, users and events.

    Both tables start with a string column `id`, and keep the row order of their file.
    Their other columns are attributes, each of them string, int64, float64, bool,
    timestamp[us, UTC] or list<string>, with null for a missing value. An event whose user row
    lies past the end of `users` belongs to an anonymous session.
    """

    items: pa.Table
    users: pa.Table
    events: Events
    listed_users: int = 0
    """How many users, from the first, came from a users file."""
    absent: Rows = field(default_factory=lambda: NO_ROWS)
    """The items that were deleted, dropped or never put. They are learned from, and not served."""
    listed_items: int = 0
    """How many items, from the first, came from an items file."""
    sessions: pa.Table | None = None
    """The column `id` of the anonymous sessions, as a log gave them. A release keeps none."""
    rating_scale: RatingScale | None = None
    """None until a log or an option has set it."""


def with_ids(table: pa.Table, ids: pa.Array) -> pa.Table:
    """Items or users, and after them a blank row for each of these ids that they lack."""
    ids = pc.unique(ids.cast(pa.string()))
    missing = ids.filter(pc.invert(pc.is_in(ids, table["id"].combine_chunks())))
    return pa.concat_tables([table, pa.table({"id": missing})], promote_options="default")


def or_blank(table: pa.Table | None, schema: pa.Schema, rows: int) -> pa.Table:
    """The table, or else one of that many rows of nulls."""
    if table is not None:
        return table
    return pa.table([pa.nulls(rows, field.type) for field in schema], schema=schema)


def no_events() -> Events:
    types, weights = np.empty(0, np.uint8), np.empty(0, np.float32)
    return Events(NO_ROWS, NO_ROWS, None, types, weights, (DEFAULT_TYPE,))

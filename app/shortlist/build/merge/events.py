"""Joining the files' events with the journal's, so that an event in both counts once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from shortlist.api.schema import GENERATED_ID_PREFIX
from shortlist.build.merge.rows import rows_in
from shortlist_index.arrays import Offsets
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import EXPOSURE, ORIGIN, Dataset, Events, or_blank
from shortlist_models.data.duplicates import Copies, exact_copies, exported_copies
from shortlist_models.data.event_weights import EventWeight, type_weights

_MOST_EVENT_TYPES = 2**16 - 1


def with_events(
    base: Dataset, written: pa.Table, is_export: bool, event_weights: Mapping[str, EventWeight]
) -> tuple[Events, pa.Table]:
    """All the events, and the written ones that had no copy.

    Of two copies the journal's stays, so that every later build can find it by its time.
    """
    own = base.events
    if not len(written):
        return own, written
    names = tuple(dict.fromkeys([*own.type_names, *sorted(pc.unique(written["type"]).to_pylist())]))
    if len(names) > _MOST_EVENT_TYPES:
        raise InputError(f"There are {len(names):,} event types, past the limit of 65,535.")
    own, live = replace(own, type_names=names), _as_events(written, base, names)
    if is_export:
        copies = exported_copies(own, live, type_weights(names, event_weights))
    else:
        copies = exact_copies(own, live)
    return _joined(own, live, copies), written.take(np.delete(np.arange(len(live)), copies.written))


def _as_events(written: pa.Table, base: Dataset, type_names: tuple[str, ...]) -> Events:
    types = pc.index_in(written["type"], pa.array(type_names, pa.large_string()))
    ids = pc.if_else(pc.starts_with(written["id"], GENERATED_ID_PREFIX), None, written["id"])
    return Events(
        user=rows_in(base.users, written["user"]),
        item=rows_in(base.items, written["item"]),
        time=written["time"].to_numpy(),
        type=types.to_numpy().astype(np.uint16),
        weight=written["weight"].to_numpy(),
        type_names=type_names,
        exposure=pa.table([written["slot"], written["propensity"]], schema=EXPOSURE),
        origin=pa.table([np.zeros(len(written), np.int32), ids], schema=ORIGIN),
        rating=written["rating"].to_numpy(),
        value=written["value"].to_numpy(),
    )


def _joined(own: Events, live: Events, copies: Copies) -> Events:
    """A live event takes from its copy whatever it lacks: a weight, a context, a rating."""
    assert live.time is not None and live.exposure is not None
    alone = np.delete(np.arange(len(own)), copies.exported)
    copy_of = np.full(len(live), -1)
    copy_of[copies.written] = copies.exported
    own_rows = np.concatenate([alone, copy_of])
    from_own = pa.array(own_rows, mask=own_rows < 0)

    weight, copied = live.weight.copy(), own.weight[copies.exported]
    if own.rating is not None:  # The joined ratings are applied afresh.
        copied[(copied == 0) & ~np.isnan(own.rating[copies.exported])] = 1
    weight[copies.written] = np.where(weight[copies.written] == 1, copied, weight[copies.written])
    exposure = None
    if own.exposure is not None or any(c.null_count < len(live) for c in live.exposure.columns):
        written = pa.concat_tables([or_blank(None, EXPOSURE, len(alone)), live.exposure])
        exported = or_blank(own.exposure, EXPOSURE, len(own)).take(from_own)
        exposure = pa.table([*map(pc.coalesce, written.columns, exported.columns)], schema=EXPOSURE)
    # Events with no time come before all others, in their order.
    time = alone if own.time is None else own.time[alone] - copies.zone_offset
    time = np.concatenate([time, live.time])
    joined = Events(
        user=np.concatenate([own.user[alone], live.user]),
        item=np.concatenate([own.item[alone], live.item]),
        time=time,
        type=np.concatenate([own.type[alone], live.type]),
        weight=np.concatenate([own.weight[alone], weight]),
        type_names=own.type_names,
        context=None if own.context is None else own.context.take(from_own),
        exposure=exposure,
        rating=_amounts(own.rating, live.rating, own_rows, np.float32),
        value=_amounts(own.value, live.value, own_rows, np.float64),
    )
    place_in_file = np.where(own_rows < 0, len(own), own_rows)  # It orders events of one time.
    return joined.where(np.lexsort((place_in_file, time, joined.user)))


def _amounts(
    own: NDArray[Any] | None, live: NDArray[Any] | None, own_rows: Offsets, dtype: DTypeLike
) -> NDArray[Any] | None:
    """Ratings or values of the joined events, which end with the live ones. NaN is none."""
    joined = np.full(len(own_rows), np.nan, dtype)
    if own is not None:
        joined[own_rows >= 0] = own[own_rows[own_rows >= 0]]
    if live is not None:
        np.copyto(joined[-len(live) :], live, where=~np.isnan(live))
    return None if np.isnan(joined).all() else joined

"""The gate's check for lost data, such as a truncated or stale export causes.

Writes through the API are left out of the comparison: erasures, logins and deletions do not count
as a loss, and new writes do not make up for one.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.build.holdout import rows_by_id
from shortlist.build.merge.rows import owners_of
from shortlist.config import CONFIG_FILE, Config
from shortlist.journal.snapshot import Snapshot
from shortlist.release import Release
from shortlist_index import times
from shortlist_index.arrays import Mask, Offsets, Times
from shortlist_models.data.dataset import IMPRESSION

_TOLERATED_LOSS = 1 / 3
_TOLERATED_LAG = 7 * times.DAY
_HANDFUL = 20
_CHANCE_DEVIATIONS = 3
_STRAY_USERS = 5
"""A log ends while this many users are still active, so that a few wrong clocks do not move it."""


class _Log(NamedTuple):
    """Events other than impressions, by a release's user rows."""

    user: Offsets
    time: Times

    def where(self, keep: Mask) -> "_Log":
        return _Log(self.user[keep], self.time[keep])

    def count_since(self, time: int) -> int:
        return int(np.count_nonzero(self.time >= time))


def lost_data(new: Release, live: Release, snapshot: Snapshot) -> str | None:
    """Describe each loss, if there is any. `snapshot` holds only the events that the files lack."""
    since, until = (
        release.metadata.lineage.absorbed_of(snapshot.identity) for release in (live, new)
    )
    is_erased, is_alias = _gone_users(live, snapshot, since)
    before, after = _log_of(live), _log_of(new)
    before = before.where(~is_erased[before.user])
    added = _posted(new, snapshot, since, until)

    had, has = _events_by_user(live, before), _events_by_user(new, after)
    has = np.maximum(has - _events_by_user(new, added), 0)
    counts = {
        "users": (_users(live, had, is_erased | is_alias), _users(new, has)),
        "items": _served_items(new, live, snapshot, since),
    }
    losses = [
        f"It has {now:,} {name}, and {live.id} has {earlier:,}."
        for name, (earlier, now) in counts.items()
        if _is_loss(earlier, now, is_sample=name == "users")
    ]
    # Without the busiest user, who may be a crawler, or one large order in a small shop.
    if _is_loss(had.sum() - had.max(initial=0), has.sum() - has.max(initial=0)):
        losses.insert(0, f"It has {has.sum():,} events, and {live.id} has {had.sum():,}.")

    if live.metadata.clock and new.metadata.clock:
        live_end = _end(live, before, _posted(live, snapshot, 0, since))
        new_end = _end(new, after, _posted(new, snapshot, 0, until))
        if live_end is not None and new_end is not None and new_end < live_end - _TOLERATED_LAG:
            start = live_end - _TOLERATED_LAG
            # Files that end earlier lose nothing if the journal holds those events too.
            remaining = after.count_since(start) - added.count_since(start)
            if remaining < (1 - _TOLERATED_LOSS) * before.count_since(start):
                ends = _date(new_end), _date(live_end)
                losses.append(f"Its log ends on {ends[0]}, and that of {live.id} on {ends[1]}.")
    return " ".join(losses) or None


def lost_column(new: Release, live: Release, config: Config) -> str | None:
    """Describe a lost column that the config names. A few written values can hide its absence."""
    for name in live.metadata.lineage.file_columns:
        if name not in new.metadata.lineage.file_columns and config.mentions(name):
            return f"Its files lack the column {name!r}, which {CONFIG_FILE} names."
    return None


def _is_loss(earlier: int, now: int, is_sample: bool = True) -> bool:
    """A small shop's traffic differs from night to night by chance, as Poisson counts do."""
    by_chance = is_sample * _CHANCE_DEVIATIONS * (earlier + now) ** 0.5
    return bool(earlier - now > max(_TOLERATED_LOSS * earlier, _HANDFUL, by_chance))


def _log_of(release: Release) -> _Log:
    return _Log(release.histories.users(), release.histories.time).where(release.is_action())


def _posted(release: Release, snapshot: Snapshot, after: int, until: int) -> _Log:
    """The release's events that came from the journal between two positions."""
    position = pc.field("position")
    events = snapshot.events.filter(
        (position > after) & (position <= until) & (pc.field("type") != IMPRESSION)
    )
    rows = rows_by_id(release.users, owners_of(events["user"], snapshot))
    is_held = (rows >= 0) & (rows_by_id(release.items, events["item"]) >= 0)
    return _Log(rows, events["time"].to_numpy()).where(is_held)


def _gone_users(live: Release, snapshot: Snapshot, since: int) -> tuple[Mask, Mask]:
    """Mark those who have been erased since, and those whom a login has joined to another."""
    is_erased, is_alias = np.zeros((2, len(live.histories.offsets) - 1), np.bool_)
    erased = {person.digest for person in snapshot.people if person.erased_position > since}
    if erased:
        user_ids = live.users.column("id").to_pylist()
        is_erased[: len(user_ids)] = [snapshot.digest(user_id) in erased for user_id in user_ids]
    aliases = [person.id for person in snapshot.people if person.owner != person.digest]
    rows = rows_by_id(live.users, pa.array(aliases, pa.string()))
    is_alias[rows[rows >= 0]] = True
    return is_erased, is_alias


def _events_by_user(release: Release, log: _Log) -> Offsets:
    return np.bincount(log.user, minlength=len(release.histories.offsets) - 1)


def _users(release: Release, events_by_user: Offsets, is_gone: Mask | bool = False) -> int:
    """Those who have events, or came from a users file."""
    is_listed = np.arange(len(events_by_user)) < release.metadata.listed_users
    return int(np.count_nonzero(((events_by_user > 0) | is_listed) & np.logical_not(is_gone)))


def _served_items(new: Release, live: Release, snapshot: Snapshot, since: int) -> tuple[int, int]:
    """Count each release's items, ignoring those that the API has deleted or added in between."""
    was_served, is_served = (
        ~np.isin(np.arange(len(release.item_lines)), release.absent) for release in (live, new)
    )
    written = [state for state in snapshot.items if state.present.position > since]
    ids = pa.array([state.id for state in written], pa.string())
    is_deleted = np.array([not state.present.value for state in written], np.bool_)
    old_rows, rows = rows_by_id(live.items, ids), rows_by_id(new.items, ids)
    was_served[old_rows[is_deleted & (old_rows >= 0)]] = False
    if listed := new.metadata.lineage.listed_items:
        put = rows[(rows >= 0) & ~np.append(was_served, False)[old_rows]]
        is_served[put[new.item_lines[put] >= listed]] = False
    return int(was_served.sum()), int(is_served.sum())


def _end(release: Release, log: _Log, posted: _Log) -> int | None:
    """When the log ends, by the events that came from files and were not dated in the future."""
    # A history is in time order, so leaving out its last events leaves out the posted ones.
    log, posted = (
        events.where(events.time <= times.from_datetime(release.manifest.created) + times.DAY)
        for events in (log, posted)
    )
    counts, from_journal = _events_by_user(release, log), _events_by_user(release, posted)
    ends = np.sort(log.time[(counts.cumsum() - from_journal - 1)[counts > from_journal]])
    return int(ends[-_STRAY_USERS]) if len(ends) >= _STRAY_USERS else None


def _date(time: int) -> str:
    return str(np.datetime64(time // times.DAY, "D"))

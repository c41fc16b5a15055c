"""The daily totals of each scenario, which are kept equal to a recount of the journal's events.

Events are counted in slices, some time after they were written, so a write costs no more for it.
A late event, a login or a deletion can change which click a purchase is credited to. So the sales
of that user and item are worked out before and after the change, and the totals move by the
difference.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import chain

from shortlist.api.request_ids import scenario_of
from shortlist.journal.attribution import WINDOW, Roles, Touchpoint, gives_back, is_click, sales
from shortlist.journal.database import Database, Row, chunks, insert, marks, select_in
from shortlist.journal.records import Event, user_digest
from shortlist_index.times import DAY
from shortlist_models.data.dataset import IMPRESSION

NO_SCENARIO, UNATTRIBUTED = "(default)", "(none)"
"""The keys for answers with no scenario, and for events with no answer. Neither is a valid name."""
MEASURES = ("impressions", "clicks", "conversions", "value", "refunded")

_Pair = tuple[str, str]
"""A user's digest, and an item."""
_Touchpoints = Mapping[_Pair, list[Touchpoint]]

_COLUMNS = "touchpoints.owner, touchpoints.item_id, position, time, role, scenario, value"
_SLICE = "FROM events WHERE position > ? AND position <= ?"
_ADD = "(day, scenario) DO UPDATE SET " + ", ".join(
    f"{name} = daily_totals.{name} + excluded.{name}" for name in MEASURES
)


def read_counted(db: Database, roles: Roles) -> int | None:
    """The position up to which events are counted, or None if they were counted by other roles."""
    for position, signature in db.run("SELECT position, roles FROM counted"):
        return position if signature == roles.signature else None
    return 0


def read_totals(db: Database, first_day: int, last_day: int) -> list[Row]:
    """Rows of a scenario's key, a day, and the MEASURES."""
    query = f"""SELECT scenario, day, {", ".join(MEASURES)} FROM daily_totals
        WHERE day >= ? AND day <= ? AND impressions + clicks + conversions > 0 ORDER BY day"""
    return db.run(query, (first_day, last_day))


class DailyTotals:
    """The changes that one transaction makes to the totals. `save` writes them."""

    def __init__(self, db: Database, identity: str) -> None:
        self._db, self._identity = db, identity
        self._changes: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)

    def save(self) -> None:
        rows = [
            (
                *key,
                *(change[name] for name in MEASURES[:3]),
                *(float(change[name]) for name in MEASURES[3:]),
            )
            for key, change in self._changes.items()
            if any(change.values())
        ]
        insert(self._db, "daily_totals", rows, _ADD)

    def start_again(self, roles: Roles) -> None:
        """Forget everything, unless it was counted by these roles."""
        if read_counted(self._db, roles) is None:
            self._changes.clear()
            for table in ("daily_totals", "touchpoints"):
                self._db.run(f"DELETE FROM {table}")
            self._mark(0, roles)

    def count(self, roles: Roles, head: int, limit: int) -> int | None:
        """Count up to `limit` more events. Returns what `read_counted` then would."""
        if (start := read_counted(self._db, roles)) is None or start >= head:
            return start
        last = "SELECT position FROM events WHERE position > ? ORDER BY position LIMIT 1 OFFSET ?"
        ((end,),) = self._db.run(last, (start, limit - 1)) or [(head,)]
        groups = self._db.run(
            f"SELECT time / {DAY}, type, request_id, count(*) {_SLICE} GROUP BY 1, 2, 3",
            (start, end),
        )
        self._tally(groups)
        added = self._new_touchpoints(start, end, roles, {name for _, name, _, _ in groups})
        self._credit_difference(self._affected_by(added), added, 1)
        rows = [(point[0], *pair, *point[1:]) for pair, points in added.items() for point in points]
        insert(self._db, "touchpoints", sorted(rows))
        self._mark(end, roles)
        return end

    def remove(self, deleted: Mapping[int, Event]) -> None:
        """Take out events that were deleted. They are given by position."""
        ((counted,),) = self._db.run("SELECT position FROM counted") or [(0,)]
        events = {position: event for position, event in deleted.items() if position <= counted}
        self._tally(
            [(event.time // DAY, event.type, event.request_id, -1) for event in events.values()]
        )
        query = f"DELETE FROM touchpoints WHERE position IN ({{}}) RETURNING {_COLUMNS}"
        removed = _by_pair(select_in(self._db, query, [*events]))
        self._credit_difference(self._affected_by(removed), removed, -1)

    def remove_user(self, owner: str) -> None:
        """Take out all of a user's sales at once, which is less work than event by event."""
        query = f"DELETE FROM touchpoints WHERE owner = ? RETURNING {_COLUMNS}"
        self._credit_difference({}, _by_pair(self._db.run(query, (owner,))), -1)

    def join_users(self, owner: str, alias: str) -> None:
        """A visitor's clicks may now be credited with the user's purchases."""
        query = f"SELECT {_COLUMNS} FROM touchpoints WHERE owner = ?"
        if not (adopted := _by_pair(self._db.run(query, (alias,)))):
            return
        self._credit_difference({}, adopted, -1)
        added = {(owner, item): points for (_, item), points in adopted.items()}
        self._credit_difference(self._affected_by(added), added, 1)
        self._db.run("UPDATE touchpoints SET owner = ? WHERE owner = ?", (owner, alias))

    def _mark(self, position: int, roles: Roles) -> None:
        update = "(only_row) DO UPDATE SET position = excluded.position, roles = excluded.roles"
        insert(self._db, "counted", [(1, position, roles.signature)], update)

    def _tally(self, groups: Collection[Row]) -> None:
        """Add the impressions and clicks among rows of (day, type, request id, count)."""
        measures = {name: "clicks" for name in {group[1] for group in groups} if is_click(name)}
        measures[IMPRESSION] = "impressions"
        for day, name, request_id, count in groups:
            if name in measures:
                self._changes[day, _key_of(request_id)][measures[name]] += count

    def _new_touchpoints(self, start: int, end: int, roles: Roles, types: set[str]) -> _Touchpoints:
        role_of = {name: role for name in types if (role := roles.of(name))}
        query = f"""SELECT user_id, item_id, position, time, type, request_id, value {_SLICE}
            AND type IN ({{}})"""
        rows = [*select_in(self._db, query, [*role_of], start, end)]
        digests = {user: user_digest(self._identity, user) for user in {row[0] for row in rows}}
        aliased = "SELECT digest, owner FROM people WHERE digest IN ({})"
        owners = dict[str, str](select_in(self._db, aliased, [*digests.values()]))
        found = defaultdict(list)
        for user, item, position, time, name, request_id, value in rows:
            scenario = _key_of(request_id) if role_of[name] == "click" else None
            if scenario != UNATTRIBUTED:
                owner = owners.get(digests[user], digests[user])
                found[owner, item].append(
                    Touchpoint(position, time, role_of[name], scenario, value)
                )
        return found

    def _affected_by(self, changed: _Touchpoints) -> _Touchpoints:
        """The stored touchpoints that are needed to tell what difference these ones make.

        Only a refund reaches back to earlier purchases. Without one those are not read, which
        matters where one id, such as `guest`, has very many.
        """
        since = {pair: min(point.time for point in points) for pair, points in changed.items()}
        stored = self._read(since)
        refunded = [
            pair
            for pair in changed
            if any(map(gives_back, chain(changed[pair], stored.get(pair, ()))))
        ]
        return {**stored, **self._read(dict.fromkeys(refunded, 0))}

    def _read(self, since: Mapping[_Pair, int]) -> _Touchpoints:
        """Each pair's touchpoints from a time on, with the clicks that they may be credited to."""
        rows = []
        for chunk in chunks([(*pair, time) for pair, time in since.items()]):
            query = f"""WITH pairs (owner, item_id, since) AS (VALUES {marks(len(chunk), 3)})
                SELECT {_COLUMNS} FROM pairs CROSS JOIN touchpoints
                WHERE touchpoints.owner = pairs.owner AND touchpoints.item_id = pairs.item_id
                    AND time >= since - {WINDOW} AND (time >= since OR role = 'click')"""
            rows += self._db.run(query, [*chain(*chunk)])
        return _by_pair(rows)

    def _credit_difference(self, others: _Touchpoints, changed: _Touchpoints, sign: int) -> None:
        """Add to the totals, or take from them, what `changed` adds to the sales of `others`."""
        for pair, points in changed.items():
            without = others.get(pair, [])
            self._credit([*without, *points], sign)
            self._credit(without, -sign)

    def _credit(self, touchpoints: list[Touchpoint], sign: int) -> None:
        for sale in sales(touchpoints) if touchpoints else ():
            change = self._changes[sale.time // DAY, sale.scenario or UNATTRIBUTED]
            change["conversions"] += sign
            change["value"] += sign * sale.value
            change["refunded"] += sign * sale.refunded


def _by_pair(rows: Iterable[Row]) -> _Touchpoints:
    found = defaultdict(list)
    for owner, item, *point in rows:
        found[owner, item].append(Touchpoint(*point))
    return found


def _key_of(request_id: str | None) -> str:
    return scenario_of(request_id, unknown=UNATTRIBUTED) or NO_SCENARIO

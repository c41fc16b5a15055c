"""The rows that a Log has kept, sorted by user and time into arrays of integer rows."""

from collections import Counter
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa

from shortlist_models.data.dataset import EXPOSURE, IMPRESSION, ORIGIN, Events
from shortlist_models.data.log import Log
from shortlist_models.data.log_columns import AMOUNTS
from shortlist_models.data.names import option_for
from shortlist_models.data.options import RatingScale
from shortlist_models.data.ratings import with_ratings_applied
from shortlist_models.data.returns import repeated, with_returns
from shortlist_models.data.sql import literal
from shortlist_models.data.values import number, typed

BATCH_ROWS = 1 << 20
IN_ANOTHER_FILE = "also in another file"
_EXPOSURE_RANGES = {
    "position": ("{0} BETWEEN 0 AND 1000000 AND {0} = floor({0})", "a whole number from 0"),
    "propensity": ("{0} > 0 AND {0} <= 1", "a chance above 0 and up to 1"),
}


class LogSort:
    """The last step of reading a log. It corrects the Log's counts for what it drops or adds."""

    def __init__(self, log: Log) -> None:
        self._log, self._columns, self._values = log, log.columns, log.values
        self._sheet, self._db, self._options = log.sheet, log.sheet.db, log.sheet.options

    def run(self) -> Events:
        """Sort the events as integers, and stream them into arrays of their final size."""
        count = self._log.types.total()
        events = Events(
            user=np.empty(count, np.int32),
            item=np.empty(count, np.int32),
            time=np.empty(count, np.int64) if "time" in self._columns else None,
            type=np.zeros(count, np.uint8),
            weight=np.ones(count, np.float32),
            type_names=tuple(sorted(self._log.types)),
            rating=np.empty(count, np.float32) if "rating" in self._columns else None,
            value=np.empty(count, np.float64) if "value" in self._columns else None,
            quantity=np.empty(count, np.float32) if "quantity" in self._columns else None,
        )
        start = 0
        with self._sorted(events.type_names).to_arrow_reader(BATCH_ROWS) as batches:
            for batch in batches:
                if unreadable := [name for name in batch.schema.names if batch[name].null_count]:
                    break
                for name in batch.schema.names:
                    getattr(events, name)[start : start + len(batch)] = batch[name].to_numpy()
                start += len(batch)
        if unreadable:
            self._refuse_unreadable(unreadable[0])
        events = replace(
            events, context=self._context(), exposure=self._exposure(), origin=self._origin()
        )
        if events.origin is not None:
            events = self._without_overlap(events)
        if events.quantity is not None:
            if events.rating is not None and "type" not in self._columns:
                events.rating[events.quantity > 0] = np.nan  # A rating never cancels a purchase.
            events, counts = with_returns(events, self._log.event_weights)
            self._count_types(events)
            events = repeated(events, counts)
        return with_ratings_applied(
            events, self._log.rating_scale or RatingScale(), self._log.event_weights
        )

    def _count_types(self, events: Events) -> None:
        counts = np.bincount(events.type, minlength=len(events.type_names)).tolist()
        self._log.types = +Counter(dict(zip(events.type_names, counts, strict=True)))

    def _without_overlap(self, events: Events) -> Events:
        from shortlist_models.data.duplicates import without_overlap  # It loads the compiler.

        kept = without_overlap(events)
        if len(kept) < len(events):
            self._log.skipped[IN_ANOTHER_FILE] = len(events) - len(kept)
            self._count_types(kept)
        return kept

    def _origin(self) -> pa.Table | None:
        starts = self._sheet.first_rows
        if len(starts) == 1 and "event_id" not in self._columns:
            return None
        columns = {"row": "place", "id": self._values.get("event_id", "NULL::VARCHAR")}
        table = self._in_order(columns).to_arrow_table()
        file = np.searchsorted(starts, table["row"].to_numpy(), side="right") - 1
        return pa.table({"file": file, "id": table["id"]}).cast(ORIGIN)

    def _exposure(self) -> pa.Table | None:
        """The impressions' positions and propensities. A cell may be empty."""
        spellings = [
            literal(text) for text, name in self._log.type_of.items() if name == IMPRESSION
        ]
        if not spellings or self._columns.keys().isdisjoint(EXPOSURE.names):
            return None
        is_impression = f"type IN ({', '.join(spellings)})"
        columns = dict.fromkeys(_EXPOSURE_RANGES, "NULL::DOUBLE")
        for name, (condition, expected) in _EXPOSURE_RANGES.items():
            if name in self._columns:
                value = number(self._sheet, name, self._options)
                is_given = f"{is_impression} AND NOT means_missing({name})"
                is_wrong = f"{is_given} AND ({condition.format(value)}) IS NOT TRUE"
                self._sheet.refuse(
                    name,
                    f"rowid IN (SELECT place FROM kept WHERE {is_wrong})",
                    f"is not {expected}. Fix it, or ignore the column with --{name}-col ''.",
                )
                columns[name] = f"CASE WHEN {is_given} THEN {value} END"
        return self._in_order(columns).to_arrow_table().cast(EXPOSURE)

    def _context(self) -> pa.Table | None:
        sheet = self._sheet
        columns = [column for column in sheet.titles if column.startswith("context")]
        if not columns:
            return None
        values = {column: typed(sheet, column, self._options) for column in columns}
        table = self._in_order(values).to_arrow_table()
        return table.rename_columns([sheet.titles[column].strip() for column in columns])

    def _sorted(self, type_names: tuple[str, ...]) -> duckdb.DuckDBPyRelation:
        """The columns of `Events` that this log has."""
        columns = {**self._sort_keys(), "item": "i.line"}
        if "type" in self._columns:
            codes = [type_names.index(name) for name in self._log.type_of.values()]
            spellings = f"ENUM ({', '.join(map(literal, self._log.type_of))})"
            columns["type"] = f"({codes}::UTINYINT[])[enum_code(type::{spellings})::INTEGER + 1]"
        if "weight" in self._columns:
            columns["weight"] = self._values["weight"]
        for role, sql_type in AMOUNTS.items():
            if role in self._columns:
                is_typed = role in self._log.expressions or role == "quantity"
                is_blank = "true" if is_typed else f"{role} IS NULL OR means_missing({role})"
                columns[role] = f"""coalesce(try_cast({self._values[role]} AS {sql_type}),
                    CASE WHEN {is_blank} THEN 'NaN'::{sql_type} END)"""
        return self._in_order(columns)

    def _sort_keys(self) -> dict[str, str]:
        keys = {"user": "u.line"}
        if "session" in self._columns:
            keys["user"] = "coalesce(u.line, (SELECT count(*) FROM user_rows) + s.n - 1)"
        if "time" in self._columns:
            keys["time"] = f"epoch_us({self._values['time']})"
        return keys

    def _in_order(self, columns: dict[str, str]) -> duckdb.DuckDBPyRelation:
        tables = "kept JOIN item_rows i ON item = i.id LEFT JOIN user_rows u ON user = u.id"
        if "session" in self._columns:
            tables += """ LEFT JOIN (SELECT id, row_number() OVER (ORDER BY id) AS n FROM
                (SELECT DISTINCT session AS id FROM kept WHERE user IS NULL)) s ON session = s.id"""
        keys = self._sort_keys()
        named = ", ".join(f"{value} AS {name}" for name, value in (keys | columns).items())
        # Sorted by name, from a subquery, a key is worked out once.
        return self._db.sql(f"""SELECT {", ".join(columns)}
            FROM (SELECT {named}, place FROM {tables}) ORDER BY {", ".join(keys)}, place""")

    def _refuse_unreadable(self, role: str) -> None:
        rows = f"SELECT place FROM kept WHERE {self._values[role]} IS NULL"
        problem = f"is not a number. Fix it, or name another column with {option_for(role)}."
        if role == "time":
            problem = "is not a time. Fix it, or pass --time-format, as in '%d/%m/%Y %H:%M'."
        self._sheet.refuse(role, f"rowid IN ({rows}) AND NOT means_missing({role})", problem)

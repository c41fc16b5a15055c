"""The event log: from files, through text in DuckDB, to sorted arrays of integer rows."""

import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa

from shortlist_index.catalogue.values import FieldType
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import DEFAULT_TYPE, EXPOSURE, IMPRESSION, ORIGIN, Events
from shortlist_models.data.event_weights import EventWeight, is_listing
from shortlist_models.data.log_columns import AMOUNTS, ID_ROLES, LogColumns
from shortlist_models.data.names import BASKETS, USUAL_NAMES, option_for, plain
from shortlist_models.data.options import RatingScale
from shortlist_models.data.rating_column import holds_ratings, scale_of
from shortlist_models.data.ratings import with_ratings_applied
from shortlist_models.data.returns import repeated, with_returns
from shortlist_models.data.sample import MAX_TYPES
from shortlist_models.data.sheet import Sheet
from shortlist_models.data.sources import Source
from shortlist_models.data.sql import first_line, identifier, literal
from shortlist_models.data.tables import HANDLES, VARIANT_IDS, with_titles
from shortlist_models.data.values import event_time, number, typed

BATCH_ROWS = 1 << 20
UNKNOWN_ITEM = "item not in the items file"
IN_ANOTHER_FILE = "also in another file"
_TIMES_THE_BUSIEST_USER = 10
_EXPOSURE_RANGES = {
    "position": ("{0} BETWEEN 0 AND 1000000 AND {0} = floor({0})", "a whole number from 0"),
    "propensity": ("{0} > 0 AND {0} <= 1", "a chance above 0 and up to 1"),
}


class Log:
    """A log reader. Call `select`, then `items` if no file gave them, `users`, and `events`."""

    def __init__(
        self, sheet: Sheet, sources: Sequence[Source], event_weights: Mapping[str, EventWeight]
    ) -> None:
        self._sheet, self._db, self._event_weights = sheet, sheet.db, event_weights
        self._options = options = sheet.options
        loaded = LogColumns(sheet, sources)
        self.notes, self._expressions, self._layout = (
            loaded.notes,
            loaded.expressions,
            loaded.layout,
        )
        self.skipped: Counter[str] = Counter()
        self.types: Counter[str] = Counter()
        self.rating_scale: RatingScale | None = None
        self._type_of: dict[str, str] = {}
        if self._layout.has_sparse_orders and "session" in sheet.titles:
            shared = sheet.titles.keys() & {"user", "time", "status", "cancelled"}
            firsts = {role: f"first_value({role} IGNORE NULLS) OVER whole" for role in shared}
            sheet.rewrite_by_group("session", firsts)
        self.columns = {role: sheet.titles[role] for role in USUAL_NAMES if role in sheet.titles}
        self._values = {"session": "NULL::VARCHAR", "type": literal(DEFAULT_TYPE), "weight": "1"}
        self._values |= {role: role for role in self.columns}
        if "clock" in sheet.titles:
            self._join_day_and_clock()
        for role in self.columns:
            if role in ID_ROLES and role != "session":
                sheet.settle_ids(role, repeat_often=role != "event_id")
            elif role == "time":
                self._values[role] = event_time(sheet, role, options)
            elif role == "quantity":
                self._values[role] = self._quantity()
            elif role == "weight":
                self._values[role] = f"try_cast({number(sheet, role, options)} AS FLOAT)"
            elif role in AMOUNTS:
                self._values[role] = number(sheet, role, options)
        for role in AMOUNTS.keys() & self._expressions.keys():
            self.columns[role], self._values[role] = (
                self._expressions[role],
                f"plain_number({role})",
            )

    def _quantity(self) -> str:
        """Whether 1,200 has decimals need only be settled if a return is set against it."""
        sheet = self._sheet
        has_returns, has_ledger_signs = sheet.select(
            "bool_or(any_number(quantity) < 0), bool_or(with_leading_minus(quantity) != quantity)",
            "quantity < '0' OR quantity > ':' OR ends_with(quantity, '-')",
        )
        if has_ledger_signs:
            for column, title in sheet.titles.items():
                if title == sheet.titles["quantity"]:
                    sheet.rewrite(column, f"with_leading_minus({column})")
        if has_returns or has_ledger_signs:
            return number(sheet, "quantity", self._options)
        return "any_number(quantity)"

    def _join_day_and_clock(self) -> None:
        sheet = self._sheet
        sheet.refuse(
            "clock",
            f"""NOT (is_clock(clock) OR regexp_matches(clock, date_pattern())
                OR means_missing(clock) OR clock = {literal(sheet.titles["clock"])})""",
            "is not a time of day. Fix it, or name one column with --time-col.",
        )
        sheet.rewrite("time", "at_clock(time, clock)")
        self.columns["time"] += f" and {sheet.titles['clock']}"

    def _settle_guests(self, listed: pa.Table) -> None:
        """A user called `NULL` or `guest` is no user, unless the users file lists one."""
        sheet = self._sheet
        self._db.register("listed", listed.select(["id"]))
        is_nobody = "means_no_user(user)"
        if self._layout.zero_is_guest or self._zero_dwarfs_other_users():
            is_nobody += " OR user = '0'"
        ((has_gaps, has_placeholders),) = self._db.sql(f"""SELECT count(user) < count(*),
            bool_or({is_nobody}) FROM {sheet.distinct("user")}""").fetchall()
        if has_placeholders:
            is_nobody = f"({is_nobody}) AND user NOT IN (SELECT id FROM listed)"
            sheet.rewrite("user", f"CASE WHEN NOT ({is_nobody}) THEN user END")
        if "visitor" in sheet.titles:
            sheet.settle_ids("visitor")
            sheet.rewrite(
                "user", "coalesce(user, CASE WHEN NOT means_no_user(visitor) THEN visitor END)"
            )
            self.columns["user"] = " or ".join(sheet.titles_of("user", "visitor"))
        if "session" not in self.columns:
            return
        if has_gaps or has_placeholders:
            sheet.settle_ids("session")
            if sheet.select("bool_or(means_no_user(session))")[0]:
                sheet.rewrite("session", "CASE WHEN NOT means_no_user(session) THEN session END")
        elif plain(self.columns["session"]) in BASKETS and not self._options.session_col:
            del self.columns["session"]

    def _zero_dwarfs_other_users(self) -> bool:
        """Many shops give 0 to every guest, and many data sets to their first user."""
        if not self._db.sql(f"FROM {self._sheet.distinct('user')} WHERE user = '0'").fetchall():
            return False
        ((zeros, most),) = self._db.sql(f"""SELECT max(n) FILTER (user = '0'),
            max(n) FILTER (user != '0') FROM (SELECT user, count(*) AS n
                FROM {self._sheet.table} GROUP BY user)""").fetchall()
        return most is not None and zeros >= _TIMES_THE_BUSIEST_USER * most

    def select(self, items: pa.Table | None, item_id: str | None, users: pa.Table) -> None:
        """Decide which rows are events, and count the rest by the first reason that applies."""
        sheet = self._sheet
        self._settle_guests(users)
        if items is not None and plain(item_id or "") in HANDLES:
            self._replace_variants(items)
        reasons = {
            "empty row": sheet.is_empty_row,
            "repeated header": sheet.is_header_row,
            "left out by --where": "chosen IS NOT TRUE",
            "no user": f"coalesce(user, {self._values['session']}) IS NULL",
            "no item": "item IS NULL OR item = '(not set)'",
        }
        if is_void := self._is_void():
            reasons["cancelled order"] = is_void
        if {"session", "quantity"} <= self.columns.keys():  # A guest's credit note undoes nothing.
            reasons["no user"] += f""" OR user IS NULL AND any_number(quantity) < 0
                AND session NOT IN (SELECT session FROM {sheet.table}
                    WHERE session NOT NULL AND any_number(quantity) > 0)"""
        for role in ("time", "type", "weight"):
            if role in self.columns:
                may_say_so = f" OR means_missing({role})" * (role != "type")
                reasons[f"no {role}"] = f"{role} IS NULL{may_say_so}"
        if items is not None:
            self._number_rows("item_rows", items["id"])
            reasons[UNKNOWN_ITEM] = "item NOT IN (SELECT id FROM item_rows)"
        cases = " ".join(f"WHEN {test} THEN {code}" for code, test in enumerate(reasons.values()))
        # A --where such as random() < 0.1 must be evaluated just once for each row.
        storage = "TABLE" if self._expressions else "VIEW"
        try:
            self._db.execute(f"""CREATE {storage} judged AS SELECT *, CASE {cases} END AS reason
                FROM ({self._with_sql_columns()})""")
        except (duckdb.ProgrammingError, duckdb.DataError) as error:
            given = " or ".join(
                f"{'--where' if name == 'chosen' else option_for(name)} {sql!r}"
                for name, sql in self._expressions.items()
            )
            raise InputError(
                f"{given} cannot be used: {first_line(error)} Write SQL "
                """over the file's columns, as in: "Unit Price" > 0 AND country = 'UK'."""
            ) from error
        self._db.execute("CREATE VIEW kept AS FROM judged WHERE reason IS NULL")
        counts = f"""SELECT reason, {self._values["type"]}, count(*) FROM judged
            GROUP BY ALL ORDER BY ALL"""
        for reason, spelling, count in self._db.sql(counts).fetchall():
            if reason is None:
                name = unicodedata.normalize("NFKC", spelling).lower()
                if is_listing(name) and name not in self._event_weights:
                    name = IMPRESSION
                self._type_of[spelling] = name
                self.types[name] += count
            else:
                self.skipped[list(reasons)[reason]] += count
        self._check_counts(items)
        if "rating" in self.columns:
            self._settle_ratings()

    def _replace_variants(self, items: pa.Table) -> None:
        """Shopify's orders name a variant by its SKU, and the catalogue has its product."""
        sheet = self._sheet
        for title in [title for title in items.column_names if plain(title) in VARIANT_IDS][:1]:
            self._db.register(
                "products", items.select(["id", title]).rename_columns(["id", "skus"])
            )
            entries = "unnest(skus)" if pa.types.is_list(items[title].type) else "skus"
            sheet.rewrite(
                "item",
                f"""coalesce((SELECT min(id) FROM (SELECT id, {entries} AS sku
                FROM products) WHERE sku = item AND sku NOT IN (SELECT id FROM products)), item)""",
            )

    def _is_void(self) -> str | None:
        """SQL for the lines of a called-off order. A row whose type says so is an undo instead."""
        tests = {"status": "is_void(status)", "cancelled": "NOT means_missing(cancelled)"}
        is_void = " OR ".join(test for role, test in tests.items() if role in self._sheet.titles)
        if not is_void:
            return None
        if "type" in self.columns:
            is_void = f"({is_void}) AND NOT regexp_matches(lower(type), 'cancel|return|refund')"
        if "quantity" in self.columns:
            is_void = f"({is_void}) AND coalesce(any_number(quantity), 0) >= 0"
        if not self._sheet.select("count(*)", is_void)[0] and not self._options.status_col:
            self.columns.pop("status", None)
        return is_void

    def _settle_ratings(self) -> None:
        rating, title = self._values["rating"], self.columns["rating"]
        if self._options.rating_col or holds_ratings(self._sheet, rating):
            self.rating_scale = scale_of(self._sheet, rating, self._options)
            return
        del self.columns["rating"]
        if self._db.sql("FROM kept WHERE NOT means_missing(rating) LIMIT 1").fetchall():
            self.notes.append(
                f"{title} does not look like users' own ratings, so it is not read as one. "
                f"If it is, pass --rating-col {title!r}."
            )

    def _with_sql_columns(self) -> str:
        """SQL for the rows, with `chosen` and the other columns that the user's SQL gives."""
        sheet = self._sheet
        if not self._expressions:
            return f"SELECT rowid AS place, *, true AS chosen FROM {sheet.table}"
        role_of = {title: role for role, title in self.columns.items() if role not in AMOUNTS}
        # Our own columns hide inside a struct, so that the file's names cannot clash with them.
        named = [f"struct_pack(place := rowid, {', '.join(sheet.titles)}) AS _row"]
        for column, title in sheet.titles.items():
            if column.startswith("where"):
                role = role_of.get(title)
                value = self._values[role] if role else typed(sheet, column, self._options)
                value += " COLLATE NOCASE" * (role == "type")
                named.append(f"{value} AS {identifier(title)}")
        computed = [
            f"({sql}\n)::{'BOOLEAN' if name == 'chosen' else 'DOUBLE'} AS {name}"
            for name, sql in {"chosen": "true", **self._expressions}.items()
        ]
        return f"""SELECT _row.*, {", ".join(computed)}
            FROM (SELECT {", ".join(named)} FROM {sheet.table})"""

    def _check_counts(self, items: pa.Table | None) -> None:
        if not self.types and items is not None and self.skipped[UNKNOWN_ITEM]:
            self._sheet.refuse(
                "item",
                "item NOT IN (SELECT id FROM item_rows)",
                f"is not in the items file, whose ids look like {items['id'][0].as_py()!r}, and "
                "nor is any other event's item. Check --item-col and --item-id-col.",
            )
        if not self.types:
            why = ", ".join(f"{reason}: {n:,}" for reason, n in self.skipped.items() if n)
            raise InputError(
                f"{self._sheet.name} has no usable rows ({why or 'there is only a header'}). "
                "Check the file, the column options and --where."
            )
        if len(self.types) > MAX_TYPES:
            raise InputError(
                f"{self._sheet.name}: column {self.columns['type']!r} holds {len(self.types):,} "
                f"event types, and the limit is {MAX_TYPES}. Name another column with --type-col, "
                "or none with --type-col ''."
            )

    def items(self, known: Mapping[str, FieldType]) -> pa.Table:
        """The items that have events, by id, with the attributes that the log gives them."""
        sheet, are_inferred = self._sheet, self._options.item_fields is None
        order = f"({self._values['time']}, place)" if "time" in self.columns else "place"
        values, titles, tables = ["item"], [], self._kept_ids("item")
        for column, title in sheet.titles.items():
            if not column.startswith("field") or (are_inferred and title in self.columns.values()):
                continue
            try:
                values.append(typed(sheet, column, self._options, known))
            except InputError as error:
                if not are_inferred:
                    raise
                self.notes.append(f"{title} is left out of the items' fields. {error}")
                continue
            titles.append(title)
            cells = _chosen_cells(column, title, values[-1] == column, order)
            tables += f" JOIN ({cells}) USING (item)"
        query = f"SELECT {', '.join(values)} FROM {tables} ORDER BY item"
        table = self._db.sql(query).to_arrow_table()
        self._number_rows("item_rows", table["item"])
        return with_titles(table, titles)

    def users(self, listed: pa.Table) -> pa.Table:
        """The listed users, and then the log's others, by id."""
        others = self._db.sql(f"""SELECT id FROM {self._kept_ids("user")} _(id)
            ANTI JOIN listed USING (id) WHERE id NOT NULL ORDER BY id""").to_arrow_table()
        users = pa.concat_tables([listed, others], promote_options="default")
        self._number_rows("user_rows", users["id"])
        return users

    def _kept_ids(self, role: str) -> str:
        if self.skipped:
            return f"(SELECT DISTINCT {role} FROM kept)"
        return self._sheet.distinct(role)

    def sessions(self) -> pa.Table | None:
        """The ids of the sessions that stand in for missing users, in the order of their rows."""
        if "session" not in self.columns:
            return None
        query = "SELECT DISTINCT session AS id FROM kept WHERE user IS NULL ORDER BY id"
        return self._db.sql(query).to_arrow_table()

    def _number_rows(self, table: str, ids: pa.ChunkedArray) -> None:
        self._db.from_arrow(
            pa.table({"id": ids, "line": np.arange(len(ids), dtype=np.int32)})
        ).create(table)

    def events(self) -> Events:
        """Sort the events as integers, and stream them into arrays of their final size."""
        count = self.types.total()
        events = Events(
            user=np.empty(count, np.int32),
            item=np.empty(count, np.int32),
            time=np.empty(count, np.int64) if "time" in self.columns else None,
            type=np.zeros(count, np.uint8),
            weight=np.ones(count, np.float32),
            type_names=tuple(sorted(self.types)),
            rating=np.empty(count, np.float32) if "rating" in self.columns else None,
            value=np.empty(count, np.float64) if "value" in self.columns else None,
            quantity=np.empty(count, np.float32) if "quantity" in self.columns else None,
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
            if events.rating is not None and "type" not in self.columns:
                events.rating[events.quantity > 0] = np.nan  # A rating never cancels a purchase.
            events, counts = with_returns(events, self._event_weights)
            self._count_types(events)
            events = repeated(events, counts)
        return with_ratings_applied(events, self.rating_scale or RatingScale(), self._event_weights)

    def _count_types(self, events: Events) -> None:
        counts = np.bincount(events.type, minlength=len(events.type_names)).tolist()
        self.types = +Counter(dict(zip(events.type_names, counts, strict=True)))

    def _without_overlap(self, events: Events) -> Events:
        from shortlist_models.data.duplicates import without_overlap  # It loads the compiler.

        kept = without_overlap(events)
        if len(kept) < len(events):
            self.skipped[IN_ANOTHER_FILE] = len(events) - len(kept)
            self._count_types(kept)
        return kept

    def _origin(self) -> pa.Table | None:
        starts = self._sheet.first_rows
        if len(starts) == 1 and "event_id" not in self.columns:
            return None
        columns = {"row": "place", "id": self._values.get("event_id", "NULL::VARCHAR")}
        table = self._in_order(columns).to_arrow_table()
        file = np.searchsorted(starts, table["row"].to_numpy(), side="right") - 1
        return pa.table({"file": file, "id": table["id"]}).cast(ORIGIN)

    def _exposure(self) -> pa.Table | None:
        """The impressions' positions and propensities. A cell may be empty."""
        spellings = [literal(text) for text, name in self._type_of.items() if name == IMPRESSION]
        if not spellings or self.columns.keys().isdisjoint(EXPOSURE.names):
            return None
        is_impression = f"type IN ({', '.join(spellings)})"
        columns = dict.fromkeys(_EXPOSURE_RANGES, "NULL::DOUBLE")
        for name, (condition, expected) in _EXPOSURE_RANGES.items():
            if name in self.columns:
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
        if "type" in self.columns:
            codes = [type_names.index(name) for name in self._type_of.values()]
            spellings = f"ENUM ({', '.join(map(literal, self._type_of))})"
            columns["type"] = f"({codes}::UTINYINT[])[enum_code(type::{spellings})::INTEGER + 1]"
        if "weight" in self.columns:
            columns["weight"] = self._values["weight"]
        for role, sql_type in AMOUNTS.items():
            if role in self.columns:
                is_typed = role in self._expressions or role == "quantity"
                is_blank = "true" if is_typed else f"{role} IS NULL OR means_missing({role})"
                columns[role] = f"""coalesce(try_cast({self._values[role]} AS {sql_type}),
                    CASE WHEN {is_blank} THEN 'NaN'::{sql_type} END)"""
        return self._in_order(columns)

    def _sort_keys(self) -> dict[str, str]:
        keys = {"user": "u.line"}
        if "session" in self.columns:
            keys["user"] = "coalesce(u.line, (SELECT count(*) FROM user_rows) + s.n - 1)"
        if "time" in self.columns:
            keys["time"] = f"epoch_us({self._values['time']})"
        return keys

    def _in_order(self, columns: dict[str, str]) -> duckdb.DuckDBPyRelation:
        tables = "kept JOIN item_rows i ON item = i.id LEFT JOIN user_rows u ON user = u.id"
        if "session" in self.columns:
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


def _chosen_cells(column: str, title: str, is_text: bool, order: str) -> str:
    """SQL for each item's cell of a field: the commonest text, or the latest of anything else."""
    if is_text:  # The latest is often a stock note, such as "damaged".
        return f"""SELECT item, arg_max({column}, (n, latest)) AS {column} FROM (
            SELECT item, {column}, count(*) AS n, max({order}) AS latest FROM kept GROUP BY ALL
        ) GROUP BY item"""
    if "price" in plain(title):  # Stock corrections and gifts are booked at no price.
        order = f"(count_in({column}) IS DISTINCT FROM 0, {order})"
    return f"SELECT item, arg_max({column}, {order}) AS {column} FROM kept GROUP BY item"

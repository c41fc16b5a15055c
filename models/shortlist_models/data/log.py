"""The event log as text in DuckDB: what its cells mean, and which of its rows are events."""

import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

import duckdb
import numpy as np
import pyarrow as pa

from shortlist_index.catalogue.values import FieldType
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import DEFAULT_TYPE, IMPRESSION
from shortlist_models.data.event_weights import EventWeight, is_listing
from shortlist_models.data.log_columns import AMOUNTS, ID_ROLES, LogColumns
from shortlist_models.data.names import BASKETS, USUAL_NAMES, option_for, plain
from shortlist_models.data.options import RatingScale
from shortlist_models.data.rating_column import holds_ratings, scale_of
from shortlist_models.data.sample import MAX_TYPES
from shortlist_models.data.sheet import Sheet
from shortlist_models.data.sources import Source
from shortlist_models.data.sql import first_line, identifier, literal
from shortlist_models.data.tables import HANDLES, VARIANT_IDS, with_titles
from shortlist_models.data.values import event_time, number, typed

UNKNOWN_ITEM = "item not in the items file"
_TIMES_THE_BUSIEST_USER = 10


class Log:
    """A log reader. Call `select`, then `items` if no file gave them, and `users`."""

    def __init__(
        self, sheet: Sheet, sources: Sequence[Source], event_weights: Mapping[str, EventWeight]
    ) -> None:
        self.sheet, self._db, self.event_weights = sheet, sheet.db, event_weights
        self._options = options = sheet.options
        loaded = LogColumns(sheet, sources)
        self.notes, self.expressions, self._layout = (
            loaded.notes,
            loaded.expressions,
            loaded.layout,
        )
        self.skipped: Counter[str] = Counter()
        self.types: Counter[str] = Counter()
        self.rating_scale: RatingScale | None = None
        self.type_of: dict[str, str] = {}
        """The event type that each spelling stands for."""
        if self._layout.has_sparse_orders and "session" in sheet.titles:
            shared = sheet.titles.keys() & {"user", "time", "status", "cancelled"}
            firsts = {role: f"first_value({role} IGNORE NULLS) OVER whole" for role in shared}
            sheet.rewrite_by_group("session", firsts)
        self.columns = {role: sheet.titles[role] for role in USUAL_NAMES if role in sheet.titles}
        self.values = {"session": "NULL::VARCHAR", "type": literal(DEFAULT_TYPE), "weight": "1"}
        """For each role, the SQL that gives its value in a row."""
        self.values |= {role: role for role in self.columns}
        if "clock" in sheet.titles:
            self._join_day_and_clock()
        for role in self.columns:
            if role in ID_ROLES and role != "session":
                sheet.settle_ids(role, repeat_often=role != "event_id")
            elif role == "time":
                self.values[role] = event_time(sheet, role, options)
            elif role == "quantity":
                self.values[role] = self._quantity()
            elif role == "weight":
                self.values[role] = f"try_cast({number(sheet, role, options)} AS FLOAT)"
            elif role in AMOUNTS:
                self.values[role] = number(sheet, role, options)
        for role in AMOUNTS.keys() & self.expressions.keys():
            self.columns[role], self.values[role] = (
                self.expressions[role],
                f"plain_number({role})",
            )

    def _quantity(self) -> str:
        """Whether 1,200 has decimals need only be settled if a return is set against it."""
        sheet = self.sheet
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
        sheet = self.sheet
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
        sheet = self.sheet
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
        if not self._db.sql(f"FROM {self.sheet.distinct('user')} WHERE user = '0'").fetchall():
            return False
        ((zeros, most),) = self._db.sql(f"""SELECT max(n) FILTER (user = '0'),
            max(n) FILTER (user != '0') FROM (SELECT user, count(*) AS n
                FROM {self.sheet.table} GROUP BY user)""").fetchall()
        return most is not None and zeros >= _TIMES_THE_BUSIEST_USER * most

    def select(self, items: pa.Table | None, item_id: str | None, users: pa.Table) -> None:
        """Decide which rows are events, and count the rest by the first reason that applies."""
        sheet = self.sheet
        self._settle_guests(users)
        if items is not None and plain(item_id or "") in HANDLES:
            self._replace_variants(items)
        reasons = {
            "empty row": sheet.is_empty_row,
            "repeated header": sheet.is_header_row,
            "left out by --where": "chosen IS NOT TRUE",
            "no user": f"coalesce(user, {self.values['session']}) IS NULL",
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
        storage = "TABLE" if self.expressions else "VIEW"
        try:
            self._db.execute(f"""CREATE {storage} judged AS SELECT *, CASE {cases} END AS reason
                FROM ({self._with_sql_columns()})""")
        except (duckdb.ProgrammingError, duckdb.DataError) as error:
            given = " or ".join(
                f"{'--where' if name == 'chosen' else option_for(name)} {sql!r}"
                for name, sql in self.expressions.items()
            )
            raise InputError(
                f"{given} cannot be used: {first_line(error)} Write SQL "
                """over the file's columns, as in: "Unit Price" > 0 AND country = 'UK'."""
            ) from error
        self._db.execute("CREATE VIEW kept AS FROM judged WHERE reason IS NULL")
        counts = f"""SELECT reason, {self.values["type"]}, count(*) FROM judged
            GROUP BY ALL ORDER BY ALL"""
        for reason, spelling, count in self._db.sql(counts).fetchall():
            if reason is None:
                name = unicodedata.normalize("NFKC", spelling).lower()
                if is_listing(name) and name not in self.event_weights:
                    name = IMPRESSION
                self.type_of[spelling] = name
                self.types[name] += count
            else:
                self.skipped[list(reasons)[reason]] += count
        self._check_counts(items)
        if "rating" in self.columns:
            self._settle_ratings()

    def _replace_variants(self, items: pa.Table) -> None:
        """Shopify's orders name a variant by its SKU, and the catalogue has its product."""
        sheet = self.sheet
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
        is_void = " OR ".join(test for role, test in tests.items() if role in self.sheet.titles)
        if not is_void:
            return None
        if "type" in self.columns:
            is_void = f"({is_void}) AND NOT regexp_matches(lower(type), 'cancel|return|refund')"
        if "quantity" in self.columns:
            is_void = f"({is_void}) AND coalesce(any_number(quantity), 0) >= 0"
        if not self.sheet.select("count(*)", is_void)[0] and not self._options.status_col:
            self.columns.pop("status", None)
        return is_void

    def _settle_ratings(self) -> None:
        rating, title = self.values["rating"], self.columns["rating"]
        if self._options.rating_col or holds_ratings(self.sheet, rating):
            self.rating_scale = scale_of(self.sheet, rating, self._options)
            return
        del self.columns["rating"]
        if self._db.sql("FROM kept WHERE NOT means_missing(rating) LIMIT 1").fetchall():
            self.notes.append(
                f"{title} does not look like users' own ratings, so it is not read as one. "
                f"If it is, pass --rating-col {title!r}."
            )

    def _with_sql_columns(self) -> str:
        """SQL for the rows, with `chosen` and the other columns that the user's SQL gives."""
        sheet = self.sheet
        if not self.expressions:
            return f"SELECT rowid AS place, *, true AS chosen FROM {sheet.table}"
        role_of = {title: role for role, title in self.columns.items() if role not in AMOUNTS}
        # Our own columns hide inside a struct, so that the file's names cannot clash with them.
        named = [f"struct_pack(place := rowid, {', '.join(sheet.titles)}) AS _row"]
        for column, title in sheet.titles.items():
            if column.startswith("where"):
                role = role_of.get(title)
                value = self.values[role] if role else typed(sheet, column, self._options)
                value += " COLLATE NOCASE" * (role == "type")
                named.append(f"{value} AS {identifier(title)}")
        computed = [
            f"({sql}\n)::{'BOOLEAN' if name == 'chosen' else 'DOUBLE'} AS {name}"
            for name, sql in {"chosen": "true", **self.expressions}.items()
        ]
        return f"""SELECT _row.*, {", ".join(computed)}
            FROM (SELECT {", ".join(named)} FROM {sheet.table})"""

    def _check_counts(self, items: pa.Table | None) -> None:
        if not self.types and items is not None and self.skipped[UNKNOWN_ITEM]:
            self.sheet.refuse(
                "item",
                "item NOT IN (SELECT id FROM item_rows)",
                f"is not in the items file, whose ids look like {items['id'][0].as_py()!r}, and "
                "nor is any other event's item. Check --item-col and --item-id-col.",
            )
        if not self.types:
            why = ", ".join(f"{reason}: {n:,}" for reason, n in self.skipped.items() if n)
            raise InputError(
                f"{self.sheet.name} has no usable rows ({why or 'there is only a header'}). "
                "Check the file, the column options and --where."
            )
        if len(self.types) > MAX_TYPES:
            raise InputError(
                f"{self.sheet.name}: column {self.columns['type']!r} holds {len(self.types):,} "
                f"event types, and the limit is {MAX_TYPES}. Name another column with --type-col, "
                "or none with --type-col ''."
            )

    def items(self, known: Mapping[str, FieldType]) -> pa.Table:
        """The items that have events, by id, with the attributes that the log gives them."""
        sheet, are_inferred = self.sheet, self._options.item_fields is None
        order = f"({self.values['time']}, place)" if "time" in self.columns else "place"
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
        return self.sheet.distinct(role)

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


def _chosen_cells(column: str, title: str, is_text: bool, order: str) -> str:
    """SQL for each item's cell of a field: the commonest text, or the latest of anything else."""
    if is_text:  # The latest is often a stock note, such as "damaged".
        return f"""SELECT item, arg_max({column}, (n, latest)) AS {column} FROM (
            SELECT item, {column}, count(*) AS n, max({order}) AS latest FROM kept GROUP BY ALL
        ) GROUP BY item"""
    if "price" in plain(title):  # Stock corrections and gifts are booked at no price.
        order = f"(count_in({column}) IS DISTINCT FROM 0, {order})"
    return f"SELECT item, arg_max({column}, {order}) AS {column} FROM kept GROUP BY item"

"""The event log: from files, through text in DuckDB, to sorted arrays of integer rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from shortlist_index.catalogue.values import FieldType
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import DEFAULT_TYPE, EXPOSURE, IMPRESSION, ORIGIN, Events
from shortlist_models.data.event_weights import EventWeight
from shortlist_models.data.files import File, identifier, literal
from shortlist_models.data.item_fields import chosen_cells, following_the_item
from shortlist_models.data.names import BASKETS, USUAL_NAMES, Role, day_and_clock, plain
from shortlist_models.data.options import RatingScale, ReadOptions
from shortlist_models.data.rating_column import holds_ratings, scale_of
from shortlist_models.data.ratings import with_ratings_applied
from shortlist_models.data.returns import repeated, with_returns
from shortlist_models.data.sheet import Sheet, first_line
from shortlist_models.data.tables import UNNAMED, with_titles
from shortlist_models.data.values import event_time, number, typed

ID_ROLES = ("user", "item", "session", "event_id")
AMOUNTS = {"rating": "FLOAT", "value": "DOUBLE", "quantity": "FLOAT"}
"""The numbers that an event may have or lack, and their types in SQL."""
MAX_TYPES = 256
BATCH_ROWS = 1 << 20
UNKNOWN_ITEM = "item not in the items file"
IN_ANOTHER_FILE = "also in another file"
_SQL = r"""[-+*/("]|::|(?i:^case )"""
_EXPOSURE_RANGES = {
    "position": ("{0} BETWEEN 0 AND 1000000 AND {0} = floor({0})", "a whole number from 0"),
    "propensity": ("{0} > 0 AND {0} <= 1", "a chance above 0 and up to 1"),
}


class Log:
    """A log reader. Call `select`, then `items` if no file gave them, `users`, and `events`."""

    def __init__(self, sheet: Sheet, paths: Sequence[Path], options: ReadOptions) -> None:
        self._sheet, self._db, self._options = sheet, sheet.db, options
        self.skipped: Counter[str] = Counter()
        self.types: Counter[str] = Counter()
        self.notes: list[str] = []
        self.rating_scale: RatingScale | None = None
        self._type_of: dict[str, str] = {}
        self._expressions = {"chosen": options.where} if options.where else {}
        """The user's SQL, by the column that it gives."""
        sheet.optional = {*EXPOSURE.names, *AMOUNTS, "session"}
        self._load(paths)
        self.columns = {role: sheet.titles[role] for role in USUAL_NAMES if role in sheet.titles}
        self._values = {"session": "NULL::VARCHAR", "type": literal(DEFAULT_TYPE), "weight": "1"}
        self._values |= {role: role for role in self.columns}
        if "clock" in sheet.titles:
            self._join_day_and_clock()
        for role in self.columns:
            if role in ID_ROLES and role != "session":
                sheet.settle_ids(role)
            elif role == "time":
                self._values[role] = event_time(sheet, role, options)
            elif role == "quantity":
                self._values[role] = "any_number(quantity)"
            elif role == "weight":
                self._values[role] = f"try_cast({number(sheet, role, options)} AS FLOAT)"
            elif role in AMOUNTS:
                self._values[role] = number(sheet, role, options)
        for role in AMOUNTS.keys() & self._expressions.keys():
            self.columns[role], self._values[role] = self._expressions[role], role

    def _load(self, paths: Sequence[Path]) -> None:
        """Load just the columns in use."""
        sheet, options = self._sheet, self._options
        roles = [
            Role(name, _option(name), getattr(options, f"{name}_col"), usual, name in ID_ROLES[:2])
            for name, usual in USUAL_NAMES.items()
        ]
        roles += _roles("field", "--item-fields", options.item_fields or ())
        roles += _roles("context", "--context-cols", options.context_cols)
        for path in paths:
            file = sheet.open(path, roles)
            if not sheet.titles:
                roles = self._with_expressions(roles, file)
            titles = _titles(roles, file)
            if not sheet.titles and options.item_fields is None:
                roles += self._inferred_fields(file, titles)
                titles = _titles(roles, file)
            odd = sorted((titles.keys() ^ sheet.titles.keys()) - {*sheet.optional})
            if sheet.titles and odd:
                option = _option("time" if odd[0] == "clock" else odd[0])
                raise InputError(
                    f"Only one of {paths[0]} and {path} has a {odd[0]} column. "
                    f"Add it to the other, or ignore it with {option} ''."
                )
            sheet.append(file, titles)

    def _with_expressions(self, roles: list[Role], file: File) -> list[Role]:
        """A rating or a value that names no column is SQL. Add the columns that SQL mentions."""
        for role in roles:
            given = role.given if role.name in ("rating", "value") else None
            is_column = role.candidates(file.header) and not str(given).startswith("-")
            if given and re.search(_SQL, given) and not is_column:
                self._expressions[role.name] = given
        sql = " ".join(self._expressions.values())
        mentioned = [title for title in file.header if _mentions(sql, title)]
        columns = [role for role in roles if role.name not in self._expressions]
        return columns + _roles("where", "--where", mentioned)

    def _inferred_fields(self, file: File, titles: Mapping[str, str]) -> list[Role]:
        # A column that is named like a rating may turn out to be the item's average.
        taken = {
            title for role, title in titles.items() if not role.startswith(("where", "rating"))
        }
        candidates = [
            title
            for title in file.header
            if title not in taken and not UNNAMED.fullmatch(title) and file.header.count(title) == 1
        ]
        found = following_the_item(self._sheet, file, titles["user"], titles["item"], candidates)
        roles = [
            Role(f"field{index}", "--item-fields", None, [{plain(title)}], required=False)
            for index, title in enumerate(found)
            if sum(plain(other) == plain(title) for other in file.header) == 1
        ]
        self._sheet.optional = {*self._sheet.optional, *(role.name for role in roles)}
        return roles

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
        has_gaps, has_placeholders = sheet.select(
            "count(user) < count(*), bool_or(means_no_user(user))"
        )
        if has_placeholders:
            is_nobody = "means_no_user(user) AND user NOT IN (SELECT id FROM listed)"
            sheet.rewrite("user", f"CASE WHEN NOT ({is_nobody}) THEN user END")
        if "session" not in self.columns:
            return
        if has_gaps or has_placeholders:
            sheet.settle_ids("session")
            if sheet.select("bool_or(means_no_user(session))")[0]:
                sheet.rewrite("session", "CASE WHEN NOT means_no_user(session) THEN session END")
        elif plain(self.columns["session"]) in BASKETS and not self._options.session_col:
            del self.columns["session"]

    def select(self, items: pa.Table | None, users: pa.Table) -> None:
        """Decide which rows are events, and count the rest by the first reason that applies."""
        sheet = self._sheet
        self._settle_guests(users)
        reasons = {
            "empty row": sheet.is_empty_row,
            "repeated header": sheet.is_header_row,
            "left out by --where": "chosen IS NOT TRUE",
            "no user": f"coalesce(user, {self._values['session']}) IS NULL",
            "no item": "item IS NULL",
        }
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
                f"{'--where' if name == 'chosen' else _option(name)} {sql!r}"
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
                name = self._type_of[spelling] = unicodedata.normalize("NFKC", spelling).lower()
                self.types[name] += count
            else:
                self.skipped[list(reasons)[reason]] += count
        self._check_counts(items)
        if "rating" in self.columns:
            self._settle_ratings()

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
        role_of = {title: role for role, title in self.columns.items() if role != "rating"}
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
        values, titles, tables = ["item"], [], "(SELECT DISTINCT item FROM kept)"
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
            cells = chosen_cells(column, title, values[-1] == column, order)
            tables += f" JOIN ({cells}) USING (item)"
        query = f"SELECT {', '.join(values)} FROM {tables} ORDER BY item"
        table = self._db.sql(query).to_arrow_table()
        self._number_rows("item_rows", table["item"])
        return with_titles(table, titles)

    def users(self, listed: pa.Table) -> pa.Table:
        """The listed users, and then the log's others, by id."""
        others = self._db.sql("""SELECT id FROM (SELECT DISTINCT user AS id FROM kept)
            ANTI JOIN listed USING (id) WHERE id NOT NULL ORDER BY id""").to_arrow_table()
        users = pa.concat_tables([listed, others], promote_options="default")
        self._number_rows("user_rows", users["id"])
        return users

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

    def events(self, event_weights: Mapping[str, EventWeight]) -> Events:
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
            events, counts = with_returns(events, event_weights)
            self._count_types(events)
            events = repeated(events, counts)
        return with_ratings_applied(events, self.rating_scale or RatingScale(), event_weights)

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
        problem = f"is not a number. Fix it, or name another column with {_option(role)}."
        if role == "time":
            problem = "is not a time. Fix it, or pass --time-format, as in '%d/%m/%Y %H:%M'."
        self._sheet.refuse(role, f"rowid IN ({rows}) AND NOT means_missing({role})", problem)


def _roles(prefix: str, option: str, titles: Sequence[str]) -> list[Role]:
    return [Role(f"{prefix}{index}", option, title) for index, title in enumerate(titles)]


def _titles(roles: Sequence[Role], file: File) -> dict[str, str]:
    """The file's column for each role that it has."""
    time = next(role for role in roles if role.name == "time")
    found = day_and_clock(time, file.header, file.name)
    found |= {
        role.name: role.find(file.header, file.name) for role in roles if role.name not in found
    }
    if found["user"] == found["item"]:
        raise InputError(
            f"{file.name}: {found['user']!r} cannot be both the user and the item. "
            "Check --user-col and --item-col."
        )
    return {name: title for name, title in found.items() if title}


def _option(role: str) -> str:
    return f"--{role.replace('_', '-')}-col"


def _mentions(sql: str, column: str) -> bool:
    outside_strings = re.sub(r"""("[^"]*")|'[^']*'""", r"\1", sql)
    return bool(column and re.search(rf"(?i)(?<!\w){re.escape(column)}(?!\w)", outside_strings))

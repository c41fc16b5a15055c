"""The load step: files or data frames in, a Dataset out.

A data frame is first saved as Parquet, so that one reader handles everything.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from shortlist.config import Config, read_config
from shortlist.journal.journal import take_snapshot
from shortlist_index.errors import InputError
from shortlist_index.store.location import open_store
from shortlist_models.data.dataset import Dataset, no_events
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import Known, read_dataset
from shortlist_models.data.report import ReadReport

_NO_IDS = pa.table({"id": pa.array([], pa.string())})
NO_DATA = Dataset(_NO_IDS, _NO_IDS, no_events())

MANY_REPEATS = 0.2
_LIST = r"\||^\["
_UNNAMED_INDEX = "__index_level_"
"""How Arrow names the row numbers that pandas keeps from before a filter."""


class Frame(Protocol):
    """A table of pandas, Polars, Arrow or DuckDB."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Place = str | PathLike[str]
Table = Place | Frame
Log = Table | Sequence[Table]


class Tables(NamedTuple):
    """The tables that a user gave, and how to read them."""

    events: Log | None
    items: Table | None
    users: Table | None
    options: ReadOptions


def read(tables: Tables, home: Path) -> tuple[Dataset, ReadReport]:
    events, items, users, options = tables
    config = read_config(home)
    known, options = _known(home, config, options)
    logs = [] if events is None else events if isinstance(events, list | tuple) else [events]
    with TemporaryDirectory(prefix="shortlist-") as scratch:
        dataset, report = read_dataset(
            [_file(log, Path(scratch, f"events-{number}")) for number, log in enumerate(logs)],
            None if items is None else _file(items, Path(scratch, "items")),
            None if users is None else _file(users, Path(scratch, "users")),
            options,
            known,
        )
    report.advice.extend(_advice_on_serving(report, config))
    return dataset, report


def _known(home: Path, config: Config, options: ReadOptions) -> tuple[Known, ReadOptions]:
    """What the home already knows, and the options with its list-like text fields kept as text."""
    store, snapshot = open_store(home), take_snapshot(home, with_history=False)
    if not (store.promoted() or snapshot.position):
        return Known(config.events), options
    from shortlist.build.merge import known_types  # These load the search libraries.
    from shortlist.release import live_release

    live = live_release(store)
    types = known_types(live, snapshot)
    columns = [*live.items.columns.items(), *live.users.columns.items()] if live else []
    texts = [
        (name, column.dictionary) for name, column in columns if pa.types.is_dictionary(column.type)
    ]
    barred = {
        name for name, values in texts if pc.any(pc.match_substring_regex(values, _LIST)).as_py()
    }
    for item in snapshot.items:
        written = item.fields.items()
        barred |= {
            name for name, field in written if field.kind == "text" and "|" in (field.value or "")
        }
    known = Known(
        config.events, types["items"], types["users"], [item.id for item in snapshot.items]
    )
    return known, replace(options, text_cols=(*options.text_cols, *barred))


def _advice_on_serving(report: ReadReport, config: Config) -> Iterator[str]:
    offers_repeats = config.defaults.exclude_seen not in (None, True) or any(
        settings.intent == "again" for settings in (config.defaults, *config.scenarios.values())
    )
    if report.repeat_share >= MANY_REPEATS and not offers_repeats:
        yield (
            "Users often come back to an item, but answers leave out what a user has seen. To "
            'offer repeat purchases, send "intent": "again" with a request.'
        )


def _file(given: object, copy: Path) -> str:
    if isinstance(given, str | PathLike):
        return fspath(given)
    try:
        table = pa.table(given)
        names = [name for name in table.column_names if not name.startswith(_UNNAMED_INDEX)]
        pyarrow.parquet.write_table(table.select(names), copy)
    except (pa.ArrowException, TypeError, ValueError, KeyError) as error:
        raise InputError(
            f"The {copy.name.partition('-')[0]} cannot be read as a table: {error}. "
            "Pass a path, or a data frame whose columns each have one name and one type."
        ) from None
    return str(copy)

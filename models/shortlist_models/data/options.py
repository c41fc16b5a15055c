"""The options for reading files. This imports nothing heavy, so `--help` stays quick."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Self

from shortlist_index.errors import InputError

_POSITIVE_PERCENT = 70


@dataclass(frozen=True)
class RatingScale:
    """What ratings mean in a home. They run from 0 to `top`."""

    top: float = 5.0
    min_positive: float = 3.5
    zero_is_unrated: bool = False

    @classmethod
    def of(cls, top: float, min_positive: float | None, zero_is_unrated: bool = False) -> Self:
        if min_positive is None:
            min_positive = top * _POSITIVE_PERCENT / 100
        if not 0 <= min_positive <= top:
            raise InputError(
                f"--min-rating {min_positive:g} is off the rating scale, which runs from 0 to "
                f"{top:g}. Change it, or set the top with --max-rating."
            )
        return cls(top, min_positive, zero_is_unrated)


@dataclass(frozen=True)
class ReadOptions:
    """How to read the files. Each field is the command-line option of the same name.

    A column left at None is recognised by its name; "" says that the log has no such column.
    """

    user_col: str | None = None
    item_col: str | None = None
    time_col: str | None = None
    type_col: str | None = None
    weight_col: str | None = None
    session_col: str | None = None
    position_col: str | None = None
    propensity_col: str | None = None
    where: str | None = None
    item_fields: tuple[str, ...] | None = None
    """By default, the log's columns that mostly follow the item, if there is no items file."""
    context_cols: tuple[str, ...] = ()
    time_format: str | None = None
    """A strptime pattern, or the unit of numeric times: s, ms, us, ns or excel."""
    item_id_col: str | None = None
    """The id column of the items file."""
    user_id_col: str | None = None
    """The id column of the users file."""
    decimal: str | None = None
    """The decimal mark, "." or ",", for numbers such as 1,234 that could have either."""
    text_cols: tuple[str, ...] = ()
    """Columns that are text, whatever their values look like."""
    event_id_col: str | None = None
    field_types: Mapping[str, str] = field(default_factory=dict)
    """By field: text, number, boolean, time, list or vector. It replaces the field's type."""
    rating_col: str | None = None
    min_rating: float | None = None
    """The lowest rating that shows interest. By default, 70% of the top."""
    max_rating: float | None = None
    """The top of the scale. By default 5, 10 or 100, whichever fits."""
    quantity_col: str | None = None
    value_col: str | None = None
    """The money of a whole line. Like `rating_col`, it is a column or an SQL expression."""
    status_col: str | None = None
    no_header: bool = False
    """The columns are then numbered from 1."""
    delimiter: str | None = None
    quote: str | None = None
    """By default a double quote. With "", quotes are plain text."""
    escape: str | None = None
    sql: str | None = None
    """The query for a log that is a database URL."""
    items_sql: str | None = None
    """It and `users_sql` go to the log's database, unless the items or users name their own."""
    users_sql: str | None = None
    vector_cols: tuple[str, ...] = ()
    """Columns of embeddings. A list of 16 floats or more is one without being named."""

    def __post_init__(self) -> None:
        for option, mark in (("--quote", self.quote), ("--escape", self.escape)):
            if mark and (
                len(mark.encode()) > 1 or mark.isspace() or mark in f",;|{self.delimiter or ''}"
            ):
                raise InputError(
                    f"{option} takes one character that is no delimiter, not {mark!r}."
                )
        if self.delimiter and (len(self.delimiter.encode()) > 4 or {*self.delimiter} & {*'"\r\n'}):
            raise InputError(
                f"--delimiter takes up to 4 bytes, and no quote, not {self.delimiter!r}."
            )
        if self.max_rating is not None and not 0 < self.max_rating < inf:
            raise InputError(f"--max-rating takes a number above 0, not {self.max_rating:g}.")

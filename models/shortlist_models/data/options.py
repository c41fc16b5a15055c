"""The options for reading files. This imports nothing heavy, so `--help` stays quick."""

from collections.abc import Mapping
from dataclasses import dataclass, field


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
    item_fields: tuple[str, ...] = ()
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
    """By field: text, number, boolean, time or list. It changes the type that the field had."""

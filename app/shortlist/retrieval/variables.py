"""A filter's variables. `$seed` and `$user` stand for a field of the last seed or of the user."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from shortlist.state.items import Items
from shortlist.state.users import User, Users
from shortlist_index.catalogue.filters import Variable


def value_of(
    items: Items, users: Users, seeds: Sequence[str | int], user: User, variable: Variable
) -> Any:
    """The value as a filter would spell it, or None if it is missing."""
    if variable.owner == "$user" and variable.field == "id":
        return user.id
    if variable.owner == "$user":
        value = users.value(user.row, user.written, variable.field)
    elif seeds and len(rows := items.ids.known_rows([str(seeds[-1])])):
        value = items.attributes.take(variable.field, rows)[0].as_py()
    else:
        return None
    return value.isoformat() if isinstance(value, datetime) else value

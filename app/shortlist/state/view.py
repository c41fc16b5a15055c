"""A View: everything that one batch of requests reads."""

from collections.abc import Sequence

import numpy as np

from shortlist.release import Release
from shortlist.state.items import Items
from shortlist.state.users import Users
from shortlist_index.arrays import Floats, Rows
from shortlist_models.runtime.feeds import Person, Scalar


class View:
    """It also gives the user tower its look-ups, as `shortlist_models.runtime.feeds.Tables`."""

    def __init__(self, release: Release) -> None:
        self.release = release
        self.items = Items(release)
        self.users = Users(release)

    def item_vectors(self, rows: Rows) -> Floats:
        return self.items.vectors(rows)

    def item_ids(self, rows: Rows) -> list[str | None]:
        known = iter(self.items.ids.ids(rows[rows >= 0].tolist()))
        return [next(known) if row >= 0 else None for row in rows.tolist()]

    def item_lines(self, rows: Rows) -> Rows:
        return np.where(rows >= 0, self.release.item_lines[rows], -1)

    def user_lines(self, rows: Rows) -> Rows:
        return np.where(rows < self.release.about.listed_users, rows, -1)

    def user_values(self, people: Sequence[Person], name: str) -> list[Scalar | None]:
        column = self.users.catalogue.column(name)
        return [column[it.user_row].as_py() if it.user_row >= 0 else None for it in people]

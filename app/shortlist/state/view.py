"""A View: everything that one batch of requests reads."""

from collections.abc import Sequence

import numpy as np

from shortlist.config import Config
from shortlist.device.lane import Device, DeviceRelease, TowerPlace
from shortlist.release import Release
from shortlist.schema import Placement
from shortlist.state.items import Items
from shortlist.state.users import Users
from shortlist_index.arrays import Floats, Rows
from shortlist_models.runtime.feeds import Person, Scalar, Visitor
from shortlist_models.runtime.user_tower import OnnxTower

_TYPICAL_BATCH = 16


class View:
    """It also gives the user tower its look-ups, as `shortlist_models.runtime.feeds.Tables`."""

    def __init__(self, release: Release, config: Config, device: Device | None = None) -> None:
        """With no device, everything runs on the CPU."""
        self.release, self.config = release, config
        on_device = device(release.folder) if device else None
        self.items = Items(release, on_device)
        self.users = Users(release, config.events)
        self.placement = Placement("cpu", "cpu")
        if on_device:
            self.placement = self._place(on_device)

    def _place(self, on_device: DeviceRelease) -> Placement:
        method = "exact" if on_device.exact else "ivf-sq"
        tower, place = self.release.tower, TowerPlace("cpu", "This release has no ONNX tower.")
        if isinstance(tower, OnnxTower):
            typical = [Visitor(np.zeros(tower.history_length, np.int32))] * _TYPICAL_BATCH
            place = on_device.place_tower(*tower.call_for(typical, self))
            if place.device != "cpu":
                tower.run_on(on_device)
        return Placement(place.device, on_device.name, method, place.reason)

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

"""A View: one release, plus the journal after it. Nothing else combines the two."""

from collections.abc import Collection, Sequence

import numpy as np

from shortlist.config import Config
from shortlist.device.lane import Device, DeviceRelease, TowerPlace
from shortlist.journal.fields import ReleaseSchema
from shortlist.journal.reading import Question, Update
from shortlist.release import Release
from shortlist.reports import Placement
from shortlist.state.items import Items
from shortlist.state.showings import LiveShowings
from shortlist.state.trends import Trends
from shortlist.state.users import Users
from shortlist_index.arrays import Floats, Rows
from shortlist_models.meanings import PRESET_TYPES
from shortlist_models.runtime.feeds import Person, Scalar, Visitor
from shortlist_models.runtime.user_tower import OnnxTower

_TYPICAL_BATCH = 16


class View:
    """For one thread at a time. It is also the user tower's `Tables`."""

    def __init__(
        self,
        release: Release,
        config: Config,
        device: Device | None = None,
        journal_identity: str | None = None,
    ) -> None:
        """With no device, everything runs on the CPU."""
        self.release, self.config = release, config
        self.beside: dict[str, View] = {}
        """By id, the Views of the other releases that experiments serve."""
        self.absorbed = release.about.lineage.absorbed_of(journal_identity)
        """The position up to which the release holds this journal."""
        self.position = self.absorbed
        event_types = PRESET_TYPES | {*release.about.event_types, *config.events}
        self.schema = ReleaseSchema(self.absorbed, release.field_types, event_types)
        on_device = device(release.folder) if device else None
        self.items = Items(release, on_device)
        self.users = Users(release, self.absorbed, self.items.ids, config.events)
        self.trends = Trends(release, config.events)
        self.showings: LiveShowings | None = None
        if config.explores():
            self.showings = LiveShowings(release, self.items, config.events)
        self.placement = self._place(on_device) if on_device else Placement("cpu", "cpu")

    def question(self, user_ids: Collection[str]) -> Question:
        """What to ask the journal before a batch with these users."""
        self.users.tails.begin()
        return Question(self.absorbed, self.position, user_ids, self.users.tails.known_of)

    def absorb(self, update: Update) -> set[str]:
        """Returns the users who must wait for another batch, as their events come in slices."""
        if update.head.position > self.position:
            if update.items:
                self.items.absorb(update.items, self.absorbed)
            self.trends.absorb(update, self.position, self.items.ids)
            if self.showings:
                self.showings.absorb(update.recent)
            self.position = update.head.position
        return self.users.absorb(update)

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
        return self.items.vectors.take(rows)

    def item_ids(self, rows: Rows) -> list[str | None]:
        known = iter(self.items.ids.ids(rows[rows >= 0].tolist()))
        return [next(known) if row >= 0 else None for row in rows.tolist()]

    def item_lines(self, rows: Rows) -> Rows:
        lines = self.release.item_lines.take(rows, mode="clip")
        is_released = (rows >= 0) & (rows < len(self.release.item_lines))
        return np.where(is_released & (lines < self.release.about.lineage.listed_items), lines, -1)

    def user_lines(self, rows: Rows) -> Rows:
        return np.where(rows < self.release.about.listed_users, rows, -1)

    def user_values(self, people: Sequence[Person], name: str) -> list[Scalar | None]:
        return [self.users.value(it.user_row, it.written, name) for it in people]

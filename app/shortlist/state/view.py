"""A View: one release, plus the journal after it. Nothing else combines the two."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from shortlist.api.reports import Placement
from shortlist.config import Config
from shortlist.gpu.device import Device, Failover
from shortlist.journal.changes import LONG_HISTORY, Changes, JournalPosition
from shortlist.journal.fields import ReleaseSchema
from shortlist.journal.journal import Journal
from shortlist.release import Release
from shortlist.state.impressions import LiveImpressionCounts
from shortlist.state.items import Items
from shortlist.state.trends import Trends
from shortlist.state.users import Users
from shortlist_index.arrays import Floats, Rows
from shortlist_index.errors import DeviceError
from shortlist_models.data.event_weights import PRESET_TYPES
from shortlist_models.onnx.feeds import TOWER_FILE, Scalar, UserState
from shortlist_models.onnx.user_tower import MeanTower, OnnxTower, UserTower
from shortlist_models.ranker.model import RANKER_FILE, Ranker

_TYPICAL_BATCH = 16


class View:
    """A release as it is served: with the later writes, and its own sessions of the models.

    It is for one thread at a time. It is also the `Tables` that those models' inputs are fed from.
    """

    def __init__(
        self,
        release: Release,
        config: Config,
        device: Device | None = None,
        journal_identity: str | None = None,
    ) -> None:
        """With no device, everything runs on the CPU."""
        folder, metadata = release.folder, release.metadata
        self.release, self.config = release, config
        self.absorbed = metadata.lineage.absorbed_of(journal_identity)
        """The position up to which the release holds this journal."""
        self.position = self.absorbed
        self._counted: int | None = None
        self._sampled = self.absorbed
        event_types = PRESET_TYPES | {*metadata.event_types, *config.events}
        self.schema = ReleaseSchema(
            self.absorbed, release.field_types, event_types, metadata.rating_scale
        )

        self._gpu = Failover(device, folder) if device else None
        self.items = Items(release, self._gpu)
        self.users = Users(release, journal_identity, self.items.ids, config.events)
        self.trends = Trends(release, config.events)
        self.impressions: LiveImpressionCounts | None = None
        if config.explores():
            self.impressions = LiveImpressionCounts(release, self.items, config.events)

        self.tower: UserTower = MeanTower()
        if metadata.tower:
            self.tower = OnnxTower(folder / TOWER_FILE, metadata.tower)
        self.ranker = Ranker(folder / RANKER_FILE, metadata.ranker) if metadata.ranker else None
        if self._gpu and isinstance(self.tower, OnnxTower):
            trial = self.tower.call_for(self._typical_batch(), self)
            self.tower.run_through(partial(self._gpu.place_tower, *trial))

    @property
    def placement(self) -> Placement:
        return self._gpu.placement() if self._gpu else Placement("cpu", "cpu")

    def require_gpu(self) -> None:
        """Raise DeviceError if the CPU has had to take over the search."""
        if reason := self.placement.fallback_reason:
            raise DeviceError(reason)

    def update(self, journal: Journal, user_ids: Collection[str] = ()) -> set[str]:
        """Read what has been written since the last call, and these users' own events.

        Returns the users who need another call, since a long history comes in slices.
        """
        self.items.collect_encoded()
        is_current = journal.is_at(self.position) and self._counted == self.position
        unread = self.users.begin_batch(user_ids, is_current)
        if is_current and not unread:
            return set()
        applied_for = self.users.recent_events.applied_for
        position = JournalPosition(self.absorbed, self.position, self._counted, unread, applied_for)
        return self._apply(journal.changes_since(position), unread)

    def catch_up(self, journal: Journal, user_ids: Collection[str] = ()) -> None:
        """As `update`, however many reads that takes."""
        while self.update(journal, user_ids):
            pass

    def long_histories(self, journal: Journal) -> list[str]:
        """The users to read ahead of their requests. It looks again only after many more events."""
        if self.position - self._sampled < LONG_HISTORY:
            return []
        self._sampled = self.position
        return journal.long_histories(self.absorbed, self.position)

    def _apply(self, changes: Changes, user_ids: Collection[str]) -> set[str]:
        counted = self.position if self._counted is None else self._counted
        if changes.head.position > counted:
            if changes.items:
                self.items.apply(changes.items, self.absorbed)
            self.trends.apply(changes, counted, self.items.ids)
            if self.impressions:
                self.impressions.apply(changes.recent)
            self.users.recent_events.note_written(changes, counted)
            self.position, counted = changes.head.position, changes.counted
        self._counted = counted
        return self.users.apply(changes, user_ids)

    def _typical_batch(self) -> list[UserState]:
        """Full histories of various items, on which to check and time the tower."""
        rows = np.arange(_TYPICAL_BATCH * self.tower.history_length, dtype=np.int32)
        histories = rows.reshape(_TYPICAL_BATCH, -1) % max(len(self.release.vectors), 1)
        return [UserState(own, weights=np.ones(len(own), np.float32)) for own in histories]

    def item_vectors(self, rows: Rows) -> Floats:
        return self.items.vectors.take(rows)

    def item_ids(self, rows: Rows) -> list[str | None]:
        known = iter(self.items.ids.ids(rows[rows >= 0].tolist()))
        return [next(known) if row >= 0 else None for row in rows.tolist()]

    def item_lines(self, rows: Rows) -> Rows:
        lines = self.release.item_lines.take(rows, mode="clip")
        is_released = (rows >= 0) & (rows < len(self.release.item_lines))
        return np.where(
            is_released & (lines < self.release.metadata.lineage.listed_items), lines, -1
        )

    def user_lines(self, rows: Rows) -> Rows:
        return np.where(rows < self.release.metadata.listed_users, rows, -1)

    def user_values(self, users: Sequence[UserState], name: str) -> list[Scalar | None]:
        return [self.users.value(user.row, user.written, name) for user in users]

"""Opening a View of the live release, at the start and whenever it or the config changes."""

from collections.abc import Hashable
from contextlib import closing
from pathlib import Path

from shortlist.config import CONFIG_FILE, Config, read_config
from shortlist.device.lane import Device
from shortlist.engine.answering import Job, answer, catch_up
from shortlist.journal.opening import Journal
from shortlist.journal.writer import Writer
from shortlist.release import Release
from shortlist.retrieval.pipeline import Stopwatch
from shortlist.retrieval.query import decode
from shortlist.schema import Request
from shortlist.state.view import View
from shortlist_index.errors import InputError, ShortlistError
from shortlist_index.store.releases import ReleaseStore


class Follower:
    def __init__(self, home: Path, device: Device | None) -> None:
        self._home, self._device, self._store = home, device, ReleaseStore(home)
        self._seen = self._stamp()
        self.error: str | None = None
        """Why the View is behind the home folder, if it is."""

    def first(self) -> View:
        release = Release.open(self._store.live_folder())
        return self._open(release, read_config(self._home))

    def next(self, current: View) -> View | None:
        """A warm View to swap in, if anything has changed. What fails to load is left as it was."""
        if self._seen == (stamp := self._stamp()):
            return None
        self._seen, release, config, errors = stamp, current.release, current.config, []
        try:
            if (folder := self._store.live_folder()) != release.folder:
                release = Release.open(folder)
        except (ShortlistError, OSError) as error:
            errors.append(str(error))
        try:
            config = read_config(self._home)
        except (InputError, OSError) as error:
            errors.append(str(error))
        view = None
        # A bad edit must not hold back a good release.
        for choice in (config, current.config):
            if view is None and (release is not current.release or choice != current.config):
                try:
                    view = self._open(release, choice)
                except ShortlistError as error:
                    errors.append(str(error))
        self.error = " ".join(dict.fromkeys(errors)) or None
        return view

    def _stamp(self) -> Hashable:
        config = self._home / CONFIG_FILE
        return *self._store.promoted()[:1], config.exists() and config.read_bytes()

    def _open(self, release: Release, config: Config) -> View:
        journal = Journal(self._home)
        with closing(journal.db):
            view = View(release, config, self._device, journal.identity)
            if journal.head().position < view.absorbed:  # It was restored from an older backup.
                Writer(journal).write(lambda it: it.skip_to(view.absorbed))
            catch_up(view, journal)
            _check_config(view, self._home)
            _warm_up(view, journal)
        return view


def _check_config(view: View, home: Path) -> None:
    """An empty release has no fields yet for a filter to name."""
    try:
        if view.release.about.origin != "empty":
            decode(view, Request())
    except InputError as error:
        raise InputError(
            f"{home / CONFIG_FILE}: `defaults` does not suit release {view.release.id}. {error}"
        ) from None


def _warm_up(view: View, journal: Journal) -> None:
    """Take each path once, since libraries set much up on first use."""
    items, users = ([*ids.ids(range(min(len(ids), 1)))] for ids in (view.items.ids, view.users.ids))
    fields = [*view.items.attributes.fields]
    has_fields = {"$or": [{name: {"$exists": True}} for name in fields]}
    requests = [
        Request(user=users[0] if users else "-", history=[*items], fields=fields, explain=True),
        Request(seed=[*items], filter=has_fields | {"id": {"$nin": items}}),
        Request(sources=["related"], filter={"id": {"$in": items}}),
    ]
    answer(view, journal, [Job(it, 0) for it in requests], 0, Stopwatch())

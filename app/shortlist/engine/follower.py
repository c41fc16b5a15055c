"""Opening a View of the live release, at the start and whenever it or the config changes."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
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
from shortlist_index.errors import InputError, ReleaseError, ShortlistError, UnavailableError
from shortlist_index.store.opening import open_store

_RETRY_SECONDS = 5


class Follower:
    def __init__(self, home: Path, device: Device | None) -> None:
        self._home, self._device, self._store = home, device, open_store(home)
        self._seen, self._retry_at = self._stamp(), math.inf
        self._field_count = 0
        self.error: str | None = None
        """Why the View is behind the home folder, if it is."""

    def first(self) -> View:
        release = Release.open(self._store.live_folder())
        return self._open(release, read_config(self._home), [])

    def next(self, current: View) -> View | None:
        """A warm View to swap in, if anything has changed. What fails to load is left as it was."""
        stamp = self._stamp()
        # A config that was refused for naming an unknown field may suit once an item has it.
        field_count = len(current.items.attributes.fields)
        may_suit_now = self.error is not None and field_count != self._field_count
        if stamp == self._seen and not may_suit_now and time.monotonic() < self._retry_at:
            return None
        self._field_count = field_count
        self._seen, release, config = stamp, current.release, current.config
        held = [it.release for it in (current, *current.beside.values())]
        errors: dict[str, bool] = {}
        with _noting(errors):
            if (folder := self._store.live_folder()) != release.folder:
                release = _opened(folder, held)
        with _noting(errors):
            config = read_config(self._home)
        view = None
        # A bad edit must not hold back a good release.
        for choice in (config, current.config):
            if view is None and (release is not current.release or choice != current.config):
                with _noting(errors):
                    view = self._open(release, choice, held)
        self.error = " ".join(errors) or None
        self._retry_at = time.monotonic() + _RETRY_SECONDS if any(errors.values()) else math.inf
        return view

    def _stamp(self) -> object:
        """Promoting a release again, once it has been repaired, counts as a change."""
        config = self._home / CONFIG_FILE
        return self._store.revision(), config.exists() and config.read_bytes()

    def _open(self, release: Release, config: Config, held: Sequence[Release]) -> View:
        """With a View beside it of each other release that a variant names."""
        journal = Journal(self._home)
        with closing(journal.db):
            view = self._caught_up(release, config, journal)
            for key, variant in config.variants().items():
                name = variant.release or release.id
                if name != release.id and name not in view.beside:
                    other = self._variant_release(key, name, held)
                    view.beside[name] = self._caught_up(other, config.for_variants(), journal)
            if why := misfit(config, view):
                raise InputError(f"{self._home / CONFIG_FILE}: {why}")
            for it in (*view.beside.values(), view):
                _warm_up(it, journal)
        return view

    def _caught_up(self, release: Release, config: Config, journal: Journal) -> View:
        view = View(release, config, self._device, journal.identity)
        if journal.head().position < view.absorbed:  # It was restored from an older backup.
            Writer(journal).write(lambda it: it.skip_to(view.absorbed))
        catch_up(view, journal)
        return view

    def _variant_release(self, key: str, name: str, held: Sequence[Release]) -> Release:
        try:
            return _opened(self._store.folder(name), held)
        except ReleaseError as error:  # It may still be building, so this is tried again.
            raise UnavailableError(
                f"{self._home / CONFIG_FILE}: `{key}.release`: {error}"
            ) from None


def misfit(config: Config, view: View) -> str | None:
    """Why the config cannot be served from this View and those beside it, if it cannot."""
    tables = [("defaults", config.defaults, view)]
    tables += [(f"scenarios.{name}", it, view) for name, it in config.scenarios.items()]
    views = {view.release.id: view} | view.beside
    tables += [
        (key, it.recipe, views[name])
        for key, it in config.variants().items()
        if (name := it.release or view.release.id) in views
    ]
    for key, recipe, own in tables:
        try:
            if own.release.about.origin != "empty":  # It has no fields yet for a filter to name.
                decode(own, recipe)
        except InputError as error:
            return f"`{key}` does not suit release {own.release.id}. {error}"
    return None


def _opened(folder: Path, held: Sequence[Release]) -> Release:
    return next((it for it in held if it.folder == folder), None) or Release.open(folder)


@contextmanager
def _noting(errors: dict[str, bool]) -> Iterator[None]:
    """Each message, and whether its cause may pass. A kept exception would keep the old View."""
    try:
        yield
    except Exception as error:  # Whatever a library raises, the old View must go on serving.
        message = str(error) if isinstance(error, ShortlistError) else f"Loading failed: {error!r}."
        errors[message] = isinstance(error, UnavailableError | OSError | MemoryError)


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

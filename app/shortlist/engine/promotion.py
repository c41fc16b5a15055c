"""Promotion and rollback, with the check that a release can be served before it goes live."""

from contextlib import suppress
from pathlib import Path

from shortlist.config import CONFIG_FILE, Config, read_config
from shortlist.engine.executor import Executor
from shortlist.engine.watcher import config_mismatch
from shortlist.journal.journal import Journal
from shortlist.journal.location import journal_exists
from shortlist.release import Release
from shortlist.retrieval.pipeline import Pipeline
from shortlist.state.view import View
from shortlist_index.errors import InputError, ReleaseError
from shortlist_index.store.releases import ReleaseStore


def promote(store: ReleaseStore, release_id: str) -> None:
    """Make a release live, or raise ReleaseError if it cannot be served. Quality is not judged."""
    store.verify(release_id)
    with store.using_reserve():
        _require_servable(store, release_id)
        store.promote(release_id)


def rollback(store: ReleaseStore, expected: str | None = None) -> str:
    """Return to the previous release, if it can be served, and give its id."""
    previous = store.previous(expected)
    store.verify(previous)
    with store.using_reserve():
        _require_servable(store, previous)
        return store.rollback(previous)


def why_unservable(store: ReleaseStore, release: Release) -> str | None:
    """Why a release cannot be served with the home's config and latest writes, or None."""
    config = read_config(store.home)
    view = _view(store.home, release, config)
    try:
        why = config_mismatch(Executor(Pipeline(view), {}))
    except InputError as error:  # One of the user's sources cannot be loaded.
        why = f"for release {release.id}: {error}"
    if not why:
        return None
    try:
        live = _view(store.home, Release.open(store.live_folder()), config)
    except ReleaseError:
        return f"In {CONFIG_FILE}, {why}"
    with suppress(InputError):
        if not config_mismatch(Executor(Pipeline(live), {})):
            return f"In {CONFIG_FILE}, {why}"
    # The config does not suit the live release either, and a bad edit must not block a release.
    # Servers keep their last good config, so the release must keep the fields that it may name.
    fields = view.items.attributes.fields
    for name, kind in live.items.attributes.fields.items():
        if fields.get(name) != kind and config.mentions(name):
            return (
                f"Release {release.id} lacks the {kind} field {name!r}, which {CONFIG_FILE} names."
            )
    return None


def _require_servable(store: ReleaseStore, release_id: str) -> None:
    if why := why_unservable(store, Release.open(store.folder(release_id))):
        raise ReleaseError(f"Release {release_id} cannot be served, so it is not live. {why}")


def _view(home: Path, release: Release, config: Config) -> View:
    if not journal_exists(home):
        return View(release, config)
    with Journal(home) as journal:
        view = View(release, config, journal_identity=journal.identity)
        view.catch_up(journal)
    return view

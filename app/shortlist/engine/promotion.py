"""Only a release that can be served goes live, whether by a build, a promotion or a rollback."""

from contextlib import closing
from pathlib import Path

from shortlist.config import CONFIG_FILE, Config, read_config
from shortlist.engine.answering import catch_up
from shortlist.engine.follower import misfit
from shortlist.journal.opening import Journal
from shortlist.release import Release
from shortlist.state.view import View
from shortlist_index.errors import ReleaseError
from shortlist_index.store.releases import ReleaseStore


def promote(store: ReleaseStore, release_id: str) -> None:
    """Raises ReleaseError unless it can be served. Its data and quality are not judged."""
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
    """By the home's config, and with all that has been written since the release was built."""
    config = read_config(store.home)
    view = _view(store.home, release, config)
    if not (why := misfit(config, view)):
        return None
    try:
        live = _view(store.home, Release.open(store.live_folder()), config)
    except ReleaseError:
        return f"In {CONFIG_FILE}, {why}"
    if not misfit(config, live):
        return f"In {CONFIG_FILE}, {why}"
    # A bad edit must not block a release. Servers keep their last good config meanwhile, and
    # that needs the fields that the file names and the live release has.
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
    if not Journal.exists(home):
        return View(release, config)
    journal = Journal(home)
    with closing(journal.db):
        view = View(release, config, journal_identity=journal.identity)
        catch_up(view, journal)
    return view

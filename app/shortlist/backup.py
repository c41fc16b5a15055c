"""A backup: a copy of a home's config, releases and journal that is itself a home."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from shortlist.config import CONFIG_FILE
from shortlist.journal.transfer import back_up_journal
from shortlist_index.errors import InputError, ReleaseError
from shortlist_index.store.disk import Hold, move_durably
from shortlist_index.store.location import open_store
from shortlist_index.store.releases import ReleaseStore


def back_up(home: Path, folder: Path) -> list[str]:
    """The folder appears whole or not at all. Returns the ids of the releases in it."""
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Name a new folder for each backup.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        draft = ReleaseStore(Path(scratch, "home"))
        # The releases go first, so that the journal is at least as new as any of them.
        holds = _copy_releases(open_store(home), draft)
        if (home / CONFIG_FILE).exists():
            shutil.copy2(home / CONFIG_FILE, draft.home)
        for file in _source_files(home):
            (draft.home / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(home / file, draft.home / file)
        back_up_journal(home, draft.home)
        shutil.copymode(home, draft.home)
        move_durably(draft.home, folder)
    return [*holds]


def _source_files(home: Path) -> list[Path]:
    """The Python files of the home, which shortlist.toml may name."""
    return [file.relative_to(home) for file in home.rglob("*.py") if ".venv" not in file.parts]


def _copy_releases(store: ReleaseStore, copy: ReleaseStore) -> dict[str, Hold]:
    """While a release is held, `prune` keeps it, and every event that it lacks."""
    store.live_folder()
    promoted, holds = store.promoted(), {}
    for release_id in store.ids():
        try:
            holds[release_id] = Hold(source := store.folder(release_id))
            shutil.copytree(source, copy.root / release_id)
            copy.verify(release_id)
        except (ReleaseError, FileNotFoundError):  # It was pruned just now, or is damaged.
            if release_id == promoted[0]:
                raise
            holds.pop(release_id, None)
            shutil.rmtree(copy.root / release_id, ignore_errors=True)
    for release_id in reversed(promoted):
        if release_id in holds:
            copy.promote(release_id)
    return holds

"""The release watcher: it opens the live release, and again when it or the config changes."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from shortlist.api.schema import DEFAULT_BUDGET_MS, Request
from shortlist.config import CONFIG_FILE, Config, read_config
from shortlist.engine.executor import Executor, Job
from shortlist.gpu.device import Device
from shortlist.journal.journal import Journal
from shortlist.release import Release
from shortlist.retrieval.pipeline import Pipeline, Stopwatch
from shortlist.state.view import View
from shortlist_index.errors import InputError, ReleaseError, ShortlistError, UnavailableError
from shortlist_index.store.location import open_store

_RETRY_SECONDS = 5


class ReleaseWatcher:
    """The loader of new releases and configs. It prepares a warm Executor to swap in."""

    def __init__(self, home: Path, device: Device | None) -> None:
        self._home, self._device, self._store = home, device, open_store(home)
        self._seen, self._retry_at = self._revision(), math.inf
        self._field_count = 0
        self.live = ""
        """The id of the live release, which may not have been loaded."""
        self.error: str | None = None
        """Why what is served is behind the home folder, if it is."""

    def first(self) -> Executor:
        release = Release.open(self._store.live_folder())
        self.live = release.id
        executor = self._open(release, read_config(self._home), [])
        # Later Views read long histories in the background, since a rollback must not wait.
        with Journal(self._home) as journal:
            executor.view.catch_up(journal, executor.view.long_histories(journal))
        return executor

    def next(self, current: Executor) -> Executor | None:
        """A new Executor, or None if nothing has changed. A part that fails to load stays as is."""
        revision, view = self._revision(), current.view
        # A config that was refused for naming an unknown field may suit once an item has it.
        field_count = len(view.items.attributes.fields)
        may_suit_now = self.error is not None and field_count != self._field_count
        if revision == self._seen and not may_suit_now and time.monotonic() < self._retry_at:
            return None
        self._seen, self._field_count = revision, field_count
        release, config = view.release, view.config
        loaded = [release, *(variant.view.release for variant in current.variants.values())]
        errors: dict[str, bool] = {}
        with _collecting(errors):
            self.live = next(iter(self._store.promoted()), self.live)
            release = _opened(self._store.live_folder(), loaded)
        with _collecting(errors):
            config = read_config(self._home)
        executor = None
        # A bad edit must not hold back a good release.
        for choice in (config, view.config):
            if executor is None and (release is not view.release or choice != view.config):
                with _collecting(errors):
                    executor = self._open(release, choice, loaded)
        self.error = " ".join(errors) or None
        self._retry_at = time.monotonic() + _RETRY_SECONDS if any(errors.values()) else math.inf
        return executor

    def _revision(self) -> object:
        """Promoting a release again, once it has been repaired, counts as a change."""
        config = self._home / CONFIG_FILE
        return self._store.revision(), config.exists() and config.read_bytes()

    def _open(self, release: Release, config: Config, loaded: Sequence[Release]) -> Executor:
        with Journal(self._home) as journal:
            pipeline, variants = self._pipeline(release, config, journal), dict[str, Pipeline]()
            for key, variant in config.variants().items():
                name = variant.release or release.id
                if name != release.id and name not in variants:
                    other = self._variant_release(key, name, loaded)
                    variants[name] = self._pipeline(other, config.for_variants(), journal)
            executor = Executor(pipeline, variants)
            if why := config_mismatch(executor):
                raise InputError(f"{self._home / CONFIG_FILE}: {why}")
            for opened in (*variants.values(), pipeline):
                _warm_up(opened, journal)
        return executor

    def _pipeline(self, release: Release, config: Config, journal: Journal) -> Pipeline:
        view = View(release, config, self._device, journal.identity)
        journal.skip_to(view.absorbed)
        view.catch_up(journal)
        return Pipeline(view)

    def _variant_release(self, key: str, name: str, loaded: Sequence[Release]) -> Release:
        try:
            return _opened(self._store.folder(name), loaded)
        except ReleaseError as error:  # It may still be building, so this is tried again.
            raise UnavailableError(
                f"{self._home / CONFIG_FILE}: `{key}.release`: {error}"
            ) from None


def config_mismatch(executor: Executor) -> str | None:
    """Why the executor's config does not suit its releases, or None if it does."""
    live, config = executor.pipeline, executor.view.config
    tables = [("defaults", config.defaults, live)]
    tables += [(f"scenarios.{name}", request, live) for name, request in config.scenarios.items()]
    pipelines: dict[str | None, Pipeline] = {None: live, live.view.release.id: live}
    pipelines.update(executor.variants.items())
    tables += [
        (key, variant.request, pipelines[variant.release])
        for key, variant in config.variants().items()
        if variant.release in pipelines
    ]
    for key, request, pipeline in tables:
        release = pipeline.view.release
        try:
            if release.metadata.origin != "empty":  # It has no fields yet for a filter to name.
                pipeline.decoder.decode(request)
        except InputError as error:
            return f"`{key}` does not suit release {release.id}. {error}"
    return None


def _opened(folder: Path, loaded: Sequence[Release]) -> Release:
    return {release.folder: release for release in loaded}.get(folder) or Release.open(folder)


@contextmanager
def _collecting(errors: dict[str, bool]) -> Iterator[None]:
    """Catch any error, and record its message and whether a retry may succeed.

    The exception itself is dropped, since its traceback would keep the old View in memory.
    """
    try:
        yield
    except Exception as error:  # Whatever a library raises, the old View must go on serving.
        message = str(error) if isinstance(error, ShortlistError) else f"Loading failed: {error!r}."
        errors[message] = isinstance(error, UnavailableError | OSError | MemoryError)


def _warm_up(pipeline: Pipeline, journal: Journal) -> None:
    """Run each kind of request once, since libraries do much of their set-up on first use."""
    view = pipeline.view
    items, users = ([*ids.ids(range(min(len(ids), 1)))] for ids in (view.items.ids, view.users.ids))
    fields = [*view.items.attributes.fields]
    has_fields = {"$or": [{name: {"$exists": True}} for name in fields]}
    requests = [
        Request(user=users[0] if users else "-", history=[*items], fields=fields, explain=True),
        Request(seed=[*items], filter=has_fields | {"id": {"$nin": items}}),
        Request(query="warming up", history=[*items]),
        Request(sources=["related"], filter={"id": {"$in": items}}),
    ]
    jobs = [Job(request, arrived=0) for request in requests]
    Executor(pipeline, {}).answer(journal, jobs, DEFAULT_BUDGET_MS, Stopwatch())

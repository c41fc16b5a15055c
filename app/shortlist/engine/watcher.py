"""The release watcher: it opens the live release, and again when it or the config changes."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from shortlist.api.schema import DEFAULT_BUDGET_MS, Request
from shortlist.config import CONFIG_FILE, Config, read_config
from shortlist.engine.executor import Executor, Job
from shortlist.gpu.executor import Device
from shortlist.journal.journal import Journal
from shortlist.release import Release
from shortlist.retrieval.pipeline import Pipeline, Stopwatch
from shortlist.state.view import View
from shortlist_index.errors import InputError, ReleaseError, ShortlistError, UnavailableError
from shortlist_index.store.location import open_store

_RETRY_SECONDS = 5


class ReleaseWatcher:
    """Prepares a warm Executor for the Engine to swap in."""

    def __init__(self, home: Path, device: Device | None) -> None:
        self._home, self._device, self._store = home, device, open_store(home)
        self._seen, self._retry_at = self._stamp(), math.inf
        self._field_count = 0
        self.error: str | None = None
        """Why what is served is behind the home folder, if it is."""

    def first(self) -> Executor:
        release = Release.open(self._store.live_folder())
        return self._open(release, read_config(self._home), [])

    def next(self, current: Executor) -> Executor | None:
        """None if nothing has changed. What fails to load is left as it was."""
        stamp, view = self._stamp(), current.view
        # A config that was refused for naming an unknown field may suit once an item has it.
        field_count = len(view.items.attributes.fields)
        may_suit_now = self.error is not None and field_count != self._field_count
        if stamp == self._seen and not may_suit_now and time.monotonic() < self._retry_at:
            return None
        self._seen, self._field_count = stamp, field_count
        release, config = view.release, view.config
        held = [release, *(variant.view.release for variant in current.variants.values())]
        errors: dict[str, bool] = {}
        with _noting(errors):
            release = _opened(self._store.live_folder(), held)
        with _noting(errors):
            config = read_config(self._home)
        executor = None
        # A bad edit must not hold back a good release.
        for choice in (config, view.config):
            if executor is None and (release is not view.release or choice != view.config):
                with _noting(errors):
                    executor = self._open(release, choice, held)
        self.error = " ".join(errors) or None
        self._retry_at = time.monotonic() + _RETRY_SECONDS if any(errors.values()) else math.inf
        return executor

    def _stamp(self) -> object:
        """Promoting a release again, once it has been repaired, counts as a change."""
        config = self._home / CONFIG_FILE
        return self._store.revision(), config.exists() and config.read_bytes()

    def _open(self, release: Release, config: Config, held: Sequence[Release]) -> Executor:
        with Journal(self._home) as journal:
            pipeline, variants = self._pipeline(release, config, journal), dict[str, Pipeline]()
            for key, variant in config.variants().items():
                name = variant.release or release.id
                if name != release.id and name not in variants:
                    other = self._variant_release(key, name, held)
                    variants[name] = self._pipeline(other, config.for_variants(), journal)
            executor = Executor(pipeline, variants)
            if why := misfit(executor):
                raise InputError(f"{self._home / CONFIG_FILE}: {why}")
            for each in (*variants.values(), pipeline):
                _warm_up(each, journal)
        return executor

    def _pipeline(self, release: Release, config: Config, journal: Journal) -> Pipeline:
        view = View(release, config, self._device, journal.identity)
        journal.skip_to(view.absorbed)
        view.catch_up(journal)
        return Pipeline(view)

    def _variant_release(self, key: str, name: str, held: Sequence[Release]) -> Release:
        try:
            return _opened(self._store.folder(name), held)
        except ReleaseError as error:  # It may still be building, so this is tried again.
            raise UnavailableError(
                f"{self._home / CONFIG_FILE}: `{key}.release`: {error}"
            ) from None


def misfit(executor: Executor) -> str | None:
    """Why its config cannot be served from its releases, if it cannot."""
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


def _opened(folder: Path, held: Sequence[Release]) -> Release:
    return {release.folder: release for release in held}.get(folder) or Release.open(folder)


@contextmanager
def _noting(errors: dict[str, bool]) -> Iterator[None]:
    """Each message, and whether its cause may pass. A kept exception would keep the old View."""
    try:
        yield
    except Exception as error:  # Whatever a library raises, the old View must go on serving.
        message = str(error) if isinstance(error, ShortlistError) else f"Loading failed: {error!r}."
        errors[message] = isinstance(error, UnavailableError | OSError | MemoryError)


def _warm_up(pipeline: Pipeline, journal: Journal) -> None:
    """Take each path once, since libraries set much up on first use."""
    view = pipeline.view
    items, users = ([*ids.ids(range(min(len(ids), 1)))] for ids in (view.items.ids, view.users.ids))
    fields = [*view.items.attributes.fields]
    has_fields = {"$or": [{name: {"$exists": True}} for name in fields]}
    requests = [
        Request(user=users[0] if users else "-", history=[*items], fields=fields, explain=True),
        Request(seed=[*items], filter=has_fields | {"id": {"$nin": items}}),
        Request(sources=["related"], filter={"id": {"$in": items}}),
    ]
    jobs = [Job(request, arrived=0) for request in requests]
    Executor(pipeline, {}).answer(journal, jobs, DEFAULT_BUDGET_MS, Stopwatch())

"""The builds that a server starts by itself. Each is a subprocess, so no request waits on one."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from shortlist.http.children import REINDEX_WANTED, Settings
from shortlist_index.store.opening import open_store, shared_url

_PAUSE_AFTER_FAILURE_SECONDS = 300


class Upkeep:
    def __init__(self, settings: Settings, shared: Path) -> None:
        self._home, self._wanted = settings.home, shared / REINDEX_WANTED
        self._store = open_store(settings.home)
        self._period = settings.retrain_seconds or float("inf")
        self._next_retrain = time.monotonic() + self._period
        self._next_reindex = 0.0
        self._build: subprocess.Popen[bytes] | None = None

    def tick(self) -> None:
        with suppress(OSError):  # A full or read-only disk must not end the server.
            self._tick()

    def _tick(self) -> None:
        now = time.monotonic()
        if self._build:
            if self._build.poll() is None:
                if not self._store.is_operator_building():
                    return
                self.stop()  # The operator's build needs the memory, and would overtake this one.
                self._store.discard_drafts()
            elif self._build.returncode:
                self._next_reindex = now + _PAUSE_AFTER_FAILURE_SECONDS
            self._build = None
        is_retrain_due = now >= self._next_retrain
        is_reindex_due = now >= self._next_reindex and self._wanted.exists()
        if not (is_retrain_due or is_reindex_due) or self._store.is_operator_building():
            return
        if is_retrain_due:
            self._next_retrain = now + self._period
            self._start("--retrain")
        else:
            release_id = self._wanted.read_text()
            self._wanted.unlink()
            # Replicas that share a store would all build at once, so there it is left to a job.
            if not shared_url() and [release_id] == self._store.promoted()[:1]:
                self._start()

    def stop(self) -> None:
        if self._build:
            self._build.terminate()
            self._build.wait()

    def _start(self, *options: str) -> None:
        command = [sys.executable, "-m", "shortlist", "releases", "upkeep", *options]
        self._build = subprocess.Popen([*command, "--home", self._home], stdout=sys.stderr)

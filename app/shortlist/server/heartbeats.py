"""Heartbeats: each worker says what it serves in a shared file, so that any can speak for all."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
from xxhash import xxh3_64_hexdigest

from shortlist.engine import Engine

STALLED_AFTER_SECONDS = 10


class WorkerState(msgspec.Struct):
    """What one worker serves, and what keeps it from serving something newer."""

    release: str
    live: str
    """The release that was live when it last looked. It may still be loading it."""
    config: str
    """A digest of the settings that are in use."""
    load_error: str | None
    is_stalled: bool = False

    @classmethod
    def of(cls, engine: Engine) -> Self:
        view, watcher = engine.view, engine.watcher
        config = xxh3_64_hexdigest(repr(view.config).encode())
        return cls(view.release.id, watcher.live, config, watcher.error)


_writing = threading.Lock()


def beat(folder: Path, engine: Engine) -> None:
    """Publish this worker's state. It is rewritten only if it has changed."""
    path = folder / f"{os.getpid()}.worker"
    with _writing, suppress(OSError):  # On a full disk, answers go on.
        state = msgspec.json.encode(WorkerState.of(engine))
        if path.exists() and path.read_bytes() == state:
            path.touch()
        else:
            path.with_suffix(".draft").write_bytes(state)
            path.with_suffix(".draft").replace(path)


def worker_states(folder: Path, engine: Engine) -> list[WorkerState]:
    """The state of each running worker of the server that this engine is in."""
    states = {os.getpid(): WorkerState.of(engine)}
    for path in folder.glob("*.worker"):
        with suppress(ProcessLookupError, PermissionError):  # That worker has ended.
            os.kill(int(path.stem), 0)
            state = msgspec.json.decode(path.read_bytes(), type=WorkerState)
            state.is_stalled = time.time() - path.stat().st_mtime > STALLED_AFTER_SECONDS
            states.setdefault(int(path.stem), state)
    return [states[process] for process in sorted(states)]

"""The parent of a server: it holds the port, and keeps its processes running."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from shortlist.http.children import DRAIN_SECONDS, Settings, claim, own_gpu, work
from shortlist.http.guard import ADMIN_KEY, is_loopback, keys
from shortlist.http.upkeep import Upkeep
from shortlist_index.errors import DeviceError, InputError, ShortlistError

_RESTART_PAUSE_SECONDS = 0.5


class _Child(NamedTuple):
    process: BaseProcess
    pipe: Connection


def serve(settings: Settings, on_ready: Callable[[str], None]) -> None:
    """Serve until interrupted. `on_ready` is given the URL once every worker is warm."""
    if not is_loopback(settings.host) and not keys():
        raise InputError(
            f"--host {settings.host} would let other machines read your users' data. "
            f"Set {ADMIN_KEY} to a long secret first, or use 127.0.0.1."
        )
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = "1"  # For the workers, each of which has one core.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _claim_port(settings) as listener, tempfile.TemporaryDirectory() as shared:
        family = _Family(settings, listener, Path(shared))
        try:
            family.start()
            host, port = listener.getsockname()[:2]
            on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
            family.keep_alive()
        except KeyboardInterrupt:
            pass
        finally:
            family.stop()


class _Family:
    def __init__(self, settings: Settings, listener: socket.socket, shared: Path) -> None:
        self._settings, self._listener, self._shared = settings, listener, shared
        self._workers: list[_Child] = []
        self._gpu_owners: list[_Child] = []
        self._upkeep = Upkeep(settings, shared)

    def start(self) -> None:
        if self._settings.open_gpu:
            self._start_gpu_owner()
        # The first goes alone: it may have kernels to compile, or a bad release to report.
        for count in (1, self._settings.workers - 1):
            started = [self._start_worker() for _ in range(count)]
            self._workers += started
            for worker in started:
                _await_ready(worker)

    def keep_alive(self) -> None:
        while True:
            while not wait([it.process.sentinel for it in self._workers + self._gpu_owners], 0.5):
                self._upkeep.tick()
            time.sleep(_RESTART_PAUSE_SECONDS)
            if not all(owner.process.is_alive() for owner in self._gpu_owners):
                raise DeviceError(
                    "The process that owns the GPU has ended. Start the server again."
                )
            for at, (process, pipe) in enumerate(self._workers):
                if not process.is_alive():
                    cause = f"status {process.exitcode}"
                    with suppress(EOFError):
                        cause = pipe.recv() or cause
                    print(f"Worker {process.pid} ended ({cause}). Replacing it.", file=sys.stderr)
                    self._workers[at] = self._start_worker()

    def stop(self) -> None:
        self._upkeep.stop()
        for children in (self._workers, self._gpu_owners):
            for child in children:
                child.process.terminate()
            for child in children:
                child.process.join(DRAIN_SECONDS + 1)
                child.process.kill()

    def _start_gpu_owner(self) -> None:
        self._gpu_owners.append(_spawn(own_gpu, self._settings, self._shared))
        try:
            _await_ready(self._gpu_owners[0])
        except DeviceError as error:
            if self._settings.needs_gpu:
                raise
            self._gpu_owners.clear()
            print(f"Serving on the CPU. {error}", file=sys.stderr)

    def _start_worker(self) -> _Child:
        return _spawn(work, self._settings, self._listener, self._shared, bool(self._gpu_owners))


def _claim_port(settings: Settings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port)[0]
        return claim(family, address)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None


def _spawn(job: Callable[..., None], *arguments: object) -> _Child:
    context = multiprocessing.get_context("spawn")  # A forked child can hang in OpenMP.
    ours, theirs = context.Pipe()
    process = context.Process(target=job, args=(theirs, *arguments))
    process.start()
    theirs.close()
    return _Child(process, ours)


def _await_ready(child: _Child) -> None:
    try:
        error = child.pipe.recv()
    except EOFError:
        error = ShortlistError("A process died while it started. Its error is printed above.")
    if error:
        raise error

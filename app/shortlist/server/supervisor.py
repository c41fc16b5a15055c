"""A server's parent process. It holds the port, keeps the workers running, and starts rebuilds."""

import math
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from shortlist.server.auth import ADMIN_KEY, is_loopback, needs_bearer
from shortlist.server.worker import (
    DRAIN_SECONDS,
    GPU_FAILURE,
    REINDEX_WANTED,
    Settings,
    claim,
    own_gpu,
    work,
)
from shortlist_index.errors import InputError, ShortlistError
from shortlist_index.store.location import open_store, shared_url


def usable_cores(root: Path = Path("/")) -> int:
    """The number of cores that this process may use, within any cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in _quota_files(root):
        with suppress(OSError, ValueError):  # No such group, or its quota is "max".
            quota, period = (int(word) for file in files for word in file.read_text().split())
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def _quota_files(root: Path) -> Iterator[list[Path]]:
    """The CPU quota files of this process's cgroups and their ancestors, in cgroup v2 or v1."""
    mount = root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                if not controllers:
                    yield [mount / group / "cpu.max"]
                elif "cpu" in controllers.split(","):
                    folder = mount / "cpu" / group
                    yield [folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"]


_PAUSE_AFTER_FAILURE_SECONDS = 300


class RebuildScheduler:
    """The starter of a server's automatic builds, which run one at a time in a subprocess.

    It retrains every `--retrain-every`, and re-indexes when a worker asks for that.
    """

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


_RESTART_PAUSE_SECONDS = 0.5


class _Child(NamedTuple):
    """A child process, and the pipe on which it reports that it is ready or has failed."""

    process: BaseProcess
    pipe: Connection


def serve(settings: Settings, on_ready: Callable[[str], None]) -> None:
    """Serve until interrupted. `on_ready` is given the URL once every worker is warm."""
    if not needs_bearer() and not is_loopback(settings.host):
        raise InputError(
            f"--host {settings.host} would let other machines read your users' data. "
            f"Set {ADMIN_KEY} to a long secret first, or use 127.0.0.1."
        )
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = "1"  # For the workers, each of which has one core.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _claim_port(settings) as listener, tempfile.TemporaryDirectory() as shared:
        supervisor = _Supervisor(settings, listener, Path(shared))
        try:
            supervisor.start()
            host, port = listener.getsockname()[:2]
            on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
            supervisor.keep_alive()
        except KeyboardInterrupt:
            pass
        finally:
            supervisor.stop()


_FIRST_GPU_PAUSE_SECONDS = 0.5
_LONGEST_GPU_PAUSE_SECONDS = 300


class _GpuKeeper:
    """The starter of the process that owns the GPU, and of a new one whenever it ends.

    Only a new process can use CUDA after an error. The pause before it doubles while the failures
    keep coming, since each new owner loads the release again.
    """

    def __init__(self, settings: Settings, shared: Path) -> None:
        self._settings, self._shared = settings, shared
        self.owner: _Child | None = None
        self._pause = _FIRST_GPU_PAUSE_SECONDS
        self._start_at = math.inf

    def start(self) -> None:
        if not self._settings.open_gpu:
            return
        try:
            _await_ready(self._spawn())
        except ShortlistError as error:
            if self._settings.needs_gpu:
                raise
            self._note(str(error))
            self.owner, self._start_at = None, math.inf  # What is missing will stay missing.

    def tick(self) -> None:
        now = time.monotonic()
        if self.owner and not self.owner.process.is_alive():
            if now - self._start_at > _LONGEST_GPU_PAUSE_SECONDS:
                self._pause = _FIRST_GPU_PAUSE_SECONDS
            with suppress(EOFError):
                if error := self.owner.pipe.recv():  # It could not open the GPU.
                    self._note(str(error))
            print(
                f"The process that owns the GPU ended (status {self.owner.process.exitcode}). "
                f"Replacing it in {self._pause:g} s.",
                file=sys.stderr,
            )
            self.owner, self._start_at = None, now + self._pause
            self._pause = min(2 * self._pause, _LONGEST_GPU_PAUSE_SECONDS)
        elif not self.owner and now >= self._start_at:
            self._spawn()

    def _spawn(self) -> _Child:
        self._start_at = time.monotonic()
        self.owner = _spawn(own_gpu, self._settings, self._shared)
        return self.owner

    def _note(self, reason: str) -> None:
        """Tell the workers, which log it and report it."""
        with suppress(OSError):
            (self._shared / GPU_FAILURE).write_text(reason)


class _Supervisor:
    """The owner of a server's child processes. It starts them, replaces them and stops them."""

    def __init__(self, settings: Settings, listener: socket.socket, shared: Path) -> None:
        self._settings, self._listener, self._shared = settings, listener, shared
        self._workers: list[_Child] = []
        self._gpu = _GpuKeeper(settings, shared)
        self._upkeep = RebuildScheduler(settings, shared)

    def start(self) -> None:
        self._gpu.start()
        # The first goes alone: it may have kernels to compile, or a bad release to report.
        for count in (1, self._settings.workers - 1):
            started = [self._start_worker() for _ in range(count)]
            self._workers += started
            for worker in started:
                _await_ready(worker)
        self._settings = replace(self._settings, needs_gpu=False)  # A replacement must start.

    def keep_alive(self) -> None:
        while True:
            sentinels = [child.process.sentinel for child in self._workers]
            while not wait(sentinels, 0.5):
                self._upkeep.tick()
                self._gpu.tick()
            time.sleep(_RESTART_PAUSE_SECONDS)
            for index, (process, pipe) in enumerate(self._workers):
                if not process.is_alive():
                    cause = f"status {process.exitcode}"
                    with suppress(EOFError):
                        cause = pipe.recv() or cause
                    print(f"Worker {process.pid} ended ({cause}). Replacing it.", file=sys.stderr)
                    self._workers[index] = self._start_worker()

    def stop(self) -> None:
        self._upkeep.stop()
        for children in (self._workers, [self._gpu.owner] if self._gpu.owner else []):
            for child in children:
                child.process.terminate()
            for child in children:
                child.process.join(DRAIN_SECONDS + 1)
                child.process.kill()

    def _start_worker(self) -> _Child:
        return _spawn(work, self._settings, self._listener, self._shared)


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

"""Running the server: a parent that holds the port, and workers that answer on it."""

import asyncio
import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import uvicorn

from shortlist.http.guard import ADMIN_KEY, is_loopback
from shortlist_index.errors import InputError, ShortlistError

_BALANCES = sys.platform == "linux"
"""Linux spreads connections evenly over sockets that share a port. One shared socket does not."""
_DRAIN_SECONDS = 10
_RESTART_PAUSE_SECONDS = 0.5


@dataclass(frozen=True)
class Settings:
    home: Path
    host: str
    port: int
    workers: int
    budget_ms: float


class _Worker(NamedTuple):
    process: BaseProcess
    pipe: Connection


def serve(settings: Settings, on_ready: Callable[[str], None]) -> None:
    """Serve until interrupted. `on_ready` is given the URL once every worker is warm."""
    if not is_loopback(settings.host) and not os.environ.get(ADMIN_KEY):
        raise InputError(
            f"--host {settings.host} would let other machines read your users' data. "
            f"Set {ADMIN_KEY} to a long secret first, or use 127.0.0.1."
        )
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = "1"  # For the workers, each of which has one core.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workers: list[_Worker] = []
    with _claim_port(settings) as listener, tempfile.TemporaryDirectory() as shared:
        try:
            # The first goes alone: it may have kernels to compile, or a bad release to report.
            for count in (1, settings.workers - 1):
                workers += [_start(settings, listener, Path(shared)) for _ in range(count)]
                for worker in workers[len(workers) - count :]:
                    _await_ready(worker)
            host, port = listener.getsockname()[:2]
            on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
            _keep_alive(workers, lambda: _start(settings, listener, Path(shared)))
        except KeyboardInterrupt:
            pass
        finally:
            _stop(workers)


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # No cgroup, or its quota is "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def _claim_port(settings: Settings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port)[0]
        # Not yet shared, so that this fails when another server has the port.
        listener = _bind(family, address, shared=False)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None
    return listener


def _bind(family: int, address: tuple[object, ...], shared: bool) -> socket.socket:
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    bound.bind(address)
    return bound


def _start(settings: Settings, listener: socket.socket, shared: Path) -> _Worker:
    context = multiprocessing.get_context("spawn")  # A forked child can hang in OpenMP.
    ours, theirs = context.Pipe()
    process = context.Process(target=_work, args=(settings, listener, shared, theirs))
    process.start()
    theirs.close()
    return _Worker(process, ours)


def _await_ready(worker: _Worker) -> None:
    try:
        error = worker.pipe.recv()
    except EOFError:
        error = ShortlistError("A worker died while it started. Its error is printed above.")
    if error:
        raise error


def _keep_alive(workers: list[_Worker], start: Callable[[], _Worker]) -> None:
    while True:
        wait([worker.process.sentinel for worker in workers])
        time.sleep(_RESTART_PAUSE_SECONDS)
        for at, (process, pipe) in enumerate(workers):
            if not process.is_alive():
                cause = f"status {process.exitcode}"
                with suppress(EOFError):
                    cause = pipe.recv() or cause
                print(f"Worker {process.pid} ended ({cause}). Starting another.", file=sys.stderr)
                workers[at] = start()


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.process.terminate()
    for worker in workers:
        worker.process.join(_DRAIN_SECONDS + 1)
        worker.process.kill()


def _work(settings: Settings, listener: socket.socket, shared: Path, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    from shortlist.engine import Engine  # Here, so that the parent stays small.
    from shortlist.http.app import App

    try:
        app = App(Engine.open(settings.home, settings.budget_ms), shared)
    except ShortlistError as error:
        parent.send(error)
        return
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        ws="none",
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    config.load()
    server = uvicorn.Server(config)
    gc.collect()
    gc.freeze()  # Or each full collection would walk every library's objects, for 70 ms.

    async def run() -> None:
        own = _bind(listener.family, listener.getsockname(), shared=True) if _BALANCES else listener
        own.listen(config.backlog)
        parent.send(None)
        # The pipe becomes readable when the parent is gone, however it went.
        asyncio.get_running_loop().add_reader(parent, setattr, server, "should_exit", True)
        await server.serve([own])

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(run())

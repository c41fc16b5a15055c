"""The child processes of a server: the workers, and the owner of the GPU.

Each sends its parent None when it is ready, or else its error, and ends when that pipe closes.
They import the heavy libraries as they start, so that the parent stays small.
"""

import asyncio
import gc
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from shortlist_index.errors import ShortlistError
from shortlist_index.search.gpu import Gpu

if TYPE_CHECKING:
    from shortlist.engine import Engine
    from shortlist.server.fast_path import WorkerServer

DRAIN_SECONDS = 10

_BALANCES = sys.platform == "linux"
"""Linux spreads connections evenly over sockets that share a port. One shared socket does not."""
REINDEX_WANTED = "reindex"
"""A file of the shared folder, which names the release that has too many changed items."""
GPU_FAILURE = "gpu.failure"
"""A file of the shared folder, which says why no process owns the GPU."""
_GPU_SOCKET = "gpu.socket"


@dataclass(frozen=True)
class Settings:
    """The options of `shortlist serve`."""

    home: Path
    host: str
    port: int
    workers: int
    budget_ms: float
    open_gpu: Callable[[], Gpu] | None = None
    needs_gpu: bool = False
    """Whether to refuse to start if the GPU cannot serve. Later, the CPU always takes over."""
    logs_requests: bool = False
    retrain_seconds: float | None = None
    reindex_from_items: int = 20_000
    """Each changed item adds to every search, until a new index takes it in."""


def claim(family: int, address: tuple[object, ...]) -> socket.socket:
    """Reserve a port for the workers, without accepting connections. Fails if it is in use."""
    first = _bind(family, address, shared=False)
    if not _BALANCES:
        return first
    # Linux lets sockets with SO_REUSEADDR share a port until one listens. So this one listens for
    # a moment, and hands over to one without that option, which only SO_REUSEPORT gets past.
    with first:
        first.listen()
        first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        holder = _bind(family, first.getsockname(), shared=True)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
    return holder


def _bind(family: int, address: tuple[object, ...], shared: bool) -> socket.socket:
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    bound.bind(address)
    return bound


def own_gpu(parent: Connection, settings: Settings, shared: Path) -> None:
    """The main function of the process that owns the GPU. It ends if the GPU fails."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    assert settings.open_gpu

    def end(reason: str) -> NoReturn:
        with suppress(OSError):
            (shared / GPU_FAILURE).write_text(reason)
        os._exit(1)  # An orderly exit would wait for a GPU that may have hung.

    try:
        gpu = settings.open_gpu()
    except ShortlistError as error:
        parent.send(error)
        return
    from shortlist.gpu.executor import GpuReleases
    from shortlist.gpu.owner import GpuOwner

    owner = GpuOwner(GpuReleases(gpu, on_failure=end), shared / _GPU_SOCKET)
    (shared / GPU_FAILURE).unlink(missing_ok=True)
    threading.Thread(target=owner.serve_forever, daemon=True).start()
    sys.setswitchinterval(0.0002)  # Or a release that loads would hold up each search for 5 ms.
    gc.freeze()
    parent.send(None)
    wait([parent])
    os._exit(0)


def work(parent: Connection, settings: Settings, listener: socket.socket, shared: Path) -> None:
    """The main function of a worker: open an Engine, and serve it until the parent stops."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    family, address = listener.family, listener.getsockname()
    if _BALANCES:
        listener.close()  # Or a worker that outlived its parent would keep the next server out.
    gc.disable()  # Imports make many objects, and almost no garbage.
    import uvicorn

    from shortlist.engine import Engine
    from shortlist.gpu.connection import RemoteGpuExecutor
    from shortlist.server import heartbeats, logs
    from shortlist.server.app import App
    from shortlist.server.fast_path import MAX_CONNECTIONS, FastPathProtocol, WorkerServer

    logs.set_up(settings.logs_requests)
    files, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(files, min(MAX_CONNECTIONS + 200, max_files)), max_files)
        )

    connect = partial(RemoteGpuExecutor, shared / _GPU_SOCKET, shared / GPU_FAILURE)
    try:
        engine = Engine.open(
            settings.home, settings.budget_ms, connect if settings.open_gpu else None
        )
        if settings.needs_gpu:
            engine.view.require_gpu()
    except ShortlistError as error:
        parent.send(error)
        return
    app = App(engine, shared)
    config = uvicorn.Config(
        app,
        http=partial(FastPathProtocol, app),  # type: ignore[arg-type]
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=75,  # Longer than proxies keep theirs, so that they close first.
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    config.load()
    # Writes and swaps run in threads, which by default would hold a request up for 5 ms.
    sys.setswitchinterval(0.0002)
    gc.collect()
    gc.freeze()  # Or each full collection would walk every library's objects, for 70 ms.
    gc.enable()

    async def run() -> None:
        own = _bind(family, address, shared=True) if _BALANCES else listener
        server = WorkerServer(config, own)
        heartbeats.beat(shared, engine)
        parent.send(None)
        asyncio.get_running_loop().add_reader(parent, setattr, server, "should_exit", True)
        watching = asyncio.create_task(_each_second(server, engine, settings, shared))
        await server.serve()
        watching.cancel()

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(run())


async def _each_second(
    server: "WorkerServer", engine: "Engine", settings: Settings, shared: Path
) -> None:
    from shortlist.server import heartbeats

    while True:
        await asyncio.sleep(1)
        await asyncio.to_thread(heartbeats.beat, shared, engine)
        server.end_slow_connections()
        if len(engine.view.items.changed) >= settings.reindex_from_items:
            with suppress(OSError):
                (shared / REINDEX_WANTED).write_text(engine.view.release.id)

"""The HTTP API as an ASGI app to mount in a backend."""

import asyncio
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

from starlette.types import Receive, Scope, Send

from shortlist.api.schema import DEFAULT_BUDGET_MS
from shortlist.config import read_config
from shortlist.engine import Engine
from shortlist.gpu.device import DeviceName
from shortlist.server.app import App
from shortlist.server.bodies import problem
from shortlist.server.logs import logger
from shortlist.server.origins import ALLOWED_ORIGINS, origins
from shortlist.server.tokens import token_secret
from shortlist_index.errors import ShortlistError, UnavailableError
from shortlist_index.store.location import open_store


class MountedApp:
    """An ASGI app that opens its Engine at first use.

    A mounted app gets no lifespan events, and its host may fork after making it. Threads and
    database locks do not survive a fork, so nothing is opened earlier.
    """

    def __init__(self, home: Path, budget_ms: float, device: DeviceName) -> None:
        self._home, self._budget_ms, self._device = home, budget_ms, device
        self._opening = threading.Lock()
        self._opened: tuple[Engine, App, TemporaryDirectory[str]] | None = None

    @property
    def engine(self) -> Engine:
        """The Engine that it serves from, for the backend's own calls. They need no key."""
        return self._open()[0]

    def close(self) -> None:
        with self._opening:
            if self._opened:
                (engine, _, metrics_folder), self._opened = self._opened, None
                engine.close()
                metrics_folder.cleanup()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            engine, app, _ = self._opened or await asyncio.to_thread(self._open)
            engine.check_usable()
        except ShortlistError as error:
            if scope["type"] != "http":
                raise
            logger.error("Shortlist cannot serve: %s", error)
            # The cause names paths, and this caller has shown no key yet.
            refusal = UnavailableError("Shortlist cannot serve. Its backend's log has the cause.")
            return await problem(refusal)(scope, receive, send)
        return await app(scope, receive, send)

    def _open(self) -> tuple[Engine, App, TemporaryDirectory[str]]:
        with self._opening:
            if self._opened is None:
                engine = Engine.open(self._home, self._budget_ms, self._device)
                metrics_folder = TemporaryDirectory(prefix="shortlist-")
                self._opened = (
                    engine,
                    App(engine, Path(metrics_folder.name), is_mounted=True),
                    metrics_folder,
                )
            return self._opened


def create_app(
    home: str | Path, budget_ms: float = DEFAULT_BUDGET_MS, device: DeviceName = "cpu"
) -> MountedApp:
    """The HTTP API of a home folder, to mount in a backend: `backend.mount("/recs", app)`.

    Each process loads the release at its first request, which can be one for /readyz. With no
    key in the environment, it serves only retrieve and the probes.
    """
    home = Path(home).absolute()
    open_store(home).live_folder()  # So that a wrong path or setting stops the backend's start.
    read_config(home)
    token_secret()
    origins(ALLOWED_ORIGINS)
    return MountedApp(home, budget_ms, device)

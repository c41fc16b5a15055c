"""uvicorn's server, taking all the waiting connections at once.

uvloop accepts one for each turn of the loop. Under overload a turn lasts a whole batch, and callers
open connections faster than that, so they would wait unseen for seconds.
"""

import asyncio
import socket
from functools import partial

import uvicorn

_PAUSE_SECONDS = 0.1


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener = listener
        self._opening: set[asyncio.Task[object]] = set()
        listener.setblocking(False)
        listener.listen(config.backlog)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._watch()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        await super().shutdown([self._listener])

    def _watch(self) -> None:
        if not self.should_exit:
            asyncio.get_running_loop().add_reader(self._listener, self._accept_all)

    def _accept_all(self) -> None:
        loop = asyncio.get_running_loop()
        protocol = partial(
            self.config.http_protocol_class,
            config=self.config,  # type: ignore[call-arg]
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )
        for _ in range(self.config.backlog):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Out of file descriptors, until some connection closes.
                loop.remove_reader(self._listener)
                loop.call_later(_PAUSE_SECONDS, self._watch)
                return
            opening = loop.create_task(loop.connect_accepted_socket(protocol, connection))
            self._opening.add(opening)
            opening.add_done_callback(self._opening.discard)

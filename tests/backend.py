"""A backend that mounts Shortlist, under plain uvicorn: `python -m tests.backend HOME PARSER`."""

import socket
import sys

import uvicorn
from fastapi import FastAPI

from shortlist import create_app

if __name__ == "__main__":
    backend = FastAPI()
    backend.mount("/recs", create_app(sys.argv[1], budget_ms=60_000))
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(backend, http=sys.argv[2], log_level="error")).run([listener])

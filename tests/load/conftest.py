import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class StandIn(ThreadingHTTPServer):
    """A loopback server that answers one retrieve at a time, as slowly or badly as a test asks."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.users = ["ana", 'b "o"', "007"]
        self.items = ["a", "b", "c"]
        self.service_s = 0.0
        self.key = None
        self.status_of = lambda number: 200
        self.flags = []
        self.queries = []
        self.turn = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.path == "/v1/status":
            self.answer(200, {"latency": {"budget_ms": 30_000}})
        elif self.path.startswith("/v1/sample?count="):
            self.answer(200, {"users": self.server.users, "items": self.server.items})
        elif self.path.startswith("/v1/items/"):
            self.answer(200, {"fields": {"title": self.path, "tags": ["new"], "price": 5}})
        else:
            self.answer(404, {"detail": "No such route."})

    def do_POST(self):
        query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.turn:
            self.server.queries.append(query)
            status = self.server.status_of(len(self.server.queries))
            time.sleep(self.server.service_s)
        if status is None:
            self.close_connection = True
        else:
            self.answer(status, {"items": [], "flags": self.server.flags})

    def answer(self, status, body):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            status = 401
        content = json.dumps(body, separators=(",", ":")).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

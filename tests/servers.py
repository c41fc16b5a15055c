"""Real servers, on free loopback ports."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

import shortlist

FULL = bool(os.environ.get("FULL_TESTS"))
"""Whether to run the tests of crashes, staleness and swaps at their full counts."""


def demo_home(folder):
    return shutil.copytree(Path(shortlist.__file__).parent / "demo" / "home", folder / "home")


def workers_of(process):
    workers = []
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.NoSuchProcess):  # It may have just been killed.
            workers += [child] * ("spawn_main" in str(child.as_dict(["cmdline"])))
    return workers


class Server(httpx.Client):
    def __init__(self, process):
        line = process.stdout.readline()
        assert "http://" in line, f"The server did not start: {line}"
        self.url = re.search(r"http://[\d.]+:\d+", line)[0]
        self.process = process
        super().__init__(base_url=self.url, trust_env=False, timeout=30)

    def workers(self):
        return workers_of(self.process)

    def connections(self):
        """A kept-alive client for each worker."""
        clients, workers = {}, self.workers()
        while len(clients) < len(workers):
            client = httpx.Client(base_url=self.url, trust_env=False, timeout=30)
            stream = client.get("/healthz").extensions["network_stream"]
            port = stream.get_extra_info("client_addr")[1]
            (pid,) = [
                worker.pid
                for worker in workers
                if any(
                    connection.raddr and connection.raddr.port == port
                    for connection in worker.net_connections()
                )
            ]
            if clients.setdefault(pid, client) is not client:
                client.close()
        return [*clients.values()]

    def ids(self, **request):
        response = self.post("/v1/retrieve", json=request)
        assert response.status_code == 200, response.text
        return [item["id"] for item in response.json()["items"]]


@contextmanager
def running(*arguments, module="shortlist", **environment):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    if "--port" not in command:
        command += ["--port", "0"]
    if "--budget-ms" not in command:  # So that a busy machine degrades and refuses nothing.
        command += ["--budget-ms", "60000"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            with Server(process) as server:
                yield server
        finally:
            process.terminate()


def serving(home, *options, workers=1, **environment):
    return running("serve", "--home", home, "--workers", workers, *options, **environment)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

"""Starting, pinning, measuring and stopping the programs that a benchmark compares. Linux only."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from shortlist_index.errors import InputError
from shortlist_load.api import Api

START_TIMEOUT_S = 300
STOP_TIMEOUT_S = 15

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Server:
    """A running server: its API and its process id."""

    api: Api
    pid: int

    def private_mb(self) -> float:
        """The largest process's resident memory, less mapped files, which workers share."""
        parent = psutil.Process(self.pid)
        usage = [process.memory_info() for process in (parent, *parent.children(recursive=True))]
        return float(max(memory.rss - memory.shared for memory in usage)) / 1e6

    def workers(self) -> list[psutil.Process]:
        children = psutil.Process(self.pid).children()
        return [child for child in children if "spawn_main" in str(child.as_dict(["cmdline"]))]

    def await_workers(self, count: int) -> None:
        """Wait until `count` workers listen. /readyz answers as soon as the first one does."""
        deadline = time.monotonic() + START_TIMEOUT_S
        while sum(map(_is_listening, self.workers())) < count:
            if time.monotonic() > deadline:
                raise InputError(f"The server did not start {count} workers.")
            time.sleep(0.1)


def _is_listening(process: psutil.Process) -> bool:
    return any(sock.status == psutil.CONN_LISTEN for sock in process.net_connections())


def require(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        raise InputError(f"This benchmark needs {' and '.join(missing)}: install it on the PATH.")


def two_cores() -> tuple[int, int]:
    """One for the server and one for its client."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise InputError("This benchmark needs two cores, and may use only one here.")
    return cores[0], cores[1]


def python(module: str, *arguments: str | Path) -> Command:
    return [sys.executable, "-m", module, *arguments]


def serve_command(home: Path, *options: str, workers: int = 1) -> Command:
    return python("shortlist", "serve", "--home", home, f"--workers={workers}", *options)


def pinned(core: int, command: Command) -> Command:
    return ["taskset", "--cpu-list", str(core), *command]


def run(command: Command) -> str:
    """Run to the end, and return what the command printed on stdout."""
    done = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise failure(command, f"exited with status {done.returncode}")
    return done.stdout


@contextmanager
def serving(command: Command, **settings: str) -> Iterator[Server]:
    """Run a one-thread server that takes `--port`, from when it is ready until the block ends."""
    port = free_port()
    api = Api(f"http://127.0.0.1:{port}")
    with running([*command, "--port", str(port)], api.is_ready, None, **settings) as pid:
        yield Server(api, pid)


@contextmanager
def running(
    command: Command, is_ready: Callable[[], bool], user: str | None = None, /, **settings: str
) -> Iterator[int]:
    """Run any program on one thread, from when it is ready until the block ends. Yield its id."""
    process = subprocess.Popen(
        command,
        env=environment() | {"OMP_NUM_THREADS": "1"} | settings,
        stdout=subprocess.DEVNULL,
        user=user,
    )
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise failure(command, "never became ready")
            time.sleep(0.1)
        yield process.pid
    finally:
        process.terminate()
        try:
            process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def environment() -> dict[str, str]:
    """The environment without SHORTLIST_ settings, so that no real store is ever touched."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SHORTLIST_")}


def failure(command: Command, what: str) -> InputError:
    return InputError(f"`{shlex.join(map(str, command))}` {what}. Its own messages are above.")

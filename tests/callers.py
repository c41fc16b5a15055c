"""Real HTTP clients, behind one call.

The programs in clients/ read a line for each request: the method, the URL, the body in hex, its
framing, and the headers' names and values. They print the status, Date, Cache-Control and the body.
Tabs separate these.
"""

import json
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.services import program

CLIENTS = ("curl --http1.0", "curl --http1.1", "curl --http2", "node fetch.mjs", "java Fetch.java")


class Reply(NamedTuple):
    status: int
    date: str
    cache_control: str
    text: str

    @property
    def body(self):
        return json.loads(self.text)


@contextmanager
def caller(client):
    """Yields `send(method, url, body, framing, headers)`, by length, `chunked` or with `expect`."""
    name, argument = client.split()
    if name == "curl":
        yield partial(_by_curl, [program(name), "-q", argument])
        return
    command = [program(name), Path(__file__).with_name("clients") / argument]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield partial(_by_line, process)
        finally:
            process.kill()


def _by_line(process, method, url, body, framing, headers):
    words = [word for header in headers.items() for word in header]
    print(method, url, body.hex(), framing, *words, sep="\t", file=process.stdin, flush=True)
    status, *rest = process.stdout.readline().rstrip("\n").split("\t")
    return Reply(int(status), *rest)


def _by_curl(command, method, url, body, framing, headers):
    framings = {"chunked": {"Transfer-Encoding": "chunked"}, "expect": {"Expect": "100-continue"}}
    options = ["--silent", "--noproxy", "*", "--max-time", "30", "--request", method]
    options += ["--write-out", r"\t%{http_code}\t%header{date}\t%header{cache-control}"]
    options += ["--data-binary", "@-"] if body else []
    for name, value in (headers | framings.get(framing, {})).items():
        options += ["--header", f"{name}: {value}"]
    output = subprocess.check_output([*command, *options, url], input=body)
    text, status, *rest = output.decode().split("\t")
    return Reply(int(status), *rest, text)

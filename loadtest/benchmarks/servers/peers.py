"""Redis's vector sets and pgvector. Each builds its HNSW graph once, with its own defaults."""

import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import psycopg
import redis

from benchmarks.harness.output import say
from benchmarks.harness.processes import free_port, pinned, running
from benchmarks.harness.workload import cached_folder
from benchmarks.search.datasets import Case, SearchSet
from benchmarks.search.peers import Method, Peer, Searcher
from shortlist_index.arrays import Floats, Rows
from shortlist_index.search.partition import chunks

_MOST_EF = 1000
"""The most that pgvector takes."""


class PeerServer(NamedTuple):
    """A running server: its process, and its ways to search."""

    pid: int
    methods: Peer


@contextmanager
def redis_server(data: SearchSet, core: int) -> Iterator[PeerServer]:
    @contextmanager
    def started(folder: Path) -> Iterator[tuple[int, Any]]:
        port = free_port()
        options = ["--bind", "127.0.0.1", "--port", str(port), "--dir", str(folder), "--save", ""]
        client = redis.Redis("127.0.0.1", port, protocol=2, socket_timeout=300)

        def is_ready() -> bool:
            try:
                return bool(client.ping())
            except redis.ConnectionError:
                return False

        with running(pinned(core, ["redis-server", *options]), is_ready) as pid, client:
            yield pid, client

    def build(folder: Path) -> None:
        say("Building Redis's vector set")
        prices = data.items["price"].to_pylist()
        with started(folder) as (_, client):
            for rows in chunks(np.arange(len(prices), dtype=np.int32)):
                commands = client.pipeline(transaction=False)
                for row in rows.tolist():
                    fields = msgspec.json.encode({"price": prices[row]})
                    vector = data.vectors[row].tobytes()
                    commands.execute_command(
                        "VADD", "items", "FP32", vector, row, "SETATTR", fields
                    )
                commands.execute()
            client.save()

    with started(cached_folder(data.folder / "redis", build)) as (pid, client):

        def searcher(case: Case, queue: int) -> Searcher:
            # NOTHREAD spares it a thread for each search. With its default FILTER-EF it gives up.
            options: list[Any] = ["WITHSCORES", "COUNT", case.k, "EF", queue, "NOTHREAD"]
            if case.filter:
                options += ["FILTER", f".price <= {_limit(case)}", "FILTER-EF", len(data.vectors)]

            def search(query: Floats) -> Rows:
                reply = client.execute_command("VSIM", "items", "FP32", query.tobytes(), *options)
                return np.array(reply[::2]).astype(np.int32)

            return search

        yield PeerServer(
            pid, lambda case: iter([Method("EF {}", case.k, _MOST_EF, partial(searcher, case))])
        )


@contextmanager
def pgvector_server(data: SearchSet, core: int) -> Iterator[PeerServer]:
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.

    @contextmanager
    def started(folder: Path) -> Iterator[tuple[int, psycopg.Connection[Any]]]:
        port, password = free_port(), (folder / "password").read_text()
        url = f"postgresql://bench:{password}@127.0.0.1:{port}/postgres"
        command = ["postgres", "-D", str(folder.resolve() / "data"), "-h", "127.0.0.1", "-k", ""]
        command += [f"--port={port}", "--shared_buffers=2GB", "--maintenance_work_mem=2GB"]
        command += ["--work_mem=64MB", "--jit=off", "--max_parallel_workers=0"]

        def is_ready() -> bool:
            return psycopg.pq.PGconn.ping(url.encode()) == psycopg.pq.Ping.OK

        with (
            running(pinned(core, [*command, "--log_min_messages=panic"]), is_ready, user) as pid,
            psycopg.connect(url, autocommit=True) as connection,
        ):
            yield pid, connection

    def build(folder: Path) -> None:
        say("Building pgvector's index")
        (folder / "password").write_text(secrets.token_hex())
        (folder / "password").chmod(0o600)
        if user:
            shutil.chown(folder, user)
            shutil.chown(folder / "password", user)
        options = ["--username=bench", "--pwfile=password", "--auth=scram-sha-256", "--no-locale"]
        subprocess.run(["initdb", *options, "data"], check=True, cwd=folder, user=user, stdout=2)
        with started(folder) as (_, connection):
            connection.execute("CREATE EXTENSION vector")
            width = data.vectors.shape[1]
            connection.execute(f"CREATE TABLE items (id int, price float8, point vector({width}))")
            with connection.cursor().copy("COPY items FROM STDIN") as copy:
                for row, price in enumerate(data.items["price"].to_pylist()):
                    copy.write_row((row, price, str(data.vectors[row].tolist())))
            connection.execute("CREATE INDEX ON items USING hnsw (point vector_ip_ops)")
            connection.execute("CREATE INDEX ON items (price)")
            connection.execute("VACUUM ANALYZE items")

    with started(cached_folder(data.folder / "pgvector", build)) as (pid, connection):
        connection.execute("SET hnsw.iterative_scan = relaxed_order")  # Or a filter starves it.

        def searcher(case: Case, uses_graph: bool, queue: int) -> Searcher:
            connection.execute(f"SET hnsw.ef_search = {queue}")
            connection.execute(f"SET enable_sort = {not uses_graph}")
            where = f"WHERE price <= {_limit(case)}" if case.filter else ""
            distance = "point <#> %b::vector" if uses_graph else "(point <#> %b::vector) + 0"
            text = f"SELECT id, {distance} FROM items {where} ORDER BY 2 LIMIT {case.k}"

            def search(query: Floats) -> Rows:
                found = connection.execute(text, [query.tolist()], prepare=True, binary=True)
                return np.array([row for row, _ in found], np.int32)

            return search

        def methods(case: Case) -> Iterator[Method]:
            yield Method("ef_search {}", 10, _MOST_EF, partial(searcher, case, True))
            if case.filter:
                yield Method("an exact scan of the matches", 1, 1, partial(searcher, case, False))

        yield PeerServer(pid, methods)


def _limit(case: Case) -> float:
    return case.filter["price"]["$lte"]

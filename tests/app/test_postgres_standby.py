"""A journal URL that names a real standby as well as the primary."""

import subprocess

import psycopg
import pytest

from benchmarks.harness.processes import free_port
from shortlist.engine import Engine
from shortlist.journal.database import JournalError
from tests.services import PostgresServer, postgres_server, program
from tests.shops import fan, import_release, post


class Standby(PostgresServer):
    def __init__(self, primary):
        self._data, self._port = primary._data.with_name("standby"), free_port()
        self._how = primary._how
        copy = [program("pg_basebackup"), "-d", primary._url("postgres"), "-D", self._data]
        subprocess.run([*copy, "-R", "--checkpoint=fast", "--no-sync"], check=True, **self._how)
        self.start()


@pytest.fixture
def servers():
    with postgres_server() as primary:
        standby = Standby(primary)
        try:
            yield primary, standby
        finally:
            standby.stop()


def test_the_primary_is_found_wherever_it_is_listed(servers, tmp_path, monkeypatch):
    primary, standby = servers
    home = import_release(tmp_path / "home", "abc", fan(3))
    monkeypatch.setenv("SHORTLIST_JOURNAL", standby._url("postgres"))
    with pytest.raises(JournalError, match="standby"):
        Engine.open(home)

    both = primary._url("postgres").replace("@", f"@127.0.0.1:{standby._port},")
    monkeypatch.setenv("SHORTLIST_JOURNAL", both)
    with Engine.open(home) as engine, psycopg.connect(primary._url("postgres")) as connection:
        post(engine, ("u", "a"))
        assert [event.item for event in engine.get_user("u").history] == ["a"]
        assert connection.execute("SELECT count(*) FROM events").fetchone() == (1,)

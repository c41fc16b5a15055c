"""The fixtures that every test may use."""

import contextlib
import gc
import io
import os
import shutil
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from hypothesis import settings

from shortlist.cli import main
from shortlist_models.two_tower.launch import one_trainer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("SHORTLIST_")]:
    del os.environ[name]
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime for themselves.

DATABASES = ["sqlite", "postgres"]
sqlite_only = pytest.mark.parametrize("each_database", ["sqlite"], indirect=True)
"""For a test that copies or searches SQLite's files, or that hardly touches the journal."""


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(items):
    """Send the tests that share a file's fixtures to one worker, so that each is built once."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))  # So none is left to the end.
    for item in items:
        fixtures = item._fixtureinfo.name2fixturedefs.values()
        shares = any(overrides[-1].scope == "module" for overrides in fixtures)
        if shares and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Or each full collection would walk every library's objects.


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run_cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["shortlist", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exit,
    ):
        main()
    return Result(exit.value.code, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session", autouse=True)
def shared_trainer():
    """Starting a trainer takes longer than most tests train for."""
    command = sys.executable, "-P", Path(__file__).with_name("shared_trainer.py")
    with mock.patch("shortlist_models.two_tower.launch._COMMAND", command), one_trainer():
        yield


@pytest.fixture(scope="session")
def cli():
    """Run the command line in this process."""
    return run_cli


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    """Give a test its own copy of the home that a function builds. It must write no journal."""

    @cache
    def original(build):
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("SHORTLIST_JOURNAL", raising=False)
            build(home := tmp_path_factory.mktemp("original") / "home")
        return home

    return lambda build, home: shutil.copytree(original(build), home)


@pytest.fixture(scope="session")
def postgres():
    from tests.services import postgres_server

    with postgres_server() as server:
        yield server


@contextlib.contextmanager
def journal_on(request):
    """Keep journals on the database that the requesting fixture's parameter names."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "postgres":
            patch.setenv("SHORTLIST_JOURNAL", request.getfixturevalue("postgres").new_url())
        yield


@pytest.fixture(params=DATABASES)
def each_database(request, tmp_path):
    """Run a test with its journal on SQLite, and again on PostgreSQL."""
    with journal_on(request):
        yield
    assert request.param == "sqlite" or not [*tmp_path.rglob("journal.sqlite")]


@pytest.fixture(scope="session")
def s3():
    """The URL of a bucket on loopback."""
    from s3fs import S3FileSystem

    from tests.services import s3_server

    with s3_server() as environment, mock.patch.dict(os.environ, environment):
        S3FileSystem().mkdir("releases")
        yield "s3://releases"

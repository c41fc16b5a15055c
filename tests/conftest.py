import contextlib
import io
import os
import sys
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
    with one_trainer():
        yield


@pytest.fixture(scope="session")
def cli():
    """Run the command line in this process."""
    return run_cli


@pytest.fixture(scope="session")
def postgres():
    from tests.services import postgres_server

    with postgres_server() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    """The URL of a bucket on loopback."""
    from s3fs import S3FileSystem

    from tests.services import s3_server

    with s3_server() as environment, mock.patch.dict(os.environ, environment):
        S3FileSystem().mkdir("releases")
        yield "s3://releases"

"""The TypeScript client's tools. `python -m tests.typescript` regenerates its types."""

import json
import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from shortlist import Engine
from shortlist.server.app import App
from tests.servers import demo_home

CLIENT = Path(__file__).parents[1] / "clients" / "typescript"
TYPES = CLIENT / "src" / "openapi.ts"


def run(*command, folder=CLIENT, **options):
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(name):
    """A path under the client's folder. Without it the test is skipped, unless in CI."""
    if not (CLIENT / name).exists():
        stop = pytest.fail if os.environ.get("REQUIRE_SERVICES") else pytest.skip
        stop("Run `make lint-client` first, which installs the client's tools and builds it.")
    return CLIENT / name


def types_of(document):
    generator = installed("node_modules/.bin/openapi-typescript")
    # Without this option, a field with a default would be required.
    return run(generator, "--default-non-nullable=false", input=json.dumps(document))


if __name__ == "__main__":
    with TemporaryDirectory() as folder, Engine.open(demo_home(Path(folder))) as engine:
        TYPES.write_text(types_of(App(engine, Path(folder)).openapi()))

"""--help and /docs: every command and call has an example, and the example is right."""

import re
import shlex
import subprocess
import sys
from urllib.parse import urljoin

import pytest
import typer.main
from fastapi.testclient import TestClient

from shortlist import create_app
from shortlist.cli import app
from shortlist.cli.examples import EXAMPLES
from tests.servers import demo_home


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        elif not command.hidden:
            yield prefix + name, command


COMMANDS = dict(commands(typer.main.get_command(app)))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_ends_with_examples_that_the_command_takes(cli, name):
    shown = " ".join(cli(*name.split(), "--help").out.split())
    for line in EXAMPLES[name]:
        assert line in shown
        COMMANDS[name].make_context(name, shlex.split(line.split(f"shortlist {name}")[1]))


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "shortlist", "train", "--help"]
    loaded = {*subprocess.run(command, capture_output=True, text=True).stderr.split()}
    assert "typer" in loaded
    assert not loaded & {"numpy", "pyarrow", "duckdb", "faiss", "onnxruntime", "fastapi", "httpx"}


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setenv("SHORTLIST_ADMIN_KEY", "secret")
    served = create_app(demo_home(tmp_path))
    yield TestClient(served)
    served.close()


def test_the_docs_page_needs_no_other_host_and_no_key(api):
    page = api.get("/docs").text
    links = [link for link in re.findall(r'(?:src|href)="([^"]+)"', page) if link != "data:,"]
    assert len(links) == 2 and "//" not in page
    for link in links:
        assert len(api.get(urljoin("/docs", link)).content) > 100_000


def test_the_example_of_each_call_works_on_the_demo(api):
    paths = api.get("/openapi.json").json()["paths"]
    api.headers["Authorization"] = "Bearer secret"
    assert len(paths) >= 11
    for path, operations in paths.items():
        for method, operation in operations.items():
            parameters = operation.get("parameters", [])
            query = {
                parameter["name"]: parameter["example"]
                for parameter in parameters
                if "example" in parameter
            }
            places = {
                parameter["name"]: next(iter(parameter["examples"].values()))["value"]
                for parameter in parameters
                if parameter["in"] == "path"
            }
            body = operation.get("requestBody")
            example = body and body["content"]["application/json"]["example"]
            response = api.request(method, path.format(**places), params=query, json=example)
            assert response.is_success and operation["description"], (method, path, response.text)

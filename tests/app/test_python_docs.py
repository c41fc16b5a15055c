"""The examples of docs/python.md run."""

import subprocess
import sys

import pytest

from tests.servers import running
from tests.shops import keep_shoppers
from tests.test_docs import ROOT, blocks


@pytest.mark.long
def test_the_python_page_runs_from_top_to_bottom(cli, tmp_path):
    cli("demo", "--write-data", tmp_path)
    keep_shoppers(tmp_path, 200)
    check = """
from fastapi.testclient import TestClient
assert built.live and built.release == "v1" and len(answers[2].items) == 100
assert len(TestClient(backend).get("/shelf?user=ana").json()["items"]) == 5
assert TestClient(backend).get("/recs/v1/retrieve?user=ana").json()["flags"] == []
"""
    with running("demo") as server:
        script = "\n".join([*blocks(ROOT / "docs/python.md", "python"), check])
        script = script.replace("http://127.0.0.1:8080", server.url)
        done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()

"""Shortlist mounted in another ASGI app."""

import json
import os
import subprocess
import sys
from typing import Any

import msgspec
import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from shortlist import Answer, Engine, ReleaseError, create_app
from tests.servers import demo_home
from tests.shops import import_release


@pytest.fixture
def host(tmp_path):
    backend, recs = FastAPI(), create_app(demo_home(tmp_path))
    backend.mount("/recs", recs)
    headers = {"X-Forwarded-For": "192.0.2.1", "Origin": "https://www.shop.test"}
    yield TestClient(backend, "https://shop.test", headers=headers)
    recs.close()


def test_with_no_key_it_serves_only_retrieve_and_the_probes_under_any_host(host):
    for path in ("v1/retrieve?user=u1", "healthz", "readyz"):
        assert host.get(f"/recs/{path}").status_code == 200
    assert host.post("/recs/v1/retrieve", json={"k": 0}).status_code == 422
    for path in ("", "docs", "metrics", "v1/status", "v1/sample", "v1/users/u1", "v1/retrieve/x"):
        assert host.get(f"/recs/{path}").status_code == 403
    assert "SHORTLIST_ADMIN_KEY" in host.post("/recs/v1/events", json={"events": []}).text
    assert host.delete("/recs/v1/users/u1").status_code == 403


def test_with_a_key_it_serves_everything_to_those_who_hold_it(host, monkeypatch):
    monkeypatch.setenv("SHORTLIST_ADMIN_KEY", "secret")
    assert host.get("/recs/v1/retrieve").status_code == 401
    assert host.get("/recs/openapi.json").json()["servers"] == [{"url": "/recs"}]
    host.headers["Authorization"] = "Bearer secret"
    assert host.get("/recs/v1/retrieve").status_code == 200
    assert host.get("/recs/v1/status").json()["latency"]["count"] == 1


def test_a_wrong_home_stops_the_start_and_a_damaged_one_is_not_ready(host, tmp_path, caplog):
    with pytest.raises(ReleaseError, match="no live release"):
        create_app(tmp_path / "elsewhere")
    vectors = tmp_path / "home/releases/demo/vectors.npy"
    whole = vectors.read_bytes()
    vectors.write_bytes(whole[:-4] + b"oops")
    refusal = host.get("/recs/readyz")
    assert refusal.status_code == 503 and "vectors.npy" not in refusal.text
    assert "vectors.npy" in caplog.text
    vectors.write_bytes(whole)
    assert host.get("/recs/readyz").status_code == 200


def test_it_changes_nothing_of_its_host_which_may_fork(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(3000, 8))
    home = import_release(tmp_path / "home", map(str, range(3000)), vectors, (), "--index", "hnsw")
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    del environment["ORT_DISABLE_TELEMETRY"]
    command = [sys.executable, "-m", "tests.host", home]
    seen = json.loads(subprocess.check_output(command, env=environment, timeout=120))
    assert seen.pop("search") != "exact"
    assert seen == {
        "serves_in_a_fork": True,
        "status": 200,
        "changed": [],
        "refuses_a_late_fork": True,
    }


@pytest.mark.parametrize("model", [None, Answer, Any])
def test_a_route_may_return_an_answer(tmp_path, model):
    with Engine.open(demo_home(tmp_path)) as engine:
        answer, status = engine.retrieve(user="u1", fields=["title"], explain=True), engine.status()
    backend = FastAPI()
    backend.get("/whole", response_model=model)(lambda: answer)
    backend.get("/parts", response_model=model and dict)(lambda: {"a": answer.items, "b": status})
    client, expected = TestClient(backend), json.loads(msgspec.json.encode([answer, status]))
    assert client.get("/whole").json() == expected[0]
    assert client.get("/parts").json() == {"a": expected[0]["items"], "b": expected[1]}
    assert client.get("/openapi.json").status_code == 200

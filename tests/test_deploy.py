"""What can be checked of deploy/ with no cluster and no Docker engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import kubernetes_validate
import pytest
import typer
import yaml

from benchmarks.harness.processes import free_port
from shortlist.cli import app
from tests.servers import demo_home, serving
from tests.services import DEPLOY, nginx, program
from tests.test_docs import ROOT, blocks


def parse(arguments):
    """Raises unless `shortlist` takes them."""
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context("shortlist", [*arguments])


@pytest.mark.parametrize("overlay", ["base", "gpu"])
def test_the_manifests_fit_the_kubernetes_schemas_and_each_other(overlay, tmp_path):
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "kubernetes")
    shutil.copy(folder / "base" / "secrets.env.example", folder / "base" / "secrets.env")
    text = subprocess.check_output([program("kustomize"), "build", folder / overlay])
    found = {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text)}
    for resource in found.values():
        kubernetes_validate.validate(resource, "1.34", strict=True)

    replica = found["Deployment"]["spec"]["template"]
    labels = replica["metadata"]["labels"]
    assert found["Service"]["spec"]["selector"] == labels
    assert found["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    (server,) = replica["spec"]["containers"]
    (job,) = found["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    for container in (server, job):
        assert container["envFrom"] == [
            {"secretRef": {"name": found["Secret"]["metadata"]["name"]}}
        ]
    parse(server["args"])
    for command in job["command"][-1].split("&&"):
        parse(shlex.split(command)[1:])
    assert ("nvidia.com/gpu" in server["resources"]["limits"]) == (overlay == "gpu")

    for container in (server, job):
        assert {"postgres", "s3"} <= documented_extras(container["image"].partition(":")[2])
    if overlay == "gpu":
        assert {"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"} in server["env"]
        by_cpu, by_rate = found["HorizontalPodAutoscaler"]["spec"]["metrics"]
        assert by_cpu["resource"]["name"] == "cpu"
        assert by_rate["pods"]["metric"]["name"] in (ROOT / "docs" / "gpu.md").read_text()
        (named,) = yaml.safe_load((folder / "gpu" / "kustomization.yaml").read_text())["images"]
        assert server["image"] == f"{named['newName']}:{named['newTag']}"


def documented_extras(tag):
    """The extras of the image that the docs build under that tag."""
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    (extras,) = re.findall(rf"docker build .*EXTRAS=(\S+) .*:{re.escape(tag)} \.", docs)
    return {*extras.split(",")}


def test_the_images_gpu_code_needs_no_home_folder(tmp_path):
    """A user that `docker run --user` names cannot write to theirs."""
    pytest.importorskip("numba_cuda")
    script = (
        "from numba import cuda; from shortlist_index.kernels import gpu_scan as scan;"
        "cuda.compile_ptx(scan.choose_thresholds, scan.THRESHOLDS_SIGNATURE, cc=(9, 0))"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"HOME": tmp_path}, check=True)
    assert not [*tmp_path.iterdir()]
    assert "CUDA_CACHE_PATH=/tmp/" in (ROOT / "Dockerfile").read_text()  # The driver's own.


def test_make_test_gpu_installs_what_its_tests_need():
    recipe = subprocess.check_output(["make", "-sn", "test-gpu"], cwd=ROOT, text=True)
    install, run = map(shlex.split, recipe.splitlines()[-2:])
    modules = {"pytest-xdist": "xdist.plugin", "hypothesis": "_hypothesis_pytestplugin"}
    plugins = [f"-p{module}" for package, module in modules.items() if package in install]
    hide_extras = "import sys; sys.modules.update(fsspec=None, psycopg=None, torch=None)"
    script = f"{hide_extras}; import pytest; sys.exit(pytest.main())"
    command = [sys.executable, "-c", script, "--collect-only", "-q", *plugins, *run[2:]]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert b"[cuda" in subprocess.check_output(command, cwd=ROOT, env=environment)
    assert run[0] == "REQUIRE_GPU=1"  # Or with no GPU, it would skip them all and pass.


def test_the_compose_file_is_valid_and_has_the_replicas_that_nginx_names():
    command = [program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format=json"]
    secrets = {"SHORTLIST_ADMIN_KEY": "key", "POSTGRES_PASSWORD": "password"}
    services = json.loads(subprocess.check_output(command, env=secrets))["services"]
    for replica in services["nginx"]["depends_on"]:
        assert f"server {replica}:8080" in (DEPLOY / "nginx.conf").read_text()
        parse(services[replica]["command"])
    assert subprocess.run(command, env={}, capture_output=True).returncode


def documented_nginx():
    (example,) = blocks(ROOT / "docs" / "operations.md", "nginx")
    example = re.sub(r"ssl_certificate.*", "", example).replace("443 ssl", "8080")
    # Distributions turn both logs on in the `http` block that includes it.
    logs = "access_log /var/log/nginx/access.log; error_log /var/log/nginx/error.log;"
    return f"events {{}} http {{ {logs} {example.replace('127.0.0.1:8080', 'replica1:8080')} }}"


@pytest.mark.parametrize("is_documented", [False, True])
def test_nginx_logs_failures_without_ids(tmp_path, is_documented):
    config = documented_nginx() if is_documented else None
    with nginx(tmp_path, [free_port()] * 3, config) as front:
        assert front.get("/v1/retrieve?user=ana-private").status_code == 502
        assert front.put("/v1/users/ana-private", content=b" " * 9_000_000).status_code == 413
    log = (tmp_path / "nginx.log").read_text()
    assert "ana-private" not in log and "502" in log


def test_events_that_nginx_sends_again_count_once(tmp_path):
    class CrashesAfterItsCommit(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            stored.append(server.post(self.path, content=body, headers=dict(self.headers)))

    stored, events = [], {"events": [{"user": "ana", "item": "sku-0001"}] * 2}
    with (
        serving(demo_home(tmp_path), SHORTLIST_ADMIN_KEY="key") as server,
        HTTPServer(("127.0.0.1", 0), CrashesAfterItsCommit) as crashing,
        nginx(tmp_path, [crashing.server_port, *[server.base_url.port] * 2]) as front,
    ):
        threading.Thread(target=crashing.handle_request, daemon=True).start()
        front.headers["Authorization"] = server.headers["Authorization"] = "Bearer key"
        for _ in range(2):
            assert front.post("/v1/events", json=events).status_code == 200
        assert [response.status_code for response in stored] == [200]
        assert len(server.get("/v1/users/ana").json()["history"]) == 4

"""What can be checked of deploy/ with no cluster and no Docker engine."""

import json
import shlex
import shutil
import subprocess

import kubernetes_validate
import pytest
import typer
import yaml

from shortlist.cli import app
from tests.services import DEPLOY, program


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
    found = {it["kind"]: it for it in yaml.safe_load_all(text)}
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


def test_the_compose_file_is_valid_and_has_the_replicas_that_nginx_names():
    command = [program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format=json"]
    secrets = {"SHORTLIST_ADMIN_KEY": "key", "POSTGRES_PASSWORD": "password"}
    services = json.loads(subprocess.check_output(command, env=secrets))["services"]
    for replica in services["nginx"]["depends_on"]:
        assert f"server {replica}:8080" in (DEPLOY / "nginx.conf").read_text()
        parse(services[replica]["command"])
    assert subprocess.run(command, env={}, capture_output=True).returncode

"""PostgreSQL, nginx and an S3 server, each started here, and each on loopback alone."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest

from benchmarks.harness.processes import free_port
from tests.servers import eventually

DEPLOY = Path(__file__).parents[1] / "deploy"
PASSWORD = "pw-that-must-not-leak"


def program(name):
    """Skips the test if it is missing, unless REQUIRE_SERVICES is set."""
    debian = ["/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
    if found := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *debian])):
        return found
    (pytest.fail if os.environ.get("REQUIRE_SERVICES") else pytest.skip)(f"{name} is not installed")


def is_listening(port):
    with closing(socket.socket()) as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class PostgresServer:
    def __init__(self, folder):
        self._data, self._port = folder / "data", free_port()
        self._how = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, "nobody")
            self._how["user"] = "nobody"
        options = ["--username=shortlist", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        initdb = [program("initdb"), *options, "--encoding=UTF8", "--no-locale", self._data]
        subprocess.run(initdb, check=True, **self._how)
        self.start()

    def start(self):
        options = ["-h", "127.0.0.1", "-p", str(self._port), "-k", "", "-N", "300"]
        command = [program("postgres"), "-D", self._data, *options]
        self._process = subprocess.Popen(command, **self._how)
        eventually(lambda: psycopg.pq.PGconn.ping(self._url("postgres").encode()) == 0)

    def stop(self):
        """With no warning to its clients, and no checkpoint."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Connections stay open and get no answer, as when the network is cut."""
        parent = psutil.Process(self._process.pid)
        parent.suspend()
        children = parent.children()
        for child in children:
            child.suspend()
        try:
            yield
        finally:
            for process in (*children, parent):
                process.resume()

    def new_url(self):
        """Of an empty schema, which is far quicker to make than a database."""
        name, url = f"s{secrets.token_hex(6)}", self._url("postgres")
        with psycopg.connect(url) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{url}?options=-csearch_path%3D{name}"

    def _url(self, database):
        return f"postgresql://shortlist:{PASSWORD}@127.0.0.1:{self._port}/{database}"


@contextmanager
def postgres_server():
    with tempfile.TemporaryDirectory() as folder:
        server = PostgresServer(Path(folder))
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def s3_server():
    """SeaweedFS. Yields the environment that sends an S3 client there, and nowhere else."""
    command = [
        program("weed"),
        "-logtostderr",
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
    ]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"]
    command += ["-volume.max=100", "-volume.minFreeSpace=10MiB", "-master.peers=none"]
    names = [
        f"{service}.port{kind}"
        for service in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = {name: free_port() for name in names}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    environment = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with tempfile.TemporaryDirectory() as folder:
        command += [f"-dir={folder}", *(f"-{name}={port}" for name, port in ports.items())]
        command += [
            f"-{service}.localSocket={folder}/{service}.socket" for service in ("filer", "s3")
        ]
        with subprocess.Popen(
            command, cwd=folder, env=environment | {"HOME": folder}, stderr=subprocess.DEVNULL
        ) as process:
            try:
                eventually(lambda: is_listening(ports["s3.port"]), 60)
                yield environment
                assert_on_loopback(process)
            finally:
                process.kill()


def assert_on_loopback(process):
    ends = [
        end
        for connection in psutil.Process(process.pid).net_connections()
        for end in connection[3:5]
        if end
    ]
    assert {end.ip.removeprefix("::ffff:") for end in ends} == {"127.0.0.1"}


@contextmanager
def nginx(folder, ports, config=None):
    """By default deploy/nginx.conf, in front of replicas on those ports. Yields a client of it.

    All that it logs goes to nginx.log in the folder.
    """
    port, config = free_port(), config or (DEPLOY / "nginx.conf").read_text()
    config = re.sub(r"/dev/stderr|/var/log/nginx/[\w.-]+", f"{folder}/nginx.log", config)
    config = config.replace("listen 8080", f"listen 127.0.0.1:{port}")
    for number, replica in enumerate(ports, 1):
        config = config.replace(f"replica{number}:8080", f"127.0.0.1:{replica}")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(config.replace("http {", "http {" + paths))
    command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"]
    # Under root, its workers would be nobody, who cannot keep a large body in the folder.
    settings = "daemon off; pid nginx.pid;" + " user root;" * (os.geteuid() == 0)
    with subprocess.Popen([*command, "-g", settings]) as process:
        try:
            eventually(lambda: is_listening(port))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
                client.timeout = 30
                yield client
            assert_on_loopback(process)
        finally:
            process.terminate()

import ipaddress
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from shortlist.engine import Engine
from shortlist_index.store.releases import ReleaseStore
from tests.shops import fan, ids, import_release


@contextmanager
def two_ranks(home, *options):
    """Train on users who each keep to one of four tastes."""
    rows = [
        f"u{user},t{user % 4}-{(user // 4 + step) % 10}" for user in range(80) for step in range(5)
    ]
    (home / "log.csv").write_text("\n".join(["user_id,item_id", *rows]))
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file"),
        *("-m", "shortlist", "train", home / "log.csv", "--home", home, "--dim=16", *options),
    ]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TMPDIR": str(home)}
    with psutil.Popen(command, stdout=subprocess.PIPE, env=environment) as torchrun:
        try:
            yield torchrun
        finally:
            if torchrun.poll() is None:
                torchrun.terminate()


def listening(torchrun):
    """The addresses that it and all its descendants listen on, until it ends."""
    addresses, deadline = set(), time.monotonic() + 240
    while torchrun.poll() is None:
        assert time.monotonic() < deadline
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # One has just ended.
            for process in (torchrun, *torchrun.children(recursive=True)):
                sockets = process.net_connections()
                addresses |= {
                    connection.laddr.ip
                    for connection in sockets
                    if connection.status == psutil.CONN_LISTEN
                }
        time.sleep(0.2)
    return addresses


@pytest.mark.long
def test_two_ranks_publish_one_release(tmp_path):
    with two_ranks(tmp_path, "--json") as torchrun:
        addresses = listening(torchrun)
        report, _ = torchrun.communicate()
    assert torchrun.returncode == 0
    assert {ipaddress.ip_address(address).is_loopback for address in addresses} == {True}
    built = json.loads(report)
    assert built["quality"]["cases"] == 80  # So it trained twice.
    assert ReleaseStore(tmp_path).promoted() == [built["release"]]
    engine = Engine.open(tmp_path)
    answers = [engine.retrieve(user=f"u{user}", k=1, sources=["ann"]) for user in range(4)]
    assert [ids(answer)[0][:2] for answer in answers] == ["t0", "t1", "t2", "t3"]


def test_a_rank_that_dies_fails_the_build_and_leaves_the_live_release(tmp_path):
    home = import_release(tmp_path, "abc", fan(3), [])
    live, folders = ReleaseStore(home).promoted(), set(home.glob("releases/*/"))
    with two_ranks(home, "--epochs=1000000000") as torchrun:
        deadline = time.monotonic() + 240
        while set(home.glob("releases/*/")) == folders:  # Until rank 0 has begun its release.
            assert time.monotonic() < deadline
            assert torchrun.poll() is None
            time.sleep(0.05)
        started = torchrun.children(recursive=True)
        next(child for child in torchrun.children() if child.environ()["RANK"] == "1").kill()
        torchrun.communicate(timeout=120)
    assert torchrun.returncode == 1
    _, left = psutil.wait_procs(started, timeout=10)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []
    assert ReleaseStore(home).promoted() == live
    assert sorted(ids(Engine.open(home).retrieve())) == ["a", "b", "c"]

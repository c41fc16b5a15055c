"""How many cores a server may use."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Those that this process may run on, within the quota of its container or its service."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in _quota_files(root):
        with suppress(OSError, ValueError):  # No such group, or its quota is "max".
            quota, period = (int(word) for file in files for word in file.read_text().split())
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def _quota_files(root: Path) -> Iterator[list[Path]]:
    """Of our cgroups and all above them, in v2 or v1. A container has its own at the very top."""
    mount = root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                if not controllers:
                    yield [mount / group / "cpu.max"]
                elif "cpu" in controllers.split(","):
                    folder = mount / "cpu" / group
                    yield [folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"]

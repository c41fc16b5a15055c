"""Benchmarks that run Shortlist beside a peer, on one machine, in one run.

Each name here is a `make bench-NAME`, but for `harness` and `baseline`, which they share.
"""

import os

# ONNX Runtime reads this at its first import, and reports usage without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

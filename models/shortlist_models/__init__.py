"""Event logs, and the models that are learned from them."""

import os

# ONNX Runtime reads this at its first import, and reports usage without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

"""The benchmarks, which are not part of the wheel.

`make bench-NAME` runs the module or package NAME. `harness` and `baseline` hold shared code.
"""

import os

# ONNX Runtime reads this at its first import, and reports usage without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

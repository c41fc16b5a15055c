"""The exported models, as ONNX Runtime serves them."""

import os
from importlib import import_module

_OPT_OUT = "ORT_DISABLE_TELEMETRY"


def _import_without_telemetry() -> None:
    """ONNX Runtime reports usage unless this is set at its first import, when it reads it once.

    The variable is then taken away again, since the process may be someone else's backend.
    """
    if _OPT_OUT in os.environ:
        return
    os.environ[_OPT_OUT] = "1"
    try:
        import_module("onnxruntime").disable_telemetry_events()
    finally:
        del os.environ[_OPT_OUT]


_import_without_telemetry()

"""Opening an ONNX model for serving."""

from pathlib import Path

import onnxruntime

from shortlist_index.errors import InputError, ShortlistError


class ModelError(ShortlistError):
    """A model failed on the inputs that it was given."""


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # A worker has one core, and idle threads spin.
    options.log_severity_level = 4  # Failures are raised, so logging would repeat them.
    try:
        return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise InputError(f"{path} cannot be loaded as an ONNX model: {error}") from error

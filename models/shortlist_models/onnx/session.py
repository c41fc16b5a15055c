"""ONNX Runtime sessions for serving, on the CPU or on a GPU."""

import re
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from shortlist_index.errors import DeviceError, InputError, ShortlistError

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


Inputs = dict[str, NDArray[Any]]


class Session(Protocol):
    """The part of an ONNX Runtime session that a tower calls."""

    def run(self, outputs: list[str], inputs: Inputs, /) -> list[Any]: ...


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


def numpy_type(described: onnxruntime.NodeArg) -> np.dtype[np.generic]:
    name = described.type.removeprefix("tensor(").removesuffix(")")
    if not re.fullmatch(r"u?int(8|16|32|64)|float(16)?|double|bool|string", name):
        raise InputError(
            f"The model's input {described.name!r} is a {described.type}. "
            "Export it to take a tensor of integers, floats, booleans or strings."
        )
    return np.dtype(_NUMPY_NAMES.get(name, name))


_CUDA = "CUDAExecutionProvider"


def open_cuda_session(path: Path) -> onnxruntime.InferenceSession:
    if _CUDA not in onnxruntime.get_available_providers():
        raise DeviceError("This ONNX Runtime is built for CPUs only.")
    onnxruntime.preload_dlls()  # Finds the CUDA libraries that pip installed.
    providers = [(_CUDA, {"use_tf32": 0})]  # Keep the digits that the tower was checked with.
    try:
        session = onnxruntime.InferenceSession(str(path), providers=providers, enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise DeviceError(f"ONNX Runtime cannot load the tower on the GPU: {error}") from None
    if session.get_providers()[0] != _CUDA:  # With a library missing, it only logs.
        raise DeviceError("ONNX Runtime cannot load CUDA 13 and cuDNN 9.")
    return session

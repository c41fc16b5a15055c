"""Opening an ONNX model on the GPU, with no silent fall back to the CPU."""

from pathlib import Path

import onnxruntime

from shortlist_index.errors import DeviceError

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

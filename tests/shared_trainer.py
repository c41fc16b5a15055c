"""The trainer process that tests share. It is the real one, with less set-up for each export."""

import gc
import runpy
from functools import cache

from torch.onnx._internal.exporter._registration import ONNXRegistry

if __name__ == "__main__":
    # PyTorch builds this table of operators anew for each export, by parsing their source.
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
    gc.freeze()  # An export sets off many full collections.
    runpy.run_module("shortlist_models.two_tower.worker", run_name="__main__")

"""Writes the user tower as ONNX, and checks the file against PyTorch."""

import logging
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from shortlist_index.arrays import Floats
from shortlist_index.errors import ShortlistError
from shortlist_models.training.towers import UserTower

INPUTS = ("history_vectors", "history_mask")
CHECKED_BATCH_SIZES = (1, 2, 33)
TOLERANCE = 1e-4


def export_user_tower(tower: UserTower, item_vectors: Floats, path: Path) -> None:
    tower.eval()
    # An example batch of 1 could be taken for a fixed size.
    example = _random_histories(item_vectors, 2, tower.history_length)
    batch = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # They concern PyTorch's own internals.
        program = torch.onnx.export(
            tower,
            tuple(map(torch.from_numpy, example)),
            input_names=INPUTS,
            output_names=["query"],
            dynamic_shapes=({0: batch}, {0: batch}),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with paths of the machine that trained.
    program.save(path, external_data=False)
    check_export(tower, item_vectors, path)


def check_export(tower: UserTower, item_vectors: Floats, path: Path) -> None:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for batch_size in CHECKED_BATCH_SIZES:
        inputs = _random_histories(item_vectors, batch_size, tower.history_length)
        with torch.no_grad():
            expected = tower(*map(torch.from_numpy, inputs)).numpy()
        (found,) = session.run(None, dict(zip(INPUTS, inputs, strict=True)))
        difference = np.abs(found - expected).max()
        if not difference <= TOLERANCE:  # NaN fails too.
            raise ShortlistError(
                f"The exported user tower differs from PyTorch's by {difference:.2g} on a batch "
                f"of {batch_size}, where {TOLERANCE} is allowed. Install the versions of torch "
                "and onnxruntime that Shortlist's constraints file names, and train again."
            )


def _random_histories(item_vectors: Floats, count: int, length: int) -> tuple[Floats, Floats]:
    """Histories that range from full to empty."""
    rows = np.random.default_rng(0).integers(len(item_vectors), size=(count, length))
    mask = (np.arange(length) >= np.linspace(0, length, count)[:, None]).astype(np.float32)
    return item_vectors[rows] * mask[:, :, None], mask

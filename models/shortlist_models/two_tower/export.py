"""Writes the towers as ONNX, and checks the user tower's file against PyTorch."""

import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx.external_data_helper import set_external_data

from shortlist_index.arrays import Floats
from shortlist_index.errors import ShortlistError
from shortlist_index.store.files import save_json
from shortlist_models.onnx.feeds import TOWER_FILE
from shortlist_models.onnx.item_tower import ITEM_TOWER_FILE, VOCABULARY_FILE
from shortlist_models.onnx.session import open_session
from shortlist_models.two_tower.graphs import feed_circumstances, item_tower_graph
from shortlist_models.two_tower.model import TwoTowers

INPUTS = ("history_vectors", "history_mask", "circumstances")
CHECKED_BATCH_SIZES = (1, 2, 33)
TOLERANCE = 1e-4


def export_towers(model: TwoTowers, item_vectors: Floats, folder: Path) -> None:
    """This moves the user tower to the CPU, and so ends training."""
    model.users.cpu()
    model.told.weights = model.told.weights.cpu()
    onnx.save(_user_tower_graph(model, item_vectors), folder / TOWER_FILE)
    check_export(model, item_vectors, folder / TOWER_FILE)
    if model.layout.items.columns:
        save_json(folder / VOCABULARY_FILE, model.layout.items)
        graph = item_tower_graph(model.items.tokens.weights.cpu().numpy())
        weights = folder / f"{ITEM_TOWER_FILE}.data"  # Apart, so that workers map and share them.
        set_external_data(graph.graph.initializer[0], weights.name)
        weights.write_bytes(b"")  # ONNX appends.
        onnx.save(graph, folder / ITEM_TOWER_FILE)


def check_export(model: TwoTowers, item_vectors: Floats, path: Path) -> None:
    session = open_session(path)
    for batch_size in CHECKED_BATCH_SIZES:
        histories = _random_histories(item_vectors, batch_size, model.users.history_length)
        events = np.random.default_rng(0).choice(model.examples.event, batch_size)
        with torch.no_grad():
            told = model.told.embed(model.circumstances.bags(events))
            expected = model.users(*map(torch.from_numpy, histories), told).numpy()
        inputs = dict(zip(INPUTS, histories, strict=False)) | model.circumstances.feeds(events)
        difference = np.abs(session.run(None, inputs)[0] - expected).max()
        if not difference <= TOLERANCE:  # NaN fails too.
            raise ShortlistError(
                f"The exported user tower differs from PyTorch's by {difference:.2g} on a batch "
                f"of {batch_size}, where {TOLERANCE} is allowed. Install the versions of torch "
                "and onnxruntime that Shortlist's constraints file names, and train again."
            )


def _user_tower_graph(model: TwoTowers, item_vectors: Floats) -> onnx.ModelProto:
    told = model.layout.circumstances
    # An example batch of 1 could be taken for a fixed size.
    example = [*_random_histories(item_vectors, 2, model.users.history_length)]
    if told.columns:
        example.append(np.zeros((2, model.layout.dim), np.float32))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # They concern PyTorch's own internals.
        program = torch.onnx.export(
            model.users,
            tuple(map(torch.from_numpy, example)),
            input_names=INPUTS[: len(example)],
            output_names=["query"],
            dynamic_shapes=({0: torch.export.Dim("batch")},) * len(example),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with paths of the machine that trained.
    graph: onnx.ModelProto = program.model_proto
    if told.columns:
        feed_circumstances(graph, told, model.told.weights.numpy())
    return graph


def _random_histories(item_vectors: Floats, count: int, length: int) -> tuple[Floats, Floats]:
    """Histories that range from full to empty."""
    rows = np.random.default_rng(0).integers(len(item_vectors), size=(count, length))
    mask = (np.arange(length) >= np.linspace(0, length, count)[:, None]).astype(np.float32)
    return item_vectors[rows] * mask[:, :, None], mask

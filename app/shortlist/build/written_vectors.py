"""Vectors for a build that trains nothing: `import`, and re-indexing."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.build.assemble import Model
from shortlist.journal.snapshot import Snapshot
from shortlist.release import Release
from shortlist_models.data.dataset import Dataset
from shortlist_models.onnx.item_tower import embedder


def model_of(release: Release, files: Path) -> Model:
    """A release's own model, with its files copied, to build another release around."""
    metadata, lines = release.metadata, release.item_lines
    for name in metadata.model_files:
        shutil.copy(release.folder / name, files / name)
    return Model(
        release.vectors[np.argsort(lines)],
        metadata.tower,
        files,
        metadata.metric,
        metadata.blend,
        metadata.quality,
        origin=metadata.origin,
        training=metadata.training,
        space=metadata.space,
        vectorless=lines[release.vectorless],
        ranker=metadata.ranker,
        verdict=metadata.verdict,
    )


def with_written_vectors(model: Model, dataset: Dataset, snapshot: Snapshot) -> Model:
    """Cover the items that the API added, and take the vectors that it brought in this space."""
    count, (given, width) = len(dataset.items), model.vectors.shape
    brought = {
        it.id: np.frombuffer(it.vector.values, np.float32)
        for it in snapshot.items
        if it.vector and it.vector.space == model.space
    }
    unplaced = np.concatenate([model.vectorless, np.arange(given, count, dtype=np.int32)])
    if not brought and not len(unplaced):
        return model
    vectors = np.empty((count, width), np.float32)
    vectors[:given] = model.vectors
    vectors[unplaced] = embedder(model.files, width)(dataset.items.take(unplaced))
    vectors[np.intersect1d(unplaced, dataset.absent)] = 0  # Their fields come when they are put.
    if brought:
        lines = pc.index_in(pa.array([*brought]), dataset.items["id"].combine_chunks()).to_numpy()
        vectors[lines] = [*brought.values()]
        unplaced = np.union1d(unplaced, lines).astype(np.int32)
    return replace(model, vectors=vectors, vectorless=unplaced[~vectors[unplaced].any(axis=1)])

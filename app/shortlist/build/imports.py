"""The fit step of builds that train no tower: `import`, a re-index, and an empty release."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.build.blend import fit_blends
from shortlist.build.context import BuildContext, Model
from shortlist.build.holdout import holdout_after
from shortlist.build.merge import Merged
from shortlist.build.ranker import fit_ranker
from shortlist.build.text import for_item_tower
from shortlist.build.towers import (
    TowerOptions,
    check_width,
    copy_onnx,
    describe_ranker,
    describe_tower,
    options_for,
)
from shortlist.build.writer import space_of
from shortlist.release import Metric, Release
from shortlist_index import times
from shortlist_index.arrays import LARGEST_VALUE, Matrix
from shortlist_index.errors import InputError
from shortlist_index.kernels.magnitude import is_usable
from shortlist_index.search.partition import CHUNK_ROWS
from shortlist_index.store.files import load_array
from shortlist_models.data.dataset import Dataset
from shortlist_models.onnx.feeds import TOWER_FILE, VECTOR_FEEDS
from shortlist_models.onnx.item_tower import embedder
from shortlist_models.onnx.user_tower import ITEM_LENGTHS_FILE
from shortlist_models.ranker.model import RANKER_FILE

MAX_WIDTH = 8192
_LENGTH_OF_A_NEW_ITEM = np.ones(1, np.float32)
"""It goes last, since an item that is not in the file has the line -1."""


@dataclass(frozen=True)
class ImportTask:
    """What `import` was asked for."""

    vectors: Path
    metric: Metric
    tower: Path | None
    ranker: Path | None
    feeding: TowerOptions
    check: Path | None
    trained_until: datetime | None
    text_model: str | None


def import_model(task: ImportTask, given: Dataset, merged: Merged, context: BuildContext) -> Model:
    """Take the user's model. With `trained_until`, fit the blend and a ranker on later events."""
    context.progress.announce("Checking the model")
    listed = replace(given, items=given.items.slice(0, given.listed_items))
    model = _with_written_vectors(_read_model(task, listed, context.model_folder), merged, context)
    if task.trained_until is None:
        return model
    dataset = merged.dataset
    holdout = holdout_after(context.log(dataset), times.from_datetime(task.trained_until))
    model = fit_blends(dataset, holdout, model, context)
    return model if model.ranker else fit_ranker(dataset, holdout, model, context)


def reuse_model(live: Release, merged: Merged, context: BuildContext) -> Model:
    """The live model as it is, with a vector for every item that was written since."""
    metadata = live.metadata
    for name in metadata.model_files:
        shutil.copy(live.folder / name, context.model_folder)
    model = Model(
        vectors=live.vectors[np.argsort(live.item_lines)],
        tower=metadata.tower,
        origin=metadata.origin,
        metric=metadata.metric,
        space=metadata.space,
        vectorless=live.item_lines[live.vectorless],
        training=metadata.training,
        tower_class=metadata.tower_class,
        blends=metadata.blends,
        is_fitted_without_times=metadata.is_fitted_without_times,
        quality=metadata.quality,
        ranker=metadata.ranker,
        verdict=metadata.verdict,
    )
    return _with_written_vectors(model, merged, context)


def empty_model(merged: Merged, context: BuildContext) -> Model:
    model = Model(np.empty((0, 1), np.float32), None, origin="empty", space="none")
    return _with_written_vectors(model, merged, context)


def _with_written_vectors(model: Model, merged: Merged, context: BuildContext) -> Model:
    """Embed the items that the API added, and apply the vectors that it was sent in this space."""
    dataset = merged.dataset
    count, (given, width) = len(dataset.items), model.vectors.shape
    written = {
        item.id: np.frombuffer(item.vector.values, np.float32)
        for item in merged.snapshot.items
        if item.vector and item.vector.space == model.space
    }
    unplaced = np.concatenate([model.vectorless, np.arange(given, count, dtype=np.int32)])
    if not written and not len(unplaced):
        return model
    vectors = np.empty((count, width), np.float32)
    vectors[:given] = model.vectors
    items = for_item_tower(dataset.items.take(unplaced), context)
    vectors[unplaced] = embedder(context.model_folder, width)(items)
    vectors[np.intersect1d(unplaced, dataset.absent)] = 0  # Their fields come when they are put.
    if written:
        lines = pc.index_in(pa.array([*written]), dataset.items["id"].combine_chunks()).to_numpy()
        vectors[lines] = [*written.values()]
        unplaced = np.union1d(unplaced, lines).astype(np.int32)
    return replace(model, vectors=vectors, vectorless=unplaced[~vectors[unplaced].any(axis=1)])


def _read_model(task: ImportTask, listed: Dataset, folder: Path) -> Model:
    tower_options = options_for(task.tower, task.feeding, task.ranker)
    if not task.tower and tower_options != TowerOptions():
        raise InputError("Options that describe a tower were given, but no --tower.")
    vectors = _read_vectors(task.vectors, listed)
    tower, ranker, feeds = None, None, set[str]()
    if task.tower:
        tower = describe_tower(task.tower, tower_options, listed)
        check_width(task.tower, tower, vectors.shape[1])
        copy_onnx(task.tower, folder / TOWER_FILE)
        feeds.update(tower.feeds.values())
    if task.ranker:
        ranker_options = options_for(task.ranker, task.feeding, task.tower)
        ranker = describe_ranker(task.ranker, ranker_options, listed)
        copy_onnx(task.ranker, folder / RANKER_FILE)
        feeds.update(ranker.fed.feeds.values(), ranker.candidates.feeds.values())
    if task.metric == "cosine" and feeds.intersection(VECTOR_FEEDS):
        # A cosine release holds unit vectors, but its models are fed them as they were given.
        lengths = [
            np.linalg.norm(chunk, axis=1).astype(np.float32) for _, chunk in _chunks(vectors)
        ]
        np.save(folder / ITEM_LENGTHS_FILE, np.concatenate([*lengths, _LENGTH_OF_A_NEW_ITEM]))
    return Model(vectors, tower, "import", task.metric, space_of(vectors), ranker=ranker)


def _read_vectors(path: Path, dataset: Dataset) -> Matrix:
    try:
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                raise InputError(
                    f"--vectors {path} is an archive, such as .npz or .pt. "
                    "Write the one array of item vectors to a .npy file, with `numpy.save`."
                )
        vectors = load_array(path)
    except OSError as error:
        raise InputError(f"--vectors {path} cannot be read: {error.strerror}.") from None
    except (ValueError, EOFError):
        raise InputError(f"--vectors {path} is not a whole array from `numpy.save`.") from None
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu" or not vectors.shape[1]:
        raise InputError(
            f"--vectors {path} holds {vectors.dtype} of shape {vectors.shape}. "
            "It needs numbers of shape [items, width], from `numpy.save`."
        )
    if vectors.shape[1] > MAX_WIDTH:
        raise InputError(f"--vectors {path} is past the limit of {MAX_WIDTH:,} dimensions.")
    if len(vectors) != len(dataset.items):
        raise InputError(
            f"--vectors {path} has {len(vectors):,} rows, but the items file has "
            f"{len(dataset.items):,}. Row i of the vectors must be row i of the items."
        )
    for start, chunk in _chunks(vectors):
        if not is_usable(chunk):
            row = start + [*map(is_usable, chunk)].index(False)
            raise InputError(
                f"--vectors {path}: row {row:,} (item {dataset.items['id'][row].as_py()!r}) holds "
                f"NaN, infinity or a value above {LARGEST_VALUE:g}. Fix or remove that item."
            )
    return vectors


def _chunks(vectors: Matrix) -> Iterator[tuple[int, Matrix]]:
    """At least as wide as float32: in float16, infinity is within any bound."""
    wide = np.promote_types(vectors.dtype, np.float32)
    for start in range(0, len(vectors), CHUNK_ROWS):
        yield start, vectors[start : start + CHUNK_ROWS].astype(wide, copy=False)

"""`import`: take the user's own item vectors and tower."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from shortlist.build.assemble import Model, space_of
from shortlist.build.towers import TowerOptions, check_width, copy_tower, describe_tower
from shortlist.release import Metric
from shortlist_index.arrays import LARGEST_VALUE, Matrix, is_usable
from shortlist_index.errors import InputError
from shortlist_index.search.partition import CHUNK_ROWS
from shortlist_index.store.files import load_array
from shortlist_models.data.dataset import Dataset
from shortlist_models.onnx.feeds import TOWER_FILE, VECTOR_FEEDS
from shortlist_models.onnx.user_tower import ITEM_LENGTHS_FILE

MAX_WIDTH = 8192
_OF_A_NEW_ITEM = np.ones(1, np.float32)
"""The length at line -1."""


def import_model(
    folder: Path,
    dataset: Dataset,
    vectors: Path,
    metric: Metric,
    tower: Path | None,
    options: TowerOptions,
) -> Model:
    if not tower and options != TowerOptions():
        raise InputError("Options that describe a tower were given, but no --tower.")
    matrix = _read_vectors(vectors, dataset)
    model = Model(matrix, None, folder, metric, origin="import", space=space_of(matrix))
    if not tower:
        return model
    settings = describe_tower(tower, options, dataset)
    check_width(tower, settings, matrix.shape[1])
    copy_tower(tower, folder / TOWER_FILE)
    keep_lengths(model, settings.feeds.values())
    return replace(model, tower=settings)


def keep_lengths(model: Model, feeds: Iterable[str]) -> None:
    """A cosine release holds unit vectors, but its models are fed them as they were given."""
    if model.metric == "cosine" and any(feed in VECTOR_FEEDS for feed in feeds):
        lengths = [
            np.linalg.norm(it, axis=1).astype(np.float32) for _, it in _chunks(model.vectors)
        ]
        np.save(model.files / ITEM_LENGTHS_FILE, np.concatenate([*lengths, _OF_A_NEW_ITEM]))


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
        unusable = np.flatnonzero(~is_usable(chunk))
        if len(unusable):
            row = start + int(unusable[0])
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

"""The synthetic workload: a seeded catalogue, event log and user tower, cached between runs.

An item's vector is 0.7 x its topic + 0.5 x its niche + 0.5 x low-rank noise, normalised. Each user
takes their events from three niches, so a query lands between clusters, as real ones do.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import typer
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from shortlist_index.arrays import Floats, Rows, unit_length

WIDTH = 128
HIDDEN_WIDTH = 512
TOPICS = 200
NICHES = 5_000
NOISE_RANK = 24
USERS = 100_000
EVENTS_PER_USER = 20
NICHES_PER_USER = 3
QUERIES = 2_000
CHUNK_ROWS = 100_000

ITEM_PREFIX = "item-"
USER_PREFIX = "user-"


def cached_folder(folder: Path, fill: Callable[[Path], object]) -> Path:
    """Fill a folder unless it exists. An interrupted run never leaves one that looks finished."""
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        fill(unfinished)
        unfinished.rename(folder)
    return folder


@dataclass(frozen=True)
class Workload:
    """The files of one workload. `item-7` is row 7 of the items and of the vectors."""

    folder: Path

    @property
    def items(self) -> Path:
        return self.folder / "items.parquet"

    @property
    def vectors(self) -> Path:
        return self.folder / "vectors.npy"

    @property
    def events(self) -> Path:
        return self.folder / "events.parquet"

    @property
    def tower(self) -> Path:
        return self.folder / "tower.onnx"

    @property
    def queries(self) -> Path:
        """Row 7 is the tower's output for `user-7`."""
        return self.folder / "queries.npy"

    def histories(self) -> Rows:
        """Item rows [users, EVENTS_PER_USER], oldest first. Row 7 is `user-7`."""
        ids = pq.read_table(self.events, columns=["item_id"])["item_id"]
        rows: Rows = pc.utf8_slice_codeunits(ids, len(ITEM_PREFIX)).cast(pa.int32()).to_numpy()
        return rows.reshape(-1, EVENTS_PER_USER)


def generate(folder: Path, items: int, seed: int, users: int = USERS) -> Workload:
    """Write a workload, holding only a few integers per item in memory."""
    folder.mkdir(parents=True, exist_ok=True)
    workload = Workload(folder)
    rng = np.random.default_rng(seed)
    niches = rng.integers(NICHES, size=items, dtype=np.int32)
    write_vectors(workload.vectors, niches, rng)
    write_items(workload.items, niches, rng)
    histories = draw_histories(niches, users, rng)
    write_events(workload.events, histories, rng)
    onnx.save(build_tower(rng), workload.tower)
    np.save(workload.queries, run_tower(workload, histories[:QUERIES]))
    return workload


def cached(data: Path, items: int, seed: int) -> Workload:
    """Return the workload kept under `data`, generating it the first time."""
    size = f"{items // 1_000_000}m" if items % 1_000_000 == 0 else str(items)
    fill = partial(generate, items=items, seed=seed)
    return Workload(cached_folder(data / f"{size}-seed{seed}", fill))


def topic_of(niches: Rows) -> Rows:
    return niches % TOPICS


def numbered(prefix: str, numbers: NDArray[np.integer]) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def write_vectors(path: Path, niches: Rows, rng: Generator) -> None:
    topic_vectors, niche_vectors, noise_basis = (
        unit_length(rng.standard_normal((count, WIDTH), np.float32))
        for count in (TOPICS, NICHES, NOISE_RANK)
    )
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(niches), WIDTH)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(niches), CHUNK_ROWS):
            chunk = niches[start : start + CHUNK_ROWS]
            factors = rng.standard_normal((len(chunk), NOISE_RANK), np.float32)
            noise = unit_length(factors @ noise_basis)
            mixed = 0.7 * topic_vectors[topic_of(chunk)] + 0.5 * niche_vectors[chunk] + 0.5 * noise
            unit_length(mixed).tofile(file)


def write_items(path: Path, niches: Rows, rng: Generator) -> None:
    schema = pa.schema(
        {"id": pa.string(), "category": pa.string(), "price": pa.float64(), "in_stock": pa.bool_()}
    )
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, len(niches), CHUNK_ROWS):
            chunk = niches[start : start + CHUNK_ROWS]
            columns = {
                "id": numbered(ITEM_PREFIX, start + np.arange(len(chunk))),
                "category": numbered("topic-", topic_of(chunk)),
                "price": rng.lognormal(3.5, 0.8, len(chunk)).round(2),
                "in_stock": rng.random(len(chunk)) < 0.9,
            }
            writer.write_table(pa.table(columns, schema))


def draw_histories(niches: Rows, users: int, rng: Generator) -> Rows:
    by_niche = np.argsort(niches, kind="stable").astype(np.int32)
    sizes = np.bincount(niches)
    starts = sizes.cumsum() - sizes
    tastes = rng.choice(np.flatnonzero(sizes), (users, NICHES_PER_USER))
    choices = rng.integers(NICHES_PER_USER, size=(users, EVENTS_PER_USER))
    visited = np.take_along_axis(tastes, choices, axis=1)
    histories: Rows = by_niche[starts[visited] + rng.integers(sizes[visited])]
    return histories


def write_events(path: Path, histories: Rows, rng: Generator) -> None:
    month_s = 30 * 24 * 3600
    elapsed = np.sort(rng.integers(month_s, size=histories.shape), axis=1)
    columns = {
        "user_id": numbered(USER_PREFIX, np.arange(len(histories)).repeat(EVENTS_PER_USER)),
        "item_id": numbered(ITEM_PREFIX, histories.ravel()),
        "timestamp": np.datetime64("2025-01-01", "s") + elapsed.ravel(),
    }
    pq.write_table(pa.table(columns), path)


def build_tower(rng: Generator) -> onnx.ModelProto:
    """The masked mean of the history's vectors, then a residual block that nudges it."""
    weights = {
        "expand": rng.normal(0, WIDTH**-0.5, (WIDTH, HIDDEN_WIDTH)).astype(np.float32),
        "project": rng.normal(0, 0.2 * HIDDEN_WIDTH**-0.5, (HIDDEN_WIDTH, WIDTH)).astype(
            np.float32
        ),
        "one": np.ones(1, np.float32),
        "history_axis": np.array([1]),
        "width_axis": np.array([2]),
    }
    node = helper.make_node
    nodes = [
        node("Unsqueeze", ["history_mask", "width_axis"], ["mask"]),
        node("Mul", ["history_vectors", "mask"], ["masked"]),
        node("ReduceSum", ["masked", "history_axis"], ["total"], keepdims=0),
        node("ReduceSum", ["history_mask", "history_axis"], ["count"]),
        node("Max", ["count", "one"], ["divisor"]),
        node("Div", ["total", "divisor"], ["mean"]),
        node("MatMul", ["mean", "expand"], ["expanded"]),
        node("Relu", ["expanded"], ["hidden"]),
        node("MatMul", ["hidden", "project"], ["residual"]),
        node("Add", ["mean", "residual"], ["query"]),
    ]

    def batch_of(name: str, *shape: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])

    graph = helper.make_graph(
        nodes,
        "user_tower",
        inputs=[
            batch_of("history_vectors", EVENTS_PER_USER, WIDTH),
            batch_of("history_mask", EVENTS_PER_USER),
        ],
        outputs=[batch_of("query", WIDTH)],
        initializer=[numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])


def padded_feeds(tower: onnxruntime.InferenceSession, batch: int) -> dict[str, Floats]:
    """A tower's inputs, with room for a history's vectors at the end."""
    feeds = {
        spec.name: np.zeros((batch, *spec.shape[1:]), np.float32) for spec in tower.get_inputs()
    }
    feeds["history_mask"][:, -EVENTS_PER_USER:] = 1
    return feeds


def run_tower(workload: Workload, histories: Rows) -> Floats:
    tower = onnxruntime.InferenceSession(workload.tower)
    feeds = padded_feeds(tower, len(histories))
    feeds["history_vectors"][:, -EVENTS_PER_USER:] = np.load(workload.vectors, "r")[histories]
    queries: Floats = tower.run(None, feeds)[0]
    return queries


def main(
    folder: Path, items: Annotated[int, typer.Option(min=1)] = 1_000_000, seed: int = 0
) -> None:
    """Write a benchmark workload into FOLDER."""
    generate(folder, items, seed)


if __name__ == "__main__":
    typer.run(main)

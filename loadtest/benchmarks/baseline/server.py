"""The server to beat: the same job as Shortlist's, as a competent engineer would write it.

An async FastAPI route with pydantic models, ONNX Runtime and Faiss on one thread, histories and
neighbours in memory, and reciprocal rank fusion in a dict. Anything that makes it faster without
making it unusual belongs here.
"""

import gc
from pathlib import Path
from typing import Any, Literal

import faiss
import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import typer
import uvicorn
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

from benchmarks.baseline.indexes import NEIGHBOURS_FILE, index_path, read_plans
from benchmarks.harness.workload import EVENTS_PER_USER, USER_PREFIX, Workload, padded_feeds
from shortlist_index.arrays import Rows

RECENT_ITEMS = 5
POPULAR_ITEMS = 100
RANK_DAMPING = 60

Source = Literal["ann", "related", "popular"]


class Query(BaseModel):
    """The body of a request."""

    user: str
    k: int
    sources: tuple[Source, ...] = ("ann", "related", "popular")


class Item(BaseModel):
    """One item of an answer."""

    id: str
    score: float
    sources: list[str]


class Answer(BaseModel):
    """The body of a response."""

    items: list[Item]


class Recommender:
    """The baseline's pipeline: a tower, three sources, and reciprocal rank fusion."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        histories = workload.histories()
        self.histories = {f"{USER_PREFIX}{user}": rows for user, rows in enumerate(histories)}
        self.ids = pq.read_table(workload.items, columns=["id"])["id"].to_pylist()
        self.vectors = np.load(workload.vectors)
        self.neighbours = np.load(folder / NEIGHBOURS_FILE)
        self.popular = np.argsort(-np.bincount(histories.ravel()))[:POPULAR_ITEMS].tolist()
        self.searches = {
            k: (faiss.read_index(index_path(folder, k)), plan.parameters())
            for k, plan in read_plans(folder).items()
        }
        longest = max(max(self.searches) + EVENTS_PER_USER, POPULAR_ITEMS)
        self.rank_weights = [1 / (RANK_DAMPING + rank) for rank in range(longest)]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.tower = onnxruntime.InferenceSession(workload.tower, options)
        self.feeds = padded_feeds(self.tower, 1)

    def rankings(self, source: Source, history: Rows, k: int) -> Any:
        """Lists of rows, best first, padded with -1."""
        if source == "popular":
            return [self.popular]
        if source == "related":
            return self.neighbours[history[-RECENT_ITEMS:]].tolist()
        self.feeds["history_vectors"][0, -EVENTS_PER_USER:] = self.vectors[history]
        query = self.tower.run(None, self.feeds)[0]
        index, parameters = self.searches[k]
        return index.search(query, k + len(history), params=parameters)[1].tolist()

    def recommend(self, query: Query) -> list[dict[str, Any]]:
        history = self.histories[query.user]
        scores: dict[int, float] = {}
        sources: dict[int, list[str]] = {}
        for source in query.sources:
            for ranking in self.rankings(source, history, query.k):
                for row, weight in zip(ranking, self.rank_weights, strict=False):
                    if row not in scores:
                        scores[row] = weight
                        sources[row] = [source]
                    else:
                        scores[row] += weight
                        if source not in sources[row]:
                            sources[row].append(source)
        for row in (-1, *history.tolist()):
            scores.pop(row, None)
        best = sorted(scores, key=scores.__getitem__, reverse=True)[: query.k]
        # FastAPI turns dicts into the response model faster than Python code can build it.
        return [
            {"id": self.ids[row], "score": scores[row], "sources": sources[row]} for row in best
        ]


def create_app(recommender: Recommender) -> FastAPI:
    app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False})

    @app.post("/v1/retrieve", response_model=Answer)
    async def retrieve(query: Query) -> dict[str, Any]:
        if query.user not in recommender.histories or query.k not in recommender.searches:
            raise HTTPException(404, "The baseline serves only the workload's users and sizes.")
        return {"items": recommender.recommend(query)}

    @app.get("/readyz")
    async def ready() -> bool:
        return True

    return app


def main(workload: Path, folder: Path, port: int = 8080) -> None:
    """Serve WORKLOAD on loopback, with the indexes that the benchmark built in FOLDER."""
    faiss.omp_set_num_threads(1)
    app = create_app(Recommender(Workload(workload), folder))
    gc.collect()
    gc.freeze()
    uvicorn.run(app, port=port, loop="uvloop", access_log=False, log_level="warning")


if __name__ == "__main__":
    typer.run(main)

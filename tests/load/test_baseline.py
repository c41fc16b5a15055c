from collections import Counter
from itertools import permutations

import faiss
import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient

from benchmarks.baseline import indexes, server
from benchmarks.harness import workload
from benchmarks.harness.recall import TARGET_RECALL, GroundTruth
from benchmarks.harness.workload import cached_folder

ITEMS, USERS, K = 1_000, 40, 10


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return workload.generate(tmp_path_factory.mktemp("workload"), ITEMS, seed=1, users=USERS)


@pytest.fixture(scope="module")
def truth(small):
    return GroundTruth.of(small, K)


@pytest.fixture(scope="module")
def built(small, truth, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    indexes.build(folder, small, truth, [K])
    return folder


def test_a_seed_fixes_the_workload(small, tmp_path):
    again = workload.generate(tmp_path / "again", ITEMS, seed=1, users=USERS)
    other = workload.generate(tmp_path / "other", ITEMS, seed=2, users=USERS)
    for file in small.folder.iterdir():
        assert file.read_bytes() == (again.folder / file.name).read_bytes()
        assert file.read_bytes() != (other.folder / file.name).read_bytes()


def test_chunks_line_up_as_one_catalogue(tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "CHUNK_ROWS", 300)
    chunked = workload.generate(tmp_path, ITEMS, seed=1, users=USERS)
    vectors, items = np.load(chunked.vectors), pq.read_table(chunked.items)
    assert items["id"].to_pylist() == [f"item-{row}" for row in range(ITEMS)]
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    categories = items["category"].to_numpy()
    same_topic = (categories[:, None] == categories) & ~np.eye(ITEMS, dtype=bool)
    assert (vectors @ vectors.T)[same_topic].mean() == pytest.approx(0.5, abs=0.05)
    assert max(len(set(topics)) for topics in categories[chunked.histories()]) == 3


def test_truth_is_the_best_unseen_items(small, truth):
    scores = truth.queries @ np.load(small.vectors).T
    np.put_along_axis(scores, small.histories(), -np.inf, axis=1)
    best = np.argsort(-scores)[:, :K]
    assert truth.recall(best, K) == 1
    assert truth.recall(best[:, :4], K) == pytest.approx(0.4)


def test_neighbours_are_the_most_frequent_companions():
    histories = np.random.default_rng(0).integers(50, size=(60, 6), dtype=np.int32)
    counts = Counter(pair for rows in histories for pair in permutations(rows, 2))
    for item, listed in enumerate(indexes.neighbours(histories, items=51)):
        companions = [other for other in range(51) if other != item and counts[item, other]]
        expected = sorted(companions, key=lambda other: -counts[item, other])[:20]
        assert listed.tolist() == expected + [-1] * (20 - len(expected))


def test_the_baseline_probes_no_more_than_the_recall_needs(built, truth):
    plan = indexes.read_plans(built)[K]
    index = faiss.read_index(indexes.index_path(built, K))
    fewer = msgspec.structs.replace(plan, probes=plan.probes - 1)
    assert indexes.recall_of(index, fewer, truth, K) < TARGET_RECALL


def test_the_baseline_serves_k_unseen_items_at_the_target_recall(small, built, truth):
    client = TestClient(server.create_app(server.Recommender(small, built)))

    def rows(user, **fields):
        answer = client.post("/v1/retrieve", json={"user": f"user-{user}", "k": K, **fields})
        return [int(item["id"].removeprefix("item-")) for item in answer.json()["items"]]

    assert truth.recall([rows(user, sources=["ann"]) for user in range(USERS)], K) >= TARGET_RECALL
    for user, seen in enumerate(truth.seen):
        assert len(set(rows(user)) - set(seen)) == K


def test_an_interrupted_build_is_not_mistaken_for_a_finished_one(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_folder(tmp_path / "kept", interrupted)
    cached_folder(tmp_path / "kept", lambda folder: (folder / "whole").touch())
    kept = cached_folder(tmp_path / "kept", interrupted)
    assert [file.name for file in kept.iterdir()] == ["whole"]

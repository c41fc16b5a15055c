"""The blend's kernels equal plain NumPy at any size. The pipeline's oracle meets only a few."""

import numpy as np
import pytest

from shortlist.retrieval import interaction
from shortlist.retrieval.batches import bounds_of, joined
from shortlist_models.blend.model import BlendModel

ITEMS, NEWER = 40, 5
"""The last few items are newer than the tables of contents and of tokens."""


def random_batch(random, most_items):
    """Queries with no candidate or no item, and with counts around the size of a block."""
    sizes = [(0, 3), (9, 0), (1, 1), (8, most_items), (37, most_items - 1), (17, 5)]
    rows, items = (
        [random.integers(ITEMS, size=n, dtype=np.int32) for n in c]
        for c in zip(*sizes, strict=True)
    )
    return rows, items, [random.uniform(0.1, 3, len(own)).astype(np.float32) for own in items]


def plain(table, rows, items, weights, averaged=None):
    """[the mean similarity with the latest few if asked, and each head; candidates]."""
    if not len(items):
        return np.zeros((3 + (averaged is not None), len(rows)))
    similarities, ages = table[rows] @ table[items[::-1]].T, 1 + np.arange(len(items))
    heads = [
        (similarities.clip(0) ** power @ (weights[::-1] / weights.mean() / ages**decay))
        ** (1 / power)
        for power, decay in ((1, 0), (2, 1.5), (4, 0.3))
    ]
    means = [] if averaged is None else [similarities[:, :averaged].mean(axis=1)]
    return np.array([*means, heads[0] / len(items), *heads[1:]])


def assert_close(computed, expected):
    np.testing.assert_allclose(computed, np.hstack([*expected]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [1, 17, 64])
@pytest.mark.parametrize("lines", [1, 2, 4])
def test_attention_by_vectors_and_by_contents(width, lines):
    random = np.random.default_rng(width)
    rows, items, weights = random_batch(random, interaction.DENSE_ITEMS)
    candidates, latest = (joined(rows), bounds_of(rows)), (joined(weights), bounds_of(items))
    vectors = random.normal(size=(ITEMS, width)).astype(np.float32)
    out = np.zeros((lines, len(joined(rows))), np.float32)
    interaction.attend_by_vector(vectors, *candidates, vectors[joined(items)], *latest, out)
    assert_close(
        out, (plain(vectors, *own, 1)[:lines] for own in zip(rows, items, weights, strict=True))
    )

    contents = random.integers(-127, 128, (ITEMS - NEWER, width), np.int8)
    table, averaged = np.pad(contents / 127, [(0, NEWER), (0, 0)]), np.int32([3, 0, 1, 5, 2, 5])
    out[:] = 0
    interaction.attend_by_content(contents, *candidates, joined(items), *latest, averaged, out)
    assert_close(
        out,
        (plain(table, *own)[:lines] for own in zip(rows, items, weights, averaged, strict=True)),
    )


@pytest.mark.parametrize("most_items", [2, 16, 17, 48, interaction.SPARSE_ITEMS])
def test_attention_by_tfidf(most_items):
    random = np.random.default_rng(most_items)
    rows, items, weights = random_batch(random, most_items)
    table = random.random((ITEMS, 5000)) * (random.random((ITEMS, 5000)) < 0.004)
    table[:, :3] = random.random((ITEMS, 3))
    table[0] = table[-NEWER:] = 0
    owners, tokens = table.nonzero()
    offsets = owners.searchsorted(np.arange(ITEMS - NEWER + 1))
    tfidf = offsets, tokens.astype(np.int32), table[owners, tokens].astype(np.float32)
    out = np.zeros((3, len(joined(rows))), np.float32)
    latest = joined(items), joined(weights), bounds_of(items)
    interaction.attend_by_tfidf(*tfidf, joined(rows), bounds_of(rows), *latest, out)
    assert_close(out, (plain(table, *own) for own in zip(rows, items, weights, strict=True)))


@pytest.mark.parametrize("units", [0, 1, 6, 16])
@pytest.mark.parametrize("candidates", [0, 1, 16, 37])
def test_the_blend_scores_each_candidate_by_its_formula_whatever_the_others(units, candidates):
    normal = np.random.default_rng(0).normal
    linear, hidden, bias, output = (normal(size=s) for s in (5, (units, 5), units, units))
    weights = (array.tolist() for array in (linear, hidden, bias, output))
    model, features = BlendModel(*weights, tuple("abcde")), np.float32(normal(size=(5, candidates)))
    scores = model.score(features)
    assert_close(scores, [linear @ features + output @ (hidden @ features + bias[:, None]).clip(0)])
    assert model.score(features[:, 1:].copy()).tolist() == scores[1:].tolist()

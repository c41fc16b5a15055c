"""The ranking metrics, the splits and the fitting of the blend, against known answers."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shortlist_index.arrays import unit_length
from shortlist_models.blend.optimiser import Example, Lists, fit_blend_model
from shortlist_models.data.timeline import each_users_last, latest_share
from shortlist_models.metrics import Estimate, hit_rate, ndcg, recall
from shortlist_models.onnx.item_tower import CONTENT_SCALE, contents_of
from tests.models.logs import make_events


def test_metrics_give_the_known_values():
    hits, relevant = np.array([[1, 0, 1, 0, 0], [1, 1, 0, 0, 0], [0] * 5], bool), np.full(3, 3)
    assert recall(hits, relevant) == pytest.approx([0.667, 0.667, 0], abs=5e-4)
    assert ndcg(hits, relevant) == pytest.approx([0.704, 0.765, 0], abs=5e-4)
    assert hit_rate(hits).tolist() == [1, 1, 0]
    assert ndcg(np.array([[0, 1, 1]], bool), np.array([2])) == pytest.approx([0.693], abs=5e-4)


def test_an_interval_holds_the_true_mean_19_times_in_20():
    samples = np.random.default_rng(0).random((2000, 400)) < 0.3
    estimates = map(Estimate.of, samples.astype(float))
    covered = [abs(estimate.mean - 0.3) <= estimate.margin for estimate in estimates]
    assert 0.93 < np.mean(covered) < 0.97


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(0, 5)), min_size=1))
def test_a_split_holds_out_only_the_future_and_never_parts_a_tie(rows):
    events = make_events(*np.array(rows).T)
    by_time, last = latest_share(events, 0.3), each_users_last(events, 10)
    assert events.time[~by_time].max() < events.time[by_time].min(initial=2**62)
    for user in set(events.user):
        held, past = ((events.user == user) & side for side in (last, ~last))
        assert events.time[past].max() < events.time[held].min(initial=2**62)
        new = ~np.isin(events.item[held], events.item[past])
        assert held.any() == (len({*events.time[events.user == user]}) > 1)
        is_first_instant = events.time[past] == events.time[past].min()
        assert new.any() or {*events.item[past]} == {*events.item[past][is_first_instant]}


def test_the_gradients_are_those_of_the_listwise_loss():
    random = np.random.default_rng(0)
    weights = [random.normal(size=shape) for shape in (3, (4, 3), 4, 4)]
    features, is_positive = random.normal(size=(3, 5)), np.array([0, 1, 0, 1, 0], bool)

    def loss():
        linear, hidden, bias, output = weights
        scores = linear @ features + output @ np.maximum(hidden @ features + bias[:, None], 0)
        return np.log(np.exp(scores).sum()) - scores[is_positive].mean()

    lists = Lists.of([Example(features, is_positive, np.zeros(5))], scaled=np.asarray)
    for weight, gradient in zip(weights, lists.gradients(weights), strict=True):
        for index in np.ndindex(weight.shape):
            before = loss()
            weight[index] += 1e-6
            assert (loss() - before) / 1e-6 == pytest.approx(gradient[index], abs=1e-4)


def test_the_network_learns_what_a_weighted_sum_cannot():
    features = np.random.default_rng(0).normal(5, 2, size=(3000, 2, 10)).astype(np.float32)
    nearest = np.abs(features[:, 0] - 5).argmin(axis=1)
    network = fit_blend_model(
        [
            Example(case, np.arange(10) == best, np.zeros(10))
            for case, best in zip(features, nearest, strict=True)
        ],
        [],
    )
    chosen = [network.score(case).argmax() for case in features]
    assert np.mean(chosen == nearest) > 0.7


def test_with_few_examples_the_network_stays_near_its_prior():
    """The prior trusts the first feature, and the examples are noise."""
    features = np.random.default_rng(0).normal(size=(1000, 18, 50)).astype(np.float32)
    network = fit_blend_model(
        [Example(case, np.arange(50) == 0, np.zeros(50)) for case in features[:5]], [1]
    )
    scores = np.concatenate([network.score(case) for case in features])
    assert np.corrcoef(scores, features[:, 0].ravel())[0, 1] > 0.7


def test_contents_keep_the_cosines_in_8_bits():
    vectors = unit_length(np.random.default_rng(0).normal(size=(30, 100)).astype(np.float32))
    contents = contents_of(
        pa.table({"row": range(20)}), lambda items: vectors[items["row"].to_numpy()]
    )
    kept = contents / CONTENT_SCALE
    np.testing.assert_allclose(kept @ kept.T, vectors[:20] @ vectors[:20].T, atol=0.02)

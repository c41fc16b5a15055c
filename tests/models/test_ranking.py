"""The click model, its metrics and Thompson sampling, against known answers."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shortlist_index.errors import InputError
from shortlist_models.blend.optimiser import Example, fit_blend_model
from shortlist_models.data.dataset import Events
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset
from shortlist_models.ranker import metrics, thompson
from shortlist_models.ranker.clicks import fit_clicks, probability
from shortlist_models.ranker.graph import ranker_graph
from shortlist_models.ranker.impressions import (
    CLICK_WINDOW,
    SLOTS,
    impressions_of,
    slots_of,
    weights_of,
)


def test_the_metrics_give_their_worked_examples():
    assert metrics.auc(np.array([0.9, 0.8, 0.7, 0.4, 0.2]), np.array([1, 0, 1, 0, 0]) > 0) == 5 / 6
    assert metrics.normalised_entropy(0.085, 0.02) == pytest.approx(0.867, abs=5e-4)

    def user_with(count, area):
        """A tenth are clicks, and each outscores that share of the rest."""
        clicks, others = count // 10, count - count // 10
        return [*range(others), *[area * others - 0.5] * clicks], [False] * others + [True] * clicks

    probabilities, clicked = map(
        np.concatenate, zip(user_with(100, 0.7), user_with(300, 0.6), strict=True)
    )
    assert metrics.gauc(
        probabilities, clicked, np.repeat([0, 1], [100, 300])
    ).mean == pytest.approx(0.625)


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), max_size=20))
def test_auc_counts_pairs_and_a_tie_as_half(pairs):
    pairs += [(2, True), (3, False)]
    probabilities, clicked = map(np.array, zip(*pairs, strict=True))
    wins = np.sign(probabilities[clicked][:, None] - probabilities[~clicked]).mean() / 2 + 0.5
    assert metrics.auc(probabilities / 5, clicked) == pytest.approx(wins)


def test_intervals_do_not_narrow_when_users_repeat_themselves():
    random = np.random.default_rng(0)
    probabilities, user = random.random(300), np.arange(300)
    clicked = random.random(300) < probabilities
    once = metrics.click_scores(probabilities, clicked, user)
    often = metrics.click_scores(*(values.repeat(9) for values in (probabilities, clicked, user)))
    assert once.auc.margin == pytest.approx(often.auc.margin) == pytest.approx(0.045, rel=0.3)
    assert once.log_loss.margin == pytest.approx(often.log_loss.margin)


@given(st.lists(st.tuples(*[st.integers(0, 1)] * 2, st.integers(0, 6), st.booleans()), min_size=1))
def test_a_click_goes_to_the_latest_impression_soon_before_it(rows):
    rows = sorted({*rows}, key=lambda row: (row[0], row[2]))
    user, item, step, is_click = (np.array(column, np.int32) for column in zip(*rows, strict=True))
    time, weight = step.astype(np.int64) * CLICK_WINDOW // 2, is_click.astype(np.float32)
    events = Events(user, item, time, is_click.astype(np.uint8), weight, ("impression", "click"))

    def is_clicked(who, what, when):
        for later in range(when, when + 3):
            if later > when and (who, what, later, False) in rows:
                return False
            if (who, what, later, True) in rows:
                return True
        return False

    assert impressions_of(events).clicked.tolist() == [
        is_clicked(*row[:3]) for row in rows if not row[3]
    ]


def test_any_position_has_a_slot_and_weights_are_clipped():
    slots = slots_of(np.array([0, 1, 16, 17, 100, 10**6, -1]))
    assert (np.diff(slots) > 0).all() and slots[-1] == SLOTS - 1
    assert weights_of(np.array([1, 0.25, 1e-9])).tolist() == [1, 4, 10]


def test_the_position_tower_takes_the_bias_and_the_graph_leaves_it_out():
    random = np.random.default_rng(0)
    features = random.normal(3, 1, (3, 40_000)).astype(np.float32)
    # Items with a high second feature were put on top, but are no better.
    slot = np.clip(6 - features[1] + random.normal(size=40_000), 1, 5).astype(np.int32)
    truth, bias = features[0] + 0.5 * features[2] - 5.5, np.array([0, 0, -0.5, -1, -1.3, -1.5])
    clicked = random.random(40_000) < probability(truth + bias[slot])
    model, blind = (
        fit_clicks(features, slots, clicked, np.ones(40_000, np.float32))
        for slots in (slot, slot * 0)
    )
    assert model.offsets[:6] == pytest.approx(bias, abs=0.15)

    def served(model):
        session = onnxruntime.InferenceSession(ranker_graph(model, 1).SerializeToString())
        inputs = {"candidate_features": features[:2].T[None], "user_features": np.float32([[2]])}
        return session.run(None, inputs)[0][0]

    features[2] = 2
    assert served(model) == pytest.approx(model.probabilities(features, slot * 0 + 1), abs=1e-5)
    errors = [
        abs(served(fitted) - probability(features[0] - 4.5)).mean() for fitted in (model, blind)
    ]
    assert errors[0] < 0.02 < errors[1] / 3


def test_weights_undo_a_policy_that_shows_the_best_more_often():
    clicked, weight = np.arange(3000) < 1500, np.where(np.arange(3000) < 1500, 1, 9)
    features, slot = np.zeros((1, 3000), np.float32), np.ones(3000, np.int32)
    model = fit_clicks(features, slot, clicked, weight.astype(np.float32))
    assert model.probabilities(features, slot)[0] == pytest.approx(0.1, abs=0.03)


def test_thompson_sampling_favours_high_click_rates_and_states_its_propensities():
    random, (wins, undone) = np.random.default_rng(0), np.zeros((2, 3))
    clicks, expected = np.float32([6, 0, 1]), np.float32([4, 0, 1])
    for _ in range(3000):
        count = int(0.7 + random.random())
        chosen, probabilities = thompson.choose(clicks, expected, count, 0.7, random)
        wins[chosen] += 1
        undone[chosen] += 1 / probabilities
    assert wins[0] > 1.5 * wins[1:].max() and wins.min() > 300
    assert undone / 3000 == pytest.approx(1, abs=0.12)


def read(tmp_path, *texts, **options):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_text(text)
    return read_dataset([str(tmp_path / "*.csv")], None, None, ReadOptions(**options))[0].events


def test_positions_are_read_from_the_files_that_have_them(tmp_path):
    clicks = "user,item,time,type\nu,a,1704067203,click\n"
    shown = "user,item,time,type,position,propensity\nu,b,1704067202,impression,2,0.125\n"
    shown += "u,a,1704067201,Impression,,\nu,c,1704067204,view,top,7\n"
    assert read(tmp_path, clicks, shown).exposure.to_pydict() == {
        "position": [None, 2, None, None],
        "propensity": [None, 0.125, None, None],
    }


def test_a_position_matters_only_on_an_impression(tmp_path):
    assert read(tmp_path, "user,item,position\nu,a,manager\n").exposure is None
    log = "user,item,type,position\nu,a,impression,1.5\n"
    with pytest.raises(InputError, match=r"'1\.5' is not a whole number.*--position-col"):
        read(tmp_path, log)
    assert read(tmp_path, log, position_col="").exposure is None


def test_a_feature_far_beyond_what_fitting_saw_does_not_rule():
    random = np.random.default_rng(0)
    features = np.float32(random.normal([[0], [0.4]], [[1], [0.001]], (2, 2000)))
    is_positive, slot = features[0] + 300 * (features[1] - 0.4) > 1, np.ones(2000, np.int32)
    good_and_old, poor_and_new = np.float32([[[2], [0.4]], [[-1], [1]]])
    model = fit_clicks(features, slot, is_positive, np.ones(2000, np.float32))
    assert (
        model.probabilities(good_and_old, slot[:1])
        > 0.5
        > model.probabilities(poor_and_new, slot[:1])
    )
    lists = zip(np.split(features, 100, axis=1), np.split(is_positive, 100), strict=True)
    examples = [
        Example(case, labels, np.zeros(len(labels))) for case, labels in lists if labels.any()
    ]
    network = fit_blend_model(examples, [], least_spread=0.1)
    assert network.score(good_and_old) > network.score(poor_and_new)

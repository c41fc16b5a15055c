import numpy as np
import pytest

from shortlist_models.two_tower.frequency import FrequencyEstimator

KEYS = np.random.default_rng(0).integers(2**63, size=1000, dtype=np.uint64)


def errors_of_simulation(alpha, slots, hashes, steps=3000):
    """Section 5.1 of Yi et al.: shares go as i squared, and midway the order is reversed."""
    random, estimator = np.random.default_rng(1), FrequencyEstimator.empty(slots // hashes, hashes)
    shares, errors = np.arange(1000) ** 2 / (np.arange(1000) ** 2).sum(), []
    for _ in range(2):
        for step, batch in enumerate(random.choice(KEYS, (steps, 128), p=shares), 1):
            estimator.observe(batch, alpha)
            if step in (steps // 10, steps):
                errors.append(np.abs(estimator.share(KEYS) - shares).sum() / 2)
        shares = shares[::-1]
    return dict(zip(["early", "settled", "switched", "recovered"], errors, strict=True))


def test_the_estimate_follows_a_switch_and_alpha_trades_speed_for_precision():
    slow, quick = errors_of_simulation(0.01, 5000, 2), errors_of_simulation(0.1, 5000, 2)
    assert slow["settled"] < 0.08 < 0.2 < slow["switched"]
    assert slow["recovered"] < slow["switched"] / 2
    assert quick["switched"] < slow["switched"]
    assert quick["settled"] > slow["settled"]


def test_several_hashes_beat_one_in_the_same_memory():
    one, three = (errors_of_simulation(0.01, 6000, hashes, 1000)["settled"] for hashes in (1, 3))
    assert three < 0.7 * one


def test_an_item_that_repeats_within_a_batch_counts_each_time():
    estimator = FrequencyEstimator.empty(1024)
    for _ in range(10):
        estimator.observe(KEYS[[0, 0, 0, 1]])
    assert estimator.share(KEYS[:3]) == pytest.approx([0.75, 0.25, 0])


def test_a_key_that_stops_coming_expires():
    estimator = FrequencyEstimator.empty(1024)
    estimator.observe(KEYS[[0] * 1000])
    for _ in range(30):
        estimator.observe(KEYS[[1] * 1000])
    assert estimator.share(KEYS[:1]) == 0
    estimator.observe(KEYS[:1])
    assert estimator.share(KEYS[:1]) == pytest.approx(1 / 30_001)

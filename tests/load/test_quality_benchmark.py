import numpy as np
import pytest

pytest.importorskip("implicit", reason="needs the bench extra")

from benchmarks.quality.next_item import als, log_in
from benchmarks.quality.placements import ease, measured, reciprocal_rank


@pytest.mark.parametrize("keeps_to_taste", [True, False])
def test_the_peer_is_scored_on_events_that_it_did_not_learn(tmp_path, keeps_to_taste):
    random, lines = np.random.default_rng(0), ["user_id,item_id"]
    for user in range(600):
        tastes = [user % 10] * 9 + [(user + (not keeps_to_taste) * random.integers(1, 10)) % 10]
        items = 15 * np.array(tastes) + random.permutation(15)[:10]
        lines += [f"u{user},i{item}" for item in items]
    (tmp_path / "events.csv").write_text("\n".join(lines))
    log = log_in(tmp_path)
    result = als(dataset := log.read(tmp_path), log.split_of(dataset), seed=0)
    assert result.cases == 600
    assert result.figures[0].mean == pytest.approx(float(keeps_to_taste), abs=0.1)


def test_ease_completes_a_cart_and_never_repeats_it():
    baskets = [["a", "b"], ["c", "d"], [*"efghijklm"]] * 50
    first, second = ease(baskets, [["a"], ["d", "unknown"]])
    assert (first[0], second[0]) == ("b", "c") and "a" not in first


def test_a_miss_or_a_hit_past_k_has_no_reciprocal_rank():
    answers, targets = [["a", "b"], ["a"], ["a", "c", "b"]], [{"b"}] * 3
    assert measured(reciprocal_rank, answers, targets, 2).mean == pytest.approx(0.5 / 3)

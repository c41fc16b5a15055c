import msgspec
import numpy as np
import pytest

from shortlist_load.capacity import find_capacity
from shortlist_load.queries import KINDS, WRITE
from shortlist_load.recording import Recording
from shortlist_load.report import judge


def recorded(latencies_ms, requests=None, elapsed_s=None, cpu_s=0.0):
    """A run at 100 requests a second whose first requests were answered."""
    requests = requests or len(latencies_ms)
    recording = Recording.blank(requests, rate=100)
    for number, latency_ms in enumerate(latencies_ms):
        recording.add(number, 200, latency_ms, send_delay_ms=0.0)
    recording.close(elapsed_s or requests / 100, cpu_s)
    return recording


def test_percentiles_are_raw_times_that_survive_the_file(tmp_path):
    latencies_ms = np.random.default_rng(0).permutation(np.arange(1, 1001)) / 1000
    recorded(latencies_ms).save(tmp_path / "run.npz")
    report = judge(Recording.read(tmp_path / "run.npz"), budget_ms=1)
    assert list(report.latency_ms.values()) == pytest.approx([0.5, 0.9, 0.95, 0.99, 0.999, 1])


@pytest.mark.parametrize(("slow", "passed"), [(1, True), (2, False)])
def test_one_request_in_a_hundred_may_miss_the_budget(slow, passed):
    report = judge(recorded([21] * slow + [20] * (100 - slow)), budget_ms=20)
    assert report.passed is passed


def test_unanswered_requests_count_for_as_long_as_they_waited():
    report = judge(recorded([1] * 50, requests=100, elapsed_s=6), budget_ms=20)
    assert report.errors == {"unanswered": 50}
    assert report.latency_ms["max"] == 5_500


def test_a_slipped_rate_fails_and_says_when_the_generator_was_the_limit():
    (slipped,) = judge(recorded([1] * 100, elapsed_s=2.02), budget_ms=20).problems
    assert "50.0 of 100" in slipped
    saturated = judge(recorded([1] * 100, elapsed_s=2, cpu_s=2), budget_ms=20)
    assert "generator ran out of CPU" in saturated.problems[-1]


def test_writes_are_reported_but_not_held_to_the_budget():
    recording = recorded([1] * 50 + [90] * 50)
    recording.kind[50:] = KINDS.index(WRITE)
    report = judge(recording, budget_ms=20)
    assert (report.passed, report.p99_ms_by_kind) == (True, {"user": 1, "write": 90})


def search(limit, cpu_s=0.0):
    def run(rate):
        report = judge(recorded([1 if rate <= limit else 99] * 100, cpu_s=cpu_s), budget_ms=20)
        return msgspec.structs.replace(report, rate=rate)

    return find_capacity(run, 200, lowest_rate=1)


@pytest.mark.parametrize("limit", [3, 199, 200, 1234, 20_000])
def test_capacity_is_found_to_within_a_tenth_and_never_overstated(limit):
    capacity = search(limit)
    assert limit / 1.1 <= capacity.rate <= limit
    assert not capacity.is_lower_bound


def test_capacity_says_when_nothing_passed_or_the_generator_was_the_limit():
    assert search(0).rate is None
    assert search(500, cpu_s=1).is_lower_bound

"""The search for a server's capacity: the highest rate at which it keeps its budget."""

import math
from collections.abc import Callable

import msgspec

from shortlist_load.report import Report

PRECISION = 1.1
MAX_RUNS = 12


class Capacity(msgspec.Struct, frozen=True):
    """The result of a capacity search."""

    rate: float | None
    """The highest rate that passed, if any did."""
    is_lower_bound: bool
    """No higher rate failed because of the server."""
    runs: list[Report]


def find_capacity(run: Callable[[float], Report], rate: float, lowest_rate: float) -> Capacity:
    """Double or halve the rate until one has passed and one has failed, then bisect."""
    runs = list[Report]()
    passed = failed = None
    while len(runs) < MAX_RUNS:
        runs.append(report := run(rate))
        passed, failed = (report, failed) if report.passed else (passed, report)
        if passed and failed:
            if failed.rate <= PRECISION * passed.rate:
                break
            rate = float(f"{math.sqrt(passed.rate * failed.rate):.3g}")
        elif (rate := rate * 2 if passed else rate / 2) < lowest_rate:
            break
    is_lower_bound = failed is None or failed.generator_saturated
    return Capacity(passed.rate if passed else None, is_lower_bound, runs)

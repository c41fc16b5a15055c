"""The raw time of every request, passed from locust to the report. Locust's own are rounded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

UNANSWERED = -1
CONNECTION_FAILED = 0


@dataclass
class Recording:
    """One run's results. Request n was due n / rate seconds in, and its times count from then."""

    rate: float
    outcome: NDArray[np.int16]
    """An HTTP status, CONNECTION_FAILED or UNANSWERED."""
    latency_ms: NDArray[np.float64]
    send_delay_ms: NDArray[np.float64]
    kind: NDArray[np.int8]
    """An index into KINDS."""
    degraded: int = 0
    elapsed_s: float = 0.0
    cpu_s: float = 0.0

    @classmethod
    def blank(cls, requests: int, rate: float) -> Self:
        outcome = np.full(requests, UNANSWERED, np.int16)
        return cls(
            rate, outcome, np.zeros(requests), np.zeros(requests), np.zeros(requests, np.int8)
        )

    def add(self, number: int, outcome: int, latency_ms: float, send_delay_ms: float) -> None:
        self.outcome[number] = outcome
        self.latency_ms[number] = latency_ms
        self.send_delay_ms[number] = send_delay_ms

    def close(self, elapsed_s: float, cpu_s: float) -> None:
        """End the run. A request with no answer counts for as long as it has waited."""
        self.elapsed_s, self.cpu_s = elapsed_s, cpu_s
        waiting = np.flatnonzero(self.outcome == UNANSWERED)
        self.latency_ms[waiting] = 1000 * (elapsed_s - waiting / self.rate)

    def save(self, path: Path) -> None:
        np.savez(path, **vars(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(**{name: array[()] for name, array in arrays.items()})

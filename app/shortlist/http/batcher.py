"""Answering together the requests that arrived while the last batch ran. None waits for company."""

import asyncio
from collections import deque
from time import perf_counter

from shortlist.engine import Engine, Job
from shortlist.http.telemetry import Telemetry
from shortlist.retrieval.pipeline import Stopwatch
from shortlist_index.errors import UnavailableError

_BATCH_WORK = 16_000
"""About two milliseconds, in items asked for. Longer, and the first would wait for the last."""
_WORK_PER_REQUEST = 400


class Batcher:
    def __init__(self, engine: Engine, telemetry: Telemetry) -> None:
        self._engine, self._telemetry = engine, telemetry
        self._waiting: deque[tuple[Job, asyncio.Future[bytes]]] = deque()

    def submit(self, job: Job) -> asyncio.Future[bytes]:
        future = asyncio.get_running_loop().create_future()
        self._enqueue(job, future)
        return future

    def _enqueue(self, job: Job, future: asyncio.Future[bytes]) -> None:
        if not self._waiting:
            future.get_loop().call_soon(self._run)
        self._waiting.append((job, future))

    def _run(self) -> None:
        batch, work = [], 0
        while self._waiting and work < _BATCH_WORK:
            batch.append(self._waiting.popleft())
            work += _WORK_PER_REQUEST + (batch[-1][0].request.k or 0)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._run)
        self._answer(batch)

    def _answer(self, batch: list[tuple[Job, asyncio.Future[bytes]]]) -> None:
        jobs, stopwatch = [job for job, _ in batch], Stopwatch()
        answers: list[bytes | Exception | None]
        try:
            answers = [*self._engine.answer(jobs, stopwatch)]
        except UnavailableError as error:
            answers = [error] * len(batch)
        except Exception as fault:  # A fault of ours: keep it to the request that meets it.
            if len(batch) > 1:
                for entry in batch:
                    self._answer([entry])
                return
            answers = [fault]
        finished = perf_counter()
        done = [job for job, answer in zip(jobs, answers, strict=True) if answer is not None]
        self._telemetry.record([finished - job.arrived for job in done], stopwatch.seconds)
        for (job, future), answer in zip(batch, answers, strict=True):
            if future.cancelled():
                continue
            if answer is None:
                self._enqueue(job, future)
            elif isinstance(answer, bytes):
                future.set_result(answer)
            else:
                future.set_exception(answer)

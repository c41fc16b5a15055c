"""Filtered top-K for a whole batch on a GPU, in one pass over 8-bit codes.

A pass is one copy to the device, three launches and one copy back. The first launch scores a sample
of the rows. The second picks from it, for each query, a threshold that about twice as many rows
reach as the query needs. The third scans every row, and appends the allowed ones that reach it to a
buffer of fixed size. A query that overflows its buffer, or falls short, joins another pass.

Everything goes to CUDA's default stream, and the copies block, so no step can overtake another.

Rounding cost no recall in a trial of the same arithmetic in NumPy. It was 1.0000 for 64 queries at
k = 10, 100 and 1,000, and with a 10% filter at the last two. The vectors were the benchmarks'
million, and those trained on Diginetica and Ta-Feng. Each query was the mean of three items.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shortlist_index.arrays import NO_ROWS, Floats, Matrix, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.gpu_scan import (
    GROUP_QUERIES,
    HEADER,
    STEP_COLUMNS,
    TILE_ROWS,
    Array,
    pack_queries,
    pack_rows,
)
from shortlist_index.kernels.top_k import ABOVE_ALL, positions_between, threshold
from shortlist_index.search.batched_exact import SearchRequest
from shortlist_index.search.gpu import Gpu
from shortlist_index.search.partition import sample_rows

SAMPLE_STRIDE = 61
"""The sample is every 61st row. Rows are in the order of their clusters, so it covers them all."""
MAX_BATCH = 256

_MAX_BUCKETS = 1024
_MAX_HITS = 1 << 21
"""The output buffer holds this many hits, shared equally by the queries of a pass."""
_MAX_PASSES = 3
_RETRY_GROWTH = 4
_NOISE_MARGIN = 4
"""Rows this many standard deviations of rounding error below the last wanted one are kept too."""
_FILTER_BYTES = 256 << 20
_UPLOAD_ROWS = 1 << 15


class _Attempt(NamedTuple):
    """How one request is tried in a pass."""

    position: int
    capacity: int
    rank: int
    """Which score of the sample becomes the threshold. With 0, `threshold` is used instead."""
    threshold: float = -math.inf


class FusedScan:
    """An accelerator that holds every vector's codes on the GPU. Use it from one thread only."""

    exact = True

    def __init__(self, vectors: Matrix, gpu: Gpu) -> None:
        self._row_count, self._quantizer = len(vectors), _Quantizer(vectors)
        columns = self._quantizer.columns
        self._kernels = gpu.kernels(columns // STEP_COLUMNS)
        self._codes, self._scales = self._upload(vectors, gpu)
        self._sample, _ = self._upload(vectors[::SAMPLE_STRIDE], gpu)
        self._filters = _FilterCache(len(vectors), gpu)
        self._inputs = _Buffer(_input_fields(columns), gpu)
        self._outputs = _Buffer(_OUTPUT_FIELDS, gpu)
        self._floats_on_device = self._outputs.device["hits"].view(np.float32)

    @staticmethod
    def bytes_for(row_count: int, width: int) -> int:
        """The device memory that it takes."""
        columns = _round_up(width, STEP_COLUMNS)
        rows = row_count + row_count // SAMPLE_STRIDE + 2 * TILE_ROWS
        filters = 8 * math.prod(_FilterCache.shape_for(row_count))
        buffers = np.dtype(_input_fields(columns)).itemsize + np.dtype(_OUTPUT_FIELDS).itemsize
        return rows * (columns + 4) + filters + buffers

    def candidates(self, requests: Sequence[SearchRequest]) -> list[Rows]:
        """Each request's best allowed rows, with those that rounding may have put behind them.

        A request gets none if three passes cannot settle it, as when a great many rows are tied.
        """
        found = [NO_ROWS] * len(requests)
        attempts = [_first_attempt(position, request) for position, request in enumerate(requests)]
        for _ in range(_MAX_PASSES):
            retries = []
            for batch in self._batches(attempts, requests):
                for attempt, outcome in zip(batch, self._pass(batch, requests), strict=True):
                    if isinstance(outcome, _Attempt):
                        retries.append(outcome)
                    else:
                        found[attempt.position] = outcome
            attempts = retries
        return found

    def _upload(self, vectors: Matrix, gpu: Gpu) -> tuple[tuple[Array, Array], Floats]:
        """The codes and scales on the device, and the scales on the host."""
        scales = np.zeros(_round_up(len(vectors), TILE_ROWS), np.float32)
        words = self._quantizer.columns // 8
        codes = gpu.cuda.device_array(len(scales) * words, np.int64)
        for start in range(0, len(vectors), _UPLOAD_ROWS):
            chunk, chunk_scales = self._quantizer.rows(vectors[start : start + _UPLOAD_ROWS])
            scales[start : start + len(chunk)] = chunk_scales
            codes[start * words : (start + len(chunk)) * words].copy_to_device(pack_rows(chunk))
        return (codes, gpu.cuda.to_device(scales)), scales

    def _batches(
        self, attempts: list[_Attempt], requests: Sequence[SearchRequest]
    ) -> Iterator[list[_Attempt]]:
        """Split the attempts so that each pass has room for its hits and its filters."""
        batch, filters = list[_Attempt](), set[Bitmap]()
        for attempt in sorted(attempts, key=lambda attempt: attempt.capacity):
            allowed = requests[attempt.position].allowed
            filters.add(allowed)
            is_full = len(batch) >= min(MAX_BATCH, _MAX_HITS // attempt.capacity)
            if is_full or len(filters) > self._filters.slots:
                yield batch
                batch, filters = [], {allowed}
            batch.append(attempt)
        if batch:
            yield batch

    def _pass(
        self, batch: list[_Attempt], requests: Sequence[SearchRequest]
    ) -> list[Rows | _Attempt]:
        asked = [requests[attempt.position] for attempt in batch]
        codes, noises = self._quantizer.queries(np.array([request.query for request in asked]))
        capacity = max(attempt.capacity for attempt in batch)
        parts = self._run(batch, codes, [request.allowed for request in asked], capacity)
        return [
            self._outcome(*arguments, capacity)
            for arguments in zip(batch, asked, parts, noises.tolist(), strict=True)
        ]

    def _run(
        self, batch: list[_Attempt], codes: NDArray[np.int8], filters: list[Bitmap], capacity: int
    ) -> NDArray[np.int32]:
        """Each query's part of the output. It is valid until the next call."""
        size, ranks = len(batch), [attempt.rank for attempt in batch]
        buckets = min(1 << (4 * max(ranks)).bit_length(), _MAX_BUCKETS)
        host, device = self._inputs.host, self._inputs.device
        host["queries"][: codes.size // 8] = pack_queries(codes)
        host["filter_starts"][:size] = [self._filters.start_of(allowed) for allowed in filters]
        host["thresholds"][:size] = [attempt.threshold for attempt in batch]
        host["thresholds"][size:] = np.inf
        host["ranks"][:size] = ranks
        host["maxima"][: size * buckets] = -np.inf
        self._inputs.send(through="maxima", count=size * buckets)

        thresholds, maxima = device["thresholds"], device["maxima"]
        out = self._outputs.device["hits"], self._floats_on_device
        asking = device["queries"], thresholds, self._filters.bits, device["filter_starts"]
        before, after = (*asking, size, self._row_count), (buckets, capacity, maxima, *out)
        self._kernels.scan(*self._sample, *before, SAMPLE_STRIDE, *after)
        self._kernels.choose_thresholds(
            maxima, device["ranks"], size, buckets, capacity, thresholds, *out
        )
        self._kernels.scan(*self._codes, *before, 1, *after)

        length = size * (HEADER + 2 * capacity)
        self._outputs.receive(through="hits", count=length)
        return self._outputs.host["hits"][:length].reshape(size, -1)

    def _outcome(
        self, attempt: _Attempt, request: SearchRequest, part: Rows, noise: float, capacity: int
    ) -> Rows | _Attempt:
        """The request's rows, or else how to try it again."""
        floats, count = part.view(np.float32), int(part[0])
        held = min(count, capacity)
        rows, scores = part[HEADER : HEADER + held], floats[HEADER + capacity :][:held]
        has_all = held == request.allowed.count
        if held >= request.count:
            best, lowest = _near_top(rows, scores, self._scales, request.count, noise)
            if has_all or (count <= capacity and lowest >= floats[1]):
                return best
            # `lowest` is safe even after an overflow: more rows could only have raised it.
            return _Attempt(attempt.position, _grown(attempt.capacity), 0, lowest)
        if has_all:
            return rows.copy()
        return _ranked(attempt.position, 2 * _RETRY_GROWTH * attempt.rank)


def _first_attempt(position: int, request: SearchRequest) -> _Attempt:
    expected = request.count / SAMPLE_STRIDE
    return _ranked(position, math.ceil(expected + 4 * expected**0.5 + 2))


def _ranked(position: int, rank: int) -> _Attempt:
    """With room for the rows that reach the sample's score of that rank, and for chance."""
    capacity = int(SAMPLE_STRIDE * (1.2 * rank + 4 * rank**0.5 + 8))
    return _Attempt(position, min(capacity, _MAX_HITS), rank if rank <= _MAX_BUCKETS else 0)


def _grown(capacity: int) -> int:
    return min(_RETRY_GROWTH * capacity, _MAX_HITS)


_UNWEIGHTED = np.empty(0, np.int32)


@kernel
def _near_top(
    rows: Rows, scores: Floats, scales: Floats, count: int, noise: float
) -> tuple[Rows, float]:
    """The rows that may be among the best `count` once scored exactly, and the lowest such score.

    A score's rounding error is `noise` times its row's scale, which a few of the best rows give.
    """
    last = threshold(scores, _UNWEIGHTED, count)
    best = positions_between(scores, last, ABOVE_ALL)
    scale = np.float32(0)
    for position in best[:: 1 + len(best) // 8]:
        scale = max(scale, scales[min(max(rows[position], 0), len(scales) - 1)])
    lowest = last - np.float32(_NOISE_MARGIN) * noise * scale
    near = positions_between(scores, lowest, ABOVE_ALL)  # type: ignore[arg-type]
    for index in range(len(near)):
        near[index] = rows[near[index]]
    return near, lowest  # type: ignore[return-value]


class _Quantizer:
    """The rounding of rows and queries to signed bytes, each with a scale of its own.

    Rows are centred first, which shifts all of a query's scores alike. A column whose values vary
    widely is shrunk in the rows and stretched in the queries, so that neither drowns the others.
    """

    def __init__(self, vectors: Matrix) -> None:
        self.columns = _round_up(vectors.shape[1], STEP_COLUMNS)
        sample = np.zeros((1, vectors.shape[1]))
        if len(vectors):
            sample = vectors[sample_rows(len(vectors), 4096)].astype(np.float64)
        self._centre = np.median(sample, axis=0).astype(np.float32)
        spread = sample.std(axis=0) + 1e-30
        self._stretch = np.sqrt(np.maximum(spread / spread.max(), 1e-4)).astype(np.float32)
        codes, _ = self.rows(sample.astype(np.float32))
        self._row_square = float(np.square(codes, dtype=np.float32).sum() / len(sample))

    def rows(self, vectors: Matrix) -> tuple[NDArray[np.int8], Floats]:
        """Codes and scales, padded with zeros to whole tiles."""
        return self._rounded((vectors - self._centre) / self._stretch, TILE_ROWS)

    def queries(self, queries: Matrix) -> tuple[NDArray[np.int8], Floats]:
        """Codes, padded to whole groups, and the standard deviation of each one's sums' error."""
        codes, _ = self._rounded(queries * self._stretch, GROUP_QUERIES)
        squares = np.square(codes[: len(queries)], dtype=np.float32).sum(axis=1)
        return codes, np.sqrt((squares + self._row_square) / 12)

    def _rounded(self, values: Floats, multiple: int) -> tuple[NDArray[np.int8], Floats]:
        count, width = values.shape
        scales = np.full(_round_up(count, multiple), 1e-36, np.float32)
        np.maximum(np.abs(values).max(axis=1, initial=0) / 127, 1e-36, out=scales[:count])
        codes = np.zeros((len(scales), self.columns), np.int8)
        codes[:count, :width] = np.rint(values / scales[:count, None])
        return codes, scales


class _FilterCache:
    """The bitmaps of the filters that were used last, in one array on the device."""

    def __init__(self, row_count: int, gpu: Gpu) -> None:
        self.slots, self._words = self.shape_for(row_count)
        self.bits = gpu.cuda.device_array(self.slots * self._words, np.int64)
        self._starts: OrderedDict[ref[Bitmap], int] = OrderedDict()

    @staticmethod
    def shape_for(row_count: int) -> tuple[int, int]:
        words = _round_up(row_count, 64) // 64
        return min(max(_FILTER_BYTES // (8 * words), 8), MAX_BATCH), words

    def start_of(self, allowed: Bitmap) -> int:
        """Where its words start. They stay there until `slots` other filters have been used."""
        key = ref(allowed)
        if key not in self._starts:
            start = len(self._starts) * self._words
            if len(self._starts) == self.slots:
                _, start = self._starts.popitem(last=False)
            words = np.zeros(self._words, np.uint64)
            words[: len(allowed.bits)] = allowed.bits[: self._words]
            self.bits[start : start + self._words].copy_to_device(words.view(np.int64))
            self._starts[key] = start
        self._starts.move_to_end(key)
        return self._starts[key]


_Fields = list[tuple[str, DTypeLike, int]]
_OUTPUT_FIELDS: _Fields = [("hits", np.int32, HEADER * MAX_BATCH + 2 * _MAX_HITS)]


def _input_fields(columns: int) -> _Fields:
    """The widest types come first, so that every array is aligned."""
    return [
        ("queries", np.int64, MAX_BATCH * columns // 8),
        ("filter_starts", np.int64, MAX_BATCH),
        ("thresholds", np.float32, MAX_BATCH),
        ("ranks", np.int32, MAX_BATCH),
        ("maxima", np.float32, MAX_BATCH * _MAX_BUCKETS),
    ]


class _Buffer:
    """Named arrays that lie end to end in pinned memory and on the device, to move in one copy."""

    def __init__(self, fields: _Fields, gpu: Gpu) -> None:
        size = np.dtype(fields).itemsize
        self._host_bytes = gpu.cuda.pinned_array(size, np.uint8)
        self._device_bytes = gpu.cuda.device_array(size, np.uint8)
        self.host: dict[str, NDArray[Any]] = {}
        self.device: dict[str, Array] = {}
        self._starts: dict[str, int] = {}
        start = 0
        for name, dtype, length in fields:
            end = start + length * np.dtype(dtype).itemsize
            self.host[name] = self._host_bytes[start:end].view(dtype)
            self.device[name] = self._device_bytes[start:end].view(dtype)
            self._starts[name], start = start, end

    def send(self, through: str, count: int) -> None:
        """Copy to the device everything before that array, and `count` of its values."""
        end = self._end(through, count)
        self._device_bytes[:end].copy_to_device(self._host_bytes[:end])

    def receive(self, through: str, count: int) -> None:
        end = self._end(through, count)
        self._device_bytes[:end].copy_to_host(self._host_bytes[:end])

    def _end(self, name: str, count: int) -> int:
        return self._starts[name] + count * self.host[name].itemsize


def _round_up(count: int, multiple: int) -> int:
    """At least one multiple, since the device has no arrays of length zero to launch with."""
    return max(-(-count // multiple), 1) * multiple

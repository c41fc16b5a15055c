"""Weighted sums of bags of vectors, which both towers are made of, with a quick backward pass.

On a CPU, PyTorch's `embedding_bag` sorts the entries to find its gradients, and that took half of
a training step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shortlist_index.arrays import Floats, Matrix, Offsets, Rows
from shortlist_index.kernels.compiler import kernel


def bag_sums(vectors: Tensor, offsets: Offsets, places: Rows, weights: Tensor) -> Tensor:
    """[bags, sums, dim]. Bag i holds the vectors at places[offsets[i] : offsets[i + 1]].

    `weights` [entries, sums] holds each entry's weight in each sum of its bag.
    """
    if vectors.is_cpu:
        return _BagSums.apply(vectors, offsets, places, weights)  # type: ignore[no-untyped-call]
    return by_pytorch(vectors, offsets, places, weights)


def by_pytorch(vectors: Tensor, offsets: Offsets, places: Rows, weights: Tensor) -> Tensor:
    entries, starts = torch.as_tensor(places).long(), torch.as_tensor(offsets[:-1])
    sums = [
        functional.embedding_bag(entries, vectors, starts, mode="sum", per_sample_weights=own)
        for own in weights.T
    ]
    return torch.stack(sums, dim=1)


class _BagSums(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, vectors: Tensor, offsets: Offsets, places: Rows, weights: Tensor
    ) -> Tensor:
        context.inputs = _array(vectors), offsets, places, _array(weights)
        return torch.from_numpy(_sums(*context.inputs)).unflatten(0, (-1, weights.shape[1]))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        of_sums = _array(gradients[0].flatten(0, 1))
        of_vectors, of_weights = map(torch.from_numpy, _gradients(of_sums, *context.inputs))
        return of_vectors, None, None, of_weights


def _array(values: Tensor) -> Floats:
    array: Floats = values.detach().float().contiguous().numpy()
    return array


@kernel
def _sums(vectors: Matrix, offsets: Offsets, places: Rows, weights: Matrix) -> Matrix:
    count = weights.shape[1]
    sums = np.zeros(((len(offsets) - 1) * count, vectors.shape[1]), np.float32)
    for bag in range(len(offsets) - 1):
        for entry in range(offsets[bag], offsets[bag + 1]):
            place = np.uint32(places[entry])
            for number in range(count):
                weight, line = weights[entry, number], np.uint64(bag * count + number)
                for column in range(vectors.shape[1]):
                    sums[line, column] += weight * vectors[place, column]
    return sums


@kernel
def _gradients(
    of_sums: Matrix, vectors: Matrix, offsets: Offsets, places: Rows, weights: Matrix
) -> tuple[Matrix, Matrix]:
    count = weights.shape[1]
    of_vectors, of_weights = np.zeros_like(vectors), np.empty_like(weights)
    for bag in range(len(offsets) - 1):
        for entry in range(offsets[bag], offsets[bag + 1]):
            place = np.uint32(places[entry])
            for number in range(count):
                weight, line = weights[entry, number], np.uint64(bag * count + number)
                product = np.float32(0)
                for column in range(vectors.shape[1]):
                    of_vectors[place, column] += weight * of_sums[line, column]
                    product += vectors[place, column] * of_sums[line, column]
                of_weights[entry, number] = product
    return of_vectors, of_weights

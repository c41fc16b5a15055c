"""The training loop of the two towers, with early stopping and warm starts."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from shortlist_index.arrays import Mask, Offsets, Times
from shortlist_index.errors import DeviceError, InputError
from shortlist_models.data.dataset import Dataset
from shortlist_models.two_tower.checkpoint import restore, saved_layout
from shortlist_models.two_tower.examples import Examples, in_batches
from shortlist_models.two_tower.launch import Progress, TrainingJob, WarmStart
from shortlist_models.two_tower.model import Layout, TwoTowers
from shortlist_models.two_tower.options import Hyperparameters, TrainOptions
from shortlist_models.two_tower.ranks import RankGroup, Ranks

VALIDATIONS = 6
VALIDATION_EXAMPLES = 4096
VALIDATION_NEGATIVES = 16_384


def fit(
    job: TrainingJob,
    progress: Progress,
    hparams: Hyperparameters | None = None,
    ranks: Ranks = Ranks(),
) -> TwoTowers:
    options = job.options
    # A step's operations are so short that a second thread saves a sixth of its time, and triples
    # that time beside a busy server. With one, a seed's result is the same on any number of cores.
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    known = initial_layout(job)
    hparams = hparams or Hyperparameters.of(options.own_tower or known.tower)
    with _on_device(options.device), ranks.process_group(options.device) as group:
        model = TwoTowers(job.dataset, known, options, hparams, job.held)
        if group.rank:  # All ranks start from the same weights, but draw their own dropout.
            torch.manual_seed(options.seed + group.rank)
        run = _TrainingLoop(model, options, hparams, progress, group)
        if job.warm_start and restore(model, known, job.warm_start.folder):
            run.fine_tune(job.warm_start, job.dataset.events.time)
        elif job.held is not None and options.epochs is None and run.total > run.steps_per_epoch:
            run.from_scratch(EarlyStopping(job.dataset, job.held, hparams))
        else:
            if job.warm_start and not group.rank:
                logging.warning("The user tower has changed, so it is trained on the whole log.")
            run.from_scratch(None)
    model.users.eval()
    return model


class EarlyStopping:
    """A validation set, which shows when the towers start to overfit."""

    def __init__(self, dataset: Dataset, held: Mask, hparams: Hyperparameters) -> None:
        random, item_count = np.random.default_rng(0), len(dataset.items)
        self._examples = examples = Examples(dataset.events, item_count)
        chosen = random.permutation(np.flatnonzero(held[examples.event]))[:VALIDATION_EXAMPLES]
        batches = [
            examples.batch(part, hparams.history_length) for part in in_batches(chosen, 1024)
        ]
        # As they would be served: with the newest trend.
        self._batches = [
            batch._replace(weeks_ago=np.zeros_like(batch.weeks_ago)) for batch in batches
        ]
        self._negatives = random.permutation(item_count)[:VALIDATION_NEGATIVES].astype(np.int32)
        self._best: NDArray[np.float64] | None = None

    def has_worsened(self, model: TwoTowers) -> bool:
        """Whether the targets rank lower than at the best validation, by over a standard error."""
        if not self._batches:
            return False
        ndcg = self._ndcg(model)
        if self._best is None or ndcg.mean() > self._best.mean():
            self._best = ndcg
        change = ndcg - self._best
        return bool(change.mean() < -change.std() / np.sqrt(len(change)))

    @torch.no_grad()
    def _ndcg(self, model: TwoTowers) -> NDArray[np.float64]:
        """Each target's NDCG among the sampled negatives."""
        model.users.eval()
        ranks = []
        for batch in self._batches:
            candidates = np.union1d(self._negatives, batch.target)
            logits, target = model.logits(self._examples, batch, candidates)
            ranks.append((logits > logits.gather(1, target[:, None])).sum(dim=1))
        model.users.train()
        return 1 / np.log2(torch.cat(ranks).cpu().numpy() + 2)


class _TrainingLoop:
    """The optimiser steps of one training job."""

    def __init__(
        self,
        model: TwoTowers,
        options: TrainOptions,
        hparams: Hyperparameters,
        progress: Progress,
        group: RankGroup,
    ) -> None:
        self._model, self._examples, self._group = model, model.examples, group
        self._options, self._hparams, self._progress = options, hparams, progress
        is_quicker = torch.cpu.get_capabilities().get("avx512_bf16") and not options.own_tower
        self._is_mixed_precision = hparams.bfloat16 and bool(options.device == "cuda" or is_quicker)
        self.steps_per_epoch = len(self._batches(np.arange(len(model.examples))))
        self.total = hparams.step_count(self.steps_per_epoch, options.epochs, model.examples.shape)
        """The steps of training from scratch."""
        self._random = np.random.default_rng(options.seed)
        """Alike on all ranks, so each knows the whole batch without being sent it."""

    def from_scratch(self, early_stopping: EarlyStopping | None) -> None:
        hparams, everything = self._hparams, np.arange(len(self._examples))
        self._count_targets(everything)
        batches, total = self._epochs(everything), self.total
        validation_interval = max(total // VALIDATIONS, 1)
        for step in range(total):
            lr_scale = hparams.lr_scale(step, total)
            # A first pass cannot overfit.
            is_due = step >= self.steps_per_epoch and step % validation_interval == 0
            if (
                early_stopping
                and is_due
                and self._group.any(early_stopping.has_worsened(self._model))
            ):
                # Stopping at the full learning rate would keep the noise of the last few steps.
                last = [*islice(batches, min(validation_interval // 2, total - step))]
                return self._anneal(last, lr_scale, done=step)
            self._progress(step + 1, total, self._step(next(batches), lr_scale))

    def fine_tune(self, warm_start: WarmStart, times: Times | None) -> None:
        hparams, is_new = self._hparams, warm_start.new[self._examples.event]
        new, old = self._shuffled(np.flatnonzero(is_new)), np.flatnonzero(~is_new)
        if not self._model.frequency.now:
            self._count_targets(old)
        if warm_start.in_time_order:
            when = self._examples.history_lengths(new)
            if times is not None:
                when = times[self._examples.event[new]]
            batches = self._batches(new[np.argsort(when, kind="stable")])
            for step, chosen in enumerate(batches, 1):
                self._progress(step, len(batches), self._step(chosen, hparams.incremental_lr_scale))
            return
        batches, count = [], min(int(hparams.final_replay * len(new)), len(old))
        passes, lr_scale = hparams.final_schedule(self._examples.shape)
        for _ in range(passes):
            mixed = np.concatenate([new, self._shuffled(old)[:count]])
            batches += self._batches(self._shuffled(mixed))
        self._anneal(batches, lr_scale)

    def _step(self, chosen: Offsets, lr_scale: float) -> float:
        """One optimiser step on those examples. Returns the loss."""
        model, options = self._model, self._options
        batch = self._examples.batch(chosen, self._hparams.history_length)
        uniform = self._random.integers(len(model.keys), size=options.uniform_negatives)
        model.frequency.observe(model.keys[batch.target])
        with torch.autocast(options.device, torch.bfloat16, enabled=self._is_mixed_precision):
            loss = model.loss(batch, uniform.astype(np.int32), self._group)
        loss.backward()
        self._group.all_reduce([loss := loss.detach(), *model.gradients()])
        if not loss.isfinite():
            raise InputError(
                f"Training stopped because the loss became {loss.item()}. If you passed --tower, "
                "look there for a division by zero or for values that grow without bound."
            )
        model.step(lr_scale)
        return loss.item()

    def _anneal(self, batches: list[Offsets], lr_scale: float, done: int = 0) -> None:
        for step, chosen in enumerate(batches):
            loss = self._step(chosen, lr_scale * (1 - step / len(batches)))
            self._progress(done + step + 1, done + len(batches), loss)

    def _count_targets(self, chosen: Offsets) -> None:
        """Stream the targets past the estimator once, so that the first steps are corrected too."""
        for part in self._batches(self._random.permutation(chosen)):
            self._model.frequency.observe(self._model.keys[self._examples.target[part]])

    def _batches(self, chosen: Offsets) -> list[Offsets]:
        return in_batches(chosen, self._options.batch_size or self._hparams.batch_size)

    def _shuffled(self, chosen: Offsets) -> Offsets:
        return self._examples.shuffled(chosen, self._hparams.window, self._random)

    def _epochs(self, chosen: Offsets) -> Iterator[Offsets]:
        while True:
            yield from self._batches(self._shuffled(chosen))


def initial_layout(job: TrainingJob) -> Layout:
    """An empty layout, or that of the warm start's checkpoint if the options agree with it."""
    options = job.options
    known = Layout(options.dim, options.layers)
    if job.warm_start:
        known = saved_layout(job.warm_start.folder)
    for name in ("dim", "layers"):
        given, kept = getattr(options, name), getattr(known, name)
        if given not in (kept, getattr(TrainOptions, name)):
            raise InputError(
                f"--{name} is {given}, but the live release was trained with {kept}. "
                f"Drop --{name}, or drop --incremental."
            )
    if not options.tower or options.own_tower:
        return known
    if job.warm_start and options.tower != known.tower:
        raise InputError(
            f"The tower is `{options.tower}`, but the live release was trained with another. "
            "Drop --tower, or drop --incremental."
        )
    return replace(known, tower=options.tower)


@contextmanager
def _on_device(device: str) -> Iterator[None]:
    """Also multiply in bfloat16 on a CPU that has it. Export needs full precision again."""
    if device == "cuda":
        if not torch.cuda.is_available():
            raise DeviceError(
                f"--device cuda needs an NVIDIA GPU, and PyTorch {torch.__version__} finds none. "
                "Install the driver and a CUDA build of PyTorch, or use --device cpu."
            )
        torch.set_default_device(device)
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    except torch.OutOfMemoryError:
        raise DeviceError("The GPU ran out of memory. Lower --dim, or use --device cpu.") from None
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_device(None)

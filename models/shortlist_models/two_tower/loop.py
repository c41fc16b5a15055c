"""Fits the two towers to a log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch

from shortlist_index.arrays import Offsets, Times
from shortlist_index.errors import DeviceError, InputError
from shortlist_models.two_tower.checkpoint import restore, saved_layout
from shortlist_models.two_tower.early_stopping import EarlyStopping
from shortlist_models.two_tower.examples import in_batches
from shortlist_models.two_tower.launch import Progress, TrainingJob, WarmStart
from shortlist_models.two_tower.model import Layout, TwoTowers
from shortlist_models.two_tower.options import Hyperparameters, TrainOptions
from shortlist_models.two_tower.ranks import Ranks, Team


def fit(
    job: TrainingJob, progress: Progress, recipe: Hyperparameters, ranks: Ranks = Ranks()
) -> TwoTowers:
    options = job.options
    torch.set_num_threads(1)  # So that a seed's result does not depend on the number of cores.
    torch.manual_seed(options.seed)
    known = initial_layout(job)
    with _on_device(options.device), ranks.in_step(options.device) as team:
        model = TwoTowers(job.dataset, known, options, recipe, job.held)
        if team.own:  # All ranks start from the same weights, but draw their own dropout.
            torch.manual_seed(options.seed + team.own)
        run = _Run(model, options, recipe, progress, team)
        if job.warm_start and restore(model, known, job.warm_start.folder):
            run.go_on(job.warm_start, job.dataset.events.time)
        elif job.held is not None and options.epochs is None:
            run.from_scratch(EarlyStopping(job.dataset, job.held, recipe))
        else:
            if job.warm_start and not team.own:
                logging.warning("The user tower has changed, so it is trained on the whole log.")
            run.from_scratch(None)
    model.users.eval()
    return model


class _Run:
    def __init__(
        self,
        model: TwoTowers,
        options: TrainOptions,
        recipe: Hyperparameters,
        progress: Progress,
        team: Team,
    ) -> None:
        self._model, self._examples, self._team = model, model.examples, team
        self._options, self._recipe, self._progress = options, recipe, progress
        self._random = np.random.default_rng(options.seed)
        """Alike on all ranks, so each knows the whole batch without being sent it."""

    def from_scratch(self, watch: EarlyStopping | None) -> None:
        recipe, everything = self._recipe, np.arange(len(self._examples))
        self._survey(everything)
        batches = self._shuffled(everything)
        total = recipe.step_count(len(self._batches(everything)), self._options.epochs)
        between_looks = max(total // recipe.usual_epochs, 1)
        for step in range(total):
            pace = recipe.pace(step, total)
            is_due = step and step % between_looks == 0
            if watch and is_due and self._team.any(watch.has_worsened(self._model)):
                # Stopping at full pace would keep the noise of the last few steps.
                last = [*islice(batches, min(between_looks // 2, total - step))]
                return self._cool_down(last, pace, done=step)
            self._progress(step + 1, total, self._step(next(batches), pace))

    def go_on(self, warm_start: WarmStart, times: Times | None) -> None:
        recipe, is_new = self._recipe, warm_start.new[self._examples.event]
        new, old = self._random.permutation(np.flatnonzero(is_new)), np.flatnonzero(~is_new)
        if not self._model.frequency.now:
            self._survey(old)
        if warm_start.in_time_order:
            when = self._examples.history_lengths(new)
            if times is not None:
                when = times[self._examples.event[new]]
            batches = self._batches(new[np.argsort(when, kind="stable")])
            for step, chosen in enumerate(batches, 1):
                self._progress(step, len(batches), self._step(chosen, recipe.incremental_pace))
            return
        batches, count = [], min(int(recipe.final_replay * len(new)), len(old))
        for _ in range(recipe.final_passes):
            mixed = np.concatenate([new, self._random.choice(old, count, replace=False)])
            batches += self._batches(self._random.permutation(mixed))
        self._cool_down(batches, recipe.final_pace)

    def _step(self, chosen: Offsets, pace: float) -> float:
        """Draw, count, differentiate, descend. Only the count and the descent change the model."""
        model, options = self._model, self._options
        batch = self._examples.batch(chosen, self._recipe.history_length)
        uniform = self._random.integers(len(model.keys), size=options.uniform_negatives)
        model.frequency.observe(model.keys[batch.target])
        with torch.autocast(options.device, torch.bfloat16, enabled=options.device == "cuda"):
            loss = model.loss(batch, uniform.astype(np.int32), self._team)
        loss.backward()
        self._team.add_up([loss := loss.detach(), *model.gradients()])
        if not loss.isfinite():
            raise InputError(
                f"Training stopped because the loss became {loss.item()}. If you passed --tower, "
                "look there for a division by zero or for values that grow without bound."
            )
        model.descend(pace)
        return loss.item()

    def _cool_down(self, batches: list[Offsets], pace: float, done: int = 0) -> None:
        for step, chosen in enumerate(batches):
            loss = self._step(chosen, pace * (1 - step / len(batches)))
            self._progress(done + step + 1, done + len(batches), loss)

    def _survey(self, chosen: Offsets) -> None:
        """Stream the targets past the estimator once, so that the first steps are corrected too."""
        for part in self._batches(self._random.permutation(chosen)):
            self._model.frequency.observe(self._model.keys[self._examples.target[part]])

    def _batches(self, chosen: Offsets) -> list[Offsets]:
        return in_batches(chosen, self._options.batch_size)

    def _shuffled(self, chosen: Offsets) -> Iterator[Offsets]:
        while True:
            yield from self._batches(self._random.permutation(chosen))


def initial_layout(job: TrainingJob) -> Layout:
    """An empty layout, or that of the warm start's checkpoint if the options agree with it."""
    options = job.options
    if not job.warm_start:
        return Layout(options.dim, options.layers)
    known = saved_layout(job.warm_start.folder)
    if known.tower and not options.tower:
        raise InputError(
            f"The live release was trained with the user tower {known.tower}, whose code it does "
            f"not hold. Pass --tower FILE.py:{known.tower}, or drop --incremental."
        )
    for name in ("dim", "layers"):
        asked, kept = getattr(options, name), getattr(known, name)
        if asked not in (kept, getattr(TrainOptions, name)):
            raise InputError(
                f"--{name} is {asked}, but the live release was trained with {kept}. "
                f"Drop --{name}, or drop --incremental."
            )
    return known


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
